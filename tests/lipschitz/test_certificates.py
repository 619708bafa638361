import json
import math
from pathlib import Path

import pytest
import torch
from deel import torchlip
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest, norm
from torch import nn
from toys import Counting, Wrapped, distance_to_boundary, linear

import feint
from feint.lipschitz import losses
from feint.lipschitz.bounds import bound
from feint.lipschitz.smoothing import Smoothing
from feint.models.networks import LengthPool, MaxMin
from feint.training import HKR, AutoHKR, Noise
from feint.training.state import TrainState


def slope_of(layer, shape):
    return bound(feint.Classifier(nn.Sequential(layer).double().eval()), torch.zeros(1, *shape).double()).slope


def steepest(layer, x):
    return float(torch.linalg.matrix_norm(torch.autograd.functional.jacobian(layer, x).reshape(-1, x.numel()), 2))


@pytest.mark.parametrize("classes", [1, 2, 5])
def test_a_linear_models_radius_is_its_distance_to_the_boundary(classes):
    model, images, labels = linear(classes=classes)
    if classes == 1:
        expected, labels = (model(images).abs() / model[1].weight.norm())[:, 0], (model(images) > 0)[:, 0]
    else:
        expected = distance_to_boundary(model, images, labels, "l2")
    squashed = nn.Sequential(model, nn.Sigmoid() if classes == 1 else nn.Softmax(1))
    for version in (model, squashed):
        radius = feint.certify(version, images, labels).radius
        assert (radius <= expected).all() and torch.allclose(radius, expected, rtol=1e-5)
    assert not feint.certify(model, images, labels.long() == 0).radius.any()


def test_normalisation_and_tampering_shrink_the_radius_to_match():
    layers = [nn.Flatten(), nn.Linear(16, 8, bias=False), MaxMin(), nn.Linear(8, 3, bias=False)]
    model, images = nn.Sequential(*layers).double(), torch.rand(5, 1, 4, 4).double()
    plain = feint.certify(model, images)
    assert feint.certify(feint.Classifier(model, mean=[0.0], std=[0.25]), images).slope == pytest.approx(
        4 * plain.slope
    )
    with torch.no_grad():
        model[1].weight *= 10
    assert feint.certify(model, images).slope == pytest.approx(10 * plain.slope)
    assert torch.allclose(feint.certify(model, images).radius, plain.radius)  # the logits grew as much as the slope


@given(st.integers(1, 4), st.integers(1, 3), st.integers(0, 2), st.sampled_from([1, 2]), st.booleans())
def test_a_convolutions_bound_is_above_its_matrixs_norm(kernel, stride, padding, groups, circular):
    torch.manual_seed(kernel + 10 * stride + 100 * padding)
    circular = circular and stride == 1 and 2 * padding < kernel
    mode, x = "circular" if circular else "zeros", torch.rand(1, 2, 7, 6).double()
    layer = nn.Conv2d(2, 4, (kernel, kernel + 1), (stride, 1), padding, groups=groups, padding_mode=mode).double()
    true, slope = steepest(layer, x), slope_of(layer, x.shape[1:])
    assert true <= slope <= 1.5 * true


@pytest.mark.parametrize(
    "layer",
    [
        nn.AvgPool2d(2),
        nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        nn.AvgPool2d(4, ceil_mode=True),
        nn.MaxPool2d(3, 1),
        nn.AdaptiveAvgPool2d(1),
        nn.LPPool2d(2, 2),
        nn.LeakyReLU(3),
        nn.SiLU(),
        nn.GELU(),
        MaxMin(),
        LengthPool(),
        torchlip.GroupSort2(k_coef_lip=2),
        torchlip.ScaledAvgPool2d(2),
        torchlip.ScaledL2NormPool2d(2),
    ],
    ids=str,
)
def test_no_layer_is_steeper_than_its_bound(layer):
    for x in 2 * torch.randn(5, 1, 2, 9, 9).double():
        assert steepest(layer, x) <= slope_of(layer, x.shape[1:])


@given(st.integers(0, 10**6), st.sampled_from([1, 0.1, 10]), st.sampled_from(["deepfool", "fmn"]))
def test_no_attack_succeeds_inside_a_radius(seed, tampering, attack):
    torch.manual_seed(seed)
    trunk = [
        [torchlip.SpectralConv2d(2, 4, 3, padding=1), torchlip.GroupSort2(), torchlip.ScaledL2NormPool2d(2)],
        [nn.Conv2d(2, 4, 4, 2, 1), nn.BatchNorm2d(4), MaxMin()],
        [nn.Conv2d(2, 4, 1), nn.ReLU(), nn.MaxPool2d(2)],
    ][seed % 3]
    head = [nn.Flatten(), torchlip.SpectralLinear(36, 8), MaxMin(), nn.Linear(8, 3, bias=False)]
    network, images = nn.Sequential(*trunk, *head), torch.rand(3, 2, 6, 6)
    network(images)
    with torch.no_grad():
        list(network.parameters())[seed % 4].mul_(tampering)
    model = feint.Classifier(network, mean=[0.5, 0.4], std=[0.3, 0.9])
    radius = feint.certify(model, images).radius
    assert (radius > 0).any() and (feint.attack(model, images, None, attack, norm="l2").distance > radius).all()


