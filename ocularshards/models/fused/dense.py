"""Convolutions over all channels, as matrix products: M output pixels, N output channels, K values in a patch."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from ocularshards.models.fused import elementwise, tiles
from ocularshards.models.fused.maps import (
    Gradient,
    Map,
    activated,
    add_tile,
    hand_back,
    load_gradient,
    new_totals,
    publish_totals,
    within,
)


@triton.jit
def _patches(
    x, affine, rows, rows_ok, ks, ks_ok, CAP: tl.constexpr,
    H: tl.constexpr, OH: tl.constexpr, C: tl.constexpr, SIZE: tl.constexpr, STRIDE: tl.constexpr, PAD: tl.constexpr,
):  # fmt: skip
    """A tile of the input's patches: as stored, and what that stands for."""
    ok = rows_ok & ks_ok
    if SIZE == 1 and STRIDE == 1:
        at = rows * C + ks
    else:
        top, left = rows // OH % OH * STRIDE - PAD, rows % OH * STRIDE - PAD
        down, across = ks // (SIZE * C), ks // C % SIZE
        at = ((rows // (OH * OH) * H + top) * H + left) * C + (down * ((H - SIZE) * C) + ks)
        if PAD > 0:
            ok &= (top + down >= 0) & (top + down < H) & (left + across >= 0) & (left + across < H)
    values = tl.load(x + at, ok, 0.0)
    z = values
    if affine is not None:
        tl.static_assert(SIZE == 1)
        z = tl.where(rows_ok, activated(values, affine, ks, ks_ok, C, CAP), 0.0)
    return values, z


@triton.jit
def dense_forward(
    x, affine, w, y, moments, CAP: tl.constexpr, PITCH: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
    H: tl.constexpr, OH: tl.constexpr, C: tl.constexpr, SIZE: tl.constexpr, STRIDE: tl.constexpr, PAD: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, WHOLE: tl.constexpr,
):  # fmt: skip
    K: tl.constexpr = SIZE * SIZE * C
    ns = tl.program_id(0) * BN + tl.arange(0, BN)[None, :]
    ns_ok = within(ns, N, BN)
    total, squares = new_totals(BM, BN, WHOLE)
    for first in range(tl.program_id(1) * BM, M, tl.num_programs(1) * BM):
        rows = first + tl.arange(0, BM)[:, None]
        rows_ok = within(rows, M, BM)
        out = tl.zeros((BM, BN), tl.float32)
        for k in range(0, K, BK):
            ks, weight_ks = k + tl.arange(0, BK)[None, :], k + tl.arange(0, BK)[:, None]
            _, z = _patches(x, affine, rows, rows_ok, ks, within(ks, K, BK), CAP, H, OH, C, SIZE, STRIDE, PAD)
            weights = tl.load(w + ns * K + weight_ks, ns_ok & within(weight_ks, K, BK), 0.0)
            out = tl.dot(z.to(weights.dtype), weights, out, input_precision="ieee")
        rounded = out.to(y.dtype.element_ty)
        tl.store(y + rows * PITCH + ns, rounded, rows_ok & ns_ok)
        # The statistics are those of the stored values: in a nearly constant channel, rounding is all the variance.
        out = rounded.to(tl.float32)
        total, squares = add_tile(total, out), add_tile(squares, out * out)
    publish_totals(moments, total, squares, ns, ns_ok, N)


@triton.jit
def dense_inputs(
    g, y, terms, w, x, affine, skip, sums, raw, dx, CAP: tl.constexpr, PITCH: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, C: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, WHOLE: tl.constexpr,
):  # fmt: skip
    """The input's gradient of a 1×1 convolution."""
    ks = tl.program_id(0) * BK + tl.arange(0, BK)[None, :]
    ks_ok = within(ks, C, BK)
    total, product = new_totals(BM, BK, WHOLE)
    for first in range(tl.program_id(1) * BM, M, tl.num_programs(1) * BM):
        rows = first + tl.arange(0, BM)[:, None]
        rows_ok = within(rows, M, BM)
        at, ok = rows * C + ks, rows_ok & ks_ok
        values = tl.load(x + at, ok, 0.0)
        gradient = tl.zeros((BM, BK), tl.float32)
        for n in range(0, N, BN):
            ns, weight_ns = n + tl.arange(0, BN)[None, :], n + tl.arange(0, BN)[:, None]
            dy = load_gradient(g, y, terms, rows, rows_ok, ns, within(ns, N, BN), N, PITCH)
            weights = tl.load(w + weight_ns * C + ks, within(weight_ns, N, BN) & ks_ok, 0.0)
            gradient = tl.dot(dy, weights, gradient, input_precision="ieee")
        z = activated(values, affine, ks, ks_ok, C, CAP)
        gradient, weighted = hand_back(dx, gradient, values, z, skip, sums, raw, at, ok, CAP)
        total, product = add_tile(total, gradient), add_tile(product, weighted)
    if sums is not None:
        publish_totals(sums, total, product, ks, ks_ok, C)


@triton.jit
def dense_weights(
    g, y, terms, w, x, affine, skip, sums, raw, dx, dw, CAP: tl.constexpr, PITCH: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr,
    H: tl.constexpr, OH: tl.constexpr, C: tl.constexpr, SIZE: tl.constexpr, STRIDE: tl.constexpr, PAD: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, WHOLE: tl.constexpr,
):  # fmt: skip
    """The weights' gradient. Where one tile spans N, the same loads give a 1×1 convolution's `dx` too."""
    K: tl.constexpr = SIZE * SIZE * C
    K_TILES: tl.constexpr = (K + BK - 1) // BK
    ks = tl.program_id(0) % K_TILES * BK + tl.arange(0, BK)[None, :]
    n = tl.program_id(0) // K_TILES * BN
    ns, weight_ns = n + tl.arange(0, BN)[None, :], n + tl.arange(0, BN)[:, None]
    ks_ok = within(ks, K, BK)
    weights_at, weights_ok = weight_ns * K + ks, within(weight_ns, N, BN) & ks_ok
    if dx is not None:
        tl.static_assert(BN >= N)
        weights = tl.load(w + weights_at, weights_ok, 0.0)
    total, product = new_totals(BM, BK, WHOLE)
    out = tl.zeros((BN, BK), tl.float32)
    for first in range(tl.program_id(1) * BM, M, tl.num_programs(1) * BM):
        rows = first + tl.arange(0, BM)[:, None]
        rows_ok = within(rows, M, BM)
        dy = load_gradient(g, y, terms, rows, rows_ok, ns, within(ns, N, BN), N, PITCH)
        values, z = _patches(x, affine, rows, rows_ok, ks, ks_ok, CAP, H, OH, C, SIZE, STRIDE, PAD)
        out = tl.dot(tl.trans(dy), z.to(dy.dtype), out, input_precision="ieee")
        if dx is not None:
            gradient = tl.dot(dy, weights, input_precision="ieee")
            at, ok = rows * C + ks, rows_ok & ks_ok
            gradient, weighted = hand_back(dx, gradient, values, z, skip, sums, raw, at, ok, CAP)
            total, product = add_tile(total, gradient), add_tile(product, weighted)
    tl.atomic_add(dw + weights_at, out, weights_ok, sem="relaxed")
    if sums is not None:
        publish_totals(sums, total, product, ks, ks_ok, C)


class Layer:
    """A dense convolution of one input. `weights` are the layer's in the compute type, channels-last."""

    def __init__(self, conv: nn.Conv2d, weights: Tensor, source: Map, side: int):
        self._weights, self._source = weights, source
        images, height, _, channels = source.values.shape
        size, self._stride, self._pad = conv.kernel_size[0], conv.stride[0], int(conv.padding[0])
        self._pointwise = size == self._stride == 1
        self._m, self._n, self._k = images * side * side, conv.out_channels, size * size * channels
        self._sizes = {"M": self._m, "N": self._n, "C": channels}
        self._window = {"H": height, "OH": side, "SIZE": size, "STRIDE": self._stride, "PAD": self._pad}
        self._shape = (
            f"{height}x{channels}>{self._n} k{size}s{self._stride}{' lazy' if source.affine is not None else ''}"
        )

    def forward(self, y: Tensor, moments: Tensor) -> None:
        default = self._tiles(64, tiles.block(self._n, 128), tiles.block(self._k, 64))
        operands = {**self._source.operands(), **self._window, "y": y, "moments": moments, "PITCH": y.stride(2)}
        self._launch(dense_forward, "", default, self._n, 1, operands)

    def backward(
        self, gradient: Gradient, skip: Tensor | None, dw: Tensor, needs_dx: bool
    ) -> tuple[Tensor | None, Tensor]:
        """The gradients of the input, with `skip` added and its debts paid, and of the weights. `dw` comes zeroed."""
        if not needs_dx:
            self._weight_gradient(gradient, dw)
            return None, dw
        if not self._pointwise:
            return self._by_cudnn(gradient, skip)
        routes = {
            "apart": lambda: self._apart(gradient, skip, dw),
            "whole": lambda: self._apart(Gradient(elementwise.whole(gradient)), skip, dw),
            "cublas": lambda: self._by_cublas(gradient, skip),
        }
        if self._n <= 256:
            routes["together"] = lambda: self._together(gradient, skip, dw)
        return tiles.route(self._shape + self._variant(skip), "together" if self._n <= 128 else "apart", routes)

    def _together(self, gradient: Gradient, skip: Tensor | None, dw: Tensor) -> tuple[Tensor, Tensor]:
        dx, height = torch.empty_like(self._source.values), tiles.block(self._n, 256)
        operands = {**gradient.operands(), **self._input_operands(skip, dx), **self._window, "dw": dw}
        default = self._tiles(64, height, tiles.block(self._k, 64 if height <= 64 else 32))
        self._launch(dense_weights, " together" + self._variant(skip), default, self._n, self._k, operands)
        return dx, dw

    def _apart(self, gradient: Gradient, skip: Tensor | None, dw: Tensor) -> tuple[Tensor, Tensor]:
        self._weight_gradient(gradient, dw)
        return self._input_gradient(gradient, skip), dw

    def _by_cublas(self, gradient: Gradient, skip: Tensor | None) -> tuple[Tensor, Tensor]:
        dy = elementwise.whole(gradient)
        dw = dy.view(-1, self._n).T @ self._settled().view(-1, self._k)
        return self._input_gradient(Gradient(dy), skip), dw.float().as_strided(
            self._weights.shape, self._weights.stride()
        )

    def _by_cudnn(self, gradient: Gradient, skip: Tensor | None) -> tuple[Tensor, Tensor]:
        dy, x = (tensor.permute(0, 3, 1, 2) for tensor in (elementwise.whole(gradient), self._settled()))
        dx, dw, _ = torch.ops.aten.convolution_backward(
            dy,
            x,
            self._weights,
            None,
            [self._stride] * 2,
            [self._pad] * 2,
            [1, 1],
            False,
            [0, 0],
            1,
            [True, True, False],
        )
        dw = torch.empty_like(self._weights, dtype=torch.float32).copy_(dw)
        return elementwise.pay(self._source, dx.permute(0, 2, 3, 1).contiguous(), skip), dw

    def _settled(self) -> Tensor:
        return self._source.values if self._source.affine is None else elementwise.settle(self._source)

    def _input_gradient(self, gradient: Gradient, skip: Tensor | None) -> Tensor:
        dx = torch.empty_like(self._source.values)
        variant = self._variant(skip) + (" whole" if gradient.terms is None else "")
        default = self._tiles(64, tiles.block(self._n, 64), tiles.block(self._k, 64))
        self._launch(dense_inputs, variant, default, 1, self._k, gradient.operands() | self._input_operands(skip, dx))
        return dx

    def _weight_gradient(self, gradient: Gradient, dw: Tensor) -> None:
        unused = dict.fromkeys(("skip", "sums", "raw", "dx"))
        operands = {**gradient.operands(), **self._source.operands(), **unused, **self._window, "dw": dw}
        default = self._tiles(64, tiles.block(self._n, 64), tiles.block(self._k, 64))
        self._launch(dense_weights, " whole" if gradient.terms is None else "", default, self._n, self._k, operands)

    def _input_operands(self, skip: Tensor | None, dx: Tensor) -> dict[str, Any]:
        return {**self._source.operands(), **self._source.debts(), "skip": skip, "dx": dx}

    def _variant(self, skip: Tensor | None) -> str:
        parts = {"skip": skip, **self._source.debts()}
        return "".join(f" {name}" for name, part in parts.items() if part is not None)

    @staticmethod
    def _tiles(m: int, n: int, k: int) -> tiles.Tiles:
        return {"BM": m, "BN": n, "BK": k, "WHOLE": 0, "WAVES": 4, "num_warps": 4, "num_stages": 2}

    def _launch(
        self, kernel: Any, variant: str, default: tiles.Tiles, n: int, k: int, operands: dict[str, Any]
    ) -> None:
        """Programs share out `n` output channels and `k` values of a patch, and loop over the rest."""

        def grid(sizes: tiles.Tiles) -> tuple[int, int]:
            return tiles.spread(self._m, triton.cdiv(n, sizes["BN"]) * triton.cdiv(k, sizes["BK"]), sizes)

        tiles.launch(kernel, self._shape + variant, grid, default, w=self._weights, **self._sizes, **operands)
