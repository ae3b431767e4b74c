"""A network and a head small enough to train in a test, given as module:factory."""

import os
import time
from pathlib import Path

import torch
from torch import nn


def net():
    def block(inputs, outputs, size, stride):
        return [nn.Conv2d(inputs, outputs, size, stride, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    return nn.Sequential(
        *block(3, 8, 5, 4), *block(8, 16, 3, 2), *block(16, 16, 3, 2), nn.AdaptiveAvgPool2d(2), nn.Flatten()
    )


def net_without_norm():
    return nn.Sequential(*(layer for layer in net() if not isinstance(layer, nn.BatchNorm2d)))


def net_for_112():
    return nn.Sequential(nn.AvgPool2d(8, ceil_mode=True), nn.Flatten(), nn.Linear(3 * 14 * 14, 8))


def dropping_net():
    return nn.Sequential(net(), nn.Dropout(0.2))


class Waiting(nn.Module):
    def forward(self, features):
        return features * bool(features.isfinite().all())


def waiting_net():
    """It asks the host for a value, which no CUDA graph can hold."""
    return nn.Sequential(dropping_net(), Waiting())


class Head(nn.Module):
    def __init__(self, features, classes):
        super().__init__()
        self.neck, self.out = nn.Linear(features, 7), nn.Linear(7, classes)

    def describe(self, features):
        return self.neck(features)

    def forward(self, features, labels):
        return self.out(self.describe(features))


class Witness(nn.Linear):
    """A head that writes down the labels of each step in $WITNESS, and is slow while a file there says so."""

    def forward(self, features, labels):
        folder = Path(os.environ["WITNESS"])
        with (folder / f"{'train' if self.training else 'validate'}-{os.environ.get('RANK', 0)}").open("a") as file:
            print(*labels.tolist(), file=file)
        if (folder / "slow").exists():
            time.sleep(0.1)
        return super().forward(features)


def wide_net(input_size, width=4):
    return nn.Sequential(nn.AvgPool2d(8), nn.Flatten(), nn.Linear(3 * (input_size // 8) ** 2, width))


class SubCentres(nn.Module):
    """A head with arguments, and a margin that warms up."""

    def __init__(self, features, classes, margin=0.1, centres=1):
        super().__init__()
        self.margin, self.centres = margin, centres
        self.out = nn.Linear(features, classes * centres)
        self.register_buffer("margin_strength", torch.ones(()))

    def forward(self, features, labels):
        logits = self.out(features).unflatten(1, (-1, self.centres)).amax(2)
        return logits - self.margin * self.margin_strength * nn.functional.one_hot(labels, logits.shape[1])


class CentreLoss(nn.Module):
    """An objective with weights of its own."""

    def __init__(self, features, classes, weight=0.01):
        super().__init__()
        self.centres, self.weight = nn.Parameter(torch.zeros(classes, features)), weight

    def forward(self, head, features, labels):
        distance = (features - self.centres[labels]).square().sum(1).mean()
        loss = nn.functional.cross_entropy(head(features, labels), labels) + self.weight * distance
        return {"loss": loss, "distance": distance}


class Headless(CentreLoss):
    def forward(self, head, features, labels):
        return {"loss": (features - self.centres[labels]).square().mean()}
