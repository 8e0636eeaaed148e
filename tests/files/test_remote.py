import asyncio
import gc
import os
import pickle
import signal
import sys
import tempfile
import threading
import traceback
import uuid
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import fsspec
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from moto.server import ThreadedMotoServer
from safetensors.torch import save_file
from stored import assert_holds, assert_refused, assert_same, numbered, write_shards
from web_server import WebServer

import regiontensor as rt
from regiontensor.formats import checkpoint as reading
from regiontensor.formats.checkpoint import companion_files, read_checkpoint
from regiontensor.formats.discovery import STANDARD_NAMES
from regiontensor.io import rate_limits, remote, web

SHARDS = [{f"layer.{number}": numbered(16, 8, start=number)} for number in range(6)]
LARGE = {"weight": numbered(2048, 1024)}


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch, tmp_path):
    monkeypatch.setattr(remote, "RETRY_DELAYS", (0, 0, 0, 0))
    monkeypatch.setattr(rate_limits, "_servers", {})
    for name in [name for name in os.environ if name.lower().endswith("_proxy") or name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "NETRC"):
        monkeypatch.setenv(name, str(tmp_path / "none"))


@pytest.fixture
def server(tmp_path):
    with WebServer(tmp_path) as server:
        yield server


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
    file, position = pickle.loads(pickle.dumps(read_checkpoint(publish())["bytes"].origin))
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
    file, position = read_checkpoint(server.url)["weight"].origin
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


def test_ctrl_c_ends_the_request_that_would_fill_the_buffer(server, tmp_path):
    save_file(SHARDS[1], tmp_path / "model.safetensors")
    file, position = read_checkpoint(f"{server.url}/model.safetensors")["layer.1"].origin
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


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("fault", ["drop", "cut", 429, 503])
def test_faults_are_retried_a_bounded_number_of_times(server, tmp_path, fault, ranges):
    save_file(SHARDS[0], tmp_path / "model.safetensors")
    server.ranges, server.faults = ranges, [fault] * 2
    checkpoint, unlucky = (rt.open_checkpoint(f"{server.url}/model.safetensors") for _ in range(2))
    server.faults = [fault] * 3
    assert_same(rt.load(checkpoint), SHARDS[0])
    server.faults = [fault] * 100
    with pytest.raises(rt.CheckpointError, match=r"model\.safetensors cannot be read: 5 attempts failed"):
        rt.load(unlucky)
    assert len(server.faults) >= 90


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


@pytest.mark.parametrize("fault", ["drop", 400, 401, 404, 500, None])
def test_credentials_reach_the_server_and_no_message(server, tmp_path, fault):
    write_shards(tmp_path, *SHARDS[:2])
    url = server.url.replace("://", "://alice:hunter2@") + "/?signature=sesame%2F"
    checkpoint = rt.open_checkpoint(url)
    assert all(seen.path.endswith("?signature=sesame%2F") and seen.headers["Authorization"] for seen in server.requests)
    server.faults = [fault] * 1000
    (tmp_path / "model-00001-of-00002.safetensors").write_bytes(b"")
    for action in (lambda: rt.load(checkpoint), lambda: rt.open_checkpoint(url)):
        with pytest.raises(rt.CheckpointError, match=server.url) as caught:
            action()
        error = caught.value
        while error:
            assert not any(word in "".join(traceback.format_exception(error)) for word in ("hunter2", "sesame"))
            error = error.__context__


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("https://user:p@ss@host/a?token=b@c&d#e", "https://host/a"),
        ("s3://key:se/cr+et@bucket/a", "s3://bucket/a"),
        ("https://user:pa?ss@host/a?b", "https://host/a"),
        ("https://host:8080/a@b", "https://host:8080/a@b"),
        ("hf://owner/model@revision/a", "hf://owner/model@revision/a"),
    ],
)
def test_public_names(url, name):
    assert remote.public_name(url) == name


@pytest.fixture
def mirror(server, tmp_path):
    """The server that `server` redirects to, with a signature that requoting would break."""
    with WebServer(tmp_path) as mirror:
        server.redirect, server.signature = mirror.url, "?Signature=k%7E%2f~"
        mirror.signature = server.signature
        yield mirror


