"""Random conversions of large tensors, from cached and uncached files at odd offsets, against eager."""

import os
import random
from math import prod

import pytest
import torch
from safetensors.torch import load_file
from stored import entry, write_raw

import regiontensor as rt
from regiontensor.io import system
from regiontensor.testing import first_difference

FP8 = torch.float8_e4m3fn
DTYPES = {"U8": torch.uint8, "BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "I64": torch.int64}
TABLE = torch.linspace(-6, 6, 16).bfloat16()


def seeded(chance):
    return torch.Generator().manual_seed(chance.getrandbits(32))


def divisor(chance, number):
    return chance.choice([each for each in range(1, min(number, 512) + 1) if number % each == 0])


def step(chance, x, other):
    """One operation on `x`. `other` is the result of the same steps so far on another stored tensor."""
    axis = chance.randrange(x.ndim)
    length, before = x.shape[axis], (slice(None),) * axis
    first = chance.randrange(length // 2 + 1)
    match chance.randrange(18):
        case 0 | 1:
            return x.permute(chance.sample(range(x.ndim), x.ndim))
        case 2 if x.ndim < 5:
            return x.unflatten(axis, chance.choice([(divisor(chance, length), -1), (-1, divisor(chance, length))]))
        case 3 if axis:
            return x.flatten(axis - 1, axis)
        case 4:
            return x[(*before, slice(first, None, chance.choice([1, 1, 2, 3, 70])))]
        case 5:
            return chance.choice(x.chunk(chance.choice([2, 3, 8]), axis))
        case 6:
            return x.flip(axis)
        case 7:
            return torch.cat([x, chance.choice([x, other]).narrow(axis, first, length - first)], axis)
        case 8 if x.ndim < 5:
            return torch.stack([x, other], chance.choice([axis, -1]))
        case 9:
            return x.to(chance.choice([torch.float16, torch.bfloat16, torch.float32, torch.float64]))
        case 10:
            return chance.choice([x * other.narrow(axis, first, 1), x - other.flip(axis), x * 3])
        case 11 | 12:
            order = torch.randperm(length, generator=seeded(chance))
            return x.index_select(axis, chance.choice([order, order[first:].sort().values, order // 2]))
        case 13:
            return x.roll(first, axis)
        case 14:
            return torch.nn.functional.pad(x, [0, 0] * (x.ndim - 1 - axis) + [chance.randrange(3), 5], value=1)
        case 15:
            x = x.clone()
            place = (*before, slice(first, None, chance.choice([1, 2, 5])))
            x[place] = other[place]
            return x
        case 16 if x.dtype == torch.uint8:
            widened = x.view(FP8).float()
            scaled = widened * other.narrow(axis, first, 1).view(torch.float8_e5m2).float()
            return chance.choice([widened, scaled.bfloat16(), TABLE[(x >> 4).int()] * TABLE[(other & 15).int()]])
        case 17:
            return x - other.amax(axis, keepdim=True)
    return x


def convert(seed, tensors):
    chance, x, other, results = random.Random(seed), tensors["x"], tensors["y"], {}
    for index in range(chance.randint(1, 6)):
        each = chance.getrandbits(32)
        x, other = step(random.Random(each), x, other), step(random.Random(each), other, x)
        if chance.random() < 0.2:
            results[f"step {index}"] = x
        if x.numel() > 2 * tensors["x"].numel():
            break
    return results | {"x": x, "y": other}


def store(chance, path, elements):
    """Two tensors of one shape, with a few bytes before each."""
    kind, columns = chance.choice(["U8", "U8", *DTYPES]), chance.choice([3, 16, 96, 257, 384, 1024, 2880, 40_000])
    shape, dtype = [max(elements // columns // 4, 1) * chance.choice([4, 5]), columns], DTYPES[kind]
    tensors, header, data = {}, {}, b""
    for name in "xy":
        values = torch.rand(shape, generator=seeded(chance)) * 256
        tensors[name] = (values - 128 if dtype.is_floating_point else values).to(dtype)
        padding = torch.zeros(chance.choice([0, 1, 7, 4096]), dtype=torch.uint8)
        for key, own, tensor in (f"before {name}", "U8", padding), (name, kind, tensors[name]):
            header[key] = entry(own, list(tensor.shape), len(data), len(data) + tensor.nbytes)
            data += tensor.view(torch.uint8).numpy().tobytes()
    write_raw(path, header, data)
    return tensors


def place_in(chance, like):
    """A strided view with the shape of `like`, as a function of a flat tensor, and the size that this must have."""
    order = chance.sample(range(like.ndim), like.ndim) if chance.random() < 0.5 else list(range(like.ndim))
    margins = [(0, 1)] * like.ndim
    margins[chance.randrange(like.ndim)] = chance.choice([(0, 1), (1, 1), (3, 1), (0, 2)])
    shape = [first + like.shape[axis] * pitch for axis, (first, pitch) in zip(order, margins)]
    box = tuple(slice(first, None, pitch) for first, pitch in margins)
    return lambda flat: flat[5:-5].view(shape)[box].movedim(list(range(like.ndim)), order), prod(shape) + 10


def check(seed, directory, elements, device="cpu"):
    chance, path = random.Random(seed), directory / "in.safetensors"
    expected = convert(seed, store(chance, path, elements))
    traced = convert(seed, rt.open_checkpoint(path))

    def options():
        if system.LINUX and chance.random() < 0.4:
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        sizes = [None, None, elements // 2 + 1, 3 * elements, 20 * elements]
        return {"threads": chance.choice([None, 1, 3, 7]), "buffer_size": chance.choice(sizes)}

    loaded = rt.load(traced, device=device, **options())
    rt.save_checkpoint(traced, directory / "out", **options())
    saved = load_file(directory / "out" / "model.safetensors")
    rt.save_checkpoint({name: each.to(device) for name, each in expected.items()}, directory / "real", **options())
    from_real = load_file(directory / "real" / "model.safetensors")
    views, sizes = zip(*[place_in(chance, tensor) for tensor in expected.values()])
    flats = [
        torch.full((size,), 77, dtype=tensor.dtype, device=device) for size, tensor in zip(sizes, expected.values())
    ]
    rt.load_into({name: view(flat) for name, view, flat in zip(expected, views, flats)}, traced, **options())
    for (name, tensor), view, flat in zip(expected.items(), views, flats):
        assert first_difference(loaded[name].cpu(), tensor) is None, f"load of {name}"
        assert first_difference(saved[name], tensor) is None, f"save of {name}"
        assert first_difference(from_real[name], tensor) is None, f"save of the real {name}"
        surrounded = torch.full_like(flat, 77, device="cpu")
        view(surrounded).copy_(tensor)
        assert first_difference(flat.cpu(), surrounded) is None, f"load into {name}"


@pytest.mark.parametrize("seed", range(25))
def test_against_eager(seed, tmp_path):
    check(seed, tmp_path, 1_200_000 if seed % 10 == 0 else 100_000)


@pytest.mark.parametrize("seed", range(100, 160))
def test_with_the_means_for_large_tensors_on_small_ones(seed, tmp_path, monkeypatch):
    monkeypatch.setattr("regiontensor.planning.interleaving._WORTH_JOINING", 1)
    monkeypatch.setattr("regiontensor.runtime.kernels._WORTH_PAIRS", 1)
    monkeypatch.setattr("regiontensor.planning.tasks._SHORT_ROW", 1)
    check(seed, tmp_path, 8_000)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("seed", range(200, 350))
def test_on_a_gpu(seed, tmp_path):
    check(seed, tmp_path, 3_000_000 if seed % 10 == 0 else 100_000, "cuda")
