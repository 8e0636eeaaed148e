"""Running a deferred call on its whole operands."""

from collections.abc import Sequence

import torch

from regiontensor.errors import UnsupportedRegionOp
from regiontensor.planning.buffers import temporary
from regiontensor.planning.destinations import Memory
from regiontensor.regions.deferred import Call
from regiontensor.regions.layout import row_major, with_layout


def allocate_operands(memories: Sequence[Memory]) -> None:
    """Not through the allocator, which would keep what each thread has freed."""
    with torch.inference_mode(False):  # a call may write to its operands
        for memory in memories:
            layout, end = memory.room.layout, memory.room.end
            flat = temporary(row_major((end // layout.dtype.itemsize,), layout.dtype))
            memory.tensor, memory.address = with_layout(flat, layout), flat.data_ptr()


def run_call(call: Call, storages: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Its results, with the strides that tracing inferred."""
    with torch.inference_mode(False), torch.no_grad():
        arguments = [with_layout(storage, argument.layout) for storage, argument in zip(storages, call.arguments)]
        if call.promotion not in (None, torch.get_default_dtype()):
            arguments = [each if each.is_floating_point() else each.to(call.promotion) for each in arguments]
        try:
            computed = call.function(*arguments)
        except Exception as error:
            raise RuntimeError(f"{call.name} at {call.line} failed when it ran: {error}") from error
        results = []
        for tensor, (shape, strides, _, dtype, _, _) in zip(computed, call.results, strict=True):
            if (tensor.shape, tensor.dtype) != (shape, dtype) or tensor.layout != torch.strided:
                raise UnsupportedRegionOp(
                    f"{call.name} at {call.line} gave {tensor.dtype} {list(tensor.shape)}, "
                    f"though torch inferred {dtype} {list(shape)}."
                )
            if tensor.stride() != strides or tensor.is_conj() or tensor.is_neg():
                tensor = torch.empty_strided(shape, strides, dtype=dtype).copy_(tensor)
            results.append(tensor)
    return results
