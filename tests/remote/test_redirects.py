"""The Hub and other servers that redirect, and where credentials may go."""

import asyncio
import os
import traceback
from pathlib import Path

import aiohttp
import fsspec
import pytest
import torch
from msgspec.structs import astuple
from safetensors.torch import save_file
from stored import assert_holds, assert_same, numbered, write_shards
from web_server import LARGE, SHARDS

import regiontensor as rt
from regiontensor.formats.checkpoint import read_checkpoint
from regiontensor.io import remote, web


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
    file, position = astuple(read_checkpoint(hub)["weight"].origin)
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
