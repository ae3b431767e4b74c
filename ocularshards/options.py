"""The options of each command. The command line and its help are generated from these records."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Literal, get_args

from msgspec import Meta

from ocularshards.base.files import local_path
from ocularshards.base.records import check_fields

SIZE, ALIGNED_SIZE = 113, 112
DEFAULT_RECIPE, FACE_MODEL_RECIPE = "arcface", "finetune"
DEFAULT_FPIR = 0.01
Degradation = Literal["mask", "blur", "pixels", "dark"]
Device = Literal["auto", "cpu", "cuda"]
Decoder = Literal["hybrid", "hardware", "cpu"]
Seed = Annotated[int, Meta(ge=0, le=2**32 - 1)]
Side = Annotated[int, Meta(ge=33, le=512)]
BatchSize = Annotated[int, Meta(ge=2, le=65536)]
Count = Annotated[int, Meta(ge=1)]
NonNegative = Annotated[float, Meta(ge=0)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Gigabytes = Annotated[float, Meta(gt=0, le=1e9)]
Timeout = Annotated[float, Meta(ge=1)]
CACHE = "The folder for what is fetched of remote sets. Default: on the node's disk, in $TMPDIR or /var/tmp."
CACHE_LIMIT = "The most that the cache may take. Default: four fifths of the disk's room."
TRUST_CODE = "Let a model of your own network or head import and run the module:factory that its file names."


def option[T](default: T, help: str, metavar: str | None = None) -> T:
    return field(default=default, metadata={"help": help, "metavar": metavar})


def flag(name: str) -> str:
    """Return a field's name on the command line."""
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Options:
    def __post_init__(self) -> None:
        for name, value in check_fields(self, flag).items():
            object.__setattr__(self, name, value)
        for entry in fields(self):
            if Path in get_args(entry.type) and entry.metadata["metavar"] != "SET":
                for location in _each(getattr(self, entry.name)):
                    local_path(location)


def _each(locations: tuple[str, ...] | str | Path | None) -> tuple[str | Path, ...]:
    return locations if isinstance(locations, tuple) else () if locations is None else (locations,)


@dataclass(frozen=True, kw_only=True)
class LandmarkOptions(Options):
    """What the images show, and where the eyes of a photo are taken from."""

    format: str | None = option(
        None,
        "eyes for images of one eye, or a layout such as folders, webdataset, vggface2, ms1m, ufpr or bin. "
        "Default: recognised.",
        "NAME",
    )
    labels: str | Path | None = option(
        None, "A table of file and identity. It may have side, face and any attributes too.", "TABLE"
    )
    pattern: str | None = option(
        None, r"The same from each file's path, by named groups as in (?P<identity>\w+)_\d+.", "REGEX"
    )
    side: Literal["left", "right"] | None = option(None, "The subject's eye that all images of one eye show.")
    left_letter: Literal["L", "R"] = option("L", "The letter that stands for the subject's left eye.")
    landmarks: str | Path | None = option(None, "A landmark table, or a set's faces.parquet.", "CSV")
    detect: Literal["never", "missing", "always"] | None = option(
        None, "When to detect landmarks. Default: never where there is a table, and otherwise always."
    )
    detector: str | Path = option(
        "buffalo_sc",
        "One of insightface's model packs (its weights are non-commercial), or a SCRFD or RetinaFace ONNX file.",
        "NAME_OR_ONNX_FILE",
    )
    check_landmarks: bool = option(True, "Check that the photos show faces, and that a table's landmarks fit them.")
    colours: Literal["rgb", "bgr"] | None = option(
        None, "bgr swaps red and blue back. Default: rgb, but a folder of blue faces is refused."
    )
    device: Device = option("auto", "Where networks run.")

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "format", self.format and self.format.lower())


