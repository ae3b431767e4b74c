"""The fused kernels as differentiable layers on maps."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

from ocularshards.kernels import dense, depthwise, elementwise, norm, pooling
from ocularshards.kernels.maps import LINEAR, RELU, Gradient, Map
from ocularshards.kernels.projection import Projection

# A convolution, its batch norm, and the cap of its activation.
Unit = tuple[nn.Conv2d, nn.BatchNorm2d, float]


def _accumulators(conv: nn.Conv2d) -> int:
    """No less than a convolution takes, whichever layer runs it."""
    outputs, inputs = conv.weight.shape[:2]
    extra = 9 * outputs if conv.groups > 1 else inputs * (inputs + 2) if outputs > inputs else 0
    return conv.weight.numel() + 4 * outputs + extra + 6 * 32


class Buffers:
    """What all passes over one network share: its dense weights in the compute type, N × rows × columns × C."""

    def __init__(self, network: nn.Module, dtype: torch.dtype):
        convs = [module for module in network.modules() if isinstance(module, nn.Conv2d)]
        dense_convs = [conv for conv in convs if conv.groups == 1]
        self.dtype, self.accumulators = dtype, sum(map(_accumulators, convs))
        self.masters = [conv.weight.detach() for conv in dense_convs]
        self.copies = [torch.empty_like(weights, dtype=dtype) for weights in self.masters]
        self.weights = {conv: copy.permute(0, 2, 3, 1) for conv, copy in zip(dense_convs, self.copies, strict=True)}


class Pass:
    """One forward and backward pass: the weights cast in one launch, and all accumulators zeroed in another."""

    def __init__(self, buffers: Buffers):
        torch._foreach_copy_(buffers.copies, buffers.masters)
        self._dtype, self._weights = buffers.dtype, buffers.weights
        self._zeros = buffers.masters[0].new_zeros(buffers.accumulators)
        self._used = 0

    def _take(self, count: int, shape: tuple[int, ...] | None = None, strides: tuple[int, ...] = (1,)) -> Tensor:
        start, self._used = self._used, self._used + count + -count % 32
        return self._zeros.as_strided(shape or (count,), strides, start)

    def _blank(self, source: Map, conv: nn.Conv2d, channels: int, cap: float) -> Map:
        images, height, _, _ = source.values.shape
        side = (height + 2 * int(conv.padding[0]) - conv.kernel_size[0]) // conv.stride[0] + 1
        values = source.values.new_empty((images, side, side, channels), dtype=self._dtype)
        sums = self._take(2 * channels, (2, channels), (channels, 1))
        return Map(values, self._zeros.new_empty((4, channels)), cap, sums)

    def fork(self, source: Map, unit: Unit, out: Map | None = None) -> tuple[Map, Map]:
        """The unit's output, and `source` again for a second reader, whose gradient is added at no pass of its own."""
        values, again = self._convolve(source, unit, out, forked=True)
        return values, Map(again, source.affine, source.cap)

    def _convolve(self, source: Map, unit: Unit, out: Map | None, *, forked: bool) -> tuple[Map, Tensor]:
        conv, batch_norm, cap = unit
        out = out or self._blank(source, conv, conv.out_channels, cap)
        side, bare, weight = out.values.shape[1], _detached(source), conv.weight
        layer: dense.Layer | dense.Stem | depthwise.Layer
        if conv.groups > 1:
            layer = depthwise.Layer(conv, bare, side, self._take)
        else:
            layer = (dense.Stem if conv.in_channels == 3 else dense.Layer)(conv, self._weights[conv], bare, side)
        moments = self._take(2 * conv.out_channels)
        dw = self._take(weight.numel(), weight.shape, weight.stride())
        values, again = _Convolve.apply(
            source.values, weight, batch_norm.weight, batch_norm.bias, (layer, batch_norm, out, moments, dw), forked
        )
        return out.holding(values), again

    def unit(self, source: Map, unit: Unit) -> Map:
        return self._convolve(source, unit, None, forked=False)[0]

    def side_by_side(self, source: Map, first: Unit, second: Unit) -> Map:
        """Two units that write their channels into one map."""
        split = first[0].out_channels
        out = self._blank(source, first[0], split + second[0].out_channels, first[2])
        assert out.affine is not None and out.sums is not None
        widths = (split, second[0].out_channels)
        halves = [whole.split_with_sizes(widths, -1) for whole in (out.values, out.affine, out.sums)]
        parts = [Map(values, affine, out.cap, sums) for values, affine, sums in zip(*halves, strict=True)]
        left, source = self.fork(source, first, parts[0])
        right, _ = self._convolve(source, second, parts[1], forked=False)
        return out.holding(_Join.apply(left.values, right.values, out))

    def project(self, source: Map, conv: nn.Conv2d, batch_norm: nn.BatchNorm2d, skip: Map) -> Map:
        """A widening 1×1 unit added to a linear `skip`, and a ReLU."""
        layer = Projection(self._weights[conv].flatten(1), batch_norm, _detached(source), self._take)
        values = _Project.apply(
            source.values, skip.values, conv.weight, batch_norm.weight, batch_norm.bias, layer, _detached(skip)
        )
        return Map(values, cap=RELU, sums=layer.sums)


