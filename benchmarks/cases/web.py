"""A loopback HTTP server with latency, in a process of its own."""

import multiprocessing
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from benchmarks.measure import FIGURES, timed

LATENCY = 0.02


def served(load):
    """The contender that calls `load` with the URL of the checkpoint."""

    def run(path):
        import fsspec.implementations.http  # noqa: F401

        context = multiprocessing.get_context("fork")
        server = _Server(("127.0.0.1", 0), _Handler)
        server.root, server.sent = path, context.Value("q")
        process = context.Process(target=server.serve_forever)
        process.start()
        try:
            with timed():
                result = load(f"http://127.0.0.1:{server.server_port}")
        finally:
            process.kill()
        FIGURES["read"] = server.sent.value
        return result

    return run


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        time.sleep(LATENCY)
        path = self.server.root / self.path.rpartition("/")[2]
        if not path.is_file():
            return self.send_error(404)
        size, wanted = path.stat().st_size, self.headers.get("Range")
        first, last = map(int, wanted.removeprefix("bytes=").split("-")) if wanted else (0, size)
        length = min(last + 1, size) - first
        self.send_response(206 if wanted else 200)
        self.send_header("Content-Range", f"bytes {first}-{first + length - 1}/{size}")
        self.send_header("Content-Length", str(length))
        self.send_header("ETag", '"unchanging"')
        self.end_headers()
        with self.server.sent.get_lock():
            self.server.sent.value += length
        with path.open("rb") as file:
            self.connection.sendfile(file, first, length)
