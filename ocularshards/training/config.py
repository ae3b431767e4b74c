"""What a run is: everything that its results depend on. A run keeps it for life."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from ocularshards.base.files import sha256
from ocularshards.base.progress import log
from ocularshards.base.records import Record, changed_fields
from ocularshards.errors import OcularshardsError
from ocularshards.loading.batches import WHOLE_SET
from ocularshards.models import card
from ocularshards.models.backbones.graph import Adaptation
from ocularshards.models.card import FACE_MODEL, TIMM
from ocularshards.models.heads import has_margin
from ocularshards.options import DEFAULT_RECIPE, FACE_MODEL_RECIPE, TrainOptions
from ocularshards.shards.shardset import SetUnion, ShardSet
from ocularshards.tables.labels import listed_identities
from ocularshards.training.objectives import ObjectiveSpec, TeacherSpec
from ocularshards.training.recipe import Recipe, RecipeSource


class RunConfig(Record, frozen=True):
    data_checksum: str
    net: str
    # scratch, imagenet, or the checksum of the model that the run started from.
    init: str
    recipe: Recipe
    batch_size: int
    seed: int
    fold: int | None
    # 0 leaves it to the recipe, where that has another for each set.
    min_faces: int
    max_identities: int | None
    max_faces: int | None
    # The blocks that the order mixes at a time. In format 1 that is always the whole set.
    window: int = WHOLE_SET
    # The identities that --exclude leaves out, each as its people and its name.
    excluded: tuple[tuple[str, str], ...] = ()
    # The checksums of the teacher's descriptors, and of the sets that only those are learned on.
    teacher: str | None = None
    unlabelled: tuple[str, ...] = ()


class Start(NamedTuple):
    """What --net and --init come to."""

    net: str
    # As `RunConfig` has it, and in words.
    init: str
    name: str
    # The network's arguments, where the recipe does not change them.
    arguments: dict[str, Any]
    # The file that --init names, and its card unless it is a face model.
    path: Path | None = None
    earlier: card.Card | None = None

    @classmethod
    def of(cls, options: TrainOptions, begun: RunConfig | None = None) -> Start:
        net = options.net
        names_weights = net.startswith(TIMM) and "." in net
        name = ("imagenet" if names_weights else "scratch") if options.init is None else str(options.init)
        if name.lower() == "scratch":
            return cls(net, "scratch", "scratch", {})
        # "imagenet" stands for any network's own pretrained weights.
        if name.lower() in ("imagenet", "pretrained"):
            return cls(net, "imagenet", card.pretraining_of(net), {})
        if not (path := Path(name)).exists():
            if begun is None or begun.net != FACE_MODEL:
                raise OcularshardsError(f"--init must be scratch, imagenet, or a run or model file, not {name!r}.")
            log.info("%s is gone. The run's checkpoint has all that it needs of that.", name)
            return cls(begun.net, begun.init, name, begun.recipe.net)
        if card.is_face_model(path):
            return cls(FACE_MODEL, card.fingerprint(path), name, msgspec.to_builtins(Adaptation()), path)
        earlier = card.read_card(path := card.model_path(path))
        if net not in (earlier.net, *([TrainOptions().net, earlier.face_model.net] if earlier.face_model else [])):
            raise OcularshardsError(f"{path} is a {earlier.net}, so it cannot start a {net}. Pass --net {earlier.net}.")
        return cls(earlier.net, sha256(path), name, earlier.net_arguments or {}, path, earlier)


def default_recipe(net: str) -> str:
    return FACE_MODEL_RECIPE if net == FACE_MODEL else DEFAULT_RECIPE


def make_config(
    options: TrainOptions, start: Start, sets: SetUnion, unlabelled: Sequence[ShardSet], begun: RunConfig | None
) -> RunConfig:
    """Return the configuration that is asked for. It has the recipe's own batch, until `with_batch` changes that."""
    recipe = RecipeSource.of(options, begun.recipe if begun else None, default_recipe(start.net)).read()
    if not options.teachers and (unlabelled or recipe.teacher != TeacherSpec()):
        raise OcularshardsError("--unlabelled, and the recipe's [teacher] table, are for a run with --teacher.")
    recipe = replace(recipe, net=start.arguments | recipe.net)
    least_faces = {recipe.min_faces(each.manifest.dataset) for each in sets.sets}
    return RunConfig(
        data_checksum=sets.checksum,
        net=start.net,
        init=start.init,
        recipe=recipe,
        batch_size=recipe.batch_size,
        seed=options.seed,
        fold=options.fold,
        min_faces=options.min_faces or (least_faces.pop() if len(least_faces) == 1 else 0),
        max_identities=options.max_identities,
        max_faces=options.max_faces,
        teacher="+".join(sorted(map(sha256, options.teachers))) or None,
        unlabelled=tuple(each.manifest.checksum for each in unlabelled),
        excluded=() if options.exclude is None else _excluded(Path(options.exclude), [*sets.sets, *unlabelled]),
    )


def _excluded(path: Path, sets: Sequence[ShardSet]) -> tuple[tuple[str, str], ...]:
    found = listed_identities(path, SetUnion(sets).identities.values())
    log.info("Leaving out %s identities that %s lists.", f"{len(found):,}", path)
    return tuple(sorted(found))


def with_batch(config: RunConfig, batch_size: int | None, crops: int, *, gpus: int) -> RunConfig:
    """Give a new run the recipe's batch for so many training crops, and the user's or that times the GPUs."""
    batch, most_steps = config.recipe.batch_size, config.recipe.max_steps_per_epoch
    while most_steps and crops > batch * most_steps:
        batch *= 2
    recipe = replace(config.recipe, batch_size=batch)
    return replace(config, recipe=recipe, batch_size=batch_size or batch * max(1, gpus))


def continued(earlier: RunConfig, asked: RunConfig, batch_size: int | None, folder: Path) -> RunConfig:
    """Return the configuration that a run goes on with, and refuse where what is `asked` for now is another run."""
    before, recipe = earlier.recipe, asked.recipe
    # What was chosen for the run at its start stays.
    batch = recipe.batch_size
    while recipe.max_steps_per_epoch and batch < before.batch_size:
        batch *= 2
    recipe = replace(recipe, batch_size=batch)
    # So do the keys that have had no effect on it.
    if before.head.kind == recipe.head.kind and not has_margin(before.head) and before.head.arguments is None:
        recipe = replace(recipe, head=before.head)
        if recipe.objective == ObjectiveSpec():
            recipe = replace(recipe, margin_warmup_epochs=before.margin_warmup_epochs)
    if recipe.schedule.kind == "plateau":
        # There the epochs are only a cap, which may be raised.
        earlier = replace(earlier, recipe=replace(before, epochs=recipe.epochs))
    else:
        recipe = replace(recipe, schedule=replace(recipe.schedule, patience=before.schedule.patience))
    config = replace(asked, recipe=recipe, batch_size=batch_size or earlier.batch_size, window=earlier.window)
    if changes := changed_fields(earlier, config):
        raise OcularshardsError(f"{folder} holds another run: {'; '.join(changes)}. Choose another --out.")
    return config


def family(config: RunConfig, parent: str | None) -> str:
    """Return a name shared by runs that differ only in seed and fold, and in those of the run they started from."""
    return hashlib.sha256(
        msgspec.json.encode(replace(config, seed=0, fold=None, window=WHOLE_SET, init=parent or config.init))
    ).hexdigest()[:16]
