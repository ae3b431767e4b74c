"""What a run is: everything that its results depend on. A run keeps it for life."""

import hashlib
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ocularshards.errors import OcularshardsError
from ocularshards.files import sha256
from ocularshards.models.storage import model_path, read_card
from ocularshards.options import TrainOptions
from ocularshards.records import Record, differences
from ocularshards.shards.shardset import ShardSet
from ocularshards.training.recipe import Recipe, read_recipe


class Setup(Record, frozen=True):
    data_checksum: str
    net: str
    # scratch, imagenet, or the checksum of the model that the run started from.
    init: str
    recipe: Recipe
    batch_size: int
    seed: int
    fold: int | None
    min_faces: int
    max_identities: int | None
    max_faces: int | None


def starting_model(options: TrainOptions) -> Path | None:
    if str(options.init).lower() in ("scratch", "imagenet"):
        return None
    if not Path(options.init).exists():
        raise OcularshardsError(f"--init must be scratch, imagenet, or a run or model file, not {str(options.init)!r}.")
    path = model_path(options.init)
    if (net := read_card(path).net) != options.net:
        raise OcularshardsError(f"{path} is a {net}, so it cannot start a {options.net}. Pass --net {net}.")
    return path


def make_setup(options: TrainOptions, shards: ShardSet) -> Setup:
    """With the recipe's own batch, until `with_batch` knows how many crops are trained on."""
    recipe = read_recipe(options.recipe, options.head)
    recipe = replace(recipe, epochs=options.epochs or recipe.epochs)
    start = starting_model(options)
    return Setup(
        data_checksum=shards.manifest.checksum,
        net=options.net,
        init=str(options.init).lower() if start is None else sha256(start),
        recipe=recipe,
        batch_size=recipe.batch_size,
        seed=options.seed,
        fold=options.fold,
        min_faces=options.min_faces or (recipe.ms1m_min_faces if shards.manifest.dataset == "ms1m" else 1),
        max_identities=options.max_identities,
        max_faces=options.max_faces,
    )


def with_batch(setup: Setup, options: TrainOptions, crops: int, gpus: int, earlier: Setup | None) -> Setup:
    """The batch for so many training crops and GPUs. A run that goes on keeps the one that it began with."""
    batch, most_steps = setup.recipe.batch_size, setup.recipe.max_steps_per_epoch
    while most_steps and (batch < earlier.recipe.batch_size if earlier else crops > batch * most_steps):
        batch *= 2
    total = options.batch_size or (earlier.batch_size if earlier else batch * max(1, gpus))
    return replace(setup, recipe=replace(setup.recipe, batch_size=batch), batch_size=total)


def refuse_changes(earlier: Setup, setup: Setup, folder: Path) -> None:
    if not setup.recipe.head.has_margin and earlier.recipe.head.kind == setup.recipe.head.kind:
        # Settings that this head never used.
        unused = {"head": setup.recipe.head, "margin_warmup_epochs": setup.recipe.margin_warmup_epochs}
        earlier = replace(earlier, recipe=replace(earlier.recipe, **unused))
    if setup.recipe.schedule.kind == "plateau":
        # There the epochs are only a cap, which may be raised.
        earlier = replace(earlier, recipe=replace(earlier.recipe, epochs=setup.recipe.epochs))
    if changes := differences(earlier, setup):
        raise OcularshardsError(f"{folder} holds another run: {'; '.join(changes)}. Choose another --out.")


def family(setup: Setup, parent: str | None) -> str:
    """The same for runs that differ only in their seed and fold, and in those of the run they started from."""
    return hashlib.sha256(
        msgspec.json.encode(replace(setup, seed=0, fold=None, init=parent or setup.init))
    ).hexdigest()[:16]
