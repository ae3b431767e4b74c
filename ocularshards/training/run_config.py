"""What a run is: everything that its results depend on. A run keeps it for life."""

import hashlib
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ocularshards.errors import OcularshardsError
from ocularshards.files import sha256
from ocularshards.models.backbones import TIMM
from ocularshards.models.storage import model_path, read_card
from ocularshards.options import TrainOptions
from ocularshards.records import Record, changed_fields
from ocularshards.shards.shardset import ShardSet
from ocularshards.training.objectives import ObjectiveSpec
from ocularshards.training.recipe import Recipe
from ocularshards.training.recipe_files import RecipeSource


class RunConfig(Record, frozen=True):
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


def initial_weights(options: TrainOptions) -> str:
    """--init, where "imagenet" stands for any network's own pretrained weights."""
    if options.init is None:
        names_weights = options.net.startswith(TIMM) and "." in options.net
        return "imagenet" if names_weights else "scratch"
    name = str(options.init)
    return {"scratch": "scratch", "imagenet": "imagenet", "pretrained": "imagenet"}.get(name.lower(), name)


def starting_model(options: TrainOptions) -> Path | None:
    """The model file that --init names, if it names one."""
    if options.init is None or initial_weights(options) in ("scratch", "imagenet"):
        return None
    if not Path(options.init).exists():
        raise OcularshardsError(f"--init must be scratch, imagenet, or a run or model file, not {str(options.init)!r}.")
    path = model_path(options.init)
    net = read_card(path).net
    if net != options.net:
        raise OcularshardsError(f"{path} is a {net}, so it cannot start a {options.net}. Pass --net {net}.")
    return path


def make_config(options: TrainOptions, shards: ShardSet) -> RunConfig:
    """With the recipe's own batch, until `with_batch` knows how many crops are trained on."""
    recipe = RecipeSource.of(options).read()
    start = starting_model(options)
    return RunConfig(
        data_checksum=shards.manifest.checksum,
        net=options.net,
        init=initial_weights(options) if start is None else sha256(start),
        recipe=recipe,
        batch_size=recipe.batch_size,
        seed=options.seed,
        fold=options.fold,
        min_faces=options.min_faces or recipe.min_faces(shards.manifest.dataset),
        max_identities=options.max_identities,
        max_faces=options.max_faces,
    )


def with_batch(config: RunConfig, options: TrainOptions, crops: int, gpus: int, earlier: RunConfig | None) -> RunConfig:
    """The batch for so many training crops and GPUs. A run that goes on keeps the one that it began with."""
    batch, most_steps = config.recipe.batch_size, config.recipe.max_steps_per_epoch
    if most_steps:
        least = earlier.recipe.batch_size if earlier else crops / most_steps
        while batch < least:
            batch *= 2
    total = options.batch_size or (earlier.batch_size if earlier else batch * max(1, gpus))
    return replace(config, recipe=replace(config.recipe, batch_size=batch), batch_size=total)


def as_begun(config: RunConfig, earlier: RunConfig) -> RunConfig:
    """A run whose head has had no margin and no arguments goes on so, whatever its recipe has or had for that head."""
    head = earlier.recipe.head
    if head.kind != config.recipe.head.kind or head.has_margin or head.arguments is not None:
        return config
    warmup = config.recipe.margin_warmup_epochs
    if config.recipe.objective == ObjectiveSpec():
        warmup = earlier.recipe.margin_warmup_epochs
    return replace(config, recipe=replace(config.recipe, head=head, margin_warmup_epochs=warmup))


def refuse_changes(earlier: RunConfig, config: RunConfig, folder: Path) -> None:
    if config.recipe.schedule.kind == "plateau":
        # There the epochs are only a cap, which may be raised.
        earlier = replace(earlier, recipe=replace(earlier.recipe, epochs=config.recipe.epochs))
    if changes := changed_fields(earlier, config):
        raise OcularshardsError(f"{folder} holds another run: {'; '.join(changes)}. Choose another --out.")


def family(config: RunConfig, parent: str | None) -> str:
    """The same for runs that differ only in their seed and fold, and in those of the run they started from."""
    return hashlib.sha256(
        msgspec.json.encode(replace(config, seed=0, fold=None, init=parent or config.init))
    ).hexdigest()[:16]
