"""Training under torchrun on the CPU with a GPU's routes, and with faults in them: route_faults.py SET OUT FAULT...

torch.compile, DDP and gloo are real. What only a GPU has is stood in for: the fused backbone by the plain one, and a
CUDA graph by running the step again. Each fault gets a run in OUT/FAULT, and each rank notes how it ended there.
"""

import json
import logging
import os
import signal
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from torch._dynamo.utils import counters
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

from ocularshards import OcularshardsError, TrainOptions, train
from ocularshards.kernels import networks
from ocularshards.training import run, speedups, step
from ocularshards.training.loop import Loop
from ocularshards.training.ranks import join
from ocularshards.training.routes import allowed_routes

FAULTY = os.environ["RANK"] == "1"


def graph(work):
    return SimpleNamespace(replay=work, reset=lambda: None)


def faulty_kernels(fault):
    def backbone(net, plain, dtype):
        return (lambda images: fault(plain(images))) if FAULTY else plain

    return mock.patch.object(networks, "FusedBackbone", backbone)


def faulty_capture(fault):
    return mock.patch.object(step, "capture", fault if FAULTY else graph)


def too_large(features):
    raise triton.OutOfResources(300_000, 101_376, "shared memory")


def refused(work):
    raise RuntimeError("CUDA error: operation not permitted when stream is capturing")


def spoiling(features):
    mock.patch.object(step.Step, "_run", side_effect=RuntimeError("CUDA error: an illegal memory access")).start()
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
    "no-fit": lambda: faulty_kernels(too_large),
    "named": lambda: faulty_kernels(too_large),
    "wrong-kernel": lambda: faulty_kernels(lambda features: 1.5 * features),
    "no-capture": lambda: faulty_capture(refused),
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
    "hang": {"timeout": 8},
    "later-hang": {"timeout": 8},
}


def main(data, out, *faults):
    logging.basicConfig(format="%(message)s")
    logging.getLogger("ocularshards").setLevel(logging.ERROR if FAULTY else logging.INFO)
    step.capture, networks.FusedBackbone = graph, lambda net, plain, dtype: plain
    speedups._STAGE_SECONDS = 0
    with join("cpu", 600) as ranks:
        for fault in faults:
            given = {"net": "tiny:net", "batch_size": 16, "max_steps": 5, "checkpoint_minutes": 0, "device": "cpu"}
            # Compiling is slow, so it is left out unless the fault is about it.
            obstacles = {} if "compile" in OPTIONS.get(fault, {}) else {"compiled": "it is slow"}
            run.candidate_routes = lambda options, *_, obstacles=obstacles: allowed_routes(options, obstacles)
            torch.compiler.reset()
            counters.clear()
            try:
                with FAULTS[fault]():
                    ended = train(data, Path(out, fault), TrainOptions(**given | OPTIONS.get(fault, {}))).step
            except OcularshardsError as error:
                ended = str(error)
            report = {"ended": ended, "compilations": counters["stats"]["unique_graphs"]}
            Path(out, f"{fault}.{ranks.rank}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
