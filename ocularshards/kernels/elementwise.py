"""Single passes over a map, for where its norm or its gradient cannot be fused into a convolution."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ocularshards.kernels import tiles
from ocularshards.kernels.checks import check_gradient, check_map, check_skip, check_tensor, check_values, require
from ocularshards.kernels.launching import launch
from ocularshards.kernels.lazy import LINEAR, LazyGradient, LazyMap
from ocularshards.kernels.tile_ops import (
    atomic_add_columns,
    atomic_add_sums,
    in_bounds,
    load_dy,
    normalize,
    store_input_grad,
    wait_for_inputs,
    zero_sums,
)
from ocularshards.kernels.tiles import Tiles, Tiling, cdiv

# CUDA's limit on the second dimension of a grid.
_MAX_GRID_ROWS = 65_535


@triton.jit
def _program_channels(C: tl.constexpr, BC: tl.constexpr):
    """Return this program's channels, and their mask."""
    channels = tl.program_id(0) * BC + tl.arange(0, BC)[None, :]
    return channels, in_bounds(channels, C, BC)


@triton.jit
def materialize_forward(
    x, affine, skip, skip_affine, out, channel_sums, CAP: tl.constexpr,
    M: tl.constexpr, C: tl.constexpr, BM: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    """Compute out = activation(x·scale + shift) + (skip·scale + shift), each map with its own scale and shift.

    x, skip, out: M × C. `skip` is optional.
    affine, skip_affine: 4 × C, optional.
    channel_sums: C, optional. The sum of each column of `out` is added to it.

    One pass does the work of two norms, an activation, a residual sum and a reduction.
    """
    wait_for_inputs()
    channels, channels_ok = _program_channels(C, BC)
    total = tl.zeros((BM, BC), tl.float32)
    for first in range(tl.program_id(1) * BM, M, tl.num_programs(1) * BM):
        rows = first + tl.arange(0, BM)[:, None]
        at = rows * C + channels
        ok = in_bounds(rows, M, BM) & channels_ok
        z = normalize(tl.load(x + at, ok), affine, channels, channels_ok, C, CAP)
        if skip is not None:
            z += normalize(tl.load(skip + at, ok), skip_affine, channels, channels_ok, C, 0)
        rounded = z.to(out.dtype.element_ty)
        tl.store(out + at, rounded, ok)
        total += tl.where(ok, rounded.to(tl.float32), 0.0)
    if channel_sums is not None:
        atomic_add_columns(channel_sums + channels, total, channels_ok)


@triton.jit
def materialize_backward(
    dz, x, affine, dskip, grad_sums, raw, dx, CAP: tl.constexpr, PIXELS: tl.constexpr,
    M: tl.constexpr, C: tl.constexpr, BM: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    """Compute dx = dz/PIXELS + dskip.

    With `grad_sums`, that is masked by the activation, and Σdx and Σdx·y are added to them.

    dz: M/PIXELS × C. Each row is the gradient of an average over PIXELS rows of the map, or of one row.
    x, dskip, raw, dx: M × C, all but `x` optional. y is `raw`, or else `x`.
    affine: 4 × C, and grad_sums: 2 × C, both optional.

    One pass does the backward work of an average, a branch, an activation and batch norm's reduction.
    """
    wait_for_inputs()
    channels, channels_ok = _program_channels(C, BC)
    sum_g, sum_gy = zero_sums(BM, BC, True)
    for first in range(tl.program_id(1) * BM, M, tl.num_programs(1) * BM):
        rows = first + tl.arange(0, BM)[:, None]
        at = rows * C + channels
        ok = in_bounds(rows, M, BM) & channels_ok
        gradient = tl.load(dz + rows // PIXELS * C + channels, ok, 0.0).to(tl.float32) * (1 / PIXELS)
        values = tl.load(x + at, ok, 0.0)
        z = normalize(values, affine, channels, channels_ok, C, CAP)
        gradient, times_y = store_input_grad(dx, gradient, values, z, dskip, grad_sums, raw, at, ok, CAP)
        sum_g += gradient
        sum_gy += times_y
    if grad_sums is not None:
        atomic_add_sums(grad_sums, sum_g, sum_gy, channels, channels_ok, C)


@triton.jit
def materialize_dy(
    g, y, coefficients, out, PITCH: tl.constexpr, M: tl.constexpr, C: tl.constexpr, BM: tl.constexpr, BC: tl.constexpr
):
    """Compute out = a·g + b·y + c.

    g, y: M × C at PITCH.
    coefficients: 3 × C.
    out: M × C.

    It lets cuDNN and cuBLAS read dy, and saves kernels that load each tile many times from loading both g and y.
    """
    wait_for_inputs()
    channels, channels_ok = _program_channels(C, BC)
    for first in range(tl.program_id(1) * BM, M, tl.num_programs(1) * BM):
        rows = first + tl.arange(0, BM)[:, None]
        rows_ok = in_bounds(rows, M, BM)
        dy = load_dy(g, y, coefficients, rows, rows_ok, channels, channels_ok, C, PITCH)
        tl.store(out + rows * C + channels, dy, rows_ok & channels_ok)


@triton.jit
def average_forward(
    x, affine, out, CAP: tl.constexpr, PIXELS: tl.constexpr, C: tl.constexpr, BM: tl.constexpr, BC: tl.constexpr
):
    """Compute out = the mean of activation(x·scale + shift) over each image's pixels.

    x: IMAGES × PIXELS × C.
    affine: 4 × C, optional.
    out: IMAGES × C.

    The network's last map is never stored normalised.
    """
    wait_for_inputs()
    channels, channels_ok = _program_channels(C, BC)
    total = tl.zeros((BM, BC), tl.float32)
    for first in range(0, PIXELS, BM):
        pixels = first + tl.arange(0, BM)[:, None]
        ok = in_bounds(pixels, PIXELS, BM) & channels_ok
        values = tl.load(x + (tl.program_id(1) * PIXELS + pixels) * C + channels, ok)
        total += tl.where(ok, normalize(values, affine, channels, channels_ok, C, CAP), 0.0)
    tl.store(out + tl.program_id(1) * C + channels, tl.sum(total, 0, keep_dims=True) / PIXELS, channels_ok)


def _launch(kernel: Any, like: Tensor, variant: str, **arguments: Any) -> None:
    """Launch over a map with the shape of `like`. `variant` ends the launch's key in the tables of tile sizes."""
    images, height, width, channels = like.shape
    rows = images * height * width

    def grid(sizes: Tiles) -> tuple[int, int]:
        return tiles.strided_grid(rows, cdiv(channels, sizes["BC"]), sizes)

    columns = tiles.block_size(channels, 128)
    default = {"BM": 4096 // columns, "BC": columns, "WAVES": 4, "num_warps": 8}
    launch(kernel, Tiling(f"{height}x{channels}{variant}", grid, default), M=rows, C=channels, **arguments)


def materialize(source: LazyMap, skip: LazyMap | None = None, channel_sums: Tensor | None = None) -> Tensor:
    """Return the tensor that a lazy map stands for.

    Args:
        source: The map.
        skip: A map of the same shape to add, with no activation still to apply.
        channel_sums: C values, to which the result's sum over each channel is added.
    """
    x = source.values
    if not source.checked:
        check_map("the input", source)
        check_tensor("the channel sums", channel_sums, x.shape[3:], x, torch.float32)
        if skip is not None:
            check_skip(skip, x.shape, x)
    variant = "" if channel_sums is None else " channel_sums"
    skip_values = skip_affine = None
    if skip is not None:
        variant, skip_values, skip_affine = " skip", skip.values, skip.affine
    out = torch.empty_like(x)
    _launch(
        materialize_forward, out, variant, **source.arguments(), skip=skip_values, skip_affine=skip_affine, out=out,
        channel_sums=channel_sums,
    )  # fmt: skip
    return out


def accumulate_norm_grads(source: LazyMap, dz: Tensor, dskip: Tensor | None = None) -> Tensor:
    """Go back through `materialize` or `average`: add to the map's `grad_sums`, and return its gradient g.

    Args:
        source: The map that was read.
        dz: The gradient of the materialized map, or of its average (IMAGES × C).
        dskip: The gradient from the map's second reader, to add.
    """
    x = source.values
    averaged = dz.ndim == 2
    if not source.checked:
        check_map("the input", source)
        check_tensor("the output's gradient", dz, (len(x), x.shape[3]) if averaged else x.shape, x)
        check_tensor("the skip branch's gradient", dskip, x.shape, x)
    masked = source.grad_sums is not None and source.cap != LINEAR
    dx = torch.empty_like(x) if averaged or masked or dskip is not None else None
    if dx is None and source.grad_sums is None:
        return dz
    pixels = x.shape[1:3].numel() if averaged else 1
    variant = "" if dx is None else " dx"
    if dskip is not None:
        variant += " skip"
    if source.raw is not None:
        variant += " raw"
    if pixels > 1:
        variant += " averaged"
    _launch(materialize_backward, x, variant, dz=dz, **source.backward_arguments(), dskip=dskip, dx=dx, PIXELS=pixels)
    return dz if dx is None else dx


def materialize_gradient(gradient: LazyGradient, *, checked: bool = False) -> Tensor:
    """Return the contiguous dy that `gradient` stands for. `checked` skips the checks."""
    g = gradient.g
    if not checked:
        check_values("the output's gradient", g, pitched=True)
        check_gradient(gradient, g.shape, g)
    out = g.new_empty(g.shape)
    _launch(materialize_dy, out, "", **gradient.arguments(), out=out)
    return out


def average(source: LazyMap) -> Tensor:
    """Return the global average pool of what `source` stands for: IMAGES × C."""
    if not source.checked:
        check_map("the input", source)
        require(len(source.values) <= _MAX_GRID_ROWS, f"at most {_MAX_GRID_ROWS:,} images", len(source.values))
    images, height, width, channels = source.values.shape
    out = source.values.new_empty(images, channels)
    grid = (cdiv(channels, 128), images)
    launch(average_forward, grid, **source.arguments(), out=out, PIXELS=height * width, C=channels, BM=32, BC=128)
    return out
