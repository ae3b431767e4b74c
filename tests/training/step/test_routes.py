"""Stepping down to a slower route, and the checks on the ranks' weights, with two real gloo ranks."""

import json
import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support import ROOT, metrics, run, torchrun

from ocularshards import OcularshardsError, TrainOptions, train
from ocularshards.base.files import locked
from ocularshards.training.records import read_checkpoint
from ocularshards.training.step.routes import Route, allowed_routes

SURVIVABLE = (
    *("none", "no-fit", "wrong-kernel", "no-capture", "named", "no-all-reduce", "drift"),
    *("full", "full-default", "full-in-capture", "spoiled"),
)


def with_faults(data, out, *faults, fails=False):
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(out / "inductor")}
    return run(*torchrun(2), ROOT / "tests/route_faults.py", data, out, *faults, fails=fails, env=environment)


def outcome(out, fault):
    first, second = (json.loads((out / f"{fault}.{rank}.json").read_text()) for rank in range(2))
    assert first["ended"] == second["ended"]
    record = out / fault / "run.json"
    start = json.loads(record.read_text())["starts"][-1] if record.exists() else {"speedups": {}}
    return SimpleNamespace(**first, route=str(Route(**start["speedups"])), failed=start.get("failed_routes"))


def weights(folder):
    return read_checkpoint(folder)[1]["tensors"]


@pytest.fixture(scope="module")
def faults(test_set, tmp_path_factory):
    """Its runs take a minute, so the workers of one session share them."""
    base = tmp_path_factory.getbasetemp()
    out = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "faults"
    with locked(out.with_suffix(".lock")):
        if not (out / "output.txt").exists():
            out.mkdir()
            (out / "output.txt").write_text(with_faults(test_set, out, *SURVIVABLE))
    return out, (out / "output.txt").read_text()


def test_the_default_is_the_captured_step_and_a_named_part_is_kept():
    def names(obstacles=None, **options):
        return [str(route) for route in allowed_routes(TrainOptions(**options), obstacles or {})]

    assert names() == ["fused+compiled+captured", "fused+compiled", "compiled+captured", "captured", "plain"]
    assert names({"fused": "no kernels"}) == ["compiled+captured", "compiled", "captured", "plain"]
    assert names(compile=False) == ["captured", "plain"]
    assert names(fused=True, cuda_graph=True) == ["fused+compiled+captured", "fused+captured"]
    assert names({"fused": "no kernels"}, cuda_graph=False, compress_gradients=True) == [
        "compiled+compressed",
        "compressed",
    ]
    with pytest.raises(OcularshardsError, match="cannot be fused, as was asked: no kernels"):
        names({"fused": "no kernels"}, fused=True)


