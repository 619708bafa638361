"""A model passes a gate only on a conclusive result, and a run that is set up wrongly stops."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from files import write_onnx
from folders import result
from PIL import Image
from toys import Wrapped, linear

import feint
from feint.demo import DATA

DEMO = "demo:standard", "demo:fashion"
MODELS = """
import os, sys, torch, feint
from feint.models.networks import Architecture, Network

demo = feint.load_model("demo:standard", device="cpu").model

class Around(torch.nn.Module):
    def __init__(self, before):
        super().__init__()
        self.demo, self.before = demo, before

    def forward(self, x):
        return self.demo(self.before(x))

def predict(x):
    return demo(torch.from_numpy(x)).detach().numpy()

def exits():
    sys.exit()

def predict_and_exit(x):
    return predict(x) if len(x) < 10 else sys.exit(0)

untrained = Network(Architecture("lenet", (1, 28, 28), 10))
exits_later = Around(lambda x: x if len(x) < 10 else sys.exit(0))
clamped = Around(lambda x: x.clamp(0, 1))
standardised = Around(lambda x: x * 0.02 + 0.9)
"""


@pytest.fixture
def models(cli, no_charts):
    Path("m.py").write_text(MODELS)


@pytest.fixture(params=["command", "python"])
def audit(request, cli, models):
    """Gives the stored result, or the message with which the run was refused."""

    def through_python(model, data, **options):
        try:
            feint.audit(model, data, out="out", overwrite=True, **options)
        except feint.InputError as error:
            return str(error)
        return result("out")

    def through_the_command(model, data, **options):
        words = [f"--{name.replace('_', '-')}" + f"={value}" * (value is not True) for name, value in options.items()]
        status, printed = cli("audit", model, data, "--out", "out", "--overwrite", *words)
        if status == 2:
            return printed
        outcome = result("out")["outcome"]
        assert status == ({"FAILED": 1, "INCONCLUSIVE": 4}.get(outcome, 0) if "fail_under" in options else 0)
        page = re.sub("<[^>]*>", " ", Path("out/report.html").read_text().split("<body>")[1])
        assert outcome is None or (printed.startswith(outcome) and re.search("[A-Z]{6,}|%", page)[0] == outcome)
        return result("out")

    return through_python if request.param == "python" else through_the_command


def codes(stored):
    return {finding["code"] for finding in stored["warnings"] if finding["inconclusive"]}


def test_a_gate_is_passed_or_failed(audit):
    outcomes = [audit(*DEMO, eps="4/255", limit=12, effort="quick", fail_under=share) for share in ("20%", 0.99)]
    assert [(each["outcome"], each["conclusive"]) for each in outcomes] == [("PASSED", True), ("FAILED", True)]


def test_a_search_that_was_cut_short_passes_no_gate(audit):
    stored = audit(*DEMO, eps=0.3, limit=20, queries=1, fail_under="1%")
    assert stored["outcome"] == "INCONCLUSIVE" and not stored["conclusive"] and codes(stored) == {"search-cut-short"}
    assert audit(*DEMO, eps=0.3, limit=20, queries=1)["outcome"] == "INCONCLUSIVE"


@pytest.mark.parametrize("kind", ["function", "onnx"])
def test_a_black_box_passes_only_against_the_attacker_that_was_named(audit, kind):
    network, x, y = linear(shape=(3, 5, 6), dtype=torch.float32)
    write_onnx("m.onnx", network, ["N", 3, 5, 6])
    np.savez("data.npz", x=x.numpy(), y=y.numpy())
    inputs = ("m.py:predict", DEMO[1]) if kind == "function" else ("m.onnx", "data.npz")
    gate = {"eps": 0.001, "limit": 3, "queries": 100, "fail_under": "30%"}
    unnamed = audit(*inputs, **gate)
    assert unnamed["outcome"] == "INCONCLUSIVE" and codes(unnamed) == {"limited-access"}
    assert audit(*inputs, **gate, access="scores")["outcome"] == "PASSED"
    assert audit(*inputs, **gate | {"queries": 2}, access="scores")["outcome"] == "INCONCLUSIVE"


@pytest.mark.parametrize("name", ["exits", "exits_later", "predict_and_exit"])
def test_a_model_that_exits_passes_no_gate(cli, models, name):
    status, printed = cli(
        "audit", f"m.py:{name}", DEMO[1], "--eps", 0.1, "--limit", 20, "--fail-under", 0, "--out", "o"
    )
    assert status in (2, 3) and "sys.exit" in printed and not Path("o").exists()
    with pytest.raises(Exception, match=r"sys\.exit"):
        feint.audit(f"m.py:{name}", DEMO[1], eps=0.1, limit=20)


def test_an_untrained_network_on_images_without_labels_stops_the_run(audit):
    np.savez("data.npz", x=np.load(DATA["fashion"])["x"][:40])
    assert "weights that were not loaded" in audit("m.py:untrained", "data.npz", eps=0.001, fail_under="50%")
    assert not Path("out").exists()
    few = audit("m.py:untrained", "data.npz", eps=1e-5, limit=8, effort="quick", fail_under="50%")
    assert few["outcome"] == "INCONCLUSIVE" and "chance-accuracy" in codes(few)


def test_chance_is_the_majoritys_share(audit, fashion):
    x, y = (each.numpy() for each in fashion)
    Path("one.py").write_text(
        "import torch\nclass Bags(torch.nn.Module):\n"
        "    def forward(self, x):\n        return x.flatten(1)[:, :10] + 9 * (torch.arange(10) == 8)\n"
    )
    rows = [*np.flatnonzero(y == 8)[:36], *np.flatnonzero(y != 8)[:6]]
    np.savez("data.npz", x=x[rows], y=y[rows])
    assert "commonest class, which has 85.7%" in audit("one.py:Bags", "data.npz", eps=0)
    assert audit(DEMO[0], "data.npz", eps=0, fail_under="80%")["outcome"] == "PASSED"

    Path("data/Bag").mkdir(parents=True)
    for row in rows[:36]:
        Image.fromarray((255 * x[row, 0]).round().astype(np.uint8)).save(f"data/Bag/{row}.png")
    assert audit(DEMO[0], "data", eps=0, fail_under="80%")["outcome"] == "PASSED"


def test_a_surrogate_without_its_normalisation_is_refused(audit):
    message = audit("m.py:predict", DEMO[1], eps=0.03, limit=24, queries=100, surrogate="m.py:standardised")
    assert "A surrogate gives the expected class for only" in message and not Path("out").exists()


def test_a_surrogate_with_its_normalisation_is_used(demo_model, fashion):
    surrogate = feint.Classifier(Wrapped(demo_model, before=lambda x: x * 0.02 + 0.9), mean=[0.9], std=[0.02])
    x, y = (each[:12] for each in fashion)
    assert feint.audit(demo_model, x, y, eps=0.1, queries=20, access="scores", surrogate=surrogate).robust_accuracy == 0


def test_a_clamp_in_front_of_the_model_is_no_defence(cli, models):
    for model, out in (("demo:standard", "bare"), ("m.py:clamped", "clamped")):
        assert cli("audit", model, DEMO[1], "--eps", "8/255", "--limit", 40, "--effort", "quick", "--out", out)[0] == 0
    assert result("clamped")["robust_accuracy"] == result("bare")["robust_accuracy"] < 0.45
