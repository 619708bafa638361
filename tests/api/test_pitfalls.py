"""What goes wrong with other tools, tried on every command. test_awkward_models.py goes deeper for the audit."""

import copy
import csv
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from toys import Wrapped, convolutional, linear

import feint
from feint.demo import DATA

EPS = 0.01


def trained(model, x, y):
    result = feint.train(model, x, y, feint.training.PGD(steps=1), eps=EPS, epochs=1, rate=1e-9, test=(x[:4], y[:4]))
    return result.after.success


# Each gives something that depends on how the model decides, and not on how it is dressed.
FUNCTIONS = {
    "audit": lambda model, x, y: feint.audit(model, x, y, eps=EPS, effort="quick").success,
    "attack": lambda model, x, y: feint.attack(model, x, y, "pgd", eps=EPS).success,
    "compare": lambda model, x, y: feint.compare(model, x, y, ["bim"], eps=EPS).results["model 1", "bim"].success,
    "universal": lambda model, x, y: feint.universal(
        model, x, y, feint.universals.SGA(steps=6, batch=8), eps=0.05, test=x
    ).perturbation.sign(),
    "explain": lambda model, x, y: (lambda maps: maps / maps.amax((1, 2), keepdim=True))(
        feint.explain(model, x, "saliency")
    ),
    "certify": lambda model, x, y: feint.certify(model, x, y, sigma=0.01, samples=50).radius,
    "train": trained,
}
DRESSES = {
    "softmax": {"after": lambda z: (20 * z).softmax(1)},
    "log-softmax": {"after": nn.LogSoftmax(1)},
    "times 1000": {"after": lambda z: z * 1000},
    "times 0.0001": {"after": lambda z: z * 1e-4},
    "detached input": {"before": lambda x: x.detach()},
    "rounded input": {"before": lambda x: (x * 2**20).round() / 2**20},
    "tuple": {"after": lambda z: (z, None)},
    "dict": {"after": lambda z: {"features": z[:, :1], "logits": z}},
    "object": {"after": lambda z: SimpleNamespace(logits=z)},
}
every_function = pytest.mark.parametrize("name", FUNCTIONS)


def one_sided(dtype=torch.float32, shape=(3, 6, 6), classes=2):
    """Images of one class only, so that a single perturbation is best for them all."""
    model, x, y = linear(classes, shape, 24, dtype)
    rows = y == y.mode().values
    return model, x[rows], y[rows]


def same(a, b):
    return torch.allclose(a.double(), b.double(), atol=1e-3)


@every_function
@pytest.mark.parametrize("dress", DRESSES)
def test_how_the_output_or_input_is_dressed_changes_nothing(name, dress):
    model, x, y = one_sided()
    assert same(FUNCTIONS[name](Wrapped(model, **DRESSES[dress]), x, y), FUNCTIONS[name](model, x, y))


@every_function
@pytest.mark.parametrize("after", [lambda z: z[:, 1] - z[:, 0], lambda z: z[:, 1:] - z[:, :1]])
@pytest.mark.parametrize("label", [0, 1])
def test_one_output_is_two_classes(name, after, label):
    model, x, y = linear(2, count=24, dtype=torch.float32)
    x, y, both = x[y == label], y[y == label], Wrapped(model, after=lambda z: z - z.mean(1, keepdim=True))
    assert same(FUNCTIONS[name](Wrapped(model, after=after), x, y), FUNCTIONS[name](both, x, y))


@every_function
def test_a_model_in_train_mode_is_judged_in_eval_mode_and_left_as_it_was(name):
    model, x, y = convolutional(count=8, dtype=torch.float32)
    before, expected = copy.deepcopy(model.state_dict()), FUNCTIONS[name](copy.deepcopy(model).eval(), x, y)
    assert same(FUNCTIONS[name](model, x, y), expected) and all(module.training for module in model.modules())
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    assert all(weight.grad is None for weight in model.parameters())


@every_function
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_gradients_may_be_off(name, context):
    expected = FUNCTIONS[name](*one_sided())
    with context():
        assert same(FUNCTIONS[name](*one_sided()), expected)


@every_function
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_weights_of_any_precision(name, dtype):
    model, x, y = one_sided()
    expected, found = FUNCTIONS[name](model, x, y), FUNCTIONS[name](copy.deepcopy(model).to(dtype), x, y)
    assert found.dtype in (torch.bool, torch.float32) and (found.double() - expected.double()).abs().mean() < 0.1


@every_function
def test_noise_inside_the_model(name):
    model, x, y = one_sided()
    noisy = Wrapped(model, before=lambda x: x + 1e-5 * torch.randn_like(x))
    assert same(FUNCTIONS[name](noisy, x, y), FUNCTIONS[name](model, x, y))


