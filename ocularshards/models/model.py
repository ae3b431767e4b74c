"""A backbone with its head, and the card that says how to rebuild them and what they have seen."""

import copy

import torch
from torch import Tensor, nn
from torch.fx.experimental.optimization import fuse

from ocularshards.errors import OcularshardsError
from ocularshards.models.backbones import BACKBONES, make_backbone
from ocularshards.models.heads import HeadSpec, make_head
from ocularshards.records import Record
from ocularshards.shards.manifest import Geometry
from ocularshards.shards.shardset import MEAN, SPREAD

FORMAT_VERSION = 1


class Card(Record, frozen=True):
    net: str
    head: HeadSpec
    geometry: Geometry
    # The training set's `Manifest.people`, the identity of each class, and which way its crops face.
    people: str
    identities: list[str]
    asymmetry: list[float]
    # By data set, the identities that the models before this one were trained on.
    earlier: dict[str, list[str]]
    # UFPR's fold, if this model or one before it was trained on one.
    fold: int | None
    # Runs that differ only in their seed and fold share this.
    family: str
    seed: int
    step: int = 0
    format_version: int = FORMAT_VERSION

    @property
    def seen(self) -> dict[str, list[str]]:
        return self.earlier | {self.people: sorted({*self.identities, *self.earlier.get(self.people, [])})}


class Model(nn.Module):
    """Calling it takes uint8 RGB crops, N × size × size × 3, to their descriptors."""

    def __init__(self, card: Card):
        super().__init__()
        self.card = card
        self.backbone = make_backbone(card.net)
        with torch.no_grad():
            features = self.backbone.eval()(torch.zeros(1, 3, card.geometry.size, card.geometry.size))
        if not isinstance(features, Tensor) or features.ndim != 2:
            raise OcularshardsError(f"{card.net} must take images to one vector each, as a tensor of N × D.")
        self.head = make_head(card.head, features.shape[1], len(card.identities))
        self.train().to(memory_format=torch.channels_last)

    def forward(self, crops: Tensor) -> Tensor:
        features: Tensor = self.backbone((crops.permute(0, 3, 1, 2).float() - MEAN) / SPREAD)
        describe = getattr(self.head, "describe", None)
        return describe(features) if describe else features

    def folded(self) -> "Model":
        """For evaluation: a built-in network as a copy with each batch norm inside the convolution before it."""
        if self.card.net not in BACKBONES:
            return self
        model = copy.deepcopy(self).eval()
        model.backbone = fuse(model.backbone, inplace=True)
        return model.to(memory_format=torch.channels_last)
