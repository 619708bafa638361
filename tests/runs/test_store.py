"""No finished work is lost, and the work of two models or two runs is never mixed."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from folders import contents, result
from toys import Wrapped

import feint

SERVICE = """
import os, torch, feint
networks = {name: feint.load_model(f"demo:{name}", device="cpu") for name in ("standard", "adversarial")}
seen = [0]

def scores(x):
    seen[0] += len(x)
    if seen[0] > float(os.environ.get("STOP_AFTER", "inf")):
        raise KeyboardInterrupt
    if seen[0] > float(os.environ.get("DOWN_AFTER", "inf")):
        raise ConnectionError("the service is down")
    with torch.no_grad():
        return networks[os.environ.get("SERVED", "standard")](torch.from_numpy(x)).numpy()

def labels(x):
    return scores(x).argmax(1)

def noisy(x):
    return scores(x + 0.02 * torch.randn(x.shape).numpy())
"""


@pytest.fixture(params=["command", "python"])
def attack(request, cli, no_charts, monkeypatch):
    """Attacks a function of SERVICE. Gives the exit status, or what stands for it in Python, and the message."""
    Path("service.py").write_text(SERVICE)
    monkeypatch.setattr("feint.engine.retry.time", SimpleNamespace(sleep=lambda seconds: None))
    monkeypatch.setattr("feint.runs.runner.MOST_PER_BLOCK", 8)
    monkeypatch.setattr("feint.runs.runner.NOISY_BLOCK", 8)

    def run(name="scores", environment=None, **changes):
        options = {"attack": "square", "eps": 0.1, "queries": 30, "limit": 16, "out": "out"} | changes
        with monkeypatch.context() as patch:
            for variable, value in (environment or {}).items():
                patch.setenv(variable, str(value))
            if request.param == "command":
                words = (f"--{key.replace('_', '-')}" + f"={x}" * (x is not True) for key, x in options.items())
                return cli("attack", f"service.py:{name}", "demo:fashion", *words)
            try:
                return 4 * feint.attack(f"service.py:{name}", "demo:fashion", **options).report.is_unjudged, ""
            except feint.InputError as error:
                return 2, str(error)
            except KeyboardInterrupt:
                return 130, ""

    return run


def test_a_finished_result_gives_way_only_to_overwrite(attack):
    changed = {"SERVED": "adversarial"}
    assert attack(save_images=True)[0] == 0
    Path("out/notes.txt").write_text("mine")
    first = contents("out")
    for environment in (None, changed):
        status, message = attack("scores", environment, save_images=True)
        assert status == 2 and "finished result" in message and "--overwrite" in message and contents("out") == first

    assert attack("scores", changed, save_images=True, overwrite=True)[0] == 0
    assert attack("scores", changed, save_images=True, out="fresh")[0] == 0
    assert contents("out") == contents("fresh") | {"notes.txt": True}
    assert any(name.startswith("adversarial/") for name in first.keys() - contents("out").keys())
    assert Path("out/notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("accident", "expected"), [("DOWN_AFTER=0", 2), ("DOWN_AFTER=250", 4), ("STOP_AFTER=250", 130)]
)
def test_the_old_result_stays_until_the_new_one_is_whole(attack, accident, expected):
    assert attack()[0] == 0
    first = contents("out")
    assert attack("scores", dict([accident.split("=")]), overwrite=True, seed=1)[0] == expected
    assert first.items() <= contents("out").items()
    assert attack(overwrite=True, seed=1)[0] == 0 and result("out")["recipe"]["seed"] == 1
    assert not [path for path in Path("out").iterdir() if path.name.startswith(".")]


def test_overwrite_leaves_the_users_files_inside_feints_folders(attack):
    assert attack(save_images=True)[0] == 0
    for name in ("model.pt2", "saliency/plot.py", "adversarial/README.txt"):
        Path("out", name).parent.mkdir(exist_ok=True)
        Path("out", name).write_text("mine")
    assert attack(overwrite=True, save_images=True, seed=1)[0] == 0
    assert all(Path("out", name).exists() for name in ("model.pt2", "saliency/plot.py", "adversarial/README.txt"))


@pytest.mark.parametrize(("name", "method"), [("noisy", "square"), ("labels", "rays")])
def test_a_model_that_changes_before_the_resume_is_refused(attack, monkeypatch, name, method):
    write = feint.runs.runner._write_block

    def write_and_stop(*arguments):
        write(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("feint.runs.runner._write_block", write_and_stop)
        assert attack(name, attack=method, queries=8)[0] == 130
    stopped = contents("out")
    status, message = attack(name, {"SERVED": "adversarial"}, attack=method, queries=8)
    assert status == 2 and "no longer gives the scores" in message and contents("out") == stopped
    assert attack(name, attack=method, queries=8)[0] == 0


def test_a_second_run_on_the_folder_is_refused_at_the_start(attack, demo_model, fashion):
    second = []

    def start_another(x):
        if Path("out").exists() and not second:
            second.append(attack("scores", {"STOP_AFTER": 20}, overwrite=True))
        return x

    feint.attack(Wrapped(demo_model, start_another), fashion[0][:4], fashion[1][:4], "fgsm", eps=0.1, out="out")
    assert second[0][0] == 2 and "Another run is writing to out" in second[0][1] and result("out")["images"] == 4


@pytest.mark.parametrize("out", ["service.py", "service.py/out", "read-only/out"])
def test_a_folder_that_cannot_be_written_is_refused_at_the_start(attack, out):
    Path("read-only").mkdir(0o555)
    if out.startswith("read-only") and os.access("read-only", os.W_OK):
        pytest.skip("this user may write anywhere")
    status, message = attack("scores", {"STOP_AFTER": 20}, out=out)
    assert status == 2 and "--out" in message


def test_without_a_name_a_second_run_gets_a_folder_of_its_own(cli):
    words = "attack", "demo:standard", "demo:fashion", "-a", "fgsm", "--eps", 0.1, "--limit", 2
    assert cli(*words)[0] == cli(*words)[0] == 0
    first, second = sorted(Path().iterdir())
    assert second.name == f"{first.name}-2" and contents(first) == contents(second)


def test_a_sweep_saves_as_many_images_as_its_largest_bound(cli):
    words = "audit", "demo:standard", "demo:fashion", "--limit", 24, "--effort", "quick", "--save-images", "--eps"
    assert cli(*words, "0,0.5/255,8/255", "--out", "sweep")[0] == 0
    stored = result("sweep")
    assert stored["saved_images"] == stored["statuses"]["broken"] == len(list(Path("sweep/adversarial").glob("*.png")))
    found = feint.audit("demo:standard", "demo:fashion", limit=24, effort="quick", eps="8/255", grid=True)
    assert int(torch.isfinite(found.grid_distance).sum()) == stored["saved_images"] > 8
