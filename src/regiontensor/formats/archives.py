"""The two containers of `torch.save`: where the pickle and each storage lie in a zip, or in a legacy file."""

import io
import struct
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from regiontensor.errors import CheckpointError
from regiontensor.formats.headers import ZIP_MAGIC, damaged
from regiontensor.formats.pickles import StandIn, unpickle
from regiontensor.io.file import File, Reader
from regiontensor.io.spool import InflatedFile
from regiontensor.regions.sources import Extent

PICKLE_LIMIT = 10**9

_LOCAL_HEADER = struct.Struct("<4s22xHH")


class Record(NamedTuple):
    extent: Extent
    size: int


class Archive(NamedTuple):
    root: Any
    """What was saved, as plain values and stand-ins."""

    storages: dict[str, Record]


def storage_dtype(storage_class: StandIn) -> torch.dtype:
    name = storage_class.name.rpartition(".")[2]
    return torch.uint8 if name == "UntypedStorage" else torch.serialization.StorageType(name).dtype


def read_zip(file: File, reader: Reader, start: int, length: int) -> Archive:
    """Positions come from the zip's own records, so they hold for a file that another tool has zipped again."""
    try:
        with zipfile.ZipFile(_stream(file, reader, start, length)) as archive:
            members = {member.filename: member for member in archive.infolist() if not member.is_dir()}
    except zipfile.BadZipFile:
        raise damaged(file, "it is truncated, or the table at the end of its zip is malformed") from None
    pickles = [name for name in members if name.rpartition("/")[2] == "data.pkl"]
    if len(pickles) != 1:
        raise CheckpointError(f"{file.name} is a zip, but not one that torch.save wrote. Unpack it first.")
    prefix = pickles[0].removesuffix("data.pkl")
    members = {name.removeprefix(prefix): member for name, member in members.items() if name.startswith(prefix)}
    headers = _gather(reader, start, length, [member.header_offset for member in members.values()], _LOCAL_HEADER)
    records = {name: _record(file, start, length, members[name], header) for name, header in zip(members, headers)}

    def contents(name: str) -> bytes | bytearray:
        extent, size = records[name]
        if size > PICKLE_LIMIT:
            raise CheckpointError(f"{file.name} has a {name} of over 1 GB, the limit. Save its tensors on their own.")
        data = extent.file.read_bytes(extent.position, size)
        if members[name].CRC not in (0, zlib.crc32(data)):  # torch.save can be told to write no checksums.
            raise damaged(file, f"its {name} fails its checksum")
        return data

    if "byteorder" in records and contents("byteorder") != b"little":
        raise CheckpointError(
            f"{file.name} was saved on a big-endian machine. Read it with torch.load, and save it again here."
        )
    storages = {name.removeprefix("data/"): record for name, record in records.items() if name.startswith("data/")}
    return Archive(unpickle(io.BytesIO(contents("data.pkl"))), storages)


def _record(file: File, start: int, length: int, member: zipfile.ZipInfo, header: tuple[Any, ...]) -> Record:
    magic, name_length, extra_length = header
    offset = member.header_offset + _LOCAL_HEADER.size + name_length + extra_length
    if magic != ZIP_MAGIC or offset + member.compress_size > length:
        raise ValueError(f"{member.filename} is not where the zip's table says")
    if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise CheckpointError(
            f"{file.name} is encrypted, or compressed by another method than deflate. Zip it again with `zip -0`."
        )
    if member.compress_type == zipfile.ZIP_STORED:
        return Record(Extent(file, start + offset), member.compress_size)
    inflated = InflatedFile(file, start + offset, member.compress_size, member.file_size, member.CRC)
    return Record(Extent(inflated, 0), member.file_size)


def read_legacy(file: File, reader: Reader) -> Archive:
    """Five pickles, then each storage after its count of elements."""
    contents = _stream(file, reader, 0, file.size)
    references: list[Any] = []
    try:
        _magic, _version, _system, root, keys = (unpickle(contents, references) for _ in range(5))
    except MemoryError:  # A stream allocates whatever length a pickle states.
        raise ValueError("a value in its pickle is longer than memory") from None
    described = {reference[2]: reference for reference in references if reference[0] == "storage"}
    storages, position = {}, contents.tell()
    for key in keys:
        _, storage_class, _, _, count, *_ = described[key]
        storages[key] = Record(Extent(file, position + 8), int(count) * storage_dtype(storage_class).itemsize)
        position += 8 + storages[key].size
    if position > file.size:
        raise damaged(file, f"it is truncated, with {file.size:,} of its {position:,} bytes")
    positions = [storages[key].extent.position - 8 for key in keys]
    if _gather(reader, 0, file.size, positions, struct.Struct("<q")) != [(described[key][4],) for key in keys]:
        raise ValueError("the sizes of its storages disagree")
    return Archive(root, storages)


def _gather(
    reader: Reader, start: int, length: int, offsets: Sequence[int], fields: struct.Struct
) -> list[tuple[Any, ...]]:
    """The fields at each of `offsets` within a range."""
    if not all(0 <= offset <= length - fields.size for offset in offsets):
        raise ValueError("a record lies outside the file")
    data = bytearray(len(offsets) * fields.size)
    reader.gather(start + np.array(offsets, np.int64), fields.size, memoryview(data))
    return list(fields.iter_unpack(data))


class _Window(io.RawIOBase):
    """A range of a file as a Python stream, for the parsers that want one."""

    def __init__(self, reader: Reader, start: int, length: int) -> None:
        self.reader, self.start, self.length, self.position = reader, start, length, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self.position, self.length)[whence]
        if position < 0:
            raise OSError("a position before the start of the file")
        self.position = position
        return position

    def readinto(self, buffer: Any) -> int:
        wanted = memoryview(buffer)[: max(0, self.length - self.position)]
        self.reader.read(self.start + self.position, [wanted])
        self.position += len(wanted)
        return len(wanted)


def _stream(file: File, reader: Reader, start: int, length: int) -> io.BufferedReader:
    """The `length` bytes from `start` on, for as long as `reader` is open."""
    return io.BufferedReader(_Window(reader, start, length), max(1024, file.gap // 4))
