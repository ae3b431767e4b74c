"""A model's file and its card, which says how to rebuild the model and what it has seen. Neither needs torch."""

from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, structs

from ocularshards.base.files import StrPath, local_path, sha256
from ocularshards.base.kinds import ARCHIVES, kind_among
from ocularshards.base.records import Record, decode
from ocularshards.errors import OcularshardsError, needs
from ocularshards.hardware.onnx_files import whole_checksum
from ocularshards.shards.format import SYNTHETIC, Geometry

FORMAT_VERSION = 3
TIMM = "timm:"
# The `net` of a run that has started from a face model, whose layers its card holds.
FACE_MODEL = "face-model"
# The files in a run's folder.
MODEL, CHECKPOINT, RUN, METRICS = "model.safetensors", "checkpoint.pt", "run.json", "metrics.jsonl"
CARD_KEY = "ocularshards"
_FOREIGN = (
    "which do not say what network they are for. To train from them, load them in a function that builds the network, "
    "and pass --net module:function without --init. To use a face model as it is, export it to ONNX."
)
_PICKLED = ("torch", "pickle")
# Files that are mistaken for models, by their kinds.
_OTHER_FILES = {
    **dict.fromkeys(
        _PICKLED, f"holds weights that PyTorch or pickle saved, {_FOREIGN} `train --init` reads those of an iresnet."
    ),
    "keras": "is a model of Keras or TensorFlow. Convert it to ONNX.",
    **dict.fromkeys(ARCHIVES, "is an archive. Unpack it, and name the model in it."),
    "pointer": "is Git LFS's pointer to a model. Run `git lfs pull` for the model itself.",
    "web page": "is a web page. Download the model's raw file.",
    "parquet": "is a Parquet table, such as a gallery. Name a run or an ONNX file in its place.",
    "photo": "is a photo. Name a run or an ONNX file in its place.",
    "empty": "is empty. Copy the model again.",
}


def is_factory(name: str) -> bool:
    """Return whether `name` is the user's own code, as module:factory."""
    return ":" in name and not name.startswith(TIMM)


def pretraining_of(net: str) -> str:
    """Return what the network's own pretrained weights are called. Those of timm may be from any data."""
    return "its pretrained weights" if net.startswith(TIMM) else "imagenet"


class HeadSpec(Record, frozen=True):
    """The recipe's [head] table."""

    # softmax, arcface, cosface, adaface, or module:factory.
    kind: str = "softmax"
    # For a margin head: what the cosines are multiplied by.
    scale: Annotated[float, Meta(gt=0, le=256)] = 32.0
    # For a margin head: its margin.
    margin: Annotated[float, Meta(ge=0, le=1)] = 0.3
    # For a margin head: the descriptor's length. With 0, it is the batch-normalised features.
    embedding: Annotated[int, Meta(ge=0, le=8192)] = 0
    # For a margin head: the share of the features that is dropped in training.
    dropout: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    # For a factory, the table's other keys. Format 1 has none.
    arguments: dict[str, Any] | None = None

    @property
    def is_factory(self) -> bool:
        return ":" in self.kind


class Layer(Record, frozen=True, array_like=True):
    """A layer of a face model's graph."""

    kind: Literal["conv", "norm", "prelu", "relu", "sigmoid", "max", "mean", "sum", "product"]
    # The places of the layers that it reads, with -1 for the image.
    inputs: tuple[int, ...]
    # Those of torch's module of that kind.
    arguments: tuple[int | tuple[int, ...], ...]


class FaceModel(Record, frozen=True):
    """The face model that a run, or one before it, has started from."""

    file: str
    fingerprint: str
    # What --net may call it, where the file is PyTorch's.
    net: str | None
    # The side of its aligned faces.
    size: int
    # Those that are trained on.
    layers: tuple[Layer, ...]


