"""The NVIDIA GPUs of this machine as their driver sees them, whether or not a library can use them."""

import os
import re
import shutil
import subprocess
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ocularshards.base.files import locked, node_cache
from ocularshards.errors import OcularshardsError

_PCI = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
# For each major version of CUDA: the least driver, and the least and greatest compute capability of torch's build.
_CUDA = {12: (525, 5.0, 9.0), 13: (580, 7.5, float("inf"))}
_INSTALL = {
    12: 'pip install ".[train-cu12]" --extra-index-url https://download.pytorch.org/whl/cu126',
    13: 'pip install ".[train]"',
}
# nvidia-smi's exit code where it works, and a job has been given no card.
_NO_DEVICES = 6
_slots = ExitStack()


@dataclass(frozen=True, slots=True)
class Gpu:
    name: str
    # None where the driver does not answer, or is too old to say.
    driver: int | None = None
    capability: float | None = None

    def runs(self, cuda: int) -> bool:
        """Tell whether builds of torch and DALI for this major version of CUDA run on this GPU."""
        driver, least, greatest = _CUDA.get(cuda, _CUDA[max(_CUDA)])
        return (self.driver or 0) >= driver and least <= (self.capability or 0) <= greatest

    def advice(self, cuda: int | None) -> str:
        """Say what to do where a library that is built for `cuda`, or for the CPU alone, cannot use this GPU."""
        if self.driver is None:
            return "nvidia-smi gets no answer from its driver. Install or reload NVIDIA's driver, or reboot."
        facts = f"The driver is version {self.driver}"
        facts += f", and the card has compute capability {self.capability}." if self.capability else "."
        if cuda is not None and self.runs(cuda):
            return f"{facts} Both suit CUDA {cuda}, so see whether another job holds the card."
        if suitable := [version for version in _CUDA if self.runs(version)]:
            return f"{facts} In a checkout and a new environment, run: {_INSTALL[suitable[-1]]}"
        if self.capability and self.capability < _CUDA[12][1]:
            return f"{facts} No current build of torch supports that card."
        return f"{facts} Install driver {_CUDA[13][0]} or newer."


def _nvidia_smi(*arguments: str) -> subprocess.CompletedProcess[str]:
    if shutil.which("nvidia-smi") is None:
        return subprocess.CompletedProcess(arguments, _NO_DEVICES, "")
    return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, check=False)


def _names(listing: str) -> list[str]:
    return re.findall(r"^GPU \d+: (.*?)(?: \(UUID.*)?$", listing, re.MULTILINE)


def count_gpus() -> int:
    """Return how many GPUs this process may use."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        # SLURM gives NoDevFiles to a job without GPUs.
        return sum(name.strip() not in ("", "-1", "NoDevFiles") for name in visible.split(","))
    return len(_names(_nvidia_smi("-L").stdout))


def installed_gpu() -> Gpu | None:
    """Return the first GPU, unless the user has hidden them all."""
    if "CUDA_VISIBLE_DEVICES" in os.environ and not count_gpus():
        return None
    listing = _nvidia_smi("-L")
    if names := _names(listing.stdout):
        driver = _query("driver_version")
        return Gpu(names[0], int(driver) if driver else None, _query("compute_cap"))
    # After an update of the kernel, a card and nvidia-smi are often there without a driver between them.
    if listing.returncode not in (0, _NO_DEVICES) and _on_the_bus():
        return Gpu("NVIDIA GPU")
    return None


def describe_gpus() -> list[str]:
    """Return a line for each GPU, with its memory and its driver, or with the advice for a driver that is silent."""
    listing = _nvidia_smi("--query-gpu=name,memory.total,driver_version", "--format=csv,noheader")
    if not listing.returncode:
        return [", driver ".join(line.rsplit(", ", 1)) for line in listing.stdout.splitlines()]
    return [f"{gpu.name}. {gpu.advice(None)}"] if (gpu := installed_gpu()) else []


def _query(field: str) -> float | None:
    """Return the first GPU's value, to its second number."""
    number = re.match(r"\d+\.\d+", _nvidia_smi(f"--query-gpu={field}", "--format=csv,noheader").stdout)
    return float(number[0]) if number else None


def _on_the_bus() -> bool:
    return any(
        (device / "vendor").read_text().strip() == _NVIDIA and (device / "class").read_text().startswith(_DISPLAY_CLASS)
        for device in _PCI.glob("*")
    )


@cache
def worker_slot() -> int:
    """Return the least number that no living worker of this user on this node holds. It picks the worker's GPU."""
    folder, slot = node_cache(), 0
    while True:
        try:
            _slots.enter_context(locked(folder / f"worker-{slot}.lock", "Another worker has this slot."))
        except OcularshardsError:
            slot += 1
        else:
            return slot
