"""What each rank reads, as Linux counts it. Run with `-s` to see the figures.

`read_bytes` is what came from the disk, by any route, so each rank gets a copy of the file that is not in the cache.
`rchar` is what read calls returned, which leaves out what is gathered from a mapping of the cache.
"""

import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, empty

import regiontensor as rt

COUNTERS = Path("/proc/self/io")
pytestmark = pytest.mark.skipif(not COUNTERS.exists(), reason="needs Linux's I/O counters")

CONVERSIONS = {
    "plain": lambda t: t["q"],
    "cat": lambda t: torch.cat([t["q"], t["k"]]),
    "rotary": lambda t: t["q"].view(16, 2, 32, -1).transpose(1, 2).reshape(1024, -1),
    "grouped": lambda t: torch.cat([t["q"].view(4, 256, -1), t["k"].view(4, 64, -1)], 1).flatten(0, 1),
    "experts": lambda t: torch.stack([t[f"expert.{n}"] for n in range(8)]).transpose(1, 2),
    "narrow": lambda t: t["narrow"],
}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("bytes") / "model.safetensors"
    shapes = {"q": (1024, 8192), "k": (256, 8192), "narrow": (1024, 2048)}
    shapes |= {f"expert.{n}": (256, 1024) for n in range(8)}
    save_file({name: torch.ones(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}, path)
    return path


def counter(name):
    return int(dict(line.split(": ") for line in COUNTERS.read_text().splitlines())[name])


def measure(file, conversion, placement, together, name):
    """The bytes that the counter `name` saw, over those of this rank's shard."""
    copy = file.with_name(f"{dist.get_rank()}.safetensors")
    if not copy.exists():
        shutil.copy(file, copy)
    if together:  # ranks share reads only of one and the same file
        copy = file
    converted = {"w": CONVERSIONS[conversion](rt.open_checkpoint(copy))}
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    target = {"w": empty(converted["w"].shape, dtype=torch.bfloat16, device_mesh=mesh, placements=[placement])}
    group = dist.group.WORLD if together else None
    rt.load_into(target, converted, group=group)  # so that no import is counted
    if name == "read_bytes":
        with open(copy) as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    local, before = target["w"].to_local().zero_(), counter(name)
    rt.load_into(target, converted, group=group)
    ratio = (counter(name) - before) / local.nbytes
    assert local.eq(1).all()
    return ratio


def ratios(four, file, conversion, placement, together=False, name="read_bytes"):
    found = four.run(measure, file, conversion, placement, together, name)
    if name == "read_bytes" and not any(found):
        pytest.skip("the temporary directory is not on a disk")
    print(f"\n{conversion}, {placement!r}, {name}: {min(found):.3f} to {max(found):.3f} times the shard")
    return found


@pytest.mark.parametrize("conversion", ["plain", "cat", "rotary", "grouped", "experts"])
@pytest.mark.parametrize("name", ["read_bytes", "rchar"])
def test_a_rank_reads_its_rows_or_experts_and_no_more(four, file, conversion, name):
    assert all(1 <= ratio <= 1.05 for ratio in ratios(four, file, conversion, Shard(0), name=name))


@pytest.mark.parametrize(("conversion", "run"), [("plain", 4096), ("narrow", 1024)])
def test_columns_cost_the_pages_that_they_touch(four, file, conversion, run):
    pages = (run + os.sysconf("SC_PAGE_SIZE")) / run
    assert all(1 <= ratio <= 1.05 * min(pages, 4) for ratio in ratios(four, file, conversion, Shard(1)))


@pytest.mark.parametrize("conversion", ["plain", "rotary", "experts"])
def test_a_group_of_replicas_reads_each_byte_once(four, file, conversion):
    assert all(1 <= 4 * ratio <= 1.05 for ratio in ratios(four, file, conversion, Replicate(), True, "rchar"))
