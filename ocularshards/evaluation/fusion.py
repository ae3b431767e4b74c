"""Weighted sums of several models' scores."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from ocularshards.evaluation.metrics import Roc

Floats = NDArray[np.float32]
SCALINGS = ("raw", "z-scored")
WEIGHTS = tuple(step / 10 for step in range(11))
# Past this many models there are over a thousand combinations.
MOST_MODELS = 10


def groups(count: int) -> Iterator[tuple[int, ...]]:
    """Every combination of two or more models; of very many, the pairs and all together."""
    for size in range(2, count + 1) if count <= MOST_MODELS else (2, count):
        yield from combinations(range(count), size)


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
