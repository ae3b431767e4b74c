"""The model that a run starts from, and the card that says what it has seen."""

from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray

from ocularshards.base.progress import log
from ocularshards.base.records import record_from
from ocularshards.cropping.jpeg import Pixels
from ocularshards.errors import OcularshardsError
from ocularshards.models.backbones import backbone_spec
from ocularshards.models.backbones.graph import Adaptation
from ocularshards.models.card import FORMAT_VERSION, Card
from ocularshards.models.model import Model, start_from
from ocularshards.shards.format import decode_crop
from ocularshards.shards.read import random_reader
from ocularshards.shards.shardset import SetUnion
from ocularshards.shards.statistics import OPPOSITE, asymmetry, facing_correlation, photos_of, sample_of
from ocularshards.training.config import RunConfig, Start, family
from ocularshards.training.data import Split
from ocularshards.training.face_models import start_from_face_model

# The crops that give the batch norms of a face model their first statistics.
_SAMPLE = 128


def new_model(
    config: RunConfig, start: Start, asked_net: str, sets: SetUnion, parts: Split, teacher_length: int | None
) -> Model:
    """Return the same model on every rank. It inherits from an earlier one the record of whom that one has seen.

    Its card still lacks what `completed_card` adds.
    """
    earlier, weights = start.earlier, None
    face_model = earlier.face_model if earlier else None
    if start.path and not earlier:
        adaptation = record_from(Adaptation, config.recipe.net, "net.")
        crops = _some_crops(sets, parts.train.rows)
        face_model, weights = start_from_face_model(start.path, asked_net, sets.geometry, adaptation, crops)
    inherited = earlier.fold if earlier else None
    if inherited and config.fold not in (None, inherited):
        raise OcularshardsError(
            f"{start.path} was trained on fold {inherited}, which holds the test subjects of fold {config.fold}."
        )
    people_of_classes = [people for people, _ in parts.identities]
    names = list(dict.fromkeys(people_of_classes))
    card = Card(
        net=config.net,
        head=config.recipe.head,
        geometry=sets.geometry,
        people=" + ".join(names),
        identities=[identity for _, identity in parts.identities],
        asymmetry=[],
        earlier=earlier.seen if earlier else {},
        fold=config.fold or inherited,
        family=family(config, earlier.family if earlier else None),
        seed=config.seed,
        photos=earlier.seen_photos if earlier else None,
        earlier_teacher=bool(earlier and earlier.was_taught),
        teacher=parts.teacher,
        net_arguments=config.recipe.net,
        teacher_length=teacher_length,
        people_of_classes=people_of_classes if len(names) > 1 else None,
        face_model=face_model,
    )
    torch.manual_seed(config.seed)
    model = Model(card)
    if weights is not None:
        model.backbone.load_state_dict(weights)
    elif start.path and earlier:
        start_from(model, start.path, earlier)
    elif config.init == "imagenet":
        backbone_spec(card.net).start_pretrained(model.backbone, card.net, card.geometry.size)
    return model


def _some_crops(sets: SetUnion, rows: NDArray[np.int32]) -> Pixels:
    """Return a sample of the training crops, from the blocks that hold the first few."""
    rows = rows[sets.layout.group(rows).members[: 16 * _SAMPLE]]
    rows = np.random.default_rng(0).permutation(rows)[:_SAMPLE]
    return np.stack([decode_crop(jpeg, sets.geometry.size) for jpeg in random_reader(sets.layout).read(rows)])


def resumed_model(card: Card, config: RunConfig, checkpoint: Path) -> Model:
    """Build a checkpoint's model, without its weights."""
    # Only what the user has named for this run may be imported.
    stored = card.net, card.net_arguments or {}, card.head.kind
    if stored != (config.net, config.recipe.net, config.recipe.head.kind):
        raise OcularshardsError(f"{checkpoint} is damaged: its model is not the one that its run describes.")
    return Model(replace(card, format_version=FORMAT_VERSION))


def completed_card(card: Card, sets: SetUnion, parts: Split) -> Card:
    """Add the photos that are trained on, and the way that their crops face. Training need not wait for these."""
    for people, names in parts.unlabelled.items():
        card = replace(card, earlier=card.earlier | {people: sorted({*card.earlier.get(people, ()), *names})})
    if card.photos is None or not card.asymmetry:
        checksums = photos_of(sets, parts.train.rows, parts.validation.rows)
        card = replace(card, photos=sample_of(checksums, card.photos or b""))
    if not card.asymmetry:
        largest, *others = sorted(sets.sets, key=len, reverse=True)
        card = replace(card, asymmetry=asymmetry(largest))
        for other in others if sets.geometry.crop == "eyes" else ():
            if facing_correlation(card.asymmetry, asymmetry(other)) < OPPOSITE:
                log.warning("The crops of %s face the other way from those of %s.", other.name, largest.name)
    return card
