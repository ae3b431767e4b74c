"""A TCP proxy on loopback that makes a local server look like a distant one."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer

LOOPBACK = "127.0.0.1"
_PIECE = 256 * 1024
# The idle time that a line may make up for, so that sleeps which overrun do not lower its rate.
_CREDIT = 0.01


class Line:
    """A rate in bytes a second, shared by all connections in the order in which they ask."""

    def __init__(self, rate: float):
        self._rate, self._free_at, self._lock = rate, float("-inf"), threading.Lock()

    def book(self, size: int, now: float) -> float:
        """Take the next turn for `size` bytes. Returns the seconds until they have passed."""
        with self._lock:
            self._free_at = max(self._free_at, now - _CREDIT) + size / self._rate
            return max(0.0, self._free_at - now)


def _pieces(source: socket.socket) -> Iterator[memoryview]:
    buffer = memoryview(bytearray(_PIECE))
    while size := source.recv_into(buffer):
        yield buffer[:size]


def _shut(end: socket.socket, how: int) -> None:
    with suppress(OSError):
        end.shutdown(how)


def _relay(client: socket.socket, server: socket.socket, latency: float, line: Line | None) -> None:
    answered = True

    def requests() -> None:
        nonlocal answered
        with suppress(OSError):
            for piece in _pieces(client):
                # A request waits once, in however many pieces it comes.
                if answered:
                    answered = False
                    time.sleep(latency)
                server.sendall(piece)
        _shut(server, socket.SHUT_WR)

    for end in (client, server):
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    asking = threading.Thread(target=requests, daemon=True)
    asking.start()
    with suppress(OSError):
        for piece in _pieces(server):
            answered = True
            if line and (wait := line.book(len(piece), time.monotonic())):
                time.sleep(wait)
            client.sendall(piece)
    for end in (client, server):
        _shut(end, socket.SHUT_RDWR)
    asking.join()


class _Server(ThreadingTCPServer):
    daemon_threads = True
    # Beyond the default of 5, a reader that opens many connections at once would wait a second for some.
    request_queue_size = 1024


@contextmanager
def proxy(port: int, latency: float, rate: float | None = None) -> Iterator[int]:
    """A port that leads to `port`. Each request waits `latency` seconds, and all answers share `rate` bytes a second.

    Opening a connection costs nothing, and a single connection can have the whole rate.
    """
    line = Line(rate) if rate else None

    class Handler(BaseRequestHandler):
        def handle(self) -> None:
            with suppress(OSError), socket.create_connection((LOOPBACK, port)) as server:
                _relay(self.request, server, latency, line)

    with _Server((LOOPBACK, 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield listener.server_address[1]
        finally:
            listener.shutdown()
