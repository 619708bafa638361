"""The options that the commands have in common."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Request:
    command: str
    arguments: list[str]
    model: str
    data: str
    norm: str = "linf"
    eps: str | None = None
    target: str | None = None
    queries: int | None = None
    access: Any = "gradients"
    surrogate: list[str] | None = None
    holdout: str = "20%"
    test: str | None = None
    out: Path | None = None
    fail_under: str | None = None
    save_images: bool = False
    limit: int | None = None
    seed: int = 0
    root: Path | None = None
    weights: Path | None = None
    mean: str | None = None
    std: str | None = None
    size: str | None = None
    classes: Path | None = None
    device: str = "auto"
    precision: Any = "auto"
    batch_size: int | None = None
    workers: int | None = None
    ray_address: str | None = None
    allow_chance: bool = False

    @classmethod
    def of(cls, command: str, parameters: dict[str, Any]) -> "Request":
        """From a command's own parameters, by name."""
        shared = {name: value for name, value in parameters.items() if name in cls.__dataclass_fields__}
        return cls(command=command, arguments=parameters["context"].obj, **shared)
