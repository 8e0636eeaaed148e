"""Running a deferred call on its whole operands."""

from collections.abc import Sequence

import torch

from regiontensor.errors import UnsupportedRegionOp
from regiontensor.regions.deferred import Call
from regiontensor.regions.layout import with_layout
from regiontensor.regions.operations import tensors_in
from regiontensor.runtime.buffers import temporary


def run_call(call: Call, storages: Sequence[torch.Tensor], place: torch.Tensor | None) -> list[torch.Tensor]:
    """Its results, with the strides that tracing inferred. A `place` has the storage for the only one."""
    assert call.function is not None
    with torch.inference_mode(False), torch.no_grad():
        arguments = [with_layout(storage, argument.layout) for storage, argument in zip(storages, call.arguments)]
        if call.promotion not in (None, torch.get_default_dtype()):
            arguments = [each if each.is_floating_point() else each.to(call.promotion) for each in arguments]
        if place is not None:  # it may be an inference tensor
            place = torch.empty(0, dtype=place.dtype, device=place.device).set_(place.untyped_storage())
        try:
            if call.into:  # torch would allocate small pages, whose first touch can cost more than the operation
                outs = [temporary(each) if place is None else with_layout(place, each) for each in call.results]
                computed = tensors_in(call.into(*arguments, *outs))
            else:
                computed = list(call.function(*arguments))
        except Exception as error:
            raise RuntimeError(f"{call.name} at {call.line} failed when it ran: {error}") from error
        results = []
        for tensor, (shape, strides, _, dtype, _, _) in zip(computed, call.results, strict=True):
            if (tensor.shape, tensor.dtype) != (shape, dtype) or tensor.layout != torch.strided:
                raise UnsupportedRegionOp(
                    f"{call.name} at {call.line} gave {tensor.dtype} {list(tensor.shape)}, "
                    f"though torch inferred {dtype} {list(shape)}."
                )
            if tensor.stride() != strides or tensor.storage_offset() or tensor.is_conj() or tensor.is_neg():
                tensor = torch.empty_strided(shape, strides, dtype=dtype).copy_(tensor)
            results.append(tensor)
    return results
