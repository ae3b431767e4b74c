"""Listing a tree of photos on storage that is slow to answer. The delay is added here, as each folder is opened."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

from bench.timing import OURS, Race, Settings, race
from ocularshards.sources.photos import walk

# As in MS1M.
_PHOTOS_EACH = 55


def _tree(folder: Path, identities: int) -> Path:
    for identity in range(identities):
        (folder / str(identity)).mkdir(parents=True)
        for photo in range(_PHOTOS_EACH):
            (folder / f"{identity}/{photo}.jpg").touch()
    return folder


def races(settings: Settings) -> Iterator[Race]:
    cases = {f"listing, a delay of {milliseconds} ms": milliseconds / 1000 for milliseconds in (0, 2)}
    cases = {case: delay for case, delay in cases.items() if settings.wants(case)}
    tree, scandir = _tree(settings.scratch / "tree", settings.count // 10 if cases else 0), os.scandir
    contenders = {
        OURS: lambda: sum(1 for _ in walk(tree)),
        "os.walk": lambda: sum(name.endswith(".jpg") for _, _, names in os.walk(tree) for name in names),
    }
    for case, delay in cases.items():

        def slowly(path: Any, delay: float = delay) -> Any:
            time.sleep(delay)
            return scandir(path)

        with patch("os.scandir", slowly if delay else scandir):
            result = race("build", case, "photos/s", contenders, settings.repeats)
        yield result
