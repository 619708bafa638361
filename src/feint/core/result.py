"""What a search found, image by image."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import torch
from torch import Tensor

from feint.core.access import Access
from feint.core.findings import Finding
from feint.core.norms import within
from feint.core.observations import Observations
from feint.errors import InputError


class Reported:
    """A workflow's result. Its `report` is what `feint.load` would give; without `out` it is made on first use."""

    report: Any = None

    @property
    def conclusive(self) -> bool:
        return bool(self.report.conclusive)

    def plot(self) -> Any:
        """The main chart, as a Matplotlib figure."""
        if self.report is None:
            raise InputError("Only a workflow's whole result has a report, and after pickling only one with out=.")
        return self.report.plot()

    def _repr_html_(self) -> str | None:
        return None if self.report is None else self.report._repr_html_()


class Status(StrEnum):
    MISCLASSIFIED = "misclassified"  # the attack's goal held before any change
    BROKEN = "broken"
    SURVIVED = "survived"
    ERROR = "error"  # could not be judged; never counted as robust
    SKIPPED = "skipped"  # its target is its own label
    NO_START = "no-start"  # a label-only search found nowhere to begin; never counted as robust


UNJUDGED = Status.ERROR, Status.NO_START


@dataclass(frozen=True)
class Stage:
    """One part of a search: the images for which it found the example, and what it cost."""

    name: str
    broken: int
    passes: int
    seconds: float

    @classmethod
    def totals(cls, stages: Iterable["Stage"]) -> list["Stage"]:
        by_name: dict[str, Stage] = {}
        for new in stages:
            old = by_name.get(new.name, cls(new.name, 0, 0, 0.0))
            by_name[new.name] = cls(
                new.name, old.broken + new.broken, old.passes + new.passes, old.seconds + new.seconds
            )
        return list(by_name.values())


