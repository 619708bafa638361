"""What is to be done: an attack, its threats and its stop rule."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, get_args

import torch
from torch import Tensor

from feint.core.access import Access, least
from feint.core.classifier import Classifier
from feint.core.norms import L0, Norm, get_norm
from feint.core.numbers import numbers
from feint.core.threat import Threat
from feint.engine.evaluator import Evaluator
from feint.errors import InputError
from feint.search.attack import Attack
from feint.search.starting_points import StartingPoints
from feint.search.tracker import Stop


@dataclass(frozen=True)
class Job:
    """An attack under one threat, or under several of growing eps. Each attacks the survivors of the last.

    `others` are the attacks to suggest when this one needs more access than there is.
    """

    attack: Attack
    threats: tuple[Threat, ...]
    stop: Stop
    seed: int = 0
    grid: bool = False
    others: tuple[type[Attack], ...] = ()
    surrogates: tuple[Evaluator, ...] = ()
    starting_points: StartingPoints | None = None

    @classmethod
    def of(
        cls,
        attack: Attack,
        norm: str | Norm,
        eps: Any,
        *,
        queries: int | None = None,
        stop: Stop | None = None,
        seed: int = 0,
        grid: bool = False,
        others: Iterable[type[Attack]] = (),
    ) -> "Job":
        bounds: list[float | None] = [None] if eps is None else [*sorted(set(numbers(eps, "eps")))]
        stop = stop or ("smallest" if eps is None else "first")
        if stop not in get_args(Stop):
            raise InputError(f"stop must be one of {', '.join(get_args(Stop))}, not {stop!r}.")
        if eps is None and stop == "strongest":
            raise InputError("The strongest example needs a bound: give eps.")
        threats = tuple(Threat(get_norm(norm), bound, queries) for bound in bounds)
        return cls(attack, threats, stop, seed, grid, tuple(others))

    def evaluator(self, classifier: Classifier, sample: Tensor) -> Evaluator:
        """An evaluator for this job, on images like `sample`."""
        norm = self.threats[0].norm
        fine = min(filter(None, self.eps), default=0) < float(norm.size(torch.full_like(sample[:1], 1.99 / 255)))
        return Evaluator(classifier, sample, seed=self.seed, fine=fine and norm is not L0, access=self.attack.sees)

    def require(self, targeted: bool, access: Access = "gradients") -> None:
        """Refuse what the attack cannot do."""
        attack, norm = self.attack, self.threats[0].norm.name
        if least(attack.needs, access) != attack.needs and self.eps != (0,):
            fitting = [other for other in self.others if least(other.needs, access) == other.needs]
            names = [
                other.name if norm in other.norms else f"{other.name} ({', '.join(other.norms)})"
                for other in sorted(fitting, key=lambda other: norm not in other.norms)
            ]
            raise InputError(
                f"{attack.name} needs {attack.needs}, but this model gives only {access}. "
                f"Use the audit, or one of these: {', '.join(names)}."
            )
        for threat in self.threats:
            attack.require(threat, targeted, access)

    @property
    def eps(self) -> tuple[float, ...]:
        return tuple(threat.eps for threat in self.threats if threat.eps is not None)
