"""Stock PyTorch training steps."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from ocularshards.models.backbones import make_backbone


def classifier(net: str, classes: int, size: int = 113) -> nn.Module:
    backbone = make_backbone(net, size)
    with torch.no_grad():
        features = backbone.eval()(torch.zeros(1, 3, size, size)).shape[1]
    network = nn.Sequential(backbone.train(), nn.Linear(features, classes))
    for module in list(network.modules()):
        for name, child in module.named_children():
            if type(child).__name__ == "Halve":
                setattr(module, name, nn.Dropout())
    return network


def gpu_step(net: str, classes: int, batch_size: int, size: int, *, graphed: bool) -> Callable[[], None]:
    """Return a bf16, channels-last step with fused SGD on a batch on the GPU. `graphed` compiles and captures it."""
    torch.backends.cudnn.benchmark = True
    network = classifier(net, classes, size).cuda().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(network.parameters(), 0.01, 0.9, weight_decay=1e-4, fused=True)
    images = torch.randn(batch_size, 3, size, size, device="cuda").to(torch.bfloat16, memory_format=torch.channels_last)
    labels = torch.randint(classes, (batch_size,), device="cuda")

    def loss(images: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            return functional.cross_entropy(network(images), labels)

    objective = torch.compile(loss, dynamic=False) if graphed else loss

    def step() -> None:
        optimizer.zero_grad()
        objective(images, labels).backward()
        optimizer.step()

    if not graphed:
        return step
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    optimizer.zero_grad()
    with torch.cuda.graph(graph, stream=stream):
        step()

    def replay(alive: Any = step) -> None:
        """Replay the graph. It does not keep the tensors that it works on alive, and `step` does."""
        graph.replay()

    return replay


def normalised(image: Image.Image) -> Tensor:
    return (torch.from_numpy(np.array(image)).permute(2, 0, 1).float() - 127.5) / 128


def cpu_training(folder: Path, net: str, classes: int, batch_size: int) -> Callable[[], None]:
    """Eager float32 with a DataLoader over a folder of crops for each identity."""
    network = classifier(net, classes)
    optimizer = torch.optim.SGD(network.parameters(), 0.01, 0.9, weight_decay=1e-4)
    batches = iter(
        DataLoader(
            ImageFolder(folder, normalised),
            batch_size,
            shuffle=True,
            num_workers=1,
            multiprocessing_context="fork",
            drop_last=True,
        )
    )

    def step() -> None:
        images, labels = next(batches)
        optimizer.zero_grad()
        functional.cross_entropy(network(images), labels).backward()
        optimizer.step()

    return step
