"""Decision thresholds, measured by an evaluation and kept beside the model for `compare`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ocularshards.base.files import sha256
from ocularshards.base.records import Record, decode
from ocularshards.shards.format import Geometry

if TYPE_CHECKING:
    from ocularshards.inference.describer import Describer

FORMAT_VERSION = 3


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
    # The fingerprint of the whole model, whose weights may lie in other files too. Formats 1 and 2 do not say.
    model: str | None = None
    # In a file, those for other numbers of cosines.
    others: tuple[Thresholds, ...] = ()
    format_version: int = FORMAT_VERSION


def by_cosines(stored: Thresholds | None, geometry: Geometry) -> dict[int, Thresholds]:
    """Return the thresholds for each kind of comparison, by the number of cosines in its score."""
    usual = 2 if geometry.crop == "eyes" else 1
    kinds = [replace(stored, others=()), *stored.others] if stored else []
    return {each.cosines or usual: replace(each, cosines=each.cosines or usual) for each in kinds}


def as_stored(kinds: Mapping[int, Thresholds]) -> Thresholds | None:
    """Join the kinds into one record, which leads with that for both eyes."""
    ordered = [kinds[cosines] for cosines in sorted(kinds, reverse=True)]
    return replace(ordered[0], others=tuple(ordered[1:]), format_version=FORMAT_VERSION) if ordered else None


def thresholds_path(model: Path) -> Path:
    """An export often lies beside its model, under the same name."""
    return model.with_suffix(".onnx.thresholds.json" if model.suffix.lower() == ".onnx" else ".thresholds.json")


def thresholds_of(path: Path, model: Describer) -> dict[int, Thresholds]:
    """Return those beside a model's file, and for the other kinds of comparison those that an export carries."""
    beside = load_thresholds(path, model.fingerprint)
    return by_cosines(model.thresholds, model.card.geometry) | by_cosines(beside, model.card.geometry)


def load_thresholds(model: Path, fingerprint: str | None) -> Thresholds | None:
    """Read the file beside a model. Return None unless this very model has been evaluated."""
    if not thresholds_path(model).exists():
        return None
    thresholds = decode(thresholds_path(model).read_bytes(), Thresholds, FORMAT_VERSION, thresholds_path(model))
    if thresholds.format_version == 1:
        # It has these two only in its description.
        impostors = int(re.sub(r"\D", "", thresholds.measured_on.partition(" ")[0]) or 0)
        thresholds = replace(thresholds, impostors=impostors, unseen="training set" not in thresholds.measured_on)
    is_its_own = thresholds.model_checksum == sha256(model) and thresholds.model in (None, fingerprint)
    return thresholds if is_its_own else None
