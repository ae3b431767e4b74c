"""Checking on a made-up batch that a step on a fast route still is the plain step."""

import re
from contextlib import ExitStack

import torch
from torch import Tensor
from torch.nn import functional

from ocularshards.training.ranks import Ranks
from ocularshards.training.step import Step

# How many times as far from the plain step as rounding alone puts it the fast one may be, and a floor.
_SLACK, _FLOOR = 3.0, 0.02
_RATE = 0.01
# About the rounding error of bf16.
_JITTER = 2**-8
_KINDS = {
    "loss": "loss",
    "statistics": r"model\..*\.running_(mean|var)",
    "momentum": r"optimizer\..*\.(momentum_buffer|exp_avg)",
    "head": r"(model\.head|model\.to_teacher|objective)\..*(weight|bias)",
    "weights": r"model\.backbone\..*(weight|bias)",
}


class StepCheck:
    """Make it on all ranks together, while `step` is on the plain route. It changes the step's state.

    Each rank has a batch of its own, so that a route that does not average the gradients fails.
    """

    def __init__(self, step: Step, ranks: Ranks):
        self._step, self._rank = step, ranks.rank
        _activate_units(step.model)
        self._start = step.state()
        with ExitStack() as hooks:
            for parameter in step.task.parameters() if ranks.joined else ():
                if parameter.requires_grad:
                    hook = parameter.register_post_accumulate_grad_hook(lambda each: ranks.average(each.grad))
                    hooks.enter_context(hook)
            self._plain, rounded = self.trial(), self.trial(_JITTER)
        self._noise = self._errors(rounded)

    def mismatch(self) -> str | None:
        """Take a step on the current route, and say how it differs from the plain one, if it does."""
        for kind, error in self._errors(self.trial()).items():
            if not error <= _SLACK * self._noise[kind] + _FLOOR:
                return (
                    f"the change in its {kind} differs from the plain step's by {error:.1%}, "
                    f"where rounding explains {self._noise[kind]:.1%}"
                )
        return None

    def prepare(self, jitter: float = 0.0) -> None:
        """Give the step the state and the batch that every trial starts from."""
        step = self._step
        step.restore(self._start)
        if step.scaler.is_enabled():
            # The usual first scale overflows, and the step would be skipped.
            step.scaler.load_state_dict(step.scaler.state_dict() | {"scale": 128.0})
        generator = torch.Generator().manual_seed(self._rank)
        coarse = torch.rand(len(step.images), 3, 12, 12, generator=generator).to(step.images.device) * 2 - 1
        images = functional.interpolate(coarse, step.images.shape[2:], mode="bilinear")
        step.images.copy_(images * (1 + jitter * torch.randn_like(images)))
        step.labels.copy_(torch.randint(len(step.model.card.identities), step.labels.shape, generator=generator))
        torch.manual_seed(self._rank)

    def trial(self, jitter: float = 0.0) -> dict[str, Tensor]:
        """What one step changes, by kind."""
        self.prepare(jitter)
        self._step(_RATE)
        after = self._step.state()["tensors"]
        changes = {name: after[name] - before for name, before in self._start["tensors"].items()}
        changes["loss"] = self._step.loss_sum.to("cpu", copy=True)
        groups = {
            kind: [change.flatten() for name, change in changes.items() if re.fullmatch(pattern, name)]
            for kind, pattern in _KINDS.items()
        }
        return {kind: torch.cat(group) for kind, group in groups.items() if group}

    def _errors(self, found: dict[str, Tensor]) -> dict[str, float]:
        return {
            kind: float((found[kind] - expected).norm() / expected.norm().clamp(min=1e-30))
            for kind, expected in self._plain.items()
        }


def _activate_units(model: torch.nn.Module) -> None:
    """In a fresh deep network, rounding alone changes the whole gradient. With nearly all units active, it does not."""
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d) and module.affine:
                module.weight.fill_(1)
                module.bias.fill_(2)
