"""Between nests and explicit lists of addresses."""

from collections.abc import Iterable
from math import gcd

import numpy as np
from numpy.typing import NDArray

from regiontensor.algebra.nest import Loop, Nest
from regiontensor.algebra.split import check_size

Addresses = NDArray[np.int64]


def expand(start: int, loops: Iterable[tuple[int, int]]) -> Addresses:
    """Every address of the `(length, step)` loops, outermost first."""
    addresses = np.array([start], np.int64)
    for length, step in loops:
        addresses = np.add.outer(addresses, np.arange(length, dtype=np.int64) * step).ravel()
    return addresses


def compress(addresses: Addresses, limit: int) -> list[Nest]:
    """At most `limit` nests whose points are `(i, addresses[i])`, for each `i`."""
    # A shuffle shows in its first few addresses.
    if len(head := addresses[: 4 * limit]) < len(addresses) and _period(head) == 1:
        check_size(int(np.count_nonzero(np.diff(head, 2))) // 2, limit)
    inner: tuple[Loop, ...] = ()
    unit = 1
    while len(addresses) > 1 and (length := gcd(_period(addresses), len(addresses))) > 1:
        inner = (Loop(length, (unit, int(addresses[1] - addresses[0]))), *inner)
        addresses, unit = addresses[::length], unit * length

    steps = np.diff(addresses)
    run_ends = np.append(np.flatnonzero(np.diff(steps)) + 1, len(steps))
    check_size(len(run_ends) // 2, limit)
    nests: list[Nest] = []
    first = 0
    for last in run_ends.tolist():
        if first < last:
            loop = Loop(last - first + 1, (unit, int(steps[first])))
            nests.append(Nest((first * unit, int(addresses[first])), (loop, *inner)))
            first = last + 1
    if first < len(addresses):
        nests.append(Nest((first * unit, int(addresses[first])), inner))
    check_size(len(nests), limit)
    return nests


def _period(addresses: Addresses) -> int:
    """The longest runs that have every change of step between two of them, or 0 if the step never changes."""
    steps = np.diff(addresses)
    return int(np.gcd.reduce(np.flatnonzero(steps != steps[0]) + 1))
