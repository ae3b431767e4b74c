"""Starting from a face model: its file is copied into a graph of our layers, which is then suited to the crops."""

import pickle
import re
from collections import Counter, OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ocularshards.cropping.jpeg import Pixels
from ocularshards.errors import OcularshardsError, needs, one_line
from ocularshards.hardware.onnx_files import Node, layers_of
from ocularshards.inference.describer import check_tells_apart, unlike_pictures
from ocularshards.models.backbones.graph import Adaptation, Graph, View, make_layer, recoloured
from ocularshards.models.card import FACE_MODEL, FaceModel, Layer, fingerprint, is_onnx
from ocularshards.options import ALIGNED_SIZE, TrainOptions
from ocularshards.shards.format import Geometry
from ocularshards.shards.shardset import MEAN, STD

# How far the copy's descriptors of unit length may be from ONNX Runtime's, and that for weights in float16.
_TOLERANCE, _HALF_TOLERANCE = 2e-3, 3e-2
# Layers that need no weights, by their operators.
_PLAIN = {"Relu": "relu", "Sigmoid": "sigmoid", "GlobalAveragePool": "mean", "ReduceMean": "mean"}
_JOINS = {"Add": "sum", "Mul": "product"}
# These change nothing where every value is a map.
_SKIPPED = {"Identity", "Dropout", "Cast", "Flatten", "Reshape", "Squeeze", "Unsqueeze"}
_OPERATORS = {"Conv", "Gemm", "MatMul", "BatchNormalization", "PRelu", "MaxPool", *_PLAIN, *_JOINS, *_SKIPPED}
# What DistributedDataParallel, torch.compile and Lightning put before the names of weights.
_WRAPPERS = re.compile(r"^((module|_orig_mod|model|backbone)\.)+")


class _Copy:
    """A face model's layers and weights. Each method adds layers after the `source`, and returns the last one's place.

    Every convolution gets a batch norm, into which any scaling and shifting after it is merged.
    """

    def __init__(self, size: int, shape: tuple[int, ...], colours: Tensor):
        # The side of the model's input, and `View.colours` for the middle of that, which its first layer sees.
        self.size, self.colours = size, colours
        self.layers: list[Layer] = []
        self.modules: list[Any] = []
        # Of each layer's map, as channels, height and width.
        self.shapes = {-1: shape}

    def add(self, kind: Any, sources: tuple[int, ...], *arguments: Any, weight: Tensor | None = None) -> int:
        layer = Layer(kind, sources, arguments)
        module: Any = make_layer(layer).eval()
        if weight is not None:
            module.weight.copy_(weight)
        self.shapes[len(self.layers)] = module(*(torch.zeros(1, *self.shapes[each]) for each in sources)).shape[1:]
        self.layers.append(layer)
        self.modules.append(module)
        return len(self.layers) - 1

    def conv(self, source: int, weight: Tensor, bias: Tensor | None, *options: Any) -> int:
        """Add a convolution with filters of unit length, so that one learning rate suits any model's."""
        lengths = weight.flatten(1).norm(dim=1).clamp(min=1e-12)
        shape = self.shapes[source][0], len(weight), tuple(weight.shape[2:])
        at = self.add("conv", (source,), *shape, *options, weight=weight / lengths.view(-1, 1, 1, 1))
        return self.affine(at, lengths, torch.zeros(1) if bias is None else bias)

    def linear(self, source: int, weight: Tensor, bias: Tensor | None) -> int:
        return self.conv(source, weight.reshape(len(weight), *self.shapes[source]), bias)

    def affine(self, source: int, gain: Tensor, shift: Tensor, *, may_merge: bool = True) -> int:
        if source < 0 or self.layers[source].kind != "norm" or not may_merge:
            source = self.add("norm", (source,), self.shapes[source][0])
            self.modules[source].running_var.sub_(self.modules[source].eps)
        self.modules[source].weight.mul_(gain.flatten())
        self.modules[source].bias.mul_(gain.flatten()).add_(shift.flatten())
        return source

    def prelu(self, source: int, slopes: Tensor) -> int:
        return self.add("prelu", (source,), slopes.numel(), weight=slopes.flatten())

    def describe(self, pictures: Pixels) -> Tensor:
        graph = Graph(self.layers, self.modules)
        return functional.normalize(graph(recoloured(_middle(_as_loaded(pictures), self.shapes[-1]), self.colours)))


