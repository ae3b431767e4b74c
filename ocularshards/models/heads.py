"""From a backbone's features to the logits of the training identities."""

import math
from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.nn import functional

from ocularshards.models.backbones import call_factory
from ocularshards.records import Record


class HeadSpec(Record, frozen=True):
    """`kind` is softmax, arcface, cosface, or module:factory. The rest is for the two margin heads."""

    kind: Annotated[str, Meta(pattern=r"^(softmax|arcface|cosface|[\w.]+:\w+)$")] = "softmax"
    scale: Annotated[float, Meta(gt=0, le=256)] = 32.0
    margin: Annotated[float, Meta(ge=0, le=1)] = 0.3
    # The descriptor's length. With 0, it is the batch-normalised features.
    embedding: Annotated[int, Meta(ge=0, le=8192)] = 0
    dropout: Annotated[float, Meta(ge=0, lt=1)] = 0.0

    @property
    def has_margin(self) -> bool:
        return self.kind in ("arcface", "cosface")


class Softmax(nn.Module):
    def __init__(self, features: int, classes: int):
        super().__init__()
        self.classes = nn.Linear(features, classes)
        # MATLAB's defaults for a new fully connected layer.
        nn.init.xavier_uniform_(self.classes.weight)
        nn.init.zeros_(self.classes.bias)

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        # Tensor cores want a multiple of eight classes, and VGGFace2 has 8,631.
        count = self.classes.out_features
        if not features.is_cuda:
            return functional.linear(features, self.classes.weight, self.classes.bias)
        weight = functional.pad(self.classes.weight, (0, 0, 0, -count % 8))
        bias = functional.pad(self.classes.bias, (0, -count % 8))
        return functional.linear(features, weight, bias)[:, :count]


class Margin(nn.Module):
    """Scaled cosines. In training, the true identity's is made worse by a margin on the angle or on the cosine."""

    # The share of the margin in force. A tensor, so that a captured step follows its warm-up.
    strength: Tensor

    def __init__(self, features: int, classes: int, spec: HeadSpec):
        super().__init__()
        self.spec = spec
        self.neck = nn.Sequential(nn.BatchNorm1d(features), nn.Dropout(spec.dropout))
        if spec.embedding:
            self.neck.extend([nn.Linear(features, spec.embedding, bias=False), nn.BatchNorm1d(spec.embedding)])
        self.classes = nn.Linear(spec.embedding or features, classes, bias=False)
        nn.init.normal_(self.classes.weight, std=0.01)
        self.register_buffer("strength", torch.ones(()), persistent=False)

    def describe(self, features: Tensor) -> Tensor:
        descriptors: Tensor = self.neck(features.float())
        return descriptors

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        # Times the scale, a cosine in bf16 would be off by a tenth of a logit.
        with torch.autocast(features.device.type, enabled=False):
            cosines = functional.normalize(self.describe(features)) @ functional.normalize(self.classes.weight).T
        if self.training:
            true, margin = cosines.gather(1, labels[:, None]), self.spec.margin * self.strength
            if self.spec.kind == "cosface":
                worse = true - margin
            else:
                angle = true.clamp(-1 + 1e-6, 1 - 1e-6).acos() + margin
                # Past π the cosine would rise again.
                worse = torch.where(angle < math.pi, angle.cos(), true - margin * margin.sin())
            cosines = cosines.scatter(1, labels[:, None], worse)
        return cosines * self.spec.scale


def make_head(spec: HeadSpec, features: int, classes: int) -> nn.Module:
    if spec.kind == "softmax":
        return Softmax(features, classes)
    if spec.has_margin:
        return Margin(features, classes, spec)
    return call_factory(spec.kind, features, classes)
