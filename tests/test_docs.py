"""The manual is true: its code runs, and its links lead somewhere."""

import re
import sys
import types
from pathlib import Path
from urllib.parse import unquote

import pytest
import torch

import regiontensor as rt

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(?P<info>.*)\n(?P<code>(?s:.*?))^```$", re.MULTILINE)
LINK = re.compile(r"""\]\(([^)\s]+)[^)]*\)|\b(?:src|href)="([^"]+)"|^\[[^]]+\]: +(\S+)""", re.MULTILINE)


def blocks(page, info):
    """Compiled so that a traceback gives the line of the page."""
    text = page.read_text(encoding="utf-8")
    return [
        compile("\n" * text.count("\n", 0, match.start("code")) + match["code"], str(page), "exec")
        for match in FENCE.finditer(text)
        if match["info"].strip() == info
    ]


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ +(.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.strip().lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    blocks(page, 'python title="not run"')  # these must at least compile
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.chdir(tmp_path)
    if page.name == "README.md":  # its example starts from the reader's own checkpoint
        shapes = {"q": (4096, 4096), "k": (1024, 4096), "v": (1024, 4096)}
        rt.save_checkpoint(
            {name: torch.ones((), dtype=torch.uint8).expand(shapes[name]) for name in shapes}, "original"
        )
    for code in blocks(page, "python"):
        exec(code, vars(module))


def test_the_api_page_lists_the_public_names():
    listed = re.findall(r"^\| `(\w+)[(`]", prose(ROOT / "docs" / "api.md"), re.MULTILINE)
    modules = rt, rt.hf, rt.recipes, rt.testing
    assert set(listed) == {*(name for module in modules for name in module.__all__), "blocks", "sources", "materialize"}


def test_relative_links_resolve():
    broken = []
    for page in PAGES:
        for target in map("".join, LINK.findall(re.sub(r"`[^`\n]*`", "", prose(page)))):
            if not re.match(r"[a-z]+:", target):
                path, _, anchor = unquote(target).partition("#")
                file = page.parent / path if path else page
                if not file.exists() or (anchor and file.suffix == ".md" and anchor not in anchors(file)):
                    broken.append(f"{page.name}: {target}")
    assert not broken
