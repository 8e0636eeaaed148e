"""Dropping the history of a storage once it is dearer than its values, which then stay in memory."""

from math import prod

import torch

from regiontensor.algebra.nest import count
from regiontensor.regions.blocks import Block, Contents
from regiontensor.regions.costs import PLAN, STEP, held_bytes, stored_bytes, waste
from regiontensor.regions.deferred import Call, Result, all_blocks, calls_of, in_dependency_order
from regiontensor.regions.layout import row_major, without_repeats
from regiontensor.regions.ledger import note_kept
from regiontensor.regions.live import Live
from regiontensor.regions.sources import Source, Unbound, Unreadable
from regiontensor.regions.values import ASSEMBLY, Value, assembled
from regiontensor.trace.looks import note_dropped, realized
from regiontensor.trace.storage import Storage
from regiontensor.trace.tensor import RegionTensor, current

_NEGLIGIBLE = 512 * STEP
_PRICE = 8
"""Of holding a byte, in bytes read. It is high, since a model may not fit in memory, and a rank wants only a shard."""

_MOST_ASSEMBLIES = 8
"""In one history. A plan may have to hold the result of each."""


def runs_in_memory(operands: list[torch.Tensor], written: list[torch.Tensor]) -> bool:
    """Drops the histories that have grown dear. Then, whether the operation should run now, on storages in memory."""
    symbolic = [tensor for tensor in operands if isinstance(tensor, RegionTensor)]
    targets = [tensor._storage for tensor in written if isinstance(tensor, RegionTensor)]
    if len(targets) < len(written):
        return False
    real = [tensor for tensor in operands if not isinstance(tensor, RegionTensor) or tensor._storage.is_real]
    incoming = sum([tensor.numel() * tensor.itemsize for tensor in real])
    for tensor in symbolic:
        _before_use(tensor._storage, tensor._storage in targets, incoming)
    in_memory = [tensor for tensor in symbolic if tensor._storage.is_real]
    if not in_memory or not all(storage.is_real for storage in targets):
        return False
    # Neither an alias nor an expansion shows that values are cheaper than history, and the result may be far larger.
    if not targets and all(each._storage.is_aliased or _size(each) < each.numel() for each in in_memory):
        return False
    lazy = [current(tensor) for tensor in symbolic if not tensor._storage.is_real]
    if not lazy or any(storage.is_aliased for storage in targets) or _are_worth_reading(lazy, in_memory):
        note_dropped([block for value in lazy for block in value.blocks])
        return True
    for storage in targets:
        storage.freeze()
    return False


def _are_worth_reading(lazy: list[Value], in_memory: list[RegionTensor]) -> bool:
    """Whether they are no larger than the operands in memory, and need little of tensors that are still unread."""
    if sum([prod(value.shape) for value in lazy]) > sum(map(_size, in_memory)):
        return False
    parts = [(value.blocks, prod(value.shape)) for value in lazy]
    history = all_blocks([block for blocks, _ in parts for block in blocks])
    unread = stored_bytes([block for block in history if not all(map(_is_read, block.sources))])
    return _PRICE * unread <= max([each._storage.contents.nbytes for each in in_memory]) and _can_read(parts)


def _size(tensor: RegionTensor) -> int:
    """Its elements, but for repeats."""
    return prod(without_repeats(tensor._layout).shape)


def _is_read(source: Source) -> bool:
    return source.was_computed or not source.origin.named


