import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from toys import convolutional, linear

import feint
from feint.core.shelf import Shelf
from feint.networks import BODIES, Blueprint, Network
from feint.training import METHODS, TRADES, CatAndMouse, DeepFool, Fast, adversarial
from feint.training.course import Course, Move, away_from
from feint.training.loop import Loop

FEW = {"batch": 32, "holdout": 0.03}


def course_for(model, images, labels, eps):
    classifier = feint.Classifier(model)
    course = Course(classifier, feint.core.norms.LINF, eps, None, (images, labels), seed=0)
    course.done = 1
    return course


@pytest.fixture
def fragile_and_robust():
    """The classes differ by a lot in one pixel, which is sometimes wrong, and by a little in all the others."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(1200) % 2
    side = (2.0 * labels - 1).view(-1, 1, 1, 1)
    images = 0.5 + 0.03 * side + 0.02 * torch.randn(1200, 1, 6, 6, generator=generator)
    is_wrong = torch.rand(1200, generator=generator) < 0.1
    images[:, 0, 0, 0] = (labels.bool() ^ is_wrong).float()
    return images.clamp(0, 1), labels


@pytest.mark.parametrize("method", ["standard", "fgsm", "fast", "pgd", "trades"])
def test_adversarial_training_learns_the_robust_feature(fragile_and_robust, method):
    """As in Tsipras et al. (2019): the best clean model is perfect and fragile, and the best robust one has 90%."""
    model = feint.Classifier(nn.Sequential(nn.Flatten(), nn.Linear(36, 2)), mean=[0.5], std=[0.1])
    weights = copy.deepcopy(model.state_dict())
    trained = feint.train(model, *fragile_and_robust, method, eps=0.1, epochs=4, rate=0.02, batch=32)
    assert all(torch.equal(weights[name], value) for name, value in model.state_dict().items())
    assert len(trained.after) == 120 and [move.epoch for move in trained.history] == [0, 1, 2, 3, 4]
    if method == "standard":
        assert trained.after.clean_accuracy == 1 and trained.after.robust_accuracy < 0.1
    else:
        assert trained.after.robust_accuracy > 0.8


def test_the_inner_attack_and_the_losses_match_closed_forms():
    model, images, labels = linear(classes=2)
    weight, course = model[1].weight.detach(), course_for(model, images, labels, 0.01)
    worst = images + 0.01 * (weight[1 - labels] - weight[labels]).sign().view_as(images)
    assert torch.allclose(course.perturbed(images, away_from(labels), 3, 0.7), worst)
    clean, moved = (nn.functional.cross_entropy(model(x), labels) for x in (images, worst))
    assert torch.allclose(METHODS["pgd"]().loss(course, images, labels), moved)
    assert torch.allclose(METHODS["fgsm"](clean=0.3).loss(course, images, labels), 0.3 * clean + 0.7 * moved)
    assert torch.allclose(TRADES(beta=0).loss(course, images, labels), clean)
    p, q = torch.tensor([[0.5, 0.5]]), torch.tensor([[0.9, 0.1]])
    assert adversarial.divergence(p.log(), q.log()).item() == pytest.approx(0.5108, abs=1e-4)


def test_the_inner_attack_follows_the_weights_as_they_change():
    model, images, labels = convolutional()
    course = course_for(model.eval(), images, labels, 0.05)
    course.perturbed(images, away_from(labels), 1, 1, start=0)
    with torch.no_grad():
        model[0].weight.neg_()
        model[1].running_mean.neg_()
    expected = feint.attack(model, images, None, "fgsm", eps=0.05, stop="strongest")
    assert torch.allclose(course.perturbed(images, away_from(expected.labels), 1, 1, start=0), expected.adversarial)


def test_catastrophic_overfitting_is_noticed_and_undone(monkeypatch):
    model, images, labels = linear()
    course, under = course_for(model, images, labels, 0.01), {1: 0.5, 10: 0.45}
    monkeypatch.setattr(course, "accuracy_under", lambda steps, size: under[steps])
    course.history = [Move(0, "defender", None, 0.1, 0.0)]
    course.history.append(Fast().review(course, 1))
    sound = model[1].weight.clone()
    assert not course.findings
    with torch.no_grad():
        model[1].weight.add_(1)
    under.update({1: 0.9, 10: 0.0})
    Fast().review(course, 2)
    assert [finding.code for finding in course.findings] == ["catastrophic-overfitting"]
    assert torch.equal(model[1].weight, sound)
    before = course.view.evaluator.passes.backward
    Fast().loss(course, images, labels)
    assert course.view.evaluator.passes.backward - before == 4 * len(images)


def test_deepfool_tuning_perturbs_once_by_alpha():
    model, images, labels = linear()
    closest = feint.attack(model, images, labels, "deepfool", norm="linf").adversarial
    course = course_for(model, images, labels, 0.01)
    course.pool = feint.generators.fitting.Pool(images, labels)
    DeepFool(alpha=2).prepare(course)
    assert torch.allclose(course.pool.images, images + 2.04 * (closest - images))


def test_cat_and_mouse_take_turns(demo_model, fashion):
    game = CatAndMouse(generator="sga", steps=30)
    trained = feint.train(demo_model, *fashion, game, eps=0.15, epochs=2, rate=2e-3, **FEW)
    assert [move.by for move in trained.history] == ["defender", "attacker"] * 3
    start, first_attack, first_defence, *_ = (move.attacked for move in trained.history)
    assert first_attack < start - 0.2 and first_defence > first_attack + 0.1


@pytest.mark.parametrize(
    ("model", "method", "steps_lost"),
    [
        ("new:cnn", "fast", 1),
        ("new:cnn", CatAndMouse(generator="sga", steps=3), 1),
        ("new:lipschitz-cnn", "hkr-auto", 1),
        ("new:lipschitz-mlp", "fgsm", 1),
        ("demo:standard", DeepFool(source="fgsm", timing="each-epoch"), 3),
    ],
)
def test_a_stopped_run_goes_on_and_ends_the_same(fashion, tmp_path, monkeypatch, model, method, steps_lost):
    """Two epochs of four steps, stopped in the seventh."""
    model, step, steps = model if "new" in model else feint.load_model(model), Loop._step, []

    def train(out, seed=0):
        images, labels = (part[:150] for part in fashion)
        return feint.train(model, images, labels, method, epochs=2, augment=True, out=out, seed=seed, **FEW)

    def interrupted(*arguments):
        steps.append(step(*arguments))
        if len(steps) == 7:
            raise KeyboardInterrupt
        return steps[-1]

    whole = train(tmp_path / "whole")
    monkeypatch.setattr(Loop, "_step", interrupted)
    monkeypatch.setattr(Shelf, "is_due", True)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "parts")
    with pytest.raises(feint.InputError, match="another model, data set"):
        train(tmp_path / "parts", seed=1)
    resumed = train(tmp_path / "parts")
    assert len(steps) == 8 + steps_lost
    assert [move.loss for move in resumed.history] == [move.loss for move in whole.history]
    assert all(torch.equal(value, resumed.model.state_dict()[name]) for name, value in whole.model.state_dict().items())
    with pytest.raises(feint.InputError, match="holds another model"):
        train(tmp_path / "whole", seed=1)


@pytest.mark.parametrize("name", BODIES)
@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 75, 100)])
def test_built_in_networks_fit_any_size(name, shape):
    assert Network(Blueprint(name, shape, 7))(torch.rand(2, *shape)).shape == (2, 7)


def test_a_users_own_architecture_is_stored_whole(tmp_path):
    model, images, labels = convolutional(count=40, dtype=torch.float32)
    classifier = feint.Classifier(model, mean=[0.4], std=[0.3], class_names=list("abcd"))
    trained = feint.train(classifier, images, labels, "fgsm", epochs=1, out=tmp_path / "first")
    loaded = feint.load_model(tmp_path / "first", device="cpu")
    assert torch.allclose(loaded(images), trained.model(images), atol=1e-5) and loaded.class_names == list("abcd")
    again = feint.train(loaded, images, labels, "standard", epochs=1, rate=0.1, out=tmp_path / "second")
    assert not torch.allclose(again.model(images), loaded(images), atol=1e-3)
    assert torch.allclose(feint.load_model(tmp_path / "second", device="cpu")(images), again.model(images), atol=1e-5)


def test_the_command_trains_a_model_for_every_other_command(cli):
    generator = np.random.default_rng(0)
    for number in range(60):
        name = ("dark", "light")[number % 2]
        Path("data", name).mkdir(parents=True, exist_ok=True)
        pixels = generator.integers(100, size=(20, 24, 3)) + 150 * (number % 2)
        Image.fromarray(pixels.astype("uint8")).save(f"data/{name}/{number}.png")
    status, printed = cli("train", "new:mlp", "data", "--steps", 2, "--batch", 8, "--epochs", 5, "--out", "net")
    stored = json.loads(Path("net/result.json").read_text())
    assert status == 0 and "held-out" in printed and stored["after"]["robust_accuracy"] == 1
    assert {path.suffix for path in Path("net").iterdir()} == {".json", ".safetensors", ".html"}
    assert feint.load_model("net").class_names == ["dark", "light"]
    assert cli("audit", "net", "data", "--eps", "8/255", "--effort", "quick", "--fail-under", "90%")[0] == 0
    assert cli("train", "net", "data", "-m", "deepfool", "--epochs", 1, "--norm", "l2", "--out", "tuned")[0] == 0
    assert json.loads(Path("tuned/result.json").read_text())["history"][0]["rho_adv"] > 0
    assert "no setting --beta" in cli("train", "net", "data", "--beta", 3)[1]
    assert "choose from lenet" in cli("train", "new:vgg", "data")[1]
    assert "needs labels" in cli("train", "new:cnn", "data/dark")[1]


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_two_processes_train_one_model(fragile_and_robust, tmp_path):
    images, labels = fragile_and_robust
    np.savez(tmp_path / "data.npz", x=images.numpy(), y=labels.numpy())
    launcher = "torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    launcher += " --local-addr 127.0.0.1"
    command = "feint train new:mlp data.npz --eps 0.1 --epochs 4 --batch 32 --device cpu --out net"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    words = [sys.executable, "-m", *launcher.split(), "-m", *command.split()]
    printed = subprocess.check_output(words, cwd=tmp_path, env=environment, text=True, timeout=200)
    assert printed.count("Report:") == 1
    assert json.loads((tmp_path / "net/result.json").read_text())["after"]["robust_accuracy"] > 0.8
