"""Each fused kernel against plain PyTorch in float64."""

import copy

import kernel_cases
import pytest
import torch
from kernel_targets import interpreted, on_each_target, stop_worker, tuned
from torch import nn
from torch.nn import functional

from ocularshards.kernels import elementwise, norm, projection
from ocularshards.kernels.dense import DenseConv, StemConv
from ocularshards.kernels.depthwise import DepthwiseConv
from ocularshards.kernels.gemm import ImplicitGemm
from ocularshards.kernels.lazy import LINEAR, RELU, RELU6, LazyGradient, LazyMap
from ocularshards.kernels.pooling import MaxPool
from ocularshards.kernels.tiles import cdiv, next_power_of_2

PIXELS = (0, 1, 2)
CAPS = {"linear": LINEAR, "relu": RELU, "relu6": RELU6}
ACTIVATIONS = {LINEAR: torch.clone, RELU: functional.relu, RELU6: functional.relu6}
# Tiles so small that every loop turns and every grid has several programs, with the tunable flags on.
SMALL = {"BM": 16, "BN": 16, "BK": 16, "BC": 16, "ROWS": 2, "WAVES": 2, "DEFER_SUM": 1, "PREFETCH_SKIP": 1}


@pytest.fixture(scope="module", autouse=True)
def _interpreter():
    yield
    stop_worker()


def random_map(target, shape, kind):
    """`shape` is images, side and channels. Scales have both signs, and values lie on both sides of ReLU6's cap.

    The kinds are a convolution's output with one of CAPS, a "plain" tensor, a "residual" sum, and a bottleneck's
    "rectified" output.
    """
    images, side, channels = shape
    values = target.randn(images, side, side, channels)
    if kind == "plain":
        return LazyMap(values)
    grad_sums = target.zeros(2, channels)
    if kind == "residual":
        return LazyMap(values, grad_sums=grad_sums, raw=target.randn(*values.shape))
    if kind == "rectified":
        return LazyMap(values.relu(), cap=RELU, grad_sums=grad_sums)
    affine = 3 * target.randn(4, channels, dtype=torch.float32)
    return LazyMap(values, affine, CAPS[kind], grad_sums)


def exact(source):
    """The map before its activation, as a leaf, and after it."""
    before = source.values.double()
    if source.affine is not None:
        before = before * source.affine[0] + source.affine[1]
    before.requires_grad_()
    return before, ACTIVATIONS[source.cap](before)


def random_gradient(target, shape, *, lazy=True, pitched=False):
    """A gradient, and the dy that it stands for."""
    *pixels, channels = shape
    g, y = (target.randn(*pixels, channels + 8 * pitched)[..., -channels:] for _ in range(2))
    if not lazy:
        return LazyGradient(g), g.double()
    coefficients = target.randn(3, channels, dtype=torch.float32)
    a, b, c = coefficients.double()
    return LazyGradient(g, y, coefficients), a * g + b * y + c


def random_conv(target, *arguments, **options):
    """A layer whose weights the compute type holds exactly, those in that type, and a copy of it in float64."""
    conv = nn.Conv2d(*arguments, bias=False, **options).to(target.dtype).float()
    conv = conv.to(target.device, memory_format=torch.channels_last)
    weights = conv.weight.detach().to(target.dtype).permute(0, 2, 3, 1)
    return conv, weights, copy.deepcopy(conv).double()


def random_norm(target, channels):
    """A layer, and a copy of it in float64."""
    layer = nn.BatchNorm2d(channels, eps=1e-3, momentum=0.3).to(target.device)
    nn.init.normal_(layer.weight, 0.5, 2)
    nn.init.normal_(layer.bias)
    nn.init.normal_(layer.running_mean)
    nn.init.uniform_(layer.running_var, 0.5, 2)
    return layer, copy.deepcopy(layer).double()