@pytest.mark.slow
class TestFaultsOnOneRank:
    def test_without_a_fault_the_fastest_route_is_taken_and_no_note_stays(self, faults):
        found = outcome(faults[0], "none")
        assert (found.ended, found.route, found.failed) == (5, "fused+captured", {})
        assert not list(faults[0].glob("none/failed-route*"))

    def test_the_first_accuracy_is_that_of_both_ranks_first_batch_and_of_no_trial_step(self, faults):
        fast, slower = (metrics(faults[0] / fault)[0] for fault in ("none", "no-capture"))
        assert fast["step"] == 1 and fast["accuracy"] == slower["accuracy"]
        assert (fast["accuracy"] * 16 / 100).is_integer()

    @pytest.mark.parametrize(
        ("fault", "route", "cause"),
        [
            ("no-fit", "captured", "compiling failed on rank 1 (OutOfResources: out of resource: shared memory"),
            ("wrong-kernel", "captured", "the check failed on rank"),
            ("no-capture", "fused", "capturing failed on rank 1 (RuntimeError: CUDA error: operation not permitted"),
            ("full-in-capture", "fused", "capturing failed on rank 1 (OutOfMemoryError"),
        ],
    )
    def test_all_ranks_step_down_say_why_once_and_train_to_the_same_weights(self, faults, fault, route, cause):
        out, output = faults
        found = outcome(out, fault)
        assert (found.ended, found.route) == (5, route)
        assert cause in found.failed["fused+captured"]
        assert output.count(found.failed["fused+captured"]) == 1
        torch.testing.assert_close(weights(out / fault), weights(out / "none"), rtol=0, atol=0)

    def test_a_named_route_is_not_replaced(self, faults):
        ended = outcome(faults[0], "named").ended
        assert "The step cannot run" in ended and "shared memory" in ended and "Without --fused" in ended
        assert not list(faults[0].glob("named/*"))

    def test_a_missing_all_reduce_is_caught_on_every_route(self, faults):
        ended = outcome(faults[0], "no-all-reduce").ended
        assert "The step cannot run" in ended and "plain: the check failed" in ended
        assert "times the plain step's" in ended

    def test_all_ranks_take_the_batch_that_fits_the_smallest_card(self, faults):
        found, header = outcome(faults[0], "full-default"), read_checkpoint(faults[0] / "full-default")[0]
        assert (found.ended, found.route, found.failed) == (5, "fused+captured", {})
        assert (header.shrunk_from, header.config.batch_size) == (32, 16)
        assert "The largest that fits is --batch-size 10." in outcome(faults[0], "full").ended

    def test_ranks_that_come_apart_by_one_bit_end_the_run_and_the_last_good_checkpoint_stays(self, faults):
        assert "head.classes.weight differs between ranks 0 and 1" in outcome(faults[0], "drift").ended
        assert read_checkpoint(faults[0] / "drift")[0].position.step == 1

    def test_a_route_that_spoils_the_device_is_noted_for_the_next_start(self, faults):
        ended = outcome(faults[0], "spoiled").ended
        assert "has left the device unusable" in ended and "will skip the route fused." in ended
        assert len(list(faults[0].glob("spoiled/failed-route-fused.*.log"))) == 2


@pytest.mark.slow
def test_a_rank_without_a_compiler_takes_all_to_uncompiled_routes_and_nothing_compiles_twice(test_set, tmp_path):
    output = with_faults(test_set, tmp_path, "no-compiler", "compiled")
    found = outcome(tmp_path, "no-compiler")
    assert (found.ended, found.route, list(found.failed)) == (5, "captured", ["compiled+captured", "compiled"])
    assert output.count("Install a C compiler") == 1 and "compiling failed on rank 1" in output
    # What a rank has compiled in a group of its own serves the group of all.
    assert (outcome(tmp_path, "compiled").route, outcome(tmp_path, "compiled").compilations) == ("compiled+captured", 1)


@pytest.mark.slow
def test_after_a_hang_or_a_crash_the_same_command_skips_that_route(test_set, tmp_path):
    signs = {"hang": "hangs in the check", "later-hang": "will skip the route fused+captured", "crash": "SIGSEGV"}
    for fault, sign in signs.items():
        assert sign in with_faults(test_set, tmp_path, fault, fails=True)
    output = with_faults(test_set, tmp_path, *signs)
    found = [outcome(tmp_path, fault) for fault in signs]
    assert [list(each.failed) for each in found] == [["fused+captured"]] * 2 + [["fused+captured", "fused"]]
    for reason in (reason for each in found for reason in each.failed.values()):
        assert reason in output and reason.startswith("an earlier start hung or crashed there")
    assert found[2].failed["fused"].count("failed-route-fused.1.log") == 1
    assert [(each.ended, each.route) for each in found] == [(5, "fused"), (5, "fused"), (5, "captured")]


@pytest.mark.slow
def test_unequal_shares_on_three_ranks_give_one_ranks_gradients(test_set, tmp_path):
    """After SGD's first step, the momentum is the gradient. Batch norm would see other crops on each rank."""
    options = TrainOptions(net="tiny:net_without_norm", recipe="paper", batch_size=8, max_steps=1, device="cpu")
    train(test_set, tmp_path / "one", options)
    train(test_set, tmp_path / "other-batch", replace(options, batch_size=9))
    same = ("--net", options.net, "--recipe", "paper", "--batch-size", 8, "--max-steps", 1, "--device", "cpu")
    run(*torchrun(3), ROOT / "train/ddp.py", "--data", test_set, "--out", tmp_path / "three", *same)
    one, three, other = (
        torch.cat([value.flatten() for name, value in weights(tmp_path / folder).items() if "momentum" in name])
        for folder in ("one", "three", "other-batch")
    )
    assert (three - one).norm() < 1e-5 * one.norm() < 1e-3 * (other - one).norm()
