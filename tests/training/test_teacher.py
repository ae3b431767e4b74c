"""Learning from descriptors of whole faces."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, strategies as st
from support import cli, embed, evaluate, load_model, metrics
from torch._subclasses.fake_tensor import FakeTensorMode

from ocularshards import BuildOptions, EvaluateOptions, ShardSet, TrainOptions, build, train
from ocularshards.inference.descriptors import write_descriptors
from ocularshards.models.model import Model
from ocularshards.shards.shardset import SetUnion
from ocularshards.training.objectives import Targets, read_targets, unpacked
from ocularshards.training.recipe import Recipe
from ocularshards.training.records import read_checkpoint
from ocularshards.training.step.step import Task

pytestmark = pytest.mark.usefixtures("without_workers", "without_embedded_fonts")

TINY = TrainOptions(net="tiny:net", batch_size=32, recipe="demo")


@pytest.fixture(scope="module")
def taught(train_set, teacher, tmp_path_factory):
    train(train_set, folder := tmp_path_factory.mktemp("taught"), replace(TINY, teacher=teacher[0], epochs=12))
    return folder


@given(st.lists(st.tuples(st.integers(0, 2**31 - 1), st.integers(-1, 2**31 - 1)), min_size=1))
def test_a_label_carries_its_class_and_its_row(pairs):
    rows, classes = np.array(pairs, np.int32).T
    found = unpacked(torch.from_numpy(Targets(None, rows).packed(np.arange(len(rows)), classes)))
    assert [each.tolist() for each in found] == [classes.tolist(), rows.tolist()]


def test_each_eye_gets_the_descriptor_of_its_own_face(train_set, test_set, teacher):
    sets = SetUnion.of([test_set, train_set])
    targets = read_targets([teacher[0]], sets, torch.device("cpu"))
    expected = np.array([teacher[1][name] for each in sets.sets for name in each.column("source")])
    np.testing.assert_allclose(
        targets.table[targets.rows], expected / np.linalg.norm(expected, axis=1)[:, None], atol=1e-3
    )
    assert len(targets.table) == 1 + len(sets) // 2


def test_a_taught_model_matches_eyes_with_a_gallery_of_faces(taught, model, train_set, teacher, tmp_path):
    options = EvaluateOptions(faces=teacher[0], resamples=0)
    found = evaluate(taught, train_set, tmp_path / "report", options)
    # By chance it would be 4%.
    assert found.results[0]["rank1"] > 40 and "may have seen the test people" in " ".join(found.notes)
    embed(taught, train_set, tmp_path / "eyes.parquet", as_faces=True)
    assert (
        evaluate(tmp_path / "eyes.parquet", train_set, tmp_path / "report", options).results[0]["cmc"]
        == found.results[0]["cmc"]
    )
    embed(taught, train_set, tmp_path / "own.parquet")
    common = ("--data", train_set, "--out", tmp_path / "report", "--faces", teacher[0])
    assert "12 and 64 values cannot be matched" in cli("evaluate", tmp_path / "own.parquet", *common, fails=True)
    assert "trained without --teacher" in cli("evaluate", model, *common, fails=True)


@pytest.mark.slow
def test_unlabelled_photos_add_crops_and_no_class_and_the_run_resumes_exactly(photos, test_set, teacher, tmp_path):
    table = photos / "bb_landmark/loose_landmark_train.csv"
    build(photos / "train", tmp_path / "anyone", BuildOptions(pattern="(?P<identity>.+)", landmarks=table, workers=1))
    options = replace(
        TINY, recipe="paper", teacher=teacher[0], unlabelled=[tmp_path / "anyone"], batch_size=2, max_steps=400
    )
    train(test_set, tmp_path / "whole", options)
    train(test_set, tmp_path / "pieces", replace(options, max_steps=7))
    train(test_set, tmp_path / "pieces", options)
    whole, pieces = (read_checkpoint(tmp_path / name)[1]["tensors"] for name in ("whole", "pieces"))
    torch.testing.assert_close(pieces, whole, rtol=0, atol=0)
    (validated,) = (row for row in metrics(tmp_path / "whole") if "val_teacher" in row)
    assert validated["step"] == (len(ShardSet(test_set)) + len(ShardSet(tmp_path / "anyone"))) // 2 - 1
    assert len(load_model(tmp_path / "whole").card.identities) == 10


def test_the_taught_step_is_one_graph_that_never_asks_the_host_for_a_value(taught):
    task = Task(Model(load_model(taught).card), Recipe(), torch.randn(9, 12).half())
    images, labels = torch.randn(4, 3, 113, 113), torch.tensor([3, -1, (5 << 32) - 1, (8 << 32) + 2])
    torch.compiler.reset()
    assert torch.compile(task, fullgraph=True, backend="eager")(images, labels)["loss"].isfinite()
    with FakeTensorMode(allow_non_fake_inputs=True) as fake:
        assert task(fake.from_tensor(images), fake.from_tensor(labels))["loss"].shape == ()


def test_a_teacher_that_does_not_fit_is_refused(taught, train_set, test_set, teacher, tmp_path):
    common = ("train", "--net", "tiny:net", "--recipe", "demo", "--epochs", 12, "--data")
    assert "are for a run with --teacher" in cli(
        *common, train_set, "--out", tmp_path, "--unlabelled", test_set, fails=True
    )
    assert "teacher was" in cli(*common, train_set, "--out", taught, fails=True)
    write_descriptors(
        tmp_path / "other.parquet", [(pa.table({"source": ["x/1"], "side": ["face"]}), np.ones((1, 4), "f4"))]
    )
    assert "No row of" in cli(
        *common, train_set, "--out", tmp_path / "run", "--teacher", tmp_path / "other.parquet", fails=True
    )


def test_an_export_still_says_that_it_had_a_teacher(taught, test_set, tmp_path):
    cli("export", taught, exported := tmp_path / "model.onnx")
    assert "has learned from a face model" in cli("evaluate", exported, "--data", test_set, "--out", tmp_path / "out")
    assert "is an ONNX file" in cli("embed", exported, test_set, tmp_path / "d.parquet", "--as-faces", fails=True)
