"""Digests by which ranks compare their values without exchanging them."""

import hashlib
import io
import pickle
import zlib
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch

from regiontensor.algebra.nest import CACHE_SIZE, Nest, coalesce, select
from regiontensor.compat import without_overrides
from regiontensor.io.local import LocalFile
from regiontensor.regions.blocks import Block
from regiontensor.regions.deferred import Call, Result, all_blocks, calls_of, in_dependency_order
from regiontensor.regions.expressions import Expression, flatten
from regiontensor.regions.live import Live
from regiontensor.regions.rows import Rows
from regiontensor.regions.sources import InMemory, Source, Unbound
from regiontensor.regions.values import Value

SIZE = 16
_CHECKED_AT_ONCE = 1 << 22


class Fingerprints:
    """Equal only where the values are. Names and shapes would not do: ranks may slice by hand."""

    def __init__(self, leaves: Mapping[str, Source]) -> None:
        self._leaves = leaves
        self._expressions: dict[Expression | None, bytes | None] = {}

    def of(self, name: str, value: Value) -> bytes | None:
        """None if the value depends on a tensor in memory or a deferred call, which only computing could compare."""
        blocks = []
        for nest, sources, expression in value.blocks:
            if expression not in self._expressions:
                self._expressions[expression] = _digest(flatten(expression, len(sources)))
            is_stored = all(source.origin.named and type(source.origin) is not Live for source in sources)
            if self._expressions[expression] is None or not is_stored:
                return None
            reads = [(source.name, source.dtype, self._origin(source)) for source in sources]
            blocks.append((nest, reads, self._expressions[expression]))
        return _digest((name, value.shape, value.dtype, blocks))

    def _origin(self, source: Source) -> object:
        """Each rank may find its leaves in a checkpoint of its own."""
        return (self._leaves.get(source.name, source) if type(source.origin) is Unbound else source).origin


class Checksums:
    """Digests that differ where ranks made a tensor in different ways, or from different real tensors.

    Unlike fingerprints they take stored tensors by name, since hosts may keep one checkpoint under different paths.
    """

    def __init__(self) -> None:
        self._calls: dict[Call, bytes | None] = {}
        self._seen: set[Call] = set()
        self._of_expression = cache(lambda expression, read_count: _digest(flatten(expression, read_count)))
        self._sources: dict[Source, object] = {}

    def of(self, blocks: list[Block]) -> bytes | None:
        for call in in_dependency_order(calls_of(blocks), self._seen):
            operands = [(each.layout, self.of(each.blocks)) for each in call.arguments]
            self._calls[call] = _digest([call.name, _digest(call.function), *operands])
        return _digest(
            [(nest, [*map(self._of_source, own)], self._of_expression(each, len(own))) for nest, own, each in blocks]
        )

    def of_reads(self, blocks: list[Block]) -> bytes | None:
        """Of the elements that `blocks` depend on, whatever they do with them."""
        reads = {
            (source.name if type(source.origin) is Result else repr(self._of_source(source)), _footprint(nest, column))
            for nest, sources, _ in all_blocks(blocks)
            for column, source in enumerate(sources, 1)
        }
        return _digest(sorted(reads))

    def _of_source(self, source: Source) -> object:
        if isinstance(origin := source.origin, Result):
            return self._calls[origin.call], origin.index
        if source not in self._sources:
            found: object = source.name
            with without_overrides():
                if isinstance(origin, InMemory):
                    found = checksum_of(origin.flat)
                elif isinstance(origin, Rows):
                    found = source.name, zlib.crc32(origin.starts.tobytes())
                elif isinstance(origin, Live):  # without a group, each rank has its own
                    own = origin.state.tensors([origin.name] * (origin.state.group is None)).values()
                    found = source.name, [*map(checksum_of, own)] or origin.state.token
            self._sources[source] = found
        return self._sources[source]


@lru_cache(CACHE_SIZE)
def _footprint(nest: Nest, column: int) -> Nest:
    return coalesce(select(nest, [column]))


def checksum_of(flat: torch.Tensor) -> list[int]:
    return [zlib.crc32(part.cpu().view(torch.uint8).numpy().data) for part in flat.split(_CHECKED_AT_ONCE)]


class _Pickler(pickle.Pickler):
    def reducer_override(self, item: object) -> Any:
        if isinstance(item, torch.Tensor):
            flat = item.resolve_conj().resolve_neg().flatten().clone(memory_format=torch.contiguous_format)
            return _tensor, (item.dtype, item.shape, flat.view(torch.uint8).numpy().tobytes())
        if isinstance(item, LocalFile):
            # It is only ever hashed. The version tells apart the files that each host keeps at one path.
            return tuple, ([item.name, item.version.identity],)
        return NotImplemented


def _tensor(dtype: torch.dtype, shape: torch.Size, data: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy()).view(dtype).view(shape)


def pickled(item: object) -> bytes | None:
    """The same bytes on every rank for equal items. None if it cannot be pickled."""
    pickler = _Pickler(stream := io.BytesIO())
    pickler.fast = True  # no memo, so that the bytes do not depend on which equal objects are the same object
    try:
        pickler.dump(item)
    except (pickle.PicklingError, AttributeError, TypeError):
        return None
    return stream.getvalue()


def _digest(item: object) -> bytes | None:
    data = pickled(item)
    return data and hashlib.blake2b(data, digest_size=SIZE).digest()
