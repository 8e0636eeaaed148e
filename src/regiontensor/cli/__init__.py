"""The command line. Each command is the module of its name, imported only once the arguments are understood."""

import gc
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from regiontensor.cli.arguments import parser
from regiontensor.cli.failures import describe

_ERROR, _INTERRUPTED, _BROKEN_PIPE = 2, 130, 141


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and give its exit status."""
    options = parser().parse_args(arguments)
    try:
        if arguments is None:  # the process is ours: no collection, at exit least of all, need walk torch's objects
            gc.disable()
            import_module(f"{__name__}.{options.command}")
            gc.freeze()
            gc.enable()
        command = import_module(f"{__name__}.{options.command}")
        status: int = command.run(options)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        print("regiontensor: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:  # `| head` has seen enough, and Python would complain again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        sys.stderr.write(describe(error) + "\n")  # one write, so that the messages of ranks do not mingle
        return _ERROR
