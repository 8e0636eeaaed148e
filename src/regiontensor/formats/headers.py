"""What reading the headers of a checkpoint gives, and the checks and refusals that the formats share."""

import json
import math
import pickle
import struct
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import msgspec
import torch

from regiontensor.errors import CheckpointError
from regiontensor.io.file import File
from regiontensor.regions.layout import Layout, Shape, row_major
from regiontensor.regions.sources import Source

HEADER_LIMIT = 100_000_000
"""In bytes, for a safetensors header or an index."""

RANK_LIMIT = 64

ZIP_MAGIC = b"PK\x03\x04"

_WRONG_STRUCTURE = (
    *(TypeError, LookupError, AttributeError, AssertionError, OverflowError),
    *(EOFError, OSError, NotImplementedError, pickle.UnpicklingError, struct.error),
)


class Pickled(NamedTuple):
    """What `torch.load` would restore of a tensor besides its values."""

    identity: object
    """The same for names that hold one object."""

    is_parameter: bool
    requires_grad: bool


class Checkpoint(dict[str, Source]):
    """The source of each tensor by name, in the order of their data."""

    def __init__(self, sources: Iterable[tuple[str, Source]] = ()) -> None:
        super().__init__(sources)
        self.metadata: dict[str, str] = {}
        self.pickled: dict[str, Pickled] = {}
        self.objects: list[str] = []
        """The names of the stored values that are not tensors."""
        self.versions: dict[str, object] = {}
        """What `state_dict()` noted of each module, by its path."""
        self.files: list[str] = []
        """Their names within the directory. Readers start from the first."""
        self.is_lone_file = False
        """Whether it was opened by the path of a weight file, which may be called anything."""
        self.rank_count = 0
        """How many ranks wrote it, if its files do not record the whole shapes."""

    def layout(self, name: str) -> Layout:
        """How the tensor of that name views its source."""
        source = self[name]
        return source.views[name] if source.views else row_major(source.shape, source.dtype)

    def adopt(self, file: str, part: "Checkpoint") -> None:
        """Take all but the tensors of one of the checkpoint's files."""
        self.files.append(file)
        self.objects += part.objects
        self.versions |= part.versions
        self.pickled.update({name: entry for name, entry in part.pickled.items() if self.get(name) is part[name]})
        for key, text in part.metadata.items():
            if self.metadata.setdefault(key, text) != text and key != "format":
                self.metadata[f"{file}:{key}"] = text


def damaged(file: File, cause: str) -> CheckpointError:
    return CheckpointError(f"{file.name} is damaged: {cause}. Download or save it again.")


@contextmanager
def parsing(file: File, part: str, *, untyped: bool = False) -> Iterator[None]:
    """Blame `part` of the file for a `ValueError`, unless it came from reading the bytes.

    An `untyped` part, such as a pickle, can have any structure, so taking it apart can fail in more ways.
    """
    faults = (ValueError, msgspec.DecodeError, *(_WRONG_STRUCTURE if untyped else ()))
    try:
        yield
    except RecursionError:
        raise damaged(file, f"{part} is nested too deeply") from None
    except faults as error:
        modules = {frame.f_globals.get("__name__") or "" for frame, _ in traceback.walk_tb(error.__traceback__)}
        if any(name.startswith("regiontensor.io") for name in modules):
            raise
        raise damaged(file, f"{part} is malformed ({str(error)[:300] or type(error).__name__})") from error


def read_start(file: File) -> bytearray:
    """The first bytes of the file. Refuses what a failed download leaves."""
    start = file.read_start()
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{file.name} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    if start[:64].lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        raise CheckpointError(f"{file.name} is a web page, not the weights. Use the address of the raw file.")
    return start


def read_whole(file: File) -> bytearray:
    start = read_start(file)
    return start if len(start) == file.size else file.read_bytes(0, file.size)


def check_unique_keys(text: bytes | bytearray, quotes: int) -> None:
    """Refuse JSON with a repeated key, given the `quotes` that the parts which the decoder kept account for.

    A key that was dropped leaves quotes over, so most texts are cleared without the slow parser.
    """
    if text.count(b'"') != quotes:
        json.loads(text, object_pairs_hook=_refuse_repeats)


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> None:
    if len(dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"duplicate key {key!r}")


def checked_naturals(sizes: Any) -> Shape:
    """Sizes, offsets or strides from a file, as a tuple that torch will take."""
    if len(sizes) > RANK_LIMIT:
        raise ValueError(f"a tensor has {len(sizes)} dimensions, over the limit of {RANK_LIMIT}")
    if not all(type(size) is int and 0 <= size < 2**59 for size in sizes):
        raise ValueError("a size, offset or stride is not a natural number that torch can hold")
    return tuple(sizes)


def checked_shape(sizes: Any) -> Shape:
    """Like `checked_naturals`, for sizes whose product must fit too, even when another of them is zero."""
    shape = checked_naturals(sizes)
    if math.prod(filter(None, shape)) >= 2**59:
        raise ValueError(f"the shape {list(shape)} is too large for torch")
    return shape


def is_row_major(shape: Shape, strides: Shape) -> bool:
    expected = row_major(shape, torch.uint8).strides
    return all(size == 1 or stride == wanted for size, stride, wanted in zip(shape, strides, expected))


def read_json_object(file: File) -> dict[str, Any]:
    return json_object(file, bytes(file.read_bytes(0, file.size)))


def json_object(file: File, text: bytes) -> dict[str, Any]:
    # Not msgspec: transformers writes Infinity and NaN.
    with parsing(file, "its JSON"):
        found = json.loads(text)
        if not isinstance(found, dict):
            raise ValueError("it is not an object")
    return found
