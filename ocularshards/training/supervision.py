"""Signals that ask a run to stop, and a watchdog for a run that hangs."""

import faulthandler
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Self

from ocularshards.errors import OcularshardsError

# How long the watchdog may take to note a hang.
_NOTING_SECONDS = 10


class Stopped(OcularshardsError):
    """A signal ended the run, after a checkpoint."""

    def __init__(self, number: int, step: int):
        super().__init__(
            f"Stopped by {signal.Signals(number).name} at step {step:,}. The same command goes on from there."
        )
        self.exit_code = 128 + number


class Watchdog:
    """Ends the process after `timeout` seconds without a beat. NCCL's own does not see captured collectives."""

    def __init__(self, timeout: float, advice: str):
        self._timeout, self.advice, self._last_beat = timeout, advice, time.monotonic()
        # Gets the cause before the process ends, and gives a sentence for the user.
        self.note_hang: Callable[[str], str] | None = None
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def beat(self) -> None:
        self._last_beat = time.monotonic()

    def allow(self, timeout: float) -> None:
        """Beat, and set a new limit."""
        self.beat()
        self._timeout = timeout

    def pause(self) -> None:
        """Allow any time until the next beat."""
        self._last_beat = math.inf

    def __enter__(self) -> Self:
        self._arm()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()
        faulthandler.cancel_dump_traceback_later()

    def _arm(self) -> None:
        """Set a timer that prints the stacks and ends the process. A call that hangs with the GIL stops our thread."""
        faulthandler.dump_traceback_later(min(self._timeout + _NOTING_SECONDS + 2, 1e9), exit=True, file=2)

    def _watch(self) -> None:
        while not self._ended.wait(1):
            self._arm()
            if time.monotonic() - self._last_beat > self._timeout:
                rank = os.environ.get("RANK", "0")
                message = f"Error: Rank {rank} made no progress for {self._timeout:g} s (see --timeout)."
                print(message, self.advice, file=sys.stderr, flush=True)
                # On a thread of its own, because the file system may be what hangs.
                noting = threading.Thread(target=self._note_hang, args=(f"{message} {self.advice}",), daemon=True)
                noting.start()
                noting.join(_NOTING_SECONDS)
                os._exit(1)

    def _note_hang(self, cause: str) -> None:
        if self.note_hang is not None:
            print(self.note_hang(cause), file=sys.stderr, flush=True)


class Supervisor(Watchdog):
    """The training loop's watchdog, which also notes the signals that ask for a stop."""

    def __init__(self, timeout: float):
        super().__init__(timeout, "It or another hangs. The last checkpoint is kept.")
        self.signal = 0
        # Why this rank could not read its data.
        self.failure: str | None = None
        self._previous: dict[int, Callable[..., Any] | int | None] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {
                number: signal.signal(number, self._note) for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
            }
        return super().__enter__()

    def __exit__(self, *details: object) -> None:
        super().__exit__(*details)
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def gives_up_reading(self, seconds: float) -> bool:
        """Tell whether a read that has taken so long must stop, for the run to be saved before it is ended."""
        idle = max(seconds, time.monotonic() - self._last_beat)
        is_ending = self.signal != 0 or self.failure is not None
        return idle > self._timeout / 2 or (is_ending and seconds > 1)

    def _note(self, number: int, _: object) -> None:
        self.signal = number
