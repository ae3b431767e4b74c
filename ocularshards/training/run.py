"""A training run from start to end."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

import torch
from msgspec.structs import replace
from torch import Tensor

from ocularshards.base.files import StrPath, guard_output, local_path, locked, remove_partials
from ocularshards.base.progress import log
from ocularshards.errors import OcularshardsError
from ocularshards.inference.provenance import check_geometry
from ocularshards.loading.batches import WindowSizing
from ocularshards.loading.loader import Loader
from ocularshards.models.card import CHECKPOINT, METRICS, MODEL, RUN
from ocularshards.options import TrainOptions
from ocularshards.shards.shardset import SetUnion
from ocularshards.training.config import RunConfig, Start, continued, default_recipe, family, make_config, with_batch
from ocularshards.training.data import Split, TrainingData
from ocularshards.training.loop import Loop
from ocularshards.training.objectives import ObjectiveSpec
from ocularshards.training.ranks import Ranks, Supervisor, join
from ocularshards.training.recipe import Position, RecipeSource, Schedule
from ocularshards.training.records import CURVES, Header, Metrics, Saver, earlier_starts, read_checkpoint, record_start
from ocularshards.training.start import completed_card, new_model, resumed_model
from ocularshards.training.step.choice import Fitting, choose_decoder
from ocularshards.training.step.routes import RouteNotes
from ocularshards.training.step.step import Task
from ocularshards.training.validation import Validation


def train(data: StrPath | Sequence[StrPath], out: StrPath, options: TrainOptions | None = None) -> Position:
    """Train, as one process or as one of torchrun's, and return how far the run has got.

    The same call goes on from the last checkpoint. A signal saves one, and raises `Stopped`.

    Args:
        data: A set's folder or fsspec URL, or a list of those.
        out: The run's folder.
        options: Those of `ocularshards train`.
    """
    options, folder = options or TrainOptions(), local_path(out)
    try:
        with join(options.device, options.timeout) as ranks, ExitStack() as cleanup:
            names = [os.fspath(each) for each in ([data] if isinstance(data, str | os.PathLike) else data)]
            return _train(names, folder, options, ranks, cleanup)
    except torch.OutOfMemoryError:
        raise OcularshardsError(
            "The GPU is out of memory. See whether another job holds the card. If the run ended in a validation, go on "
            "with --no-cuda-graph, which leaves that more memory."
        ) from None


def _train(data: list[str], folder: Path, options: TrainOptions, ranks: Ranks, cleanup: ExitStack) -> Position:
    # A run's first file is run.json. Without it, a file with the name of another is the user's own.
    guard_output(folder, [RUN, METRICS, CURVES], ours=bool(earlier_starts(folder)) or (folder / CHECKPOINT).exists())
    if ranks.leads:
        cleanup.enter_context(locked(folder / ".lock", f"Another run is writing to {folder}."))
    # No rank reads the checkpoint while an earlier run may still replace it.
    ranks.total(0)
    training_data = TrainingData(data, options)
    sets, eval_set = training_data.sets, training_data.eval_set
    header, state = _resume_point(folder, ranks)
    begun = header.config if header else None
    start = Start.of(options, begun)
    config = make_config(options, start, training_data.labelled, training_data.unlabelled, begun)
    if header is not None:
        config = continued(header.config, config, options.batch_size, folder)
    parts, teacher_table = training_data.parts(config, ranks.device)
    crops = len(parts.train.rows)
    if header is None:
        config = with_batch(config, options.batch_size, crops, gpus=ranks.size if ranks.device.type == "cuda" else 0)
    config = _sized(config, options, sets, crops, ranks, is_new=header is None)
    if header is None:
        task = _new_task(options, start, config, sets, parts, teacher_table)
        header = Header(config, task.model.card, Position())
    else:
        task = Task(resumed_model(header.card, config, folder / CHECKPOINT), config.recipe, teacher_table)
        header = Header(config, task.model.card, header.position, header.shrunk_from)
    if eval_set is not None:
        check_geometry(header.card, eval_set, folder)
    if _schedule(header, crops).finished(header.position):
        log.info("%s is finished already.", folder)
        return header.position
    _announce(header, start, crops, ranks)

    validates = len(parts.validation.rows) > 0 or eval_set is not None
    fitting = Fitting(task, config.recipe.optimizer, options, ranks, RouteNotes(folder, ranks.rank), validates)
    step, choice, batch_size = fitting.fit(config.batch_size, is_new=state is None)
    cleanup.callback(step.release)
    if batch_size != config.batch_size:
        config = _sized(replace(config, batch_size=batch_size), options, sets, crops, ranks, is_new=True)
        header = _shrunk(header, config, crops)
        task.model.card = header.card
    if state is not None:
        step.restore(state)
        del state

    decoder = choose_decoder(options)
    # Pipelines start only now: their threads would break a capture.
    loader = Loader(
        sets,
        config.batch_size,
        seed=config.seed,
        step=header.position.step,
        rank=ranks.rank,
        world_size=ranks.size,
        augmentation=config.recipe.augmentation,
        rows=parts.train.rows,
        labels=parts.train.classes,
        held_out=parts.validation.rows,
        window=config.window,
        device=ranks.device,
        decoder=decoder,
    )
    cleanup.callback(loader.close)
    _warn_of_shared_lanes(loader)
    saver, metrics = None, None
    if ranks.leads:
        remove_partials(folder)
        card = cache(partial(completed_card, header.card, sets, parts))
        if eval_set is not None:
            task.model.card = card()
        saver = Saver(folder, card)
        cleanup.callback(saver.wait)
    validation = Validation(step, ranks, loader, parts.validation, decoder, eval_set)
    if ranks.leads:
        record_start(folder, header, data, options, ranks, choice)
        metrics = Metrics(folder, header.position.step)
        cleanup.callback(metrics.close)
    ranks.total(0)
    supervisor = cleanup.enter_context(Supervisor(options.timeout))
    supervisor.note_hang = choice.note_hang
    for each in filter(None, [*sets.sets, eval_set]):
        each.store.gives_up = supervisor.gives_up_reading
    schedule = _schedule(header, crops)
    return Loop(folder, header, options, ranks, schedule, step, loader, validation, supervisor, saver, metrics).run()


def _sized(
    config: RunConfig, options: TrainOptions, sets: SetUnion, crops: int, ranks: Ranks, *, is_new: bool
) -> RunConfig:
    """Check the batch against the `crops` that are trained on, and choose a new run's window for both."""
    if not 2 * ranks.size <= config.batch_size <= crops:
        raise OcularshardsError(
            f"A batch of {config.batch_size} must give each of {ranks.size} rank(s) two crops, and cannot be more than "
            f"the {crops:,} training crops of {sets.name}. Choose another --batch-size."
        )
    sizing = WindowSizing(sets.layout, crops, config.batch_size)
    if is_new:
        config = replace(config, window=sizing.choose(options.cache_limit))
    sizing.check_cache(config.window, is_new=is_new)
    if ranks.total(config.window)[0] != config.window * ranks.size:
        raise OcularshardsError("The nodes would take the crops in different orders. Give all the same --cache-limit.")
    return config


