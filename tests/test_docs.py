"""The manual's examples run. Hub models and users' files have tiny stand-ins, and long runs are cut short."""

import itertools
import re
import shlex
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from files import shard, write_onnx
from PIL import Image
from torch import nn

import feint
from feint.data import arrays
from feint.models import loading as models

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
STAND_INS = {"MODEL": "timm:any", "DATA": "photos/"}
STAND_INS["SHARED/data/photos/labels.csv"] = "photos/labels.csv"
# What is added to a command that has this word.
SHORTER = {"train": "--epochs 1", "universal": "--steps 2", "generator": "--steps 2", "--sigma": "--samples 20"}
SHORTER |= dict.fromkeys(("audit", "attack", "compare", "--leak"), "--queries 60")
NETWORK = """
import torch
from torch import nn

def build():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, 2, bias=False)
    return nn.Sequential(*layers)

network = build()

def classify(x):
    return network(torch.from_numpy(x) - 0.5).detach().numpy()
"""


def examples(page, language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL))


def commands(page):
    lines = (shlex.split(line, comments=True) for line in examples(page, "sh").replace("\\\n", " ").splitlines())
    return [words[words.index("feint") + 1 :] for words in lines if "feint" in words and "demo" not in words]


def one_worker(make, *_):
    """In this process, so that no example reaches for the cluster that it names. test_workers.py runs real ones."""
    runner = make(None)
    return nullcontext(
        SimpleNamespace(size=1, on_gpu=False, map=lambda tasks, _: itertools.starmap(runner.work, tasks))
    )


@pytest.fixture
def users_files(cli, no_charts, monkeypatch):
    for name in ("net.py", "service.py"):
        Path(name).write_text(NETWORK)
    exec(NETWORK, code := {})
    torch.save(code["network"].state_dict(), "net.pt")
    names, geometry = ["Coat", "golf ball"], feint.Geometry(3, (8, 8), 8)
    for hub in ("timm", "torchvision"):
        monkeypatch.setitem(
            models.HUBS, hub, lambda *_: feint.Classifier(code["build"](), class_names=names, geometry=geometry)
        )
    monkeypatch.setattr(
        arrays,
        "from_torchvision",
        lambda name, root, train, split: arrays.from_npz(Path("both.npz"), train, split),
    )
    monkeypatch.setattr("feint.runs.pool.WorkerPool", one_worker)

    x, y = np.random.default_rng(0).integers(256, size=(6, 8, 8, 3), dtype=np.uint8), np.arange(6) % 2
    for name in ("train.npz", "test.npz"):
        np.savez(name, x=x, y=y, class_names=names)
    np.savez("both.npz", x_train=x, y_train=y, x_test=x[::-1], y_test=y[::-1])
    for folder in ("photos", "new-photos", "training-photos"):
        for number, pixels in enumerate(x):
            (path := Path(folder, str(y[number]), f"{number}.png")).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path)
    Path("photos/labels.csv").write_text("\n".join(f"{label}/{number}.png,{label}" for number, label in enumerate(y)))
    Image.fromarray(x[0]).save("cat.jpg")
    shard(Path("data/test-0.parquet"), [1, 2], [0, 1])
    write_onnx("model.onnx", nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 2)), ["N", 3, 8, 8])


@pytest.mark.parametrize("page", list(filter(commands, PAGES)))
def test_the_commands_run(cli, users_files, page):
    for command, *words in commands(page):
        keys = [] if {"--apply", "--help"} & {*words} else [command, *(word for word in words if word[:2] == "--")]
        words = [STAND_INS.get(word, word) for word in words] + " ".join(SHORTER.get(key, "") for key in keys).split()
        status, printed = cli(command, *words)
        assert status in ((0, 1, 4) if "--fail-under" in words else (0,)), (command, words, printed)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "python")])
def test_the_python_examples_run(page, capsys, users_files, demo_model, fashion):
    given = {"model": demo_model, "images": fashion[0][:4], "labels": fashion[1][:4]} if page == "README.md" else {}
    exec(examples(page, "python"), {"__name__": __name__, **given})
    assert capsys.readouterr().out


def test_every_link_leads_somewhere():
    def anchors(text):
        return {
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.M)
        }

    for name, text in PAGES.items():
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
            assert (ROOT / ("docs" * (name != "README.md")) / target).exists(), (name, target)
            assert not anchor or anchor in anchors(PAGES[Path(target).name or name]), (name, anchor)


def test_every_attack_and_warning_is_documented():
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    codes = set(re.findall(r'Finding\(\s*"([a-z-]+)"', source))
    assert codes == set(re.findall(r"^\| `([a-z-]+)`", PAGES["warnings.md"], re.MULTILINE))
    assert all(f"| `{name}` |" in "".join(PAGES.values()) for name in feint.attacks.ATTACKS)
