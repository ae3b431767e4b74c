"""Evaluating identification: whom each model takes each probe for.

A face's score against another is the mean cosine of their eyes. Against an identity it is that of the best face.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ocularshards.base.progress import Progress
from ocularshards.errors import OcularshardsError
from ocularshards.evaluation import protocols
from ocularshards.evaluation.candidates import Candidate, Experiment, data_notes
from ocularshards.evaluation.protocols import gallery
from ocularshards.evaluation.protocols.gallery import Search
from ocularshards.evaluation.results import Findings, Identification, Note
from ocularshards.evaluation.statistics import interval, threshold_at
from ocularshards.inference.descriptors import DescriptorSpool, Floats, unit_length


def evaluate_identification(experiment: Experiment, faces: Candidate | None) -> Findings:
    """Search each model's gallery for its probes. With `faces`, those descriptors are the gallery."""
    shards, options = experiment.shards, experiment.options
    if options.by is not None:
        raise OcularshardsError("--by is for protocols of pairs.")
    searches, remarks = gallery.searches(shards, options.gallery, experiment.available)
    enrolled = np.concatenate([each.gallery.ravel() for each in searches])
    probes = np.concatenate([each.probes.ravel() for each in searches])
    rows = np.sort(np.append(enrolled, probes))
    if faces is not None:
        remarks.append(f"The gallery has the whole faces of {faces.path.name}, and only the probes are the model's.")
    findings = Findings(protocol=protocols.IDENTIFICATION, notes=[*data_notes(shards, []), *map(Note, remarks)])
    for candidate in experiment.candidates:
        findings.own_notes[candidate.name], _, mirrored = candidate.warnings(shards, rows)
        with Progress(f"Searching with {candidate.name}", len(rows), "crops") as progress:
            if faces is None:
                batches = candidate.batches(shards, rows, options.device, mirrored=mirrored)
            else:
                batches = chain(
                    faces.batches(shards, enrolled, options.device, mirrored=False),
                    candidate.batches(shards, probes, options.device, mirrored=mirrored, as_faces=True),
                )
            counted = _counted(batches, progress)
            found = identify(candidate.name, searches, counted, experiment.out, options.resamples, options.seed)
        findings.identifications.append(found)
    return findings


def _counted[T](batches: Iterator[tuple[T, Floats]], progress: Progress) -> Iterator[tuple[T, Floats]]:
    for batch in batches:
        progress.advance(len(batch[1]))
        yield batch


Indices = NDArray[np.integer]
RANKS = 20
# An FPIR is reported where it stands for at least ten false alarms.
_FPIRS = {"fnir_at_1e-1": 0.1, "fnir_at_1e-2": 0.01}
# Faces on each side of one product.
_CHUNK = 4096


@dataclass(frozen=True, slots=True)
class _Outcomes:
    """What the search has found for each probe."""

    labels: Indices
    # Against its own identity, or -inf where that is not enrolled; and against the best of the others.
    mate_scores: Floats
    best_others: Floats
    # A tie counts against the probe.
    ranks: Indices


def identify(
    model: str,
    searches: Sequence[Search],
    descriptors: Iterator[tuple[Indices, Floats]],
    scratch: Path,
    resamples: int,
    seed: int,
) -> Identification:
    """Search for each probe. `descriptors` gives rows and theirs in any order, and they wait in `scratch`."""
    # In the file, each search's gallery comes before its probes, and a face's eyes are neighbours.
    layout = np.concatenate([crops.T.ravel() for each in searches for crops in (each.gallery, each.probes)])
    order = np.argsort(layout)
    with DescriptorSpool(scratch) as spool:
        for rows, values in descriptors:
            at = order[np.searchsorted(layout, rows, sorter=order).clip(max=len(order) - 1)]
            wanted = layout[at] == rows
            spool.write(at[wanted].tolist(), unit_length(values[wanted]))
        parts: list[_Outcomes] = []
        start = 0
        for each in searches:
            parts += _search(each, spool, start)
            start += each.gallery.size + each.probes.size
    columns = ("labels", "mate_scores", "best_others", "ranks")
    outcomes = _Outcomes(*(np.concatenate([getattr(part, name) for part in parts]) for name in columns))
    enrolled = np.concatenate([each.gallery_labels for each in searches])
    return _summary(model, outcomes, enrolled, resamples, seed)


