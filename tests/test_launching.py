"""Launch plans and the tuner, with a stand-in for Triton's driver. That spoils a process, so each has its own."""

import json
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
from support import ROOT, cli, run

from bench.no_gpu import stand_in_driver
from ocularshards import TuneOptions
from ocularshards.kernels import elementwise, launching, networks, tiles
from ocularshards.kernels.lazy import LazyMap
from ocularshards.kernels.tuning import run as tuning
from ocularshards.kernels.tuning import timing
from ocularshards.models.backbones import make_backbone
from ocularshards.training import tune

CPU = torch.device("cpu")


def alone(check, *arguments, **options):
    script = f"import sys, test_launching; test_launching.{check.__name__}(*sys.argv[1:])"
    run(sys.executable, "-c", script, *arguments, cwd=ROOT, **options)


def launches_of(action, most_rows=None):
    """What the driver is given. Tiles of over `most_rows` rows do not fit."""
    found = []

    def launched(source, options, arguments):
        grid, values = arguments[:3], dict(zip(source.fn.arg_names, arguments[9:], strict=True))
        if most_rows and values.get("BM", 0) > most_rows:
            raise triton.OutOfResources(2, 1, "shared memory")
        values = {
            name: (value.dtype, value.shape, value.stride()) if torch.is_tensor(value) else value
            for name, value in values.items()
        }
        found.append((source.name, source.hash(), options["num_warps"], options["num_stages"], grid, values))

    for kernel in launching._plans:
        sys.modules[kernel.__module__].__dict__[kernel.__name__].device_caches.clear()
    launching.forget_plans()
    with stand_in_driver(launched):
        action()
    return found


def one_pass(net, crops=2):
    fused = networks.FusedBackbone(net, make_backbone(net).to(memory_format=torch.channels_last))
    return lambda: fused(torch.zeros(crops, 33, 33, 3).permute(0, 3, 1, 2)).sum().backward()


def check_plans():
    odd = LazyMap(torch.zeros(2 * 4 * 4 * 16 + 1)[1:].view(2, 4, 4, 16))
    passes = [one_pass(net, crops) for net in networks.NETWORKS for crops in (2, 3)]
    passes += [lambda: elementwise.materialize(LazyMap(odd.values.clone())), lambda: elementwise.materialize(odd)]

    def twice():
        for take in passes * 2:
            take()

    for most_rows in (None, 32):
        planned = launches_of(twice, most_rows)
        with mock.patch.object(launching, "_Plan", lambda *_: None):
            assert planned == launches_of(twice, most_rows)
    with mock.patch.object(launching, "dispatch", wraps=launching.dispatch) as dispatched:
        assert len(launches_of(twice)) > 2 * dispatched.call_count


@pytest.mark.slow
def test_a_planned_launch_gives_the_driver_what_tritons_own_dispatch_gives_it():
    alone(check_plans)


def test_the_packaged_table_names_every_launch_and_algorithm_of_the_three_networks_and_no_other():
    recordings = [tune.record(net, 2, 113, CPU) for net in networks.NETWORKS]
    keys = {key for each in recordings for key in (*each.launches, *each.alternatives)}
    assert keys == tiles.read_table(tiles.HOPPER_TABLE).keys()


def check_tuning(home):
    """On this made-up card, tiles of over 32 rows do not fit, and a launch takes longer with every warp."""
    warps = []

    def launched(source, options, arguments):
        if dict(zip(source.fn.arg_names, arguments[9:], strict=True)).get("BM", 0) > 32:
            raise triton.OutOfResources(2, 1, "shared memory")
        warps.append(options["num_warps"])

    def microseconds(action, repeats=1):
        warps.clear()
        action()
        return float(sum(warps))

    def compile_here(trials, seconds):
        for launch, sizes in trials:
            if sizes["BM"] <= 32:
                launch.attempt(sizes)

    card = {
        "device_count": lambda: 1,
        "get_device_name": lambda: "NVIDIA L40S",
        "get_device_capability": lambda *_: (8, 9),
    }
    with (
        mock.patch.multiple(torch.cuda, **card),
        mock.patch.multiple(timing, microseconds=microseconds, captured_microseconds=microseconds),
        mock.patch.object(tune, "choose_device", lambda _: CPU),
        mock.patch.object(tuning, "_try_all", compile_here),
        # No kernel runs, so none has results.
        mock.patch.object(tuning.Launch, "results", lambda *_: []),
    ):
        with stand_in_driver(launched):
            before = microseconds(one_pass("squeezenet"))
            path = tune.tune(TuneOptions(net="squeezenet", batch_size=2, size=33, minutes=0.1))
        assert path == Path(home, ".cache/ocularshards/tiles/nvidia-l40s.json")
        tiles.measured.cache_clear()
        with mock.patch.object(torch.cuda, "is_available", lambda: True):
            assert tiles.measured() == json.loads(path.read_text())
        assert sum(launch[2] for launch in launches_of(one_pass("squeezenet"), 32)) < 0.9 * before


@pytest.mark.slow
def test_tuning_keeps_faster_tiles_for_the_card_and_later_passes_use_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    alone(check_tuning, tmp_path)


def check_wrong_results():
    source = LazyMap(torch.randn(2, 8, 8, 32))
    with launching.recording(recording := tuning.Recording()):
        elementwise.materialize(source)
    (launch,) = recording.launches.values()
    launch.microseconds, full_grid = 9.0, launch.grid
    launch.grid = lambda sizes: (1, 1) if sizes["BC"] == 16 else full_grid(sizes)
    with mock.patch.object(timing, "microseconds", lambda *_: 1.0):
        launch.attempt(launch.best | {"BC": 16})
        assert launch.best["BC"] == 32
        launch.attempt(launch.best | {"BM": 16})
        assert launch.best["BM"] == 16


def test_a_faster_setting_with_other_results_is_not_kept(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    alone(check_wrong_results)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_tuning_without_a_gpu_says_so():
    assert "needs a GPU" in cli("tune", fails=True)
