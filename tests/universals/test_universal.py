import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from toys import Counting, Wrapped, distance_to_boundary, linear, size

import feint
from feint.data.images import read_image
from feint.generators.base import PerturbationSpec
from feint.generators.perturbers import UanNetwork
from feint.universals import GAP, METHODS, NAG, SGA, UAN

EVERY = {name: kind(steps=40, batch=16) for name, kind in METHODS.items()}
EVERY["gap per image"] = GAP(steps=40, batch=16, source="image")


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.15), ("l2", 4.0)])
@pytest.mark.parametrize("name", EVERY)
def test_it_is_inside_the_bound_beats_noise_and_is_judged_truly(demo_model, fashion, tmp_path, name, norm, eps):
    images, labels = fashion
    test, generator = images[400:], torch.get_rng_state()
    found = feint.universal(demo_model, images[:400], None, EVERY[name], norm=norm, eps=eps, test=(test, labels[400:]))
    assert torch.equal(generator, torch.get_rng_state()) and all(w.grad is None for w in demo_model.parameters())
    perturbed, (verdict,) = found.perturber.perturb(test), found.verdicts
    assert size(perturbed - test, norm).max() <= eps * (1 + 1e-5)
    before, after = (demo_model(x).argmax(1) for x in (test, perturbed))
    assert found.fooling_rate == (before != after).sum() / 100 == sum(n for _, n in verdict.destinations) / 100
    assert verdict.perturbed.accuracy == int((after == labels[400:]).sum()) / 100
    assert found.fooling_rate > verdict.noise.fooling_rate + (0 if name == "uap" else 0.1)

    found.save(tmp_path)
    file = "generator" if found.perturber.is_per_image else "perturbation"
    assert torch.equal(feint.load_perturbation(tmp_path / f"{file}.safetensors").perturb(test), perturbed)


def test_on_a_linear_model_it_finds_the_best_there_is():
    model, images, _ = linear(classes=2, count=40)
    weight = model[1].weight.detach()
    found = feint.universal(model, images, None, SGA(steps=60), eps=0.01, target=1)
    assert torch.allclose(found.perturbation.flatten().double(), 0.01 * (weight[1] - weight[0]).sign())


def test_the_held_out_images_play_no_part_in_the_fit(demo_model, fashion):
    first, second = (
        feint.universal(demo_model, fashion[0][:50], None, SGA(steps=6), eps=0.1, test=test)
        for test in fashion[0][50:70].split(10)
    )
    assert torch.equal(first.perturbation, second.perturbation)
    split = feint.universal(Counting(demo_model), fashion[0][:50], None, SGA(steps=6), eps=0.1)
    assert (split.fitted_on, split.verdicts[0].images) == (40, 10)


def test_a_target_is_reached_and_other_models_are_judged(demo_model, fashion):
    blind = Wrapped(demo_model, before=lambda x: 0 * x)
    others = {"twin": lambda x: demo_model(torch.from_numpy(x)).argmax(1).numpy(), "blind": blind}
    found = feint.universal(demo_model, *fashion, UAN(steps=100, batch=16), eps=0.2, target=8, transfer=others)
    own, twin, unmoved = found.verdicts
    assert own.perturbed.target_rate > 0.6 and own.destinations[0][0] == 8
    assert twin.perturbed == own.perturbed and unmoved.perturbed.fooling_rate == 0


def test_nags_samples_differ_more_with_its_diversity_loss(demo_model, fashion):
    def variety(weight):
        method = NAG(steps=80, batch=16, diversity=weight)
        samples = feint.universal(demo_model, fashion[0], None, method, eps=0.15).generator.sample(16)
        return torch.stack([demo_model((image + samples).clamp(0, 1)).std(0) for image in fashion[0][:32]]).mean()

    assert variety(10.0) > 1.2 * variety(0.0)


