"""Exporting a model as an ONNX graph that needs nothing of ours to run, in float32 or in int8."""

import io
import logging
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, overload

import numpy as np
import onnx
import onnxscript  # noqa: F401 (torch's exporter needs it, and would say so less clearly)
import torch
from msgspec.structs import replace
from onnxruntime import quantization

from ocularshards.base.files import OVERWRITE, SIGNATURE, StrPath, guard_file, local_path, publishing
from ocularshards.base.progress import Progress, log
from ocularshards.cropping.jpeg import Pixels
from ocularshards.errors import OcularshardsError, one_line, quoting
from ocularshards.evaluation.calibration import Scored
from ocularshards.evaluation.candidates import seen_before
from ocularshards.evaluation.protocols.pairs import distinct_photos, pairs_among
from ocularshards.evaluation.statistics import Bootstrap, eer_of, interval
from ocularshards.evaluation.trials import Faces, Trials, cosines_of, rows_needed, scorable
from ocularshards.hardware.onnx import open_session
from ocularshards.inference.descriptors import Floats
from ocularshards.inference.onnx import Metadata, OnnxDescriber, read_metadata
from ocularshards.inference.provenance import Provenance, check_agreement, check_geometry, mirroring
from ocularshards.inference.thresholds import Thresholds, as_stored, by_cosines, deciding, load_thresholds
from ocularshards.models.card import fingerprint, is_onnx, model_path
from ocularshards.models.model import Model, load_model
from ocularshards.shards.shardset import ShardSet
from ocularshards.shards.statistics import sample_crops

TOLERANCE = 1e-3
_CALIBRATION_CROPS = 256
# The test of int8 takes at most so many faces, and so many of one identity.
_FACES, _FACES_EACH = 1500, 12


@overload
def export(run: StrPath, out: StrPath, *, overwrite: bool = ..., trust_code: bool = ...) -> float: ...
@overload
def export(
    run: StrPath, out: StrPath, *, int8: Literal[True], data: StrPath, overwrite: bool = ..., trust_code: bool = ...
) -> Int8Change: ...
@overload
def export(
    run: StrPath, out: StrPath, *, int8: bool, data: StrPath | None, overwrite: bool = ..., trust_code: bool = ...
) -> float | Int8Change: ...
def export(
    run: StrPath,
    out: StrPath,
    *,
    int8: bool = False,
    data: StrPath | None = None,
    overwrite: bool = False,
    trust_code: bool = False,
) -> float | Int8Change:
    """Write ONNX that takes `crops` (uint8 RGB, N × size × size × 3) to `descriptors`.

    The file carries how crops are cut, and the thresholds that `evaluate` has measured. It is written only if ONNX
    Runtime agrees with PyTorch. Returns their difference, relative to the descriptors; or with `int8`, the change in
    EER and speed.

    Args:
        run: A run's folder, or a model file.
        out: The .onnx file to write.
        int8: Quantize the weights and activations, which is faster on a CPU.
        data: For `int8`, the folder or URL of a set to calibrate and test on.
        overwrite: Replace the export of another model.
        trust_code: Let a model of your own network or head import and call the `module:factory` that its file names.
    """
    out, path = local_path(out), model_path(run)
    guard_file(out, ".onnx")
    if is_onnx(path):
        raise OcularshardsError(f"{run} is an ONNX file already. Name the run that it was exported from.")
    if int8 != (data is not None):
        raise OcularshardsError("--int8 and --data go together: the set is what int8 is calibrated and tested on.")
    own = fingerprint(path)
    if not overwrite and out.exists() and out.stat().st_size:
        earlier = read_metadata({entry.key: entry.value for entry in onnx.load(out).metadata_props}, out)
        check_agreement(Provenance(str(run), model=own), Provenance(str(out), model=earlier.model or "?"), OVERWRITE)
    model = load_model(run, trust_code=trust_code)
    card = model.card
    thresholds = as_stored(by_cosines(load_thresholds(path, own), card.geometry))
    metadata = Metadata(card.geometry, card.asymmetry, card.fold, card.teacher_length, card.was_taught, own, thresholds)
    if not deciding(by_cosines(thresholds, card.geometry)):
        log.warning(
            "%s has no thresholds that decide, so the file will give scores without decisions. Evaluate it first.", run
        )
    if data is not None:
        return _export_int8(model, metadata, str(run), ShardSet(data), out)
    graph, difference = to_onnx(model, run)
    with publishing(out) as partial:
        save(graph, metadata, partial)
    return difference


