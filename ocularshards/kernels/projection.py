"""The end of ResNet's bottleneck, relu(norm(x·Wᵀ) + skip), without ever storing x·Wᵀ.

That product is four times as wide as x, and all that batch norm needs of it follows from x's mean m and covariance V:

    its mean is W·m, and its variance the diagonal of W·V·Wᵀ;
    its gradient is a·(g − mean g) + b·(x − m)·Wᵀ, with an a and a b for each output channel;
    so dW = a·(gᵀ·x − Σg·m) + b·M·W·V, and dx = g·(a·W) + x·(Wᵀ·b·W) + a constant that makes it sum to zero.

That halves the passes over the widest maps of the network.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from ocularshards.kernels import elementwise, norm
from ocularshards.kernels.dense import Product
from ocularshards.kernels.launching import launch
from ocularshards.kernels.maps import Gradient, Map, activated, add_columns, within
from ocularshards.kernels.products import add_product
from ocularshards.kernels.tiles import cdiv, power_of_two

_TILE = 32


@triton.jit
def _moments(
    w, gram, totals, spread, moments, count, N: tl.constexpr, K: tl.constexpr, B: tl.constexpr, EXACT: tl.constexpr
):
    """`spread` = M·W·V, and from it each output's Σy and Σ(y − mean)²."""
    ns, ks = tl.program_id(0) * B + tl.arange(0, B)[:, None], tl.program_id(1) * B + tl.arange(0, B)[None, :]
    ns_ok, ks_ok = within(ns, N, B), within(ks, K, B)
    total = tl.load(totals + ks, ks_ok, 0.0)
    out = tl.zeros((B, B), tl.float32)
    for j in range(0, K, B):
        across, down = j + tl.arange(0, B)[None, :], j + tl.arange(0, B)[:, None]
        down_ok = within(down, K, B)
        centred = tl.load(gram + down * K + ks, down_ok & ks_ok, 0.0) - tl.load(totals + down, down_ok, 0.0) * (
            total / count
        )
        weights = tl.load(w + ns * K + across, ns_ok & within(across, K, B), 0.0).to(tl.float32)
        out = tl.dot(weights, centred, out, input_precision="ieee" if EXACT else "tf32x3")
    tl.store(spread + ns * K + ks, out, ns_ok & ks_ok)
    weights = tl.load(w + ns * K + ks, ns_ok & ks_ok, 0.0).to(tl.float32)
    tl.atomic_add(moments + ns, tl.sum(weights * total, 1, keep_dims=True), ns_ok, sem="relaxed")
    tl.atomic_add(moments + N + ns, tl.sum(weights * out, 1, keep_dims=True), ns_ok, sem="relaxed")


@triton.jit
def project_forward(
    x, w, affine, skip, skip_affine, out, M: tl.constexpr, N: tl.constexpr, C: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, WHOLE: tl.constexpr,
):  # fmt: skip
    """WHOLE loads the skip branch before the product rather than after it."""
    ns = tl.program_id(0) * BN + tl.arange(0, BN)[None, :]
    ns_ok = within(ns, N, BN)
    for first in range(tl.program_id(1) * BM, M, tl.num_programs(1) * BM):
        rows = first + tl.arange(0, BM)[:, None]
        rows_ok = within(rows, M, BM)
        at, ok = rows * N + ns, rows_ok & ns_ok
        if WHOLE:
            added = tl.load(skip + at, ok)
        y = add_product(tl.zeros((BM, BN), tl.float32), x, w, rows, rows_ok, ns, ns_ok, C, 1, C, BK)
        if not WHOLE:
            added = tl.load(skip + at, ok)
        z = activated(y, affine, ns, ns_ok, N, 0) + activated(added, skip_affine, ns, ns_ok, N, 0)
        tl.store(out + at, tl.maximum(z, 0.0), ok)


