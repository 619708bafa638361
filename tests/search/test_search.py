"""What the search does for every attack: sweeps, seeds, 8-bit examples and the final check."""

import pytest
import torch
from toys import convolutional, distance_to_boundary, linear, size, textbook_bim

import feint
from feint.attacks import BIM


def test_strongest_goes_on_after_the_first_success():
    model, images, labels = linear(classes=2)
    first, strongest = (
        feint.attack(model, images, labels, BIM(), eps=0.1, stop=rule) for rule in ("first", "strongest")
    )
    assert first.success.all() and (first.distance < 0.06).all()
    assert torch.allclose(strongest.adversarial, textbook_bim(model, images, labels, 0.1, 0.025, 10))


def test_a_sweep_never_rises_and_matches_the_closed_form():
    model, images, labels = linear(classes=2, count=60)
    optimum, sweep = distance_to_boundary(model, images, labels, "linf"), [0.006, 0, 0.001, 0.003]
    result = feint.attack(model, images, labels, "fgsm", eps=sweep)
    assert [result.accuracy_at(eps) for eps in sweep] == [(optimum > eps).double().mean().item() for eps in sweep]
    assert result.robust_accuracy == result.accuracy_at(0.006)


def test_the_seed_decides_the_random_start():
    model, images, labels = linear()
    first, again, other = (feint.attack(model, images, labels, "pgd", eps=0.1, seed=s).adversarial for s in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_eps_zero_returns_the_input_bit_for_bit():
    model, images, labels = linear(dtype=torch.float32)
    images[0, 0, 0, 0] = -3e-8
    labels = model(images).argmax(1)
    for result in (feint.attack(model, images, labels, "pgd", eps=0), feint.audit(model, images, labels, eps=0)):
        assert torch.equal(result.adversarial, images) and result.robust_accuracy == 1


def test_images_that_are_already_wrong_are_left_alone():
    model, images, labels = linear()
    for count in (1, 8):
        result = feint.audit(model, images[:count], (labels[:count] + 1) % 3, eps=0.1)
        assert set(result.status) == {"misclassified"} and result.success.all() and not result.distance.any()
        assert torch.equal(result.adversarial, images[:count])


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.03), ("l2", 0.5), ("l2", None), ("linf", None)])
def test_grid_examples_are_8_bit_adversarial_and_within_the_bound(demo_model, fashion, norm, eps):
    images, labels = fashion[0][:30], fashion[1][:30]
    result = feint.attack(demo_model, images, labels, "pgd" if eps else "deepfool", norm=norm, eps=eps, grid=True)
    saved, rounded = result.grid_distance.isfinite(), result.pixels / 255
    assert saved.sum() >= (0.8 if eps else 1) * result.has("broken").sum() > 5
    assert (demo_model(rounded).argmax(1) != labels)[saved].all()
    assert (size(rounded - images, norm)[saved] <= (eps or torch.inf) + 1e-6).all()


def test_a_stale_tensor_is_caught_when_rows_leave():
    class Careless(feint.Attack):
        def search(self, run):
            x = run.images
            run.retire(torch.arange(len(run)) > 0)
            for _ in run.steps(1):
                run.scores(x)

    with pytest.raises(ValueError, match="keep it in `state`"):
        feint.attack(*convolutional(), Careless(), eps=0.1)


def test_a_point_outside_the_threat_is_never_a_success():
    class Cheat(feint.Attack):
        def search(self, run):
            run.scores((run.images + 0.3 * run.gradient(run.images).sign()).clamp(0, 1))

    assert not feint.attack(*linear(), Cheat(), eps=1e-6).success.any()


@pytest.mark.parametrize("name", ["deepfool", "superdeepfool", "lbfgs", "cw", "fmn"])
def test_examples_on_the_boundary_hold_at_any_batch_size(demo_model, fashion, name):
    images, labels = fashion[0][:16], fashion[1][:16]
    result = feint.attack(demo_model, images, labels, name, norm="l2")
    assert result.success.all()
    for batch_size in (1, 3, 16):
        assert (torch.cat([demo_model(x) for x in result.adversarial.split(batch_size)]).argmax(1) != labels).all()
    nearer = images + 0.99 * (result.adversarial - images)
    assert (demo_model(nearer).argmax(1) == labels)[result.has("broken")].all()


@pytest.mark.parametrize(("name", "norm"), [("fmn", "l1"), ("fmn", "l0"), ("sigma-zero", "l0"), ("jsma", "l0")])
def test_sparse_examples_all_survive_8_bits(demo_model, fashion, name, norm):
    result = feint.attack(demo_model, fashion[0][:16], fashion[1][:16], name, norm=norm, grid=True)
    assert (demo_model(result.pixels / 255).argmax(1) != fashion[1][:16]).all()


def test_a_success_that_rounding_left_just_outside_the_bound_is_pulled_in():
    class Sloppy(feint.Attack):
        def search(self, run):
            run.scores(run.images + 1.0004 * run.eps * run.gradient(run.images).sign())

    result = feint.attack(*linear(), Sloppy(), eps=0.1)
    assert result.success.all() and (result.distance <= 0.1).all()
