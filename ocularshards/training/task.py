"""A model together with its objective: all that a run trains."""

import copy

import torch
from torch import Tensor, nn

from ocularshards.errors import OcularshardsError
from ocularshards.models.model import Model
from ocularshards.training.objectives import make_objective
from ocularshards.training.objectives.teacher import teacher_distance, unpacked
from ocularshards.training.recipe import Recipe


def _has_margin(module: nn.Module) -> bool:
    return "margin_strength" in dict(module.named_buffers(recurse=False))


class Task(nn.Module):
    """From a batch of the loader's images and labels to the objective's results, in training and in validation."""

    def __init__(self, model: Model, recipe: Recipe, teacher_table: Tensor | None = None):
        super().__init__()
        self.model = model
        classes = len(model.card.identities)
        self.objective = make_objective(recipe.objective, model.features, classes, recipe.label_smoothing)
        # No buffer, which the ranks would send one another.
        self._teacher_table, self._teacher_weight = teacher_table, recipe.teacher.weight
        self._modules_with_margin = [module for module in self.modules() if _has_margin(module)]

    @property
    def has_margin(self) -> bool:
        return bool(self._modules_with_margin)

    def forward(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return self.from_features(self.model.backbone(images), labels)

    def from_features(self, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        if self._teacher_table is None:
            return self._own_results(features, labels)
        classes, rows = unpacked(labels)
        results = self._own_results(features, classes)
        distance = teacher_distance(self.model.to_teacher(features), self._teacher_table[rows])
        return results | {"loss": results["loss"] + self._teacher_weight * distance, "teacher": distance}

    def _own_results(self, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        results: dict[str, Tensor] = self.objective(self.model.head, features, labels)
        if not isinstance(results, dict) or "loss" not in results:
            raise OcularshardsError('An objective must give a dict that has "loss".')
        return results

    def check_head_is_trained(self) -> None:
        """A head that gives the descriptors, and that the objective leaves out, would give them with random weights."""
        if not hasattr(self.model.head, "describe"):
            return
        trial = copy.deepcopy(nn.ModuleList([self.objective, self.model.head]))
        labels = torch.arange(4) // 2
        with torch.random.fork_rng(devices=[]):
            loss = trial[0](trial[1], torch.randn(4, self.model.features, requires_grad=True), labels)["loss"]
        loss.backward()
        if all(weight.grad is None for weight in trial[1].parameters()):
            raise OcularshardsError(
                f"The objective does not use the head {self.model.card.head.kind}, which gives the descriptors. "
                "Have it call head.describe(features), or pass --head softmax."
            )

    def set_margin_strength(self, strength: float) -> None:
        """Fill each buffer named `margin_strength`, in place, so that a captured step follows the warm-up."""
        for module in self._modules_with_margin:
            module.get_buffer("margin_strength").fill_(strength)
