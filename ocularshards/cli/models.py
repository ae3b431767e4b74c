"""Commands that evaluate a trained model, or use it."""

from typing import TYPE_CHECKING, Any

import click

import ocularshards
from ocularshards.cli.common import command, options_of
from ocularshards.options import CACHE, CACHE_LIMIT, DEFAULT_FPIR, TRUST_CODE, EvaluateOptions, LandmarkOptions

if TYPE_CHECKING:
    from ocularshards.inference.thresholds import Threshold


@command("ocularshards evaluate run other-run --data test-set --out report")
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@click.option("--data", required=True, metavar="SET", help="The folder or URL of the set to test on.")
@click.option("--out", required=True, metavar="DIR", help="The report's folder.")
@options_of(EvaluateOptions)
def evaluate(runs: tuple[str, ...], data: str, out: str, options: EvaluateOptions) -> None:
    """Measure error rates, fuse the models, and write tables, figures and report.html.

    A RUN may also be a model file, an ONNX file, or a Parquet file of descriptors as `embed` writes them.
    """
    evaluation = ocularshards.evaluate(runs, data, out, options)

    from ocularshards.report.formats import print_report

    print_report(evaluation.document)
    click.echo(f"Wrote {out}/report.html and results.json.")


_overwrite = click.option("--overwrite", is_flag=True, help="Replace OUT even where something in it would be lost.")
_trust_code = click.option("--trust-code", is_flag=True, help=TRUST_CODE)


@command("ocularshards embed run photos/ descriptors.parquet --landmarks photos/landmarks.csv")
@click.argument("run")
@click.argument("data", metavar="SET_OR_PHOTOS")
@click.argument("out", metavar="OUT.parquet")
@options_of(LandmarkOptions)
@click.option("--as-faces", is_flag=True, help="For a model with a teacher: descriptors to match with the teacher's.")
@_overwrite
@click.option("--cache", metavar="DIR", help=CACHE)
@click.option("--cache-limit", type=float, metavar="GB", help=CACHE_LIMIT)
@_trust_code
def embed(out: str, **arguments: Any) -> None:
    """Write a descriptor for each crop of a set, or each eye in some photos."""
    count = ocularshards.embed(out=out, **arguments)
    click.echo(f"Wrote {count:,} descriptors to {out}.")


@command("ocularshards compare run a.jpg b.jpg --fmr 0.01")
@click.argument("run")
@click.argument("first", metavar="A.jpg")
@click.argument("second", metavar="B.jpg")
@click.option("--fmr", type=float, metavar="RATE", help="0.01, 0.001 or 0.0001. Default: 0.001 if measured, else 0.01.")
@options_of(LandmarkOptions)
@_trust_code
def compare(**arguments: Any) -> None:
    """Score two photos, and decide whether they show one person.

    The threshold is one that `evaluate` has measured for this model. A photo that cannot be recognised is refused.
    """
    found = ocularshards.compare(**arguments)
    click.echo(f"Cosine: {found.score:.4f}")
    if (threshold := found.threshold) is None:
        click.echo(f"No decision: {found.undecided}")
        return
    decision = "the same person" if found.same else "different people"
    click.echo(f"Quality: {found.quality:.2f}\nDecision: {decision}, at the threshold {threshold.score:.4f}.")
    click.echo(_rates(threshold, found.measured_on))


@command("ocularshards enrol model.onnx gallery.parquet ann-1.jpg ann-2.jpg --identity Ann")
@click.argument("run")
@click.argument("gallery", metavar="GALLERY.parquet")
@click.argument("photos", metavar="[PHOTOS]...", nargs=-1)
@click.option("--identity", metavar="NAME", help="The one person whom all PHOTOS show.")
@click.option("--remove", multiple=True, metavar="NAME", help="Remove this person. May be repeated.")
@options_of(LandmarkOptions)
@_trust_code
def enrol(gallery: str, photos: tuple[str, ...], remove: tuple[str, ...], **arguments: Any) -> None:
    """Add people to a gallery, list them, or remove them.

    PHOTOS is a folder with a folder for each person, unless --identity is given. With neither PHOTOS nor --remove, it
    lists each person with the number of their photos.
    """
    done = ocularshards.enrol(gallery=gallery, photos=photos, remove=remove, **arguments)
    if photos:
        click.echo(f"Enrolled {len(done.added):,} new photo(s), and refused {len(done.refused):,}.")
    elif remove:
        click.echo(f"Removed {', '.join(map(_as_text, done.removed))}.")
    elif done.people:
        click.echo("\n".join(f"{count:6,}  {_as_text(name)}" for name, count in done.people.items()))
    click.echo(f"{gallery} has {sum(done.people.values()):,} photo(s) of {len(done.people):,} people.")


