"""A set, a model and a checkpoint of each released format must open, whole, for ever. Never make them again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from support import cli, load_model

from ocularshards import ShardSet, TrainOptions, train, verify
from ocularshards.training.records import read_checkpoint

STORED = Path(__file__).parent / "formats" / "1"
# Each format's model and checkpoint. All runs are on the set of format 1. Sets have no format 3.
FORMATS = pytest.mark.parametrize("stored", [STORED.with_name(name) for name in "123"], ids=list("123"))


def expected(stored):
    return json.loads((stored / "expected.json").read_text())


@pytest.mark.parametrize("stored", [STORED.with_name(name) for name in "12"], ids=list("12"))
def test_a_set_gives_what_it_gave(stored):
    assert verify(stored / "set").checksum == expected(stored)["checksum"]
    assert [label for _, label in ShardSet(stored / "set")] == expected(stored)["labels"]


@FORMATS
def test_a_model_gives_what_it_gave(stored, tmp_path):
    shards = ShardSet(STORED / "set")
    with torch.no_grad():
        descriptors = load_model(stored / "run")(torch.from_numpy(np.stack([pixels for pixels, _ in shards])))
    np.testing.assert_allclose(descriptors.sum(1), expected(stored)["descriptor_sums"], rtol=1e-3)
    output = cli("evaluate", stored / "run", "--data", STORED / "set", "--out", tmp_path, "--no-calibrate")
    assert ("kept no record of its photos" if stored == STORED else "test photos were in the training set") in output


@FORMATS
def test_a_checkpoint_goes_on_to_the_weights_that_it_went_on_to(stored, tmp_path):
    shutil.copytree(stored / "run", tmp_path / "run")
    train(STORED / "set", tmp_path / "run", TrainOptions(net="tiny:net", batch_size=4, max_steps=4, device="cpu"))
    header, state = read_checkpoint(tmp_path / "run")
    bias = state["tensors"]["model.head.classes.bias"]
    np.testing.assert_allclose(bias, expected(stored)["bias_at_step_4"], rtol=1e-2)
    assert (header.format_version, header.card.format_version) == (2, 3) and header.card.photos


@pytest.mark.parametrize("name", ["set/manifest.json", "run/model.safetensors", "run/checkpoint.pt"])
def test_a_newer_format_is_refused(tmp_path, name):
    def newer(text):
        return json.dumps(json.loads(text) | {"format_version": 99, "unheard_of": 1})

    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    path, command = tmp_path / name, ("embed", tmp_path / "run", tmp_path / "set", tmp_path / "out.parquet")
    if path.suffix == ".json":
        path.write_text(newer(path.read_text()))
    elif path.suffix == ".pt":
        stored = torch.load(path, weights_only=True)
        torch.save(stored | {"header": newer(stored["header"])}, path)
        command = ("train", "--data", tmp_path / "set", "--out", tmp_path / "run")
    else:
        with safetensors.safe_open(path, "pt") as file:
            metadata = {key: newer(text) for key, text in file.metadata().items()}
        path.write_bytes(safetensors.torch.save(safetensors.torch.load(path.read_bytes()), metadata))
    assert f"{path} has format version 99, and this ocularshards reads up to" in cli(*command, fails=True)
