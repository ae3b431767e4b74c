"""Every kernel of the three networks compiles cleanly for each kind of card, without one.

These take a fixed sample of each kernel's shapes. With OCULARSHARDS_ALL_SHAPES=1 they take them all.
"""

import io
import math
import os
import random
import re
import subprocess
import sys
import tempfile
import warnings
from contextlib import redirect_stdout
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from support import ROOT, run
from triton.backends.compiler import GPUTarget

from ocularshards.kernels import dense, launching, networks, tiles
from ocularshards.models.backbones import make_backbone

pytestmark = [pytest.mark.compiles, pytest.mark.slow]

KERNELS = """
    average_forward dense_forward dense_input_grad dense_weight_grad depthwise_backward depthwise_forward
    materialize_backward materialize_dy materialize_forward norm_coefficients norm_statistics pool_backward
    pool_forward projection_bias projection_forward projection_moments projection_weight_grad
""".split()  # noqa: SIM905
# The recipes' batches. At 32, a map's last tile is often part empty, and its masks take registers.
BATCHES = (32, 128)
# The shared memory that one program may have, by compute capability, from CUDA's programming guide.
SHARED_KIB = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}


class Build(NamedTuple):
    """A kernel with all that decides its code."""

    kernel: Any
    arguments: dict

    def __str__(self):
        words = (_word(name, value) for name, value in sorted(self.arguments.items()))
        return " ".join([self.kernel.__name__, *filter(None, words)])


def _word(name, value):
    """Return what Triton specialises a kernel on, of one argument."""
    if torch.is_tensor(value):
        return f"{name}:{str(value.dtype).removeprefix('torch.')}{'' if value.data_ptr() % 16 == 0 else ':unaligned'}"
    return "" if value is None or name == "count" else f"{name}={value}"


@cache
def builds(net, crops, measured):
    """Return the distinct launches of a pass by every algorithm, with the `measured` tile sizes or the rules'."""
    found = {}

    def dispatch(kernel, grid, sizes, arguments):
        build = Build(kernel, arguments | tiles.kernel_options(sizes))
        found[str(build)] = build

    def run_all(key, default, algorithms):
        results = {name: run() for name, run in algorithms.items()}
        return results[default]

    table = tiles.read_table(tiles.HOPPER_TABLE) if measured else {}
    with torch.device("meta"):
        backbone = make_backbone(net).to(memory_format=torch.channels_last)
        images = torch.empty(crops, 113, 113, 3, dtype=torch.float16).permute(0, 3, 1, 2)
    with (
        mock.patch.object(tiles, "measured", lambda: table),
        mock.patch.object(launching, "dispatch", dispatch),
        mock.patch.object(dense, "run_fastest", run_all),
    ):
        networks.FusedBackbone(net, backbone)(images).sum().backward()
    return list(found.values())


def compiled(build, card):
    """Compile by Triton's own dispatch, for a compute capability such as 90."""
    # Triton keeps a kernel's variants by device, so each kind of card gets a device that no real one is.
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{card}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", card, 32),
    )
    with mock.patch.object(triton.runtime.driver, "_active", driver):
        return build.kernel.warmup(grid=(1,), **build.arguments)


