"""One training step on fixed buffers. It never waits for the host, so that a CUDA graph can hold all of it."""

import copy
import gc
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from ocularshards.errors import OcularshardsError
from ocularshards.models.backbones import backbone_spec
from ocularshards.models.model import Model
from ocularshards.training.objectives import make_objective, teacher_distance, unpacked
from ocularshards.training.recipe import OptimizerSpec, Recipe
from ocularshards.training.step.routes import Route


def _has_margin(module: nn.Module) -> bool:
    return "margin_strength" in dict(module.named_buffers(recurse=False))


class Task(nn.Module):
    """The way from a batch of images and labels to the objective's results, in training and in validation."""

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
        """Refuse a head that gives the descriptors and that the objective leaves out. Its weights would stay random."""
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


def precision(device: torch.device) -> torch.dtype:
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


class RoutedLoss(nn.Module):
    """A task's loss, by the kernels of a route. The objective is compiled with the rest.

    Where the objective gives an accuracy, a call adds that and 1 to the two values of `accuracy_sums`.
    """

    def __init__(self, task: Task, dtype: torch.dtype, route: Route, accuracy_sums: Tensor | None = None):
        super().__init__()
        self.task, self._dtype, self._accuracy_sums = task, dtype, accuracy_sums
        self._fused: Callable[..., Tensor] | None = None
        if route.fused:
            from ocularshards.kernels.networks import FusedBackbone

            fused_pass = backbone_spec(task.model.card.net).fused_pass
            self._fused = FusedBackbone(str(fused_pass), task.model.backbone, dtype)
        self._rest: Callable[[Tensor, Tensor], tuple[Tensor, Tensor | None]] = self._loss
        if route.compiled:
            warnings.filterwarnings("ignore", r"\s*(Online softmax is disabled|TensorFloat32 tensor cores)")
            # With the eager random numbers, dropout does not spoil the check against the plain step.
            self._rest = torch.compile(self._loss, dynamic=False, options={"fallback_random": True})

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        inputs = self._fused(images) if self._fused else images
        with torch.autocast(images.device.type, self._dtype, self._dtype != torch.float32, cache_enabled=False):
            loss, addends = self._rest(inputs, labels)
        if addends is not None and self._accuracy_sums is not None:
            self._accuracy_sums.add_(addends)
        return loss

    def _loss(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor | None]:
        results = self.task.from_features(inputs, labels) if self._fused else self.task(inputs.to(self._dtype), labels)
        accuracy = results.get("accuracy")
        if not isinstance(accuracy, Tensor) or accuracy.ndim or accuracy.device != labels.device:
            return results["loss"], None
        accuracy = accuracy.detach().float()
        return results["loss"], torch.where(accuracy.isfinite(), torch.stack([accuracy, torch.ones_like(accuracy)]), 0)


