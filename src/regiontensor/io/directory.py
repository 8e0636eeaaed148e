"""The directory that a checkpoint lies in, on this machine or behind a URL."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

from regiontensor.errors import CheckpointError
from regiontensor.io.file import File
from regiontensor.io.local import LocalFile, unreadable

Item = TypeVar("Item")
Result = TypeVar("Result")


class Directory(ABC):
    name: str
    """For messages, so free of credentials."""

    @abstractmethod
    def entries(self, guesses: Collection[str]) -> dict[str, bool]:
        """Each name in it, and whether that is a directory. Where there are no listings, the `guesses` that exist."""

    @abstractmethod
    def file(self, name: str) -> File:
        """Raises `CheckpointError` if there is none."""

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Apply a function that reads a little from here, concurrently if that hides waiting."""
        return list(map(function, items))

    def listed_file(self, name: str, listing: File) -> File:
        """The file that another one refers to, which may not send us elsewhere."""
        parts = re.split(r"[/\\]", name)
        if ".." in parts or not parts[0] or ":" in parts[0] or "\0" in name:
            raise CheckpointError(
                f"{listing.name} points to {name!r}, which is outside its directory. "
                "Move the file into the directory, and refer to it by a relative name."
            )
        return self.file(name)


class LocalDirectory(Directory):
    def __init__(self, path: str) -> None:
        self.name = path

    def entries(self, guesses: Collection[str]) -> dict[str, bool]:
        try:
            with os.scandir(self.name) as listing:
                return {entry.name: entry.is_dir() for entry in listing}
        except OSError as error:
            raise unreadable(self.name, error) from None

    def file(self, name: str) -> File:
        return LocalFile(os.path.join(self.name, name))
