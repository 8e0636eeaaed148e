"""From a path or URL to the directory or file that it names."""

import os
import re
from collections.abc import Collection

from regiontensor.errors import CheckpointError
from regiontensor.io.directory import Directory, LocalDirectory
from regiontensor.io.file import File
from regiontensor.io.local import LocalFile

_FLATTENED_URL = re.compile(r"[a-z][a-z0-9+]+:[/\\](?![/\\])")
_HUB_NAME = re.compile(r"[\w-]+/[\w.-]+")


def is_url(path: str) -> bool:
    """Refuses what `pathlib` leaves of a URL, which would pass for a local path and be quoted with its credentials."""
    if (match := _FLATTENED_URL.match(path)) and not os.path.isdir(match[0]):
        raise CheckpointError(
            f"A path that starts with {match[0]} is a URL that lost a slash. Keep URLs out of `Path`."
        )
    return "://" in path


def locate(path: str | os.PathLike[str], guesses: Collection[str]) -> tuple[Directory, File | None]:
    """The directory at `path`, or else the file at `path` and the directory that it is in.

    `guesses` are those that `entries` will be given. A web server is asked for them at the same time.
    """
    path = os.fspath(path)
    if is_url(path):
        try:
            from regiontensor.io.stores import locate_url
        except ModuleNotFoundError as error:
            raise CheckpointError(
                f"Reading a URL needs {error.name}, which is not installed. Run `pip install 'regiontensor[remote]'`."
            ) from None
        return locate_url(path, guesses)
    path = os.path.expanduser(path)
    if os.path.isdir(path):
        return LocalDirectory(path), None
    if _HUB_NAME.fullmatch(path) and not os.path.exists(os.path.dirname(path)):
        raise CheckpointError(f"{path} does not exist. Check the path. For a model on the Hub, write hf://{path}.")
    file = LocalFile(path)
    file.opened_alone = True
    return LocalDirectory(os.path.dirname(file.name)), file
