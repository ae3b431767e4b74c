"""A build from start to end."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ocularshards import sources
from ocularshards.base.files import StrPath, local_path, publish
from ocularshards.base.progress import Progress, log
from ocularshards.building.checks import checked_plan, cropper_for
from ocularshards.building.plan import Plan, digests, for_a_set
from ocularshards.building.tables import count, final_statuses, reopen, write_tables
from ocularshards.building.workers import Pool, workers
from ocularshards.building.workspace import Fingerprint, Task, Workspace, make_shard, photo_checksums
from ocularshards.cropping.geometry import LANDMARKS
from ocularshards.cropping.status import ERRORS, MEANINGS, Status, advice_without_face
from ocularshards.errors import OcularshardsError
from ocularshards.options import BuildOptions
from ocularshards.shards.format import FACES, FORMAT_VERSION, MANIFEST, Manifest
from ocularshards.shards.inspect import verify
from ocularshards.sources.aligned import image_sizes
from ocularshards.sources.catalog import Request, faces_of
from ocularshards.tables.text import matrix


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
        plan = for_a_set(plan)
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
    """Return the finished shards whose unread photos can now be read. Refuse any whose photos have changed."""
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
        FORMAT_VERSION, fingerprint.dataset, synthetic, plan.options, fingerprint.input, counts, shards, tables
    )
    publish(workspace.folder / MANIFEST, manifest.as_json(), workspace.scratch)
    return manifest


def check_losses(
    plan: Plan, statuses: NDArray[np.uint8], max_loss: float, source: Path, workspace: Workspace | None = None
) -> None:
    """Refuse a build that keeps no face or loses too many. Give the `workspace` once its shards are made."""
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
        advice = advice_on_drops(plan, statuses, workspace) or ""
        raise OcularshardsError(f"No face of {source} is kept.{reasons(MEANINGS)}\n{advice}".strip())
    # A small set may lose a few photos without failing.
    if lost > max(max_loss * (kept + lost), min(10, kept) if max_loss else 0):
        raise OcularshardsError(
            f"{lost:,} photos of {source} are lost to errors, against {kept:,} that are not.{reasons(ERRORS)}\n"
            "Mend the source and run again, or accept the loss with --max-loss 1."
        )


def advice_on_drops(plan: Plan, statuses: NDArray[np.uint8], workspace: Workspace | None) -> str | None:
    """Return the limit, the photos' own figure and the option of a filter that drops most photos, if one does."""
    totals = np.bincount(statuses, minlength=len(Status))
    # Rows for photos that are not there do not count.
    photos = len(statuses) - totals[Status.not_in_source] - totals[Status.missing_photo]
    reason = next((Status(status) for status in np.flatnonzero(2 * totals > photos).tolist() if status), None)
    if reason not in (Status.too_small, Status.turned_away, Status.no_face):
        return None
    most = f"{totals[reason]:,} of {photos:,} photos are dropped because {MEANINGS[reason]}."
    if reason == Status.no_face:
        missed = faces_of(plan.catalog.faces.take(np.flatnonzero(statuses == reason)[:1]))
        return " ".join([most, *(advice_without_face(*size) for size in image_sizes(missed, plan.catalog.root))])
    x1, y1, x2, y2, nose_x, nose_y = _landmarks(plan, workspace).T
    eye_line, nose = (x2 - x1) + 1j * (y2 - y1), (nose_x - (x1 + x2) / 2) + 1j * (nose_y - (y1 + y2) / 2)
    if reason == Status.too_small:
        limit, own = plan.options.min_eye_distance, np.nanmedian(abs(eye_line))
        return f"{most} The limit is {limit:g} px, and their median is {own:.0f} px. --min-eye-distance changes it."
    offset = np.nanmedian(abs((nose[eye_line != 0] / eye_line[eye_line != 0]).real))
    most_offset = plan.options.max_nose_offset
    return f"{most} The limit is {most_offset:g}, and their median is {offset:.2f}. --max-nose-offset changes it."


def _landmarks(plan: Plan, workspace: Workspace | None) -> NDArray[np.float32]:
    """Return the eyes and the nose of a sample: detected ones where there are any, and otherwise the table's."""
    if workspace is not None and plan.options.detect != "never":
        outcomes = np.concatenate([workspace.outcomes(number) for number in range(min(16, len(plan.shards)))])
        if (detected := ~np.isnan(outcomes["score"])).any():
            return np.asarray(outcomes["landmarks"][detected, :6])
    faces = plan.catalog.faces
    return matrix(faces.take(np.arange(0, len(faces), 1 + len(faces) // 100_000)), LANDMARKS[:6])