@every_function
@pytest.mark.parametrize(
    ("shape", "classes"), [((1, 8, 64), 8), ((3, 375, 500), 2), ((1, 1, 1), 2), ((1, 2, 2), 21_000)]
)
def test_any_shape_and_number_of_classes(name, shape, classes):
    model, x, y = linear(classes, shape, 4, torch.float32)
    found = FUNCTIONS[name](model, x, y)
    assert found.isfinite().all() and found.shape in ((4,), shape, (4, *shape[1:]))


@every_function
def test_pixels_as_people_have_them(name):
    model, x, y = one_sided()
    levels = (x * 255).round().byte()
    levels[0, 0, 0, 0] = 0
    expected = FUNCTIONS[name](model, levels / 255, y)
    for images in (levels, levels.numpy(), (levels / 255 - 3e-8 * (levels == 0)).numpy()):
        assert same(FUNCTIONS[name](model, images, y.numpy()), expected)
    for images in (levels.float(), (x - 0.5) / 0.01):
        with pytest.raises(feint.InputError, match="mean="):
            FUNCTIONS[name](model, images, y)


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "train"])
def test_a_batch_of_one_and_images_that_are_all_wrong(name):
    model, x, y = one_sided()
    assert len(FUNCTIONS[name](model, x[:1], y[:1])) in (1, 3)
    found = FUNCTIONS[name](model, x, 1 - y)
    expected = {"certify": torch.zeros(len(x)), "universal": None, "explain": None}.get(name, torch.ones(len(x)))
    assert same(found, FUNCTIONS[name](model, x, y) if expected is None else expected)


@pytest.mark.parametrize("method", ["sga", "uan"])
def test_the_scale_of_a_networks_logits_does_not_weaken_a_universal_perturbation(demo_model, fashion, method):
    chosen, rates = feint.universals.METHODS[method](steps=30, batch=16), []
    for scale in (1, 1e3, 1e-4):
        model = Wrapped(demo_model, after=lambda z, scale=scale: z * scale)
        rates.append(feint.universal(model, *fashion, chosen, eps=0.1).fooling_rate)
    assert min(rates) > 0.85 * rates[0] > 0.3, rates


COMMANDS = {
    "audit": ["--eps", "0.02", "--effort", "quick"],
    "attack": ["--eps", "0.02", "-a", "fgsm"],
    "compare": ["--eps", "0.02", "-a", "fgsm"],
    "universal": ["--eps", "0.1", "--steps", "3", "--holdout", "0.5"],
    "explain": ["-m", "saliency", "--metrics", "deletion"],
    "certify": ["--sigma", "0.1", "--samples", "20"],
    "train": ["--eps", "0.02", "--epochs", "1", "-m", "standard", "--holdout", "0.1"],
}
every_command = pytest.mark.parametrize("command", COMMANDS)
NAMES = ["=1+1", "<script>alert(1)</script>", *"abcdefgh"]


@pytest.fixture
def table(cli):
    """40 images under awkward names, of which the first is cut short."""
    arrays = np.load(DATA["fashion"])
    rows = [(f"=1+{number} <script>.png", NAMES[label]) for number, label in enumerate(arrays["y"][:40])]
    for (name, _), pixels in zip(rows, arrays["x"], strict=False):
        Image.fromarray(pixels[..., 0]).save(name)
    Path(rows[0][0]).write_bytes(Path(rows[0][0]).read_bytes()[:60])
    Path("names.txt").write_text("\n".join(NAMES))
    with open("labels.csv", "w", newline="") as stream:
        csv.writer(stream).writerows([("filename", "label"), *rows])
    return "labels.csv", "--classes", "names.txt"


@every_command
def test_a_damaged_image_is_named_and_text_stays_text(cli, table, command):
    assert cli(command, "demo:standard", *table, *COMMANDS[command], "--out", "out")[0] == 0
    assert [image["name"] for image in json.loads(Path("out/result.json").read_text())["unjudged"]] == [
        "=1+0 <script>.png"
    ]
    page = Path("out/report.html").read_text()
    assert "<script" not in page and "=1+0 &lt;script&gt;.png" in page
    cells = [
        cell for path in Path("out").glob("*.csv") for row in csv.reader(path.read_text().splitlines()) for cell in row
    ]
    assert not any(cell.startswith("=") for cell in cells)


def test_a_damaged_image_among_those_that_judge_a_training(cli, table):
    words = "train", "demo:standard", "demo:fashion", "--limit", "20", "--test", *table, *COMMANDS["train"][:-2]
    assert cli(*words, "--out", "out")[0] == 0
    assert len(json.loads(Path("out/result.json").read_text())["unjudged"]) == 1


