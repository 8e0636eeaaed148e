"""`load_into`, and the choice between its two kinds of target."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.distributed import ProcessGroup

from regiontensor.compat import local_tensor, without_collection
from regiontensor.distributed.collective import together
from regiontensor.distributed.plan import SharedPlan
from regiontensor.filling.copies import Device
from regiontensor.filling.keys import Keys, flattened
from regiontensor.filling.module import ModuleFilling
from regiontensor.filling.state_dict import StateDictFilling
from regiontensor.planning.schedule import Output
from regiontensor.regions.values import Value
from regiontensor.runtime.plan import Plan, Progress
from regiontensor.trace.tensor import RegionTensor
from regiontensor.trace.wrapping import value_of

Target = nn.Module | Mapping[str, Any]
Filling = ModuleFilling | StateDictFilling
"""Making one finds the mistakes and leaves the target as it was. After a plan has written `outputs`, call `finish`."""


def load_into(
    target: Target,
    tensors: Mapping[str, Any],
    *,
    strict: bool = True,
    device: Device = "cpu",
    group: ProcessGroup | None = None,
    progress: Progress | None = None,
    threads: int | None = None,
    buffer_size: int | None = None,
) -> Keys:
    """Fill a module as `load_state_dict` would, or a state dict in place. A mistake leaves the target as it was.

    Of a DTensor, a rank reads only the shard that it holds. Tied tensors stay tied, and one of their names is enough.

    Args:
        strict: Refuse missing and unexpected keys. Otherwise they are returned, as from `load_state_dict`.
        device: Where a module's tensors on the meta device get their memory. A DTensor's mesh decides for it.
        group: A process group whose ranks all make this call. Those that hold the same shard divide its reads and
            exchange the pieces, and live tensors come from the ranks that hold them. A rank that only sends gives an
            empty dict as its target. If one fails, all raise. Without it, nothing is communicated.
        progress, threads, buffer_size: As for `load`.

    Example:
        >>> rt.save_checkpoint({"w": torch.arange(6.0).view(2, 3)}, "original")
        >>> tensors = rt.open_checkpoint("original")
        >>> model = torch.nn.Linear(2, 3)
        >>> rt.load_into(model, {"weight": tensors["w"].T}, strict=False).missing_keys
        ['bias']
        >>> model.weight.tolist()
        [[0.0, 3.0], [1.0, 4.0], [2.0, 5.0]]
    """
    with together(group):
        filling = filling_of(target, tensors, strict, device, group)
    plan_of(filling, tensors, group, threads=threads, buffer_size=buffer_size).execute(progress=progress)
    return filling.keys


def filling_of(
    target: Target, tensors: Mapping[str, Any], strict: bool, device: Device, group: ProcessGroup | None = None
) -> Filling:
    with without_collection():
        if isinstance(target, nn.Module):
            return ModuleFilling(target, tensors, strict, device)
        only_sends = group is not None and isinstance(target, Mapping) and not target
        return StateDictFilling(target, tensors, strict and not only_sends, device)


def plan_of(
    filling: Filling | None,
    tensors: Mapping[str, Any],
    group: ProcessGroup | None,
    fresh: Sequence[Output] = (),
    **options: Any,
) -> Plan:
    """The plan of `filling`, or without one that of the `fresh` outputs, which each run allocates anew."""
    outputs = fresh if filling is None else filling.outputs
    options.setdefault("finish", filling and filling.finish)
    if group is None:
        return Plan(outputs, **options)

    def converted() -> tuple[dict[str, Value], list[str]]:
        values = {name: value_of(each) for name, each in flattened(tensors).items() if isinstance(each, RegionTensor)}
        entries = filling.entries() if filling else {}
        return values, [name for name, entry in entries.items() if local_tensor(entry) is not entry]

    return SharedPlan(outputs, group, shares_reads=filling is not None, converted=converted, **options)