def test_what_cannot_be_bounded_is_refused_by_name():
    model, images, labels = linear()

    class Sharp(nn.ReLU):
        def forward(self, x):
            return 100 * x

    for version, name in ((nn.Sequential(Sharp(), model), "Sharp"), (Wrapped(model), "Wrapped")):
        with pytest.raises(feint.InputError, match=f"{name} is not a layer.*sigma"):
            feint.certify(version, images, labels)
    with pytest.raises(feint.InputError, match="reflect padding"):
        feint.certify(nn.Sequential(nn.Conv2d(3, 3, 3, 1, 1, padding_mode="reflect").double(), model), images, labels)
    model[0].register_forward_hook(lambda module, inputs, output: 100 * output)
    with pytest.raises(feint.InputError, match="hook"):
        feint.certify(model, images, labels)


def test_smoothing_a_linear_model_gives_nearly_its_true_radius():
    model, images, labels = linear(classes=2, count=30)
    true = distance_to_boundary(model, images, labels, "l2")
    found = feint.certify(Wrapped(model), images, labels, sigma=0.03, samples=4000)
    assert (found.radius <= true).all() and (found.radius > true.clamp(max=0.06) - 0.015).all()
    assert found.smoothing.confidence == 0.999 and (found.prediction[found.radius == 0] == -1).all()
    alone = feint.certify(Wrapped(model), images[:1], labels[:1], sigma=0.03, samples=4000)
    assert alone.radius == found.radius[0]


def test_smoothing_spends_no_samples_on_a_wrong_class():
    model, images, labels = linear(classes=2, count=30)
    wrong, counted = torch.arange(30) % 3 == 0, Counting(model)
    right = feint.certify(counted, images, labels, sigma=0.03)
    spent = counted.forwards
    mixed = feint.certify(counted, images, labels ^ wrong, sigma=0.03)
    clear = right.radius > 0.02
    assert torch.equal(mixed.radius, right.radius * ~wrong) and (clear & wrong).any()
    assert torch.equal(mixed.prediction[clear], labels[clear])
    assert 2 * spent - counted.forwards == pytest.approx(10 * 1000, rel=0.11)


@pytest.mark.parametrize("votes", [(100, 0, 0), (66, 34, 0), (68, 32, 0), (50, 25, 25), (56, 22, 22), (34, 33, 33)])
def test_a_wrong_class_is_reported_only_if_it_leads_clearly(votes):
    answers = torch.tensor([7, -1, 2]).repeat_interleave(torch.tensor(votes))[None]
    expected = binomtest(votes[0], votes[0] + votes[1]).pvalue <= 0.001
    assert Smoothing(0.5).is_significant(answers, torch.tensor([7])).item() == expected


def test_the_smoothed_radius_is_from_clopper_and_pearsons_bound():
    low = binomtest(950, 1000, alternative="greater").proportion_ci(0.999).low
    radii = Smoothing(0.5).radius(torch.tensor([950, 1000, 510, 0]))
    assert radii.tolist() == pytest.approx([0.5 * norm.ppf(low), 0.5 * norm.ppf(0.001**0.001), 0, 0], rel=1e-5)


def test_the_losses_are_torchlips():
    logits, labels = torch.randn(60, 4), torch.arange(60) % 4
    hot, margin = nn.functional.one_hot(labels).float(), torch.full((60,), 0.3)

    def total(terms, weight=9):
        return float((terms[0] + weight * terms[1]).mean() / (1 + weight))

    theirs = torchlip.HKRLoss(0.9, 0.6)(logits[:, :1], hot[:, :1])
    assert total(losses.binary(logits[:, 0], labels == 0, margin)) == pytest.approx(float(theirs), abs=1e-5)
    theirs = torchlip.HKRMulticlassLoss(0.9, 0.6)(logits, hot)
    assert total(losses.one_versus_all(logits, labels, margin)) == pytest.approx(float(theirs), abs=1e-5)
    transport, hinge = losses.softmax(torch.tensor([[1.0, 0.5, 0.5, -9.0]]), torch.tensor([0]), torch.tensor([2.0]), 10)
    assert (float(transport), float(hinge)) == pytest.approx((-0.5, 1 + 2.5))


