"""The whole way from photos to a report, on synthetic faces."""

from dataclasses import dataclass, replace
from pathlib import Path

from ocularshards.base.files import StrPath, guard_output, local_path
from ocularshards.base.progress import log
from ocularshards.building.run import build
from ocularshards.options import BuildOptions, TrainOptions
from ocularshards.report.run import evaluate
from ocularshards.shards.sheets import preview
from ocularshards.synthetic.vggface2 import names_for, write_split
from ocularshards.training.run import train

_MARKER = "DRAWN.txt"
_SPLITS = {"train": names_for(range(100), 12), "test": names_for(range(1000, 1030), 10)}
# A third of the pixels of the usual 113, so that two cores can take enough steps.
_SIZE = 65


@dataclass(frozen=True, slots=True)
class Demo:
    """Cosine EERs in percent, on identities that training never saw."""

    untrained_eer: float
    trained_eer: float
    identities: int
    report: Path


def demo(folder: StrPath = "demo") -> Demo:
    """Make synthetic faces, build two sets, train SqueezeNet and evaluate it. It needs no data, network or GPU.

    Args:
        folder: A new folder for all of that, or an earlier demo's.
    """
    folder = local_path(folder)
    guard_output(folder, ["*"], ours=(folder / _MARKER).exists())
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARKER).write_text("Made by `ocularshards demo`. Every face here is synthetic.\n")
    for split, names in _SPLITS.items():
        log.info("Making %d synthetic photos for the %s set.", len(names), split)
        write_split(folder / "photos", split, names, eye_distance=72)
    for options in (BuildOptions(split="train", size=_SIZE), BuildOptions(split="test", size=_SIZE)):
        counts = build(folder / "photos", folder / f"{options.split}-set", options).counts
        dropped = ", ".join(f"{count} {reason}" for reason, count in counts.rejected.items())
        log.info(
            "Built %s-set: %d crops of %d identities; dropped %s.",
            options.split,
            counts.crops,
            counts.identities,
            dropped,
        )
    preview(folder / "train-set", folder / "sheet.png")
    # So short a run would not earn back the time that compiling takes.
    training = TrainOptions(net="squeezenet", recipe="demo", compile=False, cuda_graph=False, batch_size=32)
    train(folder / "train-set", folder / "untrained", replace(training, max_steps=0))
    train(folder / "train-set", folder / "trained", training)
    rows = evaluate([folder / "untrained", folder / "trained"], folder / "test-set", folder / "report").results
    eers = {row["model"]: row["eer"] for row in rows if row["metric"] == "cosine"}
    return Demo(eers["untrained"], eers["trained"], rows[0]["subjects"], folder / "report" / "report.html")
