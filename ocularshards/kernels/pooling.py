"""3×3 max pooling with a stride of 2, on raw values.

The norm and the activation f keep the order of a channel's values, or reverse it where the scale is negative:

    max f(y) = f(s·max(s·y)), where s is the sign of the scale.

So the maximum can be picked before them, and they run on a quarter of the pixels.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from ocularshards.kernels.checks import check_map, check_tensor, require
from ocularshards.kernels.launching import launch
from ocularshards.kernels.lazy import LazyMap
from ocularshards.kernels.tile_ops import in_bounds, wait_for_inputs
from ocularshards.kernels.tiles import Tiles, Tiling, cdiv

_DEFAULT_TILES = {"BM": 16, "BC": 64, "num_warps": 4}


@triton.jit
def _program_tile(M: tl.constexpr, SIDE: tl.constexpr, C: tl.constexpr, BM: tl.constexpr, BC: tl.constexpr):
    """Return this program's pixels, as image, row and column in maps of this SIDE, then its channels and its mask."""
    BLOCKS: tl.constexpr = (C + BC - 1) // BC
    channels = tl.program_id(0) % BLOCKS * BC + tl.arange(0, BC)[None, :]
    pixels = tl.program_id(0) // BLOCKS * BM + tl.arange(0, BM)[:, None]
    ok = in_bounds(pixels, M, BM) & in_bounds(channels, C, BC)
    return pixels // (SIDE * SIDE), pixels // SIDE % SIDE, pixels % SIDE, channels, ok


@triton.jit
def _offsets(image, row, column, channels, ok, SIDE: tl.constexpr, C: tl.constexpr):
    """Return offsets into a map, and a mask that is false in its padding."""
    at = ((image * SIDE + row) * SIDE + column) * C + channels
    inside = ok & (row >= 0) & (row < SIDE) & (column >= 0) & (column < SIDE)
    return at, inside


