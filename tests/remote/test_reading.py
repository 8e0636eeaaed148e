"""Checkpoints behind HTTP and in S3 open in few requests, and only the bytes that are needed come."""

import gc
import os
import pickle
import signal
import sys
import tempfile
import threading
import uuid

import fsspec
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from moto.server import ThreadedMotoServer
from msgspec.structs import astuple
from safetensors.torch import save_file
from stored import assert_holds, assert_refused, assert_same, numbered, write_shards
from web_server import LARGE, SHARDS

import regiontensor as rt
from regiontensor.formats.checkpoint import companion_files, read_checkpoint
from regiontensor.formats.discovery import STANDARD_NAMES


@pytest.fixture(scope="module")
def s3_endpoint():
    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    yield "http://{}:{}".format(*moto.get_host_and_port())
    moto.stop()


@pytest.fixture
def upload(s3_endpoint, monkeypatch, tmp_path):
    """Copies the test's directory to a bucket, through a client that shares no cache with ours. Gives its URL."""
    options = {"endpoint_url": s3_endpoint, "key": "testing", "secret": "testing"}
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    s3, bucket = fsspec.filesystem("s3"), uuid.uuid4().hex
    s3.mkdir(bucket)

    def upload():
        s3.pipe({f"{bucket}/model/{path.name}": path.read_bytes() for path in tmp_path.iterdir()})
        return f"s3://{bucket}/model"

    return upload


@pytest.fixture(params=["http", "s3"])
def publish(request):
    if request.param == "s3":
        return request.getfixturevalue("upload")
    server = request.getfixturevalue("server")
    return lambda: server.url


def test_a_directory_an_index_and_a_file(publish, tmp_path):
    tensors = write_shards(tmp_path, *SHARDS[:2])
    (tmp_path / "config.json").write_text("{}")
    url = publish()
    for path in ("", "/", "/model.safetensors.index.json"):
        assert_holds(url + path, tensors)
    assert_holds(f"{url}/model-00002-of-00002.safetensors", SHARDS[1])
    assert [(file.base_name, file.read_bytes(0, 9)) for file in companion_files(url)] == [("config.json", b"{}")]
    assert_refused(f"{url}/absent.safetensors", "absent.safetensors does not exist")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_other_formats(publish, tmp_path):
    tensors = {"a": numbered(4, 6).t(), "b": numbered(3)}
    dcp.save(tensors, checkpoint_id=tmp_path)
    torch.save(tensors, tmp_path / "a name.pt")
    url = publish()
    assert_holds(url, tensors)
    assert_holds(f"{url}/a name.pt", tensors)


@pytest.mark.parametrize("replacement", [numbered(16, 8, start=9), numbered(1)], ids=["same size", "shorter"])
def test_a_file_that_is_replaced_after_opening(publish, tmp_path, replacement):
    save_file(SHARDS[0], tmp_path / "model.safetensors")
    weight = rt.open_checkpoint(publish())["layer.0"]
    save_file({"layer.0": replacement}, tmp_path / "model.safetensors")
    publish()
    for tensor in (weight, weight[8:]):
        with pytest.raises(rt.CheckpointError, match=r"model\.safetensors was changed"):
            tensor.materialize()


def test_files_can_be_pickled(publish, tmp_path):
    save_file({"bytes": numbered(3, dtype=torch.uint8)}, tmp_path / "model.safetensors")
    file, position = astuple(pickle.loads(pickle.dumps(read_checkpoint(publish())["bytes"].origin)))
    assert file.read_bytes(position, 3) == b"\0\1\2"


def test_a_rank_downloads_only_its_shard(server, tmp_path):
    save_file(LARGE, tmp_path / "model.safetensors")
    weight = rt.open_checkpoint(server.url)["weight"]
    assert server.bytes_sent < 70_000
    server.bytes_sent = 0
    assert torch.equal(weight[512:768].materialize(), LARGE["weight"][512:768])
    assert server.bytes_sent == 2**20


def test_near_ranges_share_a_request(server, tmp_path):
    save_file(LARGE, tmp_path / "model.safetensors")
    file, position = astuple(read_checkpoint(server.url)["weight"].origin)
    rows, found = np.array([2000, 1, 0, 2001, 3]), np.zeros((5, 2), np.float32)
    server.requests.clear()
    with file.open() as reader:
        reader.gather(position + rows * 4096, 8, found.data.cast("B"))
    assert found.tolist() == LARGE["weight"][rows, :2].tolist()
    assert len(server.requests) == 2


