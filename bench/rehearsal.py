"""The paper's size with real pixels: python -m bench.rehearsal VGGFACE2_SAMPLE WORK

It links a sample's photos into a VGGFace2 of 3.14M, builds about 1.9M crops, verifies them, and reads one epoch from a
cold disk in a quarter of the set's memory. WORK needs 14 GB.
"""

import json
import math
import os
import resource
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest import mock

import click
import numpy as np

from bench.inputs import TABLE, drop_from_page_cache
from bench.scale import measured
from ocularshards import build
from ocularshards.base.progress import Progress
from ocularshards.loading.batches import JpegBatches
from ocularshards.sources.catalog import PAPER_FILTERS
from ocularshards.tables.landmarks import read_landmarks

IDENTITIES, PHOTOS_EACH, KEPT_SHARE = 8631, 364, 953_786 / 3_141_890


def link_photos(sample: Path, folder: Path) -> None:
    """As many pass the filters as in the paper."""
    shutil.copytree(sample / "train", originals := folder / "originals")
    header, *lines = (sample / TABLE).read_text().splitlines()
    passes = PAPER_FILTERS.statuses(read_landmarks(sample / TABLE)) == 0
    chances = np.where(passes, KEPT_SHARE / passes.sum(), (1 - KEPT_SHARE) / (~passes).sum())
    rows, rng = [line.replace('"', "").split(",", 1) for line in lines], np.random.default_rng(0)
    (folder / TABLE).parent.mkdir()
    with (folder / TABLE).open("w") as table:
        print(header, file=table)
        for identity in range(IDENTITIES):
            (folder / f"train/n{identity:06d}").mkdir(parents=True)
            for photo, row in enumerate(rng.choice(len(rows), PHOTOS_EACH, p=chances).tolist()):
                name, (original, numbers) = f"n{identity:06d}/{photo:04d}_01", rows[row]
                os.link(f"{originals}/{original}.jpg", f"{folder}/train/{name}.jpg")
                print(f'"{name}",{numbers}', file=table)


def timed_build(photos: Path, out: Path) -> dict[str, float]:
    """Before and after its shards are made, a build runs in one process."""
    marks: list[tuple[float, float]] = []

    def mark() -> None:
        marks.append((time.perf_counter(), time.process_time()))

    class Marking(Progress):
        def __init__(self, *arguments: Any, **options: Any):
            super().__init__(*arguments, **options)
            mark()

        def __exit__(self, *details: object) -> None:
            mark()

    mark()
    with mock.patch("ocularshards.building.run.Progress", Marking):
        manifest = build(photos, out)
    mark()
    (planning, _), (cropping, parent), (tables, _) = np.diff(marks, axis=0).tolist()
    own, workers = (resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return {
        "crops": manifest.counts.crops,
        "GB": manifest.size / 1e9,
        "planning s": planning,
        "cropping s": cropping,
        "tables s": tables,
        "parent's CPU s while cropping": parent,
        "workers' CPU s": workers.ru_utime + workers.ru_stime,
        "parent's peak GB": own.ru_maxrss / 1e6,
    }


def capped_epoch(folder: Path) -> dict[str, float]:
    """Whenever the process and all that it has read since could fill the cap, the set leaves the page cache."""
    drop_from_page_cache(folder)
    started, batches = time.perf_counter(), JpegBatches(folder, 128)
    cap, first_batch, dropped_at = batches.sets.layout.size / 4, math.nan, 0
    for step, _ in enumerate(islice(batches, len(batches))):
        if step == 0:
            first_batch = time.perf_counter() - started
        usage = resource.getrusage(resource.RUSAGE_SELF)
        if 1024 * usage.ru_maxrss + 512 * (usage.ru_inblock - dropped_at) > cap:
            drop_from_page_cache(folder)
            dropped_at = usage.ru_inblock
    seconds = time.perf_counter() - started
    return {
        "cap GB": cap / 1e9,
        "first batch s": first_batch,
        "s": seconds,
        "crops/s": 128 * len(batches) / seconds,
        "GB read from the disk": 512 * usage.ru_inblock / 1e9,
        "peak GB": usage.ru_maxrss / 1e6,
    }


def _report(stage: str, function: Any, *arguments: Path) -> None:
    """In a new process, whose peak memory is the stage's own."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        facts = process.submit(function, *arguments).result()
    click.echo(f"{stage}: {json.dumps({name: round(value, 2) for name, value in facts.items()})}")


@click.command(help=__doc__)
@click.argument("sample", type=click.Path(exists=True, path_type=Path))
@click.argument("work", type=click.Path(path_type=Path))
def main(sample: Path, work: Path) -> None:
    if not (work / "photos").exists():
        link_photos(sample, work / "photos")
    if not (work / "set").exists():
        _report("build", timed_build, work / "photos", work / "set")
    drop_from_page_cache(work / "set")
    click.echo(f"verify: {measured('-m', 'ocularshards', 'verify', work / 'set')}")
    _report("epoch", capped_epoch, work / "set")


if __name__ == "__main__":
    main()
