"""Functions that fail, as a service may."""

import pytest
from toys import Service, distance_to_boundary, linear, probabilities

import feint
from feint.engine import retry


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(retry.time, "sleep", lambda seconds: None)


@pytest.mark.parametrize(("name", "answer"), [("square", probabilities), ("rays", lambda z: z.argmax(1))])
def test_a_function_that_raises_now_and_then_loses_nothing(name, answer):
    model, images, labels = linear()
    eps = 2 * float(distance_to_boundary(model, images, labels, "linf").median())
    steady = feint.attack(Service(model, answer), images, labels, name, eps=eps, queries=600)
    flaky = Service(model, answer, fails=lambda call, x: call % 7 in (1, 2))
    result = feint.attack(flaky, images, labels, name, eps=eps, queries=600)
    assert result.success[steady.queries < 300].all() and "error" not in result.status
    assert result.forward_passes == flaky.seen and result.queries.max() <= 600
    assert flaky.seen - (result.queries + result.checks).sum() <= 45  # the first look at the model
    assert any("ConnectionError: 503" in finding.cause for finding in result.warnings)


def test_an_image_that_always_fails_takes_no_other_with_it():
    model, images, labels = linear()
    images[5, 0, 0, 0] = 1
    picky = Service(model, probabilities, fails=lambda call, x: (x[:, 0, 0, 0] == 1).any())
    result = feint.attack(picky, images, labels, "square", eps=0.2)
    assert result.status == ["broken"] * 5 + ["error"] + ["broken"] * 2


def test_a_function_that_stops_for_good_keeps_what_was_found():
    model, images, labels = linear()
    eps = 2 * float(distance_to_boundary(model, images, labels, "linf").median())
    dying = Service(model, probabilities, fails=lambda call, x: call > 40)
    result = feint.attack(dying, images, labels, "square", eps=eps)
    assert set(result.status) == {"broken", "error"} and dying.calls < 70
    assert (model(result.adversarial).argmax(1) != labels)[result.success].all()
    with pytest.raises(feint.InputError, match="ConnectionError: 503"):
        feint.attack(dying, images, labels, "square", eps=eps)
