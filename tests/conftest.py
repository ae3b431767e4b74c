import atexit
import gc
import os
import shutil
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import settings
from support import embed, evaluate

import ocularshards
from bench import inputs
from ocularshards import BuildOptions, LandmarkOptions, export
from ocularshards.building.workers import InProcess
from ocularshards.cli.common import _skip_last_collections
from ocularshards.inference.descriptors import write_descriptors
from ocularshards.synthetic.vggface2 import names_for, write_split
from ocularshards.tables.landmarks import read_landmarks

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
# The tests' own networks must be importable by the processes that the tests start.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
# Tests run side by side, where OpenMP's idle threads would spin on the cores that the others need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# No test asks a cloud's metadata address for credentials.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


def pytest_collection_finish():
    """What the test files have imported lives to the end. Each collection of garbage would go through all of it."""
    gc.freeze()
    atexit.register(_skip_last_collections)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="module")
def without_workers():
    """For tests of what is built, and not of where. A worker takes longer to start than a small build does."""
    with mock.patch("ocularshards.building.run.workers", lambda *_: nullcontext(InProcess())):
        yield


@pytest.fixture(scope="module")
def without_embedded_fonts():
    """For tests of a report's numbers. Embedding TrueType in its figures takes longer than a small evaluation does."""
    with mock.patch.dict("ocularshards.report.layout.STYLE", {"pdf.fonttype": 3}):
        yield


@pytest.fixture(scope="session")
def real():
    """The folder of sample photos of real people, which cannot be part of the repository."""
    folder = os.environ.get("OCULARSHARDS_SAMPLES")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs real faces: set OCULARSHARDS_SAMPLES")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Synthetic faces in VGGFace2's layout: 24 identities to train on, and 10 others."""
    root = tmp_path_factory.mktemp("synthetic") / "vggface2"
    write_split(root, "train", names_for(range(24), 14), eye_distance=70)
    write_split(root, "test", names_for(range(100, 110), 8), eye_distance=70)
    return root


@pytest.fixture(scope="session")
def landmarks(photos):
    """The ten values of each test photo, by its path."""
    rows = read_landmarks(photos / "bb_landmark/loose_landmark_test.csv").to_pylist()
    return {photos / "test" / f"{row['source']}.jpg": list(row.values())[1:11] for row in rows}


@pytest.fixture(scope="session")
def train_set(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sets") / "train"
    ocularshards.build(photos, folder, BuildOptions(shard_size=64, workers=1))
    return folder


@pytest.fixture(scope="session")
def test_set(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sets") / "test"
    ocularshards.build(photos, folder, BuildOptions(split="test", workers=1))
    return folder


@pytest.fixture(scope="session")
def many_shards(photos, tmp_path_factory):
    """About 5,000 small crops in 64 shards."""
    folder = tmp_path_factory.mktemp("sets")
    options = BuildOptions(size=33, shard_size=40, min_eye_distance=0, check_landmarks=False, workers=1)
    ocularshards.build(inputs.repeated(photos, folder / "photos", 2688), folder / "many", options)
    return folder / "many"


@pytest.fixture(scope="session")
def model(train_set, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "tiny"
    options = ocularshards.TrainOptions(net="tiny:net", recipe="paper", epochs=4, batch_size=32)
    ocularshards.train(train_set, folder, options)
    return folder


@pytest.fixture
def squeezenet_weights(tmp_path, monkeypatch):
    """Random weights in torchvision's cache, where its download would be."""
    import torch
    import torchvision

    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    path = tmp_path / "torch/hub/checkpoints" / Path(torchvision.models.SqueezeNet1_1_Weights.IMAGENET1K_V1.url).name
    path.parent.mkdir(parents=True)
    torch.save(weights := torchvision.models.squeezenet1_1().state_dict(), path)
    return weights


@pytest.fixture(scope="session")
def retinaface(tmp_path_factory):
    """A small detector whose weights come in a package."""
    path = tmp_path_factory.mktemp("detector") / "retinaface.onnx"
    path.write_bytes(pytest.importorskip("retinaface.weights").WEIGHTS)
    return path


@pytest.fixture
def onnx_on_gpu():
    import onnxruntime

    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("needs onnxruntime-gpu")


@pytest.fixture(scope="session")
def teacher(photos, tmp_path_factory):
    """A perfect face model: one random vector for each person, with the photos in no order."""
    sources = sorted(f"{path.parent.name}/{path.stem}" for path in photos.glob("t*/*/*.jpg"))
    rng = np.random.default_rng(0)
    sources = rng.permutation(sources).tolist()
    values = rng.normal(size=(110, 12)).astype(np.float32)[[int(name[1:7]) for name in sources]]
    path = tmp_path_factory.mktemp("teacher") / "faces.parquet"
    write_descriptors(path, [(pa.table({"source": sources, "side": ["face"] * len(sources)}), values)])
    return path, dict(zip(sources, values, strict=True))


@pytest.fixture(scope="session")
def shipped(model, photos, test_set, tmp_path_factory):
    """An evaluated run; and in another folder its export, with a gallery that this has written."""
    folder = tmp_path_factory.mktemp("shipped")
    (folder / "run").mkdir()
    shutil.copy(model / "model.safetensors", folder / "run")
    evaluate(folder / "run", test_set, folder / "report", ocularshards.EvaluateOptions(resamples=0))
    export(folder / "run", folder / "model.onnx", trust_code=True)
    landmarks = LandmarkOptions(landmarks=photos / "bb_landmark/loose_landmark_test.csv")
    embed(folder / "model.onnx", photos / "test", folder / "gallery.parquet", landmarks)
    return folder
