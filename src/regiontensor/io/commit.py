"""Replace some files of a directory as one step, whenever the process may die.

New files are written in a hidden sub-directory. A commit writes a journal, moves the old files out, the one that
readers start from first, and moves the new files in, the one that readers start from last. That last move is the
commit point: before it, recovery undoes the moves, and after it, recovery deletes the old files.

    .regiontensor-save/lock          held by the save in progress; the system frees it when the process dies
    .regiontensor-save/new-TOKEN/    new files
    .regiontensor-save/journal.json  present from before the first move until the old files are gone
    .regiontensor-save/old/          old files
"""

import json
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from regiontensor.errors import CheckpointError
from regiontensor.io.lock import LOCK, locked
from regiontensor.io.output import OutputFile, flush, writing_to

WORKSPACE = ".regiontensor-save"
JOURNAL, _OLD = "journal.json", "old"


class Journal(NamedTuple):
    """The moves of a commit, in their order. Each is the name of a file in the directory."""

    staged: str
    """The sub-directory that holds the new files."""

    hidden: Sequence[str]
    """Files that stay, but that a reader would fall back on while the others move."""

    old: Sequence[str]
    new: Sequence[str]


class Staging:
    """One attempt to save into `directory`. Making one touches nothing.

    `token` is unique to the attempt, so that ranks left over from a killed job cannot write into its files.
    """

    def __init__(self, directory: Path, token: str) -> None:
        self.directory = directory
        self._workspace = directory / WORKSPACE
        self._staged = self._workspace / f"new-{token}"
        self._open_files: set[OutputFile] = set()
        self._created: list[Path] = []

    def file(self, name: str, size: int, head: bytes, sync: bool) -> OutputFile:
        return OutputFile(str(self._staged / name), size, head, sync, self._open_files)

    def close(self) -> None:
        """Close the files that a failure has left unfinished."""
        for file in list(self._open_files):
            with suppress(OSError):
                file.close()

    @contextmanager
    def begin(self) -> Iterator[bool]:
        """Keep other saves out and clean up after an interrupted one. Yields what `recover` returns.

        An exception in the block puts the old files back, unless the commit point has passed.
        """
        self._created = [path for path in (self.directory, *self.directory.parents) if not path.exists()]
        try:
            with locked(self._workspace):
                replaced = _recover(self.directory)
                try:
                    with writing_to(str(self.directory)):
                        self._staged.mkdir()
                    yield replaced
                except BaseException:
                    self.close()
                    # The caller takes this save for failed. If it did commit, the journal tells the next one so.
                    with suppress(CheckpointError):
                        _recover(self.directory, keep_journal=True)
                    raise
        except BaseException:
            with suppress(OSError):
                if self._created:
                    self.directory.rmdir()
            raise

    def commit(self, *, hidden: Sequence[str], old: Sequence[str], new: Sequence[str], sync: bool) -> None:
        """Replace the files `old` by the staged files `new`. Links are moved and deleted, never followed.

        With `sync`, which the staged files must have had too, the steps keep their order through a power cut.
        """
        journal = Journal(self._staged.name, hidden, old, new)

        def settle(*directories: Path) -> None:
            for directory in directories if sync else ():
                _sync_directory(directory)

        with writing_to(str(self.directory)):
            text = json.dumps(journal._asdict(), indent=2).encode()
            draft = OutputFile(str(self._workspace / "journal.draft"), len(text), text, sync, self._open_files)
            draft.create()
            (self._workspace / _OLD).mkdir()
            settle(self._staged, self._workspace)
            os.rename(draft.name, self._workspace / JOURNAL)
            settle(self._workspace, self.directory)
            _move([*hidden, *old], self.directory, self._workspace / _OLD)
            settle(self._workspace / _OLD, self.directory)
            _move(new[:-1], self._staged, self.directory)
            settle(self.directory)
            _move(new[-1:], self._staged, self.directory)
            settle(self.directory)
            with suppress(PermissionError):  # a directory may let us add to it and not open it
                settle(*[path.parent for path in self._created])
        _recover(self.directory)


