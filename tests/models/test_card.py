"""Files that are given as a model."""

import shutil
from functools import partial

import pytest
import safetensors.torch
import tiny
import torch
from support import face_model, load_model

from ocularshards import OcularshardsError, TrainOptions, train
from ocularshards.inference.describer import card_of

WEIGHTS = {"weight": torch.ones(3)}


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (partial(torch.save, WEIGHTS), "weights that PyTorch or pickle saved"),
        (partial(torch.save, WEIGHTS, _use_new_zipfile_serialization=False), "weights that PyTorch or pickle saved"),
        (partial(safetensors.torch.save_file, WEIGHTS), "not written by ocularshards.* --net module:function"),
        (lambda path: path.write_bytes(safetensors.torch.save(WEIGHTS)[:-4]), "cut off"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda path: path.write_text("\n<!DOCTYPE html>"), "a web page"),
        (lambda path: path.touch(), "is empty"),
    ],
)
@pytest.mark.parametrize("name", ["backbone.pth", "model.safetensors", "model.onnx"])
def test_a_file_that_is_no_model_of_ours_is_named_by_its_content(tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(OcularshardsError, match=f"{name} .*{message}"):
        card_of(tmp_path / name)


def test_a_model_opens_under_any_name(model, tmp_path):
    face_model(tmp_path / "face.onnx", [1, 3, 112, 112]).rename(tmp_path / "download")
    assert card_of(tmp_path / "download").net == "onnx"
    assert card_of(shutil.copy(model / "model.safetensors", tmp_path / "run.onnx")).net == "tiny:net"


def test_the_advice_on_foreign_weights_starts_a_run_from_them(train_set, tmp_path, monkeypatch):
    torch.save(weights := tiny.net().state_dict(), path := tmp_path / "backbone.pth")
    with pytest.raises(OcularshardsError, match="--net module:function without --init"):
        train(train_set, tmp_path / "run", TrainOptions(net="tiny:net", init=path))
    (tmp_path / "with_weights.py").write_text(
        f"import tiny, torch\ndef net():\n    made = tiny.net()\n    made.load_state_dict(torch.load({str(path)!r}))\n"
        "    return made\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    train(train_set, tmp_path / "run", TrainOptions(net="with_weights:net", max_steps=0, batch_size=8))
    torch.testing.assert_close(load_model(tmp_path / "run").backbone.state_dict(), weights)
