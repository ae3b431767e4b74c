"""An exported model, `Matcher` and `search`."""

import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, strategies as st
from PIL import Image
from support import cli, compare, pixel_export, run

from ocularshards import EvaluateOptions, Gallery, LandmarkOptions, Matcher, OcularshardsError, UnusablePhoto, search
from ocularshards.inference.descriptors import write_descriptors

QUICK = EvaluateOptions(resamples=0)
TABLE = "bb_landmark/loose_landmark_test.csv"
# As with only the `infer` extra.
WITHOUT = "import sys; sys.modules.update(dict.fromkeys({})); from ocularshards.cli import main; main()"


def test_an_export_runs_and_decides_without_torch(shipped, photos, retinaface, tmp_path):
    lean = (sys.executable, "-c", WITHOUT.format(["torch", "numba", "safetensors", "matplotlib", "insightface"]))
    pair, table = sorted(photos.glob("test/n000100/*"))[:2], ("--landmarks", photos / TABLE)
    expected = compare(shipped / "run", *pair, LandmarkOptions(landmarks=photos / TABLE))
    output = run(*lean, "compare", shipped / "model.onnx", *pair, *table)
    assert float(output.partition("Cosine: ")[2].split()[0]) == pytest.approx(expected.score, abs=2e-4)
    assert f"at the threshold {expected.threshold.score:.4f}" in output
    assert "Wrote 160" in run(*lean, "embed", shipped / "model.onnx", photos / "test", tmp_path / "g.parquet", *table)
    assert [path.name for path in tmp_path.iterdir()] == ["g.parquet"]
    detecting = ("--detector", retinaface, "--fmr", 0.01)
    output = run(*lean, "search", shipped / "model.onnx", tmp_path / "g.parquet", pair[0], *detecting)
    assert "yes     n000100/" in output
    assert 'pip install "ocularshards[eval]"' in run(*lean, "compare", shipped / "run", *pair, fails=True)


def test_descriptors_are_evaluated_without_torch(shipped, test_set, tmp_path):
    lean = (sys.executable, "-c", WITHOUT.format(["torch", "onnxruntime"]))
    assert "Wrote" in run(*lean, "evaluate", shipped / "gallery.parquet", "--data", test_set, "--out", tmp_path)


def test_paths_bytes_and_arrays_give_the_descriptors_of_embed_from_any_thread(shipped, photos, landmarks):
    matcher = Matcher(shipped / "model.onnx", LandmarkOptions(landmarks=photos / TABLE))
    stored = {
        (row["source"], row["side"]): row["descriptor"]
        for row in pq.read_table(shipped / "gallery.parquet").to_pylist()
    }

    def check(path):
        points = np.reshape(landmarks[path], (5, 2))
        for template in (matcher.embed(path), matcher.embed(path.read_bytes(), landmarks=points[:2].tolist())):
            for side in ("left", "right"):
                np.testing.assert_allclose(template[side], stored[f"{path.parent.name}/{path.stem}", side], atol=1e-5)
        return matcher.compare(matcher.embed(np.asarray(Image.open(path)), landmarks=points), path).score

    with ThreadPoolExecutor(4) as threads:
        assert min(threads.map(check, list(landmarks)[::8])) > 0.999


def test_what_is_no_photo_is_refused_by_its_cause(shipped, landmarks, retinaface):
    matcher, (path, points) = (
        Matcher(shipped / "model.onnx", LandmarkOptions(detector=retinaface)),
        next(iter(landmarks.items())),
    )
    pixels = np.asarray(Image.open(path))
    for photo, given_points, message in (
        (pixels.transpose(2, 0, 1), None, r"These are uint8, of \(3,"),
        (pixels.tolist(), None, "not a list"),
        (path.read_bytes()[:900], None, "cut off, damaged"),
        (np.zeros_like(pixels), None, "found no face"),
        (pixels, points[:3], "not 3 numbers"),
        (pixels, [np.nan] * 4, "not a number"),
        (pixels, points[2:4] + points[:2], "P1 and P2 are swapped"),
        (path.parent, None, "is a folder"),
        (path.with_name("absent.jpg"), points, "absent.jpg does not exist"),
    ):
        with pytest.raises(OcularshardsError, match=message):
            matcher.embed(photo, landmarks=given_points)
    eye = pixels[:60, :90]
    mirrored = matcher.compare(matcher.embed(eye, side="left"), matcher.embed(eye[:, ::-1], side="right"))
    assert mirrored.score > 0.999 and mirrored.same is None
    good = matcher.embed(pixels, landmarks=points)
    for stored, message in (
        ({"unknown": good["left"]}, "unknown side"),
        ({"left": good["left"][:3]}, "not of one model"),
        *((each, "not what `embed` gives") for each in ({}, {"L": good["left"]}, {"face": good["left"]})),
        *(({"left": each}, "not what `embed` gives") for each in (good["left"] * np.nan, good["left"][None], "text")),
    ):
        with pytest.raises(OcularshardsError, match=message):
            matcher.compare(good, stored)
    with pytest.raises(OcularshardsError, match="no detector at"):
        Matcher(shipped / "model.onnx", LandmarkOptions(detector="absent.onnx"))


