"""Training under torchrun, with real processes that are really killed."""

import os
import signal
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
import torch
from support import (
    COMMAND,
    ROOT,
    TORCHRUN,
    config_of,
    descendants,
    free_port,
    metrics,
    run,
    started,
    torchrun,
    wait_for,
)

from ocularshards import TrainOptions
from ocularshards.loading.order import Order
from ocularshards.shards.shardset import SetUnion
from ocularshards.training.data import split
from ocularshards.training.records import read_checkpoint

BATCH = 16
# Several ranks first take these steps on made-up batches, to check their exchange of gradients.
CHECK_STEPS = 6


@pytest.fixture
def training(test_set, tmp_path, monkeypatch):
    """Options for a run on a set of one shard, whose head notes what it sees."""
    monkeypatch.setenv("WITNESS", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "slow").touch()
    return (
        "--data",
        test_set,
        "--net",
        "tiny:net",
        "--head",
        "tiny:Witness",
        "--recipe",
        "paper",
        "--batch-size",
        BATCH,
        "--out",
        tmp_path / "run",
    )


def ranks(count):
    return *torchrun(count), ROOT / "train/ddp.py"


def saved_step(tmp_path):
    return read_checkpoint(tmp_path / "run")[0].position.step


def witnessed(tmp_path, kind):
    """Each step's labels over all ranks, which are then forgotten."""
    paths = sorted(tmp_path.glob(f"{kind}-*"))
    steps = zip(*(path.read_text().splitlines() for path in paths), strict=False)
    found = [[int(label) for line in lines for label in line.split()] for lines in steps]
    for path in paths:
        path.unlink()
    return found


def rank_processes(agent):
    return sorted(
        (psutil.Process(pid) for pid in descendants(agent.pid)), key=lambda process: process.environ().get("RANK", "9")
    )


