"""Every experiment of the paper, from the three raw data sets to both reports."""

import hashlib
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from ocularshards.cli.common import command
from ocularshards.errors import OcularshardsError, without_secrets
from ocularshards.models.card import FACE_MODEL, is_face_model
from ocularshards.training.step.routes import RouteNotes

NETS = ("resnet50", "mobilenetv2", "squeezenet")
_EXISTING = click.Path(exists=True, path_type=Path)


@dataclass(frozen=True, slots=True)
class Job:
    out: Path
    arguments: tuple[object, ...]

    @property
    def words(self) -> list[str]:
        return [str(argument) for argument in self.arguments]

    @property
    def stamp(self) -> Path:
        """The file that holds the `digest`, once the command has succeeded."""
        return self.out.with_name(f"{self.out.name}.done")

    @property
    def digest(self) -> str:
        """A checksum that stands in for the command, in which a URL may hold a password."""
        return hashlib.sha256(os.fsencode(shlex.join(self.words))).hexdigest()

    @property
    def failed_routes(self) -> int:
        return len(RouteNotes(self.out).of())

    def needs(self, other: Job) -> bool:
        return other is not self and other.out in self.arguments


def plan(out: Path, vggface2: Path, ms1m: Path, ufpr: Path, nets: tuple[str, ...], extra: list[str]) -> Iterator[Job]:
    """Yield the jobs in an order in which each comes after those whose output it names."""
    sets, pretrained = out / "sets", () if is_face_model(ms1m) else nets
    faces = (
        ("ms1m-faces", ms1m, ("--crop", "face")),
        ("vggface2-faces", vggface2, ("--split", "train", "--crop", "face")),
    )
    for name, source, options in (
        ("vggface2-eyes", vggface2, ("--split", "train")),
        *(faces if pretrained else ()),
        ("pose", vggface2, ("--split", "pose")),
        ("ufpr", ufpr, ()),
    ):
        yield Job(sets / name, ("build", source, sets / name, *options))

    def training(net: str, name: str, data: str, init: object, recipe: str) -> Job:
        run = out / "runs" / f"{net}-{name}"
        options = ("--net", net, "--init", init, "--recipe", recipe, "--batch-size", 128, *extra)
        return Job(run, ("train", "--data", sets / data, "--out", run, *options))

    # The longest chain first, so that it does not run alone at the end.
    first = {net: training(net, "ms1m-faces", "ms1m-faces", "imagenet", "face") for net in pretrained}
    second = {net: training(net, "vggface2-faces", "vggface2-faces", job.out, "face") for net, job in first.items()}
    ocular = [training(net, init, "vggface2-eyes", init, "paper") for net in nets for init in ("scratch", "imagenet")]
    starts = {net: job.out for net, job in second.items()} or {FACE_MODEL: ms1m}
    ocular += [training(net, "face", "vggface2-eyes", init, "paper") for net, init in starts.items()]
    yield from (*first.values(), *second.values(), *ocular)
    for name in ("pose", "ufpr"):
        report = out / "reports" / name
        yield Job(report, ("evaluate", *(job.out for job in ocular), "--data", sets / name, "--out", report))


def unfinished(jobs: list[Job]) -> list[Job]:
    left: list[Job] = []
    for job in jobs:
        done = job.out.exists() and job.stamp.exists() and job.stamp.read_text() == job.digest
        if not done or any(job.needs(other) for other in left):
            left.append(job)
    return left


def visible_gpus() -> list[str]:
    """List the GPUs. The list is empty only where there is none: one that torch cannot use is an error."""
    import torch

    from ocularshards.hardware.torch import choose_device

    if not torch.cuda.is_available():
        choose_device("auto")
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (named.split(",") if named else [str(number) for number in range(64)])[: torch.cuda.device_count()]