class Card(Record, frozen=True):
    """The metadata of a model file."""

    net: str
    head: HeadSpec
    geometry: Geometry
    # The training set's `Manifest.people`, the identity of each class, and which way its crops face.
    people: str
    identities: list[str]
    asymmetry: list[float]
    # By data set, the identities that the models before this one were trained on, and those of unlabelled sets.
    earlier: dict[str, list[str]]
    # The fold, if this model or one before it was trained on one.
    fold: int | None
    # Runs that differ only in their seed and fold share this.
    family: str
    seed: int
    step: int = 0
    # A `photo_sample` of what this model and those before it were trained on. Format 1 has none.
    photos: bytes | None = None
    # The recipe's [net] table. Format 1 has none.
    net_arguments: dict[str, Any] | None = None
    # After training on sets of several names, `people` joins those, and this has the one of each class.
    people_of_classes: list[str] | None = None
    # The length of the descriptors of a face model that it has learned from.
    teacher_length: int | None = None
    # That model's fingerprint, where its descriptors said it, and whether a model before this one had a teacher.
    # Formats 1 and 2 say neither.
    teacher: str | None = None
    earlier_teacher: bool = False
    face_model: FaceModel | None = None
    format_version: int = FORMAT_VERSION

    @classmethod
    def blank(cls, net: str, geometry: Geometry, **fields: Any) -> Card:
        """Return the card of a model of whose training nothing is known, but for any `fields`."""
        unknown = cls(net, HeadSpec(), geometry, "", [], [], {}, None, net, 0)
        return structs.replace(unknown, **fields)

    @property
    def factories(self) -> list[str]:
        """The user's own code that building the model runs, as module:factory."""
        return [name for name in (self.net, self.head.kind) if is_factory(name)]

    @property
    def classes(self) -> list[tuple[str, str]]:
        """The data set that each class comes from, and its identity's name there."""
        return list(zip(self.people_of_classes or [self.people] * len(self.identities), self.identities, strict=True))

    @property
    def is_synthetic(self) -> bool:
        """Whether it was trained on synthetic faces."""
        return any(people.startswith(SYNTHETIC) for people in self.seen)

    @property
    def was_taught(self) -> bool:
        """Whether it, or a model before it, has learned from a face model."""
        return self.earlier_teacher or bool(self.face_model or (self.teacher_length and self.step))

    @property
    def seen_photos(self) -> bytes:
        """The sample of the photos that it has seen. In format 2, a run without a step lists those of its set too."""
        return self.photos if self.photos and (self.step or self.earlier) else b""

    @property
    def seen(self) -> dict[str, list[str]]:
        """The identities that this model and those before it were trained on, by data set."""
        seen = {people: set(identities) for people, identities in self.earlier.items()}
        for people, identity in self.classes if self.step else ():
            seen.setdefault(people, set()).add(identity)
        return {people: sorted(identities) for people, identities in seen.items()}


def model_path(run: StrPath) -> Path:
    """Return the model file of a run, or `run` itself where that is one. A file of another kind is named as such."""
    path = local_path(run)
    if path.is_dir():
        if not (path / MODEL).is_file():
            raise OcularshardsError(f"{path} is not a run: it has no {MODEL}. `ocularshards train` makes one.")
        path /= MODEL
    if not path.is_file():
        raise OcularshardsError(f"There is no run or model at {path}.")
    if _is_checkpoint(path):
        raise OcularshardsError(f"{path} is only for resuming its run. Name the run's folder, {path.parent}.")
    if cause := _OTHER_FILES.get(kind_among(["safetensors", *_OTHER_FILES], path) or ""):
        raise OcularshardsError(f"{path} {cause}")
    return path


def is_onnx(path: Path) -> bool:
    """Return whether a file is ONNX. Its name decides only where its content does not."""
    by_name = "onnx" if path.suffix.lower() == ".onnx" else None
    return path.is_file() and (kind_among(["safetensors", "onnx"], path) or by_name) == "onnx"


def is_face_model(path: Path) -> bool:
    """Return whether a file is of a kind that face models come in: ONNX, or weights that PyTorch has saved."""
    is_pickled = path.is_file() and kind_among(["safetensors", *_PICKLED], path) in _PICKLED
    return is_onnx(path) or (is_pickled and not _is_checkpoint(path))


def _is_checkpoint(path: Path) -> bool:
    return path.name == CHECKPOINT and path.with_name(MODEL).is_file()


def read_card(run: StrPath) -> Card:
    path = model_path(run)
    if not kind_among(["safetensors"], path):
        raise OcularshardsError(f"{path} is not a safetensors file, as a run's model is. Name a run's folder.")
    with needs("eval"):
        import safetensors
    try:
        with safetensors.safe_open(path, "np") as file:
            text = (file.metadata() or {}).get(CARD_KEY)
    except safetensors.SafetensorError as error:
        raise OcularshardsError(f"{path} is damaged or cut off: {error}") from None
    if text is None:
        raise OcularshardsError(f"{path} was not written by ocularshards. It holds weights, {_FOREIGN}")
    return decode(text, Card, FORMAT_VERSION, path)


def check_trust(card: Card, path: Path, *, trust_code: bool) -> None:
    if card.factories and not trust_code:
        raise OcularshardsError(
            f"Loading {path} would import and run {' and '.join(card.factories)}. If you trust that code, pass "
            "--trust-code, or trust_code=True in Python."
        )


def fingerprint(path: Path) -> str:
    """Return what names a model's weights, with any that an ONNX file keeps in other files."""
    return (whole_checksum(path) if is_onnx(path) else sha256(path))[:16]
