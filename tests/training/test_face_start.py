"""Training from a face model's ONNX file, or from the weights of arcface_torch or AdaFace."""

import argparse
import warnings
from collections import OrderedDict

import numpy as np
import onnx
import pytest
import torch
from onnx_edits import in_front
from support import eye_set, run, torchrun
from torch import nn
from torch.nn import functional

from ocularshards import OcularshardsError, TrainOptions, export, load_model, train
from ocularshards.inference.describer import open_model, unlike_pictures
from ocularshards.models.backbones.graph import Adaptation, Graph, face_backbone, recoloured
from ocularshards.models.card import fingerprint, read_card
from ocularshards.models.model import read_weights
from ocularshards.shards.format import Geometry
from ocularshards.training.face_models import _copy_iresnet, _copy_onnx, start_from_face_model

PICTURES = unlike_pictures(112)
CENTRED = (torch.from_numpy(PICTURES).permute(0, 3, 1, 2).contiguous() - 127.5) / 127.5


def conv(inputs, outputs, kernel=3, stride=1):
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)


class Residual(nn.Module):
    """The sum of its first six layers in turn, and of any other."""

    def __init__(self, inputs, outputs, stride, *, adaface):
        super().__init__()
        layers = [nn.BatchNorm2d(inputs), conv(inputs, outputs), nn.BatchNorm2d(outputs), nn.PReLU(outputs)]
        layers += [conv(outputs, outputs, 3, stride), nn.BatchNorm2d(outputs)]
        projection = nn.Sequential(conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))
        self.parts = [nn.Sequential(*layers), projection if stride > 1 else nn.Identity()]
        if adaface:
            self.parts[1] = nn.MaxPool2d(1, stride) if inputs == outputs else projection
            self.res_layer, self.shortcut_layer = self.parts
        else:
            self.bn1, self.conv1, self.bn2, self.prelu, self.conv2, self.bn3 = layers
            self.downsample = self.parts[1]

    def forward(self, maps):
        return self.parts[0](maps) + self.parts[1](maps)


def with_statistics(network):
    for module in network.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.momentum = None
            if module.affine:
                nn.init.uniform_(module.weight, 0.5, 1.5), nn.init.normal_(module.bias, std=0.3)
    network(CENTRED)
    return network.eval().requires_grad_(False)


def iresnet(*, adaface=False):
    """A narrow iresnet18, with the names that arcface_torch or AdaFace gives its weights."""
    torch.manual_seed(0)
    stem = [conv(3, 16), nn.BatchNorm2d(16), nn.PReLU(16)]
    # oneDNN corrupts memory in the gradient of a strided 1×1 convolution of fewer than 16 channels (its issue 6035).
    stages = [
        [Residual(inputs, outputs, 2, adaface=adaface), Residual(outputs, outputs, 1, adaface=adaface)]
        for inputs, outputs in ((16, 16), (16, 18), (18, 20), (20, 10))
    ]
    end = [nn.BatchNorm2d(10), nn.Dropout(0), nn.Flatten(), nn.Linear(490, 16), nn.BatchNorm1d(16, affine=not adaface)]
    if adaface:
        parts = {"input_layer": stem, "body": [block for stage in stages for block in stage], "output_layer": end}
        return with_statistics(nn.Sequential(OrderedDict({key: nn.Sequential(*each) for key, each in parts.items()})))
    names = "conv1 bn1 prelu layer1 layer2 layer3 layer4 bn2 dropout flatten fc features".split()  # noqa: SIM905
    layers = [*stem, *(nn.Sequential(*stage) for stage in stages), *end]
    return with_statistics(nn.Sequential(OrderedDict(zip(names, layers, strict=True))))


class Mobile(nn.Module):
    """Ends as arcface_torch's MobileFaceNet does, with a gate before that and a descriptor of unit length after."""

    def __init__(self, activation=nn.ReLU):
        super().__init__()
        torch.manual_seed(0)
        self.maps = nn.Sequential(conv(3, 8, 3, 4), nn.BatchNorm2d(8), nn.PReLU(8), conv(8, 16, 3, 4), activation())
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(16, 16, 1), nn.Sigmoid())
        self.span = nn.Sequential(nn.Conv2d(16, 16, 7, groups=16, bias=False), nn.BatchNorm2d(16))
        self.end = nn.Sequential(nn.Linear(16, 12, bias=False), nn.BatchNorm1d(12))
        with_statistics(self)

    def forward(self, images):
        maps = self.maps(images)
        maps = self.span(maps * self.gate(maps))
        return functional.normalize(self.end(maps.view(maps.size(0), -1)))


