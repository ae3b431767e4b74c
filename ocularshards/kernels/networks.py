"""The training pass of each built-in backbone, through the fused layers."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ocularshards.kernels.checks import MAX_VALUES, require
from ocularshards.kernels.launching import compiling
from ocularshards.kernels.layers import ConvNormAct, FusedPass, add, materialize, max_pool
from ocularshards.kernels.lazy import LINEAR, RELU, RELU6, LazyMap
from ocularshards.kernels.workspace import Workspace

# The widest map of any of the networks has this many values for each pixel of the input.
_WIDEST = 96


def _layers(modules: Iterable[Any], cap: float) -> ConvNormAct:
    """Return the layers of a sequence that begins with a convolution and its batch norm."""
    conv, batch_norm, *_ = modules
    return conv, batch_norm, cap


def _fire(fused: FusedPass, x: LazyMap, block: Any) -> LazyMap:
    x = fused.conv(x, _layers(block.squeeze, RELU))
    return fused.concat_convs(x, _layers(block.expand1x1, RELU), _layers(block.expand3x3, RELU))


def _inverted_residual(fused: FusedPass, x: LazyMap, block: Any) -> LazyMap:
    first, *others, projection, batch_norm = block.conv
    y, skip = fused.conv_with_skip(x, _layers(first, RELU6))
    for modules in others:
        y = fused.conv(y, _layers(modules, RELU6))
    y = fused.conv(y, (projection, batch_norm, LINEAR))
    return add(y, skip) if block.use_res_connect else y


def _bottleneck(fused: FusedPass, x: LazyMap, block: Any) -> LazyMap:
    y, skip = fused.conv_with_skip(x, (block.conv1, block.bn1, RELU))
    if block.downsample is not None:
        skip = fused.conv(skip, _layers(block.downsample, LINEAR))
    y = fused.conv(y, (block.conv2, block.bn2, RELU))
    return fused.project(y, block.conv3, block.bn3, skip)


def _squeezenet(fused: FusedPass, x: LazyMap, network: Any) -> LazyMap:
    stem, _, *blocks = network.features
    x = fused.conv(x, _layers(stem, RELU))
    for block in blocks:
        x = max_pool(x, block) if isinstance(block, nn.MaxPool2d) else _fire(fused, x, block)
    dropout, last, *_ = network.classifier
    x = LazyMap(dropout(materialize(x).permute(0, 3, 1, 2)).permute(0, 2, 3, 1), checked=x.checked)
    return fused.conv(x, _layers(last, RELU))


def _mobilenetv2(fused: FusedPass, x: LazyMap, network: Any) -> LazyMap:
    stem, *blocks, last = network.features
    x = fused.conv(x, _layers(stem, RELU6))
    for block in blocks:
        x = _inverted_residual(fused, x, block)
    return fused.conv(x, _layers(last, RELU6))


def _resnet50(fused: FusedPass, x: LazyMap, network: Any) -> LazyMap:
    x = fused.conv(x, (network.conv1, network.bn1, RELU))
    x = max_pool(x, network.maxpool)
    for block in (*network.layer1, *network.layer2, *network.layer3, *network.layer4):
        x = _bottleneck(fused, x, block)
    return x


# From the images to the last map, before its average.
NETWORKS: dict[str, Callable[[FusedPass, LazyMap, Any], LazyMap]] = {
    "squeezenet": _squeezenet,
    "mobilenetv2": _mobilenetv2,
    "resnet50": _resnet50,
}
# The activation that each of those passes applies.
_ACTIVATIONS = {"squeezenet": nn.ReLU, "mobilenetv2": nn.ReLU6, "resnet50": nn.ReLU}


def fits(net: str, images: Tensor) -> bool:
    """Return whether `net` has kernels for `images`, which must be square and few enough for 32-bit offsets."""
    count, _, height, width = images.shape
    return net in NETWORKS and height == width and count * height * width * _WIDEST < MAX_VALUES


class FusedBackbone:
    """Calling it gives what `backbone(images)` gives in training mode.

    The first pass at each shape and type of images checks every layer and tensor, and raises an `OcularshardsError` at
    any that the kernels cannot take. Later passes skip the checks, so change no layer after that.

    Args:
        net: A key of `NETWORKS`.
        backbone: That network in float32 and channels-last, on the device where it will stay.
        dtype: The type of the feature maps, and of the products' operands.
    """

    def __init__(self, net: str, backbone: nn.Module, dtype: torch.dtype = torch.bfloat16):
        require(net in NETWORKS, f"one of the networks {', '.join(NETWORKS)}", repr(net))
        _check_modules(net, backbone)
        self._network, self._backbone = NETWORKS[net], backbone
        self._workspace = Workspace(backbone, dtype)
        self._checked: set[tuple[Any, ...]] = set()

    def __call__(self, images: Tensor) -> Tensor:
        """Return the features, IMAGES × C, of `images`: IMAGES × 3 × H × H, copied unless they are channels-last."""
        signature = (images.shape, images.dtype, images.device, images.requires_grad, self._backbone.training)
        checked = signature in self._checked
        if not checked:
            require(images.ndim == 4, "a batch of images with four dimensions", f"the shape {tuple(images.shape)}")
            self._workspace.check_unmoved()
        source = LazyMap(images.permute(0, 2, 3, 1).contiguous(), checked=checked)
        last = self._network(FusedPass(self._workspace), source, self._backbone)
        features = materialize(last, averaged=True)
        self._checked.add(signature)
        return features


def compile_ahead(net: str, backbone: nn.Module, images: Tensor, threads: int) -> None:
    """Compile the kernels of a pass in bf16 side by side, where a first pass would take them one after another."""
    without_data = FusedBackbone(net, copy.deepcopy(backbone).to("meta"), torch.bfloat16)
    with compiling(threads):
        without_data(images.to("meta")).sum().backward()


def _check_modules(net: str, backbone: nn.Module) -> None:
    """Refuse the kinds of layer that the pass would leave out, or take for another."""
    activation = _ACTIVATIONS[net]
    for name, module in backbone.named_modules():
        found = f"{type(module).__name__} at {name}"
        if type(module).__module__ == nn.ReLU.__module__:
            require(type(module) is activation, f"{activation.__name__} as the activation of {net}", found)
        elif list(module.parameters(recurse=False)):
            require(type(module) in (nn.Conv2d, nn.BatchNorm2d), "parameters only in Conv2d and BatchNorm2d", found)
