import argparse
import collections
import dataclasses
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch
from stored import assert_holds, assert_refused, assert_same, numbered, write_index

import regiontensor as rt
from regiontensor.formats import torch_save
from regiontensor.formats.checkpoint import read_checkpoint


def rezip(path, method=zipfile.ZIP_STORED, edit=lambda name, data: data):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in reversed(archive.namelist())}
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, edit(name, data))


@pytest.fixture(params=["zip", "protocol 5", "no checksums", "rezipped", "deflated", "legacy"])
def save(request, tmp_path):
    def save(value, name="model.pth"):
        torch.serialization.set_crc32_options(request.param != "no checksums")
        protocol = 5 if request.param == "protocol 5" else 2
        path = tmp_path / name
        torch.save(value, path, pickle_protocol=protocol, _use_new_zipfile_serialization=request.param != "legacy")
        torch.serialization.set_crc32_options(True)
        if request.param in ("rezipped", "deflated"):
            rezip(path, zipfile.ZIP_DEFLATED if request.param == "deflated" else zipfile.ZIP_STORED)
        return path

    return save


def test_views_keep_their_strides_offsets_and_bits(save):
    weight, waves = numbered(6, 4), torch.complex(numbered(3), numbered(3, start=5))
    raw = numbered(8, dtype=torch.uint8)
    tensors = {
        "transposed": weight.t(),
        "tail": weight[3:],
        "expanded": weight[1].expand(5, 4),
        "whole": weight,
        "tied": weight,
        "lone slice": numbered(5, 5, dtype=torch.bfloat16)[1:, ::2],
        "conjugate": waves.conj(),
        "negative": waves.clone().conj().imag,
        "parameter": torch.nn.Parameter(numbered(2, 2)),
        "scalar": torch.tensor(3),
        "empty": numbered(0, 2),
        "empty view": weight[6:],
        "bytes": raw[1:],
        "same bytes": raw.view(torch.uint16)[1:],
        "eight bits": numbered(2, 2).to(torch.float8_e4m3fn),
    }
    checkpoint = rt.open_checkpoint(save(tensors))
    assert list(checkpoint) == list(tensors)
    assert_same(rt.load(checkpoint), tensors)
    for name in ("transposed", "tail", "expanded", "lone slice"):
        assert checkpoint[name].stride() == tensors[name].stride()
        assert torch.equal(checkpoint[name][1:, 1:3].materialize(), tensors[name][1:, 1:3])


def test_shared_storages_stay_shared(save):
    weight = numbered(4, 2)
    path = save({"tail": weight[2:], "whole": weight, "alone": numbered(3)})
    sources = read_checkpoint(path)
    assert sources["tail"] is sources["whole"]
    assert (sources["tail"].name, sources["tail"].shape, sources["alone"].views) == ("whole", (4, 2), None)
    checkpoint = rt.open_checkpoint(path)
    checkpoint["tail"].zero_()
    assert checkpoint["whole"].materialize().tolist() == [[0, 1], [2, 3], [0, 0], [0, 0]]


Pair = collections.namedtuple("Pair", ["left", "right"])


def test_a_training_checkpoint_gives_dotted_keys(save):
    model, one = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3)), numbered(1)
    model.register_buffer("scratch", numbered(2), persistent=False)
    marked = numbered(2)
    marked.note = "an attribute"
    state = {
        "model": model.state_dict(),
        "module": model,
        "optimizer": {"state": {0: {"step": one}}, "groups": [{"lr": 0.1}]},
        "args": argparse.Namespace(rate=0.1, tags={"a"}, array=np.arange(3), blob=bytearray(b"x"), mask=one),
        "more": [None, Pair(one, 1), collections.defaultdict(list, key=marked)],
    }
    state["cycle"] = state
    expected = {f"{top}.{name}": tensor for top in ("model", "module") for name, tensor in model.state_dict().items()}
    expected |= {"optimizer.state.0.step": one, "args.mask": one, "more.1.0": one, "more.2.key": marked}
    expected["args.array"] = torch.arange(3)
    assert_holds(save(state), expected)


@dataclasses.dataclass(slots=True)
class Slots:
    weight: torch.Tensor


