"""The attacks that an explanation guides."""

import pytest
from toys import Counting, convolutional

import feint
from feint.attacks import DGA, GradCAM


@pytest.mark.parametrize("sign", [1, -1, 0])
def test_the_gradcam_attack_keeps_to_its_region(demo_model, fashion, sign):
    images, labels = (part[:20] for part in fashion)
    result = feint.attack(demo_model, images, labels, GradCAM(sign=sign), eps=0.1, stop="strongest")
    changed, maps = (result.adversarial != images)[:, 0], feint.explain(demo_model, images, classes=labels)
    assert changed.flatten(1).sum(1).max() <= round(0.2 * 784)
    heat = float(maps[changed].mean() / maps.mean())
    assert {1: heat > 2, -1: heat < 0.3, 0: 0.5 < heat < 1.7}[sign]


def test_the_rounds_follow_the_paper_and_fit_the_budget():
    rounds = DGA().rounds(1000, 1024)
    assert [0.09 * r.amplitude for r in rounds[:8]] == pytest.approx([0.21, 0.19, 0.17, 0.15, 0.13, 0.11, 0.09, 0.09])
    assert [r.genes for r in rounds[:7]] == [18] * 7 and rounds[6].amplitude == 1
    assert sum(r.queries for r in rounds) <= 1000 and sum(r.genes for r in rounds) >= 1024


@pytest.mark.parametrize("optimiser", ["genetic", "grey-wolf", "cuckoo", "salp"])
def test_every_optimiser_breaks_images_without_a_gradient(demo_model, fashion, optimiser):
    counting, attack = Counting(demo_model), DGA(optimiser=optimiser, explanation="none", block=2)
    result = feint.attack(counting, *(part[:12] for part in fashion), attack, eps=0.2, queries=400)
    assert result.success_rate > 0.6 and counting.backwards == 0


@pytest.mark.parametrize("method", ["gradcam", "integrated-gradients", "occlusion"])
def test_any_method_can_guide_it_and_every_pass_is_stated(method):
    model, images, labels = convolutional(count=2)
    counting = Counting(model)
    result = feint.attack(counting, images, labels, DGA(explanation=method), eps=0.01, queries=15, access="scores")
    assert result.queries.max() == 15 and counting.forwards == result.forward_passes
