"""Working on many photos at once, so that each step is taken for all of them in a row.

The work on a photo is a coroutine. It awaits a `View` whenever it needs the detector's network, and `next_step` between
other steps. There is no event loop: `run_together` takes all coroutines to their next wait, runs the views of each
shape as one batch, and goes on until all have ended. The batches depend only on the coroutines and their order.
"""

import types
from collections import defaultdict
from collections.abc import Coroutine, Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ocularshards.cropping.jpeg import Pixels

type Search[T] = Coroutine[Any, Any, T]
Shape = tuple[int, int]
# Nearly all inputs have one of these two shapes.
COARSE, CLOSE_UP = (48, 48), (128, 96)
# The least score of a candidate.
FAINTEST = 0.3


class Candidates(NamedTuple):
    """Overlapping detections, in the pixels of the network's input."""

    scores: NDArray[np.float32]
    # A row for each: its height, and as x + yi its centre and five landmarks.
    places: NDArray[np.complex64]


@dataclass(slots=True)
class View:
    """An RGBX input. Awaiting it gives its candidates. With `large`, faces under 64 px may be missed."""

    pixels: Pixels
    large: bool

    def __await__(self) -> Generator[View, Candidates, Candidates]:
        return (yield self)


@types.coroutine
def next_step() -> Generator[None, Any]:
    """Let the other photos come this far. Code that runs for all in a row stays in the processor's caches."""
    yield


class FaceNetwork(Protocol):
    """A network that finds candidates for faces in batches of inputs."""

    # Set where the network takes no other size. Otherwise an input's sides are multiples of `step`.
    fixed_shape: Shape | None
    step: int
    # Whether it scores a drawn face by the eyes in it, as SCRFD does. RetinaFace is sure of one with any two spots.
    is_discerning: bool

    def __call__(self, inputs: Sequence[Pixels], *, large: bool) -> list[Candidates]:
        """Return the candidates in each of some inputs of one shape."""


def run_together[T](network: FaceNetwork | None, searches: Sequence[Search[T]]) -> list[T]:
    """Run the searches to their ends, and return their results. Those that await no view need no network."""
    results: dict[int, T] = {}
    answers: dict[int, Candidates | None] = dict.fromkeys(range(len(searches)))
    try:
        while answers:
            batches: defaultdict[tuple[Any, bool], dict[int, Pixels]] = defaultdict(dict)
            waiting, answers = answers, {}
            for number, answer in waiting.items():
                try:
                    view: View | None = searches[number].send(answer)
                except StopIteration as end:
                    results[number] = end.value
                    continue
                answers[number] = None
                if view:
                    batches[view.pixels.shape, view.large][number] = view.pixels
            for (_, large), inputs in batches.items():
                assert network is not None
                answers.update(zip(inputs, network(list(inputs.values()), large=large), strict=True))
    finally:
        for search in searches:
            search.close()
    return [results[number] for number in range(len(searches))]


def run_alone[T](network: FaceNetwork | None, search: Search[T]) -> T:
    return run_together(network, [search])[0]
