import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from captum import attr
from scipy.stats import spearmanr
from torch import nn
from toys import Wrapped, convolutional, linear

import feint
from feint.explaining.leak import Gap, Leak
from feint.explaining.metrics import spearman

blank_maps_allowed = pytest.mark.filterwarnings("ignore:.*zero everywhere")
PLAIN = {
    "saliency": lambda model, x, y: attr.Saliency(model).attribute(x, y),
    "gradient-x-input": lambda model, x, y: attr.InputXGradient(model).attribute(x, y),
    "integrated-gradients": lambda model, x, y: attr.IntegratedGradients(model).attribute(x, target=y),
    "guided-backprop": lambda model, x, y: attr.GuidedBackprop(model).attribute(x, y),
    "occlusion": lambda model, x, y: attr.Occlusion(model).attribute(x, (1, 4, 4), (1, 4, 4), target=y),
    "gradcam": lambda model, x, y: grad_cam(model, model[6], x, y),
}


def grad_cam(model, layer, x, y):
    maps = attr.LayerGradCam(model, layer).attribute(x, y, relu_attributions=True)
    return attr.LayerAttribution.interpolate(maps, x.shape[2:], "bilinear")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("method", PLAIN)
def test_maps_are_captums(demo_model, fashion, method):
    images, labels = (part[:5] for part in fashion)
    images = 0.9 * images + 0.1 * torch.rand_like(images)  # no ties for max-pooling to break either way
    expected = PLAIN[method](demo_model, images.clone(), labels).mean(1).detach().float()
    maps = feint.explain(demo_model, images, method, classes=labels)
    assert torch.allclose(maps, expected, atol=1e-2 * float(expected.abs().max()))
    assert spearman(maps, expected).min() > 0.99


def test_smoothgrad_averages_gradients_and_ignores_the_batch():
    """The mean gradient of x^3 under noise is 3 x^2 + 3 sigma^2."""
    model, images = Wrapped(nn.Flatten(), after=lambda x: (x**3).sum(1)), 0.1 + 0.8 * torch.rand(3, 1, 4, 4)
    maps = feint.explain(model, images, "smoothgrad", samples=2000, noise=0.3, classes=1)
    assert torch.allclose(maps, 3 * images[:, 0] ** 2 + 0.27, atol=0.12)
    few, single = (feint.explain(model, images[:count], "smoothgrad", samples=3, classes=1) for count in (3, 1))
    assert torch.allclose(few[:1], single)


def test_a_shared_or_functional_relu_changes_no_map():
    first, second, head, relu = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3), nn.Linear(64, 3), nn.ReLU(inplace=True)

    def in_place(x):
        x.relu_()
        return x

    plain = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.Flatten(), head)
    shared = nn.Sequential(first, relu, second, relu, nn.Flatten(), head)
    functional = nn.Sequential(Wrapped(first, after=torch.relu), Wrapped(second, after=in_place), nn.Flatten(), head)
    images = torch.rand(4, 3, 8, 8)
    for method in ("gradcam", "guided-backprop"):
        expected, *others = (feint.explain(model, images, method) for model in (plain, shared, functional))
        assert expected.any() and all(torch.allclose(expected, other, atol=1e-7) for other in others)


@pytest.mark.parametrize(
    ("build", "layer", "side"),
    [
        (lambda: torchvision.models.resnet18(), "layer4", 64),
        (lambda: torchvision.models.vgg11(num_classes=5).features.extend([nn.Flatten(), nn.Linear(2048, 5)]), "19", 64),
        (lambda: torchvision.models.alexnet(), "features.11", 127),
        (lambda: torchvision.models.squeezenet1_1(), "classifier.2", 64),
        (lambda: timm.create_model("inception_v3"), "Mixed_7c", 139),
        (lambda: timm.create_model("convnext_atto", ls_init_value=1), "stages.3", 64),
    ],
)
def test_gradcam_finds_the_last_feature_maps(build, layer, side):
    model, images = build(), torch.rand(2, 3, side, side)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1
    classes = model(images).argmax(1)
    expected = grad_cam(model.eval(), model.get_submodule(layer), images, classes)[:, 0]
    maps = feint.explain(model, images, "gradcam", classes=classes)
    assert expected.any() and torch.allclose(maps, expected, atol=1e-3 * float(expected.detach().max()))


