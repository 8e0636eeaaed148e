"""Random conversions between random meshes, against eager. REGIONTENSOR_EXAMPLES sets the size of the sweep."""

import os
import random
import shutil
from contextlib import ExitStack
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from meshes import all_placed, local, wiped
from safetensors.torch import save_file
from trace_programs import DTYPES, STORED, Program
from trace_templates import BLOCKS, DEFERRED, VIEWS

import regiontensor as rt
from regiontensor.distributed import requests, writers
from regiontensor.planning import narrowing
from regiontensor.recipes.quantizing import _to_fp8, _to_mxfp4
from regiontensor.testing import first_difference, random_tensor

EXAMPLES = int(os.environ.get("REGIONTENSOR_EXAMPLES", 96))
SEED = int(os.environ.get("REGIONTENSOR_SEED", 0))
TEMPLATES = [*BLOCKS.values(), VIEWS, DEFERRED]


def fp8_by_block(w, height=4, width=8):
    padded = torch.nn.functional.pad(w.float(), (0, -w.shape[1] % width, 0, -w.shape[0] % height))
    blocks = padded.reshape(-1, height, padded.shape[1] // width, width)
    scale = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-9) / 448
    return (blocks / scale).to(torch.float8_e4m3fn).view(padded.shape)[: w.shape[0], : w.shape[1]], scale


CONVERSIONS = [
    lambda a, b, c, **_: [torch.cat([a, b, c.to(a.dtype)]), a, a],
    lambda a, b, **_: [torch.stack([a, b], 1).flatten(0, 1), torch.stack([a.T, b.T]).half()],
    lambda a, **_: [a.view(2, -1, 2, a.shape[1]).transpose(1, 2).reshape(a.shape), a.flip(0, 1), a.float()],
    lambda a, b, v, **_: [a * v, (a + b).to(torch.float8_e5m2), a.float() + b.float(), v.expand_as(a)],
    lambda a, stored, **_: [a * stored, (a * stored[:, :1]).to(torch.float8_e4m3fn), torch.cat([stored, a], 1)],
    lambda a, **_: [*fp8_by_block(a), *fp8_by_block(a.T, 3, 5)],
    lambda a, c, **_: [*_to_fp8(a, "row"), *_to_fp8(c, "tensor"), *_to_fp8(c.T, "row")],
    lambda a, **_: _to_mxfp4("a", a.reshape(-1, 32)),
    lambda a, b, v, **_: [(a * v).abs().amax(1), (a - b).abs().amax(0), a.argmax(1), (a * 0).max(), (a > 0).sum(0)],
    lambda a, b, stored, **_: [a + (b @ stored.T @ stored) / 64, a / a.float().norm(), a.sort(1).values],
    lambda a, c, **_: [torch.bucketize(c / c.abs().amax(1, keepdim=True), torch.linspace(-1, 1, 15)).byte(), a[1, 2]],
    lambda a, c, **_: [a.diagonal(), a.unfold(0, 3, 2), a[1::3, ::2], a.view(torch.uint8), c.view(torch.int16), a[:0]],
]


def check_conversion(chance, seed, directory):
    shape, generator = (4 * chance.randint(1, 9), 8 * chance.randint(1, 5)), torch.Generator().manual_seed(seed)
    real = {name: torch.randn(shape, generator=generator).bfloat16() for name in ("a", "b", "stored")}
    real |= {"c": torch.randn(shape, generator=generator), "v": real["a"][0] + 1}
    save_file({"stored": real["stored"]}, path := directory / f"{dist.get_rank()}.safetensors")
    state = all_placed(chance, {name: tensor for name, tensor in real.items() if name != "stored"})
    opened = rt.open_state_dict(state, group=dist.group.WORLD) | rt.open_checkpoint(path)
    convert = CONVERSIONS[seed % len(CONVERSIONS)]
    check(chance, *[{str(n): each for n, each in enumerate(convert(**side))} for side in (opened, real)], directory)


class LiveProgram(Program):
    def run(self, source):
        """A line that reads values of other ranks is refused, which not all ranks may find."""
        try:
            outcome = super().run(source)
        except AssertionError as error:
            if "other ranks hold parts" not in str(error):
                raise
            outcome = None
        dist.all_gather_object(outcomes := [None] * 4, outcome)
        if None in outcomes:
            raise LookupError
        return outcome


def check_program(chance, seed, directory):
    generator, height = np.random.default_rng(seed), chance.choice([1, 16, 64, 256])
    real = {str(dtype): random_tensor([STORED], dtype, generator) for dtype in dict.fromkeys(DTYPES)}
    state = all_placed(chance, {name: tensor.view(height, -1) for name, tensor in real.items()})
    opened = rt.open_state_dict(state, group=dist.group.WORLD)
    program = LiveProgram((real, {name: tensor.view(-1) for name, tensor in opened.items()}))
    try:
        for _ in range(6):
            program.step(chance.choice(chance.choice(TEMPLATES)), chance.getrandbits(64))
    except LookupError:
        return
    try:
        check(chance, *[{name: side[name] for name in program.names} for side in (program.traced, program.eager)])
    except Exception as error:
        raise AssertionError(str(program)) from error


def check(chance, traced, eager, directory=None):
    group, options = (
        dist.group.WORLD,
        {"buffer_size": chance.choice([None, 600, 5000]), "threads": chance.choice([1, 2])},
    )
    target = all_placed(chance, eager)
    plan = rt.RemapLoadPlanner(traced, **options).plan(target, strict=False, group=group)
    expected = wiped(target)
    for _ in range(2):
        plan.execute()
        for name, tensor in wiped(local(target)).items():
            assert not (difference := first_difference(tensor, expected[name])), f"{name}: {difference}"
    if directory is not None:
        rt.save_checkpoint(traced, directory / "out", max_shard_size=2000, sync=False, group=group, **options)
        if dist.get_rank() == 0:
            rt.save_checkpoint(eager, directory / "alone", max_shard_size=2000, sync=False)
            ours, alone = ({f.name: f.read_bytes() for f in (directory / d).iterdir()} for d in ("out", "alone"))
            assert ours == alone
            shutil.rmtree(directory / "out"), shutil.rmtree(directory / "alone")


def check_seeds(kind, seeds, directory):
    for seed in seeds:
        chance, failure = random.Random(seed), None
        with ExitStack() as stack:  # these tensors are too small for the real thresholds
            stack.enter_context(mock.patch.object(requests, "WORTH_A_MESSAGE", chance.choice([8, 64, 1 << 19])))
            stack.enter_context(mock.patch.object(writers, "_WORTH_A_WRITE", chance.choice([8, 64, 1 << 17])))
            stack.enter_context(mock.patch.object(narrowing, "_MOST_COMBINED", chance.choice([1, 64])))
            try:
                {"conversions": check_conversion, "programs": check_program}[kind](chance, seed, directory)
            except Exception as error:
                raise AssertionError(f"seed {seed}") from (failure := error)
            finally:
                dist.all_gather_object(failures := [None] * 4, failure and f"{failure!r:.200}")
        assert not any(failures), f"seed {seed}: {failures}"


@pytest.mark.parametrize("kind", ["conversions", "programs"])
@pytest.mark.parametrize("count", [12, pytest.param(EXAMPLES, marks=pytest.mark.sweep)], ids=["few", "many"])
def test_random_conversions_between_random_meshes(four, tmp_path, kind, count):
    for first in range(SEED, SEED + count, 12):
        four.run(check_seeds, kind, range(first, first + 12), tmp_path)
