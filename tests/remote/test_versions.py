"""A file that changes on its server gives an error, and never a mixture."""

import pickle
import threading
from types import SimpleNamespace

import pytest
from msgspec.structs import astuple
from safetensors.torch import save_file
from stored import assert_refused, assert_same, numbered, write_shards
from web_server import SHARDS

import regiontensor as rt
from regiontensor.formats import checkpoint as reading
from regiontensor.formats.checkpoint import read_checkpoint
from regiontensor.io import web

EARLY, LATE = ({"Last-Modified": f"Wed, 21 Oct 2015 07:28:0{second} GMT"} for second in (0, 1))


@pytest.mark.parametrize("redirected", [False, True])
@pytest.mark.parametrize(
    ("first", "later", "same"),
    [
        ({"ETag": '"1"'}, {"ETag": 'W/"1"'}, True),
        ({"ETag": 'W/"1"'}, {"ETag": '"1"'}, True),
        ({"ETag": '"1"'} | EARLY, EARLY, True),
        (EARLY, {"ETag": '"1"'} | EARLY, True),
        ({"ETag": '"1"'} | EARLY, {"ETag": '"1"'} | LATE, True),
        ({"ETag": '"1"'} | EARLY, {"ETag": 'W/"2"'} | EARLY, False),
        ({"ETag": '"1"'} | EARLY, LATE, False),
        ({"ETag": '"1"'}, EARLY, False),
        ({"ETag": '"1"'} | EARLY, {}, False),
        ({"ETag": '"1"', "Date": EARLY["Last-Modified"]} | EARLY, EARLY, False),  # A rewrite could share that second.
    ],
)
def test_versions_are_compared_like_with_like(request, server, tmp_path, first, later, same, redirected):
    save_file(SHARDS[0], tmp_path / "model.safetensors")
    holder = request.getfixturevalue("mirror") if redirected else server
    holder.file_headers = lambda _: dict(first)
    checkpoint = rt.open_checkpoint(f"{server.url}/model.safetensors")
    holder.file_headers = lambda _: dict(later)
    if same:
        assert_same(rt.load(checkpoint), SHARDS[0])
    else:
        with pytest.raises(rt.CheckpointError, match="was changed"):
            rt.load(checkpoint)


def test_a_save_between_two_whole_downloads_gives_no_mixture(server, tmp_path, monkeypatch):
    write_shards(tmp_path, *SHARDS[:2])
    server.ranges = server.lengths = False
    read_shard, lock = reading._read_weights, threading.Lock()

    def read_then_replace(*arguments):
        with lock:
            shard = read_shard(*arguments)
            write_shards(tmp_path, {"layer.0": numbered(1)}, {"layer.1": numbered(1)})
            with open(tmp_path / "model.safetensors.index.json", "a") as index:
                index.write("\n")
        return shard

    monkeypatch.setattr(reading, "_read_weights", read_then_replace)
    assert_refused(server.url, "was changed")


@pytest.mark.parametrize("place", ["http", "store"])
def test_a_file_with_no_version_keeps_the_values_that_it_was_opened_with(server, tmp_path, monkeypatch, place):
    save_file(SHARDS[0], tmp_path / "model.safetensors")
    server.file_headers = lambda _: {}
    monkeypatch.setattr("regiontensor.io.stores._VERSION_FIELDS", ())
    url = server.url if place == "http" else f"file://{tmp_path}"
    checkpoint, (file, position) = rt.open_checkpoint(url), astuple(read_checkpoint(url)["layer.0"].origin)
    assert pickle.loads(pickle.dumps(file)).read_bytes(position, 512) == SHARDS[0]["layer.0"].numpy().tobytes()
    save_file({"layer.0": SHARDS[1]["layer.1"]}, tmp_path / "model.safetensors")
    assert_same(rt.load(checkpoint), SHARDS[0])
    with pytest.raises(rt.CheckpointError, match="was changed"):
        pickle.loads(pickle.dumps(file)).read_bytes(position, 1)


@pytest.mark.parametrize("tag", [{}, {"ETag": '"56273e80-248"'}, {"ETag": 'W/"1"'}])
def test_a_rewrite_within_the_second_of_the_last_write(server, tmp_path, monkeypatch, tag):
    path, date = tmp_path / "model.safetensors", "Wed, 21 Oct 2015 07:28:00 GMT"
    save_file({"layer.0": numbered(8, 16)}, path)
    server.file_headers = lambda _: {"Last-Modified": date, "Date": date, **tag}
    monkeypatch.setattr(web, "time", SimpleNamespace(sleep=lambda _: save_file(SHARDS[0], path)))
    assert_same(rt.load(rt.open_checkpoint(f"{server.url}/model.safetensors")), SHARDS[0])
