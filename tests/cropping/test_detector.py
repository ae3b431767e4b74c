"""The detector's batches, its workers on a card, and its download. Synthetic faces suffice for these."""

import io
import os
import sys
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import numpy as np
import onnx
import pytest
from onnx_edits import in_front
from onnxruntime.transformers.float16 import convert_float_to_float16
from support import contents, face_model, run

from ocularshards import BuildOptions, LandmarkOptions, OcularshardsError, build
from ocularshards.building import cropper as detectors
from ocularshards.building.workers import InProcess, Pool, workers
from ocularshards.cropping.batching import View, run_alone, run_together
from ocularshards.cropping.detector.network import Network
from ocularshards.cropping.detector.search import detect
from ocularshards.cropping.photo import Photo


def found_in(network, paths, *, together):
    searches = [detect(network, Photo(path.read_bytes()), None, 0) for path in paths]
    faces = run_together(network, searches) if together else [run_alone(network, each) for each in searches]
    return np.array([face.landmarks if face else [np.nan] * 10 for face in faces])


def test_views_of_one_shape_share_a_batch_and_each_search_gets_its_own_answers():
    batches = []

    def network(inputs, *, large):
        batches.append((len(inputs), inputs[0].shape[0], large))
        return [int(pixels[0, 0, 0]) for pixels in inputs]

    async def search(number, *views):
        return [await View(np.full((side, side, 4), number, np.uint8), large) for side, large in views]

    coarse, close = (4, False), (8, True)
    searches = [search(0, coarse, close), search(1), search(2, coarse, close, close), search(3, (8, False), close)]
    assert run_together(network, searches) == [[0, 0], [], [2, 2, 2], [3, 3]]
    assert batches == [(2, 4, False), (1, 8, False), (3, 8, True), (1, 8, True)]


def for_one_image(source, path, kind):
    """As insightface exports SCRFD, with the image last in each output; or with a batch of one built in."""
    model = onnx.load(source)
    transposed = {node.output[0]: node for node in model.graph.node if node.op_type == "Transpose"}
    for number, node in enumerate(node for node in model.graph.node if node.op_type == "Reshape"):
        # The sample SCRFD has a level's three outputs in turn, and RetinaFace an output's three levels.
        shape = [-1, (1, 4, 10)[number % 3]] if kind == "insightface" else [1, -1, (2, 4, 10)[number // 3]]
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.int64(shape), f"shape{number}"))
        node.input[1] = f"shape{number}"
        if kind == "insightface":
            transposed[node.input[0]].attribute[0].ints[:] = [2, 3, 0, 1]
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("kind", ["retinaface", "batch of one", "scrfd", "insightface"])
def test_a_batch_gives_the_landmarks_of_one_photo_at_a_time(photos, retinaface, tmp_path, request, kind):
    path = retinaface
    if kind in ("scrfd", "insightface"):
        path = request.getfixturevalue("real") / "models/scrfd_500m_kps.onnx"
    paths = sorted(photos.glob("test/*/*"))[::4]
    expected = found_in(Network(path), paths, together=False)
    assert np.isfinite(expected).mean() > 0.5
    if kind in ("batch of one", "insightface"):
        path = for_one_image(path, tmp_path / "edited.onnx", kind)
    np.testing.assert_allclose(found_in(network := Network(path), paths, together=True), expected, atol=0.01)
    assert network._takes_batches == (kind != "batch of one")


