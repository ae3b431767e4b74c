"""What is evaluated: runs, baselines that need no training, and files of descriptors made elsewhere."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_hexdigest

from ocularshards import __version__
from ocularshards.base.files import StrPath, local_path
from ocularshards.base.progress import Progress
from ocularshards.errors import OcularshardsError, needs
from ocularshards.evaluation.results import MODEL_NAME, Note, Severity, grouped, listing
from ocularshards.evaluation.trials import Trials
from ocularshards.inference.baselines import EyeBand
from ocularshards.inference.describer import Describer, card_of, open_model
from ocularshards.inference.descriptors import DescriptorFile, Floats, write_descriptors
from ocularshards.inference.provenance import check_geometry, has_other_spacing, mirroring
from ocularshards.models.card import MODEL, TIMM, Card, check_trust, fingerprint, is_onnx, model_path
from ocularshards.options import Device, EvaluateOptions
from ocularshards.shards.shardset import ShardSet
from ocularshards.shards.statistics import overlap
from ocularshards.tables.names import name_key

_BAND_NOTE = Note(
    f"{MODEL_NAME} is a face model that is shown only the band of the eyes. It may have seen the test people.",
    Severity.DOUBTFUL,
)


class Warnings(NamedTuple):
    notes: list[Note]
    # Whether none of the people or photos were in its training, as far as is known.
    is_unseen: bool
    # Whether the crops are to be mirrored for it.
    mirrored: bool


@dataclass(frozen=True, slots=True)
class Candidate:
    name: str
    path: Path
    # It has one of these three. Only a model with a card gets thresholds: `compare` uses no baseline as such.
    card: Card | None = None
    file: DescriptorFile | None = None
    baseline: Literal["eye band", "pretrained features"] | None = None

    def takes(self, trials: Trials) -> bool:
        """Return whether it is scored on these trials. One trained on a fold has seen the others' test subjects."""
        return trials.fold is None or self.card is None or self.card.fold in (None, trials.fold)

    def descriptors(
        self, shards: ShardSet, rows: NDArray[np.integer], cache: Path, device: Device, *, mirrored: bool
    ) -> tuple[NDArray[np.integer], Floats]:
        """Return rows that include `rows`, and their descriptors. A built-in network's are kept in `cache`."""
        if self.file:
            return self.file.read(shards)
        if self.card and self.card.factories:
            # There is no telling whether their code, or any that it calls, has changed since.
            return rows, self._describe(shards, rows, device, mirrored)
        return self._cached(shards, rows, cache, device, mirrored)

    def batches(
        self,
        shards: ShardSet,
        rows: NDArray[np.integer],
        device: Device,
        *,
        mirrored: bool,
        as_faces: bool = False,
    ) -> Iterator[tuple[NDArray[np.integer], Floats]]:
        """Yield the descriptors of `rows` a few at a time, in any order, with none kept."""
        if self.file:
            known = self.file.rows_in(shards)
            return self.file.batches(np.where(np.isin(known, rows), known, -1))
        described = self.model(shards, device, as_faces=as_faces).scan(shards, rows, mirrored=mirrored)
        return ((rows[places], values) for places, values in described)

    def warnings(self, shards: ShardSet, rows: NDArray[np.integer]) -> Warnings:
        """Return what its results on these rows must be read with."""
        if self.card is None:
            return Warnings([_BAND_NOTE] if self.baseline == "eye band" else [], is_unseen=True, mirrored=False)
        seen, mirrored = seen_before(MODEL_NAME, self.card, shards, rows), mirroring(MODEL_NAME, self.card, shards)
        notes = [Note(text, Severity.INVALID) for text in seen]
        notes += [Note(text, Severity.DOUBTFUL) for text in mismatches(MODEL_NAME, self.card, shards)]
        notes += [Note(mirrored)] if mirrored else []
        return Warnings(notes, is_unseen=not seen, mirrored=mirrored is not None)

    def model(self, shards: ShardSet, device: Device, *, as_faces: bool = False) -> Describer:
        geometry = shards.manifest.options.geometry
        if self.baseline and as_faces:
            raise OcularshardsError(f"{self.name} has had no teacher, so it cannot be matched with faces.")
        if self.baseline == "pretrained features":
            from ocularshards.inference.torch import PretrainedFeatures

            return PretrainedFeatures(self.path.name, geometry, device)
        # `gather` has seen to it that any code that it names is trusted.
        model = open_model(self.path, device, trust_code=bool(self.card and self.card.factories), as_faces=as_faces)
        return EyeBand(model, geometry) if self.baseline else model

    def _describe(self, shards: ShardSet, rows: NDArray[np.integer], device: Device, mirrored: bool) -> Floats:
        model = self.model(shards, device)
        with Progress(f"Describing with {self.name}", len(rows), "crops") as progress:
            return model.describe_rows(shards, rows, progress.advance, mirrored=mirrored)

    def _cached(
        self, shards: ShardSet, rows: NDArray[np.integer], cache: Path, device: Device, mirrored: bool
    ) -> tuple[NDArray[np.integer], Floats]:
        # An ONNX file's family covers the weights in other files. Another version may feed a model otherwise.
        weights = self.path.name if self.baseline == "pretrained features" else fingerprint(self.path)
        made_from = (weights, self.card and self.card.family, shards.manifest.checksum, mirrored)
        path = cache / f"{xxh3_128_hexdigest(repr((*made_from, __version__)).encode())}.parquet"
        earlier = None
        # What is absent or damaged is computed.
        with suppress(OcularshardsError):
            earlier = DescriptorFile(path).read(shards)
        missing = np.setdiff1d(rows, earlier[0]) if earlier else rows
        if earlier and not len(missing):
            return earlier
        values = self._describe(shards, missing, device, mirrored)
        if earlier:
            missing = np.concatenate([earlier[0], missing])
            order = np.argsort(missing)
            missing, values = missing[order], np.concatenate([earlier[1], values])[order]
        keys = shards.index("source", "side").take(missing)
        write_descriptors(path, ((keys.slice(at, 8192), values[at : at + 8192]) for at in range(0, len(missing), 8192)))
        return missing, values


