"""A tile's program as a flat list of calls, with their views already made. Threads share one interpreter."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from math import prod
from operator import itemgetter
from typing import Any

import torch

from regiontensor.planning.programs import Step
from regiontensor.planning.tables import Table, for_pairs
from regiontensor.planning.tasks import Tile
from regiontensor.regions.layout import CPU, RAW, Shape, in_order
from regiontensor.regions.operations import BoundOperator, Kind, Slot
from regiontensor.regions.reductions import Reduce, Select
from regiontensor.runtime.buffers import Buffers
from regiontensor.runtime.storing import is_transposed, store_transposed

_DESTINATION = 0
_WORTH_COMPACTING = 1 << 14
_WORTH_PAIRS = 1 << 17

Geometry = tuple[Shape, Shape]
"""A shape and its strides."""


class Kernel:
    """Computes any tile that has the program, the tiling and the places in `scratch` of `tile`.

    Its first registers take the tensors that move from tile to tile: the destination, and then the reads that are lent.

    Args:
        devices: Those of the tensors that move.
        even: Whether all of those start at even addresses.
        aliased: Whether a read may be of the destination, which only the last step can then write.
    """

    def __init__(
        self,
        tile: Tile,
        scratch: torch.Tensor,
        buffers: Buffers,
        devices: Sequence[torch.device],
        even: bool,
        aliased: bool,
    ) -> None:
        program, tiling = tile.program, tile.tiling
        # Only moving elements is sure to give the CPU's bits on a device.
        self._buffers, self._device = buffers, devices[_DESTINATION] if program.copies else CPU
        self._registers: list[Any] = [None] * len(devices)
        self._moving = set(range(len(devices)))
        self._results: dict[int, int] = {}
        self._steps: list[tuple[Callable[..., Any], Callable[[list[Any]], Sequence[Any]], int, bool]] = []
        self._in_pairs = even and not tiling.flips and not any(address & 1 for at, address in tile.inputs if not at)
        values: list[tuple[int, Geometry]] = []
        lent = iter(range(1, len(devices)))
        for read, ((origin, address), access, dtype) in enumerate(zip(tile.inputs, tiling.accesses, program.reads)):
            geometry = access.shape, access.strides
            if origin is None:
                flat = scratch.view(dtype)[address : address + access.fetched]
                if self._device != CPU and not tiling.in_place:  # the bus takes it whole, and the device rearranges
                    uploaded = buffers.view(("read", read), dtype, flat.shape, (1,), self._device)
                    self._copy(self._fixed(uploaded), self._fixed(flat))
                    flat = uploaded
                register = self._fixed(flat[access.skipped :].as_strided(*geometry))
                if flat.is_cpu and _takes_every_other(*geometry, dtype.itemsize):
                    register, geometry = self._compacted(read, self._registers[register]), _geometry_for(geometry)
            elif devices[register := next(lent)] != self._device and not program.copies:
                geometry = _geometry_for(geometry)
                register = self._copy(self._buffer(("read", read), dtype, geometry), register)
            if access.flips:
                register, geometry = self._call(partial(_flipped, access.flips), register), _geometry_for(geometry)
            values.append((register, geometry))
        own = (tiling.shape, tiling.strides) if devices[_DESTINATION] == self._device else None
        for step in program.steps:
            may_write = not aliased or step is program.steps[-1]
            values.append(self._add(step, [values[index] for index in step.inputs], own if may_write else None))
        register, geometry = values[-1]
        itemsize = program.steps[-1].operation.dtype.itemsize if program.steps else program.reads[-1].itemsize
        if register != _DESTINATION and set(devices) == {CPU} and is_transposed(*geometry, itemsize):
            self._call(partial(store_transposed, buffers=buffers), _DESTINATION, register)
        elif register != _DESTINATION:
            self._copy(_DESTINATION, register)
        del self._registers[: len(devices)]

    def run(self, moving: Sequence[torch.Tensor]) -> None:
        registers = [*moving, *self._registers]
        for function, operands, result, writes in self._steps:
            if writes:
                function(*operands(registers), out=registers[result])
            else:
                registers[result] = function(*operands(registers))

    def _add(self, step: Step, values: list[tuple[int, Geometry]], own: Geometry | None) -> tuple[int, Geometry]:
        """The register and the geometry of the result. `own` is the destination's, if steps can write there."""
        operation, function = step.operation, step.operation.function
        operands, geometries = [register for register, _ in values], [geometry for _, geometry in values]
        if isinstance(function, Reduce | Select):
            (shape, strides), rank = geometries[0], len(function.lengths)
            geometries[0] = shape[rank:] or (1,), strides[rank:] or (1,)
        geometry = _geometry_for(*geometries)
        if operation.kind in (Kind.BITCAST, Kind.CONSTANT) and self._moving.isdisjoint(operands):
            return self._view(function, *operands), values[0][1] if values else geometry
        # A lone element may be taken as 0-d, and then torch would resize `out`, or see a partial overlap.
        if not step.writes or (type(function) is BoundOperator and prod(geometry[0]) == 1):
            # Results take turns in a register as they would in a buffer, so that each is freed after its last use.
            self._results[step.buffer] = self._call(function, *operands, result=self._results.get(step.buffer))
            return self._results[step.buffer], geometry
        out = (
            _DESTINATION if step.in_place and geometry == own else self._buffer(step.buffer, operation.dtype, geometry)
        )
        if isinstance(function, Table):
            self._look_up(function, values, out, geometry)
        elif isinstance(function, BoundOperator):
            arguments = [self._argument(argument, operands) for argument in function.arguments]
            with_out = function.with_out(0)
            assert with_out is not None
            self._call(partial(with_out.operator, **function.keywords), *arguments, result=out, writes=True)
        else:
            self._copy(out, *operands)
        return out, geometry

    def _compacted(self, read: int, tensor: torch.Tensor) -> int:
        """Torch reads with gaps one element at a time. It takes a half of each wider element in vector code."""
        narrow, wide, offset = RAW[tensor.itemsize], RAW[2 * tensor.itemsize], int(tensor.storage_offset())
        strides, geometry = [stride // 2 for stride in tensor.stride()], _geometry_for((tensor.shape, tensor.stride()))
        pairs = self._fixed(
            tensor.new_empty(0, dtype=wide).set_(tensor.untyped_storage(), offset // 2, tensor.shape, strides)
        )
        if offset & 1:
            shift, out = (
                self._fixed(torch.tensor(8 * tensor.itemsize, dtype=wide)),
                self._buffer("pairs", wide, geometry),
            )
            pairs = self._call(torch.bitwise_right_shift, pairs, shift, result=out, writes=True)
        halves = self._copy(self._buffer(("halves", read), narrow, geometry), pairs)
        return self._view(partial(torch.Tensor.view, dtype=tensor.dtype), halves)

    def _argument(self, argument: Any, operands: list[int]) -> int:
        if type(argument) is not Slot:
            return self._fixed(argument)
        register = operands[argument.index]
        return self._view(partial(torch.reshape, shape=()), register) if argument.zero_dimensional else register

    def _look_up(self, table: Table, key: list[tuple[int, Geometry]], out: int, geometry: Geometry) -> None:
        ((low, low_geometry), *high), size = key, prod(geometry[0])
        can_pair = self._in_pairs and not high and not size & 1 and low_geometry == geometry
        if can_pair and size >= _WORTH_PAIRS and table.dtype.itemsize <= 4:
            # Torch looks up one element at a time, whatever its width, so two bytes cost no more than one.
            table, index = for_pairs(table), self._buffer("low", torch.int32, ((size // 2,), (1,)))
            self._copy(index, self._view(partial(_flat, torch.uint16), low))
        else:
            as_bytes = partial(torch.Tensor.view, dtype=torch.uint8)
            sums = self._copy(self._buffer("low", torch.int32, geometry), self._view(as_bytes, low))
            for byte, own in high:
                widened = self._copy(self._buffer("high", torch.int32, _geometry_for(own)), self._view(as_bytes, byte))
                self._call(partial(torch.add, alpha=256), sums, widened, result=sums, writes=True)
            index = self._view(partial(_flat, torch.int32), sums)
        self._call(table, index, result=self._view(partial(_flat, table.raw.dtype), out), writes=True)

    def _fixed(self, value: Any) -> int:
        self._registers.append(value)
        return len(self._registers) - 1

    def _buffer(self, name: object, dtype: torch.dtype, geometry: Geometry) -> int:
        return self._fixed(self._buffers.view(name, dtype, *geometry, self._device))

    def _call(
        self, function: Callable[..., Any], *operands: int, result: int | None = None, writes: bool = False
    ) -> int:
        if result is None:
            self._moving.add(result := self._fixed(None))
        first = operands[0] if operands else 0
        getter = itemgetter(*operands) if len(operands) > 1 else itemgetter(slice(first, first + len(operands)))
        self._steps.append((function, getter, result, writes))
        return result

    def _copy(self, destination: int, source: int) -> int:
        return self._call(torch.Tensor.copy_, destination, source, result=destination)

    def _view(self, function: Callable[..., torch.Tensor], *operands: int) -> int:
        """It is made now, unless its operand moves."""
        if self._moving.isdisjoint(operands):
            return self._fixed(function(*[self._registers[operand] for operand in operands]))
        return self._call(function, *operands)


def _takes_every_other(shape: Shape, strides: Shape, itemsize: int) -> bool:
    is_even = strides[-1] == 2 and not any(stride & 1 for stride in strides)
    return is_even and itemsize <= 2 and prod(shape) >= _WORTH_COMPACTING


def _flipped(dimensions: tuple[int, ...], tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(RAW[tensor.itemsize]).flip(dimensions).view(tensor.dtype)


def _flat(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` has no holes."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(dtype)


@lru_cache(1024)
def _geometry_for(*operands: Geometry) -> Geometry:
    """Of an elementwise result: without holes, and with its dimensions in the order of the largest operand."""
    rank = max([len(shape) for shape, _ in operands], default=1)
    shape = tuple(map(max, zip((1,) * rank, *[(1,) * (rank - len(own)) + own for own, _ in operands])))
    order = [*reversed(range(rank))]
    for own, strides in operands:
        if own == shape and all(stride or length == 1 for length, stride in zip(own, strides)):
            order.sort(key=strides.__getitem__)
            break
    return shape, in_order(shape, torch.uint8, order).strides
