"""What an evaluation finds: results, their means over folds and seeds, their order, and the notes on them."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import IntEnum
from itertools import combinations
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ocularshards.evaluation.groups import GroupResult
from ocularshards.evaluation.statistics import Resampled, interval
from ocularshards.evaluation.trials import Metric
from ocularshards.inference.thresholds import Thresholds


@dataclass(frozen=True, slots=True)
class Result:
    model: str
    kind: Literal["model", "fusion", "seeds"]
    group: str
    fold: int | Literal["mean"] | None
    metric: Metric
    # In percent: the rates, each in every resample, and their deviations over folds or seeds.
    rates: dict[str, float]
    counts: tuple[int, int]
    expected: tuple[int, int]
    subjects: int
    resampled: Resampled = field(default_factory=dict)
    deviations: dict[str, float] = field(default_factory=dict)
    scores_file: str | None = None
    # That of its trials.
    headline: bool = True
    # The models whose results it is the mean of.
    members: tuple[str, ...] = ()
    # What tables and figures call a fusion of all of many models.
    short_name: str | None = None

    @property
    def label(self) -> str:
        return self.short_name or self.model

    @property
    def subset(self) -> str:
        if self.fold is None:
            return self.group
        return f"{self.group}, mean" if self.fold == "mean" else f"{self.group}, fold {self.fold}"

    def interval(self, name: str) -> list[float] | None:
        return interval(self.resampled[name]) if name in self.resampled else None

    def as_row(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "subset": self.subset,
            "metric": self.metric,
            **self.rates,
            "genuine": self.counts[0],
            "impostor": self.counts[1],
            "expected_genuine": self.expected[0],
            "expected_impostor": self.expected[1],
            "subjects": self.subjects,
            **{f"{name}_interval": self.interval(name) for name in self.resampled},
            **{f"{name}_std": value for name, value in self.deviations.items()},
            "kind": self.kind,
            "fold": self.fold,
            "scores": self.scores_file,
        }


@dataclass(frozen=True, slots=True)
class WeightSweep:
    """The EER at each weight of the first model."""

    first: str
    second: str
    group: str
    metric: Metric
    scaling: str
    eers: list[float]


@dataclass(frozen=True, slots=True)
class Difference:
    """The first model's EER minus the second's."""

    first: str
    second: str
    subset: str
    metric: Metric
    eer_difference: float
    interval: list[float] | None


@dataclass(frozen=True, slots=True)
class Curves:
    """What the figures draw for one model."""

    result: Result
    fmr: NDArray[np.float64]
    fnmr: NDArray[np.float64]
    edges: NDArray[np.float64]
    densities: tuple[NDArray[np.float64], NDArray[np.float64]]


@dataclass(frozen=True, slots=True)
class Mistake:
    model: str
    metric: Metric
    genuine: bool
    score: float
    # The rows of each side's crops.
    sides: tuple[list[int], list[int]]


@dataclass(frozen=True, slots=True)
class Identification:
    """A model's rates of identification, in percent, with their intervals under the same names."""

    model: str
    # rank1, rank5 and the open-set rates.
    rates: dict[str, float]
    intervals: dict[str, list[float]]
    # For ranks from 1 on: the share of mated probes whose identity is among the best so many, and its interval.
    cmc: list[float]
    cmc_interval: list[list[float]] | None
    counts: dict[str, int]

    def as_row(self) -> dict[str, Any]:
        intervals = {f"{name}_interval": values for name, values in self.intervals.items()}
        about = {"model": self.model, "subset": "all", "metric": "cosine", "kind": "model"}
        return about | self.rates | intervals | self.counts | {"cmc": self.cmc, "cmc_interval": self.cmc_interval}


# The shares of the photos, poorest first, that are left out for `Degraded.eers_by_refusal`.
REFUSED_SHARES = np.linspace(0, 0.5, 11)


@dataclass(frozen=True, slots=True)
class Degraded:
    """A model's rates by cosine, in percent, with both sides of each pair spoilt in one way or clean."""

    model: str
    subset: str
    degradation: str
    eer: float
    eer_interval: list[float] | None
    # At the threshold that `compare` would take from the clean pairs.
    fmr: float
    fnmr: float
    # The photos that `compare` would refuse, and the impostor pairs that it would still pass.
    refused: float
    fmr_after_refusal: float
    # It ends early where no genuine or no impostor pair is left.
    eers_by_refusal: list[float]

    def as_row(self) -> dict[str, Any]:
        return asdict(self) | {"subset": f"{self.subset}, {self.degradation}", "metric": "cosine", "kind": "degraded"}


@dataclass(slots=True)
class Findings:
    """All that an evaluation has found, from which its report is written."""

    results: list[Result] = field(default_factory=list)
    sweeps: list[WeightSweep] = field(default_factory=list)
    curves: list[Curves] = field(default_factory=list)
    groups: list[GroupResult] = field(default_factory=list)
    degraded: list[Degraded] = field(default_factory=list)
    identifications: list[Identification] = field(default_factory=list)
    mistakes: dict[str, list[Mistake]] = field(default_factory=dict)
    # The attribute that `groups` are of.
    grouped_by: str = ""
    protocol: str = ""
    differences: list[Difference] = field(default_factory=list)
    # The notes on all results, and by model those on its own and the thresholds that were measured for it.
    notes: list[Note] = field(default_factory=list)
    own_notes: dict[str, list[Note]] = field(default_factory=dict)
    thresholds: dict[str, Thresholds] = field(default_factory=dict)


