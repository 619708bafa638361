"""Known answers for single attacks, and the arguments of `feint.attack`."""

import numpy as np
import pytest
import torch
from toys import Wrapped, convolutional, distance_to_boundary, linear, size

import feint
from feint.attacks import BIM, PGD, DeepFool
from feint.attacks.gradient.apgd import checkpoints


def textbook_bim(model, images, labels, eps, step, steps, sign=1):
    x = images.clone()
    for _ in range(steps):
        (gradient,) = torch.autograd.grad(torch.nn.functional.cross_entropy(model(x.requires_grad_()), labels), x)
        x = (x.detach() + sign * step * gradient.sign()).clamp(images - eps, images + eps).clamp(0, 1)
    return x


def test_fgsm_is_the_textbook_step(demo_model, fashion):
    model, images, labels = demo_model.double(), fashion[0][:20].double(), fashion[1][:20]
    result = feint.attack(model, images, labels, "fgsm", eps=0.1)
    broken = result.has("broken")
    assert broken.sum() > 10
    assert torch.allclose(result.adversarial[broken], textbook_bim(model, images, labels, 0.1, 0.1, 1)[broken])


def test_targeted_fgsm_descends_the_targets_loss():
    model, images, labels = linear(classes=3)
    targets = (labels + 1) % 3
    result = feint.attack(model, images, labels, "fgsm", eps=0.1, targets=targets, stop="strongest")
    expected = textbook_bim(model, images, targets, 0.1, 0.1, 1, sign=-1)
    assert torch.allclose(result.adversarial[result.success], expected[result.success]) and result.success.sum() > 4


def test_strongest_goes_on_after_the_first_success():
    model, images, labels = linear(classes=2)
    first, strongest = (
        feint.attack(model, images, labels, BIM(), eps=0.1, stop=rule) for rule in ("first", "strongest")
    )
    assert first.success.all() and (first.distance < 0.06).all()
    assert torch.allclose(strongest.adversarial, textbook_bim(model, images, labels, 0.1, 0.025, 10))


@pytest.mark.parametrize("norm", ["l2", "linf"])
@pytest.mark.parametrize("classes", [2, 10])
def test_deepfool_gives_the_exact_distance_in_one_step_on_an_affine_model(norm, classes):
    model, images, labels = linear(classes=classes, count=30)
    result = feint.attack(model, images, labels, DeepFool(steps=1), norm=norm)
    optimum = distance_to_boundary(model, images, labels, norm)
    assert torch.allclose(result.distance, optimum, rtol=1e-3)
    assert result.rho_adv == pytest.approx((optimum / size(images, norm)).mean().item(), rel=1e-3)
    assert result.median_distance == pytest.approx(optimum.quantile(0.5).item(), rel=1e-3)


def test_pgds_opening_finds_the_class_that_does_not_lead():
    """The runner-up cannot be moved at all, and the third class can."""
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 3))
    model[1].load_state_dict(
        {"weight": torch.tensor([0.0, 0, 1])[:, None].expand(3, 16), "bias": torch.tensor([1, 0.5, -8.2])}
    )
    images, labels = torch.full((4, 1, 4, 4), 0.5), torch.zeros(4, dtype=torch.long)
    found = [feint.attack(model, images, labels, attack, eps=0.1).success for attack in (PGD(), PGD(opening=0))]
    assert found[0].all() and not found[1].any()


def test_apgd_checkpoints_are_the_papers():
    assert list(checkpoints(100)) == [22, 41, 57, 70, 80, 87, 93, 99]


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


def test_uint8_and_numpy_give_the_same_as_floats(demo_model, fashion):
    images, labels = fashion[0][:8], fashion[1][:8]
    expected = feint.attack(demo_model, images, labels, "bim", eps=0.05).adversarial
    for form in ((images * 255).round().byte(), images.numpy(), (images * 255).round().byte().numpy()):
        assert torch.equal(feint.attack(demo_model, form, labels.tolist(), "bim", eps=0.05).adversarial, expected)