def _as_loaded(crops: Pixels) -> Tensor:
    return (torch.from_numpy(crops).permute(0, 3, 1, 2).float() - MEAN) / STD


def _middle(images: Tensor, shape: tuple[int, ...]) -> Tensor:
    rows, columns = ((length - own) // 2 for length, own in zip(shape[1:], images.shape[2:], strict=True))
    return functional.pad(images, (columns, columns, rows, rows))


def _folded(weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float = 1e-5) -> tuple[Tensor, Tensor]:
    """Return the gain and the shift of a batch norm."""
    gain = weight / (variance + eps).sqrt()
    return gain, bias - mean * gain


@torch.no_grad()
def start_from_face_model(
    path: Path, net: str, geometry: Geometry, adaptation: Adaptation, crops: Pixels
) -> tuple[FaceModel, dict[str, Tensor]]:
    """Return what a card says of the face model, and the backbone's weights. `crops` are some of the training set's."""
    copy, own_net = (_copy_onnx(path), None) if is_onnx(path) else _copy_iresnet(path)
    if net not in (TrainOptions().net, FACE_MODEL, own_net):
        advice = f"is an {own_net}. Pass --net {own_net}" if own_net else "gives the network too. Leave out --net"
        raise OcularshardsError(f"{path} cannot start a {net}: it {advice}.")
    view = View(copy.size, geometry, adaptation)
    view.colours.copy_(copy.colours)
    layers, modules = _ending_in_a_mean(copy)
    graph = Graph(layers, modules)
    for module in modules:
        if isinstance(module, nn.BatchNorm2d):
            module.register_forward_pre_hook(_take_statistics)
    graph(view(_as_loaded(crops)))
    face_model = FaceModel(path.name, fingerprint(path), own_net, copy.size, tuple(layers))
    return face_model, nn.Sequential(view, graph).state_dict()


def _take_statistics(norm: Any, inputs: tuple[Tensor, ...]) -> None:
    """Give a batch norm the statistics of its input, and the weights with which it does what it did before."""
    variance, mean = torch.var_mean(inputs[0], (0, 2, 3))
    norm.bias.add_(norm.weight * mean)
    norm.weight.mul_((variance + norm.eps).sqrt())
    norm.running_mean.copy_(mean)
    norm.running_var.copy_(variance)


def _ending_in_a_mean(copy: _Copy) -> tuple[list[Layer], list[Any]]:
    """Return the layers with a mean of the last map in place of those after it, which suit only a whole face."""
    span = max(at for at, layer in enumerate(copy.layers) if copy.shapes[layer.inputs[0]][1] > 1)
    mean = Layer("mean", copy.layers[span].inputs, ())
    return [*copy.layers[:span], mean], [*copy.modules[:span], make_layer(mean)]


def _copy_onnx(path: Path) -> _Copy:
    """Copy an ONNX file's network, and refuse the copy unless it gives what ONNX Runtime does."""
    with needs("infer"):
        from ocularshards.inference.onnx import OnnxDescriber
    model = OnnxDescriber(path, "cpu")
    if model.card.geometry.crop != "aligned":
        raise OcularshardsError(f"{path} is an export, and cannot be trained further. Name its run.")
    pictures = unlike_pictures(model.card.geometry.size)
    tensor = model.input.tensor(pictures[-1:].repeat(model.input.batch or 1, 0), model.form.normalisation)
    graph = layers_of(path, model.input.name, tensor, model.form.output)
    if unknown := sorted({node.operator for node in graph.nodes} - _OPERATORS):
        raise OcularshardsError(
            f"{path} cannot be trained: it has the operator {', '.join(unknown)}. A face model to start from must be "
            "a convolutional network that is not quantized, such as MobileFaceNet or an iresnet."
        )
    # Whatever the graph does to its pixels before its first layer is found by a fit.
    prepared = torch.from_numpy(graph.prepared[:1]).double()
    pixels = _middle(_as_loaded(pictures[-1:]).double(), prepared.shape[1:])[0].flatten(1)
    colours = prepared[0].flatten(1) @ functional.pad(pixels, (0, 0, 0, 1), value=1).pinverse()
    copy = _Copy(model.card.geometry.size, prepared.shape[1:], colours.float())
    places, readers = {graph.start: -1}, Counter(name for node in graph.nodes for name in node.sources)
    for node in graph.nodes:
        try:
            sources = tuple(places[name] for name in node.sources)
            places[node.output] = _copy_node(copy, node, sources, may_merge=readers[node.sources[0]] == 1)
        except (RuntimeError, ValueError, TypeError, LookupError) as error:
            cause = f"its operator {node.operator} is used in an unusual way ({one_line(error)})"
            raise OcularshardsError(f"{path} cannot be trained: {cause}.") from None
    ours, theirs = copy.describe(pictures), functional.normalize(torch.from_numpy(model.forward(pictures)))
    is_half = any(each.dtype == np.float16 for node in graph.nodes for each in node.constants)
    difference = float((ours - theirs).norm(dim=1).max()) if ours.shape == theirs.shape else 1.0
    if not difference < (_HALF_TOLERANCE if is_half else _TOLERANCE):
        operators = ", ".join(sorted({*graph.preparation, *(node.operator for node in graph.nodes)}))
        raise OcularshardsError(
            f"{path} cannot be trained: the descriptors of our copy differ from ONNX Runtime's by {difference:.1e}. "
            f"One of its operators is used in an unusual way: {operators}."
        )
    return copy


def _copy_node(copy: _Copy, node: Node, sources: tuple[int, ...], *, may_merge: bool) -> int:
    constants = [torch.from_numpy(each.astype(np.float32)) for each in node.constants]
    attribute, source = node.attributes.get, sources[0]
    stride, pads = tuple(attribute("strides", (1, 1))), tuple(attribute("pads", (0, 0, 0, 0)))
    if pads[:2] != pads[2:] or attribute("auto_pad", b"").startswith(b"SAME"):
        raise ValueError("its padding is not given as the same on both sides")
    bias = constants[1] if len(constants) > 1 else None
    match node.operator:
        case "Conv":
            options = stride, pads[:2], tuple(attribute("dilations", (1, 1))), attribute("group", 1)
            return copy.conv(source, constants[0], bias, *options)
        case "Gemm" | "MatMul":
            return copy.linear(source, constants[0] if attribute("transB") else constants[0].T, bias)
        case "BatchNormalization":
            weight, shift, mean, variance = constants
            gain, shift = _folded(weight, shift, mean, variance, attribute("epsilon", 1e-5))
            return copy.affine(source, gain, shift, may_merge=may_merge)
        case "Add" if constants:
            return copy.affine(source, torch.ones(1), constants[0], may_merge=may_merge)
        case "Mul" if constants:
            return copy.affine(source, constants[0], torch.zeros(1), may_merge=may_merge)
        case "PRelu":
            return copy.prelu(source, constants[0])
        case "MaxPool":
            return copy.add("max", sources, tuple(node.attributes["kernel_shape"]), stride, pads[:2])
    return source if node.operator in _SKIPPED else copy.add((_PLAIN | _JOINS)[node.operator], sources)


class _Inert:
    """A stand-in for each class and function that a checkpoint names, so that none of them is imported or called."""

    def __new__(cls, *arguments: object) -> Any:
        # torch fills in items only for plain mappings.
        return super().__new__(cls) if arguments else OrderedDict()

    def __setstate__(self, state: object) -> None:
        """Drop the state."""


def _read_weights(path: Path) -> dict[str, Tensor]:
    try:
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_Inert, name) for name in named]):
            stored = torch.load(path, map_location="cpu", weights_only=True)
        items = stored.get("state_dict", stored).items()
        weights = {_WRAPPERS.sub("", name): each.float() for name, each in items if isinstance(each, Tensor)}
    except pickle.UnpicklingError, RuntimeError, ValueError, TypeError, AttributeError, LookupError, EOFError, OSError:
        weights = {}
    if not weights:
        raise OcularshardsError(
            f"{path} is damaged, is in the format of PyTorch before 1.6, or gives no weights without running its code. "
            "If you trust it, load it in a current PyTorch, and save the network's state_dict() alone."
        )
    return weights


