"""Baselines that need no training: a face model on the band of the eyes, and timm's features."""

import cv2
import numpy as np
import pytest
import timm
import torch
from skimage.transform import estimate_transform
from support import cli, evaluate, eye_set, face_model

from ocularshards import BuildOptions, EvaluateOptions, ShardSet, build
from ocularshards.cropping.geometry import TEMPLATE
from ocularshards.inference.baselines import EyeBand
from ocularshards.inference.describer import open_model
from ocularshards.inference.torch import PretrainedFeatures
from ocularshards.tables.landmarks import read_landmarks

pytestmark = pytest.mark.usefixtures("without_workers", "without_embedded_fonts")

QUICK = EvaluateOptions(resamples=0)


@pytest.fixture
def face(tmp_path):
    return face_model(tmp_path / "face.onnx", ["N", 3, 112, 112])


def bands(face, folder, rows):
    """The pictures that the face model is shown for some crops."""
    shards, model = ShardSet(folder), open_model(face, "cpu")
    model.forward = lambda pictures: pictures.reshape(len(pictures), -1).astype(np.float32)
    found = EyeBand(model, shards.manifest.options.geometry).describe_rows(shards, np.array(rows))
    return found.reshape(-1, 112, 112, 3)


@pytest.mark.parametrize(
    ("size", "spacing", "windows"),
    [(57, 57, [np.s_[35:70, 21:56], np.s_[35:70, 57:92]]), (50, 70, [np.s_[40:65, 26:51], np.s_[40:65, 62:87]])],
)
def test_the_band_has_the_eyes_where_the_template_does(photos, face, tmp_path, size, spacing, windows):
    build(photos, tmp_path / "eyes", BuildOptions(split="test", size=size, eye_spacing=spacing, workers=1))
    table = read_landmarks(photos / "bb_landmark/loose_landmark_test.csv").to_pylist()
    eyes = {name: np.reshape(values[:4], (2, 2)) for name, *values in map(dict.values, table)}
    # The other eye of the second face is not asked for, and is shown all the same.
    first, again, second = bands(face, tmp_path / "eyes", [0, 1, 41])
    assert (first == again).all()
    for band, name in zip((first, second), ShardSet(tmp_path / "eyes").column("source")[[0, 41]], strict=True):
        matrix = estimate_transform("similarity", eyes[name], np.reshape(TEMPLATE[:4], (2, 2))).params[:2]
        aligned = cv2.warpAffine(cv2.imread(str(photos / "test" / f"{name}.jpg")), matrix, (112, 112))[..., ::-1]
        for window in windows:
            assert np.corrcoef(band[window].ravel(), aligned[window].ravel())[0, 1] > 0.9
            band[window] = 128
        assert (band == 128).all()


@pytest.mark.parametrize(
    ("side", "own", "other"), [("right", np.s_[21:56], np.s_[56:]), ("left", np.s_[57:92], np.s_[:57])]
)
def test_a_single_eye_fills_its_own_half_unmirrored(face, tmp_path, side, own, other):
    folder = eye_set(tmp_path / "set", side=side, size=35)
    (band,) = bands(face, folder, [2])
    assert (band[:, other] == 128).all()
    np.testing.assert_array_equal(band[35:70, own], ShardSet(folder)[2][0][:, :: -1 if side == "left" else 1])


@pytest.fixture
def seeded_timm(monkeypatch):
    """Seeded weights stand in for the download."""
    create = timm.create_model

    def created(name, pretrained, **arguments):
        torch.manual_seed(int(pretrained))
        return create(name, **arguments)

    monkeypatch.setattr(timm, "create_model", created)
    return "timm:test_resnet.r160_in1k"


def test_timms_network_gets_its_own_weights_size_and_normalisation(seeded_timm, test_set):
    network = timm.create_model(seeded_timm.removeprefix("timm:"), True, num_classes=0).eval()
    mean, std = (torch.tensor(network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    with torch.no_grad():
        expected = network((torch.full((1, 3, 160, 160), 200 / 255) - mean) / std)
    features = PretrainedFeatures(seeded_timm, ShardSet(test_set).manifest.options.geometry, "cpu")
    np.testing.assert_allclose(features.forward(np.full((1, 113, 113, 3), 200, np.uint8)), expected, atol=1e-4)


@pytest.mark.slow
def test_baselines_are_reported_and_fused_and_get_no_thresholds(seeded_timm, face, test_set, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = evaluate([face, seeded_timm], test_set, tmp_path / "report", QUICK).results
    assert {"face", seeded_timm, f"face + {seeded_timm}"} <= {row["model"] for row in rows}
    assert any("only the band" in note for note in rows[0]["notes"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["face.onnx", "report"]
    assert "timm has no network" in cli("evaluate", "timm:resnt18", "--data", test_set, "--out", "no", fails=True)
