"""A backbone with its head, and the card that says how to rebuild them and what they have seen."""

import copy
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.fx.experimental.optimization import fuse

from ocularshards.errors import OcularshardsError
from ocularshards.models.backbones import BACKBONES, make_backbone
from ocularshards.models.heads import HeadSpec, make_head
from ocularshards.records import Record
from ocularshards.shards.manifest import Geometry
from ocularshards.shards.shardset import MEAN, SPREAD

FORMAT_VERSION = 2
_USUAL_SIZES = (112, 128, 224, 96, 160, 256, 64, 299, 384)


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
    # A `photo_sample` of what this model and those before it were trained on. Format 1 has none.
    photos: bytes | None = None
    format_version: int = FORMAT_VERSION

    @property
    def factories(self) -> list[str]:
        """The user's own code that building the model runs, as module:factory."""
        return [name for name in (self.net, self.head.kind) if ":" in name]

    @property
    def seen(self) -> dict[str, list[str]]:
        return self.earlier | {self.people: sorted({*self.identities, *self.earlier.get(self.people, [])})}


class Model(nn.Module):
    """Calling it takes uint8 RGB crops, N × size × size × 3, to their descriptors."""

    def __init__(self, card: Card):
        super().__init__()
        self.card = card
        self.backbone = make_backbone(card.net)
        features = _probe(self.backbone, card.net, card.geometry.size)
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


def _probe(backbone: nn.Module, net: str, size: int) -> object:
    """What it gives for a blank crop."""

    def run(side: int) -> object:
        with torch.no_grad():
            return backbone.eval()(torch.zeros(1, 3, side, side))

    try:
        return run(size)
    except Exception as error:  # A user's network raises any kind.
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    for side in _USUAL_SIZES:
        with suppress(Exception):
            run(side)
            break
    else:
        raise OcularshardsError(
            f"{net} fails on crops of {size} px ({cause}). If it needs another size, build the set with --size."
        )
    raise OcularshardsError(
        f"{net} fails on crops of {size} px ({cause}). It takes {side} px: build the set with --size {side}."
    )
