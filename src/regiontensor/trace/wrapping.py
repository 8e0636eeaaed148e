"""From tensors, symbolic or real, to values and back."""

from collections.abc import Sequence
from math import prod

import torch

from regiontensor.compat import local_tensor
from regiontensor.errors import CheckpointError
from regiontensor.regions.layout import CPU, Layout, reach, with_layout
from regiontensor.regions.operations import constant
from regiontensor.regions.values import REAL, Value, filled, of_real
from regiontensor.trace.tensor import RegionTensor, current, uncopied


def value_of(tensor: object, name: str = REAL) -> Value:
    """The value of a tensor to load or save. A real one is not copied: it is read when the plan runs."""
    if isinstance(tensor, RegionTensor):
        if tensor._storage.is_real:
            tensor._storage.freeze()
        return uncopied(tensor)
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name!r} is a {type(tensor).__name__}, not a tensor.")
    if tensor.is_meta:
        raise CheckpointError(f"{name!r} is on the meta device, so it has no values.")
    if local_tensor(tensor) is not tensor:
        raise TypeError(f"{name!r} is a DTensor. Take it from `open_state_dict(state_dict, group=...)` instead.")
    if tensor.layout != torch.strided or tensor.is_quantized or is_wrapper(tensor):
        raise TypeError(
            f"{name!r} is a {type(tensor).__name__} with no plain array of values. Convert it to one first."
        )
    return of_real(tensor.detach(), copy=False)


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass, such as DTensor, whose storage is not its values."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def captured(tensor: torch.Tensor) -> Value:
    """The value of an operand. A real one is copied, since its owner may change it before we run."""
    if isinstance(tensor, RegionTensor):
        return current(tensor)
    tensor = tensor.detach().cpu()
    if tensor.numel() == 1:
        return filled(Layout(tensor.shape, tensor.stride(), 0, tensor.dtype), constant(tensor.clone()))
    return of_real(tensor, copy=True)


def meta_tensor(layout: Layout) -> torch.Tensor:
    return with_layout(torch.empty(layout.offset + reach(layout), dtype=layout.dtype, device="meta"), layout)


def sample(dtype: torch.dtype, shape: Sequence[int] = (1,)) -> torch.Tensor:
    """A tiny real tensor, none of it zero. Calling a kernel on it gives eager's dtypes and errors at little cost."""
    return torch.ones(prod(shape) * dtype.itemsize, dtype=torch.uint8, device=CPU).view(dtype).view(shape)
