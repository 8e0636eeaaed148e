"""Symbolic tensors out of nothing, and the operators that torch itself builds by allocating and copying."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from regiontensor.compat import OpOverload, portable_kernel
from regiontensor.regions.blocks import Contents
from regiontensor.regions.layout import layout_of, reach
from regiontensor.trace.tensor import Interception, Storage, wrap

aten = torch.ops.aten

COMPOSED = frozenset(
    {
        *("zeros", "ones", "full", "empty_like", "zeros_like", "ones_like", "full_like"),
        *("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"),
        *("constant_pad_nd", "block_diag", "diag_embed", "repeat", "rot90"),
        *("select_scatter", "slice_scatter", "diagonal_scatter", "as_strided_scatter"),
        *("embedding", "index_put", "fill", "copy"),
        *("rand", "randn", "rand_like", "randn_like", "randint_like", "bernoulli"),
    }
)
"""With the `*_copy` family, the operators whose portable kernels only move elements or draw them."""

_FACTORIES = frozenset(
    {torch.empty, torch.empty_strided, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn}
    | {torch.empty_like, torch.zeros_like, torch.ones_like, torch.full_like}
    | {torch.Tensor.new_empty, torch.Tensor.new_zeros, torch.Tensor.new_ones, torch.Tensor.new_full}
)


class _SymbolicAllocation(Interception):
    """While it is on, new CPU tensors are symbolic."""

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if operator in (aten.empty.memory_format, aten.empty_strided.default):
            on_cpu = torch.device(keywords.get("device") or "cpu").type == "cpu" and not keywords.get("pin_memory")
            if on_cpu and keywords.get("layout") in (None, torch.strided):
                layout = layout_of(operator(*arguments, **{**keywords, "device": "meta"}))
                return wrap(layout, Storage(Contents([], reach(layout), layout.dtype)))
        elif operator.overloadpacket.__name__ in COMPOSED and "out" not in keywords and portable_kernel(operator):
            return compose(operator, *arguments, **keywords)
        return super().__torch_dispatch__(operator, types, arguments, keywords)


_allocating = _SymbolicAllocation().call


def compose(operator: OpOverload, *arguments: Any, **keywords: Any) -> Any:
    kernel = portable_kernel(operator)
    assert kernel is not None
    return _allocating(kernel, *arguments, **keywords)


class _Tracing(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if function in _FACTORIES and keywords.get("out") is None:
            made = _allocating(function, *arguments, **keywords)
            # An empty tensor has nothing to save, and `torch.load` makes one to attach real memory to.
            return made if made.numel() else function(*arguments, **keywords)
        return function(*arguments, **keywords)


@contextmanager
def tracing() -> Iterator[None]:
    """Within the block, `torch.zeros`, `empty`, `full` and the like are symbolic, so filling them reads nothing.

    Example:
        >>> w = rt.RegionTensor.leaf("w", (2, 3), torch.float32)
        >>> with rt.tracing():
        ...     padded = torch.zeros(4, 3)
        >>> padded[:2] = w
        >>> padded[:2].sources(), padded[2:].sources()
        ({'w'}, set())
    """
    with _Tracing():
        yield
