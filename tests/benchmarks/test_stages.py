"""The benchmarks, each from start to end."""

import json
import sys

import pytest
from support import ROOT, run, torchrun


@pytest.mark.slow
def test_the_benchmarks_run_and_list_what_they_could_not(test_set, tmp_path):
    small = ("--data", test_set, "--net", "squeezenet", "--batch-size", 2, "--repeats", 1, "--count", 150)
    run(
        sys.executable,
        "-m",
        "bench",
        "build",
        "host",
        "evaluate",
        "step",
        "train",
        "--case",
        "UFPR",
        "--case",
        "folder",
        *small,
        "--out",
        tmp_path,
        cwd=ROOT,
    )
    races = json.loads((tmp_path / "bench.json").read_text())["races"]
    assert [race["stage"] for race in races] == ["build", "build", "host", "evaluate", "train", "step"]
    assert all(race["ratios"] and (tmp_path / f"{race['stage']}.png").exists() for race in races[:2] + races[3:])
    assert "| Pillow-SIMD script | not run |" in (tmp_path / "bench.md").read_text()
    assert races[2]["facts"]["launches"] > 100
    scaling = run(*torchrun(2), "-m", "bench", *small, "--out", tmp_path, cwd=ROOT)
    assert "each rank alone" in scaling and "route of each rank, ocularshards: plain plain" in scaling


@pytest.mark.slow
def test_the_benchmarks_of_listing_and_of_a_model_in_use_run(test_set, tmp_path):
    small = ("--data", test_set, "--net", "squeezenet", "--repeats", 1, "--count", 150, "--case", "listing")
    run(sys.executable, "-m", "bench", "build", "embed", *small, "--out", tmp_path, cwd=ROOT)
    races = json.loads((tmp_path / "bench.json").read_text())["races"]
    assert [list(race["ratios"]) for race in races] == [["os.walk"]] * 2 + [["eager PyTorch"]] * 3
