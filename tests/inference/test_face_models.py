"""Aligned faces, and ONNX files in a run's place."""

import cv2
import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, strategies as st
from skimage.transform import estimate_transform
from support import cli, compare, embed, evaluate, face_model

from ocularshards import BuildOptions, EvaluateOptions, LandmarkOptions, ShardSet, build
from ocularshards.cropping.geometry import TEMPLATE, aligned_view
from ocularshards.tables.landmarks import read_landmarks

pytestmark = pytest.mark.usefixtures("without_workers", "without_embedded_fonts")

QUICK = EvaluateOptions(resamples=0)


@given(st.floats(-3, 3), st.floats(0.3, 8), st.integers(0, 99))
def test_the_alignment_is_the_least_squares_similarity(angle, scale, seed):
    rng, template = np.random.default_rng(seed), np.reshape(TEMPLATE, (5, 2))
    turn = scale * np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    landmarks = (template + rng.normal(0, 3, (5, 2))) @ turn + rng.uniform(0, 500, 2)
    expected = np.linalg.inv(estimate_transform("similarity", landmarks, template).params)[:2]
    np.testing.assert_allclose(np.reshape(aligned_view(landmarks.ravel().tolist(), 112), (2, 3)), expected, atol=1e-6)


@pytest.mark.parametrize("batch", [1, "N"])
def test_a_face_model_gets_the_crop_and_the_input_of_insightfaces_convention(photos, test_set, tmp_path, batch):
    model, table = (
        face_model(tmp_path / "face.onnx", [batch, 3, 112, 112]),
        photos / "bb_landmark/loose_landmark_test.csv",
    )
    build(photos, tmp_path / "set", BuildOptions(split="test", crop="aligned", workers=1))
    assert embed(model, photos / "test", tmp_path / "faces.parquet", LandmarkOptions(landmarks=table)) == 80
    name, *landmarks, _ = read_landmarks(table).to_pylist()[3].values()
    matrix = estimate_transform("similarity", np.reshape(landmarks, (5, 2)), np.reshape(TEMPLATE, (5, 2))).params[:2]
    crop = cv2.warpAffine(cv2.imread(str(photos / "test" / f"{name}.jpg")), matrix, (112, 112))[..., ::-1]
    assert np.abs(ShardSet(tmp_path / "set")[3][0] - crop.astype(float)).mean() < 3
    expected = ((crop.transpose(2, 0, 1) - 127.5) / 127.5).reshape(3, 7, 16, 7, 16).mean((2, 4)).ravel()
    np.testing.assert_allclose(pq.read_table(tmp_path / "faces.parquet")["descriptor"][3].as_py(), expected, atol=0.02)
    rows = evaluate([model, tmp_path / "faces.parquet"], tmp_path / "set", tmp_path / "report", QUICK).results
    assert rows[0]["eer"] == pytest.approx(rows[1]["eer"]) and "kept no record" in rows[0]["notes"][-2]
    assert "`embed` the photos with it" in cli("embed", model, test_set, tmp_path / "no.parquet", fails=True)


@pytest.mark.slow
def test_an_export_is_a_run_with_thresholds_of_its_own(model, photos, test_set, tmp_path):
    (tmp_path / "model.safetensors").write_bytes((model / "model.safetensors").read_bytes())
    cli("export", tmp_path, exported := tmp_path / "model.onnx")
    rows = evaluate([tmp_path, exported], test_set, tmp_path / "report", QUICK).results
    assert rows[1]["eer"] == pytest.approx(rows[0]["eer"], abs=0.01)
    pair = sorted(photos.glob("test/n000100/*.jpg"))[:2]
    options = LandmarkOptions(landmarks=photos / "bb_landmark/loose_landmark_test.csv")
    theirs, ours = (compare(run, *pair, options) for run in (exported, tmp_path))
    assert (theirs.score, theirs.threshold.score) == pytest.approx((ours.score, ours.threshold.score), abs=1e-4)
    assert "cannot be trained further" in cli(
        "train", "--data", test_set, "--out", tmp_path / "x", "--init", exported, fails=True
    )


def test_other_onnx_files_are_refused(test_set, tmp_path):
    (tmp_path / "text.onnx").write_text("no model")
    face_model(tmp_path / "grey.onnx", [1, 1, 112, 112])
    for name, message in (("text.onnx", "ONNX Runtime cannot load"), ("grey.onnx", "nor a face model")):
        assert message in cli("embed", tmp_path / name, test_set, tmp_path / "d.parquet", fails=True)


@pytest.mark.slow
def test_an_outside_face_model_reaches_its_known_accuracy_on_lfw(real, tmp_path):
    options = BuildOptions(crop="aligned", detector=real / "models/scrfd_500m_kps.onnx")
    build(real / "lfw-a/lfw", tmp_path / "set", options)
    protocol = EvaluateOptions(protocol=real / "lfw-a/pairs.txt", calibrate=False)
    (row,) = evaluate(real / "models/mobilefacenet_casia.onnx", tmp_path / "set", tmp_path / "report", protocol).results
    print(f"accuracy {row['accuracy']:.2f} ± {row['accuracy_std']:.2f}, EER {row['eer']:.2f}")
    assert (row["genuine"], row["impostor"]) == (900, 900) and row["accuracy"] == pytest.approx(97.9, abs=0.5)