def _before_use(storage: Storage, is_written: bool, incoming: int) -> None:
    """The operation that is about to use `storage` would copy `incoming` bytes of real operands into a history."""
    if storage.memory is not None or (type(held := storage.held) is Source and held.origin.named):
        return
    if storage.unchecked:
        storage.unchecked -= 1
        return
    contents = storage.contents
    storage.unchecked, nbytes = len(contents.blocks) // 16, contents.nbytes
    if (is_written and _is_kept(contents)) or (incoming and _holds_too_much(contents, incoming)):
        _compute(storage)
        return
    overhead, passes = waste(contents, max(storage.writes, 0))
    if overhead < _NEGLIGIBLE + _PRICE * nbytes and passes < _NEGLIGIBLE // _PRICE + 2 * nbytes:
        return
    # A deferred call also ends the repetition, and reads nothing now. But in a loop, each would copy the storage.
    read = stored_bytes(all_blocks(contents.blocks))
    loops = storage.writes > 0 or sum([call.name == ASSEMBLY for call in _calls(contents.blocks)]) >= _MOST_ASSEMBLIES
    is_due = overhead > _PRICE * max(read, nbytes) or (loops and read <= _PRICE * nbytes)
    if not (is_due and _compute(storage)) and _fills(contents.blocks, contents.size):
        storage.held, storage.writes, storage.unchecked = assembled(contents, contents.dtype), min(storage.writes, 0), 0


def before_look(tensor: RegionTensor, is_written: bool = False) -> None:
    """If all of a storage that changes is about to be read, keep it, unless that takes more memory.

    Any other is copied once planning the looks at it has taken longer than that would.
    """
    storage = tensor._storage
    if storage.memory is not None:
        return
    contents, storage.looks = storage.contents, storage.looks + 1
    if (is_written or storage.writes >= 0) and storage.is_all(tensor._layout):
        if (is_written or contents.size == 1 or held_bytes(contents.blocks) >= contents.nbytes) and _compute(storage):
            return
    spare = storage.looks * PLAN - _NEGLIGIBLE - _PRICE * contents.nbytes
    if storage.copy is None and spare > 0 and spare > stored_bytes(all_blocks(contents.blocks)):
        storage.looks = 0
        if contents.size and _can_read([(contents.blocks, contents.size)]):
            [flat] = realized([Value(row_major((contents.size,), contents.dtype), contents)])
            storage.copy = note_kept(flat).untyped_storage()


def values_of(tensor: RegionTensor) -> torch.Tensor:
    """A real tensor, which the caller must not change."""
    before_look(tensor)
    real = tensor._storage.seen(tensor._layout)
    return realized([current(tensor)])[0] if real is None else real


def _compute(storage: Storage) -> bool:
    contents = storage.contents
    if contents.size and _can_read([(contents.blocks, contents.size)]):
        storage.compute()
        for source in [source for block in all_blocks(contents.blocks) for source in block.sources]:
            source.was_computed = True
    return storage.is_real


def _can_read(parts: list[tuple[list[Block], int]]) -> bool:
    """Whether each list of blocks has that many elements, all written, and none from a leaf or a live tensor."""
    calls = _calls([block for blocks, _ in parts for block in blocks])
    parts = parts + [(each.blocks, prod(each.filled.shape)) for call in calls for each in call.arguments]
    origins = {type(source.origin) for blocks, _ in parts for block in blocks for source in block.sources}
    return all(_fills(*part) for part in parts) and not origins & {Live, Unbound, Unreadable}


def _is_kept(contents: Contents) -> bool:
    """Whether it is all of a result that a look has kept, so that computing it reads nothing."""
    if len(contents.blocks) != 1 or (block := contents.blocks[0]).expression:
        return False
    [source] = block.sources
    return type(source.origin) is Result and source.origin.call.kept is not None and source.size == contents.size


def _holds_too_much(contents: Contents, incoming: int) -> bool:
    """Whether the history holds as many real bytes as the values, and would hold twice what computing them takes."""
    if _PRICE * incoming < contents.nbytes:  # walking a long history is not worth it
        return False
    blocks = all_blocks(contents.blocks)
    held = held_bytes(blocks)
    return held >= contents.nbytes and held + incoming >= 2 * max(contents.nbytes, stored_bytes(blocks))


def _calls(blocks: list[Block]) -> list[Call]:
    return list(in_dependency_order(calls_of(blocks), set()))


def _fills(blocks: list[Block], size: int) -> bool:
    return sum([count(block.nest) for block in blocks]) == size
