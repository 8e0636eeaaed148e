"""Unpacking the codes of quantised weights, and lining their scales up with them."""

from collections.abc import Sequence

import torch

from regiontensor.errors import CheckpointError
from regiontensor.recipes.common import require_known

FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


def fp4_values(packed: torch.Tensor) -> torch.Tensor:
    """Two for each byte, of which the low half comes first."""
    table = torch.tensor(FP4, dtype=torch.float32)
    return torch.stack([table[(packed & 15).int()], table[(packed >> 4).int()]], dim=-1).flatten(-2)


def powers_of_two(exponents: torch.Tensor) -> torch.Tensor:
    return exponents.view(torch.float8_e8m0fnu).float()


def integers(
    name: str, words: torch.Tensor, bits: int, count: int | None = None, order: Sequence[int] = ()
) -> torch.Tensor:
    """The first `count` unsigned fields of each row of 32-bit words, as floats. The lowest comes first by default."""
    require_known("bits", bits, (2, 4, 8))
    if count is not None and words.shape[-1] != -(-count * bits // 32):
        raise CheckpointError(f"{name} is not packed in {bits} bits, as config.json says.")
    shifts = torch.tensor([place * bits for place in order or range(32 // bits)], dtype=torch.int32)
    fields = (words[..., None] >> shifts) & ((1 << bits) - 1)
    return fields.flatten(-2)[..., :count].float()


def spread(name: str, scale: torch.Tensor, shape: Sequence[int], block: Sequence[int] | None) -> torch.Tensor:
    """A scale for the tensor, each row or each block, made to broadcast to `shape`. The last blocks may be cut short.

    The size of a block cannot be told from shapes: 576 rows with 5 scales are blocks of 128, not of 116.
    """
    if scale.numel() == 1:
        return scale.reshape(())
    if block and scale.shape == (*shape[:-2], *(-(-size // step) for size, step in zip(shape[-2:], block))):
        return scale.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., : shape[-2], : shape[-1]]
    if scale.shape == (*shape[:-1], 1) or (len(shape) == 2 and scale.shape == shape[:1]):
        return scale.reshape(*shape[:-1], 1)
    raise CheckpointError(
        f"{name} {list(shape)} does not fit its scale {list(scale.shape)}. "
        f"The block size in the quantization_config of config.json is {block or 'missing'}."
    )


def group_of_each(name: str, groups: torch.Tensor, columns: int, size: int) -> torch.Tensor | None:
    """`groups` as an index, or None if the groups of `size` follow one another. It reads `groups` now."""
    in_order = torch.arange(columns) // (size if size > 0 else columns)
    if torch.equal(groups.long(), in_order):
        return None
    if not torch.equal(groups.long().sort().values, in_order):
        raise CheckpointError(f"The g_idx of {name} does not put its {columns} columns into groups of {size}.")
    return groups.long()