@triton.jit
def _channel(
    dw,
    w,
    spread,
    totals,
    sums,
    affine,
    by_a,
    by_b,
    dgamma,
    dbeta,
    count,
    N: tl.constexpr,
    K: tl.constexpr,
    B: tl.constexpr,
):
    """For one output channel: its row of dW from that of gᵀ·x, its norm's gradients, and its weights times a and b."""
    n, ks = tl.program_id(0), tl.arange(0, B)
    at, ok = n * K + ks, ks < K
    total, a, inverse = tl.load(sums + n), tl.load(affine + n), tl.load(affine + 3 * N + n)
    weights = tl.load(w + at, ok, 0.0).to(tl.float32)
    centred = tl.load(dw + at, ok, 0.0) - total / count * tl.load(totals + ks, ok, 0.0)
    slope = tl.sum(weights * centred) * inverse
    b = -a * inverse * slope / count
    tl.store(dw + at, a * centred + b * tl.load(spread + at, ok, 0.0), ok)
    tl.store(by_a + at, a * weights, ok)
    tl.store(by_b + at, b * weights, ok)
    tl.store(dgamma + n, slope)
    tl.store(dbeta + n, total)


@triton.jit
def _offset(by_a, square, sums, totals, offset, count, N: tl.constexpr, K: tl.constexpr, B: tl.constexpr):
    """From the matrices as they are rounded, so that dx sums to zero exactly."""
    ns, ks = tl.program_id(0) * B + tl.arange(0, B)[:, None], tl.program_id(1) * B + tl.arange(0, B)[None, :]
    ks_ok = ks < K
    tile = tl.load(by_a + ns * K + ks, (ns < N) & ks_ok, 0.0).to(tl.float32) * tl.load(sums + ns, ns < N, 0.0)
    tile += tl.load(square + ns * K + ks, (ns < K) & ks_ok, 0.0).to(tl.float32) * tl.load(totals + ns, ns < K, 0.0)
    add_columns(offset + ks, -tile / count, ks_ok)


class Projection:
    """`weights` are N × K, with N at least K. `zeros` gives zeroed accumulators."""

    def __init__(self, weights: Tensor, batch_norm: nn.BatchNorm2d, source: Map, zeros: Callable[[int], Tensor]):
        n, k = weights.shape
        self._w, self._norm, self._source = weights, batch_norm, source
        self._totals, self._offset, self._moments = zeros(k), zeros(k), zeros(2 * n)
        self._gram, self._dw, self.sums = zeros(k * k), zeros(n * k), zeros(2 * n)
        self._affine, self._spread = self._dw.new_empty(4, n), self._dw.new_empty(n, k)
        self._count, self._grid = source.values.shape[:3].numel(), (cdiv(n, _TILE), cdiv(k, _TILE))

    def _product(self, weights: Tensor, source: Map) -> Product:
        return Product(weights.view(-1, 1, 1, weights.shape[1]), source, source.values.shape[1])

    def forward(self, skip: Map) -> Tensor:
        w, (n, k) = self._w, self._w.shape
        self._x = x = elementwise.settle(self._source, totals=self._totals)
        self._product(w[:k], Map(x)).weight_gradient(Gradient(x), self._gram)
        launch(
            _moments, self._grid, w=w, gram=self._gram, totals=self._totals, spread=self._spread, moments=self._moments,
            count=float(self._count), N=n, K=k, B=_TILE, EXACT=w.dtype == torch.float32,
        )  # fmt: skip
        norm.forward(self._norm, self._moments, self._count, self._affine, centred=True)
        out = x.new_empty(*x.shape[:3], n)
        operands = {"x": x, "affine": self._affine, "skip": skip.values, "skip_affine": skip.affine, "out": out}
        self._product(w, Map(x)).launch(project_forward, "", (128, 64), n, 1, operands)
        return out

    def backward(self, g: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The gradients of the input, with its debts paid, of the weights, and of the norm's weight and bias."""
        w, (n, k), count = self._w, self._w.shape, float(self._count)
        self._product(w, Map(self._x)).weight_gradient(Gradient(g), self._dw)
        by_a, by_b = torch.empty_like(w), torch.empty_like(w)
        dgamma, dbeta = self._dw.new_empty(n), self._dw.new_empty(n)
        common = {"by_a": by_a, "sums": self.sums, "totals": self._totals, "count": count, "N": n, "K": k}
        launch(
            _channel, (n,), **common, dw=self._dw, w=w, spread=self._spread, affine=self._affine, by_b=by_b,
            dgamma=dgamma, dbeta=dbeta, B=power_of_two(k), num_warps=2,
        )  # fmt: skip
        square = w.T @ by_b
        launch(_offset, self._grid, **common, square=square, offset=self._offset, B=_TILE)
        extra = {"settled": self._x, "square": square, "offset": self._offset}
        return self._product(by_a, self._source).input_gradient(Gradient(g), None, **extra), self._dw, dgamma, dbeta
