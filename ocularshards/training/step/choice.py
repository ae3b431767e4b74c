"""Putting the step on the fastest route that works on every rank.

A route is set up in stages, and after each the ranks tell one another how it went, so that they step down together.
What can fail on one rank alone is kept apart from the collectives, where the others would wait for that rank: it
compiles and takes its first steps in a group of its own, and a capture exchanges nothing.
"""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch.torch_version import TorchVersion

from ocularshards.base.progress import log
from ocularshards.errors import OcularshardsError
from ocularshards.hardware.cpu import cores_of_rank
from ocularshards.loading.loader import empty_batch
from ocularshards.loading.order import Order
from ocularshards.models.backbones import backbone_spec
from ocularshards.options import Decoder, TrainOptions
from ocularshards.training.ranks import LackOfMemory, Ranks, Watchdog, says_out_of_memory
from ocularshards.training.recipe import OptimizerSpec
from ocularshards.training.step.check import StepCheck
from ocularshards.training.step.routes import Route, RouteNotes, allowed_routes
from ocularshards.training.step.step import Step, Task

_COMPILING_SECONDS = 1800
# The least time for any other stage, in which cuDNN searches and NCCL connects.
_STAGE_SECONDS = 120
# DDP times its first ten steps, which cannot be captured.
_STEPS_BEFORE_CAPTURE = 11
# It regroups its buckets after two. With three ranks or more that changes how sums round, and a resumed run would no
# longer match an unbroken one bit for bit.
_WARMUP_STEPS = 2
# A route must leave this much of a GPU's memory to DALI and NCCL, which take theirs later.
_SPARE_BYTES = 2**30


@dataclass(slots=True)
class Choice:
    route: Route = field(default_factory=Route)
    # Why each faster route was not taken.
    failed: dict[Route, str] = field(default_factory=dict)
    # Notes that this route has hung, and says what follows. None where there is no slower one.
    note_hang: Callable[[str], str] | None = None


def choose_decoder(options: TrainOptions) -> Decoder:
    """Choose the decoder. nvJPEG costs SqueezeNet's short step a tenth of its speed, and the others a hundredth."""
    return options.decoder or ("cpu" if backbone_spec(options.net).short_step and cores_of_rank() >= 12 else "hybrid")


def candidate_routes(options: TrainOptions, step: Step, ranks: Ranks) -> list[Route]:
    """Return the routes to try. All ranks get the same, even where their cards or shares of the batch differ."""
    if not step.images.is_cuda:
        return [Route()]
    mine = obstacles_here(options, step, ranks)
    obstacles = {part: ranks.first_of(mine.get(part)) for part in ("fused", "compiled", "captured")}
    return allowed_routes(options, {part: found[1] for part, found in obstacles.items() if found})


def obstacles_here(options: TrainOptions, step: Step, ranks: Ranks) -> dict[str, str]:
    """Return the reason for each part of a route that this rank's GPU cannot take."""
    import triton

    from ocularshards.kernels.networks import fits

    obstacles, capability = {}, torch.cuda.get_device_capability()
    is_left_to_us = options.fused is None and options.compile is not False
    if step.dtype != torch.bfloat16:
        obstacles["fused"] = "the fused kernels need bf16, which cards before Ampere lack"
    elif not fits(str(backbone_spec(step.model.card.net).fused_pass), step.images):
        obstacles["fused"] = f"there are no fused kernels for {step.model.card.net} at {len(step.images)} crops a GPU"
    elif capability[0] == 9 and TorchVersion(triton.__version__) < "3.9" and is_left_to_us:
        # Its assembler may reuse registers that a product still reads. One checked step need not show such a race.
        obstacles["fused"] = f"Triton {triton.__version__} may miscompile the fused kernels for Hopper cards"
        log.warning("%s. Install 3.9 or newer, or take them all the same with --fused.", obstacles["fused"])
    if capability < (7, 0):
        obstacles["compiled"] = "Triton needs Volta or newer"
    if ranks.joined and torch.distributed.get_backend() == "gloo":
        obstacles["captured"] = "only NCCL's collectives can be captured"
    return obstacles


