"""Exports to ONNX, in float32 and int8."""

import shutil
import sys

import numpy as np
import onnx
import onnxruntime
import pyarrow.parquet as pq
import pytest
from support import cli, described, embed, evaluate

from ocularshards import (
    EvaluateOptions,
    Gallery,
    LandmarkOptions,
    Matcher,
    ShardSet,
    TrainOptions,
    export,
    train,
)
from ocularshards.base.files import guard_file
from ocularshards.exporting import carried_over
from ocularshards.inference.thresholds import Threshold, Thresholds

pytestmark = pytest.mark.usefixtures("without_embedded_fonts")


def test_an_export_keeps_its_own_thresholds_unless_it_is_calibrated(shipped, train_set, tmp_path):
    shutil.copy(shipped / "model.onnx", path := tmp_path / "model.onnx")
    own = Matcher(path).thresholds
    # More pairs, of the people whom it was trained on: the file cannot tell.
    evaluate(path, train_set, tmp_path / "report", EvaluateOptions(resamples=0))
    assert Matcher(path).thresholds == own
    evaluate(path, train_set, tmp_path / "report", EvaluateOptions(resamples=0, calibrate=True))
    assert Matcher(path).thresholds.impostors > own.impostors


def test_an_export_with_only_its_geometry_runs_and_damaged_metadata_is_named(shipped, test_set, tmp_path):
    graph, path = onnx.load(shipped / "model.onnx"), tmp_path / "model.onnx"
    geometry = next(each.value for each in graph.metadata_props if each.key == "geometry")
    for metadata, fails in (({}, False), ({"thresholds": "{"}, True), ({"fold": '"one"'}, True)):
        onnx.helper.set_model_props(graph, {"geometry": geometry} | metadata)
        onnx.save(graph, path)
        output = cli("embed", path, test_set, tmp_path / "d.parquet", fails=fails)
        assert (f"metadata of {path} is damaged" if fails else "Wrote 120") in output


def test_a_carried_threshold_passes_as_many_pairs():
    before = np.random.default_rng(0).normal(0, 0.2, 50_000).astype(np.float32)
    after = 0.8 * before + np.random.default_rng(1).normal(0.05, 0.05, len(before)).astype(np.float32)
    thresholds = Thresholds("", "", {"0.01": Threshold(0.46, 0.01, 0.2)})
    carried = carried_over(thresholds, before, after).points["0.01"].score
    assert (
        abs(np.sum(after >= carried) - np.sum(before >= 0.46))
        <= 1
        < abs(np.sum(after >= 0.46) - np.sum(before >= 0.46))
    )


def test_int8_reports_the_eers_that_evaluate_measures(shipped, train_set, test_set, landmarks, tmp_path):
    change = export(shipped / "run", path := tmp_path / "int8.onnx", int8=True, data=test_set, trust_code=True)
    stored = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    # Two products of these with a byte fit in 16 bits.
    assert max(np.abs(each.astype(int)).max() for each in stored if each.dtype == np.int8) in (63, 64)
    rows = evaluate(
        [shipped / "model.onnx", path], test_set, tmp_path / "report", EvaluateOptions(resamples=0, fusion=False)
    ).results
    assert change.eers == pytest.approx([row["eer"] for row in rows if row["metric"] == "cosine"])
    assert abs(change.eers[1] - change.eers[0]) < 3
    probe, points = next(iter(landmarks.items()))
    matcher = Matcher(path)
    found = matcher.search(Gallery(shipped / "gallery.parquet"), matcher.embed(probe, landmarks=points))
    assert found.passing[0].score > 0.98 and "before quantizing" in found.measured_on
    assert "go together" in cli("export", shipped / "run", tmp_path / "x.onnx", "--int8", fails=True)


@pytest.mark.gpu
def test_an_export_gives_the_cpus_descriptors_on_a_gpu(shipped, test_set, onnx_on_gpu, tmp_path):
    embed(shipped / "model.onnx", test_set, tmp_path / "cuda.parquet", LandmarkOptions(device="cuda"))
    embed(shipped / "run", test_set, tmp_path / "cpu.parquet", LandmarkOptions(device="cpu"))
    ours, theirs = (pq.read_table(tmp_path / f"{name}.parquet")["descriptor"].to_pylist() for name in ("cuda", "cpu"))
    np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_the_onnx_file_takes_raw_crops_in_any_number(train_set, test_set, tmp_path):
    train(train_set, tmp_path / "run", TrainOptions(net="squeezenet", recipe="arcface", max_steps=1, batch_size=4))
    assert export(tmp_path / "run", tmp_path / "model.onnx") < 1e-4
    embed(tmp_path / "run", test_set, tmp_path / "d.parquet")
    session, shards = onnxruntime.InferenceSession(tmp_path / "model.onnx"), ShardSet(test_set)
    for count in (1, 7):
        (found,) = session.run(["descriptors"], {"crops": np.stack([shards[row][0] for row in range(count)])})
        np.testing.assert_allclose(found, list(described(tmp_path / "d.parquet").values())[:count], atol=1e-4)
    guard_file(tmp_path / "model.onnx", ".onnx")
    assert sys.prefix.encode() not in (tmp_path / "model.onnx").read_bytes()
