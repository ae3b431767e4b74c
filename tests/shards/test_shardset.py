import io
import json
import os
import resource
import shutil
import subprocess
import tarfile

import numpy as np
import pytest
import webdataset
from nvidia.dali import Pipeline, fn
from PIL import Image
from support import COMMAND, cli, run
from torch.utils.data import DataLoader

from ocularshards import OcularshardsError, ShardSet, stream
from ocularshards.shards.statistics import overlap, sample_of


@pytest.fixture
def expected(train_set):
    shards = ShardSet(train_set)
    return dict(
        zip(
            shards.column("key"),
            zip(shards.jpegs(range(len(shards))), shards.labels.tolist(), strict=True),
            strict=True,
        )
    )


def test_stock_webdataset_reads_every_sample(train_set, expected):
    samples = webdataset.WebDataset([str(path) for path in sorted(train_set.glob("*.tar"))], shardshuffle=False)
    assert {sample["__key__"]: (sample["jpg"], int(sample["cls"])) for sample in samples} == expected


def test_dalis_stock_reader_reads_every_sample_through_our_index(train_set, expected):
    paths = ShardSet(train_set).paths
    with (pipeline := Pipeline(len(expected), 1, None)):
        indexes = [str(path.with_suffix(".idx")) for path in paths]
        pipeline.set_outputs(
            *fn.readers.webdataset(paths=list(map(str, paths)), index_paths=indexes, ext=["jpg", "cls"])
        )
    jpegs, labels = ([np.array(tensor).tobytes() for tensor in batch] for batch in pipeline.run())
    assert sorted(zip(jpegs, map(int, labels), strict=True)) == sorted(expected.values())


def test_shards_are_the_ustar_that_tarfile_writes_and_tar_lists(train_set):
    path = train_set / "shard-00000.tar"
    with tarfile.open(path) as tar:
        members = tar.getmembers()
    for member in members[:8]:
        plain = tarfile.TarInfo(member.name)
        plain.size = member.size
        ours = path.read_bytes()[member.offset : member.offset + 512]
        # Device numbers, and with them the checksum, are written differently by different Pythons.
        theirs = plain.tobuf(tarfile.USTAR_FORMAT)
        assert (ours[:148], ours[156:329]) == (theirs[:148], theirs[156:329])
    listed = subprocess.run(["tar", "-tf", path], capture_output=True, text=True, check=True)
    assert (listed.stdout.split(), listed.stderr) == ([member.name for member in members], "")


def test_a_shard_is_mixed_and_the_index_points_into_it(train_set):
    rows = ShardSet(train_set).index().to_pylist()
    first = sorted((row for row in rows if row["shard"] == "shard-00000.tar"), key=lambda row: row["offset"])
    assert len({row["identity"] for row in first[:32]}) >= 14
    data = (train_set / first[0]["shard"]).read_bytes()
    assert {Image.open(io.BytesIO(data[row["offset"] :][: row["size"]])).size for row in first} == {(113, 113)}
    assert {row["label"] for row in rows} == set(range(24))


@pytest.mark.slow
def test_a_set_works_in_a_dataloader_with_spawned_workers(test_set):
    shards = ShardSet(test_set)
    batches = list(DataLoader(shards, 50, num_workers=1, multiprocessing_context="spawn"))
    assert np.concatenate([labels for _, labels in batches]).tolist() == shards.labels.tolist()
    np.testing.assert_array_equal(batches[-1][0][-1], shards[-1][0])
    assert len(list(shards)) == len(shards)


def test_the_stream_gives_each_crop_once_in_a_seeded_order(train_set, tmp_path):
    shutil.copytree(train_set, odd := tmp_path / "a {1..2} b#$HOME")
    shards = ShardSet(odd)

    def seen(samples):
        return [(int(pixels.sum()), int(label)) for pixels, label in samples]

    first, again, other = (seen(stream(odd, shuffle=100, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other
    assert sorted(first) == sorted(seen(shards)) == sorted(seen(DataLoader(stream(odd), None, num_workers=2)))


def test_damage_is_found_and_the_shard_is_named(train_set, tmp_path):
    shutil.copytree(train_set, copy := tmp_path / "set")
    assert "are as they were built" in cli("verify", copy)
    data = bytearray((copy / "shard-00001.tar").read_bytes())
    data[900] ^= 1
    (copy / "shard-00001.tar").write_bytes(data)
    for reader in (ShardSet, stream):
        with pytest.raises(OcularshardsError, match=r"shard-00001.tar is damaged"):
            list(reader(copy))
    (copy / "shard-00002.tar").write_bytes(data[:999])
    (copy / "faces.parquet").unlink()
    output = cli("verify", copy, fails=True)
    assert all(
        part in output for part in ("00001.tar is damaged", "00002.tar has 999 bytes", "faces.parquet is missing")
    )


def test_info_and_preview(train_set, tmp_path):
    facts = json.loads(cli("info", train_set, "--json"))
    assert (facts["crops"], facts["identities"], facts["drawn"]) == (2 * facts["faces"], 24, True)
    assert facts["faces"] + sum(facts["rejected"].values()) == 24 * 14
    assert set(facts["rejected"]) == {"too_small", "turned_away"}
    cli("preview", train_set, tmp_path / "sheet.png")
    mean = np.asarray(Image.open(tmp_path / "sheet.png").convert("L"))[:228, :228]
    assert mean[104:110, 104:110].mean() < 0.7 * mean[190:200, 100:130].mean()
    for command in (("info", tmp_path), ("verify", tmp_path), ("preview", tmp_path, tmp_path / "a.png")):
        assert f"{tmp_path} is not a shard set" in cli(*command, fails=True)


def test_a_shard_that_is_cut_while_it_is_read_is_named(train_set, tmp_path):
    shutil.copytree(train_set, copy := tmp_path / "set")
    shards = ShardSet(copy)
    shards.jpegs(range(len(shards)))
    os.truncate(copy / "shard-00001.tar", 1000)
    with pytest.raises(OcularshardsError, match=r"shard-00001.tar has 1,000 bytes"):
        shards.jpegs(range(len(shards)))


@pytest.mark.slow
def test_a_set_may_have_more_shards_than_a_process_may_open_files(photos, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (160, 160))

    run(*COMMAND, "build", photos, tmp_path / "set", "--shard-size", 1, preexec_fn=limit)
    assert len(ShardSet(tmp_path / "set").paths) > 200
    options = ("--net", "tiny:net", "--epochs", 1, "--eval-data", tmp_path / "set", "--device", "cpu")
    run(*COMMAND, "train", "--data", tmp_path / "set", "--out", tmp_path / "run", *options, preexec_fn=limit)


@pytest.mark.slow
def test_a_sample_of_photos_stays_small_and_counts_or_estimates_what_is_shared():
    checksums = np.random.default_rng(0).integers(2**64, size=5_100_000, dtype=np.uint64)
    trained, others = checksums[:5_000_000], checksums[5_000_000:]
    small = sample_of(trained[:500], sample_of(trained[400:900]))
    assert overlap(small, np.append(trained[890:1000], others)) == (10, True)
    large = sample_of(np.repeat(trained, 2))
    assert len(large) == 2**20 and large == sample_of(trained[:2_000_000], sample_of(trained[2_000_000:]))
    assert overlap(large, others).photos == 0
    assert overlap(large, np.append(trained[:10_000], others)) == (pytest.approx(10_000, rel=0.2), False)
