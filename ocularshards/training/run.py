"""A training run from start to end."""

from contextlib import ExitStack
from pathlib import Path

import torch

from ocularshards.errors import OcularshardsError
from ocularshards.files import StrPath, guard_output, remove_partials
from ocularshards.inference.compatibility import check_geometry
from ocularshards.loading.loader import Loader, empty_batch
from ocularshards.loading.order import Order
from ocularshards.locks import locked
from ocularshards.models.storage import MODEL
from ocularshards.options import TrainOptions
from ocularshards.progress import log
from ocularshards.shards.remote import fetch
from ocularshards.shards.shardset import ShardSet
from ocularshards.training.checkpoints import CHECKPOINT, Header, Saver, read_checkpoint
from ocularshards.training.init_model import new_model, resumed_model
from ocularshards.training.loop import Loop
from ocularshards.training.metrics import CURVES, METRICS, Metrics
from ocularshards.training.provenance import RUN, earlier_starts, record_start
from ocularshards.training.ranks import Ranks, join
from ocularshards.training.recipe_files import RecipeSource
from ocularshards.training.routes import RouteNotes
from ocularshards.training.run_config import (
    as_begun,
    initial_weights,
    make_config,
    refuse_changes,
    starting_model,
    with_batch,
)
from ocularshards.training.schedule import Position, Schedule
from ocularshards.training.speedups import candidate_routes, choose_decoder, speed_up
from ocularshards.training.split import split
from ocularshards.training.step import Step
from ocularshards.training.supervision import Supervisor
from ocularshards.training.task import Task
from ocularshards.training.validation import Validation


def train(data: StrPath, out: StrPath, options: TrainOptions | None = None) -> Position:
    """Train, as one process or as one of torchrun's. Returns how far the run has got.

    The same call goes on from the last checkpoint. A signal saves one, and raises `Stopped`.

    Args:
        data: A set's folder, or its fsspec URL.
        out: The run's folder.
        options: Those of `ocularshards train`.
    """
    options = options or TrainOptions()
    try:
        with join(options.device, options.timeout) as ranks, ExitStack() as cleanup:
            return _train(data, Path(out), options, ranks, cleanup)
    except torch.OutOfMemoryError:
        raise OcularshardsError(
            "The GPU is out of memory. Start a run with a smaller --batch-size, or use more GPUs."
        ) from None


def _train(data: StrPath, folder: Path, options: TrainOptions, ranks: Ranks, cleanup: ExitStack) -> Position:
    # A run's first file is run.json. Without it, a file with the name of another is the user's own.
    guard_output(folder, [RUN, METRICS, CURVES], ours=bool(earlier_starts(folder)) or (folder / CHECKPOINT).exists())
    if ranks.leads:
        cleanup.enter_context(locked(folder / ".lock", f"Another run is writing to {folder}."))
    # No rank reads the checkpoint while an earlier run may still replace it.
    ranks.total(0)
    shards = ShardSet(fetch(data, options.cache))
    watched = None if options.eval_data is None else ShardSet(fetch(options.eval_data, options.cache))
    header, state = _resume_point(folder, ranks)
    earlier = header.config if header else None
    config = make_config(options, shards)
    if earlier is not None:
        config = as_begun(config, earlier)
        refuse_changes(earlier, with_batch(config, options, 0, 0, earlier), folder)
    parts = split(shards, config)
    config = with_batch(
        config, options, len(parts.train.rows), ranks.size if ranks.device.type == "cuda" else 0, earlier
    )
    order = Order(len(parts.train.rows), config.batch_size, config.seed)
    if not 2 * ranks.size <= order.batch_size <= order.size:
        raise OcularshardsError(
            f"A batch of {order.batch_size} must give each of {ranks.size} rank(s) two crops, and cannot be more than "
            f"the {order.size:,} training crops of {shards.folder}. Choose another --batch-size."
        )
    if header is None:
        model = new_model(config, shards, parts, starting_model(options))
    else:
        model = resumed_model(header.card, config, shards, parts, folder / CHECKPOINT)
    task = Task(model, config.recipe)
    if header is None and config.recipe.margin_warmup_epochs and not task.has_margin:
        context = f"the head {config.recipe.head.kind}, which has no buffer named margin_strength"
        RecipeSource.of(options).refuse_unused(["margin_warmup_epochs"], context)
    header = Header(config, model.card, header.position if header else Position())
    schedule = Schedule(config.recipe, config.batch_size, order.steps_per_epoch)
    if watched is not None:
        check_geometry(model.card, watched, folder)
    if schedule.finished(header.position):
        log.info("%s is finished already.", folder)
        return header.position
    if ranks.leads:
        remove_partials(folder)
    log.info(
        "%s from %s: %s crops of %s identities, batch %d on %d × %s, %s steps an epoch%s.",
        config.net,
        initial_weights(options),
        f"{order.size:,}",
        f"{len(parts.identities):,}",
        order.batch_size,
        ranks.size,
        torch.cuda.get_device_name() if ranks.device.type == "cuda" else "CPU",
        f"{order.steps_per_epoch:,}",
        f", going on from step {header.position.step:,}" if state else "",
    )

    share = len(order.share(ranks.rank, ranks.size))
    buffers = empty_batch(share, model.card.geometry.size, ranks.device)
    step = Step(task.to(ranks.device), config.recipe.optimizer, *buffers, share * ranks.size / order.batch_size)
    cleanup.callback(step.release)
    routes = candidate_routes(options, step, ranks)
    choice = speed_up(step, routes, ranks, options.timeout, RouteNotes(folder, ranks.rank))
    if state is not None:
        step.restore(state)
        del state

    # Pipelines start only now: their threads would break a capture.
    loader = Loader(
        shards,
        order.batch_size,
        seed=config.seed,
        step=header.position.step,
        rank=ranks.rank,
        world_size=ranks.size,
        augmentation=config.recipe.augmentation,
        rows=parts.train.rows,
        labels=parts.train.classes,
        device=ranks.device,
        decoder=choose_decoder(options),
    )
    validation = Validation(step, ranks, shards, parts.validation, choose_decoder(options), watched)
    saver, metrics = Saver(folder), None
    cleanup.callback(saver.wait)
    if ranks.leads:
        record_start(folder, header, data, options, ranks, choice)
        metrics = Metrics(folder, header.position.step)
        cleanup.callback(metrics.close)
    ranks.total(0)
    supervisor = cleanup.enter_context(Supervisor(options.timeout))
    supervisor.note_hang = choice.note_hang
    return Loop(folder, header, options, ranks, schedule, step, loader, validation, supervisor, saver, metrics).run()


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
