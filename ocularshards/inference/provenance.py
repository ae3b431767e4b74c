"""What sets, models and descriptors say they were made from, and the one check of that wherever two of them meet."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from ocularshards.errors import OcularshardsError
from ocularshards.models.card import Card
from ocularshards.options import flag
from ocularshards.shards.format import Geometry
from ocularshards.shards.shardset import ShardSet
from ocularshards.shards.statistics import OPPOSITE, asymmetry, facing_correlation

_FACES_BESIDE_EYES = "To score whole faces beside eyes, `embed` the photos with it, and evaluate that file."


@dataclass(frozen=True, slots=True)
class Provenance:
    """How a file's crops are cut, and which model describes them. What the file does not say is None."""

    name: str
    crop: str | None = None
    size: int | None = None
    eye_spacing: int | None = None
    # The fingerprint of the whole model.
    model: str | None = None

    @classmethod
    def of(cls, name: object, geometry: Geometry | None, model: str | None = None) -> Self:
        if geometry is None:
            return cls(str(name), model=model)
        return cls(
            str(name), geometry.crop, geometry.size, geometry.eye_spacing if geometry.crop == "eyes" else None, model
        )

    @classmethod
    def of_set(cls, shards: ShardSet) -> Self:
        """Leave out the eye spacing of images of one eye, which are only resized."""
        found = cls.of(shards.name, shards.manifest.options.geometry)
        return replace(found, eye_spacing=None) if shards.manifest.has_single_eyes else found


def check_agreement(first: Provenance, second: Provenance, advice: str) -> None:
    """Refuse two files that differ in anything that both of them say."""

    def differs(key: str) -> bool:
        return len({getattr(first, key), getattr(second, key)} - {None}) > 1

    if differs("model"):
        raise OcularshardsError(f"{second.name} was written by another model than {first.name}. {advice}")
    if keys := list(filter(differs, ("crop", "size", "eye_spacing"))):
        wanted, given = (" ".join(f"{flag(key)} {getattr(each, key)}" for key in keys) for each in (first, second))
        raise OcularshardsError(
            f"{first.name} takes crops made with {wanted}, and {second.name} has crops made with {given}. {advice}"
        )


def check_geometry(card: Card, shards: ShardSet, run: object, *, any_spacing: bool = False) -> None:
    """Refuse a set that is not cut as the model's training set was. An evaluation may try `any_spacing` of the eyes."""
    model, given = Provenance.of(run, card.geometry), Provenance.of_set(shards)
    wanted = " ".join(
        f"{flag(key)} {value}" for key in ("crop", "size", "eye_spacing") if (value := getattr(model, key))
    )
    advice = _FACES_BESIDE_EYES if given.crop == "eyes" != model.crop else f"Build the set with {wanted}."
    check_agreement(replace(model, eye_spacing=None) if any_spacing else model, given, advice)


def has_other_spacing(card: Card, shards: ShardSet) -> bool:
    return Provenance.of_set(shards).eye_spacing not in (None, card.geometry.eye_spacing)


def mirroring(name: str, card: Card, shards: ShardSet) -> str | None:
    """Return a note that a set's crops are to be mirrored, where they face the other way from a model's."""
    if shards.manifest.options.crop != "eyes" or not card.asymmetry:
        return None
    own = asymmetry(shards)
    agreement = facing_correlation(card.asymmetry, own)
    # Eyes of unknown side may face both ways, and then next to no asymmetry is left.
    lengths = sorted(np.linalg.norm([card.asymmetry, own], axis=1))
    if agreement >= OPPOSITE or lengths[0] < lengths[1] / 4:
        return None
    return (
        f"The crops of {Path(shards.name).name} face the other way from those that {name} was trained on (correlation "
        f"{agreement:.2f}), so they are mirrored for it."
    )
