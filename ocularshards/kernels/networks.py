"""The training pass of each built-in backbone, through the fused layers."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ocularshards.kernels.layers import Buffers, Pass, Unit, add, pool, tensor
from ocularshards.kernels.maps import LINEAR, RELU, RELU6, Map

# The widest map of any of the networks has this many values for each pixel of the input.
_WIDEST = 96


def _unit(layers: Iterable[Any], cap: float) -> Unit:
    conv, batch_norm, *_ = layers
    return conv, batch_norm, cap


def fire(run: Pass, x: Map, block: Any) -> Map:
    x = run.unit(x, _unit(block.squeeze, RELU))
    return run.side_by_side(x, _unit(block.expand1x1, RELU), _unit(block.expand3x3, RELU))


def inverted_residual(run: Pass, x: Map, block: Any) -> Map:
    *wide, projection, batch_norm = block.conv
    y, skip = run.fork(x, _unit(wide[0], RELU6))
    for layers in wide[1:]:
        y = run.unit(y, _unit(layers, RELU6))
    y = run.unit(y, (projection, batch_norm, LINEAR))
    return add(y, skip) if block.use_res_connect else y


def bottleneck(run: Pass, x: Map, block: Any) -> Map:
    y, skip = run.fork(x, (block.conv1, block.bn1, RELU))
    if block.downsample is not None:
        skip = run.unit(skip, _unit(block.downsample, LINEAR))
    y = run.unit(y, (block.conv2, block.bn2, RELU))
    return run.project(y, block.conv3, block.bn3, skip)


def _squeezenet(run: Pass, x: Map, network: Any) -> Map:
    stem, _, *layers = network.features
    x = run.unit(x, _unit(stem, RELU))
    for layer in layers:
        x = pool(x, layer) if isinstance(layer, nn.MaxPool2d) else fire(run, x, layer)
    dropout, last, *_ = network.classifier
    return run.unit(Map(dropout(tensor(x))), _unit(last, RELU))


def _mobilenetv2(run: Pass, x: Map, network: Any) -> Map:
    stem, *blocks, last = network.features
    x = run.unit(x, _unit(stem, RELU6))
    for block in blocks:
        x = inverted_residual(run, x, block)
    return run.unit(x, _unit(last, RELU6))


def _resnet50(run: Pass, x: Map, network: Any) -> Map:
    x = pool(run.unit(x, (network.conv1, network.bn1, RELU)), network.maxpool)
    for block in (*network.layer1, *network.layer2, *network.layer3, *network.layer4):
        x = bottleneck(run, x, block)
    return x


NETWORKS: dict[str, Callable[[Pass, Map, Any], Map]] = {
    "squeezenet": _squeezenet,
    "mobilenetv2": _mobilenetv2,
    "resnet50": _resnet50,
}


def fits(net: str, images: Tensor) -> bool:
    """Whether there are kernels for this network, and their 32-bit offsets reach every value."""
    return net in NETWORKS and len(images) * images.shape[2] * images.shape[3] * _WIDEST < 2**31 - 2**24


class FusedBackbone:
    """Calling it gives what `backbone(images)` gives in training mode, for square channels-last images and weights.

    Make it once the backbone is on its device.
    """

    def __init__(self, net: str, backbone: nn.Module, dtype: torch.dtype = torch.bfloat16):
        self._layers, self._backbone, self._buffers = NETWORKS[net], backbone, Buffers(backbone, dtype)

    def __call__(self, images: Tensor) -> Tensor:
        source = Map(images.permute(0, 2, 3, 1).contiguous())
        return tensor(self._layers(Pass(self._buffers), source, self._backbone), averaged=True)
