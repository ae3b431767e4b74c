"""The end of ResNet's bottleneck, relu(norm(x·Wᵀ) + skip), without ever storing x·Wᵀ.

That product is four times as wide as x, and all that batch norm needs of it follows from x's mean m and covariance V:

    its mean is W·m, and its variance the diagonal of W·V·Wᵀ;
    its gradient is a·(g − mean g) + b·(x − m)·Wᵀ, with an a and a b for each output channel;
    so dW = a·(gᵀ·x − Σg·m) + b·M·W·V, and dx = g·(a·W) + x·(Wᵀ·b·W) + a constant that makes it sum to zero.

That halves the passes over the widest maps of the network. Here x is the materialized input, M × K, and W is N × K.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from ocularshards.kernels import elementwise, norm
from ocularshards.kernels.checks import check_conv, check_skip, check_tensor, require
from ocularshards.kernels.gemm import ImplicitGemm, add_matmul
from ocularshards.kernels.launching import launch
from ocularshards.kernels.lazy import LazyGradient, LazyMap
from ocularshards.kernels.tile_ops import atomic_add_columns, in_bounds, normalize, wait_for_inputs
from ocularshards.kernels.tiles import cdiv, next_power_of_2

_BLOCK = 32


@triton.jit
def projection_moments(
    w, gram, x_sums, w_cov, moments, count, N: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr, EXACT: tl.constexpr
):
    """Compute w_cov = M·W·V = W·(xᵀ·x − Σxᵀ·Σx/M), each output's Σy = W·Σx, and Σ(y − mean)² = diag(w_cov·Wᵀ).

    w: N × K.
    gram: K × K, xᵀ·x, and x_sums: K, Σx. `count` is M.
    w_cov: N × K, written for the backward pass.
    moments: 2 × N. The two sums are added to it.

    It saves computing y for its statistics. EXACT multiplies in float32 rather than in three TF32 products.
    """
    wait_for_inputs()
    ns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    ks = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    ns_ok = in_bounds(ns, N, BLOCK)
    ks_ok = in_bounds(ks, K, BLOCK)
    sum_x = tl.load(x_sums + ks, ks_ok, 0.0)
    out = tl.zeros((BLOCK, BLOCK), tl.float32)
    for j in range(0, K, BLOCK):
        across = j + tl.arange(0, BLOCK)[None, :]
        down = j + tl.arange(0, BLOCK)[:, None]
        down_ok = in_bounds(down, K, BLOCK)
        products = tl.load(gram + down * K + ks, down_ok & ks_ok, 0.0)
        centred = products - tl.load(x_sums + down, down_ok, 0.0) * (sum_x / count)
        weights = tl.load(w + ns * K + across, ns_ok & in_bounds(across, K, BLOCK), 0.0).to(tl.float32)
        out = tl.dot(weights, centred, out, input_precision="ieee" if EXACT else "tf32x3")
    tl.store(w_cov + ns * K + ks, out, ns_ok & ks_ok)
    weights = tl.load(w + ns * K + ks, ns_ok & ks_ok, 0.0).to(tl.float32)
    tl.atomic_add(moments + ns, tl.sum(weights * sum_x, 1, keep_dims=True), ns_ok, sem="relaxed")
    tl.atomic_add(moments + N + ns, tl.sum(weights * out, 1, keep_dims=True), ns_ok, sem="relaxed")


@triton.jit
def projection_forward(
    x, w, affine, skip, skip_affine, out, M: tl.constexpr, N: tl.constexpr, C: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PREFETCH_SKIP: tl.constexpr,
):  # fmt: skip
    """Compute out = relu((x·Wᵀ)·scale + shift + skip), where the skip branch may have a scale and shift of its own.

    x: M × C, and w: N × C.
    affine, skip_affine: 4 × N. The second is optional.
    skip, out: M × N.

    It saves storing x·Wᵀ and reading it back. PREFETCH_SKIP loads the skip branch before the product, not after it.
    """
    wait_for_inputs()
    ns = tl.program_id(0) * BN + tl.arange(0, BN)[None, :]
    ns_ok = in_bounds(ns, N, BN)
    for first in range(tl.program_id(1) * BM, M, tl.num_programs(1) * BM):
        rows = first + tl.arange(0, BM)[:, None]
        rows_ok = in_bounds(rows, M, BM)
        at = rows * N + ns
        ok = rows_ok & ns_ok
        if PREFETCH_SKIP:
            added = tl.load(skip + at, ok)
        y = add_matmul(tl.zeros((BM, BN), tl.float32), x, w, rows, rows_ok, ns, ns_ok, C, 1, C, BK)
        if not PREFETCH_SKIP:
            added = tl.load(skip + at, ok)
        z = normalize(y, affine, ns, ns_ok, N, 0) + normalize(added, skip_affine, ns, ns_ok, N, 0)
        tl.store(out + at, tl.maximum(z, 0.0), ok)


@triton.jit
def projection_weight_grad(
    dw, w, w_cov, x_sums, grad_sums, affine, a_w, b_w, dgamma, dbeta, count,
    N: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Compute dW = a·G + b·w_cov, dgamma = r·diag(W·Gᵀ) and dbeta = Σg, where G = gᵀ·x − Σg·m.

    dw: N × K. It holds gᵀ·x, and is overwritten with dW.
    w, w_cov: N × K, x_sums: K, and affine: 4 × N, from the forward pass.
    grad_sums: 2 × N, of which only Σg is read.
    a_w, b_w: N × K in the compute type, written with a·W and b·W.
    dgamma, dbeta: N, written.

    It saves the Σg·y of batch norm's backward pass, which would need y. A program takes one output channel.
    """
    wait_for_inputs()
    n = tl.program_id(0)
    ks = tl.arange(0, BLOCK)
    at = n * K + ks
    ok = ks < K
    sum_g = tl.load(grad_sums + n)
    a = tl.load(affine + n)
    rstd = tl.load(affine + 3 * N + n)
    weights = tl.load(w + at, ok, 0.0).to(tl.float32)
    centred = tl.load(dw + at, ok, 0.0) - sum_g / count * tl.load(x_sums + ks, ok, 0.0)
    gamma_grad = tl.sum(weights * centred) * rstd
    b = -a * rstd * gamma_grad / count
    tl.store(dw + at, a * centred + b * tl.load(w_cov + at, ok, 0.0), ok)
    tl.store(a_w + at, a * weights, ok)
    tl.store(b_w + at, b * weights, ok)
    tl.store(dgamma + n, gamma_grad)
    tl.store(dbeta + n, sum_g)