@blank_maps_allowed
@pytest.mark.parametrize("kind", ["timm", "torchvision", "swin"])
def test_gradcam_reads_a_transformers_tokens(kind):
    if kind == "swin":
        model = timm.models.SwinTransformer(32, 4, embed_dim=8, depths=(1, 1), num_heads=(1, 1), window_size=4)
        layer, extra = model.norm, 0
    elif kind == "timm":
        model = timm.models.VisionTransformer(32, 8, embed_dim=16, depth=2, num_heads=2)
        layer, extra = model.blocks[-1].norm1, 1
    else:
        model = torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 32)
        nn.init.normal_(model.heads.head.weight)
        layer, extra = model.encoder.layers[-1].ln_1, 1
    images, seen = torch.rand(3, 3, 32, 32), []
    hook = layer.register_forward_hook(lambda module, inputs, output: seen.append(output))
    (gradient,) = torch.autograd.grad(model.eval()(images).amax(1).sum(), seen)
    hook.remove()
    tokens, gradient = (values.flatten(1, -2)[:, extra:] for values in (seen[0].detach(), gradient))
    cam = (tokens * gradient.mean(1, keepdim=True)).sum(2).relu().view(3, 1, 4, 4)
    expected = nn.functional.interpolate(cam, 32, mode="bilinear")[:, 0]
    assert expected.any() and torch.allclose(feint.explain(model, images), expected, atol=1e-3 * float(expected.max()))


def test_a_model_without_feature_maps_is_told_what_fits():
    model, images, _ = linear()
    with pytest.raises(feint.InputError, match=r"no feature maps.*saliency"):
        feint.explain(model, images, "gradcam")
    with pytest.raises(feint.InputError, match="Unknown explanation"):
        feint.explain(model, images, "lime")
    assert torch.equal(feint.explain(model, images), feint.explain(model, images, "saliency"))
    as_function = feint.explain(lambda x: model(torch.from_numpy(x)), images, "occlusion")
    assert torch.allclose(as_function, feint.explain(model, images, "occlusion"))
    assert torch.allclose(as_function, 3 * feint.explain(model, images, "gradient-x-input"))  # a window is one pixel


def test_metrics_on_a_linear_model():
    model, images, labels = linear(shape=(3, 10, 10), count=3)
    weight, bias = (value.detach()[labels] for value in model[1].parameters())
    shares = (weight.view_as(images) * images).sum(1).flatten(1)
    card = feint.score_explanations(model, images, ["gradient-x-input", "saliency"], scale="logit")
    exact, saliency, control = (card.values[name] for name in ("gradient-x-input", "saliency", "random"))

    restored = shares.sort(descending=True).values.view(3, 10, 10).sum(2).cumsum(1)
    inserted = torch.trapezoid(bias[:, None] + nn.functional.pad(restored, (1, 0)), dx=0.1)
    assert torch.allclose(exact["insertion"].double(), inserted, atol=1e-4)
    assert torch.allclose(exact["deletion"].double(), 2 * bias + shares.sum(1) - inserted, atol=1e-4)
    assert exact["mufidelity"].tolist() == pytest.approx([1] * 3, abs=1e-5)
    assert control["mufidelity"].abs().max() < 0.5
    for metric in ("stability-l2", "stability-unit", "stability-spearman", "smoothgrad-distance"):
        assert saliency[metric].abs().max() < 1e-6
    # Each neighbour moves the map by the channel mean of weight * u, with u uniform in [0, 0.1].
    pixels = weight.view_as(images)
    moved = ((pixels.sum(1).square() * 0.05**2 + pixels.square().sum(1) * 0.01 / 12).sum((1, 2)) / 9).sqrt()
    assert torch.allclose(exact["stability-l2"].double(), moved, rtol=0.1)
    assert control["stability-spearman"].tolist() == pytest.approx([1] * 3, abs=0.2)
    assert card.ranking[0].method == "gradient-x-input" and "| gradient-x-input | 1.0 |" in str(card)


