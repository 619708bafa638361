"""Verdicts come from what the user's model returns, whatever stands before or after the network."""

import copy
import random
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.utils.checkpoint import checkpoint
from torchvision.models import DenseNet
from toys import Wrapped, linear

import feint
from feint.engine.evaluator import Evaluator
from feint.engine.isolation import isolated

pytestmark = pytest.mark.filterwarnings("ignore:.*(quantiz|reduce_range|requires_grad=True|torch.jit)")
EPS = 8 / 255
PRIOR = torch.linspace(0.2, 2, 10)


@pytest.fixture(scope="module")
def plain(fashion):
    model, images, labels = feint.load_model("demo:standard", device="cpu").model, fashion[0][:24], fashion[1][:24]
    return model, images, labels, quick_audit(model, images, labels)


def quick_audit(model, images, labels=None, **options):
    return feint.audit(model, images, labels, **{"eps": EPS, "effort": "quick"} | options)


def codes(result):
    return {finding.code for finding in result.warnings}


@torch.no_grad()
def assert_true_to(model, images, result):
    """Each image goes alone through a fresh copy."""
    for points, claimed in ((images, result.clean_prediction), (result.adversarial, result.prediction)):
        assert torch.equal(torch.cat([copy.deepcopy(model)(x) for x in points.split(1)]).argmax(1), claimed)
    assert torch.equal(result.prediction != result.labels, result.success) and result.has("broken").any()


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize(
    "step",
    [lambda x: x.clamp(0, 1), torch.abs, lambda x: x.sqrt() ** 2, lambda x: 1 - (1 - x).abs(), nn.Hardtanh(0, 1)],
    ids=["clamp", "abs", "root", "abs at white", "hardtanh"],
)
def test_a_step_without_slope_at_black_or_white_changes_nothing(plain, step, norm):
    model, images, labels, _ = plain
    options = {"norm": norm, "eps": {"linf": EPS, "l2": 0.5}[norm]}
    bare, stepped = (feint.attack(m, images, labels, "bim", **options) for m in (model, Wrapped(model, before=step)))
    assert (bare.success != stepped.success).sum() <= 1 < bare.has("broken").sum() and not stepped.warnings


def test_a_dead_zone_near_black_is_bridged():
    model, _, _ = linear(classes=2, shape=(1, 6, 6), count=1)
    with torch.no_grad():
        model[1].bias.copy_(torch.tensor([1.0, 0]))
    dark, deaf = torch.zeros(1, 1, 6, 6).double(), Wrapped(model, before=lambda x: (x - 0.05).relu())
    dark[..., 0, 0] = 0.06
    enough = 0.05 + 1.2 / float((model[1].weight[1] - model[1].weight[0]).relu().sum().detach())
    result = feint.attack(deaf, dark, None, "bim", eps=enough)
    assert result.success.all() and "blocked-gradient" in codes(result)


def without_shirts(logits):
    shares = logits.softmax(1)
    shares[:, 6] = 0
    return shares


@pytest.mark.parametrize(
    ("after", "equivalent"),
    [
        (without_shirts, lambda z: z.index_fill(1, torch.tensor(6), -torch.inf)),
        (lambda z: z.softmax(1).mul_(PRIOR), lambda z: z + PRIOR.log()),
        (lambda z: (20 * z).softmax(1) * PRIOR, lambda z: 20 * z + PRIOR.log()),
        (lambda z: z.log_softmax(1).add_(PRIOR), lambda z: z + PRIOR),
        (lambda z: (z + 14).sigmoid(), lambda z: z),
    ],
    ids=["masked", "prior", "sharp prior", "log prior", "saturated sigmoids"],
)
def test_steps_after_the_softmax_count(plain, after, equivalent):
    model, images, labels, _ = plain
    result, expected = (quick_audit(Wrapped(model, after=step), images, labels) for step in (after, equivalent))
    assert_true_to(Wrapped(model, after=after), images, result)
    assert result.standing().sum() <= expected.standing().sum() + 1


def test_a_softmax_over_the_batch_is_refused(plain):
    with pytest.raises(feint.InputError, match="rest of the batch"):
        quick_audit(Wrapped(plain[0], after=lambda z: z.softmax(0)), *plain[1:3])


def without_statistics(model):
    model[1].track_running_stats, model[1].running_mean, model[1].running_var = False, None, None
    return model


