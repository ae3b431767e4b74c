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

STORED = Path(__file__).parent / "formats" / "1"


def test_the_set_and_the_model_of_format_1_give_what_they_gave():
    shards, expected = ShardSet(STORED / "set"), json.loads((STORED / "expected.json").read_text())
    assert verify(STORED / "set").checksum == expected["checksum"]
    assert shards.labels.tolist() == expected["labels"]
    with torch.no_grad():
        descriptors = load_model(STORED / "run")(torch.from_numpy(np.stack([pixels for pixels, _ in shards])))
    np.testing.assert_allclose(descriptors.sum(1), expected["descriptor_sums"], rtol=1e-3)


def test_the_checkpoint_of_format_1_goes_on_to_the_weights_that_it_went_on_to(tmp_path):
    shutil.copytree(STORED / "run", tmp_path / "run")
    train(STORED / "set", tmp_path / "run", TrainOptions(net="tiny:net", batch_size=4, max_steps=4, device="cpu"))
    state = torch.load(tmp_path / "run/checkpoint.pt", weights_only=True)["state"]["tensors"]
    expected = json.loads((STORED / "expected.json").read_text())["bias_at_step_4"]
    np.testing.assert_allclose(state["model.head.classes.bias"], expected, rtol=1e-2)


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
