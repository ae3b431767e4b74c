"""A build from start to end."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from ocularshards import sources
from ocularshards.building.plan import Plan, digests
from ocularshards.building.prepare import checked_plan, cropper_for
from ocularshards.building.rejections import advice_on_drops, check_losses
from ocularshards.building.tables import count, final_statuses, reopen, write_tables
from ocularshards.building.task import Task, make_shard, photo_checksums
from ocularshards.building.workers import Pool, workers
from ocularshards.building.workspace import Fingerprint, Workspace
from ocularshards.files import StrPath, local_path, publish
from ocularshards.options import BuildOptions
from ocularshards.progress import Progress, log
from ocularshards.shards.manifest import FACES, MANIFEST, Manifest
from ocularshards.shards.verification import verify
from ocularshards.sources.catalog import Request


def build(source: StrPath, out: StrPath, options: BuildOptions | None = None) -> Manifest:
    """Turn a face data set into a shard set. After any interruption, the same call goes on where that one stopped.

    Args:
        source: The data set's folder, archive or RecordIO file, or a pattern for tars such as shards/train-*.
        out: A new or empty folder for the set.
        options: Those of `ocularshards build`.
    """
    options, source = options or BuildOptions(), local_path(source)
    workspace = Workspace(local_path(out).absolute())
    with workspace.claimed(), workers(options.workers, options.scheduler, options.timeout) as pool:
        catalog = sources.read(Request(source, options, workspace.scratch, pool))
        cropper = cropper_for(catalog, options, pool)
        plan, cropper = checked_plan(catalog, cropper, options, pool)
        colours = {"colours": "bgr"} if cropper.swapped else {}
        name = options.name or workspace.name_for(catalog.dataset)
        fingerprint = Fingerprint(name, plan.options, digests(catalog) | colours)
        workspace.adopt(fingerprint)

        def tasks(numbers: Iterable[int]) -> Iterator[Task]:
            return (Task(number, plan.faces(number), catalog.root.absolute(), cropper, workspace) for number in numbers)

        numbers = range(len(plan.shards))
        done = list(numbers) if workspace.finished else workspace.done(numbers)
        again = _shards_with_mended_photos(pool, tasks(done), plan, workspace)
        if workspace.finished:
            manifest = verify(out)
            if not again:
                log.info("%s is built already.", out)
                return manifest
            reopen(plan, workspace, manifest, fingerprint)
        if again:
            log.info("Making %d shard(s) again, whose photos could not all be read before.", len(again))
            done = sorted({*done} - {*again})
        check_losses(plan, plan.statuses, options.max_loss, source)
        wanted, finished = (sum(len(plan.shards[number]) for number in part) for part in (numbers, done))
        if done:
            log.info("Going on after %d of %d shards.", len(done), len(numbers))
        with Progress("Cropping", wanted, "faces", done=finished) as progress:
            for number in pool.map(make_shard, tasks(sorted({*numbers} - {*done}))):
                # Here, while the worker goes on to its next shard.
                workspace.sync(number)
                progress.advance(len(plan.shards[number]))
        return _finish(plan, fingerprint, workspace, options.max_loss, source)


def _shards_with_mended_photos(pool: Pool, tasks: Iterator[Task], plan: Plan, workspace: Workspace) -> list[int]:
    """Among finished ones. It refuses to keep any whose photos have changed since."""
    recorded, mended = None, []
    if workspace.finished:
        recorded = np.asarray(pq.ParquetFile(workspace.folder / FACES).read(["photo_checksum"])[0].fill_null(0))
    for number, now in pool.map(photo_checksums, tasks):
        rows = plan.shards[number]
        before = workspace.outcomes(number)["photo_checksum"] if recorded is None else recorded[rows]
        # A photo that could not be read has the checksum 0.
        changed = rows[(now != before) & (now != 0) & (before != 0)]
        if len(changed):
            workspace.refuse(f"the photo {plan.catalog.faces['source'][changed[0]].as_py()} has changed")
        if ((before == 0) & (now != 0)).any():
            mended.append(number)
    return mended


def _finish(plan: Plan, fingerprint: Fingerprint, workspace: Workspace, max_loss: float, source: Path) -> Manifest:
    statuses, synthetic = final_statuses(plan, workspace)
    check_losses(plan, statuses, max_loss, source, workspace)
    if advice := advice_on_drops(plan, statuses, workspace):
        log.warning("%s", advice)
    shards = [shard for number in range(len(plan.shards)) if (shard := workspace.shard(number))]
    counts = count(plan, statuses, sum(shard.crops for shard in shards))
    tables = write_tables(plan, workspace)
    manifest = Manifest(
        plan.format_version, fingerprint.dataset, synthetic, plan.options, fingerprint.input, counts, shards, tables
    )
    publish(workspace.folder / MANIFEST, manifest.as_json(), workspace.scratch)
    return manifest
