import json
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from folders import result, rows

import feint
from feint.data.images import read_image, to_image

DEMO = "demo:standard", "demo:fashion"
STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def hostile(tmp_path, fashion):
    """Class folders and files with names that are markup or formulas, and one damaged image."""
    names = ["<script>alert(1)<", "=1+1", "[red]$x^", *"defghij"]
    (tmp_path / "classes.txt").write_text("\n".join(names))
    for index, (image, label) in enumerate(zip(fashion[0][:20], fashion[1][:20], strict=True)):
        (folder := tmp_path / "data" / names[label]).mkdir(parents=True, exist_ok=True)
        to_image((image * 255).round().byte()).save(folder / f"<img src=x onerror=alert({index})>.png")
    (tmp_path / "data" / "=1+1" / "cut.png").write_bytes(next(folder.iterdir()).read_bytes()[:90])
    return "demo:standard", "data", "--classes", "classes.txt"


def test_help_does_not_import_torch():
    imports = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "feint", "audit", "--help"], capture_output=True
    )
    assert b"--fail-under" in imports.stdout and b"typer" in imports.stderr and b"torch" not in imports.stderr


def test_demo(cli, monkeypatch, fashion):
    monkeypatch.setattr("feint.api.demo.audit", partial(feint.audit, limit=25, effort="quick"))
    status, printed = cli("demo", "--out", "out")
    stored = result("out")
    assert status == 0 and "report.html" in printed and stored["format_version"] == 1
    assert len(fashion[0]) == 500 and len(stored["companions"]) == 2 and len(stored["strips"]) == 6
    assert stored["clean_accuracy"] > 0.85 > 0.5 > stored["robust_accuracy"]
    curve = [point["accuracy"] for point in stored["curve"]]
    assert curve == sorted(curve, reverse=True) and curve[-1] == stored["robust_accuracy"]
    assert sum(row["status"] == "survived" for row in rows("out")) == round(25 * stored["robust_accuracy"])
    assert sum(path.stat().st_size for path in feint.demo.FILES.rglob("*")) < 3_000_000


def test_the_command_line_agrees_with_python(cli, demo_model, fashion):
    cli("attack", *DEMO, "-a", "pgd", "--steps", "5", "--step-size=0.5", "--eps", "0.03", "--limit", 30, "--out", "out",
        "--device", "cpu")  # fmt: skip
    chosen = torch.tensor([int(row["index"]) for row in rows("out")])
    attack = feint.attacks.PGD(steps=5, step_size=0.5)
    expected = feint.attack(demo_model, fashion[0][chosen], fashion[1][chosen], attack, eps=0.03, indices=chosen)
    assert [row["status"] for row in rows("out")] == expected.status
    assert [int(row["queries"]) for row in rows("out")] == expected.queries.tolist()


def test_targeted_sweep(cli):
    assert (
        cli("attack", *DEMO, "-a", "fgsm", "--eps", "0,0.1,0.3", "--target", "bag", "--limit", 60, "--out", "out")[0]
        == 0
    )
    broken = [row for row in rows("out") if row["status"] == "broken"]
    assert broken and {row["prediction"] for row in broken} == {"Bag"}
    assert {row["label_name"] for row in rows("out") if row["status"] == "skipped"} == {"Bag"}


@pytest.mark.parametrize(("norm", "eps", "order"), [("linf", 0.03, torch.inf), ("l2", 0.5, 2)])
def test_saved_images_read_back_adversarial_and_within_eps(cli, fashion, norm, eps, order):
    cli("audit", *DEMO, "--norm", norm, "--eps", eps, "--limit", 30, "--save-images", "--out", "out")
    files = list(Path("out/adversarial").glob("*.png"))
    assert len(files) == result("out")["saved_images"] > 10
    for file in files:
        assert (
            torch.linalg.vector_norm(read_image(file, None, 1) / 255 - fashion[0][int(file.stem)], order) <= eps + 1e-6
        )
    assert cli("audit", DEMO[0], "out/adversarial", "--eps", 0, "--out", "again", "--allow-chance")[0] == 0
    assert result("again")["clean_accuracy"] == 0


