"""What the fused kernels refuse. A recorder takes the launches, so no kernel runs."""

import json
from unittest import mock

import pytest
import torch
from kernel_cases import SMALL
from torch import nn

from ocularshards import OcularshardsError
from ocularshards.kernels import checks, elementwise, launching, layers, norm, tiles
from ocularshards.kernels.dense import DenseConv, StemConv
from ocularshards.kernels.depthwise import DepthwiseConv
from ocularshards.kernels.gemm import ImplicitGemm
from ocularshards.kernels.lazy import LINEAR, RELU, RELU6, LazyGradient, LazyMap
from ocularshards.kernels.networks import FusedBackbone, fits
from ocularshards.kernels.pooling import MaxPool
from ocularshards.kernels.projection import Projection
from ocularshards.kernels.tuning import Recording

zeros = torch.zeros


@pytest.fixture
def recording():
    with launching.recording(recorder := Recording()):
        yield recorder


def refused(cause):
    return pytest.raises(OcularshardsError, match=cause)


def network(net):
    return SMALL[net]().to(memory_format=torch.channels_last)


def conv(inputs, outputs, size, **options):
    return nn.Conv2d(inputs, outputs, size, **{"bias": False} | options).to(memory_format=torch.channels_last)


def take_pass(fused, images=None):
    fused(zeros(2, 3, 15, 15) if images is None else images).sum().backward()


DENSE, NORM, DEPTHWISE = "layer1.0.conv2", "layer1.0.bn2", "features.2.conv.1.0"
# The network, a layer's path, what replaces it, and the cause that the error must name.
LAYERS = [
    ("resnet50", DENSE, conv(16, 16, 3, padding=2, dilation=2), "without dilation"),
    ("resnet50", DENSE, conv(16, 16, 3, padding=1, bias=True), "without a bias"),
    ("resnet50", DENSE, conv(16, 16, 3, padding=1, groups=2), "one filter for each channel"),
    ("resnet50", DENSE, conv(16, 16, 3, padding=1, padding_mode="reflect"), "padding with zeros"),
    ("resnet50", DENSE, conv(16, 16, 3, padding="same"), "padding given in pixels"),
    ("resnet50", DENSE, conv(16, 16, (3, 1)), "square kernel"),
    ("resnet50", DENSE, conv(16, 16, 3, stride=(1, 2)), "square stride"),
    ("resnet50", DENSE, conv(16, 16, 3, padding=(1, 0)), "square padding"),
    ("resnet50", DENSE, conv(16, 16, 1, padding=1), "1×1 convolution without padding"),
    ("resnet50", DENSE, conv(24, 16, 3, padding=1), "24 input channels"),
    ("resnet50", DENSE, conv(16, 16, 9), "no smaller than the kernel"),
    ("resnet50", DENSE, nn.Conv2d(16, 16, 3, padding=1, bias=False), "channels last"),
    ("resnet50", DENSE, conv(16, 16, 3, padding=1).half(), "in torch.float32"),
    ("resnet50", DENSE, conv(16, 16, 3, padding=1, device="meta"), "on the device cpu"),
    ("resnet50", DENSE, nn.ConvTranspose2d(16, 16, 3), "ConvTranspose2d at layer1.0.conv2"),
    ("resnet50", DENSE, nn.Identity(), "a Conv2d"),
    ("resnet50", "conv1", conv(3, 64, 1), "stem larger than 1×1"),
    ("resnet50", NORM, nn.BatchNorm2d(16, affine=False), "affine weight and bias"),
    ("resnet50", NORM, nn.BatchNorm2d(16, track_running_stats=False), "running statistics"),
    ("resnet50", NORM, nn.BatchNorm2d(16, momentum=None), "with a momentum"),
    ("resnet50", NORM, nn.BatchNorm2d(16).eval(), "training mode"),
    ("resnet50", NORM, nn.BatchNorm2d(8), "of 16 channels"),
    ("resnet50", NORM, nn.BatchNorm2d(16).double(), "weight in torch.float32"),
    ("resnet50", NORM, nn.SyncBatchNorm(16), "SyncBatchNorm at layer1.0.bn2"),
    ("resnet50", NORM, nn.Identity(), "a BatchNorm2d"),
    ("resnet50", "layer1.0.bn3", nn.BatchNorm2d(64, momentum=None), "with a momentum"),
    ("resnet50", "layer1.0.conv3", conv(16, 64, 3, padding=1), "end in a 1×1 convolution"),
    ("resnet50", "layer1.0.conv3", conv(16, 64, 1, stride=2), "end in a 1×1 convolution"),
    ("resnet50", "layer1.0.conv3", conv(16, 64, 1, groups=2), "without groups"),
    ("resnet50", "layer1.0.conv3", conv(16, 64, 1, bias=True), "without a bias"),
    ("resnet50", "layer1.0.conv3", conv(16, 16, 1), "more channels"),
    ("resnet50", "layer1.0.downsample", None, "no activation still to apply"),
    ("resnet50", "layer2.0.downsample.0", conv(64, 128, 1), "skip branch of shape"),
    ("resnet50", "relu", nn.SiLU(), "ReLU as the activation of resnet50, but got SiLU at relu"),
    ("resnet50", "maxpool", nn.MaxPool2d(2, 2), "window of 3×3"),
    ("resnet50", "maxpool", nn.MaxPool2d(3, 1), "stride of 2"),
    ("resnet50", "maxpool", nn.MaxPool2d(3, 2, (1, 0)), "padding of 0 or 1"),
    ("resnet50", "maxpool", nn.MaxPool2d(3, 2, dilation=2), "without dilation"),
    ("resnet50", "maxpool", nn.MaxPool2d(3, 2, return_indices=True), "return_indices"),
    ("resnet50", "maxpool", nn.AvgPool2d(3, 2), "a MaxPool2d"),
    ("mobilenetv2", DEPTHWISE, conv(96, 96, 5, padding=2, groups=96), "depthwise kernel of 3×3"),
    ("mobilenetv2", DEPTHWISE, conv(96, 96, 3, groups=96), "depthwise padding of 1"),
    ("mobilenetv2", DEPTHWISE, conv(96, 96, 3, stride=3, padding=1, groups=96), "stride of 1 or 2"),
    ("mobilenetv2", DEPTHWISE, conv(96, 96, 3, padding=1, dilation=2, groups=96), "without dilation"),
    ("mobilenetv2", "features.0.2", nn.ReLU(), "ReLU6 as the activation"),
    ("squeezenet", "features.3.expand3x3.0", conv(16, 64, 3), "output of shape"),
]


