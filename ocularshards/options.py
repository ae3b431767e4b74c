"""The options of each command. The command line and its help are generated from these records."""

import os
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

from ocularshards.errors import OcularshardsError

T = TypeVar("T")
Device = Literal["auto", "cpu", "cuda"]
Decoder = Literal["hybrid", "hardware", "cpu"]
TRUST_CODE = "Let a model of your own network or head import and run the module:factory that its file names."
_ACCEPTED: dict[type, Any] = {bool: Integral, int: Integral, float: Real, str: (str, os.PathLike)}


def option(default: T, help: str, metavar: str | None = None, low: float | None = None, high: float | None = None) -> T:
    return field(default=default, metadata={"help": help, "metavar": metavar, "low": low, "high": high})


def choices(annotation: Any) -> tuple[str, ...]:
    """The values that a `Literal` annotation, optional or not, allows."""
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return tuple(value for part in get_args(annotation) for value in choices(part))


def kind_of(annotation: Any) -> type:
    """bool, int or float where the annotation allows that, and otherwise str."""
    return next((kind for kind in (bool, int, float) if kind in (annotation, *get_args(annotation))), str)


@dataclass(frozen=True, kw_only=True)
class Options:
    def __post_init__(self) -> None:
        for entry in fields(self):
            value, flag = getattr(self, entry.name), "--" + entry.name.replace("_", "-")
            if value is None:
                continue
            if (allowed := choices(entry.type)) and value not in allowed:
                raise OcularshardsError(f"{flag} must be one of {', '.join(allowed)}, not {value!r}.")
            kind = kind_of(entry.type)
            if not isinstance(value, _ACCEPTED[kind]):
                raise OcularshardsError(f"{flag} must be of type {kind.__name__}, not {value!r}.")
            if kind is not str:
                # NumPy's numbers cannot be stored as JSON.
                object.__setattr__(self, entry.name, kind(value))
            low, high = entry.metadata["low"], entry.metadata["high"]
            if low is not None and not low <= value <= (value if high is None else high):
                limits = f"at least {low}" if high is None else f"between {low} and {high}"
                raise OcularshardsError(f"{flag} must be {limits}, not {value}.")


@dataclass(frozen=True, kw_only=True)
class LandmarkOptions(Options):
    """Where the eyes of a photo are taken from."""

    landmarks: str | Path | None = option(None, "A landmark table, or a set's faces.parquet.", "CSV")
    detect: Literal["never", "missing", "always"] | None = option(
        None, "When to detect landmarks. Default: never where there is a table, and otherwise always."
    )
    detector: str | Path = option(
        "buffalo_sc",
        "An insightface pack (its weights are non-commercial), or a SCRFD or RetinaFace ONNX file.",
        "NAME_OR_ONNX_FILE",
    )
    check_landmarks: bool = option(True, "Check on a sample that the photos show faces, where the table says.")
    colours: Literal["rgb", "bgr"] | None = option(
        None, "bgr swaps red and blue back. Default: rgb, but photos of blue faces are refused."
    )
    device: Device = option("auto", "Where networks run.")


@dataclass(frozen=True, kw_only=True)
class BuildOptions(LandmarkOptions):
    format: Literal["vggface2", "ms1m", "ufpr", "folders", "webdataset", "eyes"] | None = option(
        None, "The source's layout. Default: recognised from its files."
    )
    split: Literal["train", "test", "pose"] | None = option(
        None, "The part of VGGFace2. Default: the one that SOURCE names, else train."
    )
    crop: Literal["eyes", "face"] = option("eyes", "Two eye crops a photo, or the whole face for pretraining.")
    min_eye_distance: float | None = option(
        None, "Drop faces with closer eyes. Default: 50; none for MS1M, Pose and face crops.", "PX", 0
    )
    max_nose_offset: float | None = option(
        None,
        "Drop faces whose nose is further from the eyes' midpoint. Default: 0.4; none for Pose and face crops.",
        "FRACTION",
        0,
    )
    size: int = option(113, "The side of a crop.", "PX", 33, 512)
    eye_spacing: int | None = option(None, "The eye distance after alignment. Default: the size.", "PX", 8, 1024)
    name: str | None = option(None, "The data set's name. Sets of one name share their identities.", "TEXT")
    pose_list: str | Path | None = option(None, "The Pose list. Default: found beside the photos.", "TXT")
    left_letter: Literal["L", "R"] = option("L", "The letter of UFPR's files that show the subject's left eye.")
    shard_size: int = option(4096, "The most faces in a shard.", "N", 1, 65536)
    seed: int = option(0, "Seeds the dealing of faces to shards.", "N", 0, 2**32 - 1)
    max_loss: float = option(0.05, "Fail when more of the photos are missing or broken.", "FRACTION", 0, 1)
    workers: int | None = option(
        None, "Worker processes. Default: one for each core, and at most 8 for each GPU that detects.", "N", 1, 1024
    )
    scheduler: str | None = option(None, "Run on the Dask scheduler at this address.", "ADDRESS")
    timeout: float = option(900.0, "End the build this long after Dask's last worker has left.", "SECONDS", 1)


