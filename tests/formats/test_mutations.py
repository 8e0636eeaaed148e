"""A damaged file gives what an independent reader makes of it, or `CheckpointError`, and nothing else."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load, save, save_file
from stored import assert_same, numbered, write_raw

import regiontensor as rt

TENSORS = {"a": numbered(2, 3), "b": numbered(3, 2, start=6), "c": numbered(4, dtype=torch.int8), "d": numbered(0)}
SAVED = save(TENSORS, {"format": "pt"})
DATA_START = 8 + int.from_bytes(SAVED[:8], "little")
INDEX = {"metadata": {"total_size": 52}, "weight_map": {"a": "1", "b": "2", "c": "2"}}
SHARDS = {"1": {"a": TENSORS["a"], "b": numbered(1)}, "2": TENSORS}

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=250)
values = st.recursive(
    st.sampled_from([None, True, -1, 0, 1, 2, 3, 4, 6, 24, 48, 2**63, 2**70, 1.5, "", "1", "2", "..", "I32", "U8"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "shape"]), inner, max_size=2),
    max_leaves=3,
)


@st.composite
def edited_bytes(draw, original):
    data = bytearray(original)
    for _ in range(draw(st.integers(1, 2))):
        at = draw(st.sampled_from(range(len(data))))
        pieces = st.binary(max_size=1) | st.sampled_from([bytes([byte]) for byte in b'0124",{}[] \\'])
        data[at : at + draw(st.sampled_from([1, 1, 1, 0, 5]))] = draw(pieces)
    return bytes(data)


@st.composite
def edited_value(draw, original):
    if not isinstance(original, dict | list) or not original:
        return draw(values)
    edited = original.copy()
    key = draw(st.sampled_from(list(original) if isinstance(original, dict) else range(len(original))))
    action = draw(st.sampled_from(["descend", "descend", "descend", "replace", "remove"]))
    if action == "remove":
        del edited[key]
    else:
        edited[key] = draw(edited_value(original[key]) if action == "descend" else values)
    return edited


def edited_json(text):
    return edited_bytes(text) | edited_value(json.loads(text)).map(lambda value: json.dumps(value).encode())


def loaded(path):
    try:
        return rt.load(rt.open_checkpoint(path))
    except rt.CheckpointError:
        return None


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mutations")
    for name, tensors in SHARDS.items():
        save_file(tensors, directory / name)
    return directory


@seeded
@given(header=edited_json(SAVED[8:DATA_START]))
def test_mutated_headers(directory, header):
    found = loaded(write_raw(directory / "model.safetensors", header, SAVED[DATA_START:]))
    if found is not None:
        # The official reader is stricter about metadata, which has no bearing on values.
        entries = {name: entry for name, entry in json.loads(header).items() if name != "__metadata__"}
        assert_same(found, load(write_raw(directory / "oracle", entries, SAVED[DATA_START:]).read_bytes()))


@seeded
@given(text=edited_json(json.dumps(INDEX).encode()))
def test_mutated_indexes(directory, text):
    (directory / "index.json").write_bytes(text)
    found = loaded(directory / "index.json")
    if found is not None:
        weight_map = json.loads(text.decode(errors="replace"))["weight_map"]
        held = {name: tensor for shard in set(weight_map.values()) for name, tensor in SHARDS[shard].items()}
        assert_same(
            found, held | {name: SHARDS[file][name] for name, file in weight_map.items() if name in SHARDS[file]}
        )


@pytest.mark.parametrize("zipped", [True, False])
@seeded
@given(data=st.data())
def test_mutated_torch_files_never_crash(directory, zipped, data):
    torch.save({"a": TENSORS["a"]}, path := directory / "model.pt", _use_new_zipfile_serialization=zipped)
    # Legacy files name storages by address, which changes from run to run, and with it their length.
    original = path.read_bytes()
    position, byte = data.draw(st.integers(0, 2000)) % len(original), data.draw(st.integers(0, 255))
    path.write_bytes(original[:position] + bytes([byte]) + original[position + 1 :])
    try:
        checkpoint = rt.open_checkpoint(path)
    except rt.CheckpointError as error:
        assert "model.pt" in str(error)
    else:
        assert len(checkpoint) <= 1
        if zipped:  # A checksum covers the pickle.
            assert checkpoint["a"].shape == (2, 3)
