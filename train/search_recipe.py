"""A search of a recipe's keys, on a split of the training identities alone."""

import hashlib
import json
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click
from reproduce import Job, run, unfinished, visible_gpus

from ocularshards.cli.common import command
from ocularshards.errors import OcularshardsError
from ocularshards.report.run import RESULTS

# Each changes one thing in `arcface`.
CHANGES = (
    "schedule.rates=[0.002]",
    "schedule.rates=[0.008]",
    "head.margin=0.3",
    "head.scale=64",
    "head.embedding=512",
    "head.kind=adaface head.margin=0.4",
    "optimizer.weight_decay=0.3",
    "augmentation.erase=0",
    "augmentation.low_resolution=0",
)
TEACHER_CHANGES = ("teacher.weight=4", "teacher.weight=64")


def trial(out: Path, change: str, seeds: int, training: Sequence[object], evaluating: Sequence[str]) -> list[Job]:
    """List a training for each seed, and last their evaluation. Other options get another folder."""
    options = [*training, *(word for setting in change.split() for word in ("--set", setting))]
    folder = out / hashlib.sha256(shlex.join(map(str, options)).encode()).hexdigest()[:8]
    runs, report = [folder / f"seed-{seed}" for seed in range(seeds)], folder / "report"
    jobs = [
        Job(each, ("train", "--data", out / "train-set", "--out", each, *options, "--seed", seed))
        for seed, each in enumerate(runs)
    ]
    test = ("--data", out / "test-set", "--out", report, "--no-fusion", "--no-pictures", *evaluating)
    return [*jobs, Job(report, ("evaluate", *runs, *test))]


def cosine_result(report: Path) -> dict[str, Any]:
    """Return the result of the one run, or the mean of several seeds."""
    rows = {row["kind"]: row for row in json.loads((report / RESULTS).read_text()) if row["metric"] == "cosine"}
    return dict(rows.get("seeds") or rows["model"])


def ranking(reports: dict[str, Path]) -> Iterator[str]:
    results = {change: cosine_result(report) for change, report in reports.items()}
    yield "| change | cosine EER | 95% interval | folder |\n|---|--:|--:|---|"
    for change, result in sorted(results.items(), key=lambda item: item[1]["eer"]):
        interval = " to ".join(f"{end:.2f}" for end in result.get("eer_interval") or ())
        yield f"| {change or 'none'} | {result['eer']:.2f}% | {interval} | {reports[change].parent.name} |"


@command("python train/search_recipe.py train-set --out search --try head.margin=0.3 --try head.margin=0.4")
@click.argument("data")
@click.option("--out", default="search", show_default=True, type=click.Path(path_type=Path))
@click.option(
    "--try", "changes", multiple=True, metavar="KEY=VALUE", help="One trial. Spaces join keys. Default: a short list."
)
@click.option("--recipe", default="arcface", show_default=True, help="What the trials change.")
@click.option("--teacher", type=click.Path(exists=True, path_type=Path), help="For every trial, as `train` takes it.")
@click.option("--seeds", default=1, show_default=True, type=click.IntRange(1), help="Runs in each trial.")
@click.option("--test-identities", default=0.3, show_default=True, help="The share of DATA's that ranks the trials.")
@click.option("--train-options", default="", help="More options for every training, in quotes.")
@click.option("--evaluate-options", default="", help="More options for every evaluation, in quotes.")
def main(data: str, out: Path, changes: tuple[str, ...], teacher: Path | None, seeds: int, **given: Any) -> None:
    """Rank changes to a recipe, beside the recipe itself, on identities held out of the training set DATA.

    The same command goes on after an interruption.
    """
    out = out.absolute()
    training = ["--recipe", given["recipe"], *shlex.split(given["train_options"])]
    if teacher:
        training += ["--teacher", teacher.absolute()]
    changes = changes or (*(TEACHER_CHANGES if teacher else ()), *CHANGES)
    evaluating = shlex.split(given["evaluate_options"])
    trials = {change: trial(out, change, seeds, training, evaluating) for change in ("", *changes)}
    sets = out / "train-set", out / "test-set"
    jobs = [Job(sets[0], ("split", data, *sets, "--test-identities", given["test_identities"]))]
    jobs += [job for each in trials.values() for job in each]
    try:
        failed = run(unfinished(jobs), visible_gpus() or [""])
    finally:
        left = unfinished(jobs)
        reports = {change: each[-1].out for change, each in trials.items() if each[-1] not in left}
        click.echo("\n".join([*ranking(reports), f"{len(reports)} of {len(trials)} trials are done."]))
    if failed:
        raise OcularshardsError(f"{len(failed)} job(s) failed: see {', '.join(f'{job.out}.log' for job in failed)}")


if __name__ == "__main__":
    main()
