"""A feature map whose batch norm is still to be applied, and the pieces of kernels that read and write one."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

# An activation is a clamp from 0 to its cap.
LINEAR, RELU, RELU6 = 0.0, 3e38, 6.0


class Map(NamedTuple):
    """Stands for activation(`values` · scale + shift), or for `values` where there is no `affine`.

    `values` is N × H × W × C. The gradient that autograd carries for it is that of the normalised values, before the
    activation. Where there are `sums`, whoever reads the map owes its writer two things in the backward pass: to mask
    the gradient g by the activation, and to add Σg and Σg·`raw` to `sums`.
    """

    values: Tensor
    # Rows of scale, shift, mean and 1/deviation.
    affine: Tensor | None = None
    cap: float = LINEAR
    sums: Tensor | None = None
    # The convolution's output, where `values` no longer is.
    raw: Tensor | None = None

    def holding(self, values: Tensor) -> "Map":
        return Map(values, *self[1:])

    def operands(self) -> dict[str, Any]:
        """As the kernels take a map that they read."""
        return {"x": self.values, "affine": self.affine, "CAP": self.cap}

    def debts(self) -> dict[str, Any]:
        return {"sums": self.sums, "raw": self.raw}


class Gradient(NamedTuple):
    """Stands for the gradient of a convolution's raw output `y`: a·`g` + b·`y` + c, with a, b and c in `terms`."""

    g: Tensor
    y: Tensor | None = None
    terms: Tensor | None = None

    def operands(self) -> dict[str, Any]:
        return {"g": self.g, "y": self.y, "terms": self.terms, "PITCH": self.g.stride(2)}


@triton.jit
def within(indices, LIMIT: tl.constexpr, BLOCK: tl.constexpr):
    """A mask that the compiler can drop where blocks fit exactly."""
    return tl.full(indices.shape, True, tl.int1) if LIMIT % BLOCK == 0 else indices < LIMIT


@triton.jit
def activated(values, affine, channels, channels_ok, C: tl.constexpr, CAP: tl.constexpr):
    """What a tile of a map stands for, in float32."""
    z = values.to(tl.float32)
    if affine is not None:
        scale, shift = tl.load(affine + channels, channels_ok, 0.0), tl.load(affine + C + channels, channels_ok, 0.0)
        z = z * scale + shift
        if CAP > 0:
            z = tl.maximum(z, 0.0)
        if CAP == 6:
            z = tl.minimum(z, 6.0)
    return z


@triton.jit
def masked(gradient, z, CAP: tl.constexpr):
    """The gradient before the activation whose result is `z`."""
    if CAP == 6:
        gradient = tl.where((z > 0) & (z < 6), gradient, 0.0)
    elif CAP > 0:
        gradient = tl.where(z > 0, gradient, 0.0)
    return gradient


@triton.jit
def load_gradient(g, y, terms, rows, rows_ok, channels, channels_ok, C: tl.constexpr, PITCH: tl.constexpr):
    """A tile of a `Gradient`, zero outside it."""
    at, ok = rows * PITCH + channels, rows_ok & channels_ok
    tile = tl.load(g + at, ok, 0.0)
    if terms is not None:
        a = tl.load(terms + channels, channels_ok, 0.0)
        b = tl.load(terms + C + channels, channels_ok, 0.0)
        c = tl.load(terms + 2 * C + channels, channels_ok, 0.0)
        whole = a * tile.to(tl.float32) + (b * tl.load(y + at, ok, 0.0).to(tl.float32) + c)
        tile = tl.where(rows_ok, whole, 0.0).to(tile.dtype)
    return tile


@triton.jit
def hand_back(dx, gradient, values, z, skip, sums, raw, at, ok, CAP: tl.constexpr):
    """Store a tile of a map's gradient, with that of its `skip` branch added. Returns g and g·raw, for `sums`."""
    if skip is not None:
        gradient += tl.load(skip + at, ok, 0.0).to(tl.float32)
    if sums is not None:
        gradient = masked(gradient, z, CAP)
        if raw is not None:
            values = tl.load(raw + at, ok, 0.0)
    rounded = gradient.to(values.dtype)
    if dx is not None:
        tl.store(dx + at, rounded, ok)
    # Summed as stored, so that the norm's gradient adds up to zero as it should.
    gradient = rounded.to(tl.float32)
    return gradient, gradient * values.to(tl.float32)


@triton.jit
def new_totals(ROWS: tl.constexpr, COLUMNS: tl.constexpr, WHOLE: tl.constexpr):
    """Two running sums for each column. WHOLE tiles cost registers, and spare a reduction across threads a tile."""
    zeros = tl.zeros((ROWS if WHOLE else 1, COLUMNS), tl.float32)
    return zeros, zeros


@triton.jit
def add_tile(total, tile):
    return total + (tile if total.shape[0] == tile.shape[0] else tl.sum(tile, 0, keep_dims=True))


@triton.jit
def add_columns(target, tile, ok):
    tl.atomic_add(target, tl.sum(tile, 0, keep_dims=True), ok, sem="relaxed")


@triton.jit
def publish_totals(sums, first, second, channels, channels_ok, PITCH: tl.constexpr):
    add_columns(sums + channels, first, channels_ok)
    add_columns(sums + PITCH + channels, second, channels_ok)
