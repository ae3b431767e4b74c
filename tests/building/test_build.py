"""Builds that are killed, starved or spread over a cluster."""

import errno
import json
import os
import re
import resource
import shutil
import signal
import sys
import threading
from contextlib import ExitStack, nullcontext
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given, strategies as st
from support import COMMAND, cli, contents, descendants, free_port, run, started, wait_for

from bench import inputs
from ocularshards import BuildOptions, OcularshardsError, ShardSet, build
from ocularshards.building.plan import assign_to_shards
from ocularshards.building.workers import InProcess
from ocularshards.sources import catalog as read_ahead
from ocularshards.sources.catalog import Face


@pytest.fixture(scope="module")
def many(photos, tmp_path_factory):
    """Enough photos to be interrupted in, and the bytes of an unbroken build of them on one worker."""
    folder = tmp_path_factory.mktemp("many")
    source = inputs.repeated(photos, folder / "source", 3000)
    run(*COMMAND, "build", source, folder / "set", "--workers", 1, "--shard-size", 100)
    return source, contents(folder / "set")


def building(source, out, *options):
    return (*COMMAND, "build", source, out, "--shard-size", 100, *options)


def receipts(out):
    return sorted(out.glob(".unfinished/*.receipt"))


@given(st.integers(1, 30_000), st.integers(50, 5000), st.integers(0, 9))
def test_each_face_is_dealt_once_and_no_shard_is_too_large(count, most, seed):
    shards = assign_to_shards(np.arange(count), most, seed)
    assert np.array_equal(np.sort(np.concatenate(shards)), np.arange(count))
    assert 1 <= min(map(len, shards)) <= max(map(len, shards)) <= most


@pytest.mark.slow
def test_a_build_that_is_killed_again_and_again_ends_with_the_same_bytes(many, tmp_path):
    (source, expected), out, finished = many, tmp_path / "set", {}
    moments = [
        lambda: (out / ".unfinished").exists(),
        lambda: len(receipts(out)) > 2,
        lambda: any(out.glob(".unfinished/.shard*")),
    ]
    for moment in [*moments, lambda: len(receipts(out)) > 12]:
        with started(*building(source, out, "--workers", 3)) as process:
            wait_for(moment, process)
            workers = [psutil.Process(pid) for pid in descendants(process.pid)]
            process.kill()
            # The workers do not outlive it.
            wait_for(
                lambda workers=workers: not any(w.is_running() and w.status() != "zombie" for w in workers), seconds=20
            )
        assert not (out / "manifest.json").exists()
        for receipt in receipts(out):
            tar = out / f"shard-{receipt.stem}.tar"
            finished.setdefault(tar, tar.stat().st_mtime_ns)
    cut, _ = finished.popitem()
    cut.write_bytes(cut.read_bytes()[:5000])
    assert "Going on after" in run(*building(source, out, "--workers", 2))
    assert contents(out) == expected
    assert {tar: tar.stat().st_mtime_ns for tar in finished} == finished


def test_files_that_a_loss_of_power_left_without_their_bytes_are_made_again(photos, tmp_path, monkeypatch):
    options = BuildOptions(shard_size=32, workers=1)
    build(photos, tmp_path / "unbroken", options)
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr("ocularshards.building.run.write_tables", None)
        build(photos, out := tmp_path / "set", options)
    for name in ("shard-00000.tar", "shard-00001.idx", ".unfinished/00002.outcomes", ".unfinished/00003.receipt"):
        (out / name).write_bytes(bytes((out / name).stat().st_size))
    build(photos, out, options)
    assert contents(out) == contents(tmp_path / "unbroken")


