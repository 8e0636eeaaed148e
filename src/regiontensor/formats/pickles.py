"""Pickles as data. Nothing that one names is ever imported or called."""

import pickle
from collections.abc import Iterable
from typing import IO, Any

import torch


class StandIn:
    """A class or function that a pickle names, or the record of a call to it and of what was done to the result."""

    __slots__ = ("arguments", "elements", "entries", "name", "state")

    def __init__(self, name: str, arguments: tuple[Any, ...] = ()) -> None:
        self.name, self.arguments = name, arguments
        self.state: Any = None
        self.entries: dict[Any, Any] = {}
        self.elements: list[Any] = []

    def __call__(self, *arguments: Any) -> "StandIn":
        return StandIn(self.name, arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, element: Any) -> None:
        self.elements.append(element)

    add = append

    def extend(self, elements: Iterable[Any]) -> None:
        self.elements.extend(elements)


class _Unpickler(pickle._Unpickler):
    """The one written in Python. The one in C allocates gigabytes when a damaged byte reads as a large memo index."""

    stack: list[Any]
    dispatch = pickle._Unpickler.dispatch.copy()

    def find_class(self, module: str, name: str) -> StandIn:
        return StandIn(f"{module}.{name}")

    def persistent_load(self, identifier: Any) -> StandIn:
        self.references.append(identifier)
        return StandIn("persistent", identifier)

    def get_extension(self, code: int) -> None:
        self.stack.append(StandIn("extension"))  # The registry would hand out real objects.

    def _new_with_keywords(self) -> None:
        self.stack.pop()
        arguments = self.stack.pop()
        self.stack[-1] = self.stack[-1](*arguments)

    references: list[Any]

    dispatch[pickle.NEWOBJ[0]] = dispatch[pickle.REDUCE[0]]
    dispatch[pickle.NEWOBJ_EX[0]] = _new_with_keywords  # type: ignore[assignment]
    dispatch[pickle.BYTEARRAY8[0]] = dispatch[pickle.BINBYTES8[0]]  # It would fill memory before reading.


def unpickle(stream: IO[bytes], references: list[Any] | None = None) -> Any:
    """The next pickle in the stream, as plain values and stand-ins. Its persistent ids are added to `references`."""
    # Python 2 had one type for text and for the bytes of an array, so decoding must lose nothing.
    unpickler = _Unpickler(stream, encoding="utf-8", errors="surrogateescape")
    unpickler.references = [] if references is None else references
    return unpickler.load()


def dtype_of(stand_in: StandIn) -> torch.dtype | None:
    """None if this torch has no such dtype."""
    dtype = vars(torch).get(stand_in.name.removeprefix("torch."))
    return dtype if isinstance(dtype, torch.dtype) else None


def plain_sizes(sizes: Any) -> Any:
    """The tuple within a pickled `torch.Size`. Anything else is returned as it is."""
    return sizes.arguments[0] if isinstance(sizes, StandIn) else sizes
