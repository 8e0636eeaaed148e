"""Digests that are equal in two processes only where their values are."""

import hashlib
import io
import pickle
from collections.abc import Mapping
from typing import Any

import torch

from regiontensor.regions.expressions import Expression, flatten
from regiontensor.regions.sources import Source
from regiontensor.regions.values import Value, is_named
from regiontensor.storage.local import LocalFile

SIZE = 16


class Fingerprints:
    """Names and shapes would not do: ranks that slice by hand load different values under one name."""

    def __init__(self, leaves: Mapping[str, Source]) -> None:
        self._leaves = leaves
        self._expressions: dict[Expression | None, bytes | None] = {}

    def of(self, name: str, value: Value) -> bytes | None:
        """None if the value depends on a real tensor or a deferred call, which only computing could compare."""
        blocks = []
        for nest, sources, expression in value.blocks:
            if expression not in self._expressions:
                self._expressions[expression] = _digest(flatten(expression, len(sources)))
            if self._expressions[expression] is None or not all(map(is_named, sources)):
                return None
            reads = [(source.name, source.dtype, self._origin(source)) for source in sources]
            blocks.append((nest, reads, self._expressions[expression]))
        return _digest((name, value.shape, value.dtype, blocks))

    def _origin(self, source: Source) -> object:
        """Each rank may find its leaves in a checkpoint of its own."""
        return source.origin or self._leaves.get(source.name, source).origin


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
