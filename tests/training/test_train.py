import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from safetensors.torch import load_file
from support import cli, config_of, contents, evaluate, load_model, metrics
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from bench.layouts import ms1m
from ocularshards import BuildOptions, OcularshardsError, ShardSet, TrainOptions, build, train
from ocularshards.base.files import locked
from ocularshards.models.card import HeadSpec
from ocularshards.models.heads import HEADS, make_head
from ocularshards.models.model import Model
from ocularshards.shards.shardset import SetUnion
from ocularshards.training.config import continued, with_batch
from ocularshards.training.curves import curves
from ocularshards.training.data import held_out, split
from ocularshards.training.objectives import Classification
from ocularshards.training.recipe import Position, Recipe, Schedule, read_recipe
from ocularshards.training.step.routes import Route
from ocularshards.training.step.step import RoutedLoss, Task

pytestmark = pytest.mark.usefixtures("without_workers", "without_embedded_fonts")

TINY = TrainOptions(net="tiny:net", recipe="paper", batch_size=32)


def test_the_papers_rates_step_down_after_two_stalls_and_training_ends_with_the_last():
    schedule, position, used = Schedule(read_recipe("paper"), 128, 10), Position(), []
    for loss in (5, 4, 4, 3, 3.5, 3, 2, 2, 2, 2, 2, 2, 2):
        assert not schedule.finished(position)
        used.append(schedule.rate(99, position.rate_index))
        position = schedule.validated(position, loss)
    assert used == [0.01] * 6 + [0.005] * 3 + [0.001] * 2 + [0.0001] * 2
    assert schedule.finished(position)


def test_more_gpus_get_a_larger_batch_with_its_rate_scaled_and_warmed_up(train_set):
    config = config_of(TrainOptions(recipe="paper"), SetUnion.of(train_set))
    configs = [with_batch(config, None, 500, gpus=gpus) for gpus in (0, 1, 8)]
    assert [config.batch_size for config in configs] == [128, 128, 1024]
    assert continued(configs[2], config, None, Path()).batch_size == 1024
    assert [Schedule(configs[2].recipe, 1024, 100).rate(step, 0) for step in (0, 49, 100)] == pytest.approx(
        [0.0008, 0.04, 0.08]
    )
    assert Schedule(configs[0].recipe, 64, 100).rate(0, 0) == 0.01


def test_the_margin_recipe_warms_up_and_takes_larger_batches_on_larger_sets(train_set):
    schedule = Schedule(read_recipe("arcface"), 32, 100)
    assert [schedule.rate(step, 0) for step in (49, 100, 800, 1500)] == pytest.approx([0.002, 0.004, 0.002, 0])
    assert [schedule.margin_strength(step) for step in (99, 399, 999)] == [0.25, 1, 1]
    config = config_of(TrainOptions(recipe="arcface"), SetUnion.of(train_set))
    large = with_batch(config, None, 1_907_572, gpus=1)
    assert large.batch_size == 512
    # A run keeps the batch that it began with, also where that was chosen for the whole set.
    assert continued(large, config, None, Path()) == large


def test_the_batch_is_chosen_for_the_crops_that_are_trained_on(train_set, tmp_path):
    (recipe := tmp_path / "mine.toml").write_text("batch_size = 4\nmax_steps_per_epoch = 10")
    common = ("train", "--data", train_set, "--net", "tiny:net", "--recipe", recipe, "--max-steps", 1, "--out")
    assert "batch 64 on" in cli(*common, tmp_path / "all")
    assert "batch 4 on" in cli(*common, tmp_path / "few", "--max-identities", 4, "--max-faces", 4)


@given(st.lists(st.integers(2, 400), min_size=30, max_size=60))
def test_each_identity_gives_its_two_percent_and_the_fractions_carry_over(counts):
    taken = np.bincount(held_out(np.repeat(np.arange(len(counts)), counts), 0.02), minlength=len(counts))
    assert taken.sum() == sum(counts) // 50
    assert np.abs(taken - 0.02 * np.array(counts)).max() < 1


