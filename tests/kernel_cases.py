"""Small fused networks against the plain ones, for outputs, gradients and running statistics."""

import copy
from unittest import mock

import torch
from torch import nn
from torchvision.models.mobilenetv2 import InvertedResidual
from torchvision.models.resnet import Bottleneck

from ocularshards.kernels import dense, networks
from ocularshards.models.backbones import make_backbone


def normed(inputs, outputs, size, *rest, **options):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, bias=False, **options), nn.BatchNorm2d(outputs), *rest)


def small_squeezenet():
    network = make_backbone("squeezenet")
    # The stem, a pool, a fire module, a pool of an even side, and a fire module.
    network.features = nn.Sequential(*(network.features[at] for at in (0, 1, 2, 3, 5, 6)))
    network.classifier[0], network.classifier[1] = nn.Identity(), normed(256, 40, 1)
    return network


def small_mobilenetv2():
    network = make_backbone("mobilenetv2")
    blocks = [(16, 24, 2, 6), (24, 24, 1, 6), (24, 24, 1, 2), (24, 32, 2, 2)]
    last = normed(32, 40, 1, nn.ReLU6())
    network.features = nn.Sequential(*network.features[:2], *(InvertedResidual(*block) for block in blocks), last)
    return network


def small_resnet50():
    network = make_backbone("resnet50")
    network.layer1 = nn.Sequential(Bottleneck(64, 16, 1, normed(64, 64, 1)), Bottleneck(64, 16))
    network.layer2 = nn.Sequential(Bottleneck(64, 32, 2, normed(64, 128, 1, stride=2)))
    network.layer3 = network.layer4 = nn.Sequential()
    return network


SMALL = {"squeezenet": small_squeezenet, "mobilenetv2": small_mobilenetv2, "resnet50": small_resnet50}
ALGORITHMS = ("fused", "split", "materialized", "cublas")


def varied(network, device):
    """With scales of both signs, and values on both sides of ReLU6's cap."""
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            nn.init.normal_(module.weight, 0.5, 2)
            nn.init.normal_(module.bias, 0.5, 1)
    return network.to(device, memory_format=torch.channels_last)


def results(network, forward, direction):
    features = forward(network).float()
    (features * direction[:, : features.shape[1]]).sum().backward()
    gradients = {name: parameter.grad for name, parameter in network.named_parameters()}
    return {"features": features.detach(), **gradients, **dict(network.named_buffers())}


def errors(found, expected):
    """Relative errors. A gradient that is zero but for rounding is measured against a typical one."""
    floor = 1e-2 * torch.stack([value.double().norm() for value in expected.values()]).median()
    return {
        name: float((found[name] - value).double().norm() / (value.double().norm() + floor))
        for name, value in expected.items()
    }


def check_small(net, algorithm, device):
    torch.manual_seed(0)
    network = varied(SMALL[net](), device)
    images = torch.randn(3, 3, 15, 15, device=device).contiguous(memory_format=torch.channels_last)
    direction = torch.randn(3, 128, device=device)
    expected = results(copy.deepcopy(network).double(), lambda plain: plain(images.double()), direction)
    with (
        mock.patch.object(dense, "run_fastest", lambda key, default, known: known.get(algorithm, known[default])()),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
    ):
        found = results(network, lambda fused: networks.FusedBackbone(net, fused, torch.float32)(images), direction)
    wrong = {name: error for name, error in errors(found, expected).items() if not error < 1e-3}
    assert not wrong, wrong
    for name, parameter in network.named_parameters():
        assert parameter.grad.stride() == parameter.stride(), name