@pytest.mark.parametrize("path", ["", "/", "/model.safetensors.index.json"])
def test_opening_takes_two_round_trips(server, tmp_path, path):
    write_shards(tmp_path, *SHARDS)
    with open(tmp_path / "model.safetensors.index.json", "a") as index:
        index.write(" " * 200_000)
    rounds = [{"": len(STANDARD_NAMES) + 1, "/": len(STANDARD_NAMES)}.get(path, 1), len(SHARDS)]
    # No request is answered until all of its round have come, so one that waits for another fails.
    server.barriers = [barrier for count in rounds for barrier in [threading.Barrier(count, timeout=20)] * count]
    assert len(rt.open_checkpoint(server.url + path)) == len(SHARDS)
    assert len(server.requests) == sum(rounds)


@pytest.mark.parametrize("name", ["model.safetensors", "download"])
def test_a_file_opens_in_one_request(server, tmp_path, name):
    save_file(LARGE, tmp_path / name)
    assert list(rt.open_checkpoint(f"{server.url}/{name}")) == ["weight"]
    assert [seen.path for seen in server.requests].count(f"/{name}") == 1


@pytest.mark.parametrize("kind", ["application/xml", "application/json"])
def test_a_directory_whose_own_address_gives_a_listing(server, tmp_path, kind):
    server.listing_type = kind
    assert_holds(server.url, write_shards(tmp_path, *SHARDS[:2]))


def test_files_that_were_uploaded_compressed(server, tmp_path):
    server.compressed = True
    assert_holds(server.url, write_shards(tmp_path, SHARDS[0], {"noise": torch.randn(50_000)}))


def test_ctrl_c_ends_the_request_that_would_fill_the_buffer(request, server, tmp_path):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    save_file(SHARDS[1], tmp_path / "model.safetensors")
    file, position = astuple(read_checkpoint(f"{server.url}/model.safetensors")["layer.1"].origin)
    interrupted = threading.Event()

    def interrupt():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        interrupted.wait(20)

    server.barriers, buffer = [threading.Barrier(1, interrupt)], bytearray(512)
    with pytest.raises(KeyboardInterrupt), file.open() as reader:
        reader.read(position, [memoryview(buffer)])
    interrupted.set()
    for _ in range(5):  # Later requests give the first one time to finish.
        assert any(file.read_bytes(position, 512))
    assert not any(buffer)


def test_requests_wait_together(server, tmp_path):
    tensors = write_shards(tmp_path, *SHARDS)
    server.latency = 0.1
    checkpoint = rt.open_checkpoint(f"{server.url}/model.safetensors.index.json")
    assert server.most_waiting > 1
    server.most_waiting = 0
    assert_same(rt.load(checkpoint), tensors)
    assert server.most_waiting > 1


@pytest.mark.parametrize("lengths", [True, False])
def test_a_server_that_ignores_ranges_sends_the_data_once(server, tmp_path, monkeypatch, lengths):
    save_file(LARGE, tmp_path / "model.safetensors")
    (spool := tmp_path / "spool").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(spool))
    server.ranges, server.lengths = False, lengths
    weight = rt.open_checkpoint(f"{server.url}/model.safetensors")["weight"]
    server.requests.clear()
    for rows in (slice(2000, 2010), slice(5, 9)):
        assert torch.equal(weight[rows, 3:].materialize(), LARGE["weight"][rows, 3:])
    assert len(server.requests) <= 1
    assert len(os.listdir(spool)) == 1
    del weight
    gc.collect()
    assert not os.listdir(spool)


def test_a_bucket_that_hides_which_files_it_lacks(server, tmp_path):
    server.absent_status = 403
    assert_refused(server.url, "access was refused")
    assert_holds(server.url, write_shards(tmp_path, *SHARDS[:2]))


def test_a_missing_extra_is_named(server, monkeypatch):
    monkeypatch.delitem(sys.modules, "regiontensor.io.stores", raising=False)
    monkeypatch.setitem(sys.modules, "fsspec", None)
    assert_refused(server.url, "pip install 'regiontensor[remote]'")


def test_an_unknown_protocol():
    assert_refused("nonesuch://bucket/model", "nonesuch://bucket/model", "Check the address")
