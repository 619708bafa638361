import pytest
import torch
from torch import nn
from toys import Wrapped, distance_to_boundary, linear

import feint
from feint.core import batch


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_the_curve_of_a_linear_model_is_exact(norm):
    model, images, labels = linear(classes=10, count=200)
    distance = distance_to_boundary(model, images, labels, norm)
    sweep = distance.quantile(torch.tensor([0.2, 0.5, 0.8]).double()).tolist()
    result = feint.audit(model, images, labels, norm=norm, eps=sweep)
    assert [result.accuracy_at(eps) for eps in sweep] == [0.8, 0.5, 0.2]
    assert sum(stage.broken for stage in result.stages) == 160
    searched = sum(stage.passes for stage in result.stages)
    assert 200 < result.forward_passes + result.backward_passes - searched < 230  # the clean pass and the first look


@pytest.mark.parametrize(
    ("unit", "gain", "offsets", "weight", "lead"),
    [(nn.ReLU(), 1, [-0.59, 1.0], 1000.0, 2.0), (nn.Tanh(), 200, [-118.0, 0.5], 10.0, 0.0)],
)
def test_smoothing_sees_through_a_dead_or_saturated_unit(unit, gain, offsets, weight, lead):
    """Class 1 wins only once a unit that is flat at the image comes on, and the true gradient points away."""
    hidden, head = nn.Linear(100, 2), nn.Linear(2, 2)
    with torch.no_grad():
        hidden.weight.copy_(torch.stack([gain * torch.ones(100), -torch.ones(100)]) / 100)
        hidden.bias.copy_(torch.tensor(offsets))
        head.weight.copy_(torch.tensor([[0.0, 0.0], [weight, 1.0]]))
        head.bias.copy_(torch.tensor([lead, 0.0]))
    problem = nn.Sequential(nn.Flatten(), hidden, unit, head), torch.full((1, 1, 10, 10), 0.5), [0]
    assert feint.attack(*problem, "apgd", eps=0.1).status == ["survived"]
    assert feint.audit(*problem, eps=0.1).found_by == ["smoothed PGD"]


def test_a_run_that_gathers_speed_is_followed_up():
    """The margin is flat at the image, and reaches 0 only along one axis, which short runs find only in part."""
    scales = torch.full((100,), 0.45).index_fill(0, torch.tensor(0), 1.02)
    model = Wrapped(nn.Flatten(), after=lambda x: (scales * ((x - 0.5) / 0.3).square()).sum(1) ** 6 - 1)
    images = 0.5 + 1e-3 * torch.randn(20, 1, 10, 10)
    assert feint.audit(model, images, [0] * 20, norm="l2", eps=0.3, effort="quick").robust_accuracy > 0.5
    assert feint.audit(model, images, [0] * 20, norm="l2", eps=0.3).robust_accuracy < 0.2


def test_more_effort_keeps_every_example_and_beats_the_single_attacks(demo_model, fashion):
    problem = demo_model, fashion[0][:24], fashion[1][:24]
    quick, standard, thorough = (feint.audit(*problem, eps=0.03, effort=e) for e in ("quick", "standard", "thorough"))
    assert (quick.success <= standard.success).all() and (standard.success <= thorough.success).all()
    assert quick.forward_passes < standard.forward_passes < thorough.forward_passes
    for name in ("pgd", "apgd"):
        assert (feint.attack(*problem, name, eps=0.03).success <= standard.success).all()


def test_blocks_and_batch_size_do_not_change_the_outcome(demo_model, fashion, monkeypatch):
    model, images, labels = demo_model.double(), fashion[0][:8].double(), fashion[1][:8]
    whole = feint.audit(model, images, labels, eps=0.03)
    monkeypatch.setattr(batch, "CPU_BLOCK_VALUES", 3 * 28 * 28)
    split = feint.audit(feint.Classifier(model, batch_size=5), images, labels, eps=0.03)
    assert torch.allclose(whole.adversarial, split.adversarial) and torch.equal(whole.queries, split.queries)


def test_without_labels_the_models_own_answer_stands_in(demo_model, fashion):
    result = feint.audit(demo_model, fashion[0][:20], eps=0.3)
    assert (result.clean_accuracy, result.robust_accuracy) == (1, 0)
    assert [finding.code for finding in result.warnings] == ["no-labels"]


@pytest.mark.parametrize("norm", ["linf", "l2", "l1", "l0"])
def test_without_eps_it_is_closer_than_fmn_and_agrees_with_the_bounded_audit(demo_model, fashion, norm):
    problem = demo_model, fashion[0][:12], fashion[1][:12]
    smallest, single = feint.audit(*problem, norm=norm), feint.attack(*problem, "fmn", norm=norm)
    assert smallest.success.all() and smallest.distance.sum() <= single.distance.sum()
    eps = smallest.distance.median().item() * (1 if norm == "l0" else 1.1)
    assert feint.audit(*problem, norm=norm, eps=eps).robust_accuracy == pytest.approx(
        smallest.accuracy_at(eps), abs=0.09
    )


def test_without_eps_and_without_gradients():
    model, images, labels = linear(classes=2, count=3)
    weight, bias = (tensor.detach().numpy() for tensor in model[1].parameters())
    opaque = Wrapped(nn.Identity(), after=lambda x: torch.from_numpy(x.flatten(1).numpy() @ weight.T + bias))
    result = feint.audit(opaque, images, labels, effort="quick")
    assert (result.distance <= 1.3 * distance_to_boundary(model, images, labels, "linf")).all()
