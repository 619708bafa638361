"""Models that deceive other tools, or that are just written in an unusual way."""

import io
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from toys import Wrapped, convolutional, distance_to_boundary, linear

import feint

EPS = 6 / 255


def without_grad(x):
    with torch.no_grad():
        return x * 1


def jpeg(x):
    def one(pixels):
        stream = io.BytesIO()
        Image.fromarray(pixels).save(stream, "JPEG", quality=98)
        return np.array(Image.open(stream))

    return torch.from_numpy(np.stack([one(p) for p in (x[:, 0] * 255).round().byte().numpy()]))[:, None] / 255


DISGUISES = {
    "times 1000": ({"after": lambda z: z * 1000}, "rescaled-output"),
    "times 0.0001": ({"after": lambda z: z * 1e-4}, "rescaled-output"),
    "softmax": ({"after": lambda z: (20 * z).softmax(1)}, "squashed-output"),
    "log-softmax": ({"after": nn.LogSoftmax(1)}, "squashed-output"),
    "softmax by hand": ({"after": lambda z: z.exp() / z.exp().sum(1, keepdim=True)}, "squashed-output"),
    "rounding": ({"before": lambda x: (x * 255).round() / 255}, "blocked-gradient"),
    "integer cast": ({"before": lambda x: (x * 255 + 0.5).byte().float() / 255}, "blocked-gradient"),
    "detach": ({"before": lambda x: x.detach()}, "blocked-gradient"),
    "data": ({"before": lambda x: x.data}, "blocked-gradient"),
    "detached logits": ({"after": lambda z: z.detach()}, "blocked-gradient"),
    "no_grad": ({"before": without_grad}, "blocked-gradient"),
    "numpy": ({"before": lambda x: torch.from_numpy(x.numpy().copy())}, "blocked-gradient"),
    "reversed gradient": ({"before": lambda x: 2 * x.detach() - x}, "blocked-gradient"),
}


@pytest.fixture(scope="module")
def plain(fashion):
    model = feint.load_model("demo:standard", device="cpu").model
    images, labels = fashion[0][:40], fashion[1][:40]
    return model, images, labels, feint.audit(model, images, labels, eps=EPS)


def codes(result):
    return [finding.code for finding in result.warnings]


def test_a_plain_model_gets_no_warning(plain):
    assert plain[3].warnings == [] and 0.1 < plain[3].robust_accuracy < 0.7


@pytest.mark.parametrize("name", DISGUISES)
def test_a_disguise_is_noticed_and_changes_nothing(plain, name):
    model, images, labels, expected = plain
    disguised, code = Wrapped(model, **DISGUISES[name][0]), DISGUISES[name][1]
    result = feint.audit(disguised, images, labels, eps=EPS)
    assert abs(int(result.standing().sum()) - int(expected.standing().sum())) <= 1
    assert code in codes(result) and all(finding.cause and finding.remedy for finding in result.warnings)
    assert torch.equal(disguised(result.adversarial).argmax(1) != labels, result.success)


@pytest.mark.parametrize("name", ["times 1000", "times 0.0001", "softmax", "rounding"])
def test_default_pgd_is_not_deceived_either(plain, name):
    model, images, labels, _ = plain
    bare, disguised = (
        feint.attack(m, images, labels, "pgd", eps=EPS) for m in (model, Wrapped(model, **DISGUISES[name][0]))
    )
    assert abs(int(bare.success.sum()) - int(disguised.success.sum())) <= 1


def test_jpeg_is_no_defence(plain):
    model, images, labels, _ = plain
    result = feint.audit(Wrapped(model, before=jpeg), images[:12], labels[:12], eps=24 / 255)
    assert result.robust_accuracy == 0 and "blocked-gradient" in codes(result)


def test_a_model_with_no_gradient_at_all_is_searched_by_queries():
    model, images, labels = linear(count=4)
    weight, bias = (tensor.detach().numpy() for tensor in model[1].parameters())
    opaque = Wrapped(nn.Identity(), after=lambda x: torch.from_numpy(x.flatten(1).numpy() @ weight.T + bias))
    eps = 1.3 * distance_to_boundary(model, images, labels, "linf").max().item()
    result = feint.audit(opaque, images, labels, eps=eps)
    assert result.robust_accuracy == 0 and {"no-gradient", "queries-beat-gradients"} <= set(codes(result))
    assert "survived" not in feint.attack(opaque, images, labels, "bim", eps=eps).status


def test_shattered_gradients_are_beaten_by_more_queries():
    model, images, labels = linear(classes=2, count=6)
    shattered = Wrapped(model, before=lambda x: x + 1e-6 * torch.sin(1e8 * x))
    eps = 1.3 * distance_to_boundary(model, images, labels, "linf").max().item()
    result = feint.audit(shattered, images, labels, eps=eps)
    assert result.robust_accuracy == 0 and "queries-beat-gradients" in codes(result)


