"""Wrapper subclasses, such as torchao's. Tracing a wrapper's own `copy_` shows what its inner tensors are to hold."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from operator import is_not
from typing import Any

import torch

from regiontensor.compat import like, local_tensor, with_overrides
from regiontensor.errors import CheckpointError
from regiontensor.regions.deferred import all_blocks
from regiontensor.regions.sources import InMemory, Source
from regiontensor.regions.values import Value
from regiontensor.trace.looks import realizations
from regiontensor.trace.tensor import RegionTensor, new
from regiontensor.trace.wrapping import value_of

Change = Callable[[torch.Tensor], torch.Tensor]


@cache
def _flattens(kind: type) -> bool:
    return hasattr(kind, "__tensor_flatten__") and hasattr(kind, "__tensor_unflatten__")


def wraps(tensor: Any) -> bool:
    """Whether it names its inner tensors, as it must for `torch.compile`. A DTensor does not count."""
    return _flattens(type(tensor)) and local_tensor(tensor) is tensor and tensor.layout == torch.strided  # type: ignore[arg-type]


def inner_tensors(tensor: Any, path: str = "") -> dict[str, torch.Tensor]:
    """The innermost tensors of a wrapper, by `path` and their attributes. Any other tensor is its own."""
    if not wraps(tensor):
        return {path: tensor}
    parts = [inner_tensors(getattr(tensor, name), f"{path}.{name}") for name in tensor.__tensor_flatten__()[0]]
    return {name: inner for part in parts for name, inner in part.items()}


def with_inner(tensor: Any, change: Change) -> torch.Tensor:
    """A new wrapper with the settings of `tensor`, around what `change` makes of each innermost tensor."""
    if not wraps(tensor):
        return change(tensor)
    names, settings = tensor.__tensor_flatten__()
    inner = {name: with_inner(getattr(tensor, name), change) for name in names}
    wrapper: torch.Tensor = type(tensor).__tensor_unflatten__(inner, settings, tensor.shape, tensor.stride())
    # Marks and caches, which are no part of the settings.
    others = {
        name: each for name, each in vars(tensor).items() if name not in names and vars(wrapper).get(name) is None
    }
    vars(wrapper).update(others)
    return wrapper


def with_memory(old: torch.Tensor, memory: list[torch.Tensor]) -> torch.Tensor:
    """A tensor, wrapper or DTensor like `old`, whose innermost tensors are `memory`."""
    remaining = iter(memory)
    local = with_inner(local_tensor(old), lambda _: next(remaining))
    return local.requires_grad_(old.requires_grad) if wraps(old) else like(old, local)


@contextmanager
def borrowing() -> Iterator[Callable[[torch.Tensor], RegionTensor]]:
    """Gives a function that makes any tensor symbolic. A real one is not copied: it is read when the plan runs."""
    before, values = realizations(), []

    def borrow(tensor: torch.Tensor) -> RegionTensor:
        value = value_of(tensor)
        values.extend([] if isinstance(tensor, RegionTensor) else [value])
        return new(value)

    with torch.no_grad():
        yield borrow
    if realizations() != before:  # what was read is part of the trace, so a later run must not mix it with new values
        for source in _sources(values):
            assert isinstance(source.origin, InMemory)
            source.origin.flat.data = source.origin.flat.clone()


def _sources(values: list[Value]) -> set[Source]:
    return {source for value in values for block in all_blocks(value.blocks) for source in block.sources}


def traced_copy(name: str, tensor: torch.Tensor, source: torch.Tensor, shard: Change) -> dict[str, torch.Tensor]:
    """What `tensor.copy_(shard(source))` would write into inner tensors, by their names. It changes nothing."""
    inner = inner_tensors(tensor, name)

    def present(each: torch.Tensor) -> RegionTensor:
        return new(value_of(RegionTensor.leaf(name, each.shape, each.dtype) if each.is_meta else each))

    with borrowing() as borrow:
        twin, given = with_inner(tensor, present), with_inner(source, borrow)
        before, attributes = inner_tensors(twin, name), _attributes(twin)
        old = {path: value_of(each) for path, each in before.items()}
        try:
            with with_overrides():
                twin.copy_(shard(given))
        except Exception as error:
            raise CheckpointError(
                f"{name!r} is a {type(tensor).__name__}, and copying a {source.__class__.__name__} into it fails. "
                f"If one is quantised, quantise the other in the same way. {type(error).__name__}: {error}"
            ) from error
        after = {path: value_of(each) for path, each in inner_tensors(twin, name).items()}
    now = _attributes(twin)
    if (
        len(now) != len(attributes)
        or any(map(is_not, now, attributes))
        or not after.keys() == old.keys() <= inner.keys()
    ):
        raise _refusal(name, tensor, "changes its attributes")
    changed = {path: value for path, value in after.items() if value != old[path]}
    if any((value.shape, value.dtype) != (inner[path].shape, inner[path].dtype) for path, value in changed.items()):
        raise _refusal(name, tensor, "changes the shape or dtype of an inner tensor")
    written = {inner[path].untyped_storage() for path in changed}
    overwritten = [value for path, value in old.items() if inner[path].untyped_storage() in written]
    if _sources(overwritten) & _sources(list(changed.values())):
        raise _refusal(name, tensor, "needs the old values of an inner tensor that it writes")
    if not changed and tensor.numel():
        raise _refusal(name, tensor, "writes none of its inner tensors")
    return {path: new(value) for path, value in changed.items()}


def _attributes(tensor: Any) -> list[object]:
    """Those of a wrapper and of the wrappers inside it, but for their inner tensors."""
    if not wraps(tensor):
        return []
    names = tensor.__tensor_flatten__()[0]
    own = [attribute for name, attribute in vars(tensor).items() if name not in names]
    return own + [attribute for name in names for attribute in _attributes(getattr(tensor, name))]


def _refusal(name: str, tensor: torch.Tensor, cause: str) -> CheckpointError:
    return CheckpointError(
        f"{name!r} is a {type(tensor).__name__}, whose `copy_` {cause}, so a plan cannot fill it. "
        "Load before wrapping it, or pass real tensors to `load_state_dict`."
    )
