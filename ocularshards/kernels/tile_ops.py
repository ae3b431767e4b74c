"""The device functions that kernels share: reading and writing tiles of lazy maps, and summing their channels.

A tile has a row for each pixel and a column for each channel. Indices and masks are columns (`rows`) or rows
(`channels`), and broadcast against each other.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from ocularshards.kernels.tiles import EARLY_LAUNCH

_EARLY_LAUNCH = tl.constexpr(EARLY_LAUNCH)


@triton.jit
def wait_for_inputs():
    """Wait until the kernel before this one has finished, and let the next one be launched. Every kernel begins so.

    With `EARLY_LAUNCH`, from Hopper on, a kernel is launched while the one before it still runs.
    """
    if _EARLY_LAUNCH and cuda_capability_geq(9):
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def in_bounds(indices, LIMIT: tl.constexpr, BLOCK: tl.constexpr):
    """Return `indices` < LIMIT, as a mask that the compiler can drop where blocks fit exactly."""
    return tl.full(indices.shape, True, tl.int1) if LIMIT % BLOCK == 0 else indices < LIMIT


@triton.jit
def normalize(values, affine, channels, channels_ok, C: tl.constexpr, CAP: tl.constexpr):
    """Return z = activation(values·scale + shift) in float32, or `values` where there is no `affine`."""
    z = values.to(tl.float32)
    if affine is not None:
        scale = tl.load(affine + channels, channels_ok, 0.0)
        shift = tl.load(affine + C + channels, channels_ok, 0.0)
        z = z * scale + shift
        if CAP > 0:
            z = tl.maximum(z, 0.0)
        if CAP == 6:
            z = tl.minimum(z, 6.0)
    return z


@triton.jit
def activation_backward(gradient, z, CAP: tl.constexpr):
    """Return the gradient before the activation whose result is `z`."""
    if CAP == 6:
        gradient = tl.where((z > 0) & (z < 6), gradient, 0.0)
    elif CAP > 0:
        gradient = tl.where(z > 0, gradient, 0.0)
    return gradient


@triton.jit
def load_dy(g, y, coefficients, rows, rows_ok, channels, channels_ok, C: tl.constexpr, PITCH: tl.constexpr):
    """Return a tile of dy = a·g + b·y + c in the type of g, or of g where there are no `coefficients`.

    Zero out of bounds.
    """
    at = rows * PITCH + channels
    ok = rows_ok & channels_ok
    tile = tl.load(g + at, ok, 0.0)
    if coefficients is not None:
        a = tl.load(coefficients + channels, channels_ok, 0.0)
        b = tl.load(coefficients + C + channels, channels_ok, 0.0)
        c = tl.load(coefficients + 2 * C + channels, channels_ok, 0.0)
        dy = a * tile.to(tl.float32) + (b * tl.load(y + at, ok, 0.0).to(tl.float32) + c)
        tile = tl.where(rows_ok, dy, 0.0).to(tile.dtype)
    return tile


@triton.jit
def store_input_grad(dx, gradient, values, z, dskip, grad_sums, raw, at, ok, CAP: tl.constexpr):
    """Store a tile of g = `gradient` + `dskip`, masked by the activation where there are `grad_sums`.

    Returns g and g·y, for the caller to sum. y is `raw`, or else the map's `values`.
    """
    if dskip is not None:
        gradient += tl.load(dskip + at, ok, 0.0).to(tl.float32)
    if grad_sums is not None:
        gradient = activation_backward(gradient, z, CAP)
        if raw is not None:
            values = tl.load(raw + at, ok, 0.0)
    rounded = gradient.to(values.dtype)
    if dx is not None:
        tl.store(dx + at, rounded, ok)
    # Summed as stored, so that the norm's gradient adds up to zero as it should.
    gradient = rounded.to(tl.float32)
    return gradient, gradient * values.to(tl.float32)


@triton.jit
def zero_sums(ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEFER_SUM: tl.constexpr):
    """Return two accumulators for the column sums of a series of tiles.

    With DEFER_SUM each is a full tile, whose rows are summed once at the end. That costs registers, and saves a
    reduction across threads for every tile.
    """
    zeros = tl.zeros((ROWS if DEFER_SUM else 1, COLUMNS), tl.float32)
    return zeros, zeros


@triton.jit
def accumulate(total, tile):
    """Add a tile to either kind of accumulator from `zero_sums`."""
    return total + (tile if total.shape[0] == tile.shape[0] else tl.sum(tile, 0, keep_dims=True))


@triton.jit
def atomic_add_columns(target, tile, ok):
    """Add the sum of each column to global memory."""
    tl.atomic_add(target, tl.sum(tile, 0, keep_dims=True), ok, sem="relaxed")


@triton.jit
def atomic_add_sums(sums, first, second, channels, channels_ok, PITCH: tl.constexpr):
    """Add two accumulators to the two rows of `sums`."""
    atomic_add_columns(sums + channels, first, channels_ok)
    atomic_add_columns(sums + PITCH + channels, second, channels_ok)