@dataclass(frozen=True, kw_only=True)
class Result(Reported):
    """Tensors and the lists `status`, `found_by` and `errors` have one entry per image."""

    adversarial: Tensor  # the input where nothing was found
    status: list[Status]
    distance: Tensor  # 0 where misclassified, inf where nothing was found
    radius: Tensor  # proven: there is no example this close; 0 where nothing is proven
    image_size: Tensor  # the norm of the image itself
    labels: Tensor
    clean_prediction: Tensor  # -1 where the model gave none
    prediction: Tensor  # on `adversarial`
    queries: Tensor  # forward passes of the search
    gradients: Tensor  # backward passes of the search
    checks: Tensor  # the clean and the final passes on the user's own model
    found_by: list[str]
    errors: list[str]  # why an image has the status `error` or `no-start`
    pixels: Tensor  # with grid=True: the examples as uint8
    grid_distance: Tensor  # the size of their perturbations; inf where no 8-bit example was found

    transferred: (
        Tensor  # per model of a comparison: 1 where the example fools it, 0 where not, -1 where it does not count
    )
    eps: tuple[float, ...] = ()
    access: Access = "gradients"  # the most that the attack could see
    stages: list[Stage] = dataclasses.field(default_factory=list)
    warnings: list[Finding] = dataclasses.field(default_factory=list)
    observed: Observations = dataclasses.field(default_factory=Observations)

    def __len__(self) -> int:
        return len(self.status)

    def __repr__(self) -> str:
        return (
            f"Result(images={len(self)}, clean_accuracy={self.clean_accuracy:.4g}, "
            f"robust_accuracy={self.robust_accuracy:.4g}, conclusive={self.conclusive}, "
            f"warnings={[finding.code for finding in self.warnings]})"
        )

    @property
    def conclusive(self) -> bool:
        """Whether the figures can be relied on. The warnings that are `inconclusive` say why not."""
        return not any(finding.inconclusive for finding in self.warnings)

    @property
    def forward_passes(self) -> int:
        """In all, with the few that size up the model."""
        return (self.observed.passes + self.observed.setup).forward

    @property
    def backward_passes(self) -> int:
        return (self.observed.passes + self.observed.setup).backward

    def has(self, *statuses: Status) -> Tensor:
        return torch.tensor([status in statuses for status in self.status], device=self.labels.device)

    @property
    def success(self) -> Tensor:
        """Where the model's answer on `adversarial` is the one that the attacker wants."""
        return self.has(Status.BROKEN, Status.MISCLASSIFIED)

    @property
    def success_rate(self) -> float:
        """The share broken, among the images that were not at the goal already."""
        attacked = int(self.has(Status.BROKEN, Status.SURVIVED, *UNJUDGED).sum())
        return int(self.has(Status.BROKEN).sum()) / attacked if attacked else math.nan

    @property
    def correct(self) -> Tensor:
        return self.clean_prediction == self.labels

    @property
    def clean_accuracy(self) -> float:
        return int(self.correct.sum()) / len(self)

    def standing(self, eps: float = math.inf) -> Tensor:
        """The images that are classified correctly and have no known example within eps."""
        fallen = self.has(Status.BROKEN) & within(self.distance, eps) & (eps > 0)
        return self.correct & ~fallen & ~(self.has(*UNJUDGED) & (eps > 0))

    def accuracy_at(self, eps: float) -> float:
        return int(self.standing(eps).sum()) / len(self)

    @property
    def robust_accuracy(self) -> float:
        """Accuracy under the worst case found per image, at the largest eps. An upper bound."""
        return self.accuracy_at(self.eps[-1] if self.eps else math.inf)

    def certified_at(self, eps: float) -> float:
        return int((self.radius > eps).sum()) / len(self)

    @property
    def certified_accuracy(self) -> float:
        """A proven lower bound on the accuracy at the largest eps."""
        return self.certified_at(self.eps[-1] if self.eps else math.inf)

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of `robust_accuracy` that comes from having only a sample of images."""
        return wilson_interval(self.robust_accuracy, len(self))

    @property
    def median_distance(self) -> float:
        """Over the images that were attacked; a survivor counts as infinitely far."""
        return median(self.distance[self.has(Status.BROKEN, Status.SURVIVED)])

    @property
    def rho_adv(self) -> float:
        """The mean of |r| / |x| over the broken images (Moosavi-Dezfooli et al., 2016)."""
        counted = self.has(Status.BROKEN) & (self.image_size > 0)
        return float((self.distance / self.image_size)[counted].mean())

    def without_images(self) -> "Result":
        blank = self.distance.new_empty(len(self), 0)
        return dataclasses.replace(self, adversarial=blank, pixels=blank)

    def per_image(self) -> dict[str, Any]:
        fields = dataclasses.fields(self)
        return {f.name: getattr(self, f.name) for f in fields if f.default is f.default_factory is dataclasses.MISSING}

    @classmethod
    def join(cls, parts: Sequence["Result"]) -> "Result":
        """Blocks of one job as one, without warnings."""
        joined: dict[str, Any] = {}
        for name, first in parts[0].per_image().items():
            values = [getattr(part, name) for part in parts]
            joined[name] = (
                torch.cat([value.to(values[-1].device) for value in values])
                if isinstance(first, Tensor)
                else list(itertools.chain(*values))
            )
        stages = Stage.totals(stage for part in parts for stage in part.stages)
        observed = sum((part.observed for part in parts[1:]), parts[0].observed)
        return dataclasses.replace(parts[0], **joined, stages=stages, observed=observed)


def median(values: Tensor) -> float:
    """The mean of the middle two for an even count, unlike torch's; NaN for none."""
    return statistics.median(values.tolist()) if len(values) else math.nan


def wilson_interval(share: float, count: int, confidence: float = 0.95) -> tuple[float, float]:
    z = statistics.NormalDist().inv_cdf((1 + confidence) / 2)
    centre = share + z * z / (2 * count)
    reach = z * math.sqrt(share * (1 - share) / count + z * z / (4 * count * count))
    low, high = ((centre + sign * reach) / (1 + z * z / count) for sign in (-1, 1))
    return (0.0 if share == 0 else low), (1.0 if share == 1 else high)
