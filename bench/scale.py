"""Time and memory at full size, with no baseline: python -m bench.scale

The inputs have the real numbers of rows, and next to no pixels. They take a few minutes and 3M inodes to make.
"""

import hashlib
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from bench import inputs
from bench.layouts import ms1m, ufpr
from ocularshards import BuildOptions, ShardSet, build
from ocularshards.inference.descriptors import write_descriptors
from ocularshards.models.card import RUN
from ocularshards.shards.format import FACES, INDEX, MANIFEST, File, read_manifest
from ocularshards.shards.write import Sample, shard_name, write_shard
from ocularshards.synthetic.vggface2 import names_for
from ocularshards.tables.text import constant

# The build is stopped where its plan is whole and its first task would start.
_PLAN = (
    "import sys, ocularshards.building.run as run\n"
    "run.Progress = lambda *_, **__: sys.exit()\n"
    "run.build(sys.argv[1], sys.argv[2], run.BuildOptions(check_landmarks=False, detect='never'))"
)
_ORDER = """
import sys
import numpy as np
from ocularshards.loading.order import Order
from ocularshards.shards.read import Groups
crops = int(sys.argv[1])
first_blocks = np.arange(0, crops // 256 + 32, 32)
blocks = np.random.default_rng(0).integers(first_blocks[-1], size=crops, dtype=np.int32)
order = Order(crops, 64 * 128, 0, Groups.of(blocks, first_blocks), 240)
for step in range(order.steps_per_epoch):
    order.crops(step, order.share(37, 64))
"""
_SHARD_CROPS = 8192
# In a small process of its own, because a child's peak memory starts at its parent's.
_MEASURE = """
import pathlib, re, resource, subprocess, sys, time
started, own = time.perf_counter(), 0
with subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL) as process:
    while process.poll() is None:
        found = re.search(r"RssAnon:\\s+(\\d+)", pathlib.Path(f"/proc/{process.pid}/status").read_text())
        own = max(own, int(found[1]) if found else 0)
        time.sleep(0.02)
seconds, used = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
print(f"{seconds:.1f} s, {used.ru_utime + used.ru_stime:.1f} s of CPU, {used.ru_maxrss / 1e6:.2f} GB,", end=" ")
print(f"of which {own / 1e6:.2f} GB cannot be shared")
sys.exit(process.returncode)
"""


def measured(*command: object, folder: Path | None = None) -> str:
    launch = [sys.executable, "-c", _MEASURE, sys.executable, *map(str, command)]
    done = subprocess.run(launch, stdout=subprocess.PIPE, text=True, cwd=folder, check=False)
    if done.returncode:
        raise click.ClickException(f"{command} failed.")
    return done.stdout.strip()


def vggface2(folder: Path) -> str:
    rng, lines = np.random.default_rng(0), (folder / inputs.TABLE)
    lines.parent.mkdir()
    with lines.open("w") as table:
        table.write("NAME_ID,P1X,P1Y,P2X,P2Y,P3X,P3Y,P4X,P4Y,P5X,P5Y\n")
        for identity in range(8631):
            first, *others = names = names_for([identity], 364)
            (folder / "train" / first).parent.mkdir(parents=True)
            (folder / f"train/{first}.jpg").touch()
            for name in others:
                os.link(f"{folder}/train/{first}.jpg", f"{folder}/train/{name}.jpg")
            points = rng.lognormal(0, 0.4, (364, 1)) * [100, 110, 141, 110, 120, 135, 104, 155, 138, 155]
            table.writelines(
                ('"%s"' + ",%.4f" * 10 + "\n") % (name, *row) for name, row in zip(names, points.tolist(), strict=True)
            )
    return measured("-c", _PLAN, folder, folder / "set")


def records(folder: Path) -> str:
    jpeg = ms1m.aligned_photos(1, 1)[0][0]
    # Only the header of a photo is read while planning.
    header = jpeg[: jpeg.index(b"\xff\xda") + 16]
    ms1m.write_records(folder, ([header] * (55 + (identity < 40_805)) for identity in range(93_431)))
    return measured("-c", _PLAN, folder, folder / "set")