@dataclasses.dataclass(slots=True, frozen=True)
class Frozen:
    weight: torch.Tensor


def test_tensors_in_objects_with_slots(save):
    path = save({"slots": Slots(numbered(2)), "frozen": Frozen(numbered(3))})
    assert_holds(path, {"slots.weight": numbered(2), "frozen.0": numbered(3)})


def test_objects_that_all_refer_to_each_other(save):
    callbacks = [argparse.Namespace() for _ in range(14)]
    for callback in callbacks:
        callback.others = callbacks.copy()
    assert_holds(save({"callbacks": callbacks, "weight": numbered(2)}), {"weight": numbered(2)})


def test_a_legacy_file_in_the_first_binary_protocol(tmp_path):
    torch.save({"weight": numbered(2)}, tmp_path / "a.pt", pickle_protocol=1, _use_new_zipfile_serialization=False)
    assert_holds(tmp_path, {"weight": numbered(2)})


def test_a_bare_tensor_is_named_after_its_file(save):
    assert_holds(save(numbered(3), "latents.pt"), {"latents": numbered(3)})


def test_shards_with_an_index(save, tmp_path):
    save({"a": numbered(2), "b": numbered(1)}, "pytorch_model-00001-of-00002.bin")
    save({"b": numbered(3)}, "pytorch_model-00002-of-00002.bin")
    weight_map = {"a": "pytorch_model-00001-of-00002.bin", "b": "pytorch_model-00002-of-00002.bin"}
    write_index(tmp_path, weight_map, "pytorch_model.bin.index.json")
    assert_holds(tmp_path, {"a": numbered(2), "b": numbered(3)})


def test_training_state_beside_the_weights_is_left_out(tmp_path):
    torch.save({"weight": numbered(2)}, tmp_path / "consolidated.00.pth")
    for name in ("optimizer.pt", "rng_state_0.pth", "training_args.bin"):
        torch.save({"other": numbered(1)}, tmp_path / name)
    assert_holds(tmp_path, {"weight": numbered(2)})


def test_no_code_runs(save, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert_holds(save({"trap": Trap(), "weight": numbered(2)}), {"weight": numbered(2)})
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Trap()))
    assert_refused(tmp_path, ".metadata", "malformed")
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_that_are_not_dense_fail_only_when_used(save):
    others = {
        "sparse": numbered(2, 2).to_sparse(),
        "meta": torch.empty(2, device="meta"),
        "quantized": torch.quantize_per_tensor(numbered(2), 0.5, 0, torch.qint8),
    }
    checkpoint = rt.open_checkpoint(save({**others, "weight": numbered(2)}))
    assert checkpoint["weight"].materialize().tolist() == [0, 1]
    for name in others:
        with pytest.raises(rt.CheckpointError, match=rf"'{name}' in .*model\.pth is not a plain dense tensor"):
            checkpoint[name].materialize()


def test_truncated_files(save):
    path = save({"weight": numbered(64)})
    for size in (os.path.getsize(path) - 1, 150, 20):
        os.truncate(path, size)
        assert_refused(path, "model.pth", "damaged")


def test_names_that_collide(save):
    assert_refused(save({"a.b": numbered(1), "a": {"b": numbered(2)}}), "model.pth", "two tensors", "'a.b'")


@pytest.mark.parametrize(
    ("method", "record", "contents", "cause"),
    [
        (zipfile.ZIP_STORED, "data/0", b"1234", "past the end of its storage"),
        (zipfile.ZIP_STORED, "byteorder", b"big", "big-endian"),
        (zipfile.ZIP_STORED, "data.pkl", b"\x80\2Nr\xff\xff\xff\x7f\x96\0\0\0\0\1\0\0\0", "malformed"),
        (zipfile.ZIP_BZIP2, "none", b"", "another method than deflate"),
    ],
)
def test_zips_that_cannot_be_trusted(tmp_path, method, record, contents, cause):
    torch.save({"weight": numbered(2)}, path := tmp_path / "model.pth")
    rezip(path, method, lambda name, data: contents if name.endswith(record) else data)
    assert_refused(path, "model.pth", cause)