def exported_as(source, path, form):
    """The same detector, as another exporter or converter would write it."""
    model = onnx.load(source)
    graph, kinds = model.graph, onnx.TensorProto
    means = np.float32([104, 117, 123]).reshape(3, 1, 1)
    if form == "float16":
        model = convert_float_to_float16(model, keep_io_types=False)
    elif form == "channels last":
        in_front(model, [("Transpose", None, {"perm": [0, 3, 1, 2]})], shape=["n", "h", "w", 3])
    elif form == "uint8":
        in_front(model, [("Cast", None, {"to": kinds.FLOAT}), ("Sub", means, {})], kinds.UINT8)
    elif form == "normalises itself":
        in_front(model, [("Sub", means, {})])
    elif form == "batch of three":
        graph.input[0].type.tensor_type.shape.dim[0].dim_value = 3
        for number, node in enumerate(node for node in graph.node if node.op_type == "Reshape"):
            shape = np.int64([3, -1, (2, 4, 10)[number // 3]])
            graph.initializer.append(onnx.numpy_helper.from_array(shape, f"shape{number}"))
            node.input[1] = f"shape{number}"
    elif form == "one more output":
        maps = next(node.output[0] for node in graph.node if node.op_type == "Conv")
        graph.output.insert(0, onnx.helper.make_tensor_value_info(maps, kinds.FLOAT, None))
    onnx.save(model, path, save_as_external_data=form == "weights beside it", location="weights")
    return path


@pytest.mark.parametrize(
    "form",
    [
        "float16",
        "channels last",
        "uint8",
        "normalises itself",
        "batch of three",
        "one more output",
        "weights beside it",
    ],
)
def test_a_detector_finds_the_same_faces_however_it_was_exported(photos, retinaface, tmp_path, form):
    paths = sorted(photos.glob("test/*/*"))[::10]
    expected = found_in(Network(retinaface), paths, together=False)
    assert np.isfinite(expected).mean() > 0.5
    found = found_in(Network(exported_as(retinaface, tmp_path / "other.onnx", form)), paths, together=True)
    np.testing.assert_allclose(found, expected, atol=0.5 if form == "float16" else 0.01)


def test_a_face_model_is_no_detector(tmp_path):
    with pytest.raises(OcularshardsError, match=r"not a SCRFD or RetinaFace detector .* its 1 output"):
        Network(face_model(tmp_path / "face.onnx", [1, 3, 112, 112]))


def test_a_detector_that_was_used_before_starts_without_onnx_until_its_file_changes(retinaface, tmp_path):
    (path := tmp_path / "detector.onnx").write_bytes(retinaface.read_bytes())
    script = (
        "import sys, pathlib, numpy; from ocularshards.cropping.detector.network import Network\n"
        "Network(pathlib.Path(sys.argv[1]))([numpy.zeros((48, 48, 4), 'u1')], large=False)\n"
        "print('onnx' in sys.modules)"
    )
    start = partial(run, sys.executable, "-c", script, path, env=os.environ | {"TMPDIR": str(tmp_path)})
    start()
    assert start().endswith("False\n")
    path.write_bytes(b"no model")
    assert "is not an ONNX model" in start(fails=True)


def test_detected_sets_have_the_same_bytes_on_any_number_of_workers(photos, retinaface, tmp_path):
    for count in (1, 2):
        options = BuildOptions(split="test", detect="always", detector=retinaface, shard_size=20, workers=count)
        assert build(photos, tmp_path / str(count), options).counts.faces > 40
    assert contents(tmp_path / "1") == contents(tmp_path / "2")


@pytest.mark.parametrize(("asked", "left"), [(None, 1), (2, 2)])
def test_few_workers_use_each_card_unless_the_user_asks_for_more(retinaface, monkeypatch, asked, left):
    monkeypatch.setattr("ocularshards.building.workers.usable_cores", lambda: 2)
    monkeypatch.setattr(detectors, "_WORKERS_PER_GPU", 1)
    with workers(asked, None) as pool:
        with mock.patch.object(Pool, "map", return_value=iter([(1, None)])):
            assert detectors.prepare_detector(LandmarkOptions(detector=retinaface), pool).gpus == 1
        assert pool.size() == left and sorted(pool.map(abs, [-1, -2])) == [1, 2]


@pytest.mark.gpu
def test_a_gpu_finds_the_cpus_faces_on_any_number_of_workers(photos, retinaface, onnx_on_gpu, tmp_path):
    paths = sorted(photos.glob("test/*/*"))
    ours, theirs = (found_in(Network(retinaface, gpu), paths, together=True) for gpu in (0, None))
    assert np.mean(np.abs(ours - theirs).max(axis=1) < 0.1) > 0.9
    for count in (1, 4):
        options = {"split": "test", "detect": "always", "detector": retinaface, "shard_size": 20, "device": "cuda"}
        build(photos, tmp_path / str(count), BuildOptions(**options, workers=count))
    assert contents(tmp_path / "1") == contents(tmp_path / "4")


def test_a_pack_is_downloaded_once_and_a_broken_one_leaves_nothing(tmp_path, monkeypatch):
    with zipfile.ZipFile(whole := io.BytesIO(), "w") as pack:
        pack.writestr("inner/scrfd_10g.onnx", "detector")
        pack.writestr("inner/a_face_model.onnx", "other")
    (served := tmp_path / "served").mkdir()
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setattr(detectors, "PACKS", f"http://127.0.0.1:{server.server_port}/")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    prepare = partial(detectors.prepare_detector, LandmarkOptions(detector="pack", device="cpu"), InProcess())
    try:
        with pytest.raises(OcularshardsError, match=r"Cannot download the pack pack .*404"):
            prepare()
        (served / "pack.zip").write_bytes(whole.getvalue()[:-30])
        with pytest.raises(OcularshardsError, match="BadZipFile"):
            prepare()
        assert not list((tmp_path / ".insightface/models").iterdir())
        (served / "pack.zip").write_bytes(whole.getvalue())
        assert prepare().path.read_text() == "detector"
    finally:
        server.shutdown()
        server.server_close()
    assert prepare().path == tmp_path / ".insightface/models/pack/inner/scrfd_10g.onnx"
    assert (tmp_path / ".insightface/models/pack/inner/a_face_model.onnx").exists()