@pytest.mark.parametrize("alpha", [0.1, 0.3])
def test_a_share_alpha_ends_inside_the_learnt_margin(alpha, monkeypatch):
    labels = torch.arange(2000) % 2
    images = (0.3 + 0.4 * labels.view(-1, 1, 1, 1) + 0.1 * torch.randn(2000, 1, 1, 2)).clamp(0, 1)
    courses, begin = [], TrainState.__post_init__
    monkeypatch.setattr(TrainState, "__post_init__", lambda course: (courses.append(course), begin(course)))
    trained = feint.train("new:lipschitz-mlp", images, labels, AutoHKR(alpha=alpha), epochs=6, batch=100, holdout=0.01)
    signed = trained.model(images).diff()[:, 0] / 2 * (2 * labels - 1)
    assert float((signed < courses[0].memory["margins"]).float().mean()) == pytest.approx(alpha, abs=0.04)


@pytest.mark.parametrize(("name", "form"), [("cnn", "softmax"), ("mlp", "one-versus-all")])
def test_a_trained_network_is_plain_and_one_lipschitz(fashion, tmp_path, name, form):
    method = HKR(form=form)
    trained = feint.train(
        f"new:lipschitz-{name}", *fashion, method, norm="l2", eps=0.1, epochs=3, batch=32, out=tmp_path
    )
    model = feint.load_model(tmp_path, device="cpu")
    assert not any("deel" in type(layer).__module__ for layer in trained.model.modules())
    assert feint.certify(model, *fashion).slope == pytest.approx(1, abs=0.01)
    assert torch.allclose(model.model[-1].weight.norm(dim=1), torch.ones(10), atol=1e-4)
    assert 0.4 < trained.after.certified_accuracy <= trained.after.robust_accuracy
    with pytest.raises(feint.InputError, match="constrained"):
        feint.train("new:cnn", *fashion, method)


def test_noise_training_helps_the_smoothed_model(demo_model, fashion):
    tuned = feint.train(demo_model, *fashion, Noise(sigma=0.3), epochs=4, batch=32, rate=2e-3, holdout=0.01).model
    images, labels = (part[:30] for part in fashion)
    before, after = (feint.certify(model, images, labels, sigma=0.3, samples=100) for model in (demo_model, tuned))
    assert after.accuracy_at(0.2) > before.accuracy_at(0.2) + 0.2


@pytest.mark.parametrize(("norm", "eps"), [("l2", 0.5), ("linf", 0.01), ("l1", 0.5)])
def test_the_audit_skips_what_is_proven_and_gives_the_bracket(fashion, norm, eps):
    model, (images, labels) = feint.load_model("demo:lipschitz"), (part[:60] for part in fashion)
    audit, searched = (feint.audit(m, images, labels, norm=norm, eps=eps) for m in (model, Wrapped(model)))
    proven = audit.radius > eps
    assert 0.2 < audit.certified_accuracy <= audit.robust_accuracy == searched.robust_accuracy
    assert 0 < audit.queries[proven].count_nonzero() < 0.2 * proven.sum()  # a sample is attacked all the same
    assert not searched.success[proven].any() and not searched.radius.any()


def test_a_linear_models_counterfactual_is_its_nearest_point():
    model, images, labels = linear(classes=2)
    found = feint.counterfactuals(model, images)
    assert torch.equal(model(found.flipped).argmax(1), 1 - labels) and torch.equal(found.targets, 1 - labels)
    distances = (found.flipped - images).flatten(1).norm(dim=1)
    assert torch.allclose(distances, distance_to_boundary(model, images, labels, "l2"), rtol=2e-3)
    with torch.no_grad():  # with a lead whose gradient has length 1, the first flip is at t = 1
        scale = math.sqrt(2) / model[1].weight.diff(dim=0).norm()
        model[1].weight *= scale
        model[1].bias *= scale
    assert feint.counterfactuals(model, images).flip.tolist() == pytest.approx([1] * len(images), abs=2e-3)
    assert not feint.counterfactuals(model, images, labels).flip.any()


def test_the_commands(cli):
    words = "demo:lipschitz", "demo:fashion", "--limit", 40
    status, printed = cli("certify", *words, "--eps", "36/255,0.5", "--out", "proof")
    stored = json.loads(Path("proof/result.json").read_text())
    assert status == 0 and "proven right" in printed and stored["accuracies"][0][1] >= stored["certified_accuracy"] > 0
    assert cli("certify", *words, "--fail-under", "100%")[0] == 1
    assert "smoothed model" in cli("certify", *words, "--sigma", 0.25, "--samples", 50)[1]
    assert "is proven" in cli("audit", *words, "--norm", "l2", "--eps", "0.25,0.5", "--out", "audit")[1]
    assert json.loads(Path("audit/result.json").read_text())["curve"][-1]["certified"] == stored["certified_accuracy"]
    assert cli("explain", *words, "--counterfactual", "--target", "Coat", "--out", "why")[0] == 0
    assert (
        "and not Coat?" in Path("why/report.html").read_text() and len(list(Path("why/counterfactuals").iterdir())) > 5
    )
