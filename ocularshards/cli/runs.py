"""Commands that train."""

import dataclasses
import json
import os
from typing import Any

import click

import ocularshards
from ocularshards.cli.common import command, lasting_imports, options_of
from ocularshards.options import TrainOptions, TuneOptions


@command("torchrun --nproc-per-node 8 -m ocularshards train --data train-set --out run --net resnet50 --init imagenet")
@click.option("--data", required=True, multiple=True, metavar="SET", help="A set's folder or URL. May be repeated.")
@click.option("--out", required=True, metavar="RUN", help="The run's folder.")
@options_of(TrainOptions)
def train(data: tuple[str, ...], out: str, options: TrainOptions) -> None:
    """Train a network, in one process or under torchrun.

    The same command goes on from the last checkpoint.
    """
    with lasting_imports():
        run = ocularshards.train
    position = run(data, out, options)
    if os.environ.get("RANK", "0") == "0":
        from ocularshards.models.card import MODEL, read_card

        kept = read_card(out).step
        best = "" if kept == position.step else f", from step {kept:,}, where the validation loss was lowest"
        click.echo(f"{out} is at step {position.step:,}. Its model is {click.format_filename(out)}/{MODEL}{best}.")


@command("ocularshards doctor --net resnet50")
@click.option("--json", "as_json", is_flag=True, help="Print the same as JSON, for a bug report.")
def doctor(as_json: bool, **options: Any) -> None:
    """Try this machine with no data: what works, how fast it trains, and how to mend what does not.

    The options are those of `train`. Under torchrun it tries the exchange of gradients too.
    """
    found, rank = ocularshards.doctor(TrainOptions(**options)), int(os.environ.get("RANK", "0"))
    if rank:
        # The first rank prints all, but may not have heard from this one.
        for check in found.checks:
            if check.status == "failed" and check.rank == rank:
                click.echo(f"Error: Rank {rank}, {check.name}: {check.detail}", err=True)
    elif as_json:
        click.echo(json.dumps({"ok": found.ok, **dataclasses.asdict(found)}, indent=2))
    else:
        click.echo(", ".join(f"{name} {version}" for name, version in found.versions.items()))
        click.echo("\n".join([f"CPU: {found.cpu}", *(f"GPU: {gpu}" for gpu in found.gpus or ["none"]), ""]))
        for check in found.checks:
            click.echo(f"{check.status:8}{check.name}{f' on rank {check.rank}' if check.rank else ''}: {check.detail}")
    if not found.ok:
        raise SystemExit(1)


_TRIED = ("net", "recipe", "batch_size", "device", "compile", "fused", "cuda_graph", "decoder", "timeout")
doctor.params[:0] = [option for option in train.params if option.name in _TRIED]


@command("ocularshards tune --net mobilenetv2 --batch-size 128")
@options_of(TuneOptions)
def tune(options: TuneOptions) -> None:
    """Measure the fused kernels' tile sizes on this GPU, and keep them for later runs.

    The package has measured ones for the H100 only. Running it again goes on from the last result.
    """
    click.echo(f"Wrote {ocularshards.tune(options)}.")


@command("ocularshards prefetch --net resnet50 --data s3://bucket/train-set --cache /scratch/sets")
@click.option("--data", multiple=True, metavar="URL", help="A set to fetch. May be repeated.")
@click.option(
    "--net", multiple=True, metavar="NAME", help="A network whose pretrained weights to fetch. May be repeated."
)
@click.option("--cache", metavar="DIR", help="The folder for sets. Default: in ~/.cache, which nodes share.")
def prefetch(data: tuple[str, ...], net: tuple[str, ...], cache: str | None) -> None:
    """Download weights and sets for nodes that have no network.

    It prints each set's folder, to give to --data there.
    """
    if not data and not net:
        raise click.UsageError("Name something to fetch, with --net or --data.")
    for folder in ocularshards.prefetch(data, net, cache):
        click.echo(folder)


@command("ocularshards demo")
@click.argument("folder", metavar="[DIR]", default="demo")
def demo(folder: str) -> None:
    """Build, train and evaluate on synthetic faces, in a few minutes on any CPU."""
    found = ocularshards.demo(folder)
    click.echo(
        f"\nEER on {found.identities} unseen identities: {found.untrained_eer:.1f}% before training, "
        f"{found.trained_eer:.1f}% after.\n"
        "These faces are synthetic, so the numbers say nothing about real ones.\n"
        f"Look at {found.report} and {folder}/sheet.png.\n\n"
        "With real data:\n"
        "  ocularshards build /data/vggface2 train-set\n"
        "  ocularshards build /data/vggface2 test-set --split pose\n"
        "  torchrun --nproc-per-node gpu -m ocularshards train --data train-set --out run --init imagenet\n"
        "  ocularshards evaluate run --data test-set --out report"
    )
