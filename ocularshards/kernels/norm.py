"""Batch norm's arithmetic on one number for each channel. The formulas are derived in `lazy`."""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from ocularshards.kernels.checks import check_tensor, require
from ocularshards.kernels.launching import launch
from ocularshards.kernels.tile_ops import wait_for_inputs
from ocularshards.kernels.tiles import cdiv

_BLOCK = 128


@triton.jit
def norm_statistics(
    moments, affine, gamma, beta, running_mean, running_var, batches, count, eps, momentum, C, PITCH,
    BLOCK: tl.constexpr, CENTRED: tl.constexpr,
):  # fmt: skip
    """Compute mean = Σy/count, variance = Σy²/count − mean², and from them scale, shift and the running statistics.

    moments: 2 × C, Σy and Σy². If CENTRED, the second row is Σ(y − mean)².
    affine: 4 × C at PITCH, written with scale, shift, mean and r.
    gamma, beta, running_mean, running_var: C. The last two are updated, and so is the counter `batches`.

    It saves reading y for its statistics, and the separate launches that update the buffers.
    """
    wait_for_inputs()
    channels = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    ok = channels < C
    mean = tl.load(moments + channels, ok) / count
    second_moment = tl.load(moments + C + channels, ok) / count
    variance = tl.maximum(second_moment - (0.0 if CENTRED else mean * mean), 0.0)
    rstd = 1 / tl.sqrt(variance + eps)
    scale = tl.load(gamma + channels, ok) * rstd
    tl.store(affine + channels, scale, ok)
    tl.store(affine + PITCH + channels, tl.load(beta + channels, ok) - mean * scale, ok)
    tl.store(affine + 2 * PITCH + channels, mean, ok)
    tl.store(affine + 3 * PITCH + channels, rstd, ok)
    old_mean = tl.load(running_mean + channels, ok)
    old_variance = tl.load(running_var + channels, ok)
    tl.store(running_mean + channels, old_mean + momentum * (mean - old_mean), ok)
    tl.store(running_var + channels, old_variance + momentum * (variance * count / (count - 1) - old_variance), ok)
    tl.atomic_add(batches, 1, tl.program_id(0) == 0, sem="relaxed")


@triton.jit
def norm_coefficients(grad_sums, affine, coefficients, dgamma, dbeta, count, C, PITCH, BLOCK: tl.constexpr):
    """Compute dbeta = Σg, dgamma = r·(Σg·y − mean·Σg), and the a, b and c of dy = a·g + b·y + c.

    grad_sums: 2 × C at PITCH, Σg and Σg·y.
    affine: 4 × C at PITCH.
    coefficients: 3 × C, written. So are dgamma and dbeta: C.

    It saves both of the passes that batch norm's backward makes over g and y.
    """
    wait_for_inputs()
    channels = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    ok = channels < C
    sum_g = tl.load(grad_sums + channels, ok)
    sum_gy = tl.load(grad_sums + PITCH + channels, ok)
    scale = tl.load(affine + channels, ok)
    mean = tl.load(affine + 2 * PITCH + channels, ok)
    rstd = tl.load(affine + 3 * PITCH + channels, ok)
    gamma_grad = (sum_gy - mean * sum_g) * rstd
    b = -scale * rstd * gamma_grad / count
    tl.store(dgamma + channels, gamma_grad, ok)
    tl.store(dbeta + channels, sum_g, ok)
    tl.store(coefficients + channels, scale, ok)
    tl.store(coefficients + C + channels, b, ok)
    tl.store(coefficients + 2 * C + channels, -scale * sum_g / count - b * mean, ok)


def check_layer(norm: nn.BatchNorm2d, channels: int, count: int, like: Tensor) -> None:
    """Check that `norm` can take `count` values in each of so many `channels`, on the device of `like`."""
    require(isinstance(norm, nn.BatchNorm2d), "a BatchNorm2d after each convolution", norm)
    require(norm.weight is not None and norm.bias is not None, "batch norm with an affine weight and bias", norm)
    tracking = norm.track_running_stats and norm.running_mean is not None and norm.running_var is not None
    require(tracking, "batch norm with running statistics", norm)
    require(norm.momentum is not None, "batch norm with a momentum", norm)
    require(norm.training, "batch norm in training mode", f"{norm} in evaluation mode")
    require(norm.num_features == channels, f"batch norm of {channels} channels", norm)
    require(count > 1, "more than one value in each channel for batch norm", count)
    for name in ("weight", "bias", "running_mean", "running_var"):
        check_tensor(f"batch norm's {name}", getattr(norm, name), (channels,), like, torch.float32)


def forward(
    norm: nn.BatchNorm2d, moments: Tensor, count: int, affine: Tensor, *, centred: bool = False, checked: bool = False
) -> None:
    """Turn a batch's sums into a scale and a shift, and update the running statistics.

    Args:
        norm: The layer, in training mode.
        moments: 2·C values, Σy and then Σy².
        count: How many values each sum is over.
        affine: 4 × C, to fill as for a `LazyMap`. It may be some of the columns of a wider one.
        centred: Whether the second sums are Σ(y − mean)².
        checked: Skip the checks.
    """
    channels = affine.shape[-1]
    if not checked:
        check_layer(norm, channels, count, affine)
        check_tensor("the moments", moments, (2 * channels,), affine, torch.float32)
        check_tensor("the scale and shift", affine, (4, channels), affine, torch.float32, pitched=True)
    launch(
        norm_statistics, (cdiv(channels, _BLOCK),), moments=moments, affine=affine, gamma=norm.weight, beta=norm.bias,
        running_mean=norm.running_mean, running_var=norm.running_var, batches=norm.num_batches_tracked,
        count=float(count), eps=norm.eps, momentum=norm.momentum, C=channels, PITCH=affine.stride(0), BLOCK=_BLOCK,
        CENTRED=centred,
    )  # fmt: skip


def backward(grad_sums: Tensor, affine: Tensor, count: int, *, checked: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """Return the coefficients of a `LazyGradient`, and the gradients of the norm's weight and bias.

    Args:
        grad_sums: 2 × C, Σg and Σg·y, at the pitch of `affine`.
        affine: 4 × C, from `forward`.
        count: How many values each sum is over.
        checked: Skip the checks.
    """
    channels, pitch = affine.shape[-1], affine.stride(0)
    if not checked:
        check_tensor("the scale and shift", affine, (4, channels), affine, torch.float32, pitched=True)
        check_tensor("the gradient sums", grad_sums, (2, channels), affine, pitched=True)
        require(grad_sums.stride(0) == pitch, f"the gradient sums at a pitch of {pitch}", grad_sums.stride(0))
        require(count > 1, "more than one value in each channel for batch norm", count)
    coefficients = affine.new_empty(3, channels)
    dgamma, dbeta = affine.new_empty(channels), affine.new_empty(channels)
    launch(
        norm_coefficients, (cdiv(channels, _BLOCK),), grad_sums=grad_sums, affine=affine, coefficients=coefficients,
        dgamma=dgamma, dbeta=dbeta, count=float(count), C=channels, PITCH=pitch, BLOCK=_BLOCK,
    )  # fmt: skip
    return coefficients, dgamma, dbeta
