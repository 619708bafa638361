"""What every workflow has in common, whether it is called from Python or is a command."""

import copy
import ctypes
import pickle
import random
from collections import UserList
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from folders import contents, result, without_times
from matplotlib.figure import Figure
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset
from toys import Wrapped

import feint
from feint.demo import DATA

COUNT = 12
# The options of each workflow, as the command line spells them.
OPTIONS = {
    "audit": {"eps": "8/255", "effort": "quick"},
    "attack": {"attack": "pgd:steps=5,alpha=2/255", "eps": "8/255"},
    "compare": {"attacks": "fgsm,pgd:steps=5,alpha=2/255", "eps": "8/255"},
    "explain": {"method": "smoothgrad", "samples": 2, "noise": "20/255"},
    "universal": {"method": "sga:steps=3,batch=4", "eps": "20/255", "holdout": "25%"},
    "train": {"method": "pgd:steps=2", "eps": "8/255", "epochs": 2, "batch": 4, "rate": "1/1000", "holdout": "25%"},
    "certify": {"eps": "8/255,16/255", "sigma": "16/255", "samples": 20, "confidence": "99%"},
}
every_workflow = pytest.mark.parametrize("name", OPTIONS)


@pytest.fixture(autouse=True)
def files(cli, monkeypatch):
    """data.npz, and in net.py a linear model that gets its images right."""
    monkeypatch.setattr("torch.export.export", None)  # it takes seconds
    arrays = np.load(DATA["fashion"])
    x, y = arrays["x"][:COUNT].reshape(COUNT, 28, 28)[:, 2::4, 2::4], arrays["y"][:COUNT] % 3
    np.savez("data.npz", x=x, y=y)
    np.save("weight.npy", np.linalg.lstsq(x.reshape(COUNT, -1) / 255, np.eye(3)[y], rcond=None)[0].T)
    Path("net.py").write_text(
        "import numpy, torch\nnet = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(49, 3, bias=False))\n"
        "net[1].weight.data = torch.tensor(numpy.load('weight.npy'), dtype=torch.float32).contiguous()"
    )


def tensors():
    arrays = np.load("data.npz")
    return torch.from_numpy(arrays["x"])[:, None] / 255, torch.from_numpy(arrays["y"]).long()


def run(name, *data, model="net.py:net", **options):
    data = data[:1] if name == "explain" else data  # it takes no labels
    return getattr(feint, name)(model, *data or ["data.npz"], **OPTIONS[name] | options)


def outcome(found):
    """The numbers of a live result."""
    if isinstance(found, torch.Tensor):
        return found.tolist()
    if hasattr(found, "scores"):
        return [outcome(each) for each in found.results.values()]
    if hasattr(found, "history"):
        return [value.tolist() for value in found.model.state_dict().values()], outcome(found.after)
    if hasattr(found, "verdicts"):
        return found.perturbation.tolist(), found.fooling_rate
    return found.radius.tolist(), found.labels.tolist(), getattr(found, "distance", found.prediction).tolist()


@every_workflow
def test_the_command_and_the_function_write_the_same(cli, no_charts, name):
    words = [f"--{option}={value}" for option, value in OPTIONS[name].items()]
    status, printed = cli(name, "net.py:net", "data.npz", *words, "--seed", 3, "--out", "command")
    assert status == 0, printed
    run(name, seed=3, out="python")
    assert contents("python") == contents("command")
    assert without_times(feint.load("command").stored.model_dump(mode="json")) == without_times(result("command"))
    assert len(feint.load("command").rows) == {"compare": 0, "train": 0, "universal": 3}.get(name, COUNT)


