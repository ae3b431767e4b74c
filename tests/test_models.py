import os

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from bench.steps import untrained
from ocularshards import OcularshardsError
from ocularshards.loading.loader import empty_batch
from ocularshards.models.backbones import make_backbone
from ocularshards.models.heads import HeadSpec, make_head
from ocularshards.models.pretrained import start_from_imagenet
from ocularshards.training.routes import Route
from ocularshards.training.step import Objective


@pytest.mark.parametrize(
    ("net", "features", "millions", "stem"),
    [("squeezenet", 1000, 1.24, 111), ("mobilenetv2", 1280, 3.5, 113), ("resnet50", 2048, 25.56, 113)],
)
def test_the_networks_are_the_papers(net, features, millions, stem):
    backbone, images = make_backbone(net).eval(), torch.randn(1, 3, 113, 113)
    descriptors = backbone(images)
    assert descriptors.shape == (1, features) and descriptors.min() >= 0
    # SqueezeNet's last convolution is its ImageNet classifier.
    classifier = 0 if net == "squeezenet" else 1000 * (features + 1)
    assert round((sum(each.numel() for each in backbone.parameters()) + classifier) / 1e6, 2) == millions
    kinds = [
        [module for module in backbone.modules() if isinstance(module, kind)]
        for kind in (torch.nn.Conv2d, torch.nn.BatchNorm2d)
    ]
    assert (len(kinds[0]), kinds[0][0](images).shape[-1]) == (len(kinds[1]), stem)


def test_squeezenet_takes_torchvisions_convolutions_from_its_cache(squeezenet_weights):
    start_from_imagenet(model := untrained("squeezenet", 2))
    ours = [module.weight for module in model.backbone.modules() if isinstance(module, torch.nn.Conv2d)]
    theirs = [tensor for name, tensor in squeezenet_weights.items() if name.endswith("weight")]
    assert all(torch.equal(a, b) for a, b in zip(ours, theirs, strict=True))


@pytest.mark.skipif(
    not os.environ.get("OCULARSHARDS_DOWNLOADS"), reason="downloads weights: set OCULARSHARDS_DOWNLOADS"
)
@pytest.mark.parametrize("net", ["mobilenetv2", "resnet50"])
def test_imagenet_weights_land_in_the_layers_whose_statistics_they_carry(net):
    """With weights in the wrong layers, activations would not match the statistics, and would blow up or die."""
    start_from_imagenet(model := untrained(net, 2))
    images = torch.nn.functional.interpolate(torch.randn(4, 3, 20, 20), 113, mode="bilinear")
    features = model.backbone.eval()(images)
    assert 0.05 < features.mean() < 1.5 and features.std(0).mean() > 0.02
    assert all(
        module.num_batches_tracked > 0 or module.running_mean.any()
        for module in model.modules()
        if isinstance(module, torch.nn.BatchNorm2d)
    )


@pytest.mark.parametrize(
    ("kind", "expected"), [("arcface", torch.cos(torch.tensor(1.25))), ("cosface", torch.cos(torch.tensor(1.0)) - 0.25)]
)
def test_margins_touch_only_the_true_class_in_training_and_follow_their_warm_up(kind, expected):
    head = make_head(HeadSpec(kind, scale=10, margin=0.5), 2, 2)
    head.neck = torch.nn.Identity()
    head.classes.weight.data = 3 * torch.eye(2)
    head.strength.fill_(0.5)
    features, labels = (
        torch.tensor([[1.0]]).cos() * torch.tensor([[1, torch.tan(torch.tensor(1.0))]]),
        torch.tensor([0]),
    )
    torch.testing.assert_close(head(7 * features, labels), 10 * torch.tensor([[expected, features[0, 1]]]))
    torch.testing.assert_close(head.eval()(7 * features, labels), 10 * features)


@pytest.mark.parametrize("kind", ["softmax", "arcface"])
def test_the_loss_and_its_gradient_never_ask_the_host_for_a_value(kind):
    model = untrained("squeezenet", 5)
    model.head = make_head(HeadSpec(kind), 1000, 5)
    with FakeTensorMode(allow_non_fake_inputs=True):
        loss = Objective(model, 0.1, torch.float32, Route())(*empty_batch(4, 113, torch.device("cpu")))
        gradients = torch.autograd.grad(loss, list(model.parameters()))
    assert [each.shape for each in gradients] == [each.shape for each in model.parameters()]


@pytest.mark.parametrize(
    ("name", "message"), [("vgg", "must be one of"), ("os:abort", "of your own"), ("nowhere:net", "Cannot import")]
)
def test_a_network_that_cannot_be_made_is_explained(name, message):
    with pytest.raises(OcularshardsError, match=message):
        make_backbone(name)


@pytest.mark.parametrize("net", ["squeezenet", "mobilenetv2", "resnet50"])
def test_folding_batch_norm_changes_neither_the_descriptors_nor_the_model(net):
    torch.manual_seed(0)
    model, crops = untrained(net, 2, 33), torch.randint(256, (16, 33, 33, 3), dtype=torch.uint8)
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1
                module.bias.uniform_(1, 2)
        model(crops)
        expected, folded = model.eval()(crops), model.folded()
        assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in folded.modules())
        assert (folded(crops) - expected).norm() < 1e-3 * (expected - expected.mean(0)).norm()
        assert torch.equal(model(crops), expected)