@triton.jit
def pool_forward(
    x, affine, out, argmax, M: tl.constexpr, H: tl.constexpr, OH: tl.constexpr, C: tl.constexpr, PAD: tl.constexpr,
    BM: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    """Compute out = s·max(s·x) over each window, where s is the sign of the channel's scale.

    x: IMAGES × H × H × C.
    affine: 4 × C.
    out, argmax: IMAGES × OH × OH × C, which is M pixels. `argmax` is the tap that was picked, from 0 to 8, in int8.

    It saves normalising the large map, and keeps one byte an output for the backward pass where PyTorch keeps eight.
    """
    wait_for_inputs()
    image, row, column, channels, ok = _program_tile(M, OH, C, BM, BC)
    sign = tl.where(tl.load(affine + channels, in_bounds(channels, C, BC)) < 0, -1.0, 1.0)
    best = tl.full((BM, BC), -float("inf"), tl.float32)
    best_tap = tl.zeros((BM, BC), tl.int32)
    for tap in tl.static_range(9):
        at, inside = _offsets(image, 2 * row - PAD + tap // 3, 2 * column - PAD + tap % 3, channels, ok, H, C)
        values = tl.load(x + at, inside).to(tl.float32) * sign
        better = inside & (values > best)
        best = tl.where(better, values, best)
        best_tap = tl.where(better, tap, best_tap)
    at, _ = _offsets(image, row, column, channels, ok, OH, C)
    tl.store(out + at, best * sign, ok)
    tl.store(argmax + at, best_tap.to(tl.int8), ok)


@triton.jit
def _load_window(g, argmax, image, row, column, channels, ok, OH: tl.constexpr, C: tl.constexpr):
    """Return a window's gradient, and the tap that it picked."""
    at, inside = _offsets(image, row, column, channels, ok, OH, C)
    return tl.load(g + at, inside, 0.0).to(tl.float32), tl.load(argmax + at, inside, 0)


@triton.jit
def _tap_grad(window, TAP: tl.constexpr):
    """Return the window's gradient where it picked this tap, and 0 elsewhere."""
    return tl.where(window[1] == TAP, window[0], 0.0)


@triton.jit
def pool_backward(
    g, argmax, dx, M: tl.constexpr, H: tl.constexpr, OH: tl.constexpr, C: tl.constexpr, PAD: tl.constexpr,
    BM: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    """Compute dx = the sum of g over the windows that picked that input.

    g, argmax: IMAGES × OH × OH × C.
    dx: IMAGES × H × H × C.

    Each of M = IMAGES·(OH + 1)² positions writes the 2×2 inputs at the start of its window, which four windows cover.
    That saves zeroing dx and adding to it atomically.
    """
    wait_for_inputs()
    image, row, column, channels, ok = _program_tile(M, OH + 1, C, BM, BC)
    own = _load_window(g, argmax, image, row, column, channels, ok, OH, C)
    left = _load_window(g, argmax, image, row, column - 1, channels, ok, OH, C)
    above = _load_window(g, argmax, image, row - 1, column, channels, ok, OH, C)
    corner = _load_window(g, argmax, image, row - 1, column - 1, channels, ok, OH, C)
    gradients = (
        _tap_grad(own, 0) + _tap_grad(left, 2) + _tap_grad(above, 6) + _tap_grad(corner, 8),
        _tap_grad(own, 1) + _tap_grad(above, 7),
        _tap_grad(own, 3) + _tap_grad(left, 5),
        _tap_grad(own, 4),
    )
    for i in tl.static_range(4):
        at, inside = _offsets(image, 2 * row - PAD + i // 2, 2 * column - PAD + i % 2, channels, ok, H, C)
        tl.store(dx + at, gradients[i], inside)


class MaxPool:
    """The pooling of one input. `backward` follows `forward`.

    Args:
        layer: 3×3 with a stride of 2, a padding of 0 or 1, and either `ceil_mode`.
        source: A convolution's output, with its norm still to be applied.
    """

    def __init__(self, layer: nn.MaxPool2d, source: LazyMap):
        if not source.checked:
            _check(layer, source)
        self._source = source
        self._pad, self._side = _padding_and_side(layer, source.values.shape[1])

    def forward(self) -> Tensor:
        """Return the raw values that were picked. The input's norm and activation apply to them."""
        x = self._source.values
        out = x.new_empty(len(x), self._side, self._side, x.shape[3])
        self._argmax = torch.empty_like(out, dtype=torch.int8)
        self._launch(pool_forward, self._side, x=x, affine=self._source.affine, out=out)
        return out

    def backward(self, g: Tensor) -> Tensor:
        """Return the gradient of the input's values, from the gradient `g` of the output's."""
        x = self._source.values
        if not self._source.checked:
            check_tensor("the output's gradient", g, self._argmax.shape, x)
        dx = x.new_empty(x.shape)
        self._launch(pool_backward, self._side + 1, g=g, dx=dx)
        return dx

    def _launch(self, kernel: Any, side: int, **arguments: Any) -> None:
        """Launch over `side` × `side` positions in each image."""
        images, height, _, channels = self._source.values.shape
        positions = images * side * side

        def grid(sizes: Tiles) -> tuple[int]:
            return (cdiv(channels, sizes["BC"]) * cdiv(positions, sizes["BM"]),)

        launch(
            kernel, Tiling(f"{height}x{channels}", grid, _DEFAULT_TILES), argmax=self._argmax, **arguments,
            M=positions, H=height, OH=self._side, C=channels, PAD=self._pad,
        )  # fmt: skip


def _padding_and_side(layer: nn.MaxPool2d, height: int) -> tuple[int, int]:
    pad = layer.padding if isinstance(layer.padding, int) else layer.padding[0]
    span = height + 2 * pad - 3
    steps = cdiv(span, 2) if layer.ceil_mode else span // 2
    return pad, steps + 1


def _check(layer: nn.MaxPool2d, source: LazyMap) -> None:
    check_map("the input", source)
    require(isinstance(layer, nn.MaxPool2d), "a MaxPool2d", layer)
    require(layer.kernel_size in (3, (3, 3)), "a pooling window of 3×3", layer)
    require(layer.stride in (2, (2, 2)), "a pooling stride of 2", layer)
    require(layer.padding in (0, 1, (0, 0), (1, 1)), "a pooling padding of 0 or 1 on all sides", layer)
    require(layer.dilation in (1, (1, 1)), "pooling without dilation", layer)
    require(not layer.return_indices, "pooling without return_indices", "a layer with it")
    height = source.values.shape[1]
    _, side = _padding_and_side(layer, height)
    require(side >= 1, f"an input no smaller than the window of {layer}", f"{height}×{height} pixels")
    from_conv = source.affine is not None and source.raw is None
    require(from_conv, "pooling straight after a convolution and its batch norm", "another input")
