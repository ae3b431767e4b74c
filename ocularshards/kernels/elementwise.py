"""Single passes over a map, for where its norm or its gradient cannot ride on a convolution."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ocularshards.kernels import tiles
from ocularshards.kernels.launching import launch
from ocularshards.kernels.maps import (
    LINEAR,
    Gradient,
    Map,
    activated,
    add_columns,
    hand_back,
    load_gradient,
    new_totals,
    publish_totals,
    within,
)
from ocularshards.kernels.tiles import Tiling, cdiv


@triton.jit
def _columns(C: tl.constexpr, BC: tl.constexpr):
    channels = tl.program_id(0) * BC + tl.arange(0, BC)[None, :]
    return channels, within(channels, C, BC)


@triton.jit
def settle_forward(
    x, affine, skip, skip_affine, out, totals, CAP: tl.constexpr,
    M: tl.constexpr, C: tl.constexpr, BM: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    channels, channels_ok = _columns(C, BC)
    total = tl.zeros((BM, BC), tl.float32)
    for first in range(tl.program_id(1) * BM, M, tl.num_programs(1) * BM):
        rows = first + tl.arange(0, BM)[:, None]
        at, ok = rows * C + channels, within(rows, M, BM) & channels_ok
        z = activated(tl.load(x + at, ok), affine, channels, channels_ok, C, CAP)
        if skip is not None:
            z += activated(tl.load(skip + at, ok), skip_affine, channels, channels_ok, C, 0)
        rounded = z.to(out.dtype.element_ty)
        tl.store(out + at, rounded, ok)
        total += tl.where(ok, rounded.to(tl.float32), 0.0)
    if totals is not None:
        add_columns(totals + channels, total, channels_ok)


@triton.jit
def settle_backward(
    g, x, affine, skip, sums, raw, dx, CAP: tl.constexpr, SHARED: tl.constexpr,
    M: tl.constexpr, C: tl.constexpr, BM: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    channels, channels_ok = _columns(C, BC)
    total, product = new_totals(BM, BC, True)
    for first in range(tl.program_id(1) * BM, M, tl.num_programs(1) * BM):
        rows = first + tl.arange(0, BM)[:, None]
        at, ok = rows * C + channels, within(rows, M, BM) & channels_ok
        gradient = tl.load(g + rows // SHARED * C + channels, ok, 0.0).to(tl.float32) * (1 / SHARED)
        values = tl.load(x + at, ok, 0.0)
        z = activated(values, affine, channels, channels_ok, C, CAP)
        gradient, weighted = hand_back(dx, gradient, values, z, skip, sums, raw, at, ok, CAP)
        total += gradient
        product += weighted
    if sums is not None:
        publish_totals(sums, total, product, channels, channels_ok, C)


@triton.jit
def gradient_forward(
    g, y, terms, out, PITCH: tl.constexpr, M: tl.constexpr, C: tl.constexpr, BM: tl.constexpr, BC: tl.constexpr
):
    channels, channels_ok = _columns(C, BC)
    for first in range(tl.program_id(1) * BM, M, tl.num_programs(1) * BM):
        rows = first + tl.arange(0, BM)[:, None]
        rows_ok = within(rows, M, BM)
        tile = load_gradient(g, y, terms, rows, rows_ok, channels, channels_ok, C, PITCH)
        tl.store(out + rows * C + channels, tile, rows_ok & channels_ok)


@triton.jit
def _average(
    x, affine, out, CAP: tl.constexpr, PIXELS: tl.constexpr, C: tl.constexpr, BM: tl.constexpr, BC: tl.constexpr
):
    channels, channels_ok = _columns(C, BC)
    total = tl.zeros((BM, BC), tl.float32)
    for first in range(0, PIXELS, BM):
        pixels = first + tl.arange(0, BM)[:, None]
        ok = within(pixels, PIXELS, BM) & channels_ok
        values = tl.load(x + (tl.program_id(1) * PIXELS + pixels) * C + channels, ok)
        total += tl.where(ok, activated(values, affine, channels, channels_ok, C, CAP), 0.0)
    tl.store(out + tl.program_id(1) * C + channels, tl.sum(total, 0, keep_dims=True) / PIXELS, channels_ok)


def _launch(kernel: Any, like: Tensor, variant: str, **arguments: Any) -> None:
    images, height, width, channels = like.shape
    rows = images * height * width

    def tiling() -> Tiling:
        across = tiles.block(channels, 128)
        return Tiling(
            f"{height}x{channels}{variant}",
            lambda sizes: tiles.spread(rows, cdiv(channels, sizes["BC"]), sizes),
            {"BM": 4096 // across, "BC": across, "WAVES": 4, "num_warps": 8},
        )

    launch(kernel, tiling, M=rows, C=channels, **arguments)


def settle(source: Map, skip: Map | None = None, totals: Tensor | None = None) -> Tensor:
    """What `source` stands for, plus what a linear `skip` stands for. Each channel's sum is added to `totals`."""
    out = torch.empty_like(source.values)
    added = {"skip": skip and skip.values, "skip_affine": skip and skip.affine}
    variant = " skip" if skip else "" if totals is None else " totals"
    _launch(settle_forward, out, variant, **source.operands(), **added, out=out, totals=totals)
    return out


def pay(source: Map, gradient: Tensor, skip: Tensor | None = None) -> Tensor:
    """The gradient of `source` with its debts paid. `gradient` may be that of its average, N × C."""
    shared = source.values.shape[1:3].numel() if gradient.ndim == 2 else 1
    unchanged = skip is None and shared == 1 and (source.sums is None or source.cap == LINEAR)
    dx = None if unchanged else torch.empty_like(source.values)
    if dx is not None or source.sums is not None:
        variant = f" {int(dx is not None)}{int(skip is not None)}{int(source.raw is not None)}{int(shared > 1)}"
        operands = {**source.operands(), **source.debts(), "skip": skip, "dx": dx, "SHARED": shared}
        _launch(settle_backward, source.values, variant, g=gradient, **operands)
    return gradient if dx is None else dx


def whole(gradient: Gradient) -> Tensor:
    out = gradient.g.new_empty(gradient.g.shape)
    _launch(gradient_forward, out, "", **gradient.operands(), out=out)
    return out


def average(source: Map) -> Tensor:
    images, height, width, channels = source.values.shape
    out = source.values.new_empty(images, channels)
    grid = (cdiv(channels, 128), images)
    launch(_average, grid, **source.operands(), out=out, PIXELS=height * width, C=channels, BM=32, BC=128)
    return out
