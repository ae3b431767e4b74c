"""Choosing torch's device. A GPU that is there and cannot be used is an error, never a reason to take the CPU."""

import os
import tempfile
from pathlib import Path

import torch

from ocularshards.base.files import node_cache
from ocularshards.errors import OcularshardsError
from ocularshards.hardware.gpus import Gpu, installed_gpu
from ocularshards.options import Device


def choose_device(name: Device, number: int = 0) -> torch.device:
    """Return the CPU, or the GPU numbered `number`."""
    if name == "cpu":
        return torch.device("cpu")
    library = f"torch {torch.__version__}"
    if not torch.cuda.is_available():
        if gpu := installed_gpu():
            raise unusable(gpu, library, torch_cuda())
        if name == "auto":
            return torch.device("cpu")
    if number >= torch.cuda.device_count():
        raise OcularshardsError(
            f"This needs {number + 1} GPU(s), and torch sees {torch.cuda.device_count()}. "
            "Start one rank for each GPU, or pass --device cpu."
        )
    device = torch.device("cuda", number)
    try:
        # torch calls a card available even where it has no kernels for it.
        torch.ones(1, device=device).sum().item()
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        raise unusable(installed_gpu() or Gpu("GPU"), f"{library} ({cause})", torch_cuda()) from None
    return device


def compile_on_node() -> None:
    """Point the caches of Triton, Inductor and the CUDA driver at the node, but for those that the user has placed."""
    # Importing torch's compiler writes its default into the environment.
    if Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", "")).match(f"{tempfile.gettempdir()}/torchinductor_*"):
        del os.environ["TORCHINDUCTOR_CACHE_DIR"]
    names = {"TRITON_CACHE_DIR": "triton", "TORCHINDUCTOR_CACHE_DIR": "inductor", "CUDA_CACHE_PATH": "cuda"}
    for variable, name in names.items():
        if variable not in os.environ:
            os.environ[variable] = str(node_cache() / name)


def torch_cuda() -> int | None:
    """Return the major version of CUDA that torch is built for."""
    return int(torch.version.cuda.partition(".")[0]) if torch.version.cuda else None


def unusable(gpu: Gpu, library: str, cuda: int | None) -> OcularshardsError:
    return OcularshardsError(
        f"{library} cannot use this machine's {gpu.name}. {gpu.advice(cuda)}\nTo run on the CPU, pass --device cpu."
    )
