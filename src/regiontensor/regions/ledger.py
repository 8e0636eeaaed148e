"""What a conversion reads and keeps in memory while it is traced, by the line that causes it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from weakref import WeakKeyDictionary

import torch

from regiontensor.errors import user_line
from regiontensor.units import size_text

_MOST_LINES = 5


class Ledger:
    def __init__(self) -> None:
        self.read: Counter[str] = Counter()
        self.kept: WeakKeyDictionary[torch.UntypedStorage, str] = WeakKeyDictionary()
        self.dropped: set[str] = set()
        """The stored tensors behind values that were computed, and so no longer name them."""

    @contextmanager
    def open(self) -> Iterator[None]:
        token = LEDGER.set(self)
        try:
            yield
        finally:
            LEDGER.reset(token)

    def report(self) -> list[str]:
        """The totals, and the lines with the most. Memory that has been freed since does not count."""
        kept: Counter[str] = Counter()
        for storage, line in self.kept.items():
            kept[line] += storage.nbytes()
        if not (both := self.read + kept):
            return []
        return [
            f"tracing read {size_text(self.read.total())} and kept {size_text(kept.total())}:",
            *[
                f"  {line} read {size_text(self.read[line])} and kept {size_text(kept[line])}"
                for line, _ in both.most_common(_MOST_LINES)
            ],
            *[f"  and {len(both) - _MOST_LINES:,} more"] * (len(both) > _MOST_LINES),
        ]


LEDGER: ContextVar[Ledger | None] = ContextVar("ledger", default=None)


def note_kept(tensor: torch.Tensor) -> torch.Tensor:
    if (ledger := LEDGER.get()) and tensor.layout == torch.strided:
        ledger.kept.setdefault(tensor.untyped_storage(), user_line())
    return tensor
