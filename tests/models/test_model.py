import math
import os

import pytest
import timm
import torch
import torchvision
from torch._subclasses.fake_tensor import FakeTensorMode

from bench.steps import untrained
from ocularshards import OcularshardsError
from ocularshards.loading.loader import empty_batch
from ocularshards.models.backbones import BACKBONES, backbone_spec, make_backbone
from ocularshards.models.backbones.paper import HalfDropout
from ocularshards.models.card import HeadSpec
from ocularshards.models.heads import make_head
from ocularshards.training.recipe import Recipe
from ocularshards.training.step.routes import Route
from ocularshards.training.step.step import RoutedLoss, Task

DOWNLOADS = pytest.mark.skipif(
    not os.environ.get("OCULARSHARDS_DOWNLOADS"), reason="downloads weights: set OCULARSHARDS_DOWNLOADS"
)


def pretrained(net, size=113):
    model = untrained(net, 2, size)
    backbone_spec(net).start_pretrained(model.backbone, net, size)
    return model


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


def test_squeezenets_dropout_has_one_mask_in_any_precision_and_layout():
    def mask(maps):
        torch.manual_seed(0)
        return HalfDropout()(maps).float()

    ones = torch.ones(4, 16, 5, 5)
    first, *others = map(mask, (ones, ones.contiguous(memory_format=torch.channels_last), ones.bfloat16()))
    assert all(torch.equal(first, each) for each in others)
    assert first.unique().tolist() == [0, 2] and 0.9 < first.mean() < 1.1


def test_squeezenet_takes_torchvisions_convolutions_from_its_cache(squeezenet_weights):
    model = pretrained("squeezenet")
    ours = [module.weight for module in model.backbone.modules() if isinstance(module, torch.nn.Conv2d)]
    theirs = [tensor for name, tensor in squeezenet_weights.items() if name.endswith("weight")]
    assert all(torch.equal(a, b) for a, b in zip(ours, theirs, strict=True))


@DOWNLOADS
@pytest.mark.parametrize("net", ["mobilenetv2", "resnet50"])
def test_imagenet_weights_land_in_the_layers_whose_statistics_they_carry(net):
    """With weights in the wrong layers, activations would not match the statistics, and would blow up or die."""
    model = pretrained(net)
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
    head.margin_strength.fill_(0.5)
    features, labels = (
        torch.tensor([[1.0]]).cos() * torch.tensor([[1, torch.tan(torch.tensor(1.0))]]),
        torch.tensor([0]),
    )
    torch.testing.assert_close(head(7 * features, labels), 10 * torch.tensor([[expected, features[0, 1]]]))
    torch.testing.assert_close(head.eval()(7 * features, labels), 10 * features)


def test_adaface_is_arcface_for_the_poorest_crops_and_cosface_for_average_ones():
    head = make_head(HeadSpec("adaface", scale=10, margin=0.4), 2, 2)
    head.neck = torch.nn.Identity()
    head.classes.weight.data = torch.eye(2)
    direction, labels = torch.tensor([math.cos(1), math.sin(1)]), torch.zeros(3, dtype=torch.int64)
    head(torch.tensor([[19.0], [20], [21]]) * direction, labels)
    assert (head.running_mean.item(), head.running_std.item()) == pytest.approx((20, 1))
    head.batches.fill_(10_000)
    features = (torch.tensor([[10.0], [20], [30]]) * direction).requires_grad_()
    logits = head(features, labels)
    expected = [math.cos(1 + 0.4), math.cos(1) - 0.4, math.cos(1 - 0.4) - 0.8]
    assert logits[:, 0].tolist() == pytest.approx([10 * each for each in expected], abs=1e-3)
    assert head.running_std.item() == pytest.approx(0.99 * 1 + 0.01 * 10)
    # No gradient may reward a descriptor for its length.
    (gradient,) = torch.autograd.grad(logits.sum(), features)
    assert (gradient @ direction).abs().max() < 1e-5
    torch.testing.assert_close(head.eval()(features, labels), 10 * direction.expand(3, 2))


@pytest.mark.parametrize(
    ("net", "features", "millions"), [("mobilefacenet", 128, 1.0), ("iresnet18", 512, 24.0), ("iresnet50", 512, 43.6)]
)
def test_the_face_networks_have_their_published_sizes_and_follow_the_crop(net, features, millions):
    assert round(sum(each.numel() for each in make_backbone(net, 112).parameters()) / 1e6, 1) == millions
    for size in (33, 65):
        assert make_backbone(net, size).eval()(torch.zeros(1, 3, size, size)).shape == (1, features)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", pytest.param("resnet18.a1_in1k", marks=DOWNLOADS)])