@pytest.mark.parametrize(("net", "path", "layer", "cause"), LAYERS, ids=[case[3] for case in LAYERS])
def test_a_layer_that_the_kernels_cannot_take_is_refused(recording, net, path, layer, cause):
    backbone = network(net)
    parent, _, name = path.rpartition(".")
    setattr(backbone.get_submodule(parent), name, layer)
    with refused(cause):
        FusedBackbone(net, backbone, torch.float32)(zeros(2, 3, 15, 15))


IMAGES = [
    (zeros(2, 3, 6, 12), "square, but got 6×12"),
    (zeros(2, 3, 15, 30), "square, but got 15×30"),
    (zeros(2, 1, 15, 15), "3 input channels"),
    (zeros(3, 15, 15), "four dimensions"),
    (zeros(0, 3, 15, 15), "with images"),
    (zeros(2, 3, 15, 15, dtype=torch.uint8), "but got torch.uint8"),
    (zeros(2, 3, 15, 15, device="meta"), "on the device"),
    (zeros(2, 3, 15, 15, requires_grad=True), "without a gradient"),
]


@pytest.mark.parametrize("net", SMALL)
def test_bad_images_are_refused_each_time_and_also_after_good_ones(recording, net):
    fused = FusedBackbone(net, network(net))
    take_pass(fused)
    for images, cause in IMAGES * 2:
        with refused(cause):
            fused(images)


def test_images_that_shrink_to_nothing_or_to_one_value_are_refused(recording):
    with refused("no smaller than the window"):
        FusedBackbone("squeezenet", network("squeezenet"))(zeros(2, 3, 5, 5))
    with refused("more than one value"):
        FusedBackbone("mobilenetv2", network("mobilenetv2"))(zeros(1, 3, 3, 3))


def test_a_batch_beyond_32_bit_offsets_is_refused(recording):
    fused = FusedBackbone("mobilenetv2", network("mobilenetv2").to("meta"))
    most, too_many = (zeros(count, 3, 113, 113, device="meta") for count in (1738, 1739))
    assert fits("mobilenetv2", most) and not fits("mobilenetv2", too_many)
    fused(most)
    with refused("32-bit offsets"):
        fused(too_many)