@dataclass(frozen=True, kw_only=True)
class BuildOptions(LandmarkOptions):
    split: Literal["train", "test", "pose"] | None = option(
        None, "The part of VGGFace2. Default: the one that SOURCE names, else train."
    )
    crop: Literal["eyes", "face", "aligned"] = option(
        "eyes", "Two eye crops a photo, a loose face for pretraining, or the aligned face that face models take."
    )
    keep_all: bool = option(False, "Turn the filters on size and pose off.")
    min_eye_distance: NonNegative | None = option(
        None, "Drop faces with closer eyes. Default: 50; none for aligned faces, Pose and face crops.", "PX"
    )
    max_nose_offset: NonNegative | None = option(
        None,
        "Drop faces whose nose is further from the eyes' midpoint. Default: 0.4; none for Pose and face crops.",
        "FRACTION",
    )
    size: Side | None = option(None, "The side of a crop. Default: 113, or 112 for aligned faces.", "PX")
    eye_spacing: Annotated[int, Meta(ge=8, le=1024)] | None = option(
        None, "The eye distance after alignment. Default: the size.", "PX"
    )
    name: str | None = option(None, "The data set's name. Sets of one name share their identities.", "TEXT")
    pose_list: str | Path | None = option(None, "The Pose list. Default: found beside the photos.", "TXT")
    shard_size: Annotated[int, Meta(ge=1, le=65536)] = option(4096, "The most faces in a shard.", "N")
    seed: Seed = option(0, "Seeds the dealing of faces to shards.", "N")
    max_loss: Fraction = option(0.05, "Fail when more of the photos are missing or broken.", "FRACTION")
    workers: Annotated[int, Meta(ge=1, le=1024)] | None = option(
        None, "Worker processes. Default: one for each core.", "N"
    )
    scheduler: str | None = option(None, "Run on the Dask scheduler at this address.", "ADDRESS")
    timeout: Timeout = option(900.0, "End the build this long after Dask's last worker has left.", "SECONDS")


@dataclass(frozen=True, kw_only=True)
class SplitOptions(Options):
    test_identities: Annotated[float, Meta(gt=0, lt=1)] = option(0.2, "The test set's share of them.", "FRACTION")
    seed: Seed = option(0, "Seeds the choice of identities.", "N")


@dataclass(frozen=True, kw_only=True)
class OverlapOptions(Options):
    model: str | Path | None = option(None, "Also list people whom this model finds alike.", "RUN_OR_ONNX")
    trust_code: bool = option(False, TRUST_CODE)
    device: Device = option("auto", "Where the model runs.")


