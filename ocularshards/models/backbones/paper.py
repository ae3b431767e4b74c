"""The paper's three networks, from images to the global average pool, and their ImageNet weights.

Each takes crops of any size. A stem of stride 1 gives 113 px the maps that 224 px has in the stock network.
"""

import re
from collections import OrderedDict
from pathlib import Path

import safetensors.torch
import torch
import torchvision
from torch import Tensor, nn

from ocularshards.base.files import locked
from ocularshards.errors import needs

# For MobileNetV2: torchvision's block at which each of timm's stages begins, and its names for timm's layers.
_STAGES = (1, 2, 4, 7, 11, 14, 17)
_ENDS = {"conv_stem": "0.0", "bn1": "0.1", "conv_head": "18.0", "bn2": "18.1"}
_FIRST_BLOCK = {"conv_dw": "0.0", "bn1": "0.1", "conv_pw": "1", "bn2": "2"}
_OTHER_BLOCKS = {"conv_pw": "0.0", "bn1": "0.1", "conv_dw": "1.0", "bn2": "1.1", "conv_pwl": "2", "bn3": "3"}


class GlobalAverage(nn.Module):
    def forward(self, maps: Tensor) -> Tensor:
        return maps.mean((2, 3))


class HalfDropout(nn.Module):
    """Dropout of a half, with the same mask in any precision and layout, so that steps can be compared."""

    def forward(self, maps: Tensor) -> Tensor:
        if not self.training:
            return maps
        # Random numbers fill a tensor in the order of its memory, which a compiler may choose unless it is flat.
        images, channels, height, width = maps.shape
        mask = maps.new_empty(maps.numel()).bernoulli_(0.5).mul_(2)
        return maps * mask.view(images, height, width, channels).permute(0, 3, 1, 2)


def squeezenet(size: int) -> nn.Module:
    """Build version 1.1 with batch norm after every convolution, and its last one of 1000 channels kept."""
    stock = torchvision.models.squeezenet1_1()
    stock.features[0].stride = (1, 1)
    stock.classifier[0], stock.classifier[-1] = HalfDropout(), GlobalAverage()
    network = nn.Sequential(OrderedDict(features=stock.features, classifier=stock.classifier))
    for parent in list(network.modules()):
        for name, layer in list(parent.named_children()):
            if isinstance(layer, nn.Conv2d):
                layer.bias = None
                nn.init.kaiming_uniform_(layer.weight)
                setattr(parent, name, nn.Sequential(layer, nn.BatchNorm2d(layer.out_channels)))
    return network


def mobilenetv2(size: int) -> nn.Module:
    features = torchvision.models.mobilenet_v2(num_classes=1).features
    features[0][0].stride = (1, 1)
    return nn.Sequential(OrderedDict(features=features, average=GlobalAverage()))


def resnet50(size: int) -> nn.Module:
    stock = torchvision.models.resnet50(num_classes=1)
    stock.conv1.stride = (1, 1)
    layers = OrderedDict(stock.named_children())
    del layers["avgpool"], layers["fc"]
    return nn.Sequential(OrderedDict(layers, average=GlobalAverage()))


def load_squeezenet(network: nn.Module, size: int) -> None:
    """Load the convolutions' weights. Their biases go, because the new batch norms would cancel them."""
    with locked(Path(torch.hub.get_dir(), "squeezenet.lock")):
        stock = torchvision.models.SqueezeNet1_1_Weights.IMAGENET1K_V1.get_state_dict(progress=False, weights_only=True)
    convolutions = {
        name.removesuffix("weight") + "0.weight": tensor for name, tensor in stock.items() if name.endswith("weight")
    }
    network.load_state_dict(network.state_dict() | convolutions)


def load_mobilenetv2(network: nn.Module, size: int) -> None:
    weights = _from_hub("timm/mobilenetv2_100.ra_in1k")
    network.load_state_dict({_torchvision_name(name): tensor for name, tensor in weights.items()})


def load_resnet50(network: nn.Module, size: int) -> None:
    network.load_state_dict(_from_hub("timm/resnet50.tv_in1k"))


def _from_hub(repository: str) -> dict[str, Tensor]:
    """Fetch a network's weights without its classifier. Those that are in the cache need no connection."""
    with needs("train"):
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
    cached = try_to_load_from_cache(repository, "model.safetensors")
    path = cached if isinstance(cached, str) else hf_hub_download(repository, "model.safetensors")
    weights = safetensors.torch.load_file(path)
    return {name: tensor for name, tensor in weights.items() if not name.startswith(("fc.", "classifier."))}


def _torchvision_name(name: str) -> str:
    if block := re.fullmatch(r"blocks\.(\d)\.(\d)\.(\w+)\.(\w+)", name):
        stage = int(block[1])
        layer = (_OTHER_BLOCKS if stage else _FIRST_BLOCK)[block[3]]
        return f"features.{_STAGES[stage] + int(block[2])}.conv.{layer}.{block[4]}"
    layer, _, tensor = name.partition(".")
    return f"features.{_ENDS[layer]}.{tensor}"
