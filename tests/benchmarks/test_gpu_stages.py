"""The commands that are meant for a GPU, at a tiny size on the CPU."""

import json
import os
import signal
import sys

import pytest
import torch
from support import ROOT, run, started, wait_for

from bench import kernels
from bench.kernels import Launch
from bench.steps import RATE, paper_step, untrained
from ocularshards.kernels import launching
from ocularshards.loading.loader import empty_batch
from ocularshards.models.card import read_card
from ocularshards.training.step.routes import Route

pytestmark = pytest.mark.slow
ON_CPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}


def test_kernels_are_ranked_with_the_traffic_of_their_own_shapes():
    log = kernels.LaunchLog()
    log.launches.update(conv=[("small", 1_000_000), ("large", 9_000_000)], lost=[("any", 1_000_000)])
    step = [Launch("conv", 2), Launch("add", 4), Launch("conv", 3)]
    launches = list(kernels.with_traffic([*step, Launch("lost", 2), *step], log, 2))
    table = kernels.ranking("", launches, lambda launch: launch.kernel + launch.key, 2, 4000)
    assert table.rows == [
        ["add", "1", "4.0", "40.0%", "", "", ""],
        ["convlarge", "1", "3.0", "30.0%", "9.0", "3,000", "75%"],
        ["convsmall", "1", "2.0", "20.0%", "1.0", "500", "12%"],
        ["lost", "0.5", "1.0", "10.0%", "", "", ""],
    ]


def test_a_step_is_profiled_and_its_fused_launches_are_logged():
    images, labels = empty_batch(2, 33, torch.device("cpu"))
    step = paper_step(untrained("mobilenetv2", 8, 33), images.zero_(), labels.zero_())
    assert sum(launch.kernel == "aten::convolution" for launch in kernels.profiled(step, 2)) == 2 * 52
    step.take(Route(fused=True))
    with launching.recording(log := kernels.LaunchLog()):
        step(RATE)
    assert len(log.launches["depthwise_forward"]) == 17
    # The first reads and writes a map of 32 channels, beside its few weights and statistics.
    assert 1 < log.launches["depthwise_forward"][0][1] / (2 * 2 * 33 * 33 * 32 * 4) < 1.01


def test_an_interrupted_search_goes_on_and_ranks_on_identities_that_it_did_not_train_on(train_set, tmp_path):
    command = (
        *(sys.executable, ROOT / "train/search_recipe.py", train_set, "--out", tmp_path, "--try", "head.margin=0"),
        *("--train-options", "--net tiny:net --epochs 2", "--evaluate-options", "--trust-code --resamples 20"),
    )
    with started(*command, env=ON_CPU) as process:
        (first,) = wait_for(lambda: list(tmp_path.glob("*/report.done")), process)
        process.send_signal(signal.SIGTERM)
        assert "1 of 2 trials are done" in process.communicate(timeout=60)[0]
    output = run(*command, env=ON_CPU)
    assert f"Starting {first.parent}" not in output
    ranked = [line.strip("| ").split(" | ") for line in output.splitlines() if line.startswith("| ")][1:]
    margins, eers = {}, []
    for change, eer, _, folder in ranked:
        setup = json.loads((tmp_path / folder / "seed-0/run.json").read_text())["setup"]
        margins[change] = setup["recipe"]["head"]["margin"]
        rows = json.loads((tmp_path / folder / "report/results.json").read_text())
        (result,) = (row for row in rows if row["metric"] == "cosine")
        assert eer == f"{result['eer']:.2f}%"
        assert (
            result["subjects"] == 7 and len(read_card(tmp_path / folder / "seed-0/model.safetensors").identities) == 17
        )
        eers.append(result["eer"])
    assert margins == {"none": 0.5, "head.margin=0": 0}
    assert eers[0] < eers[1]
