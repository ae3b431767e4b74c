"""Files say what they were made from, and two that do not belong together are refused."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from support import cli, embed, evaluate, eye_set, load_model, pixel_export

from ocularshards import BuildOptions, EvaluateOptions, LandmarkOptions, Matcher, ShardSet, TrainOptions, build, train
from ocularshards.inference.describer import open_model
from ocularshards.inference.descriptors import write_descriptors
from ocularshards.shards.shardset import SetUnion
from ocularshards.training.objectives import read_targets

pytestmark = pytest.mark.usefixtures("without_workers", "without_embedded_fonts")

QUICK = EvaluateOptions(resamples=0, pictures=False)
ONE_STEP = TrainOptions(net="tiny:net", batch_size=4, max_steps=1)
TRAIN = ("train", "--net", "tiny:net", "--batch-size", 4, "--max-steps", 1)


@pytest.fixture(scope="module")
def namesakes(tmp_path_factory):
    """Two sets of other photos with the same names, a model, and the descriptors of each."""
    folder = tmp_path_factory.mktemp("namesakes")
    pixel_export(folder / "model.onnx")
    for seed, name in enumerate(("first", "second")):
        embed(folder / "model.onnx", eye_set(folder / name, seed, name=name), folder / f"{name}.parquet")
    return folder


@pytest.fixture
def here(namesakes, tmp_path, monkeypatch):
    shutil.copytree(namesakes, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_photos_have_the_same_checksums_in_a_set_and_in_their_folder(here):
    embed("model.onnx", "first-images", "photos.parquet", LandmarkOptions(format="eyes", check_landmarks=False))
    of_set, of_photos = (pq.read_table(f"{name}.parquet") for name in ("first", "photos"))
    assert of_set.equals(of_photos) and len(set(of_set["photo_checksum"].to_pylist())) == 18
    assert json.loads(of_set.schema.metadata[b"ocularshards.geometry"]) == {
        "crop": "eyes",
        "size": 33,
        "eye_spacing": 33,
    }


def test_descriptors_of_other_photos_are_refused_and_those_without_checksums_go_by_name(here):
    assert "other photos than first" in cli("evaluate", "second.parquet", "--data", "first", "--out", "r", fails=True)
    own, other = (pq.read_table(f"{name}.parquet") for name in ("first", "second"))
    pq.write_table(pa.concat_tables([own[:17], other[17:]]), "one-wrong.parquet")
    assert "such as p5/17" in cli("evaluate", "one-wrong.parquet", "--data", "first", "--out", "r", fails=True)
    pq.write_table(pa.concat_tables([other, own]), "both.parquet")
    pq.write_table(own.drop_columns("photo_checksum").replace_schema_metadata(), "bare.parquet")
    options = replace(QUICK, fusion=False)
    rows = evaluate(["first.parquet", "both.parquet", "bare.parquet"], "first", "r", options).results
    assert len(rows) == 3 and len({row["eer"] for row in rows}) == 1


def test_each_set_learns_from_the_descriptors_of_its_own_photos(here):
    sets, files = SetUnion.of(["first", "second"]), [here / "first.parquet", here / "second.parquet"]
    targets = read_targets(files[::-1], sets, torch.device("cpu"))
    expected = np.concatenate([pq.read_table(each)["descriptor"].to_pylist() for each in files])
    unit = expected / np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(targets.table[targets.rows], unit, atol=1e-3)

    both = (*TRAIN, "--data", "first", "--unlabelled", "second", "--out", "run", "--teacher", "first.parquet")
    assert "other photos than second" in cli(*both, fails=True)
    embed(pixel_export(here / "other.onnx", model="1" * 16), "second", "other.parquet")
    assert "another model" in cli(*both, "--teacher", "other.parquet", fails=True)
    pq.write_table(pq.read_table(files[1]).drop_columns("photo_checksum"), "bare.parquet")
    assert "no checksum to tell which" in cli(*both, "--teacher", "bare.parquet", fails=True)
    assert "36 crops" in cli(*both, "--teacher", "second.parquet")
    search = ("evaluate", "run", "--data", "second", "--out", "r", "--faces", "other.parquet")
    assert "another model than the teacher of run" in cli(*search, fails=True)


def test_excluded_people_are_left_out_of_unlabelled_sets_too(here):
    (here / "out.csv").write_text("dataset,identity\nfirst,p0\nsecond,p1\nsecond,p2\n")
    teachers = ("--teacher", "first.parquet", "--teacher", "second.parquet")
    output = cli(*TRAIN, "--data", "first", "--unlabelled", "second", *teachers, "--exclude", "out.csv", "--out", "run")
    assert "27 crops" in output
    assert load_model("run").card.seen["second"] == ["p0", "p3", "p4", "p5"]


@pytest.mark.parametrize(
    ("value", "cause"), [(0, "are the same"), (1e30, "too large"), (1e-30, "or small"), (np.nan, "not finite")]
)
def test_descriptors_that_give_no_score_are_refused_by_every_reader(here, value, cause):
    values = np.random.default_rng(0).uniform(1, 2, (18, 3267)).astype(np.float32) * np.float32(value)
    write_descriptors(here / "bad.parquet", [(ShardSet("first").index("source", "side"), values)])
    for command in (
        (*TRAIN, "--data", "first", "--out", "run", "--teacher", "bad.parquet"),
        ("evaluate", "bad.parquet", "--data", "first", "--out", "report"),
        ("search", "model.onnx", "bad.parquet", "first-images/p0/0.png", "--format", "eyes"),
    ):
        output = cli(*command, fails=True)
        assert cause in output and "bad.parquet" in output


def test_a_set_of_another_eye_spacing_is_refused_and_the_advice_works(model, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build(photos, "near", BuildOptions(split="test", eye_spacing=80, workers=1))
    for command in (
        ("embed", model, "near", "d.parquet"),
        ("export", model, "m.onnx", "--int8", "--data", "near"),
        ("overlap", "near", "near", "shared.csv", "--model", model, "--trust-code"),
    ):
        output = cli(*command, fails=True)
        assert "takes crops made with --eye-spacing 113, and near has" in output
    advice = output.partition("Build the set with ")[2].rstrip(".\n").split()
    cli("build", photos, "far", "--split", "test", "--workers", 1, *advice)
    assert "Wrote" in cli("embed", model, "far", "d.parquet")

    shutil.copy(model / "model.safetensors", tmp_path)
    output = cli("evaluate", "model.safetensors", "--data", "near", "--out", "r", "--resamples", 0, "--calibrate")
    assert "gets no thresholds" in output and not list(tmp_path.glob("*.thresholds.json"))


def test_a_gallery_of_mirrored_crops_finds_an_enrolled_photo(model, test_set, tmp_path):
    shards = ShardSet(test_set)
    for row in range(0, len(shards), 2):
        (folder := tmp_path / f"eyes/p{shards[row][1]}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(shards[row][0][:, ::-1]).save(last := folder / f"{row}.png")
    build(tmp_path / "eyes", tmp_path / "set", BuildOptions(format="eyes", workers=1))
    assert "mirrored" in cli("embed", model, tmp_path / "set", tmp_path / "gallery.parquet")
    matcher = Matcher(model, LandmarkOptions(format="eyes"), trust_code=True)
    (best,) = matcher.search(tmp_path / "gallery.parquet", last, top=1).matches
    assert best.source == f"{last.parent.name}/{last.stem}" and best.score == pytest.approx(1, abs=1e-5)


@pytest.mark.slow
def test_a_model_inherits_all_that_its_start_has_seen_and_a_run_without_steps_has_seen_nothing(here):
    def notes(run, data):
        return " ".join(evaluate(run, data, "report", QUICK).notes)

    train("first", "taught", replace(ONE_STEP, teacher="first.parquet"))
    train("second", "idle", replace(ONE_STEP, init="taught", max_steps=0))
    train("first", "blank", replace(ONE_STEP, teacher="first.parquet", max_steps=0))
    said = notes("idle", "first")
    assert "learned from a face model" in said and "18 of the 18 test photos" in said
    assert "training set" not in notes("idle", "second")
    said = notes("blank", "first")
    assert "training set" not in said and "face model" not in said
    assert "arcface" not in (here / "report/results.md").read_text()


def test_embed_loses_nothing_without_overwrite(here):
    before = (here / "first.parquet").read_bytes()
    eyes = ("--format", "eyes", "--no-check-landmarks")
    for model, data, cause in (
        ("model.onnx", "second", "18 other photo(s)"),
        ("model.onnx", "second-images", "18 other photo(s)"),
        ("model.onnx", "first-images/p0", "other photo(s)"),
        (pixel_export(here / "other.onnx", model="1" * 16), "first", "another model"),
    ):
        output = cli("embed", model, data, "first.parquet", *eyes, fails=True)
        assert cause in output and "--overwrite" in output and (here / "first.parquet").read_bytes() == before
    shutil.copytree("second-images/p0", "first-images/newcomer")
    assert "Wrote 21" in cli("embed", "model.onnx", "first-images", "first.parquet", *eyes)
    assert "Wrote 18" in cli("embed", "model.onnx", "second", "first.parquet", "--overwrite")
    assert not list(here.glob(".*"))


@pytest.mark.slow
def test_export_does_not_replace_that_of_another_model(here):
    for seed in (0, 1):
        train("first", f"run{seed}", replace(ONE_STEP, seed=seed))
    for _ in range(2):
        cli("export", "run0", "shipped.onnx")
    assert "--overwrite" in cli("export", "run1", "shipped.onnx", fails=True)
    assert "Wrote" in cli("export", "run1", "shipped.onnx", "--overwrite")


@pytest.mark.slow
def test_thresholds_are_kept_for_each_kind_and_only_calibrate_replaces_those_of_unseen_people(
    model, test_set, train_set, tmp_path
):
    shutil.copy(model / "model.safetensors", run := tmp_path / "model.safetensors")
    describer, eyes = open_model(run, "cpu", trust_code=True), eye_set(tmp_path / "small", people=12, each=5, size=113)
    both = dict(zip(("left", "right"), describer.describe_rows(ShardSet(test_set), np.arange(2)), strict=True))
    one = {"left": describer.describe_rows(ShardSet(eyes), np.arange(1))[0]}

    def evaluated(data, *options):
        output = cli(
            "evaluate", run, "--data", data, "--out", tmp_path / "r", "--resamples", 0, "--no-pictures", *options
        )
        matcher = Matcher(run, trust_code=True)
        return output, [matcher.compare(each, each).threshold for each in (both, one)]

    said, (of_seen, none) = evaluated(train_set)
    assert "has new thresholds for both eyes" in said and of_seen and none is None
    said, (of_unseen, _) = evaluated(test_set)
    assert "in place of those from" in said and of_unseen != of_seen
    said, (still, of_one) = evaluated(eyes)
    assert "has new thresholds for one eye" in said and still == of_unseen and of_one
    said, kept = evaluated(larger := eye_set(tmp_path / "larger", 1, people=14, each=5, size=113))
    assert "keeps its thresholds for one eye" in said and kept == [of_unseen, of_one]
    said, (still, replaced) = evaluated(larger, "--calibrate")
    assert "in place of those from" in said and still == of_unseen and replaced != of_one