def _search(search: Search, spool: DescriptorSpool, offset: int) -> Iterator[_Outcomes]:
    eyes, labels = len(search.gallery), search.gallery_labels

    def faces(first: int, last: int) -> Floats:
        """Return faces with their eyes side by side, so that a product of two is the sum of their cosines."""
        return spool.read(offset + eyes * first, offset + eyes * last).reshape(last - first, -1)

    def identity_scores(probes: Floats, first: int, last: int) -> tuple[Indices, Floats]:
        """Return the scores against the whole identities from gallery face `first` up to `last`."""
        identities = np.unique(labels[first:last])
        if len(identities) == last - first:
            return identities, probes @ faces(first, last).T
        best = np.full((len(probes), len(identities)), -np.inf, np.float32)
        # One identity may have any number of faces, as distractors do.
        for start in range(first, last, _CHUNK):
            stop = min(start + _CHUNK, last)
            present, starts = np.unique(labels[start:stop], return_index=True)
            part = best[:, np.searchsorted(identities, present[0]) :][:, : len(present)]
            np.maximum(part, np.maximum.reduceat(probes @ faces(start, stop).T, starts, axis=1), out=part)
        return identities, best

    # No chunk parts an identity's faces.
    edges = np.unique([*np.searchsorted(labels, labels[::_CHUNK]), len(labels)]).tolist()
    for start in range(0, len(search.probe_labels), _CHUNK):
        own = search.probe_labels[start : start + _CHUNK]
        probes = faces(len(labels) + start, len(labels) + start + len(own)) / np.float32(eyes)
        mates = np.full(len(own), -np.inf, np.float32)
        for label in np.unique(own).tolist():
            first, last = np.searchsorted(labels, (label, label + 1)).tolist()
            if first < last:
                mates[own == label] = identity_scores(probes[own == label], first, last)[1][:, 0]
        ranks, best = np.ones(len(own), np.int64), np.full(len(own), -np.inf, np.float32)
        for first, last in pairwise(edges):
            identities, scores = identity_scores(probes, first, last)
            places = np.searchsorted(identities, own).clip(max=len(identities) - 1)
            is_here = identities[places] == own
            scores[is_here, places[is_here]] = -np.inf
            highest = scores.max(axis=1)
            np.maximum(best, highest, out=best)
            # Products of two shapes round differently, and must not break a tie.
            rivalled = np.flatnonzero((highest >= mates - 1e-6) & np.isfinite(mates))
            ranks[rivalled] += np.count_nonzero(scores[rivalled] >= mates[rivalled, None] - 1e-6, axis=1)
        yield _Outcomes(own, mates, best, ranks)


def _summary(model: str, outcomes: _Outcomes, enrolled: Indices, resamples: int, seed: int) -> Identification:
    """Return the rates, with intervals from resampling the probes' subjects. The gallery stays as it is."""
    mated = np.isfinite(outcomes.mate_scores)
    identities = len(np.unique(enrolled))
    ranks = min(RANKS, max(5, identities))
    hits = {f"rank{rank}": outcomes.ranks[mated] <= rank for rank in range(1, ranks + 1)}
    strangers = np.sort(outcomes.best_others[~mated])
    for name, fpir in _FPIRS.items():
        if len(strangers) * fpir >= 10:
            # Missed: the mate is not first, or is below the threshold.
            hits[name] = ~hits["rank1"] | (outcomes.mate_scores[mated] < threshold_at(strangers, fpir))
    _, subjects = np.unique(outcomes.labels[mated], return_inverse=True)
    by_subject = np.stack([np.bincount(subjects), *(np.bincount(subjects, each) for each in hits.values())], axis=1)

    def rates_of(totals: NDArray[np.number]) -> NDArray[np.float64]:
        return np.asarray(100 * totals[..., 1:] / totals[..., :1])

    rates = dict(zip(hits, rates_of(by_subject.sum(axis=0)).tolist(), strict=True))
    intervals, rng, count = {}, np.random.default_rng(seed), len(by_subject)
    if resamples:
        totals = [np.bincount(rng.integers(count, size=count), minlength=count) @ by_subject for _ in range(resamples)]
        resampled = zip(hits, rates_of(np.array(totals)).T, strict=True)
        intervals = {name: span for name, values in resampled if (span := interval(values))}
    shown, curve = [name for name in ("rank1", "rank5", *_FPIRS) if name in hits], list(hits)[:ranks]
    return Identification(
        model,
        {name: rates[name] for name in shown},
        {name: intervals[name] for name in shown if intervals},
        [rates[name] for name in curve],
        [intervals[name] for name in curve] if intervals else None,
        {
            "mated_probes": int(mated.sum()),
            "nonmated_probes": len(strangers),
            "gallery_faces": len(enrolled),
            "gallery_identities": identities,
            "subjects": count,
        },
    )
