"""What an ONNX file holds: its weights' files, the input that it takes, and any normalisation of its own.

Importing onnx takes as long as all the rest of a comparison. So it is imported only here, when it is needed, and what
is learned of a file is kept in the node's cache.
"""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from graphlib import TopologicalSorter
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from ocularshards.base.files import node_cache, publish, sha256
from ocularshards.errors import OcularshardsError, needs, quoting

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto

_TYPES = {f"tensor({name})": name for name in ("float16", "double", "uint8")} | {"tensor(float)": "float32"}
# What comes before the first of these operators only prepares the pixels.
_FIRST_LAYER = re.compile("Conv|Gemm|MatMul|Einsum|Pool|QuantizeLinear")
_PIXELS = "ocularshards/pixels"


class Normalisation(NamedTuple):
    """A graph is given its pixels as (x − mean) / divisor, with one mean or one for each channel."""

    mean: tuple[float, ...]
    divisor: float


CENTRED, UNCHANGED = Normalisation((127.5,), 127.5), Normalisation((0.0,), 1.0)
# What may be left to do for a graph that does only part of it.
_PARTS = (Normalisation((0.0,), 255.0), Normalisation((127.5,), 1.0), Normalisation((0.0,), 127.5))


class ImageInput(NamedTuple):
    """The input that a graph declares, with 0 for a length that is free."""

    name: str
    dtype: str
    channels_last: bool
    batch: int
    height: int
    width: int

    def tensor(self, pixels: NDArray[Any], normalisation: Normalisation) -> NDArray[Any]:
        """Return pixels of N × height × width × 3 as the graph takes them."""
        pixels = pixels if self.channels_last else pixels.transpose(0, 3, 1, 2)
        if normalisation != UNCHANGED:
            (mean,), divisor = normalisation
            pixels = (pixels.astype(np.float32, "C") - mean) / divisor
        return np.ascontiguousarray(pixels, self.dtype)


def image_input(session: Any, refusal: str) -> ImageInput:
    """Return the input of a session, or raise the `refusal` if that is not one batch of colour images."""
    inputs = session.get_inputs()
    shape = [length if isinstance(length, int) and length > 0 else 0 for each in inputs for length in each.shape]
    if len(inputs) != 1 or inputs[0].type not in _TYPES or len(shape) != 4 or 3 not in shape[1::2]:
        given = " and ".join(f"a {each.type} of {each.shape}" for each in inputs) or "nothing"
        raise OcularshardsError(
            f"{refusal}: it takes {given}, and not only colour images of floats or uint8, as N × 3 × height × width "
            "or N × height × width × 3."
        )
    channels_last = shape[1] != 3
    del shape[3 if channels_last else 1]
    return ImageInput(inputs[0].name, _TYPES[inputs[0].type], channels_last, *shape)


def batches(pixels: NDArray[Any], size: int) -> Iterator[tuple[NDArray[Any], int]]:
    """Yield batches of exactly `size`, the last filled up with copies, and how many of each one's pictures count."""
    for start in range(0, len(pixels), size):
        part = pixels[start : start + size]
        yield part if len(part) == size else np.resize(part, (size, *part.shape[1:])), len(part)


def cached[T](key: str, kind: type[T], make: Callable[[], T]) -> T:
    """Return what `make` gives, from the node's cache once it has been made for this `key` by this code.

    A machine with no place to write, such as a read-only container, makes it each time.
    """
    code = b"".join(Path(file).read_bytes() for file in (__file__, make.__code__.co_filename))
    name = f"onnx/{xxh3_128(code + key.encode()).hexdigest()}"
    with suppress(OSError, OcularshardsError, msgspec.DecodeError):
        return msgspec.msgpack.decode((node_cache() / name).read_bytes(), type=kind)
    made = make()
    with suppress(OSError, OcularshardsError):
        publish(node_cache() / name, msgspec.msgpack.encode(made))
    return made


def whole_checksum(path: Path, checksum: Callable[[Path], str] = sha256) -> str:
    """Return the checksum of a model with any files that hold its weights. Without those it is that of the file."""
    own = checksum(path)
    names = cached(f"{own} data files", list[str], lambda: _data_files(path))
    if missing := [name for name in names if not (path.parent / name).is_file()]:
        raise OcularshardsError(f"{path} keeps its weights in {missing[0]}, which is not beside it. Copy that too.")
    parts = "".join(checksum(path.parent / name) for name in names)
    return hashlib.sha256((own + parts).encode()).hexdigest() if names else own


