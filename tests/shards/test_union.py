"""Several sets in one run."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import cli, config_of, evaluate, load_model

from bench.layouts import ufpr
from ocularshards import BuildOptions, Loader, OcularshardsError, ShardSet, TrainOptions, build, train
from ocularshards.shards.shardset import SetUnion
from ocularshards.training.data import split

pytestmark = pytest.mark.usefixtures("without_workers")
TINY = TrainOptions(net="tiny:net", recipe="paper", batch_size=16, max_steps=3)


@pytest.fixture(scope="module")
def sets(photos, tmp_path_factory):
    """The training people again with a stricter filter: under their own name, and under another."""
    folder = tmp_path_factory.mktemp("union")
    build(photos, folder / "same", BuildOptions(min_eye_distance=75, workers=1))
    build(photos, folder / "other", BuildOptions(min_eye_distance=70, name="ms1m", workers=1))
    return folder


def test_identities_are_kept_apart_unless_the_sets_share_a_name(train_set, sets):
    parts = [ShardSet(path) for path in (sets / "same", sets / "other", train_set)]
    union = SetUnion(parts)
    assert len(union.identities) == len(parts[1].identities) + 24
    expected = [(each.manifest.people, name) for each in parts for name in each.column("identity")]
    assert [union.identities[label] for label in union.labels] == expected
    loader = Loader(parts, 16, device="cpu")
    images, labels = next(iter(loader))
    rows = loader.order.crops(0, range(16))
    stored = [pixels for each in parts for pixels, _ in each]
    assert np.abs(images.permute(0, 2, 3, 1).numpy() * 128 + 127.5 - np.array(stored)[rows]).mean() < 0.1
    assert labels.tolist() == union.labels[rows].tolist()


def test_a_run_on_two_sets_knows_the_people_of_both_in_whichever_order_they_are_named(train_set, sets, tmp_path):
    train([train_set, sets / "other"], tmp_path / "whole", TINY)
    train([sets / "other", train_set], tmp_path / "pieces", replace(TINY, max_steps=1))
    options = ("--net", "tiny:net", "--max-steps", 3, "--out", tmp_path / "pieces")
    cli("train", "--data", train_set, "--data", sets / "other", *options)
    assert "data_checksum was" in cli("train", "--data", train_set, *options, fails=True)
    whole, pieces = (load_model(tmp_path / name) for name in ("whole", "pieces"))
    torch.testing.assert_close(pieces.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert whole.card.seen.keys() == {"drawn ms1m", "drawn vggface2"}
    notes = " ".join(evaluate(tmp_path / "whole", sets / "other", tmp_path / "report").notes)
    assert "test identities, such as" in notes and "test photos were in the training set" in notes
    # A later run on one of them keeps that one's rows of the head.
    train(train_set, tmp_path / "later", replace(TINY, init=tmp_path / "whole", max_steps=0))
    assert torch.equal(load_model(tmp_path / "later").head.classes.weight, whole.head.classes.weight[-24:])


def test_each_set_keeps_its_own_folds_and_least_faces(train_set, sets, tmp_path):
    ufpr.write_eyes(tmp_path / "ufpr", 3, 113)
    ufpr.write_lists(tmp_path / "ufpr", 3)
    build(tmp_path / "ufpr", tmp_path / "eyes", BuildOptions(workers=1))
    union = SetUnion.of([tmp_path / "eyes", sets / "other", train_set])
    parts = split(union, config_of(replace(TINY, fold=1, set=["ms1m_min_faces=99"]), union))
    assert [name for people, name in parts.identities if people != "drawn vggface2"] == ["C0002", "C0003"]
    assert [np.count_nonzero(part.rows < 90) for part in (parts.train, parts.validation)] == [40, 20]
    assert len(parts.validation.rows) - 20 == len(ShardSet(train_set)) // 100 * 2


def test_sets_that_cannot_train_together_are_refused(train_set, many_shards, tmp_path):
    with pytest.raises(OcularshardsError, match=r"must be cut alike.*--size"):
        train([train_set, many_shards], tmp_path, TINY)
    with pytest.raises(OcularshardsError, match="are the same set"):
        train([train_set, train_set], tmp_path, TINY)
