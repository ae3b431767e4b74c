"""Face models in the forms that exporters give them, and models that cannot tell pictures apart."""

import hashlib
import json
import os
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx_edits import in_front
from support import run, smooth_picture

from ocularshards import OcularshardsError
from ocularshards.inference.onnx import OnnxDescriber
from ocularshards.models.card import fingerprint

SIDE = 32
CROPS = np.stack([smooth_picture(SIDE, SIDE, seed) for seed in range(5)])
RANDOM = np.random.default_rng(0)
FILTERS, BIASES = RANDOM.normal(0, 0.1, (8, 3, 8, 8)), RANDOM.normal(0, 0.1, 8)
PROJECTION = RANDOM.normal(0, 0.1, (128, 40))
TO_FLOAT, TO_PLANES = ("Cast", None, {"to": TensorProto.FLOAT}), ("Transpose", None, {"perm": [0, 3, 1, 2]})
WHOLLY = [("Sub", 127.5, {}), ("Div", 127.5, {})]


def network(filters=FILTERS, biases=BIASES, projection=PROJECTION, batch="n", rows=-1, dtype=np.float32):
    """A convolution, tanh and a matrix. With `rows`, that number of crops is built in."""
    weights = {"filters": filters, "biases": biases, "projection": projection}
    tensors = [numpy_helper.from_array(np.asarray(value, dtype), name) for name, value in weights.items()]
    tensors.append(numpy_helper.from_array(np.int64([rows, 128]), "shape"))
    nodes = [
        helper.make_node("Conv", ["x", "filters", "biases"], ["sums"], strides=[8, 8]),
        helper.make_node("Tanh", ["sums"], ["maps"]),
        helper.make_node("Reshape", ["maps", "shape"], ["flat"]),
        helper.make_node("MatMul", ["flat", "projection"], ["y"]),
    ]
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    ends = (
        [helper.make_tensor_value_info("x", kind, [batch, 3, SIDE, SIDE])],
        [helper.make_empty_tensor_value_info("y")],
    )
    graph = helper.make_graph(nodes, "face", *ends, tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def expected():
    patches = (CROPS / 127.5 - 1).reshape(5, 4, 8, 4, 8, 3)
    sums = np.einsum("nyixjc,ocij->noyx", patches, FILTERS) + BIASES[:, None, None]
    return np.tanh(sums).reshape(5, -1) @ PROJECTION


def opened(model, path, **options):
    onnx.save(model, path, **options)
    return OnnxDescriber(path, "cpu")


def with_outputs(*names):
    model = network()
    model.graph.node.extend(
        [
            helper.make_node("ReduceL2", ["y"], ["norm"], axes=[1]),
            helper.make_node("Identity", ["y"], ["embedding"]),
            helper.make_node("Softmax", ["flat"], ["logits"]),
        ]
    )
    del model.graph.output[:]
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    return model


def backwards(model):
    model.graph.node.reverse()
    return model


def as_export(model):
    in_front(model, [TO_FLOAT, TO_PLANES, *WHOLLY], TensorProto.UINT8, ["n", SIDE, SIDE, 3])
    geometry = json.dumps({"crop": "eyes", "size": SIDE, "eye_spacing": SIDE})
    helper.set_model_props(model, {"geometry": geometry, "model": '"0123456789abcdef"'})
    return model


MEANS, DEVIATIONS = np.reshape([0.485, 0.456, 0.406], (3, 1, 1)), np.reshape([0.229, 0.224, 0.225], (3, 1, 1))
# It takes pixels that are normalised as for ImageNet.
IMAGENET = FILTERS * 2 * DEVIATIONS, BIASES + (FILTERS * (2 * MEANS - 1)).sum((1, 2, 3))
FORMS = {
    "plain": network,
    "an export": lambda: as_export(network()),
    "normalises wholly": lambda: in_front(network(), WHOLLY),
    "scales first": lambda: in_front(network(), [("Mul", 1 / 127.5, {}), ("Add", -1, {})]),
    "only scales": lambda: in_front(network(), [("Div", 127.5, {})]),
    "only centres": lambda: in_front(network(), [("Sub", 1, {})]),
    "takes 0 to 1": lambda: in_front(network(), [("Sub", 0.5, {}), ("Div", 0.5, {})]),
    "as for ImageNet": lambda: in_front(network(*IMAGENET), [("Sub", MEANS, {}), ("Div", DEVIATIONS, {})]),
    "as from Caffe": lambda: in_front(network(FILTERS / 127.5), [("Sub", 127.5, {})]),
    "scales to 1": lambda: in_front(network(2 * FILTERS, BIASES - FILTERS.sum((1, 2, 3))), [("Div", 255, {})]),
    "folded into a layer": lambda: network(FILTERS / 127.5, BIASES - FILTERS.sum((1, 2, 3))),
    "nodes out of order": lambda: backwards(in_front(network(), [("Mul", 2, {}), ("Sub", 1, {})])),
    "float16": lambda: network(dtype=np.float16),
    "batch of one": lambda: network(batch=1, rows=1),
    "batch of four": lambda: network(batch=4, rows=4),
    "undeclared batch of one": lambda: network(rows=1),
    "channels last": lambda: in_front(network(), [TO_PLANES], shape=["n", SIDE, SIDE, 3]),
    "as from Keras": lambda: in_front(network(), [*WHOLLY, TO_PLANES], shape=["n", SIDE, SIDE, 3]),
    "uint8": lambda: in_front(network(), [TO_FLOAT, *WHOLLY], TensorProto.UINT8),
    "norm after": lambda: with_outputs("y", "norm"),
    "norm and maps before": lambda: with_outputs("norm", "maps", "y"),
    "logits before": lambda: with_outputs("logits", "embedding"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_face_model_gives_the_same_descriptors_however_it_was_exported(tmp_path, form):
    describer = opened(FORMS[form](), tmp_path / "face.onnx")
    found = describer.forward(CROPS)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, expected(), atol=0.01 if form == "float16" else 1e-4)
    np.testing.assert_array_equal(OnnxDescriber(tmp_path / "face.onnx", "cpu").forward(CROPS), found)


@pytest.mark.parametrize("wrap", [lambda model: model, as_export])
@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"filters": 0 * FILTERS}, "cannot tell pictures apart"),
        ({"projection": 0 * PROJECTION}, "cannot tell pictures apart"),
        ({"projection": np.ones((128, 40)), "biases": BIASES + 50}, "cannot tell pictures apart"),
        ({"biases": np.nan * BIASES}, "not finite"),
    ],
)
def test_a_model_that_cannot_tell_pictures_apart_is_refused_though_a_good_one_had_its_name(
    tmp_path, wrap, weights, message
):
    opened(wrap(network()), tmp_path / "face.onnx")
    with pytest.raises(OcularshardsError, match=rf"face\.onnx .*{message}"):
        opened(wrap(network(**weights)), tmp_path / "face.onnx")