def speed_up(
    step: Step,
    routes: list[Route],
    ranks: Ranks,
    timeout: float,
    notes: RouteNotes | None = None,
    *,
    validates: bool = False,
) -> Choice:
    """Put `step` on the first of `routes` that passes on all ranks, and leave its state as it was on the leader.

    It raises `LackOfMemory` where the batch is too large. No pipeline may run yet: its threads would break a capture.
    """
    if step.images.is_cuda:
        # Before the plain step too: cuDNN keeps the first choice that it makes for a shape.
        torch.backends.cudnn.benchmark = True
    elif routes == [Route()] and not ranks.joined:
        return Choice()
    started = time.monotonic()
    with Watchdog(max(timeout, _COMPILING_SECONDS), "It or another hangs in its first steps.") as watchdog:
        ranks.broadcast(step.task.state_dict().values())
        start = step.state()
        try:
            check = StepCheck(step, ranks, frugal=routes[0].fused or routes[0].compiled)
            choice = _Attempts(step, ranks, check, watchdog, timeout, validates).first_that_works(routes, notes)
        except LackOfMemory:
            step.restore(start)
            raise
        step.restore(start)
    if choice.failed:
        log.warning("Taking a slower route. %s", losses(choice.failed))
    seconds = time.monotonic() - started
    log.info("The step is %s on %d rank(s), and has passed its check (%.0f s).", choice.route, ranks.size, seconds)
    return choice


def losses(failed: dict[Route, str]) -> str:
    """Give each cause once, with the routes that it cost."""
    routes: dict[str, list[str]] = {}
    for route, cause in failed.items():
        routes.setdefault(cause, []).append(str(route))
    return " ".join(f"Not {' or '.join(names)}: {cause.rstrip('.')}." for cause, names in routes.items())


