"""Running the file that holds the user's function."""

import os
import sys
from pathlib import Path
from types import ModuleType

from regiontensor.cli.failures import UsageError, users_code


def run_file(path: str) -> ModuleType:
    """As `python FILE` runs it, so that it can import its neighbours, but not under the name `__main__`."""
    try:
        code = Path(path).read_bytes()
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}. Give --with FILE.py:FUNCTION.") from None
    module = ModuleType(f"_conversion_{Path(path).stem}")
    module.__file__ = os.path.abspath(path)
    sys.modules[module.__name__] = module
    sys.path.insert(0, os.path.dirname(module.__file__))
    with users_code():
        exec(compile(code, path, "exec"), vars(module))
    return module
