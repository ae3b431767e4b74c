"""A rank's cores, threads and watchdog, and NCCL's errors."""

import os
import sys
from functools import partial
from types import SimpleNamespace

import pynvml
import pytest
import torch
from support import ROOT, run, torchrun

from ocularshards import OcularshardsError
from ocularshards.training import ranks


@pytest.mark.parametrize(("needed", "pinned"), [(2, [{64, 65, 66}]), (4, [])])
def test_a_rank_takes_the_cores_near_its_gpu_if_it_may_use_enough_of_them(monkeypatch, needed, pinned):
    calls = []
    monkeypatch.setattr(ranks, "cores_of_rank", lambda: needed)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="abc"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 64, 65, 66})
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cores: calls.append(cores))
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", {"GPU-abc": "card"}.get)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCpuAffinity", lambda handle, _: {"card": [0b1100, 0b1111]}[handle])
    ranks.pin_near(torch.device("cuda", 0))
    assert calls == pinned


def test_nccls_plain_error_is_one_line_with_its_cause():
    text = "NCCL AllReduce failed: unhandled system error \nNCCL Last Error: No space left on /dev/shm"
    with pytest.raises(OcularshardsError, match=r"^Rank 0 cannot exchange .* left on /dev/shm$"), ranks.join("cpu", 60):
        raise RuntimeError(text)


@pytest.mark.slow
def test_a_call_that_hangs_with_the_gil_ends_the_process_with_its_stack():
    script = """if True:
        import ctypes
        from ocularshards.training import ranks
        ranks._NOTING_SECONDS = 0
        def hanging_in_a_library():
            ctypes.PyDLL(None).sleep(200)
        with ranks.Watchdog(0.1, ""):
            hanging_in_a_library()
    """
    assert "in hanging_in_a_library" in run(sys.executable, "-c", script, fails=True)


@pytest.mark.slow
def test_a_watchdog_that_has_ended_leaves_no_timer():
    script = """if True:
        import time
        from ocularshards.training import ranks
        ranks._NOTING_SECONDS = -1.5
        with ranks.Watchdog(0.1, ""):
            pass
        time.sleep(1)
    """
    run(sys.executable, "-c", script)


@pytest.mark.parametrize(("variable", "threads"), [("1", 1), ("3", 1), ("", 7)])
def test_the_users_number_of_threads_is_left_alone(monkeypatch, request, variable, threads):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setattr(ranks, "cores_of_rank", lambda: 7)
    with ranks.join("cpu", 60):
        assert torch.get_num_threads() == threads


@pytest.mark.slow
@pytest.mark.parametrize("users", [{}, {"OMP_NUM_THREADS": "1"}])
def test_torchruns_own_limit_on_threads_is_told_from_the_users(users):
    script = "from ocularshards.hardware.cpu import user_set_threads; print(f'<{user_set_threads()}>')"
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"} | users
    output = run(*torchrun(2), "--no-python", sys.executable, "-c", script, env=environment)
    assert output.count(f"<{bool(users)}>") == 2


def test_the_slurm_script_binds_no_rank_to_a_core(tmp_path):
    for name, body in {"srun": 'echo "<$SLURM_CPU_BIND>"', "scontrol": "echo 127.0.0.1"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1", "SLURM_JOB_NODELIST": "a", "SLURM_CPU_BIND": "cores"}
    assert "<none>" in run("bash", ROOT / "train/slurm.sh", env=job | {"PATH": f"{tmp_path}:{os.environ['PATH']}"})