@dataclass(slots=True)
class _Attempts:
    step: Step
    ranks: Ranks
    check: StepCheck
    watchdog: Watchdog
    timeout: float
    # Whether the run will take batches through the plain layers between its epochs.
    validates: bool

    def first_that_works(self, routes: list[Route], notes: RouteNotes | None) -> Choice:
        failed: dict[Route, str] = {}
        for number, route in enumerate(routes, 1):
            slower = routes[number:]
            # The last route is tried whatever happened before.
            if (failure := self._take(route, notes if slower else None)) is None:
                return Choice(route, failed, self.watchdog.note_hang)
            # Giving up the capture may save memory. Giving up anything else costs more.
            if says_out_of_memory(failure) and replace(route, captured=False) not in slower:
                raise LackOfMemory
            failed[route] = failure
        named = route.fused or route.compiled or route.captured
        advice = (
            "Without --fused, --compile and --cuda-graph, a run takes a slower route."
            if named
            else "Mend the last cause, which stops even plain PyTorch."
        )
        raise OcularshardsError(f"The step cannot run. {losses(failed)} {advice}")

    def _take(self, route: Route, notes: RouteNotes | None) -> str | None:
        """Return why the route failed, with the step back on the plain one. All ranks return the same."""
        uncaptured = replace(route, captured=False)
        if failure := self._noted(notes, route, uncaptured):
            return failure
        self._settle()
        # DDP must be built and warmed up on the stream of its capture.
        stream = torch.cuda.Stream() if route.captured and self.step.images.is_cuda else None
        compiles = route.fused or route.compiled
        if compiles:
            log.info("Compiling the step as %s. That takes a minute or two the first time.", uncaptured)
        if compiles or self.step.images.is_cuda:
            with self._blaming(uncaptured, notes):
                name = "compiling" if compiles else "the first step"
                failure = self._together(name, partial(self._step_alone, route), stream)
        blamed = uncaptured if failure else route
        with self._blaming(blamed, notes):
            failure = (
                failure
                or self._together("warming up", partial(self._warm_up, route), stream)
                or (self._together("capturing", self._capture, stream) if route.captured else None)
                or self._together("the check", self.check.mismatch)
                or self._together("the check", partial(self.ranks.disagreement, self.step.task))
            )
            # An illegal access, for one, spoils the GPU for the rest of the process.
            spoiled = failure and self._together("the plain step", self._back_to_plain)
            if spoiled and not says_out_of_memory(spoiled):
                again = f" {notes.write(blamed, str(failure))} Run the same command again." if notes else ""
                raise OcularshardsError(f"The route {blamed} has left the device unusable: {failure}.{again}")
        return failure

    def _noted(self, notes: RouteNotes | None, *routes: Route) -> str | None:
        """Return any note on a route. A captured one takes its first steps uncaptured, so a note on either counts."""
        paths = sorted({path for route in routes for path in notes.of(route)}) if notes else []
        if found := self.ranks.first_of(" and ".join(map(str, paths))):
            return f"an earlier start hung or crashed there. To try again, delete {found[1]}"
        return None

    def _blaming(self, route: Route, notes: RouteNotes | None) -> AbstractContextManager[None]:
        """Return a context in which a hang or a crash is put down to `route`."""
        self.watchdog.note_hang = partial(notes.write, route) if notes else None
        return notes.noting_crashes(route) if notes else nullcontext()

    def _step_alone(self, route: Route) -> None:
        if route.fused and self.step.images.is_cuda:
            from ocularshards.kernels.networks import compile_ahead

            model = self.step.model
            compile_ahead(
                str(backbone_spec(model.card.net).fused_pass), model.backbone, self.step.images, cores_of_rank()
            )
        with self.ranks.alone() as group, self._sparing_memory():
            self.step.take(route)
            if group is not None:
                # Under DDP, torch.compile cuts its graph where gradients are to be reduced, and keeps that for later.
                self.step.distribute(group)
            self.check.trial()
            self.step.undistribute()

    def _capture(self) -> None:
        """Capture the step. A graph keeps its memory, so the spare memory and any validation must fit beside it."""
        self.step.capture()
        task, images, dtype = self.step.task, self.step.images, self.step.dtype
        try:
            with self._sparing_memory(), torch.no_grad(), torch.autocast(images.device.type, dtype, images.is_cuda):
                if self.validates:
                    task.eval()(images, self.step.labels)
        finally:
            task.train()

    @contextmanager
    def _sparing_memory(self) -> Iterator[None]:
        spare = self.step.images.new_empty(_SPARE_BYTES if self.step.images.is_cuda else 0, dtype=torch.uint8)
        yield
        del spare

    def _warm_up(self, route: Route) -> None:
        if self.ranks.joined:
            self.step.distribute(None, compressed=route.compressed)
        self.check.prepare()
        for _ in range(_STEPS_BEFORE_CAPTURE if route.captured else _WARMUP_STEPS):
            self.step(0.0)
            self.watchdog.beat()

    def _back_to_plain(self) -> None:
        self.step.take(Route())
        self._settle()
        self.check.plain_backward()

    def _together(
        self, name: str, action: Callable[[], str | None], stream: torch.cuda.Stream | None = None
    ) -> str | None:
        """Do one stage, and return the cause from the first rank where it failed."""
        self.watchdog.allow(max(self.timeout, _COMPILING_SECONDS if name == "compiling" else _STAGE_SECONDS))
        self.watchdog.advice = f"It or another hangs in {name}."
        try:
            with torch.cuda.stream(stream) if stream else nullcontext():
                cause = action()
            self._settle()
        except Exception as error:  # Compilers, drivers and users' own modules raise every kind.
            log.debug("The stage %r failed.", name, exc_info=True)
            cause = describe(error)
            # The others may be waiting for this rank in a collective.
            self.watchdog.advice += f" Here that failed: {cause}."
        found = self.ranks.first_of(cause)
        if found is None:
            return None
        return f"{name} failed{f' on rank {found[0]}' if self.ranks.joined else ''} ({found[1]})"

    def _settle(self) -> None:
        """Wait for the GPU, and hand back the memory that torch keeps for one stream and its own use alone."""
        if self.step.images.is_cuda:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()


