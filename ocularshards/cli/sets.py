"""Commands that make and inspect shard sets. None of them loads torch, unless it is given a model."""

import json
import os
from pathlib import Path

import click

import ocularshards
from ocularshards.cli.common import command, lasting_imports, options_of
from ocularshards.cropping.status import MEANINGS, Status
from ocularshards.errors import without_secrets
from ocularshards.hardware.cpu import NO_IDLE_THREADS
from ocularshards.options import BuildOptions, OverlapOptions, SplitOptions


def describe(folder: str) -> str:
    facts = ocularshards.info(folder)
    lines = [
        f"{without_secrets(folder)}: {facts['faces']:,} faces, {facts['crops']:,} crops, "
        f"{facts['identities']:,} identities of {facts['dataset']}{' (synthetic faces)' if facts['drawn'] else ''}, "
        f"in {facts['shards']:,} shard(s), {facts['bytes'] / 1e6:,.1f} MB"
    ]
    if facts["rejected"]:
        lines.append(f"Not kept, of {facts['inputs']:,} inputs (faces.parquet has a row for each):")
        lines += [f"{count:>11,}  {name}: {MEANINGS[Status[name]]}" for name, count in facts["rejected"].items()]
    return "\n".join(lines)


@command("ocularshards build /data/vggface2 train-set")
@click.argument("source")
@click.argument("folder", metavar="SET")
@options_of(BuildOptions)
def build(source: str, folder: str, options: BuildOptions) -> None:
    """Turn a face data set into shards of aligned crops.

    After an interruption, the same command goes on from the finished shards.
    """
    os.environ.update(NO_IDLE_THREADS)
    with lasting_imports():
        run = ocularshards.build
    run(source, folder, options)
    click.echo(describe(folder))


@command("ocularshards info train-set --json")
@click.argument("folder", metavar="SET")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def info(folder: str, as_json: bool) -> None:
    """Show a set's counts and options."""
    facts = ocularshards.info(folder)
    options = ", ".join(f"{name} {value}" for name, value in facts["options"].items() if value is not None)
    click.echo(json.dumps(facts, indent=2) if as_json else f"{describe(folder)}\nOptions: {options}")


@command("ocularshards verify train-set")
@click.argument("folder", metavar="SET")
def verify(folder: str) -> None:
    """Check every byte of a set against its manifest."""
    click.echo(
        f"{without_secrets(folder)}: all {len(ocularshards.verify(folder).files):,} files are as they were built."
    )


@command("ocularshards push train-set s3://bucket/train-set")
@click.argument("folder", metavar="SET")
@click.argument("url")
def push(folder: str, url: str) -> None:
    """Upload a set, compressed, for streaming.

    After an interruption, the same command goes on from the files that have arrived.
    """
    click.echo(f"{without_secrets(url)} holds all {ocularshards.push(folder, url).counts.crops:,} crops.")


@command("ocularshards preview train-set sheet.png")
@click.argument("folder", metavar="SET")
@click.argument("sheet", metavar="SHEET.png")
def preview(folder: str, sheet: str) -> None:
    """Draw a contact sheet with the mean crop.

    In a well-aligned set the mean is a sharp eye under the cross, with the nose on its right.
    """
    ocularshards.preview(folder, sheet)
    click.echo(f"Wrote {sheet}.")


@command("ocularshards split my-set train-set test-set --test-identities 0.2")
@click.argument("data", metavar="SET")
@click.argument("train", metavar="TRAIN_SET")
@click.argument("test", metavar="TEST_SET")
@options_of(SplitOptions)
def split(data: str, train: str, test: str, options: SplitOptions) -> None:
    """Divide a set into two that share no identity."""
    ocularshards.split(data, train, test, options)
    click.echo(f"{describe(train)}\n{describe(test)}")


@command("ocularshards overlap train-set test-set shared.csv --model run")
@click.argument("data", metavar="SET")
@click.argument("other", metavar="OTHER_SET")
@click.argument("out", metavar="OUT.csv")
@options_of(OverlapOptions)
def overlap(data: str, other: str, out: str, options: OverlapOptions) -> None:
    """List the people that two sets share, with a sheet to look at.

    `train --exclude OUT.csv` leaves them out.
    """
    found = ocularshards.overlap(data, other, out, options)
    reasons = [reason for person in found for reason in person.reasons]
    counts = ", ".join(f"{reasons.count(reason):,} by {reason}" for reason in dict.fromkeys(reasons))
    click.echo(
        f"{len(found):,} shared{f' ({counts})' if counts else ''}. Wrote {out} and {Path(out).with_suffix('.png')}."
    )
    if options.model is None:
        click.echo("People with other names and other photos are found only with --model.")
