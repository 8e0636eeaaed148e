"""Operations that blocks cannot express. They run on whole operands: deferred if possible, and else eagerly."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch

from regiontensor.compat import (
    OpOverload,
    operator_path,
    out_parameters,
    parameters,
    portable_kernel,
    structured_kernel,
    written_parameters,
)
from regiontensor.regions.costs import charge
from regiontensor.regions.deferred import Call
from regiontensor.regions.layout import Layout, is_dense, layout_of, reach, row_major
from regiontensor.regions.ledger import note_kept
from regiontensor.regions.operations import BoundOperator, Slot, constant, map_arguments, tensors_in
from regiontensor.regions.reductions import slicing_of
from regiontensor.regions.values import Value, filled
from regiontensor.trace.history import before_look
from regiontensor.trace.looks import realized
from regiontensor.trace.rules.views import fit_output
from regiontensor.trace.rules.writes import assign, check_overlap
from regiontensor.trace.tensor import Interception, RegionTensor, Storage, wrap
from regiontensor.trace.wrapping import captured, meta_tensor, sample

DRAWS = ("normal_", "uniform_", "random_", "bernoulli_", "exponential_", "geometric_", "cauchy_", "log_normal_")


def written_tensors(operator: object, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[torch.Tensor]:
    if not isinstance(operator, OpOverload):
        return tensors_in(keywords.get("out"))
    if not written_parameters(operator):
        return []
    named = dict(zip(parameters(operator), arguments), **keywords)
    return tensors_in([named.get(name) for name in written_parameters(operator)])


class _Invocation:
    """A call taken apart: each distinct tensor has a slot."""

    def __init__(self, operator: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        self.tensors = list({id(tensor): tensor for tensor in tensors_in(arguments, keywords)}.values())
        slots = {id(tensor): Slot(index) for index, tensor in enumerate(self.tensors)}
        self.function = BoundOperator(
            operator, *map_arguments(lambda t: slots[id(t)], torch.Tensor, (arguments, keywords))
        )
        self.written = sorted({slots[id(tensor)].index for tensor in written_tensors(operator, arguments, keywords)})
        self.name = operator_path(operator)[1] if isinstance(operator, OpOverload) else operator.__name__
        outs = out_parameters(operator) if isinstance(operator, OpOverload) else ("out",)
        inputs = (
            arguments[self.name in DRAWS :],
            [keywords[name] for name in keywords if name not in outs],
        )
        self._read = {id(tensor) for tensor in tensors_in(inputs)}
        # Each operand gets memory of its own, so the kernel would not see its writes to one in another.
        for written, other in product([self.tensors[index] for index in self.written], self.tensors):
            if isinstance(written, RegionTensor) and not written._storage.is_real:
                check_overlap(self.name, written, other)

    def load(self) -> list[torch.Tensor]:
        """The operands as real tensors. One whose storage is in memory is a view of that."""
        for index, tensor in enumerate(self.tensors):
            if isinstance(tensor, RegionTensor) and id(tensor) in self._read:
                before_look(tensor, index in self.written)
        reals = [
            (Storage.view if index in self.written else Storage.seen)(each._storage, each._layout)
            if isinstance(each, RegionTensor)
            else each
            for index, each in enumerate(self.tensors)
        ]
        values = [self.value(tensor) for tensor, real in zip(self.tensors, reals) if real is None]
        loaded = iter(realized(values) if values else ())
        return [next(loaded) if real is None else real for real in reals]

    def value(self, tensor: torch.Tensor) -> Value:
        """What the call sees of `tensor`. If it will only overwrite it, nothing is read."""
        if id(tensor) in self._read:
            return captured(tensor)
        layout = layout_of(tensor)._replace(offset=0)
        return Value(layout, filled(row_major((reach(layout),), layout.dtype), constant(sample(layout.dtype))).contents)

    @property
    def has_only_integers(self) -> bool:
        """Whether no operand or argument gives the call a floating-point dtype, so that it would take the default."""
        given = [*self.function.arguments, *self.function.keywords.values()]
        floats = [tensor for tensor in self.tensors if tensor.is_floating_point() or tensor.is_complex()]
        return self._read.isdisjoint(map(id, floats)) and torch.dtype not in map(type, given)

    def promotion(self, results: Sequence[Layout]) -> torch.dtype | None:
        """The default dtype, if the call computes in that."""
        dtypes = {layout.dtype.to_real() for layout in results}
        compares = dtypes == {torch.bool} and all(tensor.dtype != torch.bool for tensor in self.tensors)
        compares &= float in map(type, [*self.function.arguments, *self.function.keywords.values()])
        computes = compares or any(dtype.is_floating_point for dtype in dtypes)
        return torch.get_default_dtype() if computes and self.has_only_integers else None

    def store(self, tensor: torch.Tensor, value: Value) -> None:
        assert isinstance(tensor, RegionTensor)
        fit_output(tensor, value.layout)
        assign(self.name, tensor, value)


def run_eagerly(operator: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Read the operands and call eager. New tensors come back real."""
    invocation = _Invocation(operator, arguments, keywords)
    tensors = invocation.tensors
    reals = invocation.load()
    result = invocation.function(*reals)
    for index in invocation.written:
        tensor, real = tensors[index], reals[index]
        if isinstance(tensor, RegionTensor):
            tensor._storage.note_change()
            if not tensor._storage.is_real:
                invocation.store(tensor, captured(real))
            elif real.shape != tensor.shape:  # `out=` has resized it
                fit_output(tensor, layout_of(real))
    originals = {id(reals[index]): tensors[index] for index in invocation.written}
    mapped = map_arguments(lambda t: originals[id(t)] if id(t) in originals else note_kept(t), torch.Tensor, result)
    return _like(result, mapped)