def test_given_maps_are_scored_and_a_flat_one_is_simplest():
    model, images, labels = linear(classes=2, shape=(1, 32, 32), count=2)
    maps = {"flat": torch.ones(2, 32, 32), "noise": torch.rand(2, 32, 32)}
    card = feint.score_explanations(model, images, maps, metrics=["complexity", "deletion", "mufidelity-uniform"])
    assert (card.values["flat"]["complexity"] < 0.36).all() and (card.values["noise"]["complexity"] > 0.7).all()
    kept = torch.arange(1024) >= torch.linspace(0, 1024, 11).round()[:, None]
    curve = model(images[0] * kept.view(11, 1, 32, 32)).softmax(1)[:, labels[0]]
    assert float(card.values["flat"]["deletion"][0]) == pytest.approx(torch.trapezoid(curve, dx=0.1).item(), abs=1e-6)


def test_spearman_is_scipys_with_ties():
    a, b = torch.randint(5, (4, 50)).double(), torch.rand(4, 50).double()
    assert spearman(a, b).tolist() == pytest.approx([spearmanr(*pair)[0] for pair in zip(a, b, strict=True)], abs=1e-6)
    assert spearman(a * 0, b).tolist() == [0] * 4


def test_a_functions_own_explanation_leaks_what_matters():
    """Only one patch counts, and the service's map shows which."""
    weight = np.zeros((32, 32))
    weight[4:10, 20:26] = np.random.default_rng(0).choice([-1, 1], (6, 6))

    def service(x):
        logit = ((x[:, 0] - 0.5) * weight).sum((1, 2)) - 0.5
        return 1 / (1 + np.exp(-np.stack([-logit, logit], 1))), np.abs(weight)[None].repeat(len(x), 0)

    images = torch.full((12, 1, 32, 32), 0.5)
    leak = feint.leak(service, images, eps=0.03, queries=800)
    assert leak.explanation == "own" and leak.queries.high < 0 and leak.pixels.guided < leak.pixels.blind
    assert "helps the attacker" in str(leak)
    with pytest.raises(feint.InputError, match="hands out no explanation"):
        feint.leak(lambda x: service(x)[0], images, queries=20)


def test_no_help_is_said_plainly():
    values = torch.arange(100.0)
    noise, shifted = Gap.of(values, values.flip(0)), Gap.of(values + 3, values)
    assert noise.high == pytest.approx(1.96 * 2 * float(values.std()) / 10, rel=0.1) and (
        shifted.low,
        shifted.high,
    ) == (3, 3)
    assert "does not help this attacker measurably" in Leak("gradcam", 0.03, 10, 100, noise, noise, noise).verdict
    assert "6% more queries" in Leak("gradcam", 0.03, 10, 100, noise, shifted, noise).verdict


def test_the_command_writes_maps_a_ranking_and_the_leak(cli):
    words = "explain", "demo:standard", "demo:fashion", "--limit", 14, "--samples", 2, "--steps", 3, "--out", "out"
    status, printed = cli(*words, "--score", "--neighbours", 1, "--leak", "--eps", 0.15, "--queries", 100)
    stored, page = json.loads(Path("out/result.json").read_text()), Path("out/report.html").read_text()
    assert status == 0 and "ranks first" in printed and "with the explanation" in printed and "95% interval" in page
    assert len(stored["ranking"]) == 8 and stored["ranking"][0]["method"] != "random"
    assert np.load("out/gradcam.npy").shape == (14, 28, 28) and len(list(Path("out/saliency").glob("*.png"))) == 14
    assert cli("report", "out")[0] == 0 and Path("out/report.html").read_text() == page
    assert cli(*words[:-1], "other", "-m", "lime")[0] == 2 and not Path("other").exists()


def test_the_audits_gallery_shows_the_map_before_and_after(cli):
    assert cli("audit", "demo:standard", "demo:fashion", "--limit", 5, "--eps", 0.2, "--out", "out")[0] == 0
    exhibit = json.loads(Path("out/result.json").read_text())["gallery"][0]
    before, after = (
        Path(f"out/gallery/{exhibit['index']}-map-{when}.png").read_bytes() for when in ("before", "after")
    )
    assert exhibit["explanation"] == "gradcam" and before != after


