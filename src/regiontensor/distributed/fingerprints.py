"""Digests by which ranks compare their values without exchanging them."""

import hashlib
import io
import pickle
import zlib
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch

from regiontensor.compat import without_overrides
from regiontensor.io.local import LocalFile
from regiontensor.regions.blocks import Block
from regiontensor.regions.deferred import Call, Result, calls_of, in_dependency_order
from regiontensor.regions.expressions import Expression, flatten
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
        """None if the value depends on a real tensor or a deferred call, which only computing could compare."""
        blocks = []
        for nest, sources, expression in value.blocks:
            if expression not in self._expressions:
                self._expressions[expression] = _digest(flatten(expression, len(sources)))
            if self._expressions[expression] is None or not all(source.origin.named for source in sources):
                return None
            reads = [(source.name, source.dtype, self._origin(source)) for source in sources]
            blocks.append((nest, reads, self._expressions[expression]))
        return _digest((name, value.shape, value.dtype, blocks))

    def _origin(self, source: Source) -> object:
        """Each rank may find its leaves in a checkpoint of its own."""
        return (self._leaves.get(source.name, source) if type(source.origin) is Unbound else source).origin


def checksums(values: Mapping[str, Value]) -> dict[str, bytes | None]:
    """Digests that differ where ranks made a tensor in different ways, or from different real tensors.

    Unlike fingerprints they take stored tensors by name, since hosts may keep one checkpoint under different paths.
    """
    calls: dict[Call, bytes | None] = {}
    seen: set[Call] = set()

    @cache
    def of_expression(expression: Expression | None, read_count: int) -> bytes | None:
        return _digest(flatten(expression, read_count))

    @cache
    def of_source(source: Source) -> object:
        if isinstance(origin := source.origin, InMemory):
            parts = origin.flat.split(_CHECKED_AT_ONCE)
            return [zlib.crc32(part.cpu().view(torch.uint8).numpy().data) for part in parts]
        if isinstance(origin, Result):
            return calls[origin.call], origin.index
        return (source.name, zlib.crc32(origin.starts.tobytes())) if isinstance(origin, Rows) else source.name

    def of_blocks(blocks: list[Block]) -> bytes | None:
        for call in in_dependency_order(calls_of(blocks), seen):
            calls[call] = _digest([call.name, *[of_blocks(argument.blocks) for argument in call.arguments]])
        return _digest(
            [(nest, [*map(of_source, reads)], of_expression(each, len(reads))) for nest, reads, each in blocks]
        )

    with without_overrides():
        return {name: of_blocks(value.blocks) for name, value in values.items()}


class _Pickler(pickle.Pickler):
    """Its output is hashed and never loaded."""

    def reducer_override(self, item: object) -> Any:
        if isinstance(item, torch.Tensor):
            flat = item.resolve_conj().resolve_neg().flatten().clone(memory_format=torch.contiguous_format)
            return tuple, ([item.dtype, item.shape, flat.view(torch.uint8).numpy().tobytes()],)
        if isinstance(item, LocalFile):
            # The version tells apart the files that each host keeps at one path.
            return tuple, ([item.name, item.version.identity],)
        return NotImplemented


def _digest(item: object) -> bytes | None:
    pickler = _Pickler(stream := io.BytesIO())
    pickler.fast = True  # no memo, so that the bytes do not depend on which equal objects are the same object
    try:
        pickler.dump(item)
    except (pickle.PicklingError, AttributeError, TypeError):
        return None
    return hashlib.blake2b(stream.getvalue(), digest_size=SIZE).digest()
