"""3×3 max pooling with a stride of 2, on raw values.

The norm and the activation keep the order of a channel's values, or reverse it where the scale is negative. So the
winner can be picked before them, and they run on a quarter of the pixels.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ocularshards.kernels.launching import launch
from ocularshards.kernels.maps import Map, within
from ocularshards.kernels.tiles import Tiles, Tiling, cdiv


@triton.jit
def _place(M: tl.constexpr, SIDE: tl.constexpr, C: tl.constexpr, BM: tl.constexpr, BC: tl.constexpr):
    BLOCKS: tl.constexpr = (C + BC - 1) // BC
    channels = tl.program_id(0) % BLOCKS * BC + tl.arange(0, BC)[None, :]
    pixels = tl.program_id(0) // BLOCKS * BM + tl.arange(0, BM)[:, None]
    ok = within(pixels, M, BM) & within(channels, C, BC)
    return pixels // (SIDE * SIDE), pixels // SIDE % SIDE, pixels % SIDE, channels, ok


@triton.jit
def _at(image, row, column, channels, ok, SIDE: tl.constexpr, C: tl.constexpr):
    return ((image * SIDE + row) * SIDE + column) * C + channels, ok & (row >= 0) & (row < SIDE) & (column >= 0) & (
        column < SIDE
    )


@triton.jit
def pool_forward(
    x, affine, out, winners, M: tl.constexpr, H: tl.constexpr, OH: tl.constexpr, C: tl.constexpr, PAD: tl.constexpr,
    BM: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    image, row, column, channels, ok = _place(M, OH, C, BM, BC)
    sign = tl.where(tl.load(affine + channels, within(channels, C, BC)) < 0, -1.0, 1.0)
    best, winner = tl.full((BM, BC), -float("inf"), tl.float32), tl.zeros((BM, BC), tl.int32)
    for tap in tl.static_range(9):
        at, inside = _at(image, 2 * row - PAD + tap // 3, 2 * column - PAD + tap % 3, channels, ok, H, C)
        values = tl.load(x + at, inside).to(tl.float32) * sign
        better = inside & (values > best)
        best, winner = tl.where(better, values, best), tl.where(better, tap, winner)
    at, _ = _at(image, row, column, channels, ok, OH, C)
    tl.store(out + at, best * sign, ok)
    tl.store(winners + at, winner.to(tl.int8), ok)


@triton.jit
def _window(g, winners, image, row, column, channels, ok, OH: tl.constexpr, C: tl.constexpr):
    at, inside = _at(image, row, column, channels, ok, OH, C)
    return tl.load(g + at, inside, 0.0).to(tl.float32), tl.load(winners + at, inside, 0)


@triton.jit
def _won(window, TAP: tl.constexpr):
    return tl.where(window[1] == TAP, window[0], 0.0)


@triton.jit
def pool_backward(
    g, winners, dx, M: tl.constexpr, H: tl.constexpr, OH: tl.constexpr, C: tl.constexpr, PAD: tl.constexpr,
    BM: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    """Each place answers for the 2×2 inputs at the start of its window, which four windows cover."""
    image, row, column, channels, ok = _place(M, OH + 1, C, BM, BC)
    own = _window(g, winners, image, row, column, channels, ok, OH, C)
    left = _window(g, winners, image, row, column - 1, channels, ok, OH, C)
    above = _window(g, winners, image, row - 1, column, channels, ok, OH, C)
    corner = _window(g, winners, image, row - 1, column - 1, channels, ok, OH, C)
    gradients = (
        _won(own, 0) + _won(left, 2) + _won(above, 6) + _won(corner, 8),
        _won(own, 1) + _won(above, 7),
        _won(own, 3) + _won(left, 5),
        _won(own, 4),
    )
    for place in tl.static_range(4):
        at, inside = _at(image, 2 * row - PAD + place // 2, 2 * column - PAD + place % 2, channels, ok, H, C)
        tl.store(dx + at, gradients[place], inside)


def _launch(kernel: Any, large: Tensor, small: Tensor, side: int, pad: int, **operands: Any) -> None:
    images, height, _, channels = large.shape
    pixels = images * side * side

    def grid(sizes: Tiles) -> tuple[int]:
        return (cdiv(channels, sizes["BC"]) * cdiv(pixels, sizes["BM"]),)

    launch(
        kernel,
        lambda: Tiling(f"{height}x{channels}", grid, {"BM": 16, "BC": 64, "num_warps": 4}),
        M=pixels,
        H=height,
        OH=small.shape[1],
        C=channels,
        PAD=pad,
        **operands,
    )


def forward(source: Map, side: int, pad: int) -> tuple[Tensor, Tensor]:
    """The winning raw values, and their places in their windows."""
    out = source.values.new_empty(len(source.values), side, side, source.values.shape[3])
    winners = torch.empty_like(out, dtype=torch.int8)
    _launch(
        pool_forward, source.values, out, side, pad, x=source.values, affine=source.affine, out=out, winners=winners
    )
    return out, winners


def backward(gradient: Tensor, winners: Tensor, shape: torch.Size, pad: int) -> Tensor:
    dx = gradient.new_empty(shape)
    _launch(pool_backward, dx, gradient, gradient.shape[1] + 1, pad, g=gradient, winners=winners, dx=dx)
    return dx
