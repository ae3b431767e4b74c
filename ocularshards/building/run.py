"""A build from start to end."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ocularshards import sources
from ocularshards.building import ledger
from ocularshards.building.detectors import prepare_detector
from ocularshards.building.faces import Cropper
from ocularshards.building.fit import check_fit
from ocularshards.building.plan import Plan, digests, filters, make_plan, resolve, screen_table, when_to_detect
from ocularshards.building.task import Task, make_shard, photo_checksums
from ocularshards.building.workers import Pool, workers
from ocularshards.building.workspace import Fingerprint, Workspace
from ocularshards.cropping.status import ERRORS, MEANINGS, Status
from ocularshards.errors import OcularshardsError
from ocularshards.files import StrPath, publish, sha256
from ocularshards.options import BuildOptions
from ocularshards.progress import Progress, log
from ocularshards.shards.checks import verify
from ocularshards.shards.manifest import FACES, FORMAT_VERSION, MANIFEST, Manifest
from ocularshards.sources.catalog import Catalog, Request

# Each that detects on a GPU keeps some hundreds of megabytes there.
_WORKERS_PER_GPU = 8


def build(source: StrPath, out: StrPath, options: BuildOptions | None = None) -> Manifest:
    """Turn a face data set into a shard set. After any interruption, the same call goes on where that one stopped."""
    options, source = options or BuildOptions(), Path(source)
    _, read = sources.FORMATS[sources.recognise(source, options.format)]
    return build_from(read, source, Path(out), options)


def build_from(read: Callable[[Request], Catalog], source: Path, out: Path, options: BuildOptions) -> Manifest:
    workspace = Workspace(out.absolute())

    def drops(table: pa.Table) -> NDArray[np.bool_]:
        return np.zeros(len(table), bool) if options.detect == "always" else screen_table(table, *filters(options)) > 0

    with workspace.claimed(), ExitStack() as running:
        pool = running.enter_context(workers(options.workers, options.scheduler))
        catalog = read(Request(source, options, workspace.scratch, pool, drops))
        cropper = cropper_for(catalog, options, pool)
        most = _WORKERS_PER_GPU * cropper.detector.gpus if cropper.detector else 0
        if not (options.workers or options.scheduler) and 0 < most < pool.size():
            running.close()
            pool = running.enter_context(workers(most, None))
        plan = make_plan(catalog, cropper.options)
        fingerprint = Fingerprint(options.name or catalog.dataset, plan.options, digests(catalog))
        workspace.adopt(fingerprint)

        def tasks(numbers: Iterable[int]) -> Iterator[Task]:
            return (Task(number, plan.faces(number), catalog.root.absolute(), cropper, workspace) for number in numbers)

        numbers = range(len(plan.shards))
        done = list(numbers) if workspace.finished else workspace.done(numbers)
        _check_unchanged(pool, tasks(done), plan, workspace)
        if workspace.finished:
            log.info("%s is built already.", out)
            return verify(out)
        _check_losses(plan, plan.statuses, options.max_loss, source)
        if options.check_landmarks and plan.options.detect != "always":
            check_fit(plan)
        wanted, finished = (sum(len(plan.shards[number]) for number in part) for part in (numbers, done))
        if done:
            log.info("Going on after %d of %d shards.", len(done), len(numbers))
        with Progress("Cropping", wanted, "faces", done=finished) as progress:
            for number in pool.map(make_shard, tasks(sorted({*numbers} - {*done}))):
                # Here, while the worker goes on to its next shard.
                workspace.sync(number)
                progress.advance(len(plan.shards[number]))
        return _finish(plan, fingerprint, workspace, options.max_loss, source)


def cropper_for(catalog: Catalog, options: BuildOptions, pool: Pool | None = None) -> Cropper:
    if when_to_detect(catalog, options) == "never":
        return Cropper(resolve(catalog, options, None), None, catalog.aligned)
    try:
        detector = prepare_detector(options, pool)
    except OcularshardsError as error:
        if options.detect is not None:
            raise
        table = catalog.expected_table
        raise OcularshardsError(f"There is no landmark table at {table}, so faces must be detected. {error}") from None
    name = f"{detector.path.name} {sha256(detector.path)[:16]}"
    return Cropper(resolve(catalog, options, name), detector, catalog.aligned)


def _check_unchanged(pool: Pool, tasks: Iterator[Task], plan: Plan, workspace: Workspace) -> None:
    """Refuse to keep shards whose photos have changed since."""
    recorded = None
    if workspace.finished:
        recorded = np.asarray(pq.ParquetFile(workspace.folder / FACES).read(["photo_checksum"])[0].fill_null(0))
    for number, now in pool.map(photo_checksums, tasks):
        rows = plan.shards[number]
        before = workspace.outcomes(number)["photo_checksum"] if recorded is None else recorded[rows]
        if len(changed := rows[now != before]):
            workspace.refuse(f"the photo {plan.catalog.faces['source'][changed[0]].as_py()} has changed")


def _check_losses(plan: Plan, statuses: NDArray[np.uint8], max_loss: float, source: Path) -> None:
    totals = np.bincount(statuses, minlength=len(Status)).tolist()

    def reasons(among: Iterable[Status]) -> str:
        return "".join(
            f"\n  {totals[status]:,} {status.name}: {MEANINGS[status]} "
            f"(such as {plan.catalog.faces['source'][np.argmax(statuses == status)].as_py()})"
            for status in sorted(among, key=lambda status: -totals[status])
            if totals[status]
        )

    kept, lost = totals[Status.kept], sum(totals[status] for status in ERRORS)
    if not kept:
        raise OcularshardsError(f"No face of {source} is kept.{reasons(MEANINGS)}")
    # A small set may lose a few photos without failing.
    if lost > max(max_loss * (kept + lost), min(10, kept) if max_loss else 0):
        raise OcularshardsError(
            f"{lost:,} photos of {source} are lost to errors, against {kept:,} that are not.{reasons(ERRORS)}\n"
            "Mend the source, or accept the loss by running again with --max-loss 1."
        )


def _finish(plan: Plan, fingerprint: Fingerprint, workspace: Workspace, max_loss: float, source: Path) -> Manifest:
    statuses, drawn = ledger.final_statuses(plan, workspace)
    _check_losses(plan, statuses, max_loss, source)
    shards = [shard for number in range(len(plan.shards)) if (shard := workspace.shard(number))]
    counts = ledger.count(plan, statuses, sum(shard.crops for shard in shards))
    tables = ledger.write_tables(plan, workspace)
    manifest = Manifest(
        FORMAT_VERSION, fingerprint.dataset, drawn, plan.options, fingerprint.input, counts, shards, tables
    )
    publish(workspace.folder / MANIFEST, manifest.as_json(), workspace.scratch)
    return manifest