def exported(network, path, **options):
    options = {"dynamo": False, "input_names": ["x"], "dynamic_axes": {"x": {0: "N"}}, "opset_version": 11} | options
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, (CENTRED[:1],), path, verbose=False, **options)
    return path


@pytest.fixture
def face(tmp_path):
    return exported(Mobile(), tmp_path / "face.onnx")


@pytest.fixture(scope="module")
def eyes(tmp_path_factory):
    return eye_set(tmp_path_factory.mktemp("eyes") / "set")


def backbone_of(path, net="mobilenetv2", geometry=None, **keys):
    geometry, adaptation = geometry or Geometry("aligned", 112, 112), Adaptation(**keys)
    face_model, weights = start_from_face_model(path, net, geometry, adaptation, unlike_pictures(geometry.size))
    backbone = face_backbone(face_model, geometry, adaptation)
    backbone.load_state_dict(weights)
    return backbone.eval().requires_grad_(False)


@torch.no_grad()
def assert_copies(path, expected, **options):
    """The copy is the network, and the backbone gives the mean of the copy's last map."""
    copy, images = _copy_onnx(path) if path.suffix == ".onnx" else _copy_iresnet(path)[0], CENTRED * 127.5 / 128
    found = Graph(copy.layers, copy.modules)(recoloured(images, copy.colours))
    torch.testing.assert_close(functional.normalize(found), functional.normalize(expected), atol=2e-3, rtol=0)
    backbone = backbone_of(path, **options)
    features, kept = backbone(images), len(backbone[1].layers) - 1
    last_map = Graph(copy.layers[:kept], copy.modules[:kept])(recoloured(images, copy.colours))
    torch.testing.assert_close(features, last_map.view(*features.shape, -1).mean(2), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("network", [iresnet, Mobile])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_constant_folding": False, "keep_initializers_as_inputs": True, "dynamic_axes": None},
        pytest.param({"dynamo": True, "dynamic_axes": None, "opset_version": None}, marks=pytest.mark.slow),
    ],
    ids=["folded", "unfolded", "dynamo"],
)
def test_the_copy_of_an_onnx_file_is_the_network(network, options, tmp_path):
    network = network()
    assert_copies(exported(network, tmp_path / "face.onnx", **options), network(CENTRED))


def test_a_model_that_prepares_its_own_pixels_is_respected(face):
    steps = [("Transpose", None, {"perm": [0, 3, 1, 2]}), ("Sub", [[[120]], [[127]], [[135]]], {}), ("Div", 100, {})]
    onnx.save(in_front(onnx.load(face), steps, shape=["N", 112, 112, 3]), face)
    assert_copies(face, Mobile()((CENTRED * 127.5 + 127.5 - torch.tensor([120, 127, 135]).view(3, 1, 1)) / 100))


def test_what_cannot_be_copied_is_refused_with_its_operator(face, tmp_path):
    with pytest.raises(OcularshardsError, match=r"tanh\.onnx cannot be trained: it has the operator Tanh\."):
        backbone_of(exported(Mobile(nn.Tanh), tmp_path / "tanh.onnx"))
    with pytest.raises(OcularshardsError, match="Leave out --net"):
        backbone_of(face, "resnet50")
    onnx.save(in_front(onnx.load(face), [("Transpose", None, {"perm": [0, 1, 3, 2]})]), face)
    with pytest.raises(OcularshardsError, match=r"differ from ONNX Runtime's .*Transpose"):
        backbone_of(face)


class Hyperparameters(dict):
    """As Lightning's."""


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("adaface", [False, True])
def test_saved_weights_are_read_with_their_colours_and_no_code_runs(adaface, tmp_path):
    network, path = iresnet(adaface=adaface), tmp_path / "backbone.pth"
    expected = network(CENTRED.flip(1) if adaface else CENTRED)
    torch.save(network.state_dict(prefix="module."), path)
    assert_copies(path, expected, net="iresnet18")
    extras = {"hyper_parameters": Hyperparameters(a=argparse.Namespace(b=np.float32(1))), "callbacks": {Trap: 1}}
    weights = network.state_dict(prefix="model.") | {"head.kernel": torch.ones(2)}
    torch.save({"state_dict": weights, "trap": Trap(tmp_path / "ran"), **extras}, path)
    assert_copies(path, expected)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(OcularshardsError, match="it is an iresnet18"):
        backbone_of(path, "iresnet50")


