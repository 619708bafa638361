"""Every form of MODEL. The hubs' models are built offline, from files that the test writes."""

import argparse
import collections
import json
import os
import pathlib
import zipfile

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper, save_model
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from toys import convolutional, linear

import feint
from feint.data.images import fit

FACTORY = """
from torch import nn
def build():
    return nn.Sequential(nn.Conv2d(3, 2, 3), nn.Flatten(), nn.Linear(8, 3))
def broken():
    raise KeyError("no such layer")
def leaves():
    raise SystemExit
def grey():
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 3))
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


@pytest.mark.parametrize("zipped", [True, False])
def test_settings_and_figures_beside_the_weights(factory, zipped):
    beside = {
        "args": argparse.Namespace(data=pathlib.Path("images"), rate=np.float32(0.1)),
        "best": np.float64(0.9),
        "losses": np.arange(3.0),
        "history": collections.defaultdict(list, loss=[1.0]),
        "metrics": {"accuracy": torch.tensor(0.9)},
        "optimizer": {"state": {0: {"momentum_buffer": torch.ones(3)}}, "param_groups": [{"lr": 0.1}]},
    }
    torch.save(beside | {"learner": factory.state_dict()}, "w.pt", _use_new_zipfile_serialization=zipped)
    loaded = feint.load_model("net.py:build", weights="w.pt", device="cpu")
    assert torch.equal(loaded.model[0].weight, factory[0].weight) and not loaded.findings


def test_several_state_dicts_need_a_choice(cli, factory):
    averaged = torch.optim.swa_utils.AveragedModel(factory)
    nn.init.zeros_(averaged.module[0].weight)
    torch.save({"model": factory.state_dict(), "ema": {"weights": averaged.state_dict()}}, "w.pt")
    torch.save(factory.state_dict(), "bare.pt")
    for options, message in (
        (["--weights", "w.pt"], "model, ema.weights; choose one with --weights-key"),
        (["--weights", "w.pt", "--weights-key", "best"], "choose from model, ema.weights"),
        (["--weights", "bare.pt", "--weights-key", "model"], "leave out --weights-key"),
        (["--weights-key", "model"], "with --weights"),
    ):
        status, printed = cli("audit", "net.py:build", "demo:fashion", *options)
        assert status == 2 and message in printed
    assert not feint.load_model("net.py:build", weights="w.pt", weights_key="ema.weights").model[0].weight.any()
    torch.save({"model": factory.state_dict(), "loss": {"weight": torch.ones(3)}}, "w.pt")
    assert "took model" in feint.load_model("net.py:build", weights="w.pt").findings[0].cause


def test_what_is_refused_is_named(cli, factory):
    torch.save(factory, "whole.pt")
    torch.save({"model": factory.state_dict(), "hook": Payload()}, "code.pt")
    for words, message in (
        (["whole.pt"], "container.Sequential"),
        (["net.py:build", "--weights", "whole.pt"], "model.state_dict()"),
        (["net.py:build", "--weights", "code.pt"], "mkdir"),
    ):
        status, printed = cli("audit", *words, "demo:fashion")
        assert status == 2 and message in printed and "file.py:factory" in printed
    assert not os.path.exists("pwned")


def test_a_file_that_exits_passes_no_gate(cli):
    pathlib.Path("script.py").write_text("import sys\nsys.exit(0)\n")
    status, printed = cli("audit", "script.py:build", "demo:fashion", "--eps", 0.1, "--fail-under", "80%")
    assert status == 2 and "sys.exit(0)" in printed


def test_size_leaves_the_channels_to_the_model_or_the_data(cli, factory):
    assert feint.load_model("net.py:build", size=4).geometry == feint.Geometry(3, (4, 4), (4, 4))
    assert feint.load_model("net.py:grey", size=[4, 4]).geometry == feint.Geometry(None, (4, 4), (4, 4))
    for size in (0, 2.5, "large", (1, 2, 3)):
        with pytest.raises(feint.InputError, match="size must be"):
            feint.load_model("net.py:grey", size=size)
    np.savez("grey.npz", x=np.full((1, 1, 8, 8), 99, np.uint8))
    assert cli("audit", "net.py:grey", "grey.npz", "--size", 4, "--eps", 0)[0] == 0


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
        ("net.py:leaves", "sys.exit"),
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


@pytest.mark.parametrize(("name", "classes"), [("resnet18", 1000), ("mnasnet0_5", 3)])
def test_torchvision_reads_safetensors(tmp_path, name, classes):
    from torchvision import models

    model = models.get_model(name, num_classes=classes).eval()
    save_file(model.state_dict(), tmp_path / "w.safetensors")
    loaded = feint.load_model(f"torchvision:{name}", weights=tmp_path / "w.safetensors", device="cpu")
    x = torch.rand(1, 3, 32, 32)
    assert torch.equal(loaded.model(x), model(x))


def test_transform_input_is_never_guessed(cli):
    from torchvision import models

    model = models.googlenet(num_classes=3, aux_logits=False, transform_input=True, init_weights=False).eval()
    save_file(model.state_dict(), "model.safetensors")
    status, printed = cli("audit", "torchvision:googlenet", "demo:fashion", "--weights", "model.safetensors")
    assert status == 2 and "transform_input" in printed and "googlenet.IMAGENET1K_V1" in printed
    card = dict.fromkeys(("network", "mean", "std", "class_names")) | {"hub": "torchvision:googlenet"}
    card |= {"format_version": 1, "geometry": {"channels": 3, "size": [32, 32], "resize": 36}}
    pathlib.Path("model.json").write_text(json.dumps(card))
    x = torch.rand(1, 3, 32, 32)
    for spec, weights in ((".", None), ("torchvision:googlenet.IMAGENET1K_V1", "model.safetensors")):
        loaded = feint.load_model(spec, weights=weights, device="cpu").model
        assert loaded.transform_input and torch.equal(loaded(x), model(x))


def test_timm_takes_the_averaged_weights_and_says_so(tmp_path):
    import timm

    live, averaged = (timm.create_model("test_resnet", num_classes=3).state_dict() for _ in range(2))
    torch.save({"state_dict": live, "state_dict_ema": averaged}, path := tmp_path / "w.pt")
    loaded = feint.load_model("timm:test_resnet", weights=path, size=32, device="cpu")
    assert torch.equal(loaded.model.fc.weight, averaged["fc.weight"])
    assert [finding.code for finding in loaded.findings] == ["several-weights"]
    assert "took state_dict_ema" in loaded.findings[0].cause
    loaded = feint.load_model("timm:test_resnet", weights=path, weights_key="state_dict", device="cpu")
    assert torch.equal(loaded.model.fc.weight, live["fc.weight"]) and not loaded.findings


def test_timm_changes_every_head(tmp_path):
    import timm

    model = timm.create_model("levit_128s", num_classes=3)
    save_file(model.state_dict(), tmp_path / "w.safetensors")
    loaded = feint.load_model("timm:levit_128s", weights=tmp_path / "w.safetensors", device="cpu")
    assert torch.equal(loaded.model.head_dist.linear.weight, model.head_dist.linear.weight)


def test_a_timm_folder_through_timm_and_through_transformers(tmp_path, photo):
    import timm

    model = timm.create_model("test_resnet", num_classes=3).eval()
    names = {"label_names": {2: "eel", 0: "cat", 1: "dog"}}
    timm.models._hub.save_for_hf(model, tmp_path, model_config=names, safe_serialization=True)
    expected = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(photo)[None]
    for spec in (f"timm:local-dir:{tmp_path}", f"hf:{tmp_path}"):
        loaded = feint.load_model(spec, device="cpu")
        assert torch.allclose(loaded.normalised(prepared(loaded, photo)), expected, atol=1e-4)
        assert torch.allclose(loaded(prepared(loaded, photo)), model(expected), atol=1e-4)
        assert loaded.class_names == ["cat", "dog", "eel"]


def square(side):
    return {"height": side, "width": side}


def save_vit(folder, processor="ViT", labels=("cat", "dog"), **settings):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.ViTConfig(**sizes, image_size=32, patch_size=8, id2label=dict(enumerate(labels)))
    model = transformers.ViTForImageClassification(config).eval()
    processor = getattr(transformers, f"{processor}ImageProcessor")(**{"size": square(32)} | settings)
    for part in (model, processor):
        part.save_pretrained(folder)
    return model, processor


@pytest.mark.parametrize(
    ("processor", "settings"),
    [
        ("ViT", {}),
        ("ViT", {"do_resize": False}),
        ("Bit", {"do_resize": False, "crop_size": square(32)}),
        ("ConvNext", {"size": {"shortest_edge": 32}}),
        ("DeiT", {"size": {"height": 35, "width": 41}, "crop_size": square(32)}),
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5}),
        ("Levit", {"size": {"shortest_edge": 32}, "crop_size": square(32)}),
        ("MobileViT", {"size": {"shortest_edge": 29}, "crop_size": square(32)}),
        ("PPLCNet", {"resize_short": 37, "crop_size": square(32)}),
        ("Perceiver", {"crop_size": square(37)}),
    ],
)
def test_hugging_face_models_get_their_processors_pixels(tmp_path, photo, processor, settings):
    _, processor = save_vit(tmp_path, processor, **settings)
    classifier, given = feint.load_model(f"hf:{tmp_path}", device="cpu"), []
    classifier.model.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0]))
    sizes = [(width, 60) for width in range(45, 85, 3)] if classifier.geometry else [(32, 32)]
    for image in map(photo.resize, sizes):
        classifier(prepared(classifier, image))
        assert (given[-1] - processor(image, return_tensors="pt").pixel_values).abs().mean() < 0.01
    assert classifier.class_names == ["cat", "dog"]


def test_a_processor_that_feint_cannot_follow_is_refused(cli):
    save_vit("vit", "Bit", size={"shortest_edge": 32}, do_center_crop=False)
    status, printed = cli("audit", "hf:vit", "demo:fashion")
    assert status == 2 and "--size" in printed
    classifier = feint.load_model("hf:vit", size=32, device="cpu")
    result = feint.audit(classifier, torch.rand(1, 3, 32, 32), eps=0.1, effort="quick")
    assert [finding.code for finding in result.warnings] == ["no-labels"]


def test_hugging_face_weights_as_either_library_saves_them(tmp_path):
    save_vit(tmp_path / "base")
    tuned, _ = save_vit(tmp_path / "tuned", labels="abc")
    state, x = tuned.state_dict(), torch.rand(1, 3, 32, 32)
    torch.save({f"module.{key}": value for key, value in state.items()}, tmp_path / "w.pt")
    for name in ("tuned/model.safetensors", "w.pt"):
        loaded = feint.load_model(f"hf:{tmp_path}/base", weights=tmp_path / name, device="cpu")
        assert torch.allclose(loaded.model(x).logits, tuned(x).logits) and loaded.class_names is None
    for damage in ({"vit.layernorm.bias": None}, {"vit.layernorm.bias": torch.zeros(3)}, {"more": torch.zeros(3)}):
        torch.save({key: value for key, value in (state | damage).items() if value is not None}, tmp_path / "w.pt")
        with pytest.raises(feint.InputError, match=f"does not fit.*{next(iter(damage))}"):
            feint.load_model(f"hf:{tmp_path}/base", weights=tmp_path / "w.pt")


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


class Levels(nn.Module):
    def __init__(self, model, channels_last):
        super().__init__()
        self.model, self.channels_last = model, channels_last

    def forward(self, x):
        return self.model(x.permute(0, 3, 1, 2) / 255 if self.channels_last else x.float() / 255)


@pytest.mark.parametrize("channels_last", [False, True])
def test_an_export_that_takes_uint8_gets_levels_and_keeps_its_gradients(cli, demo_model, fashion, channels_last):
    images, labels = (part[:12] for part in fashion)
    example = torch.zeros((2, 28, 28, 1) if channels_last else (2, 1, 28, 28), dtype=torch.uint8)
    torch.export.save(torch.export.export(Levels(demo_model, channels_last).eval(), (example,)), "m.pt2")
    loaded = feint.load_model("m.pt2", device="cpu")
    assert torch.allclose(loaded(images), demo_model(images), atol=1e-4)
    x = images.clone().requires_grad_()
    ours, expected = (torch.autograd.grad(model(x)[:, 0].sum(), x)[0] for model in (loaded, demo_model))
    assert torch.allclose(ours, expected, atol=1e-4)
    assert (loaded(feint.attack(loaded, images, labels, "pgd", eps=0.2).adversarial).argmax(1) != labels).all()
    status, printed = cli("audit", "m.pt2", "demo:fashion", "--mean", 0.5, "--std", 0.5)
    assert status == 2 and "leave out --mean" in printed


def test_an_export_that_computes_in_uint8_is_a_black_box(tmp_path):
    class Wrapping(nn.Module):
        def forward(self, x):
            return (x + 200).flatten(1).float()

    levels = torch.randint(256, (2, 1, 2, 2), dtype=torch.uint8)
    torch.export.save(torch.export.export(Wrapping(), (levels,)), tmp_path / "m.pt2")
    loaded = feint.load_model(tmp_path / "m.pt2", device="cpu")
    assert loaded.access == "scores" and torch.equal(loaded(levels / 255), Wrapping()(levels))


def write_top_k(path, model, outputs, k):
    """`outputs` names some of the `logits`, the k best `score` and `label`, and the `worst` class."""
    nodes = [
        helper.make_node("Flatten", ["x"], ["flat"]),
        helper.make_node("Gemm", ["flat", "w", "b"], ["logits"], transB=1),
        helper.make_node("TopK", ["logits", "k"], ["score", "label"]),
        helper.make_node("Cast", ["label"], ["float_label"], to=TensorProto.FLOAT),
        helper.make_node("ArgMin", ["logits"], ["worst"], axis=1),
    ]
    values = {"w": model[1].weight.detach().numpy(), "b": model[1].bias.detach().numpy(), "k": np.array([k])}
    types = {"label": TensorProto.INT64, "worst": TensorProto.INT64}
    graph = helper.make_graph(
        nodes,
        "top",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["N", 3, "H", "W"])],
        [helper.make_tensor_value_info(name, types.get(name, TensorProto.FLOAT), None) for name in outputs.split()],
        [numpy_helper.from_array(value, name) for name, value in values.items()],
    )
    save_model(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


@pytest.mark.parametrize("outputs", ["label score", "score label", "score float_label", "label"])
@pytest.mark.parametrize("k", [1, 3])
def test_onnx_top_k_is_read_by_its_labels(tmp_path, outputs, k):
    model, images, labels = linear(dtype=torch.float32)
    write_top_k(tmp_path / "m.onnx", model, outputs, k)
    assert torch.equal(feint.load_model(tmp_path / "m.onnx")(images).flatten(), labels)


def test_onnx_scores_stand_for_its_labels_only_where_they_agree(cli):
    model, images, labels = linear(dtype=torch.float32)
    np.savez("data.npz", x=images.numpy(), y=labels.numpy())
    for name, outputs in (("top", "label score"), ("all", "score label logits"), ("other", "worst logits")):
        write_top_k(f"{name}.onnx", model, outputs, 2)
    assert cli("audit", "top.onnx", "data.npz", "--eps", 0, "--out", "top")[0] == 0
    stored = json.loads(pathlib.Path("top/result.json").read_text())
    assert (stored["access"], stored["clean_accuracy"]) == ("labels", 1)
    loaded = feint.load_model("all.onnx", size=6)
    assert torch.allclose(loaded(images), model(images), atol=1e-5) and loaded.geometry.channels == 3
    status, printed = cli("audit", "other.onnx", "data.npz", "--eps", 0)
    assert status == 2 and "--access labels" in printed
    assert torch.equal(feint.load_model("other.onnx", access="labels")(images).flatten(), model(images).argmin(1))
