import numpy as np
import pytest
import torch
from toys import linear

import feint


def test_uint8_and_numpy_give_the_same_as_floats(demo_model, fashion):
    images, labels = fashion[0][:8], fashion[1][:8]
    expected = feint.attack(demo_model, images, labels, "bim", eps=0.05).adversarial
    for form in ((images * 255).round().byte(), images.numpy(), (images * 255).round().byte().numpy()):
        assert torch.equal(feint.attack(demo_model, form, labels.tolist(), "bim", eps=0.05).adversarial, expected)


@pytest.mark.parametrize("shape", [(1, 8, 64), (3, 375, 500), (1, 1, 1)])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_any_image_shape(shape, norm):
    model, images, labels = linear(shape=shape, count=2, dtype=torch.float32)
    assert feint.audit(model, images, labels, norm=norm, eps=0.5).robust_accuracy == 0
    assert feint.attack(model, images, labels, "square", norm=norm, eps=0.5, queries=30).queries.min() > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": torch.randn(8, 3, 6, 6)}, "mean=..., std="),
        ({"images": 255 * torch.rand(8, 3, 6, 6)}, "divide them by 255"),
        ({"images": torch.rand(3, 6, 6)}, r"\(N, C, H, W\)"),
        ({"images": torch.full((8, 3, 6, 6), torch.nan)}, "NaN"),
        ({"images": torch.rand(8, 3, 5, 5)}, "fails on images of 3 x 5 x 5"),
        ({"labels": [0, 1]}, "each of 8 images"),
        ({"labels": np.full(8, 3)}, "classes 0 to 2"),
        ({"labels": np.full(8, 0.5)}, "whole numbers"),
        ({"eps": 8}, "8/255"),
        ({"eps": -1}, "at least 0"),
        ({"eps": "big"}, "must be a number"),
        ({"norm": "l7"}, "Unknown norm"),
        ({"attack": "pdg"}, "Unknown attack"),
        ({"queries": 0}, "at least 1"),
        ({"model": "resnet50"}, "timm:NAME"),
        ({"model": 50}, "nn.Module"),
    ],
)
def test_bad_input_is_refused_with_its_cause(change, message):
    model, images, labels = linear()
    with pytest.raises(feint.InputError, match=message):
        feint.attack(**{"model": model, "images": images, "labels": labels, "attack": "pgd", "eps": 0.1} | change)
