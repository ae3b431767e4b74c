"""This process among the others of a run, as torchrun describes them."""

import faulthandler
import math
import os
import re
import secrets
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

import torch
from torch import Tensor, distributed, nn
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous
from xxhash import xxh3_64_intdigest

from ocularshards.errors import OcularshardsError, one_line
from ocularshards.hardware.cpu import cores_of_rank, keep_freed_memory, user_set_threads
from ocularshards.hardware.torch import choose_device, compile_on_node
from ocularshards.loading.loader import check_dali
from ocularshards.options import Device

# The least time that ranks get to meet, which on a cluster includes importing torch over the network.
_MEETING_SECONDS = 300


class LackOfMemory(Exception):
    """A rank's device is out of memory. All ranks raise this together, and so can go on together."""


def says_out_of_memory(cause: str) -> bool:
    """Tell by an error's text, because compilers wrap torch's error, and CUDA's libraries have their own."""
    return bool(re.search("out of memory|OutOfMemoryError|ALLOC(ATION)?_FAILED", cause))


@dataclass(frozen=True, slots=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1
    # Whether there is a process group. There can be one of a single rank.
    joined: bool = False

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def total(self, *values: float) -> list[float]:
        """Return each value summed over the ranks. It waits for them all."""
        if not self.joined:
            return list(values)
        sums = torch.tensor(values, dtype=torch.float64, device=self.device)
        distributed.all_reduce(sums)
        return list(sums.tolist())

    def average(self, tensor: Tensor) -> None:
        sums = tensor.contiguous()
        distributed.all_reduce(sums)
        tensor.copy_(sums / self.size)

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.joined else ():
            distributed.broadcast(tensor, 0)

    def gather(self, text: str) -> list[str]:
        """Return each rank's text. It goes through the group's store, and so works when a GPU has failed."""
        if not self.joined:
            return [text]
        assert distributed.group.WORLD is not None
        shared = distributed.group.WORLD.get_group_store()
        turn = shared.add(f"gathered/{self.rank}", 1)
        store = PrefixStore(f"gather/{turn}", shared)
        store.set(str(self.rank), text)
        return [value.decode() for value in store.multi_get([str(rank) for rank in range(self.size)])]

    def first_of(self, text: str | None) -> tuple[int, str] | None:
        """Return the first rank that has a text, and that text."""
        return next(((rank, found) for rank, found in enumerate(self.gather(text or "")) if found), None)

    def disagreement(self, model: nn.Module) -> str | None:
        """Say which trained weights differ between the ranks, if any do. They should agree to the bit."""
        if not self.joined:
            return None
        weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        mine = torch.tensor([_checksum(weight) for weight in weights.values()], device=self.device)
        checksums = [torch.empty_like(mine) for _ in range(self.size)]
        distributed.all_gather(checksums, mine)
        differing = (torch.stack(checksums) != checksums[0]).nonzero().tolist()
        if not differing:
            return None
        rank, number = differing[0]
        return f"{list(weights)[number]} differs between ranks 0 and {rank}"

    @contextmanager
    def sharing_lack_of_memory(self) -> Iterator[None]:
        """Raise `LackOfMemory` on all ranks if the block, which must hold no collective, runs out on any."""
        cause = None
        try:
            yield
        except RuntimeError as error:
            if not says_out_of_memory(cause := one_line(error)):
                raise
        if self.first_of(cause):
            raise LackOfMemory

    @contextmanager
    def alone(self) -> Iterator[distributed.ProcessGroup | None]:
        """Give a group of this rank only, whose collectives wait for no other."""
        if not self.joined:
            yield None
            return
        group = distributed.new_group([self.rank], backend="gloo", use_local_synchronization=True)
        assert isinstance(group, distributed.ProcessGroup)
        try:
            yield group
        finally:
            distributed.destroy_process_group(group)


def _checksum(tensor: Tensor) -> int:
    return xxh3_64_intdigest(tensor.detach().flatten().cpu().view(torch.uint8).numpy().data) >> 1


@contextmanager
def join(name: Device, timeout: float) -> Iterator[Ranks]:
    rank, size = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    compile_on_node()
    device = choose_device(name, int(os.environ.get("LOCAL_RANK", "0")))
    check_dali(device)
    if not user_set_threads():
        torch.set_num_threads(cores_of_rank())
    if device.type == "cuda":
        torch.cuda.set_device(device)
        if int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > 1:
            pin_near(device)
    else:
        keep_freed_memory()
    ours = size > 1 and not distributed.is_initialized()
    ranks = Ranks(device, rank, size, joined=size > 1)
    try:
        if ours:
            with Watchdog(max(timeout, _MEETING_SECONDS), "The ranks cannot reach each other. Check the network."):
                _start_group(device, rank, size, timeout)
                ranks.total(0)
        yield ranks
    except RuntimeError as error:
        if isinstance(error, distributed.DistBackendError) or "NCCL" in str(error):
            # Whole, because NCCL gives its reason last.
            cause = " ".join(str(error).partition("Exception raised from")[0].split())
            raise OcularshardsError(f"Rank {rank} cannot exchange data with the others: {cause}") from None
        if isinstance(error, distributed.DistError) or "gloo" in str(error).lower():
            cause = str(error).splitlines()[0][:300]
            raise OcularshardsError(
                f"Rank {rank} lost another rank, whose own log gives the cause. ({cause})"
            ) from None
        raise
    # Not after an error: that would wait for ranks that are stuck in a collective.
    if ours:
        distributed.destroy_process_group()


def _start_group(device: torch.device, rank: int, size: int, timeout: float) -> None:
    # The ranks may be minutes apart while they fetch data and compile. After that, the watchdog keeps time.
    limit = timedelta(seconds=max(timeout, 4 * 3600))
    gpu = device.type == "cuda"
    shared, _, _ = next(rendezvous("env://", rank, size, timeout=limit))
    distributed.init_process_group(
        "nccl" if gpu else "gloo",
        store=PrefixStore(_attempt(shared, rank, size), shared),
        timeout=limit,
        rank=rank,
        world_size=size,
        device_id=device if gpu else None,
    )


def _attempt(store: Store, rank: int, size: int) -> str:
    """Return a name that the living ranks agree on, and that no earlier ones used.

    torchrun's store outlives a restart, with the addresses of dead ranks in it, and its agents count restarts apart.
    """
    mine = secrets.token_hex(8)
    if rank == 0:
        store.set("attempt", mine)
        for other in range(1, size):
            store.set(f"{mine}/answer/{store.get(f'{mine}/question/{other}').decode()}", "")
        return mine
    while True:
        # Only a living leader can answer a question that is new.
        attempt: str = store.get("attempt").decode()
        store.set(f"{attempt}/question/{rank}", mine)
        time.sleep(0.05)
        if store.check([f"{attempt}/answer/{mine}"]):
            return attempt


def pin_near(device: torch.device) -> None:
    """Keep this thread, and those that it starts, on the cores of the GPU's own socket."""
    import pynvml

    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
        words = pynvml.nvmlDeviceGetCpuAffinity(handle, (os.cpu_count() or 1) // 64 + 1)
        near = {core for core in os.sched_getaffinity(0) if words[core // 64] >> core % 64 & 1}
        if len(near) >= cores_of_rank():
            os.sched_setaffinity(0, near)


# How long the watchdog may take to note a hang.
_NOTING_SECONDS = 10


class Stopped(OcularshardsError):
    """A signal ended the run, after a checkpoint."""

    def __init__(self, number: int, step: int):
        super().__init__(
            f"Stopped by {signal.Signals(number).name} at step {step:,}. The same command goes on from there."
        )
        self.exit_code = 128 + number


class Watchdog:
    """A thread that ends the process after `timeout` seconds without a beat. NCCL's own misses captured collectives."""

    def __init__(self, timeout: float, advice: str):
        self._timeout, self.advice, self._last_beat = timeout, advice, time.monotonic()
        # Gets the cause before the process ends, and gives a sentence for the user.
        self.note_hang: Callable[[str], str] | None = None
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def beat(self) -> None:
        self._last_beat = time.monotonic()

    def allow(self, timeout: float) -> None:
        """Beat, and set a new limit."""
        self.beat()
        self._timeout = timeout

    def pause(self) -> None:
        """Allow any time until the next beat."""
        self._last_beat = math.inf

    def __enter__(self) -> Self:
        self._arm()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()
        faulthandler.cancel_dump_traceback_later()

    def _arm(self) -> None:
        """Set a timer that prints the stacks and ends the process. A call that hangs with the GIL stops our thread."""
        faulthandler.dump_traceback_later(min(self._timeout + _NOTING_SECONDS + 2, 1e9), exit=True, file=2)

    def _watch(self) -> None:
        while not self._ended.wait(1):
            self._arm()
            if time.monotonic() - self._last_beat > self._timeout:
                rank = os.environ.get("RANK", "0")
                message = f"Error: Rank {rank} made no progress for {self._timeout:g} s (see --timeout)."
                print(message, self.advice, file=sys.stderr, flush=True)
                # On a thread of its own, because the file system may be what hangs.
                noting = threading.Thread(target=self._note_hang, args=(f"{message} {self.advice}",), daemon=True)
                noting.start()
                noting.join(_NOTING_SECONDS)
                os._exit(1)

    def _note_hang(self, cause: str) -> None:
        if self.note_hang is not None:
            print(self.note_hang(cause), file=sys.stderr, flush=True)


class Supervisor(Watchdog):
    """The training loop's watchdog, which also notes the signals that ask for a stop."""

    def __init__(self, timeout: float):
        super().__init__(timeout, "It or another hangs. The last checkpoint is kept.")
        self.signal = 0
        # Why this rank could not read its data.
        self.failure: str | None = None
        self._previous: dict[int, Callable[..., Any] | int | None] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {
                number: signal.signal(number, self._note) for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
            }
        return super().__enter__()

    def __exit__(self, *details: object) -> None:
        super().__exit__(*details)
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def gives_up_reading(self, seconds: float) -> bool:
        """Tell whether a read that has taken so long must stop, for the run to be saved before it is ended."""
        idle = max(seconds, time.monotonic() - self._last_beat)
        is_ending = self.signal != 0 or self.failure is not None
        return idle > self._timeout / 2 or (is_ending and seconds > 1)

    def _note(self, number: int, _: object) -> None:
        self.signal = number
