"""Known answers for single attacks, and the arguments of `feint.attack`."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from toys import Counting, Wrapped, convolutional, distance_to_boundary, linear, size

import feint
from feint.attacks import ATTACKS, BIM, PGD, DeepFool, get_attack
from feint.attacks.apgd import checkpoints

STEPPED = "bim", "pgd", "mi-fgsm", "gradcam", "ppba"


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


def test_apgd_has_momentum_and_goes_back_to_its_best_point_with_half_the_step():
    """Neither changes the survivors of a small model enough for test_strength.py to notice."""
    seen, image = [], torch.full((1, 1, 1, 1), 0.5).double()
    model = Wrapped(torch.nn.Flatten(), after=lambda x: seen.append(x.detach()) or -1 - (x - 0.53).square())
    feint.attack(model, image, [0], ATTACKS["apgd"](steps=30, loss="margin"), eps=0.1)
    path = [x.item() for x in seen[-31:]]
    x, previous, size = path[1], path[0], 0.2
    for step in range(2, 8):
        if step == 7:  # the first checkpoint, after steps that went to and fro
            x, size = min(path[:7], key=lambda point: abs(point - 0.53)), 0.1
        ahead = np.clip(x + size * np.sign(0.53 - x), 0.4, 0.6)
        x, previous = np.clip(x + 0.75 * (ahead - x) + 0.25 * (x - previous), 0.4, 0.6), x
        assert path[step] == pytest.approx(x)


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
        ({"model": "resnet50"}, "timm:NAME"),
        ({"model": 50}, "nn.Module"),
    ],
)
def test_bad_input_is_refused_with_its_cause(change, message):
    model, images, labels = linear()
    with pytest.raises(feint.InputError, match=message):
        feint.attack(**{"model": model, "images": images, "labels": labels, "attack": "pgd", "eps": 0.1} | change)


@pytest.mark.parametrize(
    "settings",
    [
        {"steps": 0},
        {"steps": 2.5},
        {"loss": "hinge"},
        {"step_size": float("nan")},
        {"alpha": float("inf")},
        {"alpha": "much"},
        {"alpha": 0.01, "step_size": PGD().settings()["step_size"]},
    ],
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(feint.InputError, match=next(iter(settings))):
        PGD(**settings)


def test_settings_given_as_text_may_be_fractions():
    assert get_attack("mi-fgsm:alpha=0.5/255,decay=1/2") == ATTACKS["mi-fgsm"](alpha=0.5 / 255, decay=0.5)
    for text in ("1/0", "2/", "1/2/3"):
        with pytest.raises(feint.InputError, match="alpha must be a number"):
            get_attack(f"pgd:alpha={text}")


@pytest.mark.parametrize(("name", "norm"), [(name, norm) for name in STEPPED for norm in ATTACKS[name].norms])
def test_alpha_is_the_step_in_pixel_units_and_is_refused_as_a_share(name, norm):
    model, images, labels = linear(classes=2)
    eps, share = 0.125 if norm == "linf" else 0.5, 2.0 if name == "ppba" else 0.0625

    def run(**step):
        return feint.attack(model, images, labels, ATTACKS[name](steps=20, **step), norm=norm, eps=eps)

    absolute = run(alpha=share * eps)
    assert absolute.success.any() and torch.equal(absolute.adversarial, run(step_size=share).adversarial)
    with pytest.raises(feint.InputError, match=r"of eps.* as alpha"):
        run(step_size=2 / 255)


@pytest.mark.parametrize(
    ("alpha", "eps", "message"),
    [
        (1 / 255, 8 / 255, "only 50% of eps. Raise alpha"),
        (1 / 255, [0, 4 / 255, 16 / 255], "only 25% of eps. Raise alpha"),
        (0, 8 / 255, "only 0% of eps"),
        (2 / 255, None, "alpha needs eps"),
        (1, 8 / 255, "alpha 1/255"),
    ],
)
def test_an_alpha_that_does_not_suit_the_bound_is_refused_before_any_pass(alpha, eps, message):
    model, images, labels = linear()
    with pytest.raises(feint.InputError, match=message):
        feint.attack(counting := Counting(model), images, labels, BIM(steps=4, alpha=alpha), eps=eps)
    assert counting.forwards == 0


@pytest.mark.parametrize(
    "settings", [{"steps": 2}, {"steps": 49, "step_size": 1 / 49}, {"steps": 11, "alpha": 0.1 / 11}]
)
def test_steps_that_just_reach_eps_go_all_the_way(settings):
    result = feint.attack(*linear(classes=2), BIM(**settings), eps=torch.tensor(0.1), stop="strongest")
    assert result.distance.tolist() == pytest.approx([0.1] * 8)


def test_the_published_pgd_is_as_strong_as_that_of_torchattacks(cli, demo_model, fashion):
    """Which leaves 40 or 41 of these images, by its seed."""
    images, labels = fashion[0][:100], fashion[1][:100]
    result = feint.attack(demo_model, images, labels, PGD(steps=20, alpha=2 / 255, loss="ce"), eps=8 / 255)
    assert result.robust_accuracy == pytest.approx(0.405, abs=0.02)
    np.savez("data.npz", x=(255 * images[:, 0]).round().byte().numpy(), y=labels.numpy())
    words = "attack", "demo:standard", "data.npz", "-a", "pgd", "--steps", 20, "--loss", "ce", "--eps", "8/255"
    status, printed = cli(*words, "--step-size", "2/255")
    assert status == 2 and "alpha" in printed
    assert cli(*words, "--alpha", "2/255", "--out", "out")[0] == 0
    assert json.loads(Path("out/result.json").read_text())["robust_accuracy"] == pytest.approx(0.405, abs=0.02)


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
    for _ in range(4):
        x = x.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(torch.nn.functional.cross_entropy(model(x), labels), x)
        velocity = velocity + gradient / gradient.abs().sum((1, 2, 3), keepdim=True)
        x = (x + 0.005 * velocity.sign()).clamp(0, 1)
    result = feint.attack(model, images, labels, feint.attacks.MIFGSM(steps=4), eps=0.02, stop="strongest")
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
