"""The other tools, each run with its own defaults, with time and passes counted."""

import time
from collections.abc import Callable

import torch
from torch import Tensor, nn


class Counted(nn.Module):
    """Counts the images that go through a model, forwards and backwards."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.forwards, self.backwards = model, 0, 0

    def forward(self, x: Tensor) -> Tensor:
        self.forwards += len(x)
        logits = self.model(x)
        if logits.requires_grad:
            logits.register_hook(self._count_backward)
        return logits

    def _count_backward(self, gradient: Tensor) -> None:
        self.backwards += len(gradient)


def count_correct(model: nn.Module, x: Tensor, y: Tensor) -> int:
    with torch.no_grad():
        return int((torch.cat([model(part) for part in x.split(50)]).argmax(1) == y).sum())


def in_batches(attack: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor, size: int) -> Tensor:
    return torch.cat([attack(*batch).detach() for batch in zip(x.split(size), y.split(size), strict=True)])


def autoattack(model: nn.Module, x: Tensor, y: Tensor, norm: str, eps: float) -> dict:
    from pyautoattack import AutoAttack

    counted = Counted(model).eval()
    attack = AutoAttack(counted, norm=norm.capitalize(), eps=eps, version="standard", seed=0, device=x.device)
    start = time.perf_counter()
    adversarial, _ = attack.run_standard_evaluation(x, y, batch_size=250)
    survived = count_correct(model, adversarial, y)
    seconds = time.perf_counter() - start
    return {"survived": survived, "passes": counted.forwards + counted.backwards, "seconds": seconds}
