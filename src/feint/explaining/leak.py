"""What an explanation gives away: the same attack with it and without it, and `feint.leak`."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from feint.attacks import ATTACKS, DGA
from feint.core.batch import Batch
from feint.core.classifier import Classifier, Model, as_classifier
from feint.core.norms import L0
from feint.core.result import Status
from feint.core.text import markdown_table
from feint.engine.isolation import borrowed
from feint.errors import InputError
from feint.explaining.methods import Explainer, Method
from feint.search.job import Job
from feint.search.worker import Worker

RESAMPLES = 2000


@dataclass(frozen=True)
class Gap:
    """Two means, and the 95% interval of `guided` less `blind`, from a bootstrap over the images."""

    guided: float
    blind: float
    low: float
    high: float

    @classmethod
    def of(cls, guided: Tensor, blind: Tensor) -> "Gap":
        differences, generator = (guided - blind).double(), torch.Generator().manual_seed(0)
        count = len(differences)
        means = [differences[torch.randint(count, (count,), generator=generator)].mean() for _ in range(RESAMPLES)]
        low, high = torch.stack(means).quantile(differences.new_tensor([0.025, 0.975])).tolist()
        return cls(float(guided.double().mean()), float(blind.double().mean()), low, high)


@dataclass(frozen=True)
class Leak:
    """An image that is not broken counts as the whole budget and all its pixels."""

    explanation: str
    eps: float
    budget: int
    images: int
    broken: Gap
    queries: Gap
    pixels: Gap

    @property
    def verdict(self) -> str:
        gaps = {"queries": self.queries, "pixels": self.pixels}
        fewer = " and ".join(
            f"{1 - gap.guided / gap.blind:.0%} fewer {name}" for name, gap in gaps.items() if gap.high < 0
        )
        more = " and ".join(
            f"{gap.guided / gap.blind - 1:.0%} more {name}" for name, gap in gaps.items() if gap.low > 0
        )
        name = "The model's own explanation" if self.explanation == "own" else f"The {self.explanation} explanation"
        if self.images < 10:
            return f"{name} cannot be judged from {self.images} attacked images; give at least 10."
        if self.broken.guided == self.broken.blind == 0:
            return f"{name} cannot be judged: neither attack broke an image. Raise eps or the queries."
        if fewer:
            return f"{name} helps the attacker, who needs {fewer}{f', though {more}' if more else ''}."
        return f"{name} does not help this attacker{f', who needs {more}' if more else ' measurably'}."

    def table(self) -> list[list[str]]:
        rows = [["", "with the explanation", "without", "difference, 95% interval"]]
        for name, gap, form in (
            ("broken", self.broken, ".1%"),
            ("queries", self.queries, ",.0f"),
            ("pixels", self.pixels, ",.0f"),
        ):
            rows.append(
                [name, f"{gap.guided:{form}}", f"{gap.blind:{form}}", f"{gap.low:+{form}} to {gap.high:+{form}}"]
            )
        return rows

    def __str__(self) -> str:
        return "\n".join([self.verdict, "", markdown_table(self.table())])


def leak(
    model: Model,
    images: Any,
    labels: Any = None,
    explanation: Method = "auto",
    *,
    eps: float = 0.03,
    queries: int = 1000,
    seed: int = 0,
    device: str | torch.device | None = None,
) -> Leak:
    """The dynamic genetic algorithm with the model's explanation and with none, on the same images and seeds."""
    return measure_leak(as_classifier(model, device), [Batch.of(images, labels)], explanation, eps, queries, seed)


def measure_leak(
    classifier: Classifier,
    batches: Iterable[Batch],
    explanation: Method,
    eps: float,
    queries: int,
    seed: int,
    advance: Callable[[int], None] = lambda count: None,
) -> Leak:
    job = Job.of(DGA(explanation=explanation), "linf", eps, queries=queries, seed=seed, others=ATTACKS.values())
    first = next(batches := iter(batches))
    guided, blind = (
        Worker(dataclasses.replace(job, attack=a), classifier, first) for a in (job.attack, DGA(explanation="none"))
    )
    with borrowed(classifier, seed):
        method = Explainer(explanation).resolved(guided.evaluator)
    if classifier.opaque and not guided.evaluator.info.explains:
        raise InputError("The model hands out no explanation; a function returns it after its scores.")
    parts = []
    for batch in guided.blocks(itertools.chain([first], batches)):
        results = guided.process(batch), blind.process(batch)
        attacked = results[0].has(Status.BROKEN, Status.SURVIVED) & results[1].has(Status.BROKEN, Status.SURVIVED)
        costs = []
        for side in results:
            pixels = L0.size(side.adversarial - batch.images).where(side.success, batch.images[0, 0].numel())
            costs.append(torch.stack([side.success, side.queries.where(side.success, queries), pixels]))
        parts.append(torch.stack(costs, 1)[..., attacked].cpu())
        advance(len(batch))
    table = torch.cat(parts, 2)
    if table.shape[2] == 0:
        raise InputError("The model gets none of these images right, so there is nothing to attack.")
    return Leak(method, eps, queries, table.shape[2], *(Gap.of(*pair) for pair in table))
