"""The JSON file that says which shard holds each tensor."""

import codecs
from typing import NamedTuple

import msgspec

from regiontensor.errors import CheckpointError
from regiontensor.formats.validation import HEADER_LIMIT, check_unique_keys, parsing, read_whole
from regiontensor.io.file import File


class Index(NamedTuple):
    weight_map: dict[str, str]
    total_size: object
    """The bytes of data, by the writer's word."""


def read_index(file: File) -> Index:
    if file.size > HEADER_LIMIT:
        raise CheckpointError(
            f"{file.name} takes {file.size:,} bytes, over the limit of {HEADER_LIMIT // 10**6} MB for an index. "
            "Check the path, or split the checkpoint."
        )
    text = read_whole(file)
    with parsing(file, "the index"):
        members = msgspec.json.decode(text.removeprefix(codecs.BOM_UTF8), type=dict[str, msgspec.Raw])
        if "weight_map" not in members:
            raise CheckpointError(
                f'{file.name} is not the index of a checkpoint: it has no "weight_map". Pass its directory instead.'
            )
        weight_map = msgspec.json.decode(members.pop("weight_map"), type=dict[str, str])
        other_quotes = sum(2 + bytes(member).count(b'"') for member in members.values())
        check_unique_keys(text, 2 + 4 * len(weight_map) + other_quotes)
        metadata = msgspec.json.decode(members.get("metadata", b"null"))
    return Index(weight_map, metadata.get("total_size") if isinstance(metadata, dict) else None)
