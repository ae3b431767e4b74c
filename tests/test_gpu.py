"""What only a GPU can show. `make test-gpu` runs these side by side."""

import copy
import json
from dataclasses import replace

import kernel_cases
import numpy as np
import pytest
import torch
from support import metrics
from torch import distributed

import ocularshards
from bench.steps import untrained
from ocularshards import Augmentation, Loader, OcularshardsError, ShardSet, TrainOptions
from ocularshards.evaluation.descriptors import describe_rows
from ocularshards.evaluation.scores import score_pairs
from ocularshards.loading.loader import empty_batch
from ocularshards.models.backbones import BACKBONES
from ocularshards.models.fused import networks
from ocularshards.training import step as step_module
from ocularshards.training.ranks import Ranks, pin_near
from ocularshards.training.recipe import read_recipe
from ocularshards.training.step import Speedups, Step
from ocularshards.training.tuning import tune

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize("net", BACKBONES)
def test_fused_networks_in_bf16_are_as_close_to_float32_as_the_plain_ones(net):
    """At the real crop size, so with the measured tiles. Biases keep most units active, or rounding would drown all."""
    torch.manual_seed(0)
    network = BACKBONES[net]().to(CUDA, memory_format=torch.channels_last)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            torch.nn.init.constant_(module.bias, 3)
    images = torch.nn.functional.interpolate(torch.randn(32, 3, 9, 9, device=CUDA), 113, mode="bilinear")
    images = images.bfloat16().contiguous(memory_format=torch.channels_last)
    direction = torch.randn(32, 2048, device=CUDA)

    def results(forward):
        torch.manual_seed(1)
        return kernel_cases.results(copy.deepcopy(network), forward, direction)

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = results(lambda plain: plain(images.float()))
    plain = kernel_cases.errors(results(torch.autocast("cuda", torch.bfloat16)(lambda each: each(images))), exact)
    fused = kernel_cases.errors(results(lambda each: networks.features(net, each, images)), exact)
    weights = [name for name in exact if exact[name].ndim == 4]
    assert np.median([plain[name] for name in weights]) < 0.25, "the comparison would prove little"
    assert not {name: (fused[name], plain[name]) for name in exact if not fused[name] <= 2 * plain[name] + 0.01}


@pytest.mark.parametrize(
    ("net", "recipe"), [("squeezenet", "paper"), ("mobilenetv2", "arcface"), ("tiny:net", "paper")]
)
def test_the_fast_run_follows_the_plain_one_over_rates_validations_and_a_resume(
    train_set, test_set, tmp_path, net, recipe
):
    if recipe == "paper":
        recipe = tmp_path / "cosine.toml"
        recipe.write_text("validation = 0.1\n[schedule]\nkind = 'cosine'\nrates = [0.02]\nwarmup_epochs = 1\n")
    fast = TrainOptions(net=net, recipe=recipe, epochs=6, batch_size=32, eval_data=test_set)
    ocularshards.train(train_set, tmp_path / "plain", replace(fast, compile=False, cuda_graph=False))
    ocularshards.train(train_set, tmp_path / "fast", replace(fast, max_steps=37))
    ocularshards.train(train_set, tmp_path / "fast", fast)

    def losses(run):
        rows = metrics(tmp_path / run)
        each_step = np.repeat([row["loss"] for row in rows], np.diff([0] + [row["step"] for row in rows]))
        return each_step.reshape(6, -1).mean(axis=1)

    assert losses("fast")[-1] < 0.9 * losses("fast").max()
    np.testing.assert_allclose(losses("fast"), losses("plain"), atol=0.1 * losses("plain").max())
    speedups = json.loads((tmp_path / "fast/run.json").read_text())["starts"][1]["speedups"]
    assert speedups == {"fused": net in BACKBONES, "compiled": True, "captured": True, "compressed": False}
    # A run that began with the fused kernels goes on without them.
    ocularshards.train(train_set, tmp_path / "mixed", replace(fast, max_steps=5))
    assert ocularshards.train(train_set, tmp_path / "mixed", replace(fast, max_steps=8, device="cpu")).step == 8