def test_a_timm_network_gives_what_timm_gives_on_its_own_normalisation(name):
    downloaded = "." in name
    model = (pretrained(f"timm:{name}") if downloaded else untrained(f"timm:{name}", 2)).eval()
    size = {"img_size": 112} if "vit" in name else {}
    theirs = timm.create_model(name, pretrained=downloaded, num_classes=0, **size).eval()
    if not downloaded:
        theirs.load_state_dict(model.backbone.network.state_dict())
    crops = torch.randint(256, (2, 113, 113, 3), dtype=torch.uint8)
    config = timm.data.resolve_model_data_config(theirs)
    images = torchvision.transforms.Normalize(config["mean"], config["std"])(crops.permute(0, 3, 1, 2) / 255)
    torch.testing.assert_close(model(crops), theirs(images[..., :112, :112] if size else images), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("size", [45, 62, 113])
def test_every_pixel_counts_where_the_patch_does_not_divide_the_crop(size):
    backbone = make_backbone("timm:vit_tiny_patch16_224", size, {"depth": 1, "patch_size": 32}).eval()
    images = torch.randn(1, 3, size, size, requires_grad=True)
    backbone(images)[0, 0].backward()
    assert images.grad.abs().sum(1).min() > 0


def test_a_vit_that_was_saved_blind_to_the_edge_keeps_its_descriptors():
    arguments = {"depth": 1, "patch_size": 32}
    backbone = make_backbone("timm:vit_tiny_patch16_224", 113, arguments).eval()
    backbone.load_state_dict({name: value for name, value in backbone.state_dict().items() if "fit." not in name})
    images = torch.randn(2, 3, 113, 113)
    expected = backbone.network(backbone.normalize(images[..., :112, :112]))
    torch.testing.assert_close(backbone(images), expected)
    # As a run does that is resumed, or that starts from it.
    later = make_backbone("timm:vit_tiny_patch16_224", 113, arguments).eval()
    later.load_state_dict(backbone.state_dict())
    torch.testing.assert_close(later(images), expected)


@pytest.mark.parametrize("arguments", [{"checkpoint_path": "/etc/weights"}, {"pretrained": True}])
def test_a_models_card_cannot_make_timm_load_a_file(arguments):
    with pytest.raises(OcularshardsError, match="cannot be set"):
        make_backbone("timm:test_resnet", 113, arguments)


@pytest.mark.parametrize(
    ("net", "kind"),
    [
        ("squeezenet", "softmax"),
        ("mobilefacenet", "arcface"),
        ("timm:test_resnet", "adaface"),
        ("timm:test_vit", "cosface"),
    ],
)
def test_the_loss_is_one_graph_that_never_asks_the_host_for_a_value(net, kind):
    """Which is what compiling and capturing need."""
    model = untrained(net, 5, 33)
    model.head = make_head(HeadSpec(kind), model.features, 5)
    routed = RoutedLoss(Task(model, Recipe(label_smoothing=0.1)), torch.float32, Route())
    images, labels = empty_batch(4, 33, torch.device("cpu"))
    torch.compiler.reset()
    assert torch.compile(routed, fullgraph=True, backend="eager")(images.normal_(), labels.zero_()).isfinite()
    with FakeTensorMode(allow_non_fake_inputs=True):
        loss = routed(*empty_batch(4, 33, torch.device("cpu")))
        gradients = torch.autograd.grad(loss, list(model.parameters()))
    assert [each.shape for each in gradients] == [each.shape for each in model.parameters()]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("vgg", "must be one of"),
        ("facebook/dinov2-small", r"Hugging Face Hub .* --net timm:vit_small_patch14_dinov2\.lvd142m$"),
        ("timm:microsoft/resnet-50", r"--net timm:resnet50\.\w+$"),
        ("timm/resnet18.a1_in1k", r"--net timm:resnet18\.a1_in1k$"),
        (__file__, "name it with --init"),
        ("os:abort", "of your own"),
        ("nowhere:net", "Cannot import"),
        ("timm:resnet_18", "--net timm:resnet18"),
        ("timm:resnet18.best", "It has resnet18.a1_in1k"),
        ("timm:hf-hub:someone/model", "timm has no network"),
        ("timm:local-dir:/tmp", "timm has no network"),
    ],
)
def test_a_network_that_cannot_be_made_is_explained(name, message):
    with pytest.raises(OcularshardsError, match=message):
        make_backbone(name)


@pytest.mark.parametrize("net", [net for net in BACKBONES if net not in ("iresnet34", "iresnet50", "iresnet100")])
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
        left = sum(isinstance(module, torch.nn.BatchNorm2d) for module in folded.modules())
        # In IResNet, a batch norm that follows a sum has no convolution to go into.
        assert left == (9 if net == "iresnet18" else 0)
        assert (folded(crops) - expected).norm() < 1e-3 * (expected - expected.mean(0)).norm()
        assert torch.equal(model(crops), expected)
