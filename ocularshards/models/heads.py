"""From a backbone's features to the logits of the training identities."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from ocularshards.errors import OcularshardsError
from ocularshards.models.backbones.spec import call_factory
from ocularshards.models.card import HeadSpec


def has_margin(spec: HeadSpec) -> bool:
    return spec.kind in HEADS and issubclass(HEADS[spec.kind], MarginHead)


class Softmax(nn.Module):
    def __init__(self, features: int, classes: int, spec: HeadSpec):
        super().__init__()
        self.classes = nn.Linear(features, classes)
        # MATLAB's defaults for a new fully connected layer.
        nn.init.xavier_uniform_(self.classes.weight)
        nn.init.zeros_(self.classes.bias)

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        # Tensor cores want a multiple of eight classes.
        count = self.classes.out_features
        if not features.is_cuda:
            return functional.linear(features, self.classes.weight, self.classes.bias)
        weight = functional.pad(self.classes.weight, (0, 0, 0, -count % 8))
        bias = functional.pad(self.classes.bias, (0, -count % 8))
        return functional.linear(features, weight, bias)[:, :count]


class MarginHead(nn.Module):
    """A head of scaled cosines. In training it lowers the true identity's, as a subclass's `with_margin` says."""

    # The share of the margin in force. A tensor, so that a captured step follows its warm-up.
    margin_strength: Tensor

    def __init__(self, features: int, classes: int, spec: HeadSpec):
        super().__init__()
        self.spec = spec
        self.neck = nn.Sequential(nn.BatchNorm1d(features), nn.Dropout(spec.dropout))
        if spec.embedding:
            self.neck.extend([nn.Linear(features, spec.embedding, bias=False), nn.BatchNorm1d(spec.embedding)])
        self.classes = nn.Linear(spec.embedding or features, classes, bias=False)
        nn.init.normal_(self.classes.weight, std=0.01)
        self.register_buffer("margin_strength", torch.ones(()), persistent=False)

    def describe(self, features: Tensor) -> Tensor:
        descriptors: Tensor = self.neck(features.float())
        return descriptors

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        return self.logits_and_cosines(features, labels)[0]

    def logits_and_cosines(self, features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits, and the cosines without their margin. Both are N × classes."""
        # Times the scale, a cosine in bf16 would be off by a tenth of a logit.
        with torch.autocast(features.device.type, enabled=False):
            descriptors = self.describe(features)
            cosines = functional.normalize(descriptors) @ functional.normalize(self.classes.weight).T
        if not self.training:
            return cosines * self.spec.scale, cosines
        margin = self.spec.margin * self.margin_strength
        lowered = self.with_margin(cosines.gather(1, labels[:, None]), margin, descriptors)
        return cosines.scatter(1, labels[:, None], lowered) * self.spec.scale, cosines

    def with_margin(self, cosines: Tensor, margin: Tensor, descriptors: Tensor) -> Tensor:
        """Return the true identities' `cosines`, N × 1, under the `margin` in force. `descriptors` are N × D."""
        raise NotImplementedError


def _angles(cosines: Tensor) -> Tensor:
    # The arc cosine has no gradient at ±1.
    return cosines.clamp(-1 + 1e-6, 1 - 1e-6).acos()


class CosFace(MarginHead):
    """The margin cos θ − m (Wang et al., 2018)."""

    def with_margin(self, cosines: Tensor, margin: Tensor, descriptors: Tensor) -> Tensor:
        return cosines - margin


class ArcFace(MarginHead):
    """The margin cos(θ + m) (Deng et al., 2019)."""

    def with_margin(self, cosines: Tensor, margin: Tensor, descriptors: Tensor) -> Tensor:
        angles = _angles(cosines) + margin
        # Past π the cosine would rise again.
        return torch.where(angles < math.pi, angles.cos(), cosines - margin * margin.sin())


class AdaFace(MarginHead):
    """The margin cos(θ − m·q) − m·(q + 1) (Kim et al., 2022): ArcFace for poor crops, and CosFace for average ones.

    The quality q is the descriptor's norm, standardised by running statistics, times 0.333, and clipped to ±1.
    """

    CONCENTRATION, MOMENTUM = 0.333, 0.01
    running_mean: Tensor
    running_std: Tensor
    batches: Tensor

    def __init__(self, features: int, classes: int, spec: HeadSpec):
        super().__init__(features, classes, spec)
        for name in ("running_mean", "running_std", "batches"):
            self.register_buffer(name, torch.zeros(()))

    def with_margin(self, cosines: Tensor, margin: Tensor, descriptors: Tensor) -> Tensor:
        with torch.no_grad():
            norms = descriptors.norm(dim=1, keepdim=True)
            self.batches.add_(1)
            # A plain mean at first, so that no starting value has to suit the descriptor's length.
            weight = self.batches.reciprocal().clamp(min=self.MOMENTUM)
            self.running_mean.lerp_(norms.mean(), weight)
            self.running_std.lerp_(norms.std(), weight)
            quality = (self.CONCENTRATION * (norms - self.running_mean) / (self.running_std + 1e-3)).clamp(-1, 1)
        angles = (_angles(cosines) - margin * quality).clamp(0, math.pi)
        lowered: Tensor = angles.cos() - margin * (quality + 1)
        return lowered


# By the name that head.kind takes.
HEADS: dict[str, type[nn.Module]] = {"softmax": Softmax, "arcface": ArcFace, "cosface": CosFace, "adaface": AdaFace}


def logits_and_predictions(head: nn.Module, features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the logits, and predictions that ignore the margin unless the head's own `forward` hides it."""
    if isinstance(head, MarginHead) and type(head).forward is MarginHead.forward:
        logits, scores = head.logits_and_cosines(features, labels)
    else:
        logits = scores = head(features, labels)
    return logits, scores.detach().argmax(1)


def make_head(spec: HeadSpec, features: int, classes: int) -> nn.Module:
    if spec.is_factory:
        return call_factory(spec.kind, features, classes, **spec.arguments or {})
    if spec.kind not in HEADS:
        raise OcularshardsError(f"This version has no head {spec.kind!r}. It has {', '.join(HEADS)}.")
    return HEADS[spec.kind](features, classes, spec)