def test_the_split_keeps_a_faces_eyes_together_and_follows_the_caps(train_set):
    shards = ShardSet(train_set)
    sets = SetUnion([shards])
    parts, faces = split(sets, config_of(TINY, sets)), shards.column("face")
    assert sorted([*parts.train.rows, *parts.validation.rows]) == list(range(len(shards)))
    assert len(parts.validation.rows) == len(shards) // 100 * 2
    assert not {*faces[parts.train.rows]} & {*faces[parts.validation.rows]}
    capped = split(sets, config_of(replace(TINY, max_identities=5, max_faces=3), sets))
    rows, classes = (
        np.append(getattr(capped.train, name), getattr(capped.validation, name)) for name in ("rows", "classes")
    )
    assert np.bincount(classes).tolist() == [6] * 5
    assert [capped.identities[number][1] for number in classes] == shards.column("identity")[rows].tolist()


@pytest.mark.slow
def test_a_run_learns_keeps_its_best_model_and_records_itself(train_set, test_set, tmp_path):
    (recipe := tmp_path / "mine.toml").write_text("validation = 0.1\n[schedule]\nrates = [0.3, 0.1]\npatience = 1")
    position = train(train_set, run := tmp_path / "run", replace(TINY, recipe=recipe, eval_data=test_set))
    rows = metrics(run)
    validated = [row for row in rows if "val_loss" in row]
    assert all({"step", "loss", "lr", "images_per_second", "data_wait"} <= row.keys() for row in rows)
    assert position.rate_index == 2 and {row["lr"] for row in rows} == {0.3, 0.1}
    assert rows[-1]["loss"] < 0.8 * rows[0]["loss"]
    best = min(validated, key=lambda row: row["val_loss"])
    assert load_model(run).card.step == best["step"] < position.step
    assert evaluate(run, test_set, tmp_path / "report").results[0]["eer"] == pytest.approx(best["eer"], abs=1e-3)
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("val_loss")
    assert [event.value for event in events] == pytest.approx([row["val_loss"] for row in validated])
    record = json.loads((run / "run.json").read_text())
    assert record["setup"]["data_checksum"] == ShardSet(train_set).manifest.checksum
    assert (record["setup"]["recipe"]["schedule"]["rates"], record["starts"][0]["versions"]["torch"]) == (
        [0.3, 0.1],
        torch.__version__,
    )
    assert (run / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_under_a_growing_margin_the_accuracy_shows_learning_and_no_panel_is_empty(train_set, tmp_path):
    train(train_set, tmp_path, replace(TINY, recipe="arcface", epochs=4))
    rows = metrics(tmp_path)
    first, last = ([row for row in rows if start < row["epoch"] <= start + 1] for start in (0, 3))
    assert last[-1]["loss"] > first[0]["loss"]
    assert np.mean([row["accuracy"] for row in last]) > 10 + np.mean([row["accuracy"] for row in first])
    panels = curves(rows, 4).axes
    assert [axes.get_ylabel() for axes in panels] == ["Loss", "Accuracy (%)", "Learning rate", "Crops/s"]
    # Version 0.1.0 logged no accuracy.
    released = [{key: value for key, value in row.items() if key != "accuracy"} for row in rows]
    assert [len(axes.lines) for axes in curves(released, 4).axes] == [1, 1, 1]


@pytest.mark.parametrize("kind", HEADS)
def test_the_training_accuracy_ignores_the_margin_and_crops_without_a_label(kind):
    torch.manual_seed(0)
    head, features = make_head(HeadSpec(kind, margin=1.0), 8, 5), torch.randn(12, 8)
    descriptors = head.describe(features) if kind != "softmax" else features
    labels = (descriptors @ torch.nn.functional.normalize(head.classes.weight).T).argmax(1)
    if kind == "softmax":
        labels = head.classes(features).argmax(1)
    labels[:2], labels[2:6] = (labels[:2] + 1) % 5, -1
    assert Classification(8, 5)(head, features, labels)["accuracy"] == 75


def test_a_margin_head_with_a_forward_of_its_own_is_still_called():
    class Shifted(HEADS["cosface"]):
        def forward(self, features, labels):
            return super().forward(features, labels) + 1000 * torch.eye(5)[labels]

    results = Classification(8, 5)(Shifted(8, 5, HeadSpec()), torch.randn(4, 8), torch.arange(4))
    assert (results["loss"], results["accuracy"]) == (0, 100)


def test_a_step_without_any_label_does_not_count_toward_the_accuracy(model):
    task, sums = Task(Model(load_model(model).card), Recipe()), torch.zeros(2)
    images, labels = torch.randn(4, 3, 113, 113), torch.arange(4)
    with torch.no_grad():
        labels[:3] = task.model.head(task.model.backbone(images), labels).argmax(1)[:3]
        expected = task(images, labels)["accuracy"].item()
    for each in (labels, torch.full((4,), -1), labels):
        RoutedLoss(task, torch.float32, Route(), sums)(images, each)
    assert sums.tolist() == [2 * expected, 2] and expected >= 75


@pytest.mark.parametrize("recipe", ["paper", "arcface"])
@pytest.mark.slow
def test_a_run_in_pieces_ends_with_the_same_weights_bit_for_bit(train_set, tmp_path, recipe):
    options = replace(TINY, net="tiny:dropping_net", recipe=recipe, epochs=2)
    last = train(train_set, tmp_path / "whole", options).step
    for steps in (0, 3, last // 2, last // 2 + 1):
        assert train(train_set, tmp_path / "pieces", replace(options, max_steps=steps)).step == steps
        assert [row["step"] for row in metrics(tmp_path / "pieces")][-1:] == [steps][:steps]
    train(train_set, tmp_path / "pieces", options)
    whole, pieces = (torch.load(tmp_path / name / "checkpoint.pt", weights_only=True) for name in ("whole", "pieces"))
    torch.testing.assert_close(pieces["state"]["tensors"], whole["state"]["tensors"], rtol=0, atol=0)
    assert pieces["header"] == whole["header"]


def test_another_run_in_the_same_folder_is_refused_with_the_difference(model, train_set, test_set, tmp_path):
    shutil.copytree(model, run := tmp_path / "run")
    before, same = contents(run), ("train", "--out", run, "--net", "tiny:net", "--epochs", 4, "--data")
    assert "data_checksum was" in cli(*same, test_set, fails=True)
    assert "recipe.head.kind was softmax and is now arcface" in cli(*same, train_set, "--recipe", "arcface", fails=True)
    assert "batch_size was 32 and is now 16" in cli(*same, train_set, "--batch-size", 16, fails=True)
    assert "finished already" in cli(*same, train_set)
    assert contents(run) == before
    (run / "checkpoint.pt").write_bytes(before["checkpoint.pt"][:500])
    assert "checkpoint.pt is damaged" in cli(*same, train_set, fails=True)
    (run / "checkpoint.pt").unlink()
    assert "no checkpoint.pt to go on from" in cli(*same, train_set, fails=True)


def test_divergence_ends_the_run_and_the_last_good_checkpoint_stays(train_set, tmp_path):
    (recipe := tmp_path / "wild.toml").write_text("[schedule]\nrates = [1e25]")
    with pytest.raises(OcularshardsError, match="training has diverged"):
        train(train_set, tmp_path / "run", replace(TINY, recipe=recipe, checkpoint_minutes=0))
    kept = torch.load(tmp_path / "run/checkpoint.pt", weights_only=True)["state"]["tensors"]
    assert all(
        tensor.isfinite().all() for tensor in (*kept.values(), *load_file(tmp_path / "run/model.safetensors").values())
    )


def test_faces_of_ms1m_then_faces_then_eyes_keep_the_head_where_the_people_are_the_same(photos, train_set, tmp_path):
    ms1m.write_records(
        tmp_path / "ms1m", [album[: 75 - 5 * at] for at, album in enumerate(ms1m.aligned_photos(3, 75))] * 2
    )
    build(tmp_path / "ms1m", tmp_path / "ms1m-faces", BuildOptions(crop="face", workers=1))
    build(photos, tmp_path / "faces", BuildOptions(crop="face", workers=1))
    train(tmp_path / "ms1m-faces", tmp_path / "a", replace(TINY, recipe="face", max_steps=2))
    train(tmp_path / "faces", tmp_path / "b", replace(TINY, recipe="face", init=tmp_path / "a", max_steps=2))
    train(train_set, tmp_path / "c", replace(TINY, init=tmp_path / "b", max_steps=0, max_identities=9))
    a, b, c = (load_model(tmp_path / name) for name in "abc")
    assert a.card.identities == ["0", "3"]
    torch.testing.assert_close(c.backbone.state_dict(), b.backbone.state_dict())
    assert torch.equal(c.head.classes.weight, b.head.classes.weight[[int(name[1:]) for name in c.card.identities]])
    assert {people: len(names) for people, names in c.card.seen.items()} == {"drawn ms1m": 2, "drawn vggface2": 24}


def test_a_users_own_head_gives_the_descriptors(train_set, tmp_path):
    train(train_set, tmp_path / "run", replace(TINY, head="tiny:Head", max_steps=2))
    assert load_model(tmp_path / "run")(torch.zeros(2, 113, 113, 3, dtype=torch.uint8)).shape == (2, 7)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--recipe", "best"], "must be one of arcface"),
        (["--recipe", "typo.toml"], "There is no key schedule.rate. Is it schedule.rates?"),
        (["--init", "imagnet"], "--init must be scratch, imagenet"),
        (["--init", "imagenet"], "no ImageNet weights for tiny:net"),
        (["--head", "sphere"], "head.kind must be softmax, arcface, cosface, adaface or"),
        (["--batch-size", "9000"], "Choose another --batch-size"),
        (["--fold", "1"], "--fold is for a set that came with folds"),
        (["--min-faces", "99"], "0 identities with 99 or more faces"),
        (["--data", "."], "is not a shard set"),
        (["--recipe", "empty.toml"], "empty.toml is empty"),
        (["--recipe", "margin.toml"], "head.margin would have no effect: the head tiny:Head takes no arguments"),
        (["--set", "epochs"], "--set takes KEY=VALUE"),
        (["--set", "weight_decay=0.1"], "Is it optimizer.weight_decay?"),
        (["--set", "optimizer.momentum=2"], "optimizer.momentum must be a number, above 0 and below 1, not 2."),
        (["--set", "schedule.rates=0.1"], "schedule.rates must be a list in brackets"),
        (["--set", "epochs.most=3"], "epochs is no table"),
        (["--set", "head=3"], "head must be a table"),
        (["--recipe", "paper", "--set", "head.margin=0.2"], "head.margin would have no effect: the head softmax"),
        (["--set", "margin_warmup_epochs=2", "--head", "tiny:Head"], "no buffer named margin_strength"),
        (["--set", "net.depth=3"], "net.depth would have no effect"),
        (
            ["--set", "objective.gamma=2"],
            "objective.gamma would have no effect: the objective classification takes only",
        ),
        (["--set", "objective.label_smoothing=5"], "objective.label_smoothing must be a number between 0 and 1"),
        (["--set", "head.arguments.margin=1"], "There is no key head.arguments"),
        (
            ["--recipe", "paper", "--set", "head.centres=2.5", "--head", "tiny:SubCentres"],
            "tiny:SubCentres cannot be made with centres=2.5",
        ),
        (["--set", "objective.kind=tiny:CentreLoss", "--set", "label_smoothing=.1"], "with label_smoothing=0.1"),
        (["--set", "objective.kind=tiny:Headless", "--recipe", "demo"], "The objective does not use the head cosface"),
        (["--net", "iresnet18", "--set", "net.embedding=0"], "net.embedding must be a whole number between 1 and"),
        (["--recipe", "paper", "--eval-data", "a", "--eval-data", "b"], "--eval-data is given 2 times"),
        (["--set", "epochs=3", "--epochs", "4"], "disagree"),
        (["--net", "tiny:net_for_112"], "It takes 112 px: build the set with --size 112"),
    ],
)
def test_bad_options_name_their_cause_and_leave_nothing(train_set, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    Path("typo.toml").write_text("[schedule]\nrate = 0.1")
    Path("empty.toml").write_text("# To do\n[head]")
    Path("margin.toml").write_text("[head]\nkind = 'tiny:Head'\nmargin = 0.5")
    assert message in cli("train", "--data", train_set, "--out", "run", "--net", "tiny:net", *arguments, fails=True)
    assert not Path("run").exists()


def test_a_run_takes_its_folders_lock_before_it_reads_the_checkpoint(model, train_set, tmp_path):
    shutil.copytree(model, run := tmp_path / "run")
    with locked(run / ".lock"), pytest.raises(OcularshardsError, match="Another run is writing"):
        train(train_set, run, replace(TINY, epochs=4))
