"""Models that give only scores or labels: functions, ONNX files, and PyTorch models held to the same limits."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from files import write_onnx
from scipy.fft import idctn
from toys import Counting, Wrapped, distance_to_boundary, linear

import feint
from feint.attacks import TREMBA, OnePixel
from feint.attacks.frequencies import to_pixels
from feint.core import random
from feint.engine import retry as patience
from feint.generators.autoencoder import Autoencoder


class Service:
    """A linear model behind a NumPy function, which counts what it is sent."""

    def __init__(self, model, answer, fails=lambda call, x: False):
        self.weight, self.bias = (value.detach().numpy() for value in model[1].parameters())
        self.answer, self.fails, self.calls, self.seen = answer, fails, 0, 0

    def __call__(self, x):
        assert isinstance(x, np.ndarray) and x.min() >= 0 and x.max() <= 1
        self.calls, self.seen = self.calls + 1, self.seen + len(x)
        if self.fails(self.calls, x):
            raise ConnectionError("503")
        return self.answer(x.reshape(len(x), -1) @ self.weight.T + self.bias)


def probabilities(logits):
    return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)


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


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(patience.time, "sleep", lambda seconds: None)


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


@pytest.mark.parametrize(("name", "norm"), [("cgba", "l2"), ("boundary", "l2"), ("rays", "linf")])
def test_a_label_attack_learns_nothing_from_scores(name, norm):
    model, images, labels = linear()
    models = model, Service(model, lambda z: z.argmax(1)), Wrapped(model, after=lambda z: z.argmax(1))
    first, *others = (feint.attack(model, images, labels, name, norm=norm, queries=100) for model in models)
    assert first.success.all() and all(torch.allclose(first.adversarial, other.adversarial) for other in others)


@pytest.mark.parametrize(("access", "norm"), [("scores", "l0"), ("scores", "l1"), ("scores", "l2"), ("labels", "linf")])
@pytest.mark.parametrize("bounded", [True, False])
def test_a_held_model_gives_no_gradient(access, norm, bounded):
    model, images, labels = linear(count=4)
    counting, optimum = Counting(model), distance_to_boundary(model, images, labels, norm)
    eps = float(3 * optimum.max()) if bounded else None
    result = feint.audit(counting, images, labels, norm=norm, eps=eps, access=access, queries=600)
    assert counting.backwards == 0 and result.access == access
    assert result.success.all() and (result.distance >= optimum * (1 - 1e-9)).all()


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


def test_a_surrogate_saves_queries(demo_model, fashion):
    images, labels = (part[:40] for part in fashion)
    cousin = Wrapped(demo_model, before=lambda x: 0.9 * x + 0.02)
    arguments = {"eps": 0.08, "access": "scores", "queries": 200}
    alone, aided = (feint.audit(demo_model, images, labels, **arguments, surrogate=s) for s in (None, cousin))
    assert aided.queries.sum() < alone.queries.sum() / 5 and aided.robust_accuracy <= alone.robust_accuracy
    assert aided.backward_passes == 0 and "transfer" in aided.found_by
    with pytest.raises(feint.InputError, match="needs the model's 10 classes, but has 20"):
        feint.audit(demo_model, images, labels, **arguments, surrogate=Wrapped(cousin, after=lambda z: z.repeat(1, 2)))


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("batch", [1, 3, "N"])
def test_onnx_gives_the_torch_models_answers(tmp_path, layout, batch):
    model, images, labels = linear(shape=(3, 5, 6), dtype=torch.float32)
    write_onnx(tmp_path / "m.onnx", model, [batch, 3, 5, 6], layout)
    loaded = feint.load_model(tmp_path / "m.onnx")
    assert loaded.geometry.size == (5, 6) and loaded.access == "scores"
    assert torch.allclose(loaded(images), model(images).softmax(1), atol=1e-5)
    result = feint.attack(loaded, images, labels, "square", eps=0.1)
    assert (model(result.adversarial).argmax(1) != labels).all()


def test_the_command_line_audits_onnx_files_and_functions(cli):
    model, images, labels = linear(dtype=torch.float32)
    np.savez("data.npz", x=images.numpy(), y=labels.numpy())
    write_onnx("labels.onnx", model, ["N", 3, 6, 6], label=True)
    Path("service.py").write_text(
        "import feint, torch\nmodel = feint.load_model('labels.onnx')\n"
        "def classify(x):\n    return model(torch.from_numpy(x)).numpy().ravel()\n"
        "def connect():\n    return classify\n"
    )
    for number, spec in enumerate(["labels.onnx", "service.py:classify", "service.py:connect"]):
        status, printed = cli("audit", spec, "data.npz", "--eps", 0.1, "--queries", 300, "--out", number)
        stored = json.loads(Path(f"{number}/result.json").read_text())
        assert status == 0 and "labels only" in printed and "labels only" in Path(f"{number}/report.html").read_text()
        assert (stored["access"], stored["clean_accuracy"], stored["robust_accuracy"]) == ("labels", 1, 0)
    status, printed = cli("attack", "labels.onnx", "data.npz", "--eps", 0.1)
    assert status == 2 and "hopskipjump" in printed
    Path("page.onnx").write_text("<html>")
    assert cli("audit", "page.onnx", "data.npz")[0] == 2


def test_a_generator_is_trained_saved_and_searched(cli, demo_model, fashion):
    words = "generator", "demo:standard", "demo:fashion", "--eps", 0.1, "--out", "g.safetensors"
    assert cli(*words, "--steps", 400)[0] == 0
    assert "exists already" in cli(*words)[1]
    trained = Autoencoder.load("g.safetensors")
    before, after = (
        feint.attack(demo_model, *fashion, TREMBA(generator=generator), eps=0.1, queries=1).success_rate
        for generator in (Autoencoder(trained.purpose), "g.safetensors")
    )
    assert after > 2 * before
    words = "attack", "demo:standard", "demo:fashion", "-a", "tremba", "--eps", 0.1, "--limit", 10, "--queries", 20
    assert cli(*words, "--generator", "g.safetensors")[0] == 0
    assert "needs a trained generator" in cli(*words)[1]
    assert "not a generator" in cli(*words, "--generator", feint.demo.MODELS["standard"] / "model.safetensors")[1]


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


def test_noise_is_normal_and_its_draws_are_unrelated():
    draws = random.noise(torch.rand(200), (3, 20, 20)).flatten(1)
    assert abs(draws.mean()) < 0.01 and abs(draws.std() - 1) < 0.01
    assert (torch.corrcoef(draws) - torch.eye(200)).abs().quantile(0.999) < 0.11
