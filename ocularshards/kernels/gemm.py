"""Convolutions over all channels, as implicit matrix products.

With the input's patches as the rows of an M × K matrix P, and the weights as an N × K matrix W:

    y = P·Wᵀ, dW = dyᵀ·P, and for a 1×1 convolution dz = dy·W.

A patch is KH rows of KROW = KW·C neighbouring values, so K = KH·KROW. P is never stored: kernels load its tiles from
the input. For a 1×1 convolution they apply the input's norm as they load, and all of them can compute dy as they load.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ocularshards.kernels import tiles
from ocularshards.kernels.checks import check_gradient, check_map, check_tensor, require
from ocularshards.kernels.launching import launch
from ocularshards.kernels.lazy import LazyGradient, LazyMap
from ocularshards.kernels.tile_ops import (
    accumulate,
    atomic_add_sums,
    in_bounds,
    load_dy,
    normalize,
    store_input_grad,
    wait_for_inputs,
    zero_sums,
)
from ocularshards.kernels.tiles import Tiles, Tiling, cdiv

# The most output channels that one tile spans, as `ImplicitGemm.both_gradients` needs.
MAX_FUSED_OUTPUTS = 256
_NO_INPUT_GRADIENT = dict.fromkeys(("dskip", "grad_sums", "raw", "dx"))
_NO_PROJECTION = dict.fromkeys(("z_stored", "z_weights", "bias"))


@triton.jit
def add_matmul(
    total, left, right, rows, rows_ok, columns, columns_ok,
    K: tl.constexpr, ROW_STRIDE: tl.constexpr, COLUMN_STRIDE: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """Return `total` plus a tile of `left`·`right`.

    `left` is contiguous with K columns, and `right` has the strides given.
    """
    for k in range(0, K, BK):
        ks = k + tl.arange(0, BK)[None, :]
        right_ks = k + tl.arange(0, BK)[:, None]
        a = tl.load(left + rows * K + ks, rows_ok & in_bounds(ks, K, BK), 0.0)
        b = tl.load(
            right + right_ks * ROW_STRIDE + columns * COLUMN_STRIDE, in_bounds(right_ks, K, BK) & columns_ok, 0.0
        )
        total = tl.dot(a, b, total, input_precision="ieee")
    return total


@triton.jit
def _load_patches(
    x, affine, rows, rows_ok, ks, ks_ok, CAP: tl.constexpr,
    H: tl.constexpr, OH: tl.constexpr, C: tl.constexpr,
    KH: tl.constexpr, KROW: tl.constexpr, STRIDE: tl.constexpr, PAD: tl.constexpr,
):  # fmt: skip
    """Return a tile of P, zero in the padding: as it is stored, and with the input's norm and activation applied."""
    ok = rows_ok & ks_ok
    if KH == 1 and STRIDE == 1:
        at = rows * C + ks
    else:
        top = rows // OH % OH * STRIDE - PAD
        left = rows % OH * STRIDE - PAD
        down = ks // KROW
        across = ks // C % KH
        patch_start = ((rows // (OH * OH) * H + top) * H + left) * C
        at = patch_start + (down * (H * C - KROW) + ks)
        if PAD > 0:
            ok &= (top + down >= 0) & (top + down < H) & (left + across >= 0) & (left + across < H)
    values = tl.load(x + at, ok, 0.0)
    z = values
    if affine is not None:
        tl.static_assert(KH == 1)
        z = tl.where(rows_ok, normalize(values, affine, ks, ks_ok, C, CAP), 0.0)
    return values, z


@triton.jit
def dense_forward(
    x, affine, w, y, moments, CAP: tl.constexpr, PITCH: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
    H: tl.constexpr, OH: tl.constexpr, C: tl.constexpr,
    KH: tl.constexpr, KROW: tl.constexpr, STRIDE: tl.constexpr, PAD: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, DEFER_SUM: tl.constexpr,
):  # fmt: skip
    """Compute y = P·Wᵀ, where P holds the patches of activation(x·scale + shift).

    x: IMAGES × H × H × C.
    affine: 4 × C, optional, and only for a 1×1 convolution.
    w: N × K.
    y: M × N at PITCH.
    moments: 2 × N. Σy and Σy² are added to it.

    It saves the pass that would normalise x, and the one that would read y for its statistics.
    """
    wait_for_inputs()
    K: tl.constexpr = KH * KROW
    ns = tl.program_id(0) * BN + tl.arange(0, BN)[None, :]
    ns_ok = in_bounds(ns, N, BN)
    sum_y, sum_squares = zero_sums(BM, BN, DEFER_SUM)
    for first in range(tl.program_id(1) * BM, M, tl.num_programs(1) * BM):
        rows = first + tl.arange(0, BM)[:, None]
        rows_ok = in_bounds(rows, M, BM)
        out = tl.zeros((BM, BN), tl.float32)
        for k in range(0, K, BK):
            ks = k + tl.arange(0, BK)[None, :]
            weight_ks = k + tl.arange(0, BK)[:, None]
            ks_ok = in_bounds(ks, K, BK)
            _, z = _load_patches(x, affine, rows, rows_ok, ks, ks_ok, CAP, H, OH, C, KH, KROW, STRIDE, PAD)
            weights = tl.load(w + ns * K + weight_ks, ns_ok & in_bounds(weight_ks, K, BK), 0.0)
            out = tl.dot(z.to(weights.dtype), weights, out, input_precision="ieee")
        rounded = out.to(y.dtype.element_ty)
        tl.store(y + rows * PITCH + ns, rounded, rows_ok & ns_ok)
        # The statistics are those of the stored values: in a nearly constant channel, rounding is all the variance.
        out = rounded.to(tl.float32)
        sum_y = accumulate(sum_y, out)
        sum_squares = accumulate(sum_squares, out * out)
    atomic_add_sums(moments, sum_y, sum_squares, ns, ns_ok, N)


@triton.jit
def dense_input_grad(
    g, y, coefficients, w, x, affine, dskip, grad_sums, raw, dx, z_stored, z_weights, bias,
    CAP: tl.constexpr, PITCH: tl.constexpr, M: tl.constexpr, N: tl.constexpr, C: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, DEFER_SUM: tl.constexpr,
):  # fmt: skip
    """Compute dx = dy·W + dskip for a 1×1 convolution, masked and summed as `LazyMap` asks where there are `grad_sums`.

    g, y: M × N at PITCH, and coefficients: 3 × N. They stand for dy, as in `LazyGradient`.
    w: N × C.
    x, raw: M × C, affine: 4 × C, and grad_sums: 2 × C. They are the input, as in `LazyMap`.
    dskip, dx: M × C. `dskip` is optional.
    z_stored: M × C, z_weights: C × C, and bias: C. For `projection` only, whose dx gains z_stored·z_weights + bias.

    It saves storing dy, and the passes over dx for the branch, the activation and batch norm's reduction.
    """
    wait_for_inputs()
    ks = tl.program_id(0) * BK + tl.arange(0, BK)[None, :]
    ks_ok = in_bounds(ks, C, BK)
    sum_g, sum_gy = zero_sums(BM, BK, DEFER_SUM)
    for first in range(tl.program_id(1) * BM, M, tl.num_programs(1) * BM):
        rows = first + tl.arange(0, BM)[:, None]
        rows_ok = in_bounds(rows, M, BM)
        at = rows * C + ks
        ok = rows_ok & ks_ok
        values = tl.load(x + at, ok, 0.0)
        gradient = tl.zeros((BM, BK), tl.float32)
        for n in range(0, N, BN):
            ns = n + tl.arange(0, BN)[None, :]
            weight_ns = n + tl.arange(0, BN)[:, None]
            dy = load_dy(g, y, coefficients, rows, rows_ok, ns, in_bounds(ns, N, BN), N, PITCH)
            weights = tl.load(w + weight_ns * C + ks, in_bounds(weight_ns, N, BN) & ks_ok, 0.0)
            gradient = tl.dot(dy, weights, gradient, input_precision="ieee")
        if z_weights is not None:
            gradient = add_matmul(gradient, z_stored, z_weights, rows, rows_ok, ks, ks_ok, C, C, 1, BN)
            gradient = tl.where(rows_ok, gradient + tl.load(bias + ks, ks_ok, 0.0), 0.0)
        z = normalize(values, affine, ks, ks_ok, C, CAP)
        gradient, times_y = store_input_grad(dx, gradient, values, z, dskip, grad_sums, raw, at, ok, CAP)
        sum_g = accumulate(sum_g, gradient)
        sum_gy = accumulate(sum_gy, times_y)
    if grad_sums is not None:
        atomic_add_sums(grad_sums, sum_g, sum_gy, ks, ks_ok, C)


@triton.jit
def dense_weight_grad(
    g, y, coefficients, w, x, affine, dskip, grad_sums, raw, dx, dw, CAP: tl.constexpr, PITCH: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr,
    H: tl.constexpr, OH: tl.constexpr, C: tl.constexpr,
    KH: tl.constexpr, KROW: tl.constexpr, STRIDE: tl.constexpr, PAD: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, DEFER_SUM: tl.constexpr,
):  # fmt: skip
    """Compute dw += dyᵀ·P. Given a `dx`, it also does the work of `dense_input_grad`, for which one tile must span N.

    g, y: M × N at PITCH, and coefficients: 3 × N. They stand for dy, as in `LazyGradient`.
    x: IMAGES × H × H × C, and affine: 4 × C, as for `dense_forward`.
    w, dw: N × K.
    dskip, grad_sums, raw, dx: optional, as for `dense_input_grad`.

    It saves storing dy and the normalised input. With `dx`, one read of g, y and x gives both gradients.
    """
    wait_for_inputs()
    K: tl.constexpr = KH * KROW
    K_TILES: tl.constexpr = (K + BK - 1) // BK
    ks = tl.program_id(0) % K_TILES * BK + tl.arange(0, BK)[None, :]
    n = tl.program_id(0) // K_TILES * BN
    ns = n + tl.arange(0, BN)[None, :]
    weight_ns = n + tl.arange(0, BN)[:, None]
    ks_ok = in_bounds(ks, K, BK)
    weights_at = weight_ns * K + ks
    weights_ok = in_bounds(weight_ns, N, BN) & ks_ok
    if dx is not None:
        tl.static_assert(BN >= N)
        weights = tl.load(w + weights_at, weights_ok, 0.0)
    sum_g, sum_gy = zero_sums(BM, BK, DEFER_SUM)
    out = tl.zeros((BN, BK), tl.float32)
    for first in range(tl.program_id(1) * BM, M, tl.num_programs(1) * BM):
        rows = first + tl.arange(0, BM)[:, None]
        rows_ok = in_bounds(rows, M, BM)
        dy = load_dy(g, y, coefficients, rows, rows_ok, ns, in_bounds(ns, N, BN), N, PITCH)
        values, z = _load_patches(x, affine, rows, rows_ok, ks, ks_ok, CAP, H, OH, C, KH, KROW, STRIDE, PAD)
        out = tl.dot(tl.trans(dy), z.to(dy.dtype), out, input_precision="ieee")
        if dx is not None:
            gradient = tl.dot(dy, weights, input_precision="ieee")
            at = rows * C + ks
            ok = rows_ok & ks_ok
            gradient, times_y = store_input_grad(dx, gradient, values, z, dskip, grad_sums, raw, at, ok, CAP)
            sum_g = accumulate(sum_g, gradient)
            sum_gy = accumulate(sum_gy, times_y)
    tl.atomic_add(dw + weights_at, out, weights_ok, sem="relaxed")
    if grad_sums is not None:
        atomic_add_sums(grad_sums, sum_g, sum_gy, ks, ks_ok, C)


class ImplicitGemm:
    """The launches for one convolution of one input.

    Args:
        weights: N × KH × KW × C, in the input's type. KW may differ from KH only where there is no padding.
        source: The input. Only a 1×1 convolution takes one whose norm is still to be applied.
        side: The output's height and width, OH.
        stride: The step between patches.
        pad: The zeros on each side of the input.
    """

    def __init__(self, weights: Tensor, source: LazyMap, side: int, stride: int = 1, pad: int = 0):
        if not source.checked:
            _check_operands(weights, source, side, stride, pad)
        self.weights, self.source = weights, source
        images, height, _, channels = source.values.shape
        self.n, kh, kw, _ = weights.shape
        self.m = images * side * side
        self.k = kh * kw * channels
        self.output_shape = (images, side, side, self.n)
        self._sizes = {"M": self.m, "N": self.n, "C": channels}
        self._window = {"H": height, "OH": side, "KH": kh, "KROW": kw * channels, "STRIDE": stride, "PAD": pad}

    @property
    def key(self) -> str:
        """Return its name in the tables of tile sizes, such as "57x64>256 k1s1 lazy"."""
        window = self._window
        name = f"{window['H']}x{self._sizes['C']}>{self.n} k{window['KH']}s{window['STRIDE']}"
        return name if self.source.affine is None else f"{name} lazy"

    def input_variant(self, dskip: Tensor | None) -> str:
        """Return what follows `key` for a launch that writes the input's gradient: the optional tensors that it has."""
        variant = "" if dskip is None else " skip"
        if self.source.grad_sums is not None:
            variant += " sums"
        if self.source.raw is not None:
            variant += " raw"
        return variant

    def forward(self, y: Tensor, moments: Tensor) -> None:
        """Write the raw output to `y`, which may be part of a wider map. Add Σy and Σy² to the 2·N `moments`."""
        if not self.source.checked:
            check_tensor("the output", y, self.output_shape, self.weights, pitched=True)
            check_tensor("the moments", moments, (2 * self.n,), y, torch.float32)
        arguments = {**self.source.arguments(), **self._window, "y": y, "moments": moments, "PITCH": y.stride(2)}
        # A tile that is normalised passes through registers, where a wide product leaves less room for it.
        crowded = self.source.affine is not None and self.n > 64
        default = self.default_tiles(max_bn=128, max_bk=32 if crowded else 64)
        self.launch(dense_forward, "", arguments, default, split_n=True)

    def input_gradient(
        self, gradient: LazyGradient, dskip: Tensor | None, projection: dict[str, Tensor] | None = None
    ) -> Tensor:
        """Return the input's gradient g, for a 1×1 convolution with a stride of 1, and add to the input's `grad_sums`.

        Args:
            gradient: The output's.
            dskip: The gradient from the input's second reader, to add.
            projection: The `z_stored`, `z_weights` and `bias` of `dense_input_grad`.
        """
        x = self.source.values
        if not self.source.checked:
            self._check_input_gradient(gradient, dskip)
            if projection:
                check_tensor("the stored input", projection["z_stored"], x.shape, x)
                check_tensor("the stored input's weights", projection["z_weights"], (self.k, self.k), x)
                check_tensor("the bias", projection["bias"], (self.k,), x, torch.float32)
        variant = self.input_variant(dskip)
        if projection:
            variant += " projection"
        elif gradient.coefficients is None:
            variant += " materialized"
        dx = torch.empty_like(x)
        arguments = {**gradient.arguments(), **self.source.backward_arguments(), "dskip": dskip, "dx": dx}
        arguments |= projection or _NO_PROJECTION
        self.launch(dense_input_grad, variant, arguments, self.default_tiles(), split_k=True)
        return dx

    def weight_gradient(self, gradient: LazyGradient, dw: Tensor) -> None:
        """Add the weights' gradient to `dw`: N·K values, in memory in the order of the weights."""
        if not self.source.checked:
            self._check_weight_gradient(gradient, dw)
        variant = " materialized" if gradient.coefficients is None else ""
        arguments = {**gradient.arguments(), **self.source.arguments(), **_NO_INPUT_GRADIENT, **self._window, "dw": dw}
        self.launch(dense_weight_grad, variant, arguments, self.default_tiles(), split_n=True, split_k=True)

    def both_gradients(self, gradient: LazyGradient, dskip: Tensor | None, dw: Tensor) -> Tensor:
        """Do the work of `input_gradient` and `weight_gradient` in one launch, with their arguments."""
        if not self.source.checked:
            self._check_input_gradient(gradient, dskip)
            self._check_weight_gradient(gradient, dw)
            require(self.n <= MAX_FUSED_OUTPUTS, f"at most {MAX_FUSED_OUTPUTS} outputs for both gradients", self.n)
        dx = torch.empty_like(self.source.values)
        arguments = {**gradient.arguments(), **self.source.backward_arguments(), **self._window}
        arguments |= {"dskip": dskip, "dx": dx, "dw": dw}
        # It keeps several tiles of the input at once, which spill registers if they are any wider.
        default = self.default_tiles(max_bn=MAX_FUSED_OUTPUTS, max_bk=32)
        variant = " fused" + self.input_variant(dskip)
        self.launch(dense_weight_grad, variant, arguments, default, split_n=True, split_k=True)
        return dx

    def default_tiles(self, *, max_bn: int = 64, max_bk: int = 64, switch: str = "DEFER_SUM") -> dict[str, int]:
        """Return the sizes to use where none are measured. They must fit any GPU from Ampere on, and spill nothing.

        Args:
            max_bn: The largest BN.
            max_bk: The largest BK.
            switch: The kernel's tunable flag, which is left off.
        """
        bn, bk = tiles.block_size(self.n, max_bn), tiles.block_size(self.k, max_bk)
        # The widest tiles need fewer rows to fit 99 KiB of shared memory, and more warps to fit their registers.
        bm = 64 if bn <= 128 else 32
        warps = 4 if bn < 128 else 8
        # Without `maxnreg`, the assembler sometimes spills a few registers to make room for one more program.
        options = {"num_warps": warps, "num_stages": 2, "maxnreg": 255}
        return {"BM": bm, "BN": bn, "BK": bk, switch: 0, "WAVES": 4} | options

    def launch(
        self,
        kernel: Any,
        variant: str,
        arguments: dict[str, Any],
        default: Tiles,
        *,
        split_n: bool = False,
        split_k: bool = False,
    ) -> None:
        """Launch a kernel over this product's tiles.

        Args:
            kernel: It takes `w`, M, N, C, BM, BN and BK.
            variant: What follows `key` in the tables of tile sizes.
            arguments: Its other arguments.
            default: The sizes to use where none are measured.
            split_n: Whether programs share out the tiles of N, rather than each looping over them.
            split_k: The same for K.
        """

        def grid(sizes: Tiles) -> tuple[int, int]:
            n_tiles = cdiv(self.n, sizes["BN"]) if split_n else 1
            k_tiles = cdiv(self.k, sizes["BK"]) if split_k else 1
            return tiles.strided_grid(self.m, n_tiles * k_tiles, sizes)

        launch(kernel, Tiling(self.key + variant, grid, default), w=self.weights, **self._sizes, **arguments)

    def _check_input_gradient(self, gradient: LazyGradient, dskip: Tensor | None) -> None:
        x = self.source.values
        pointwise = self._window["KH"] == self._window["STRIDE"] == 1
        require(pointwise, "a 1×1 kernel with a stride of 1 for the input's gradient", self.key)
        check_gradient(gradient, self.output_shape, x)
        check_tensor("the skip branch's gradient", dskip, x.shape, x)

    def _check_weight_gradient(self, gradient: LazyGradient, dw: Tensor) -> None:
        check_gradient(gradient, self.output_shape, self.weights)
        # It is flat, or like the weights, or like the parameter, whose second dimension is the channels.
        if dw.ndim == 4 and not (dw.shape == self.weights.shape and dw.is_contiguous()):
            dw = dw.permute(0, 2, 3, 1)
        shape = self.weights.shape if dw.ndim == 4 else (self.n * self.k,)
        check_tensor("the weights' gradient", dw, shape, self.weights, torch.float32)


def _check_operands(weights: Tensor, source: LazyMap, side: int, stride: int, pad: int) -> None:
    check_map("the input", source)
    _, height, _, channels = source.values.shape
    require(weights.ndim == 4, "weights with four dimensions", tuple(weights.shape))
    outputs, kh, kw, _ = weights.shape
    check_tensor("the weights", weights, (outputs, kh, kw, channels), source.values)
    require(kh == kw or (kh > 1 and pad == 0), "a square kernel", f"{kh}×{kw}")
    require(kh > 1 or pad == 0, "a 1×1 convolution without padding", f"a padding of {pad}")
    require(kh == 1 or source.affine is None, "a materialized input for a kernel larger than 1×1", "a lazy one")
    most = (height + 2 * pad - max(kh, kw)) // stride + 1
    require(side == most >= 1, f"an output side of {most}, and at least 1", side)
