"""What a release has stored must open in every later one."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import feint
import feint.demo
from feint.generators import perturbers
from feint.generators.autoencoder import Autoencoder
from feint.generators.base import PerturbationSpec
from feint.models.networks import BODIES, Architecture, Network

STORED = Path(__file__).parents[1] / "stored"
FILES = STORED / "format-1-files"


def layouts():
    """The shapes of the weights of every network that a stored file can name."""
    purpose = PerturbationSpec("any", (3, 32, 32), "linf", 0.1)
    kinds = perturbers.UanNetwork, perturbers.NagNetwork, perturbers.GapNetwork, perturbers.GapPerImage, Autoencoder
    networks = {f"new:{name}": Network(Architecture(name, purpose.shape, 10)) for name in BODIES}
    networks |= {kind.kind: kind(purpose) for kind in kinds}
    return {
        name: " ".join(f"{key}{list(value.shape)}" for key, value in network.state_dict().items())
        for name, network in networks.items()
    }


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("explain", "saliency ranks first"),
        ("universal", "held-out"),
        ("certify", "100.0% of 3"),
        ("train", "17 images"),
    ],
)
def test_results_of_format_1_are_drawn(cli, command, words):
    shutil.copytree(STORED / f"format-1-{command}", "old")
    assert cli("report", "old")[0] == 0 and words in Path("old/report.html").read_text()


def test_generators_and_perturbations_of_format_1_give_the_same_values():
    generator, x = Autoencoder.load(FILES / "generator.safetensors"), torch.linspace(0, 1, 16).view(1, 1, 4, 4)
    assert float(generator.decode(generator.encode(x), x).sum()) == pytest.approx(-2.8577, abs=1e-3)
    pattern = feint.load_perturbation(FILES / "perturbation.safetensors")
    assert pattern.sample().flatten().tolist() == pytest.approx([0.1, -0.1, 0, 0.05]) and pattern.spec.target == 3


def test_stored_weights_still_fit_their_networks():
    assert json.loads((FILES / "layouts.json").read_text()).items() <= layouts().items()


def test_a_later_format_is_refused(tmp_path):
    folder = Path(shutil.copytree(feint.demo.MODELS["standard"], tmp_path / "model"))
    (folder / "model.json").write_text('{"format_version": 2}')
    with pytest.raises(feint.InputError, match="format version 2"):
        feint.load_model(folder)
