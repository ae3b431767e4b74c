"""Getting a detector ready, once, before any worker needs it."""

import shutil
import tempfile
from importlib.util import find_spec
from pathlib import Path

from ocularshards.building.cropper import Detector
from ocularshards.errors import OcularshardsError, needs, one_line
from ocularshards.files import local_path
from ocularshards.locks import locked
from ocularshards.machine import Workers
from ocularshards.options import Device, LandmarkOptions
from ocularshards.progress import log

# Where insightface 2.1 gets its packs.
PACKS = "https://github.com/deepinsight/insightface/releases/download/model-zoo/"


def prepare_detector(options: LandmarkOptions, workers: Workers) -> Detector:
    # A worker is asked, because the node that starts a cluster's build seldom has a GPU itself.
    gpus, advice = next(workers.map(_gpus, [options.device]))
    name = str(options.detector)
    path = _on_disk(name) or _download(name)
    if not Path(name).is_file():
        log.warning("The weights of insightface's %s are for non-commercial research only.", name)
    if advice:
        log.warning("There is a GPU. To detect on it, %s", advice)
    log.info("Detecting with %s on %s.", path.name, f"{gpus} GPU(s)" if gpus else "the CPU")
    return Detector(path.resolve(), gpus)


def detector_at_hand(options: LandmarkOptions) -> Detector | None:
    """For checking a table: the detector, if it is on this machine and can run. Nothing is downloaded for that."""
    path = _on_disk(str(options.detector))
    return Detector(path.resolve(), 0) if path and find_spec("onnxruntime") and find_spec("onnx") else None


def _gpus(device: Device) -> tuple[int, str | None]:
    """Return how many GPUs to detect on, and what to do about any that cannot be used."""
    with needs("infer"):
        from ocularshards.onnx_sessions import GPU_ADVICE, usable_gpus

    gpus, idle = usable_gpus(device)
    return gpus, GPU_ADVICE if idle else None


def _folder_of(pack: str) -> Path:
    """The one that insightface itself uses."""
    return Path.home() / ".insightface/models" / pack


def _on_disk(name: str) -> Path | None:
    if local_path(name).is_file():
        return Path(name)
    if not name.isidentifier():
        raise OcularshardsError(f"There is no detector at {name}.")
    files = sorted(_folder_of(name).rglob("*.onnx"))
    return next((path for path in files if path.name.startswith(("det_", "scrfd"))), None)


def _download(pack: str) -> Path:
    from http.client import HTTPException
    from urllib.request import urlopen
    from zipfile import BadZipFile, ZipFile

    folder, url = _folder_of(pack), f"{PACKS}{pack}.zip"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with locked(folder.parent.with_name(f"{pack}.lock")), tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        if not any(folder.glob("*")):
            log.info("Downloading %s.", url)
            try:
                with urlopen(url, timeout=60) as response, Path(scratch, "pack.zip").open("wb+") as archive:
                    shutil.copyfileobj(response, archive)
                    ZipFile(archive).extractall(Path(scratch, "pack"))
                Path(scratch, "pack").replace(folder)
            except (OSError, HTTPException, BadZipFile) as error:
                raise OcularshardsError(
                    f"Cannot download the pack {pack} from {url} ({one_line(error)}). Without a network, unpack it "
                    f"into {folder}, or give an ONNX file with --detector, or a table with --landmarks."
                ) from None
    if path := _on_disk(pack):
        return path
    raise OcularshardsError(f"{folder} has no detector, named det_*.onnx or scrfd*.onnx. Name one with --detector.")