@every_command
def test_nan_for_one_image_is_that_images_error(cli, no_charts, command):
    arrays = dict(np.load(DATA["fashion"]))
    x, y = arrays["x"][:20].copy(), arrays["y"][:20]
    x[7] = 255
    np.savez("data.npz", x=x, y=y)
    Path("model.py").write_text(
        "import feint\n"
        "def build():\n"
        "    model = feint.load_model('demo:standard')\n"
        "    model.model.register_forward_hook(lambda _, x, z: z / (x[0].flatten(1).amin(1, True) < 0.5))\n"
        "    return model\n"
    )
    more = ["--test", "data.npz", "--limit", "20"] * (command in ("universal", "train"))
    data = "demo:fashion" if more else "data.npz"
    words = [*COMMANDS[command][:-2], *more] if more else COMMANDS[command]  # --test replaces --holdout
    status, printed = cli(command, "model.py:build", data, *words, "--out", "out")
    assert status == 0, printed
    (image,) = json.loads(Path("out/result.json").read_text())["unjudged"]
    assert image["name"] == "7" and "NaN" in image["cause"]


def test_an_image_without_an_answer_has_no_map_and_no_score():
    model, x, _ = linear(dtype=torch.float32)
    x[2, 0, 0, 0] = 0
    broken, others = Wrapped(model, before=lambda x: x / (x[:, :1, :1, :1] > 0.2)), torch.arange(8) != 2
    maps = feint.explain(broken, x, "saliency")
    assert maps[2].isnan().all() and torch.allclose(maps[others], feint.explain(model, x[others], "saliency"))
    assert (
        len(feint.score_explanations(broken, x, ["saliency"], metrics=["complexity"]).values["saliency"]["complexity"])
        == 7
    )


@pytest.mark.parametrize("command", [command for command in COMMANDS if command != "train"])
@pytest.mark.parametrize("fault", ["labels", "preprocessing"])
def test_accuracy_near_chance_stops_the_run_and_leaves_nothing(cli, command, fault):
    arrays = np.load(DATA["fashion"])
    np.savez("data.npz", x=arrays["x"][:64], y=(arrays["y"][:64] + (fault == "labels")) % 10)
    words = command, "demo:standard", "data.npz", *COMMANDS[command], "--out", "out"
    words += ("--mean", "0", "--std", "255") * (fault == "preprocessing")
    status, printed = cli(*words)
    assert status == 2 and "labels counted from 1" in printed and not Path("out").exists()


def test_accuracy_near_chance_stops_a_stored_perturbation_from_being_judged(cli):
    words = "universal", "demo:standard", "demo:fashion", "--limit", "64"
    assert cli(*words, "--steps", "1", "--out", "fit")[0] == 0
    words += "--apply", "fit/perturbation.safetensors", "--mean", "0", "--std", "255"
    assert "no better than guessing" in cli(*words)[1] and cli(*words, "--allow-chance")[0] == 0


@pytest.mark.parametrize("command", [command for command in COMMANDS if command != "certify"])
def test_an_eps_of_8_suggests_8_over_255(cli, command):
    status, printed = cli(command, "demo:standard", "demo:fashion", "--eps", "8", *["--leak"] * (command == "explain"))
    assert status == 2 and "8/255" in printed


@pytest.mark.parametrize("command", ["audit", "attack", "compare"])
def test_a_constant_model_is_never_called_sturdy(cli, command):
    Path("model.py").write_text("import torch\nbuild = lambda x: torch.arange(10.0).expand(len(x), 10).numpy()")
    words = ["-a", "square"] * (command != "audit")
    status, printed = cli(
        command, "model.py:build", "demo:fashion", "--limit", "40", "--eps", "0.1", *words, "--out", "out"
    )
    assert status == 4 and "do not change with the image" in printed
    assert json.loads(Path("out/result.json").read_text()).get("robust_accuracy", 0) == 0


def test_no_perturbation_is_fitted_to_a_constant_model():
    model, x, y = one_sided()
    with pytest.raises(feint.InputError, match="do not change with the image"):
        FUNCTIONS["universal"](Wrapped(model, after=lambda z: 0 * z), x, y)


def test_no_perturbation_is_fitted_without_a_gradient():
    model, x, y = one_sided()
    weight, bias = (tensor.detach().numpy() for tensor in model[1].parameters())
    opaque = Wrapped(nn.Identity(), after=lambda x: torch.from_numpy(x.flatten(1).numpy() @ weight.T + bias))
    with pytest.raises(feint.InputError, match="no gradient"):
        FUNCTIONS["universal"](opaque, x, y)