def add(source: Map, skip: Map) -> Map:
    """The sum of two linear maps, of which `skip` has no debts. Its reader pays those of `source`."""
    assert source.cap == skip.cap == LINEAR and skip.sums is None
    values = _Add.apply(source.values, skip.values, _detached(source), _detached(skip))
    return Map(values, sums=source.sums, raw=source.values.detach())


def pool(source: Map, layer: nn.MaxPool2d) -> Map:
    assert (layer.kernel_size, layer.stride) == (3, 2) and isinstance(layer.padding, int) and source.affine is not None
    side = (source.values.shape[1] + 2 * layer.padding - 3 + layer.ceil_mode) // 2 + 1
    return source.holding(_Pool.apply(source.values, _detached(source), side, layer.padding))


def tensor(source: Map, *, averaged: bool = False) -> Tensor:
    """Back to an ordinary tensor: N × H × W × C, or N × C."""
    out: Tensor = _Leave.apply(source.values, _detached(source), averaged)
    return out


def _detached(source: Map) -> Map:
    return source.holding(source.values.detach())


class _Convolve(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, gamma: Tensor, beta: Tensor, parts: Any, forked: bool
    ) -> tuple[Tensor, Tensor | None]:
        layer, batch_norm, out, moments, dw = parts
        layer.forward(out.values, moments)
        norm.forward(batch_norm, moments, out.values.shape[:3].numel(), out.affine)
        ctx.parts = layer, out, dw
        ctx.set_materialize_grads(False)
        if not forked:
            return out.values.detach(), None
        if not ctx.needs_input_grad[0]:
            x = x.detach()
        return out.values.detach(), x

    @staticmethod
    def backward(ctx: Any, g: Tensor, skip: Tensor | None) -> Any:
        # Dropped here, so that activations are freed as the pass goes, and autograd can adopt dw without a copy.
        (layer, out, dw), ctx.parts = ctx.parts, None
        assert g.stride() == out.values.stride()
        terms, dgamma, dbeta = norm.backward(out.sums, out.affine, g.shape[:3].numel())
        dx = layer.backward(Gradient(g, out.values, terms), skip, dw)
        return dx, dw.detach(), dgamma, dbeta, None, None


class _Join(Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, out: Map) -> Tensor:
        ctx.widths = left.shape[3], right.shape[3]
        return out.values.detach()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        return *g.split_with_sizes(ctx.widths, -1), None


class _Add(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, added: Tensor, source: Map, skip: Map) -> Tensor:
        return elementwise.settle(source, skip)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        return g, g, None, None


class _Project(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, added: Tensor, weight: Tensor, gamma: Tensor, beta: Tensor, layer: Projection, skip: Map
    ) -> Tensor:
        ctx.parts = layer, skip, weight.shape, weight.stride()
        return layer.forward(skip)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        (layer, skip, *layout), ctx.parts = ctx.parts, None
        dx, dw, dgamma, dbeta = layer.backward(g)
        return dx, elementwise.pay(skip, g), dw.as_strided(*layout), dgamma, dbeta, None, None


class _Pool(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, source: Map, side: int, pad: int) -> Tensor:
        out, winners = pooling.forward(source, side, pad)
        ctx.parts = winners, x.shape, pad
        return out

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        return pooling.backward(g, *ctx.parts), None, None, None


class _Leave(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, source: Map, averaged: bool) -> Tensor:
        ctx.source = source
        return elementwise.average(source) if averaged else elementwise.settle(source)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        return elementwise.pay(ctx.source, g.contiguous()), None, None