def test_a_build_that_an_older_version_began_keeps_none_of_its_shards(photos, train_set, tmp_path, monkeypatch):
    with monkeypatch.context() as older:
        older.setattr("ocularshards.building.run.workers", lambda *_: nullcontext(InProcess()))
        older.setattr("ocularshards.cropping.jpeg.QUALITY", 90)
        older.setattr("ocularshards.building.run._finish", lambda *_: None)
        build(photos, tmp_path / "set", BuildOptions(shard_size=64, workers=1))
    plan = tmp_path / "set/.unfinished/plan.json"
    plan.write_text(json.dumps(json.loads(plan.read_text()) | {"format_version": 1}))
    build(photos, tmp_path / "set", BuildOptions(shard_size=64, workers=1))
    assert contents(tmp_path / "set") == contents(train_set)


@pytest.mark.slow
def test_a_dead_worker_ends_the_build_and_a_second_build_is_refused_meanwhile(many, tmp_path):
    (source, expected), out = many, tmp_path / "set"
    with started(*building(source, out, "--workers", 2)) as process:
        wait_for(lambda: receipts(out), process)
        os.killpg(process.pid, signal.SIGSTOP)
        assert "Another build is writing" in run(*building(source, out), fails=True)
        workers = [pid for pid in descendants(process.pid) if "tracker" not in " ".join(psutil.Process(pid).cmdline())]
        os.kill(workers[0], signal.SIGKILL)
        os.killpg(process.pid, signal.SIGCONT)
        output = process.communicate(timeout=60)[0]
    assert process.returncode == 1
    assert "A worker died" in output and "SIGKILL" in output and "Traceback" not in output
    run(*building(source, out))
    assert contents(out) == expected


