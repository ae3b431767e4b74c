"""A convolution over all channels: its launches, and the algorithms that its backward pass can take."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ocularshards.kernels import elementwise, tiles
from ocularshards.kernels.launching import fastest, launch, side_by_side
from ocularshards.kernels.maps import Gradient, Map
from ocularshards.kernels.products import dense_forward, dense_inputs, dense_weights
from ocularshards.kernels.tiles import Tiles, Tiling, cdiv


class Product:
    """The launches for one input. `weights` are N × rows × columns × C, in the compute type."""

    def __init__(self, weights: Tensor, source: Map, side: int, stride: int = 1, pad: int = 0):
        self.weights, self.source = weights, source
        images, height, _, channels = source.values.shape
        self.n, size, width, _ = weights.shape
        self.m, self.k = images * side * side, size * width * channels
        self._sizes = {"M": self.m, "N": self.n, "C": channels}
        self._window = {"H": height, "OH": side, "SIZE": size, "RUN": self.k // size, "STRIDE": stride, "PAD": pad}

    @property
    def shape(self) -> str:
        """Its name in the tables of tile sizes."""
        window = self._window
        name = f"{window['H']}x{self._sizes['C']}>{self.n} k{window['SIZE']}s{window['STRIDE']}"
        return name if self.source.affine is None else f"{name} lazy"

    def forward(self, y: Tensor, moments: Tensor) -> None:
        operands = {**self.source.operands(), **self._window, "y": y, "moments": moments, "PITCH": y.stride(2)}
        self.launch(dense_forward, "", (128, 64), self.n, 1, operands)

    def input_gradient(self, gradient: Gradient, skip: Tensor | None, **extra: Tensor) -> Tensor:
        dx = torch.empty_like(self.source.values)
        variant = self.variant(skip) + (" projection" if extra else " whole" if gradient.terms is None else "")
        operands = gradient.operands() | self._input_operands(skip, dx) | dict.fromkeys(("settled", "square", "offset"))
        self.launch(dense_inputs, variant, (64, 64), 1, self.k, operands | extra)
        return dx

    def weight_gradient(self, gradient: Gradient, dw: Tensor) -> None:
        unused = dict.fromkeys(("skip", "sums", "raw", "dx"))
        operands = {**gradient.operands(), **self.source.operands(), **unused, **self._window, "dw": dw}
        self.launch(dense_weights, " whole" if gradient.terms is None else "", (64, 64), self.n, self.k, operands)

    def both_gradients(self, gradient: Gradient, skip: Tensor | None, dw: Tensor) -> Tensor:
        dx = torch.empty_like(self.source.values)
        operands = {**gradient.operands(), **self._input_operands(skip, dx), **self._window, "dw": dw}
        most = (256, 64 if self.n <= 64 else 32)
        self.launch(dense_weights, " together" + self.variant(skip), most, self.n, self.k, operands)
        return dx

    def _input_operands(self, skip: Tensor | None, dx: Tensor) -> dict[str, Any]:
        return {**self.source.operands(), **self.source.debts(), "skip": skip, "dx": dx}

    def variant(self, skip: Tensor | None) -> str:
        source = self.source
        return " skip" * (skip is not None) + " sums" * (source.sums is not None) + " raw" * (source.raw is not None)

    def launch(
        self, kernel: Any, variant: str, most: tuple[int, int], n: int, k: int, operands: dict[str, Any]
    ) -> None:
        """Programs share out `n` output channels and `k` values of a patch, and loop over the rest.

        Where nothing is measured, tiles are at `most` so large in N and K, which fits any GPU from Ampere on.
        """

        def grid(sizes: Tiles) -> tuple[int, int]:
            return tiles.spread(self.m, cdiv(n, sizes["BN"]) * cdiv(k, sizes["BK"]), sizes)

        def tiling() -> Tiling:
            blocks = {"BM": 64, "BN": tiles.block(self.n, most[0]), "BK": tiles.block(self.k, most[1])}
            return Tiling(
                self.shape + variant, grid, blocks | {"WHOLE": 0, "WAVES": 4, "num_warps": 4, "num_stages": 2}
            )

        launch(kernel, tiling, w=self.weights, **self._sizes, **operands)


class Layer:
    """A dense convolution of a map. `weights` are the layer's in the compute type, N × rows × columns × C."""

    def __init__(self, conv: nn.Conv2d, weights: Tensor, source: Map, side: int):
        self._conv, self._weights, self._source = conv, weights, source
        # Applying the norm for each of nine taps would cost more than a pass that stores it.
        read = source if conv.kernel_size == (1, 1) else Map(self._settled)
        self._product = Product(weights, read, side, conv.stride[0], int(conv.padding[0]))
        self.forward = self._product.forward

    @cached_property
    def _settled(self) -> Tensor:
        return self._source.values if self._source.affine is None else elementwise.settle(self._source)

    def backward(self, gradient: Gradient, skip: Tensor | None, dw: Tensor) -> Tensor:
        """Fills the zeroed `dw`. Returns the input's gradient, with `skip` added and its debts paid."""
        product = self._product
        if (self._conv.kernel_size, self._conv.stride) != ((1, 1), (1, 1)):
            return self._by_cudnn(gradient, skip, dw)

        def apart(weight_gradient: Callable[[Gradient, Tensor], None], whole: bool) -> Tensor:
            dy = Gradient(elementwise.whole(gradient)) if whole else gradient
            return side_by_side(lambda: weight_gradient(dy, dw), lambda: product.input_gradient(dy, skip))

        algorithms = {
            "apart": partial(apart, product.weight_gradient, False),
            "whole": partial(apart, product.weight_gradient, True),
        }
        if self._source.affine is None:
            algorithms["cublas"] = partial(apart, self._by_cublas, True)
        if product.n <= 256:
            algorithms["together"] = partial(product.both_gradients, gradient, skip, dw)
        return fastest(product.shape + product.variant(skip), "together" if product.n <= 128 else "apart", algorithms)

    def _by_cublas(self, dy: Gradient, dw: Tensor) -> None:
        dw.flatten(1).copy_(dy.g.flatten(0, 2).T @ self._source.values.flatten(0, 2))

    def _by_cudnn(self, gradient: Gradient, skip: Tensor | None, dw: Tensor) -> Tensor:
        dy, x, weights = (
            each.permute(0, 3, 1, 2) for each in (elementwise.whole(gradient), self._settled, self._weights)
        )
        settings = (None, self._conv.stride, self._conv.padding, (1, 1), False, (0, 0), 1)

        def part(number: int) -> Tensor:
            wanted = [number == other for other in range(3)]
            found: Tensor = torch.ops.aten.convolution_backward.default(dy, x, weights, *settings, wanted)[number]
            return found

        return side_by_side(
            lambda: dw.copy_(part(1)),
            lambda: elementwise.pay(self._source, part(0).permute(0, 2, 3, 1).contiguous(), skip),
        )


class Stem:
    """The convolution of the images. With a fourth channel and one more column, a patch's rows load as vectors."""

    def __init__(self, conv: nn.Conv2d, weights: Tensor, source: Map, side: int):
        pad = int(conv.padding[0])
        images = functional.pad(source.values.to(weights.dtype), (0, 1, pad, pad + 1, pad, pad + 1))
        self._product = Product(functional.pad(weights, (0, 1, 0, 1)), Map(images), side, conv.stride[0])
        self.forward = self._product.forward

    def backward(self, gradient: Gradient, skip: Tensor | None, dw: Tensor) -> None:
        padded = dw.new_zeros(self._product.weights.shape)
        self._product.weight_gradient(gradient, padded)
        dw.copy_(padded[:, :, :-1, :-1].permute(0, 3, 1, 2))