@pytest.mark.parametrize(
    "altered",
    [
        without_statistics,
        lambda model: Wrapped(model, before=lambda x: x + 0.2 * (0.3 - x.mean())),
        lambda model: Wrapped(model, after=lambda z: z + 0.3 * (z.cumsum(0) - z)),
    ],
    ids=["batch norm", "centring", "earlier images"],
)
def test_a_model_that_looks_at_its_batch_is_judged_an_image_at_a_time(demo_model, fashion, altered):
    model, images = altered(demo_model), fashion[0][:6]
    result = feint.attack(model, images, None, "bim", eps=EPS)
    assert_true_to(model, images, result)
    assert "batch-dependent" in codes(result)


def quantised(model, images, prepare, settings):
    model = nn.Sequential(quantization.QuantStub(), *model, quantization.DeQuantStub())
    model.qconfig = settings(torch.backends.quantized.engine)
    (model := prepare(model.train(prepare is quantization.prepare_qat)).eval())(images)
    return model


def test_a_models_state_is_the_same_for_every_pass_and_afterwards(demo_model, fashion):
    images = fashion[0][:3]
    model = quantised(demo_model, fashion[0][:20], quantization.prepare_qat, quantization.get_default_qat_qconfig)
    before = copy.deepcopy(model.state_dict())
    result = feint.attack(model, images, None, "fgsm", eps=0.1)
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert "stateful-model" in codes(result) and "noisy-model" not in codes(result)
    assert_true_to(model, images, result)


def test_a_model_that_learns_while_it_answers_is_refused():
    model, images, _ = linear()
    with pytest.raises(feint.InputError, match="changes its own weights"):
        quick_audit(Wrapped(model, after=lambda z: z + 0 * model[1].bias.mul_(0.9)), images)


def test_a_static_int8_model_is_audited_and_not_vouched_for(demo_model, fashion):
    model = quantization.convert(
        quantised(demo_model, fashion[0][:20], quantization.prepare, quantization.get_default_qconfig)
    )
    result = quick_audit(model, fashion[0][:4], fashion[1][:4], eps=[0.001, 0.002], queries=150)
    assert result.clean_accuracy == 1 and not result.conclusive and "no-gradient" in codes(result)
    assert_true_to(model, fashion[0][:2], quick_audit(model, fashion[0][:2], eps=0.3))


def test_a_frozen_script_is_audited_like_its_source(plain):
    model, images, labels, expected = plain
    result = quick_audit(torch.jit.freeze(torch.jit.script(nn.Sequential(*model).eval())), images, labels)
    assert abs(result.success.sum() - expected.success.sum()) <= 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing(plain, reentrant):
    model, images, labels, expected = plain
    wrapped = Wrapped(model)
    wrapped.forward = lambda x: checkpoint(model, x, use_reentrant=reentrant)
    assert torch.equal(quick_audit(wrapped, images, labels).adversarial, expected.adversarial)
    for method in ("gradcam", "guided-backprop"):
        assert torch.allclose(*(feint.explain(m, images[:2], method) for m in (model, wrapped)))


def search_gradient(model, x):
    with isolated(classifier := feint.Classifier(model), 0):
        return Evaluator(classifier, x).gradients(x, lambda z, _: z[:, 0], None, False)[2]


def true_gradient(model, x):
    return torch.autograd.grad(model(x := x.clone().requires_grad_())[:, 0].sum(), x)[0]


def test_a_memory_efficient_densenet_has_its_true_gradient():
    model, x = DenseNet(4, (2,), 8, num_classes=3, memory_efficient=True), torch.rand(4, 3, 16, 16)
    for _ in range(20):
        model(x)
    assert torch.allclose(search_gradient(model.eval(), x), true_gradient(model, x), atol=1e-5)


class OwnBackward(torch.autograd.Function):
    """It works out its gradient from the weights, which the fast path has replaced in the forward pass."""

    @staticmethod
    def forward(ctx, x, convolution):
        ctx.convolution = convolution
        return convolution(x)

    @staticmethod
    def backward(ctx, gradient):
        return nn.functional.conv_transpose2d(gradient, ctx.convolution.weight), None


def test_the_fast_path_is_given_up_where_its_gradient_is_wrong():
    convolution, norm, head = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Sequential(nn.Flatten(), nn.Linear(16, 3))
    norm.weight.data = torch.tensor([-3.0, 0.1, 2, 1])
    model = Wrapped(nn.Sequential(norm, head), before=lambda x: OwnBackward.apply(x, convolution)).eval()
    model.convolution, x = convolution, torch.rand(2, 3, 4, 4)
    assert torch.allclose(search_gradient(model, x), true_gradient(model, x), atol=1e-5)


