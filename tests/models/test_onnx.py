import json
from pathlib import Path

import numpy as np
import pytest
import torch
from files import write_onnx
from toys import linear

import feint


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("batch", [1, 3, "N"])
def test_onnx_gives_the_torch_models_answers(tmp_path, layout, batch):
    model, images, labels = linear(shape=(3, 5, 6), dtype=torch.float32)
    write_onnx(tmp_path / "m.onnx", model, [batch, 3, 5, 6], layout)
    loaded = feint.load_model(tmp_path / "m.onnx")
    assert loaded.geometry.size == (5, 6) and loaded.access == "scores"
    assert torch.allclose(loaded(images), model(images).softmax(1), atol=1e-5)
    result = feint.attack(loaded, images, labels, "square", eps=0.1)
    assert (model(result.adversarial).argmax(1) != labels).all()


def test_the_command_line_audits_onnx_files_and_functions(cli):
    model, images, labels = linear(dtype=torch.float32)
    np.savez("data.npz", x=images.numpy(), y=labels.numpy())
    write_onnx("labels.onnx", model, ["N", 3, 6, 6], label=True)
    Path("service.py").write_text(
        "import feint, torch\nmodel = feint.load_model('labels.onnx')\n"
        "def classify(x):\n    return model(torch.from_numpy(x)).numpy().ravel()\n"
        "def connect():\n    return classify\n"
    )
    for number, spec in enumerate(["labels.onnx", "service.py:classify", "service.py:connect"]):
        status, printed = cli("audit", spec, "data.npz", "--eps", 0.1, "--queries", 300, "--out", number)
        stored = json.loads(Path(f"{number}/result.json").read_text())
        assert status == 0 and "labels only" in printed and "labels only" in Path(f"{number}/report.html").read_text()
        assert (stored["access"], stored["clean_accuracy"], stored["robust_accuracy"]) == ("labels", 1, 0)
    status, printed = cli("attack", "labels.onnx", "data.npz", "--eps", 0.1)
    assert status == 2 and "hopskipjump" in printed
    Path("page.onnx").write_text("<html>")
    assert cli("audit", "page.onnx", "data.npz")[0] == 2
