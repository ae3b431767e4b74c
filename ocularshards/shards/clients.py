"""The files under a URL, through obstore for S3, GCS, Azure and HTTP, and through fsspec for everything else.

obstore takes far less CPU time, but it is stricter. So fsspec also takes over where obstore cannot serve: for a
protocol that has settings in fsspec, for credentials or answers that obstore does not understand, and after a fork.
"""

import math
import os
import re
import sys
from base64 import b64encode
from collections.abc import Buffer, Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from ocularshards.base.files import is_url
from ocularshards.base.progress import log
from ocularshards.errors import OcularshardsError, without_secrets
from ocularshards.shards.store import NO_ANSWER, STALL_SECONDS, TRICKLE_FACTOR, WrongLength

# The protocols that obstore serves. Those in a row share their settings in fsspec.
_FAMILIES = (("s3", "s3a"), ("gs", "gcs"), ("az", "abfs", "abfss"), ("http", "https"))
_PART_BYTES = 64 << 20
# The first and the end byte of a part of a file, or None for all of it.
Span = tuple[int, int] | None


class _Obstore:
    """A client that notices a stalled read by itself, and tries each request once."""

    # Its threads do not survive a fork, and it cannot start them again.
    has_threads = True

    def __init__(self, url: str):
        from obstore.store import HTTPStore, from_url

        parts = urlsplit(url)
        self._options: dict[str, Any] = {"allow_http": True}
        make: Callable[..., Any] = partial(from_url, re.sub("^gcs:", "gs:", url))
        if parts.scheme in ("s3", "s3a"):
            make = partial(make, **self._aws_settings(parts.netloc))
        elif parts.scheme in ("http", "https"):
            make = partial(HTTPStore, parts._replace(path=parts.path.rstrip("/")).geturl())
            if parts.username:
                login = b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
                self._options["default_headers"] = {"Authorization": f"Basic {login}"}

        @cache
        def connected(seconds: float) -> Any:
            stall = timedelta(seconds=seconds)
            timeouts = {"read_timeout": stall, "timeout": TRICKLE_FACTOR * stall}
            return make(client_options=self._options | timeouts, retry_config={"max_retries": 0})

        # Each timeout needs connections of its own, so they are rounded up to a few.
        self._connected: Callable[[float], Any] = lambda seconds: connected(2 ** math.ceil(math.log2(seconds)))
        self._usual = self._connected(STALL_SECONDS)

    def get(self, name: str, span: Span, seconds: float) -> Buffer:
        answer = self._connected(seconds).get(name, options={"range": span} if span else None)
        if answer.attributes.get("Content-Encoding", "identity") != "identity":
            raise NotImplementedError
        data: Buffer = answer.buffer()
        return data

    def put(self, name: str, data: bytes, seconds: float) -> None:
        self._connected(seconds).put(name, data, chunk_size=_PART_BYTES, max_concurrency=2)

    def sizes(self) -> dict[str, int]:
        return {each["path"]: each["size"] for each in self._usual.list_with_delimiter()["objects"]}

    def delete(self, name: str) -> None:
        self._usual.delete(name)

    def _aws_settings(self, bucket: str) -> dict[str, Any]:
        """Return the endpoint, region and credentials as AWS's own tools find them, with profiles and SSO."""
        from botocore.configprovider import ConfiguredEndpointProvider
        from botocore.session import Session

        session = Session()
        if certificates := session.get_config_variable("ca_bundle"):
            self._options["root_certificate"] = Path(certificates).read_bytes()
        endpoint = ConfiguredEndpointProvider(session.full_config, session.get_scoped_config(), "s3").provide()
        if endpoint := endpoint or os.environ.get("AWS_ENDPOINT"):
            region = os.environ.get("AWS_REGION") or session.get_config_variable("region") or "us-east-1"
            settings = {"endpoint": endpoint, "region": region}
        else:
            from pyarrow.fs import resolve_s3_region

            # obstore follows no redirection to the bucket's region.
            settings = {"region": resolve_s3_region(bucket)}
        is_anonymous = os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("true", "1")
        if is_anonymous or (credentials := session.get_credentials()) is None:
            return settings | {"skip_signature": True}

        def current() -> dict[str, Any]:
            key, secret, token = credentials.get_frozen_credentials()[:3]
            # botocore renews keys at least ten minutes before they expire.
            expiry = datetime.now(UTC) + timedelta(minutes=9)
            return {"access_key_id": key, "secret_access_key": secret, "token": token, "expires_at": expiry}

        return settings | {"credential_provider": current}


def _note_fork() -> None:
    _Obstore.has_threads = "obstore" not in sys.modules


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_note_fork)


