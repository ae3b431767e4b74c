"""Users' machines: GPUs that cannot be used, shared home folders, and file systems without flock."""

import os
import re
import stat
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
import torch
from support import ROOT, cli, run, started, torchrun, wait_for

from ocularshards import OcularshardsError, ShardSet, TrainOptions, prefetch
from ocularshards.base import files as caches
from ocularshards.base.files import locked
from ocularshards.hardware import gpus
from ocularshards.hardware.torch import choose_device
from ocularshards.loading.loader import check_dali
from ocularshards.training import ranks
from ocularshards.training.step.choice import obstacles_here
from ocularshards.training.step.routes import Route, allowed_routes


@pytest.fixture
def install_gpu(tmp_path, monkeypatch):
    """A stand-in for nvidia-smi, beside a torch for CUDA 13 that finds no GPU."""
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")

    def install(name="", driver="", capability="", *, exit_code=0):
        answers = f"-L) echo 'GPU 0: {name} (UUID: GPU-1)';; *cap*) echo {capability};;"
        answers += f" *memory*) echo '{name}, 81920 MiB, {driver}';; *driver*) echo {driver};;"
        body = f"exit {exit_code}" if exit_code else f"case $1 in {answers} esac"
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return install


@pytest.mark.parametrize(
    ("card", "advice"),
    [
        (("NVIDIA A100-SXM4-80GB", "535.183.01", "8.0"), "driver is version 535.*train-cu12"),
        (("Tesla V100-PCIE-32GB", "580.65.06", "7.0"), "capability 7.0.*train-cu12"),
        (("NVIDIA GeForce RTX 5090", "570.86.16", "12.0"), "Install driver 580"),
        (("Tesla T4", "470.57.02", "unknown field"), "Install driver 580"),
        (("Tesla K80", "535.1", "3.7"), "No current build"),
    ],
)
def test_a_gpu_that_torch_cannot_use_stops_a_run_before_any_work(install_gpu, train_set, tmp_path, card, advice):
    install_gpu(*card)
    output = cli("train", "--data", train_set, "--out", tmp_path / "run", fails=True)
    assert re.search(advice, output) and card[0] in output and "--device cpu" in output
    assert not (tmp_path / "run").exists()


def test_the_doctor_lists_a_gpu_that_torch_cannot_use_and_fails_with_the_advice(install_gpu):
    install_gpu("NVIDIA A100", "535.1", "8.0")
    output = cli("doctor", fails=True)
    assert "GPU: NVIDIA A100, 81920 MiB, driver 535.1" in output and re.search("failed +torch: .*train-cu12", output)


