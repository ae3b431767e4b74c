"""Training under torchrun with faults in the last rank's routes: route_faults.py SET OUT FAULT[+FAULT]...

Each fault gets a run in OUT/FAULT, and each rank notes how it ended there. On the CPU, torch.compile, DDP and gloo are
real, the plain backbone stands in for the fused one, and running the step again for a CUDA graph.

With FAULTS_DEVICE=cuda nothing is stood in for, and all ranks share the first card. One rank then joins a group on
NCCL, as each of several GPUs does. More take gloo, because NCCL allows one rank on a card.
"""

import json
import logging
import os
import signal
import sys
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from torch import distributed
from torch._dynamo.utils import counters
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

from bench.steps import group_of_one
from ocularshards import OcularshardsError, TrainOptions, train
from ocularshards.kernels import networks
from ocularshards.training import run
from ocularshards.training.loop import Loop
from ocularshards.training.ranks import join
from ocularshards.training.step import choice as fitting, choice as speedups, step
from ocularshards.training.step.routes import allowed_routes

DEVICE, SIZE = os.environ.get("FAULTS_DEVICE", "cpu"), int(os.environ["WORLD_SIZE"])
FAULTY = int(os.environ["RANK"]) == SIZE - 1
# On a GPU, two ranks get unequal shares.
RUN = {"cpu": {"net": "tiny:net", "batch_size": 16}, "cuda": {"net": "squeezenet", "batch_size": 33}}[DEVICE]


def graph(work):
    return SimpleNamespace(replay=work, reset=lambda: None)


def faulty_kernels(fault):
    working = networks.FusedBackbone

    def backbone(*arguments):
        forward = working(*arguments)
        return (lambda images: fault(forward(images))) if FAULTY else forward

    return mock.patch.object(networks, "FusedBackbone", backbone)


def faulty_capture(fault):
    return mock.patch.object(step, "capture", fault if FAULTY else step.capture)


def too_large(features):
    raise triton.OutOfResources(300_000, 101_376, "shared memory")


def out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def with_room_for(crops):
    return faulty_kernels(lambda features: features if len(features) <= crops else out_of_memory())


def refused(work):
    raise RuntimeError("CUDA error: operation not permitted when stream is capturing")


def waiting_in_capture():
    """After the step with its collectives, the host asks for a value. CUDA then refuses to end the capture."""
    capture = step.capture

    def then_wait(work):
        return capture(lambda: (work(), torch.zeros((), device=DEVICE).item()))

    return faulty_capture(then_wait)


def without_inductor():
    broken = mock.patch("torch._inductor.compile_fx.compile_fx", side_effect=RuntimeError("no Inductor"))
    return broken if FAULTY else nullcontext()


def spoiling(features):
    mock.patch.object(step.Step, "backward", side_effect=RuntimeError("CUDA error: an illegal memory access")).start()
    raise RuntimeError("CUDA error: an illegal memory access")


def hanging_from(replay):
    def capture(work):
        replays = iter(range(10**6))
        return graph(lambda: time.sleep(600) if next(replays) >= replay else work())

    return faulty_capture(capture)


def without_all_reduce():
    distribute = step.Step.distribute

    def then_drop(self, *arguments, **options):
        distribute(self, *arguments, **options)
        self._loss.register_comm_hook(None, noop_hook)

    return mock.patch.object(step.Step, "distribute", then_drop)


def flipping_a_bit():
    """After the third step of training."""
    take_steps = Loop._take_steps

    def then_flip(self, position, steps):
        result = take_steps(self, position, steps)
        if FAULTY and position.step + steps >= 3:
            self.step.model.head.classes.weight.data.view(torch.int32)[0, 0] ^= 1
        return result

    return mock.patch.object(Loop, "_take_steps", then_flip)


FAULTS = {
    "none": ExitStack,
    "compiled": ExitStack,
    "no-compiler": lambda: torch._inductor.config.patch({"cpp.cxx": ("/absent/c++",)} if FAULTY else {}),
    "no-inductor": without_inductor,
    "no-fit": lambda: faulty_kernels(too_large),
    "named": lambda: faulty_kernels(too_large),
    "wrong-kernel": lambda: faulty_kernels(lambda features: 1.5 * features),
    "no-capture": lambda: faulty_capture(refused),
    "full": lambda: with_room_for(5),
    "full-default": lambda: with_room_for(10),
    "full-in-capture": lambda: faulty_capture(out_of_memory),
    "waits": waiting_in_capture,
    "no-all-reduce": without_all_reduce,
    "drift": flipping_a_bit,
    "spoiled": lambda: faulty_kernels(spoiling),
    "crash": lambda: faulty_kernels(lambda _: os.kill(os.getpid(), signal.SIGSEGV)),
    "hang": lambda: hanging_from(0),
    "later-hang": lambda: hanging_from(1),
}
OPTIONS = {
    "compiled": {"compile": None, "fused": False},
    "no-compiler": {"compile": None, "fused": False},
    "named": {"fused": True},
    "full-default": {"batch_size": None},
    "hang": {"timeout": 8},
    "later-hang": {"timeout": 8},
}


def train_with(fault, data, out):
    """Returns the last step, or the error."""
    given = RUN | {"max_steps": 5, "checkpoint_minutes": 0, "device": DEVICE} | OPTIONS.get(fault, {})
    if DEVICE == "cpu":
        # Compiling is slow, so it is left out unless the fault is about it.
        obstacles = {} if "compile" in given else {"compiled": "it is slow"}
        fitting.candidate_routes = lambda options, *_: allowed_routes(options, obstacles)
    with ExitStack() as patches:
        for name in fault.split("+"):
            patches.enter_context(FAULTS[name]())
        try:
            return train(data, Path(out, fault), TrainOptions(**given)).step
        except OcularshardsError as error:
            return str(error)


def main(data, out, *faults):
    logging.basicConfig(format="%(message)s")
    logging.getLogger("ocularshards").setLevel(logging.INFO if os.environ["RANK"] == "0" else logging.ERROR)
    if DEVICE == "cpu":
        step.capture, networks.FusedBackbone = graph, lambda net, plain, dtype: plain
        speedups._STAGE_SECONDS = 0
    elif SIZE > 1:
        os.environ["LOCAL_RANK"] = "0"
        distributed.init_process_group("gloo")
    with ExitStack() as groups:
        ranks = groups.enter_context(join(DEVICE, 600))
        if SIZE == 1:
            ranks = groups.enter_context(group_of_one(ranks.device))
            run.join = lambda *_: nullcontext(ranks)
        for fault in faults:
            torch.compiler.reset()
            counters.clear()
            report = {"ended": train_with(fault, data, out), "compilations": counters["stats"]["unique_graphs"]}
            Path(out, f"{fault}.{ranks.rank}.json").write_text(json.dumps(report))
    if distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