@dataclass(frozen=True, kw_only=True)
class TrainOptions(Options):
    net: str = option(
        "mobilenetv2",
        "squeezenet, mobilenetv2, resnet50, mobilefacenet, iresnet18, iresnet34, iresnet50, iresnet100, timm:NAME, or "
        "module:factory.",
        "NAME",
    )
    init: str | Path | None = option(
        None,
        "scratch, imagenet (or pretrained), a run or model file, or a face model: an ONNX file, which gives the "
        "network too, or the weights of arcface_torch or AdaFace. "
        "Default: scratch, unless --net names weights, as timm:resnet18.a1_in1k does.",
        "NAME_OR_PATH",
    )
    recipe: str | Path | None = option(
        None,
        f"arcface, finetune, paper, face, or a TOML file. Default: {DEFAULT_RECIPE}; {FACE_MODEL_RECIPE} for a start "
        "from a face model; or the recipe of a run that has begun.",
        "NAME_OR_FILE",
    )
    set: tuple[str, ...] = option(
        (), "Change a key of the recipe, as in optimizer.weight_decay=0.05. May be repeated.", "KEY=VALUE"
    )
    head: str | None = option(
        None, "softmax, arcface, cosface, adaface, or module:factory. Default: the recipe's.", "NAME"
    )
    epochs: Count | None = option(None, "The most epochs. Default: the recipe's.", "N")
    max_steps: Annotated[int, Meta(ge=0)] | None = option(
        None, "Stop at this step, without shortening the schedule of rates.", "N"
    )
    batch_size: BatchSize | None = option(
        None, "Crops in a step, over all ranks. Default: the recipe's, times the GPUs.", "GLOBAL"
    )
    seed: Seed = option(0, "Seeds the weights, the order and the augmentation.", "N")
    fold: Count | None = option(None, "The fold whose lists to train on. A set with folds needs it.", "N")
    max_identities: Annotated[int, Meta(ge=2)] | None = option(
        None, "Train on a seeded sample of this many identities.", "N"
    )
    max_faces: Count | None = option(None, "Train on at most this many faces of each identity.", "N")
    teacher: tuple[str, ...] | str | Path | None = option(
        (),
        "Learn from a face model's descriptors of the same photos. May be repeated, with a file for each set.",
        "DESCRIPTORS.parquet",
    )
    unlabelled: tuple[str, ...] = option((), "A set to which only the teacher's loss applies. May be repeated.", "SET")
    exclude: str | Path | None = option(
        None, "Leave out the identities that `overlap` has listed, or those in any list.", "CSV"
    )
    min_faces: Count | None = option(None, "Leave out identities with fewer faces. Default: the recipe's.", "N")
    eval_data: str | Path | None = option(None, "A set whose EER is measured after each epoch.", "SET")
    checkpoint_minutes: NonNegative = option(10.0, "Time between checkpoints.", "MINUTES")
    cache: str | Path | None = option(None, CACHE, "DIR")
    cache_limit: Gigabytes | None = option(None, CACHE_LIMIT, "GB")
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
    timeout: Timeout = option(600.0, "End the run when a rank makes no progress for this long.", "SECONDS")

    def __post_init__(self) -> None:
        super().__post_init__()
        if ":" not in self.net:
            object.__setattr__(self, "net", self.net.lower())

    @property
    def teachers(self) -> list[Path]:
        return list(map(Path, _each(self.teacher)))


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(Options):
    protocol: str | Path | None = option(
        None, "all-pairs, pose, ufpr, identification, or a file of pairs. Default: chosen from the set.", "NAME_OR_FILE"
    )
    gallery: str | Path | None = option(
        None, "For identification: a list of photos, or a folder of the set's source. Default: each first face.", "LIST"
    )
    faces: str | Path | None = option(
        None,
        "For identification: enrol these descriptors of whole faces, from the models' teacher.",
        "DESCRIPTORS.parquet",
    )
    by: str | None = option(None, "Also give the rates of each group in this column of the set's index.", "COLUMN")
    degrade: tuple[Degradation, ...] = option(
        (), "Also give the rates with a painted mask, blur, few pixels or poor light. May be repeated."
    )
    max_pairs: Annotated[int, Meta(ge=100, le=200_000_000)] = option(
        10_000_000, "all-pairs takes a seeded sample past this many.", "N"
    )
    resamples: Annotated[int, Meta(ge=0, le=10_000)] = option(
        1000, "Bootstrap resamples of the subjects; 0 leaves the intervals out.", "N"
    )
    seed: Seed = option(0, "Seeds the sample of pairs and the bootstrap.", "N")
    fusion: bool = option(True, "Also add up the scores of several models.")
    pictures: bool = option(True, "Show the worst errors in report.html. These are faces.")
    calibrate: bool | None = option(
        None, "Replace the model's thresholds. Default: only those from the training people, or that decide nothing."
    )
    cache: str | Path | None = option(None, CACHE, "DIR")
    cache_limit: Gigabytes | None = option(None, CACHE_LIMIT, "GB")
    trust_code: bool = option(False, TRUST_CODE)
    device: Device = option("auto", "Where networks and scoring run.")


@dataclass(frozen=True, kw_only=True)
class TuneOptions(Options):
    net: str | None = option(None, "Default: each network that has fused kernels, in turn.", "NAME")
    batch_size: BatchSize = option(128, "The crops in a step on one GPU.", "N")
    size: Side = option(113, "The side of a crop.", "PX")
    minutes: Annotated[float, Meta(ge=0, le=1440)] = option(5.0, "The time for each network.", "MINUTES")
    out: str | Path | None = option(None, "The table. Default: the one that training reads for this card.", "JSON")
