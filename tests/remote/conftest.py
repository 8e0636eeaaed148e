import os

import pytest
from web_server import WebServer

from regiontensor.io import rate_limits, remote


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


@pytest.fixture
def mirror(server, tmp_path):
    """The server that `server` redirects to, with a signature that requoting would break."""
    with WebServer(tmp_path) as mirror:
        server.redirect, server.signature = mirror.url, "?Signature=k%7E%2f~"
        mirror.signature = server.signature
        yield mirror