@dataclass(frozen=True, slots=True)
class Experiment:
    """The models, the set and the options of one evaluation."""

    candidates: Sequence[Candidate]
    shards: ShardSet
    options: EvaluateOptions
    # The crops that every candidate can describe, so that all are compared on the same pairs.
    available: NDArray[np.bool_]
    # The report's folder, which also keeps descriptors for the next evaluation.
    out: Path


def gather(runs: Sequence[StrPath], shards: ShardSet, *, trust_code: bool) -> list[Candidate]:
    """Return the candidates, each named by the shortest end of its path that tells it from the others."""
    if not runs:
        raise OcularshardsError("Name at least one run to evaluate.")
    found = [_candidate(run, shards, trust_code=trust_code) for run in runs]
    paths = [Path(os.path.abspath(each.path)) for each in found]  # noqa: PTH100 (a link keeps its own name)
    places = [path.parent if path.name == MODEL else path for path in paths]
    if len(set(places)) < len(places):
        raise OcularshardsError(f"{max(places, key=places.count)} is named twice.")
    depth = 1
    while len({place.parts[-depth:] for place in places}) < len(places):
        depth += 1
    names = ["/".join(place.parts[-depth:]) for place in places]
    plain = [name.removesuffix(".parquet").removesuffix(".safetensors").removesuffix(".onnx") for name in names]
    names = plain if len({*plain}) == len(names) else names
    return [replace(each, name=name, path=path) for each, name, path in zip(found, names, paths, strict=True)]


def _candidate(run: StrPath, shards: ShardSet, *, trust_code: bool) -> Candidate:
    path = local_path(run)
    if str(run).startswith(TIMM):
        with needs("eval"):
            from ocularshards.inference.torch import pretrained_spec
        pretrained_spec(str(run))
        return Candidate(str(run), path, baseline="pretrained features")
    if path.suffix.lower() == ".parquet" and not path.is_dir():
        return Candidate(str(run), path, file=DescriptorFile(path))
    path, card = model_path(run), card_of(run)
    check_trust(card, path, trust_code=trust_code)
    if is_onnx(path) and (card.geometry.crop, shards.manifest.options.crop) == ("aligned", "eyes"):
        return Candidate(str(run), path, baseline="eye band")
    check_geometry(card, shards, run, any_spacing=True)
    return Candidate(str(run), path, card)


