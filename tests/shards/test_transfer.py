"""Pushed copies: making one, and reading it as the set itself."""

import json
import shutil
import subprocess
from dataclasses import replace
from itertools import count, islice

import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from support import cli, contents, metrics
from web_store import serving

from ocularshards import OcularshardsError, ShardSet, TrainOptions, info, prefetch, push, stream, train, verify
from ocularshards.base.records import decode
from ocularshards.loading.batches import JpegBatches
from ocularshards.shards import read, remote, store
from ocularshards.shards.format import Manifest
from ocularshards.training.records import read_checkpoint

RANGES = pytest.mark.parametrize("ranges", [True, False], ids=["ranges", "whole files"])


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch, tmp_path):
    """Several blocks to a shard, and a cache of the test's own."""
    monkeypatch.setattr(read, "BLOCK_CROPS", 16)
    monkeypatch.setenv("TMPDIR", str(tmp_path))


@pytest.fixture
def pushed(train_set, tmp_path):
    push(train_set, tmp_path / "pushed")
    return tmp_path / "pushed"


def an_epoch(data, **options):
    batches = JpegBatches(data, 24, window=4, **options)
    return [(jpegs, labels.tolist()) for jpegs, labels in islice(batches, len(batches))]


def size_of(folder, pattern):
    return sum(path.stat().st_size for path in folder.glob(pattern))


def test_stock_zstd_restores_the_tars_and_with_them_a_plain_set(train_set, pushed):
    if not shutil.which("zstd"):
        pytest.skip("needs the program zstd")
    assert size_of(pushed, "*.zst") < 0.7 * size_of(train_set, "*.tar")
    subprocess.run(["zstd", "-q", "-d", "--rm", *pushed.glob("*.zst")], check=True)
    restored, built = contents(pushed), contents(train_set)
    assert restored.keys() == built.keys() and sum(restored[name] != built[name] for name in built) == 1
    assert verify(pushed) == verify(train_set) and not ShardSet(pushed).store.is_remote


def test_each_block_is_one_frame_and_earlier_versions_refuse_the_copy(train_set, pushed):
    frames = json.loads((pushed / "manifest.json").read_text())["frames"]
    for _, shard, blocks in ShardSet(train_set).layout.shards():
        data = (pushed / f"{shard.name}.zst").read_bytes()
        starts = frames[shard.name]["compressed"][:-1]
        assert [data[start : start + 4] for start in starts] == [b"\x28\xb5\x2f\xfd"] * len(blocks)
    with pytest.raises(OcularshardsError, match=r"format version 3.*Upgrade"):
        decode((pushed / "manifest.json").read_bytes(), Manifest, 2, pushed)


@pytest.mark.parametrize("ranges", [True, False, None], ids=["ranges", "whole files", "folder"])
def test_a_pushed_copy_reads_as_the_set(train_set, pushed, tmp_path, monkeypatch, ranges):
    monkeypatch.setattr(remote, "CHUNK_BYTES", 200_000)
    rows, local = range(0, 400, 37), ShardSet(train_set)
    with serving(pushed, ranges=ranges) as server:
        data = pushed if ranges is None else server.url
        assert an_epoch(data) == an_epoch(train_set)
        assert ranges is None or 0 < server.shard_bytes <= 1.1 * size_of(pushed, "*.zst")
        assert info(data) == info(train_set) and verify(data) == local.manifest
        for limit in (None, 1e-3):
            assert ShardSet(data, tmp_path / f"{limit}", limit).jpegs(rows) == local.jpegs(rows)
        assert [label for _, label in stream(data)] == [label for _, label in stream(train_set)]


def test_prefetch_and_a_second_push_give_the_same_files(train_set, pushed, tmp_path):
    (folder,) = prefetch([pushed.as_uri()], cache=tmp_path / "cache")
    assert contents(folder) == contents(train_set)
    cli("push", pushed, (tmp_path / "again").as_uri())
    assert contents(tmp_path / "again") == contents(pushed)