def test_a_model_of_another_kind_is_refused_by_what_it_takes_or_gives(tmp_path):
    for model, message in (
        (with_outputs("maps", "norm"), r"gives \[1, 8, 4, 4\], \[1, 1\], and no vector"),
        (in_front(network(), [TO_FLOAT], TensorProto.INT64), r"takes a tensor\(int64\)"),
        (in_front(network(), [TO_FLOAT], shape=["n", 3, SIDE, SIDE + 4]), "takes 36 × 32 px"),
    ):
        with pytest.raises(OcularshardsError, match=message):
            opened(model, tmp_path / "face.onnx")


def test_the_fingerprint_covers_weights_in_other_files(tmp_path):
    paths = [tmp_path / name / "model.onnx" for name in ("one", "copy", "other")]
    beside = {"save_as_external_data": True, "location": "model.onnx.data"}
    names = []
    for path, sign in zip(paths, (1, 1, -1), strict=True):
        path.parent.mkdir()
        describer = opened(in_front(network(projection=sign * PROJECTION), WHOLLY), path, **beside)
        np.testing.assert_allclose(describer.forward(CROPS), sign * expected(), atol=1e-4)
        names.append(describer.fingerprint)
    assert paths[0].read_bytes() == paths[2].read_bytes()
    assert f"{fingerprint(paths[0])} uncentred" == names[0] == names[1] != names[2]
    paths[0].with_name("model.onnx.data").unlink()
    with pytest.raises(OcularshardsError, match=r"model\.onnx\.data"):
        OnnxDescriber(paths[0], "cpu")


def test_a_single_file_is_named_by_its_checksum_and_an_export_by_its_run(tmp_path):
    path = tmp_path / "face.onnx"
    assert opened(network(), path).fingerprint == hashlib.sha256(path.read_bytes()).hexdigest()[:16]
    assert opened(as_export(network()), path).fingerprint == "0123456789abcdef"


def test_a_model_that_was_used_before_starts_without_onnx(tmp_path):
    onnx.save(in_front(network(), WHOLLY), tmp_path / "face.onnx")
    script = (
        "import sys, pathlib; from ocularshards.inference.onnx import OnnxDescriber\n"
        "OnnxDescriber(pathlib.Path(sys.argv[1]), 'cpu'); print('onnx' in sys.modules)"
    )
    command, environment = (sys.executable, "-c", script, tmp_path / "face.onnx"), {"TMPDIR": str(tmp_path)}
    run(*command, env=os.environ | environment)
    assert run(*command, env=os.environ | environment).endswith("False\n")
