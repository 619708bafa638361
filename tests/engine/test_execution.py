"""The fast path and the smoothed backward pass."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from toys import Wrapped, convolutional

import feint
from feint.engine import paths as routes
from feint.engine.chunks import Chunker
from feint.engine.evaluator import Evaluator
from feint.engine.isolation import isolated
from feint.engine.rewrite import Path, run_on_path


class Tangle(nn.Module):
    """One batch norm that can be folded, two that cannot, a `view`, and Python control flow."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(3, 3, 3, padding=1) for _ in range(3))
        self.norms = nn.ModuleList(nn.BatchNorm2d(3) for _ in range(3))
        self.head = nn.Linear(3 * 64, 4)
        for norm in self.norms:
            for tensor in (norm.running_mean, norm.running_var, norm.weight, norm.bias):
                nn.init.uniform_(tensor, 0.5, 1.5)

    def forward(self, x):
        skips_norm = bool(x.min() > 0.9)
        x = self.convs[0](x) if skips_norm else self.norms[0](self.convs[0](x))
        also_read = self.convs[1](x)
        x = self.norms[1](also_read) + also_read
        x = self.convs[2](self.norms[2](self.convs[2](x)))
        return self.head(x.view(len(x), -1))


def test_folding_keeps_scores_and_gradients():
    model, x = Tangle().eval(), torch.rand(5, 3, 8, 8)
    (expected,) = torch.autograd.grad(model(x.requires_grad_())[:, 0].sum(), x)
    with isolated(classifier := feint.Classifier(model), 0):
        evaluator = Evaluator(classifier, x.detach())
        logits, _, gradients = evaluator.gradients(x, lambda z, _: z[:, :1], None, False)
        assert [layer.folded for layer in evaluator._paths.forward(False).weights.layers.values()] == [
            True,
            False,
            False,
            False,
        ]
        assert torch.allclose(logits, model(x), atol=1e-5) and torch.allclose(gradients[:, 0], expected, atol=1e-5)
        bright = torch.ones(1, 3, 8, 8)
        assert torch.allclose(evaluator.scores(bright, False), model(bright), atol=1e-5)


@pytest.fixture
def always_reduce(monkeypatch):
    monkeypatch.setattr(routes, "bfloat16_is_faster", lambda *_: True)


def test_bfloat16_search_gives_examples_that_hold_in_float32(always_reduce, demo_model, fashion):
    images, labels, seen = fashion[0][:30], fashion[1][:30], set()
    demo_model[2].register_forward_hook(lambda _, __, output: seen.add(output.dtype))
    full = feint.attack(feint.Classifier(demo_model, precision="full"), images, labels, "deepfool", norm="l2")
    assert seen == {torch.float32}
    reduced = feint.attack(demo_model, images, labels, "deepfool", norm="l2")
    assert seen == {torch.float32, torch.bfloat16}
    assert reduced.success.all() and reduced.median_distance == pytest.approx(full.median_distance, rel=0.05)
    assert (torch.cat([demo_model(x) for x in reduced.adversarial.split(1)]).argmax(1) != labels).all()


def test_bfloat16_is_dropped_when_it_disagrees(always_reduce):
    first, second = nn.Linear(4, 4), nn.Linear(4, 3)
    with torch.no_grad():
        first.bias += 1000  # bfloat16 cannot hold the signal beside this
    classifier = feint.Classifier(
        nn.Sequential(nn.Flatten(), first, Wrapped(second, before=lambda h: h.float() - 1000))
    )
    with isolated(classifier, 0):
        assert not Evaluator(classifier, torch.rand(2, 1, 2, 2))._paths.forward(False).reduced


def test_out_of_memory_halves_the_chunk():
    model, images, labels = convolutional()

    def limited(x):
        if len(x) > 2:
            raise torch.OutOfMemoryError("out of memory")
        return x

    result = feint.audit(Wrapped(model, before=limited), images, labels, eps=0.02, effort="quick")
    assert torch.allclose(result.adversarial, feint.audit(model, images, labels, eps=0.02, effort="quick").adversarial)


def test_chunker_settles_on_the_fastest_size(monkeypatch):
    chunker, clock = Chunker(8, 256, torch.device("cpu")), [0.0]
    monkeypatch.setattr(chunker, "_now", lambda: clock[0])

    def work(rows):
        count = rows.stop - rows.start
        clock[0] += 10 + count * (1 if count <= 32 else 2)
        return range(rows.start, rows.stop)

    seen = []
    for attempt in chunker.attempts(1000, lambda _: False):
        with attempt as rows:
            seen += work(rows)
    assert seen == list(range(1000))
    assert chunker.size == 32


def in_place_statement(x):
    x.relu_()
    return x


@pytest.mark.parametrize(
    "relu",
    [nn.ReLU(), nn.ReLU(inplace=True), functional.relu, torch.relu, torch.relu_, torch.Tensor.relu, in_place_statement,
     lambda x: x.clamp(min=0), torch.ops.aten.relu.default],
)  # fmt: skip
def test_every_form_of_relu_is_smoothed_backwards_only(relu):
    x, width = torch.randn(2, 5, requires_grad=True), torch.tensor([0.5, 0.0])
    y, _ = run_on_path(Wrapped(nn.Identity(), after=relu), x, Path(), width)
    (gradient,) = torch.autograd.grad(y.sum(), x)
    assert torch.equal(y, x.relu())
    assert torch.allclose(gradient[0], torch.sigmoid(x[0] / (0.5 * x[0].square().mean().sqrt())))
    assert torch.equal(gradient[1], (x[1] > 0).float())


@pytest.mark.parametrize("unit", [nn.Tanh(), nn.Sigmoid(), torch.Tensor.tanh_, torch.ops.aten.sigmoid.default])
def test_a_saturating_unit_gets_a_wider_derivative_of_the_same_area(unit):
    x = torch.linspace(-200, 200, 4001, dtype=torch.float64).repeat(2, 1).requires_grad_()
    y, _ = run_on_path(Wrapped(nn.Identity(), after=unit), x, Path(), torch.tensor([0.1, 0.0]))
    (gradient,), (exact,) = (torch.autograd.grad(values.sum(), x) for values in (y, unit(x.clone())))
    assert torch.equal(y, unit(x.clone())) and torch.allclose(gradient[1], exact[1])
    assert torch.allclose(gradient.sum(1), exact.sum(1)) and gradient[0, 2300] > 1e6 * exact[0, 2300]


@pytest.mark.parametrize(
    "pool", [nn.MaxPool2d(2), nn.MaxPool2d(3, 2, 1, ceil_mode=True), lambda x: torch.max_pool2d(x, 2)]
)
def test_max_pooling_shares_its_gradient_with_the_window(pool):
    x = torch.rand(2, 1, 6, 6, requires_grad=True)
    y, _ = run_on_path(Wrapped(nn.Identity(), after=pool), x, Path(), torch.tensor([0.4, 0.0]))
    (smoothed,), (exact,) = torch.autograd.grad(y.sum(), x), torch.autograd.grad(pool(x).sum(), x)
    assert torch.equal(y, pool(x)) and torch.equal(smoothed[1], exact[1]) and (smoothed[0] > 0).all()
    if y.shape[2] == 3:
        assert torch.allclose(smoothed[0], 0.6 * exact[0] + 0.1)
