"""Saving with a process group."""

import errno
import os
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import World
from safetensors.torch import save_file

import regiontensor as rt


@pytest.fixture(scope="module", params=[2, 4])
def world(request):
    with World(request.param) as world:
        yield world


@pytest.fixture
def source(tmp_path):
    generator = torch.Generator().manual_seed(0)
    tensors = {
        "large": torch.randn(301, 67, generator=generator),
        "gate": torch.randn(9, 7, generator=generator).bfloat16(),
        "up": torch.randn(9, 7, generator=generator).bfloat16(),
    }
    (tmp_path / "source").mkdir()
    save_file(tensors, tmp_path / "source" / "model.safetensors")
    return tmp_path / "source"


def converted(source):
    tensors = rt.open_checkpoint(source)
    return {
        "fused": torch.stack([tensors["gate"], tensors["up"]], 1).flatten(0, 1),
        "large": tensors["large"].t(),
        "gate": tensors["gate"],
        "up": tensors["up"] * 2,
        "product": tensors["large"][:5] @ tensors["large"][:3].t(),
        "real": torch.arange(1001, dtype=torch.int16),
        "empty": torch.ones(0, 3),
        "scalar": torch.tensor(2.5, dtype=torch.float64),
    }


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def save(source, destination, options):
    rt.save_checkpoint(converted(source), destination, **{"group": dist.group.WORLD} | options)
    assert not any(name.startswith(".") for name in os.listdir(destination))


@pytest.mark.parametrize("max_shard_size", ["5GB", 300])
def test_the_files_are_those_of_one_process(world, source, tmp_path, max_shard_size):
    rt.save_checkpoint(converted(source), tmp_path / "alone", max_shard_size=max_shard_size)
    world.run(save, source, tmp_path / "together", {"max_shard_size": max_shard_size})
    assert contents(tmp_path / "together") == contents(tmp_path / "alone")


def bytes_written(source, destination):
    progress = mock.Mock()
    rt.save_checkpoint(rt.open_checkpoint(source), destination, group=dist.group.WORLD, progress=progress)
    return progress.call_args.args[0]


def test_shares_are_equal_even_when_one_tensor_is_most_of_the_data(world, source, tmp_path):
    shares = world.run(bytes_written, source, tmp_path / "together")
    assert sum(shares) == sum(tensor.nbytes for tensor in rt.load(rt.open_checkpoint(source)).values())
    assert max(shares) - min(shares) <= 4


def test_in_place(world, source, tmp_path):
    rt.save_checkpoint(converted(source), tmp_path / "alone", max_shard_size=300)
    world.run(save, source, source, {"max_shard_size": 300, "overwrite": True})
    assert contents(source) == contents(tmp_path / "alone")


def save_real(tensors, destination):
    if dist.get_rank():
        tensors = dict(reversed(tensors.items()))
    rt.save_checkpoint({k: torch.tensor(v) for k, v in tensors.items()}, destination, group=dist.group.WORLD)


@pytest.mark.parametrize("numbers", [{}, {"a": 1}, {"a": [1, 2], "b": [3], "c": []}])
def test_fewer_elements_than_ranks_and_keys_in_another_order(world, tmp_path, numbers):
    rt.save_checkpoint({name: torch.tensor(value) for name, value in numbers.items()}, tmp_path / "alone")
    world.run(save_real, numbers, tmp_path / "together")
    assert contents(tmp_path / "together") == contents(tmp_path / "alone")


def save_from_last(count, source, destination):
    members = list(range(dist.get_world_size()))[-count:]
    group = dist.new_group(members) if count > 1 else None
    if dist.get_rank() in members:
        save(source, destination, {"group": group})
    elif group is not None:
        with pytest.raises(ValueError, match="not in `group`"):
            save(source, destination, {"group": group})


@pytest.mark.parametrize("count", [1, 2], ids=["no group", "subgroup"])
def test_only_the_ranks_of_the_group_take_part(world, source, tmp_path, count):
    rt.save_checkpoint(converted(source), tmp_path / "alone")
    world.run(save_from_last, count, source, tmp_path / "together")
    assert contents(tmp_path / "together") == contents(tmp_path / "alone")


def save_with_fault(fault, rank, source, destination):
    tensors, options = converted(source), {"overwrite": True, "group": dist.group.WORLD}
    with ExitStack() as patches:
        if dist.get_rank() == rank % dist.get_world_size():
            match fault:
                case "not a tensor":
                    tensors["real"] = "text"
                case "name":
                    del tensors["up"]
                case "shape":
                    tensors["up"] = tensors["up"].t()
                case "dtype":
                    tensors["up"] = tensors["up"].half()
                case "real values":
                    tensors["real"][-1] = 0
                case "own slice":
                    tensors["gate"] = tensors["gate"].flip(0)
                case "operand":
                    large = rt.open_checkpoint(source)["large"]
                    tensors["product"] = large[5:10] @ large[:3].t()
                case "factor":
                    tensors["up"] = rt.open_checkpoint(source)["up"] * 3
                case "shard size":
                    options["max_shard_size"] = 300
                case "refusal":
                    options["overwrite"] = False
                case "other directory":
                    destination = destination.with_name("elsewhere")
                case "interrupt":
                    options["progress"] = mock.Mock(side_effect=KeyboardInterrupt)
                case "death":
                    options["progress"] = lambda *_: os._exit(1)
                case "pwrite" | "fsync" | "rename":
                    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                    patches.enter_context(mock.patch.object(os, fault, side_effect=full))
        rt.save_checkpoint(tensors, destination, **options)


@pytest.mark.parametrize(
    ("fault", "rank", "cause"),
    [
        ("not a tensor", -1, "real"),
        ("name", -1, "'up' is missing here"),
        ("name", 0, "and missing on rank 0"),
        ("shape", -1, "'up' is torch.bfloat16 of shape (7, 9) here"),
        ("dtype", -1, "'up' is torch.float16"),
        ("real values", -1, "'real' is made from other values"),
        ("own slice", 0, "'gate' is made from other values"),
        ("operand", -1, "'product' is made from other values"),
        ("factor", -1, "'up' is made from other values"),
        ("shard size", -1, "max_shard_size is 300"),
        ("refusal", 0, "already holds a checkpoint"),
        ("other directory", -1, "elsewhere"),
        ("interrupt", -1, "KeyboardInterrupt"),
        ("pwrite", 0, "No space left"),
        ("pwrite", -1, "No space left"),
        ("fsync", -1, "No space left"),
        ("rename", 0, "No space left"),
    ],
)
def test_a_failure_on_one_rank_raises_on_all_and_commits_nothing(world, source, fault, rank, cause):
    before = contents(source)
    for error in world.errors(save_with_fault, fault, rank, source, source):
        assert cause in error.splitlines()[-1]
    assert contents(source) == before


def test_a_rank_that_dies_commits_nothing(source):
    before = contents(source)
    with World(2) as world:
        survivor, dead = world.errors(save_with_fault, "death", 1, source, source)
    assert dead == "died"
    assert "Another rank has died" in survivor
    assert contents(source) == before
