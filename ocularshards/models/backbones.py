"""The paper's three networks, from images to the global average pool. A stride-1 stem suits 113 px to them."""

import importlib
import sys
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import Tensor, nn

from ocularshards.errors import OcularshardsError


class Average(nn.Module):
    def forward(self, maps: Tensor) -> Tensor:
        return maps.mean((2, 3))


class Halve(nn.Module):
    """Dropout of a half, with the same mask at any precision, so that steps can be checked against each other."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps * torch.empty_like(maps).bernoulli_(0.5).mul_(2) if self.training else maps


def squeezenet() -> nn.Module:
    """Version 1.1 with batch norm after every convolution, and its last one of 1000 channels kept."""
    stock = torchvision.models.squeezenet1_1()
    stock.features[0].stride = (1, 1)
    stock.classifier[0], stock.classifier[-1] = Halve(), Average()
    network = nn.Sequential(OrderedDict(features=stock.features, classifier=stock.classifier))
    for parent in list(network.modules()):
        for name, layer in list(parent.named_children()):
            if isinstance(layer, nn.Conv2d):
                layer.bias = None
                nn.init.kaiming_uniform_(layer.weight)
                setattr(parent, name, nn.Sequential(layer, nn.BatchNorm2d(layer.out_channels)))
    return network


def mobilenetv2() -> nn.Module:
    features = torchvision.models.mobilenet_v2(num_classes=1).features
    features[0][0].stride = (1, 1)
    return nn.Sequential(OrderedDict(features=features, average=Average()))


def resnet50() -> nn.Module:
    stock = torchvision.models.resnet50(num_classes=1)
    stock.conv1.stride = (1, 1)
    return nn.Sequential(OrderedDict([*list(stock.named_children())[:-2], ("average", Average())]))


BACKBONES: dict[str, Callable[[], nn.Module]] = {
    "squeezenet": squeezenet,
    "mobilenetv2": mobilenetv2,
    "resnet50": resnet50,
}


def make_backbone(name: str) -> nn.Module:
    if name in BACKBONES:
        return BACKBONES[name]()
    if ":" not in name:
        raise OcularshardsError(f"The network must be one of {', '.join(BACKBONES)}, or module:factory, not {name!r}.")
    return call_factory(name)


def call_factory(name: str, *arguments: Any) -> nn.Module:
    """A user's own module, from `module:factory`. The current folder is searched last."""
    module, _, function = name.partition(":")
    # The name may come from a model file, which must not be able to call the likes of os:abort.
    if module.partition(".")[0] in sys.stdlib_module_names or not function.isidentifier():
        raise OcularshardsError(f"{name!r} does not name a factory of your own, as module:factory.")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        factory = getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise OcularshardsError(f"Cannot import {name}: {error}.") from None
    made = factory(*arguments)
    if not isinstance(made, nn.Module):
        raise OcularshardsError(f"{name} gives a {type(made).__name__}, not a torch.nn.Module.")
    return made