def test_other_weights_are_refused(tmp_path):
    path, weights = tmp_path / "other.pth", iresnet().state_dict()
    for stored, cause in (
        (Mobile().state_dict(), "it lacks conv1.weight"),
        (weights | {"layer1.0.se.weight": torch.ones(1)}, "it also has layer1.0.se.weight"),
        (weights | {"fc.weight": torch.ones(16, 7)}, "does not hold an iresnet"),
        (Mobile(), "without running its code"),
    ):
        torch.save(stored, path)
        with pytest.raises(OcularshardsError, match=cause):
            backbone_of(path)
    torch.save(weights, path, _use_new_zipfile_serialization=False)
    with pytest.raises(OcularshardsError, match=r"PyTorch before 1\.6"):
        backbone_of(path)


@pytest.mark.parametrize("mirror", [False, True])
def test_the_network_sees_eyes_at_its_own_scale_and_compiles_whole(face, mirror):
    """At this zoom its own scale is 57 px."""
    keys = {"mirror": mirror, "zoom": 1.62}
    small, large = (backbone_of(face, geometry=Geometry("eyes", size, size), **keys) for size in (57, 113))
    images = functional.interpolate(CENTRED[:4], 113, mode="bilinear")
    expected = small(functional.interpolate(images, 57, mode="bilinear", antialias=True))
    torch.testing.assert_close(large(images), expected, atol=1e-3, rtol=1e-3)
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(large, backend="eager", fullgraph=True)(images), large(images))


def options(init, *settings, **others):
    return TrainOptions(init=init, set=settings, **{"epochs": 2, "batch_size": 6} | others)


@pytest.mark.slow
def test_a_run_resumes_loads_and_starts_another_without_the_face_model(face, eyes, tmp_path):
    keys, own = ("net.zoom=1.5",), fingerprint(face)
    train(eyes, tmp_path / "whole", options(face, *keys))
    train(eyes, tmp_path / "broken", options(face, *keys, max_steps=2))
    exported(iresnet(), face)
    with pytest.raises(OcularshardsError, match="holds another run: init was"):
        train(eyes, tmp_path / "broken", options(face, *keys))
    face.unlink()
    train(eyes, tmp_path / "broken", options(face, *keys))
    whole, broken = (read_weights(tmp_path / name / "model.safetensors") for name in ("whole", "broken"))
    torch.testing.assert_close(broken, whole, atol=0, rtol=0)
    train(eye_set(tmp_path / "larger", size=64), tmp_path / "next", options(tmp_path / "whole", max_steps=0))
    card = read_card(tmp_path / "next")
    assert (card.face_model.file, card.face_model.fingerprint) == ("face.onnx", own) and card.was_taught
    assert '"recipe": "finetune"' in (tmp_path / "next/run.json").read_text()
    torch.testing.assert_close(*(load_model(tmp_path / name).backbone.state_dict() for name in ("next", "whole")))


def test_an_unknown_key_of_the_network_is_refused(face, eyes, tmp_path):
    with pytest.raises(OcularshardsError, match=r"There is no key net\.size"):
        train(eyes, tmp_path / "run", options(face, "net.size=3"))


@pytest.mark.slow
def test_a_run_on_two_ranks_exports_and_quantizes(eyes, tmp_path):
    torch.save(iresnet().state_dict(), weights := tmp_path / "backbone.pth")
    given = "--data", eyes, "--out", tmp_path / "run", "--net", "iresnet18", "--init", weights, "--batch-size", 8
    run(*torchrun(2), "-m", "ocularshards", "train", *given, "--epochs", 2, "--device", "cpu")
    export(tmp_path / "run", tmp_path / "int8.onnx", int8=True, data=eyes)
    ours, theirs = (open_model(tmp_path / name, "cpu").forward(unlike_pictures(33)) for name in ("run", "int8.onnx"))
    assert functional.cosine_similarity(torch.from_numpy(ours), torch.from_numpy(theirs)).min() > 0.9


@pytest.mark.gpu
def test_the_step_is_compiled_and_captured(face, eyes, tmp_path):
    assert train(eyes, tmp_path / "run", options(face, compile=True, cuda_graph=True)).step == 6
