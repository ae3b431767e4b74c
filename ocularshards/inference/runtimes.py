"""Opening a model in the library that its file is for. Each library is imported only when it is needed."""

from ocularshards.errors import OcularshardsError, needs
from ocularshards.files import StrPath
from ocularshards.inference.describer import Describer
from ocularshards.models.card import Card
from ocularshards.models.files import is_onnx, model_path, read_card
from ocularshards.options import Device


def open_model(run: StrPath, device: Device, *, trust_code: bool = False, as_faces: bool = False) -> Describer:
    """With `as_faces`, it gives what the model's teacher would for each whole face."""
    path = model_path(run)
    if as_faces and (is_onnx(path) or not read_card(path).teacher_length):
        cause = "is an ONNX file" if is_onnx(path) else "was trained without --teacher"
        raise OcularshardsError(f"{run} {cause}, so it cannot be matched with faces.")
    model: Describer
    if is_onnx(path):
        with needs("infer"):
            from ocularshards.inference.onnx_describer import OnnxDescriber
        model = OnnxDescriber(path, device)
    else:
        with needs("eval"):
            from ocularshards.inference.torch_describer import TorchDescriber
        model = TorchDescriber.load(path, device, trust_code=trust_code, as_faces=as_faces)
    model.name = str(run)
    return model


def card_of(run: StrPath) -> Card:
    """That of a run, a model file or an ONNX file."""
    return open_model(run, "cpu").card if is_onnx(model_path(run)) else read_card(run)
