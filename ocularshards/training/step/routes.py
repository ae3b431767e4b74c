"""The routes that a step can take, from the fastest to the plain one, and a run's notes of those that failed."""

import faulthandler
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ocularshards.errors import OcularshardsError
from ocularshards.options import TrainOptions


@dataclass(frozen=True, slots=True)
class Route:
    """A way to run the step. The defaults are the plain one."""

    # Our Triton kernels for the backbone.
    fused: bool = False
    # torch.compile for all that is not fused.
    compiled: bool = False
    # One CUDA graph for the whole step, with its all-reduce.
    captured: bool = False
    # Gradients are exchanged in 16 bits.
    compressed: bool = False

    def __str__(self) -> str:
        return "+".join(name for name, used in asdict(self).items() if used) or "plain"


# A fault in the capture, the fused kernels or torch.compile each finds a route here that does without it.
_LADDER = (
    Route(fused=True, compiled=True, captured=True),
    Route(fused=True, compiled=True),
    Route(compiled=True, captured=True),
    Route(captured=True),
    Route(),
)


def allowed_routes(options: TrainOptions, obstacles: dict[str, str]) -> list[Route]:
    """Return a GPU's routes, the fastest first. Each has what the user has named, and lacks what is turned off.

    `obstacles` gives the reason for each field of `Route` that is out of the question here.
    """
    switches = {"fused": options.fused, "compiled": options.compile, "captured": options.cuda_graph}
    named = {part: wanted for part, wanted in switches.items() if wanted is not None}
    if options.compile is False:
        named.setdefault("fused", False)
    for part, reason in obstacles.items():
        if named.get(part):
            raise OcularshardsError(f"The step cannot be {part}, as was asked: {reason}.")
        named[part] = False
    return list(dict.fromkeys(replace(route, compressed=options.compress_gradients, **named) for route in _LADDER))


@dataclass(frozen=True, slots=True)
class RouteNotes:
    """A file in a run's folder for each route in which this rank hung or crashed. Later starts skip those routes."""

    folder: Path
    rank: int = 0

    def of(self, route: Route | str = "*") -> list[Path]:
        """Return the notes of all ranks."""
        return sorted(path for path in self.folder.glob(f"failed-route-{route}.*.log") if path.stat().st_size)

    def write(self, route: Route, cause: str) -> str:
        """Note a failure, and return what to tell the user."""
        with self._path(route).open("a") as file:
            print(cause, file=file)
        return f"The next start in {self.folder} will skip the route {route}."

    @contextmanager
    def noting_crashes(self, route: Route) -> Iterator[None]:
        """Leave the Python stacks as the note, if a compiler or a driver ends the process."""
        path, was_enabled = self._path(route), faulthandler.is_enabled()
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            with path.open("a") as file:
                faulthandler.enable(file)
                try:
                    yield
                finally:
                    faulthandler.disable()
                    if was_enabled and sys.__stderr__:
                        faulthandler.enable(sys.__stderr__)
        finally:
            with suppress(OSError):
                if not path.stat().st_size:
                    path.unlink()

    def _path(self, route: Route) -> Path:
        return self.folder / f"failed-route-{route}.{self.rank}.log"