def test_only_square_images_and_known_networks_fit():
    assert fits("resnet50", zeros(2, 3, 6, 6))
    assert not fits("resnet50", zeros(2, 3, 6, 12)) and not fits("vgg16", zeros(2, 3, 6, 6))
    with refused("one of the networks"):
        FusedBackbone("vgg16", network("resnet50"))
    with refused("to compute in"):
        FusedBackbone("resnet50", network("resnet50"), torch.float64)


def test_evaluation_mode_moved_weights_and_a_second_backward_pass_are_refused(recording):
    backbone = network("resnet50")
    fused = FusedBackbone("resnet50", backbone)
    loss = fused(zeros(2, 3, 15, 15)).sum()
    loss.backward(retain_graph=True)
    with refused("only one backward pass"):
        loss.backward()
    backbone.eval()
    with refused("training mode"):
        take_pass(fused)
    fused = FusedBackbone("resnet50", backbone.train())
    backbone.double().float()
    with refused("moved or replaced"):
        take_pass(fused)


@pytest.mark.parametrize("net", SMALL)
def test_only_the_first_pass_at_a_shape_spends_time_on_checks(recording, net):
    fused = FusedBackbone(net, network(net))
    for crops, first in ((2, True), (2, False), (3, True), (2, False)):
        with mock.patch.object(checks, "require") as require:
            take_pass(fused, zeros(crops, 3, 15, 15))
        assert require.called == first


X = zeros(2, 4, 4, 8)
OBLONG = zeros(2, 6, 12, 8)
WIDE = zeros(2, 4, 4, 16)


def lazy(values=X, cap=RELU6):
    return LazyMap(values, zeros(4, 8), cap, zeros(2, 8))


def gradient(g=X, y=X):
    return LazyGradient(g, y, zeros(3, 8))


def gemm(outputs=8, size=1, source=None):
    return ImplicitGemm(zeros(outputs, size, size, 8), source or LazyMap(X), 5 - size)


def dense(source=None, **options):
    return DenseConv(conv(8, 8, 3, padding=1, **options), zeros(8, 3, 3, 8), source or lazy())


def depthwise(source=None):
    return DepthwiseConv(conv(8, 8, 3, padding=1, groups=8), source or lazy(), zeros)


def projection(source=None):
    return Projection(conv(8, 16, 1), zeros(16, 1, 1, 8), nn.BatchNorm2d(16), source or lazy(), zeros)


def after_forward(layer, *arguments):
    layer.forward(*arguments)
    return layer


ENTRIES = {
    "materialize": elementwise.materialize,
    "accumulate_norm_grads": lambda source: elementwise.accumulate_norm_grads(source, X),
    "average": elementwise.average,
    "pool": lambda source: MaxPool(nn.MaxPool2d(3, 2), source),
    "gemm": lambda source: gemm(source=source),
    "dense": dense,
    "depthwise": depthwise,
    "projection": projection,
}


@pytest.mark.parametrize("entry", ENTRIES)
def test_every_entry_refuses_a_malformed_map(recording, entry):
    ENTRIES[entry](lazy())
    for source, cause in [
        (lazy(OBLONG), "square"),
        (lazy(X[0]), "images, rows, columns and channels"),
        (lazy(zeros(2, 8, 4, 4).permute(0, 2, 3, 1)), "channels last"),
        (lazy(WIDE[..., :8]), "contiguous"),
        (lazy(X.double()), "but got torch.float64"),
        (lazy(torch.empty(2**24, 4, 4, 8, device="meta")), "32-bit offsets"),
        (lazy(cap=1.0), "ReLU, ReLU6 or no activation"),
        (lazy()._replace(affine=zeros(4, 7)), "scale and shift of the input of shape"),
        (lazy()._replace(grad_sums=zeros(2, 8).half()), "gradient sums of the input in torch.float32"),
        (lazy()._replace(raw=WIDE), "raw values"),
    ]:
        with refused(cause):
            ENTRIES[entry](source)


