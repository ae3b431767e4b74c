"""The exceptions that users see, and the advice for a missing dependency."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

_EXTRAS = {
    "eval": ("torch", "torchvision", "timm", "safetensors", "numba", "matplotlib", "jinja2"),
    "train": ("nvidia", "huggingface_hub", "tensorboard"),
    "infer": ("onnxruntime", "onnx"),
    "cluster": ("dask", "distributed"),
    "export": ("onnxscript",),
}


class OcularshardsError(Exception):
    """A problem that the user can mend. The message names the cause and the file."""

    exit_code = 1

    def __init__(self, message: object = ""):
        super().__init__(hide_secrets(str(message)))


class UnusablePhoto(OcularshardsError):
    """A photo gives no decision: its eyes are not found, or cannot be recognised. Another photo may do."""


def without_secrets(location: object) -> str:
    """Return a URL without its user, password and query. Any other text stays as it is."""
    scheme, mark, rest = str(location).partition("://")
    place, _, query = rest.partition("?")
    # There is no telling whether that @ ends a password with a ? in it, or is part of the query.
    return scheme + mark + ("..." if "@" in query else place.rpartition("@")[2])


def hide_secrets(message: str) -> str:
    """Return a message without the secrets of any URL in it. Every error and note passes through here."""
    return re.sub(r"://\S*[^\s.,;:)'\"]", lambda url: without_secrets(url[0]), message)


def one_line(error: BaseException) -> str:
    """Return another library's error in a form that one of ours can quote."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300].rstrip('.')}"


@contextmanager
def quoting(failure: str) -> Iterator[None]:
    """Raise `failure` with the cause in brackets, around code whose errors share no narrower base than Exception."""
    try:
        yield
    except OcularshardsError:
        raise
    except Exception as error:
        raise OcularshardsError(f"{failure} ({one_line(error)}).") from error


@contextmanager
def needs(extra: str | None) -> Iterator[None]:
    """Turn a failed import of an optional dependency into the command that installs `extra`."""
    try:
        yield
    except ImportError as error:
        module = (error.name or "").partition(".")[0]
        if extra and isinstance(error, ModuleNotFoundError) and any(module in names for names in _EXTRAS.values()):
            raise OcularshardsError(
                f'{error.name} is not installed. Install it with: pip install "ocularshards[{extra}]"'
            ) from error
        raise
