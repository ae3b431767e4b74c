"""What the benchmarks run on: the user's own photos and set, or drawn ones."""

import shutil
from itertools import count, islice
from pathlib import Path

from bench.timing import Settings
from ocularshards import BuildOptions, ShardSet, build
from ocularshards.drawing.vggface2 import draw_split, names_for

TABLE = Path("bb_landmark/loose_landmark_train.csv")


def drawn_photos(folder: Path, identities: int, photos: int, eye_distance: float) -> Path:
    if not (folder / TABLE).exists():
        draw_split(folder, "train", names_for(range(identities), photos), eye_distance=eye_distance)
    return folder


def repeated(source: Path, folder: Path, total: int) -> Path:
    """A VGGFace2 folder of `total` photos: copies of those of `source` under new identities, or its first ones."""
    header, *rows = islice((source / TABLE).read_text().splitlines(), total + 1)
    identities: dict[tuple[int, str], str] = {}
    lines = [header]
    for turn, row in islice(((turn, row) for turn in count() for row in rows), total):
        name, _, numbers = row.partition(",")
        identity, _, photo = name.strip('"').partition("/")
        renamed = identities.setdefault((turn, identity), f"n{len(identities):06d}")
        (folder / "train" / renamed).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / "train" / identity / f"{photo}.jpg", folder / "train" / renamed / f"{photo}.jpg")
        lines.append(f'"{renamed}/{photo}",{numbers}')
    (folder / TABLE).parent.mkdir()
    (folder / TABLE).write_text("\n".join(lines) + "\n")
    return folder


def shard_set(settings: Settings) -> ShardSet:
    folder = settings.data or settings.scratch / "set"
    if not folder.exists() and settings.data is None:
        build(drawn_photos(settings.scratch / "set-photos", 256, 24, 75), folder, BuildOptions())
    return ShardSet(folder)
