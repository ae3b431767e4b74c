"""MobileNetV2's 3×3 depthwise convolutions, after a ReLU6.

A program owns BM columns of pixels and BC channels, and walks down ROWS rows, so that it normalises each input value
three times rather than nine.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from ocularshards.kernels.launching import launch
from ocularshards.kernels.maps import RELU6, Gradient, Map, add_columns, masked, publish_totals, within
from ocularshards.kernels.tiles import Tiles, Tiling, cdiv

_DEFAULT_TILES = {"BM": 16, "BC": 32, "ROWS": 32, "STAGES": 3, "num_warps": 4}


@triton.jit
def _place(IMAGES: tl.constexpr, OH: tl.constexpr, C: tl.constexpr, BM: tl.constexpr, BC: tl.constexpr):
    """Channels change fastest from one program to the next, so that those running together read whole pixels."""
    BLOCKS: tl.constexpr = (C + BC - 1) // BC
    channels = tl.program_id(0) % BLOCKS * BC + tl.arange(0, BC)[None, :]
    pixels = tl.program_id(0) // BLOCKS * BM + tl.arange(0, BM)[:, None]
    channels_ok = within(channels, C, BC)
    return pixels // OH, pixels % OH, channels, channels_ok, within(pixels, IMAGES * OH, BM) & channels_ok


@triton.jit
def _three(table, step, ok):
    return tl.load(table, ok, 0.0), tl.load(table + step, ok, 0.0), tl.load(table + 2 * step, ok, 0.0)


@triton.jit
def _dot(a, b, total):
    return total + a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@triton.jit
def _at(image, row, column, channels, ok, H: tl.constexpr, C: tl.constexpr):
    inside = ok & (column >= 0) & (column < H) & ((row >= 0) & (row < H))
    return ((image * H + row) * H + column) * C + channels, inside


@triton.jit
def _input(x, norm, image, row, column, channels, ok, H: tl.constexpr, C: tl.constexpr):
    """The activated input and the raw one. A cap of 0 makes the padding."""
    at, inside = _at(image, row, column, channels, ok, H, C)
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    return tl.minimum(tl.maximum(values * norm[0] + norm[1], 0.0), tl.where(inside, 6.0, 0.0)), values


@triton.jit
def _input_row(x, norm, image, row, column, channels, ok, H: tl.constexpr, C: tl.constexpr):
    left, _ = _input(x, norm, image, row, column - 1, channels, ok, H, C)
    middle, _ = _input(x, norm, image, row, column, channels, ok, H, C)
    right, _ = _input(x, norm, image, row, column + 1, channels, ok, H, C)
    return left, middle, right


@triton.jit
def depthwise_forward(
    x, affine, w, y, moments, IMAGES: tl.constexpr, H: tl.constexpr, OH: tl.constexpr, C: tl.constexpr,
    STRIDE: tl.constexpr, BM: tl.constexpr, BC: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    image, column, channels, channels_ok, ok = _place(IMAGES, OH, C, BM, BC)
    norm = _three(affine + channels, C, channels_ok)
    top = _three(w + channels * 9, 1, channels_ok)
    middle = _three(w + channels * 9 + 3, 1, channels_ok)
    bottom = _three(w + channels * 9 + 6, 1, channels_ok)
    first, centre = tl.program_id(1) * ROWS, column * STRIDE
    zeros = tl.zeros((BM, BC), tl.float32)
    total, squares, following = zeros, zeros, zeros
    current = _dot(_input_row(x, norm, image, first * STRIDE - 1, centre, channels, ok, H, C), top, zeros)
    if STRIDE == 1:
        line = _input_row(x, norm, image, first, centre, channels, ok, H, C)
        current, following = _dot(line, middle, current), _dot(line, top, zeros)
    for row in tl.range(first, tl.minimum(first + ROWS, OH), num_stages=STAGES):
        if STRIDE == 2:
            current = _dot(_input_row(x, norm, image, 2 * row, centre, channels, ok, H, C), middle, current)
        below = _input_row(x, norm, image, row * STRIDE + 1, centre, channels, ok, H, C)
        rounded = _dot(below, bottom, current).to(y.dtype.element_ty)
        tl.store(y + ((image * OH + row) * OH + column) * C + channels, rounded, ok)
        out = rounded.to(tl.float32)
        total += out
        squares += out * out
        if STRIDE == 1:
            current, following = _dot(below, middle, following), _dot(below, top, zeros)
        else:
            current = _dot(below, top, zeros)
    publish_totals(moments, total, squares, channels, channels_ok, C)


@triton.jit
def _dy(g, y, terms, image, row, column, channels, ok, OH: tl.constexpr, C: tl.constexpr):
    at, inside = _at(image, row, column, channels, ok, OH, C)
    gradient, out = tl.load(g + at, inside, 0.0).to(tl.float32), tl.load(y + at, inside, 0.0).to(tl.float32)
    return tl.where(inside, terms[0] * gradient + (terms[1] * out + terms[2]), 0.0)


@triton.jit
def _dy_row(g, y, terms, image, row, column, channels, ok, OH: tl.constexpr, C: tl.constexpr):
    """In the order of the taps through which they saw the input at `column`."""
    return (
        _dy(g, y, terms, image, row, column + 1, channels, ok, OH, C),
        _dy(g, y, terms, image, row, column, channels, ok, OH, C),
        _dy(g, y, terms, image, row, column - 1, channels, ok, OH, C),
    )


@triton.jit
def _back(x, dx, norm, gradient, total, product, image, row, column, channels, ok, H: tl.constexpr, C: tl.constexpr):
    """Store one input's gradient and add it to the sums. Returns that input too, for the weights' gradient."""
    z, values = _input(x, norm, image, row, column, channels, ok, H, C)
    at, inside = _at(image, row, column, channels, ok, H, C)
    rounded = masked(gradient, z, 6).to(dx.dtype.element_ty)
    tl.store(dx + at, rounded, inside)
    gradient = rounded.to(tl.float32)
    return z, total + gradient, product + gradient * values


@triton.jit
def _add_products(totals, z, line):
    return totals[0] + z * line[0], totals[1] + z * line[1], totals[2] + z * line[2]


@triton.jit
def depthwise_backward(
    g, y, terms, w, x, affine, sums, dx, dw, IMAGES: tl.constexpr, H: tl.constexpr, OH: tl.constexpr, C: tl.constexpr,
    STRIDE: tl.constexpr, BM: tl.constexpr, BC: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    image, column, channels, channels_ok, ok = _place(IMAGES, OH, C, BM, BC)
    norm, abc = _three(affine + channels, C, channels_ok), _three(terms + channels, C, channels_ok)
    top = _three(w + channels * 9, 1, channels_ok)
    middle = _three(w + channels * 9 + 3, 1, channels_ok)
    bottom = _three(w + channels * 9 + 6, 1, channels_ok)
    first = tl.program_id(1) * ROWS
    last = tl.minimum(first + ROWS, OH)
    zeros = tl.zeros((BM, BC), tl.float32)
    total, product = zeros, zeros
    d_top, d_middle, d_bottom = (zeros, zeros, zeros), (zeros, zeros, zeros), (zeros, zeros, zeros)
    if STRIDE == 1:
        above = _dy_row(g, y, abc, image, first - 1, column, channels, ok, OH, C)
        level = _dy_row(g, y, abc, image, first, column, channels, ok, OH, C)
        for row in tl.range(first, last, num_stages=STAGES):
            below = _dy_row(g, y, abc, image, row + 1, column, channels, ok, OH, C)
            gradient = _dot(above, bottom, _dot(level, middle, _dot(below, top, zeros)))
            z, total, product = _back(x, dx, norm, gradient, total, product, image, row, column, channels, ok, H, C)
            d_top, d_middle = _add_products(d_top, z, below), _add_products(d_middle, z, level)
            d_bottom = _add_products(d_bottom, z, above)
            # Triton does not pipeline a loop that hands one carried value straight on to another.
            above, level = (level[0] + 0.0, level[1] + 0.0, level[2] + 0.0), below
    else:
        # Each output pixel answers for the 2×2 inputs at and after its centre, which four outputs have seen.
        here = _dy(g, y, abc, image, first, column, channels, ok, OH, C)
        right = _dy(g, y, abc, image, first, column + 1, channels, ok, OH, C)
        for row in tl.range(first, last, num_stages=STAGES):
            under = _dy(g, y, abc, image, row + 1, column, channels, ok, OH, C)
            corner = _dy(g, y, abc, image, row + 1, column + 1, channels, ok, OH, C)
            i, j = 2 * row, 2 * column
            gradient = middle[1] * here
            z00, total, product = _back(x, dx, norm, gradient, total, product, image, i, j, channels, ok, H, C)
            gradient = middle[2] * here + middle[0] * right
            z01, total, product = _back(x, dx, norm, gradient, total, product, image, i, j + 1, channels, ok, H, C)
            gradient = bottom[1] * here + top[1] * under
            z10, total, product = _back(x, dx, norm, gradient, total, product, image, i + 1, j, channels, ok, H, C)
            gradient = bottom[2] * here + bottom[0] * right + top[2] * under + top[0] * corner
            z11, total, product = _back(x, dx, norm, gradient, total, product, image, i + 1, j + 1, channels, ok, H, C)
            d_top = d_top[0] + z11 * corner, d_top[1] + z10 * under, d_top[2] + z11 * under
            d_middle = d_middle[0] + z01 * right, d_middle[1] + z00 * here, d_middle[2] + z01 * here
            d_bottom = d_bottom[0] + z11 * right, d_bottom[1] + z10 * here, d_bottom[2] + z11 * here
            here, right = under, corner
    publish_totals(sums, total, product, channels, channels_ok, C)
    # Tap by tap, so that a program's atomic additions fall on neighbouring addresses.
    for tap in tl.static_range(3):
        add_columns(dw + tap * C + channels, d_top[tap], channels_ok)
        add_columns(dw + (3 + tap) * C + channels, d_middle[tap], channels_ok)
        add_columns(dw + (6 + tap) * C + channels, d_bottom[tap], channels_ok)


class Layer:
    """A depthwise convolution of one input. It reads the float32 weights: there are too few to be worth casting."""

    def __init__(self, conv: nn.Conv2d, source: Map, side: int, zeros: Callable[[int], Tensor]):
        self._taps = zeros(conv.weight.numel())
        assert source.cap == RELU6 and source.affine is not None and conv.kernel_size == (3, 3)
        self._weights, self._source, self._side, self._stride = conv.weight, source, side, conv.stride[0]

    def forward(self, y: Tensor, moments: Tensor) -> None:
        self._launch(depthwise_forward, y=y, moments=moments)

    def backward(self, gradient: Gradient, skip: Tensor | None, dw: Tensor) -> Tensor:
        assert skip is None
        dx, terms = torch.empty_like(self._source.values), gradient.terms
        self._launch(
            depthwise_backward, g=gradient.g, y=gradient.y, terms=terms, sums=self._source.sums, dx=dx, dw=self._taps
        )
        dw.view(-1, 9).copy_(self._taps.view(9, -1).T)
        return dx

    def _launch(self, kernel: Any, **operands: Any) -> None:
        images, height, _, channels = self._source.values.shape

        def grid(sizes: Tiles) -> tuple[int, int]:
            blocks = cdiv(channels, sizes["BC"]) * cdiv(images * self._side, sizes["BM"])
            return blocks, cdiv(self._side, sizes["ROWS"])

        launch(
            kernel,
            lambda: Tiling(f"{height}x{channels} s{self._stride}", grid, _DEFAULT_TILES),
            x=self._source.values,
            affine=self._source.affine,
            w=self._weights,
            IMAGES=images,
            H=height,
            OH=self._side,
            C=channels,
            STRIDE=self._stride,
            **operands,
        )
