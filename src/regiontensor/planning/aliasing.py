"""Memory that a deferred call can use as it is, so that an operand or a result needs no copy."""

from collections import Counter
from collections.abc import Iterable
from math import prod

from regiontensor.algebra.nest import Nest, count
from regiontensor.planning.batches import Piece
from regiontensor.planning.destinations import Memory
from regiontensor.regions.deferred import Argument, Call, Result, all_blocks
from regiontensor.regions.layout import CPU


def lender(call: Call, argument: Argument) -> Result | None:
    """The result of another call that is the storage of `argument`."""
    if call.writes or len(argument.blocks) != 1:
        return None
    [(nest, sources, expression)] = argument.blocks
    if expression or type(origin := sources[0].origin) is not Result or sources[0].dtype is not argument.layout.dtype:
        return None
    return origin if origin.call.function and _keeps_addresses(nest, 1) else None


def result_places(pieces: Iterable[Piece]) -> dict[Call, Memory]:
    """New tensors that can take a call's result, since only they read it, and each element only for itself."""
    blocks = [(memory, block) for memory, _, own in pieces for block in own]
    origins = [source.origin for block in all_blocks([block for _, block in blocks]) for source in block.sources]
    reads = Counter([origin.call for origin in origins if type(origin) is Result])
    places = {}
    for memory, (nest, sources, _) in blocks:
        assert isinstance(memory, Memory)
        shape, dtype = memory.bounds.layout.shape, memory.bounds.layout.dtype
        for column, source in enumerate(sources if memory.given is None and memory.device == CPU else (), 1):
            if (
                type(origin := source.origin) is Result
                and origin.call.into
                and origin.call.arguments
                and reads[origin.call] == 1
            ):
                results = [(prod(each.shape), each.dtype) for each in origin.call.results]
                is_whole = results == [(prod(shape), dtype)] and count(nest) == prod(shape)
                if is_whole and not source.slices and _keeps_addresses(nest, column):
                    places[origin.call] = memory
                    break
    return places


def _keeps_addresses(nest: Nest, column: int) -> bool:
    return all(each[0] == each[column] for each in (nest.starts, *[loop.steps for loop in nest.loops]))
