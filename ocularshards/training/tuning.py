"""Making the step fast on a GPU, and checking that it still is the plain step."""

import re
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ocularshards.errors import OcularshardsError
from ocularshards.machine import cores_of_rank
from ocularshards.options import Decoder, TrainOptions
from ocularshards.training.ranks import Ranks
from ocularshards.training.step import Speedups, Step

# By kind of result, the fast step's error and that of rounding alone.
Errors = dict[str, tuple[float, float]]
# How many times as far from the plain step as rounding alone puts it the fast one may be, and a floor.
_SLACK, _FLOOR = 3.0, 0.02
_RATE = 0.01
_KINDS = {
    "loss": "loss",
    "statistics": r"model\..*\.running_(mean|var)",
    "momentum": r"optimizer\..*\.(momentum_buffer|exp_avg)",
    "head": r"model\.head\..*(weight|bias)",
    "weights": r"model\.backbone\..*(weight|bias)",
}


def choose_speedups(options: TrainOptions, step: Step, ranks: Ranks) -> Speedups:
    if not step.images.is_cuda:
        return Speedups()
    from ocularshards.models.fused.networks import fits

    # Triton needs Volta or newer.
    compiled = options.compile and torch.cuda.get_device_capability() >= (7, 0)
    return Speedups(
        fused=compiled and options.fused and step.dtype == torch.bfloat16 and fits(options.net, step.images),
        compiled=compiled,
        captured=ranks.size == 1 if options.cuda_graph is None else options.cuda_graph,
        compressed=options.compress_gradients,
    )


def choose_decoder(options: TrainOptions) -> Decoder:
    """nvJPEG's kernels cost SqueezeNet's short step a tenth of its speed, and the other networks a hundredth."""
    return options.decoder or ("cpu" if options.net == "squeezenet" and cores_of_rank() >= 12 else "hybrid")


def tune(step: Step, speedups: Speedups, ranks: Ranks) -> Errors:
    """Leaves the state as it was. Only a GPU's step has anything to check."""
    if not step.images.is_cuda and ranks.size <= 2:
        step.speed_up(speedups, distributed=ranks.joined)
        return {}
    if not step.images.is_cuda:
        # DDP regroups its buckets after two steps. With three ranks or more that changes how sums round, and a resumed
        # run would no longer match an unbroken one bit for bit.
        start = step.state()
        step.speed_up(speedups, distributed=True)
        for _ in range(2):
            _trial(step, start, 0)
        step.restore(start)
        return {}
    # Before the plain step too: cuDNN keeps the first choice that it makes for a shape.
    torch.backends.cudnn.benchmark = True
    return checked_speed_up(step, speedups, ranks)


def checked_speed_up(step: Step, speedups: Speedups, ranks: Ranks) -> Errors:
    start, calm = step.state(), _calmed(step)
    with ExitStack() as hooks:
        # Ranks with unequal shares make up different batches, so the plain step must average gradients as DDP will.
        for parameter in step.model.parameters() if ranks.joined else ():
            if parameter.requires_grad:
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(lambda each: ranks.average(each.grad)))
        plain, rounded = _trial(step, calm, 0), _trial(step, calm, 2**-8)
    torch.cuda.empty_cache()
    step.speed_up(speedups, distributed=ranks.joined)
    fast = _trial(step, calm, 0)
    step.restore(start)
    errors = {kind: (_distance(fast[kind], plain[kind]), _distance(rounded[kind], plain[kind])) for kind in plain}
    for kind, (error, noise) in errors.items():
        if not error <= _SLACK * noise + _FLOOR:
            raise OcularshardsError(
                f"The fast step does not match the plain one: the change in its {kind} differs by {error:.1%}, where "
                f"rounding explains {noise:.1%}. Please report this, and train with --no-fused, "
                "--no-cuda-graph or --no-compile."
            )
    return errors


def _calmed(step: Step) -> dict[str, Any]:
    """A state in which nearly all units are active.

    In a fresh deep network, rounding alone changes the whole gradient.
    """
    with torch.no_grad():
        for module in step.model.modules():
            if isinstance(module, torch.nn.BatchNorm2d) and module.affine:
                module.weight.fill_(1)
                module.bias.fill_(2)
    return step.state()


def _trial(step: Step, start: dict[str, Any], jitter: float) -> dict[str, Tensor]:
    """What one step on a made-up batch changes."""
    step.restore(start)
    if step.scaler.is_enabled():
        # The usual first scale overflows, and the step would be skipped.
        step.scaler.load_state_dict(step.scaler.state_dict() | {"scale": 128.0})
    generator = torch.Generator().manual_seed(0)
    coarse = torch.rand(len(step.images), 3, 12, 12, generator=generator).to(step.images.device) * 2 - 1
    images = torch.nn.functional.interpolate(coarse, step.images.shape[2:], mode="bilinear")
    step.images.copy_(images * (1 + jitter * torch.randn_like(images)))
    step.labels.copy_(torch.randint(len(step.model.card.identities), step.labels.shape, generator=generator))
    torch.manual_seed(0)
    step(_RATE)
    after = step.state()["tensors"]
    changes = {name: after[name] - before for name, before in start["tensors"].items()} | {"loss": step.loss_sum.cpu()}
    groups = {
        kind: [change.flatten() for name, change in changes.items() if re.fullmatch(pattern, name)]
        for kind, pattern in _KINDS.items()
    }
    return {kind: torch.cat(group) for kind, group in groups.items() if group}


def _distance(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm().clamp(min=1e-30))
