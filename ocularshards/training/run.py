"""A training run from start to end."""

from contextlib import ExitStack
from pathlib import Path

import torch

from ocularshards.errors import OcularshardsError
from ocularshards.files import StrPath, remove_partials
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
from ocularshards.training.provenance import earlier_starts, record_start
from ocularshards.training.ranks import Ranks, join
from ocularshards.training.routes import RouteNotes
from ocularshards.training.run_config import make_setup, refuse_changes, starting_model, with_batch
from ocularshards.training.schedule import Position, Schedule
from ocularshards.training.speedups import candidate_routes, choose_decoder, speed_up
from ocularshards.training.split import split
from ocularshards.training.step import Step
from ocularshards.training.supervision import Supervisor
from ocularshards.training.validation import Validation


def train(data: StrPath, out: StrPath, options: TrainOptions | None = None) -> Position:
    """Train on the set or fsspec URL `data`, as one process or as one of torchrun's. Returns how far the run has got.

    The same call goes on from the last checkpoint in `out`. A signal saves one, and raises `Stopped`.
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
    if folder.is_file():
        raise OcularshardsError(f"{folder} is a file. --out names a folder.")
    if ranks.leads:
        cleanup.enter_context(locked(folder / ".lock", f"Another run is writing to {folder}."))
    # No rank reads the checkpoint while an earlier run may still replace it.
    ranks.total(0)
    shards = ShardSet(fetch(data, options.cache))
    watched = None if options.eval_data is None else ShardSet(fetch(options.eval_data, options.cache))
    header, state = _resume_point(folder, ranks)
    earlier = header.setup if header else None
    setup = make_setup(options, shards)
    if earlier is not None:
        refuse_changes(earlier, with_batch(setup, options, 0, 0, earlier), folder)
    parts = split(shards, setup)
    setup = with_batch(setup, options, len(parts.train.rows), ranks.size if ranks.device.type == "cuda" else 0, earlier)
    order = Order(len(parts.train.rows), setup.batch_size, setup.seed)
    if not 2 * ranks.size <= order.batch_size <= order.size:
        raise OcularshardsError(
            f"A batch of {order.batch_size} must give each of {ranks.size} rank(s) two crops, and cannot be more than "
            f"the {order.size:,} training crops of {shards.folder}. Choose another --batch-size."
        )
    if header is None:
        model = new_model(setup, shards, parts, starting_model(options))
    else:
        model = resumed_model(header.card, setup, shards, parts, folder / CHECKPOINT)
    header = Header(setup, model.card, header.position if header else Position())
    schedule = Schedule(setup.recipe, setup.batch_size, order.steps_per_epoch)
    if watched is not None:
        check_geometry(model.card, watched, folder)
    if schedule.finished(header.position):
        log.info("%s is finished already.", folder)
        return header.position
    if ranks.leads:
        remove_partials(folder)
    log.info(
        "%s from %s: %s crops of %s identities, batch %d on %d × %s, %s steps an epoch%s.",
        setup.net, options.init, f"{order.size:,}", f"{len(parts.identities):,}", order.batch_size, ranks.size,
        torch.cuda.get_device_name() if ranks.device.type == "cuda" else "CPU", f"{order.steps_per_epoch:,}",
        f", going on from step {header.position.step:,}" if state else "",
    )  # fmt: skip

    share = len(order.share(ranks.rank, ranks.size))
    buffers = empty_batch(share, model.card.geometry.size, ranks.device)
    step = Step(model.to(ranks.device), setup.recipe, *buffers, share * ranks.size / order.batch_size)
    cleanup.callback(step.release)
    routes = candidate_routes(options, step, ranks)
    choice = speed_up(step, routes, ranks, options.timeout, RouteNotes(folder, ranks.rank))
    if state is not None:
        step.restore(state)
        del state

    # Pipelines start only now: their threads would break a capture.
    loader = Loader(
        shards, order.batch_size, seed=setup.seed, step=header.position.step, rank=ranks.rank, world_size=ranks.size,
        augmentation=setup.recipe.augmentation, rows=parts.train.rows, labels=parts.train.classes,
        device=ranks.device, decoder=choose_decoder(options),
    )  # fmt: skip
    validation = Validation(step, ranks, shards, parts.validation, choose_decoder(options), watched)
    saver, metrics = Saver(folder), None
    cleanup.callback(saver.wait)
    if ranks.leads:
        record_start(folder, header, data, options, ranks, choice)
        cleanup.callback((metrics := Metrics(folder, header.position.step)).close)
    ranks.total(0)
    supervisor = cleanup.enter_context(Supervisor(options.timeout))
    supervisor.note_hang = choice.note_hang
    return Loop(folder, header, options, ranks, schedule, step, loader, validation, supervisor, saver, metrics).run()


def _resume_point(folder: Path, ranks: Ranks) -> tuple[Header | None, dict[str, dict[str, torch.Tensor]] | None]:
    header, state = read_checkpoint(folder) or (None, None)
    if header is None and (folder / MODEL).exists():
        raise OcularshardsError(f"{folder} holds a {MODEL} and no {CHECKPOINT} to go on from. Choose another --out.")
    # A run's first file is run.json. Without it, a file with the name of another is the user's own.
    unclaimed = not earlier_starts(folder) and header is None
    if taken := [name for name in (METRICS, CURVES) if unclaimed and (folder / name).exists()]:
        raise OcularshardsError(f"The run would replace {folder / taken[0]}. Choose another --out.")
    step = 0 if header is None else header.position.step
    if ranks.total(step)[0] != step * ranks.size:
        raise OcularshardsError(
            f"The ranks see different checkpoints in {folder}. It must be on a file system that all share."
        )
    # A run that got no further than its start has nothing to lose, and any other may take its place.
    return (header, state) if step else (None, None)
