"""The kernels, the loader and the step on a GPU. `make test-gpu` runs these side by side."""

import copy
import json
import os
from contextlib import ExitStack
from pathlib import Path

import kernel_cases
import numpy as np
import pytest
import torch
from support import COMMAND, ROOT, run, torchrun

import ocularshards
from bench.steps import group_of_one, paper_step, untrained
from ocularshards import Augmentation, Loader, OcularshardsError, ShardSet
from ocularshards.evaluation.trials import score_pairs
from ocularshards.inference.torch import TorchDescriber
from ocularshards.kernels import networks
from ocularshards.loading.loader import empty_batch
from ocularshards.models.backbones import FUSED, make_backbone
from ocularshards.training import ranks as ranks_module
from ocularshards.training.ranks import Ranks
from ocularshards.training.step import step as step_module
from ocularshards.training.step.check import StepCheck
from ocularshards.training.step.choice import speed_up
from ocularshards.training.step.routes import Route

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize("net", FUSED)
def test_fused_networks_in_bf16_are_as_close_to_float32_as_the_plain_ones(net):
    """At the real crop size, so with the measured tiles. Biases keep most units active, or rounding would drown all."""
    torch.manual_seed(0)
    network = make_backbone(net).to(CUDA, memory_format=torch.channels_last)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            torch.nn.init.constant_(module.bias, 3)
    # Each image has a colour of its own, which outlasts the average over its pixels and so keeps the gradients large.
    coarse = torch.randn(32, 3, 9, 9, device=CUDA) + 2 * torch.randn(32, 3, 1, 1, device=CUDA)
    images = torch.nn.functional.interpolate(coarse, 113, mode="bilinear")
    images = images.bfloat16().contiguous(memory_format=torch.channels_last)
    direction = torch.randn(32, 2048, device=CUDA)

    def results(forward):
        torch.manual_seed(1)
        return kernel_cases.results(copy.deepcopy(network), forward, direction)

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = results(lambda plain: plain(images.float()))
    plain = kernel_cases.errors(results(torch.autocast("cuda", torch.bfloat16)(lambda each: each(images))), exact)
    fused = kernel_cases.errors(results(lambda each: networks.FusedBackbone(net, each)(images)), exact)
    weights = [name for name in exact if exact[name].ndim == 4]
    assert np.median([plain[name] for name in weights]) < 0.25, "the comparison would prove little"
    assert not {name: (fused[name], plain[name]) for name in exact if not fused[name] <= 2 * plain[name] + 0.01}


@pytest.mark.parametrize("algorithm", kernel_cases.ALGORITHMS)
@pytest.mark.parametrize("net", FUSED)
def test_fused_layers_match_the_plain_ones(net, algorithm):
    # As before a capture, where weights' gradients run on a second stream.
    with torch.cuda.stream(torch.cuda.Stream()):
        kernel_cases.check_small(net, algorithm, "cuda")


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


def check_loss(step, route, ranks):
    check = StepCheck(step, ranks)
    plain = check.trial().changes["loss"]
    assert speed_up(step, [route], ranks, 600).route == route
    assert abs(check.trial().changes["loss"] - plain) < 0.01 * plain


def new_step(net):
    # Past its limit of recompilations, torch.compile would leave the step as it is.
    torch.compiler.reset()
    return paper_step(untrained(net, 100).to(CUDA), *empty_batch(32, 113, CUDA))


@pytest.mark.parametrize("route", [Route(True, True, True), Route(True, True, False, True), Route(False, False, True)])
def test_ddp_on_nccl_matches_the_plain_step_and_can_be_rolled_back(route):
    """With a group of one rank, which still builds buckets and runs NCCL."""
    step = new_step("squeezenet")
    with group_of_one(CUDA) as ranks, ExitStack() as cleanup:
        cleanup.callback(step.release)
        check_loss(step, route, ranks)
        ranks.broadcast(step.model.buffers())
        assert ranks.total(2, 3) == [2, 3]
        before = step.state()["tensors"]
        step.remember()
        step(0.01)
        assert not torch.equal(step.model.head.classes.weight.cpu(), before["model.head.classes.weight"])
        step.roll_back()
        torch.testing.assert_close(step.state()["tensors"], before, rtol=0, atol=0)


def test_scaled_fp16_is_captured_and_matches_the_plain_step(monkeypatch):
    monkeypatch.setattr(step_module, "precision", lambda device: torch.float16)
    step = new_step("squeezenet")
    check_loss(step, Route(captured=True), Ranks(CUDA))
    before = step.model.head.classes.weight.clone()
    for _ in range(20):
        step(0.01)
    assert step.loss_sum.isfinite()
    assert not torch.equal(before, step.model.head.classes.weight)


def test_the_check_at_the_start_catches_a_frozen_rate(monkeypatch):
    step = new_step("squeezenet")
    capture = step.capture

    def then_lose_the_rate():
        capture()
        monkeypatch.setattr(step, "_rate", torch.zeros((), device=CUDA))

    monkeypatch.setattr(step, "capture", then_lose_the_rate)
    with pytest.raises(OcularshardsError, match="differs from the plain step's"):
        speed_up(step, [Route(captured=True)], Ranks(CUDA), 600)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_two_gpus_capture_their_all_reduce(train_set, tmp_path):
    options = ("--net", "squeezenet", "--batch-size", 33, "--epochs", 2, "--checkpoint-minutes", 0)
    run(*torchrun(2), ROOT / "train/ddp.py", "--data", train_set, "--out", tmp_path, *options)
    (start,) = json.loads((tmp_path / "run.json").read_text())["starts"]
    assert str(Route(**start["speedups"])) == "fused+compiled+captured"


def test_tuning_writes_a_table(tmp_path):
    out = tmp_path / "tiles.json"
    run(*COMMAND, "tune", "--net", "squeezenet", "--batch-size", 16, "--minutes", 0.5, "--out", out)
    assert {key.split()[0] for key in json.loads(out.read_text())} >= {"dense_forward", "algorithm"}


def test_descriptors_and_scores_agree_with_the_cpus(test_set):
    shards, model, cpu = ShardSet(test_set), untrained("squeezenet", 2).eval(), torch.device("cpu")
    rows = np.arange(len(shards))
    expected = TorchDescriber(model, cpu).describe_rows(shards, rows)
    np.testing.assert_allclose(
        TorchDescriber(model.to(CUDA), CUDA).describe_rows(shards, rows), expected, rtol=1e-3, atol=1e-4
    )
    first, second = np.random.default_rng(0).integers(len(rows), size=(2, 100_000), dtype=np.int32)
    for metric in ("cosine", "chi2"):
        np.testing.assert_allclose(
            *(score_pairs(expected, first, second, [metric], device)[metric] for device in ("cuda", "cpu")), rtol=1e-4
        )


def test_a_rank_is_pinned_to_the_cores_that_the_kernel_lists_for_its_gpu(monkeypatch):
    card, before = torch.cuda.get_device_properties(CUDA), os.sched_getaffinity(0)
    listing = Path(f"/sys/bus/pci/devices/{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:00.0/local_cpus")
    if not listing.exists():
        pytest.skip("needs the GPU's entry in /sys")
    mask = int(listing.read_text().replace(",", ""), 16)
    monkeypatch.setattr(ranks_module, "cores_of_rank", lambda: 1)
    try:
        ranks_module.pin_near(CUDA)
        assert os.sched_getaffinity(0) == ({core for core in before if mask >> core & 1} or before)
    finally:
        os.sched_setaffinity(0, before)
