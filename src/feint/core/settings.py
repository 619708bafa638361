"""Methods whose fields are their settings: validated, listed, and readable from text such as `pgd:steps=20`."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar, get_type_hints

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from feint.core.numbers import fraction
from feint.errors import InputError

EXPECTED = {"int": "a whole number", "float": "a number", "finite": "a finite number"}


def setting(default: Any, meaning: str, *, least: float = 0, most: float | None = None) -> Any:
    """A hyper-parameter with the line that `feint list` shows for it, and its range."""
    return dataclasses.field(default=default, metadata={"meaning": meaning, "ge": least, "le": most})


@dataclass(frozen=True, kw_only=True)
class Settings:
    name: ClassVar[str] = "custom"

    def __post_init__(self) -> None:
        kind: type = type(self)
        for field in dataclasses.fields(self):
            if (value := getattr(self, field.name)) is not field.default:
                try:
                    object.__setattr__(self, field.name, _validator(kind, field).validate_python(value))
                except ValidationError as error:
                    raise InputError(f"{self.name}: {field.name} must be {expected(error)}, not {value!r}.") from None

    def settings(self) -> dict[str, int | float | str]:
        """All that tells this one from another of its kind."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def spelling(self) -> str:
        """The name, with each setting that is not the default."""
        fields = [field for field in dataclasses.fields(self) if getattr(self, field.name) != field.default]
        return ":".join([self.name, *(f"{field.name}={getattr(self, field.name)}" for field in fields)])


@cache
def _validator(kind: type, field: dataclasses.Field) -> TypeAdapter:
    annotation, limits = get_type_hints(kind)[field.name], {key: field.metadata.get(key) for key in ("ge", "le")}
    if annotation is int:
        annotation = Annotated[int, Field(**limits)]  # type: ignore[arg-type]
    elif annotation in (float, float | None):
        number = Annotated[float, Field(**limits, allow_inf_nan=False), BeforeValidator(fraction)]
        annotation = number if annotation is float else number | None
    return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True))


def expected(error: ValidationError) -> str:
    """What pydantic wanted, to follow "must be"."""
    problem = error.errors()[0]
    limits = problem.get("ctx", {})
    if "ge" in limits or "le" in limits:
        return f"at least {limits['ge']:g}" if "ge" in limits else f"at most {limits['le']:.10g}"
    if "expected" in limits:
        return "one of " + limits["expected"].replace("'", "").replace(" or ", ", ")
    return EXPECTED.get(problem["type"].partition("_")[0], problem["msg"].removeprefix("Input should be "))


Kind = TypeVar("Kind", bound=Settings)


def by_name(chosen: Any, known: Mapping[str, type[Kind]], noun: str) -> Kind:
    """One of the `known` kinds, from its name and any settings, as in `pgd:steps=20,alpha=2/255`."""
    name, _, rest = chosen.strip().partition(":") if isinstance(chosen, str) else ("", "", "")
    if name.lower() not in known:
        raise InputError(f"Unknown {noun} {name or chosen!r}; choose from {', '.join(known)}.")
    kind, values = known[name.lower()], dict[str, Any]()
    names = [field.name for field in dataclasses.fields(kind)]
    for pair in re.split(r"[,:]\s*(?=[\w-]+\s*=)", rest) if rest else ():
        option, _, value = (part.strip() for part in pair.partition("="))
        if (key := option.replace("-", "_")) not in names:
            offered = ", ".join("--" + name.replace("_", "-") for name in names) or "none"
            raise InputError(f"{kind.name} has no setting {option!r}; it has {offered}.")
        if key in values:
            raise InputError(f"{kind.name}: {key} is given twice.")
        values[key] = value
    return kind(**values)


def spellings(text: str) -> list[str]:
    """`fgsm,pgd:steps=10,alpha=2/255,apgd` is three attacks."""
    return [part.strip() for part in re.split(r",(?!\s*[\w-]+\s*=)", text)]