def test_the_cpu_is_taken_where_it_is_named_or_the_gpus_are_hidden(install_gpu, monkeypatch):
    install_gpu("NVIDIA GeForce RTX 4060 Laptop GPU", "535.1", "8.9")
    assert gpus.count_gpus() == 1 and choose_device("cpu").type == "cpu"
    for hidden in ("", "-1", "NoDevFiles"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
        assert choose_device("auto").type == "cpu"


def test_a_card_whose_driver_does_not_answer_is_told_from_a_node_without_one(install_gpu, tmp_path, monkeypatch):
    install_gpu(exit_code=9)
    monkeypatch.setattr(gpus, "_PCI", tmp_path / "pci")
    assert choose_device("auto").type == "cpu"
    (card := tmp_path / "pci/0000:01:00.0").mkdir(parents=True)
    (card / "vendor").write_text("0x10de\n")
    (card / "class").write_text("0x030200\n")
    with pytest.raises(OcularshardsError, match="reload NVIDIA's driver"):
        choose_device("auto")
    install_gpu(exit_code=6)
    assert choose_device("auto").type == "cpu"


def test_a_card_that_torch_calls_available_and_has_no_kernels_for_is_refused(install_gpu, monkeypatch):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    install_gpu("Tesla V100", "580.65", "7.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", no_kernel)
    with pytest.raises(OcularshardsError, match=r"no kernel image.*train-cu12"):
        choose_device("auto")


def test_dali_for_a_later_cuda_than_the_drivers_is_refused(install_gpu, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    monkeypatch.setattr("nvidia.dali.__cuda_version__", 13492)
    install_gpu("NVIDIA A100", "580.65", "8.0")
    check_dali(torch.device("cuda", 0))
    install_gpu("NVIDIA A100", "550.54", "8.0")
    with pytest.raises(OcularshardsError, match=r"DALI for CUDA 13 cannot use.*train-cu12"):
        check_dali(torch.device("cuda", 0))


def test_reproducing_the_paper_does_not_fall_back_to_the_cpu(install_gpu, tmp_path):
    install_gpu("NVIDIA A100", "535.1", "8.0")
    script = (
        "import runpy, torch; torch.cuda.is_available = bool; runpy.run_path('train/reproduce.py', None, '__main__')"
    )
    output = run(sys.executable, "-c", script, ".", ".", ".", "--out", tmp_path / "paper", cwd=ROOT, fails=True)
    assert "cannot use this machine's NVIDIA A100" in output and not (tmp_path / "paper").exists()


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """A $TMPDIR on a local disk, and a home folder."""
    (tmp_path / "scratch").mkdir()
    (tmp_path / "mounts").write_text("/dev/sda1 / ext4 rw 0 0\n")
    monkeypatch.setattr(caches, "_MOUNTS", tmp_path / "mounts")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "scratch"


def test_the_nodes_cache_is_private_and_never_on_shared_storage(scratch, tmp_path):
    folder = caches.node_cache()
    assert folder.parent == scratch and stat.S_IMODE(folder.stat().st_mode) == 0o700
    folder.chmod(0o777)
    with pytest.raises(OcularshardsError, match="not a folder that only you can open"):
        caches.node_cache()
    folder.rmdir()
    folder.symlink_to(tmp_path)
    with pytest.raises(OcularshardsError, match="not a folder that only you can open"):
        caches.node_cache()
    (tmp_path / "mounts").write_text(f"/dev/sda1 / ext4 rw 0 0\nfiler:/x {scratch} lustre rw 0 0\n")
    assert caches.node_cache().parent == Path("/var/tmp")


def test_sets_go_to_the_node_and_prefetched_ones_to_the_home_folder(scratch, test_set, tmp_path):
    ShardSet(test_set.as_uri())[0]
    assert list(scratch.glob("*/sets/*/*.parquet")) and not (tmp_path / "home").exists()
    (folder,) = prefetch([test_set.as_uri()])
    assert folder.is_relative_to(tmp_path / "home") and ShardSet(test_set.as_uri()).name == str(folder)


def test_compilers_cache_on_the_node_unless_the_user_has_placed_them():
    script = """if True:
        import os, triton
        from torch._inductor.runtime.cache_dir_utils import cache_dir
        from ocularshards.training import run
        cache_dir()
        with run.join("cpu", 60):
            print(triton.knobs.cache.dir, cache_dir(), os.environ["CUDA_CACHE_PATH"])
    """
    environment = {name: value for name, value in os.environ.items() if "_CACHE_" not in name}
    folders = run(sys.executable, "-c", script, env=environment | {"CUDA_CACHE_PATH": "/mine"}).split()[-3:]
    assert folders == [str(caches.node_cache() / "triton"), str(caches.node_cache() / "inductor"), "/mine"]


def test_workers_take_turns_at_the_gpus_and_a_dead_ones_turn_is_free(tmp_path):
    script = "import time, ocularshards.hardware.gpus as gpus; print(gpus.worker_slot(), flush=True); time.sleep(99)"
    with ExitStack() as stack:

        def worker():
            return stack.enter_context(
                started(sys.executable, "-c", script, env=os.environ | {"TMPDIR": str(tmp_path)})
            )

        workers = {int(each.stdout.readline()): each for each in [worker() for _ in range(8)]}
        assert sorted(workers) == list(range(8))
        workers[3].kill()
        workers[3].wait()
        assert int(worker().stdout.readline()) == 3


WITHOUT_FLOCK = """if True:
    import errno, fcntl, socket, sys, time
    from pathlib import Path

    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    fcntl.flock, socket.gethostname = refuse, lambda: sys.argv[2]
    from ocularshards import locks

    locks._LEASE_SECONDS = 2.0
    with locks.locked(Path(sys.argv[1], "lock"), "It is busy."):
        Path(sys.argv[1], sys.argv[2]).touch()
        time.sleep(float(sys.argv[3]))
"""


def test_without_flock_a_living_holder_keeps_the_lock_and_one_killed_on_another_node_loses_it(tmp_path):
    with started(sys.executable, "-c", WITHOUT_FLOCK, tmp_path, "first-node", 99) as holder:
        wait_for((tmp_path / "first-node").exists, holder)
        assert b"first-node" in (tmp_path / "lock.lease").read_bytes()
        assert "It is busy." in run(sys.executable, "-c", WITHOUT_FLOCK, tmp_path, "second-node", 0, fails=True)
        holder.kill()
    run(sys.executable, "-c", WITHOUT_FLOCK, tmp_path, "second-node", 0)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["first-node", "second-node"]


def test_a_lock_admits_one_at_a_time_and_leaves_nothing(tmp_path):
    with locked(tmp_path / "a/b/lock"), pytest.raises(OcularshardsError, match="busy"):
        locked(tmp_path / "a/b/lock", "busy").__enter__()
    assert not list(tmp_path.iterdir())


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


@pytest.mark.parametrize(
    ("capability", "version", "fused", "is_fused"),
    [
        ((9, 0), "3.8.0", None, False),
        ((9, 0), "3.8.0", True, True),
        ((9, 0), "3.9.0+git1a2b", None, True),
        ((9, 0), "3.10.0", None, True),
        ((8, 9), "3.8.0", None, True),
    ],
)
def test_hopper_with_an_old_triton_is_fused_only_if_that_is_named(monkeypatch, capability, version, fused, is_fused):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr("triton.__version__", version)
    model, images = SimpleNamespace(card=SimpleNamespace(net="resnet50")), torch.empty(8, 3, 113, 113)
    step, options = SimpleNamespace(dtype=torch.bfloat16, model=model, images=images), TrainOptions(fused=fused)
    routes = allowed_routes(options, obstacles_here(options, step, ranks.Ranks(images.device)))
    assert routes[0] == Route(is_fused, compiled=True, captured=True)


def test_nccls_plain_error_is_one_line_with_its_cause():
    text = "NCCL AllReduce failed: unhandled system error \nNCCL Last Error: No space left on /dev/shm"
    with pytest.raises(OcularshardsError, match=r"^Rank 0 cannot exchange .* left on /dev/shm$"), ranks.join("cpu", 60):
        raise RuntimeError(text)


def test_a_call_that_hangs_with_the_gil_ends_the_process_with_its_stack():
    script = """if True:
        import ctypes
        from ocularshards.training import supervision
        supervision._NOTING_SECONDS = 0
        def hanging_in_a_library():
            ctypes.PyDLL(None).sleep(200)
        with supervision.Watchdog(0.1, ""):
            hanging_in_a_library()
    """
    assert "in hanging_in_a_library" in run(sys.executable, "-c", script, fails=True)


def test_a_watchdog_that_has_ended_leaves_no_timer():
    script = """if True:
        import time
        from ocularshards.training import supervision
        supervision._NOTING_SECONDS = -1.5
        with supervision.Watchdog(0.1, ""):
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
