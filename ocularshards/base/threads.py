"""Threads that work ahead of their caller, or in the background."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import cache, partial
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
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(function, items, buffersize=threads + 1)


class Background(Executor):
    """A pool that runs jobs in the order given, on up to `threads` threads. Those end when there is nothing to do.

    They never keep the process alive: storage that hangs must not hold up its end.
    """

    def __init__(self, threads: int):
        self._unused_threads = threads
        self._jobs: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._lock = threading.Lock()

    def submit[T](self, job: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._jobs.append((future, partial(job, *arguments, **keywords)))
            if self._unused_threads:
                self._unused_threads -= 1
                threading.Thread(target=self._work, daemon=True).start()
        return future

    def ahead[T, R](self, function: Callable[[T], R], items: Iterable[T], count: int | None) -> Generator[R]:
        """Yield as `map` does, with `count` more jobs under way, or all of them. Closing it cancels those."""
        # This frame keeps the pool alive. `map` alone would end early once that had been collected.
        yield from self.map(function, items, buffersize=count)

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
