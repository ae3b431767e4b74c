"""MobileNetV2's 3×3 depthwise convolutions, after a ReLU6.

    y[i, j] = Σ w[u, v]·z[STRIDE·i + u − 1, STRIDE·j + v − 1] in each channel, where z = relu6(x·scale + shift).

A program owns BM columns of pixels and BC channels, and walks down ROWS rows, so that it normalises each input value
three times rather than nine. A row of the window, of weights or of values, is a tuple of three tiles.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from ocularshards.kernels.checks import check_conv, check_gradient, check_tensor, require
from ocularshards.kernels.dense import output_side
from ocularshards.kernels.launching import launch
from ocularshards.kernels.lazy import RELU6, LazyGradient, LazyMap
from ocularshards.kernels.tile_ops import (
    activation_backward,
    atomic_add_columns,
    atomic_add_sums,
    in_bounds,
    wait_for_inputs,
)
from ocularshards.kernels.tiles import Tiles, Tiling, cdiv

_DEFAULT_TILES = {"BM": 16, "BC": 32, "ROWS": 32, "STAGES": 3, "num_warps": 4}


@triton.jit
def _program_tile(IMAGES: tl.constexpr, OH: tl.constexpr, C: tl.constexpr, BM: tl.constexpr, BC: tl.constexpr):
    """Return this program's images, columns and channels, the channels' mask, and the tile's.

    Channels change fastest from one program to the next, so that those running together read whole pixels.
    """
    BLOCKS: tl.constexpr = (C + BC - 1) // BC
    channels = tl.program_id(0) % BLOCKS * BC + tl.arange(0, BC)[None, :]
    columns = tl.program_id(0) // BLOCKS * BM + tl.arange(0, BM)[:, None]
    channels_ok = in_bounds(channels, C, BC)
    image = columns // OH
    column = columns % OH
    ok = in_bounds(columns, IMAGES * OH, BM) & channels_ok
    return image, column, channels, channels_ok, ok


@triton.jit
def _load_three(pointers, step, ok):
    """Return three values for each channel, `step` apart."""
    return tl.load(pointers, ok, 0.0), tl.load(pointers + step, ok, 0.0), tl.load(pointers + 2 * step, ok, 0.0)


@triton.jit
def _dot3(a, b, total):
    """Return `total` plus the dot product of two rows of the window."""
    return total + a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@triton.jit
def _offsets(image, row, column, channels, ok, H: tl.constexpr, C: tl.constexpr):
    """Return offsets into a map, and a mask that is false in its padding."""
    # Triton 3.9's interpreter makes integers of a scalar comparison when it broadcasts one, so a tile is compared.
    rows = tl.full(column.shape, row, tl.int32)
    inside = ok & (column >= 0) & (column < H) & ((rows >= 0) & (rows < H))
    at = ((image * H + row) * H + column) * C + channels
    return at, inside


@triton.jit
def _load_z(x, norm, image, row, column, channels, ok, H: tl.constexpr, C: tl.constexpr):
    """Return the activated input and the raw one. `norm` begins with the scale and the shift."""
    at, inside = _offsets(image, row, column, channels, ok, H, C)
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    z = tl.maximum(values * norm[0] + norm[1], 0.0)
    # Clamping to 0 rather than 6 makes the padding.
    return tl.minimum(z, tl.where(inside, 6.0, 0.0)), values


@triton.jit
def _load_z_row(x, norm, image, row, column, channels, ok, H: tl.constexpr, C: tl.constexpr):
    """Return the activated inputs around `column`, from left to right."""
    left, _ = _load_z(x, norm, image, row, column - 1, channels, ok, H, C)
    middle, _ = _load_z(x, norm, image, row, column, channels, ok, H, C)
    right, _ = _load_z(x, norm, image, row, column + 1, channels, ok, H, C)
    return left, middle, right


@triton.jit
def depthwise_forward(
    x, affine, w, y, moments, IMAGES: tl.constexpr, H: tl.constexpr, OH: tl.constexpr, C: tl.constexpr,
    STRIDE: tl.constexpr, BM: tl.constexpr, BC: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Compute y = the depthwise convolution of relu6(x·scale + shift), with a padding of 1.

    x: IMAGES × H × H × C.
    affine: 4 × C.
    w: C × 3 × 3, in float32.
    y: IMAGES × OH × OH × C.
    moments: 2 × C. Σy and Σy² are added to it.

    It saves the pass that would normalise x, and the one that would read y for its statistics.
    """
    wait_for_inputs()
    image, column, channels, channels_ok, ok = _program_tile(IMAGES, OH, C, BM, BC)
    norm = _load_three(affine + channels, C, channels_ok)
    top = _load_three(w + channels * 9, 1, channels_ok)
    middle = _load_three(w + channels * 9 + 3, 1, channels_ok)
    bottom = _load_three(w + channels * 9 + 6, 1, channels_ok)
    first = tl.program_id(1) * ROWS
    centre = column * STRIDE
    zeros = tl.zeros((BM, BC), tl.float32)
    sum_y, sum_squares = zeros, zeros
    # What the input rows so far have added to the next output row, and to the current one.
    following = zeros
    current = _dot3(_load_z_row(x, norm, image, first * STRIDE - 1, centre, channels, ok, H, C), top, zeros)
    if STRIDE == 1:
        level = _load_z_row(x, norm, image, first, centre, channels, ok, H, C)
        current = _dot3(level, middle, current)
        following = _dot3(level, top, zeros)
    for row in tl.range(first, tl.minimum(first + ROWS, OH), num_stages=STAGES):
        if STRIDE == 2:
            current = _dot3(_load_z_row(x, norm, image, 2 * row, centre, channels, ok, H, C), middle, current)
        below = _load_z_row(x, norm, image, row * STRIDE + 1, centre, channels, ok, H, C)
        rounded = _dot3(below, bottom, current).to(y.dtype.element_ty)
        tl.store(y + ((image * OH + row) * OH + column) * C + channels, rounded, ok)
        out = rounded.to(tl.float32)
        sum_y += out
        sum_squares += out * out
        if STRIDE == 1:
            current = _dot3(below, middle, following)
            following = _dot3(below, top, zeros)
        else:
            current = _dot3(below, top, zeros)
    atomic_add_sums(moments, sum_y, sum_squares, channels, channels_ok, C)


