"""Getting a detector ready, once, before any worker needs it."""

import contextlib
import io
from importlib.util import find_spec
from pathlib import Path

from ocularshards.building.cropper import Detector
from ocularshards.errors import OcularshardsError, needs
from ocularshards.gpus import count_gpus
from ocularshards.locks import locked
from ocularshards.machine import Workers
from ocularshards.options import Device, LandmarkOptions
from ocularshards.progress import log


def prepare_detector(options: LandmarkOptions, workers: Workers) -> Detector:
    name = str(options.detector)
    if Path(name).is_file():
        path = Path(name)
    elif name.isidentifier():
        path = _pack(name)
    else:
        raise OcularshardsError(f"There is no detector at {name}.")
    # A worker is asked, because the node that starts a cluster's build seldom has a GPU itself.
    gpus, usable = next(workers.map(_gpus, [options.device]))
    if options.device == "cuda" and not usable:
        raise OcularshardsError("--device cuda needs a GPU, and onnxruntime-gpu installed in place of onnxruntime.")
    if usable < gpus:
        log.warning("There is a GPU. To detect on it, install onnxruntime-gpu in place of onnxruntime.")
    log.info("Detecting with %s on %s.", path.name, f"{usable} GPU(s)" if usable else "the CPU")
    return Detector(path.resolve(), usable)


def detector_at_hand(options: LandmarkOptions) -> Detector | None:
    """For checking a table: the detector, if it is on this machine and can run. Nothing is downloaded for that."""
    name = str(options.detector)
    pack = sorted((Path.home() / ".insightface/models" / name).glob("det_*.onnx")) if name.isidentifier() else []
    if not Path(name).is_file() and not name.isidentifier():
        raise OcularshardsError(f"There is no detector at {name}.")
    paths = [Path(name)] if Path(name).is_file() else pack
    return Detector(paths[0].resolve(), 0) if paths and find_spec("onnxruntime") and find_spec("onnx") else None


def _gpus(device: Device) -> tuple[int, int]:
    """How many this process may use, and how many of those ONNX Runtime can."""
    gpus = 0 if device == "cpu" else count_gpus()
    if not gpus:
        return 0, 0
    with needs("detect"):
        from ocularshards.cropping.detector.onnx_graph import cuda_is_installed

    return gpus, gpus if cuda_is_installed() else 0


def _pack(name: str) -> Path:
    """The detector of an insightface pack, which insightface downloads into ~/.insightface."""
    with needs("detect"):
        from insightface.app import FaceAnalysis

    log.warning("The weights of insightface's %s are for non-commercial research only.", name)
    root = Path.home() / ".insightface"
    try:
        # It prints its steps to standard output, where results go.
        with locked(root / f"{name}.lock"), contextlib.redirect_stdout(io.StringIO()):
            pack = FaceAnalysis(name, str(root), ["detection"], providers=["CPUExecutionProvider"])
    except Exception as error:  # insightface lets every kind through, and asserts.
        raise OcularshardsError(
            f"insightface could not download or load the pack {name} ({type(error).__name__}). Without a network, "
            f"unpack it into {root / 'models' / name}, or give an ONNX file with --detector, "
            "or a table with --landmarks."
        ) from None
    return Path(pack.det_model.model_file)