@pytest.mark.slow
def test_a_run_has_the_same_weights_and_validation_fetches_little_through_a_small_cache(many_shards, tmp_path):
    push(many_shards, pushed := tmp_path / "pushed")
    limit = 0.25 * size_of(many_shards, "*.tar") / 1e9
    options = TrainOptions(net="tiny:wide_net", recipe="paper", batch_size=48, epochs=1, cache_limit=limit)
    train(many_shards, tmp_path / "local", options)
    with serving(pushed) as server:
        train(server.url, tmp_path / "run", replace(options, cache=tmp_path / "cache"))
    # With what is fetched ahead for the next epoch. Fetching the held-out faces again would add half the set.
    assert server.shard_bytes < 1.35 * size_of(pushed, "*.zst")
    runs = tmp_path / "run", tmp_path / "local"
    torch.testing.assert_close(*(read_checkpoint(run)[1]["tensors"] for run in runs), rtol=0, atol=0)
    assert len({metrics(run)[-1]["val_loss"] for run in runs}) == 1


@RANGES
@pytest.mark.parametrize("fault", ["stall", "drop", "garble", 503])
def test_faults_of_the_store_cost_only_time(train_set, pushed, monkeypatch, fault, ranges):
    monkeypatch.setattr(store, "STALL_SECONDS", 0.3)
    requests = count()
    with serving(pushed, ranges=ranges, fault=lambda _: fault if next(requests) % 6 == 3 else None) as server:
        assert an_epoch(server.url) == an_epoch(train_set)


def test_a_damaged_or_short_copy_is_named(pushed, monkeypatch):
    monkeypatch.setattr(store, "_LONGEST_PAUSE_SECONDS", 0)
    data = (pushed / "shard-00001.tar.zst").read_bytes()
    (pushed / "shard-00001.tar.zst").write_bytes(data[:5000] + bytes(100) + data[5100:])
    with pytest.raises(OcularshardsError, match=r"shard-00001.tar.zst is damaged"):
        an_epoch(pushed)
    (pushed / "shard-00002.tar.zst").write_bytes(b"short")
    output = cli("verify", pushed, fails=True)
    assert "00001.tar.zst is damaged" in output and "00002.tar.zst: it is not as long" in output


@pytest.mark.parametrize("failing", ["shard-00002.tar.zst", "manifest.json"])
def test_an_interrupted_push_holds_its_place_and_goes_on(train_set, test_set, pushed, tmp_path, monkeypatch, failing):
    monkeypatch.setattr("ocularshards.shards.transfer._UPLOADS", 1)
    target, written, usual = tmp_path / "target", [], LocalFileSystem.pipe_file

    def pipe_file(self, path, data):
        written.append(path.rpartition("/")[2])
        if path.endswith(failing) and written.count(failing) == 1:
            usual(self, path, data[:100])
            raise PermissionError
        usual(self, path, data)

    monkeypatch.setattr(LocalFileSystem, "pipe_file", pipe_file)
    assert f"Cannot write {target}/{failing}" in cli("push", train_set, target, fails=True)
    assert written.count("manifest.json") == (failing == "manifest.json")
    assert "an unfinished push of another set" in cli("push", test_set, target, fails=True)
    push(train_set, target)
    assert contents(target) == contents(pushed)
    assert written[-1] == "manifest.json" and written.count("shard-00001.tar.zst") == 1


def test_a_finished_push_is_left_alone_or_completed(train_set, pushed):
    before = contents(pushed)
    assert "holds this set already" in cli("push", train_set, pushed)
    (pushed / "shard-00001.tar.zst").unlink()
    push(train_set, pushed)
    assert contents(pushed) == before


def test_a_push_replaces_nothing_else(train_set, test_set, pushed, tmp_path):
    shutil.copytree(train_set, plain := tmp_path / "plain")
    (notes := tmp_path / "notes").mkdir()
    (notes / "index.parquet").write_text("mine")
    before = contents(tmp_path)
    assert "holds another set" in cli("push", test_set, pushed, fails=True)
    assert "holds this set uncompressed" in cli("push", train_set, plain, fails=True)
    assert "holds other files, such as index.parquet" in cli("push", train_set, notes, fails=True)
    assert "Cannot push to the web server" in cli("push", train_set, "http://127.0.0.1:1/set", fails=True)
    assert contents(tmp_path) == before


def test_a_damaged_set_is_not_pushed(train_set, tmp_path):
    shutil.copytree(train_set, copy := tmp_path / "set")
    (copy / "shard-00001.tar").write_bytes(bytes((copy / "shard-00001.tar").stat().st_size))
    assert "shard-00001.tar is damaged" in cli("push", copy, tmp_path / "target", fails=True)
    assert not (tmp_path / "target/manifest.json").exists()