def hooked_cam(model, layer, images, as_maps=lambda values: values):
    """Grad-CAM by a hook and autograd alone."""
    seen = []
    hook = layer.register_forward_hook(lambda module, inputs, output: seen.append(output))
    (gradient,) = torch.autograd.grad(model.eval()(images).amax(1).sum(), seen)
    hook.remove()
    cam = (as_maps(seen[0].detach()) * as_maps(gradient).mean((2, 3), keepdim=True)).sum(1, keepdim=True).relu()
    assert cam.any()
    return nn.functional.interpolate(cam, images.shape[2:], mode="bilinear")[:, 0]


def patches(tokens):
    return tokens[:, -16:].mT.unflatten(2, (4, 4))


def same_maps(maps, expected):
    return torch.allclose(maps, expected, atol=1e-3 * float(expected.abs().max()))


class Tokens(nn.Module):
    """A transformer on (L, N, D) with `extra` tokens, of which the first is read."""

    def __init__(self, extra=1, norm=nn.LayerNorm):
        super().__init__()
        self.patch, self.extra = nn.Conv2d(3, 8, 4, 4), nn.Parameter(torch.randn(extra, 1, 8))
        self.norms, self.head = nn.ModuleList(norm(8) for _ in range(3)), nn.Linear(8, 3)
        self.attentions = nn.ModuleList(nn.MultiheadAttention(8, 2) for _ in range(2))

    def features(self, x):
        x = torch.cat([self.extra.expand(-1, len(x), -1), self.patch(x).flatten(2).permute(2, 0, 1)])
        for norm, attention in zip(self.norms, self.attentions, strict=False):
            x = x + attention(*[norm(x)] * 3)[0]
        return self.norms[2](x)[0]

    def forward(self, x):
        return self.head(self.features(x))


@blank_maps_allowed
@pytest.mark.parametrize("prompts", [1, 2])
def test_gradcam_on_clip_reads_the_image_tower(prompts):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = sizes | {"vocab_size": 9, "bos_token_id": 0, "eos_token_id": 2}
    config = transformers.CLIPConfig(text_config=text, vision_config=sizes | {"image_size": 16, "patch_size": 4})
    clip, words, images = transformers.CLIPModel(config), torch.randint(9, (prompts, 17)), torch.rand(6, 3, 16, 16)
    model = Wrapped(nn.Identity(), after=lambda x: 20 + clip(words, x).logits_per_image)
    model.clip = clip
    expected = hooked_cam(model, clip.vision_model.encoder.layers[1].layer_norm1, images, patches)
    assert same_maps(feint.explain(model, images), expected)
    with pytest.raises(feint.InputError, match="depend on the image"):
        feint.explain(model, images, layer="clip.text_model.final_layer_norm")


@blank_maps_allowed
@pytest.mark.parametrize(("extra", "norm", "count"), [(1, nn.LayerNorm, 17), (5, nn.RMSNorm, 8)])
def test_gradcam_reads_tokens_with_the_images_second(extra, norm, count):
    model, images = Tokens(extra, norm), torch.rand(count, 3, 16, 16)
    for name, layer in ((None, model.norms[1]), ("norms.0", model.norms[0])):
        expected = hooked_cam(model, layer, images, lambda tokens: patches(tokens.transpose(0, 1)))
        assert same_maps(feint.explain(model, images, "gradcam", layer=name), expected)


@blank_maps_allowed
@pytest.mark.parametrize("cut", [torch.no_grad(), torch.inference_mode(), lambda run: lambda x: run(x).detach()])
def test_gradcam_reaches_a_backbone_without_gradients(cut):
    images, tokens = torch.rand(6, 3, 16, 16), Tokens()
    body = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    for owner, features, layer, as_maps in (
        (body, body, body[2], lambda maps: maps),
        (tokens, tokens.features, tokens.norms[1], lambda values: patches(values.transpose(0, 1))),
    ):
        whole, frozen = (Wrapped(tokens.head, lambda x, run=run: run(x).clone()) for run in (features, cut(features)))
        whole.owner = frozen.owner = owner
        expected = hooked_cam(whole, layer, images, as_maps)
        owner.requires_grad_(owner is tokens)
        assert same_maps(feint.explain(frozen, images, "gradcam"), expected)


