"""Launches and the tuner, with a stand-in for Triton's driver. That spoils a process, so each has its own."""

import copy
import itertools
import json
import pickle
import random
import sys
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import kernel_cases
import pytest
import torch
import triton
from support import ROOT, cli, run

from bench.no_gpu import stand_in_driver
from ocularshards import TuneOptions
from ocularshards.kernels import elementwise, launching, networks, tiles, tuning, tuning as search, tuning as timing
from ocularshards.kernels.lazy import LazyMap
from ocularshards.models.backbones import make_backbone
from ocularshards.training import tuning as tune

CPU = torch.device("cpu")


def alone(check, *arguments, **options):
    script = f"import sys; from kernels import test_launching; test_launching.{check.__name__}(*sys.argv[1:])"
    run(sys.executable, "-c", script, *arguments, cwd=ROOT, **options)


def card_for(most_rows, launches, refusals):
    """A card that has no room for tiles of over `most_rows` rows. The two lists get each launch's options and sizes."""

    def launched(source, options, arguments):
        # A launcher's first nine arguments are the grid, the stream, and Triton's own.
        values = options | dict(zip(source.fn.arg_names, arguments[9:], strict=True))
        if values.get("BM", 0) > most_rows:
            refusals.append(values)
            raise triton.OutOfResources(2, 1, "shared memory")
        launches.append(values)

    return stand_in_driver(launched)


def one_pass(net):
    fused = networks.FusedBackbone(net, make_backbone(net).to(memory_format=torch.channels_last))
    return lambda: fused(torch.zeros(2, 33, 33, 3).permute(0, 3, 1, 2)).sum().backward()


def check_shrinking():
    take, launches, refusals = one_pass("mobilenetv2"), [], []
    with card_for(32, launches, refusals):
        take()
        first = len(launches), len(refusals)
        take()
    assert refusals and (len(launches), len(refusals)) == (2 * first[0], first[1])
    assert all(launch["enable_fp_fusion"] for launch in launches)
    tiles.measured.cache_clear()
    with card_for(8, [], []), pytest.raises(triton.OutOfResources):
        take()


@pytest.mark.slow
def test_tiles_that_do_not_fit_the_card_shrink_once_and_as_far_as_they_can(monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    alone(check_shrinking)


@pytest.mark.slow
def test_the_packaged_table_names_every_launch_and_algorithm_of_the_three_networks_and_no_other():
    recordings = [tune.record(net, 2, 113, CPU) for net in networks.NETWORKS]
    keys = {key for each in recordings for key in (*each.launches, *each.alternatives)}
    assert keys == tiles.read_table(tiles.HOPPER_TABLE).keys()


def check_tuning(home, net):
    """On this made-up card, tiles of over 32 rows do not fit, and a launch takes longer with every warp."""
    launches, attempted = [], set()

    def microseconds(action, repeats=1):
        launches.clear()
        action()
        return float(sum(launch["num_warps"] for launch in launches))

    def submit(function, *arguments):
        """Compile in this process, which has the stand-in, from what a worker would receive."""
        (future := Future()).set_result(function(*pickle.loads(pickle.dumps(arguments))))
        return future

    def attempt(launch, sizes, real=search.Launch.attempt):
        real(launch, sizes)
        attempted.add(id(launch))

    random.seed(0)
    backbone = make_backbone(net)
    weights = copy.deepcopy(backbone.state_dict())
    card = {
        "device_count": lambda: 1,
        "get_device_name": lambda: "NVIDIA L40S",
        "get_device_capability": lambda *_: (8, 9),
    }
    with (
        mock.patch.multiple(torch.cuda, **card),
        mock.patch.multiple(timing, microseconds=microseconds, captured_microseconds=microseconds),
        mock.patch.multiple(tune, choose_device=lambda _: CPU, make_backbone=lambda *_: backbone),
        # A second passes at each look at the clock.
        mock.patch.object(tuning, "time", SimpleNamespace(monotonic=itertools.count().__next__)),
        mock.patch.object(tuning, "_compilers", lambda: mock.Mock(submit=submit)),
        mock.patch.object(search.Launch, "attempt", attempt),
        card_for(32, launches, []),
    ):
        before = microseconds(one_pass(net))
        path = tune.tune(TuneOptions(net=net, batch_size=2, size=33, minutes=1))
        torch.testing.assert_close(backbone.state_dict(), weights, rtol=0, atol=0)
        assert path == Path(home, ".cache/ocularshards/tiles/nvidia-l40s.json")
        tiles.measured.cache_clear()
        with mock.patch.object(torch.cuda, "is_available", lambda: True):
            assert tiles.measured() == json.loads(path.read_text())
        assert len(attempted) == len(tune.record(net, 2, 33, CPU).launches)
        assert microseconds(one_pass(net)) < 0.9 * before


@pytest.mark.slow
@pytest.mark.parametrize("net", networks.NETWORKS)
def test_tuning_tries_every_launch_keeps_faster_tiles_for_the_card_and_changes_no_weight(net, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    alone(check_tuning, tmp_path, net)


def check_right_results(net):
    random.seed(0)
    torch.manual_seed(0)
    backbone = kernel_cases.SMALL[net]().to(memory_format=torch.channels_last)
    weights = copy.deepcopy(backbone.state_dict())
    with launching.recording(recording := search.Recording()):
        networks.FusedBackbone(net, backbone, torch.float32)(torch.zeros(2, 3, 11, 11)).sum().backward()
    for key, launch in recording.launches.items():
        _, sizes = next(search.proposals(recording.launches, {key: 1}))
        with mock.patch.object(timing, "microseconds", lambda *_: 1.0):
            launch.attempt(sizes)
        assert launch.microseconds == 1, f"{key} gives other results with {sizes}"
        assert any(result.any() for result in launch.results(sizes)), f"no result of {key} is compared"
    torch.testing.assert_close(backbone.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("net", networks.NETWORKS)
def test_the_search_finds_the_same_results_with_the_sizes_that_it_proposes(net, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    alone(check_right_results, net)


def check_wrong_results():
    source = LazyMap(torch.randn(2, 8, 8, 32))
    with launching.recording(recording := search.Recording()):
        elementwise.materialize(source)
    (launch,) = recording.launches.values()
    launch.microseconds, full_grid = 9.0, launch.grid
    launch.grid = lambda sizes: (1, 1) if sizes["BC"] == 16 else full_grid(sizes)
    with mock.patch.object(timing, "microseconds", lambda *_: 1.0):
        launch.attempt(launch.best | {"BC": 16})
        assert launch.best["BC"] == 32
        launch.attempt(launch.best | {"BM": 16})
        assert launch.best["BM"] == 16


@pytest.mark.slow
def test_a_faster_setting_with_other_results_is_not_kept(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    alone(check_wrong_results)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_tuning_without_a_gpu_says_so():
    assert "needs a GPU" in cli("tune", fails=True)
