"""The tensor class. It holds a layout and a storage, and hands every operation to a registered rule."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NoReturn

import torch

from regiontensor.algebra.nest import from_fields
from regiontensor.compat import (
    AUTOCAST_KEYS,
    PARAMETER_MARK,
    DispatchMode,
    OpOverload,
    make_wrapper,
    pop_mode,
    push_mode,
    refuse_pointers,
    set_conjugate,
    set_negative,
    without_collection,
    without_subclasses,
)
from regiontensor.errors import CheckpointError
from regiontensor.planning.destinations import Fresh
from regiontensor.regions.deferred import source_names
from regiontensor.regions.layout import CPU, Layout, row_major
from regiontensor.regions.operations import tensors_in
from regiontensor.regions.sources import Source, Unreadable, in_memory
from regiontensor.regions.values import Value
from regiontensor.runtime.plan import Plan
from regiontensor.trace.coordinates import RegionBlock, region_blocks
from regiontensor.trace.eager_types import EagerType, reported_class
from regiontensor.trace.storage import Storage as Storage
from regiontensor.units import counted

Rule = Callable[..., Any]
"""Takes the function or operator, and then its arguments. Gives `NotImplemented` for a case that it leaves."""

FUNCTION_RULES: dict[Any, Rule] = {}
"""For what only Python sees, and for hot calls, by torch function."""

OPERATOR_RULES: dict[OpOverload, Rule] = {}
"""For the ATen operators that all other calls arrive as."""

_META = torch.device("meta")
_STRIDED = torch.strided
_DEVICE = torch.ops.prim.device.default


def _rule_in(rules: dict[Any, Rule], *keys: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        rules.update(dict.fromkeys(keys, rule))
        return rule

    return register


function_rule = partial(_rule_in, FUNCTION_RULES)
operator_rule = partial(_rule_in, OPERATOR_RULES)


class RegionTensor(torch.Tensor, metaclass=EagerType):
    """A CPU tensor that knows where each of its elements comes from, and holds none of them.

    Example:
        >>> w = rt.RegionTensor.leaf("w", (2, 3), torch.float32)
        >>> torch.cat([w, w * 2]).T
        RegionTensor([3, 4], torch.float32, 2 blocks from 'w')
    """

    __slots__ = ("_layout", "_storage")
    _layout: Layout
    _storage: Storage
    _dispatch: ClassVar[Callable[[OpOverload, Sequence[Any], Mapping[str, Any]], Any]]
    _eager: ClassVar[type] = torch.Tensor
    __class__ = reported_class

    @staticmethod
    def leaf(source: str, shape: Sequence[int], dtype: torch.dtype) -> "RegionTensor":
        """A contiguous tensor with no file behind it, whose values are supplied later under the name `source`.

        Example:
            >>> rt.RegionTensor.leaf("w", (2, 3), torch.bfloat16)
            RegionTensor([2, 3], torch.bfloat16, 1 block from 'w')
        """
        layout = row_major(torch.Size(shape), dtype)
        if min(layout.shape, default=0) < 0:
            raise ValueError(f"The leaf {source!r} cannot have the shape {list(shape)}.")
        return wrap(layout, Storage(Source(source, layout.shape, dtype)))

    @property
    def blocks(self) -> list[RegionBlock]:
        """Where the elements come from. No two blocks overlap.

        Example:
            >>> w = rt.RegionTensor.leaf("w", (2, 3), torch.float32)
            >>> [(block.offsets, block.base) for block in torch.cat([w[1:], w[:1]]).blocks]
            [((0, 0), (1, 0)), ((1, 0), (0, 0))]
        """
        with without_collection():
            return list(region_blocks(current(self).blocks, self._layout.shape))

    def sources(self) -> set[str]:
        """The names of the stored tensors and leaves that the elements depend on.

        Example:
            >>> q, k = (rt.RegionTensor.leaf(name, (2, 3), torch.float32) for name in "qk")
            >>> torch.cat([q, k])[2:].sources()
            {'k'}
        """
        return source_names(uncopied(self).blocks)

    def materialize(self, sources: Mapping[str, torch.Tensor] | None = None) -> torch.Tensor:
        """The values, as a new contiguous tensor. `sources` gives the real tensor of each leaf, by name.

        Example:
            >>> w = rt.RegionTensor.leaf("w", (2, 3), torch.float32)
            >>> (w[0] * 2).materialize({"w": torch.ones(2, 3)})
            tensor([2., 2., 2.])
        """
        leaves, sources = {}, sources or {}
        for name in self.sources() & sources.keys() if sources else ():
            tensor = sources[name]
            leaves[name] = in_memory(name, tensor.materialize() if isinstance(tensor, RegionTensor) else tensor)
        return Plan([("the tensor", uncopied(self), Fresh())], leaves=leaves).execute()["the tensor"]

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        names = sorted(self.sources())
        listed = ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
        summary = counted(len(uncopied(self).blocks), "block") + (f" from {listed}" if names else "")
        return f"RegionTensor({list(self._layout.shape)}, {self._layout.dtype}, {summary})"

    def __copy__(self) -> "RegionTensor":
        return rebuilt(self._layout, self._storage, self.requires_grad, vars(self))

    # Converters ask for these all the time, and torch's own would go round through `__torch_function__`.
    shape = property(lambda self: self._layout.shape)
    dtype = property(lambda self: self._layout.dtype)
    ndim = property(lambda self: len(self._layout.shape))
    device = property(lambda self: CPU)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if len(types) > 1 and not all(issubclass(kind, torch.Tensor) for kind in types):
            return NotImplemented  # such as the dimensions of functorch.dim, which come back with plain calls
        keywords = keywords or {}
        with without_subclasses():
            if (rule := FUNCTION_RULES.get(function)) is not None:
                if (result := rule(function, *arguments, **keywords)) is not NotImplemented:
                    return result
            return intercepted(function, *arguments, **keywords)

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:  # type: ignore[override]
        if len(types) > 1 and not _OURS.issuperset(types):
            return NotImplemented  # another subclass, such as DTensor, unwraps itself first
        if operator is _DEVICE:
            return CPU
        with without_subclasses():
            return cls._dispatch(operator, arguments, keywords or {})


class RegionParameter(RegionTensor):
    """What `nn.Parameter` makes of a symbolic tensor."""

    __slots__ = ()
    _eager = torch.nn.Parameter

    def detach(self) -> torch.Tensor:
        detached = super().detach()
        if sys._getframe(1).f_code is torch.nn.Parameter.__new__.__code__:  # it insists that the class stays
            detached.__class__ = RegionParameter
        return detached


def _mark_parameter(tensor: RegionTensor, is_parameter: bool) -> None:
    vars(tensor)[PARAMETER_MARK] = is_parameter
    if not isinstance(tensor, UnreadableTensor):
        tensor.__class__ = RegionParameter if is_parameter else RegionTensor


setattr(RegionTensor, PARAMETER_MARK, property(lambda tensor: vars(tensor).get(PARAMETER_MARK, False), _mark_parameter))


class UnreadableTensor(RegionTensor):
    """A stored tensor that cannot be read. Its shape and dtype may be made up, so any use raises the cause."""

    __slots__ = ()

    def _reason(self) -> str:
        source = self._storage.held
        assert isinstance(source, Source) and isinstance(source.origin, Unreadable)
        return source.origin.reason

    def _refuse(self) -> NoReturn:
        raise CheckpointError(self._reason())

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"RegionTensor(unreadable: {self._reason()})"

    shape = dtype = ndim = property(_refuse)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function not in _NEED_NO_VALUES:
            next(tensor for tensor in tensors_in(arguments, keywords) if isinstance(tensor, cls))._refuse()
        return super().__torch_function__(function, types, arguments, keywords)


_NEED_NO_VALUES = (
    *(torch.Tensor.detach, torch.Tensor.requires_grad_, torch.Tensor.is_inference),
    torch.Tensor.requires_grad.__get__,  # type: ignore[attr-defined]
)
_OURS = frozenset({RegionTensor, RegionParameter, UnreadableTensor, torch.Tensor, torch.nn.Parameter})


class Interception(DispatchMode):
    """A second way to `__torch_dispatch__`. On the usual one, torch first spends half a second importing DTensor."""

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if EagerType in map(type, types):
            if operator is _DEVICE:
                return CPU
            return RegionTensor.__torch_dispatch__(operator, types, arguments, keywords)
        return operator(*arguments, **(keywords or {})) if _OURS.issuperset(types) else NotImplemented

    def call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        push_mode(self)
        try:
            return function(*arguments, **keywords)
        finally:
            pop_mode(None)


intercepted = Interception().call


def in_torch(rule: Rule) -> Rule:
    """Marks a rule that is written in torch calls on its symbolic operands: the mode is off while a rule runs."""
    return partial(intercepted, rule)


def wrap(layout: Layout, storage: Storage) -> RegionTensor:
    """On `meta`, so that no kernel can touch memory, yet reporting `cpu`, so that `device=x.device` makes real data."""
    shape, strides, offset, dtype, conjugate, negative = layout
    held = storage.held
    tensor: RegionTensor = make_wrapper(
        UnreadableTensor if type(held) is Source and type(held.origin) is Unreadable else RegionTensor,
        shape,
        strides,
        offset,
        None,
        dtype,
        _STRIDED,
        _META,
        False,
        False,
        None,
        True,
        False,
        AUTOCAST_KEYS,
    )
    tensor._layout = layout
    tensor._storage = storage
    refuse_pointers(tensor)
    if conjugate or negative:
        set_conjugate(tensor, conjugate)
        set_negative(tensor, negative)
    return tensor


def rebuilt(layout: Layout, storage: Storage, requires_grad: bool, attributes: Mapping[str, Any]) -> RegionTensor:
    tensor = wrap(layout, storage)
    for name, attribute in attributes.items():
        setattr(tensor, name, attribute)
    tensor.requires_grad_(requires_grad)
    return tensor


def new(value: Value) -> RegionTensor:
    """A tensor that aliases no other."""
    return wrap(value.layout, Storage(value.contents))


def current(tensor: RegionTensor) -> Value:
    return tensor._storage.value(tensor._layout)


def uncopied(tensor: RegionTensor) -> Value:
    """Like `current`, but elements in memory are read where they are, so a later write changes it."""
    return from_fields(Value, (tensor._layout, tensor._storage.contents))


def rebind(tensor: RegionTensor, layout: Layout, storage: Storage) -> RegionTensor:
    """Make `tensor` another view, in place."""
    with without_subclasses(), torch.inference_mode(tensor.is_inference()):
        torch.Tensor.data.__set__(tensor, wrap(layout, storage))  # type: ignore[attr-defined]
    tensor._layout, tensor._storage = layout, storage
    return tensor
