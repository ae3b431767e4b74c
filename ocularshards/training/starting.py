"""The model that a new run starts with."""

from pathlib import Path

import torch

from ocularshards.errors import OcularshardsError
from ocularshards.models.initial import start_from, start_from_imagenet
from ocularshards.models.model import Card, Model
from ocularshards.models.storage import load_model
from ocularshards.shards.looks import asymmetry
from ocularshards.shards.shardset import ShardSet
from ocularshards.training.setup import Setup, family


def new_model(setup: Setup, shards: ShardSet, identities: list[str], start: Path | None) -> Model:
    """The same on every rank. It inherits from the model at `start` the record of whom that one has seen."""
    earlier = None if start is None else load_model(start)
    inherited = earlier.card.fold if earlier else None
    if inherited and setup.fold not in (None, inherited):
        raise OcularshardsError(
            f"{start} was trained on fold {inherited}, which holds the test subjects of fold {setup.fold}."
        )
    card = Card(
        net=setup.net,
        head=setup.recipe.head,
        geometry=shards.manifest.options.geometry,
        people=shards.manifest.people,
        identities=identities,
        asymmetry=asymmetry(shards),
        earlier=earlier.card.seen if earlier else {},
        fold=setup.fold or inherited,
        family=family(setup, earlier.card.family if earlier else None),
        seed=setup.seed,
    )
    torch.manual_seed(setup.seed)
    model = Model(card)
    if earlier is not None:
        start_from(model, earlier)
    elif setup.init == "imagenet":
        start_from_imagenet(model)
    return model
