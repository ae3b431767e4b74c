"""The proxy that puts the benchmark's S3 server at a distance. Its waits are recorded, and never timed."""

import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from socketserver import StreamRequestHandler, ThreadingTCPServer
from types import SimpleNamespace

import pytest

from bench import proxy as module
from bench.proxy import LOOPBACK, Line, proxy


def answer_to(size):
    return random.Random(size).randbytes(size)


class Answering(StreamRequestHandler):
    """Each line asks for so many bytes."""

    def handle(self):
        for line in self.rfile:
            self.wfile.write(answer_to(int(line)))


@pytest.fixture
def port():
    with ThreadingTCPServer((LOOPBACK, 0), Answering) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_address[1]
        server.shutdown()


@pytest.fixture
def waits(monkeypatch):
    """The proxy's clock stands still."""
    waits = []
    monkeypatch.setattr(module, "time", SimpleNamespace(sleep=waits.append, monotonic=lambda: 0.0))
    return waits


def ask(port, *sizes, padding=0):
    with socket.create_connection((LOOPBACK, port), timeout=60) as connection, connection.makefile("rb") as answers:
        for size in sizes:
            connection.sendall(b" " * padding + b"%d\n" % size)
            assert answers.read(size) == answer_to(size)


@pytest.mark.parametrize("padding", [0, 1_000_000])
def test_each_request_waits_once_however_long_it_or_its_answer_is(port, waits, padding):
    with proxy(port, 0.03) as distant:
        ask(distant, 1, 3_000_000, 10, padding=padding)
    assert waits == [0.03] * 3


def test_connections_share_the_rate(port, waits):
    with proxy(port, 0, 1e6) as distant, ThreadPoolExecutor(8) as threads:
        list(threads.map(ask, [distant] * 8, range(1_000_000, 1_000_008)))
    assert max(waits) == pytest.approx(8, abs=0.02)


def test_an_idle_line_saves_up_next_to_nothing():
    line = Line(1000)
    assert [line.book(1000, now) for now in (0, 0, 100)] == pytest.approx([1, 2, 1], abs=0.02)


def test_a_client_that_has_finished_asking_gets_its_answer_and_the_end(port, waits):
    with proxy(port, 0.03) as distant, socket.create_connection((LOOPBACK, distant), timeout=60) as connection:
        connection.sendall(b"500000\n")
        connection.shutdown(socket.SHUT_WR)
        with connection.makefile("rb") as answers:
            assert answers.read() == answer_to(500_000)


def test_a_server_that_is_down_ends_the_connection():
    with socket.socket() as deaf:
        deaf.bind((LOOPBACK, 0))
        with proxy(deaf.getsockname()[1], 0) as distant, socket.create_connection((LOOPBACK, distant), 60) as client:
            assert client.recv(1) == b""
