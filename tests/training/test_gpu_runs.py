"""Runs on a GPU's fastest route against the same runs on the plain one: networks, heads, objectives and streaming."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import metrics
from web_store import serving

from ocularshards import Augmentation, Loader, TrainOptions, train
from ocularshards.models.backbones import FUSED
from ocularshards.models.heads import HEADS
from ocularshards.training.objectives import OBJECTIVES
from ocularshards.training.records import earlier_starts
from ocularshards.training.step.routes import Route

pytestmark = pytest.mark.gpu
TINY = TrainOptions(net="tiny:net", recipe="demo", epochs=8, batch_size=32, set=("validation=0.1",))


def epoch_losses(run, epochs):
    rows = metrics(run)
    each_step = np.repeat([row["loss"] for row in rows], np.diff([0] + [row["step"] for row in rows]))
    return each_step.reshape(epochs, -1).mean(axis=1)


def check_fast_run(data, folder, options, stops=()):
    """It must take the fastest route at each start, learn, and follow the plain run. It is resumed at `stops`."""
    # Past its limit of recompilations, torch.compile would leave the step as it is.
    torch.compiler.reset()
    train(data, folder / "plain", replace(options, compile=False, cuda_graph=False))
    for max_steps in (*stops, None):
        train(data, folder / "fast", replace(options, max_steps=max_steps))
    fast, plain = (epoch_losses(folder / run, options.epochs) for run in ("fast", "plain"))
    assert fast[-1] < 0.9 * fast.max(), (fast, plain)
    np.testing.assert_allclose(fast, plain, atol=0.1 * plain.max())
    for start in earlier_starts(folder / "fast"):
        assert Route(**start["speedups"]) == Route(options.net in FUSED, True, True), start["failed_routes"]


@pytest.mark.parametrize(
    ("net", "recipe"), [("squeezenet", "paper"), ("mobilenetv2", "arcface"), ("tiny:net", "paper")]
)
def test_the_fast_run_follows_the_plain_one_over_rates_validations_and_a_resume(
    train_set, test_set, tmp_path, net, recipe
):
    # The loss of `arcface` rises with its margin for four epochs, and needs some more to fall again.
    options = TrainOptions(net=net, recipe=recipe, epochs=16, batch_size=32, eval_data=test_set)
    if recipe == "paper":
        recipe = tmp_path / "cosine.toml"
        recipe.write_text("validation = 0.1\n[schedule]\nkind = 'cosine'\nrates = [0.02]\nwarmup_epochs = 1\n")
        options = replace(options, recipe=recipe, epochs=6)
    check_fast_run(train_set, tmp_path, options, stops=[37])
    # A run that began with the fused kernels goes on without them.
    train(train_set, tmp_path / "mixed", replace(options, max_steps=5))
    assert train(train_set, tmp_path / "mixed", replace(options, max_steps=8, device="cpu")).step == 8


def test_a_timm_network(train_set, tmp_path):
    check_fast_run(train_set, tmp_path, replace(TINY, net="timm:resnet10t"))


@pytest.mark.parametrize("head", HEADS)
def test_each_head(train_set, tmp_path, head):
    check_fast_run(train_set, tmp_path, replace(TINY, head=head))


@pytest.mark.parametrize("objective", [*OBJECTIVES, "tiny:CentreLoss"])
def test_each_objective(train_set, tmp_path, objective):
    check_fast_run(train_set, tmp_path, replace(TINY, set=(*TINY.set, f"objective.kind={objective}")))


@pytest.mark.parametrize("net", ["tiny:net", "squeezenet"])
def test_a_teacher_and_unlabelled_photos(train_set, test_set, teacher, tmp_path, net):
    check_fast_run(train_set, tmp_path, replace(TINY, net=net, teacher=teacher[0], unlabelled=[test_set]))
    first, *_, last = (row["val_teacher"] for row in metrics(tmp_path / "fast") if "val_teacher" in row)
    assert last < 0.9 * first


def test_a_run_from_a_url(train_set, tmp_path):
    with serving(train_set) as server:
        check_fast_run(server.url, tmp_path, replace(TINY, cache=tmp_path / "cache"), stops=[17])


def test_a_url_gives_the_folders_batches(train_set, tmp_path):
    same = {"augmentation": Augmentation(turn=10, brightness=0.2), "window": 4}
    with serving(train_set) as server:
        streamed = list(Loader(server.url, 32, cache=tmp_path, **same))
    torch.testing.assert_close(streamed, list(Loader(train_set, 32, **same)), rtol=0, atol=0)
    assert streamed[0][0].is_cuda
