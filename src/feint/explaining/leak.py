"""What an explanation gives away: the same attack with it and without it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from feint.core.result import Reported
from feint.core.text import markdown_table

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
class Leak(Reported):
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
        fewer = " and ".join(f"{1 - g.guided / g.blind:.0%} fewer {name}" for name, g in gaps.items() if g.high < 0)
        more = " and ".join(f"{g.guided / g.blind - 1:.0%} more {name}" for name, g in gaps.items() if g.low > 0)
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
        for name, form in (("broken", ".1%"), ("queries", ",.0f"), ("pixels", ",.0f")):
            gap = getattr(self, name)
            interval = f"{gap.low:+{form}} to {gap.high:+{form}}"
            rows.append([name, f"{gap.guided:{form}}", f"{gap.blind:{form}}", interval])
        return rows

    def __str__(self) -> str:
        return "\n".join([self.verdict, "", markdown_table(self.table())])
