"""The network of a run that has started from a face model: a graph of a few kinds of layer, which its card holds."""

from collections.abc import Callable, Sequence
from typing import Annotated, Literal

import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.nn import functional

from ocularshards.base.records import Record
from ocularshards.cropping.geometry import TEMPLATE, TEMPLATE_SIDE
from ocularshards.models.card import FaceModel, Layer
from ocularshards.shards.format import Geometry


class Adaptation(Record, frozen=True):
    """The recipe's [net] table for a start from a face model."""

    # How many times as large the network sees eyes as the face model did, whatever the size of the crops.
    zoom: Annotated[float, Meta(ge=0.5, le=4)] = 1.62
    # What follows the last map: its mean, its quarters' means, the face model's spanning layer, or all its last layers.
    ending: Literal["mean", "quarters", "spanning", "all"] = "mean"
    # Whether an eye is shown beside its mirror image, as in a face.
    mirror: bool = False
    # The pixels of grey around that.
    border: Annotated[int, Meta(ge=0, le=64)] = 0
    # Whether the batch norms keep the statistics of the start.
    frozen_statistics: bool = False
    # The share of the layers, from the first, that keep their weights.
    frozen_layers: Annotated[float, Meta(ge=0, lt=1)] = 0.0


class _Sum(nn.Module):
    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return first + second


class _Product(nn.Module):
    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return first * second


class _FrozenNorm(nn.Module):
    """A batch norm that always uses its stored statistics."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, norm: nn.BatchNorm2d):
        super().__init__()
        self.weight, self.bias = norm.weight, norm.bias
        for name, buffer in norm.named_buffers():
            self.register_buffer(name, buffer)

    def forward(self, maps: Tensor) -> Tensor:
        return functional.batch_norm(maps, self.running_mean, self.running_var, self.weight, self.bias)


# All that a card can have built. Every value is a map, so a linear layer is a convolution that spans its input.
_LAYERS: dict[str, Callable[..., nn.Module]] = {
    "conv": lambda *arguments: nn.Conv2d(*arguments, bias=False),  # type: ignore[misc]
    "norm": nn.BatchNorm2d,
    "prelu": nn.PReLU,
    "relu": nn.ReLU,
    "sigmoid": nn.Sigmoid,
    "max": nn.MaxPool2d,
    "average": nn.AvgPool2d,
    "mean": lambda: nn.AdaptiveAvgPool2d(1),
    "sum": _Sum,
    "product": _Product,
}


def make_layer(layer: Layer) -> nn.Module:
    return _LAYERS[layer.kind](*layer.arguments)


class Graph(nn.Module):
    """Layers that each read earlier ones. The last one's map, flattened, gives the features."""

    def __init__(self, layers: Sequence[Layer], modules: Sequence[nn.Module]):
        super().__init__()
        self.layers = nn.ModuleList(modules)
        self._inputs = [layer.inputs for layer in layers]
        self._last_readers = {source: at for at, sources in enumerate(self._inputs) for source in sources}

    def forward(self, images: Tensor) -> Tensor:
        maps = {-1: images}
        for at, layer in enumerate(self.layers):
            maps[at] = layer(*[maps[source] for source in self._inputs[at]])
            for source in self._inputs[at]:
                if self._last_readers[source] == at:
                    maps.pop(source, None)
        return maps[len(self.layers) - 1].flatten(1)


class View(nn.Module):
    """A layer that takes the loader's images to the scale and the colours that the face model wants."""

    rows: Tensor
    columns: Tensor
    # A row for each channel that it gives: the weights of red, green and blue, and an offset.
    colours: Tensor

    def __init__(self, face_size: int, geometry: Geometry, adaptation: Adaptation):
        super().__init__()
        # Its pixels for each of the face model's, and where its first one lies in that model's picture.
        self.zoom, self.left, self.top = 1.0, 0.0, 0.0
        rows = columns = _resizing(geometry.size, face_size)
        if geometry.crop == "eyes":
            x, y, other_x = (each * face_size / TEMPLATE_SIDE for each in TEMPLATE[:3])
            spacing, border = (other_x - x) * adaptation.zoom, adaptation.border
            side = round(geometry.size * spacing / geometry.eye_spacing)
            rows = columns = _resizing(geometry.size, side)
            if adaptation.mirror:
                half = functional.pad(columns, (0, 0, 0, round((spacing - side) / 2)))
                columns = torch.cat([half, half.flip(0)])
            rows, columns = (functional.pad(each, (0, 0, border, border)) for each in (rows, columns))
            self.zoom = adaptation.zoom
            self.left, self.top = (each - ((side - 1) / 2 + border) / self.zoom for each in (x, y))
        # They follow from the card, so a run on crops of another size can start from this one.
        self.register_buffer("rows", rows.clone(), persistent=False)
        self.register_buffer("columns", columns.T.contiguous(), persistent=False)
        self.register_buffer("colours", torch.eye(3, 4))

    def forward(self, images: Tensor) -> Tensor:
        return recoloured(self.rows @ images @ self.columns, self.colours)


def recoloured(images: Tensor, colours: Tensor) -> Tensor:
    return (images.permute(0, 2, 3, 1) @ colours[:, :3].T + colours[:, 3]).permute(0, 3, 1, 2)


def _resizing(size: int, side: int) -> Tensor:
    """Return the matrix that takes `size` rows to `side`."""
    return functional.interpolate(torch.eye(size)[None, None], (side, size), mode="bilinear", antialias=True)[0, 0]


def face_backbone(face_model: FaceModel, geometry: Geometry, adaptation: Adaptation) -> nn.Module:
    """Return the view and the graph, without their weights."""
    modules = list(map(make_layer, face_model.layers))
    for module in modules[: int(adaptation.frozen_layers * len(modules))]:
        module.requires_grad_(False)
    if adaptation.frozen_statistics:
        modules = [_FrozenNorm(each) if isinstance(each, nn.BatchNorm2d) else each for each in modules]
    return nn.Sequential(View(face_model.size, geometry, adaptation), Graph(face_model.layers, modules))