def _copy_iresnet(path: Path) -> tuple[_Copy, str]:
    """Copy the weights that arcface_torch or AdaFace has saved, and return the network's name too."""
    weights = _read_weights(path)
    is_adaface = "input_layer.0.weight" in weights
    # Both take pixels from −1 to 1, and AdaFace takes blue first.
    colours = torch.eye(3, 4) * STD / 127.5
    copy = _Copy(ALIGNED_SIZE, (3, ALIGNED_SIZE, ALIGNED_SIZE), colours.flip(0) if is_adaface else colours)
    if is_adaface:
        stem, body = [f"input_layer.{at}" for at in range(3)], [f"res_layer.{at}" for at in range(6)]
        shortcut, ending = "shortcut_layer", ["output_layer.0", "output_layer.3", "output_layer.4"]
    else:
        stem, body = ["conv1", "bn1", "prelu"], ["bn1", "conv1", "bn2", "prelu", "conv2", "bn3"]
        shortcut, ending = "downsample", ["bn2", "fc", "features"]
    found = {match[0] for name in weights if (match := re.match(r"(body|layer\d)\.\d+\.", name))}
    blocks = sorted(found, key=lambda name: (name.split(".")[0], int(name.split(".")[1])))

    def conv(source: int, name: str, stride: int = 1) -> int:
        weight = weights.pop(f"{name}.weight")
        return copy.conv(source, weight, None, stride, weight.shape[-1] // 2)

    def norm(source: int, name: str) -> int:
        weight, bias = weights.pop(f"{name}.weight", torch.ones(1)), weights.pop(f"{name}.bias", torch.zeros(1))
        statistics = weights.pop(f"{name}.running_mean"), weights.pop(f"{name}.running_var")
        return copy.affine(source, *_folded(weight, bias, *statistics))

    refusal = f"{path} does not hold an iresnet of arcface_torch or AdaFace"
    advice = (
        "Export any other face model to ONNX, and give that to --init. Or load the weights in a function that builds "
        "their network, and pass --net module:function without --init."
    )
    try:
        at = copy.prelu(norm(conv(-1, stem[0]), stem[1]), weights.pop(f"{stem[2]}.weight"))
        for block in blocks:
            names, projects = [block + name for name in body], f"{block}{shortcut}.0.weight" in weights
            stride = 2 if projects or block == blocks[0] else 1
            inner = copy.prelu(norm(conv(norm(at, names[0]), names[1]), names[2]), weights.pop(f"{names[3]}.weight"))
            inner = norm(conv(inner, names[4], stride), names[5])
            if projects:
                at = norm(conv(at, f"{block}{shortcut}.0", stride), f"{block}{shortcut}.1")
            elif stride > 1:
                at = copy.add("max", (at,), 1, stride)
            at = copy.add("sum", (inner, at))
        at = copy.linear(norm(at, ending[0]), weights.pop(f"{ending[1]}.weight"), weights.pop(f"{ending[1]}.bias"))
        norm(at, ending[2])
    except KeyError as error:
        raise OcularshardsError(f"{refusal}: it lacks {error.args[0]}. {advice}") from None
    except RuntimeError as error:
        raise OcularshardsError(f"{refusal} ({one_line(error)}). {advice}") from None
    if left := [name for name in weights if name.startswith(tuple(blocks)) and not name.endswith("_tracked")]:
        raise OcularshardsError(f"{refusal}: it also has {left[0]}. {advice}")
    check_tells_apart(copy.describe(unlike_pictures(ALIGNED_SIZE)).numpy(), path)
    return copy, f"iresnet{2 * len(blocks) + 2}"
