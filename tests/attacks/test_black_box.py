"""The attacks that need only scores or labels."""

import numpy as np
import pytest
import torch
from scipy.fft import idctn
from toys import Service, Wrapped, linear

import feint
from feint.attacks import OnePixel
from feint.attacks.frequencies import to_pixels


@pytest.mark.parametrize(("name", "norm"), [("cgba", "l2"), ("boundary", "l2"), ("rays", "linf")])
def test_a_label_attack_learns_nothing_from_scores(name, norm):
    model, images, labels = linear()
    models = model, Service(model, lambda z: z.argmax(1)), Wrapped(model, after=lambda z: z.argmax(1))
    first, *others = (feint.attack(model, images, labels, name, norm=norm, queries=100) for model in models)
    assert first.success.all() and all(torch.allclose(first.adversarial, other.adversarial) for other in others)


def test_too_little_access_is_refused_with_the_attacks_that_fit():
    model, images, labels = linear()
    with pytest.raises(feint.InputError, match=r"pgd needs gradients.*only scores.*square, tremba.*cgba \(l2\)"):
        feint.attack(model, images, labels, "pgd", eps=0.1, access="scores")
    with pytest.raises(feint.InputError, match=r"only labels.*these: hopskipjump, rays, boundary") as refusal:
        feint.attack(Service(model, lambda z: z.argmax(1)), images, labels, "square", eps=0.1)
    assert "ppba" not in str(refusal.value)
    with pytest.raises(feint.InputError, match="linf and l2"):
        feint.audit(model, images, labels, norm="l0", eps=3, access="labels")
    with pytest.raises(feint.InputError, match=r"access.* must be one of"):
        feint.audit(model, images, labels, access="white")


def test_labels_may_be_names_or_any_numbers():
    model, images, labels = linear(classes=4)
    names = ["ant", "bee", "cat", "dog"]
    named = Service(model, lambda z: [names[number] for number in z.argmax(1)])
    result = feint.attack(feint.Classifier(named, class_names=names), images, labels, "cgba", norm="l2", queries=60)
    assert result.success.all() and torch.equal(result.prediction, model(result.adversarial).argmax(1))
    with pytest.raises(feint.InputError, match="class_names"):
        feint.attack(named, images, labels, "cgba", norm="l2")

    rows, sparse = labels == labels.min(), Service(model, lambda z: 700 * z.argmax(1))
    result = feint.attack(sparse, images[rows], None, "cgba", norm="l2", queries=60)
    assert result.success.all() and torch.equal(result.prediction, 700 * model(result.adversarial).argmax(1))


def test_a_missing_start_is_one_images_status_and_other_images_can_give_one():
    """Class 1 is a small ball that no random picture hits."""
    images = torch.stack([torch.full((1, 4, 4), 0.3), torch.linspace(0, 1, 16).view(1, 4, 4)])

    def ball(x):
        return np.linalg.norm((x - images[1].numpy()).reshape(len(x), -1), axis=1) < 0.1

    alone = feint.attack(ball, images[:1], [0], "hopskipjump", norm="l2")
    assert alone.status == ["no-start"] and alone.robust_accuracy == 0 and not alone.success.any()
    given = feint.attack(ball, images[:1], [0], "hopskipjump", norm="l2", starts=images[1:])
    together = feint.attack(ball, images, [0, 1], "hopskipjump", norm="l2")
    targeted = feint.attack(ball, images, [0, 1], "cgba", norm="l2", targets=[1, 0])
    gap = float((images[0] - images[1]).norm())
    assert given.distance.tolist() == pytest.approx([gap - 0.1], rel=0.02)
    assert together.distance.tolist() == pytest.approx([gap - 0.1, 0.1], rel=0.1)
    assert targeted.distance.tolist() == pytest.approx([gap - 0.1, 0.1], rel=0.1)
    short = feint.attack(ball, images, [0, 1], "boundary", norm="l2", queries=20)
    assert short.status == ["no-start", "broken"]


def test_a_spent_budget_still_leaves_examples_to_save(demo_model, fashion):
    result = feint.attack(demo_model, *(part[:6] for part in fashion), "cgba", norm="l2", queries=200, grid=True)
    saved = result.grid_distance.isfinite()
    assert torch.equal(saved, result.has("broken")) and (result.queries + result.checks).max() <= 204
    assert (demo_model(result.pixels / 255).argmax(1) != result.labels)[saved].all()


def test_one_pixel_finds_the_only_pixel_that_matters():
    weight = torch.linspace(0, 1, 100).view(1, 10, 10) ** 4

    def model(x):
        return (x * weight.numpy()).reshape(len(x), -1).max(1) - 0.99

    result = feint.attack(model, torch.zeros(1, 1, 10, 10), [0], OnePixel(), norm="l0", eps=1)
    assert result.adversarial.nonzero().tolist() == [[0, 0, 9, 9]]


def test_low_frequencies_are_scipys_inverse_dct():
    coefficients, images = torch.randn(2, 3, 4, 5, dtype=torch.float64), torch.zeros(2, 3, 9, 12, dtype=torch.float64)
    expected = idctn(coefficients.numpy(), s=(9, 12), axes=(2, 3), norm="ortho")
    assert np.allclose(to_pixels(coefficients, images), expected, atol=1e-6)