def test_a_gallery_keeps_its_model_when_rewritten_and_notices_when_it_is_replaced(shipped, photos, landmarks, tmp_path):
    matcher, probe = Matcher(shipped / "model.onnx", LandmarkOptions(landmarks=photos / TABLE)), next(iter(landmarks))
    table, path = pq.read_table(shipped / "gallery.parquet"), tmp_path / "gallery.parquet"
    pq.write_table(table.slice(0, 20), path)
    kept, read_again = Gallery(path), Gallery(path, in_memory=False)
    assert kept.model == Gallery(shipped / "gallery.parquet").model is not None
    before = matcher.search(path, probe)
    pq.write_table(table.slice(20, 20), tmp_path / "new")
    (tmp_path / "new").replace(path)
    assert matcher.search(kept, probe) == before
    with pytest.raises(OcularshardsError, match="has changed since it was opened"):
        matcher.search(read_again, probe)


def test_threads_leave_the_filters_of_warnings_alone(shipped, landmarks):
    matcher, (path, points) = Matcher(shipped / "model.onnx"), next(iter(landmarks.items()))
    pixels, filters = np.asarray(Image.open(path)), list(warnings.filters)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: matcher.embed(pixels, landmarks=points), range(64)))
    assert warnings.filters == filters


def test_search_ranks_by_compares_scores_and_says_when_none_passes(shipped, photos, landmarks, tmp_path):
    options, probe = LandmarkOptions(landmarks=photos / TABLE), next(iter(landmarks))
    matcher = Matcher(shipped / "model.onnx", options)
    found = matcher.search(Gallery(shipped / "gallery.parquet"), probe, top=999)
    assert found == search(shipped / "model.onnx", shipped / "gallery.parquet", probe, options, top=999)
    usable = 0
    for path in landmarks:
        with suppress(UnusablePhoto):
            usable += bool(matcher.embed(path))
    assert (found.searched, len(found.matches), found.passing[0].source) == (usable, usable, "n000100/0001_01")
    assert usable >= 79
    for source, score in found.matches[::16]:
        assert matcher.compare(probe, photos / "test" / f"{source}.jpg").score == pytest.approx(score, abs=1e-5)

    table, failing = pq.read_table(shipped / "gallery.parquet"), found.matches[len(found.passing) :]
    strangers = np.isin(table["source"], [match.source for match in failing])
    pq.write_table(table.filter(strangers), tmp_path / "strangers.parquet")
    arguments = (tmp_path / "strangers.parquet", probe, "--landmarks", photos / TABLE, "--top", 2)
    # The run that the gallery's model was exported from may search it too.
    output = cli("search", shipped / "run", *arguments)
    assert f"No match: none of the {len(failing)} photos" in output and output.count(" no  ") == 2


def test_a_gallery_of_another_model_or_a_damaged_one_is_refused(shipped, photos, landmarks, tmp_path):
    keys, path = pa.table({"source": ["a"], "side": ["left"]}), tmp_path / "gallery.parquet"
    values = np.ones((1, len(pq.read_table(shipped / "gallery.parquet")["descriptor"][0])), np.float32)
    arguments = ("search", shipped / "model.onnx", path, next(iter(landmarks)), "--landmarks", photos / TABLE)
    assert "gallery.parquet" in cli(*arguments, fails=True)
    for parts, model, message in (
        ((keys, values), "0123", "written by another model"),
        ((keys, values[:, :3]), None, "descriptors of 3 values"),
        ((keys, values * np.nan), None, "not finite"),
        ((keys.set_column(1, "side", [["face"]]), values), None, "has only face"),
        ((pa.concat_tables([keys, keys]), np.vstack([values, values])), None, "two rows for a, side left"),
        ((keys.set_column(1, "side", [["up"]]), values), None, "needs a source, a side"),
    ):
        write_descriptors(path, [parts], model)
        assert message in cli(*arguments, fails=True)
    write_descriptors(path, [(keys.set_column(0, "source", [["\x1b[2Ja"]]), values)])
    assert "'\\x1b[2Ja'" in cli(*arguments)


@pytest.fixture(scope="module")
def unevaluated(tmp_path_factory):
    path = tmp_path_factory.mktemp("pixels") / "model.onnx"
    pixel_export(path)
    return Matcher(path)


@given(st.integers(0, 999), st.sampled_from([("left", "right"), ("left",), ("unknown",)]))
def test_each_eye_meets_only_its_own_side(unevaluated, tmp_path_factory, seed, own):
    rng, path = np.random.default_rng(seed), tmp_path_factory.mktemp("gallery") / "g.parquet"
    kinds = [("left", "right"), ("left",), ("right",), ("unknown",)]
    keys = [(f"p{photo}", side) for photo in range(9) for side in kinds[rng.integers(4) if photo > 3 else photo]]
    keys, values = rng.permutation(keys).tolist(), rng.standard_normal((len(keys), 6), np.float32)
    write_descriptors(path, [(pa.table(list(zip(*keys, strict=True)), ["source", "side"]), values)])
    probe = {
        side: vector / np.linalg.norm(vector) for side, vector in zip(own, rng.standard_normal((2, 6)), strict=False)
    }
    scores = {}
    for (photo, side), vector in zip(keys, values, strict=True):
        met = [eye @ vector / np.linalg.norm(vector) for name, eye in probe.items() if name == side]
        if met:
            scores.setdefault(photo, []).append(max(met))
    expected = {photo: np.mean(each) for photo, each in scores.items()}
    found = unevaluated.search(path, probe, top=4)
    matches, searched = found.matches, found.searched
    assert searched == len(expected) and [name for name, _ in matches] == sorted(expected, key=expected.get)[::-1][:4]
    assert [score for _, score in matches] == pytest.approx([expected[name] for name, _ in matches], abs=1e-5)
