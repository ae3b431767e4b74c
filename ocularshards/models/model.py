"""A backbone with its head, and the card that says how to rebuild them and what they have seen."""

import copy
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.fx.experimental.optimization import fuse

from ocularshards.errors import OcularshardsError, one_line
from ocularshards.models.backbones import backbone_spec, make_backbone
from ocularshards.models.card import Card
from ocularshards.models.heads import make_head
from ocularshards.shards.shardset import MEAN, STD

_USUAL_SIZES = (112, 128, 224, 96, 160, 256, 64, 299, 384)


class Model(nn.Module):
    """Calling it takes uint8 RGB crops, N × size × size × 3, to their descriptors."""

    # For a model that has had a teacher: give what that would for the whole face, in place of its own descriptor.
    as_faces = False

    def __init__(self, card: Card):
        super().__init__()
        self.card = card
        self.backbone, self.features = _sized_backbone(card)
        self.head = make_head(card.head, self.features, len(card.identities))
        if card.teacher_length:
            self.to_teacher = nn.Sequential(
                nn.BatchNorm1d(self.features), nn.Linear(self.features, card.teacher_length)
            )
        self.train().to(memory_format=torch.channels_last)

    def forward(self, crops: Tensor) -> Tensor:
        features: Tensor = self.backbone((crops.permute(0, 3, 1, 2).float() - MEAN) / STD)
        if self.as_faces:
            projected: Tensor = self.to_teacher(features)
            return projected
        describe = getattr(self.head, "describe", None)
        return describe(features) if describe else features

    def folded(self) -> Model:
        """For evaluation: a built-in network as a copy with each batch norm inside the convolution before it."""
        if not backbone_spec(self.card.net).traceable:
            return self
        model = copy.deepcopy(self).eval()
        model.backbone = fuse(model.backbone, inplace=True)
        return model.to(memory_format=torch.channels_last)


def _sized_backbone(card: Card) -> tuple[nn.Module, int]:
    """The backbone for the card's size of crop, and how many features it gives."""

    def attempt(side: int) -> tuple[nn.Module, int]:
        backbone = make_backbone(card.net, side, card.net_arguments)
        with torch.no_grad():
            features = backbone.eval()(torch.zeros(1, 3, side, side))
        if not isinstance(features, Tensor) or features.ndim != 2:
            raise OcularshardsError(f"{card.net} must take images to one vector each, as a tensor of N × D.")
        return backbone, features.shape[1]

    try:
        return attempt(card.geometry.size)
    except OcularshardsError:
        raise
    except Exception as error:  # A user's network raises any kind.
        given = "".join(f" with net.{key}={value!r}" for key, value in (card.net_arguments or {}).items())
        failure = f"{card.net}{given} fails on crops of {card.geometry.size} px ({one_line(error)})."
    native_size = backbone_spec(card.net).native_size
    other_sizes = (112, native_size) if native_size else _USUAL_SIZES
    for side in other_sizes:
        with suppress(Exception):
            attempt(side)
            advice = f"It takes {side} px: build the set with --size {side}."
            break
    else:
        advice = "No usual size works either, so see to its code and its arguments."
    raise OcularshardsError(f"{failure} {advice}")
