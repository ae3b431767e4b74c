"""The network of a run that has started from a face model: a graph of a few kinds of layer, which its card holds."""

from collections.abc import Callable, Sequence
from typing import Annotated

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
    zoom: Annotated[float, Meta(ge=0.5, le=4)] = 1.3
    # Whether an eye is shown beside its mirror image, as in a face.
    mirror: bool = True


class _Sum(nn.Module):
    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return first + second


class _Product(nn.Module):
    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return first * second


# All that a card can have built. Every value is a map, so a linear layer is a convolution that spans its input.
_LAYERS: dict[str, Callable[..., nn.Module]] = {
    "conv": lambda *arguments: nn.Conv2d(*arguments, bias=False),  # type: ignore[misc]
    "norm": nn.BatchNorm2d,
    "prelu": nn.PReLU,
    "relu": nn.ReLU,
    "sigmoid": nn.Sigmoid,
    "max": nn.MaxPool2d,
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
        rows = columns = _resizing(geometry.size, face_size)
        if geometry.crop == "eyes":
            spacing = (TEMPLATE[2] - TEMPLATE[0]) * face_size / TEMPLATE_SIDE * adaptation.zoom
            side = round(geometry.size * spacing / geometry.eye_spacing)
            rows = columns = _resizing(geometry.size, side)
            if adaptation.mirror:
                half = functional.pad(columns, (0, 0, 0, round((spacing - side) / 2)))
                columns = torch.cat([half, half.flip(0)])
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
    return nn.Sequential(View(face_model.size, geometry, adaptation), Graph(face_model.layers, modules))