@triton.jit
def _load_dy(g, y, abc, image, row, column, channels, ok, OH: tl.constexpr, C: tl.constexpr):
    """Return dy = a·g + b·y + c in float32, and zero outside the output."""
    at, inside = _offsets(image, row, column, channels, ok, OH, C)
    gradient = tl.load(g + at, inside, 0.0).to(tl.float32)
    out = tl.load(y + at, inside, 0.0).to(tl.float32)
    return tl.where(inside, abc[0] * gradient + (abc[1] * out + abc[2]), 0.0)


@triton.jit
def _load_dy_row(g, y, abc, image, row, column, channels, ok, OH: tl.constexpr, C: tl.constexpr):
    """Return dy around `column` from right to left, the order of the taps through which they saw that input."""
    return (
        _load_dy(g, y, abc, image, row, column + 1, channels, ok, OH, C),
        _load_dy(g, y, abc, image, row, column, channels, ok, OH, C),
        _load_dy(g, y, abc, image, row, column - 1, channels, ok, OH, C),
    )


@triton.jit
def _store_dx(x, dx, norm, dz, sum_g, sum_gy, image, row, column, channels, ok, H: tl.constexpr, C: tl.constexpr):
    """Mask and store one input's gradient. Returns that input, for the weights' gradient, and the updated sums."""
    z, values = _load_z(x, norm, image, row, column, channels, ok, H, C)
    at, inside = _offsets(image, row, column, channels, ok, H, C)
    rounded = activation_backward(dz, z, 6).to(dx.dtype.element_ty)
    tl.store(dx + at, rounded, inside)
    gradient = rounded.to(tl.float32)
    return z, sum_g + gradient, sum_gy + gradient * values


@triton.jit
def _add_scaled(totals, z, row):
    """Return `totals` + `z`·`row`, for a row of the window."""
    return totals[0] + z * row[0], totals[1] + z * row[1], totals[2] + z * row[2]