def _data_files(path: Path) -> list[str]:
    graph = _load(path).graph
    tensors = [*graph.initializer, *(attribute.t for node in graph.node for attribute in node.attribute)]
    return sorted({entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"})


def _load(path: Path) -> ModelProto:
    """Return a model without the weights that are in other files."""
    with needs("infer"):
        import onnx
    with quoting(f"{path} is not an ONNX model, or is cut off"):
        model = onnx.load(path, "protobuf", load_external_data=False)
    if not model.graph.input:
        raise OcularshardsError(f"{path} is not an ONNX model: it has no input.")
    return model


def _in_order(model: ModelProto) -> list[NodeProto]:
    """Return the nodes with each after those that it reads. Converters to float16 add theirs at the end."""
    nodes = model.graph.node
    makers = {name: at for at, node in enumerate(nodes) for name in node.output if name}
    sources = {at: [makers[name] for name in _inputs_of(node) if name in makers] for at, node in enumerate(nodes)}
    return [nodes[at] for at in TopologicalSorter(sources).static_order()]


def _serialised(model: ModelProto, path: Path, outputs: Sequence[str]) -> bytes:
    """Return the part of a model that `outputs` need, with its weights, and with no shape declared but the input's."""
    import onnx

    graph, needed = model.graph, set(outputs)
    nodes = []
    for node in reversed(_in_order(model)):
        if not needed.isdisjoint(node.output):
            nodes.append(node)
            needed.update(filter(None, _inputs_of(node)))
    inputs, weights = ([each for each in values if each.name in needed] for values in (graph.input, graph.initializer))
    ends = list(map(onnx.helper.make_empty_tensor_value_info, outputs))
    graph.CopyFrom(onnx.helper.make_graph(nodes[::-1], graph.name, inputs, ends, weights))
    onnx.load_external_data_for_model(model, str(path.parent))
    return bytes(model.SerializeToString())


def _inputs_of(node: NodeProto) -> Iterator[str]:
    """Yield the names that a node reads, with those that the graphs inside it read."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _inputs_of(inner)


def normalisation_left(path: Path, given: ImageInput) -> Normalisation | None:
    """Return what is left to do for a graph that normalises its pixels itself, or None for one that does not.

    That is whatever makes the pixels reach its first layer centred, and in a usual range.
    """
    if given.dtype == "uint8":
        return UNCHANGED
    gain, offset = _before_the_first_layer(path, given)
    for normalisation in (CENTRED, UNCHANGED, *_PARTS):
        (mean,), divisor = normalisation
        middle, half = offset + gain * (127.5 - mean) / divisor, gain * 127.5 / divisor
        # Networks from Caffe take centred pixels that are not scaled, and some others take 0 to 1.
        is_centred = abs(middle) < 0.3 * half and 0.3 < half < (3 if mean else 150)
        if is_centred or (normalisation == UNCHANGED and np.allclose((middle, half), 0.5, atol=0.05)):
            return None if normalisation == CENTRED else normalisation
    return None


def _before_the_first_layer(path: Path, given: ImageInput) -> tuple[float, float]:
    """Return the gain and the offset that a graph applies to pixels, by running that part of it on flat pictures."""
    from ocularshards.hardware.onnx import open_session

    model, reached, last = _load(path), {given.name}, given.name
    for node in _in_order(model):
        if inputs := [name for name in node.input if name in reached]:
            if node.domain or _FIRST_LAYER.search(node.op_type):
                last = inputs[0]
                break
            reached.update(node.output)
            last = node.output[0]
    if last == given.name:
        return 1, 0
    shape = (given.batch or 1, given.height or 112, given.width or 112, 3)
    pictures = [given.tensor(np.full(shape, level), UNCHANGED) for level in (0, 1)]
    session = open_session(path, None, _serialised(model, path, [last]))
    with quoting(f"{path} fails on a picture of {shape[2]} × {shape[1]}"):
        zero, one = (float(session.run(None, {given.name: each})[0].mean(dtype=np.float64)) for each in pictures)
    return one - zero, zero


class Node(NamedTuple):
    operator: str
    attributes: dict[str, Any]
    # The names of the inputs that follow from the pixels, and the values of the others.
    sources: list[str]
    constants: list[NDArray[Any]]
    output: str


class Layers(NamedTuple):
    """A graph from its first layer on."""

    # The operators before that layer, the name of what they give it, and the value of that for the given pixels.
    preparation: list[str]
    start: str
    prepared: NDArray[Any]
    nodes: list[Node]


def layers_of(path: Path, name: str, pixels: NDArray[Any], output: str) -> Layers:
    """Return the nodes between the input `name` and `output`, but for any that scale the output to unit length.

    ONNX Runtime works out their constants, in whichever way the exporter has written those.
    """
    from ocularshards.hardware.onnx import open_session

    model = _load(path)
    from onnx.helper import get_attribute_value

    makers: dict[str, NodeProto] = {}

    def sources(node: NodeProto) -> list[str]:
        return [each for each in _inputs_of(node) if each == name or each in makers]

    for node in _in_order(model):
        if sources(node) and node.op_type != "Shape":
            makers |= dict.fromkeys(node.output, node)
    while output in makers and makers[output].op_type in ("Div", "LpNormalization", "Identity", "Cast"):
        output = sources(makers[output])[0]
    needed = {output}
    used: list[NodeProto] = []
    for each, node in reversed(makers.items()):
        if each in needed:
            used.insert(0, node)
            needed.update(sources(node))
    first = next((at for at, node in enumerate(used) if node.domain or _FIRST_LAYER.search(node.op_type)), 0)
    start, preparation = sources(used[first])[0], [node.op_type for node in used[:first]]
    nodes = []
    for node in used[first:]:
        attributes = {each.name: get_attribute_value(each) for each in node.attribute if not each.HasField("g")}
        nodes.append(Node(node.op_type, attributes, sources(node), [], node.output[0]))
    constants = [[each for each in node.input if each and each not in sources(node)] for node in used[first:]]
    names = list({start}.union(*constants))
    session = open_session(path, None, _serialised(model, path, names))
    values = dict(zip(names, session.run(names, {name: pixels}), strict=True))
    for copied, own in zip(nodes, constants, strict=True):
        copied.constants.extend(values[each] for each in own)
    return Layers(preparation, start, values[start], nodes)


def taking_rgbx(
    path: Path, given: ImageInput, channels: Sequence[int], normalisation: Normalisation, outputs: Sequence[str]
) -> bytes:
    """Return a graph from uint8 pixels of batch × height × width × 4, of any lengths, to `outputs`.

    It picks and normalises the `channels` itself, so that a GPU is sent a third of the bytes.
    """
    model = _load(path)
    from onnx import TensorProto, helper, numpy_helper

    graph = model.graph
    # insightface's exports for one image order their outputs by row, column and then image.
    for attribute in (each for node in graph.node if node.op_type == "Transpose" for each in node.attribute):
        if list(attribute.ints) == [2, 3, 0, 1]:
            attribute.ints[:] = [0, 2, 3, 1]
    steps: list[tuple[str, NDArray[Any] | None, dict[str, Any]]] = [
        ("Transpose", None, {"perm": [0, 3, 1, 2]}),
        ("Gather", np.array(channels, np.int64), {"axis": 1}),
        ("Cast", None, {"to": TensorProto.FLOAT}),
        ("Sub", np.array(normalisation.mean, np.float32).reshape(-1, 1, 1), {}),
        ("Mul", np.array(1 / normalisation.divisor, np.float32), {}),
        ("Transpose", None, {"perm": [0, 2, 3, 1] if given.channels_last else [0, 1, 2, 3]}),
        ("Cast", None, {"to": helper.np_dtype_to_tensor_dtype(np.dtype(given.dtype))}),
    ]
    value = _PIXELS
    for at, (operator, operand, attributes) in enumerate(steps):
        inputs = [value]
        if operand is not None:
            inputs.append(f"ocularshards/{at}/operand")
            graph.initializer.append(numpy_helper.from_array(operand, inputs[1]))
        value = given.name if at == len(steps) - 1 else f"ocularshards/{at}"
        graph.node.insert(at, helper.make_node(operator, inputs, [value], **attributes))
    del graph.input[:]
    graph.input.append(helper.make_tensor_value_info(_PIXELS, TensorProto.UINT8, ["batch", "height", "width", 4]))
    # Before this version, every weight had to be an input too.
    model.ir_version = max(model.ir_version, 4)
    return _serialised(model, path, outputs)