@pytest.mark.parametrize("shape", [(1, 8, 64), (3, 375, 500), (1, 1, 1)])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_any_image_shape(shape, norm):
    model, images, labels = linear(shape=shape, count=2, dtype=torch.float32)
    assert feint.audit(model, images, labels, norm=norm, eps=0.5).robust_accuracy == 0
    assert feint.attack(model, images, labels, "square", norm=norm, eps=0.5, queries=30).queries.min() > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": torch.randn(8, 3, 6, 6)}, "mean=..., std="),
        ({"images": 255 * torch.rand(8, 3, 6, 6)}, "divide them by 255"),
        ({"images": torch.rand(3, 6, 6)}, r"\(N, C, H, W\)"),
        ({"images": torch.full((8, 3, 6, 6), torch.nan)}, "NaN"),
        ({"images": torch.rand(8, 3, 5, 5)}, "fails on images of 3 x 5 x 5"),
        ({"labels": [0, 1]}, "each of 8 images"),
        ({"labels": np.full(8, 3)}, "classes 0 to 2"),
        ({"labels": np.full(8, 0.5)}, "whole numbers"),
        ({"eps": 8}, "8/255"),
        ({"eps": -1}, "at least 0"),
        ({"eps": "big"}, "must be a number"),
        ({"norm": "l7"}, "Unknown norm"),
        ({"attack": "pdg"}, "Unknown attack"),
        ({"queries": 0}, "at least 1"),
        ({"model": "resnet50"}, "nn.Module"),
    ],
)
def test_bad_input_is_refused_with_its_cause(change, message):
    model, images, labels = linear()
    with pytest.raises(feint.InputError, match=message):
        feint.attack(**{"model": model, "images": images, "labels": labels, "attack": "pgd", "eps": 0.1} | change)


@pytest.mark.parametrize("settings", [{"steps": 0}, {"steps": 2.5}, {"loss": "hinge"}, {"step_size": float("nan")}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(feint.InputError, match=next(iter(settings))):
        PGD(**settings)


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


def test_mi_fgsm_follows_the_sum_of_normalised_gradients(demo_model, fashion):
    model, images, labels = demo_model.double(), fashion[0][:4].double(), fashion[1][:4]
    x, velocity = images, 0
    for _ in range(3):
        x = x.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(torch.nn.functional.cross_entropy(model(x), labels), x)
        velocity = velocity + gradient / gradient.abs().sum((1, 2, 3), keepdim=True)
        x = (x + 0.005 * velocity.sign()).clamp(0, 1)
    result = feint.attack(model, images, labels, feint.attacks.MIFGSM(steps=3), eps=0.02, stop="strongest")
    assert torch.allclose(result.adversarial, x)


def test_ada_fgsm_speeds_up_on_a_steady_slope_and_never_overspends():
    model, images, labels = linear(classes=2)
    seen = []
    watched = Wrapped(model, before=lambda x: seen.append(x.detach()) or x)
    feint.attack(watched, images, labels, feint.attacks.AdaFGSM(steps=3), eps=0.1, stop="strongest")
    pace = 2 / (1 + np.exp(-1))
    travelled = [size(x - images, "linf").max().item() for x in seen if len(x) == len(images)]
    assert travelled[-4:-1] == pytest.approx([0.03, 0.03 + 0.07 * pace / (pace + 1), 0.1], abs=1e-6)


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


def test_fgsm_makes_no_search_pass_before_its_check():
    model, images, labels = linear(classes=2, count=40)
    true = distance_to_boundary(model, images, labels, "linf")
    eps = float(true.quantile(0.5))
    result = feint.attack(model, images, labels, "fgsm", eps=eps)
    assert torch.equal(result.success, true < eps)
    assert (result.queries == 2).all() and (result.gradients == 1).all() and (result.checks == 1).all()
