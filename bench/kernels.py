"""The kernels of a training step in the order of their time: python -m bench.kernels --net mobilenetv2

The step is not captured, so its kernels run one after another, and none slows its neighbour. On a CPU this lists
torch's operators.

The traffic of a tuned kernel is a model: each tensor among its arguments crosses memory once. A tensor that is still
in the GPU's cache, or is read only in part, makes that too high.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click
import torch
from torch.autograd import DeviceType  # type: ignore[attr-defined]
from torch.profiler import ProfilerActivity, profile

from bench.steps import RATE, tuned_step
from ocularshards import TrainOptions
from ocularshards.base.files import publish
from ocularshards.cli.common import command
from ocularshards.evaluation.results import grouped
from ocularshards.kernels import launching, tiles
from ocularshards.report.formats import Table, markdown
from ocularshards.training.ranks import join
from ocularshards.training.step.step import Step

_NAME_LENGTH = 100


class Launch(NamedTuple):
    kernel: str
    microseconds: float
    # For a tuned kernel: its key in the table of tile sizes, and the bytes of its tensors.
    key: str = ""
    traffic: int = 0


class LaunchLog:
    """A `launching.Recorder` that notes each tuned kernel's keys and traffic, in the order of its launches."""

    def __init__(self) -> None:
        self.launches: defaultdict[str, list[tuple[str, int]]] = defaultdict(list)

    def launch(self, kernel: Any, tiling: tiles.Tiling, arguments: dict[str, Any]) -> None:
        tensors = {each.data_ptr(): each.nbytes for each in arguments.values() if isinstance(each, torch.Tensor)}
        self.launches[kernel.__name__].append((tiling.key, sum(tensors.values())))

    def run_fastest[T](self, key: str, default: str, algorithms: launching.Algorithms[T]) -> T:
        return algorithms[tiles.measured().get(f"algorithm {key}", default)]()


def profiled(step: Step, steps: int) -> list[Launch]:
    """Return every launch of so many steps, in order."""
    gpu = step.images.is_cuda
    with profile(activities=[ProfilerActivity.CUDA if gpu else ProfilerActivity.CPU], acc_events=True) as profiler:
        for _ in range(steps):
            step(RATE)
        if gpu:
            torch.cuda.synchronize()
    kind = DeviceType.CUDA if gpu else DeviceType.CPU
    events = [event for event in profiler.events() or () if event.device_type == kind and not event.is_user_annotation]
    if not events:
        raise click.ClickException("torch's profiler has seen no kernel. Is another profiler running?")
    events.sort(key=lambda event: event.time_range.start)
    return [Launch(event.name, event.time_range.elapsed_us() if gpu else event.self_cpu_time_total) for event in events]


def with_traffic(launches: Sequence[Launch], log: LaunchLog, steps: int) -> Iterator[Launch]:
    """Pair a kernel's launches with the log's by their order, unless the profiler has lost some of them."""
    totals = Counter(launch.kernel for launch in launches)
    seen: Counter[str] = Counter()
    for launch in launches:
        logged = log.launches[launch.kernel]
        if totals[launch.kernel] == steps * len(logged):
            key, traffic = logged[seen[launch.kernel] % len(logged)]
            launch = launch._replace(key=key, traffic=traffic)
        seen[launch.kernel] += 1
        yield launch


def ranking(
    title: str, launches: Sequence[Launch], name: Callable[[Launch], str], steps: int, bandwidth: float | None
) -> Table:
    """Return a row for the launches of each `name`, for one step. `bandwidth` is in GB/s."""

    def microseconds(group: Sequence[Launch]) -> float:
        return sum(launch.microseconds for launch in group)

    rows, total = [], microseconds(launches)
    for group in sorted(grouped(launches, name), key=microseconds, reverse=True):
        time, traffic = microseconds(group), sum(launch.traffic for launch in group)
        row = [name(group[0])[:_NAME_LENGTH], f"{len(group) / steps:g}", f"{time / steps:,.1f}", f"{time / total:.1%}"]
        if traffic and bandwidth:
            rate = traffic / time / 1000
            rows.append([*row, f"{traffic / steps / 1e6:,.1f}", f"{rate:,.0f}", f"{rate / bandwidth:.0%}"])
        else:
            rows.append([*row, "", "", ""])
    return Table(title, ["kernel", "launches", "µs", "share", "MB", "GB/s", "of the bandwidth"], rows)


def _card(device: torch.device) -> tuple[str, float | None]:
    """Return its description, and its memory's nominal GB/s."""
    if device.type != "cuda":
        return "CPU", None
    card = torch.cuda.get_device_properties(device)
    # The clock is in kHz and the bus in bits, with two transfers a cycle.
    bandwidth = 2 * card.memory_clock_rate * card.memory_bus_width / 8 / 1e6
    return f"{card.name}, nominally {bandwidth:,.0f} GB/s", bandwidth


@command("python -m bench.kernels --net resnet50 --batch-size 512")
@click.option("--net", default="mobilenetv2", show_default=True, help="As `train` takes it.")
@click.option("--recipe", default="paper", show_default=True, help="As `train` takes it.")
@click.option("--batch-size", default=128, show_default=True, type=click.IntRange(2))
@click.option("--steps", default=10, show_default=True, type=click.IntRange(1), help="The steps to average over.")
@click.option("--out", default="bench-results", show_default=True, type=click.Path(path_type=Path))
def main(net: str, recipe: str, batch_size: int, steps: int, out: Path) -> None:
    """List a step's kernels by their time. The file that this writes also lists each shape of the tuned ones."""
    options = TrainOptions(net=net, recipe=recipe, cuda_graph=False)
    with join("auto", options.timeout) as ranks:
        step, route = tuned_step(options, batch_size, ranks)
        # The profiler's own start would count in the first.
        profiled(step, 1)
        launches = profiled(step, steps)
        # Last, because no fused kernel runs in this step, which spoils the weights.
        with launching.recording(log := LaunchLog()):
            step(RATE)
    launches = list(with_traffic(launches, log, steps))
    card, bandwidth = _card(ranks.device)
    milliseconds = sum(launch.microseconds for launch in launches) / steps / 1000
    title = f"{net}, batch {batch_size}, {recipe}"
    notes = [card, f"The route is {route}. A step's kernels take {milliseconds:.2f} ms."]
    kernels = ranking("By kernel", launches, lambda launch: launch.kernel, steps, bandwidth)
    shapes = ranking("By shape", launches, lambda launch: f"{launch.kernel} {launch.key}", steps, bandwidth)
    path = out / f"kernels-{net.replace(':', '-')}-{batch_size}-{Path(recipe).stem}.md"
    publish(path, markdown(title, notes, [kernels, shapes]).encode())
    click.echo(f"{markdown(title, notes, [kernels])}\nEach shape is in {path}.")


if __name__ == "__main__":
    main()
