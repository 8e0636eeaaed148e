"""Pictures show where elements come from, stay small, and keep names as text."""

import math
import re
import runpy
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import regiontensor as rt
from regiontensor.trace.picture import picture
from regiontensor.trace.provenance import CONSTANT, Origins
from regiontensor.trace.wrapping import value_of

IMAGES = Path(__file__).parent.parent / "docs" / "images"
SVG = "{http://www.w3.org/2000/svg}"


def leaf(name, *shape):
    """It has no values, so drawing it cannot have read any."""
    return rt.RegionTensor.leaf(name, shape, torch.float32)


def texts(tensor):
    return [element.text for element in ElementTree.fromstring(picture(tensor)).iter(f"{SVG}text")]


def cells(tensor):
    """The colours that the picture paints: of the result, and then of each source."""
    grids = []
    for group in ElementTree.fromstring(picture(tensor)).iter(f"{SVG}g"):
        painted = {}
        for path in group:
            for numbers in re.findall(r"M(\d+) (\d+)h(\d+)v(\d+)", path.get("d")):
                x, y, width, height = map(int, numbers)
                painted |= {(y + i, x + j): path.get("fill") for i in range(height) for j in range(width)}
        rows, columns = max(painted)
        grids.append(np.array([[painted[i, j] for j in range(columns + 1)] for i in range(rows + 1)]))
    return grids


def links(tensor):
    """The labels that each line of the close-ups joins."""
    root = ElementTree.fromstring(picture(tensor))
    labels = {(text.get("text-anchor"), int(text.get("y")) - 4): text.text for text in root.iter(f"{SVG}text")}
    curves = [re.findall(r"\d+", path.get("d")) for path in root.iter(f"{SVG}path") if "C" in path.get("d")]
    return {labels[None, int(curve[-1])]: labels["end", int(curve[1])] for curve in curves}


CONVERSIONS = {
    "cat": lambda a, b: torch.cat([b, a], 1),
    "interleave": lambda a, b: torch.stack([a, b], 1).flatten(0, 1),
    "transpose": lambda a, b: torch.cat([a, b]).T,
    "flip and step": lambda a, b: torch.cat([a.flip(0), b])[1::3, ::2],
    "rotary": lambda a, b: a.view(2, 2, 4, 4).transpose(1, 2).reshape(16, 4),
    "expand": lambda a, b: b[3].expand(2, 5, 4),
    "pad": lambda a, b: torch.nn.functional.pad(a, (1, 2, 0, 3), value=-1.0),
    "element": lambda a, b: b[5, 2],
}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_origins_are_those_of_eager(name):
    numbered = {"a": torch.arange(64.0).view(16, 4), "b": 1000 + torch.arange(64.0).view(16, 4)}
    expected = CONVERSIONS[name](*numbered.values()).flatten()
    origins = Origins(value_of(CONVERSIONS[name](leaf("a", 16, 4), leaf("b", 16, 4))).blocks)
    found = [
        -1 if number == CONSTANT else numbered[origins.sources[number].name].flatten()[address].item()
        for number, address in zip(*origins.at(np.arange(len(expected))))
    ]
    assert found == expected.tolist()


def test_each_cell_has_the_colour_of_its_origin():
    result, a, b = cells(torch.stack([leaf("a", 16, 4).flip(0), leaf("b", 16, 4).flip(1)], 1).flatten(0, 1))
    assert len({*a.flat, *b.flat}) == 128
    assert (result[::2] == a[::-1]).all()
    assert (result[1::2] == b[:, ::-1]).all()


@pytest.mark.parametrize("ways", [2, 3, 4])
def test_sampling_does_not_hide_an_interleave(ways):
    result, *sources = cells(torch.stack([leaf(f"part{n}", 24576, 8192) for n in range(ways)], 1).flatten(0, 1))
    for row, colours in enumerate(result):
        assert set(colours) <= set(sources[row % ways].flat)


def test_a_close_up_tells_a_rotary_permute_from_its_inverse():
    q = leaf("model.layers.3.q_proj.weight", 8192, 8192)
    forward, inverse = (q.view(64, *split, -1).transpose(1, 2).reshape(q.shape) for split in [(2, 64), (64, 2)])
    assert links(forward) == {f"result[{i}, 0]": f"q_proj.weight[{i // 2 + i % 2 * 64}, 0]" for i in range(16)}
    assert links(inverse) == {f"result[{i}, 0]": f"q_proj.weight[{2 * i}, 0]" for i in range(16)}
    assert links(forward.T)["result[0, 1]"] == "q_proj.weight[64, 0]"
    assert not links(q[100:].T)
    assert "starts at [100, 0]" in texts(q[100:].T)


@pytest.mark.parametrize("file", ["model.safetensors", "model.pt"])
def test_irregular_rows_of_a_stored_tensor(tmp_path, file):
    (save_file if file.endswith("safetensors") else torch.save)({"w": torch.zeros(3000, 4)}, tmp_path / file)
    order = torch.randperm(3000, generator=torch.Generator().manual_seed(0))
    tensor = rt.open_checkpoint(tmp_path)["w"][order]
    (tmp_path / file).unlink()
    assert links(tensor) == {f"result[{i}, 0]": f"w[{order[i]}, 0]" for i in range(16)}


def test_arithmetic_shows_the_weight_and_lists_the_rest():
    tensor = leaf("scale", 16, 1) * leaf("weight", 16, 4) + leaf("b", 16, 2) @ leaf("a", 2, 4)
    result, weight, *_ = cells(tensor)
    assert (result == weight).all()
    assert {"weight [16, 4]", "scale [16, 1]", "<mm> [16, 4]"} <= set(texts(tensor))
    assert "with mul, add" in texts(tensor)[0]


def test_what_has_no_source():
    with rt.tracing():
        tensor = torch.empty(6, 2)
    tensor[:2], tensor[2:4] = leaf("w", 2, 2), 0
    assert {"constant", "never written"} <= set(texts(tensor))
    assert links(tensor)["result[5, 0]"] == "never written"
    assert texts(leaf("w", 0, 3)) == ["[0, 3] float32, 0 blocks"]


def test_size_is_bounded():
    experts = torch.stack([leaf(f"experts.{n}.weight", 2**14, 2**14) for n in range(3000)])
    unrelated = torch.cat([leaf(f"name{n}", 3, 96).roll(n, 1) for n in range(1000)])
    chequered = torch.stack([leaf(name, 48, 48) for name in "abcd"]).view(2, 2, 48, 48).permute(2, 0, 3, 1)
    for tensor in experts, unrelated, chequered.reshape(96, 96), leaf("x" * 10**6, 2**29, 2**29).T:
        assert len(picture(tensor)) < 80_000
    assert f"experts.*.weight {[2**14] * 2} \N{MULTIPLICATION SIGN} 3,000" in texts(experts)
    assert "994 more sources" in texts(unrelated)
    assert math.prod(cells(experts)[0].shape) <= 96 * 96


def test_names_stay_text():
    name = """"'><script>&amp;</svg>"""
    tensor = leaf(name + "\0\ud800", 4).flip(0)
    tags = {element.tag.removeprefix(SVG) for element in ElementTree.fromstring(picture(tensor)).iter()}
    assert tags == {"svg", "title", "text", "g", "path", "rect"}
    assert f"{name}\ufffd\ufffd [4]" in texts(tensor)


def test_the_pictures_of_the_manual_are_current():
    for name, text in runpy.run_path(str(IMAGES / "draw.py"))["pictures"]().items():
        assert (IMAGES / name).read_text(encoding="utf-8") == text, "Run `python docs/images/draw.py`."
