"""Known answers for single attacks, and their settings."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from toys import Counting, Wrapped, distance_to_boundary, linear, size, textbook_bim

import feint
from feint.attacks import ATTACKS, BIM, PGD, DeepFool, get_attack
from feint.attacks.apgd import checkpoints

STEPPED = "bim", "pgd", "mi-fgsm", "gradcam", "ppba"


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


def test_fgsm_makes_no_search_pass_before_its_check():
    model, images, labels = linear(classes=2, count=40)
    true = distance_to_boundary(model, images, labels, "linf")
    eps = float(true.quantile(0.5))
    result = feint.attack(model, images, labels, "fgsm", eps=eps)
    assert torch.equal(result.success, true < eps)
    assert (result.queries == 2).all() and (result.gradients == 1).all() and (result.checks == 1).all()
