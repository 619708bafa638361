"""The audit of a model that gives only scores or labels."""

import numpy as np
import pytest
import torch
from toys import Counting, Service, Wrapped, distance_to_boundary, linear, probabilities

import feint

ANSWERS = {
    "logits": (lambda z: z, "scores"),
    "probabilities": (probabilities, "scores"),
    "lists": (lambda z: z.tolist(), "scores"),
    "dictionary": (lambda z: {"logits": z}, "scores"),
    "labels": (lambda z: z.argmax(1), "labels"),
    "a list of labels": (lambda z: z.argmax(1).tolist(), "labels"),
    "one-hot": (lambda z: np.eye(3)[z.argmax(1)], "scores"),
    "rounded": (lambda z: probabilities(100 * z - 100 * z.max(1, keepdims=True)).round(1), "scores"),
}


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("form", ANSWERS)
def test_the_audit_of_a_function_breaks_what_is_well_within_reach(form, norm):
    model, images, labels = linear()
    optimum, (answer, access) = distance_to_boundary(model, images, labels, norm), ANSWERS[form]
    service, eps = Service(model, answer), 2 * float(optimum.median())
    result = feint.audit(service, images, labels, norm=norm, eps=eps, queries=1000)
    assert result.success[optimum < eps / 2].all() and not result.success[optimum > eps].any()
    assert torch.equal(model(result.adversarial).argmax(1), result.prediction)
    assert result.access == access and "limited-access" in [finding.code for finding in result.warnings]
    assert result.forward_passes == service.seen and result.queries.max() <= 1000


@pytest.mark.parametrize(("access", "norm"), [("scores", "l0"), ("scores", "l1"), ("scores", "l2"), ("labels", "linf")])
@pytest.mark.parametrize("bounded", [True, False])
def test_a_held_model_gives_no_gradient(access, norm, bounded):
    model, images, labels = linear(count=4)
    counting, optimum = Counting(model), distance_to_boundary(model, images, labels, norm)
    eps = float(3 * optimum.max()) if bounded else None
    result = feint.audit(counting, images, labels, norm=norm, eps=eps, access=access, queries=600)
    assert counting.backwards == 0 and result.access == access
    assert result.success.all() and (result.distance >= optimum * (1 - 1e-9)).all()


def test_a_surrogate_saves_queries(demo_model, fashion):
    images, labels = (part[:40] for part in fashion)
    cousin = Wrapped(demo_model, before=lambda x: 0.9 * x + 0.02)
    arguments = {"eps": 0.08, "access": "scores", "queries": 200}
    alone, aided = (feint.audit(demo_model, images, labels, **arguments, surrogate=s) for s in (None, cousin))
    assert aided.queries.sum() < alone.queries.sum() / 5 and aided.robust_accuracy <= alone.robust_accuracy
    assert aided.backward_passes == 0 and "transfer" in aided.found_by
    with pytest.raises(feint.InputError, match="needs the model's 10 classes, but has 20"):
        feint.audit(demo_model, images, labels, **arguments, surrogate=Wrapped(cousin, after=lambda z: z.repeat(1, 2)))
