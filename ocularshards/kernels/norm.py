"""Batch norm's arithmetic on one number for each channel."""

import triton
import triton.language as tl
from torch import Tensor, nn

from ocularshards.kernels.launching import launch
from ocularshards.kernels.tiles import cdiv

_BLOCK = 128


@triton.jit
def _statistics(
    moments,
    affine,
    gamma,
    beta,
    running_mean,
    running_var,
    batches,
    count,
    eps,
    momentum,
    C,
    PITCH,
    BLOCK: tl.constexpr,
    CENTRED: tl.constexpr,
):
    channels = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    ok = channels < C
    mean = tl.load(moments + channels, ok) / count
    variance = tl.maximum(tl.load(moments + C + channels, ok) / count - (0.0 if CENTRED else mean * mean), 0.0)
    inverse = 1 / tl.sqrt(variance + eps)
    scale = tl.load(gamma + channels, ok) * inverse
    tl.store(affine + channels, scale, ok)
    tl.store(affine + PITCH + channels, tl.load(beta + channels, ok) - mean * scale, ok)
    tl.store(affine + 2 * PITCH + channels, mean, ok)
    tl.store(affine + 3 * PITCH + channels, inverse, ok)
    old_mean, old_variance = tl.load(running_mean + channels, ok), tl.load(running_var + channels, ok)
    tl.store(running_mean + channels, old_mean + momentum * (mean - old_mean), ok)
    tl.store(running_var + channels, old_variance + momentum * (variance * count / (count - 1) - old_variance), ok)
    tl.atomic_add(batches, 1, tl.program_id(0) == 0, sem="relaxed")


@triton.jit
def _terms(sums, affine, terms, dgamma, dbeta, count, C, PITCH, BLOCK: tl.constexpr):
    channels = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    ok = channels < C
    total, product = tl.load(sums + channels, ok), tl.load(sums + PITCH + channels, ok)
    scale = tl.load(affine + channels, ok)
    mean, inverse = tl.load(affine + 2 * PITCH + channels, ok), tl.load(affine + 3 * PITCH + channels, ok)
    slope = (product - mean * total) * inverse
    b = -scale * inverse * slope / count
    tl.store(dgamma + channels, slope, ok)
    tl.store(dbeta + channels, total, ok)
    tl.store(terms + channels, scale, ok)
    tl.store(terms + C + channels, b, ok)
    tl.store(terms + 2 * C + channels, -scale * total / count - b * mean, ok)


def forward(norm: nn.BatchNorm2d, moments: Tensor, count: int, affine: Tensor, *, centred: bool = False) -> None:
    """Fill `affine` from Σy and Σy² (or Σ(y − mean)², if `centred`), and update the running statistics."""
    channels = norm.num_features
    launch(
        _statistics, (cdiv(channels, _BLOCK),), moments=moments, affine=affine, gamma=norm.weight, beta=norm.bias,
        running_mean=norm.running_mean, running_var=norm.running_var, batches=norm.num_batches_tracked,
        count=float(count), eps=norm.eps, momentum=norm.momentum, C=channels, PITCH=affine.stride(0), BLOCK=_BLOCK,
        CENTRED=centred,
    )  # fmt: skip


def backward(sums: Tensor, affine: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """From Σg and Σg·y: the terms of a `Gradient`, and the gradients of the norm's weight and bias."""
    channels = sums.shape[1]
    terms, dgamma, dbeta = sums.new_empty(3, channels), sums.new_empty(channels), sums.new_empty(channels)
    launch(
        _terms, (cdiv(channels, _BLOCK),), sums=sums, affine=affine, terms=terms, dgamma=dgamma, dbeta=dbeta,
        count=float(count), C=channels, PITCH=affine.stride(0), BLOCK=_BLOCK,
    )  # fmt: skip
    return terms, dgamma, dbeta
