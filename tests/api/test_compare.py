import csv
from pathlib import Path

import pytest
import torch
from torch import nn
from toys import Wrapped, distance_to_boundary, linear

import feint


def test_scores_and_transfer_match_the_closed_form():
    first, images, labels = linear(classes=2, count=40)
    second = linear(classes=2)[0]
    with torch.no_grad():
        second[1].weight[:, :30] = 0
        second[1].bias.copy_(-0.5 * second[1].weight.sum(1))
    eps = 0.003
    found = feint.compare({"a": first, "b": second}, images, labels, ["fgsm", feint.attacks.PGD(steps=20)], eps=eps)
    assert [(score.model, score.attack) for score in found.scores] == [
        (model, attack) for model in "ab" for attack in ("fgsm", "pgd:steps=20")
    ]
    expected = (distance_to_boundary(first, images, labels, "linf") < eps).double().mean().item()
    assert found.scores[0].success_rate == found.scores[1].success_rate == found.scores[1].curve[-1][1] == expected
    assert found.scores[0].curve == [(2, expected)]

    worst = images + eps * (first[1].weight[1 - labels] - first[1].weight[labels]).sign().view_as(images)
    both_right = second(images).argmax(1) == labels
    carried = (second(worst).argmax(1) != labels)[both_right].double().mean().item()
    rates = {(transfer.attack, transfer.source, transfer.judge): transfer.rate for transfer in found.transfers}
    assert 0 < carried == rates["fgsm", "a", "b"] == rates["pgd:steps=20", "a", "b"]
    assert rates["fgsm", "a", "a"] == expected
    assert f"| a | fgsm | {expected:.1%} | {carried:.1%} |" in str(found)


def test_each_model_gets_its_own_size_and_channels(demo_model, fashion):
    halve = Wrapped(demo_model, before=lambda x: nn.functional.avg_pool2d(x.mean(1, keepdim=True), 2))
    large = feint.Classifier(halve, geometry=feint.Geometry(3, (56, 56), 56))
    models = {"small": feint.load_model("demo:standard", device="cpu"), "large": large}
    found = feint.compare(models, fashion[0][:12], fashion[1][:12], ["bim"], eps=0.2)
    assert len(found.transfers) == 4 and all(transfer.rate > 0.7 for transfer in found.transfers)


def test_the_command_writes_every_format(cli):
    Path("=net.py").write_text("import feint\nmodel = feint.load_model('demo:standard', device='cpu')")
    words = "compare", "demo:standard", "=net.py:model", "demo:fashion", "--norm", "l2", "--limit", 8, "--out", "out"
    status, printed = cli(*words, "--attacks", "deepfool,fmn:steps=10")
    assert status == 0 and "fmn:steps=10" in printed
    with open("out/comparison.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["model"] for row in rows] == ["demo:standard"] * 2 + ["'=net.py:model"] * 2
    assert float(rows[0]["median_distance"]) == pytest.approx(float(rows[2]["median_distance"]), rel=0.01)
    assert len(Path("out/transfer.csv").read_text().splitlines()) == 1 + 8
    files = {name: Path("out", name).read_bytes() for name in ("report.html", "comparison.md")}
    assert all(b"fmn:steps=10" in content for content in files.values())
    assert cli("report", "out")[0] == 0 and files == {name: Path("out", name).read_bytes() for name in files}
    assert "a different run" in cli(*words, "--attacks", "deepfool")[1]
    assert "jsma works in l0" in cli(*words, "--attacks", "deepfool,jsma")[1]