def test_deflated_data_is_inflated_and_checked_only_when_read(tmp_path):
    tensors = {"large": torch.randn(600_000), "zeros": torch.zeros(600_000)}
    torch.save(tensors, path := tmp_path / "model.pth")
    rezip(path, zipfile.ZIP_DEFLATED)
    assert_holds(path, tensors)
    with open(path, "r+b") as file:
        file.seek(1_000_000)
        file.write(b"damage")
    checkpoint = rt.open_checkpoint(path)
    assert torch.equal(checkpoint["zeros"].materialize(), tensors["zeros"])
    with pytest.raises(rt.CheckpointError, match=r"model\.pth is damaged.*checksum"):
        checkpoint["large"].materialize()


def test_shared_containers_cannot_spell_endless_names(tmp_path, monkeypatch):
    monkeypatch.setattr(torch_save, "OBJECT_LIMIT", 1000)
    nested = [numbered(1)]
    for _ in range(60):
        nested = [nested, nested]
    torch.save(nested, tmp_path / "model.pth")
    assert_refused(tmp_path, "model.pth", "over 1,000 objects")


def test_numpy_arrays_are_tensors(save):
    cube = np.arange(24).reshape(2, 3, 4)
    codes = ["?", "u1", "i1", "i2", "u4", "i8", "f2", "f4", "f8", "c8", "c16", ">i4", ">f8", ">c8"]
    arrays = {code: (cube * 11).astype(code) for code in codes}
    arrays |= {"fortran": cube.T, "permuted": cube.transpose(1, 0, 2), "stepped": cube[:, ::2], "none": cube[:0]}
    arrays["scalar"] = np.array(2.5)
    others = {"text": np.array(["a"]), "objects": np.array([None]), "number": np.float32(1)}
    path = save({"model": arrays, **others})
    native = {f"model.{name}": array.astype(array.dtype.newbyteorder("=")) for name, array in arrays.items()}
    assert_holds(path, {name: torch.from_numpy(array) for name, array in native.items()})
    assert rt.open_checkpoint(path)["model.fortran"][1:, 2].tolist() == cube.T[1:, 2].tolist()
    assert read_checkpoint(path).objects == list(others)


def test_objects_and_their_kinds_are_as_after_torch_load(save):
    weight, frozen, plain = torch.nn.Parameter(numbered(2, 2)), torch.nn.Parameter(numbered(2), False), numbered(3)
    state = {"embedding": weight, "head": weight, "detached": weight.detach(), "frozen": frozen, "a": plain, "b": plain}
    state |= {"tracked": numbered(2).requires_grad_(), "empty": (empty := numbered(0)), "empty too": empty}

    def kinds(tensors):
        return [
            (
                isinstance(tensor, torch.nn.Parameter),
                tensor.requires_grad,
                [tensor is each for each in tensors.values()],
            )
            for tensor in tensors.values()
        ]

    tensors = rt.open_checkpoint(save(state))
    assert kinds(tensors) == kinds(state)
    assert_same(rt.load({name: 2 * tensor for name, tensor in tensors.items()}), {n: 2 * t for n, t in state.items()})


def test_the_other_values_are_named(save):
    state = {"model": {"w": numbered(1)}, "step": 3, "nothing": None, "module": torch.nn.Linear(1, 1)}
    state["optimizer"] = {"state": {0: {"mean": numbered(1)}}, "groups": [{"lr": 0.1}]}
    state["model"]["a._extra_state"] = {"scale": numbered(1), "n": None}
    expected = ["model.a._extra_state.n", "module", "optimizer.groups", "step"]
    assert sorted(read_checkpoint(save(state)).objects) == expected


def test_a_state_dict_keeps_its_versions_and_the_tensors_in_its_attributes(save):
    state = torch.nn.Sequential(torch.nn.BatchNorm1d(1)).state_dict()
    state.average = numbered(2)
    assert_holds(path := save(state), {**state, "average": numbered(2)})
    assert rt.open_checkpoint(path)._metadata == state._metadata
    assert rt.open_checkpoint(save({"model": state}))._metadata == {"model": {"version": 1}, "model.0": {"version": 2}}
