"""Decision thresholds, measured by an evaluation and kept beside the model for `compare`."""

import re
from pathlib import Path

from msgspec.structs import replace

from ocularshards.errors import OcularshardsError
from ocularshards.files import publish, sha256
from ocularshards.progress import log
from ocularshards.records import Record, decode, encode

FORMAT_VERSION = 2


class Threshold(Record, frozen=True):
    """A cosine, and the rates that it gave, as fractions."""

    score: float
    fmr: float
    fnmr: float


class Thresholds(Record, frozen=True):
    model_checksum: str
    measured_on: str
    # At the EER, then at each FMR that the pairs sufficed for.
    points: dict[str, Threshold]
    impostors: int = 0
    # Whether none of the test's people or photos were in the model's training.
    unseen: bool = True
    # How many cosines a score was the mean of: one for each eye. Format 1 does not say.
    cosines: int | None = None
    format_version: int = FORMAT_VERSION

    @property
    def reliability(self) -> tuple[bool, int]:
        """Thresholds are not replaced by ones of less."""
        return self.unseen, self.impostors


def _path(model: Path) -> Path:
    """An export often lies beside its model, under the same name."""
    return model.with_suffix(".onnx.thresholds.json" if model.suffix.lower() == ".onnx" else ".thresholds.json")


def save_thresholds(model: Path, thresholds: Thresholds, *, regardless: bool) -> None:
    """Unless the model has better ones. A failure here leaves the evaluation's results as they are."""
    try:
        earlier = None if regardless else load_thresholds(model)
        if earlier and earlier.reliability > thresholds.reliability:
            log.info("%s keeps its thresholds, from %s --calibrate replaces them.", model, earlier.measured_on)
        else:
            publish(_path(model), encode(thresholds))
    except OcularshardsError as error:
        log.warning("%s `compare` will have no threshold from this evaluation.", error)


def load_thresholds(model: Path) -> Thresholds | None:
    """None unless this very model has been evaluated."""
    if not _path(model).exists():
        return None
    thresholds = decode(_path(model).read_bytes(), Thresholds, FORMAT_VERSION, _path(model))
    if thresholds.format_version == 1:
        # It has these two only in its description.
        impostors = int(re.sub(r"\D", "", thresholds.measured_on.partition(" ")[0]) or 0)
        thresholds = replace(thresholds, impostors=impostors, unseen="training set" not in thresholds.measured_on)
    return thresholds if thresholds.model_checksum == sha256(model) else None
