"""The baselines of face recognition: MobileFaceNet (Chen et al., 2018) and ArcFace's IResNet (Deng et al., 2019).

Both halve a crop four times, and end in a layer that spans the last map. So they are built for one size of crop.
"""

import math
from collections import OrderedDict
from typing import Annotated

from msgspec import Meta
from torch import Tensor, nn

from ocularshards.options import Fraction

Embedding = Annotated[int, Meta(ge=1, le=8192)]

# For each stage of MobileFaceNet: the expansion, the channels, the blocks, and the first block's stride.
_MOBILEFACENET_STAGES = ((2, 64, 5, 2), (4, 128, 1, 2), (2, 128, 6, 1), (4, 128, 1, 2), (2, 128, 2, 1))
_IRESNET_CHANNELS = (64, 128, 256, 512)


def _last_side(size: int) -> int:
    """Return the side of the last map: 7 for 112 px, and 8 for 113."""
    return math.ceil(size / 16)


def _conv_bn(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [convolution, nn.BatchNorm2d(outputs)]


def _conv_bn_prelu(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Module:
    return nn.Sequential(*_conv_bn(inputs, outputs, kernel, stride, groups), nn.PReLU(outputs))


def _initialized(network: nn.Module) -> nn.Module:
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out")
    return network


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, expansion: int, stride: int):
        super().__init__()
        wide = inputs * expansion
        self.expand = _conv_bn_prelu(inputs, wide, 1)
        self.depthwise = _conv_bn_prelu(wide, wide, 3, stride, groups=wide)
        self.project = nn.Sequential(*_conv_bn(wide, outputs, 1))
        self.has_shortcut = stride == 1 and inputs == outputs

    def forward(self, maps: Tensor) -> Tensor:
        residual: Tensor = self.project(self.depthwise(self.expand(maps)))
        return maps + residual if self.has_shortcut else residual


def mobilefacenet(size: int, *, embedding: Embedding = 128) -> nn.Module:
    blocks, channels = [], 64
    for expansion, outputs, count, stride in _MOBILEFACENET_STAGES:
        for number in range(count):
            blocks.append(InvertedResidual(channels, outputs, expansion, stride if number == 0 else 1))
            channels = outputs
    layers = OrderedDict(
        stem=_conv_bn_prelu(3, 64, 3, stride=2),
        depthwise=_conv_bn_prelu(64, 64, 3, groups=64),
        blocks=nn.Sequential(*blocks),
        expand=_conv_bn_prelu(channels, 512, 1),
        global_depthwise=nn.Sequential(
            nn.Conv2d(512, 512, _last_side(size), groups=512, bias=False), nn.BatchNorm2d(512)
        ),
        embedding=nn.Sequential(*_conv_bn(512, embedding, 1), nn.Flatten()),
    )
    return _initialized(nn.Sequential(layers))


class ImprovedResidual(nn.Module):
    """A block of batch norm, convolution, batch norm, PReLU, strided convolution and batch norm, and then the sum."""

    def __init__(self, inputs: int, outputs: int, stride: int):
        super().__init__()
        self.residual = nn.Sequential(
            nn.BatchNorm2d(inputs), _conv_bn_prelu(inputs, outputs, 3), *_conv_bn(outputs, outputs, 3, stride)
        )
        self.shortcut = nn.Identity() if stride == 1 else nn.Sequential(*_conv_bn(inputs, outputs, 1, stride))

    def forward(self, maps: Tensor) -> Tensor:
        total: Tensor = self.residual(maps) + self.shortcut(maps)
        return total


def iresnet(depths: tuple[int, ...], size: int, *, embedding: Embedding = 512, dropout: Fraction = 0.0) -> nn.Module:
    """Build an iresnet with `depths` blocks in its four stages."""
    blocks, channels = [], 64
    for outputs, depth in zip(_IRESNET_CHANNELS, depths, strict=True):
        for number in range(depth):
            blocks.append(ImprovedResidual(channels, outputs, 2 if number == 0 else 1))
            channels = outputs
    layers = OrderedDict(
        stem=_conv_bn_prelu(3, 64, 3),
        blocks=nn.Sequential(*blocks),
        embedding=nn.Sequential(
            nn.BatchNorm2d(channels),
            nn.Flatten(),
            nn.Dropout(dropout),
            nn.Linear(channels * _last_side(size) ** 2, embedding),
            nn.BatchNorm1d(embedding),
        ),
    )
    return _initialized(nn.Sequential(layers))
