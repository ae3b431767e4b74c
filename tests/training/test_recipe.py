"""Recipes, --set, and the parts of one's own that a recipe names."""

import json
from dataclasses import replace

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from support import cli, load_model, metrics

import ocularshards
from ocularshards import Augmentation, BuildOptions, OcularshardsError, TrainOptions, train
from ocularshards.models.backbones import BACKBONES
from ocularshards.models.heads import HEADS
from ocularshards.training.recipe import BUILT_IN, RecipeSource, parse_setting, read_recipe
from ocularshards.training.records import read_checkpoint

TINY = TrainOptions(net="tiny:net", recipe="paper", batch_size=32)


def settings_of(table, prefix=""):
    for key, value in table.items():
        if isinstance(value, dict):
            yield from settings_of(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={json.dumps(value)}"


@pytest.mark.parametrize("name", BUILT_IN)
def test_settings_alone_make_any_recipe(tmp_path, name):
    (bare := tmp_path / "bare.toml").write_text("epochs = 1")
    settings = list(settings_of(msgspec.toml.decode(BUILT_IN[name].read_text())))
    assert RecipeSource.of(TrainOptions(recipe=bare, set=settings)).read() == read_recipe(name)


@given(st.one_of(st.integers(-99, 99), st.floats(allow_nan=False), st.booleans(), st.lists(st.integers(0, 9))))
def test_a_setting_gives_the_value_that_python_prints(value):
    key, parsed = parse_setting(f" a.b = {value} ")
    assert (key, parsed, type(parsed)) == ("a.b", value, type(value))


@given(st.text())
def test_any_setting_gives_a_recipe_or_a_refusal(text):
    for key in ("optimizer.kind", "schedule.rates", "augmentation", "validation"):
        try:
            recipe = RecipeSource.of(TrainOptions(set=[f"{key}={text}"])).read()
        except OcularshardsError:
            continue
        assert recipe.head == read_recipe("arcface").head


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("adamw", "adamw"),
        ('"adamw"', "adamw"),
        (".05", 0.05),
        ("[.1, -.5]", [0.1, -0.5]),
        ("None", None),
        ("a:b=c", "a:b=c"),
    ],
)
def test_values_as_they_are_typed(text, value):
    assert parse_setting(f"key={text}") == ("key", value)


def test_options_and_augmentations_are_held_to_their_annotations_as_recipes_are():
    with pytest.raises(OcularshardsError, match="--size must be a whole number between 33 and 512, not 5"):
        BuildOptions(size=5)
    with pytest.raises(OcularshardsError, match=r"blur must be a number between 0 and 1, not 20"):
        Augmentation(blur=20)
    with pytest.raises(OcularshardsError, match="--max-loss must be a number"):
        BuildOptions(max_loss=float("nan"))
    assert type(BuildOptions(size=np.int64(65)).size) is int


def test_a_sweep_needs_no_files(train_set, tmp_path):
    common = (
        "train",
        "--data",
        train_set,
        "--out",
        tmp_path,
        "--net",
        "tiny:net",
        "--recipe",
        "arcface",
        "--max-steps",
    )
    cli(*common, 2, "--set", "head.kind=adaface", "--set", "optimizer.weight_decay=0.05")
    recipe = json.loads((tmp_path / "run.json").read_text())["setup"]["recipe"]
    assert (recipe["head"]["kind"], recipe["head"]["scale"], recipe["optimizer"]["weight_decay"]) == (
        "adaface",
        30,
        0.05,
    )
    assert load_model(tmp_path).head.batches == 2
    assert "weight_decay was 0.05 and is now 0.1" in cli(*common, 3, "--head", "adaface", fails=True)


def test_factories_take_the_recipes_arguments_and_their_margin_warms_up(train_set, tmp_path):
    settings = ("net.width=6", "head.centres=3", "margin_warmup_epochs=2")
    options = replace(TINY, net="tiny:wide_net", recipe="arcface", head="tiny:SubCentres", set=settings, epochs=1)
    train(train_set, tmp_path, options)
    model = load_model(tmp_path)
    assert (model.features, model.head.centres, model.head.margin) == (6, 3, 0.5)
    assert model.head.margin_strength == 0.5


def test_an_objective_of_ones_own_is_trained_validated_and_resumed(train_set, tmp_path):
    options = replace(TINY, set=("objective.kind=tiny:CentreLoss", "objective.weight=0.05"), epochs=2)
    train(train_set, tmp_path / "whole", options)
    train(train_set, tmp_path / "pieces", replace(options, max_steps=5))
    train(train_set, tmp_path / "pieces", options)
    whole, pieces = (read_checkpoint(tmp_path / name)[1]["tensors"] for name in ("whole", "pieces"))
    torch.testing.assert_close(pieces, whole, rtol=0, atol=0)
    assert whole["objective.centres"].any() and metrics(tmp_path / "whole")[-1]["val_distance"] > 0
    assert not any("accuracy" in row for row in metrics(tmp_path / "whole"))
    assert load_model(tmp_path / "whole").card.factories == ["tiny:net"]


def test_a_timm_network_trains_and_is_used_without_trust(train_set, test_set, tmp_path):
    options = replace(TINY, net="timm:test_vit", set=("net.drop_path_rate=0.1",), max_steps=2)
    train(train_set, tmp_path / "run", options)
    assert ocularshards.embed(tmp_path / "run", test_set, tmp_path / "d.parquet") == len(
        ocularshards.ShardSet(test_set)
    )


def test_a_run_that_starts_from_another_has_its_network(train_set, tmp_path):
    options = replace(TINY, net="tiny:wide_net", head="tiny:SubCentres", max_steps=0)
    train(train_set, tmp_path / "a", replace(options, set=["net.width=6", "head.centres=2"]))
    train(train_set, tmp_path / "b", replace(options, init=tmp_path / "a"))
    first, second = (load_model(tmp_path / name) for name in "ab")
    torch.testing.assert_close(second.backbone.state_dict(), first.backbone.state_dict())
    assert second.head.centres == 1


def test_a_run_goes_on_with_keys_that_have_had_no_effect(train_set, tmp_path):
    (recipe := tmp_path / "mine.toml").write_text("[schedule]\nkind = 'cosine'\nrates = [0.01]\n")
    train(train_set, tmp_path / "run", replace(TINY, recipe=recipe, max_steps=1))
    recipe.write_text(recipe.read_text() + "patience = 3\n[head]\nmargin = 0.5")
    assert train(train_set, tmp_path / "run", replace(TINY, recipe=recipe, max_steps=2)).step == 2


def test_the_help_names_each_backbone_and_head():
    shown = cli("train", "--help")
    assert [name for name in (*BACKBONES, *HEADS) if name not in shown] == []
