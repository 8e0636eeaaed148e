"""Convert and load model checkpoints with unchanged torch code."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from regiontensor.api.invert import invert as invert
    from regiontensor.api.live import open_state_dict as open_state_dict
    from regiontensor.api.load import load as load
    from regiontensor.api.load import open_checkpoint as open_checkpoint
    from regiontensor.api.planner import RemapLoadPlanner as RemapLoadPlanner
    from regiontensor.api.planner import RemapStorageReader as RemapStorageReader
    from regiontensor.api.save import save_checkpoint as save_checkpoint
    from regiontensor.errors import CheckpointError as CheckpointError
    from regiontensor.errors import UnsupportedRegionOp as UnsupportedRegionOp
    from regiontensor.filling.targets import load_into as load_into
    from regiontensor.io.commit import recover as recover
    from regiontensor.runtime.plan import Plan as Plan
    from regiontensor.trace.coordinates import RegionBlock as RegionBlock
    from regiontensor.trace.factories import tracing as tracing
    from regiontensor.trace.tensor import RegionTensor as RegionTensor

# Each name is imported on first use: `--help` should not wait for torch, nor a plain load for torch.distributed.
_MODULES = {
    "CheckpointError": "errors",
    "Plan": "runtime.plan",
    "RegionBlock": "trace.coordinates",
    "RegionTensor": "trace.tensor",
    "RemapLoadPlanner": "api.planner",
    "RemapStorageReader": "api.planner",
    "UnsupportedRegionOp": "errors",
    "invert": "api.invert",
    "load": "api.load",
    "load_into": "filling.targets",
    "open_checkpoint": "api.load",
    "open_state_dict": "api.live",
    "recover": "io.commit",
    "save_checkpoint": "api.save",
    "tracing": "trace.factories",
}
_FRONT_ENDS = ("hf", "recipes", "testing")
__all__ = [*_MODULES]


def __dir__() -> list[str]:
    return [*_MODULES, *_FRONT_ENDS]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _FRONT_ENDS:
            return import_module(f"{__name__}.{name}")
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = found = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
        return found
