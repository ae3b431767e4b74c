import shutil
from unittest import mock

import msgspec
import numpy as np
import pytest
import torch
from nvidia.dali import Pipeline

from ocularshards import Augmentation, BuildOptions, Loader, OcularshardsError, ShardSet, build
from ocularshards.loading import loader as pipeline
from ocularshards.loading.augmentation import DRAWS
from ocularshards.loading.loader import SequentialLoader
from ocularshards.shards.format import Geometry
from ocularshards.shards.shardset import SetUnion

EVERYTHING = Augmentation(10, 0.1, 0.1, 0.3, 0.3, 0.3, 10, 0.2, 0.5, 0.5, 0.5, 0.5, random_crop=True)


def pixels(images):
    return images.permute(0, 2, 3, 1).numpy() * 128 + 127.5


@pytest.mark.parametrize("crop", ["eyes", "face"])
def test_the_loader_gives_the_pixels_that_evaluation_decodes(photos, tmp_path, crop):
    build(photos, tmp_path / "set", BuildOptions(split="test", crop=crop, workers=1))
    shards = ShardSet(tmp_path / "set")
    batches = list(loader := Loader(shards, 32, device="cpu"))
    assert len(batches) == len(loader) == loader.step == len(shards) // 32
    for step, (images, labels) in enumerate(batches):
        expected, expected_labels = zip(*(shards[row] for row in loader.order.crops(step, range(32))), strict=True)
        assert images.is_contiguous(memory_format=torch.channels_last)
        assert labels.tolist() == list(expected_labels)
        assert np.abs(pixels(images) - np.stack(expected)).mean() < 0.1


def test_a_loader_goes_on_exactly_on_other_ranks_with_the_same_augmentation(test_set):
    unbroken = Loader(test_set, 20, augmentation=EVERYTHING, seed=3, device="cpu")
    batches = [images for _ in range(2) for images, _ in unbroken]
    step = len(unbroken) + 2
    ranks = [
        Loader(test_set, 20, augmentation=EVERYTHING, seed=3, step=step, rank=rank, world_size=3, device="cpu")
        for rank in range(3)
    ]
    resumed = [torch.cat([images for images, _ in parts]) for parts in zip(*ranks, strict=True)]
    assert torch.equal(torch.cat(resumed), torch.cat(batches[step:]))


@pytest.mark.parametrize("name", [name for name in Augmentation.__struct_fields__ if name != "random_crop"])
def test_each_augmentation_changes_crops_and_next_to_none_of_it_changes_nothing(test_set, name):
    def change(amount):
        plain, varied = (
            next(iter(Loader(test_set, 24, augmentation=each, device="cpu")))[0]
            for each in (None, Augmentation(**{name: amount}))
        )
        return np.abs(pixels(plain) - pixels(varied)).mean()

    assert change(msgspec.structs.asdict(EVERYTHING)[name]) > 0.3
    assert change(1e-6) < 0.05


def test_plain_crops_are_normalised_to_the_bit_as_varied_ones_are(test_set):
    plain, mirrored = (Loader(test_set, 24, augmentation=each, device="cpu") for each in (None, Augmentation(flip=1)))
    assert torch.equal(next(iter(plain))[0], next(iter(mirrored))[0].flip(3))


def test_turning_and_scaling_keep_the_eye_in_place():
    draws = np.random.default_rng(0).random((50, DRAWS))
    matrices = Augmentation(turn=30, scale=0.3).arguments(draws, 113)["matrix"]
    np.testing.assert_allclose(matrices @ [56.5, 56.5, 1], 56.5, atol=1e-4)


def test_a_sweep_gives_each_crop_exactly_once_every_time(test_set):
    shards, rows = ShardSet(test_set), np.arange(3, 40)
    sweep = SequentialLoader(SetUnion([shards]), rows, rows, 16, torch.device("cpu"), "cpu")
    for _ in range(3):
        images, labels = map(torch.cat, zip(*sweep, strict=True))
        assert sorted(labels.tolist()) == rows.tolist()
        stored = np.array([shards[row][0] for row in labels.tolist()])
        assert np.abs(images.permute(0, 2, 3, 1).numpy() * 128 + 127.5 - stored).mean() < 0.1


@pytest.mark.parametrize("decoder", ["hybrid", "hardware", "cpu"])
def test_the_gpus_graph_has_the_cpus_operators_on_the_gpu(decoder):
    def operators(decoder):
        names = list(EVERYTHING.arguments(np.zeros((1, DRAWS)), 113))
        with mock.patch.object(Pipeline, "set_outputs", autospec=True, side_effect=Pipeline.set_outputs) as outputs:
            graph = pipeline.define(iter([]), names, Geometry("face", 113, 113), 8, 1, decoder, None)
        node, labels = outputs.call_args.args[1:]
        assert graph.serialize() and node.device == labels.device == ("gpu" if decoder else "cpu")
        chain = []
        while node.source.inputs:
            chain.append((type(node.source._op).__name__, node.source._op.device))
            node = node.source.inputs[0]
        return [(name, device) for name, device in reversed(chain) if name != "Copy"]

    plain, found = operators(None), operators(decoder)
    assert [name for name, _ in found] == [name for name, _ in plain]
    assert [device for _, device in found] == ["cpu" if decoder == "cpu" else "mixed"] + ["gpu"] * 8


def test_a_rotten_shard_is_named_before_it_reaches_dali(test_set, tmp_path):
    shutil.copytree(test_set, tmp_path / "set")
    with (tmp_path / "set/shard-00000.tar").open("r+b") as file:
        file.seek(512)
        file.write(bytes(20_000))
    with pytest.raises(OcularshardsError, match=r"shard-00000.tar is damaged"):
        list(Loader(tmp_path / "set", 8, device="cpu"))