def _distinct_runs(candidates: Sequence[Candidate]) -> dict[str, Card]:
    """Return the cards, but for those of one seed and fold: they are moments of one run, and sample nothing."""
    cards = {candidate.name: candidate.card for candidate in candidates if candidate.card}
    runs = Counter((card.family, card.seed, card.fold) for card in cards.values())
    return {name: card for name, card in cards.items() if runs[card.family, card.seed, card.fold] == 1}


def seed_families(candidates: Sequence[Candidate]) -> dict[str, str]:
    return {name: f"{card.family} {card.fold}" for name, card in _distinct_runs(candidates).items()}


def fold_siblings(candidates: Sequence[Candidate]) -> dict[str, str]:
    cards = {name: card for name, card in _distinct_runs(candidates).items() if card.fold}
    groups = grouped(cards, lambda name: (cards[name].family, cards[name].seed))
    return {name: ", ".join(names) for names in groups for name in names}


def seen_before(name: str, card: Card, shards: ShardSet, rows: NDArray[np.integer]) -> list[str]:
    """Say what a model's training shares with `rows` of a set: identities by name, and photos by their bytes."""
    found = []
    tested = {shards.identities[label] for label in np.unique(shards.labels[rows]).tolist()}
    trained_on = set(map(name_key, card.seen.get(shards.manifest.people, [])))
    if seen := {identity for identity in tested if name_key(identity) in trained_on}:
        found.append(
            f"{len(seen):,} of the {len(tested):,} test identities, such as {min(seen)}, "
            f"were in the training set of {name}."
        )
    photos = np.unique(shards.photo_checksums()[rows])
    if (shared := overlap(card.seen_photos, photos)).photos:
        found.append(
            f"{'' if shared.exact else 'About '}{shared.photos:,} of the {len(photos):,} test photos were in the "
            f"training set of {name}, byte for byte."
        )
    return [" ".join([*found, "The results are not those for unseen people."])] if found else []


def mismatches(name: str, card: Card, shards: ShardSet) -> list[str]:
    """Say what makes a model's results doubtful on any part of a set."""
    found, options = [], shards.manifest.options
    if card.photos is None:
        overlap_found = "is found only by name" if card.identities else "with the test people cannot be noticed"
        found.append(f"{name} kept no record of its photos, so overlap {overlap_found}.")
    if card.was_taught:
        found.append(f"{name} has learned from a face model, which may have seen the test people.")
    if has_other_spacing(card, shards):
        found.append(
            f"{name} was trained with the eyes {card.geometry.eye_spacing} px apart, "
            f"and here they are {options.eye_spacing}."
        )
    return found


def data_notes(shards: ShardSet, lists: Sequence[Trials]) -> Iterator[Note]:
    if shards.manifest.synthetic:
        yield Note("These faces are synthetic. The results say nothing about real ones.", Severity.INVALID)
    checksums, copies, shortfalls = shards.photo_checksums(), [], []
    for trials in (each for each in lists if each.headline):
        if count := np.count_nonzero(checksums[trials.first[0]] == checksums[trials.second[0]]):
            copies.append(f"{count:,} pairs of “{trials.name}”")
        if trials.counts != trials.expected:
            (genuine, impostor), (all_genuine, all_impostor) = trials.counts, trials.expected
            shortfalls.append(
                f"“{trials.name}” has {genuine:,} of {all_genuine:,} genuine and {impostor:,} of {all_impostor:,} "
                "impostor pairs"
            )
    if copies:
        yield Note(f"In {listing(copies)}, both sides are the same photo, byte for byte.", Severity.DOUBTFUL)
    if shortfalls:
        yield Note(
            f"The protocol is incomplete: {'; '.join(shortfalls)}. The rest lack a crop or a descriptor. "
            "Lost faces are often the hard ones, so this flatters.",
            Severity.DOUBTFUL,
        )
    counts = shards.manifest.counts
    if counts.rejected and not shards.has_poses:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in counts.rejected.items())
        text = f"The set left out {sum(counts.rejected.values()):,} of its {counts.inputs:,} inputs: {reasons}."
        yield Note(text, Severity.DOUBTFUL)