class Step:
    """Fill `images` and `labels`, then call it.

    Args:
        task: On the device of `images`.
        optimizer: The recipe's.
        images: With `labels`, the buffers that every step reads.
        weight: This rank's share of the batch over an equal share.
    """

    def __init__(self, task: Task, optimizer: OptimizerSpec, images: Tensor, labels: Tensor, weight: float = 1.0):
        self.task, self.model = task, task.model
        self.images, self.labels = images, labels
        self.dtype = precision(images.device)
        self.loss_sum = torch.zeros((), device=images.device)
        # The sum of the steps' accuracies, and how many steps had one.
        self.accuracy_sums = torch.zeros(2, device=images.device)
        self._weight = weight
        # A tensor, because a graph would keep a Python number for ever.
        self._rate, self._rate_value = torch.zeros((), device=images.device), 0.0
        self._optimizer = _optimizer(task, optimizer, self._rate)
        self.scaler = torch.amp.GradScaler(enabled=self.dtype == torch.float16)
        self._loss: nn.Module = RoutedLoss(task, self.dtype, Route(), self.accuracy_sums)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._remembered: list[Tensor] = []

    def __call__(self, rate: float) -> None:
        self.set_rate(rate)
        if self._graph is None:
            self._run()
        else:
            self._graph.replay()

    def set_rate(self, rate: float) -> None:
        if rate != self._rate_value:
            self._rate.fill_(rate)
            self._rate_value = rate

    def _run(self) -> None:
        self.backward(self._loss)
        self.update()

    def backward(self, loss_of: nn.Module) -> None:
        """Replace the gradients with those of the batch's loss."""
        self._optimizer.zero_grad()
        loss = loss_of(self.images, self.labels)
        loss = loss if self._weight == 1 else loss * self._weight
        self.scaler.scale(loss).backward()
        self.loss_sum += loss.detach()

    def update(self) -> None:
        """Change the weights by their gradients."""
        self.scaler.step(self._optimizer)
        self.scaler.update()

    def take(self, route: Route) -> None:
        """Change to the kernels of `route`, for this rank alone and uncaptured."""
        self.release()
        self.undistribute()
        self._loss = RoutedLoss(self.task, self.dtype, route, self.accuracy_sums)

    def distribute(self, group: distributed.ProcessGroup | None, *, compressed: bool = False) -> None:
        """Average gradients over the ranks of `group`, or all of them, in buckets while the backward pass goes on.

        Each rank keeps its own batch-norm statistics.
        """
        self._loss = DistributedDataParallel(
            self._loss, process_group=group, gradient_as_bucket_view=True, static_graph=True, forward_sync_buffers=False
        )
        if compressed:
            hook = (
                default_hooks.bf16_compress_hook if self.dtype == torch.bfloat16 else default_hooks.fp16_compress_hook
            )
            self._loss.register_comm_hook(group, hook)

    def undistribute(self) -> None:
        if isinstance(self._loss, DistributedDataParallel):
            # Nothing public unhooks DDP, which lives on for as long as a failure's traceback refers to it.
            self._loss._remove_autograd_hooks()
            self._loss = self._loss.module
        self._optimizer.zero_grad()
        # Autograd's nodes for the parameters remember their stream, and live as long as anything refers to them.
        gc.collect()

    def capture(self) -> None:
        """Capture the step, so that a call replays one CUDA graph. Take some steps first, on the current stream."""
        self._optimizer.zero_grad()
        self._graph = capture(self._run)

    def release(self) -> None:
        """Free the graph. A process group cannot end while one holds its collectives."""
        if self._graph is not None:
            self._graph.reset()
            self._graph = None

    def tensors(self) -> dict[str, Tensor]:
        """Return the live tensors that a step changes, as model.*, objective.* and optimizer.*."""
        tensors = dict(self.task.state_dict())
        for name, parameter in self.task.named_parameters():
            for key, value in self._optimizer.state.get(parameter, {}).items():
                tensors[f"optimizer.{name.removeprefix('model.')}.{key}"] = value
        return tensors

    def remember(self) -> None:
        """Copy the state on the device, without waiting for it."""
        live = list(self.tensors().values())
        self._remembered = self._remembered or [torch.empty_like(tensor) for tensor in live]
        _copy(self._remembered, live)

    def roll_back(self) -> None:
        """Go back to the state of the last `remember`."""
        _copy(list(self.tensors().values()), self._remembered)

    def state(self) -> dict[str, Any]:
        """Return a copy of the state on the CPU."""
        tensors = {name: tensor.to("cpu", copy=True) for name, tensor in self.tensors().items()}
        return {"tensors": tensors, "scaler": self.scaler.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        """Load a state in place, because a graph goes on using the tensors that it was captured with."""
        for name, tensor in self.tensors().items():
            tensor.copy_(state["tensors"][name])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        self.zero_sums()

    def zero_sums(self) -> None:
        self.loss_sum.zero_()
        self.accuracy_sums.zero_()


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy in a few launches. In a list of mixed types, torch would take one for each tensor."""
    for dtype in {target.dtype for target in targets}:
        # The public torch.foreach is newer than the last torch for CUDA 12.
        into, out_of = ([each for each in side if each.dtype == dtype] for side in (targets, sources))
        torch._foreach_copy_(into, out_of)


def _optimizer(task: Task, spec: OptimizerSpec, rate: Tensor) -> torch.optim.Optimizer:
    """Make the optimizer with all of its state allocated and zero, so that the first step is like any other."""
    parameters = [parameter for parameter in task.parameters() if parameter.requires_grad]
    decayed = [parameter for parameter in parameters if spec.decay_all or parameter.ndim > 1]
    spared = [parameter for parameter in parameters if not spec.decay_all and parameter.ndim <= 1]
    groups = [
        {"params": group, "weight_decay": decay}
        for group, decay in ((decayed, spec.weight_decay), (spared, 0))
        if group
    ]
    optimizer: torch.optim.Optimizer
    if spec.kind == "sgd":
        optimizer = torch.optim.SGD(groups, rate, spec.momentum, fused=True)
    else:
        optimizer = torch.optim.AdamW(groups, rate, (spec.momentum, 0.999), fused=True, capturable=rate.is_cuda)
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    for state in optimizer.state.values():
        for tensor in state.values():
            tensor.zero_()
    return optimizer


def capture(work: Callable[[], object]) -> torch.cuda.CUDAGraph:
    """Capture on the current stream, which must not be the default one. Other threads may go on using the GPU."""
    graph, pool, stream = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle(), torch.cuda.current_stream()
    try:
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            work()
    except Exception:
        # Where a capture cannot end, torch's allocator and its random generator both take it to be going on.
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(stream.device_index, pool)
        with suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            torch.zeros(1, device=stream.device)
        raise
    return graph