def describe(error: Exception) -> str:
    """Put an error in one line. A capture's last error only says that there was an earlier one."""
    first: BaseException = error
    while "previous error during capture" in str(first) and first.__context__:
        first = first.__context__
    text = " ".join(str(first).partition("Set TORCH")[0].split())
    advice = ""
    if any(sign in text for sign in ("C compiler", "C++ compiler", "Python.h", "'gcc'", "/gcc", "/cc'")):
        advice = ". Install a C compiler and Python's headers, as with: apt install g++ python3-dev"
    return f"{type(first).__name__}: {text[:500].rstrip('.')}{advice}"


# A default batch shrinks to no fewer crops a rank than this, which batch norm needs.
_LEAST_DEFAULT_SHARE = 8
# The largest batch that fits is found to within one part in so many. Each try may compile anew.
_PRECISION = 16


class Fitted(NamedTuple):
    """A step on its route, and its batch over all ranks."""

    step: Step
    choice: Choice
    batch_size: int


@dataclass(frozen=True, slots=True)
class Fitting:
    """What a step is made of, but for its batch. The task's weights stay as they are."""

    task: Task
    optimizer: OptimizerSpec
    options: TrainOptions
    ranks: Ranks
    notes: RouteNotes | None = None
    # Whether validation needs room too.
    validates: bool = False

    def fit(self, batch_size: int, *, is_new: bool = True) -> Fitted:
        """Return the step for `batch_size`, which is halved until it fits if it is a new run's default.

        Any other batch that does not fit is refused, with the largest that does.
        """
        fitting, too_large, least = batch_size, batch_size, 2 * self.ranks.size
        while (fitted := self._try(fitting)) is None:
            if fitting <= least:
                raise OcularshardsError(
                    f"Not even a batch of {least} fits the GPU's memory. See whether another job holds the card "
                    "(nvidia-smi lists them), or choose a smaller --net."
                )
            fitting, too_large = max(least, fitting // 2), fitting
        may_shrink = is_new and self.options.batch_size is None
        if fitting == batch_size or (may_shrink and fitting >= _LEAST_DEFAULT_SHARE * self.ranks.size):
            return fitted
        fitted.step.take(Route())
        del fitted
        largest = f"The largest that fits is --batch-size {self._largest(fitting, too_large)}"
        if is_new:
            raise OcularshardsError(f"A batch of {batch_size} does not fit the GPU's memory. {largest}.")
        raise OcularshardsError(
            f"This run keeps its batch of {batch_size}, which does not fit the GPU's memory. Go on with more or larger "
            f"GPUs. {largest}, for a new run in another --out."
        )

    def _largest(self, fitting: int, too_large: int) -> int:
        log.info("Looking for the largest batch that fits.")
        while too_large - fitting > max(1, fitting // _PRECISION):
            middle = (fitting + too_large) // 2
            if fitted := self._try(middle):
                fitted.step.take(Route())
                fitting, fitted = middle, None
            else:
                too_large = middle
        return fitting

    def _try(self, batch_size: int) -> Fitted | None:
        """Return None where some rank runs out of memory."""
        ranks = self.ranks
        share = len(Order(batch_size, batch_size, 0).share(ranks.rank, ranks.size))
        if ranks.device.type == "cuda":
            # An earlier try leaves its memory behind, and counts toward torch's limit on compiling one function anew.
            torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()
        try:
            with ranks.sharing_lack_of_memory():
                buffers = empty_batch(share, self.task.model.card.geometry.size, ranks.device)
                step = Step(self.task.to(ranks.device), self.optimizer, *buffers, share * ranks.size / batch_size)
            routes = candidate_routes(self.options, step, ranks)
            choice = speed_up(step, routes, ranks, self.options.timeout, self.notes, validates=self.validates)
            return Fitted(step, choice, batch_size)
        except LackOfMemory:
            log.info("A batch of %d runs out of memory.", batch_size)
            return None
