"""From a catalog to its plan and its cropper: the one way for `build`, `embed` and `compare`."""

from dataclasses import replace

from ocularshards.building.cropper import Cropper
from ocularshards.building.detectors import prepare_detector
from ocularshards.building.plan import Plan, make_plan, resolve, when_to_detect
from ocularshards.building.source_check import check_source
from ocularshards.errors import OcularshardsError
from ocularshards.machine import Workers
from ocularshards.options import BuildOptions
from ocularshards.sources.catalog import Catalog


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
    return Cropper(resolved, detector, catalog.content == "aligned faces", swapped=options.colours == "bgr")


def checked_plan(catalog: Catalog, cropper: Cropper, options: BuildOptions, workers: Workers) -> tuple[Plan, Cropper]:
    plan = make_plan(catalog, cropper.options)
    if options.check_landmarks:
        cropper = check_source(plan, cropper, options, workers)
    return replace(plan, options=cropper.options), cropper
