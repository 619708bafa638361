"""Numbers as people write them: 8/255, 40%, or several with commas."""

import re
from contextlib import suppress
from typing import Any

import torch

from feint.errors import InputError


def fraction(value: Any) -> Any:
    """The number that a text such as 8/255 or 40% stands for. Anything else is handed back."""
    if isinstance(value, str):
        top, slash, bottom = re.sub(r"%$", "/100", value.strip()).partition("/")
        with suppress(ValueError, ZeroDivisionError):
            return float(top) / float(bottom if slash else 1)
    return value


def numbers(value: Any, name: str) -> list[float]:
    if isinstance(value, str) and name == "eps" and re.fullmatch(r"0,0\d+", value.strip()):
        raise InputError(
            f"eps {value} reads as two bounds; write a decimal with a point, as {value.replace(',', '.')}."
        )
    parts = value.strip("[]() ").split(",") if isinstance(value, str) else value
    with suppress(TypeError, ValueError, RuntimeError):
        parts = list(map(fraction, parts)) if isinstance(parts, list | tuple) else parts
        if found := torch.as_tensor(parts, dtype=torch.float64, device="cpu").flatten().tolist():
            return found
    raise InputError(f"{name} must be a number or a list of numbers, such as 0.5 or 2/255,8/255, not {value!r}.")


def number(value: Any, name: str) -> float:
    if len(found := numbers(value, name)) > 1:
        raise InputError(f"{name} takes one number here, not {value!r}.")
    return found[0]


def share(value: Any, name: str) -> float:
    if not isinstance(found := fraction(value), int | float) or not 0 <= found <= 1:
        raise InputError(f"{name} takes a share from 0 to 1, or a percentage such as 40%, not {value!r}.")
    return float(found)
