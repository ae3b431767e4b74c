"""Progress as a bar on a terminal and as plain lines in a log."""

import logging
import sys
import time
import warnings
from typing import Self

from ocularshards.errors import hide_secrets


def _without_secrets(record: logging.LogRecord) -> bool:
    record.msg, record.args = hide_secrets(record.getMessage()), None
    return True


log = logging.getLogger("ocularshards")
log.addFilter(_without_secrets)


class Progress:
    """A count of finished work, which shows its rate and the time left."""

    def __init__(self, title: str, total: int | None, unit: str, *, done: int = 0, seconds_per_line: float = 15):
        self._title, self._total, self._unit = title, total, f" {unit}"
        self._first = self._done = done
        self._seconds_per_line = seconds_per_line
        self._started = self._last_line = time.monotonic()
        self._bar = None
        if sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
            from tqdm import tqdm

            self._bar = tqdm(
                desc=title, total=total, initial=done, unit=self._unit, smoothing=0, leave=False, dynamic_ncols=True
            )

    def advance(self, amount: int, note: str = "") -> None:
        self._done += amount
        if self._bar is not None:
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(amount)
        elif (now := time.monotonic()) - self._last_line >= self._seconds_per_line:
            from tqdm import tqdm

            self._last_line = now
            layout = "{desc}: {n:,}/{total:,}{unit}, {remaining} left" if self._total else "{desc}: {n:,}{unit}"
            line = tqdm.format_meter(
                self._done,
                self._total or 0,
                now - self._started,
                prefix=self._title,
                unit=self._unit,
                initial=self._first,
                bar_format=layout if note else layout + ", {rate_fmt}",
            )
            log.info("%s", f"{line}, {note}" if note else line)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()


def silence_pillow() -> None:
    """Hide Pillow's warnings in a process of our own. What matters of a photo's oddities is in its status."""
    warnings.filterwarnings("ignore", module=r"PIL\.")
