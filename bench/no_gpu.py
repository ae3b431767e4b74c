"""A stand-in for Triton's CUDA driver: all of a launch's Python runs, and nothing is compiled or launched."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel


@contextmanager
def stand_in_driver(launched: Callable[..., None]) -> Iterator[None]:
    """Replace Triton's driver. `launched` gets a kernel's specialised source, its options and its arguments.

    Triton keeps the stand-in compiler in its kernels, so a process that has used this cannot run those on a GPU.
    """

    def not_compiled(source: Any, target: GPUTarget, options: dict[str, Any]) -> CompiledKernel:
        kernel = CompiledKernel.__new__(CompiledKernel)
        kernel.src, kernel.name, kernel.function, kernel.packed_metadata = source, source.name, None, None
        kernel.module, kernel._init_handles = None, lambda: None
        kernel._run = lambda *arguments: launched(source, options, arguments)
        return kernel

    # Triton keeps a kernel's variants by device, so a new device starts without those of an earlier stand-in.
    new_device = object()
    driver = SimpleNamespace(
        get_current_device=lambda: new_device,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch("triton.compiler.compile", not_compiled),
    ):
        yield
