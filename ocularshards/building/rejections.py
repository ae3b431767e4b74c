"""Whether a build has lost too many photos, and what to tell the user about those that it drops."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ocularshards.building.plan import Plan
from ocularshards.building.workspace import Workspace
from ocularshards.cropping.geometry import LANDMARKS
from ocularshards.cropping.status import ERRORS, MEANINGS, Status
from ocularshards.errors import OcularshardsError
from ocularshards.sources import ONE_EYE
from ocularshards.sources.readers.columns import matrix


def check_losses(
    plan: Plan, statuses: NDArray[np.uint8], max_loss: float, source: Path, workspace: Workspace | None = None
) -> None:
    """Give the `workspace` once its shards are made."""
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
    """Where one filter drops most photos: its limit, the photos' own figure, and the option."""
    totals = np.bincount(statuses, minlength=len(Status))
    # Rows for photos that are not there do not count.
    photos = len(statuses) - totals[Status.not_in_source] - totals[Status.missing_photo]
    reason = next((Status(status) for status in np.flatnonzero(2 * totals > photos).tolist() if status), None)
    if reason not in (Status.too_small, Status.turned_away, Status.no_face):
        return None
    most = f"{totals[reason]:,} of {photos:,} photos are dropped because {MEANINGS[reason]}."
    if reason == Status.no_face:
        return f"{most} Are they images of one eye? {ONE_EYE}"
    x1, y1, x2, y2, nose_x, nose_y = _landmarks(plan, workspace).T
    eye_line, nose = (x2 - x1) + 1j * (y2 - y1), (nose_x - (x1 + x2) / 2) + 1j * (nose_y - (y1 + y2) / 2)
    if reason == Status.too_small:
        limit, own = plan.options.min_eye_distance, np.nanmedian(abs(eye_line))
        return f"{most} The limit is {limit:g} px, and their median is {own:.0f} px. --min-eye-distance changes it."
    offset = np.nanmedian(abs((nose[eye_line != 0] / eye_line[eye_line != 0]).real))
    most_offset = plan.options.max_nose_offset
    return f"{most} The limit is {most_offset:g}, and their median is {offset:.2f}. --max-nose-offset changes it."


def _landmarks(plan: Plan, workspace: Workspace | None) -> NDArray[np.float32]:
    """The eyes and the nose of a sample: detected ones where there are any, and otherwise the table's."""
    if workspace is not None and plan.options.detect != "never":
        outcomes = np.concatenate([workspace.outcomes(number) for number in range(min(16, len(plan.shards)))])
        if (detected := ~np.isnan(outcomes["score"])).any():
            return np.asarray(outcomes["landmarks"][detected, :6])
    faces = plan.catalog.faces
    return matrix(faces.take(np.arange(0, len(faces), 1 + len(faces) // 100_000)), LANDMARKS[:6])