def _export_int8(model: Model, metadata: Metadata, name: str, shards: ShardSet, out: Path) -> Int8Change:
    check_geometry(model.card, shards, name)
    trials, mirrored = sample_trials(shards), mirroring(name, model.card, shards)
    kinds = by_cosines(metadata.thresholds, model.card.geometry)
    thresholds = kinds.pop(len(trials.first), None)
    for cosines in kinds:
        given = f"the pairs of {shards.name} have {len(trials.first)}"
        mismatch = f"The thresholds of {name} are for {cosines} eye(s), and {given}."
        if thresholds is None:
            raise OcularshardsError(f"{mismatch} Give --data a set like the one that it was evaluated on.")
        log.warning("%s Only its thresholds for such pairs go into the file.", mismatch)
    notes = seen_before(name, model.card, shards, rows_needed([trials], len(shards)))
    if shards.manifest.synthetic:
        notes.append("These faces are synthetic. The EERs say nothing about real ones.")
    for note in filter(None, [*notes, mirrored]):
        log.warning("%s", note)
    with tempfile.TemporaryDirectory() as scratch:
        files = Path(scratch, "float32.onnx"), Path(scratch, "int8.onnx")
        save(to_onnx(model, name)[0], metadata, files[0])
        quantize(*files, shards, mirrored=mirrored is not None)
        change, (before, after) = measure(files, shards, trials, mirrored=mirrored is not None)
        if thresholds:
            moved = carried_over(thresholds, before.scores, after.scores)
            metadata = replace(metadata, thresholds=replace(moved, quality=thresholds.quality and after.quality))
        with publishing(out) as partial:
            save(onnx.load(files[1]), metadata, partial)
    return change


