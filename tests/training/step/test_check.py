"""The check at the start of a GPU run, in bf16 on the CPU: what it refuses, what it passes, and the memory it takes."""

import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bench.steps import untrained
from ocularshards.kernels import launching, networks
from ocularshards.loading.loader import empty_batch
from ocularshards.models.backbones import FUSED
from ocularshards.models.card import HeadSpec
from ocularshards.training.ranks import Ranks
from ocularshards.training.recipe import read_recipe
from ocularshards.training.step import step as step_module
from ocularshards.training.step.check import StepCheck, _Recomputing
from ocularshards.training.step.routes import Route
from ocularshards.training.step.step import Step, Task

CPU = torch.device("cpu")
RECIPES = ("paper", "arcface")
FACTORS = (0, 0.5, -1)


def new_step(net, recipe, seed=0, head=None, size=49):
    torch.manual_seed(seed)
    recipe = read_recipe(recipe)
    task = Task(untrained(net, 50, size, head or recipe.head), recipe)
    return Step(task, recipe.optimizer, *empty_batch(16, size, CPU))


@pytest.fixture
def checked(monkeypatch):
    """Makes a step and its check. The step's fused backbone is the plain one in bf16, with every rounding another."""

    def rounding_otherwise(net, backbone, dtype):
        def forward(images):
            noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(1))
            with torch.autocast("cpu", dtype):
                return backbone(images * (1 + noise / 256))

        return forward

    def rounded_convolution(images, weight, bias, *options):
        """Operands and result in bf16 and sums in float32, as on a card. Some CPUs are very slow in bf16."""
        if not torch.is_autocast_enabled("cpu"):
            return torch.conv2d(images, weight, bias, *options)
        operands = (each if each is None else each.bfloat16().float() for each in (images, weight, bias))
        with torch.autocast("cpu", enabled=False):
            return torch.conv2d(*operands, *options).bfloat16()

    monkeypatch.setattr(torch.nn.functional, "conv2d", rounded_convolution)
    monkeypatch.setattr(step_module, "precision", lambda device: torch.bfloat16)
    # There is no DDP to be rid of, and collecting takes longer than a small network's step.
    monkeypatch.setattr(step_module, "gc", SimpleNamespace(collect=lambda: 0))
    monkeypatch.setattr(networks, "FusedBackbone", rounding_otherwise)

    def make(net, recipe, seed=0, size=49):
        step = new_step(net, recipe, seed, size=size)
        check = StepCheck(step, Ranks(CPU, rank=seed))
        step.take(Route(fused=True))
        return step, check

    return make


def assert_refuses(check, name, layer, factor):
    hooks = [each.register_hook(lambda gradient: gradient * factor) for each in layer.parameters()]
    found = check.mismatch()
    for hook in hooks:
        hook.remove()
    assert found and found.startswith(f"the gradient of {name} is "), (name, factor, found)


def layers_of(step):
    return [(name, layer) for name, layer in step.task.named_modules() if list(layer.parameters(recurse=False))]


@pytest.mark.start_check
@pytest.mark.parametrize("factor", FACTORS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_wrong_gradient_in_any_one_layer_is_refused(checked, recipe, factor):
    step, check = checked("tiny:net", recipe)
    for name, layer in layers_of(step):
        assert_refuses(check, name, layer, factor)
    assert check.mismatch() is None


@pytest.mark.start_check
@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("net", FUSED)
def test_a_wrong_gradient_in_one_layer_of_a_real_network_is_refused(checked, net, recipe):
    step, check = checked(net, recipe)
    layers = layers_of(step)
    for name, layer in (layers[0], layers[len(layers) // 2], layers[len(layers) // 2 + 1]):
        for factor in FACTORS:
            assert_refuses(check, name, layer, factor)


@pytest.mark.start_check
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    ("net", "seeds"),
    [
        ("tiny:dropping_net", 30),
        *(pytest.param(net, 3 if net == "resnet50" else 8, marks=pytest.mark.slow) for net in FUSED),
    ],
)
def test_an_honest_step_passes_whatever_the_weights_and_the_batch(checked, net, seeds, recipe):
    assert [checked(net, recipe, seed)[1].mismatch() for seed in range(seeds)] == [None] * seeds


@pytest.mark.start_check
@pytest.mark.slow
def test_at_the_real_size_rounding_leaves_every_slope_of_the_default_run_far_from_refusal(checked):
    check = checked("mobilenetv2", "arcface", size=113)[1]
    found = check.trial().gradients
    assert all(abs(found[name] @ each / (each @ each) - 1) < 0.18 for name, each in check._plain.gradients.items())


@pytest.mark.start_check
@pytest.mark.parametrize("share", [0, 0.5])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_step_that_does_not_follow_its_rate_is_refused(checked, monkeypatch, recipe, share):
    step, check = checked("tiny:net", recipe)
    set_rate = step.set_rate
    monkeypatch.setattr(step, "set_rate", lambda rate: set_rate(share * rate))
    assert "the change in its head differs" in check.mismatch()


@pytest.mark.start_check
def test_a_gradient_that_is_not_a_number_is_refused(checked):
    step, check = checked("tiny:net", "arcface")
    assert_refuses(check, *layers_of(step)[2], torch.nan)


@pytest.mark.parametrize(
    ("net", "head"), [("tiny:dropping_net", "adaface"), pytest.param("squeezenet", "softmax", marks=pytest.mark.slow)]
)
def test_the_frugal_plain_step_is_the_plain_step_bit_for_bit(net, head):
    """Dropout, activations in place, and statistics that the forward pass both changes and reads all repeat."""
    step = new_step(net, "arcface", head=HeadSpec(head))
    check = StepCheck(step, Ranks(CPU), frugal=True)
    torch.testing.assert_close(check._plain, check.trial(), rtol=0, atol=0)


class PeakMemory(TorchDispatchMode):
    """Follows the bytes of the living tensors that were made inside it."""

    def __init__(self):
        super().__init__()
        self.peak, self._bytes, self._known = 0, 0, weakref.WeakSet()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self._known.update(each.untyped_storage() for each in tree_leaves(arguments) if torch.is_tensor(each))
        results = operator(*arguments, **keywords or {})
        for storage in (each.untyped_storage() for each in tree_leaves(results) if torch.is_tensor(each)):
            if storage not in self._known:
                self._known.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return results

    def _add(self, count):
        self._bytes += count
        self.peak = max(self.peak, self._bytes)


@pytest.mark.slow
@pytest.mark.parametrize("net", FUSED)
def test_the_checks_plain_step_takes_less_memory_than_the_fused_one(net):
    """At batch 512, on tensors without data."""
    backbone = untrained(net, 8).backbone.to("meta")
    images = empty_batch(512, 113, torch.device("meta"))[0].bfloat16()

    def peak(forward):
        with PeakMemory() as memory:
            forward(images).sum().backward()
        return memory.peak

    no_launches = SimpleNamespace(launch=lambda *_: None, run_fastest=lambda _, default, each: each[default]())
    with launching.recording(no_launches):
        fused = peak(networks.FusedBackbone(net, backbone))
    backbone.bfloat16().zero_grad()
    assert peak(_Recomputing(backbone, 0)) < fused < peak(backbone)
