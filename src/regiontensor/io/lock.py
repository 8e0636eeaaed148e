"""One save at a time in a directory. The system frees the lock when its holder dies, so none is ever stale."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from regiontensor.errors import CheckpointError
from regiontensor.io.output import writing_to

LOCK = "lock"


@contextmanager
def locked(workspace: Path) -> Iterator[None]:
    """Make the directory `workspace` and hold its lock. On leaving, remove it if nothing else is in it."""
    try:
        with writing_to(str(workspace.parent)):
            descriptor = _acquire(workspace)
        try:
            yield
        finally:
            # Unlinked while held, so that nobody can lock a file that is about to go. Windows must close it first,
            # and there refuses to unlink a file that somebody else has opened.
            if sys.platform == "win32":
                os.close(descriptor)
            try:
                with suppress(OSError):
                    os.unlink(workspace / LOCK)
            finally:
                if sys.platform != "win32":
                    os.close(descriptor)
    finally:
        with suppress(OSError):
            workspace.rmdir()


def _acquire(workspace: Path) -> int:
    if workspace.is_symlink():
        raise CheckpointError(f"{workspace} is a link, so no save made it. Delete it.")
    while True:
        workspace.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            workspace.mkdir()
        try:
            descriptor = os.open(workspace / LOCK, os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o666)
        except FileNotFoundError:
            continue  # a save that was just ending removed the workspace
        try:
            if not _try_lock(descriptor):
                raise CheckpointError(
                    f"Another save into {workspace.parent} is running. Wait for it, or choose another directory. "
                    "Ranks that save one checkpoint together must pass `group=`."
                )
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), os.stat(workspace / LOCK)):
                    return descriptor
        except BaseException:
            os.close(descriptor)
            raise
        os.close(descriptor)  # its holder unlinked it between our opening and our locking


def _try_lock(descriptor: int) -> bool:
    """False if somebody else holds the lock. A file system without locks grants them all."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOTSUP, errno.ENOSYS):
            raise
    return True