def _schedule(header: Header, crops: int) -> Schedule:
    config = header.config
    return Schedule(config.recipe, config.batch_size, crops // config.batch_size, shrunk=header.shrunk_from is not None)


def _shrunk(default: Header, config: RunConfig, crops: int) -> Header:
    """Return the header of a new run that takes the smaller batch of `config`, and tell the user."""
    card = replace(default.card, family=family(config, default.card.family))
    header = Header(config, card, default.position, shrunk_from=default.config.batch_size)
    log.warning(
        "The default batch of %d does not fit the GPU's memory. This run takes %d, at %.2g times the learning rate.",
        default.config.batch_size,
        config.batch_size,
        _schedule(header, crops).rate_factor / _schedule(default, crops).rate_factor,
    )
    return header


def _new_task(
    options: TrainOptions, start: Start, config: RunConfig, sets: SetUnion, parts: Split, teacher_table: Tensor | None
) -> Task:
    teacher_length = None if teacher_table is None else teacher_table.shape[1]
    task = Task(new_model(config, start, options.net, sets, parts, teacher_length), config.recipe, teacher_table)
    if config.recipe.objective.kind != ObjectiveSpec().kind:
        task.check_head_is_trained()
    if config.recipe.margin_warmup_epochs and not task.has_margin:
        reason = f"the head {config.recipe.head.kind} has no buffer named margin_strength"
        RecipeSource.of(options, default=default_recipe(config.net)).report_unused({"margin_warmup_epochs": reason})
    return task


def _announce(header: Header, start: Start, crops: int, ranks: Ranks) -> None:
    log.info(
        "%s from %s: %s crops of %s identities, batch %d on %d × %s, %s steps an epoch%s.",
        header.config.net,
        start.name,
        f"{crops:,}",
        f"{len(header.card.identities):,}",
        header.config.batch_size,
        ranks.size,
        torch.cuda.get_device_name() if ranks.device.type == "cuda" else "CPU",
        f"{crops // header.config.batch_size:,}",
        f", going on from step {header.position.step:,}" if header.position.step else "",
    )


def _warn_of_shared_lanes(loader: Loader) -> None:
    nodes = int(os.environ.get("GROUP_WORLD_SIZE", "1"))
    most = nodes * max(loader.order.share_read(loader.order.share(node, nodes)) for node in range(nodes))
    if most > 1.3 and any(each.store.is_remote for each in loader.batches.sets.sets):
        log.warning("In this run's order, a node fetches up to %.1f times its share of an epoch.", most)


def _resume_point(folder: Path, ranks: Ranks) -> tuple[Header | None, dict[str, dict[str, torch.Tensor]] | None]:
    header, state = read_checkpoint(folder) or (None, None)
    if header is None and (folder / MODEL).exists():
        raise OcularshardsError(f"{folder} holds a {MODEL} and no {CHECKPOINT} to go on from. Choose another --out.")
    step = 0 if header is None else header.position.step
    if ranks.total(step)[0] != step * ranks.size:
        raise OcularshardsError(
            f"The ranks see different checkpoints in {folder}. It must be on a file system that all share."
        )
    # A run that got no further than its start has nothing to lose, and any other may take its place.
    return (header, state) if step else (None, None)
