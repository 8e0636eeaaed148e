"""NumPy arrays, whose values lie inside the pickle that holds them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from regiontensor.formats.headers import checked_shape
from regiontensor.formats.pickles import StandIn, dtype_of
from regiontensor.io.file import File, Reader
from regiontensor.regions.layout import Layout, in_order

_DTYPES = {
    **{f"{kind[0]}{size}": getattr(torch, f"{kind}{8 * size}") for kind in ("int", "uint") for size in (1, 2, 4, 8)},
    **{f"f{size}": getattr(torch, f"float{8 * size}") for size in (2, 4, 8)},
    "b1": torch.bool,
    "c8": torch.complex64,
    "c16": torch.complex128,
}


class ArrayData(File, Reader):
    """The bytes of one array, under the name of the file that they came from."""

    gap = 256

    def __init__(self, name: str, data: bytes) -> None:
        self.name, self.size, self._data = name, len(data), data

    @contextmanager
    def open(self) -> Iterator[Reader]:
        yield self

    def read(self, position: int, buffers: Sequence[memoryview]) -> None:
        for buffer in buffers:
            buffer[:] = memoryview(self._data)[position : position + len(buffer)]
            position += len(buffer)


def is_array(value: StandIn) -> bool:
    return value.name.startswith("numpy.") and value.name.endswith(("._reconstruct", "._frombuffer"))


def array_dtype(array: StandIn) -> torch.dtype | None:
    """None for an array of text, objects or anything else that is no tensor."""
    code = _fields(array)[1].arguments[0]
    if isinstance(code, StandIn):  # A type from ml_dtypes, such as bfloat16, has the name that it has in torch.
        return dtype_of(StandIn(code.name.removeprefix("ml_dtypes.")))
    return _DTYPES.get(code)


def read_array(file: File, array: StandIn) -> tuple[File, Layout]:
    data, description, shape, order, *axes = _fields(array)
    dtype, shape = array_dtype(array), checked_shape(shape)
    assert dtype is not None
    if isinstance(data, StandIn):  # Before protocol 3, bytes are pickled as a call that encodes text.
        data = data.arguments[0].encode("latin-1") if data.arguments else b""
    elif isinstance(data, str):
        data = data.encode(errors="surrogateescape")
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"an array of shape {shape} has {len(data):,} bytes")
    if description.state[1] == ">":
        data = np.frombuffer(data, f"u{dtype.itemsize // (1 + dtype.is_complex)}").byteswap().tobytes()
    dimensions = list(range(len(shape)))
    layout = in_order(shape, dtype, dimensions if order == "F" else dimensions[::-1])
    if order == "K":  # The shape is that of the stored order, and the array is a transposition of it.
        if sorted(axes[0]) != dimensions:
            raise ValueError("the axes of an array are not a permutation")
        shape, strides = (tuple(sizes[axis] for axis in axes[0]) for sizes in (shape, layout.strides))
        layout = layout._replace(shape=shape, strides=strides)
    return ArrayData(file.name, memoryview(data).tobytes()), layout


def _fields(array: StandIn) -> tuple[Any, ...]:
    """Its data, dtype, shape and order, as protocol 5 gives them."""
    if array.name.endswith("._frombuffer"):
        return array.arguments
    shape, description, is_fortran, data = array.state[-4:]
    return data, description, shape, "F" if is_fortran else "C"
