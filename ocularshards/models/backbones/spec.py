"""What the registry knows of a backbone, the layers that suit crops to one, and the calling of users' factories."""

import importlib
import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_origin

import torch
from torch import Tensor, nn
from torch.nn import functional

from ocularshards.base.records import checked
from ocularshards.errors import OcularshardsError, quoting
from ocularshards.shards.shardset import MEAN, STD


class InputStatistics(NamedTuple):
    """The mean and the deviation of red, green and blue, for pixels that run from 0 to 1."""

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
        """Build a module that takes the loader's images."""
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
    """A layer that shrinks crops of `size` into the first `covered` rows and columns of `side`, which patches cover."""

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
    """A layer from the loader's normalisation to a network's own. The model's file keeps the numbers."""

    scale: Tensor
    shift: Tensor

    def __init__(self, statistics: InputStatistics):
        super().__init__()
        mean, std = (255 * torch.tensor(values).view(1, -1, 1, 1) for values in statistics)
        self.register_buffer("scale", STD / std)
        self.register_buffer("shift", (MEAN - mean) / std)

    def forward(self, images: Tensor) -> Tensor:
        return images * self.scale + self.shift


def import_factory(name: str) -> Callable[..., Any]:
    """Import module:factory. The current folder is searched last."""
    module, _, function = name.partition(":")
    # The name may come from a model file, which must not be able to call the likes of os:abort.
    if module.partition(".")[0] in sys.stdlib_module_names or not function.isidentifier():
        raise OcularshardsError(f"{name!r} does not name a factory of your own, as module:factory.")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        factory: Callable[..., Any] = getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise OcularshardsError(f"Cannot import {name}: {error}.") from None
    if not callable(factory):
        raise OcularshardsError(f"{name} is no function or class.")
    return factory


def refusal_of(factory: Callable[..., Any], key: str, positional: int = 0) -> str | None:
    """Return why a factory does not take a keyword argument after so many `positional` ones, if it does not."""
    parameters = list(inspect.signature(factory).parameters.values())
    free = [parameter.name for parameter in parameters[positional:]]
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    if key in free or (takes_any and key not in [parameter.name for parameter in parameters]):
        return None
    return f"takes only {', '.join(free)}" if free else "takes no arguments"


def checked_arguments(factory: Callable[..., Any], arguments: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Hold arguments to any numbers' annotations. A refusal puts `prefix` before the argument's name."""
    parameters = inspect.signature(factory).parameters
    values = dict(arguments)
    for key, value in arguments.items():
        annotation = parameters[key].annotation if key in parameters else None
        if annotation in (int, float, bool) or get_origin(annotation) is Annotated:
            values[key] = checked(prefix + key, value, annotation)
    return values


def construct(name: str, factory: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> nn.Module:
    """Call a factory. Where that fails, the error has its `name`, and the keywords from the recipe."""
    given = ", ".join(f"{key}={value!r}" for key, value in keywords.items())
    with quoting(f"{name} cannot be made{f' with {given}' if given else ''}"):
        made = factory(*arguments, **keywords)
    if not isinstance(made, nn.Module):
        raise OcularshardsError(f"{name} gives a {type(made).__name__}, not a torch.nn.Module.")
    return made


def call_factory(name: str, /, *arguments: Any, **keywords: Any) -> nn.Module:
    return construct(name, import_factory(name), *arguments, **keywords)
