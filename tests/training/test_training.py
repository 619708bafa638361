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
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import parametrizations, prune
from toys import convolutional, linear

import feint
from feint.core.batch import Batch
from feint.core.checkpoint import Checkpoint
from feint.generators.fitting import TrainingSet
from feint.models.networks import BODIES, Architecture, AveragePool, Network
from feint.training import METHODS, TRADES, CatAndMouse, DeepFool, Fast, adversarial
from feint.training.collapse import collapse
from feint.training.loop import Loop
from feint.training.state import Metrics, TrainState, away_from

FEW = {"batch": 32, "holdout": 0.03}


def course_for(model, images, labels, eps):
    classifier = feint.Classifier(model)
    course = TrainState(classifier, feint.core.norms.LINF, eps, None, (images, labels), seed=0)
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
    course.history = [Metrics(0, "defender", None, 0.1, 0.0)]
    course.history.append(Fast().review(course, 1))
    sound = model[1].weight.clone()
    assert not course.findings
    with torch.no_grad():
        model[1].weight.add_(1)
    under.update({1: 0.9, 10: 0.0})
    Fast().review(course, 2)
    assert [finding.code for finding in course.findings] == ["catastrophic-overfitting"]
    assert torch.equal(model[1].weight, sound)
    before = course.evaluator.passes.backward
    Fast().loss(course, images, labels)
    assert course.evaluator.passes.backward - before == 4 * len(images)


def test_deepfool_tuning_perturbs_once_by_alpha():
    model, images, labels = linear()
    closest = feint.attack(model, images, labels, "deepfool", norm="linf").adversarial
    course = course_for(model, images, labels, 0.01)
    course.train_set = feint.generators.fitting.TrainingSet(images, labels)
    DeepFool(alpha=2).prepare(course)
    assert torch.allclose(course.train_set.images, images + 2.04 * (closest - images))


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
    monkeypatch.setattr(Checkpoint, "is_due", True)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "parts")
    with pytest.raises(feint.InputError, match="a different run"):
        train(tmp_path / "parts", seed=1)
    resumed = train(tmp_path / "parts")
    assert len(steps) == 8 + steps_lost
    assert [move.loss for move in resumed.history] == [move.loss for move in whole.history]
    assert all(torch.equal(value, resumed.model.state_dict()[name]) for name, value in whole.model.state_dict().items())
    with pytest.raises(feint.InputError, match="a different run"):
        train(tmp_path / "whole", seed=1)


@pytest.mark.parametrize("name", BODIES)
@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 75, 100)])
def test_built_in_networks_fit_any_size(name, shape):
    assert Network(Architecture(name, shape, 7))(torch.rand(2, *shape)).shape == (2, 7)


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
    assert "no setting 'beta'" in cli("train", "net", "data", "--beta", 3)[1]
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


class Cached(nn.Linear):
    """As LeViT: eval mode keeps what it derives from a weight until `train()` is called."""

    cache = None

    def train(self, mode=True):
        self.cache = None if mode else self.cache
        return super().train(mode)

    def forward(self, x):
        if not self.training and self.cache is None:
            self.cache = 2 * self.weight
        return x @ (2 * self.weight if self.training else self.cache).T + self.bias


