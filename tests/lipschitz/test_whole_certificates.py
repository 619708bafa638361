"""Certificates of whole models, with their preprocessing and the handling of their output."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from toys import linear

import feint
from feint.lipschitz import bounds

BODIES = [
    lambda c: [nn.Flatten(), nn.Linear(16 * c, 6)],
    lambda c: [nn.Conv2d(c, 2, 3, 2, 1), nn.Tanh(), nn.Flatten(), nn.Linear(8, 6), nn.ReLU()],
    lambda c: [nn.Conv2d(c, 6, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()],
]
ENDINGS = {
    1: [
        lambda: [],
        lambda: [nn.Sigmoid()],
        lambda: [nn.Sigmoid(), nn.Flatten(0)],
        lambda: [nn.Flatten(0), nn.Sigmoid(), nn.Identity()],
        lambda: [nn.Sigmoid(), nn.ReLU()],
        lambda: [nn.Tanh()],
    ],
    4: [
        lambda: [],
        lambda: [nn.Softmax(1), nn.Dropout()],
        lambda: [nn.Unflatten(1, (4, 1, 1)), nn.LogSoftmax(1), nn.Flatten()],
        lambda: [nn.Sigmoid()],
        lambda: [nn.Tanh()],
    ],
}
PREPROCESSING = [(1, None), (1, [0.25, 0.25, 0.25]), (1, [0.1, 0.5, 0.9]), (3, [0.3]), (3, [0.2, 0.4, 0.8])]


def answers(model, x):
    scores = model(x).reshape(len(x), -1)
    if scores.shape[1] > 1:
        return scores.argmax(1)
    return (scores[:, 0] > 0.5 * any(type(layer) is nn.Sigmoid for layer in model.model)).long()


@settings(max_examples=80)
@given(
    st.sampled_from(PREPROCESSING),
    st.sampled_from(BODIES),
    st.sampled_from([(classes, ending) for classes in ENDINGS for ending in ENDINGS[classes]]),
    st.sampled_from([1e-6, 1.0, 1.0, 60.0]),
    st.integers(0, 1000),
)
def test_no_example_lies_inside_a_radius(preprocessing, body, ending, gain, seed):
    torch.manual_seed(seed)
    (channels, std), (classes, ending) = preprocessing, ending
    trunk, head = body(max(channels, len(std or ()))), nn.Linear(6, classes, bias=False)
    head.weight.data *= gain
    statistics = {"mean": [0.5] * len(std), "std": std} if std else {}
    model = feint.Classifier(nn.Sequential(*trunk, head, *ending()), **statistics).eval()
    logits = feint.Classifier(nn.Sequential(*trunk, head), **statistics)
    images = 0.3 + 0.4 * torch.rand(6, channels, 4, 4)

    proof = feint.certify(model, images)
    proven = proof.radius > 0
    assert torch.equal(proof.prediction, answers(model, images))
    # The exact Jacobian gives the steepest way towards each class, and a slope that the bound must not be below.
    jacobian = torch.autograd.functional.jacobian(lambda x: logits(x).sum(0), images).transpose(0, 1).flatten(2)
    slopes = (
        torch.cat([jacobian, -jacobian], 1)
        if classes == 1
        else (jacobian[:, None] - jacobian[:, :, None]).flatten(1, 2)
    )
    for direction in nn.functional.normalize(torch.cat([slopes, jacobian], 1), dim=2, eps=1e-30).unbind(1):
        edge = images + (proof.radius.clamp(max=100)[:, None] * direction).view_as(images)
        assert torch.equal(answers(model, edge)[proven], proof.prediction[proven])
    features = feint.Classifier(nn.Sequential(*trunk), **statistics)
    steepest = torch.linalg.matrix_norm(torch.autograd.functional.jacobian(features, images[:1]).view(6, -1), 2)
    assert feint.certify(logits, images).slope >= steepest * (1 - 1e-5)
    found = feint.attack(model, images, None, "deepfool", norm="l2")
    assert (found.distance > proof.radius)[proven].all()


def test_a_sigmoid_and_a_reshape_leave_the_radius_as_it_is():
    model, images, _ = linear(classes=1)
    squashed = nn.Sequential(*model, nn.Sigmoid(), nn.Flatten(0))
    exact = (model(images).abs() / model[1].weight.norm())[:, 0]
    assert torch.allclose(feint.certify(squashed, images).radius, exact, rtol=1e-5)
    assert torch.equal(
        feint.audit(squashed, images, norm="l2", eps=float(exact.quantile(0.5))).success, exact < exact.quantile(0.5)
    )


def test_three_statistics_for_a_grey_image_shrink_the_radius_by_the_root_of_3():
    layer, images = nn.Conv2d(3, 3, 1, bias=False).double(), torch.rand(4, 1, 2, 2).double()
    network = nn.Sequential(layer, nn.Flatten(), nn.Linear(12, 2).double())
    model = feint.Classifier(network, mean=[0.5] * 3, std=[0.25] * 3)
    grey, colour = (feint.certify(model, x).radius for x in (images, images.expand(-1, 3, -1, -1)))
    assert torch.allclose(grey * 3**0.5, colour)


def test_half_precision_is_refused():
    model, images, _ = linear()
    with pytest.raises(feint.InputError, match=r"model\.float\(\)"):
        feint.certify(model.bfloat16(), images.float())


def test_the_audit_catches_a_false_certificate(cli, monkeypatch):
    words = "audit", "demo:lipschitz", "demo:fashion", "--limit", 60, "--norm", "l2", "--effort", "quick", "--eps"
    assert cli(*words, 0.3, "--out", "true")[0] == 0
    assert json.loads(Path("true/result.json").read_text())["curve"][-1]["certified"] > 0.5
    true_bound = bounds.bound

    def too_small(*arguments, **options):
        return replace(found := true_bound(*arguments, **options), slope=found.slope / 100)

    monkeypatch.setattr("feint.auditing.proofs.bound", too_small)
    status, printed = cli(*words, 2, "--out", "false")
    assert status == 3 and "Trust no certificate" in printed and not Path("false/result.json").exists()


def changed(layer, **attributes):
    vars(layer).update(attributes)
    return layer


@pytest.mark.parametrize(
    ("odd", "usual"),
    [
        (lambda: nn.MaxPool2d((3,), (1,)), lambda: nn.MaxPool2d(3, 1)),
        (lambda: nn.AvgPool2d([2], divisor_override=1), lambda: nn.AvgPool2d(2, divisor_override=1)),
        (lambda: nn.Conv2d(1, 2, 3, (2,), (1,)), lambda: nn.Conv2d(1, 2, 3, 2, 1)),
        (lambda: changed(nn.Conv2d(1, 2, 3, 2), stride=1, padding=2), lambda: nn.Conv2d(1, 2, 3, 1, 2)),
    ],
    ids=["max pool", "average pool", "convolution", "set later"],
)
def test_sizes_are_read_as_torch_reads_them(odd, usual):
    slopes = []
    for make in (odd, usual):
        torch.manual_seed(0)
        slopes.append(bounds.bound(feint.Classifier(nn.Sequential(make(), nn.Flatten())), torch.rand(1, 1, 4, 4)).slope)
    assert slopes[0] == slopes[1]


def test_a_hook_on_all_modules_leaves_no_certificate():
    hook = nn.modules.module.register_module_forward_hook(lambda module, inputs, output: 2 * output)
    with hook, pytest.raises(feint.InputError, match="a hook"):
        feint.certify(nn.Sequential(nn.Flatten(), nn.Linear(4, 2)), torch.rand(2, 1, 2, 2))