def test_a_folder_is_never_overwritten_by_a_different_run(cli):
    words = "attack", *DEMO, "-a", "fgsm", "--limit", 5, "--out"
    assert cli(*words, "out", "--eps", 0.1)[0] == cli(*words, "out", "--eps", 0.1, "--overwrite")[0] == 0
    before = Path("out/result.json").read_bytes()
    for change in (("--eps", 0.2), ("--eps", 0.1, "--seed", 1), ("--eps", 0.1, "--mean", 0.1, "--std", 1)):
        status, printed = cli(*words, "out", *change)
        assert status == 2 and "a different run" in printed
    assert Path("out/result.json").read_bytes() == before
    assert cli(*words, "out/gallery", "--eps", 0.1)[0] == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["audit", *DEMO, "--eps", "8"], "8/255"),
        (["audit", *DEMO, "--eps", "1/0"], "eps must be a number"),
        (["audit", *DEMO, "--eps", "0,03"], "with a point"),
        (["audit", *DEMO, "--eps", "0.1", "--fail-under", "40"], "40%"),
        (["audit", *DEMO, "--eps", "0.1", "--effort", "max"], "quick, standard, thorough"),
        (["audit", *DEMO, "--eps", "0.1", "--device", "tpu9"], "tpu9"),
        (["audit", *DEMO, "--eps", "0.1", "--limit", "0"], "--limit"),
        (["audit", *DEMO, "--eps", "0.1", "--mean", "0.5"], "both mean and std"),
        (["audit", *DEMO, "--eps", "0.1", "--mean", "0", "--std", "1000"], "no better than guessing"),
        (["audit", *DEMO, "--eps", "0.1", "--size", "64"], "fails on images"),
        (["audit", *DEMO, "--eps", "0.1", "--classes", "absent.txt"], "absent.txt"),
        (["audit", DEMO[0], "nowhere", "--eps", "0.1"], "no data at nowhere"),
        (["audit", DEMO[0], "cifar10", "--eps", "0.1"], "--root"),
        (["attack", *DEMO, "--eps", "0.1", "--stepz", "3"], "--steps"),
        (["attack", *DEMO, "--eps", "0.1", "--steps", "many"], "whole number"),
        (["attack", *DEMO, "--eps", "0.1", "--target", "hat"], "'hat'"),
        (["attack", *DEMO, "--eps", "0.1", "--target", "column"], "target column"),
        (["report", "nowhere"], "no result.json"),
        (["list", "nothing"], "Unknown attack"),
    ],
)
def test_bad_input_is_one_line_with_status_2_and_leaves_nothing(cli, words, message):
    status, printed = cli(*words)
    assert status == 2 and message in printed and printed.count("\n") == 1
    assert not list(Path().iterdir())


def test_list_shows_every_attack_and_its_settings(cli):
    assert all(name in cli("list")[1] for name in feint.attacks.ATTACKS)
    assert "--step-size" in cli("list", "pgd")[1] and "--beta" in cli("list", "train:trades")[1]


def test_a_single_image_without_labels(cli, fashion):
    to_image((fashion[0][0] * 255).byte()).save("boot.png")
    status, printed = cli("audit", DEMO[0], "boot.png", "--eps", 0.2, "--out", "out")
    assert status == 0 and "keeps its own answer on 0.0%" in printed
    assert "without labels" in Path("out/report.html").read_text()


def test_a_damaged_image_is_named_and_text_stays_text(cli, hostile):
    status, printed = cli("audit", *hostile, "--eps", 0.2, "--out", "out")
    assert status == 0 and "cut.png" in printed
    assert result("out")["images"] == 21 and result("out")["statuses"]["error"] == 1
    assert not any(cell.startswith("=") for row in rows("out") for cell in row.values())
    assert "<script>" not in Path("out/report.html").read_text()


@pytest.mark.parametrize("version", ["format-1", "format-1-compare"])
def test_results_of_every_format_version_still_open(cli, version):
    shutil.copytree(STORED / version, "old")
    assert cli("report", "old")[0] == 0
    stored = result("old")
    headline = stored["scores"][0]["success_rate"] if "scores" in stored else stored["robust_accuracy"]
    assert f"{headline:.1%}" in Path("old/report.html").read_text()
    Path("old/result.json").write_text(json.dumps(result("old") | {"format_version": 99}))
    assert "format version 99" in cli("report", "old")[1]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_report_in_a_browser(cli, hostile):
    from playwright.sync_api import sync_playwright

    cli("audit", *hostile, "--eps", "0.02,0.2", "--out", "out")
    first = Path("out/report.html").read_bytes()
    cli("report", "out")
    alone = Path(shutil.copy("out/report.html", "alone.html")).resolve()
    assert alone.read_bytes() == first
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet).new_page()
        events = []
        page.on("request", lambda request: events.append(request.url))
        page.on("dialog", lambda dialog: events.append(dialog.message))
        page.on("console", lambda message: events.append(message.text))
        page.goto(alone.as_uri())
        assert events == [alone.as_uri()]
        assert f"to {result('out')['robust_accuracy']:.1%}" in page.inner_text("#verdict")
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * (2 + 5 * 12)
        assert "<script>alert(1)<" in page.inner_text(".classes") and "cut.png" in page.inner_text("#unjudged")
        page.set_viewport_size({"width": 390, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
