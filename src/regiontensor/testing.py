"""Checks for users' own test suites: a conversion must give the same bits on symbolic tensors as on real ones."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import zip_longest
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from safetensors.torch import save_file

from regiontensor.api.load import load, open_checkpoint
from regiontensor.trace.tensor import RegionTensor

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

__all__ = ["assert_matches_eager", "checkpoints", "shard_boxes"]

Box = tuple[slice, ...]
Tensors = Mapping[str, torch.Tensor]

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool)
_UNUSUAL = (0.0, -0.0, 1.0, -1.0, 0.5, 2.5, 1e-7, 1e-40, 65504.0, 3e38, float("inf"), float("-inf"), float("nan"))


def assert_matches_eager(
    convert: Callable[[dict[str, Any]], Tensors],
    tensors: Tensors,
    *,
    boxes: Mapping[str, Sequence[Box]] | None = None,
    threads: int | None = None,
    buffer_size: int | None = None,
) -> None:
    """Run `convert` on copies of `tensors`, and on the same tensors opened from a safetensors file, and compare.

    Names, shapes, dtypes and bits must agree, whole and in shards. One NaN is as good as another.

    Args:
        boxes: Shards to load, by converted name. Each half of each dimension and an inner box are always loaded.
        threads, buffer_size: As for `load`.

    Example:
        >>> def convert(tensors):
        ...     return {"weight": tensors["w"].T.half()}
        >>> rt.testing.assert_matches_eager(convert, {"w": torch.randn(4, 6)})
    """
    real = load(tensors) if any(isinstance(tensor, RegionTensor) for tensor in tensors.values()) else tensors
    real = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in real.items()
    }
    with tempfile.TemporaryDirectory() as directory:
        path = os.path.join(directory, "model.safetensors")
        save_file(real, path)
        with torch.random.fork_rng(devices=[]):  # both runs draw the same random numbers
            expected = _converted(convert, real)
        traced = _converted(convert, open_checkpoint(path))
        if traced.keys() != expected.keys():
            only = [sorted(first.keys() - second.keys()) for first, second in ((expected, traced), (traced, expected))]
            raise AssertionError(f"The names differ: only eager gives {only[0]}, and only tracing gives {only[1]}.")
        if unknown := sorted((boxes or {}).keys() - traced.keys()):
            raise ValueError(f"`boxes` names {unknown}, which the conversion does not give.")
        each = [[(), *_usual_boxes(tensor.shape), *(boxes or {}).get(name, ())] for name, tensor in traced.items()]
        for together in zip_longest(*each):
            shard = {name: box for name, box in zip(traced, together) if box is not None}
            assert_same_bits(traced, expected, shard, threads=threads, buffer_size=buffer_size)


def _converted(convert: Callable[[dict[str, Any]], Tensors], tensors: dict[str, Any]) -> Tensors:
    converted = convert(tensors)
    if not isinstance(converted, Mapping) or not all(isinstance(value, torch.Tensor) for value in converted.values()):
        raise TypeError(f"The conversion must return a dict of tensors, but it returned {converted!r:.80}.")
    return converted


def _usual_boxes(shape: Sequence[int]) -> Iterator[Box]:
    for dimension, size in enumerate(shape):
        if size > 1:
            for half in slice(0, size // 2), slice(size // 2, size):
                yield (*[slice(None)] * dimension, half)
    if max(shape, default=0) > 2:
        yield tuple(slice(1, size - 1) if size > 2 else slice(None) for size in shape)


def assert_same_bits(traced: Tensors, expected: Tensors, boxes: Mapping[str, Box], **options: Any) -> None:
    """Load one box of each tensor named in `boxes`, as one rank would, and compare it with that of `expected`."""
    for name in boxes:
        kinds = [f"{tensor.dtype} {list(tensor.shape)}" for tensor in (traced[name], expected[name])]
        if kinds[0] != kinds[1]:
            raise AssertionError(f"{name!r} is {kinds[0]}, but eager gives {kinds[1]}.")
    loaded = load({name: traced[name][box] if box else traced[name] for name, box in boxes.items()}, **options)
    for name, box in boxes.items():
        if (inner := first_difference(loaded[name], expected[name][box])) is None:
            continue
        shape = expected[name].shape
        ranges = [range(size)[part] for size, part in zip(shape, (*box, *[slice(None)] * len(shape)))]
        index = tuple(positions[position] for positions, position in zip(ranges, inner))
        shard = ", ".join(f"{part.start}:{part.stop}" + f":{part.step}" * (part.step > 1) for part in ranges)
        raise AssertionError(
            f"{name!r} differs from eager at {list(index)}{f' in the shard [{shard}]' if box else ''}: "
            f"{_shown(loaded[name][inner])} instead of {_shown(expected[name][index])}. "
            f"It was {_origin(traced[name][index])}."
        )


def first_difference(first: torch.Tensor, second: torch.Tensor) -> tuple[int, ...] | None:
    """The first index at which two real tensors of one shape and dtype have other bits, and are not both NaN."""
    parts = [_parts(first), _parts(second)]
    differs = (parts[0].view(torch.uint8) != parts[1].view(torch.uint8)).any(1)
    if not differs.any():
        return None
    if first.is_complex() or (first.is_floating_point() and first.dtype != torch.float4_e2m1fn_x2):
        differs &= ~(parts[0].double().isnan() & parts[1].double().isnan()).flatten()
    for position in differs.nonzero()[:1, 0].tolist():
        return tuple(map(int, np.unravel_index(position // (1 + first.is_complex()), first.shape)))
    return None


def _parts(tensor: torch.Tensor) -> torch.Tensor:
    """A column of the real numbers in `tensor`."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1).contiguous()
    return flat.as_strided((len(flat), 1), (1, 1))