def start(job: Job, gpu: str, sharing: int) -> subprocess.Popen[bytes]:
    click.echo(f"Starting {job.out}{f' on GPU {gpu}' if gpu else ''}")
    job.out.parent.mkdir(parents=True, exist_ok=True)
    job.stamp.unlink(missing_ok=True)
    # As under torchrun, each run takes its share of the cores.
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": gpu, "LOCAL_WORLD_SIZE": str(sharing)}
    with Path(f"{job.out}.log").open("a") as log:
        return subprocess.Popen(
            [sys.executable, "-m", "ocularshards", *job.words], stdout=log, stderr=log, env=environment
        )


def run(waiting: list[Job], gpus: list[str]) -> list[Job]:
    """Run one job on each GPU, and return those that failed. A build uses every core, so builds take turns.

    A training whose route hung or crashed starts again, and then takes the next route.
    """
    failed_routes = {job: job.failed_routes for job in waiting}
    running: dict[str, tuple[Job, subprocess.Popen[bytes]]] = {}
    failed: list[Job] = []
    try:
        while True:
            for gpu in (gpu for gpu in gpus if gpu not in running):
                active = [job for job, _ in running.values()]
                building = any(job.words[0] == "build" for job in active)
                ready = [job for job in waiting if not any(map(job.needs, waiting + active + failed))]
                if job := next((job for job in ready if not (building and job.words[0] == "build")), None):
                    waiting.remove(job)
                    running[gpu] = job, start(job, gpu, len(gpus))
            if not running:
                return failed
            time.sleep(0.2)
            for gpu, (job, process) in list(running.items()):
                if process.poll() is not None:
                    del running[gpu]
                    if process.returncode and job.failed_routes > failed_routes[job]:
                        click.echo(f"{job.out} has lost a route of its step: see {job.out}.log")
                        failed_routes[job] = job.failed_routes
                        waiting.insert(0, job)
                    elif process.returncode:
                        failed.append(job)
                    else:
                        job.stamp.write_text(job.digest)
    finally:
        for _, process in running.values():
            process.terminate()
            process.wait()


@command("python train/reproduce.py /data/vggface2 /data/ms1m /data/ufpr --out paper")
@click.argument("vggface2", type=_EXISTING)
@click.argument("ms1m", metavar="MS1M_OR_FACE_MODEL", type=_EXISTING)
@click.argument("ufpr", type=_EXISTING)
@click.option("--out", default="paper", show_default=True, type=click.Path(path_type=Path))
@click.option("--net", "nets", multiple=True, default=NETS, type=click.Choice(NETS), help="Default: all three.")
@click.option("--train-options", default="", help="More options for every training, in quotes, such as '--seed 1'.")
@click.option("--dry-run", is_flag=True, help="Print the commands that are still to run.")
def main(out: Path, nets: tuple[str, ...], train_options: str, dry_run: bool, **sources: Any) -> None:
    """Run the builds, six face pretrainings, nine ocular trainings and both evaluations. What is done is skipped.

    A face model in MS1M's place saves the pretrainings: one run starts from it, on its own network.
    """
    places = {name: path.absolute() for name, path in sources.items()}
    jobs = unfinished(list(plan(out.absolute(), nets=nets, extra=shlex.split(train_options), **places)))
    if dry_run:
        click.echo("".join(f"ocularshards {shlex.join(map(without_secrets, job.words))}\n" for job in jobs), nl=False)
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    on_cpu = re.search(r"--device[= ]+cpu", train_options)
    if failed := run(jobs, [""] if on_cpu else visible_gpus() or [""]):
        logs = {f"{job.out}.log": Path(f"{job.out}.log").read_text().strip().rpartition("\n")[2] for job in failed}
        ends = "".join(f"\n  {log}: {line}" for log, line in logs.items())
        raise OcularshardsError(f"{len(failed)} job(s) failed, and {len(jobs)} that need them did not start:{ends}")
    click.echo(f"The reports are in {out / 'reports'}.")


if __name__ == "__main__":
    main()
