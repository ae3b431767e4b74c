"""What the benchmarks run on: the user's own photos and set, or synthetic ones."""

import math
import os
import shutil
import sys
import tarfile
from itertools import count, cycle, islice
from pathlib import Path
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray

from bench.layouts import ms1m, ufpr
from bench.timing import Settings
from ocularshards import BuildOptions, ShardSet, build
from ocularshards.cropping.geometry import box_around
from ocularshards.shards.write import Sample, write_shard
from ocularshards.synthetic.vggface2 import names_for, write_split

TABLE = Path("bb_landmark/loose_landmark_train.csv")


def synthetic_photos(folder: Path, identities: int, photos: int, eye_distance: float) -> Path:
    if not (folder / TABLE).exists():
        write_split(folder, "train", names_for(range(identities), photos), eye_distance=eye_distance)
    return folder


def repeated(source: Path, folder: Path, total: int, *, linked: bool = False, drift: float = 0) -> Path:
    """A VGGFace2 folder of `total` photos: copies of those of `source` under new identities, or its first ones.

    The landmarks of each copy lie `drift` pixels further on than those of the one before.
    """
    header, *rows = islice((source / TABLE).read_text().splitlines(), total + 1)
    identities: dict[tuple[int, str], str] = {}
    lines, copy = [header], os.link if linked else shutil.copyfile
    for turn, row in islice(((turn, row) for turn in count() for row in rows), total):
        name, _, numbers = row.partition(",")
        identity, _, photo = name.strip('"').partition("/")
        renamed = identities.setdefault((turn, identity), f"n{len(identities):06d}")
        (folder / "train" / renamed).mkdir(parents=True, exist_ok=True)
        copy(source / "train" / identity / f"{photo}.jpg", folder / "train" / renamed / f"{photo}.jpg")
        if drift:
            numbers = ",".join(f"{float(number) + turn * drift:.4f}" for number in numbers.split(","))
        lines.append(f'"{renamed}/{photo}",{numbers}')
    (folder / TABLE).parent.mkdir()
    (folder / TABLE).write_text("\n".join(lines) + "\n")
    return folder


def shard_set(settings: Settings) -> ShardSet:
    folder = settings.data or settings.scratch / "set"
    if not folder.exists() and settings.data is None:
        build(synthetic_photos(settings.scratch / "set-photos", 256, 24, 75), folder, BuildOptions())
    return ShardSet(folder)


def _full_shards(rows: NDArray[np.int64], shard_size: int, seed: int) -> list[NDArray[np.int64]]:
    """As a large set has them. A build gives a set of this size 64 small ones, so that many cores have work."""
    shuffled = np.random.default_rng(seed).permutation(rows)
    return [np.sort(part) for part in np.array_split(shuffled, math.ceil(len(rows) / shard_size))]


def large_set(settings: Settings) -> ShardSet:
    """For the readers. At the default --count it is 16 full shards, 131,072 crops, of --photos or synthetic ones."""
    folder = settings.data or settings.scratch / "large-set"
    if not folder.exists() and settings.data is None:
        faces = settings.count * 65_536 // 30_000
        few = settings.photos or synthetic_photos(settings.scratch / "large-set-drawn", min(50, faces // 20), 20, 75)
        # Equal crops in a block would flatter a pushed copy's compression.
        photos = repeated(few, settings.scratch / "large-set-photos", faces, linked=not settings.photos, drift=0.03)
        with patch("ocularshards.building.plan.assign_to_shards", _full_shards):
            build(photos, folder, BuildOptions(min_eye_distance=0, max_nose_offset=100))
    return ShardSet(folder)


def batch_size(shards: ShardSet) -> int:
    """For the readers. Even a tiny set has batches after its first."""
    return max(1, min(128, len(shards) // 4))


def described(shards: ShardSet) -> dict[str, float | str]:
    size = sum(shard.size for shard in shards.manifest.shards)
    return {"crops": len(shards), "shards": len(shards.paths), "MB": round(size / 1e6), "batch": batch_size(shards)}


def as_downloads(source: Path, folder: Path) -> Path:
    folder.mkdir()
    for name, part in (("vggface2_train", "train"), ("bb_landmark", "bb_landmark")):
        with tarfile.open(folder / f"{name}.tar.gz", "w:gz", compresslevel=1, format=tarfile.GNU_FORMAT) as tar:
            tar.add(source / part, part)
    return folder


def with_boxes(source: Path) -> Path:
    rows = [line.split(",") for line in (source / TABLE).read_text().splitlines()[1:]]
    boxes = [
        f"{name},{','.join(f'{value:.0f}' for value in box_around(list(map(float, cells))))}\n" for name, *cells in rows
    ]
    (source / "bb_landmark/loose_bb_train.csv").write_text("".join(["NAME_ID,X,Y,W,H\n", *boxes]))
    return source


def _albums(total: int) -> list[list[bytes]]:
    return list(islice(cycle(ms1m.aligned_photos(10, 50)), max(2, total // 50)))


def ms1m_records(folder: Path, total: int) -> Path:
    ms1m.write_records(folder, _albums(total))
    return folder


def ms1m_tars(folder: Path, total: int) -> Path:
    folder.mkdir()
    samples = [
        Sample(f"{label}_{at}", jpeg, label)
        for label, album in enumerate(_albums(total))
        for at, jpeg in enumerate(album)
    ]
    for start in range(0, len(samples), 1000):
        write_shard(folder / f"{start:07d}.tar", samples[start : start + 1000], folder)
    for index in folder.glob("*.idx"):
        index.unlink()
    return folder


def ufpr_eyes(folder: Path, subjects: int) -> Path:
    """The eyes of four synthetic subjects, under the names of many."""
    ufpr.write_eyes(folder, 4)
    for path in sorted((folder / "periocularCropped").iterdir()):
        for subject in range(int(path.name[1:5]) + 4, subjects + 1, 4):
            shutil.copyfile(path, path.with_name(f"C{subject:04d}{path.name[5:]}"))
    return folder


def drop_from_page_cache(folder: Path) -> None:
    for path in filter(Path.is_file, folder.iterdir()):
        with path.open("rb") as file:
            # Pages that are not yet written would stay.
            os.fsync(file.fileno())
            if sys.platform == "linux":
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
