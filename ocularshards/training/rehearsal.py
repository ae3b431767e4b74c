"""The parts of a run, tried and timed one by one on made-up crops, for `ocularshards doctor`."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import repeat

import cv2
import numpy as np
import simplejpeg
import torch

from ocularshards.cropping import jpeg
from ocularshards.errors import OcularshardsError
from ocularshards.loading.loader import Feed, empty_batch
from ocularshards.models.card import Card
from ocularshards.models.model import Model
from ocularshards.options import SIZE, TrainOptions
from ocularshards.shards.format import Geometry
from ocularshards.shards.shardset import MEAN, STD
from ocularshards.training.config import RunConfig, with_batch
from ocularshards.training.ranks import Ranks, Watchdog, join
from ocularshards.training.recipe import RecipeSource
from ocularshards.training.step.choice import Fitting, choose_decoder, losses
from ocularshards.training.step.step import Task

# The step is that of a large training set, whose size sets the head and the default batch.
_CLASSES, _CROPS = 8631, 1_900_000
_GEOMETRY = Geometry("eyes", SIZE, SIZE)
_DECODED_CROPS = 128
# About as many as the gradients of a small network.
_EXCHANGED_VALUES = 10_000_000
# Each thing is timed for at least so long.
_SECONDS = 2.0


@contextmanager
def rehearsing(options: TrainOptions) -> Iterator[Rehearsal]:
    with join(options.device, options.timeout) as ranks:
        yield Rehearsal(options, ranks)


@dataclass(frozen=True, slots=True)
class Rehearsal:
    options: TrainOptions
    ranks: Ranks

    def trials(self) -> Iterator[tuple[str, Callable[[], str], str]]:
        """Give each trial's name, a function that says what it has found, and the remedy for a library's error."""
        if self.ranks.joined:
            yield "the all-reduce", self._all_reduce, "Run it again with NCCL_DEBUG=INFO, which names the failing link."
        yield "the step", self._step, "Try --no-cuda-graph, and then --no-compile too, here and in `train`."
        # A pipeline comes last, because its threads would break the step's capture.
        yield "the decoder", self._decoder, "Pass --decoder cpu, here and to `train`."

    def _all_reduce(self) -> str:
        ranks = self.ranks
        values = torch.full((_EXCHANGED_VALUES,), float(ranks.rank), device=ranks.device)
        rate = self._rate(lambda: ranks.average(values), ranks)
        if not torch.allclose(values, values.new_tensor((ranks.size - 1) / 2), rtol=1e-3):
            raise OcularshardsError("The ranks' average is wrong. Set NCCL_P2P_DISABLE=1, in case the link is faulty.")
        return f"{ranks.size} ranks average {values.nbytes / 1e6:.0f} MB in {1000 / rate:.1f} ms."

    def _step(self) -> str:
        options, ranks = self.options, self.ranks
        gpus = ranks.size if ranks.device.type == "cuda" else 0
        recipe = RecipeSource.of(options).read()
        config = RunConfig("", options.net, "scratch", recipe, recipe.batch_size, 0, None, 1, None, None)
        # A CPU would take minutes over the batch of a large set.
        default = with_batch(config, options.batch_size, _CROPS if gpus else 0, gpus=gpus).batch_size
        if default < 2 * ranks.size:
            raise OcularshardsError(f"{ranks.size} ranks need a --batch-size of at least {2 * ranks.size}.")
        identities = [str(number) for number in range(_CLASSES)]
        card = Card.blank(options.net, _GEOMETRY, head=recipe.head, identities=identities, net_arguments=recipe.net)
        fitting = Fitting(Task(Model(card), recipe), recipe.optimizer, options, ranks, validates=recipe.validation > 0)
        step, choice, batch_size = fitting.fit(default)
        try:
            step.images.uniform_(-1, 1)
            step.labels.random_(_CLASSES)
            speed = batch_size * self._rate(lambda: step(1e-5), ranks)
        finally:
            step.release()
        if not step.loss_sum.isfinite():
            raise RuntimeError(f"the loss is {step.loss_sum.item()}")
        shrunk = "" if batch_size == default else f" ({default} does not fit)"
        checked = ", which has passed its check" if gpus or ranks.joined else ""
        found = (
            f"{options.net} trains {speed:,.0f} crops/s at batch {batch_size}{shrunk}, "
            f"on the route {choice.route}{checked}."
        )
        if choice.failed:
            raise OcularshardsError(
                f"{found} That is a slower one. {losses(choice.failed)} `train` steps down by itself, and skips the "
                "part that fails with --no-cuda-graph, --no-fused or --no-compile."
            )
        return found

    def _decoder(self) -> str:
        """Check that training would see the pixels that evaluation gets from libjpeg."""
        device = self.ranks.device
        coarse = np.random.default_rng(0).integers(256, size=(_DECODED_CROPS, 12, 12, 3), dtype=np.uint8)
        jpegs = [jpeg.encode(np.asarray(cv2.resize(each, (SIZE, SIZE)), np.uint8)) for each in coarse]
        decoder = choose_decoder(self.options) if device.type == "cuda" else "cpu"
        feed = Feed(repeat((jpegs, np.arange(len(jpegs)), {})), [], _GEOMETRY, len(jpegs), device, decoder, None)
        images, labels = empty_batch(len(jpegs), SIZE, device)
        speed = len(jpegs) * self._rate(lambda: feed.read_into(images, labels), Ranks(device))
        pixels = images.permute(0, 2, 3, 1).float().cpu().numpy() * STD + MEAN
        difference = np.abs(pixels - np.stack([simplejpeg.decode_jpeg(each) for each in jpegs])).mean()
        if not difference < 1:
            raise RuntimeError(f"its pixels differ from libjpeg's by {difference:.1f} levels")
        return f"DALI's {decoder} decoder gives a rank {speed:,.0f} crops/s, within {difference:.2f} levels of libjpeg."

    def _rate(self, action: Callable[[], object], ranks: Ranks) -> float:
        """Return how many times a second `action` runs, after its first time. All of `ranks` run it equally often."""
        times, seconds = 0, 0.0
        with Watchdog(self.options.timeout, "It or another hangs in the trial above.") as watchdog:
            while times < 2 or seconds < _SECONDS:
                times, started = max(1, 2 * times), time.perf_counter()
                for _ in range(times):
                    action()
                if ranks.device.type == "cuda":
                    torch.cuda.synchronize()
                seconds = ranks.total(time.perf_counter() - started)[0] / ranks.size
                watchdog.beat()
        return times / seconds
