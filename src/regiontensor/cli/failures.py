"""What users read when a command fails: one message, or a traceback of their own code."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from regiontensor.errors import RECIPES, CheckpointError, UnsupportedRegionOp

_EXPLAINED = (CheckpointError, UnsupportedRegionOp)


class UsageError(Exception):
    """The command cannot be done as it was given."""


class ConversionFault(Exception):
    """The user's code raised. The message is its traceback."""


@contextmanager
def users_code() -> Iterator[None]:
    """What the block raises is the user's fault, so its traceback begins and ends in their code."""
    try:
        yield
    except (*_EXPLAINED, BrokenPipeError):
        raise
    except SystemExit as error:  # its status may be 0, though nothing was converted
        raise UsageError(
            f"The code given to --with exited ({error.code}). "
            'Make the function return its tensors, and put a script\'s own work under `if __name__ == "__main__"`.'
        ) from None
    except Exception as error:
        report = traceback.TracebackException.from_exception(error)
        modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
        report.stack[:] = [
            frame
            for frame, module in zip(report.stack, modules)
            if module.startswith(RECIPES) or module.partition(".")[0] not in ("regiontensor", "torch")
        ]
        raise ConversionFault("".join(report.format(chain=False)).rstrip()) from error


def describe(error: Exception) -> str:
    if isinstance(error, ConversionFault):
        return str(error)
    kind = "" if isinstance(error, (*_EXPLAINED, UsageError, OSError)) else f"{type(error).__name__}: "
    return f"regiontensor: error: {kind}{error}"