@dataclass(frozen=True, kw_only=True)
class TrainOptions(Options):
    net: str = option("mobilenetv2", "squeezenet, mobilenetv2, resnet50, or module:factory.", "NAME")
    init: str | Path = option("scratch", "scratch, imagenet, or a run or model file to start from.", "NAME_OR_PATH")
    recipe: str | Path = option("paper", "paper, arcface, face, or a TOML file.", "NAME_OR_FILE")
    head: str | None = option(None, "Your own head, as module:factory. Default: the recipe's.", "NAME")
    epochs: int | None = option(None, "The most epochs. Default: the recipe's.", "N", 1)
    max_steps: int | None = option(None, "Stop at this step, and leave the schedule alone.", "N", 0)
    batch_size: int | None = option(
        None, "Crops in a step, over all ranks. Default: the recipe's, times the GPUs.", "GLOBAL", 2, 65536
    )
    seed: int = option(0, "Seeds the weights, the order and the augmentation.", "N", 0, 2**32 - 1)
    fold: int | None = option(None, "The fold whose lists to train on. UFPR needs it.", "N", 1, 3)
    max_identities: int | None = option(None, "Train on a seeded sample of this many identities.", "N", 2)
    max_faces: int | None = option(None, "Train on at most this many faces of each identity.", "N", 1)
    min_faces: int | None = option(None, "Leave out identities with fewer faces. Default: the recipe's.", "N", 1)
    eval_data: str | Path | None = option(None, "A set whose EER is measured after each epoch.", "SET")
    checkpoint_minutes: float = option(10.0, "Time between checkpoints.", "MINUTES", 0)
    cache: str | Path | None = option(
        None, "The folder for remote sets. Default: on the node's disk, in $TMPDIR or /var/tmp.", "DIR"
    )
    device: Device = option("auto", "Where to train.")
    compile: bool | None = option(None, "On a GPU, use torch.compile. Default: where it works.")
    fused: bool | None = option(
        None, "On a GPU, use our Triton kernels. Default: where they work, unless --no-compile is given."
    )
    cuda_graph: bool | None = option(None, "On GPUs, capture the step in a CUDA graph. Default: where it works.")
    compress_gradients: bool = option(False, "Exchange gradients between GPUs in 16 bits.")
    decoder: Decoder | None = option(
        None, "How a GPU run decodes JPEG. Default: hybrid; cpu for SqueezeNet where a rank has 12 cores."
    )
    timeout: float = option(600.0, "End the run when a rank makes no progress for this long.", "SECONDS", 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if ":" not in self.net:
            object.__setattr__(self, "net", self.net.lower())


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(Options):
    protocol: str | Path | None = option(
        None, "all-pairs, pose, ufpr, or a file of pairs. Default: chosen from the set.", "NAME_OR_FILE"
    )
    max_pairs: int = option(10_000_000, "all-pairs takes a seeded sample past this many.", "N", 100, 200_000_000)
    resamples: int = option(1000, "Bootstrap resamples of the subjects; 0 leaves the intervals out.", "N", 0, 10_000)
    seed: int = option(0, "Seeds the sample of pairs and the bootstrap.", "N", 0, 2**32 - 1)
    pictures: bool = option(True, "Show the worst errors in report.html. These are faces.")
    calibrate: bool | None = option(
        None, "Replace the thresholds that `compare` uses. Default: unless they are from a better or larger test."
    )
    trust_code: bool = option(False, TRUST_CODE)
    device: Device = option("auto", "Where networks and scoring run.")


@dataclass(frozen=True, kw_only=True)
class TuneOptions(Options):
    net: Literal["squeezenet", "mobilenetv2", "resnet50"] | None = option(None, "Default: all three, in turn.")
    batch_size: int = option(128, "The crops in a step on one GPU.", "N", 2, 65536)
    size: int = option(113, "The side of a crop.", "PX", 33, 512)
    minutes: float = option(5.0, "The time for each network.", "MINUTES", 0, 1440)
    out: str | Path | None = option(None, "The table. Default: the one that training reads for this card.", "JSON")
