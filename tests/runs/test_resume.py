"""A run that is stopped goes on, and ends as an unbroken one does."""

import itertools
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from faulty_model import logged
from folders import contents

from feint.demo import DATA

COMMON = ["demo:fashion", "--limit", "64", "--eps", "0.02", "--precision", "full", "--device", "cpu"]
COMMANDS = {
    "audit": ["--effort", "quick", "--save-images", "--batch-size", "16"],
    "attack": ["-a", "square", "--queries", "40", "--batch-size", "16"],
    "compare": ["-a", "fgsm,pgd:steps=5", "--batch-size", "16"],
    "universal": ["-m", "nag", "--steps", "12", "--batch", "16", "--batch-size", "16"],
    "train": ["-m", "fgsm", "--epochs", "8", "--batch", "16", "--holdout", "0.03"],
}
SMALL_STEPS = """
import feint.cli.main, feint.runs.runner, feint.core.checkpoint
feint.runs.runner.MOST_PER_BLOCK, feint.core.checkpoint.Checkpoint.is_due = 16, True
feint.cli.main.run()
"""
UNBROKEN = {}


def passes():
    count = sum(images for _, images in logged("log"))
    Path("log").unlink()
    return count


@pytest.mark.parametrize(
    ("command", "accident"),
    [*itertools.product(COMMANDS, ["ctrl-c", "full-disk"]), ("audit", "kill"), ("train", "kill")],
)
def test_the_same_command_goes_on_and_ends_the_same(cli, faulty, monkeypatch, command, accident):
    monkeypatch.setattr("torch.export.export", None)  # it takes seconds, and the weights say all
    words = [command, faulty, *["demo:adversarial"] * (command == "compare"), *COMMON, *COMMANDS[command], "--out"]
    if command not in UNBROKEN:
        assert cli(*words, "out")[0] == 0
        UNBROKEN[command] = contents("out"), passes()
        shutil.rmtree("out")
    expected, all_passes = UNBROKEN[command]

    monkeypatch.setenv("ACCIDENT", f"{accident} {0.6 * all_passes}")
    if accident == "kill":
        assert subprocess.run([sys.executable, "-c", SMALL_STEPS, *words, "out"]).returncode == -signal.SIGKILL
    else:
        status, printed = cli(*words, "out")
        assert status == {"ctrl-c": 130, "full-disk": 2}[accident] and "goes on from here" in printed
    assert not Path("out/result.json").exists()
    for link in filter(Path.is_symlink, list(Path("out").rglob("*"))):
        link.unlink()
    passes()

    assert cli(*words, "out")[0] == 0
    assert passes() < 0.8 * all_passes and contents("out") == expected


@pytest.mark.parametrize("method", ["sga", "uap", "uan"])
def test_each_kind_of_universal_state_is_kept(cli, faulty, monkeypatch, method):
    words = ["universal", faulty, *COMMON, "-m", method, "--steps", "8", "--batch", "16", "--batch-size", "16", "--out"]
    cli(*words, "whole")
    monkeypatch.setenv("ACCIDENT", "ctrl-c 130")
    assert [cli(*words, "out")[0] for _ in range(2)] == [130, 0] and contents("out") == contents("whole")


def test_the_aim_of_a_universal_fit_is_kept(cli, faulty, monkeypatch):
    words = ["universal", faulty, *COMMON, "--steps", "20", "--batch", "16", "--out"]
    monkeypatch.setattr("feint.universals.target_class._best_target", lambda *_: 3)
    cli(*words, "whole")
    monkeypatch.setenv("ACCIDENT", "ctrl-c 200")
    assert cli(*words, "out")[0] == 130
    monkeypatch.setattr("feint.universals.target_class._best_target", lambda *_: 4)
    assert cli(*words, "out")[0] == 0 and contents("out") == contents("whole")


def test_a_change_is_noticed_and_never_mixed_in(cli, faulty, monkeypatch):
    arrays = dict(np.load(DATA["fashion"]))
    np.savez("data.npz", **arrays)
    words = ["attack", faulty, "data.npz", "--limit", "64", "-a", "fgsm", "--device", "cpu", "--out", "out", "--eps"]
    monkeypatch.setenv("ACCIDENT", "ctrl-c 120")
    assert cli(*words, "0.02")[0] == 130
    stopped = contents("out")

    def refused(cause, *more):
        status, printed = cli(*words, *more)
        return status == 2 and cause in printed and contents("out") == stopped

    assert refused("another eps", "0.03") and refused("another norm", "0.02", "--norm", "l2")
    assert refused("another model", "0.02", "--mean", "0.1", "--std", "1")
    with monkeypatch.context() as patch:  # neither in the weights nor in the file
        patch.setenv("GAIN", "1.01")
        assert refused("no longer gives the scores", "0.02")
    np.savez("data.npz", **arrays | {"x": arrays["x"] ^ 1})
    assert refused("another data", "0.02")
    np.savez("data.npz", **arrays)
    assert cli(*words, "0.02")[0] == 0


def test_images_that_a_dead_service_left_are_tried_again(cli, faulty, monkeypatch):
    Path("service.py").write_text(
        "import os, torch, feint\n"
        "network, seen = feint.load_model('demo:standard', device='cpu'), [0]\n"
        "def predict(x):\n"
        "    seen[0] += len(x)\n"
        "    assert seen[0] < int(os.environ['QUOTA'])\n"
        "    return network(torch.from_numpy(x)).detach().numpy()\n"
    )
    monkeypatch.setattr("feint.engine.retry.PAUSES", (0,))
    words = ["attack", "service.py:predict", *COMMON, "-a", "square", "--queries", "20", "--batch-size", "16", "--out"]
    for quota, out, is_down in ((10**6, "whole", False), (700, "out", True), (700, "out", False)):
        monkeypatch.setenv("QUOTA", str(quota))
        assert ("stopped answering" in cli(*words, out)[1]) == is_down
    assert contents("out") == contents("whole")
