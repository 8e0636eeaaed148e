"""What the names of a plan stood for when it was made, so that it can refuse to use memory that they have left."""

from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter, is_
from typing import Any, NoReturn

from torch import Tensor, UntypedStorage

from regiontensor.compat import local_tensor, without_overrides
from regiontensor.errors import CheckpointError
from regiontensor.filling.copies import is_plain
from regiontensor.filling.wrappers import inner_tensors, wraps
from regiontensor.trace.tensor import RegionTensor

_LAYOUT: tuple[Callable[[Tensor], object], ...] = (
    *(attrgetter("shape"), Tensor.stride, Tensor.storage_offset),
    *(attrgetter("dtype"), Tensor.is_conj, Tensor.is_neg),
)


class Bindings:
    """`entries` gives what the sources or the destinations hold at that moment, by name.

    Each run checks thousands of tensors, so each property is compared for all of them in one pass without Python.
    """

    def __init__(self, role: str, entries: Callable[[], Mapping[str, Any]]) -> None:
        self._role, self._entries = role, entries
        self.accept()

    def accept(self) -> None:
        """Take the present state for the planned one."""
        self._planned = planned = dict(self._entries())
        with without_overrides():
            tensors = {name: entry for name, entry in planned.items() if isinstance(entry, Tensor)}
            self._wrappers = {name: each for name, each in tensors.items() if wraps(local_tensor(each))}
            self._inner = self._inner_now()
            tensors |= self._inner
            self._symbolic = {name: each for name, each in tensors.items() if isinstance(each, RegionTensor)}
            self._real = {name: each for name, each in tensors.items() if is_plain(local_tensor(each))}
            self._has_shards = any(local_tensor(each) is not each for each in self._real.values())
            self._columns = [column for _, column in self._read()]

    def check(self) -> None:
        self._compare(self._entries(), self._planned)
        with without_overrides():
            self._compare(self._inner_now(), self._inner)
            for (names, column), old in zip(self._read(), self._columns):
                if column != old:
                    self._refuse(next(name for name, new, was in zip(names, column, old) if new != was))

    def _compare(self, now: Mapping[str, Any], planned: Mapping[str, Any]) -> None:
        if list(now) != list(planned) or not all(map(is_, now.values(), planned.values())):
            for name in {**planned, **now}:
                if name not in now or name not in planned or now[name] is not planned[name]:
                    self._refuse(name)

    def _inner_now(self) -> dict[str, Tensor]:
        parts = [inner_tensors(local_tensor(wrapper), name) for name, wrapper in self._wrappers.items()]
        return {name: inner for part in parts for name, inner in part.items()}

    def _read(self) -> Iterator[tuple[Mapping[str, Any], list[Any]]]:
        for attribute in "_storage", "_storage.version", "_layout":
            yield self._symbolic, list(map(attrgetter(attribute), self._symbolic.values()))
        real = list(map(local_tensor, self._real.values()) if self._has_shards else self._real.values())
        yield self._real, (storages := list(map(Tensor.untyped_storage, real)))
        yield self._real, list(map(UntypedStorage.nbytes, storages))
        for read in _LAYOUT:
            yield self._real, list(map(read, real))

    def _refuse(self, name: str) -> NoReturn:
        raise CheckpointError(
            f"The {self._role} {name!r} was moved, cast or replaced after the plan was made. "
            "Make a new plan, or change tensors in place, as `copy_` does."
        )
