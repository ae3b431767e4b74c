"""What the registry knows of a backbone."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ocularshards.errors import OcularshardsError
from ocularshards.shards.shardset import MEAN, STD


class InputStatistics(NamedTuple):
    """For each of red, green and blue, of pixels that run from 0 to 1."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True, slots=True)
class BackboneSpec:
    # From the side of a crop, and the keys of the recipe's [net] table, to a module from images to N × D features.
    build: Callable[..., nn.Module]
    # Downloads its pretrained weights, and loads them into what `build` gave for this side.
    load_pretrained: Callable[[nn.Module, int], None] | None = None
    # What it normalises its input by. None is the loader's own (pixel − 127.5) / 128.
    statistics: InputStatistics | None = None
    # The side that it was designed for, which is advised where it fails on another.
    native_size: int | None = None
    # Whether it cuts a crop into patches. A crop of odd side, such as 113, then loses its last row and column.
    needs_even_size: bool = False
    # From what `build` gave and the side of its input, to the rows and columns of that which it looks at.
    covered: Callable[[nn.Module, int], int] = lambda network, side: side
    # The name of its training pass in `kernels.networks`.
    fused_pass: str | None = None
    # Whether torch.fx can trace it, to fold its batch norms for inference.
    traceable: bool = False
    # Whether its step is so short that decoding JPEG on the same GPU slows it much.
    short_step: bool = False

    def make(self, size: int, arguments: Mapping[str, Any]) -> nn.Module:
        """A module that takes the loader's images."""
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        side = self._input_size(size)
        network = self.build(side, **arguments)
        if (covered := self.covered(network, side)) < size - 1:
            layers["fit"] = Fit(size, covered, side)
        elif side != size:
            layers["trim"] = nn.ZeroPad2d((0, -1, 0, -1))
        if self.statistics is not None:
            layers["normalize"] = Renormalize(self.statistics)
        return _Adapted(OrderedDict(layers, network=network)) if layers else network

    def _input_size(self, size: int) -> int:
        return size - size % 2 if self.needs_even_size else size

    def start_pretrained(self, backbone: nn.Module, name: str, size: int) -> None:
        """Load the pretrained weights into what `make` gave."""
        if self.load_pretrained is None:
            raise OcularshardsError(f"There are no ImageNet weights for {name}. Use --init scratch, or a run.")
        network = backbone[-1] if isinstance(backbone, _Adapted) else backbone
        try:
            self.load_pretrained(network, self._input_size(size))
        except OcularshardsError:
            raise
        except Exception as error:  # Each HTTP client has errors of its own.
            raise OcularshardsError(
                f"Cannot download or load the pretrained weights of {name} ({type(error).__name__}). On a machine with "
                f"a network and the same home folder, run `ocularshards prefetch --net {name}`; or use --init scratch."
            ) from None


class _Adapted(nn.Sequential):
    """A network behind the layers that suit the loader's images to it."""


class Fit(nn.Module):
    """Shrinks crops of `size` into the first `covered` rows and columns of `side`, which are all that patches cover."""

    weights: Tensor

    def __init__(self, size: int, covered: int, side: int):
        super().__init__()
        shrinking = functional.interpolate(
            torch.eye(size)[None, None], (covered, size), mode="bilinear", antialias=True
        )
        self.register_buffer("weights", functional.pad(shrinking[0, 0], (0, 0, 0, side - covered)))
        self.register_load_state_dict_pre_hook(Fit._keep_the_earlier_view)  # type: ignore[no-untyped-call]

    def forward(self, images: Tensor) -> Tensor:
        return self.weights @ images @ self.weights.T

    def _keep_the_earlier_view(self, state: dict[str, Tensor], prefix: str, *_: object) -> None:
        """Let a model that was saved without this layer see crops as it was trained to: unscaled, and cut off."""
        state.setdefault(f"{prefix}weights", torch.eye(*self.weights.shape))


class Renormalize(nn.Module):
    """From the loader's normalisation to a network's own. The model's file keeps the numbers."""

    scale: Tensor
    shift: Tensor

    def __init__(self, statistics: InputStatistics):
        super().__init__()
        mean, std = (255 * torch.tensor(values).view(1, -1, 1, 1) for values in statistics)
        self.register_buffer("scale", STD / std)
        self.register_buffer("shift", (MEAN - mean) / std)

    def forward(self, images: Tensor) -> Tensor:
        return images * self.scale + self.shift