def usage(kernel):
    """Return cuobjdump's figures for a compiled kernel, such as REG and STACK."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        listing = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {name: int(size) for name, size in re.findall(r"\b([A-Z]+):(\d+)", listing)}


def faults(build, card):
    """Compile a launch for a card, and return what is wrong with it."""
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        redirect_stdout(io.StringIO()) as assembler,
        triton.knobs.nvidia.scope(),
    ):
        triton.knobs.nvidia.dump_ptxas_log = True
        kernel = compiled(build, card)
    found = [f"warns: {warning.message}" for warning in caught]
    found += [f"warns: {line}" for line in assembler.getvalue().splitlines() if "warning" in line]
    if kernel.metadata.shared > SHARED_KIB[card] * 1024:
        found.append(f"takes {kernel.metadata.shared} bytes of shared memory")
    if spilled := usage(kernel)["STACK"]:
        found.append(f"spills {spilled} bytes")
    return found


def shapes(kernel, card):
    """Return a kernel's distinct launches on a card. Hopper has measured sizes, and the rules' for other crops."""
    tables = (True, False) if card == 90 else (False,)
    passes = [builds(net, crops, measured) for measured in tables for crops in BATCHES for net in networks.NETWORKS]
    return list({str(build): build for each in passes for build in each if build.kernel.__name__ == kernel}.values())


def sample(found, card):
    """Return the launch with the largest tile for a warp, and a few more that differ from card to card."""

    def tile_for_a_warp(build):
        sizes = build.arguments
        return math.prod(sizes.get(name, 1) for name in ("BM", "BN", "BK", "BC")) / sizes.get("num_warps", 4)

    return [max(found, key=tile_for_a_warp), *random.Random(card).sample(found, math.isqrt(len(found)) // 2)]


@pytest.fixture(autouse=True)
def _cold_cache(tmp_path):
    """A kernel that comes from Triton's cache does not repeat its warnings."""
    with triton.knobs.cache.scope(), triton.knobs.compilation.scope():
        triton.knobs.cache.dir = str(tmp_path)
        triton.knobs.compilation.store_binary_only = True
        yield


@pytest.mark.parametrize("card", SHARED_KIB)
@pytest.mark.parametrize("kernel", KERNELS)
def test_default_tiles_compile_without_a_warning_or_a_spill_and_fit_the_card(kernel, card, capfd):
    found = shapes(kernel, card)
    if os.environ.get("OCULARSHARDS_ALL_SHAPES") != "1":
        found = sample(found, card)
    wrong = [f"{build} {fault}" for build in found for fault in faults(build, card)]
    assert not wrong, "\n".join(wrong)
    # The compiler's native passes print their warnings.
    assert not capfd.readouterr().err


def test_the_networks_launch_these_kernels_and_no_other():
    assert {build.kernel.__name__ for net in networks.NETWORKS for build in builds(net, 32, False)} == set(KERNELS)


def changed(kernel, **sizes):
    build = shapes(kernel, 89)[0]
    return Build(build.kernel, build.arguments | sizes)


def test_a_tile_that_spills_is_found():
    (fault,) = faults(changed("pool_forward", BM=256, BC=64, num_warps=4), 89)
    assert fault.startswith("spills")


def test_too_much_shared_memory_is_found_for_the_card_that_lacks_it():
    build = changed("projection_forward", C=512, BM=64, BN=64, BK=128, num_stages=5)
    assert faults(build, 80) == []
    (fault,) = faults(build, 89)
    assert fault.endswith("shared memory")


@triton.jit
def _deprecated(x):
    tl.store(x, tl.where(tl.program_id(0), 1.0, 0.0))


def test_a_warning_of_tritons_or_of_the_assemblers_is_found():
    (fault,) = faults(Build(_deprecated, {"x": torch.empty(1, device="meta")} | tiles.kernel_options({})), 89)
    assert fault.startswith("warns") and "non-boolean" in fault
    assert faults(changed("norm_coefficients", maxnreg=8), 89)[0].startswith("warns: ptxas")


@pytest.mark.parametrize("early", ["0", "1"])
def test_kernels_wait_for_each_other_only_where_they_are_launched_early(early):
    script = "from kernels.test_compiles import *; print(compiled(shapes('norm_statistics', 89)[0], 90).asm['ptx'])"
    paths = os.pathsep.join(map(str, (ROOT, ROOT / "tests")))
    variables = {"OCULARSHARDS_EARLY_LAUNCH": early, "PYTHONPATH": paths, "TRITON_STORE_BINARY_ONLY": "0"}
    ptx = run(sys.executable, "-c", script, env=os.environ | variables)
    assert ("griddepcontrol.wait" in ptx) == (early == "1")
