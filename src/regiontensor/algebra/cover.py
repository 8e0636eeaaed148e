"""Checking that nests write each address once, without visiting the addresses."""

from collections.abc import Iterable
from functools import lru_cache

from regiontensor.algebra.nest import CACHE_SIZE, Loop, Nest

_PRIME = (1 << 127) - 1
_POINT = 0x2545F4914F6CDD1D9E3779B97F4A7C15


def covers(nests: Iterable[Nest], target: Nest) -> bool:
    """Whether column 0 of the ordered `nests`, together, takes each address of column 0 of `target` exactly once.

    That is so if and only if the sums of `x ** address` over both sides are the same polynomial. They are compared
    at one point modulo a 127-bit prime, where different polynomials of degree `n` agree at `n` points at most.
    """
    return sum(map(_polynomial, nests)) % _PRIME == _polynomial(target)


@lru_cache(CACHE_SIZE)
def _polynomial(nest: Nest) -> int:
    return _power(nest.starts[0]) * _series(nest.loops) % _PRIME


@lru_cache(CACHE_SIZE)
def _series(loops: tuple[Loop, ...]) -> int:
    numerator = denominator = 1
    for length, steps in loops:
        numerator = numerator * (_power(steps[0] * length) - 1) % _PRIME
        denominator = denominator * (_power(steps[0]) - 1) % _PRIME
    return numerator * pow(denominator, -1, _PRIME) % _PRIME


@lru_cache(CACHE_SIZE)
def _power(exponent: int) -> int:
    return pow(_POINT, exponent, _PRIME)
