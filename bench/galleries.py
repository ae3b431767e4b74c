"""`enrol` and `search` on a small gallery and on a large one: python -m bench.galleries MODEL PHOTO

MODEL must have been evaluated. The galleries hold random descriptors, with two photos of each person.
"""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
import pyarrow as pa

from bench.scale import measured
from ocularshards import Gallery, LandmarkOptions, Matcher
from ocularshards.inference.describer import open_model
from ocularshards.inference.descriptors import IDENTITY, PHOTO, Floats, write_descriptors


def made_up(count: int, sides: list[str], length: int) -> Iterator[tuple[pa.Table, Floats]]:
    rng = np.random.default_rng(0)
    for start in range(0, count, 4096):
        photos, eyes = divmod(np.arange(start, min(count, start + 4096)), len(sides))
        people = (photos // 2).astype(str)
        keys = {"source": people + "/" + photos.astype(str), "side": np.array(sides)[eyes], IDENTITY: people}
        table = pa.table({name: each.tolist() for name, each in keys.items()})
        yield (
            table.append_column(PHOTO, [photos.astype(np.uint64) + 1]),
            rng.standard_normal((len(photos), length), np.float32),
        )


@click.command(help=__doc__)
@click.argument("model", type=click.Path(exists=True))
@click.argument("photo", type=click.Path(exists=True))
@click.option("--detector", default=LandmarkOptions().detector, show_default=True)
@click.option("--count", "counts", multiple=True, default=(100, 1_000_000), show_default=True, help="Descriptors.")
def main(model: str, photo: str, detector: str, counts: tuple[int, ...]) -> None:
    matcher, describer = Matcher(model, LandmarkOptions(detector=detector)), open_model(model, "cpu")
    probe = matcher.embed(photo)
    for count in counts:
        with tempfile.TemporaryDirectory() as folder:
            path, parts = Path(folder, "people.parquet"), made_up(count, list(probe), len(next(iter(probe.values()))))
            write_descriptors(path, parts, describer.fingerprint, describer.card.geometry)
            for name, (command, *rest) in {
                "enrol a photo": ("enrol", photo, "--identity", "Ann", "--detector", detector),
                "search": ("search", photo, "--detector", detector),
                "list": ("enrol",),
                "remove a person": ("enrol", "--remove", "Ann"),
            }.items():
                click.echo(f"{count:,}, {name}: {measured('-m', 'ocularshards', command, model, path, *rest)}")
            gallery = Gallery(path)
            matcher.search(gallery, probe)
            started = time.perf_counter()
            for _ in range(10):
                matcher.search(gallery, probe)
            click.echo(f"{count:,}, each search of a Gallery in memory: {100 * (time.perf_counter() - started):.1f} ms")


if __name__ == "__main__":
    main()
