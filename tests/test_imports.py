"""Imports run one way, in the order that the architecture page gives."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "src" / "regiontensor"
TABLE = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8").split("## Layers")[1].split("\n## ")[0]
ROWS = [[re.findall(r"`(\w+)`", cell) for cell in line.split("|")] for line in TABLE.splitlines() if line[:3] == "| `"]
LAYERS = {name: index for index, row in enumerate(ROWS) for name in row[1]}
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
    if not (path.parent == PACKAGE and path.name.startswith("__"))
}


def imports_of(module):
    """Those inside functions and those for types too."""
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            for alias in node.names:
                yield name if (name := f"{node.module}.{alias.name}") in MODULES else node.module


def layer_of(module):
    return LAYERS[module.split(".")[1]]


def test_the_page_lists_the_modules_that_exist():
    assert LAYERS.keys() == {module.split(".")[1] for module in MODULES}


def test_no_module_imports_from_a_later_row_or_what_its_row_forbids():
    wrong = [
        (module, imported)
        for module in MODULES
        for imported in imports_of(module)
        if imported == "regiontensor"
        or imported.split(".")[0] in ROWS[layer_of(module)][3]
        or (imported in MODULES and layer_of(imported) > layer_of(module))
    ]
    assert not wrong


def test_there_is_no_cycle():
    graph = {module: set(imports_of(module)) & MODULES.keys() for module in MODULES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == MODULES.keys()
