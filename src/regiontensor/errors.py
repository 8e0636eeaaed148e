"""The two errors that users catch, and the line of their code that an operation came from."""

import os
import sys
from types import FrameType

_LIBRARIES = frozenset(
    {"regiontensor", "torch", "einops", "functorch", "safetensors", "numpy", "copy", "contextlib", "functools"}
)
RECIPES = "regiontensor.recipes."
"""These modules count as the user's code."""


class CheckpointError(Exception):
    """A checkpoint cannot be read, written or loaded. The message names the file or tensor, and the cause.

    Example:
        >>> rt.load_into({"w": torch.empty(2)}, {"w": torch.ones(3)})
        Traceback (most recent call last):
        regiontensor.errors.CheckpointError: 'w' has shape [3], but its destination has [2].
    """


class UnsupportedRegionOp(Exception):
    """An operation cannot run on symbolic tensors. The message names it, and the line that called it.

    It is no `TypeError`, which torch's operators swallow: `x += y` would become `x = x + y`, and `x == y` False.

    Example:
        >>> w = rt.RegionTensor.leaf("w", (2, 3), torch.float32)
        >>> w[0, 0].item()
        Traceback (most recent call last):
        regiontensor.errors.UnsupportedRegionOp: Reading values at ...: the leaf 'w' has no file behind it. ...
    """


def user_line() -> str:
    """`file:line` of the innermost caller outside this package and the tensor libraries, or in a recipe."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and (module := frame.f_globals.get("__name__", "")).partition(".")[0] in _LIBRARIES:
        if module.startswith(RECIPES):
            break
        frame = frame.f_back
    return f"{os.fspath(frame.f_code.co_filename)}:{frame.f_lineno}"


def unsupported(operation: object, reason: str) -> UnsupportedRegionOp:
    return UnsupportedRegionOp(f"{operation} at {user_line()}: {reason}")