@blank_maps_allowed
def test_gradcam_passes_over_a_branch_that_does_not_count():
    (model, images, _), unused = convolutional(), nn.Conv2d(3, 2, 1).double()
    both = Wrapped(nn.Identity(), after=lambda x: (model(x), unused(x)))
    both.parts = nn.ModuleList([model, unused])
    assert same_maps(feint.explain(both, images), hooked_cam(model, model[2], images))


@blank_maps_allowed
def test_a_named_layer_is_read_as_the_model_computes_it(cli, demo_model, fashion):
    """The first convolution, which the fast path would merge with its batch norm."""
    expected = hooked_cam(demo_model, demo_model[0], fashion[0][:4])
    assert same_maps(feint.explain(demo_model, fashion[0][:4], layer="0"), expected)
    np.savez("data.npz", x=fashion[0][:4].numpy())
    words = "explain", "demo:standard", "data.npz", "--layer"
    assert cli(*words, "0", "--out", "out")[0] == 0 and same_maps(torch.tensor(np.load("out/gradcam.npy")), expected)
    assert "has no layer 'conv'" in cli(*words, "conv")[1] and "Only gradcam" in cli(*words, "0", "-m", "saliency")[1]
    swin = timm.models.SwinTransformer(16, 2, embed_dim=8, depths=(1, 1), num_heads=(1, 1), window_size=4)
    expected = hooked_cam(swin, swin.layers[0], images := torch.rand(4, 3, 16, 16), lambda maps: maps.movedim(3, 1))
    assert same_maps(feint.explain(swin, images, layer="layers.0"), expected)


def test_a_map_of_zeros_is_never_silent(cli):
    images = torch.rand(2, 3, 16, 16)
    with pytest.warns(UserWarning, match="gradcam map is zero everywhere for 2 images"):
        assert not feint.explain(Tokens(), images, layer="norms.2").any()
    np.savez("data.npz", x=images.numpy())
    status, printed = cli("explain", f"{__file__}:Tokens", "data.npz", "--layer", "norms.2", "--out", "out")
    assert status == 0 and "zero everywhere" in printed
    assert [finding["code"] for finding in json.loads(Path("out/result.json").read_text())["warnings"]] == ["blank-map"]


@blank_maps_allowed
@pytest.mark.parametrize(
    "rectifier",
    [
        nn.ReLU6(inplace=True),
        nn.functional.relu6,
        nn.Hardtanh(0, 2),
        nn.Threshold(0, 0),
        lambda x: x.clamp(min=0),
        lambda x: x.clip_(0, 6),
        lambda x: torch.maximum(torch.zeros(()), x),
    ],
)
def test_guided_backprop_guides_any_form_of_rectifier(rectifier):
    first, head, images = nn.Conv2d(3, 4, 3), nn.Linear(16, 3), torch.rand(4, 3, 4, 4).requires_grad_()
    first.weight.data *= 20
    model = nn.Sequential(Wrapped(first, lambda x: x.clamp(0, 1), rectifier), nn.Flatten(), head)
    hidden = rectifier(first(images))
    (expected,) = torch.autograd.grad(hidden, images, head.weight[1].relu().view(4, 2, 2).expand_as(hidden))
    assert same_maps(feint.explain(model, images, "guided-backprop", classes=1), expected.mean(1))


def smooth():
    clipped = Wrapped(nn.Conv2d(3, 2, 3), lambda x: x.clamp(0, 1), nn.Hardtanh())
    return nn.Sequential(clipped, nn.GELU(), nn.Flatten(), nn.Linear(8, 3))


def test_guided_backprop_needs_a_rectifier(cli):
    with pytest.raises(feint.InputError, match="no ReLU or other rectifier"):
        feint.explain(smooth(), images := torch.rand(2, 3, 4, 4), "guided-backprop")
    np.savez("data.npz", x=images.numpy())
    words = "explain", f"{__file__}:smooth", "data.npz", "--samples", 1, "--steps", 2, "--out", "out", "-m"
    assert cli(*words, "guided-backprop")[0] == 2 and cli(*words, "all")[0] == 0
    assert Path("out/saliency.npy").exists() and not Path("out/guided-backprop.npy").exists()
