"""A loopback HTTP server for a directory, with the faults of real ones, and tensors to put in it."""

import gzip
import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from stored import numbered

SHARDS = [{f"layer.{number}": numbered(16, 8, start=number)} for number in range(6)]
LARGE = {"weight": numbered(2048, 1024)}


class WebServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, root: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.url = root, f"http://127.0.0.1:{self.server_port}"
        self.latency, self.ranges, self.lengths, self.absent_status = 0.0, True, True, 404
        self.compressed, self.redirect = False, ""
        """Whether files are stored gzipped, and the server that requests for files are sent on to."""
        self.signature, self.expired_status = "", 403
        """The query that it adds to a redirect. With no redirect, the query that it demands."""
        self.listing_type = "text/html"
        self.file_headers = lambda data: {"ETag": f'"{hash(data)}"'}
        self.redirect_headers = lambda data: {}
        self.fault_headers: dict[str, str] = {}
        self.moved: dict[str, str] = {}
        """The `Location` for some paths."""
        self.faults: list[int | str] = []
        """What the next requests meet: a status, "drop" before the response, or "cut" within its body."""
        self.barriers: list[threading.Barrier] = []
        """What the next requests wait at."""
        self.requests: list[BaseHTTPRequestHandler] = []
        self.bytes_sent = self.waiting = self.most_waiting = 0
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: WebServer

    def log_message(self, *_: object) -> None:
        pass

    def do_GET(self) -> None:
        server = self.server
        with server.lock:
            server.requests.append(self)
            self.fault = server.faults.pop(0) if server.faults else None
            barrier = server.barriers.pop(0) if server.barriers else None
            server.waiting += 1
            server.most_waiting = max(server.most_waiting, server.waiting)
        if barrier:
            barrier.wait()
        time.sleep(server.latency)
        with server.lock:
            server.waiting -= 1
        if self.fault != "drop":
            with suppress(ConnectionError):
                self.respond(
                    *((self.fault, b"", server.fault_headers) if isinstance(self.fault, int) else self.answer())
                )

    def answer(self) -> tuple[int, bytes, dict[str, str]]:
        if self.path in self.server.moved:
            return 307, b"", {"Location": self.server.moved[self.path]}
        name = unquote(urlsplit(self.path).path)
        if name.startswith("/api/models/"):
            return 200, json.dumps(self.hub_listing() if "/tree/" in name else {"id": "owner/model"}).encode(), {}
        path = self.server.root / name.removeprefix("/owner/model/resolve/main").lstrip("/")
        if path.is_dir():
            return 200, b"<html></html>", {"Content-Type": self.server.listing_type}
        if not path.exists():
            return self.server.absent_status, b"", {}
        data = path.read_bytes()
        if self.server.redirect:
            location = self.server.redirect + self.path + self.server.signature
            return 302, b"", {"Location": location, **self.server.redirect_headers(data)}
        if not self.path.endswith(self.server.signature):
            return self.server.expired_status, b"", {}
        headers = self.server.file_headers(data)
        if self.server.compressed:
            data, headers["Content-Encoding"] = gzip.compress(data, mtime=0), "gzip"
        if not self.server.ranges or "Range" not in self.headers:
            return 200, data, headers
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        if first >= len(data):
            return 416, b"", headers
        headers["Content-Range"] = f"bytes {first}-{min(last, len(data) - 1)}/{len(data)}"
        return 206, data[first : last + 1], headers

    def hub_listing(self) -> list[dict[str, object]]:
        return [{"type": "file", "path": path.name, "size": 0, "oid": "0"} for path in self.server.root.iterdir()]

    def respond(self, status: int, body: bytes, headers: dict[str, str]) -> None:
        with self.server.lock:
            self.server.bytes_sent += len(body)
        self.send_response_only(status)
        headers = {"Date": self.date_time_string(), **headers}
        for name, value in (headers | ({"Content-Length": str(len(body))} if self.server.lengths else {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if self.fault == "cut" else body)
