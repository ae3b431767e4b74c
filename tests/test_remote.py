"""Sets in object storage, against an S3 server on loopback."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest
import s3fs
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given
from hypothesis import strategies as st
from moto.server import ThreadedMotoServer
from support import COMMAND, cli, contents, free_port, run

from ocularshards import OcularshardsError, prefetch, verify
from ocularshards.files import without_secrets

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
    server.stop()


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