class Merging(nn.Linear):
    """As LoRA: eval mode adds a second weight into the first."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.extra = nn.Parameter(torch.randn_like(self.weight))

    def train(self, mode=True):
        self.weight.data += (self.training - mode) * self.extra.data
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + self.training * (x @ self.extra.T)


def dense(kind):
    return nn.Sequential(nn.Flatten(), kind(108, 3))


def with_stored_weights(model, folder):
    model.load_state_dict(load_file(folder / "model.safetensors"))
    return model.eval()


@pytest.mark.parametrize("kind", [Cached, Merging])
def test_the_returned_the_stored_and_the_audited_model_are_one(kind, tmp_path):
    model, (_, images, labels) = dense(kind).eval(), linear(count=40, dtype=torch.float32)
    before, test = model(images), (images[:4], labels[:4])
    trained = feint.train(model, images, labels, "fast", epochs=1, batch=8, rate=0.1, test=test, out=tmp_path)
    scores = trained.model(images)
    assert torch.equal(model(images), before) and not torch.allclose(scores, before, atol=0.1)
    for other in (with_stored_weights(dense(kind), tmp_path), feint.load_model(tmp_path, device="cpu")):
        assert torch.allclose(other(images), scores, atol=1e-4)
    assert torch.equal(trained.after.clean_prediction, scores[:4].argmax(1))
    assert {finding.code for finding in trained.warnings} <= {"collapse"}


@pytest.mark.parametrize("kind", [Cached, Merging])
def test_the_inner_attack_sees_what_eval_mode_derives_from_the_newest_weights(kind):
    model, (_, images, labels) = dense(kind), linear(dtype=torch.float32)
    course = course_for(model, images, labels, 0.05)
    for _ in range(2):
        with torch.no_grad():
            model[1].weight.normal_(std=0.1)
        found = course.perturbed(images, away_from(labels), 1, 1, start=0)
        x = images.clone().requires_grad_()
        nn.functional.cross_entropy(model(x), labels).backward()
        assert model.training and ((found - images).sign() == x.grad.sign()).float().mean() > 0.95


def test_state_outside_the_weights_is_named_and_not_audited(tmp_path):
    class Drifting(nn.Linear):
        shift = 0

        def forward(self, x):
            self.shift += self.training
            return super().forward(x) + self.shift * torch.arange(3)

    _, images, labels = linear(count=20, dtype=torch.float32)
    trained = feint.train(dense(Drifting), images, labels, "standard", epochs=1, out=tmp_path)
    assert "unsaved-state" in [finding.code for finding in trained.warnings]
    assert torch.equal(trained.model(images), with_stored_weights(dense(Drifting), tmp_path)(images))


def reparametrised():
    """With each of torch's ways to compute a weight from others."""
    torch.manual_seed(0)
    utils = nn.utils
    ways = utils.weight_norm, utils.spectral_norm, parametrizations.weight_norm, parametrizations.spectral_norm
    first = prune.l1_unstructured(nn.Conv2d(3, 4, 3), "weight", 0.5)
    layers = [first, nn.BatchNorm2d(4), *(way(nn.Conv2d(4, 4, 1)) for way in ways), nn.Flatten()]
    return nn.Sequential(*layers, prune.ln_structured(nn.Linear(64, 3), "weight", 0.25, 2, 1))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_pruned_and_normalised_weights_are_trained_and_stored(cli):
    _, images, labels = linear(count=24, dtype=torch.float32)
    np.savez("data.npz", x=images.numpy(), y=labels.numpy())
    options = "--steps", 1, "--epochs", 1, "--batch", 8, "--rate", 0.05, "--out", "net"
    assert cli("train", f"{__file__}:reparametrised", "data.npz", *options)[0] == 0
    original, trained = reparametrised().eval(), with_stored_weights(reparametrised(), Path("net"))
    assert torch.allclose(feint.load_model("net", device="cpu")(images), trained(images), atol=1e-5)
    assert not torch.allclose(original[0].weight, trained[0].weight, atol=1e-2)
    assert torch.equal(original[0].weight == 0, trained[0].weight == 0)


def test_a_built_in_network_that_was_pruned_is_stored_as_it_is(tmp_path):
    model, (_, images, labels) = Network(Architecture("cnn", (3, 6, 6), 3)), linear(count=20, dtype=torch.float32)
    prune.l1_unstructured(model[0], "weight", 0.5)
    trained = feint.train(model, images, labels, "standard", epochs=1, out=tmp_path)
    assert torch.allclose(feint.load_model(tmp_path, device="cpu")(images), trained.model(images), atol=1e-5)
    assert (trained.model.model[0].weight == 0).float().mean() == 0.5


def test_one_class_for_all_is_a_collapse(cli):
    images, labels = torch.rand(200, 1, 4, 4), (torch.arange(200) % 50 < 7).long()
    np.savez("data.npz", x=images.numpy(), y=labels.numpy())
    options = "-m", "fast", "--eps", 0.5, "--epochs", 1, "--batch", 16, "--holdout", "25%", "--out", "net"
    printed = cli("train", "new:mlp", "data.npz", *options)[1]
    for text in (printed, Path("net/report.html").read_text()):
        assert "ended in a collapse" in text and "50 of 50 held-out" in text and "audited accuracy at" not in text
    trained = feint.train("new:mlp", images, labels, "standard", epochs=1, batch=16, test=(images[:20], labels[:20]))
    assert [finding.code for finding in trained.warnings] == ["collapse"]


def test_a_good_model_on_unbalanced_data_is_no_collapse():
    labels, same = (torch.arange(100) < 4).long(), torch.zeros(100, dtype=torch.long)
    assert not collapse(labels, labels, None)
    assert not collapse(same, same, None) and not collapse(same - 1, labels, None)
    assert "class 1 (b) to 100 of 100" in collapse(same + 1, labels, ["a", "b"])[0].cause
    assert collapse(same.index_fill(0, torch.tensor([7, 8]), 3), torch.arange(100) % 10, None)


@pytest.mark.parametrize(("shape", "size"), [((9, 25), (8, 8)), ((28, 32), (56, 56)), ((16, 8), (8, 8))])
def test_pooling_has_torchs_values_without_its_kernel_for_sizes_that_do_not_divide(shape, size, monkeypatch):
    x = torch.rand(2, 3, *shape)
    expected = nn.functional.adaptive_avg_pool2d(x, size)
    if shape != (16, 8):
        monkeypatch.delattr(nn.functional, "adaptive_avg_pool2d")
    assert torch.allclose(AveragePool(*size)(x), expected, atol=1e-6)


def test_the_pool_ignores_how_a_device_divides_by_255():
    levels = torch.arange(256.0).view(1, 1, 16, 16)
    for images in (levels / 255, levels * (1 / 255)):
        pool = TrainingSet.of([Batch.of(images, [0])])
        assert pool.images.dtype == torch.uint8 and torch.equal(pool.pixels(slice(1), images.device), levels / 255)
    assert TrainingSet.of([Batch.of(levels / 255.01, [0])]).images.dtype == torch.float32
