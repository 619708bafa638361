"""What feint noticed about a model or a run, why it matters, and what was done about it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """`code` is stable, and docs/warnings.md explains each. One that is `inconclusive` lets no gate pass."""

    code: str
    cause: str
    remedy: str
    inconclusive: bool = False

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}"


@dataclass(frozen=True)
class Unjudged:
    """An image that could not be read, or for which the model gave no answer."""

    name: str
    cause: str
