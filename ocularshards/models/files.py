"""Finding a model's file and reading its card, without torch."""

import re
from pathlib import Path

from ocularshards.errors import OcularshardsError, needs
from ocularshards.files import StrPath, local_path, sha256
from ocularshards.models.card import FORMAT_VERSION, Card
from ocularshards.onnx_files import whole_checksum
from ocularshards.records import decode

MODEL = "model.safetensors"
CARD_KEY = "ocularshards"
# How files begin. ONNX has its version and then one of the next fields, and safetensors a length and then JSON.
_ONNX, _SAFETENSORS = rb"\x08.[\x12\x1a\x22\x28\x32\x3a]", rb".{4}\0{4}\{"
_FOREIGN = (
    "which do not say what network they are for. To train from them, load them in a function that builds the network, "
    "and pass --net module:function without --init. To use a face model as it is, export it to ONNX."
)
_OTHER_FILES = {
    rb"PK\x03\x04.*/data\.pkl|\x80[\x02-\x05]": f"holds weights that PyTorch or pickle saved, {_FOREIGN}",
    rb"\x89HDF|....TFL3|PK\x03\x04.*metadata\.json": "is a model of Keras or TensorFlow. Convert it to ONNX.",
    rb"PK\x03\x04|\x1f\x8b|.{257}ustar": "is an archive. Unpack it, and name the model in it.",
    rb"version https://git-lfs": "is Git LFS's pointer to a model. Run `git lfs pull` for the model itself.",
    rb"(?i)\s*<(!doctype|html)": "is a web page. Download the model's raw file.",
    rb"PAR1": "is a Parquet table, such as a gallery. Name a run or an ONNX file in its place.",
    rb"\xff\xd8\xff|\x89PNG": "is a photo. Name a run or an ONNX file in its place.",
    rb"\Z": "is empty. Copy the model again.",
}


def model_path(run: StrPath) -> Path:
    """Return the model file of a run, or `run` itself where that is one. A file of another kind is named as such."""
    path = local_path(run)
    if path.is_dir():
        if not (path / MODEL).is_file():
            raise OcularshardsError(f"{path} is not a run: it has no {MODEL}. `ocularshards train` makes one.")
        path /= MODEL
    if not path.is_file():
        raise OcularshardsError(f"There is no run or model at {path}.")
    if _begins_with(path, _SAFETENSORS):
        return path
    if path.name == "checkpoint.pt" and path.with_name(MODEL).is_file():
        raise OcularshardsError(f"{path} is only for resuming its run. Name the run's folder, {path.parent}.")
    for pattern, cause in _OTHER_FILES.items():
        if _begins_with(path, pattern):
            raise OcularshardsError(f"{path} {cause}")
    return path


def is_onnx(path: Path) -> bool:
    """Return whether a file is ONNX. Its name decides only where its content does not."""
    if not path.is_file() or _begins_with(path, _SAFETENSORS):
        return False
    return _begins_with(path, _ONNX) or path.suffix.lower() == ".onnx"


def _begins_with(path: Path, pattern: bytes) -> bool:
    with path.open("rb") as file:
        return re.match(pattern, file.read(512), re.DOTALL) is not None


def read_card(run: StrPath) -> Card:
    path = model_path(run)
    if not _begins_with(path, _SAFETENSORS):
        raise OcularshardsError(f"{path} is not a safetensors file, as a run's model is. Name a run's folder.")
    with needs("eval"):
        import safetensors
    try:
        with safetensors.safe_open(path, "np") as file:
            text = (file.metadata() or {}).get(CARD_KEY)
    except safetensors.SafetensorError as error:
        raise OcularshardsError(f"{path} is damaged or cut off: {error}") from None
    if text is None:
        raise OcularshardsError(f"{path} was not written by ocularshards. It holds weights, {_FOREIGN}")
    return decode(text, Card, FORMAT_VERSION, path)


def check_trust(card: Card, path: Path, *, trust_code: bool) -> None:
    if card.factories and not trust_code:
        raise OcularshardsError(
            f"Loading {path} would import and run {' and '.join(card.factories)}. If you trust that code, pass "
            "--trust-code, or trust_code=True in Python."
        )


def fingerprint(path: Path) -> str:
    """Return what names a model's weights, with any that an ONNX file keeps in other files."""
    return (whole_checksum(path) if is_onnx(path) else sha256(path))[:16]