def recover(directory: str | os.PathLike[str]) -> bool:
    """Leave `directory` as it was before an interrupted save, or as that save meant it to be if it had committed.

    True if it had committed and had replaced old files. Every save starts with this.

    Example:
        >>> rt.save_checkpoint({"w": torch.arange(6.0).view(2, 3)}, "original")
        >>> rt.recover("original")  # that save was not interrupted
        False
    """
    path = Path(directory).expanduser()
    if not os.path.lexists(path / WORKSPACE):
        return False
    with locked(path / WORKSPACE):
        return _recover(path)


def is_file_name(name: object) -> bool:
    """Whether `name` is directly inside whichever directory it is joined to."""
    return isinstance(name, str) and name not in ("", ".", "..", WORKSPACE) and os.path.basename(name) == name


def _recover(directory: Path, *, keep_journal: bool = False) -> bool:
    """Each step leaves a state that this function recovers from, so it may be interrupted too."""
    workspace = directory / WORKSPACE
    with writing_to(str(directory)):
        replaced = False
        if journal := _read_journal(workspace / JOURNAL):
            if os.path.lexists(workspace / journal.staged / journal.new[-1]):
                _undo(directory, journal)
            elif not os.path.lexists(directory / journal.new[-1]) and any((workspace / _OLD).glob("*")):
                raise _needs_a_person(directory, f"has removed {journal.new[-1]}")
            else:
                replaced = bool(journal.old or journal.hidden)
                if replaced:
                    _sync_directory(directory)
                _put_back(directory, journal.hidden)
            if not replaced:
                # Before the staged files go: without them, an undone commit would look like a finished one.
                os.unlink(workspace / JOURNAL)
                if journal.old or journal.hidden:
                    _sync_directory(workspace)
        for entry in list(os.scandir(workspace)):
            if entry.is_dir(follow_symlinks=False):
                shutil.rmtree(entry.path)
            elif entry.name not in (LOCK, JOURNAL):
                os.unlink(entry.path)
        if replaced and not keep_journal:
            os.unlink(workspace / JOURNAL)
        return replaced


def _undo(directory: Path, journal: Journal) -> None:
    staged, old = directory / WORKSPACE / journal.staged, directory / WORKSPACE / _OLD
    arrived = [name for name in journal.new if not os.path.lexists(staged / name)]
    # Another program may have saved here since the interruption, under the very names that we are about to move.
    for name in {journal.new[-1], *journal.old}.difference(arrived):
        if os.path.lexists(directory / name) and (name not in journal.old or os.path.lexists(old / name)):
            raise _needs_a_person(directory, f"has written {name}")
    _move([name for name in arrived if os.path.lexists(directory / name)], directory, staged)
    _put_back(directory, [*journal.hidden, *journal.old])


def _put_back(directory: Path, names: Sequence[str]) -> None:
    """Return those of `names` that were moved out, in reverse order."""
    old = directory / WORKSPACE / _OLD
    for name in reversed(names):
        if os.path.lexists(old / name):
            if os.path.lexists(directory / name):
                raise _needs_a_person(directory, f"has written {name}")
            _sync_directory(directory)  # a file that readers start from must not come back before the rest
            os.rename(old / name, directory / name)
    if names:
        _sync_directory(directory)


def _needs_a_person(directory: Path, change: str) -> CheckpointError:
    return CheckpointError(
        f"A save into {directory} was interrupted, and something else {change} since. "
        f"Take what you need out of {directory / WORKSPACE}, then delete it."
    )


def _move(names: Sequence[str], origin: Path, destination: Path) -> None:
    for name in names:
        os.rename(origin / name, destination / name)


def _read_journal(path: Path) -> Journal | None:
    try:
        journal = Journal(**json.loads(path.read_bytes()))
        # A downloaded directory may hold anything: it must not make us move files outside it.
        names = [journal.staged, *journal.hidden, *journal.old, *journal.new]
        linked = any((path.parent / name).is_symlink() for name in (journal.staged, _OLD))
        if journal.new and all(map(is_file_name, names)) and not linked:
            return journal
    except FileNotFoundError:
        return None
    except (ValueError, TypeError):
        pass
    raise CheckpointError(f"{path} is damaged. Take what you need out of {path.parent}, then delete it.")


def _sync_directory(path: Path) -> None:
    if sys.platform == "win32":  # cannot open a directory; NTFS logs renames in order
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        flush(descriptor)
    finally:
        os.close(descriptor)