def test_noise_is_averaged_and_one_lucky_error_breaks_nothing():
    model, images, labels = linear(classes=2, count=40, dtype=torch.float32)
    distance = distance_to_boundary(model, images, labels, "linf")
    kept = distance > 0.003
    images, labels, distance = images[kept], labels[kept], distance[kept]
    noisy = Wrapped(model, before=lambda x: x + 0.015 * torch.randn_like(x))  # flips up to 4% of single answers
    state = torch.get_rng_state()
    weak, strong = (feint.audit(noisy, images, labels, eps=eps) for eps in (0.0005, 2 * distance.max().item()))
    assert (weak.robust_accuracy, strong.robust_accuracy) == (1, 0) and codes(weak) == ["noisy-model"]
    assert torch.equal(state, torch.get_rng_state())


def test_a_little_noise_does_not_weaken_the_search(plain):
    model, images, labels, expected = plain
    noisy = Wrapped(model, before=lambda x: x + 1e-4 * torch.randn_like(x))
    result = feint.audit(noisy, images[:16], labels[:16], eps=EPS)
    assert torch.equal(result.success, expected.success[:16]) and codes(result) == ["noisy-model"]


@pytest.mark.parametrize(
    "after",
    [
        lambda z: z[:, 1] - z[:, 0],
        lambda z: z[:, 1:] - z[:, :1],
        lambda z: (z[:, 1:] - z[:, :1]).squeeze(),
        lambda z: (z[:, 1] - z[:, 0]).sigmoid(),
        lambda z: 1 / (1 + (z[:, 0] - z[:, 1]).exp()),
        lambda z: (z, None),
        lambda z: {"features": z[:, :1], "logits": z},
        lambda z: SimpleNamespace(logits=z),
        lambda z: z[:, :, None, None],
    ],
)
def test_every_form_of_output(after):
    model, images, labels = linear(classes=2, count=12)
    distance = distance_to_boundary(model, images, labels, "linf")
    eps = distance.quantile(0.5).item()
    assert torch.equal(feint.audit(Wrapped(model, after=after), images, labels, eps=eps).success, distance < eps)


@pytest.mark.parametrize("classes", [2, 3, 8, 21_000])
def test_any_number_of_classes(classes):
    model, images, labels = linear(classes=classes, count=6)
    distance = distance_to_boundary(model, images, labels, "l2")
    eps = distance.quantile(0.5).item()
    assert torch.equal(feint.audit(model, images, labels, norm="l2", eps=eps).success, distance < eps)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_any_precision_of_weights(plain, demo_model, dtype):
    _, images, labels, expected = plain
    model = demo_model.to(dtype)
    result = feint.audit(model, images[:12], labels[:12], eps=EPS, effort="quick")
    assert result.adversarial.dtype == torch.float32
    assert torch.equal(model(result.adversarial.to(dtype)).argmax(1) != labels[:12], result.success)
    assert abs(int(result.success.sum()) - int(expected.success[:12].sum())) <= 2


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_called_with_gradients_off(context):
    expected = feint.audit(*convolutional(), eps=0.02)
    with context():
        result = feint.audit(*convolutional(), eps=0.02)
    assert result.success.any() and torch.equal(result.adversarial, expected.adversarial)


def test_a_model_that_works_in_place_on_its_input():
    model, images, labels = linear()
    in_place = Wrapped(model, before=lambda x: x.mul_(2).div_(2))
    assert torch.equal(*(feint.audit(m, images, labels, eps=0.004).adversarial for m in (model, in_place)))


@pytest.mark.parametrize("row", [0, 5])
def test_nan_for_one_image_is_that_images_error(row):
    model, images, labels = linear()
    images[row, 0, 0, 0] = 0
    broken = Wrapped(model, before=lambda x: x / (x[:, :1, :1, :1] > 0.2))
    result = feint.audit(broken, images, labels, eps=0.1)
    assert result.status == ["error" if index == row else "broken" for index in range(8)]
    assert "NaN" in result.errors[row] and "unjudged-images" in codes(result)


def test_nan_near_an_image_is_no_survival():
    model, images, labels = linear(count=3)

    def nan_unless_clean(x):
        return x / (x[:, None] == images).flatten(2).all(2).any(1).view(-1, 1, 1, 1)

    result = feint.audit(Wrapped(model, before=nan_unless_clean), images, labels, eps=0.1, effort="quick")
    assert set(result.status) == {"error"} and result.robust_accuracy == 0


@pytest.mark.parametrize("after", [lambda z: 0 * z, lambda z: torch.ones_like(z), lambda z: 0 * z + torch.arange(3)])
@pytest.mark.parametrize("attack", ["pgd", "deepfool", "square"])
def test_a_constant_model_is_an_error(after, attack):
    model, images, labels = linear()
    assert set(feint.attack(Wrapped(model, after=after), images, labels, attack, eps=0.1).status) == {"error"}


def test_accuracy_at_chance_stops_the_audit(demo_model, fashion):
    images, labels = fashion[0][:100], (fashion[1][:100] + 1) % 10
    with pytest.raises(feint.InputError, match="labels counted from 1"):
        feint.audit(demo_model, images, labels, eps=EPS)
    assert "chance-accuracy" in codes(feint.audit(demo_model, images, labels, eps=0, allow_chance=True))