@pytest.mark.parametrize(
    "coin",
    [
        lambda: random.random() < 0.1,
        lambda: np.random.rand() < 0.1,
        lambda generator=np.random.default_rng(0): generator.random() < 0.5,  # noqa: B008
        lambda generator=torch.Generator().manual_seed(0): torch.rand((), generator=generator) < 0.5,  # noqa: B008
    ],
    ids=["python", "numpy", "own numpy generator", "own torch generator"],
)
def test_a_random_flip_is_always_noticed(coin):
    model, images, labels = linear(count=2)
    flipping, state = Wrapped(model, before=lambda x: x.flip(3) if coin() else x), random.getstate()
    for seed in range(12):
        assert "noisy-model" in codes(feint.audit(flipping, images, labels, eps=0, seed=seed))
    assert random.getstate() == state


@pytest.mark.parametrize("as_function", [False, True])
def test_a_model_that_exits_raises(as_function):
    model, images, labels = linear()
    calls = iter(range(40))

    def exiting(x):
        return model(torch.as_tensor(x)).detach() if next(calls, None) is not None else sys.exit()

    with pytest.raises(feint.InputError, match=r"sys\.exit"):
        quick_audit(exiting if as_function else Wrapped(nn.Identity(), after=exiting), images, labels, eps=1e-5)


def test_an_image_too_large_to_search_is_refused_before_any_pass():
    with pytest.raises(feint.InputError, match=r"4000 x 3000.*--size"):
        quick_audit(Wrapped(nn.Identity(), before=pytest.fail), torch.zeros(1, 1, 3000, 4000))


def centred(scores):
    return scores - 0.8 * scores.mean(0)


@pytest.mark.parametrize(
    ("after", "code"), [(centred, "batch-dependent"), (lambda z: z[:, :5], "no-labels")], ids=["batch", "fewer classes"]
)
def test_a_hook_on_the_classifier_is_part_of_the_model(plain, after, code):
    model, images = feint.Classifier(plain[0]), plain[1][:8]
    model.register_forward_hook(lambda module, inputs, scores: after(scores))
    result = feint.attack(model, images, None, "bim", eps=EPS)
    assert code in codes(result)
    assert_true_to(model, images, result)


@pytest.mark.parametrize("traced", [False, True])
def test_scaling_by_the_maximum_of_the_batch_is_noticed_where_the_first_images_share_it(plain, traced):
    model = Wrapped(plain[0], before=lambda x: x / x.max()).eval()
    model = torch.jit.trace(model, plain[1][:2], check_trace=False) if traced else model
    assert Evaluator(feint.Classifier(model), plain[1]).info.per_image


@pytest.mark.parametrize("mixes", [False, True])
@pytest.mark.parametrize("private", [False, True])
def test_batch_dependence_is_told_from_noise(plain, private, mixes):
    generator = torch.Generator().manual_seed(1) if private else None
    model = Wrapped(
        plain[0],
        before=lambda x: x + 0.02 * torch.randn(x.shape, generator=generator),
        after=centred if mixes else torch.clone,
    )
    info = Evaluator(feint.Classifier(model), plain[1]).info
    assert info.noisy and info.per_image == mixes


class Adapting(nn.Module):
    def __init__(self, model, kind):
        super().__init__()
        self.model, self.kind = model, kind
        if kind == "buffer":
            self.register_buffer("mean", torch.zeros(10), persistent=False)
        else:
            self.mean = torch.zeros(10)

    def forward(self, x):
        scores = self.model(x) - self.mean * (self.kind != "unused")
        if self.kind == "in place":
            self.mean += 0.1 * scores.detach().mean(0)
        else:
            self.mean = self.mean + 0.1 * scores.detach().mean(0)
        return scores


@pytest.mark.parametrize("kind", ["attribute", "in place", "buffer", "unused"])
def test_state_outside_the_state_dict_is_the_same_for_every_pass(plain, kind):
    model, images, labels = Adapting(plain[0], kind), plain[1][:8], plain[2][:8]
    result = quick_audit(model, images, labels)
    assert torch.equal(result.success, plain[3].success[:8])
    assert (codes(result), model.mean.any()) == ((set(), True) if kind == "unused" else ({"stateful-model"}, False))
