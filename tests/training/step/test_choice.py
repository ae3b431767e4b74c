"""A run on a card that is too small for its batch. The CPU stands in, with a fused backbone that runs out of memory."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support import cli, metrics

from ocularshards import OcularshardsError, TrainOptions, train
from ocularshards.kernels import networks
from ocularshards.training.records import read_checkpoint
from ocularshards.training.step import choice as fitting, step
from ocularshards.training.step.routes import Route
from ocularshards.training.step.step import Task

# The recipe's batch is 128, and its rate 0.01.
PAPER = TrainOptions(net="tiny:net", recipe="paper", max_steps=2)


@pytest.fixture
def card(monkeypatch):
    """It has `room` for so many crops, and raises `error` beyond that."""
    card = SimpleNamespace(room=50, error=lambda: torch.OutOfMemoryError("CUDA out of memory."))

    def fused(net, backbone, dtype):
        def forward(images):
            if len(images) > card.room:
                raise card.error()
            return backbone(images)

        return forward

    monkeypatch.setattr(networks, "FusedBackbone", fused)
    monkeypatch.setattr(fitting, "candidate_routes", lambda *_: [Route(fused=True), Route()])
    # There is no DDP to be rid of, and collecting takes longer than a small network's step.
    monkeypatch.setattr(step, "gc", SimpleNamespace(collect=lambda: 0))
    return card


def test_a_default_batch_shrinks_with_its_rate_and_stays_so_on_a_larger_card(card, train_set, tmp_path):
    command = ("train", "--data", train_set, "--out", tmp_path, "--net", "tiny:net", "--recipe", "paper")
    output = cli(*command, "--max-steps", 2)
    assert "batch of 128 does not fit the GPU's memory. This run takes 32, at 0.25 times the learning rate" in output
    card.room = 1000
    assert "batch 32 " in cli(*command, "--max-steps", 4)
    assert {row["lr"] for row in metrics(tmp_path)} == {0.0025} and metrics(tmp_path)[-1]["step"] == 4
    record = json.loads((tmp_path / "run.json").read_text())
    assert record["setup"]["batch_size"] == 32
    assert [(start["batch_shrunk_from"], start["failed_routes"]) for start in record["starts"]] == [(128, {})] * 2


@pytest.mark.parametrize(("recipe", "rate"), [("paper", 0.01 / 4), ("arcface", 0.004 / 2)])
def test_a_shrunk_run_is_the_run_of_that_batch_and_rate_bit_for_bit(card, train_set, tmp_path, recipe, rate):
    options = replace(PAPER, recipe=recipe, set=("batch_size=128",))
    train(train_set, tmp_path / "shrunk", options)
    train(train_set, tmp_path / "named", replace(options, batch_size=32, set=(f"schedule.rates=[{rate}]",)))
    shrunk, named = (read_checkpoint(tmp_path / name)[1]["tensors"] for name in ("shrunk", "named"))
    torch.testing.assert_close(shrunk, named, rtol=0, atol=0)


@pytest.mark.parametrize("cause", ["CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"])
@pytest.mark.slow
def test_a_named_batch_is_refused_with_the_largest_that_fits(card, train_set, tmp_path, cause):
    card.room, card.error = 27, lambda: RuntimeError(cause)
    with pytest.raises(OcularshardsError, match=r"batch of 100 does not fit.*largest that fits is --batch-size 27\."):
        train(train_set, tmp_path, replace(PAPER, batch_size=100))
    assert not list(tmp_path.iterdir())
    assert train(train_set, tmp_path, replace(PAPER, batch_size=27)).step == 2
    assert metrics(tmp_path)[-1]["lr"] == 0.01


@pytest.mark.slow
def test_a_run_that_has_begun_keeps_its_batch_on_a_smaller_card(card, train_set, tmp_path):
    train(train_set, tmp_path, PAPER)
    before, card.room = (tmp_path / "checkpoint.pt").read_bytes(), 20
    with pytest.raises(OcularshardsError, match=r"keeps its batch of 32.*more or larger GPUs.*--batch-size 20,"):
        train(train_set, tmp_path, replace(PAPER, max_steps=4))
    assert (tmp_path / "checkpoint.pt").read_bytes() == before


@pytest.mark.parametrize(
    ("room", "message"), [(5, "largest that fits is --batch-size 5"), (1, "Not even a batch of 2")]
)
def test_a_default_batch_does_not_shrink_to_a_few_crops(card, train_set, tmp_path, room, message):
    card.room = room
    with pytest.raises(OcularshardsError, match=message):
        train(train_set, tmp_path, PAPER)


@pytest.mark.parametrize(("validation", "failed"), [(0.1, ["captured"]), (0, [])])
def test_a_run_goes_uncaptured_if_its_validation_does_not_fit_beside_the_graph(
    card, monkeypatch, train_set, tmp_path, validation, failed
):
    def forward(task, images, labels):
        if not task.training:
            raise card.error()
        return task.from_features(task.model.backbone(images), labels)

    monkeypatch.setattr(Task, "forward", forward)
    monkeypatch.setattr(step, "capture", lambda work: SimpleNamespace(replay=work, reset=lambda: None))
    monkeypatch.setattr(fitting, "candidate_routes", lambda *_: [Route(captured=True), Route()])
    train(train_set, tmp_path, replace(PAPER, recipe="arcface", set=(f"validation={validation}",)))
    (start,) = json.loads((tmp_path / "run.json").read_text())["starts"]
    assert (list(start["failed_routes"]), start["batch_shrunk_from"]) == (failed, None)
