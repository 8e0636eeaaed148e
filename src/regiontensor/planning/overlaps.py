"""Destinations that share memory, of which the last must win."""

from collections.abc import Mapping

import torch

from regiontensor.algebra.join import join
from regiontensor.algebra.nest import Nest, coalesce, is_ordered, strided
from regiontensor.algebra.split import TooFragmented
from regiontensor.regions.blocks import Block, Contents
from regiontensor.regions.layout import layout_of, reach


def depths(tensors: Mapping[int, torch.Tensor]) -> dict[int, int]:
    """For each that shares a byte with an earlier one, a number greater than that one's. The others count as 0."""
    clusters: list[list[int]] = []
    end = 0
    for start, index in sorted([(tensor.data_ptr(), index) for index, tensor in tensors.items()]):
        if start >= end:
            clusters.append([])
        clusters[-1].append(index)
        end = max(end, start + reach(layout_of(tensors[index])) * tensors[index].dtype.itemsize)
    found: dict[int, int] = {}
    for cluster in [sorted(cluster) for cluster in clusters if len(cluster) > 1]:
        blocks = {index: Block(_bytes(tensors[index]), ()) for index in cluster if tensors[index].numel()}
        owners = {id(block): index for index, block in blocks.items()}
        contents = Contents(list(blocks.values()), 0, torch.uint8)
        deepest = None
        for index, (nest, _, _) in blocks.items():
            # Where views are nested, one comparison then settles each.
            if deepest is not None and _overlap(nest, blocks[deepest].nest):
                found[index] = found.get(deepest, 0) + 1
            else:
                near = [owners[id(block)] for block in contents.meeting(nest, 0)]
                earlier = sorted([(found.get(other, 0), other) for other in near if other < index], reverse=True)
                if depth := next((depth + 1 for depth, other in earlier if _overlap(nest, blocks[other].nest)), 0):
                    found[index] = depth
            if deepest is None or found.get(index, 0) >= found.get(deepest, 0):
                deepest = index
    return found


def _bytes(tensor: torch.Tensor) -> Nest:
    strides = [stride * tensor.dtype.itemsize for stride in tensor.stride()]
    return coalesce(strided((*tensor.shape, tensor.dtype.itemsize), (tensor.data_ptr(), (*strides, 1))))


def _overlap(first: Nest, second: Nest) -> bool:
    """True where it is hard to tell."""
    try:
        return not is_ordered(second) or bool(join(first, 0, second))
    except TooFragmented:
        return True
