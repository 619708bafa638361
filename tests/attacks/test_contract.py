"""What holds for every attack, in every norm that it takes."""

import copy
import dataclasses

import pytest
import torch
from toys import Counting, Wrapped, convolutional, distance_to_boundary, linear, size

import feint
from feint.attacks import ATTACKS
from feint.auditing.audit import Audit
from feint.generators.autoencoder import Autoencoder
from feint.generators.base import PerturbationSpec

EVERY = {**{name: kind() for name, kind in ATTACKS.items()}, "audit": Audit()}
with torch.random.fork_rng():
    torch.manual_seed(0)
    EVERY["tremba"] = ATTACKS["tremba"](generator=Autoencoder(PerturbationSpec("tremba", (3, 6, 6), "linf", 0.1)))
EVERY |= {"audit without eps": Audit(effort="quick"), "fgsm without eps": ATTACKS["fgsm"]()}
CASES = [(name, norm) for name, attack in EVERY.items() for norm in attack.norms]
EPS = {"linf": 0.02, "l2": 0.2, "l1": 1.0, "l0": 1}
# How far above the optimum an attack may need to go. Random search is slow to use the last of its budget.
EXCESS = {
    "square": 2.0,
    "sigma-zero": 1.5,
    "sparse-rs": 2.5,
    "gradcam": 9.0,
    "dga": 5.0,
    "one-pixel": 2.0,
    "ppba": 1.5,
    "tremba": 4.0,
}
EXCESS |= {"boundary": 1.5, "hopskipjump": 1.3, "cgba": 1.2, "rays": 1.5}


def brief(name):
    attack = EVERY[name]
    return dataclasses.replace(attack, steps=min(attack.steps or 25, 25)) if hasattr(attack, "steps") else attack


def bound(name, norm):
    return None if name.endswith("without eps") or (EVERY[name].minimises and name != "audit") else EPS[norm]


@pytest.mark.parametrize(("name", "norm"), CASES)
def test_reaches_the_optimum_of_a_linear_model_and_never_beats_it(name, norm):
    model, images, labels = linear(classes=2, count=3)
    if norm == "l0":
        images = images + 0.15 * (model[1].weight[labels] - model[1].weight[1 - labels]).sign().view_as(images).detach()
    optimum = distance_to_boundary(model, images, labels, norm)
    if bound(name, norm) is None:
        result = feint.attack(model, images, labels, EVERY[name], norm=norm)
        assert (result.distance >= optimum * (1 - 1e-9)).all()
        assert (result.distance <= optimum * EXCESS.get(name, 1.03) + (norm == "l0")).all()
        return
    for image, label, least in zip(images.split(1), labels.split(1), optimum.tolist(), strict=True):
        above, below = (
            (int(least * EXCESS.get(name, 1)) + 1, least - 1)
            if norm == "l0"
            else (least * EXCESS.get(name, 1.03), least * 0.999)
        )
        assert feint.attack(model, image, label, EVERY[name], norm=norm, eps=above).status == ["broken"]
        assert feint.attack(model, image, label, brief(name), norm=norm, eps=below).status == ["survived"]


@pytest.mark.parametrize(("name", "norm"), CASES)
def test_examples_are_real_and_counts_match_an_independent_hook(name, norm):
    model, images, labels = convolutional()
    counting = Counting(model)
    result = feint.attack(counting, images, labels, brief(name), norm=norm, eps=bound(name, norm))
    assert (result.forward_passes, result.backward_passes) == (counting.forwards, counting.backwards)
    assert 0 <= counting.forwards - (result.queries + result.checks).sum() <= 45  # the first look at the model
    assert 0 <= counting.backwards - result.gradients.sum() <= 8

    assert torch.equal(model.eval()(result.adversarial).argmax(1) != labels, result.success)
    assert torch.equal(result.adversarial[~result.success], images[~result.success])
    assert torch.allclose(size(result.adversarial - images, norm)[result.success], result.distance[result.success])
    assert (result.distance[result.success] <= (bound(name, norm) or torch.inf) * (1 + 1e-9)).all()
    assert result.adversarial.min() >= 0 and result.adversarial.max() <= 1


@pytest.mark.parametrize(("name", "norm"), CASES)
def test_outcome_is_the_same_alone_batched_and_shuffled(name, norm):
    model, images, labels = convolutional()

    def outcome(rows):
        arguments = model, images[rows], labels[rows], brief(name)
        return feint.attack(*arguments, norm=norm, eps=bound(name, norm), indices=rows, seed=3)

    together = outcome(torch.arange(len(images)))
    for rows in (torch.tensor([4, 0, 5, 2, 1, 3]), torch.tensor([2]), torch.tensor([5, 1])):
        part = outcome(rows)
        assert torch.allclose(part.adversarial, together.adversarial[rows], atol=1e-7)
        assert torch.equal(part.queries, together.queries[rows])


@pytest.mark.parametrize("name", EVERY)
@pytest.mark.parametrize("fails_at", [None, 5])
def test_leaves_everything_as_it_was(name, fails_at):
    inner, images, labels = convolutional()
    inner[4].eval()
    calls = iter(range(1, 10**6))

    def count(x):
        if next(calls) == fails_at:
            raise KeyboardInterrupt
        return x

    model, norm = Wrapped(inner, before=count), EVERY[name].norms[0]
    weights, modes = copy.deepcopy(model.state_dict()), [module.training for module in model.modules()]
    pixels, generator = images.clone(), torch.get_rng_state()
    if fails_at is None:
        feint.attack(model, images, labels, brief(name), norm=norm, eps=bound(name, norm))
    else:
        with pytest.raises(KeyboardInterrupt):
            feint.attack(model, images, labels, brief(name), norm=norm, eps=bound(name, norm))
    assert all(torch.equal(weights[key], value) for key, value in model.state_dict().items())
    assert modes == [module.training for module in model.modules()]
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())
    assert torch.equal(images, pixels) and not images.requires_grad
    assert torch.equal(generator, torch.get_rng_state()) and torch.is_grad_enabled()


@pytest.mark.parametrize("name", EVERY)
def test_budget_is_hard(name):
    model, images, labels = convolutional()
    counting, norm = Counting(model), EVERY[name].norms[0]
    result = feint.attack(counting, images, labels, EVERY[name], norm=norm, eps=bound(name, norm), queries=7)
    assert result.queries.max() <= 7
    assert result.checks.max() <= 3
    assert counting.forwards == result.forward_passes


@pytest.mark.parametrize("name", [name for name, attack in EVERY.items() if attack.can_target])
def test_reaches_a_target(name):
    model, images, labels = linear(classes=4, count=5)
    norm = EVERY[name].norms[0]
    eps = None if bound(name, norm) is None else {"linf": 0.1, "l2": 1.0, "l1": 5.0, "l0": 8}[norm]
    targets = (labels + 1) % 4
    targets[0] = labels[0]
    result = feint.attack(model, images, labels, EVERY[name], norm=norm, eps=eps, targets=targets)
    assert result.status == ["skipped"] + ["broken"] * 4
    assert torch.equal(model(result.adversarial).argmax(1), targets)
