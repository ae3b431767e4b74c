"""A real S3 server on loopback: SeaweedFS, with one bucket."""

import json
import os
import secrets
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.proxy import LOOPBACK

BUCKET = "bench"
_REGION = "us-east-1"
_PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
_START_SECONDS = 90


@dataclass(frozen=True, slots=True)
class Store:
    """The way to the bucket. With another `port`, it is the way through a proxy."""

    port: int
    key: str
    secret: str

    @property
    def endpoint(self) -> str:
        return f"http://{LOOPBACK}:{self.port}"

    @property
    def variables(self) -> dict[str, str]:
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": self.key,
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_DEFAULT_REGION": _REGION,
            # Mosaic Streaming's name for the endpoint.
            "S3_ENDPOINT_URL": self.endpoint,
        }

    def client(self) -> Any:
        from botocore.config import Config
        from botocore.session import Session

        # Whatever the user has set up for AWS, no proxy is used and no instance is asked for its region.
        config = Config(signature_version="s3v4", proxies={}, defaults_mode="legacy", retries={"max_attempts": 0})
        return Session().create_client(
            "s3",
            _REGION,
            endpoint_url=self.endpoint,
            aws_access_key_id=self.key,
            aws_secret_access_key=self.secret,
            config=config,
        )

    def upload(self, paths: Iterable[Path], prefix: str) -> None:
        with closing(self.client()) as client:
            for path in paths:
                client.put_object(Bucket=BUCKET, Key=f"{prefix}/{path.name}", Body=path.read_bytes())

    def signed(self, keys: Iterable[str]) -> list[str]:
        """URLs that any HTTP client can read."""
        with closing(self.client()) as client:
            return [client.generate_presigned_url("get_object", {"Bucket": BUCKET, "Key": key}, 86400) for key in keys]


def _free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        return [held.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)]


def _make_bucket(store: Store, server: subprocess.Popen[bytes], log: Path) -> None:
    """The gateway answers before there is a volume to write to, so the server is ready once it has taken an object."""
    from botocore.exceptions import BotoCoreError, ClientError

    deadline = time.monotonic() + _START_SECONDS
    with closing(store.client()) as client:
        while server.poll() is None and time.monotonic() < deadline:
            with suppress(BotoCoreError, ClientError):
                if not client.list_buckets().get("Buckets"):
                    client.create_bucket(Bucket=BUCKET)
                client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(4096))
                return
            time.sleep(0.25)
    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text(errors='replace')[-2000:]}")


def version(weed: Path) -> str:
    words = subprocess.run([weed, "version"], capture_output=True, text=True, check=True).stdout.split()
    return next((word for word in words if "." in word), "unknown")


@contextmanager
def serving(weed: Path, folder: Path) -> Iterator[Store]:
    """Its data go into `folder`. It listens on loopback only, and reports to no one."""
    folder.mkdir()
    ports = dict(zip(_PORTS, _free_ports(len(_PORTS)), strict=True))
    store = Store(ports["s3.port"], secrets.token_hex(10), secrets.token_hex(20))
    user = {"name": BUCKET, "credentials": [{"accessKey": store.key, "secretKey": store.secret}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    options = ports | {
        "dir": ".",
        "ip": LOOPBACK,
        "ip.bind": LOOPBACK,
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 1024,
        "volume.max": 1000,
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": "s3.json",
        "s3.iam": "false",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    command = [str(weed.absolute()), "-logtostderr", "server", *(f"-{name}={value}" for name, value in options.items())]
    # None of the user's own settings for SeaweedFS, which it takes from variables and from the home folder.
    variables = {"HOME": str(folder), "TMPDIR": str(folder), "PATH": os.defpath}
    log = folder / "log.txt"
    with (
        log.open("wb") as output,
        subprocess.Popen(command, cwd=folder, env=variables, stdout=output, stderr=output) as server,
    ):
        try:
            _make_bucket(store, server, log)
            yield store
        finally:
            # An orderly stop takes many seconds, to save data that are about to be deleted.
            server.kill()
            # It has no option for the place of its gRPC sockets.
            for name, port in ports.items():
                left = f"seaweedfs-{name.partition('.')[0]}-grpc-{port}.sock"
                Path(tempfile.gettempdir(), left).unlink(missing_ok=True)
