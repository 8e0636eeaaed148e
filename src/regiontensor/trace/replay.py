"""Calls that repeat an earlier one on other sources. They skip the dispatcher and the rules, and make no blocks."""

from collections.abc import Hashable
from typing import Any

import torch

from regiontensor.algebra.nest import CACHE_SIZE
from regiontensor.regions.layout import Layout
from regiontensor.regions.patterns import Instance, Pattern, pattern_of
from regiontensor.regions.sources import Source
from regiontensor.trace.eager_types import EagerType
from regiontensor.trace.looks import realizations
from regiontensor.trace.rules.elementwise import scalar
from regiontensor.trace.rules.exactness import EXACT
from regiontensor.trace.tensor import RegionTensor, Storage, function_rule, intercepted, wrap

_OPERATORS = ("rsub", "rdiv", "rtruediv", "floordiv", "pow", "rpow", "eq", "and", "or", "xor", "invert")
_ELEMENTWISE = (
    *EXACT,
    *[f"__{name}__" for name in _OPERATORS],
    *("to", "type_as", "float", "double", "half", "bfloat16", "byte", "char", "short", "int", "long", "bool"),
)
_MOVES = ("clone", "contiguous", "reshape", "flatten", "repeat", "repeat_interleave", "tile", "flip", "roll")
"""A second tensor would give these their counts, and the result would depend on its values."""

_MOST_SOURCES = 16
_PLAIN = frozenset({int, str, torch.dtype, torch.device, torch.memory_format, type(None)})

_OUTCOMES: dict[Hashable, tuple[Layout, Pattern] | None] = {}
"""By call. None is for one that gives a view or a real tensor, or is deferred."""


def _functions(names: tuple[str, ...]) -> frozenset[Any]:
    """Those of `torch.Tensor` and of `torch`, where `float` and the like are dtypes instead."""
    found = [getattr(torch.Tensor, name, None) for name in names] + [vars(torch).get(name) for name in names]
    return frozenset(filter(callable, found))


_UNARY = _functions(_MOVES) | {torch.nn.functional.pad}


@function_rule(*_UNARY, *_functions(_ELEMENTWISE))
def _replay(function: Any, *arguments: Any, **keywords: Any) -> Any:
    """These functions change no operand. If one reads no values, layouts, patterns and options decide its result."""
    if torch.is_autocast_enabled("cpu"):
        return NotImplemented
    described: list[Hashable] = [function, torch.get_default_dtype()]
    sources: tuple[Source, ...] = ()
    for argument in arguments:
        if type(type(argument)) is EagerType:  # `isinstance` is slower
            held = argument._storage.held
            if argument.requires_grad or (sources and function in _UNARY):
                return NotImplemented
            if type(held) is Instance:
                described.append((argument._layout, held.pattern))
                sources += held.sources
            elif type(held) is Source:
                described.append((argument._layout, held.shape, held.dtype))
                sources += (held,)
            else:
                return NotImplemented
        elif (option := _option(argument)) is NotImplemented:
            return NotImplemented
        else:
            described.append(option)
    for name, argument in keywords.items():
        if (option := _option(argument)) is NotImplemented:
            return NotImplemented
        described.append((name, option))
    # Reads of one source may merge, which those of two must not.
    if len(sources) > 1 and len(distinct := tuple(dict.fromkeys(sources))) < len(sources):
        described.append(tuple(map(distinct.index, sources)))
        sources = distinct
    if len(sources) > _MOST_SOURCES:
        return NotImplemented
    call = tuple(described)
    try:
        outcome = _OUTCOMES[call]
    except KeyError:
        pass
    else:
        return wrap(outcome[0], Storage(Instance(outcome[1], sources))) if outcome else NotImplemented
    before = realizations()
    result = intercepted(function, *arguments, **keywords)
    if realizations() == before:  # torch reads a lone element that stands where a number is expected
        _remember(call, result, arguments, sources)
    return result


def _option(argument: Any) -> Any:
    """A key for an argument that is no tensor."""
    kind = type(argument)
    if kind in _PLAIN:
        return argument
    if kind in (float, bool):
        return scalar(argument)
    if kind in (tuple, list, torch.Size) and set(map(type, argument)) <= {int}:
        return kind, *argument
    return NotImplemented


def _remember(call: Hashable, result: object, arguments: tuple[Any, ...], sources: tuple[Source, ...]) -> None:
    if len(_OUTCOMES) >= CACHE_SIZE:
        _OUTCOMES.clear()
    _OUTCOMES[call] = None
    if not isinstance(result, RegionTensor):
        return
    storage = result._storage
    if any(isinstance(argument, RegionTensor) and argument._storage is storage for argument in arguments):
        return
    if pattern := pattern_of(storage.contents, sources):
        _OUTCOMES[call], storage.held = (result._layout, pattern), Instance(pattern, sources)
