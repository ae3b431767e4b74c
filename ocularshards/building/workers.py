"""Where tasks run: processes on this machine, or a Dask cluster."""

import math
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, CancelledError, Executor, Future, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from ocularshards.base.progress import log, silence_pillow
from ocularshards.base.threads import usable_cores
from ocularshards.errors import OcularshardsError, needs
from ocularshards.hardware.cpu import NO_IDLE_THREADS, keep_freed_memory

_AGAIN = "Run the same command again to go on from the finished shards."


@dataclass(slots=True)
class Pool:
    """A pool that gives workers a few tasks at a time, and ends the work with a clear error if one is lost."""

    executor: Executor
    size: Callable[[], int]
    # What the executor raises when a worker or its connection is lost.
    losses: tuple[type[BaseException], ...]
    # How long it waits once all its workers have left.
    timeout: float = math.inf
    # Replaces the processes by so many new ones. None where their number is the user's choice.
    restart: Callable[[int], tuple[Executor, Callable[[], int]]] | None = None
    # A cluster's first workers may be hours in a queue.
    _had_workers: bool = False

    def map(self, function: Callable[[Any], Any], tasks: Iterable[Any]) -> Iterator[Any]:
        """Yield results as they finish. Only a few tasks exist at a time, so they take little memory."""
        tasks = iter(tasks)
        running: set[Future[Any]] = set()
        deserted_at = None
        try:
            while True:
                if size := self.size():
                    deserted_at, self._had_workers = None, True
                elif self._had_workers and deserted_at is None:
                    deserted_at = time.monotonic()
                    log.warning("All workers have left. Waiting %g s for others (see --timeout).", self.timeout)
                elif deserted_at is not None and time.monotonic() - deserted_at > self.timeout:
                    raise OcularshardsError(f"There has been no worker for {self.timeout:g} s. {_AGAIN}")
                room = max(0, 2 * size + 1 - len(running))
                running |= {self.executor.submit(function, task) for task in islice(tasks, room)}
                if not running:
                    return
                done, running = wait(running, timeout=5, return_when=FIRST_COMPLETED)
                yield from (future.result() for future in done)
        except self.losses as error:
            if isinstance(error, OSError) and error.filename:  # A task's own trouble with a file.
                raise
            cause = " ".join(str(error).split()) or type(error).__name__
            raise OcularshardsError(f"A worker died. {_AGAIN} The cause given: {cause}") from None

    def at_most(self, count: int) -> None:
        if self.restart and count < self.size():
            self.executor, self.size = self.restart(count)


class InProcess:
    """The calling process as the only worker, for so few photos that starting a worker would take longer."""

    def at_most(self, count: int) -> None:
        """Do nothing: there is only one process."""

    def map(self, function: Callable[[Any], Any], tasks: Iterable[Any]) -> Iterator[Any]:
        return map(function, tasks)


def workers(count: int | None, scheduler: str | None, timeout: float = math.inf) -> AbstractContextManager[Pool]:
    """Return the workers of the Dask cluster at `scheduler`, or without one `count` processes of this machine."""
    return _cluster(scheduler, timeout) if scheduler else _local(count)


@contextmanager
def _local(count: int | None) -> Iterator[Pool]:
    """Yield processes of this machine: `count` of them, or one for each core until fewer are asked for."""

    def start(size: int) -> tuple[Executor, Callable[[], int]]:
        import loky

        # Forking spares each worker its imports, and is safe where there is one thread. Elsewhere loky starts new
        # interpreters, which unlike those of multiprocessing do not run the caller's script again.
        alone = sys.platform == "linux" and len(list(Path("/proc/self/task").iterdir())) == 1
        how = {"context": multiprocessing.get_context("fork")} if alone else {"env": NO_IDLE_THREADS}
        running.close()
        executor = loky.ProcessPoolExecutor(size, initializer=_start_worker, initargs=(os.getpid(),), **how)
        running.callback(executor.shutdown, kill_workers=True)
        # The workers start now, before planning gives this process threads and a large table.
        executor.submit(int)
        return executor, lambda: size

    with ExitStack() as running:
        yield Pool(*start(count or usable_cores()), (BrokenExecutor,), restart=None if count else start)


def _start_worker(parent: int) -> None:
    def leave_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    keep_freed_memory()
    silence_pillow()
    if os.name == "posix":
        threading.Thread(target=leave_with_parent, daemon=True).start()
    import ocularshards.building.workspace  # noqa: F401


@contextmanager
def _cluster(address: str, timeout: float) -> Iterator[Pool]:
    with needs("cluster"):
        from distributed import Client, KilledWorker

    try:
        client = Client(address, timeout=15, set_as_default=False)
    except (OSError, ValueError) as error:
        raise OcularshardsError(f"Cannot reach a Dask scheduler at {address}: {error}") from None
    with client:
        if not client.nthreads():
            log.warning("The scheduler at %s has no workers yet. Waiting for some.", address)
        executor = client.get_executor(pure=False)
        try:
            losses = (KilledWorker, CancelledError, OSError)
            yield Pool(executor, lambda: sum(client.nthreads().values()), losses, timeout)
        finally:
            executor.shutdown(wait=False)
