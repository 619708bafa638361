"""Small models with known answers."""

import numpy as np
import torch
from torch import nn

DUAL = {"linf": 1, "l2": 2, "l1": float("inf")}


def linear(classes=3, shape=(3, 6, 6), count=8, dtype=torch.float64, seed=0):
    """A linear model and mid-grey images, so that the pixel box does not bind near the boundary."""
    generator = torch.Generator().manual_seed(seed)
    layer = nn.Linear(int(torch.tensor(shape).prod()), classes).to(dtype)
    with torch.no_grad():
        layer.weight.copy_(torch.randn(layer.weight.shape, generator=generator))
        layer.bias.copy_(-0.5 * layer.weight.sum(1))
    images = 0.45 + 0.1 * torch.rand(count, *shape, generator=generator, dtype=dtype)
    model = nn.Sequential(nn.Flatten(), layer)
    return model, images, model(images).argmax(1)


def distance_to_boundary(model, images, labels, norm):
    """The closed form for `linear`: the least gap / dual norm over the rivals; in l0, a count of pixels."""
    weight, logits = model[1].weight.detach(), model(images).detach()
    gaps = logits.gather(1, labels[:, None]) - logits
    slopes = weight[None] - weight[labels][:, None]
    if norm == "l0":
        slopes = slopes.view(*gaps.shape, *images.shape[1:])
        gains = torch.maximum(slopes * (1 - images[:, None]), -slopes * images[:, None]).sum(2).flatten(2)
        distances = (gains.sort(descending=True).values.cumsum(2) <= gaps[..., None]).sum(2).double() + 1
    else:
        distances = gaps / torch.linalg.vector_norm(slopes, DUAL[norm], dim=2)
    return distances.scatter(1, labels[:, None], torch.inf).amin(1)


def size(delta, norm):
    if norm == "l0":
        return (delta != 0).any(1).flatten(1).sum(1).to(delta.dtype)
    return torch.linalg.vector_norm(delta.flatten(1), {"linf": float("inf"), "l2": 2, "l1": 1}[norm], dim=1)


def convolutional(classes=4, count=6, dtype=torch.float64):
    """With batch norm and dropout, left in train mode; its images lie at various distances from the boundary."""
    torch.manual_seed(1)
    model = nn.Sequential(
        nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Dropout(0.3),
        nn.Flatten(), nn.Linear(54, classes),
    ).to(dtype)  # fmt: skip
    images = torch.rand(count, 3, 8, 8, dtype=dtype)
    with torch.no_grad():
        for _ in range(30):
            model(images)
        labels = model.eval()(images).argmax(1)
    return model.train(), images, labels


class Wrapped(nn.Module):
    """`after(model(before(x)))`."""

    def __init__(self, model, before=None, after=None):
        super().__init__()
        self.model, self.before, self.after = model, before or (lambda x: x), after or (lambda z: z)

    def forward(self, x):
        return self.after(self.model(self.before(x)))


class Counting(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.forwards, self.backwards = model, 0, 0

    def forward(self, x):
        self.forwards += len(x)
        logits = self.model(x)
        if logits.requires_grad:
            logits.register_hook(self.count_backward)
        return logits

    def count_backward(self, gradient):
        self.backwards += len(gradient)


class Service:
    """A linear model behind a NumPy function, which counts what it is sent."""

    def __init__(self, model, answer, fails=lambda call, x: False):
        self.weight, self.bias = (value.detach().numpy() for value in model[1].parameters())
        self.answer, self.fails, self.calls, self.seen = answer, fails, 0, 0

    def __call__(self, x):
        assert isinstance(x, np.ndarray) and x.min() >= 0 and x.max() <= 1
        self.calls, self.seen = self.calls + 1, self.seen + len(x)
        if self.fails(self.calls, x):
            raise ConnectionError("503")
        return self.answer(x.reshape(len(x), -1) @ self.weight.T + self.bias)


def probabilities(logits):
    return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)


def textbook_bim(model, images, labels, eps, step, steps, sign=1):
    x = images.clone()
    for _ in range(steps):
        (gradient,) = torch.autograd.grad(torch.nn.functional.cross_entropy(model(x.requires_grad_()), labels), x)
        x = (x.detach() + sign * step * gradient.sign()).clamp(images - eps, images + eps).clamp(0, 1)
    return x