def to_onnx(model: Model, name: object) -> tuple[onnx.ModelProto, float]:
    """Return the graph, and how far ONNX Runtime's descriptors are from PyTorch's. Errors call the model `name`."""
    model = model.to(memory_format=torch.contiguous_format)
    size = model.card.geometry.size
    crops = torch.randint(256, (5, size, size, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        # The exporter prints whole graphs where it fails.
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            program = torch.onnx.export(
                model,
                (crops[:2],),
                input_names=["crops"],
                output_names=["descriptors"],
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise OcularshardsError(f"PyTorch cannot export {name} ({one_line(error.__cause__ or error)}).") from None
    assert program is not None
    for node in program.model.graph.all_nodes():
        # The exporter notes the stack trace of each operation, with the paths of this machine.
        node.metadata_props.clear()
    graph = program.model_proto
    session = open_session(Path(str(name)), None, graph.SerializeToString())
    theirs = torch.cat([torch.from_numpy(session.run(None, {"crops": part.numpy()})[0]) for part in crops.split(4)])
    with torch.no_grad():
        ours = model(crops)
    difference = float((theirs - ours).norm() / ours.norm().clamp(min=1e-30))
    if not difference < TOLERANCE:
        raise OcularshardsError(
            f"ONNX Runtime's descriptors differ from PyTorch's by {difference:.1e}. Nothing was written."
        )
    return graph, difference


def save(graph: onnx.ModelProto, metadata: Metadata, path: Path) -> None:
    graph.doc_string = SIGNATURE
    onnx.helper.set_model_props(graph, metadata.as_texts())
    path.write_bytes(graph.SerializeToString())


@dataclass(frozen=True, slots=True)
class Int8Change:
    """What int8 changes on a sample of a set. Each pair is the figure for float32, and then that for int8."""

    faces: int
    # By cosine, in percent; and the 95% interval of their difference, from resampling the subjects.
    eers: tuple[float, float]
    eer_interval: list[float] | None
    # On this machine's processor.
    crops_per_second: tuple[float, float]


class _Crops(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, crops: Pixels):
        self._inputs = ({"crops": crops[at : at + 4]} for at in range(0, len(crops), 4))

    def get_next(self) -> dict[str, Pixels] | None:
        return next(self._inputs, None)


def quantize(source: Path, target: Path, shards: ShardSet, *, mirrored: bool) -> None:
    """Write int8, with a scale for each channel of weights, and the activations' ranges on the set's crops.

    Weights take 7 bits. With 8, sums of their products saturate on x86 processors that lack VNNI.
    """
    crops = np.ascontiguousarray(np.stack(sample_crops(shards, _CALIBRATION_CROPS))[:, :, :: -1 if mirrored else 1])
    nodes = onnx.load(source).graph.node
    convolutions = [at for at, node in enumerate(nodes) if node.op_type == "Conv"]
    # The first two have few weights and no redundancy. In MobileNetV2, rounding them costs more than all the rest.
    in_float = [node.name for node in nodes[: convolutions[2]]] if len(convolutions) > 2 else []
    with quoting("ONNX Runtime cannot quantize this network"), _without_root_log():
        quantization.quantize_static(
            source,
            target,
            _Crops(crops),
            per_channel=True,
            reduce_range=True,
            nodes_to_exclude=in_float,
            activation_type=quantization.QuantType.QUInt8,
        )


@contextmanager
def _without_root_log() -> Iterator[None]:
    """Drop the advice that the quantizer gives to the root logger, which would also gain a handler."""
    root = logging.getLogger()
    handlers, root.handlers = root.handlers, [logging.NullHandler()]
    try:
        yield
    finally:
        root.handlers = handlers


def sample_trials(shards: ShardSet) -> Trials:
    """Return all pairs among some faces of some identities."""
    if shards.manifest.has_only_pairs:
        raise OcularshardsError(f"{shards.name} has no identities. --data needs a set of labelled images.")
    faces, rng = Faces.of(shards), np.random.default_rng(0)
    order = rng.permutation(distinct_photos(faces, shards))
    turns = rng.permutation(faces.labels.max() + 1)[faces.labels[order]]
    order, turns = order[np.argsort(turns, kind="stable")], np.sort(turns)
    order = order[np.arange(len(turns)) - np.searchsorted(turns, turns) < _FACES_EACH][:_FACES]
    trials, _ = pairs_among(faces, order[np.argsort(faces.labels[order], kind="stable")], _FACES**2, 0)
    return scorable(trials, np.ones(len(shards), bool), shards)


def measure(
    files: tuple[Path, Path], shards: ShardSet, trials: Trials, *, mirrored: bool
) -> tuple[Int8Change, tuple[Scored, ...]]:
    """Return the change from the first file to the second, and each one's scores."""
    rows = rows_needed([trials], len(shards))
    bootstrap = Bootstrap(trials, shards.labels, 1000, 0)

    def test(path: Path) -> tuple[Scored, float, float]:
        model, started = OnnxDescriber(path, "cpu"), time.perf_counter()
        descriptors = model.describe_rows(shards, rows, progress.advance, mirrored=mirrored)
        rate = len(rows) / (time.perf_counter() - started)
        scores = cosines_of(trials, rows, descriptors)
        scored = Scored(lambda: model, shards, mirrored, trials, rows, descriptors, scores)
        return scored, eer_of(scores, trials.genuine), rate

    # A remote set is fetched before either is timed.
    for _ in shards.scan(rows):
        pass
    with Progress("Comparing int8 with float32", 2 * len(rows), "crops") as progress:
        scored, eers, rates = zip(*map(test, files), strict=True)
    before, after = (bootstrap(each.scores).get("eer", np.empty(0)) for each in scored)
    return Int8Change(len(rows) // len(trials.first), eers, interval(after - before), rates), scored


def carried_over(thresholds: Thresholds, before: Floats, after: Floats) -> Thresholds:
    """Move each threshold as far as the scores of its rank have moved, so that it passes as many pairs."""
    before, after = np.sort(before), np.sort(after)

    def moved(score: float) -> float:
        return score + float(np.interp(score, before, after - before))

    tail = thresholds.tail
    return replace(
        thresholds,
        measured_on=f"{thresholds.measured_on} That was before quantizing.",
        points={name: replace(point, score=moved(point.score)) for name, point in thresholds.points.items()},
        tail=tail and replace(tail, scores=(moved(tail.scores[0]), moved(tail.scores[1]))),
        genuine=tuple(map(moved, thresholds.genuine)),
        one_eye=thresholds.one_eye and carried_over(thresholds.one_eye, before, after),
    )
