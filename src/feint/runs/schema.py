"""The format of result.json and run.json. docs/results.md describes it."""

import json
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from feint.core.access import Access
from feint.core.findings import Finding, Unjudged
from feint.core.result import UNJUDGED, Stage
from feint.data.limits import read_text
from feint.errors import InputError, first_line
from feint.explaining.leak import Leak
from feint.explaining.scoring import MethodScore
from feint.lipschitz.smoothing import Smoothing
from feint.runs.tables import Score, Transfer
from feint.training.state import Metrics
from feint.universals.evaluation import Verdict

FORMAT_VERSION = 1
Outcome = Literal["PASSED", "FAILED", "INCONCLUSIVE"]


class Recipe(BaseModel):
    """All that decides the outcome. Two runs with equal recipes are the same run."""

    command: Literal["audit", "attack", "compare", "explain", "universal", "train", "certify"]
    model: str
    model_sha256: str
    data: str
    data_sha256: str
    norm: str
    eps: list[float]  # empty when the aim is the smallest perturbation
    attack: str
    settings: dict[str, int | float | str]
    target: str | None
    queries: int | None
    limit: int | None
    seed: int
    precision: str
    save_images: bool
    feint_version: str
    access: Access = "gradients"  # as the model was given
    surrogates: list[str] = []
    surrogates_sha256: str = ""


class RunFile(BaseModel):
    """run.json: written first, to say whose folder this is."""

    format_version: int = FORMAT_VERSION
    recipe: Recipe


class Environment(BaseModel):
    command_line: str
    device: str
    search_precision: str
    torch_version: str
    input_shape: list[int]
    mean: list[float] | None
    std: list[float] | None


class CurvePoint(BaseModel):
    eps: float
    accuracy: float
    low: float
    high: float
    certified: float | None = None  # the proven lower bound


class ClassScore(BaseModel):
    label: int
    name: str
    images: int
    correct: int
    robust: int


class Exhibit(BaseModel):
    """Its pictures are gallery/INDEX-original.png, -perturbation.png and -adversarial.png.

    With an `explanation`, also -map-before.png and -map-after.png.
    """

    index: int
    name: str
    label: str
    prediction: str
    distance: float
    magnification: float
    found_by: str
    explanation: str = ""


class Strip(BaseModel):
    """A row of pictures: each is a caption and the name of a file in gallery/."""

    caption: str
    pictures: list[tuple[str, str]]


class Stored(RunFile):
    """What every result.json has. Releases before 0.4.0 did not say whether a result was `conclusive`."""

    images: int
    warnings: list[Finding] = []
    unjudged: list[Unjudged] = []
    conclusive: bool | None = None
    fail_under: float | None = None
    outcome: Outcome | None = None  # None if the result is conclusive and there was no gate

    @property
    def is_unjudged(self) -> bool:
        """Whether so many images could not be judged that the run counts as failed."""
        return any(finding.inconclusive and finding.code == "unjudged-images" for finding in self.warnings)

    def concluded(self, fail_under: float | None, accuracy: float = 0, unjudged: float = 0) -> Self:
        """With its outcome. A stronger search could only lower `accuracy`, so a gate may fail on any result."""
        conclusive = not any(finding.inconclusive for finding in self.warnings)
        outcome = None if conclusive else "INCONCLUSIVE"
        if fail_under is not None and (conclusive or accuracy + unjudged < fail_under):
            outcome = "FAILED" if accuracy < fail_under else "PASSED"
        return self.model_copy(update={"conclusive": conclusive, "fail_under": fail_under, "outcome": outcome})


class StoredResult(Stored):
    """Of `audit` and `attack`. `unjudged` has the first 100; images.csv has them all."""

    clean_accuracy: float
    robust_accuracy: float
    interval: tuple[float, float]
    success_rate: float | None
    median_distance: float | None  # these two only without eps
    rho_adv: float | None
    labelled: bool
    statuses: dict[str, int]
    saved_images: int | None
    curve: list[CurvePoint]
    classes: list[ClassScore]
    stages: list[Stage]
    gallery: list[Exhibit]
    forward_passes: int
    backward_passes: int
    seconds: float
    environment: Environment
    access: Access = "gradients"  # as the attack had it
    mean_queries: float | None = None  # over the broken images
    companions: list[str] = []  # folders inside this one, with audits of other models to show beside it
    strips: list[Strip] = []  # the same images, as each of those models explains them

    @property
    def not_judged(self) -> int:
        return sum(self.statuses.get(status, 0) for status in UNJUDGED)


class StoredWork(Stored):
    """What the results of the other commands have in common."""

    command_line: str
    device: str


class StoredComparison(StoredWork):
    scores: list[Score]
    transfers: list[Transfer]


class StoredExplanation(StoredWork):
    methods: list[str]
    gallery: list[Strip]
    ranking: list[MethodScore]
    leak: Leak | None
    counterfactuals: list[Strip] = []


class StoredUniversal(StoredWork):
    """`images` were judged on. The first verdict is the attacked model's."""

    fitted_on: int | None  # None for one that was applied from a file
    seconds: float | None
    per_image: bool
    target: int | None
    verdicts: list[Verdict]
    class_names: dict[int, str]
    gallery: list[Strip]


class Accuracies(BaseModel):
    clean_accuracy: float
    robust_accuracy: float
    interval: tuple[float, float]


class StoredTraining(StoredWork):
    """`images` were held out and audited."""

    trained_on: int
    before: Accuracies
    after: Accuracies
    history: list[Metrics]
    seconds: float


class StoredCertificate(StoredWork):
    """With `smoothing`, it is all about the smoothed model. `curve` has pairs of an l2 radius and an accuracy."""

    clean_accuracy: float
    certified_accuracy: float  # at the largest eps
    median_radius: float
    labelled: bool
    slope: float | None
    smoothing: Smoothing | None
    accuracies: list[tuple[float, float]]  # at each eps that was asked for
    curve: list[tuple[float, float]]


KINDS: dict[str, type[Stored]] = {
    "compare": StoredComparison,
    "explain": StoredExplanation,
    "universal": StoredUniversal,
    "train": StoredTraining,
    "certify": StoredCertificate,
}


def read_result(folder: Path) -> Stored:
    path = folder / "result.json"
    if not path.is_file():
        raise InputError(f"There is no result.json in {folder}.")
    try:
        content = json.loads(read_text(path))
        if (version := content["format_version"]) != FORMAT_VERSION:
            raise InputError(f"{path} has format version {version!r}; this feint reads up to {FORMAT_VERSION}.")
        return KINDS.get(content["recipe"]["command"], StoredResult).model_validate(content)
    except InputError:
        raise
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{path} is damaged: {'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not a feint result: {first_line(error)}.") from error
