"""Telling the training identities apart."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ocularshards.options import Fraction
from ocularshards.training.objectives.teacher import UNLABELLED


class Classification(nn.Module):
    """Cross-entropy on the head's logits. Validation has no smoothing, and gives the accuracy in percent too."""

    def __init__(self, features: int, classes: int, label_smoothing: Fraction = 0.0):
        super().__init__()
        self.label_smoothing = label_smoothing

    def forward(self, head: nn.Module, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        logits = head(features, labels.clamp(min=0)).float()
        smoothing = self.label_smoothing if self.training else 0.0
        loss = functional.cross_entropy(logits, labels, ignore_index=UNLABELLED, label_smoothing=smoothing)
        # The mean over a batch without any label is NaN.
        results = {"loss": torch.where((labels != UNLABELLED).any(), loss, 0)}
        if not self.training:
            results["accuracy"] = 100 * (logits.argmax(1) == labels).double().mean()
        return results