def channels_last(layer, values):
    return layer(values.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def sums_of(first, second):
    """Σ first and Σ first·second, for each channel."""
    first, second = first.detach().double(), second.detach().double()
    return torch.stack([first.sum(PIXELS), (first * second).sum(PIXELS)])


def assert_input_gradient(target, source, found, expected):
    target.assert_close("dx", found, expected)
    if source.grad_sums is not None:
        y = source.values if source.raw is None else source.raw
        sum_g, sum_gy = sums_of(expected, y)
        target.assert_close("Σg", source.grad_sums[0], sum_g)
        target.assert_close("Σg·y", source.grad_sums[1], sum_gy)


def assert_conv_forward(target, layer, expected, *, pitched=False):
    """Check `layer.forward`, and that it leaves a wider map's other channels alone."""
    *pixels, channels = expected.shape
    wide = torch.full((*pixels, channels + 8 * pitched), 7, dtype=target.dtype, device=target.device)
    y, moments = wide[..., :channels], target.zeros(2 * channels)
    layer.forward(y, moments)
    target.assert_close("y", y, expected)
    sum_y, sum_squares = sums_of(y, y)
    target.assert_close("Σy", moments[:channels], sum_y)
    target.assert_close("Σy²", moments[channels:], sum_squares)
    assert (wide[..., channels:] == 7).all(), "it wrote beyond its channels"


def assert_running_statistics(target, layer, plain):
    target.assert_close("the running mean", layer.running_mean, plain.running_mean)
    target.assert_close("the running variance", layer.running_var, plain.running_var)
    assert layer.num_batches_tracked == 1, f"it counted {layer.num_batches_tracked} batches"


@pytest.mark.parametrize(("channels", "centred", "pitch"), [(5, False, 5), (128, True, 128), (131, False, 150)])
@on_each_target
def test_norm_statistics(target, channels, centred, pitch):
    y = 1 + target.randn(2, 3, 3, channels).double()
    layer, plain = random_norm(target, channels)
    deviations = y - y.mean(PIXELS) if centred else y
    moments = torch.cat([y.sum(PIXELS), deviations.square().sum(PIXELS)]).float()
    affine = target.zeros(4, pitch)[:, :channels]
    norm.forward(layer, moments, 18, affine, centred=centred)
    target.assert_close("the output", y * affine[0] + affine[1], channels_last(plain, y))
    target.assert_close("the mean", affine[2], y.mean(PIXELS))
    target.assert_close("r", affine[3], (y.var(PIXELS, correction=0) + layer.eps).rsqrt())
    assert_running_statistics(target, layer, plain)


@pytest.mark.parametrize(("channels", "pitch"), [(5, 5), (128, 128), (131, 150)])
@on_each_target
def test_norm_coefficients(target, channels, pitch):
    y = (1 + target.randn(2, 3, 3, channels).double()).requires_grad_()
    g = target.randn(*y.shape).double()
    _, plain = random_norm(target, channels)
    channels_last(plain, y).backward(g)
    affine, grad_sums = target.zeros(4, pitch)[:, :channels], target.zeros(2, pitch)[:, :channels]
    with torch.no_grad():
        affine[3] = (y.var(PIXELS, correction=0) + plain.eps).rsqrt()
        affine[0], affine[2] = plain.weight * affine[3], y.mean(PIXELS)
    (a, b, c), dgamma, dbeta = norm.backward(grad_sums.copy_(sums_of(g, y)), affine, 18)
    target.assert_close("dy", a * g + b * y + c, y.grad)
    target.assert_close("dgamma", dgamma, plain.weight.grad)
    target.assert_close("dbeta", dbeta, plain.bias.grad)


@pytest.mark.parametrize(
    ("shape", "kind", "skip_kind", "sizes"),
    [
        ((2, 4, 16), "relu", None, {}),
        ((3, 5, 19), "relu6", None, SMALL),
        ((1, 7, 130), "linear", "linear", {}),
        ((2, 1, 3), "linear", "plain", {}),
    ],
)
@on_each_target
def test_materialize_forward(target, shape, kind, skip_kind, sizes):
    source = random_map(target, shape, kind)
    skip = random_map(target, shape, skip_kind) if skip_kind else None
    channel_sums = target.zeros(shape[2])
    with tuned(**sizes):
        out = elementwise.materialize(source, skip, channel_sums)
    target.assert_close("out", out, exact(source)[1] + (exact(skip)[1] if skip else 0))
    target.assert_close("the sums", channel_sums, out.double().sum(PIXELS))


@pytest.mark.parametrize(
    ("shape", "kind", "averaged", "with_skip", "sizes"),
    [
        ((2, 4, 16), "relu", False, False, {}),
        ((3, 5, 19), "relu6", False, True, SMALL),
        ((1, 7, 130), "linear", False, False, {}),
        ((2, 3, 7), "residual", False, True, {}),
        ((2, 3, 7), "plain", False, False, {}),
        ((3, 3, 21), "rectified", True, False, SMALL),
        ((3, 1, 21), "linear", True, False, {}),
    ],
)
@on_each_target
def test_materialize_backward(target, shape, kind, averaged, with_skip, sizes):
    source = random_map(target, shape, kind)
    before, z = exact(source)
    out = z.mean((1, 2)) if averaged else z
    dz = target.randn(*out.shape)
    dskip = target.randn(*z.shape) if with_skip else None
    ((out * dz).sum() + ((z * dskip).sum() if with_skip else 0)).backward()
    with tuned(**sizes):
        assert_input_gradient(target, source, elementwise.accumulate_norm_grads(source, dz, dskip), before.grad)


@pytest.mark.parametrize(
    ("shape", "pitched", "sizes"),
    [((2, 4, 4, 16), False, {}), ((3, 5, 5, 19), True, SMALL), ((1, 7, 7, 130), True, {})],
)
@on_each_target
def test_materialize_dy(target, shape, pitched, sizes):
    gradient, dy = random_gradient(target, shape, pitched=pitched)
    with tuned(**sizes):
        target.assert_close("dy", elementwise.materialize_gradient(gradient), dy)


@pytest.mark.parametrize(("shape", "kind"), [((2, 8, 128), "relu"), ((3, 7, 131), "relu6"), ((2, 1, 5), "rectified")])
@on_each_target
def test_average_forward(target, shape, kind):
    source = random_map(target, shape, kind)
    target.assert_close("the average", elementwise.average(source), exact(source)[1].mean((1, 2)))


POOLS = pytest.mark.parametrize(
    ("shape", "padding", "ceil_mode"),
    [
        ((2, 7, 64), 1, False),
        ((1, 6, 70), 1, False),
        ((2, 6, 5), 0, True),
        ((2, 6, 5), 0, False),
        ((1, 4, 9), 1, True),
        ((3, 2, 9), 0, True),
    ],
)


@POOLS
@on_each_target
def test_pool_forward(target, shape, padding, ceil_mode):
    source, layer = random_map(target, shape, "relu"), nn.MaxPool2d(3, 2, padding, ceil_mode=ceil_mode)
    pooled = source.with_values(MaxPool(layer, source).forward())
    target.assert_close("out", exact(pooled)[1], channels_last(layer, exact(source)[1]))


@POOLS
@on_each_target
def test_pool_backward(target, shape, padding, ceil_mode):
    source, layer = random_map(target, shape, "linear"), nn.MaxPool2d(3, 2, padding, ceil_mode=ceil_mode)
    fused = MaxPool(layer, source)
    g = target.randn(*fused.forward().shape)
    before, z = exact(source)
    channels_last(layer, z).backward(g.double())
    target.assert_close("dx", fused.backward(g), before.grad)


# The input's shape and kind, then the outputs, the kernel's size, the stride and the padding.
CONVS = pytest.mark.parametrize(
    ("shape", "kind", "settings", "sizes"),
    [
        ((4, 4, 32), "relu", (64, 1, 1, 0), {}),
        ((3, 5, 19), "relu6", (21, 1, 1, 0), SMALL),
        ((2, 5, 70), "linear", (133, 1, 2, 0), {}),
        ((2, 5, 5), "plain", (18, 3, 1, 1), SMALL),
        ((2, 6, 9), "plain", (7, 3, 2, 1), {}),
        ((1, 8, 4), "plain", (7, 5, 3, 0), {}),
    ],
)


def conv_case(target, shape, kind, settings):
    """The launches of a convolution, and the plain layer, its input before and after the activation, and its output."""
    source = random_map(target, shape, kind)
    _, weights, plain = random_conv(target, shape[2], *settings)
    before, z = exact(source)
    y = channels_last(plain, z)
    return ImplicitGemm(weights, source, y.shape[1], *settings[2:]), plain, before, z, y


@CONVS
@on_each_target
def test_dense_forward(target, shape, kind, settings, sizes):
    gemm, *_, y = conv_case(target, shape, kind, settings)
    with tuned(**sizes):
        assert_conv_forward(target, gemm, y, pitched=bool(sizes))


@CONVS
@on_each_target
def test_dense_weight_grad(target, shape, kind, settings, sizes):
    gemm, plain, *_, y = conv_case(target, shape, kind, settings)
    gradient, dy = random_gradient(target, y.shape, lazy=kind != "linear", pitched=bool(sizes))
    y.backward(dy)
    dw = target.zeros(*gemm.weights.shape)
    with tuned(**sizes):
        gemm.weight_gradient(gradient, dw)
    target.assert_close("dw", dw, plain.weight.grad.permute(0, 2, 3, 1))


POINTWISE = pytest.mark.parametrize(
    ("shape", "kind", "outputs", "with_skip", "sizes"),
    [
        ((4, 4, 32), "relu", 64, False, {}),
        ((3, 5, 19), "relu6", 21, True, SMALL),
        ((2, 3, 70), "residual", 133, True, {}),
        ((2, 7, 5), "rectified", 3, False, {}),
        ((2, 3, 9), "plain", 17, False, {}),
    ],
)


def pointwise_case(target, shape, kind, outputs, with_skip, sizes):
    """The launches of a 1×1 convolution, the gradients that reach it, and those that it should give."""
    gemm, plain, before, z, y = conv_case(target, shape, kind, (outputs, 1, 1, 0))
    gradient, dy = random_gradient(target, y.shape, lazy=kind != "rectified", pitched=bool(sizes))
    dskip = target.randn(*z.shape) if with_skip else None
    ((y * dy).sum() + ((z * dskip).sum() if with_skip else 0)).backward()
    return gemm, gradient, dskip, before.grad, plain.weight.grad.permute(0, 2, 3, 1)


@POINTWISE
@on_each_target
def test_dense_input_grad(target, shape, kind, outputs, with_skip, sizes):
    gemm, gradient, dskip, dx, _ = pointwise_case(target, shape, kind, outputs, with_skip, sizes)
    with tuned(**sizes):
        assert_input_gradient(target, gemm.source, gemm.input_gradient(gradient, dskip), dx)


@POINTWISE
@on_each_target
def test_dense_weight_grad_with_the_inputs_gradient(target, shape, kind, outputs, with_skip, sizes):
    gemm, gradient, dskip, dx, dw = pointwise_case(target, shape, kind, outputs, with_skip, sizes)
    found = target.zeros(*dw.shape)
    with tuned(**sizes | {"BN": max(16, next_power_of_2(outputs))}):
        assert_input_gradient(target, gemm.source, gemm.both_gradients(gradient, dskip, found), dx)
    target.assert_close("dw", found, dw)


@pytest.mark.parametrize(
    ("kind", "settings", "algorithm"),
    [
        *(("rectified", (1, 1, 0), algorithm) for algorithm in kernel_cases.ALGORITHMS),
        ("relu", (1, 2, 0), None),
        ("relu", (3, 1, 1), None),
        ("relu6", (3, 2, 1), None),
    ],
)
@on_each_target
@pytest.mark.slow
def test_a_dense_layer_by_each_algorithm_and_by_cudnn(target, kind, settings, algorithm):
    source = random_map(target, (2, 5, 11), kind)
    conv, weights, plain = random_conv(target, 11, 18, *settings)
    before, z = exact(source)
    y = channels_last(plain, z)
    gradient, dy = random_gradient(target, y.shape)
    dskip, dw = target.randn(*z.shape), torch.zeros_like(conv.weight)
    ((y * dy).sum() + (z * dskip).sum()).backward()
    with tuned(algorithm):
        layer = DenseConv(conv, weights, source)
        assert_conv_forward(target, layer, y)
        assert_input_gradient(target, source, layer.backward(gradient, dskip, dw), before.grad)
    target.assert_close("dw", dw, plain.weight.grad)


@pytest.mark.parametrize(("side", "settings"), [(7, (3, 1, 0)), (6, (3, 2, 1)), (5, (7, 1, 3)), (5, (2, 1, 0))])
@on_each_target
def test_the_stem(target, side, settings):
    source = random_map(target, (2, side, 3), "plain")
    conv, weights, plain = random_conv(target, 3, 18, *settings)
    y = channels_last(plain, exact(source)[1])
    gradient, dy = random_gradient(target, y.shape)
    y.backward(dy)
    layer, dw = StemConv(conv, weights, LazyMap(source.values.float())), torch.zeros_like(conv.weight)
    assert_conv_forward(target, layer, y)
    layer.backward(gradient, None, dw)
    target.assert_close("dw", dw, plain.weight.grad)


DEPTHWISE = pytest.mark.parametrize(
    ("shape", "stride", "sizes"),
    [((4, 4, 32), 1, {}), ((2, 3, 19), 1, SMALL), ((4, 5, 7), 2, SMALL), ((2, 4, 35), 2, {}), ((3, 1, 5), 1, {})],
)


def depthwise_case(target, shape, stride):
    """The fused layer and its input, and the plain layer, its input before the activation, and its output."""
    source, channels = random_map(target, shape, "relu6"), shape[2]
    conv, _, plain = random_conv(target, channels, channels, 3, stride, 1, groups=channels)
    before, z = exact(source)
    return DepthwiseConv(conv, source, target.zeros), source, plain, before, channels_last(plain, z)


@DEPTHWISE
@on_each_target
def test_depthwise_forward(target, shape, stride, sizes):
    layer, *_, y = depthwise_case(target, shape, stride)
    with tuned(**sizes):
        assert_conv_forward(target, layer, y)


@DEPTHWISE
@on_each_target
def test_depthwise_backward(target, shape, stride, sizes):
    layer, source, plain, before, y = depthwise_case(target, shape, stride)
    gradient, dy = random_gradient(target, y.shape)
    y.backward(dy)
    dw = target.zeros(*plain.weight.shape)
    with tuned(**sizes):
        assert_input_gradient(target, source, layer.backward(gradient, None, dw), before.grad)
    target.assert_close("dw", dw, plain.weight.grad)


WIDENINGS = pytest.mark.parametrize(("k", "n"), [(32, 64), (5, 11), (35, 70)])


@WIDENINGS
@on_each_target
def test_projection_moments(target, k, n):
    x, w = 1 + target.randn(50, k).double(), target.randn(n, k)
    w_cov, moments = target.zeros(n, k), target.zeros(2, n)
    projection.projection_moments[cdiv(n, 32), cdiv(k, 32)](
        w, (x.T @ x).float(), x.sum(0).float(), w_cov, moments, 50.0, n, k, 32, target.dtype == torch.float32
    )
    y = x @ w.double().T
    target.assert_close("M·W·V", w_cov, 50 * w.double() @ x.T.cov(correction=0))
    target.assert_close("Σy", moments[0], y.sum(0))
    target.assert_close("Σ(y − mean)²", moments[1], 50 * y.var(0, correction=0))


@WIDENINGS
@on_each_target
def test_projection_weight_grad(target, k, n):
    x, g, w = 1 + target.randn(50, k).double(), target.randn(50, n).double(), target.randn(n, k)
    leaf, (_, plain) = w.double().requires_grad_(), random_norm(target, n)
    y = x @ leaf.T
    plain(y[:, :, None, None]).backward(g[:, :, None, None])
    with torch.no_grad():
        rstd = (y.var(0, correction=0) + plain.eps).rsqrt()
        a = plain.weight * rstd
        b = -a * rstd * plain.weight.grad / 50
        affine = torch.stack([a, plain.bias - y.mean(0) * a, y.mean(0), rstd]).float()
    dw, w_cov = (g.T @ x).float(), (50 * w.double() @ x.T.cov(correction=0)).float()
    a_w, b_w, dgamma, dbeta = torch.empty_like(w), torch.empty_like(w), target.zeros(n), target.zeros(n)
    x_sums, grad_sums = x.sum(0).float(), g.sum(0).float()
    projection.projection_weight_grad[(n,)](
        dw, w, w_cov, x_sums, grad_sums, affine, a_w, b_w, dgamma, dbeta, 50.0, n, k, next_power_of_2(k)
    )
    target.assert_close("dw", dw, leaf.grad)
    target.assert_close("dgamma", dgamma, plain.weight.grad)
    target.assert_close("dbeta", dbeta, plain.bias.grad)
    target.assert_close("a·W", a_w, a[:, None] * w)
    target.assert_close("b·W", b_w, b[:, None] * w)


@WIDENINGS
@on_each_target
def test_projection_bias(target, k, n):
    x, g = target.randn(50, k).double(), target.randn(50, n).double()
    a_w, wt_b_w, bias = target.randn(n, k), target.randn(k, k), target.zeros(k)
    projection.projection_bias[cdiv(n, 32), cdiv(k, 32)](
        a_w, wt_b_w, g.sum(0).float(), x.sum(0).float(), bias, 50.0, n, k, 32
    )
    target.assert_close("the bias", bias, -(g @ a_w.double() + x @ wt_b_w.double()).mean(0))


@pytest.mark.parametrize(
    ("shape", "outputs", "skip_kind", "sizes"),
    [((4, 4, 16), 32, "rectified", {}), ((3, 3, 19), 21, "linear", SMALL), ((2, 7, 5), 11, "plain", {})],
)
@on_each_target
def test_projection_forward_and_the_layers_gradients(target, shape, outputs, skip_kind, sizes):
    source = random_map(target, shape, "relu")
    skip = random_map(target, (*shape[:2], outputs), skip_kind)
    conv, weights, plain_conv = random_conv(target, shape[2], outputs, 1)
    batch_norm, plain_norm = random_norm(target, outputs)
    before, z = exact(source)
    y = channels_last(nn.Sequential(plain_conv, plain_norm), z)
    g = target.randn(*y.shape)
    y.backward(g.double())
    with tuned(**sizes):
        layer = projection.Projection(conv, weights, batch_norm, source, target.zeros)
        target.assert_close("out", layer.forward(skip), (y + exact(skip)[1]).relu())
        layer.grad_sums[0] = g.double().sum(PIXELS)
        dx, dw, dgamma, dbeta = layer.backward(g)
    assert_running_statistics(target, batch_norm, plain_norm)
    target.assert_close("dx", dx, before.grad)
    target.assert_close("the input's sums", source.grad_sums, sums_of(dx, source.values))
    target.assert_close("dw", dw, plain_conv.weight.grad.flatten())
    target.assert_close("dgamma", dgamma, plain_norm.weight.grad)
    target.assert_close("dbeta", dbeta, plain_norm.bias.grad)


@pytest.mark.parametrize(
    ("net", "algorithm"),
    [("squeezenet", "fused"), ("resnet50", "cublas"), pytest.param("mobilenetv2", "split", marks=pytest.mark.slow)],
)
def test_fused_networks_match_the_plain_ones_in_tritons_interpreter(net, algorithm):
    interpreted(kernel_cases.check_small, net, algorithm, "cpu")
