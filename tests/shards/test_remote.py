"""Sets behind a URL, against S3 and web servers on loopback."""

import errno
import os
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import fsspec
import pytest
import s3fs
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given, strategies as st
from moto.server import ThreadedMotoServer
from support import COMMAND, cli, contents, free_port, run
from web_store import serving

from ocularshards import OcularshardsError, ShardSet, prefetch, verify
from ocularshards.errors import without_secrets
from ocularshards.shards import cache, remote, store

SECRET = "a-very-secret-key"


@pytest.fixture
def bucket(train_set, monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
    server.start()
    settings = {"ENDPOINT_URL": f"http://127.0.0.1:{port}", "ACCESS_KEY_ID": "me", "SECRET_ACCESS_KEY": SECRET}
    for name, value in (settings | {"EC2_METADATA_DISABLED": "true", "DEFAULT_REGION": "us-east-1"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    s3fs.S3FileSystem.clear_instance_cache()
    files = s3fs.S3FileSystem()
    files.mkdir("bucket")
    files.put(f"{train_set}/", "bucket/set/", recursive=True)
    yield files
    # Its buckets outlive the server.
    files.rm("bucket", recursive=True)
    server.stop()


@pytest.mark.slow
def test_training_from_s3_and_no_credential_anywhere(bucket, tmp_path, monkeypatch):
    options = ("--net", "tiny:net", "--max-steps", 2, "--cache", tmp_path / "cache")
    output = run(*COMMAND, "train", "--data", "s3://bucket/set", "--out", tmp_path / "run", *options)
    assert "step 2" in output
    bucket.pipe("bucket/set/shard-00001.tar", bytes(bucket.size("bucket/set/shard-00001.tar")))
    monkeypatch.setattr("ocularshards.shards.store._LONGEST_PAUSE_SECONDS", 0)
    output += cli("prefetch", "--data", "s3://bucket/set", "--cache", tmp_path / "other", fails=True)
    assert "s3://bucket/set/shard-00001.tar is damaged: its checksum is not the manifest's" in output
    assert not list(tmp_path.glob("other/*/manifest.json"))
    assert "there is no such file" in cli("prefetch", "--data", "s3://bucket/absent", fails=True)
    assert SECRET not in output and not any(SECRET.encode() in data for data in contents(tmp_path).values())


def test_a_set_is_pushed_to_s3_once_and_read_from_there(bucket, train_set, test_set, tmp_path):
    assert "holds all" in cli("push", train_set, "s3://bucket/pushed set")
    assert "holds this set already" in cli("push", train_set, "s3://bucket/pushed set/")
    assert "holds another set" in cli("push", test_set, "s3://bucket/pushed set", fails=True)
    assert "holds this set uncompressed" in cli("push", train_set, "s3://bucket/set", fails=True)
    assert "there is no such bucket" in cli("push", train_set, "s3://absent/set", fails=True)
    assert len(bucket.ls("bucket/pushed set", refresh=True)) == len(list(train_set.iterdir()))
    assert all_crops("s3://bucket/pushed set", tmp_path) == all_crops(train_set)


def test_a_node_fetches_each_file_once_retries_and_keeps_a_urls_secrets(train_set, tmp_path):
    requests = []

    class Flaky(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            requests.append(self.path)
            if "shard-00002.tar" in self.path and requests.count(self.path) < 3:
                self.send_error(503)
            elif SECRET not in self.path:
                self.send_error(403)
            else:
                super().do_GET()

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Flaky, directory=train_set)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://me:{SECRET}@127.0.0.1:{server.server_port}/?token={SECRET}"
        with ThreadPoolExecutor(3) as ranks:
            (folder,) = set(ranks.map(lambda _: prefetch([url], cache=tmp_path / "cache")[0], range(3)))
        output = cli(
            "train",
            "--data",
            url,
            "--cache",
            tmp_path / "cache",
            "--out",
            tmp_path / "run",
            "--net",
            "tiny:net",
            "--max-steps",
            1,
        )
        with pytest.raises(OcularshardsError) as error:
            prefetch([url.replace("/?", "/absent?")], cache=tmp_path / "cache")
        assert "access was denied" in cli("prefetch", "--data", url.partition("?")[0], fails=True)
        output += cli("info", url)
        server.shutdown()
    assert verify(folder) == verify(train_set)
    assert [requests.count(f"/shard-0000{number}.tar?token={SECRET}") for number in range(3)] == [1, 1, 3]
    assert SECRET not in output + str(error.value) and not any(
        SECRET.encode() in data for data in contents(tmp_path).values()
    )


@given(st.text(), st.text())
def test_no_password_or_query_shows_in_a_urls_name_whatever_it_holds(before, after):
    secret = before + SECRET + after
    assert SECRET not in without_secrets(f"https://me:{secret}@host/set")
    assert SECRET not in without_secrets(f"simplecache::https://host/set?user=me@lab.org&sig={secret}")
    assert without_secrets(f"https://me:{SECRET}@host/set?sig={SECRET}") == "https://host/set"


class CodedError(Exception):
    def __init__(self, code):
        self.code = code


@pytest.mark.parametrize("error", [OSError("Forbidden: b/bucket/o"), CodedError(401), FileNotFoundError("repository")])
def test_a_store_that_refuses_or_hides_a_set_names_access_as_the_cause(monkeypatch, error):
    monkeypatch.setattr(MemoryFileSystem, "cat_file", mock.Mock(side_effect=error))
    assert "credentials" in cli("prefetch", "--data", "memory://bucket/set", fails=True)


def all_crops(data, cache=None):
    shards = ShardSet(data, cache)
    return shards.jpegs(range(len(shards)))


@pytest.mark.parametrize(
    ("ranges", "compresses", "sent_whole"),
    [
        (True, (".json",), []),
        (True, (".json", ".parquet", ".tar"), []),
        (lambda name: name.endswith(".tar"), (), []),
        (lambda name: name != "shard-00002.tar", (), ["shard-00002.tar"]),
        (lambda name: name == "shard-00002.tar", (), [f"shard-0000{number}.tar" for number in (0, 1, 3)]),
        (lambda name: name.endswith(".json"), (), [f"shard-0000{number}.tar" for number in range(4)]),
    ],
)
def test_parts_are_fetched_of_each_file_that_allows_it(train_set, tmp_path, ranges, compresses, sent_whole):
    sizes = {path.name: path.stat().st_size for path in sorted(train_set.glob("*.tar"))}
    with serving(train_set, ranges=ranges, compresses=compresses) as server:
        assert all_crops(server.url, tmp_path) == all_crops(train_set)
    # A block leaves out the tar's end, which is over 1,024 bytes.
    assert [name for name, size in sizes.items() if server.served[name] == size] == sent_whole
    assert server.shard_bytes <= sum(sizes.values())
    assert not compresses or all(server.served[name] > 0.95 * size for name, size in sizes.items())


@pytest.mark.parametrize("ranges", [True, False])
def test_a_file_of_many_chunks_is_sent_once(train_set, monkeypatch, ranges):
    for module in (store, remote):
        monkeypatch.setattr(module, "CHUNK_BYTES", 100_000)
    with serving(train_set, ranges=ranges) as server:
        manifest = verify(server.url)
    assert [server.served[shard.name] - shard.size for shard in manifest.shards] == [int(ranges)] * 4


@pytest.mark.parametrize("opened", [False, True])
def test_a_full_cache_is_named_and_another_one_works(train_set, tmp_path, monkeypatch, opened):
    def allocated(path, size, usual=cache._allocated):
        if "full" in path.parts:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return usual(path, size)

    with serving(train_set) as server:
        if opened:
            ShardSet(server.url, tmp_path / "full")
        monkeypatch.setattr(cache, "_allocated", allocated)
        with pytest.raises(OcularshardsError, match=r"the cache \S+full: No space left on device. .* --cache"):
            all_crops(server.url, tmp_path / "full")
        assert all_crops(server.url, tmp_path / "other") == all_crops(train_set)


def test_a_cache_that_cannot_be_made_is_named(train_set, tmp_path):
    (tmp_path / "file").touch()
    with serving(train_set) as server, pytest.raises(OcularshardsError, match=r"the cache \S+file: Not a directory"):
        ShardSet(server.url, tmp_path / "file")


def test_a_url_is_no_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output = cli("prefetch", "--data", "memory://set", "--cache", f"https://me:{SECRET}@127.0.0.1/cache", fails=True)
    assert "https://127.0.0.1/cache is a URL" in output and not list(tmp_path.iterdir())


@pytest.mark.parametrize("fault", [403, 404, 500, "drop", "garble"])
@pytest.mark.parametrize("file", ["manifest", "index", "shard"])
def test_no_failure_shows_a_urls_secrets(train_set, tmp_path, monkeypatch, caplog, file, fault):
    monkeypatch.setattr(remote, "OPENING_SECONDS", 0.3)
    monkeypatch.setattr(store, "PATIENCE_SECONDS", 0.3)
    monkeypatch.setattr(store, "_LONGEST_PAUSE_SECONDS", 0.01)
    with serving(train_set, fault=lambda path: fault if file in path else None) as server:
        url = server.url.replace("//", f"//me:{SECRET}@") + f"?token={SECRET}"
        with pytest.raises(OcularshardsError, match=server.url) as error:
            all_crops(url, tmp_path)
    assert SECRET not in "".join(traceback.format_exception(error.value)) + caplog.text


def test_a_missing_s3_driver_is_named_with_its_extra(monkeypatch):
    # Both come with the extra. Without them no client is made, so nothing is asked of AWS.
    for name in ("s3fs", "botocore.configprovider", "botocore.session"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr(sys.modules[fsspec.get_filesystem_class.__module__], "registry", {})
    assert 'pip install "ocularshards[s3]"' in cli("info", "s3://bucket/set", fails=True)
