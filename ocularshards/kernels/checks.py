"""The preconditions that the kernels' entries share.

A kernel sees only pointers and a few sizes, so a tensor or a layer that it was not written for gives wrong numbers and
no error. Every entry therefore checks what it is given, unless told that an earlier pass has (`LazyMap.checked`).
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ocularshards.errors import OcularshardsError
from ocularshards.kernels.lazy import LINEAR, RELU, RELU6, LazyGradient, LazyMap

COMPUTE_TYPES = (torch.bfloat16, torch.float16, torch.float32)
# Offsets are 32-bit, and a masked tile reaches past the end of its tensor.
MAX_VALUES = 2**31 - 2**24


def require(condition: bool, need: str, found: object) -> None:
    """Unless `condition` holds, raise an error that says what the kernels `need` and what was `found`."""
    if not condition:
        raise OcularshardsError(f"The fused kernels need {need}, but got {found}.")


def check_tensor(
    name: str,
    tensor: Tensor | None,
    shape: Sequence[int],
    like: Tensor,
    dtype: torch.dtype | None = None,
    *,
    pitched: bool = False,
) -> None:
    """Check the shape, type, device, layout and size of a tensor, if there is one.

    Args:
        name: What to call it in an error.
        tensor: The tensor, or None for an optional one that is absent.
        shape: The shape that it must have.
        like: A tensor on the right device.
        dtype: The type that it must have. By default, that of `like`.
        pitched: Whether it may be some of the channels of a wider tensor. If not, it must be contiguous.
    """
    if tensor is None:
        return
    dtype = dtype or like.dtype
    require(tensor.shape == tuple(shape), f"{name} of shape {tuple(shape)}", tuple(tensor.shape))
    require(tensor.dtype == dtype, f"{name} in {dtype}", tensor.dtype)
    require(tensor.device == like.device, f"{name} on the device {like.device}", tensor.device)
    padded = (*shape[:-1], max(shape[-1], tensor.stride(-2))) if pitched else shape
    laid_out = all(size == 1 or tensor.stride(dim) == math.prod(padded[dim + 1 :]) for dim, size in enumerate(shape))
    # Kernels are given the pitch even where its own dimension has a size of 1.
    laid_out &= not pitched or tensor.stride(-2) == padded[-1]
    require(laid_out, f"{name} contiguous with the channels last", f"strides {tensor.stride()}")
    values = math.prod(padded)
    require(values < MAX_VALUES, f"{name} within reach of 32-bit offsets (a smaller batch)", f"{values:,} values")


def check_values(name: str, values: Tensor, *, pitched: bool = False) -> None:
    """Check that `values` is a square, channels-last feature map in a compute type. Arguments as for `check_tensor`."""
    shape = tuple(values.shape)
    require(len(shape) == 4 and 0 not in shape, f"{name} with images, rows, columns and channels", f"the shape {shape}")
    require(shape[1] == shape[2], f"{name} to be square", f"{shape[1]}×{shape[2]} pixels")
    require(values.dtype in COMPUTE_TYPES, f"{name} in bfloat16, float16 or float32", values.dtype)
    check_tensor(name, values, shape, values, pitched=pitched)


def check_map(name: str, source: LazyMap) -> None:
    """Check that the parts of `source` are as `LazyMap` describes them. An error calls it `name`."""
    values = source.values
    check_values(name, values)
    channels = values.shape[3]
    require(source.cap in (LINEAR, RELU, RELU6), "ReLU, ReLU6 or no activation", f"a cap of {source.cap}")
    check_tensor(f"the scale and shift of {name}", source.affine, (4, channels), values, torch.float32)
    check_tensor(f"the gradient sums of {name}", source.grad_sums, (2, channels), values, torch.float32)
    check_tensor(f"the raw values of {name}", source.raw, values.shape, values)


def check_skip(skip: LazyMap, shape: Sequence[int], like: Tensor) -> None:
    """Check that `skip` can be added to a map of this `shape`, with the type and device of `like`."""
    check_map("the skip branch", skip)
    check_tensor("the skip branch", skip.values, shape, like)
    linear = skip.affine is None or skip.cap == LINEAR
    require(linear, "a skip branch with no activation still to apply", "one with a ReLU")


def check_gradient(gradient: LazyGradient, shape: Sequence[int], like: Tensor) -> None:
    """Check that `gradient` is that of an output of this `shape`, with the type and device of `like`."""
    g, y, coefficients = gradient
    check_tensor("the output's gradient", g, shape, like, pitched=True)
    require((y is None) == (coefficients is None), "a gradient's raw output and coefficients together", "only one")
    if y is not None:
        check_tensor("the raw output", y, shape, like, pitched=True)
        require(y.stride(2) == g.stride(2), f"the raw output at its gradient's pitch of {g.stride(2)}", y.stride(2))
        check_tensor("the gradient's coefficients", coefficients, (3, shape[3]), like, torch.float32)


def check_conv(conv: nn.Conv2d, source: LazyMap) -> None:
    """Check what every kind of convolution needs of the layer `conv` and of its input `source`."""
    check_map("the input", source)
    _, height, _, channels = source.values.shape
    require(isinstance(conv, nn.Conv2d), "a Conv2d", conv)
    require(conv.bias is None, "a convolution without a bias", conv)
    require(conv.dilation == (1, 1), "a convolution without dilation", conv)
    require(conv.padding_mode == "zeros", "padding with zeros", conv)
    require(not isinstance(conv.padding, str), "padding given in pixels", conv)
    for name, sizes in {"kernel": conv.kernel_size, "stride": conv.stride, "padding": conv.padding}.items():
        require(sizes[0] == sizes[1], f"a square {name}", conv)
    require(channels == conv.in_channels, f"{conv.in_channels} input channels for {conv}", channels)
    large_enough = height + 2 * int(conv.padding[0]) >= conv.kernel_size[0]
    require(large_enough, f"an input no smaller than the kernel of {conv}", f"{height}×{height} pixels")
    weight = conv.weight.permute(0, 2, 3, 1)
    check_tensor(f"the weight of {conv}", weight, weight.shape, source.values, torch.float32)
