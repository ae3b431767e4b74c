"""Which client serves a URL, and with which credentials. Every server is on loopback, and every key is made up."""

import base64
import gzip
import json
import os
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest
import s3fs
from torch.utils.data import DataLoader
from web_store import serving

from ocularshards import ShardSet, info, stream


@pytest.fixture(autouse=True)
def no_accounts(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("HOME", "TMPDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    s3fs.S3FileSystem.clear_instance_cache()


@contextmanager
def manifest_server(folder, encoding=None):
    """Answer every request with the manifest. Yield the address, and the path and headers of each request."""
    requests, text = [], (folder / "manifest.json").read_bytes()

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            requests.append((self.path, self.headers))
            data = gzip.compress(text) if encoding == "gzip" else text
            self.send_response(200)
            self.send_header("ETag", '"1"')
            self.send_header("Last-Modified", "Mon, 01 Jan 2024 00:00:00 GMT")
            if encoding == "gzip":
                self.send_header("Content-Encoding", "gzip")
            if encoding != "no length":
                self.send_header("Content-Length", len(data))
            self.end_headers()
            self.wfile.write(data)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


@pytest.mark.parametrize("source", ["environment", "profile", "process", "none", "fsspec"])
def test_s3_takes_credentials_from_where_awss_tools_do(train_set, tmp_path, monkeypatch, source):
    (tmp_path / ".aws").mkdir()
    (tmp_path / "keys.json").write_text(json.dumps({"Version": 1, "AccessKeyId": "me", "SecretAccessKey": "made-up"}))
    lines = {
        "profile": "aws_access_key_id = me\naws_secret_access_key = made-up",
        "process": f"credential_process = cat {tmp_path}/keys.json",
    }
    with manifest_server(train_set) as (address, requests):
        config = f"[profile lab]\nregion = eu-west-2\nendpoint_url = {address}\n{lines.get(source, '')}"
        (tmp_path / ".aws/config").write_text(config)
        monkeypatch.setenv("AWS_PROFILE", "lab")
        if source == "environment":
            monkeypatch.setenv("AWS_ACCESS_KEY_ID", "me")
            monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made-up")
        if source == "fsspec":
            monkeypatch.setitem(fsspec.config.conf, "s3", {"key": "me", "secret": "made-up", "max_concurrency": 1})
        assert info("s3://bucket/set") == info(train_set)
    path, headers = requests[-1]
    assert path == "/bucket/set/manifest.json" and ("object_store" in headers["User-Agent"]) == (source != "fsspec")
    signature = headers["Authorization"]
    assert signature is None if source == "none" else "Credential=me/" in signature and "/eu-west-2/" in signature


@pytest.mark.parametrize("protocol", ["gs", "gcs", "az", "abfs"])
def test_gcs_and_azure_are_read_without_a_driver(train_set, monkeypatch, protocol):
    with manifest_server(train_set) as (address, requests):
        settings = {"GOOGLE_BASE_URL": address, "GOOGLE_SKIP_SIGNATURE": "true", "AZURE_STORAGE_ENDPOINT": address}
        settings |= {"AZURE_STORAGE_ACCOUNT_NAME": "lab", "AZURE_STORAGE_ACCOUNT_KEY": "bWFkZS11cA=="}
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        assert info(f"{protocol}://bucket/set") == info(train_set)
    assert "object_store" in requests[0][1]["User-Agent"]


def test_a_web_server_gets_the_urls_login_and_query(train_set):
    with manifest_server(train_set) as (address, requests):
        info(address.replace("//", "//ann:p%40ss@") + "/a%20set/?token=a%2Bb")
    ((path, headers),) = requests
    assert path == "/a%20set/manifest.json?token=a%2Bb" and "object_store" in headers["User-Agent"]
    assert headers["Authorization"] == f"Basic {base64.b64encode(b'ann:p@ss').decode()}"


@pytest.mark.parametrize("encoding", ["gzip", "no length"])
def test_fsspec_takes_over_where_obstore_cannot_read_the_answers(train_set, encoding):
    with manifest_server(train_set, encoding) as (address, _):
        assert info(f"{address}/set") == info(train_set)


@pytest.mark.parametrize("fault", ["drop", 429, 503])
def test_a_passing_fault_leaves_the_set_with_obstore(train_set, fault):
    faults = iter([fault, None, fault, None, fault])
    with serving(train_set, fault=lambda _: next(faults, None)) as server:
        assert ShardSet(server.url).jpegs([0]) == ShardSet(train_set).jpegs([0])
    assert server.agents == {"object_store"}


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("reader", [ShardSet, stream])
def test_workers_that_are_forked_after_a_fetch_read_on(train_set, reader):
    with serving(train_set) as server:
        data = reader(server.url)
        loader = DataLoader(data, 50, num_workers=2, timeout=60, multiprocessing_context="fork")
        assert sorted(int(label) for _, labels in loader for label in labels) == sorted(ShardSet(train_set).labels)
        assert info(server.url) == info(train_set)
