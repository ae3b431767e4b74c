"""python -m bench [STAGE]..."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from bench import build, ddp, embed, evaluate, host, load, report, start, train
from bench.timing import Race, Settings
from ocularshards.cli.common import command
from ocularshards.hardware.torch import choose_device, compile_on_node
from ocularshards.models.backbones import FUSED
from ocularshards.training.ranks import join
from ocularshards.training.records import environment

STAGES = ("build", "load", "host", "step", "train", "ddp", "start", "evaluate", "embed")
_EXISTING = click.Path(exists=True, path_type=Path)


def _races(settings: Settings, stages: tuple[str, ...]) -> Iterator[Race]:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        with join("auto", 600) as ranks:
            yield from train.scaling(settings, ranks)
        return
    for name, stage in (("build", build), ("load", load), ("host", host), ("evaluate", evaluate), ("embed", embed)):
        if name in stages:
            yield from stage.races(settings)
    if "step" in stages or "train" in stages:
        yield from train.races(settings, stages)
    for name, stage in (("ddp", ddp), ("start", start)):
        if name in stages:
            yield from stage.races(settings)


@command("python -m bench step train --net resnet50")
@click.argument("stages", nargs=-1, type=click.Choice(STAGES))
@click.option("--out", default="bench-results", show_default=True, type=click.Path(path_type=Path))
@click.option("--photos", type=_EXISTING, help="An unpacked VGGFace2 to build from. Default: synthetic faces.")
@click.option("--data", type=_EXISTING, help="A set to load and train from. Default: a synthetic one.")
@click.option("--detector", type=_EXISTING, help="A SCRFD ONNX file, for the build that detects.")
@click.option("--earlier", type=_EXISTING, help="A checkout of another version, which builds beside this one.")
@click.option(
    "--simd-python", type=_EXISTING, help="The Python of an environment with Pillow-SIMD, OpenCV and webdataset."
)
@click.option(
    "--peers-python", type=_EXISTING, help="The Python of an environment with litdata, mosaicml-streaming, simplejpeg."
)
@click.option("--peer", "peers", multiple=True, help="Only this rival beside ours, on S3 or in training on a GPU.")
@click.option("--weed", type=_EXISTING, help="SeaweedFS's program, which serves S3. Default: the one on PATH.")
@click.option(
    "--count",
    default=30_000,
    show_default=True,
    type=click.IntRange(150),
    help="Photos in a build. The synthetic set for S3 and the cold disk has about 4.4 times as many crops.",
)
@click.option("--case", "cases", multiple=True, help="Only the races of `build` and `load` whose name holds this.")
@click.option(
    "--net", "nets", multiple=True, default=FUSED, help="As `train` takes it. Default: those with fused kernels."
)
@click.option(
    "--batch-size",
    "batch_sizes",
    multiple=True,
    type=click.IntRange(2),
    help="Default on a GPU: 128, and for `step` and `train` 512 too.",
)
@click.option(
    "--recipe", default="paper", show_default=True, help="For `step`, `ddp` and `start`, as `train` takes it."
)
@click.option("--repeats", default=3, show_default=True, type=click.IntRange(1))
def main(stages: tuple[str, ...], out: Path, **options: Any) -> None:
    """Time stages beside their baselines, all by default. Under torchrun, it measures scaling instead."""
    if options["recipe"] != "paper" and "train" in (stages or STAGES):
        raise click.UsageError("The baselines of the stage `train` have the paper's recipe. Name other stages.")
    # So that what a run has compiled serves here too.
    compile_on_node()
    leads, races, text = os.environ.get("RANK", "0") == "0", [], ""
    given = {
        "photos": str(options["photos"] or "synthetic"),
        "set": str(options["data"] or "synthetic"),
        "rounds": options["repeats"],
    }
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        for race in _races(Settings(Path(scratch), **options), stages or STAGES):
            races.append(race)
            # After each race, so that a run that is cut short keeps what it has.
            if leads:
                text = report.write(out, races, environment(choose_device("auto")) | {"input": given})
    click.echo(text, nl=False)


if __name__ == "__main__":
    main()