def run_in_memory(operator: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """As `run_eagerly`, but new tensors are symbolic, so that their type does not depend on what was computed."""

    def wrapped(tensor: torch.Tensor) -> torch.Tensor:
        if (
            isinstance(tensor, RegionTensor)
            or not tensor.is_cpu
            or tensor.layout != torch.strided
            or tensor.is_quantized
        ):
            return tensor
        return wrap(layout_of(tensor), Storage.of(tensor, is_aliased=False))

    result = run_eagerly(operator, *arguments, **keywords)
    return _like(result, map_arguments(wrapped, torch.Tensor, result))


@dataclass
class _Outputs:
    """All that a call produces: the operands that it wrote to, and then the other tensors that it returned."""

    function: BoundOperator
    written: list[int]

    def __call__(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return self.among(tensors, self.function(*tensors))

    def among(self, tensors: Sequence[torch.Tensor], result: Any) -> list[torch.Tensor]:
        written = [tensors[index] for index in self.written]
        return written + [tensor for tensor in tensors_in(result) if not any(tensor is other for other in written)]


class _Inference(Interception):
    """Prefers the CPU's own checks and layouts to meta kernels, which import the compiler and often follow CUDA."""

    def __init__(self, allocating: str | None = None) -> None:
        super().__init__()
        self._allocating = allocating

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords, name = keywords or {}, operator_path(operator)[1].removesuffix("_")
        if name == self._allocating and (outs := [keywords[out] for out in out_parameters(operator)]):
            return tuple(outs) if len(outs) > 1 else outs[0]
        # `sort` only passes its arguments on to a structured overload.
        if kernel := (portable_kernel if operator is torch.ops.aten.sort.default else structured_kernel)(operator):
            return _Inference(name).call(kernel, *arguments, **keywords)
        return operator(*arguments, **keywords)


def defer(operator: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Learn the layouts of the results on the meta device, and leave the work for load time."""
    invocation = _Invocation(operator, arguments, keywords)
    tensors, written = invocation.tensors, invocation.written
    outputs = _Outputs(invocation.function, written)
    is_free = not any(tensor.numel() for tensor in tensors if isinstance(tensor, RegionTensor))
    if is_free or torch.device(keywords.get("device") or "cpu").type != "cpu":
        return run_eagerly(operator, *arguments, **keywords)
    metas = [meta_tensor(layout_of(tensor)) for tensor in tensors]
    on_meta = {**invocation.function.keywords, **({"device": "meta"} if "device" in keywords else {})}
    try:
        result = _Inference().call(BoundOperator(operator, invocation.function.arguments, on_meta), *metas)
        produced = outputs.among(metas, result)
    except Exception:
        # Either the shape depends on values, or the call is wrong. Only eager can tell which.
        return run_eagerly(operator, *arguments, **keywords)
    if not all(tensor.is_meta and tensor.layout == torch.strided and not tensor.is_quantized for tensor in produced):
        return run_eagerly(operator, *arguments, **keywords)
    layouts = [_own_layout(tensor) for tensor in produced]
    promotion = invocation.promotion(layouts)
    new_dtypes = {layout.dtype.to_real() for layout in layouts[len(written) :]}
    if promotion and new_dtypes - {promotion, torch.bool}:  # some meta kernels ignore the default dtype
        return run_eagerly(operator, *arguments, **keywords)
    call = Call(invocation.name, outputs, [invocation.value(tensor).as_argument() for tensor in tensors], layouts)
    call.promotion, call.writes = promotion, bool(written)
    if any(layout.shape for layout in layouts):  # a loss first grows its 0-d `out`, and would warn of that
        call.into = invocation.function.with_out(len(tensors))
    charge(call.blocks)
    if isinstance(operator, OpOverload) and layouts:
        call.slicing = slicing_of(operator, dict(zip(parameters(operator), arguments), **keywords), layouts[0].dtype)
    for index, slot in enumerate(written):
        invocation.store(tensors[slot], Value(layouts[index], call.contents(index)))
    symbolic = [tensors[slot] for slot in written]
    symbolic += [wrap(layouts[index], Storage(call.source(index))) for index in range(len(written), len(layouts))]
    replacements = {id(meta): tensor for meta, tensor in zip(produced, symbolic)}
    return _like(result, map_arguments(lambda meta: replacements[id(meta)], torch.Tensor, result))


def _own_layout(tensor: torch.Tensor) -> Layout:
    layout = Layout(tensor.shape, tensor.stride(), 0, tensor.dtype)
    return layout if is_dense(layout) else row_major(tensor.shape, tensor.dtype)


def _like(original: Any, mapped: Any) -> Any:
    """`mapped`, as the same kind of named tuple as `original`."""
    return type(original)(mapped) if isinstance(original, tuple) else mapped
