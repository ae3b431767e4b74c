"""An export from start to end."""

import tempfile
from pathlib import Path
from typing import Literal, overload

import onnx
from msgspec.structs import replace

from ocularshards.errors import OcularshardsError
from ocularshards.evaluation.trials import rows_needed
from ocularshards.evaluation.warnings import seen_before
from ocularshards.exporting.graph import save, to_onnx
from ocularshards.exporting.int8 import Int8Change, carried_over, measure, quantize, sample_trials
from ocularshards.files import OVERWRITE, StrPath, guard_file, local_path, publishing
from ocularshards.inference.compatibility import Provenance, check_agreement, check_geometry, mirroring
from ocularshards.inference.onnx_metadata import Metadata, read_metadata
from ocularshards.inference.thresholds import as_stored, by_cosines, load_thresholds
from ocularshards.models.files import fingerprint, is_onnx, model_path
from ocularshards.models.model import Model
from ocularshards.models.storage import load_model
from ocularshards.progress import log
from ocularshards.shards.shardset import ShardSet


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
    if metadata.thresholds is None:
        log.warning("%s has no thresholds, so the file will give scores without decisions. Evaluate it first.", run)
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
        change, scores = measure(files, shards, trials, mirrored=mirrored is not None)
        if thresholds:
            metadata = replace(metadata, thresholds=carried_over(thresholds, *scores))
        with publishing(out) as partial:
            save(onnx.load(files[1]), metadata, partial)
    return change