@pytest.fixture
def hub(server, mirror, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": server.url, "token": "hf_testing"})
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    server.redirect_headers = lambda data: {"X-Repo-Commit": "1", "X-Linked-ETag": f'"linked {hash(data)}"'}
    return "hf://owner/model"


@pytest.mark.parametrize("netrc", ["", "default login alice password hunter2"])
def test_the_hub_is_asked_once_a_file_and_its_token_goes_nowhere_else(hub, server, mirror, tmp_path, netrc):
    tensors = write_shards(tmp_path, *SHARDS[:2], LARGE)
    Path(os.environ["NETRC"]).write_text(netrc)
    assert_same(rt.load(rt.open_checkpoint(hub), buffer_size=2**20), tensors)
    resolved = [seen for seen in server.requests if "/resolve/" in seen.path]
    assert len(resolved) == len({seen.path for seen in resolved}) == 4 < len(mirror.requests)
    assert {seen.headers["Authorization"] for seen in resolved} == {"Bearer hf_testing"}
    assert all(seen.headers["Range"] and "hf_testing" not in str(seen.headers) for seen in mirror.requests)


@pytest.mark.parametrize("status", [400, 401, 403, 404, 410])
def test_an_address_that_expires_is_renewed_once_for_all_threads(hub, server, mirror, tmp_path, status):
    save_file(LARGE, tmp_path / "model.safetensors")
    file, position = read_checkpoint(hub)["weight"].origin
    server.requests.clear()
    server.signature = mirror.signature = "?Signature=new"
    mirror.expired_status, mirror.file_headers = status, lambda _: {"ETag": '"of another mirror"'}
    rows = remote.concurrently(lambda row: file.read_bytes(position + row * 4096, 4096), range(32))
    assert b"".join(rows) == LARGE["weight"][:32].numpy().tobytes()
    assert len(server.requests) == 1
    mirror.signature = "?Signature=never"
    with pytest.raises(rt.CheckpointError, match=r"model\.safetensors"):
        file.read_bytes(position, 1)
    assert len(server.requests) == 2


@pytest.mark.parametrize("expired", [False, True])
def test_a_file_that_changes_behind_a_redirect(hub, server, mirror, tmp_path, expired):
    save_file(SHARDS[0], tmp_path / "model.safetensors")
    checkpoint = rt.open_checkpoint(hub)
    save_file({"layer.0": SHARDS[1]["layer.1"]}, tmp_path / "model.safetensors")
    if expired:
        server.signature = mirror.signature = "?Signature=new"
    with pytest.raises(rt.CheckpointError, match="was changed"):
        rt.load(checkpoint)


@pytest.mark.parametrize("commits", [False, True])
def test_addresses_that_outlive_a_save_give_no_mixture(server, mirror, tmp_path, commits):
    for step in (0, 1):
        write_shards(tmp_path / str(step), {"a": numbered(3, start=step)}, {"b": numbered(3, start=step)})
    server.root, directory, files = tmp_path / "0", web.WebDirectory(web.connect(), server.url), []
    server.redirect_headers = lambda _: {"X-Repo-Commit": server.redirect[-1]} if commits else {}
    for step in (0, 1):
        server.redirect = f"{mirror.url}/{step}"
        files.append(directory.file(f"model-0000{step + 1}-of-00002.safetensors"))
    with pytest.raises(rt.CheckpointError, match="was changed"):
        files[0].read_bytes(0, 1)


@pytest.mark.filterwarnings("ignore:.*Auth:DeprecationWarning")
@pytest.mark.parametrize("in_client", [False, True])
@pytest.mark.parametrize("kind", ["url", "Authorization", "Cookie", "PRIVATE-TOKEN", "auth", "cookies", "cookie_jar"])
def test_credentials_stay_with_the_server_that_redirects(server, mirror, tmp_path, monkeypatch, kind, in_client):
    async def jar():
        jar = aiohttp.CookieJar()
        jar.update_cookies({"key": "sesame"})
        return jar

    save_file(LARGE, tmp_path / "model.safetensors")
    options, name, value = {
        "url": ({}, "Authorization", "Basic YTpi"),
        "auth": ({"auth": aiohttp.BasicAuth("a", "b")}, "Authorization", "Basic YTpi"),
        "cookies": ({"cookies": {"key": "sesame"}}, "Cookie", "key=sesame"),
        "cookie_jar": ({"cookie_jar": asyncio.run(jar())}, "Cookie", "key=sesame"),
    }.get(kind, ({"headers": {kind: "key=sesame"}}, kind, "key=sesame"))
    in_client |= kind == "cookie_jar"
    monkeypatch.setitem(fsspec.config.conf, "http", {"client_kwargs": options} if in_client else options)
    url = server.url.replace("://", "://a:b@") if kind == "url" else server.url
    assert_holds(f"{url}/model.safetensors", LARGE)
    assert {seen.headers[name] for seen in server.requests} == {value}
    assert {seen.headers[name] for seen in mirror.requests} == {None}


@pytest.mark.parametrize("in_url", [False, True])
def test_another_origin_gets_its_own_credentials(server, mirror, tmp_path, monkeypatch, in_url):
    save_file(LARGE, tmp_path / "model.safetensors")
    options = {"headers": {"Authorization": "sesame"}, "cookies": {"key": "sesame"}}
    monkeypatch.setitem(fsspec.config.conf, "http", {"client_kwargs": options})
    Path(os.environ["NETRC"]).write_text("" if in_url else "machine localhost login a password b")
    server.redirect = mirror.url.replace("127.0.0.1", "a:b@localhost" if in_url else "localhost") + "/door"
    path = "/model.safetensors" + server.signature
    mirror.faults, mirror.fault_headers = [302], {"Location": path, "Set-Cookie": "own=1; Path=/"}
    assert_holds(f"{server.url}/model.safetensors", LARGE)
    assert {seen.headers["Authorization"] for seen in mirror.requests} == {"Basic YTpi"}
    assert {seen.headers["Cookie"] for seen in mirror.requests[1:]} == {"own=1"}


@pytest.mark.parametrize("changes", [False, True])
@pytest.mark.parametrize("answer", ["page", 200, 416, 503])
def test_an_address_that_expires_without_saying_so(server, mirror, tmp_path, answer, changes):
    save_file(SHARDS[0], tmp_path / "model.safetensors")
    checkpoint = rt.open_checkpoint(f"{server.url}/model.safetensors")
    if answer == "page":
        mirror.moved = {mirror.requests[0].path: "/"}
    server.signature = mirror.signature = "?Signature=new"
    mirror.expired_status = answer
    if changes:
        save_file({"layer.0": SHARDS[1]["layer.1"]}, tmp_path / "model.safetensors")
    for _ in range(2):
        if changes:
            with pytest.raises(rt.CheckpointError, match="was changed"):
                rt.load(checkpoint)
        else:
            assert_same(rt.load(checkpoint), SHARDS[0])
            assert len(server.requests) == 2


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


@pytest.mark.parametrize(
    ("location", "path"),
    [
        ("/a%2Fb?Signature=k%7E", "/a%2Fb?Signature=k%7E"),
        ("a%2fb?Signature=%2b+%3D|[]", "/a%2fb?Signature=%2b+%3D|[]"),
        ("/a/b?name=two words", "/a/b?name=two%20words"),
    ],
)
def test_a_relative_redirect_is_sent_as_it_came(server, tmp_path, location, path):
    (tmp_path / "a").mkdir()
    save_file(LARGE, tmp_path / "a" / "b")
    server.moved = {"/model.safetensors": location}
    weight = rt.open_checkpoint(server.url.replace("://", "://alice:hunter2@") + "/model.safetensors")["weight"]
    assert torch.equal(weight[-1].materialize(), LARGE["weight"][-1])
    assert [seen.path for seen in server.requests] == ["/model.safetensors", path, path]
    assert all(seen.headers["Authorization"] for seen in server.requests)


@pytest.fixture
def clock(monkeypatch):
    """Rate limits go by this clock, which only their waits advance."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now, time=lambda: 2e9)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + max(seconds, 1e-6))
    monkeypatch.setattr(rate_limits, "time", clock)
    return clock


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (429, {"Retry-After": "8"}, 8),
        (403, {"Retry-After": "8"}, 8),
        (503, {"Retry-After": "Wed, 21 Oct 2015 07:28:30 GMT", "Date": "Wed, 21 Oct 2015 07:28:00 GMT"}, 30),
        (429, {"RateLimit": '"resolvers";r=0;t=55'}, 55),
        (429, {"RateLimit": '"day";r=9;t=80000, "minute";r=0;t=12', "Retry-After": "3"}, 12),
        (429, {"RateLimit": "limit=100, remaining=0, reset=5"}, 5),
        (429, {"RateLimit-Remaining": "0", "RateLimit-Reset": "2000000007"}, 7),
    ],
)
def test_a_server_gets_the_wait_that_it_asks_for(server, tmp_path, clock, caplog, status, headers, seconds):
    save_file(SHARDS[0], tmp_path / "model.safetensors")
    server.faults, server.fault_headers = [status] * 7, headers
    assert_holds(f"{server.url}/model.safetensors?key=sesame", SHARDS[0])
    assert clock.now == pytest.approx(7 * seconds, abs=0.01)
    shown = [message for logger, _, message in caplog.record_tuples if logger == "regiontensor"]
    assert shown == [f"{server.url} asks for a wait (HTTP {status}). Trying again in {seconds} s."] * 7


def test_a_rate_limit_behind_a_redirect_is_not_an_expiry(server, mirror, tmp_path, clock):
    save_file(SHARDS[0], tmp_path / "model.safetensors")
    checkpoint = rt.open_checkpoint(f"{server.url}/model.safetensors")
    mirror.faults, mirror.fault_headers = [403], {"Retry-After": "8"}
    assert_same(rt.load(checkpoint), SHARDS[0])
    assert (clock.now, len(server.requests)) == (pytest.approx(8), 1)


@pytest.mark.parametrize(
    ("wait", "requests", "words"),
    [
        ("86400", 1, "86400 s"),
        ("250", 3, "600 s"),
        ("1", 11, "10 times"),
        ("0", 5, "attempts"),
        ("soon", 5, "attempts"),
    ],
)
def test_waits_have_a_limit(server, clock, wait, requests, words):
    server.faults, server.fault_headers = [429] * 100, {"Retry-After": wait}
    assert_refused(f"{server.url}/model.safetensors", words)
    assert len(server.requests) == requests


def test_a_wait_holds_back_other_requests_to_that_server_until_an_interrupt(server, tmp_path, clock):
    def interrupt(_):
        raise KeyboardInterrupt

    def interrupt_another_thread(_):
        with suppress(KeyboardInterrupt):
            remote.concurrently(interrupt, [0])

    server.faults, server.fault_headers, sleep, clock.sleep = [429], {"Retry-After": "8"}, clock.sleep, interrupt
    with pytest.raises(KeyboardInterrupt):
        rt.open_checkpoint(f"{server.url}/model.safetensors")
    clock.sleep = interrupt_another_thread
    with pytest.raises(rt.CheckpointError, match="interrupted"):
        remote.request(f"{server.url}/other", clock.monotonic)
    clock.sleep = sleep
    assert remote.request("http://127.0.0.1:1/other", clock.monotonic) == 0
    assert remote.request(f"{server.url}/other", clock.monotonic) == pytest.approx(8)


@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_by_google_cloud_storage_is_not_retried(server, monkeypatch, status):
    monkeypatch.setenv("NO_GCE_CHECK", "true")  # Even with no credentials, gcsfs would look for a metadata server.
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")  # That would connect to Google by gRPC.
    pytest.importorskip("gcsfs")
    monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon", "project": "test", "endpoint_url": server.url})
    server.faults = [status] * 100
    with pytest.raises(OSError if status == 403 else Exception):
        fsspec.filesystem("gs").info("bucket/model")
    once = len(server.requests)
    assert_refused("gs://bucket/model", f"access was refused (HTTP {status})")
    assert len(server.requests) <= 2 * once


@pytest.mark.parametrize(("name", "broken"), [("_CONTENT_RANGE", None), ("_fill", len), ("_describe", lambda _: ())])
def test_a_fault_in_our_code_is_not_blamed_on_the_network(server, tmp_path, monkeypatch, name, broken):
    save_file(SHARDS[0], tmp_path / "model.safetensors")
    file = web.WebDirectory(web.connect(), server.url).file("model.safetensors")
    monkeypatch.setattr(web, name, broken)
    with pytest.raises((AttributeError, TypeError, ValueError)):
        file.read_bytes(0, 1)
    assert len(server.requests) == 2


@pytest.mark.parametrize("place", ["http", "store"])
def test_a_file_with_no_version_keeps_the_values_that_it_was_opened_with(server, tmp_path, monkeypatch, place):
    save_file(SHARDS[0], tmp_path / "model.safetensors")
    server.file_headers = lambda _: {}
    monkeypatch.setattr("regiontensor.io.stores._VERSION_FIELDS", ())
    url = server.url if place == "http" else f"file://{tmp_path}"
    checkpoint, (file, position) = rt.open_checkpoint(url), read_checkpoint(url)["layer.0"].origin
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


def test_a_missing_extra_is_named(server, monkeypatch):
    monkeypatch.delitem(sys.modules, "regiontensor.io.stores", raising=False)
    monkeypatch.setitem(sys.modules, "fsspec", None)
    assert_refused(server.url, "pip install 'regiontensor[remote]'")


def test_an_unknown_protocol():
    assert_refused("nonesuch://bucket/model", "nonesuch://bucket/model", "Check the address")
