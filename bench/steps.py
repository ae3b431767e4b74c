"""Our training step, set up as a run sets it up, for a head as large as VGGFace2's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, distributed

from ocularshards import Loader, ShardSet, TrainOptions
from ocularshards.loading.loader import empty_batch
from ocularshards.models.card import Card, HeadSpec
from ocularshards.models.model import Model
from ocularshards.options import Decoder
from ocularshards.shards.format import Geometry
from ocularshards.training.ranks import Ranks
from ocularshards.training.recipe import RecipeSource, read_recipe
from ocularshards.training.step.choice import candidate_routes, choose_decoder, speed_up
from ocularshards.training.step.routes import Route
from ocularshards.training.step.step import Step, Task

CLASSES = 8631
RATE = 0.01
# Crops in a round on a GPU: about a second's worth on an H100. Other networks get ResNet50's.
_CROPS = {"squeezenet": 40_960, "mobilenetv2": 20_480, "resnet50": 8_192}
CPU_BATCH, _CPU_STEPS = 32, 2


def untrained(net: str, classes: int = CLASSES, size: int = 113, head: HeadSpec | None = None) -> Model:
    identities, head = [str(number) for number in range(classes)], head or HeadSpec()
    return Model(Card(net, head, Geometry("eyes", size, size), "nobody", identities, [0.0] * 64, {}, None, net, 0))


def paper_step(model: Model, images: Tensor, labels: Tensor) -> Step:
    recipe = read_recipe("paper")
    return Step(Task(model, recipe), recipe.optimizer, images, labels)


def tuned_step(
    options: TrainOptions, batch_size: int, ranks: Ranks, classes: int = CLASSES, size: int = 113
) -> tuple[Step, Route]:
    """Return the step of the options' recipe, and the route that it has taken."""
    recipe = RecipeSource.of(options).read()
    images, labels = empty_batch(batch_size, size, ranks.device)
    # All ranks start from the same weights.
    torch.manual_seed(0)
    model = untrained(options.net, classes, size, recipe.head).to(ranks.device)
    step = Step(Task(model, recipe), recipe.optimizer, images.uniform_(-1, 1), labels.random_(classes))
    return step, speed_up(step, candidate_routes(options, step, ranks), ranks, options.timeout).route


@contextmanager
def group_of_one(device: torch.device) -> Iterator[Ranks]:
    """Yield ranks with which a step takes the route of several GPUs: DDP's buckets, and NCCL's calls in the graph.

    Release a captured step before this ends.
    """
    gpu = device.type == "cuda"
    store = distributed.HashStore()  # type: ignore[attr-defined]
    distributed.init_process_group(
        "nccl" if gpu else "gloo", store=store, rank=0, world_size=1, device_id=device if gpu else None
    )
    try:
        yield Ranks(device, joined=True)
    finally:
        distributed.destroy_process_group()


def steps_in_a_round(net: str, batch_size: int, device: torch.device) -> int:
    if device.type == "cpu":
        return _CPU_STEPS
    return max(8, _CROPS.get(net, _CROPS["resnet50"]) // batch_size)


def repeating(action: Callable[[], object], times: int, crops: int, device: torch.device) -> Callable[[], float]:
    """Return a contender that does `action` so many times, and waits until the device is done."""

    def run() -> float:
        for _ in range(times):
            action()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return times * crops

    return run


def recipe_loader(
    shards: ShardSet, options: TrainOptions, batch_size: int, ranks: Ranks, decoder: Decoder | None = None
) -> Loader:
    """Return a loader with the recipe's augmentation. Each rank has whole batches of its own."""
    augmentation, decoder = RecipeSource.of(options).read().augmentation, decoder or choose_decoder(options)
    return Loader(shards, batch_size, seed=ranks.rank, augmentation=augmentation, device=ranks.device, decoder=decoder)


def fed(step: Step, loader: Loader) -> Callable[[], None]:
    def take() -> None:
        loader.read_into(step.images, step.labels)
        step(RATE)

    return take
