"""Methods whose fields are their settings: checked, listed, and readable from a command line."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeVar, get_args, get_origin, get_type_hints

from feint.errors import InputError


def setting(default: Any, meaning: str, *, least: float = 0, most: float = math.inf) -> Any:
    """A hyper-parameter with the line that `feint list` shows for it, and its range."""
    return dataclasses.field(default=default, metadata={"meaning": meaning, "least": least, "most": most})


@dataclass(frozen=True, kw_only=True)
class Settings:
    name: ClassVar[str] = "custom"

    def __post_init__(self) -> None:
        types = get_type_hints(type(self))
        for field in dataclasses.fields(self):
            value, kind = getattr(self, field.name), types[field.name]
            if kind == float | None and value is not None:
                kind = float
            problem = None
            if get_origin(kind) is Literal and value not in get_args(kind):
                problem = f"one of {', '.join(get_args(kind))}"
            elif kind in (int, float) and not isinstance(value, int | kind):
                problem = "a whole number" if kind is int else "a number"
            elif kind in (int, float) and not value >= field.metadata.get("least", value):
                problem = f"at least {field.metadata.get('least')}"
            elif kind in (int, float) and value > field.metadata.get("most", value):
                problem = f"at most {field.metadata.get('most')}"
            if problem:
                raise InputError(f"{self.name}: {field.name} must be {problem}, not {value!r}.")

    def settings(self) -> dict[str, int | float | str]:
        """All that tells this one from another of its kind."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


def _fraction(text: str) -> float:
    top, slash, bottom = text.partition("/")
    return float(top) / float(bottom if slash else 1)


_READERS: dict[object, Callable[[str], Any]] = {int: int, float: _fraction, float | None: _fraction}
Kind = TypeVar("Kind", bound=Settings)


def by_name(chosen: Any, known: Mapping[str, type[Kind]], noun: str, settings: Mapping[str, str] | None = None) -> Kind:
    """One of the `known` kinds, with `settings` given as text."""
    if not isinstance(chosen, str) or chosen.lower() not in known:
        raise InputError(f"Unknown {noun} {chosen!r}; choose from {', '.join(known)}.")
    kind = known[chosen.lower()]
    types, names = get_type_hints(kind), [field.name for field in dataclasses.fields(kind)]
    values: dict[str, Any] = {}
    for option, text in (settings or {}).items():
        name = option.replace("-", "_")
        if name not in names:
            offered = ", ".join("--" + name.replace("_", "-") for name in names) or "none"
            raise InputError(f"{kind.name} has no setting --{option}; it has {offered}.")
        try:
            values[name] = _READERS.get(types[name], str)(text)
        except (ValueError, ZeroDivisionError):
            values[name] = text  # the kind says what it expects
    return kind(**values)