def _shown(element: torch.Tensor) -> str:
    bits = "0x" + bytes(_parts(element).view(torch.uint8).flatten().tolist())[::-1].hex()
    return bits if element.dtype == torch.float4_e2m1fn_x2 else f"{element.item()} ({bits})"


def _origin(element: torch.Tensor) -> str:
    if not isinstance(element, RegionTensor):
        return "in a real tensor that the conversion returned"
    (block,) = element.blocks
    places = " and ".join(f"{read.source}{list(read.base)}" for read in block.reads)
    steps = f", through {', '.join(block.post)}" if block.post else ""
    behind = sorted(element.sources() - {read.source for read in block.reads})
    return (f"read from {places}" if places else "a constant") + steps + (f", computed from {behind}" if behind else "")


def checkpoints(
    shapes: Mapping[str, Sequence[int]] | None = None, dtypes: Sequence[torch.dtype] = _DTYPES
) -> "SearchStrategy[dict[str, torch.Tensor]]":
    """A Hypothesis strategy for dicts of real tensors of one of `dtypes`, with zeros, infinities and NaNs among them.

    Args:
        shapes: By name. By default there are a few small tensors, 0-d and empty ones included.

    Example:
        >>> from hypothesis import given, settings
        >>> @settings(max_examples=5)
        ... @given(rt.testing.checkpoints({"w": (2, 3)}))
        ... def test_transpose(tensors):
        ...     rt.testing.assert_matches_eager(lambda given: {"w": given["w"].T}, tensors)
        >>> test_transpose()
    """
    strategies = _strategies()

    def build(shapes: Mapping[str, Sequence[int]], dtype: torch.dtype, seed: int) -> dict[str, torch.Tensor]:
        generator = np.random.default_rng(seed)
        return {name: random_tensor(shape, dtype, generator) for name, shape in shapes.items()}

    names = strategies.from_regex(r"[a-z]{1,8}(\.[a-z0-9]{1,4}){0,2}", fullmatch=True)
    drawn = strategies.dictionaries(
        names, strategies.lists(strategies.integers(0, 6), max_size=4), min_size=1, max_size=4
    )
    each = drawn if shapes is None else strategies.just(shapes)
    parts = each, strategies.sampled_from(dtypes), strategies.integers(0, 2**32 - 1)
    strategy: SearchStrategy[dict[str, torch.Tensor]] = strategies.builds(build, *parts)
    return strategy


def shard_boxes(shape: Sequence[int]) -> "SearchStrategy[Box]":
    """A Hypothesis strategy for boxes within `shape`, as tuples of slices. Some are empty, and some are whole.

    Example:
        >>> from hypothesis import given, settings
        >>> @settings(max_examples=5)
        ... @given(rt.testing.shard_boxes((2, 3)))
        ... def test_shard(box):
        ...     rt.testing.assert_matches_eager(dict, {"w": torch.randn(2, 3)}, boxes={"w": [box]})
        >>> test_shard()
    """
    strategies = _strategies()

    def parts(size: int) -> Any:
        bounds = strategies.tuples(strategies.integers(0, size), strategies.integers(0, size))
        return strategies.just(slice(0, size)) | bounds.map(lambda pair: slice(*sorted(pair)))

    strategy: SearchStrategy[Box] = strategies.tuples(*map(parts, shape))
    return strategy


def random_tensor(shape: Sequence[int], dtype: torch.dtype, generator: np.random.Generator) -> torch.Tensor:
    """Mostly distinct values, so that one in the wrong place shows, and some at the edges of the dtype."""
    size = prod(shape)
    unusual = generator.random(size) < 0.15
    if dtype == torch.bool:
        values: Any = generator.random(size) < 0.5
    elif dtype.is_floating_point or dtype.is_complex:
        values = np.where(unusual, generator.choice(_UNUSUAL, size), 4 * generator.standard_normal(size))
        values = values + 1j * generator.standard_normal(size) if dtype.is_complex else values
    else:
        values = np.where(unusual, generator.integers(-(2**63), 2**63, size), generator.integers(-100, 100, size))
    return torch.from_numpy(values).to(dtype, copy=True).view(tuple(shape))


def _strategies() -> Any:
    try:
        from hypothesis import strategies
    except ImportError as error:
        raise ImportError("These strategies need Hypothesis. Run `pip install 'regiontensor[testing]'`.") from error
    return strategies
