"""A set behind a web server on loopback, which counts what it serves and fails as it is told to."""

import gzip
import re
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        server, name = self.server, self.path.partition("?")[0].rpartition("/")[2]
        if not (server.folder / name).is_file():
            return self.send_error(404)
        data = (server.folder / name).read_bytes()
        compressed = name.endswith(server.compresses) and "gzip" in self.headers.get("Accept-Encoding", "")
        ranges = server.ranges(name) if callable(server.ranges) else server.ranges
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "") if ranges and not compressed else None
        size, data = len(data), data[int(span[1]) : int(span[2]) + 1] if span else data
        fault = server.fault(self.path)
        if isinstance(fault, int):
            return self.send_error(fault)
        self.send_response(206 if span else 200)
        if span:
            self.send_header("Content-Range", f"bytes {span[1]}-{int(span[1]) + len(data) - 1}/{size}")
        if compressed:
            data = gzip.compress(data, 1)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", len(data))
        self.end_headers()
        if fault == "garble":
            data = bytes(len(data))
        elif fault:
            data, self.close_connection = data[: len(data) // 2], True
        with server.lock:
            # obstore hangs up on a whole file where it has asked for a part.
            is_refused = self.headers["Range"] and not span and "object_store" in self.headers["User-Agent"]
            (server.refused if is_refused else server.served)[name] += len(data)
            server.agents.add(self.headers["User-Agent"].partition("/")[0])
        with suppress(ConnectionError):
            self.wfile.write(data)
        if fault == "stall":
            server.stalled.set()
            time.sleep(60)
        return None


class Server(ThreadingHTTPServer):
    request_queue_size, block_on_close = 128, False

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server_port}/set"

    @property
    def shard_bytes(self):
        return sum(size for name, size in self.served.items() if ".tar" in name)


@contextmanager
def serving(folder, *, ranges=True, compresses=(), fault=lambda path: None):
    """Serve a folder. `ranges` may be a function of a file's name, and `compresses` lists suffixes.

    `fault` gives a status to answer with, "garble", "drop", "stall", or None.
    """
    with Server(("127.0.0.1", 0), Handler) as server:
        server.folder, server.ranges, server.compresses, server.fault = folder, ranges, compresses, fault
        server.served, server.lock, server.stalled = Counter(), threading.Lock(), threading.Event()
        server.refused, server.agents = Counter(), set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
