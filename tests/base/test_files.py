"""Caches on a node, and locks on file systems without flock."""

import os
import stat
import sys
from pathlib import Path

import pytest
from support import run, started, wait_for

from ocularshards import OcularshardsError, ShardSet, prefetch
from ocularshards.base import files as caches
from ocularshards.base.files import locked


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


@pytest.mark.slow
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


WITHOUT_FLOCK = """if True:
    import errno, fcntl, socket, sys, time
    from pathlib import Path

    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    fcntl.flock, socket.gethostname = refuse, lambda: sys.argv[2]
    from ocularshards.base import files

    files._LEASE_SECONDS = 2.0
    with files.locked(Path(sys.argv[1], "lock"), "It is busy."):
        Path(sys.argv[1], sys.argv[2]).touch()
        time.sleep(float(sys.argv[3]))
"""


@pytest.mark.slow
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
