"""Sessions of ONNX Runtime, for detectors and models alike. One that is meant for a GPU never takes the CPU."""

from pathlib import Path
from typing import Any

import onnxruntime

from ocularshards.errors import OcularshardsError, quoting
from ocularshards.hardware.gpus import count_gpus
from ocularshards.options import Device

_CUDA = "CUDAExecutionProvider"
# The two packages share their files, and the extras bring the libraries of CUDA that torch does not.
GPU_ADVICE = 'run: pip uninstall onnxruntime && pip install "onnxruntime-gpu[cuda,cudnn]"'


def usable_gpus(device: Device) -> tuple[int, bool]:
    """Return how many GPUs ONNX Runtime is to run on, and whether there is one that this build of it cannot use."""
    gpus = 0 if device == "cpu" else count_gpus()
    if gpus and _CUDA in onnxruntime.get_available_providers():
        return gpus, False
    if device == "cuda":
        raise OcularshardsError(f"--device cuda needs a GPU, and onnxruntime-gpu. For that, {GPU_ADVICE}")
    return 0, gpus > 0


def open_session(path: Path, gpu: int | None, graph: bytes | None = None, sizes: dict[str, int] | None = None) -> Any:
    """Open a session that runs on the calling thread, or on the GPU numbered `gpu`.

    Args:
        path: The ONNX file.
        gpu: None for the CPU.
        graph: An edited copy to run in the file's place.
        sizes: Lengths for free dimensions, by their names.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    for name, length in (sizes or {}).items():
        options.add_free_dimension_override_by_name(name, length)
    providers: list[Any] = ["CPUExecutionProvider"]
    if gpu is not None:
        onnxruntime.preload_dlls()
        # The default search for the best convolution would run again for each shape, and choose by timings.
        providers.insert(0, (_CUDA, {"device_id": gpu, "cudnn_conv_algo_search": "HEURISTIC", "use_tf32": 0}))
    with quoting(f"ONNX Runtime cannot load {path}"):
        session = onnxruntime.InferenceSession(graph or path, options, providers=providers, enable_fallback=False)
    if gpu is not None and _CUDA not in session.get_providers():
        raise OcularshardsError(
            "ONNX Runtime could not start on the GPU. Pass --device cpu, or install its libraries with: "
            'pip install "onnxruntime-gpu[cuda,cudnn]"'
        )
    return session
