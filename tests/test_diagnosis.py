"""`ocularshards doctor` on a CPU: what it reports, each way in which it fails, and installs without the extras."""

import json
import re
import sys

import pytest
import torch
from support import cli, run, torchrun

import ocularshards
from ocularshards import TrainOptions
from ocularshards.hardware import onnx as onnx_sessions
from ocularshards.kernels import networks
from ocularshards.loading.loader import Feed
from ocularshards.training import rehearsal
from ocularshards.training.step import choice as fitting
from ocularshards.training.step.routes import Route

TINY = ("doctor", "--net", "tiny:net", "--device", "cpu")


@pytest.fixture(autouse=True)
def brief_timings(monkeypatch):
    monkeypatch.setattr(rehearsal, "_SECONDS", 0)


def failures(output):
    return dict(re.findall(r"^failed +(.*?): (.*)$", output, re.MULTILINE))


def test_a_sound_machine_passes_and_the_json_has_what_the_text_has():
    text, output = cli(*TINY), cli(*TINY, "--json")
    found = json.loads(output[output.index("{") :])
    assert found["ok"] and found["versions"]["torch"] == torch.__version__.partition("+")[0]
    assert all(f"{name} {version}" in text for name, version in found["versions"].items())
    names = ["torch", "ONNX Runtime", "training", "the step", "the decoder"]
    assert [(check["name"], check["status"]) for check in found["checks"]] == [(name, "ok") for name in names]
    assert re.findall(r"^ok +(.*?):", text, re.MULTILINE) == names
    assert re.search(r"tiny:net trains [1-9][\d,]* crops/s at batch 32, on the route plain\.", text)


def test_the_function_tries_the_options_that_it_is_given():
    found = ocularshards.doctor(TrainOptions(net="tiny:net", recipe="paper", batch_size=6, device="cpu"))
    assert found.ok and "at batch 6," in found.checks[3].detail


def test_a_decoder_with_wrong_pixels_fails_with_its_remedy(monkeypatch):
    read_into = Feed.read_into
    monkeypatch.setattr(Feed, "read_into", lambda *given: (read_into(*given), given[1].add_(3 / 128)))
    ((name, detail),) = failures(cli(*TINY, fails=True)).items()
    assert name == "the decoder" and "by 3.0 levels" in detail and "--decoder cpu" in detail


def test_a_route_that_fails_its_check_is_a_failure_that_still_gives_the_slower_routes_speed(monkeypatch):
    monkeypatch.setattr(fitting, "candidate_routes", lambda *_: [Route(fused=True), Route()])
    monkeypatch.setattr(networks, "FusedBackbone", lambda net, plain, dtype: lambda images: plain(images).detach())
    detail = failures(cli(*TINY, fails=True))["the step"]
    assert re.search(r"crops/s .* route plain.*Not fused: the check failed .* 0\.00 times.*--no-fused", detail)


def test_a_gpu_provider_that_does_not_start_fails_and_one_that_is_not_installed_does_not(monkeypatch):
    monkeypatch.setattr(onnx_sessions, "count_gpus", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("ocularshards.hardware.torch.installed_gpu", lambda: None)
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    assert re.search(r'ok +ONNX Runtime: .*"onnxruntime-gpu\[cuda,cudnn\]"', cli("doctor", "--net", "tiny:net"))

    def without_library(*_, **__):
        raise RuntimeError("libcurand.so.10: cannot open shared object file")

    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr("onnxruntime.preload_dlls", lambda: None)
    monkeypatch.setattr("onnxruntime.InferenceSession", without_library)
    ((name, detail),) = failures(cli("doctor", "--net", "tiny:net", fails=True)).items()
    assert name == "ONNX Runtime" and "libcurand" in detail and "onnxruntime-gpu[cuda,cudnn]" in detail


@pytest.mark.parametrize(
    ("absent", "statuses"),
    [
        (("torch", "torchvision", "nvidia", "onnx", "onnxruntime"), ["skipped", "skipped", "skipped"]),
        (("torch", "torchvision", "nvidia"), ["skipped", "ok", "skipped"]),
        pytest.param(("nvidia.dali", "onnxruntime"), ["ok", "skipped", "skipped"], marks=pytest.mark.slow),
    ],
)
def test_a_package_that_is_not_installed_is_no_failure(absent, statuses):
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); from ocularshards.cli import main; main()"
    output = run(sys.executable, "-c", script, "doctor")
    assert re.findall(r"^(ok|skipped|failed) ", output, re.MULTILINE) == statuses
    assert "ocularshards[train]" in output and "CPU: " in output


@pytest.mark.slow
def test_under_torchrun_it_tries_the_all_reduce_and_the_first_rank_reports():
    output = run(*torchrun(2), "-m", "ocularshards", *TINY)
    assert output.count("the all-reduce: 2 ranks average 40 MB") == output.count("which has passed its check") == 1
    assert "Warning" not in output
