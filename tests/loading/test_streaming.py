"""Reading a set from a URL while training on it."""

import json
import pickle
import re
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import count, islice

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from support import COMMAND, cli, embed, evaluate, metrics, run, started, torchrun, wait_for
from web_store import serving

from ocularshards import (
    EvaluateOptions,
    Loader,
    OcularshardsError,
    ShardSet,
    TrainOptions,
    info,
    prefetch,
    stream,
    train,
    verify,
)
from ocularshards.loading.batches import JpegBatches
from ocularshards.models.card import read_card
from ocularshards.shards import store
from ocularshards.training.records import read_checkpoint

OPTIONS = TrainOptions(net="tiny:wide_net", recipe="paper", batch_size=48, epochs=1)
ARGUMENTS = ("--net", OPTIONS.net, "--recipe", OPTIONS.recipe, "--batch-size", OPTIONS.batch_size)
RANGES = pytest.mark.parametrize("ranges", [True, False], ids=["ranges", "whole files"])


def an_epoch(data, **options):
    batches = JpegBatches(data, 48, **options)
    return [jpegs for jpegs, _ in islice(batches, len(batches))]


def weights(folder):
    return read_checkpoint(folder)[1]["tensors"]


def bytes_in(folder):
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_size if path.is_file() else 0
    return total


def tar_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.tar"))


@pytest.fixture(scope="module")
def local_run(many_shards, tmp_path_factory):
    train(many_shards, folder := tmp_path_factory.mktemp("local"), OPTIONS)
    return folder


@RANGES
def test_a_url_trains_at_once_to_the_weights_of_a_folder_and_fetches_the_set_once(
    many_shards, local_run, tmp_path, ranges
):
    options = replace(OPTIONS, cache=tmp_path / "cache")
    with serving(many_shards, ranges=ranges) as server:
        train(server.url, tmp_path / "run", replace(options, max_steps=1))
        assert server.shard_bytes < 0.5 * tar_bytes(many_shards)
        train(server.url, tmp_path / "run", options)
        assert server.shard_bytes <= 1.02 * tar_bytes(many_shards)
    torch.testing.assert_close(weights(tmp_path / "run"), weights(local_run), rtol=0, atol=0)
    assert metrics(tmp_path / "run")[-1]["val_loss"] == pytest.approx(metrics(local_run)[-1]["val_loss"])
    assert json.loads((local_run / "run.json").read_text())["setup"]["window"] == 12


@RANGES
@pytest.mark.slow
def test_the_cache_keeps_to_its_limit_and_the_window_shrinks_to_fit(many_shards, tmp_path, ranges):
    limit, sizes = 0.25 * tar_bytes(many_shards), []

    def watch(_):
        sizes.append(bytes_in(tmp_path / "cache"))

    options = replace(OPTIONS, cache=tmp_path / "cache", cache_limit=limit / 1e9, epochs=2)
    with serving(many_shards, ranges=ranges, fault=watch) as server:
        train(server.url, tmp_path / "run", options)
    assert limit / 2 < max(sizes) <= limit
    assert server.shard_bytes < 2 * 1.25 * tar_bytes(many_shards)
    assert 4 <= read_checkpoint(tmp_path / "run")[0].config.window < 12
    train(many_shards, tmp_path / "local", options)
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "local"), rtol=0, atol=0)


def test_too_small_a_cache_is_refused_with_the_least_that_would_do(many_shards, local_run, tmp_path):
    shutil.copytree(local_run, tmp_path / "begun")
    with serving(many_shards) as server:
        common = ("train", "--data", server.url, "--cache", tmp_path / "cache", *ARGUMENTS)
        least = {}
        for name, purpose in (("new", "to mix the crops well"), ("begun", "for the order that this run began with")):
            command = (*common, "--out", tmp_path / name, "--max-steps", 120, "--cache-limit")
            least[name] = float(re.search(f"{purpose}.*--cache-limit (\\S+),", cli(*command, 1e-4, fails=True))[1])
            cli(*command, 0.85 * least[name], fails=True)
            assert "is at step 120" in cli(*command, least[name])
    assert least["new"] < least["begun"]


def test_without_a_limit_the_cache_leaves_the_disk_room(many_shards, tmp_path, monkeypatch):
    disk, usage = tar_bytes(many_shards) // 2, shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=disk - bytes_in(tmp_path)))
    with serving(many_shards) as server:
        with pytest.raises(OcularshardsError, match=r"--cache-limit .* for a smaller window"):
            an_epoch(server.url, cache=tmp_path)
        assert an_epoch(server.url, cache=tmp_path, window=8) == an_epoch(many_shards, window=8)
    assert 0.5 * disk < bytes_in(tmp_path) < 0.81 * disk


