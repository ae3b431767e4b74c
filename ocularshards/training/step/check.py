"""Checking on a made-up batch that a step on a fast route still is the plain step."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, count
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from ocularshards.training.ranks import Ranks
from ocularshards.training.step.routes import Route
from ocularshards.training.step.step import RoutedLoss, Step

_RATE = 0.01
# About the rounding error of bf16.
_JITTER = 2**-8
# How many times as far from the plain step as rounding alone puts it the fast one may be, and a floor.
_SLACK, _FLOOR = 3.0, 0.02
# How far from 1 a layer's slope, or the relative size of an update, may be. Rounding alone takes up to half of that.
_TOLERANCE = 0.35
# In a layer with fewer weights, rounding does not average out of the slope.
_FEW_WEIGHTS = 8
_KINDS = {
    "loss": "loss",
    "statistics": r"model\..*\.running_(mean|var)",
    "momentum": r"optimizer\..*\.(momentum_buffer|exp_avg)",
    "head": r"(model\.head|model\.to_teacher|objective)\..*(weight|bias)",
    "weights": r"model\.backbone\..*(weight|bias)",
}
# The plain step of a check keeps its activations in so many parts, one at a time.
_PARTS = 32


class Trial(NamedTuple):
    """What one step has done, as flat tensors on the CPU."""

    # By the keys of `_KINDS`.
    changes: dict[str, Tensor]
    # By layer.
    gradients: dict[str, Tensor]


class StepCheck:
    """A comparison of steps with the plain one. Make it on all ranks together. It changes the step's state.

    Each rank has a batch of its own, so that a route that does not average the gradients fails.

    Args:
        step: On the plain route.
        ranks: Those that share the step's gradients.
        frugal: Whether the plain step must take less memory than the fused or compiled one, which keep less than it.
    """

    def __init__(self, step: Step, ranks: Ranks, *, frugal: bool = False):
        self._step, self._ranks = step, ranks
        plain = RoutedLoss(step.task, step.dtype, Route())
        self._plain_loss = _Recomputing(plain, ranks.rank) if frugal else plain
        _activate_units(step.model)
        self._start = step.state()
        self._plain = self._plain_trial(0)
        # A unit that rounding turns off can cause most of the noise, and a jitter may do so in only one direction.
        rounded = [self._plain_trial(jitter) for jitter in (_JITTER, -_JITTER)]
        self._noise = _largest([_errors(each.changes, self._plain.changes) for each in rounded])
        self._layer_noise = _errors(rounded[0].gradients, self._plain.gradients)

    def mismatch(self) -> str | None:
        """Take a step on the current route, and say how it differs from the plain one, if it does."""
        found = self.trial()
        return self._wrong_gradient(found.gradients) or self._wrong_change(found.changes)

    def _wrong_gradient(self, gradients: dict[str, Tensor]) -> str | None:
        """Find the last layer whose gradient has a wrong slope against the plain one. Earlier layers inherit a fault.

        Rounding can change a gradient by half of its norm, but in directions that leave the slope near 1.
        """
        for layer, expected in reversed(self._plain.gradients.items()):
            if len(expected) >= _FEW_WEIGHTS and expected.any():
                direction = expected.double() / expected.double().square().sum()
                slope = float(gradients[layer].double() @ direction)
                # The plain gradient's own noise lowers the slope by about half of its square.
                if not abs(slope - 1) <= max(_TOLERANCE, self._layer_noise[layer] ** 2):
                    return f"the gradient of {layer} is {slope:.2f} times the plain step's"
        return None

    def _wrong_change(self, changes: dict[str, Tensor]) -> str | None:
        for kind, error in _errors(changes, self._plain.changes).items():
            size, expected = float(changes[kind].norm()), float(self._plain.changes[kind].norm())
            if not (error <= _SLACK * self._noise[kind] + _FLOOR and abs(size - expected) <= _TOLERANCE * expected):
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
        torch.manual_seed(self._ranks.rank)
        step.labels.random_(len(step.model.card.identities))
        # Pixels that are unlike their neighbours, at a contrast for each image, halve the effect of rounding.
        images = torch.empty_like(step.images, dtype=torch.float32).uniform_(-1, 1)
        images *= torch.rand(len(images), 1, 1, 1, device=images.device)
        step.images.copy_(images * (1 + jitter * torch.randn_like(images)) if jitter else images)
        # `_Recomputing` repeats the random numbers from here on.
        torch.manual_seed(self._ranks.rank)

    def trial(self) -> Trial:
        """Take one step on the current route."""
        self.prepare()
        self._step(_RATE)
        return self._outcome()

    def plain_backward(self, jitter: float = 0.0) -> None:
        """Compute this rank's gradients with the plain layers."""
        self.prepare(jitter)
        self._step.backward(self._plain_loss)

    def _plain_trial(self, jitter: float) -> Trial:
        with self._ranks.sharing_lack_of_memory():
            self.plain_backward(jitter)
        for parameter in self._step.task.parameters():
            if self._ranks.joined and parameter.grad is not None:
                self._ranks.average(parameter.grad)
        self._step.set_rate(_RATE)
        self._step.update()
        return self._outcome()

    def _outcome(self) -> Trial:
        after = self._step.state()["tensors"]
        changes = {name: after[name] - before for name, before in self._start["tensors"].items()}
        changes["loss"] = self._step.loss_sum.to("cpu", copy=True)
        kinds = {
            kind: [change for name, change in changes.items() if re.fullmatch(pattern, name)]
            for kind, pattern in _KINDS.items()
        }
        layers = {
            name: [torch.zeros_like(each) if each.grad is None else each.grad for each in layer.parameters(False)]
            for name, layer in self._step.task.named_modules()
        }
        return Trial(_flattened(kinds), _flattened(layers))


