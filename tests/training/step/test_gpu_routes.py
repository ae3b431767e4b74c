"""Whole runs in a process group on one card, and each step down to a slower route, with the real kernels and graphs."""

import json
import os
import re
import sys

import pytest
from support import COMMAND, ROOT, metrics, run, torchrun

from bench import inputs
from ocularshards import build
from ocularshards.base.files import locked
from ocularshards.models.backbones import FUSED
from ocularshards.training.records import earlier_starts
from ocularshards.training.step.routes import Route

pytestmark = pytest.mark.gpu


def ending_with(fault, ranks, data, out):
    """The last step or the error, which all ranks must agree on."""
    environment = os.environ | {"FAULTS_DEVICE": "cuda"}
    run(*torchrun(ranks), ROOT / "tests/route_faults.py", data, out, fault, env=environment)
    (ended,) = {json.loads((out / f"{fault}.{rank}.json").read_text())["ended"] for rank in range(ranks)}
    return ended


@pytest.mark.parametrize(
    ("ranks", "fault", "route", "cause"),
    [
        (1, "none", "fused+compiled+captured", None),
        (1, "waits", "fused+compiled", "capturing failed"),
        (1, "no-inductor", "captured", "no Inductor"),
        (1, "no-fit", "compiled+captured", "shared memory"),
        (1, "wrong-kernel", "compiled+captured", "the check failed"),
        (1, "full-in-capture", "fused+compiled", "out of memory"),
        (1, "no-inductor+no-fit+waits", "plain", "capturing failed"),
        # gloo's collectives cannot be captured, so that is never tried.
        (2, "none", "fused+compiled", None),
        (2, "no-inductor+no-fit", "plain", "compiling failed on rank 1"),
    ],
)
def test_a_group_trains_on_the_fastest_route_that_works(test_set, tmp_path, ranks, fault, route, cause):
    """One rank is on NCCL, and two on gloo. Each has its own crops, and they compare their weights after each step."""
    assert ending_with(fault, ranks, test_set, tmp_path) == 5
    (start,) = earlier_starts(tmp_path / fault)
    failed = start["failed_routes"]
    assert (start["ranks"], str(Route(**start["speedups"]))) == (ranks, route), failed
    assert cause in " ".join(failed.values()) if cause else not failed


def test_two_ranks_that_do_not_share_their_gradients_are_caught(test_set, tmp_path):
    ended = ending_with("no-inductor+no-all-reduce", 2, test_set, tmp_path)
    assert "The step cannot run" in ended and "plain: the check failed" in ended


def test_a_network_that_cannot_be_captured_trains_uncaptured(train_set, tmp_path):
    """Its dropout shows that the failed capture has left the random generator usable.

    It has a process of its own, because a capture that is left open would fail the tests after it.
    """
    options = ("--net", "tiny:waiting_net", "--batch-size", 32, "--max-steps", 20, "--no-compile")
    run(*COMMAND, "train", "--data", train_set, "--out", tmp_path, *options)
    (start,) = earlier_starts(tmp_path)
    assert list(start["failed_routes"]) == ["captured"]


def test_the_doctor_finds_nothing_wrong_and_no_library_warns():
    output = run(*COMMAND, "doctor", "--batch-size", 32)
    assert "on the route fused+compiled+captured, which has passed its check" in output and "Warning" not in output


CAPPED = """if True:
    import sys, torch
    from ocularshards.cli import main

    # The CUDA context takes its share of a real card too.
    cap = (int(sys.argv.pop(1)) - 0.75) * 2**30
    torch.cuda.set_per_process_memory_fraction(min(1.0, cap / torch.cuda.get_device_properties(0).total_memory))
    main()
"""


@pytest.fixture
def whole_card(tmp_path_factory):
    """Tests that fill much of the card take turns."""
    with locked(tmp_path_factory.getbasetemp().parent / "whole-card.lock"):
        yield


@pytest.fixture(scope="module")
def large_set(photos, tmp_path_factory):
    """It has enough crops for a batch of 512."""
    folder = tmp_path_factory.mktemp("sets")
    assert build(inputs.repeated(photos, folder / "photos", 672), folder / "large").counts.crops > 512
    return folder / "large"


def train_capped(gigabytes, data, out, *options, fails=False):
    """With the default batch of a large set."""
    same = ("--data", data, "--out", out, "--set", "batch_size=512", "--max-steps", 3)
    return run(sys.executable, "-c", CAPPED, gigabytes, "train", *same, *options, fails=fails)


@pytest.mark.parametrize("gigabytes", [24, 12])
@pytest.mark.parametrize("net", FUSED)
def test_a_default_run_trains_with_its_memory_capped(whole_card, large_set, tmp_path, net, gigabytes):
    train_capped(gigabytes, large_set, tmp_path, "--net", net)
    (start,) = earlier_starts(tmp_path)
    assert metrics(tmp_path)[-1]["step"] == 3 and start["speedups"]["fused"], start["failed_routes"]
    assert start["batch_shrunk_from"] == (512 if (net, gigabytes) == ("resnet50", 12) else None)


def test_a_named_batch_beyond_the_capped_memory_is_refused_with_one_that_trains(whole_card, large_set, tmp_path):
    output = train_capped(12, large_set, tmp_path, "--net", "resnet50", "--batch-size", 512, fails=True)
    (largest,) = re.findall(r"The largest that fits is --batch-size (\d+)", output)
    train_capped(12, large_set, tmp_path, "--net", "resnet50", "--batch-size", largest)