@pytest.mark.parametrize(("nodes", "ranks_each"), [(2, 4), (3, 1), (4, 2)])
def test_each_node_fetches_its_share_once_for_all_its_ranks(many_shards, tmp_path, nodes, ranks_each):
    expected, ranks = an_epoch(many_shards), nodes * ranks_each
    for node in range(nodes):
        with serving(many_shards) as server, ThreadPoolExecutor(ranks_each) as threads:
            options = {"world_size": ranks, "cache": tmp_path / f"{node}"}
            own = range(node * ranks_each, (node + 1) * ranks_each)
            found = [threads.submit(an_epoch, server.url, rank=rank, **options) for rank in own]
            for rank, batches in zip(own, found, strict=True):
                assert batches.result() == [batch[48 * rank // ranks : 48 * (rank + 1) // ranks] for batch in expected]
        # With what it has fetched ahead for the next epoch.
        assert server.shard_bytes <= 1.5 * tar_bytes(many_shards) / nodes


@RANGES
@pytest.mark.parametrize("fault", ["stall", "drop", "garble", 503])
@pytest.mark.slow
def test_a_store_that_fails_now_and_then_costs_only_time(many_shards, tmp_path, monkeypatch, fault, ranges):
    monkeypatch.setattr(store, "STALL_SECONDS", 0.3)
    requests = count()

    def at_times(path):
        return fault if "manifest" not in path and next(requests) % 12 < 2 else None

    with serving(many_shards, ranges=ranges, fault=at_times) as server:
        assert an_epoch(server.url, cache=tmp_path) == an_epoch(many_shards)


def test_a_cache_that_has_rotted_or_been_emptied_is_filled_again(many_shards, tmp_path):
    with serving(many_shards) as server:
        expected = an_epoch(server.url, cache=tmp_path)
        for number, path in enumerate(sorted(tmp_path.glob("*/*"))):
            path.write_bytes([b"", bytes(path.stat().st_size), path.read_bytes()[:5000]][number % 3])
        batches = iter(JpegBatches(server.url, 48, cache=tmp_path))
        for step, jpegs in enumerate(expected):
            assert next(batches)[0] == jpegs
            if step == 30:
                shutil.rmtree(tmp_path, ignore_errors=True)


def test_a_shard_that_is_damaged_in_the_store_is_named(many_shards, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_LONGEST_PAUSE_SECONDS", 0)
    with serving(many_shards, fault=lambda path: "garble" if "shard-00005" in path else None) as server:
        with pytest.raises(OcularshardsError, match=r"/set/shard-00005.tar is damaged"):
            an_epoch(server.url, cache=tmp_path)
        assert cli("verify", server.url, fails=True).count("is damaged") == 2


def away_after(share, folder, fault):
    """The fault of a store that serves this share of the shards."""
    shards = count()
    return lambda path: fault if ".tar" in path and next(shards) > share * len(list(folder.glob("*.tar"))) else None


@pytest.mark.parametrize(("fault", "cause"), [(503, "the server answered 503"), ("stall", "no answer")])
def test_a_store_that_stays_away_ends_the_run_with_a_checkpoint(many_shards, local_run, tmp_path, fault, cause):
    options = replace(OPTIONS, cache=tmp_path / "cache", timeout=4)
    with (
        serving(many_shards, fault=away_after(0.6, many_shards, fault)) as server,
        pytest.raises(OcularshardsError, match=rf"shard-\d+.tar: {cause}. The run is saved at step [1-9]"),
    ):
        train(server.url, tmp_path / "run", options)
    train(many_shards, tmp_path / "run", OPTIONS)
    torch.testing.assert_close(weights(tmp_path / "run"), weights(local_run), rtol=0, atol=0)


@pytest.mark.slow
def test_ranks_that_lose_the_store_save_together_and_go_on_to_the_same_weights(many_shards, tmp_path):
    command = (*torchrun(2), "-m", "ocularshards", "train", *ARGUMENTS, "--epochs", 1)
    run(*command, "--data", many_shards, "--out", tmp_path / "unbroken")
    remote = ("--out", tmp_path / "run", "--cache", tmp_path / "cache", "--timeout", 10, "--data")
    with serving(many_shards, fault=away_after(0.7, many_shards, 503)) as server:
        assert re.search("503. The run is saved at step [1-9]", run(*command, *remote, server.url, fails=True))
    with serving(many_shards) as server:
        run(*command, *remote, server.url)
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "unbroken"), rtol=0, atol=0)
    assert metrics(tmp_path / "run")[-1]["val_crops"] == metrics(tmp_path / "unbroken")[-1]["val_crops"] > 0


@pytest.mark.slow
@RANGES
def test_two_nodes_train_and_validate_on_little_more_than_half_the_set_each(many_shards, tmp_path, ranges):
    with serving(many_shards, ranges=ranges) as first, serving(many_shards, ranges=ranges) as second:
        *launcher, _, _, _, _, _, port = torchrun(1)
        common = (*launcher, "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", port)
        options = (*ARGUMENTS, "--epochs", 1, "--out", tmp_path / "run")

        def node(number, server):
            own = ("--data", server.url, "--cache", tmp_path / f"cache{number}")
            return run(*common, "--node-rank", number, "-m", "ocularshards", "train", *options, *own)

        with ThreadPoolExecutor(2) as threads:
            list(threads.map(node, (0, 1), (first, second)))
    assert max(first.shard_bytes, second.shard_bytes) <= 1.25 * tar_bytes(many_shards) / 2


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_signal_while_the_store_hangs_leaves_a_cache_and_a_run_that_go_on(many_shards, local_run, tmp_path, number):
    options = (*ARGUMENTS, "--epochs", 1, "--cache", tmp_path / "cache")
    with (
        serving(many_shards, fault=away_after(0.6, many_shards, "stall")) as server,
        started(*COMMAND, "train", "--data", server.url, "--out", tmp_path / "run", *options) as process,
    ):
        wait_for(server.stalled.is_set, process)
        time.sleep(1)
        process.send_signal(number)
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        assert process.returncode == (-9 if number == signal.SIGKILL else 128 + number)
    with serving(many_shards) as server:
        train(server.url, tmp_path / "run", replace(OPTIONS, cache=tmp_path / "cache"))
        assert server.shard_bytes < 0.6 * tar_bytes(many_shards)
    torch.testing.assert_close(weights(tmp_path / "run"), weights(local_run), rtol=0, atol=0)


@RANGES
@pytest.mark.parametrize("limit", [None, 0.003])
@pytest.mark.slow
def test_a_url_serves_wherever_a_folder_does(many_shards, local_run, tmp_path, monkeypatch, ranges, limit):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    local, cache = ShardSet(many_shards), {"cache": tmp_path / "cache", "cache_limit": limit}
    with serving(many_shards, ranges=ranges) as server:
        url = f"{server.url}?token=SECRET"
        assert info(url) == info(many_shards) and not server.shard_bytes
        remote = pickle.loads(pickle.dumps(ShardSet(url, **cache)))
        assert remote.jpegs(rows := range(0, len(local), 311)) == local.jpegs(rows)
        embed(local_run, url, tmp_path / "remote.parquet", **cache)
        options = EvaluateOptions(resamples=0, max_pairs=1000, calibrate=False, **cache)
        if ranges and limit:
            assert verify(url) == local.manifest
            assert [label for _, label in stream(url)] == [label for _, label in stream(many_shards)]
            assert torch.equal(*(next(iter(Loader(each, 8, device="cpu", **cache)))[0] for each in (url, many_shards)))
            found, expected = (evaluate(local_run, each, tmp_path / "report", options) for each in (url, many_shards))
            assert found.results[0]["eer"] == expected.results[0]["eer"]
            assert "SECRET" not in cli("info", url) + cli("verify", url) + cli("preview", url, tmp_path / "sheet.png")
    embed(local_run, many_shards, tmp_path / "local.parquet")
    table = pq.read_table(tmp_path / "remote.parquet")
    assert table == pq.read_table(tmp_path / "local.parquet") and table["source"] == local.index("source")["source"]
    assert limit is None or bytes_in(tmp_path / "cache") <= limit * 1e9


@pytest.mark.slow
def test_a_dataloaders_workers_read_a_url(many_shards, tmp_path):
    with serving(many_shards) as server:
        remote = ShardSet(server.url, tmp_path)
        remote[0]
        crops, _ = next(iter(torch.utils.data.DataLoader(remote, 6, num_workers=2, timeout=60)))
    assert np.array_equal(crops, [ShardSet(many_shards)[row][0] for row in range(6)])


def test_training_does_not_wait_for_the_table_of_faces_and_a_later_start_makes_up_for_it(
    many_shards, local_run, tmp_path
):
    options = replace(OPTIONS, cache=tmp_path / "cache")
    with serving(many_shards, fault=lambda path: 403 if "faces" in path else None) as server:
        train(server.url, tmp_path / "run", replace(options, max_steps=2))
    assert read_card(tmp_path / "run").photos is None
    train(many_shards, tmp_path / "run", options)
    assert read_card(tmp_path / "run") == read_card(local_run)


def test_no_secret_of_any_of_several_urls_is_recorded(train_set, test_set, tmp_path):
    with serving(train_set) as first, serving(test_set) as second:
        urls = [f"{each.url}?token=SECRET" for each in (first, second)]
        train(urls, tmp_path / "run", TrainOptions(net="tiny:net", max_steps=1, cache=tmp_path / "cache"))
    assert not any(b"SECRET" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_verify_gives_up_on_a_store_and_not_on_each_of_its_files(many_shards, monkeypatch):
    monkeypatch.setattr(store, "PATIENCE_SECONDS", 0.2)
    asked = set()
    with serving(many_shards, fault=lambda path: None if "manifest" in path else asked.add(path) or 503) as server:
        assert cli("verify", server.url, fails=True).count("503") == 1
    assert len(asked) < 30


def test_prefetch_mends_its_copy_and_outlasts_a_garbled_manifest(test_set, tmp_path):
    requests = count()
    with serving(test_set, fault=lambda _: None if next(requests) else "garble") as server:
        (folder,) = prefetch([server.url], cache=tmp_path)
        (folder / "shard-00000.tar").write_bytes(bytes((folder / "shard-00000.tar").stat().st_size))
        prefetch([server.url], cache=tmp_path)
    assert verify(folder) == verify(test_set)
