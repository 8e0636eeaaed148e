"""Putting files into the page cache, and taking them out."""

import os


def set_cached(files, cached):
    for file in files:
        with open(file, "rb") as stream, open(os.devnull, "wb") as nowhere:
            if cached:
                # Nothing is copied, so this is quick for pages that are there, and spares the processor's caches.
                while os.sendfile(nowhere.fileno(), stream.fileno(), None, 1 << 30):
                    pass
            else:
                os.fsync(stream.fileno())
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