def linked_set(folder: Path, crops: int) -> Path:
    """A set of 8,631 identities whose shards are all links to one."""
    build(inputs.synthetic_photos(folder / "photos", 10, 20, 90), folder / "small", BuildOptions())
    small, data, rng = ShardSet(folder / "small"), folder / "set", np.random.default_rng(0)
    jpegs = small.jpegs(np.arange(_SHARD_CROPS) % len(small))
    first, offsets = write_shard(
        data / shard_name(0), [Sample(f"{at}", jpeg, 0) for at, jpeg in enumerate(jpegs)], folder
    )
    names = [shard_name(number) for number in range(math.ceil(crops / _SHARD_CROPS))]
    for name in names[1:]:
        os.link(data / first.name, data / name)
    stored = pa.table({"offset": offsets, "size": np.array([len(jpeg) for jpeg in jpegs], np.int32)})
    stored = stored.append_column("checksum", pa.array(map(xxh3_64_intdigest, jpegs), pa.uint64()))
    writer = None
    for start in range(0, crops, 1 << 17):
        rows = np.arange(start, min(crops, start + (1 << 17)))
        labels = (rows // 2 * 2 * 8631 // crops).astype(np.int32)
        table = stored.take(rng.integers(_SHARD_CROPS, size=len(rows)))
        shards = pa.array(names).take(rng.integers(len(names), size=len(rows)))
        own = {"shard": shards, "identity": labels.astype(str), "label": labels, "face": (rows // 2).astype(np.int32)}
        for name, column in own.items():
            table = table.append_column(name, pa.array(column))
        writer = writer or pq.ParquetWriter(data / INDEX, table.schema, compression="zstd")
        writer.write_table(table)
    assert writer is not None
    writer.close()
    checksums = rng.integers(2**64, size=crops // 2, dtype=np.uint64)
    pq.write_table(pa.table({"status": constant("kept", len(checksums)), "photo_checksum": checksums}), data / FACES)
    manifest = replace(
        small.manifest,
        counts=replace(small.manifest.counts, crops=crops, classes=8631),
        # A cache knows a shard by its checksum, so each has another.
        shards=[replace(first, name=name, sha256=hashlib.sha256(name.encode()).hexdigest()) for name in names],
        tables=_recorded_tables(data),
    )
    (data / MANIFEST).write_bytes(manifest.as_json())
    return data


def first_step(folder: Path, crops: int) -> str:
    """From a URL, with an empty cache. The command ends with its first checkpoint."""
    options = ("--net", "squeezenet", "--batch-size", 48, "--max-steps", 1, "--cache", folder / "cache")
    data, run = linked_set(folder, crops).as_uri(), folder / "run"
    started = time.time()
    figures = measured("-m", "ocularshards", "train", "--data", data, "--out", run, "--recipe", "paper", *options)
    # That file is written just before the first step.
    return f"training after {(run / RUN).stat().st_mtime - started:.1f} s; in all {figures}"


def order_alone(folder: Path) -> str:
    """One of 64 ranks on 8 nodes, through a whole epoch of 100M crops."""
    return measured("-c", _ORDER, 100_000_000)


def million_gallery(folder: Path) -> str:
    """The whole command: 1,000 probes against a million enrolled faces, with descriptors of 512 values."""
    enrolled, data = 1_000_000, linked_set(folder, 20_000)
    labels = np.append(np.arange(enrolled), np.arange(1000)).astype(np.int32)
    rows = np.arange(len(labels), dtype=np.int32)
    sources = pa.array(f"n{label:07d}/{row:07d}" for row, label in enumerate(labels.tolist()))
    index = pa.table({"source": sources, "side": pa.repeat("face", len(rows)), "label": labels, "face": rows})
    pq.write_table(index, data / INDEX)
    pq.write_table(pa.table({"status": constant("kept", len(rows)), "photo_checksum": rows.astype("u8")}), data / FACES)
    manifest = read_manifest(data)
    manifest = replace(
        manifest,
        options=replace(manifest.options, crop="aligned"),
        counts=replace(manifest.counts, crops=len(rows), classes=enrolled),
        shards=[],
        tables=_recorded_tables(data),
    )
    (data / MANIFEST).write_bytes(manifest.as_json())
    parts = (index.select(["source", "side"]).slice(start, 8192) for start in range(0, len(rows), 8192))
    rng = np.random.default_rng(0)
    write_descriptors(
        folder / "d.parquet", ((part, rng.standard_normal((len(part), 512), np.float32)) for part in parts)
    )
    options = ("--data", data, "--out", folder / "out", "--protocol", "identification")
    return measured("-m", "ocularshards", "evaluate", folder / "d.parquet", *options)


def _recorded_tables(data: Path) -> list[File]:
    return [File.of(data / name) for name in (INDEX, FACES)]


def all_of_ufpr(folder: Path) -> str:
    """The whole command on descriptors of 2,048 values: three folds, three countings, both metrics, with intervals."""
    ufpr.write_lists(inputs.ufpr_eyes(folder / "ufpr", 1122), 1122)
    measured("-m", "ocularshards", "build", folder / "ufpr", folder / "set", "--size", 33)
    keys, rng = ShardSet(folder / "set").index("source", "side"), np.random.default_rng(0)
    parts = (keys.slice(start, 1024) for start in range(0, len(keys), 1024))
    write_descriptors(folder / "d.parquet", ((part, rng.random((len(part), 2048), np.float32)) for part in parts))
    return measured(
        "-m", "ocularshards", "evaluate", folder / "d.parquet", "--data", folder / "set", "--out", folder / "out"
    )


CASES: dict[str, Callable[[Path], str]] = {
    "plan-vggface2": vggface2,
    "plan-ms1m": records,
    "evaluate-ufpr": all_of_ufpr,
    "identify-1M": million_gallery,
    "train-20k": lambda folder: first_step(folder, 20_000),
    "train-1.9M": lambda folder: first_step(folder, 1_907_572),
    "train-19M": lambda folder: first_step(folder, 19_075_720),
    "train-100M": lambda folder: first_step(folder, 100_000_000),
    "order-100M": order_alone,
}


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice(list(CASES)))
def main(cases: tuple[str, ...]) -> None:
    for case in cases or CASES:
        with tempfile.TemporaryDirectory() as folder:
            click.echo(f"{case}: {CASES[case](Path(folder))}")


if __name__ == "__main__":
    main()