@every_workflow
def test_every_form_of_data_gives_the_result_of_the_tensors(name):
    x, y = tensors()
    pictures = [Image.fromarray(each) for each in np.load("data.npz")["x"]]
    forms = {
        "DATA": "data.npz",
        "Path": Path("data.npz"),
        "Dataset": TensorDataset(x, y),
        "shuffled": DataLoader(TensorDataset(x, y), 5, shuffle=True),
        "dicts": DataLoader([{"image": image, "label": label} for image, label in zip(x, y, strict=True)], 5),
        "PIL": DataLoader(list(zip(pictures, y.tolist(), strict=True)), 5),
        "pairs": list(zip(x, y, strict=True)),
        "not torch's": UserList({"img": image, "label": int(label)} for image, label in zip(pictures, y, strict=True)),
        "stream": zip(x.split(5), y.split(5), strict=True),
    }
    expected = outcome(run(name, x, y))
    assert [form for form, data in forms.items() if outcome(run(name, data)) != expected] == []


def test_a_random_transform_gives_the_same_pixels_in_any_block(monkeypatch):
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return image * (1 - 0.1 * (torch.rand(()) + np.random.rand() + random.random())), label

    whole = run("attack", Noisy(*tensors()))
    monkeypatch.setattr("feint.core.batch.CPU_BLOCK_VALUES", 5 * 49)
    assert torch.equal(run("attack", Noisy(*tensors())).image_size, whole.image_size)


def test_pil_images_may_come_with_their_labels():
    x, y = tensors()
    pictures = [Image.fromarray(each) for each in np.load("data.npz")["x"]]
    assert outcome(run("attack", pictures, y)) == outcome(run("attack", x, y))


@every_workflow
@pytest.mark.parametrize("out", [None, "out"])
def test_a_result_shows_itself_and_can_be_copied(name, out):
    found = run(name, *tensors(), model=feint.load_model("net.py:net").model, out=out)
    for twin in (pickle.loads(pickle.dumps(found)), copy.deepcopy(found)):
        assert outcome(twin) == outcome(found)
        assert name == "explain" or twin.report is None or twin.report.stored == found.report.stored
    assert "<iframe" in found._repr_html_() and isinstance(found.plot(), Figure)
    assert found.report.recipe.command == name and Path("out").exists() == bool(out)


@pytest.mark.parametrize(
    "call",
    [
        lambda *inputs: feint.explain(*inputs, "saliency,occlusion"),
        lambda *inputs: feint.score_explanations(*inputs, ["saliency"], metrics="deletion"),
        lambda *inputs: feint.leak(*inputs, "saliency", eps="20/255", queries=30),
        lambda *inputs: feint.score_explanations(*inputs, {"mine": torch.rand(COUNT, 7, 7)}, metrics="deletion"),
        feint.counterfactuals,
    ],
)
def test_the_parts_of_an_explanation_show_themselves_and_can_be_copied(call):
    found = call("net.py:net", "data.npz")
    assert "<iframe" in found._repr_html_() and isinstance(found.plot(), Figure)
    assert repr(pickle.loads(pickle.dumps(found))) == repr(copy.deepcopy(found)) == repr(found)


@pytest.mark.parametrize("folder", sorted((Path(__file__).parents[1] / "stored").glob("*/result.json")))
def test_stored_results_are_loaded(folder):
    report = feint.load(folder.parent)
    assert report.images == result(folder.parent)["images"] and report.recipe.command in repr(report)
    assert len(report.rows) == report.images * (folder.parent / "images.csv").exists()
    assert copy.deepcopy(report).stored == report.stored


@pytest.mark.parametrize("name", ["audit", "attack", "compare", "universal", "train"])
def test_a_call_that_was_stopped_goes_on(name, no_charts, monkeypatch):
    monkeypatch.setattr("feint.runs.runner.MOST_PER_BLOCK", 3)
    monkeypatch.setattr("feint.runs.runner.FEWEST_PER_BLOCK", 3)
    monkeypatch.setattr("feint.core.checkpoint.Checkpoint.is_due", True)
    network, seen, most = feint.load_model("net.py:net").model, [], [float("inf")]

    def count(x):
        seen.append(len(x))
        if len(seen) > most[0]:
            raise KeyboardInterrupt
        return x

    def passes(out):
        seen.clear()
        return outcome(run(name, *tensors(), model=Wrapped(network, count), out=out)), len(seen)

    expected, all_passes = passes("whole")
    most[0] = all_passes - 8
    with pytest.raises(KeyboardInterrupt):
        passes("out")
    most[0] = float("inf")
    found, later_passes = passes("out")
    assert found == expected and later_passes < all_passes and contents("out") == contents("whole")


