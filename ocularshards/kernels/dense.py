"""A convolution over all channels as a layer, and the algorithms that its backward pass can take.

A 1×1 convolution with a stride of 1 has four, of which the tables of tile sizes name the fastest for each shape:

    fused: one kernel gives both gradients from one read of g, y and x;
    split: a kernel for each gradient, each computing dy as it loads;
    materialized: dy is stored first, and then read by a kernel for each gradient;
    cublas: the same, with cuBLAS for the weights' gradient.

All other convolutions leave their backward pass to cuDNN.
"""

from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from ocularshards.kernels import elementwise
from ocularshards.kernels.checks import check_conv, check_gradient, check_tensor, require
from ocularshards.kernels.gemm import MAX_FUSED_OUTPUTS, ImplicitGemm
from ocularshards.kernels.launching import overlap, run_fastest
from ocularshards.kernels.lazy import LazyGradient, LazyMap


def output_side(conv: nn.Conv2d, source: LazyMap) -> int:
    """Return the height and width of what `conv` makes of `source`. Both must have passed `check_conv`."""
    return (source.values.shape[1] + 2 * int(conv.padding[0]) - conv.kernel_size[0]) // conv.stride[0] + 1


class DenseConv:
    """The convolution of one input, over all of its channels.

    Args:
        conv: The layer, without bias, groups or dilation.
        weights: Its weights in the compute type, N × KH × KW × C.
        source: The input.
    """

    def __init__(self, conv: nn.Conv2d, weights: Tensor, source: LazyMap):
        if not source.checked:
            _check_layer(conv, weights, source)
        self._conv, self._weights, self._source = conv, weights, source
        side = output_side(conv, source)
        if conv.kernel_size != (1, 1):
            # Applying the norm for each of nine taps would cost more than a pass that stores it.
            source = LazyMap(self._materialized_input, checked=source.checked)
        self._gemm = ImplicitGemm(weights, source, side, conv.stride[0], int(conv.padding[0]))
        self.forward = self._gemm.forward

    @cached_property
    def _materialized_input(self) -> Tensor:
        return self._source.values if self._source.affine is None else elementwise.materialize(self._source)

    def backward(self, gradient: LazyGradient, dskip: Tensor | None, dw: Tensor) -> Tensor:
        """Return the input's gradient g, and add to the input's `grad_sums`.

        Args:
            gradient: The output's.
            dskip: The gradient from the input's second reader, to add.
            dw: Zeros with the shape and strides of the layer's weight, to fill with its gradient.
        """
        gemm, checked = self._gemm, self._source.checked
        if not checked:
            _check_backward(self._conv, gemm, gradient, dw)
        if self._conv.kernel_size != (1, 1) or self._conv.stride != (1, 1):
            return self._cudnn_backward(gradient, dskip, dw)

        def split(weight_gradient: Callable[[LazyGradient, Tensor], None], materialize: bool) -> Tensor:
            dy = gradient
            if materialize:
                dy = LazyGradient(elementwise.materialize_gradient(gradient, checked=checked))
            return overlap(lambda: weight_gradient(dy, dw), lambda: gemm.input_gradient(dy, dskip))

        algorithms = {
            "split": partial(split, gemm.weight_gradient, False),
            "materialized": partial(split, gemm.weight_gradient, True),
        }
        if self._source.affine is None:
            algorithms["cublas"] = partial(split, self._cublas_weight_gradient, True)
        if gemm.n <= MAX_FUSED_OUTPUTS:
            algorithms["fused"] = partial(gemm.both_gradients, gradient, dskip, dw)
        default = "fused" if gemm.n <= 128 else "split"
        return run_fastest(gemm.key + gemm.input_variant(dskip), default, algorithms)

    def _cublas_weight_gradient(self, dy: LazyGradient, dw: Tensor) -> None:
        dw.flatten(1).copy_(dy.g.flatten(0, 2).T @ self._source.values.flatten(0, 2))

    def _cudnn_backward(self, gradient: LazyGradient, dskip: Tensor | None, dw: Tensor) -> Tensor:
        dy = elementwise.materialize_gradient(gradient, checked=self._source.checked).permute(0, 3, 1, 2)
        x = self._materialized_input.permute(0, 3, 1, 2)
        weights = self._weights.permute(0, 3, 1, 2)
        # The bias's size, stride, padding, dilation, whether it is transposed, the output's padding, and groups.
        settings = (None, self._conv.stride, self._conv.padding, (1, 1), False, (0, 0), 1)
        convolution_backward = torch.ops.aten.convolution_backward.default

        def weight_gradient() -> None:
            dw.copy_(convolution_backward(dy, x, weights, *settings, [False, True, False])[1])

        def input_gradient() -> Tensor:
            dz = convolution_backward(dy, x, weights, *settings, [True, False, False])[0]
            return elementwise.accumulate_norm_grads(self._source, dz.permute(0, 2, 3, 1).contiguous(), dskip)

        return overlap(weight_gradient, input_gradient)


class StemConv:
    """The convolution of the images, which get no gradient.

    The images and the weights are padded with a fourth channel and one more column, so that a patch's rows load as
    vectors. The arguments are as for `DenseConv`, but the images may be in any compute type.
    """

    def __init__(self, conv: nn.Conv2d, weights: Tensor, source: LazyMap):
        if not source.checked:
            _check_layer(conv, weights, source)
            require(conv.in_channels == 3, "a stem with three input channels", conv)
            require(conv.kernel_size != (1, 1), "a stem larger than 1×1", conv)
            is_images = source.affine is None and source.grad_sums is None
            require(is_images, "three input channels only in the stem", f"{conv} after another layer")
        self._conv = conv
        pad = int(conv.padding[0])
        images = functional.pad(source.values.to(weights.dtype), (0, 1, pad, pad + 1, pad, pad + 1))
        weights = functional.pad(weights, (0, 1, 0, 1))
        padded = LazyMap(images, checked=source.checked)
        self._gemm = ImplicitGemm(weights, padded, output_side(conv, source), conv.stride[0])
        self.forward = self._gemm.forward

    def backward(self, gradient: LazyGradient, dskip: Tensor | None, dw: Tensor) -> None:
        """Fill `dw`. The arguments are as for `DenseConv.backward`."""
        if not self._gemm.source.checked:
            _check_backward(self._conv, self._gemm, gradient, dw)
        padded = dw.new_zeros(self._gemm.weights.shape)
        self._gemm.weight_gradient(gradient, padded)
        dw.copy_(padded[:, :, :-1, :-1].permute(0, 3, 1, 2))


def _check_layer(conv: nn.Conv2d, weights: Tensor, source: LazyMap) -> None:
    check_conv(conv, source)
    require(conv.groups == 1, "a dense convolution without groups", conv)
    shape = (conv.out_channels, *conv.kernel_size, conv.in_channels)
    check_tensor("the weights", weights, shape, source.values, weights.dtype)


def _check_backward(conv: nn.Conv2d, gemm: ImplicitGemm, gradient: LazyGradient, dw: Tensor) -> None:
    check_gradient(gradient, gemm.output_shape, gemm.weights)
    require(
        dw.shape == conv.weight.shape, f"the weights' gradient of shape {tuple(conv.weight.shape)}", tuple(dw.shape)
    )
    dw = dw.permute(0, 2, 3, 1)
    check_tensor("the weights' gradient", dw, dw.shape, gemm.weights, torch.float32)
