"""The fused kernels as differentiable layers on lazy maps.

Autograd sees only a map's `values`, and the rest of the map goes along beside them. A map has one reader, whose
backward pass masks and sums its gradient. `FusedPass.conv_with_skip` makes room for a second.
"""

from typing import Any

from torch import Tensor, nn
from torch.autograd import Function

from ocularshards.errors import OcularshardsError
from ocularshards.kernels import elementwise, norm
from ocularshards.kernels.checks import check_conv, require
from ocularshards.kernels.dense import DenseConv, StemConv, output_side
from ocularshards.kernels.depthwise import DepthwiseConv
from ocularshards.kernels.lazy import LINEAR, RELU, LazyGradient, LazyMap
from ocularshards.kernels.pooling import MaxPool
from ocularshards.kernels.projection import Projection
from ocularshards.kernels.workspace import Workspace

# A convolution, its batch norm, and the cap of its activation.
ConvNormAct = tuple[nn.Conv2d, nn.BatchNorm2d, float]


class FusedPass:
    """The layers that have weights, for one forward and one backward pass over the network of `workspace`."""

    def __init__(self, workspace: Workspace):
        self._dtype, self._weights = workspace.dtype, workspace.weights
        self._zeros = workspace.begin_pass().take

    def conv(self, source: LazyMap, layers: ConvNormAct) -> LazyMap:
        """Return `layers` applied to `source`."""
        conv, _, cap = layers
        out = self._empty_output(source, conv, cap)
        values, _ = self._convolve(source, layers, out, with_skip=False)
        return out.with_values(values)

    def conv_with_skip(self, source: LazyMap, layers: ConvNormAct) -> tuple[LazyMap, LazyMap]:
        """Return `layers` applied to `source`, and `source` again for a second reader.

        That reader's gradient comes back through this convolution, which adds it to its own with no further pass.
        """
        conv, _, cap = layers
        out = self._empty_output(source, conv, cap)
        values, skip = self._convolve(source, layers, out, with_skip=True)
        return out.with_values(values), _as_skip(source, skip)

    def concat_convs(self, source: LazyMap, first: ConvNormAct, second: ConvNormAct) -> LazyMap:
        """Apply both `first` and `second` to `source`. They write their channels straight into one map."""
        (first_conv, _, cap), (second_conv, _, second_cap) = first, second
        if not source.checked:
            check_conv(second_conv, source)
            require(cap == second_cap, "one activation for concatenated convolutions", "two")
        out = self._empty_output(source, first_conv, cap, extra_channels=second_conv.out_channels)
        widths = (first_conv.out_channels, second_conv.out_channels)
        assert out.affine is not None and out.grad_sums is not None
        values = out.values.split_with_sizes(widths, -1)
        affine = out.affine.split_with_sizes(widths, -1)
        grad_sums = out.grad_sums.split_with_sizes(widths, -1)
        left_out = LazyMap(values[0], affine[0], cap, grad_sums[0], checked=source.checked)
        right_out = LazyMap(values[1], affine[1], cap, grad_sums[1], checked=source.checked)
        left, skip = self._convolve(source, first, left_out, with_skip=True)
        right, _ = self._convolve(_as_skip(source, skip), second, right_out, with_skip=False)
        return out.with_values(_Concat.apply(left, right, out))

    def project(self, source: LazyMap, conv: nn.Conv2d, batch_norm: nn.BatchNorm2d, skip: LazyMap) -> LazyMap:
        """Return relu(`batch_norm`(`conv`(`source`)) + `skip`), for a 1×1 convolution that widens."""
        if not source.checked:
            check_conv(conv, source)
            require(conv.groups == 1, "a bottleneck to end in a convolution without groups", conv)
        layer = Projection(conv, self._weights[conv], batch_norm, source.detached(), self._zeros)
        values = _Project.apply(
            source.values, skip.values, conv.weight, batch_norm.weight, batch_norm.bias, layer, skip.detached()
        )
        return LazyMap(values, cap=RELU, grad_sums=layer.grad_sums, checked=source.checked)

    def _empty_output(self, source: LazyMap, conv: nn.Conv2d, cap: float, extra_channels: int = 0) -> LazyMap:
        """Return the map for `conv` to write, with room for the `extra_channels` of another convolution."""
        if not source.checked:
            check_conv(conv, source)
        side = output_side(conv, source)
        channels = conv.out_channels + extra_channels
        values = source.values.new_empty((source.values.shape[0], side, side, channels), dtype=self._dtype)
        grad_sums = self._zeros(2 * channels, (2, channels), (channels, 1))
        return LazyMap(values, grad_sums.new_empty((4, channels)), cap, grad_sums, None, source.checked)

    def _convolve(
        self, source: LazyMap, layers: ConvNormAct, out: LazyMap, *, with_skip: bool
    ) -> tuple[Tensor, Tensor]:
        """Fill `out`. Returns its values and, `with_skip`, those of `source`, as autograd knows them."""
        conv, batch_norm, _ = layers
        if not source.checked:
            norm.check_layer(batch_norm, conv.out_channels, out.values.shape[:3].numel(), out.values)
        layer: DenseConv | StemConv | DepthwiseConv
        if conv.groups > 1:
            layer = DepthwiseConv(conv, source.detached(), self._zeros)
        elif conv.in_channels == 3:
            if not source.checked:
                require(not source.values.requires_grad, "a stem's input without a gradient", "one that requires it")
            layer = StemConv(conv, self._weights[conv], source.detached())
        else:
            layer = DenseConv(conv, self._weights[conv], source.detached())
        weight = conv.weight
        moments = self._zeros(2 * conv.out_channels)
        dw = self._zeros(weight.numel(), weight.shape, weight.stride())
        results: tuple[Tensor, Tensor] = _ConvNorm.apply(
            source.values, weight, batch_norm.weight, batch_norm.bias, (layer, batch_norm, out, moments, dw), with_skip
        )
        return results


