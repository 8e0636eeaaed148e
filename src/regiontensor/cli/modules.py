"""Running the file that holds the user's function, and the user's modules that it imports.

No metaclass reaches `type(w) is torch.Tensor`, so in their code the operands of `is` go through `eager_type`.
Nor does it reach `isinstance(w, torch.FloatTensor)`, or `issubclass(type(p), nn.Parameter)`, so they get
versions of those two functions.
"""

import ast
import os
import site
import sys
import sysconfig
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from regiontensor.cli.failures import UsageError, users_code
from regiontensor.compat import without_overrides
from regiontensor.trace.eager_types import eager_type
from regiontensor.trace.tensor import RegionTensor
from regiontensor.trace.wrapping import sample

_EAGER_TYPE = "__eager_type__"
_IDENTITY_TESTS = ("is_", "is_not")
"""Those of `operator`."""

_LIBRARIES = ("torch", "regiontensor")
"""Not the user's, even where they are installed from a checkout."""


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
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder())
    _prepare(module)
    with users_code():
        exec(_compiled(code, path), vars(module))
    return module


def _prepare(module: ModuleType) -> None:
    vars(module).update({_EAGER_TYPE: eager_type, "isinstance": _isinstance, "issubclass": _issubclass})


def _issubclass(kind: type, kinds: Any, /) -> bool:
    return issubclass(kind, kinds) or issubclass(eager_type(kind), kinds)


def _isinstance(value: object, kinds: Any, /) -> bool:
    if isinstance(value, kinds):
        return True
    if not isinstance(value, RegionTensor):
        return False
    with without_overrides():
        return isinstance(sample(value._layout.dtype), kinds)


def _compiled(source: bytes, path: str) -> CodeType:
    # `ast.parse` would show in the traceback of a syntax error.
    tree = compile(source, path, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    assert isinstance(tree, ast.Module)
    for node in list(ast.walk(tree)):
        if isinstance(node, ast.Compare) and any(isinstance(each, ast.Is | ast.IsNot) for each in node.ops):
            operands = [node.left, *node.comparators]
            if sum(not isinstance(operand, ast.Constant) for operand in operands) > 1:
                node.left, *node.comparators = map(_as_in_eager, operands)
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", getattr(node.func, "id", "")) in _IDENTITY_TESTS:
            node.args = [each if isinstance(each, ast.Starred) else _as_in_eager(each) for each in node.args]
    return compile(tree, path, "exec", dont_inherit=True)


def _as_in_eager(operand: ast.expr) -> ast.expr:
    function = ast.copy_location(ast.Name(_EAGER_TYPE, ast.Load()), operand)
    return ast.copy_location(ast.Call(function, [operand], []), operand)


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Cached bytecode is neither read nor written: plain Python shares it."""
        return _compiled(self.get_data(self.path), self.path)

    def exec_module(self, module: ModuleType) -> None:
        _prepare(module)
        super().exec_module(module)


class _Finder:
    """Finds what Python's own finder does, and gives `_Loader` the source files that are not installed."""

    def __init__(self) -> None:
        places = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
        self._installed = tuple([os.path.join(os.path.realpath(place), "") for place in places])

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec and type(loader := spec.loader) is SourceFileLoader and name.partition(".")[0] not in _LIBRARIES:
            directory = os.path.join(os.path.realpath(os.path.dirname(loader.path)), "")
            if not directory.startswith(self._installed):
                spec.loader = _Loader(name, loader.path)
        return spec