@pytest.mark.slow
def test_a_disk_that_takes_no_more_ends_the_build_with_the_files_name(many, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    output = run(*building(many[0], tmp_path / "set"), fails=True, preexec_fn=limit)
    assert "Cannot write" in output and ".tar: File too large" in output and "Traceback" not in output
    run(*building(many[0], tmp_path / "set"))
    assert contents(tmp_path / "set") == many[1]


@pytest.mark.parametrize("finished", [True, False])
def test_other_options_or_input_are_refused_and_nothing_is_lost(photos, tmp_path, monkeypatch, finished):
    shutil.copytree(photos, source := tmp_path / "source")
    arguments = ("build", source, out := tmp_path / "set", "--split", "test", "--workers", 1)
    with monkeypatch.context() as patch:
        if not finished:
            patch.setattr("ocularshards.building.run._finish", lambda *_: sys.exit(1))
        cli(*arguments, fails=not finished)
    (out / "notes.txt").write_text("mine")
    before = contents(out)
    assert "min_eye_distance was 50.0 and is now 40.0" in cli(*arguments, "--min-eye-distance", 40, fails=True)

    table = source / "bb_landmark/loose_landmark_test.csv"
    largest = max(source.glob("test/*/*"), key=lambda path: path.stat().st_size)
    for path, changed, message in (
        (table, table.read_bytes().replace(b'_01",', b'_01",1', 1), "input.landmarks was"),
        (largest, largest.read_bytes() + b"!", f"the photo {largest.parent.name}/{largest.stem} has changed"),
    ):
        original = path.read_bytes()
        path.write_bytes(changed)
        assert message in cli(*arguments, fails=True)
        path.write_bytes(original)
    assert contents(out) == before
    cli(*arguments)
    assert (out / "notes.txt").read_text() == "mine"


def dask_cluster(stack, workers):
    dask, address = Path(sys.executable).with_name("dask"), f"tcp://127.0.0.1:{(port := free_port())}"
    local = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
    stack.enter_context(started(dask, "scheduler", "--port", port, *local))
    command = (dask, "worker", address, "--nthreads", 1, "--no-nanny", *local)
    return address, [stack.enter_context(started(*command)) for _ in range(workers)]


@pytest.mark.slow
def test_dask_gives_the_same_bytes_though_a_worker_is_killed(many, tmp_path):
    (source, expected), out = many, tmp_path / "set"
    with ExitStack() as stack:
        address, workers = dask_cluster(stack, 2)
        build = stack.enter_context(started(*building(source, out, "--scheduler", address)))
        wait_for(lambda: len(receipts(out)) > 3, build)
        workers[0].kill()
        assert not (out / "manifest.json").exists()
        output = build.communicate(timeout=180)[0]
    assert build.returncode == 0, output
    assert contents(out) == expected


def test_building_and_inspecting_never_load_torch_even_from_a_script_without_a_main_guard(photos, tmp_path):
    inputs.ms1m_tars(tmp_path / "tars", 100)
    (tmp_path / "torch.py").write_text("import os\nos._exit(9)")
    (tmp_path / "script.py").write_text(
        "import ocularshards\nprint('crops', "
        "ocularshards.build('tars', 'set', ocularshards.BuildOptions(detect='never')).counts.crops)"
    )
    assert run(sys.executable, "script.py", cwd=tmp_path).count("crops 200") == 1
    for arguments in (
        ("build", photos, "other"),
        ("info", "set"),
        ("verify", "set"),
        ("preview", "set", "a.png"),
        ("train", "--help"),
    ):
        run(*COMMAND, *arguments, cwd=tmp_path)


@pytest.mark.parametrize("finished", [True, False])
def test_photos_that_could_not_be_read_are_made_up_for_in_their_shards_alone(photos, train_set, tmp_path, finished):
    shutil.copytree(photos, source := tmp_path / "source")
    index = ShardSet(train_set).index("source", "shard").to_pylist()
    lost = [source / f"train/{row['source']}.jpg" for row in index if row["shard"] == "shard-00001.tar"][:30:2]
    for path in lost:
        path.rename(tmp_path / f"{path.parent.name}-{path.name}")
        path.symlink_to(tmp_path / "mount" / f"{path.parent.name}-{path.name}")
    command = ("build", source, out := tmp_path / "set", "--shard-size", 64, "--workers", 1)
    assert re.search("15 +unreadable", cli(*command, "--max-loss", int(finished), fails=not finished))
    times = {path.name: path.stat().st_mtime_ns for path in out.glob("*.tar")}
    (tmp_path / "mount").symlink_to(tmp_path)
    assert "Making 1 shard(s) again" in cli(*command)
    assert contents(out) == contents(train_set)
    assert [name for name, time in times.items() if (out / name).stat().st_mtime_ns != time] == ["shard-00001.tar"]
    (tmp_path / "mount").unlink()
    assert "built already" in cli(*command)


def test_a_read_that_fails_for_a_while_costs_only_time(tmp_path, monkeypatch):
    (root := tmp_path / "mount").mkdir()
    (root / "a.jpg").write_bytes(b"photo")
    faces, real_open, faults = [Face("a.jpg")], Face.open, [errno.ESTALE, errno.EIO, errno.EIO, errno.EIO]

    def flaky(face, folder):
        if faults:
            raise OSError(faults.pop(), "It failed")
        return real_open(face, folder)

    monkeypatch.setattr(read_ahead, "_PAUSES", (0.01, 0.1, 0.5))
    with monkeypatch.context() as patch:
        patch.setattr(Face, "open", flaky)
        assert [read.data for read in read_ahead.read_photos(faces, root)] == [b"photo"]
    root.rename(tmp_path / "away")
    with pytest.raises(OcularshardsError, match="mount has gone away"):
        list(read_ahead.read_photos(faces, root))
    threading.Timer(0.05, (tmp_path / "away").rename, [root]).start()
    assert [read.data for read in read_ahead.read_photos(faces, root)] == [b"photo"]


@pytest.mark.slow
def test_a_build_whose_dask_workers_have_all_left_says_so_and_ends(many, tmp_path):
    with ExitStack() as stack:
        address, (worker,) = dask_cluster(stack, 1)
        build = stack.enter_context(
            started(*building(many[0], tmp_path / "set", "--scheduler", address, "--timeout", 1))
        )
        wait_for(lambda: receipts(tmp_path / "set"), build)
        worker.kill()
        output = build.communicate(timeout=60)[0]
    assert build.returncode == 1 and "All workers have left" in output and "no worker for 1 s" in output
