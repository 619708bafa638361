"""Every form of MODEL. The hubs' models are built offline, from files that the test writes."""

import json
import os
import zipfile

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from toys import convolutional

import feint
from feint.io.images import fit

FACTORY = """
from torch import nn
def build():
    return nn.Sequential(nn.Conv2d(3, 2, 3), nn.Flatten(), nn.Linear(8, 3))
def broken():
    raise KeyError("no such layer")
"""


class Payload:
    def __reduce__(self):
        return os.mkdir, ("pwned",)


@pytest.fixture
def factory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(FACTORY)
    return feint.load_model("net.py:build", device="cpu").model


@pytest.fixture
def photo():
    return Image.fromarray(torch.randint(256, (30, 41, 3), dtype=torch.uint8).numpy()).resize((411, 301))


def prepared(classifier, photo):
    return fit(photo, classifier.geometry, 3)[None] / 255


@pytest.mark.parametrize(
    "wrap", [dict, lambda s: {"state_dict": s, "epoch": 3}, lambda s: {f"module.{k}": v for k, v in s.items()}]
)
def test_checkpoints_as_people_save_them(factory, wrap):
    torch.save(wrap(factory.state_dict()), "w.pt")
    torch.manual_seed(5)
    loaded = feint.load_model("net.py:build", weights="w.pt", mean=[0.5] * 3, std=[0.25] * 3, device="cpu")
    x = torch.rand(2, 3, 4, 4)
    assert torch.allclose(loaded(x), factory((x - 0.5) / 0.25))


def test_bad_checkpoints_are_refused_and_nothing_runs(factory, tmp_path):
    torch.save(factory.state_dict(), "whole.pt")
    (tmp_path / "short.pt").write_bytes((tmp_path / "whole.pt").read_bytes()[:300])
    (tmp_path / "page.pt").write_text("<!DOCTYPE html><html>Sign in</html>")
    (tmp_path / "page.safetensors").write_text("<!DOCTYPE html><html>Sign in</html>")
    torch.save({"weight": Payload()}, "code.pt")
    torch.save({"0.weight": factory[0].weight}, "partial.pt")
    torch.save(factory.state_dict() | {"2.bias": torch.zeros(9)}, "shape.pt")
    for name in ("short.pt", "page.pt", "page.safetensors", "code.pt", "partial.pt", "shape.pt", "absent.pt"):
        with pytest.raises(feint.InputError, match=name):
            feint.load_model("net.py:build", weights=name)
    assert not (tmp_path / "pwned").exists()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("net.py:nothing", "defines no 'nothing'"),
        ("net.py:broken", "no such layer"),
        ("gone.py:build", "no model file"),
        ("model.pth", "--weights model.pth"),
        ("resnet50", "MODEL is one of"),
        ("timm:resnet51z", "timm has no model"),
        ("torchvision:resnet51z", "torchvision has no classifier"),
        ("torchvision:resnet50.v9", "IMAGENET1K_V1"),
    ],
)
def test_unknown_models(factory, spec, message):
    with pytest.raises(feint.InputError, match=message):
        feint.load_model(spec)


def test_timm_preprocessing_is_timms(tmp_path, photo):
    import timm

    model = timm.create_model("resnet10t", num_classes=7).eval()
    save_file(model.state_dict(), tmp_path / "w.safetensors")
    classifier = feint.load_model("timm:resnet10t", weights=tmp_path / "w.safetensors", device="cpu")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    assert torch.allclose(classifier(prepared(classifier, photo)), model(transform(photo)[None]), atol=1e-5)
    assert classifier.class_names is None


def test_torchvision_preprocessing_and_names_are_torchvisions(tmp_path, photo):
    from torchvision import models

    model = models.squeezenet1_1().eval()
    torch.save(model.state_dict(), tmp_path / "w.pth")
    classifier = feint.load_model("torchvision:squeezenet1_1", weights=tmp_path / "w.pth", device="cpu")
    expected = model(models.SqueezeNet1_1_Weights.DEFAULT.transforms()(photo)[None])
    assert torch.allclose(classifier(prepared(classifier, photo)), expected, atol=1e-5)
    assert classifier.class_names[1] == "goldfish"


@pytest.mark.parametrize("processor", ["ViTImageProcessor", "ConvNextImageProcessor"])
def test_hugging_face_preprocessing_and_names_are_the_repositorys(tmp_path, photo, processor):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.ViTConfig(**sizes, image_size=32, patch_size=8, id2label={0: "cat", 1: "dog"})
    model = transformers.ViTForImageClassification(config).eval()
    size = {"height": 32, "width": 32} if processor.startswith("ViT") else {"shortest_edge": 32}
    processor = getattr(transformers, processor)(size=size)
    for part in (model, processor):
        part.save_pretrained(tmp_path)
    classifier = feint.load_model(f"hf:{tmp_path}", device="cpu")
    x, expected = prepared(classifier, photo), processor(photo, return_tensors="pt").pixel_values
    assert ((x - classifier.mean) / classifier.std - expected).abs().mean() < 0.01
    assert classifier.class_names == ["cat", "dog"]
    assert [finding.code for finding in feint.audit(classifier, x, eps=0.1, effort="quick").warnings] == ["no-labels"]


class FixedView(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x).view(x.shape[0], 4)


@pytest.mark.parametrize(("wrap", "shapes"), [(None, None), (FixedView, None), (None, ({0: torch.export.Dim.AUTO},))])
def test_an_export_is_audited_like_its_model(tmp_path, wrap, shapes):
    model, images, labels = convolutional(dtype=torch.float32)
    exported = torch.export.export((wrap(model) if wrap else model).eval(), (images[:4],), dynamic_shapes=shapes)
    torch.export.save(exported, tmp_path / "m.pt2")
    classifier = feint.load_model(tmp_path / "m.pt2", device="cpu")
    assert classifier.geometry.size == (8, 8)
    ours, expected = (feint.audit(m, images, labels, eps=0.02) for m in (classifier, model))
    assert ours.status == expected.status and not ours.warnings


def test_bad_exports_are_refused_and_nothing_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, images, _ = convolutional(dtype=torch.float32)
    torch.export.save(torch.export.export(model, (images,)), "training.pt2")
    torch.export.save(torch.export.export(model.eval(), (images,)), "good.pt2")
    torch.save(Payload(), "payload.pt")
    shape = json.dumps({"expr_str": "__import__('os').mkdir('pwned')"})
    for name, suffix, content in (("pickle", ".pt", (tmp_path / "payload.pt").read_bytes()), ("eval", ".json", shape)):
        with zipfile.ZipFile("good.pt2") as source, zipfile.ZipFile(f"{name}.pt2", "w") as target:
            for member in source.namelist():
                target.writestr(member, content if member.endswith(suffix) else source.read(member))
    (tmp_path / "page.pt2").write_text("<html>")
    for name, message in (
        ("training", "training mode"),
        ("pickle", "cannot be read"),
        ("eval", "code"),
        ("page", "zip"),
    ):
        with pytest.raises(feint.InputError, match=message):
            feint.load_model(f"{name}.pt2")
    assert not (tmp_path / "pwned").exists()
