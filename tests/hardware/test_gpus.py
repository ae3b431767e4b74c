"""GPUs that cannot be used, and workers that share those that can."""

import os
import re
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
from support import ROOT, cli, run, started

from ocularshards import OcularshardsError, TrainOptions
from ocularshards.hardware import gpus
from ocularshards.hardware.torch import choose_device
from ocularshards.loading.loader import check_dali
from ocularshards.training import ranks
from ocularshards.training.step.choice import obstacles_here
from ocularshards.training.step.routes import Route, allowed_routes


@pytest.fixture
def install_gpu(tmp_path, monkeypatch):
    """A stand-in for nvidia-smi, beside a torch for CUDA 13 that finds no GPU."""
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")

    def install(name="", driver="", capability="", *, exit_code=0):
        answers = f"-L) echo 'GPU 0: {name} (UUID: GPU-1)';; *cap*) echo {capability};;"
        answers += f" *memory*) echo '{name}, 81920 MiB, {driver}';; *driver*) echo {driver};;"
        body = f"exit {exit_code}" if exit_code else f"case $1 in {answers} esac"
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return install


@pytest.mark.parametrize(
    ("card", "advice"),
    [
        (("NVIDIA A100-SXM4-80GB", "535.183.01", "8.0"), "driver is version 535.*train-cu12"),
        (("Tesla V100-PCIE-32GB", "580.65.06", "7.0"), "capability 7.0.*train-cu12"),
        (("NVIDIA GeForce RTX 5090", "570.86.16", "12.0"), "Install driver 580"),
        (("Tesla T4", "470.57.02", "unknown field"), "Install driver 580"),
        (("Tesla K80", "535.1", "3.7"), "No current build"),
    ],
)
def test_a_gpu_that_torch_cannot_use_stops_a_run_before_any_work(install_gpu, train_set, tmp_path, card, advice):
    install_gpu(*card)
    output = cli("train", "--data", train_set, "--out", tmp_path / "run", fails=True)
    assert re.search(advice, output) and card[0] in output and "--device cpu" in output
    assert not (tmp_path / "run").exists()


def test_the_doctor_lists_a_gpu_that_torch_cannot_use_and_fails_with_the_advice(install_gpu):
    install_gpu("NVIDIA A100", "535.1", "8.0")
    output = cli("doctor", fails=True)
    assert "GPU: NVIDIA A100, 81920 MiB, driver 535.1" in output and re.search("failed +torch: .*train-cu12", output)


def test_the_cpu_is_taken_where_it_is_named_or_the_gpus_are_hidden(install_gpu, monkeypatch):
    install_gpu("NVIDIA GeForce RTX 4060 Laptop GPU", "535.1", "8.9")
    assert gpus.count_gpus() == 1 and choose_device("cpu").type == "cpu"
    for hidden in ("", "-1", "NoDevFiles"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
        assert choose_device("auto").type == "cpu"


def test_a_card_whose_driver_does_not_answer_is_told_from_a_node_without_one(install_gpu, tmp_path, monkeypatch):
    install_gpu(exit_code=9)
    monkeypatch.setattr(gpus, "_PCI", tmp_path / "pci")
    assert choose_device("auto").type == "cpu"
    (card := tmp_path / "pci/0000:01:00.0").mkdir(parents=True)
    (card / "vendor").write_text("0x10de\n")
    (card / "class").write_text("0x030200\n")
    with pytest.raises(OcularshardsError, match="reload NVIDIA's driver"):
        choose_device("auto")
    install_gpu(exit_code=6)
    assert choose_device("auto").type == "cpu"


def test_a_card_that_torch_calls_available_and_has_no_kernels_for_is_refused(install_gpu, monkeypatch):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    install_gpu("Tesla V100", "580.65", "7.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", no_kernel)
    with pytest.raises(OcularshardsError, match=r"no kernel image.*train-cu12"):
        choose_device("auto")


def test_dali_for_a_later_cuda_than_the_drivers_is_refused(install_gpu, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    monkeypatch.setattr("nvidia.dali.__cuda_version__", 13492)
    install_gpu("NVIDIA A100", "580.65", "8.0")
    check_dali(torch.device("cuda", 0))
    install_gpu("NVIDIA A100", "550.54", "8.0")
    with pytest.raises(OcularshardsError, match=r"DALI for CUDA 13 cannot use.*train-cu12"):
        check_dali(torch.device("cuda", 0))


@pytest.mark.slow
def test_reproducing_the_paper_does_not_fall_back_to_the_cpu(install_gpu, tmp_path):
    install_gpu("NVIDIA A100", "535.1", "8.0")
    script = (
        "import runpy, torch; torch.cuda.is_available = bool; runpy.run_path('train/reproduce.py', None, '__main__')"
    )
    output = run(sys.executable, "-c", script, ".", ".", ".", "--out", tmp_path / "paper", cwd=ROOT, fails=True)
    assert "cannot use this machine's NVIDIA A100" in output and not (tmp_path / "paper").exists()


def test_workers_take_turns_at_the_gpus_and_a_dead_ones_turn_is_free(tmp_path):
    script = "import time, ocularshards.hardware.gpus as gpus; print(gpus.worker_slot(), flush=True); time.sleep(99)"
    with ExitStack() as stack:

        def worker():
            return stack.enter_context(
                started(sys.executable, "-c", script, env=os.environ | {"TMPDIR": str(tmp_path)})
            )

        workers = {int(each.stdout.readline()): each for each in [worker() for _ in range(8)]}
        assert sorted(workers) == list(range(8))
        workers[3].kill()
        workers[3].wait()
        assert int(worker().stdout.readline()) == 3


@pytest.mark.parametrize(
    ("capability", "version", "fused", "is_fused"),
    [
        ((9, 0), "3.8.0", None, False),
        ((9, 0), "3.8.0", True, True),
        ((9, 0), "3.9.0+git1a2b", None, True),
        ((9, 0), "3.10.0", None, True),
        ((8, 9), "3.8.0", None, True),
    ],
)
def test_hopper_with_an_old_triton_is_fused_only_if_that_is_named(monkeypatch, capability, version, fused, is_fused):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr("triton.__version__", version)
    model, images = SimpleNamespace(card=SimpleNamespace(net="resnet50")), torch.empty(8, 3, 113, 113)
    step, options = SimpleNamespace(dtype=torch.bfloat16, model=model, images=images), TrainOptions(fused=fused)
    routes = allowed_routes(options, obstacles_here(options, step, ranks.Ranks(images.device)))
    assert routes[0] == Route(is_fused, compiled=True, captured=True)