CALLS = [
    (lambda: elementwise.materialize(lazy(), lazy()), "no activation still to apply"),
    (lambda: elementwise.materialize(lazy(), LazyMap(WIDE)), "skip branch of shape"),
    (lambda: elementwise.materialize(lazy(), channel_sums=zeros(7)), "channel sums"),
    (lambda: elementwise.accumulate_norm_grads(lazy(), X.half()), "gradient in torch.float32"),
    (lambda: elementwise.accumulate_norm_grads(lazy(), zeros(3, 8)), "gradient of shape"),
    (lambda: elementwise.accumulate_norm_grads(lazy(), X, WIDE), "skip branch's gradient"),
    (lambda: elementwise.materialize_gradient(gradient(WIDE[..., :8])), "pitch of 16"),
    (lambda: elementwise.materialize_gradient(gradient(X.transpose(1, 2))), "contiguous"),
    (lambda: elementwise.materialize_gradient(LazyGradient(X, X)), "coefficients together"),
    (lambda: elementwise.average(LazyMap(zeros(65_536, 1, 1, 1))), "at most 65,535 images"),
    (lambda: norm.forward(nn.BatchNorm2d(8), zeros(8), 4, zeros(4, 8)), "moments"),
    (lambda: norm.forward(nn.BatchNorm2d(8, momentum=None), zeros(16), 4, zeros(4, 8)), "with a momentum"),
    (lambda: norm.backward(zeros(2, 16)[:, :8], zeros(4, 8), 4), "pitch of 8"),
    (lambda: MaxPool(nn.MaxPool2d(3, 2), LazyMap(X)), "straight after a convolution"),
    (lambda: after_forward(MaxPool(nn.MaxPool2d(3, 2), lazy())).backward(X), "gradient of shape"),
    (lambda: ImplicitGemm(zeros(8, 1, 1, 8).half(), lazy(), 4), "weights in torch.float32"),
    (lambda: ImplicitGemm(zeros(8, 1, 1, 8), lazy(), 5), "output side of 4"),
    (lambda: gemm(size=3, source=lazy()), "materialized input"),
    (lambda: gemm().forward(WIDE, zeros(16)), "output of shape"),
    (lambda: gemm().forward(X, zeros(8)), "moments"),
    (lambda: gemm(size=3).input_gradient(gradient(), None), "1×1 kernel"),
    (lambda: gemm().input_gradient(gradient(), WIDE), "skip branch's gradient"),
    (lambda: gemm().weight_gradient(gradient(), zeros(63)), "weights' gradient of shape"),
    (lambda: gemm(257).both_gradients(LazyGradient(zeros(2, 4, 4, 257)), None, zeros(257 * 8)), "at most 256"),
    (lambda: dense(groups=2), "without groups"),
    (lambda: dense().backward(gradient(), None, zeros(8, 8, 3, 3)), "channels last"),
    (lambda: StemConv(conv(8, 8, 3), zeros(8, 3, 3, 8), LazyMap(X)), "three input channels"),
    (lambda: StemConv(conv(3, 8, 3), zeros(8, 3, 3, 3), LazyMap(zeros(2, 4, 4, 3), zeros(4, 3))), "only in the stem"),
    (lambda: depthwise(lazy(cap=RELU)), "a ReLU6 straight before"),
    (lambda: depthwise().forward(WIDE[..., :8], zeros(16)), "contiguous"),
    (lambda: depthwise().backward(gradient(), X, zeros(8, 1, 3, 3)), "only reader"),
    (lambda: depthwise().backward(LazyGradient(X), None, zeros(8, 1, 3, 3)), "a lazy gradient"),
    (lambda: after_forward(projection(), LazyMap(WIDE)).backward(X), "gradient of shape"),
    (lambda: after_forward(projection(), LazyMap(WIDE)).backward(WIDE.half()), "gradient in torch.float32"),
    (lambda: layers.add(lazy(), LazyMap(X)), "without activations"),
    (lambda: layers.add(lazy(cap=LINEAR), lazy(cap=LINEAR)), "without layers of its own"),
]


@pytest.mark.parametrize(("call", "cause"), CALLS, ids=[cause for _, cause in CALLS])
def test_an_entry_refuses_operands_that_do_not_fit_together(recording, call, cause):
    with refused(cause):
        call()


def test_an_algorithm_that_a_layer_lacks_is_refused():
    table = {"algorithm layer": "cublas"}
    with mock.patch.object(tiles, "measured", lambda: table), refused("names 'cublas' for layer, not one of split"):
        launching.run_fastest("layer", "split", {"split": lambda: None})


def test_a_table_in_other_names_is_refused(tmp_path):
    (path := tmp_path / "tiles.json").write_text(json.dumps({"algorithm 8x16>96 k1s1 lazy sums": "whole"}))
    with pytest.raises(OcularshardsError, match=r"tiles\.json is not a table of tile sizes"):
        tiles.read_table(path)
    assert tiles.read_table(tiles.HOPPER_TABLE) == json.loads(tiles.HOPPER_TABLE.read_text())
