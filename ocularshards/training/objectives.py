"""What a run learns: to tell the identities apart, and to follow a face model's descriptor of each crop's face.

Those descriptors were computed beforehand, and lie in a table on the device. So the step runs no second network. A
crop's row in the table travels in the upper half of its label, so a captured step needs no other input either.

An objective is a module made as `Objective(features, classes, **arguments)`, and called with the model's head, the
backbone's features and the labels. It gives a dict of means over the batch. Training minimises "loss" and logs any
"accuracy", and validation logs each entry as val_NAME. It must not ask the host for a value, or the step cannot be
captured.
"""

from collections.abc import Callable, Sequence
from itertools import combinations
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from msgspec import Meta
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from ocularshards.base.records import Record
from ocularshards.errors import OcularshardsError
from ocularshards.inference.descriptors import DescriptorFile, OfOtherPhotos
from ocularshards.inference.provenance import Provenance, check_agreement
from ocularshards.models.backbones.spec import construct, import_factory
from ocularshards.models.heads import logits_and_predictions
from ocularshards.options import Fraction
from ocularshards.shards.shardset import SetUnion, ShardSet

# The class of a crop whose identity is not known.
UNLABELLED = -1


class TeacherSpec(Record, frozen=True):
    """The recipe's [teacher] table, which counts with --teacher."""

    # With --teacher: the weight of 1 − cosine, beside the objective's loss.
    weight: Annotated[float, Meta(gt=0, le=1e4)] = 16.0


class Targets(NamedTuple):
    # Of unit length. Row 0 is zeros, for the crops that have none.
    table: Tensor
    # For each crop of the sets.
    rows: NDArray[np.int32]
    # The teacher's fingerprint, where a file says it.
    model: str | None = None

    def packed(self, crops: NDArray[np.integer], classes: NDArray[np.integer]) -> NDArray[np.int64]:
        """Return labels for the loader, which hold each crop's class and its row of the table."""
        return np.asarray((self.rows[crops].astype(np.int64) << 32) + classes, np.int64)


def read_targets(paths: Sequence[Path], sets: SetUnion, device: torch.device) -> Targets:
    """Read the descriptors of the sets' photos from files of one model. Each set needs one, and each file a set."""
    files = [DescriptorFile(path) for path in paths]
    for pair in combinations((Provenance(str(file.path), model=file.provenance.model) for file in files), 2):
        check_agreement(*pair, "A run has one teacher.")
    matches = [[_rows_in(file, each) for each in sets.sets] for file in files]
    for row in (*matches, *zip(*matches, strict=True)):
        if all(isinstance(each, OfOtherPhotos) for each in row):
            raise OcularshardsError(f"{row[0]} --teacher may be repeated, with a file for each set.")
    parts, places, count = [np.zeros(len(each), np.int32) for each in sets.sets], [], 0
    for file, found in zip(files, matches, strict=True):
        photos = np.zeros(len(file.sides), np.uint64)
        for rows, shards in zip(found, sets.sets, strict=True):
            if isinstance(rows, np.ndarray):
                own = np.where(rows >= 0, shards.photo_checksums()[rows], 0).max(axis=0)
                if (two := (photos != 0) & (own != 0) & (photos != own)).any():
                    raise OcularshardsError(
                        f"Row {two.argmax() + 1} of {file.path} names a photo in each of two data sets, and has no "
                        "checksum to tell which. Run `ocularshards embed` on each set again."
                    )
                photos = np.maximum(photos, own)
        places.append(np.where(photos != 0, count + np.cumsum(photos != 0), -1).astype(np.int32))
        count += int(np.count_nonzero(photos))
        for part, rows in zip(parts, found, strict=True):
            for crops in rows if isinstance(rows, np.ndarray) else ():
                part[crops[crops >= 0]] = places[-1][crops >= 0]
    table, is_target = None, np.zeros(count + 1, bool)
    for file, own_places in zip(files, places, strict=True):
        for at, values in file.batches(own_places[None]):
            table = torch.zeros(count + 1, values.shape[1], dtype=torch.float16) if table is None else table
            if values.shape[1] != table.shape[1]:
                raise OcularshardsError(f"The descriptors of {files[0].path} and {file.path} differ in length.")
            table[torch.from_numpy(at)] = functional.normalize(torch.from_numpy(values), eps=1e-30).half()
            is_target[at] = values.any(axis=1)
    assert table is not None
    rows, model = np.concatenate(parts), max((file.provenance.model or "" for file in files), default="")
    return Targets(table.to(device), rows * is_target[rows], model or None)


def _rows_in(file: DescriptorFile, shards: ShardSet) -> NDArray[np.int32] | OfOtherPhotos:
    try:
        return file.rows_in(shards)
    except OfOtherPhotos as error:
        return error


def unpacked(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Split packed labels into the classes and the rows of the table."""
    rows = (labels - UNLABELLED) >> 32
    return labels - (rows << 32), rows


def teacher_distance(predicted: Tensor, targets: Tensor) -> Tensor:
    """Return the mean of 1 − cosine. A crop without a target adds nothing."""
    targets = targets.float()
    cosines = (functional.normalize(predicted.float()) * targets).sum(1)
    return torch.where(targets.any(1), 1 - cosines, 0).mean()


class Classification(nn.Module):
    """Cross-entropy on the head's logits, and the accuracy in percent. Validation has no smoothing."""

    def __init__(self, features: int, classes: int, label_smoothing: Fraction = 0.0):
        super().__init__()
        self.label_smoothing = label_smoothing

    def forward(self, head: nn.Module, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        logits, predictions = logits_and_predictions(head, features, labels.clamp(min=0))
        smoothing = self.label_smoothing if self.training else 0.0
        loss = functional.cross_entropy(logits.float(), labels, ignore_index=UNLABELLED, label_smoothing=smoothing)
        labelled = labels != UNLABELLED
        accuracy = 100 * (predictions == labels).double().sum() / labelled.sum()
        # Both means are NaN for a batch without any label. Training skips such an accuracy.
        return {"loss": torch.where(labelled.any(), loss, 0), "accuracy": accuracy}


# By the name that objective.kind takes.
OBJECTIVES: dict[str, Callable[..., nn.Module]] = {"classification": Classification}


class ObjectiveSpec(Record, frozen=True):
    """The recipe's [objective] table."""

    # classification, or module:factory.
    kind: str = "classification"
    # The table's other keys.
    arguments: dict[str, Any] | None = None


def make_objective(spec: ObjectiveSpec, features: int, classes: int, label_smoothing: float) -> nn.Module:
    """Build an objective. The recipe's `label_smoothing`, unless it is 0, is one more argument."""
    arguments = dict(spec.arguments or {})
    if label_smoothing:
        arguments["label_smoothing"] = label_smoothing
    factory = OBJECTIVES.get(spec.kind) or import_factory(spec.kind)
    return construct(f"The objective {spec.kind}", factory, features, classes, **arguments)
