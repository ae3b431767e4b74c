"""What is evaluated: runs, and files of descriptors made elsewhere."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_hexdigest

from ocularshards import __version__
from ocularshards.errors import OcularshardsError
from ocularshards.evaluation.notes import MODEL_NAME, Note, Severity
from ocularshards.evaluation.results import grouped
from ocularshards.evaluation.trials import Trials
from ocularshards.evaluation.warnings import mismatches, seen_before
from ocularshards.files import StrPath, local_path
from ocularshards.inference.compatibility import check_geometry, mirroring
from ocularshards.inference.describer import Describer
from ocularshards.inference.descriptors import DescriptorFile, write_descriptors
from ocularshards.inference.runtimes import card_of, open_model
from ocularshards.inference.vectors import Floats
from ocularshards.models.card import Card
from ocularshards.models.files import MODEL, check_trust, fingerprint, model_path
from ocularshards.options import Device
from ocularshards.progress import Progress
from ocularshards.shards.shardset import ShardSet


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
    # A model has its card, and anything else is a file of descriptors.
    card: Card | None = None
    file: DescriptorFile | None = None

    def takes(self, trials: Trials) -> bool:
        """A model trained on one of a set's folds has seen the test subjects of the others."""
        return trials.fold is None or self.card is None or self.card.fold in (None, trials.fold)

    def descriptors(
        self, shards: ShardSet, rows: NDArray[np.integer], cache: Path, device: Device, *, mirrored: bool
    ) -> tuple[NDArray[np.integer], Floats]:
        """Rows that include `rows`, and their descriptors. A built-in network's are kept in `cache`."""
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
        """Those of `rows` a few at a time, in any order, with none kept."""
        if self.file:
            known = self.file.rows_in(shards)
            return self.file.batches(np.where(np.isin(known, rows), known, -1))
        described = self._model(device, as_faces=as_faces).scan(shards, rows, mirrored=mirrored)
        return ((rows[places], values) for places, values in described)

    def warnings(self, shards: ShardSet, rows: NDArray[np.integer]) -> Warnings:
        """What its results on these rows must be read with."""
        if self.card is None:
            return Warnings([], is_unseen=True, mirrored=False)
        seen, mirrored = seen_before(MODEL_NAME, self.card, shards, rows), mirroring(MODEL_NAME, self.card, shards)
        notes = [Note(text, Severity.INVALID) for text in seen]
        notes += [Note(text, Severity.DOUBTFUL) for text in mismatches(MODEL_NAME, self.card, shards)]
        notes += [Note(mirrored)] if mirrored else []
        return Warnings(notes, is_unseen=not seen, mirrored=mirrored is not None)

    def _model(self, device: Device, *, as_faces: bool = False) -> Describer:
        # `gather` has seen to it that any code that it names is trusted.
        return open_model(self.path, device, trust_code=bool(self.card and self.card.factories), as_faces=as_faces)

    def _describe(self, shards: ShardSet, rows: NDArray[np.integer], device: Device, mirrored: bool) -> Floats:
        model = self._model(device)
        with Progress(f"Describing with {self.name}", len(rows), "crops") as progress:
            return model.describe_rows(shards, rows, progress.advance, mirrored=mirrored)

    def _cached(
        self, shards: ShardSet, rows: NDArray[np.integer], cache: Path, device: Device, mirrored: bool
    ) -> tuple[NDArray[np.integer], Floats]:
        # An ONNX file's family covers the weights in other files. Another version may feed a model otherwise.
        made_from = (fingerprint(self.path), self.card and self.card.family, shards.manifest.checksum, mirrored)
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


def gather(runs: Sequence[StrPath], shards: ShardSet, *, trust_code: bool) -> list[Candidate]:
    """Each is named by the shortest end of its path that tells it from the others."""
    if not runs:
        raise OcularshardsError("Name at least one run to evaluate.")
    found = []
    for run in runs:
        path, card, file = local_path(run), None, None
        if path.suffix.lower() == ".parquet" and not path.is_dir():
            file = DescriptorFile(path)
        else:
            path, card = model_path(run), card_of(run)
            check_trust(card, path, trust_code=trust_code)
            check_geometry(card, shards, run, any_spacing=True)
        found.append((Path(os.path.abspath(path)), card, file))  # noqa: PTH100 (a link keeps its own name)
    places = [path.parent if path.name == MODEL else path for path, *_ in found]
    if len(set(places)) < len(places):
        raise OcularshardsError(f"{max(places, key=places.count)} is named twice.")
    depth = 1
    while len({place.parts[-depth:] for place in places}) < len(places):
        depth += 1
    names = ["/".join(place.parts[-depth:]) for place in places]
    plain = [name.removesuffix(".parquet").removesuffix(".safetensors").removesuffix(".onnx") for name in names]
    return [
        Candidate(name, *entry)
        for name, entry in zip(plain if len({*plain}) == len(names) else names, found, strict=True)
    ]


def _distinct_runs(candidates: Sequence[Candidate]) -> dict[str, Card]:
    """Two models of one seed and fold are two moments of one run, or copies, and make no sample of anything."""
    cards = {candidate.name: candidate.card for candidate in candidates if candidate.card}
    runs = Counter((card.family, card.seed, card.fold) for card in cards.values())
    return {name: card for name, card in cards.items() if runs[card.family, card.seed, card.fold] == 1}


def seed_families(candidates: Sequence[Candidate]) -> dict[str, str]:
    return {name: f"{card.family} {card.fold}" for name, card in _distinct_runs(candidates).items()}


def fold_siblings(candidates: Sequence[Candidate]) -> dict[str, str]:
    cards = {name: card for name, card in _distinct_runs(candidates).items() if card.fold}
    groups = grouped(cards, lambda name: (cards[name].family, cards[name].seed))
    return {name: ", ".join(names) for names in groups for name in names}
