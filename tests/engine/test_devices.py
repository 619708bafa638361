"""Every command on an accelerator: the real one if there is any, and always a simulated one."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from accelerator import DEVICE, Accelerator
from torch import nn
from torch.overrides import TorchFunctionMode
from toys import Wrapped

import feint
from feint.core.classifier import choose_device

DEMO = "demo:standard demo:fashion --limit 6"
EPS = {"linf": "0.05", "l2": "0.7", "l1": "5", "l0": "4"}
COMMANDS = [
    *(f"audit {DEMO} --norm {norm} --eps {eps} --queries 150 --save-images" for norm, eps in EPS.items()),
    f"audit {DEMO} --norm l2 --effort quick --queries 150",
    f"audit {DEMO} --eps 0.05 --access labels --queries 40 --surrogate demo:adversarial",
    "audit demo:lipschitz demo:fashion --limit 6 --norm l2 --eps 0.3 --effort quick",
    *(
        f"attack {DEMO} -a {name} --norm {kind.norms[0]} --eps {EPS[kind.norms[0]]} --queries 45"
        for name, kind in feint.attacks.ATTACKS.items()
        if name != "tremba"
    ),
    f"compare demo:adversarial {DEMO} -a fgsm,pgd:steps=10 --eps 0.05",
    f"explain {DEMO} -m all --counterfactual --samples 2 --steps 2 --window 14 --metrics deletion,stability-spearman",
    *(f"universal {DEMO} -m {method} --steps 2 --batch 2 --save-images" for method in feint.universals.METHODS),
    *(
        f"train new:{name} demo:fashion --limit 20 --epochs 1 --eps 0.3"
        for name in ("cnn -m trades", "lipschitz-mlp -m hkr-auto")
    ),
    "certify demo:lipschitz demo:fashion --limit 6",
    f"certify {DEMO} --sigma 0.1 --samples 20",
]


@pytest.fixture(params=["simulated", "real"])
def device(request, no_charts, monkeypatch):
    if request.param == "real" and choose_device().type == "cpu":
        pytest.skip("needs an accelerator")
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda *_, **__: None)
    with Accelerator() if request.param == "simulated" else nullcontext():
        yield DEVICE if request.param == "simulated" else choose_device()


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_runs(cli, device, command):
    status, printed = cli(*command.split(), "--device", device, "--out", "out")
    assert status == 0, printed
    stored = json.loads(Path("out/result.json").read_text())
    assert stored["images"] > 0
    assert stored.get("saved_images") in (None, stored.get("statuses", {}).get("broken"))


def test_a_generator_is_trained_and_used(cli, device):
    status, printed = cli("generator", *DEMO.split(), "--steps", 2, "--out", "g.safetensors", "--device", device)
    assert status == 0, printed
    words = "-a", "tremba", "--generator", "g.safetensors", "--eps", 0.1, "--queries", 5, "--device", device
    status, printed = cli("attack", *DEMO.split(), *words)
    assert status == 0, printed


def test_the_audit_agrees_with_the_cpu(device, demo_model, fashion):
    images, labels = fashion[0][:20], fashion[1][:20]
    cpu, other = (feint.audit(demo_model, images, labels, eps=0.03, effort="quick", device=d) for d in ("cpu", device))
    assert next(demo_model.parameters()).device.type == other.adversarial.device.type == "cpu"
    assert (cpu.success != other.success).sum() <= 1
    assert torch.equal(demo_model(other.adversarial).argmax(1) != labels, other.success)


def test_the_simulation_refuses_what_a_real_one_would():
    with Accelerator():
        there, here = torch.ones(3, device=DEVICE), torch.ones(3)
        assert (there + 1).device == DEVICE and there.cpu().device == here.device == there[
            torch.tensor([0])
        ].cpu().device
        for mistake in (lambda: there + here, lambda: here[there > 0], there.numpy, there.double, there.mode):
            with pytest.raises((RuntimeError, TypeError)):
                mistake()


def test_pixels_that_miss_the_grid_by_their_last_bit_are_saved_in_l0(demo_model, fashion):
    images, labels = (fashion[0][:12] * 255).round() * (1 / 255), fashion[1][:12]
    result = feint.attack(demo_model, images, labels, "jsma", norm="l0", eps=30, grid=True)
    broken = result.has("broken")
    assert broken.sum() > 5 and not torch.equal(images, fashion[0][:12]) and (result.grid_distance[broken] <= 30).all()


class Rows(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(6, 5, 2, batch_first=True, dropout=0.5), nn.Linear(5, 3, bias=False)

    def forward(self, x):
        return self.head(self.lstm(x[:, 0] - 0.5)[0][:, -1])


def test_a_recurrent_layer_is_differentiated_in_the_form_that_cudnn_supports():
    class LikeCudnn(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function is torch.lstm and not args[6] and result[0].requires_grad:
                result[0].register_hook(lambda _: pytest.fail("a backward pass in eval mode"))
            return result

    model, images = Wrapped(Rows()).eval(), torch.rand(4, 1, 6, 6)
    (expected,) = torch.autograd.grad(model(images.requires_grad_())[:, 0].sum(), images)
    with LikeCudnn():
        assert torch.allclose(feint.explain(model, images, "saliency", classes=0), expected[:, 0].abs(), atol=1e-6)
        assert feint.attack(model, images, None, "fgsm", eps=0.1).gradients.all()