class _Fsspec:
    """A client for any protocol that has a driver, and for a folder."""

    def __init__(self, url: str):
        import fsspec

        base, mark, query = url.partition("?") if is_url(url) else (url, "", "")
        self._query = mark + query if is_http(url) else ""
        self._files: Any
        try:
            # The store tries again by itself, and fsspec would log the URL with its secrets each time.
            settings = {name: {"retries": 0} for name in re.findall(r"(?:^|::)(https?)://", base)}
            self._files, self._root = fsspec.core.url_to_fs(base.rstrip("/"), **settings)
        except ImportError as error:
            # fsspec says which driver it lacks, and not which of our extras has it.
            lacks_s3 = getattr(error.__cause__, "name", None) == "s3fs"
            advice = 's3fs is not installed. Install it with: pip install "ocularshards[s3]"' if lacks_s3 else error
            raise OcularshardsError(f"Cannot open {without_secrets(url)}: {advice}") from None
        except Exception as error:
            unknown = str(error).startswith("Protocol not known")
            reason = "fsspec knows no such protocol" if unknown else type(error).__name__
            raise OcularshardsError(f"Cannot open {without_secrets(url)}: {reason}.") from None

    def get(self, name: str, span: Span, seconds: float) -> Buffer:
        options: dict[str, Any] = {"timeout": seconds} if self._files.async_impl else {}
        if span and self._root.startswith("http"):
            # A server that compresses a file sends all of it. So does one without ranges, whose answer fsspec refuses
            # if it knows the span.
            asked = {"Accept-Encoding": "identity", "Range": f"bytes={span[0]}-{span[1] - 1}"}
            options["headers"] = self._files.storage_options.get("headers", {}) | asked
        elif span:
            options["start"], options["end"] = span
            if "hf" in self._files.protocol:
                # It would read 5 MiB beyond each part.
                options["cache_type"] = "none"
        data: bytes = self._files.cat_file(f"{self._root}/{name}{self._query}", **options)
        return data

    def put(self, name: str, data: bytes, seconds: float) -> None:
        # Object stores have no folders, and would take this as a request for a bucket.
        if not self._files.async_impl:
            self._files.makedirs(self._root, exist_ok=True)
        self._files.pipe_file(f"{self._root}/{name}", data)

    def sizes(self) -> dict[str, int]:
        self._files.invalidate_cache()
        try:
            entries = self._files.ls(self._root, detail=True)
        except FileNotFoundError:
            return {}
        return {each["name"].rpartition("/")[2]: each["size"] for each in entries if each["type"] == "file"}

    def delete(self, name: str) -> None:
        self._files.rm_file(f"{self._root}/{name}")


class Client:
    """The one of the two clients that can serve a URL in this process."""

    _client: _Obstore | _Fsspec
    _process: int

    def __init__(self, url: str):
        self._url = url
        self._connect()

    @property
    def notices_stalls(self) -> bool:
        """Tell whether a read that stalls ends by itself, so that a slow one needs no deadline."""
        return isinstance(self._client, _Obstore) and self._process == os.getpid()

    def call[T](self, request: Callable[[_Obstore | _Fsspec], T]) -> T:
        """Make one attempt at a request."""
        # No connection survives a fork, such as a DataLoader's.
        if self._process != os.getpid():
            self._connect()
        client = self._client
        try:
            return request(client)
        except Exception as error:
            if isinstance(client, _Fsspec) or not _is_beyond_obstore(error):
                raise
            with suppress(OcularshardsError):
                self._client = _Fsspec(self._url)
            if self._client is client:
                raise
        log.debug("fsspec takes over %s from obstore.", self._url)
        return self.call(request)

    def _connect(self) -> None:
        import fsspec

        protocol, client = self._url.partition("://")[0], None
        family = next((names for names in _FAMILIES if protocol in names), None)
        if family and _Obstore.has_threads and not any(map(fsspec.config.conf.get, family)):
            # fsspec either can do without what is lacking, or says what that is.
            with suppress(Exception):
                client = _Obstore(self._url)
        self._client = client or _Fsspec(self._url)
        self._process = os.getpid()


def is_http(url: str) -> bool:
    return is_url(url) and (url.startswith("http") or "::http" in url.partition("?")[0])


def explain(error: BaseException) -> tuple[str, bool]:
    """Return the cause of a failed request, and whether waiting cannot mend it.

    Errors of storage libraries quote URLs and headers, so only their kind is ever passed on.
    """
    status = _status(error)
    if isinstance(error, OcularshardsError):
        raise error
    if isinstance(error, TimeoutError) or "kind: Timeout" in str(error):
        return NO_ANSWER, False
    if _is_denial(error):
        return "access was denied. Check the credentials", True
    if isinstance(error, FileNotFoundError):
        # Hugging Face, for one, answers for a private repository as for none.
        return "there is no such file, or it is private and the credentials give no access", True
    if status == 404:
        return "there is no such bucket", True
    if isinstance(error, WrongLength) or status == 416:
        return WrongLength.CAUSE, False
    if isinstance(error, OSError) and error.errno:
        return os.strerror(abs(error.errno)), False
    if "HttpError" in str(error):
        return "the connection failed", False
    return f"the server answered {status}" if status else type(error).__name__, False


def _status(error: BaseException) -> int | None:
    """Return the HTTP status, which each library keeps in its own place, and obstore only in its text."""
    response, quoted = getattr(error, "response", None), re.search(r"status code: (\d{3})", str(error))
    code = getattr(error, "status", None) or getattr(response, "status_code", None) or vars(error).get("code")
    return code if isinstance(code, int) else int(quoted[1]) if quoted else None


def _is_denial(error: BaseException) -> bool:
    return (
        isinstance(error, PermissionError)
        or _status(error) in (401, 403)
        # These are gcsfs's words.
        or str(error).startswith(("Forbidden", "Anonymous caller"))
        or type(error).__name__ == "NoCredentialsError"
        or _found_no_token(error)
        or (error.__cause__ is not None and _is_denial(error.__cause__))
    )


def _found_no_token(error: BaseException) -> bool:
    return "TokenRequest" in str(error)


def _is_beyond_obstore(error: BaseException) -> bool:
    """Tell a failure that another client may not have from one of the server, the line or the file."""
    status = _status(error) or 0
    is_not_ours = status in (404, 408, 416, 429) or status >= 500 or "HttpError" in str(error)
    return _found_no_token(error) or not (is_not_ours or isinstance(error, FileNotFoundError))
