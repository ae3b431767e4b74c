"""`evaluate --degrade`, and the spoiling of crops that it measures."""

import json
from typing import get_args

import numpy as np
import pytest
from evaluations import one
from support import cli, smooth_picture

from ocularshards.cropping.spoiling import DEGRADATIONS, RUINS, spoilt
from ocularshards.options import Degradation

pytestmark = pytest.mark.usefixtures("without_embedded_fonts")


@pytest.mark.parametrize("spacing", [57, None])
def test_each_spoiling_changes_a_crop_in_the_same_way_each_time(spacing):
    crop = np.asarray(smooth_picture(57, 57))
    results = [spoilt(crop, each, spacing) for each in (*DEGRADATIONS.values(), *RUINS)]
    assert len({each.tobytes() for each in (crop, *results)}) == len(results) + 1
    assert all(each.shape == crop.shape and each.dtype == np.uint8 for each in results)
    assert np.array_equal(results[3], spoilt(crop, DEGRADATIONS["dark"], spacing))
    assert tuple(DEGRADATIONS) == get_args(Degradation)


def test_a_mask_leaves_the_eye_and_covers_the_cheek():
    masked = spoilt(np.full((113, 113, 3), 99, np.uint8), DEGRADATIONS["mask"], 113)
    assert (masked[:70] == 99).all() and (masked[-3:] != 99).all()


def test_degraded_rates_stand_beside_the_clean_ones(shipped, test_set, tmp_path):
    models, spoil = (shipped / "model.onnx", shipped / "gallery.parquet"), ("--degrade", "dark", "--degrade", "mask")
    output = cli("evaluate", *models, "--data", test_set, "--out", tmp_path, "--resamples", 20, "--no-fusion", *spoil)
    rows = json.loads((tmp_path / "results.json").read_text())
    clean, dark = (one(rows, kind="degraded", degradation=name) for name in ("clean", "dark"))
    plain = one(
        rows, kind="model", model=clean["model"], metric="cosine", subset=clean["subset"].removesuffix(", clean")
    )
    assert clean["eer"] == pytest.approx(plain["eer"]) and clean["eer_interval"] == plain["eer_interval"]
    assert clean["eers_by_refusal"][0] == pytest.approx(clean["eer"], abs=0.01)
    assert clean["fmr"] <= 1 and clean["refused"] <= 3
    assert dark["fmr"] > 10 and dark["refused"] > 50 and dark["fmr_after_refusal"] <= 1
    assert "Error rates on degraded crops" in output and "cannot be degraded" in output
    assert (tmp_path / "figures/refusal.pdf").exists()
    arguments = ("--data", test_set, "--out", tmp_path, "--protocol", "identification", *spoil)
    assert "--degrade is for" in cli("evaluate", models[0], *arguments, fails=True)
