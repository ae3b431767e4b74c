"""Threads that work ahead of their caller, or in the background."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any


@cache
def usable_cores() -> int:
    """Return the cores that affinity and a container's quota left to this process when it first asked."""
    import loky

    return int(loky.cpu_count())


def map_ahead[T, R](function: Callable[[T], R], items: Iterable[T], threads: int | None = None) -> Iterator[R]:
    """Yield as `map` does, and make the next few results meanwhile. By default each core, up to 8, has a thread."""
    threads = threads or min(8, usable_cores())
    if threads == 1:
        yield from map(function, items)
        return
    running: deque[Future[R]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > threads + 1:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


class Background:
    """A pool that runs jobs in the order given, on up to `threads` threads. Those end when there is nothing to do.

    They never keep the process alive: storage that hangs must not hold up its end.
    """

    def __init__(self, threads: int):
        self._unused_threads = threads
        self._jobs: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._lock = threading.Lock()

    def submit[T](self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._jobs.append((future, job))
            if self._unused_threads:
                self._unused_threads -= 1
                threading.Thread(target=self._work, daemon=True).start()
        return future

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._unused_threads += 1
                    return
                future, job = self._jobs.popleft()
            if future.set_running_or_notify_cancel():
                _settle(future, job)


def run_here[T](job: Callable[[], T]) -> Future[T]:
    """Run a job on this thread, and return its outcome as `Background.submit` would."""
    _settle(future := Future[T](), job)
    return future


def _settle[T](future: Future[T], job: Callable[[], T]) -> None:
    try:
        future.set_result(job())
    except Exception as error:
        future.set_exception(error)