@triton.jit
def projection_bias(a_w, wt_b_w, grad_sums, x_sums, bias, count, N: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr):
    """Compute bias += −(Σg·(a·W) + Σx·(Wᵀ·b·W))/M, the constant in dx.

    a_w: N × K, and wt_b_w: K × K, in the compute type. N is at least K.
    grad_sums: 2 × N, of which only Σg is read.
    x_sums, bias: K.

    It saves a pass to centre dx. It uses the matrices as they are rounded, so that dx sums to zero exactly.
    """
    wait_for_inputs()
    ns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    ks = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    ks_ok = ks < K
    tile = tl.load(a_w + ns * K + ks, (ns < N) & ks_ok, 0.0).to(tl.float32) * tl.load(grad_sums + ns, ns < N, 0.0)
    tile += tl.load(wt_b_w + ns * K + ks, (ns < K) & ks_ok, 0.0).to(tl.float32) * tl.load(x_sums + ns, ns < K, 0.0)
    atomic_add_columns(bias + ks, -tile / count, ks_ok)


class Projection:
    """The end of a bottleneck, for one input. `backward` follows `forward`.

    Args:
        conv: A 1×1 convolution with a stride of 1 and more outputs than inputs.
        weights: Its weights in the compute type, N × 1 × 1 × K.
        batch_norm: The norm after it.
        source: The input.
        zeros: Gives so many float32 zeros, to accumulate in.

    Attributes:
        grad_sums: 2 × N, for the output's reader to add to.
    """

    def __init__(
        self,
        conv: nn.Conv2d,
        weights: Tensor,
        batch_norm: nn.BatchNorm2d,
        source: LazyMap,
        zeros: Callable[[int], Tensor],
    ):
        if not source.checked:
            _check_layers(conv, weights, batch_norm, source)
        self._w, self._norm, self._source = weights.flatten(1), batch_norm, source
        n, k = self._w.shape
        self._x_sums = zeros(k)
        self._bias = zeros(k)
        self._moments = zeros(2 * n)
        self._gram = zeros(k * k)
        self._dw = zeros(n * k)
        self.grad_sums = zeros(2 * n).view(2, n)
        self._affine = self._dw.new_empty(4, n)
        self._w_cov = self._dw.new_empty(n, k)
        self._count = source.values.shape[:3].numel()
        self._grid = (cdiv(n, _BLOCK), cdiv(k, _BLOCK))

    def forward(self, skip: LazyMap) -> Tensor:
        """Return the block's output, after its ReLU.

        `skip` has the output's shape, and no activation still to apply.
        """
        w, source = self._w, self._source
        n, k = w.shape
        if not source.checked:
            check_skip(skip, (*source.values.shape[:3], n), w)
        x = elementwise.materialize(source, channel_sums=self._x_sums)
        self._x = LazyMap(x, checked=source.checked)
        # xᵀ·x is the weights' gradient of a K × K convolution whose dy is x. The weights only give the shape.
        _pointwise(w[:k], self._x).weight_gradient(LazyGradient(x), self._gram)
        launch(
            projection_moments, self._grid, w=w, gram=self._gram, x_sums=self._x_sums, w_cov=self._w_cov,
            moments=self._moments, count=float(self._count), N=n, K=k, BLOCK=_BLOCK, EXACT=w.dtype == torch.float32,
        )  # fmt: skip
        norm.forward(self._norm, self._moments, self._count, self._affine, centred=True, checked=source.checked)
        self._gemm = _pointwise(w, self._x)
        out = x.new_empty(self._gemm.output_shape)
        arguments = {"x": x, "affine": self._affine, "skip": skip.values, "skip_affine": skip.affine, "out": out}
        default = self._gemm.default_tiles(max_bn=128, switch="PREFETCH_SKIP")
        self._gemm.launch(projection_forward, "", arguments, default, split_n=True)
        return out

    def backward(self, g: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the gradients of the input, of the weights (flat), and of the norm's weight and bias.

        `g` is the output's gradient, which its reader has masked and added to `grad_sums`. This does the same for the
        input's.
        """
        w, dw = self._w, self._dw
        n, k = w.shape
        self._gemm.weight_gradient(LazyGradient(g), dw)
        a_w, b_w = torch.empty_like(w), torch.empty_like(w)
        dgamma, dbeta = dw.new_empty(n), dw.new_empty(n)
        sums = {"grad_sums": self.grad_sums, "x_sums": self._x_sums, "count": float(self._count)}
        launch(
            projection_weight_grad, (n,), dw=dw, w=w, w_cov=self._w_cov, affine=self._affine, a_w=a_w, b_w=b_w,
            dgamma=dgamma, dbeta=dbeta, **sums, N=n, K=k, BLOCK=next_power_of_2(k), num_warps=2,
        )  # fmt: skip
        wt_b_w = w.T @ b_w
        launch(projection_bias, self._grid, a_w=a_w, wt_b_w=wt_b_w, bias=self._bias, **sums, N=n, K=k, BLOCK=_BLOCK)
        other_terms = {"z_stored": self._x.values, "z_weights": wt_b_w, "bias": self._bias}
        dx = _pointwise(a_w, self._source).input_gradient(LazyGradient(g), None, other_terms)
        return dx, dw, dgamma, dbeta


def _pointwise(matrix: Tensor, source: LazyMap) -> ImplicitGemm:
    """Return the 1×1 convolution of `source` by an N × K `matrix`."""
    return ImplicitGemm(matrix.view(-1, 1, 1, matrix.shape[1]), source, source.values.shape[1])


def _check_layers(conv: nn.Conv2d, weights: Tensor, batch_norm: nn.BatchNorm2d, source: LazyMap) -> None:
    check_conv(conv, source)
    pointwise = (conv.kernel_size, conv.stride, conv.padding, conv.groups) == ((1, 1), (1, 1), (0, 0), 1)
    require(pointwise, "a bottleneck to end in a 1×1 convolution without stride, padding or groups", conv)
    require(conv.out_channels > conv.in_channels, "a bottleneck to end in more channels than it has inside", conv)
    check_tensor("the weights", weights, (conv.out_channels, 1, 1, conv.in_channels), source.values)
    norm.check_layer(batch_norm, conv.out_channels, source.values.shape[:3].numel(), weights)