def test_settings_and_numbers_may_be_text():
    as_objects = {
        "attack": {"attack": feint.attacks.PGD(steps=5, alpha=2 / 255), "eps": 8 / 255},
        "compare": {"attacks": [feint.attacks.FGSM(), "pgd:steps=5,alpha=2/255"], "eps": 8 / 255},
        "universal": {"method": feint.universals.SGA(steps=3, batch=4), "eps": 20 / 255, "holdout": 0.25},
        "train": {"method": feint.training.PGD(steps=2), "eps": 8 / 255, "rate": 1e-3, "holdout": 0.25},
        "certify": {"eps": [8 / 255, 16 / 255], "sigma": 16 / 255, "confidence": 0.99},
        "explain": {"noise": 20 / 255},
    }
    assert all(outcome(run(name, **options)) == outcome(run(name)) for name, options in as_objects.items())
    in_place_of_labels = feint.attack("net.py:net", "data.npz", "pgd:steps=5,alpha=2/255", eps=["8/255"])
    assert outcome(in_place_of_labels) == outcome(run("attack"))


@pytest.mark.parametrize("option", ["method=uap", "norm=l2", "eps=0.1", "target=1", "test=data.npz", "holdout=0.5"])
def test_applying_a_perturbation_takes_no_option_of_the_fit(cli, option):
    name, value = option.split("=")
    status, printed = cli("universal", "net.py:net", "data.npz", "--apply", "any.safetensors", f"--{option}")
    assert status == 2 and f"--{name}) has no effect" in printed
    with pytest.raises(feint.InputError, match="has no effect"):
        feint.universal("net.py:net", "data.npz", apply="any.safetensors", **{name: value})


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("audit", {"overwrite": True}),
        ("audit", {"save_images": True}),
        ("audit", {"labels": [0] * COUNT}),
        ("audit", {"root": "data"}),
        ("audit", {"colour": "red"}),
        ("attack", {"weights_key": "ema"}),
        ("compare", {"keep_images": True}),
        ("explain", {"neighbours": 3}),
        ("explain", {"eps": 0.1}),
        ("explain", {"workers": 2}),
        ("universal", {"test": "data.npz"}),
        ("train", {"test": "data.npz"}),
        ("train", {"batch_size": 4}),
        ("certify", {"sigma": None}),
    ],
)
def test_an_option_without_effect_is_refused(name, options):
    with pytest.raises(feint.InputError, match=r"no effect|has no option|--weights"):
        run(name, **options)


@every_workflow
def test_the_host_is_left_alone(name, no_charts, monkeypatch):
    def state():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
        return *generators, random.getstate(), torch.get_num_threads(), torch.is_grad_enabled()

    def library(name, *more, **options):
        assert name is not None, "mallopt is found through the C library"
        return opener(name, *more, **options)

    opener, loader, before = ctypes.CDLL, DataLoader(TensorDataset(*tensors()), 5, shuffle=True), state()
    monkeypatch.setattr(ctypes, "CDLL", library)
    run(name, loader, out="out")
    assert state() == before


@pytest.mark.parametrize("has_one", [False, True])
def test_the_users_accelerator_works_after_training(has_one):
    expected = outcome(run("train"))
    try:
        if has_one:
            Accelerator(mixed_precision="bf16", cpu=True)
            assert outcome(run("train")) == expected
        assert Accelerator(mixed_precision="bf16", cpu=True).mixed_precision == "bf16"
    finally:
        AcceleratorState._reset_state(True)