def add(source: LazyMap, skip: LazyMap) -> LazyMap:
    """Return the sum, without activations, of a convolution's output `source` and a `skip` from `conv_with_skip`.

    The sum's gradient is also that of `source`, so the sum's reader adds to the `grad_sums` of `source`.
    """
    if not source.checked:
        require(source.cap == skip.cap == LINEAR, "a residual sum of maps without activations", "one with a ReLU")
        require(source.raw is None, "a residual sum straight after a convolution", "one after another sum")
        require(skip.grad_sums is None, "a skip branch without layers of its own", "one with a convolution")
    values = _Add.apply(source.values, skip.values, source.detached(), skip.detached())
    return LazyMap(values, grad_sums=source.grad_sums, raw=source.values.detach(), checked=source.checked)


def max_pool(source: LazyMap, layer: nn.MaxPool2d) -> LazyMap:
    """Return `layer` applied to `source`, whose norm and activation stay pending."""
    return source.with_values(_MaxPool.apply(source.values, MaxPool(layer, source.detached())))


def materialize(source: LazyMap, *, averaged: bool = False) -> Tensor:
    """Return `source` as an ordinary tensor: IMAGES × H × H × C, or IMAGES × C if it is `averaged` over its pixels."""
    out: Tensor = _Materialize.apply(source.values, source.detached(), averaged)
    return out


def _as_skip(source: LazyMap, values: Tensor) -> LazyMap:
    """Return `source` for its second reader, which neither masks nor sums the gradient."""
    return LazyMap(values, source.affine, source.cap, None, None, source.checked)


def _pop_saved(ctx: Any) -> Any:
    """Return what the forward pass saved.

    Dropping it frees activations as the pass goes, and lets autograd adopt dw.
    """
    saved = ctx.saved
    if saved is None:
        raise OcularshardsError("The fused kernels allow only one backward pass for each forward pass.")
    ctx.saved = None
    return saved


# The tensors among these functions' arguments are there for autograd. The kernels read the detached maps.


class _ConvNorm(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, gamma: Tensor, beta: Tensor, parts: Any, with_skip: bool
    ) -> tuple[Tensor, Tensor | None]:
        layer, batch_norm, out, moments, dw = parts
        layer.forward(out.values, moments)
        norm.forward(batch_norm, moments, out.values.shape[:3].numel(), out.affine, checked=out.checked)
        ctx.saved = layer, out, dw
        ctx.set_materialize_grads(False)
        if not with_skip:
            return out.values.detach(), None
        if not ctx.needs_input_grad[0]:
            x = x.detach()
        return out.values.detach(), x

    @staticmethod
    def backward(ctx: Any, g: Tensor, dskip: Tensor | None) -> Any:
        layer, out, dw = _pop_saved(ctx)
        assert g.stride() == out.values.stride()
        count = g.shape[:3].numel()
        coefficients, dgamma, dbeta = norm.backward(out.grad_sums, out.affine, count, checked=out.checked)
        dx = layer.backward(LazyGradient(g, out.values, coefficients), dskip, dw)
        return dx, dw.detach(), dgamma, dbeta, None, None


class _Concat(Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, out: LazyMap) -> Tensor:
        ctx.widths = left.shape[3], right.shape[3]
        return out.values.detach()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        return *g.split_with_sizes(ctx.widths, -1), None


class _Add(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, added: Tensor, source: LazyMap, skip: LazyMap) -> Tensor:
        return elementwise.materialize(source, skip)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        return g, g, None, None


class _Project(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        added: Tensor,
        weight: Tensor,
        gamma: Tensor,
        beta: Tensor,
        layer: Projection,
        skip: LazyMap,
    ) -> Tensor:
        ctx.saved = layer, skip, weight.shape, weight.stride()
        return layer.forward(skip)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        layer, skip, weight_shape, weight_strides = _pop_saved(ctx)
        dx, dw, dgamma, dbeta = layer.backward(g)
        dskip = elementwise.accumulate_norm_grads(skip, g)
        return dx, dskip, dw.as_strided(weight_shape, weight_strides), dgamma, dbeta, None, None


class _MaxPool(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: MaxPool) -> Tensor:
        ctx.saved = layer
        return layer.forward()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        return _pop_saved(ctx).backward(g), None


class _Materialize(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, source: LazyMap, averaged: bool) -> Tensor:
        ctx.saved = source
        return elementwise.average(source) if averaged else elementwise.materialize(source)

    @staticmethod
    def backward(ctx: Any, dz: Tensor) -> Any:
        return elementwise.accumulate_norm_grads(_pop_saved(ctx), dz.contiguous()), None, None
