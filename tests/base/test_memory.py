"""Arrays that a node's processes share."""

import gc
import os
import sys

import numpy as np
import pytest
from support import run

from ocularshards.base import memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares them")
OTHER_PROCESS = """
import os
from ocularshards.base.memory import shared_arrays
arrays = shared_arrays(lambda: "key", 1 << 30, lambda allocate: [allocate(3, "i4").fill(2) for _ in range(2)])
print(arrays[0], flush=True)
os._exit(0)
"""


@pytest.fixture(autouse=True)
def own_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))


def filled(value, key="key"):
    """Return one of two arrays, and let go of the other."""
    return memory.shared_arrays(
        lambda: key, 1 << 30, lambda allocate: [allocate(3, "i4").fill(value) for _ in range(2)]
    )[0]


def test_another_process_maps_the_arrays_for_as_long_as_their_maker_holds_them(tmp_path):
    descriptors = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    ones = filled(1)
    assert "[1 1 1]" in run(sys.executable, "-c", OTHER_PROCESS) and filled(3, "another key").tolist() == [3] * 3
    del ones
    gc.collect()
    assert not list(tmp_path.rglob("*.json")) and len(os.listdir("/proc/self/fd")) <= descriptors  # noqa: PTH208
    # It ends as if killed, and its note leads nowhere.
    assert "[2 2 2]" in run(sys.executable, "-c", OTHER_PROCESS) and list(tmp_path.rglob("*.json"))
    assert filled(4).tolist() == [4] * 3


def test_arrays_whose_filling_failed_are_not_shared():
    def fail(allocate):
        held.append(allocate(3, np.int32))
        raise KeyboardInterrupt

    held = []
    with pytest.raises(KeyboardInterrupt):
        memory.shared_arrays(lambda: "key", 1 << 30, fail)
    assert filled(5).tolist() == [5] * 3