@command("ocularshards search model.onnx gallery.parquet photo.jpg --top 10")
@click.argument("run")
@click.argument("gallery", metavar="GALLERY.parquet")
@click.argument("photo", metavar="PHOTO")
@click.option("--top", type=click.IntRange(1), default=5, show_default=True, metavar="N", help="How many to list.")
@click.option(
    "--fpir", type=float, metavar="RATE", help=f"The share of strangers who may match anyone. Default: {DEFAULT_FPIR}."
)
@click.option(
    "--fmr", type=float, metavar="RATE", help="In place of that, a rate for each photo: 0.01, 0.001 or 0.0001."
)
@options_of(LandmarkOptions)
@_trust_code
def search(fmr: float | None, **arguments: Any) -> None:
    """Say which person of a gallery a photo shows, and list the nearest.

    The gallery is a file that `enrol` wrote with the same model. For one that `embed` wrote, it lists photos.
    """
    found = ocularshards.search(fmr=fmr, **arguments)
    named = any(match.identity for match in found.matches)
    click.echo(f"rank   cosine  passes  {'person (photo)' if named else 'photo'}")
    for rank, match in enumerate(found.matches, 1):
        passes = {None: "-", True: "yes", False: "no"}[match.passes]
        name = f"{match.identity} ({match.source})" if named else match.source
        click.echo(f"{rank:4}  {match.score:7.4f}  {passes:6}  {_as_text(name)}")
    if (threshold := found.threshold) is None:
        click.echo(f"No decision: {found.undecided}")
        return
    if found.identity:
        click.echo(f"Identity: {_as_text(found.identity)}")
    if found.passing:
        click.echo(f"{len(found.passing)} of these pass the threshold {threshold.score:.4f}.")
    else:
        click.echo(f"No match: none of the {found.searched:,} photos passes the threshold {threshold.score:.4f}.")
    by_chance = 1 - (1 - threshold.fmr) ** found.searched
    click.echo(f"A stranger would match one of the {found.searched:,} photos about {100 * by_chance:.3g}% of the time.")
    click.echo(_rates(threshold, found.measured_on) if fmr else f"That is estimated from {found.measured_on}")


def _as_text(name: str) -> str:
    """Return a name in a form that cannot steer the terminal."""
    return name if name.isprintable() else repr(name)


def _rates(threshold: Threshold, measured_on: str | None) -> str:
    return f"That threshold gave an FMR of {threshold.fmr:.3%} and an FNMR of {threshold.fnmr:.1%} on {measured_on}"


@command("ocularshards export run model.onnx --int8 --data test-set")
@click.argument("run")
@click.argument("out", metavar="OUT.onnx")
@click.option("--int8", is_flag=True, help="Quantize it, and report the change in EER and speed.")
@click.option("--data", metavar="SET", help="For --int8: the set to calibrate and test on.")
@_overwrite
@_trust_code
def export(run: str, out: str, int8: bool, data: str | None, overwrite: bool, trust_code: bool) -> None:
    """Write a model as ONNX, with its crop geometry and thresholds.

    `embed`, `compare` and `search` run that file without torch.
    """
    found = ocularshards.export(run, out, int8=int8, data=data, overwrite=overwrite, trust_code=trust_code)
    if isinstance(found, float):
        click.echo(f"Wrote {out}. ONNX Runtime agrees with PyTorch to {found:.0e}.")
        return
    (eer, int8_eer), (rate, int8_rate) = found.eers, found.crops_per_second
    interval = " (95% interval {:+.2f} to {:+.2f})".format(*found.eer_interval) if found.eer_interval else ""
    click.echo(
        f"Wrote {out}. From float32 to int8, on all pairs of {found.faces:,} faces:\n"
        f"  EER      {eer:.2f}% to {int8_eer:.2f}%, a change of {int8_eer - eer:+.2f}{interval}\n"
        f"  crops/s  {rate:,.0f} to {int8_rate:,.0f} on this CPU, {int8_rate / rate:.1f} times as many"
    )