@pytest.mark.parametrize("route", kernel_cases.ROUTES)
@pytest.mark.parametrize("net", BACKBONES)
def test_fused_layers_match_the_plain_ones(net, route):
    kernel_cases.check_small(net, route, "cuda")


@pytest.mark.parametrize("decoder", ["hybrid", "hardware", "cpu"])
def test_pixels_agree_with_the_cpus(train_set, decoder):
    shards = ShardSet(train_set)
    loader = Loader(shards, 64, device=CUDA, decoder=decoder)
    for step, (images, labels) in enumerate(loader):
        pixels, expected = zip(*(shards[row] for row in loader.order.crops(step, range(64))), strict=True)
        assert images.is_contiguous(memory_format=torch.channels_last)
        assert labels.tolist() == list(expected)
        assert np.abs(images.permute(0, 2, 3, 1).float().cpu().numpy() * 128 + 127.5 - np.stack(pixels)).mean() < 1


def test_augmentation_agrees_with_the_cpus(photos, tmp_path):
    ocularshards.build(photos, tmp_path / "faces", ocularshards.BuildOptions(split="test", crop="face", workers=1))
    varied = Augmentation(10, 0.1, 0.1, 0.3, 0.3, 0.3, 10, 0.2, 0.5, 0.5, 0.5, 0.5, random_crop=True)
    (cpu, _), (gpu, _) = (
        next(iter(Loader(tmp_path / "faces", 64, augmentation=varied, device=device))) for device in ("cpu", CUDA)
    )
    assert (gpu.cpu() - cpu).abs().mean() * 128 < 1


def new_step(net):
    return Step(untrained(net, 100).to(CUDA), read_recipe("paper"), *empty_batch(32, 113, CUDA))


@pytest.mark.parametrize(
    "speedups", [Speedups(True, True, True), Speedups(True, True, False, True), Speedups(False, False, True)]
)
def test_ddp_on_nccl_matches_the_plain_step(tmp_path, speedups):
    """With a group of one rank, which still builds buckets and runs NCCL."""
    distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1, device_id=CUDA)
    step, ranks = new_step("squeezenet"), Ranks(CUDA, joined=True)
    try:
        errors = tune(step, speedups, ranks)
        assert errors["loss"][0] < 0.01
        ranks.take_leaders(step.model.buffers())
        assert ranks.total(2, 3) == [2, 3]
        pin_near(CUDA)
    finally:
        step.release()
        distributed.destroy_process_group()


def test_scaled_fp16_is_captured_and_matches_the_plain_step(monkeypatch):
    monkeypatch.setattr(step_module, "precision", lambda device: torch.float16)
    step = new_step("squeezenet")
    assert tune(step, Speedups(captured=True), Ranks(CUDA))["loss"][0] < 0.01
    before = step.model.head.classes.weight.clone()
    for _ in range(20):
        step(0.01)
    assert step.loss_sum.isfinite()
    assert not torch.equal(before, step.model.head.classes.weight)


def test_the_check_at_the_start_catches_a_frozen_rate(monkeypatch):
    step = new_step("squeezenet")
    speed_up = step.speed_up

    def then_lose_the_rate(*arguments, **options):
        speed_up(*arguments, **options)
        monkeypatch.setattr(step, "_rate", torch.zeros((), device=CUDA))

    monkeypatch.setattr(step, "speed_up", then_lose_the_rate)
    with pytest.raises(OcularshardsError, match="does not match the plain one"):
        tune(step, Speedups(captured=True), Ranks(CUDA))


def test_descriptors_and_scores_agree_with_the_cpus(test_set):
    shards, model, cpu = ShardSet(test_set), untrained("squeezenet", 2).eval(), torch.device("cpu")
    rows = np.arange(len(shards))
    expected = describe_rows(model, shards, rows, cpu, lambda _: None)
    np.testing.assert_allclose(
        describe_rows(model.to(CUDA), shards, rows, CUDA, lambda _: None), expected, rtol=1e-3, atol=1e-4
    )
    first, second = np.random.default_rng(0).integers(len(rows), size=(2, 100_000), dtype=np.int32)
    for metric in ("cosine", "chi2"):
        np.testing.assert_allclose(
            *(score_pairs(expected, first, second, metric, device) for device in (CUDA, cpu)), rtol=1e-4
        )
