"""One training step on fixed buffers. It never waits for the host, so that a CUDA graph can hold all of it."""

import gc
import inspect
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from ocularshards.models.heads import Margin
from ocularshards.models.model import Model
from ocularshards.training.recipe import OptimizerSpec, Recipe
from ocularshards.training.routes import Route


def precision(device: torch.device) -> torch.dtype:
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


class Objective(nn.Module):
    """From a batch to its mean loss. The loss is inside, so that it is compiled with the rest."""

    def __init__(self, model: Model, smoothing: float, dtype: torch.dtype, route: Route):
        super().__init__()
        self.model, self._smoothing, self._dtype = model, smoothing, dtype
        self._fused: Callable[..., Tensor] | None = None
        if route.fused:
            from ocularshards.kernels.networks import FusedBackbone

            self._fused = FusedBackbone(model.card.net, model.backbone, dtype)
        self._rest: Callable[[Tensor, Tensor], Tensor] = self._loss
        if route.compiled:
            # With the eager random numbers, dropout does not spoil the check against the plain step.
            warnings.filterwarnings("ignore", r"\s*(Online softmax is disabled|TensorFloat32 tensor cores)")
            self._rest = torch.compile(self._loss, dynamic=False, options={"fallback_random": True})

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        inputs = self._fused(images) if self._fused else images
        with torch.autocast(images.device.type, self._dtype, self._dtype != torch.float32, cache_enabled=False):
            return self._rest(inputs, labels)

    def _loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        features = inputs if self._fused else self.model.backbone(inputs.to(self._dtype))
        return functional.cross_entropy(
            self.model.head(features, labels).float(), labels, label_smoothing=self._smoothing
        )


class Step:
    """Fill `images` and `labels`, then call it. `weight` is this rank's share of the batch over an equal share."""

    def __init__(self, model: Model, recipe: Recipe, images: Tensor, labels: Tensor, weight: float = 1.0):
        self.model, self.images, self.labels = model, images, labels
        self.dtype = precision(images.device)
        self.loss_sum = torch.zeros((), device=images.device)
        self._smoothing, self._weight = recipe.label_smoothing, weight
        # A tensor, because a graph would keep a Python number for ever.
        self._rate, self._rate_value = torch.zeros((), device=images.device), 0.0
        self._optimizer = _optimizer(model, recipe.optimizer, self._rate)
        self.scaler = torch.amp.GradScaler(enabled=self.dtype == torch.float16)
        self._objective: nn.Module = Objective(model, self._smoothing, self.dtype, Route())
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, rate: float, margin_strength: float = 1.0) -> None:
        if rate != self._rate_value:
            self._rate.fill_(rate)
            self._rate_value = rate
        if isinstance(self.model.head, Margin):
            self.model.head.strength.fill_(margin_strength)
        if self._graph is None:
            self._run()
        else:
            self._graph.replay()

    def _run(self) -> None:
        self._optimizer.zero_grad()
        loss = self._objective(self.images, self.labels)
        loss = loss if self._weight == 1 else loss * self._weight
        self.scaler.scale(loss).backward()
        self.scaler.step(self._optimizer)
        self.scaler.update()
        self.loss_sum += loss.detach()

    def take(self, route: Route) -> None:
        """Change to the kernels of `route`, for this rank alone and uncaptured."""
        self.release()
        self.undistribute()
        self._objective = Objective(self.model, self._smoothing, self.dtype, route)

    def distribute(self, group: distributed.ProcessGroup | None, *, compressed: bool = False) -> None:
        """Average gradients over the ranks of `group`, or all of them, in buckets while the backward pass goes on.

        Each rank keeps its own batch-norm statistics.
        """
        known = inspect.signature(DistributedDataParallel).parameters
        buffers: dict[str, Any] = {
            "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers": False
        }
        self._objective = DistributedDataParallel(
            self._objective, process_group=group, gradient_as_bucket_view=True, static_graph=True, **buffers
        )
        if compressed:
            hook = (
                default_hooks.bf16_compress_hook if self.dtype == torch.bfloat16 else default_hooks.fp16_compress_hook
            )
            self._objective.register_comm_hook(group, hook)

    def undistribute(self) -> None:
        if isinstance(self._objective, DistributedDataParallel):
            self._objective._remove_autograd_hooks()
            self._objective = self._objective.module
        self._optimizer.zero_grad()
        # Autograd's nodes for the parameters remember their stream, and live as long as anything refers to them.
        gc.collect()

    def capture(self) -> None:
        """From now on a call replays one CUDA graph. Take some steps first, on the current stream."""
        self._optimizer.zero_grad()
        self._graph = capture(self._run)

    def release(self) -> None:
        """A process group cannot end while a graph holds its collectives."""
        if self._graph is not None:
            self._graph.reset()
            self._graph = None

    def tensors(self) -> dict[str, Tensor]:
        """The live tensors that a step changes: the model's, and the optimizer's."""
        tensors = {f"model.{name}": tensor for name, tensor in self.model.state_dict().items()}
        for name, parameter in self.model.named_parameters():
            tensors |= {
                f"optimizer.{name}.{key}": value for key, value in self._optimizer.state.get(parameter, {}).items()
            }
        return tensors

    def state(self) -> dict[str, Any]:
        """A copy on the CPU."""
        tensors = {name: tensor.to("cpu", copy=True) for name, tensor in self.tensors().items()}
        return {"tensors": tensors, "scaler": self.scaler.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        """In place, because a graph goes on using the tensors that it was captured with."""
        for name, tensor in self.tensors().items():
            tensor.copy_(state["tensors"][name])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        self.loss_sum.zero_()


def _optimizer(model: Model, spec: OptimizerSpec, rate: Tensor) -> torch.optim.Optimizer:
    """With all of its state allocated and zero, so that the first step is like any other."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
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
    """On the current stream, which must not be the default one. Other threads, such as NCCL's, may use the GPU."""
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