@triton.jit
def depthwise_backward(
    g, y, coefficients, w, x, affine, grad_sums, dx, dw,
    IMAGES: tl.constexpr, H: tl.constexpr, OH: tl.constexpr, C: tl.constexpr,
    STRIDE: tl.constexpr, BM: tl.constexpr, BC: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Compute dx = Σ w·dy over the outputs that saw that input, masked by the ReLU6, and dw += Σ z·dy for each tap.

    g, y: IMAGES × OH × OH × C, and coefficients: 3 × C. They stand for dy, as in `LazyGradient`.
    w: C × 3 × 3, in float32.
    x, dx: IMAGES × H × H × C.
    affine: 4 × C.
    grad_sums: 2 × C. Σdx and Σdx·x are added to it.
    dw: 9 × C, so that a program's atomic additions fall on neighbouring addresses.

    One read of g, y and x gives both gradients and batch norm's reduction, and neither dy nor z is stored.
    """
    wait_for_inputs()
    image, column, channels, channels_ok, ok = _program_tile(IMAGES, OH, C, BM, BC)
    norm = _load_three(affine + channels, C, channels_ok)
    abc = _load_three(coefficients + channels, C, channels_ok)
    top = _load_three(w + channels * 9, 1, channels_ok)
    middle = _load_three(w + channels * 9 + 3, 1, channels_ok)
    bottom = _load_three(w + channels * 9 + 6, 1, channels_ok)
    first = tl.program_id(1) * ROWS
    last = tl.minimum(first + ROWS, OH)
    zeros = tl.zeros((BM, BC), tl.float32)
    sum_g, sum_gy = zeros, zeros
    d_top = (zeros, zeros, zeros)
    d_middle = (zeros, zeros, zeros)
    d_bottom = (zeros, zeros, zeros)
    if STRIDE == 1:
        above = _load_dy_row(g, y, abc, image, first - 1, column, channels, ok, OH, C)
        level = _load_dy_row(g, y, abc, image, first, column, channels, ok, OH, C)
        for row in tl.range(first, last, num_stages=STAGES):
            below = _load_dy_row(g, y, abc, image, row + 1, column, channels, ok, OH, C)
            dz = _dot3(below, top, zeros)
            dz = _dot3(level, middle, dz)
            dz = _dot3(above, bottom, dz)
            z, sum_g, sum_gy = _store_dx(x, dx, norm, dz, sum_g, sum_gy, image, row, column, channels, ok, H, C)
            d_top = _add_scaled(d_top, z, below)
            d_middle = _add_scaled(d_middle, z, level)
            d_bottom = _add_scaled(d_bottom, z, above)
            # Triton does not pipeline a loop that hands one carried value straight on to another.
            above = (level[0] + 0.0, level[1] + 0.0, level[2] + 0.0)
            level = below
    else:
        # Each output pixel writes the 2×2 inputs at and after its centre, which four outputs have seen.
        here = _load_dy(g, y, abc, image, first, column, channels, ok, OH, C)
        right = _load_dy(g, y, abc, image, first, column + 1, channels, ok, OH, C)
        for row in tl.range(first, last, num_stages=STAGES):
            under = _load_dy(g, y, abc, image, row + 1, column, channels, ok, OH, C)
            corner = _load_dy(g, y, abc, image, row + 1, column + 1, channels, ok, OH, C)
            i, j = 2 * row, 2 * column
            dz = middle[1] * here
            z00, sum_g, sum_gy = _store_dx(x, dx, norm, dz, sum_g, sum_gy, image, i, j, channels, ok, H, C)
            dz = middle[2] * here + middle[0] * right
            z01, sum_g, sum_gy = _store_dx(x, dx, norm, dz, sum_g, sum_gy, image, i, j + 1, channels, ok, H, C)
            dz = bottom[1] * here + top[1] * under
            z10, sum_g, sum_gy = _store_dx(x, dx, norm, dz, sum_g, sum_gy, image, i + 1, j, channels, ok, H, C)
            dz = bottom[2] * here + bottom[0] * right + top[2] * under + top[0] * corner
            z11, sum_g, sum_gy = _store_dx(x, dx, norm, dz, sum_g, sum_gy, image, i + 1, j + 1, channels, ok, H, C)
            d_top = d_top[0] + z11 * corner, d_top[1] + z10 * under, d_top[2] + z11 * under
            d_middle = d_middle[0] + z01 * right, d_middle[1] + z00 * here, d_middle[2] + z01 * here
            d_bottom = d_bottom[0] + z11 * right, d_bottom[1] + z10 * here, d_bottom[2] + z11 * here
            here, right = under, corner
    atomic_add_sums(grad_sums, sum_g, sum_gy, channels, channels_ok, C)
    for tap in tl.static_range(3):
        atomic_add_columns(dw + tap * C + channels, d_top[tap], channels_ok)
        atomic_add_columns(dw + (3 + tap) * C + channels, d_middle[tap], channels_ok)
        atomic_add_columns(dw + (6 + tap) * C + channels, d_bottom[tap], channels_ok)


class DepthwiseConv:
    """The depthwise convolution of one input. It reads the float32 weights: there are too few to be worth casting.

    Args:
        conv: 3×3 with a padding of 1, a stride of 1 or 2, and one filter for each channel.
        source: A convolution's output, with its norm and a ReLU6 still to be applied.
        zeros: Gives so many float32 zeros, to accumulate in.
    """

    def __init__(self, conv: nn.Conv2d, source: LazyMap, zeros: Callable[[int], Tensor]):
        if not source.checked:
            _check_layer(conv, source)
        self._weights, self._source, self._stride = conv.weight, source, conv.stride[0]
        self._side = output_side(conv, source)
        self._dw_by_tap = zeros(9 * conv.out_channels)

    def forward(self, y: Tensor, moments: Tensor) -> None:
        """Write the raw output to `y`, and add Σy and Σy² to the 2·C `moments`."""
        if not self._source.checked:
            check_tensor("the output", y, self._output_shape(), self._source.values)
            check_tensor("the moments", moments, (2 * y.shape[3],), y, torch.float32)
        self._launch(depthwise_forward, y=y, moments=moments)

    def backward(self, gradient: LazyGradient, dskip: Tensor | None, dw: Tensor) -> Tensor:
        """Return the input's gradient g, and add to the input's `grad_sums`.

        Args:
            gradient: The output's, contiguous and with its coefficients.
            dskip: None, since the input can have no second reader.
            dw: C × 1 × 3 × 3, to fill with the weights' gradient.
        """
        x = self._source.values
        if not self._source.checked:
            require(dskip is None, "a depthwise convolution to be its input's only reader", "a skip branch")
            require(gradient.y is not None, "a lazy gradient for a depthwise convolution", "a materialized one")
            check_gradient(gradient, self._output_shape(), x)
            check_tensor("the output's gradient", gradient.g, self._output_shape(), x)
            check_tensor("the weights' gradient", dw, self._weights.shape, self._weights)
        dx = torch.empty_like(x)
        self._launch(
            depthwise_backward, g=gradient.g, y=gradient.y, coefficients=gradient.coefficients,
            grad_sums=self._source.grad_sums, dx=dx, dw=self._dw_by_tap,
        )  # fmt: skip
        dw.view(-1, 9).copy_(self._dw_by_tap.view(9, -1).T)
        return dx

    def _output_shape(self) -> tuple[int, ...]:
        images, _, _, channels = self._source.values.shape
        return images, self._side, self._side, channels

    def _launch(self, kernel: Any, **arguments: Any) -> None:
        source = self._source
        images, height, _, channels = source.values.shape

        def grid(sizes: Tiles) -> tuple[int, int]:
            blocks = cdiv(channels, sizes["BC"]) * cdiv(images * self._side, sizes["BM"])
            return blocks, cdiv(self._side, sizes["ROWS"])

        launch(
            kernel, Tiling(f"{height}x{channels} s{self._stride}", grid, _DEFAULT_TILES),
            x=source.values, affine=source.affine, w=self._weights, **arguments,
            IMAGES=images, H=height, OH=self._side, C=channels, STRIDE=self._stride,
        )  # fmt: skip


def _check_layer(conv: nn.Conv2d, source: LazyMap) -> None:
    check_conv(conv, source)
    require(conv.groups == conv.in_channels == conv.out_channels, "groups only with one filter for each channel", conv)
    require(conv.kernel_size == (3, 3), "a depthwise kernel of 3×3", conv)
    require(conv.padding == (1, 1), "a depthwise padding of 1", conv)
    require(conv.stride[0] in (1, 2), "a depthwise stride of 1 or 2", conv)
    from_conv = source.affine is not None and source.grad_sums is not None and source.raw is None
    require(from_conv and source.cap == RELU6, f"batch norm and a ReLU6 straight before {conv}", "another input")
