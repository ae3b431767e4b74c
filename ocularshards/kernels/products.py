"""Kernels for convolutions over all channels, as matrix products.

M counts output pixels, N output channels, C input channels and K the values in a patch.
"""

import triton
import triton.language as tl

from ocularshards.kernels.maps import (
    activated,
    add_tile,
    hand_back,
    load_gradient,
    new_totals,
    publish_totals,
    within,
)


@triton.jit
def add_product(
    total, left, right, rows, rows_ok, columns, columns_ok,
    K: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """A tile of `left`·`right` added to `total`. DOWN and ACROSS are the strides of `right`."""
    for k in range(0, K, BK):
        ks, right_ks = k + tl.arange(0, BK)[None, :], k + tl.arange(0, BK)[:, None]
        a = tl.load(left + rows * K + ks, rows_ok & within(ks, K, BK), 0.0)
        b = tl.load(right + right_ks * DOWN + columns * ACROSS, within(right_ks, K, BK) & columns_ok, 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    return total


@triton.jit
def _patches(
    x, affine, rows, rows_ok, ks, ks_ok, CAP: tl.constexpr,
    H: tl.constexpr, OH: tl.constexpr, C: tl.constexpr,
    SIZE: tl.constexpr, RUN: tl.constexpr, STRIDE: tl.constexpr, PAD: tl.constexpr,
):  # fmt: skip
    """A tile of the input's patches: as stored, and what that stands for. A patch is SIZE rows of RUN values."""
    ok = rows_ok & ks_ok
    if SIZE == 1 and STRIDE == 1:
        at = rows * C + ks
    else:
        top, left = rows // OH % OH * STRIDE - PAD, rows % OH * STRIDE - PAD
        down, across = ks // RUN, ks // C % SIZE
        at = ((rows // (OH * OH) * H + top) * H + left) * C + (down * (H * C - RUN) + ks)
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
    H: tl.constexpr, OH: tl.constexpr, C: tl.constexpr,
    SIZE: tl.constexpr, RUN: tl.constexpr, STRIDE: tl.constexpr, PAD: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, WHOLE: tl.constexpr,
):  # fmt: skip
    K: tl.constexpr = SIZE * RUN
    ns = tl.program_id(0) * BN + tl.arange(0, BN)[None, :]
    ns_ok = within(ns, N, BN)
    total, squares = new_totals(BM, BN, WHOLE)
    for first in range(tl.program_id(1) * BM, M, tl.num_programs(1) * BM):
        rows = first + tl.arange(0, BM)[:, None]
        rows_ok = within(rows, M, BM)
        out = tl.zeros((BM, BN), tl.float32)
        for k in range(0, K, BK):
            ks, weight_ks = k + tl.arange(0, BK)[None, :], k + tl.arange(0, BK)[:, None]
            _, z = _patches(x, affine, rows, rows_ok, ks, within(ks, K, BK), CAP, H, OH, C, SIZE, RUN, STRIDE, PAD)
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
    g, y, terms, w, x, affine, skip, sums, raw, dx, settled, square, offset, CAP: tl.constexpr, PITCH: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, C: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, WHOLE: tl.constexpr,
):  # fmt: skip
    """The input's gradient of a 1×1 convolution: dy·w, and for a projection `settled`·`square` + `offset` too."""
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
        if square is not None:
            gradient = add_product(gradient, settled, square, rows, rows_ok, ks, ks_ok, C, C, 1, BN)
            gradient = tl.where(rows_ok, gradient + tl.load(offset + ks, ks_ok, 0.0), 0.0)
        z = activated(values, affine, ks, ks_ok, C, CAP)
        gradient, weighted = hand_back(dx, gradient, values, z, skip, sums, raw, at, ok, CAP)
        total, product = add_tile(total, gradient), add_tile(product, weighted)
    if sums is not None:
        publish_totals(sums, total, product, ks, ks_ok, C)


@triton.jit
def dense_weights(
    g, y, terms, w, x, affine, skip, sums, raw, dx, dw, CAP: tl.constexpr, PITCH: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr,
    H: tl.constexpr, OH: tl.constexpr, C: tl.constexpr,
    SIZE: tl.constexpr, RUN: tl.constexpr, STRIDE: tl.constexpr, PAD: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, WHOLE: tl.constexpr,
):  # fmt: skip
    """The weights' gradient. Where one tile spans N, the same loads give a 1×1 convolution's `dx` too."""
    K: tl.constexpr = SIZE * RUN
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
        values, z = _patches(x, affine, rows, rows_ok, ks, ks_ok, CAP, H, OH, C, SIZE, RUN, STRIDE, PAD)
        out = tl.dot(tl.trans(dy), z.to(dy.dtype), out, input_precision="ieee")
        if dx is not None:
            gradient = tl.dot(dy, weights, input_precision="ieee")
            at, ok = rows * C + ks, rows_ok & ks_ok
            gradient, weighted = hand_back(dx, gradient, values, z, skip, sums, raw, at, ok, CAP)
            total, product = add_tile(total, gradient), add_tile(product, weighted)
    tl.atomic_add(dw + weights_at, out, weights_ok, sem="relaxed")
    if sums is not None:
        publish_totals(sums, total, product, ks, ks_ok, C)
