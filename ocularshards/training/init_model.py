"""The model that a new run starts with."""

from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace

from ocularshards.errors import OcularshardsError
from ocularshards.models.backbones import backbone_spec
from ocularshards.models.model import FORMAT_VERSION, Card, Model
from ocularshards.models.pretrained import start_from
from ocularshards.models.storage import read_card
from ocularshards.shards.photo_sample import sample_of
from ocularshards.shards.shardset import ShardSet
from ocularshards.shards.statistics import asymmetry
from ocularshards.training.run_config import RunConfig, family
from ocularshards.training.split import Split


def new_model(config: RunConfig, shards: ShardSet, parts: Split, start: Path | None) -> Model:
    """The same on every rank. It inherits from the model at `start` the record of whom that one has seen."""
    earlier = None if start is None else read_card(start)
    inherited = earlier.fold if earlier else None
    if inherited and config.fold not in (None, inherited):
        raise OcularshardsError(
            f"{start} was trained on fold {inherited}, which holds the test subjects of fold {config.fold}."
        )
    card = Card(
        net=config.net,
        head=config.recipe.head,
        geometry=shards.manifest.options.geometry,
        people=shards.manifest.people,
        identities=parts.identities,
        asymmetry=asymmetry(shards),
        earlier=earlier.seen if earlier else {},
        fold=config.fold or inherited,
        family=family(config, earlier.family if earlier else None),
        seed=config.seed,
        net_arguments=config.recipe.net,
        photos=photos_seen(shards, parts, earlier.photos if earlier else None),
    )
    torch.manual_seed(config.seed)
    model = Model(card)
    if start is not None:
        start_from(model, start)
    elif config.init == "imagenet":
        backbone_spec(card.net).start_pretrained(model.backbone, card.net, card.geometry.size)
    return model


def resumed_model(card: Card, config: RunConfig, shards: ShardSet, parts: Split, checkpoint: Path) -> Model:
    """Without its weights, and with its card in today's format."""
    # Only what the user has named for this run may be imported.
    if (card.net, card.net_arguments or {}, card.head.kind) != (config.net, config.recipe.net, config.recipe.head.kind):
        raise OcularshardsError(f"{checkpoint} is damaged: its model is not the one that its run describes.")
    return Model(replace(card, photos=card.photos or photos_seen(shards, parts, None), format_version=FORMAT_VERSION))


def photos_seen(shards: ShardSet, parts: Split, earlier: bytes | None) -> bytes:
    return sample_of(shards.photo_checksums()[np.append(parts.train.rows, parts.validation.rows)], earlier or b"")
