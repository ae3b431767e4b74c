"""From the scores of one list of trials to results, fusions, curves and the worst mistakes."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import combinations, product
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ocularshards.base.threads import usable_cores
from ocularshards.evaluation.results import Curves, Findings, Mistake, Result, WeightSweep
from ocularshards.evaluation.statistics import Bootstrap, Roc, fold_accuracies, rates, sorted_scores
from ocularshards.evaluation.trials import Metric, Trials, as_reported
from ocularshards.inference.descriptors import Floats

# Fusions of up to this many models get intervals, which take twenty times as long as the rates.
MOST_WITH_INTERVALS = 4
_MISTAKES, _MOST_SPELLED_OUT = 6, 3


@dataclass(frozen=True, slots=True)
class Analysis:
    trials: Trials
    metric: Metric
    bootstrap: Bootstrap
    findings: Findings

    def add_model(self, name: str, scores: Floats, scores_file: str) -> None:
        genuine, impostor = sorted_scores(scores, self.trials.genuine)
        roc = Roc.of_sorted(genuine, impostor)
        result = self._result(name, "model", roc, scores, scores_file)
        self.findings.results.append(result)
        if self.trials.headline:
            self.findings.curves.append(self._curves(result, roc, genuine, impostor))
            # Those of the last list stay: the pooled one, where there is one.
            self.findings.mistakes[name] = list(self._mistakes(name, scores))

    def add_fusions(self, scores: dict[str, Floats], places: Mapping[str, int]) -> None:
        """Measure the fusions of the models, whose `places` are those in the ranking."""
        names, fused = list(scores), Fusion(list(scores.values()), self.trials.genuine)
        groups = chosen_groups([places[name] for name in names])
        pairs = [group for group in groups if len(group) == 2]

        def equal(members: tuple[int, ...], scaling: str) -> Result:
            weights = dict.fromkeys(members, 1 / len(members))
            suffix = "" if scaling == "raw" else f" ({scaling})"
            name = " + ".join(names[member] for member in members) + suffix
            resample = fused.scores(weights, scaling) if len(names) <= MOST_WITH_INTERVALS else None
            result = self._result(name, "fusion", fused.roc(weights, scaling), resample, None)
            is_of_all = len(members) == len(names) > _MOST_SPELLED_OUT
            return replace(result, short_name=f"all {len(names)} models{suffix}") if is_of_all else result

        def sweep(pair: tuple[int, ...], scaling: str) -> WeightSweep:
            eers = [100 * fused.roc({pair[0]: weight, pair[1]: 1 - weight}, scaling).eer for weight in WEIGHTS]
            return WeightSweep(names[pair[0]], names[pair[1]], self.trials.subset, self.metric, scaling, eers)

        with ThreadPoolExecutor(min(16, usable_cores())) as threads:
            self.findings.results += threads.map(lambda job: equal(*job), product(groups, SCALINGS))
            self.findings.sweeps += threads.map(lambda job: sweep(*job), product(pairs, SCALINGS))

    def _result(
        self, name: str, kind: Literal["model", "fusion"], roc: Roc, scores: Floats | None, file: str | None
    ) -> Result:
        trials = self.trials
        found, deviations = rates(roc, trials.counts[1]), {}
        if scores is not None and trials.folds is not None and len(np.unique(trials.folds)) > 1:
            accuracies = fold_accuracies(scores, trials.genuine, trials.folds)
            found["accuracy"], deviations["accuracy"] = float(np.mean(accuracies)), float(np.std(accuracies))
        return Result(
            model=name,
            kind=kind,
            group=trials.subset,
            fold=trials.fold,
            metric=self.metric,
            rates=found,
            deviations=deviations,
            counts=trials.counts,
            expected=trials.expected,
            subjects=self.bootstrap.subjects,
            resampled={} if scores is None else self.bootstrap(scores),
            scores_file=file,
            headline=trials.headline,
        )

    def _curves(self, result: Result, roc: Roc, genuine: Floats, impostor: Floats) -> Curves:
        # Corners are thinned from both ends, where normal-deviate axes stretch the curve.
        steps = np.geomspace(1, len(roc.fmr), 300).astype(int) - 1
        corners = np.unique([steps, len(roc.fmr) - 1 - steps])
        shown = [as_reported(scores, self.metric) for scores in (genuine, impostor)]
        ends = np.concatenate([scores[[len(scores) // 1000, -1 - len(scores) // 1000]] for scores in shown]).astype(
            float
        )
        edges = np.linspace(ends.min(), max(ends.max(), ends.min() + 1e-6), 61)
        first, second = (np.histogram(scores, edges)[0] / len(scores) for scores in shown)
        return Curves(result, roc.fmr[corners], roc.fnmr[corners], edges, (first, second))

    def _mistakes(self, name: str, scores: Floats) -> Iterator[Mistake]:
        for genuine in (False, True):
            among = np.flatnonzero(self.trials.genuine == genuine)
            badness = scores[among] if genuine else -scores[among]
            worst = np.argpartition(badness, min(_MISTAKES, len(among)) - 1)[:_MISTAKES]
            for trial in among[worst[np.argsort(badness[worst])]]:
                sides = self.trials.first[:, trial].tolist(), self.trials.second[:, trial].tolist()
                yield Mistake(name, self.metric, genuine, float(as_reported(scores[trial], self.metric)), sides)


SCALINGS = ("raw", "z-scored")
WEIGHTS = tuple(step / 10 for step in range(11))
# Past this many models there are over a thousand combinations.
MOST_MODELS = 10
# Of more models, so many of the best are paired. Then fusion's time does not grow with their number.
BEST_PAIRED = 4


def groups(count: int) -> Iterator[tuple[int, ...]]:
    """Yield every combination of two or more models; of very many, the pairs and all together."""
    for size in range(2, count + 1) if count <= MOST_MODELS else (2, count):
        yield from combinations(range(count), size)


def chosen_groups(places: Sequence[int]) -> list[tuple[int, ...]]:
    """Return the `groups` of the models that have these places in the ranking. Of very many, only the best pair up."""
    if len(places) <= MOST_MODELS:
        return list(groups(len(places)))
    best = set(sorted(range(len(places)), key=places.__getitem__)[:BEST_PAIRED])
    return [group for group in groups(len(places)) if len(group) > 2 or best.issuperset(group)]


class Fusion:
    """The paper adds raw scores, whose scales differ between networks. Z-scoring, which uses no labels, evens them."""

    def __init__(self, scores: Sequence[Floats], genuine: NDArray[np.bool_]):
        self._scores = scores
        self._classes = [[each[mask] for each in scores] for mask in (genuine, ~genuine)]
        self._spreads = [float(each.std(dtype=np.float64)) or 1.0 for each in scores]

    def scores(self, weights: dict[int, float], scaling: str) -> Floats:
        return self._sum(self._scores, weights, scaling)

    def roc(self, weights: dict[int, float], scaling: str) -> Roc:
        genuine, impostor = (self._sum(scores, weights, scaling) for scores in self._classes)
        genuine.sort()
        impostor.sort()
        return Roc.of_sorted(genuine, impostor)

    def _sum(self, scores: Sequence[Floats], weights: dict[int, float], scaling: str) -> Floats:
        # The means are left in: a constant changes no error rate.
        total = np.zeros_like(scores[0])
        for model, weight in weights.items():
            total += scores[model] * np.float32(weight if scaling == "raw" else weight / self._spreads[model])
        return total
