"""How often strangers pass, in spoilt photos and in searches: python -m bench.decisions MODEL PHOTOS

MODEL must have been evaluated, on other people. PHOTOS has a folder for each person.
"""

import io
import logging
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import combinations, islice
from pathlib import Path

import click
import cv2
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter

from ocularshards import BuildOptions, Gallery, LandmarkOptions, Matcher, ShardSet, UnusablePhoto, build
from ocularshards.cropping.geometry import LANDMARKS
from ocularshards.inference.descriptors import IDENTITY, write_descriptors
from ocularshards.inference.matcher import Template

Points = NDArray[np.float64]
# It takes a photo, its eyes and the distance between those.
Spoil = Callable[[Image.Image, Points, float], Image.Image]


def painted(colour: tuple[int, ...], width: float, height: float, eyes: slice = slice(2)) -> Spoil:
    def spoil(photo: Image.Image, points: Points, apart: float) -> Image.Image:
        photo, half = photo.copy(), apart * np.array([width, height]) / 2
        for centre in points[eyes]:
            ImageDraw.Draw(photo, "RGBA").ellipse([*(centre - half), *(centre + half)], colour)
        return photo

    return spoil


def blurred(sigma: float, photo: Image.Image, points: Points, apart: float) -> Image.Image:
    return photo.filter(ImageFilter.GaussianBlur(sigma * apart))


def shaken(photo: Image.Image, points: Points, apart: float) -> Image.Image:
    steps = max(2, round(apart / 4))
    return Image.fromarray(cv2.filter2D(np.asarray(photo), -1, np.eye(steps) / steps))


def shrunk(pixels: int, photo: Image.Image, points: Points, apart: float) -> Image.Image:
    width, height = (max(1, round(side * pixels / apart)) for side in photo.size)
    return photo.resize((width, height), Image.Resampling.LANCZOS).resize(photo.size, Image.Resampling.BILINEAR)


def lit(gain: float, photo: Image.Image, points: Points, apart: float) -> Image.Image:
    return ImageEnhance.Brightness(photo).enhance(gain)


def compressed(photo: Image.Image, points: Points, apart: float) -> Image.Image:
    photo.save(stored := io.BytesIO(), "JPEG", quality=3)
    return Image.open(stored)


SPOILS: dict[str, Spoil] = {
    **{f"blurred by {sigma} eye distances": partial(blurred, sigma) for sigma in (0.06, 0.12)},
    "shaken diagonally": shaken,
    **{f"{pixels} px between the eyes": partial(shrunk, pixels) for pixels in (5, 9)},
    **{f"{gain} times the light": partial(lit, gain) for gain in (0.05, 0.15, 3)},
    "JPEG quality 3": compressed,
    "black sunglasses": painted((10, 10, 10, 255), 0.84, 0.6),
    "green tinted glasses": painted((20, 70, 40, 180), 0.8, 0.55),
    "a hand over both eyes": painted((205, 160, 135, 255), 1.3, 0.8),
    "a hand over one eye": painted((205, 160, 135, 255), 0.9, 0.9, slice(1)),
}


def located(photos: Path, detector: str) -> Iterator[tuple[str, Path, Points]]:
    """Yield the person, the file and the eyes of each photo in which a face is found."""
    with tempfile.TemporaryDirectory() as folder:
        build(photos, folder, BuildOptions(detector=detector, keep_all=True, size=33))
        files = {path.relative_to(photos).with_suffix("").as_posix(): path for path in photos.glob("*/*")}
        for row in ShardSet(folder).table("faces.parquet").to_pylist():
            if row["status"] == "kept":
                yield row["identity"], files[row["source"]], np.reshape([row[each] for each in LANDMARKS[:4]], (2, 2))


def embedded(matcher: Matcher, path: Path, eyes: Points, spoil: Spoil | None = None) -> Template | None:
    photo = Image.open(path).convert("RGB")
    with suppress(UnusablePhoto):
        return matcher.embed(spoil(photo, eyes, math.dist(*eyes)) if spoil else photo, landmarks=eyes)
    return None


def rates(matcher: Matcher, templates: list[Template | None]) -> str:
    passed = 0
    for first, second in combinations(filter(None, templates), 2):
        with suppress(UnusablePhoto):
            passed += bool(matcher.compare(first, second).same)
    return f"{templates.count(None) / len(templates):.0%} | {passed / math.comb(len(templates), 2):.2%}"


def strangers_let_in(matcher: Matcher, people: dict[str, list[Template]], size: int, seed: int) -> float | None:
    """Enrol so many people with up to three photos each, and search for the first photo of each of the others."""
    names = np.random.default_rng(seed).permutation(list(people)).tolist()
    rows = [
        ({"source": f"{name}/{at}", "side": side, IDENTITY: name}, values)
        for name in names[:size]
        for at, template in enumerate(people[name][:3])
        for side, values in template.items()
    ]
    with tempfile.TemporaryDirectory() as folder:
        keys, values = zip(*rows, strict=True)
        write_descriptors(path := Path(folder, "people.parquet"), [(pa.Table.from_pylist(keys), np.stack(values))])
        gallery = Gallery(path)
    found = [matcher.search(gallery, people[name][0], top=1).passing for name in names[size:]]
    return None if None in found else float(np.mean([bool(each) for each in found]))


@click.command(help=__doc__)
@click.argument("model", type=click.Path(exists=True))
@click.argument("photos", type=click.Path(exists=True, path_type=Path))
@click.option("--detector", default=LandmarkOptions().detector, show_default=True)
@click.option("--spoilt", default=80, show_default=True, help="The people whose first photos are spoilt.")
@click.option("--galleries", default=8, show_default=True, help="Random galleries of each size.")
def main(model: str, photos: Path, detector: str, spoilt: int, galleries: int) -> None:
    logging.getLogger("ocularshards").setLevel(logging.ERROR)
    matcher, people = Matcher(model, LandmarkOptions(check_landmarks=False)), dict[str, list[Template]]()
    faces = list(located(photos, detector))
    for person, path, eyes in faces:
        if template := embedded(matcher, path, eyes):
            people.setdefault(person, []).append(template)
    click.echo(f"Refused {1 - sum(map(len, people.values())) / len(faces):.1%} of {len(faces):,} clean photos.")
    firsts = list(islice({person: rest for person, *rest in reversed(faces)}.values(), spoilt))
    for name, spoil in {"clean": None, **SPOILS}.items() if spoilt else ():
        click.echo(f"| {name} | {rates(matcher, [embedded(matcher, *each, spoil) for each in firsts])} |")  # type: ignore[call-arg,arg-type]
    for size in (each for each in (3, 10, 30, 100, 600) if galleries and each <= len(people) / 2):
        shares = [strangers_let_in(matcher, people, size, seed) for seed in range(galleries)]
        decided = [each for each in shares if each is not None]
        said = f"{np.mean(decided):.2%} ({min(decided):.2%} to {max(decided):.2%})" if decided else "no decision"
        click.echo(f"{size} people enrolled, {len(people) - size:,} strangers: {said}")


if __name__ == "__main__":
    main()
