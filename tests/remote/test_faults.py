"""What is retried, what is not, and the waits that a server asks for."""

from contextlib import suppress
from types import SimpleNamespace

import fsspec
import pytest
from safetensors.torch import save_file
from stored import assert_holds, assert_refused, assert_same
from web_server import SHARDS

import regiontensor as rt
from regiontensor.io import rate_limits, remote, web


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
