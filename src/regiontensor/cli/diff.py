"""`regiontensor diff`: compare two checkpoints, a few megabytes at a time."""

import math
from argparse import Namespace
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch

from regiontensor.api.load import symbolic_tensors
from regiontensor.cli.failures import UsageError
from regiontensor.cli.listings import dtype_name, fold, folded_list, printable, shortened, total
from regiontensor.cli.pieces import pieces
from regiontensor.formats.checkpoint import read_checkpoint
from regiontensor.formats.dtypes import NAMES
from regiontensor.formats.writing import DEFAULT_METADATA
from regiontensor.units import counted


class Difference(NamedTuple):
    rejected: int = 0
    largest: float = 0.0
    """NaN if it cannot be told: a NaN faces a number, or the dtype has no arithmetic."""

    def join(self, other: "Difference") -> "Difference":
        return Difference(self.rejected + other.rejected, max(self.largest, other.largest, key=_severity))


def run(options: Namespace) -> int:
    checkpoints = read_checkpoint(options.first), read_checkpoint(options.second)
    first, second = map(symbolic_tensors, checkpoints)
    if not first and not second:
        raise UsageError("Neither A nor B holds a tensor.")
    shared = [name for name in first if name in second]
    comparable = [name for name in shared if first[name].shape == second[name].shape]
    tolerance = None if options.atol is None and options.rtol is None else (options.atol or 0, options.rtol or 0)
    differences = dict.fromkeys(comparable, Difference())
    for (name, left), (_, right) in zip(pieces(first, comparable), pieces(second, comparable)):
        differences[name] = differences[name].join(_compare(left, right, tolerance))

    findings = {
        "only in A": {name: "" for name in first if name not in second},
        "only in B": {name: "" for name in second if name not in first},
        "shape": {n: f": {list(first[n].shape)} and {list(second[n].shape)}" for n in shared if n not in differences},
        "dtype": {
            name: f": {dtype_name(first[name].dtype)} and {dtype_name(second[name].dtype)}"
            for name in shared
            if first[name].dtype != second[name].dtype and not options.ignore_dtypes
        },
        "values": {name: "" for name, difference in differences.items() if difference.rejected},
    }
    for kind, details in findings.items():
        for label, names in fold(details).items():
            detail = details[names[0]]
            if kind == "values":
                rejected, largest = reduce(Difference.join, [differences[name] for name in names])
                size = sum(first[name].numel() for name in names)
                detail = f": {rejected:,} of {counted(size, 'element')}, by up to {largest:.3g}"
            print(f"{kind:<9}  {label}{detail}")
    a, b = (DEFAULT_METADATA | side.metadata for side in (first, second))
    keys = [key for key in a | b if a.get(key) != b.get(key)]
    for key in keys:
        texts = [shortened(repr(side[key])) if key in side else "none" for side in (a, b)]
        print(f"metadata   {shortened(key)}: {' and '.join(texts)}")
    objects = {name for checkpoint in checkpoints for name in checkpoint.objects}
    for line in folded_list(f"{counted(len(objects), 'stored value')} not compared, as no tensor:", objects):
        print(line)
    worst = max(differences, key=lambda name: _severity(differences[name].largest), default=None)
    if worst is not None and differences[worst].largest:
        print(f"The largest difference is {differences[worst].largest:.3g}, in {printable(worst)}")
    differing = {name for details in findings.values() for name in details}
    if differing or keys:
        tensors = f"{len(differing):,} of {counted(len(first.keys() | second.keys()), 'tensor')}"
        print(f"Different: {tensors}" + f", and {counted(len(keys), 'key')} of the metadata" * bool(keys))
        return 1
    print(f"{'Identical' if tolerance is None and not options.ignore_dtypes else 'Matching'}: {total(first.values())}")
    return 0


def _severity(difference: float) -> tuple[bool, float]:
    return math.isnan(difference), difference


def _compare(left: torch.Tensor, right: torch.Tensor, tolerance: tuple[float, float] | None) -> Difference:
    changed = left.numel()
    if left.dtype == right.dtype:
        width = left.dtype.itemsize
        bits = [
            side.view(torch.uint8).numpy().view(f"u{width}" if width <= 8 else f"V{width}") for side in (left, right)
        ]
        if not (changed := int(np.count_nonzero(bits[0] != bits[1]))):
            return Difference()
    if "F4" in (NAMES.get(left.dtype), NAMES.get(right.dtype)):
        return Difference(changed, math.nan)
    (a, a_low), (b, b_low) = _widened(left), _widened(right)
    # Equal infinities, and two NaNs, are no distance apart.
    distance = ((a - b).masked_fill_((a == b) | (a.isnan() & b.isnan()), 0) + (a_low - b_low)).abs()
    if tolerance is not None or left.dtype != right.dtype:
        absolute, relative = tolerance or (0, 0)
        allowed = absolute + relative * (b + b_low).abs().nan_to_num(nan=0, posinf=0)
        changed = len(distance) - int((distance <= allowed).count_nonzero())
    return Difference(changed, float(distance.max()))


def _widened(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | float]:
    """Two terms whose sum is exact, since float64 alone cannot tell large integers apart."""
    if tensor.dtype in (torch.int64, torch.uint64):
        bits = tensor.view(torch.int64)
        high, low = (bits & ~0xFFFF).view(tensor.dtype).double(), (bits & 0xFFFF).double()
        nearest = high + low
        return nearest, high - nearest + low
    return tensor.to(torch.complex128 if tensor.dtype.is_complex else torch.float64), 0.0