@pytest.mark.slow
def test_after_a_kill_other_ranks_go_on_with_the_same_samples_in_the_same_order(training, test_set, tmp_path):
    sets = SetUnion.of(test_set)
    parts = split(sets, config_of(TrainOptions(recipe="paper"), sets))
    order = Order(len(parts.train.rows), BATCH, 0)
    expected = [
        parts.train.classes[order.crops(step, range(BATCH))].tolist() for step in range(4 * order.steps_per_epoch)
    ]
    with started(*ranks(2), *training, "--epochs", 4, "--checkpoint-minutes", 0) as agent:
        wait_for(lambda: len(metrics(tmp_path / "run")) > 2, agent)
        # What a killed rank has mapped from /dev/shm would stay there.
        mapped = [each.path for process in rank_processes(agent) for each in process.memory_maps()]
        assert mapped and not [path for path in mapped if path.startswith("/dev/shm") and Path(path).exists()]
        rank_processes(agent)[1].kill()
        # The other rank ends promptly.
        agent.communicate(timeout=45)
    step, seen = saved_step(tmp_path), witnessed(tmp_path, "train")[CHECK_STEPS:]
    assert agent.returncode and 0 < step <= len(seen) < len(expected)
    assert seen == expected[: len(seen)]

    (tmp_path / "slow").unlink()
    run(*ranks(3), *training, "--epochs", 4)
    assert witnessed(tmp_path, "train")[CHECK_STEPS:] == expected[step:]
    rows = metrics(tmp_path / "run")
    assert [row["step"] for row in rows] == sorted({row["step"] for row in rows})
    # Fewer validation crops than ranks, each counted once.
    assert [row["val_crops"] for row in rows if "val_loss" in row] == [len(parts.validation.rows)] * 4 == [2] * 4
    assert not list(tmp_path.glob("run/.*partial"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.slow
def test_a_signal_saves_and_leaves_and_a_second_run_is_refused_meanwhile(training, tmp_path, number):
    with started(*COMMAND, "train", *training, "--recipe", "demo", "--epochs", 999) as process:
        wait_for(lambda: metrics(tmp_path / "run"), process)
        if number == signal.SIGTERM:
            assert "Another run is writing" in run(*process.args, fails=True)
        process.send_signal(number)
        output = process.communicate(timeout=30)[0]
    assert process.returncode == 128 + number and f"Stopped by {number.name}" in output
    assert saved_step(tmp_path) == len(witnessed(tmp_path, "train")) == metrics(tmp_path / "run")[-1]["step"]


@pytest.mark.slow
def test_a_kill_during_a_save_leaves_the_previous_checkpoint(training, tmp_path):
    die_in_third_save = (
        "import os, itertools, ocularshards.cli as cli; sync, count = os.fsync, itertools.count()\n"
        "os.fsync = lambda fd: os.kill(os.getpid(), 9) if 'checkpoint' in os.readlink(f'/proc/self/fd/{fd}') and "
        "next(count) == 2 else sync(fd)\n"
        "cli.main()"
    )
    run(sys.executable, "-c", die_in_third_save, "train", *training, "--checkpoint-minutes", 0, fails=True)
    assert list(tmp_path.glob("run/.checkpoint*partial")) and saved_step(tmp_path) == 1
    assert "going on from step 1" in run(*COMMAND, "train", *training, "--max-steps", 3)
    assert not list(tmp_path.glob("run/.*partial"))


@pytest.mark.slow
def test_a_rank_that_hangs_ends_the_others_with_the_cause(training, tmp_path):
    with started(*ranks(2), *training, "--recipe", "demo", "--epochs", 999, "--timeout", 8) as agent:
        wait_for(lambda: metrics(tmp_path / "run"), agent)
        leader, other = rank_processes(agent)[:2]
        assert leader.num_threads() < 30 + 2 * os.cpu_count()
        other.suspend()
        wait_for(lambda: not leader.is_running() or leader.status() == "zombie", seconds=30)
        other.kill()
        assert "Rank 0 made no progress for 8 s" in agent.communicate(timeout=45)[0]


@pytest.mark.slow
def test_a_rank_whose_leader_never_answers_ends_with_the_cause():
    script = "from ocularshards.training import ranks\nranks._MEETING_SECONDS = 1\nwith ranks.join('cpu', 1): pass"
    with socket.create_server(("127.0.0.1", 0)) as mute:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(mute.getsockname()[1])}
        output = run(
            sys.executable, "-c", script, env=os.environ | meeting | {"RANK": "1", "WORLD_SIZE": "2"}, fails=True
        )
    assert "Rank 1 made no progress for 1 s" in output and "cannot reach each other" in output


@pytest.mark.slow
def test_two_agents_train_together_and_recover_to_the_weights_of_an_unbroken_run(training, tmp_path):
    def two_agents(stack, out):
        meeting = ("--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free_port()}", "--local-addr", "127.0.0.1")
        options = (*training, "--epochs", 5, "--checkpoint-minutes", 0, "--out", tmp_path / out)
        command = (*TORCHRUN, "--nnodes", 2, "--max-restarts", 3, *meeting, "-m", "ocularshards", "train", *options)
        return [stack.enter_context(started(*command)) for _ in range(2)]

    def finish(agents):
        output = "".join(agent.communicate(timeout=150)[0] for agent in agents)
        assert [agent.returncode for agent in agents] == [0, 0], output
        return output

    with ExitStack() as stack:
        agents = two_agents(stack, "run")
        wait_for(lambda: len(metrics(tmp_path / "run")) > 2, agents[0])
        rank_processes(agents[1])[0].kill()
        (tmp_path / "slow").unlink()
        assert "going on from step" in finish(agents)
        finish(two_agents(stack, "unbroken"))
    recovered, unbroken = (read_checkpoint(tmp_path / name)[1]["tensors"] for name in ("run", "unbroken"))
    torch.testing.assert_close(recovered, unbroken, rtol=0, atol=0)


@pytest.mark.slow
def test_the_slurm_script_saves_and_requeues_before_the_time_limit(training, tmp_path):
    """SLURM's three commands are stood in for. torchrun and the training are real."""
    stand_ins = {
        "srun": f'echo $$ > {tmp_path}/task; echo $TORCH_ELASTIC_SHUTDOWN_TIMEOUT > {tmp_path}/grace; exec "$@"',
        "scancel": f"kill -TERM $(cat {tmp_path}/task)",
        "scontrol": f'[ $1 = show ] && echo 127.0.0.1 || echo "$@" > {tmp_path}/requeued',
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NUM_NODES": "1",
        "SLURM_JOB_NODELIST": "a",
        "RANKS_PER_NODE": "2",
        "PORT": str(free_port()),
    }
    job |= {"PATH": f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}", "PET_LOCAL_ADDR": "127.0.0.1"}
    with started(
        "bash", ROOT / "train/slurm.sh", *training, "--recipe", "demo", "--epochs", 999, env=os.environ | job
    ) as script:
        wait_for(lambda: metrics(tmp_path / "run"), script)
        script.send_signal(signal.SIGUSR1)
        script.communicate(timeout=40)
    assert (tmp_path / "requeued").read_text() == "requeue 7\n"
    assert 30 < int((tmp_path / "grace").read_text()) < 120
    assert saved_step(tmp_path) == len(witnessed(tmp_path, "train")) - CHECK_STEPS > 0