def grouped[T](items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _mean(results: Sequence[Result]) -> Result:
    def mean_counts(pairs: Iterable[tuple[int, int]]) -> tuple[int, int]:
        genuine, impostor = np.mean(list(pairs), axis=0)
        return round(genuine), round(impostor)

    names = [name for name in results[0].rates if all(name in result.rates for result in results)]
    values = {name: [result.rates[name] for result in results] for name in names}
    resampled = [name for name in names if all(name in result.resampled for result in results)]
    return replace(
        results[0],
        rates={name: float(np.mean(each)) for name, each in values.items()},
        deviations={name: float(np.std(each, ddof=1)) for name, each in values.items()},
        resampled={name: np.mean([result.resampled[name] for result in results], axis=0) for name in resampled},
        counts=mean_counts(result.counts for result in results),
        expected=mean_counts(result.expected for result in results),
        scores_file=None,
        members=tuple(dict.fromkeys(result.model for result in results)),
    )


def with_fold_means(results: Sequence[Result], siblings: dict[str, str]) -> list[Result]:
    """Add the means over folds. `siblings` gives a joint name to runs that each had one fold."""
    rows = []
    for folds in grouped(
        results, lambda result: (siblings.get(result.model, result.model), result.group, result.metric)
    ):
        rows += folds
        if len(folds) > 1 and folds[0].fold is not None:
            rows.append(replace(_mean(folds), model=siblings.get(folds[0].model, folds[0].model), fold="mean"))
    return rows


def seed_means(results: Sequence[Result], families: dict[str, str]) -> Iterator[Result]:
    """Yield the means over seeds. `families` has the runs that differ from some other only in their seed."""
    runs = (result for result in results if result.kind == "model" and result.model in families)
    for seeds in grouped(runs, lambda result: (families[result.model], result.subset, result.metric)):
        if len(seeds) > 1:
            yield replace(_mean(seeds), model="mean of " + ", ".join(result.model for result in seeds), kind="seeds")


def paired_interval(first: Result, second: Result) -> list[float] | None:
    """Return the interval of the first's EER minus the second's."""
    if not (first.resampled and second.resampled):
        return None
    return interval(first.resampled["eer"] - second.resampled["eer"])


def paired_differences(results: Sequence[Result]) -> Iterator[Difference]:
    models = (result for result in results if result.kind == "model")
    for alike in grouped(models, lambda result: (result.subset, result.metric)):
        for a, b in combinations(alike, 2):
            yield Difference(
                a.model, b.model, a.subset, a.metric, a.rates["eer"] - b.rates["eer"], paired_interval(a, b)
            )


def sweep_means(sweeps: Sequence[WeightSweep]) -> list[WeightSweep]:
    """Return the mean of each sweep over the folds."""
    groups = grouped(sweeps, lambda sweep: (sweep.first, sweep.second, sweep.group, sweep.metric, sweep.scaling))
    return [replace(folds[0], eers=np.mean([sweep.eers for sweep in folds], axis=0).tolist()) for folds in groups]


def without_averaged_folds(results: Sequence[Result]) -> list[Result]:
    """Return the results without those on single folds that a mean over folds includes."""
    averaged = {model for result in results if result.fold == "mean" for model in (result.model, *result.members)}
    return [result for result in results if not (isinstance(result.fold, int) and result.model in averaged)]


def ranked(results: Sequence[Result]) -> list[Result]:
    """Return each model's result by cosine on the protocol's last headline list, which is the pooled one.

    The best is first.

    Results on single folds come after the means, fold by fold, because they are on other pairs.
    """
    models = [each for each in without_averaged_folds(results) if each.kind == "model" and each.headline]
    by_cosine = [each for each in models if each.metric == "cosine"]
    headline = [each for each in by_cosine if each.group == by_cosine[-1].group]
    return sorted(headline, key=lambda each: (each.fold if isinstance(each.fold, int) else 0, each.rates["eer"]))


def ranked_searches(results: Sequence[Identification]) -> list[Identification]:
    return sorted(results, key=lambda each: -each.rates["rank1"])


def places(findings: Findings) -> dict[str, int]:
    """Return each model's place, from 0 for the best. Runs that each had one fold share the place of their mean."""
    if findings.identifications:
        return {each.model: place for place, each in enumerate(ranked_searches(findings.identifications))}
    ranking = ranked(findings.results)
    return {model: place for place, each in enumerate(ranking) for model in (each.model, *each.members)}


# Stands for the model in a note's text. No name can hold it.
MODEL_NAME = "\0"
# Resamples of fewer are too much alike. With two subjects, an interval has no width at all.
FEWEST_SUBJECTS = 10


class Severity(IntEnum):
    """How much a note matters, in the order that notes are shown."""

    # The results are not those for real, unseen people.
    INVALID = 0
    # They may be flattered, or unfair.
    DOUBTFUL = 1
    REMARK = 2


@dataclass(frozen=True, slots=True)
class Note:
    text: str
    severity: Severity = Severity.REMARK

    def about(self, model: str) -> str:
        return self.text.replace(MODEL_NAME, model)


def in_order(notes: Iterable[Note]) -> list[Note]:
    return sorted(dict.fromkeys(notes), key=lambda note: note.severity)


def merged(common: Sequence[Note], by_model: Mapping[str, Sequence[Note]]) -> list[Note]:
    """Return each note once, with the names of the models that it is about."""
    notes = list(common)
    for note in dict.fromkeys(note for own in by_model.values() for note in own):
        models = [model for model, own in by_model.items() if note in own]
        if len(models) == 1:
            subject = models[0]
        else:
            each = "Each" if note.text.startswith(MODEL_NAME) else "each"
            subject = f"{each} of {f'the {len(models)} models' if len(models) == len(by_model) else listing(models)}"
        notes.append(Note(note.about(subject), note.severity))
    return in_order(notes)


def listing(words: Sequence[str]) -> str:
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} and {words[-1]}"
