"""From a catalog to its plan and its cropper: the one way for `build`, `embed` and `compare`."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ocularshards.building.cropper import Cropper
from ocularshards.building.detectors import prepare_detector
from ocularshards.building.plan import Plan, filters, make_plan, resolve, screen_table, when_to_detect
from ocularshards.building.source_check import survey
from ocularshards.errors import OcularshardsError
from ocularshards.options import BuildOptions
from ocularshards.sources.catalog import Catalog, Workers


def dropped_unseen(options: BuildOptions, table: pa.Table) -> NDArray[np.bool_]:
    """The rows of a landmark table whose photos need not be read."""
    return np.zeros(len(table), bool) if options.detect == "always" else screen_table(table, *filters(options)) > 0


def cropper_for(catalog: Catalog, options: BuildOptions, workers: Workers) -> Cropper:
    detector = None
    if when_to_detect(catalog, options) != "never":
        try:
            detector = prepare_detector(options, workers)
        except OcularshardsError as error:
            if options.detect is not None:
                raise
            reason = (
                "These faces have only the template that they were aligned to, which misses the eyes of those that "
                "are turned, so their landmarks are detected. --detect never uses the template."
                if catalog.has_template
                else f"There is no landmark table at {catalog.expected_table}, so faces must be detected."
            )
            raise OcularshardsError(f"{reason} {error}") from None
    resolved = resolve(catalog, options, detector.name if detector else None)
    return Cropper(resolved, detector, catalog.aligned, swapped=options.colours == "bgr")


def checked_plan(catalog: Catalog, cropper: Cropper, options: BuildOptions, workers: Workers) -> tuple[Plan, Cropper]:
    plan = make_plan(catalog, cropper.options)
    if options.check_landmarks:
        cropper = survey(plan, cropper, options, workers)
    return replace(plan, options=cropper.options), cropper