def test_uan_at_299_pixels_has_few_weights():
    with torch.device("meta"):
        network = UanNetwork(PerturbationSpec("uan", (3, 299, 299), "linf", 10 / 255))
        assert network(torch.zeros(2, 3, 299, 299)).shape == (2, 3, 299, 299)
    assert sum(weight.numel() for weight in network.parameters()) < 12_000_000


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"norm": "l0", "eps": 3}, "linf or l2"),
        ({"eps": 10}, "10/255"),
        ({"holdout": 0}, "hold out"),
        ({"method": "pgd"}, "choose from uap"),
        ({"target": 10}, "classes 0 to 9"),
        ({"model": lambda x: x.reshape(len(x), -1)}, "gradients"),
    ],
)
def test_bad_input_is_refused(demo_model, fashion, change, cause):
    with pytest.raises(feint.InputError, match=cause):
        feint.universal(**{"model": demo_model, "images": fashion[0][:10]} | change)


def test_the_command_splits_reports_and_applies(cli):
    words = "universal", "demo:standard", "demo:fashion", "--eps", "40/255"
    status, printed = cli(*words, "-m", "nag", "--steps", 30, "--transfer", "demo:adversarial", "--out", "out")
    stored, page = json.loads(Path("out/result.json").read_text()), Path("out/report.html").read_text()
    assert status == 0 and "100 held-out images" in printed and "demo:adversarial" in page
    assert (stored["fitted_on"], stored["images"], len(stored["verdicts"])) == (400, 100, 2)
    assert cli("report", "out")[0] == 0 and Path("out/report.html").read_text() == page
    samples = feint.load_perturbation("out/generator.safetensors").sample(2, seed=1)
    assert not torch.equal(*samples) and samples.abs().max() <= 40 / 255 + 1e-7

    assert (
        cli(*words[:3], "--apply", "out/perturbation.safetensors", "--save-images", "--limit", 20, "--out", "a")[0] == 0
    )
    arrays, files = (
        np.load(feint.demo.DATA["fashion"]),
        [*Path("a/adversarial").iterdir(), *Path("a/unfooled").iterdir()],
    )
    changes = [np.abs(np.array(Image.open(file), int) - arrays["x"][int(file.stem), ..., 0]).max() for file in files]
    assert len(files) == 20 and max(changes) == 40
    assert "shares files" in cli(*words, "--test", feint.demo.DATA["fashion"])[1]
    assert "is for images of" in cli(*words[:3], "--apply", "out/perturbation.safetensors", "--size", 20)[1]


@pytest.mark.parametrize("target", [None, 8])
def test_only_what_reads_back_adversarial_is_saved_as_such(cli, demo_model, fashion, target):
    images, labels = 0.9 * fashion[0][:100] + 0.02, fashion[1][:100]  # between the 256 levels
    np.savez("data.npz", x=images.numpy(), y=labels.numpy())
    aim = [] if target is None else ["--target", target]
    words = "universal", "demo:standard", "data.npz", "--eps", 0.2, "--steps", 40, "--holdout", 0.5, *aim
    assert cli(*words, "--save-images", "--out", "out")[0] == 0
    files = sorted(Path("out").glob("[au]*/*.png"))
    rows, saved = [int(file.stem) for file in files], torch.stack([read_image(file, None, 1) / 255 for file in files])
    before, after = (demo_model(x).argmax(1) for x in (images[rows], saved))
    fooled = (after != before) & (after != labels[rows]) & (target is None or after == target)
    assert [file.parent.name == "adversarial" for file in files] == fooled.tolist()
    assert len(files) == 50 > fooled.sum() > 0 and (saved - images[rows]).abs().max() <= 0.2 + 1e-5
    assert "past eps" in cli(*words, "--norm", "l2", "--eps", 0.01, "--save-images", "--out", "fine")[1]


@pytest.mark.parametrize("method", [SGA(steps=60), GAP(steps=100, batch=32)])
def test_two_classes_do_not_cancel(method):
    """On a linear model no perturbation fools both classes, and the best pushes straight towards one."""
    model, images, labels = linear(classes=2, count=400, dtype=torch.float32)
    distances = distance_to_boundary(model, images, labels, "linf")
    eps = float(distances.quantile(0.4))
    best = max(float(((distances < eps) & (labels == side)).float().mean()) for side in (0, 1))
    found = feint.universal(model, images, None, method, eps=eps, test=images)
    assert 0.85 * best < found.fooling_rate <= best + 1e-6 and found.perturber.spec.target is None
