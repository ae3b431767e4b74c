"""The card of a model: how to rebuild it, and what it has seen. Reading one needs no torch."""

from typing import Annotated, Any

from msgspec import Meta

from ocularshards.records import Record
from ocularshards.shards.manifest import SYNTHETIC, Geometry

FORMAT_VERSION = 3
TIMM = "timm:"


def is_factory(name: str) -> bool:
    """Whether `name` is the user's own code, as module:factory."""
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
    format_version: int = FORMAT_VERSION

    @property
    def factories(self) -> list[str]:
        """The user's own code that building the model runs, as module:factory."""
        return [name for name in (self.net, self.head.kind) if is_factory(name)]

    @property
    def classes(self) -> list[tuple[str, str]]:
        """For each class, whose people it is of, and its identity's name there."""
        return list(zip(self.people_of_classes or [self.people] * len(self.identities), self.identities, strict=True))

    @property
    def is_synthetic(self) -> bool:
        """Whether it was trained on synthetic faces."""
        return any(people.startswith(SYNTHETIC) for people in self.seen)

    @property
    def was_taught(self) -> bool:
        """Whether it, or a model before it, has learned from a face model."""
        return self.earlier_teacher or bool(self.teacher_length and self.step)

    @property
    def seen_photos(self) -> bytes:
        """The sample of the photos that it has seen. In format 2, a run without a step lists those of its set too."""
        return self.photos if self.photos and (self.step or self.earlier) else b""

    @property
    def seen(self) -> dict[str, list[str]]:
        """By data set, the identities that this model and those before it were trained on."""
        seen = {people: set(identities) for people, identities in self.earlier.items()}
        for people, identity in self.classes if self.step else ():
            seen.setdefault(people, set()).add(identity)
        return {people: sorted(identities) for people, identities in seen.items()}