def _flattened(groups: dict[str, list[Tensor]]) -> dict[str, Tensor]:
    return {name: torch.cat([each.cpu().flatten() for each in group]) for name, group in groups.items() if group}


def _errors(found: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, float]:
    return {name: float((found[name] - each).norm() / each.norm().clamp(min=1e-30)) for name, each in expected.items()}


def _largest(errors: list[dict[str, float]]) -> dict[str, float]:
    return {name: max(each[name] for each in errors) for name in errors[0]}


def _activate_units(model: nn.Module) -> None:
    """Make nearly all units active. Otherwise rounding alone changes a fresh deep network's whole gradient."""
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d) and module.affine:
                module.weight.fill_(1)
                module.bias.fill_(2)


class _PartKept(Exception):
    """The end of a repeated forward pass that has got as far as it needs to."""


class _Recomputing(nn.Module):
    """A function that gives `loss`, and keeps no activations: its backward pass computes them again in parts.

    Unlike torch's checkpointing it needs no blocks to cut at, and so serves any network.
    """

    def __init__(self, loss: nn.Module, seed: int):
        super().__init__()
        self._loss, self._seed = loss, seed

    def forward(self, *batch: Tensor) -> Tensor:
        buffers = {name: buffer.clone() for name, buffer in self._loss.named_buffers()}
        # The bytes of each tensor that autograd saves, in order. It holds a tensor's number in the tensor's place.
        sizes: list[int] = []
        kept: dict[int, Tensor] = {}
        used: set[int] = set()

        def pack(tensor: Tensor) -> int:
            sizes.append(tensor.nbytes)
            return len(sizes) - 1

        def unpack(number: int) -> Tensor:
            if number not in kept:
                total = sum(sizes) + 1
                parts = [_PARTS * end // total for end in accumulate(sizes)]
                wanted = {other for other, part in enumerate(parts) if part == parts[number]} - used | {number}
                kept.update(self._saved_again(wanted, batch, buffers))
            used.add(number)
            return kept.pop(number)

        torch.manual_seed(self._seed)
        with saved_tensors_hooks(pack, unpack):
            loss: Tensor = self._loss(*batch)
        return loss

    def _saved_again(self, wanted: set[int], batch: Sequence[Tensor], buffers: dict[str, Tensor]) -> dict[int, Tensor]:
        """Repeat the forward pass from copies of its first `buffers`, and return some of the tensors that it saves."""
        numbers, kept = count(), {}

        def pack(tensor: Tensor) -> None:
            if (number := next(numbers)) in wanted:
                kept[number] = tensor.detach()
            if len(kept) == len(wanted):
                raise _PartKept

        torch.manual_seed(self._seed)
        with torch.enable_grad(), saved_tensors_hooks(pack, torch.as_tensor), suppress(_PartKept):
            torch.func.functional_call(self._loss, {name: each.clone() for name, each in buffers.items()}, (*batch,))
        return kept
