"""The attacks by name."""

import dataclasses
from typing import Any, get_type_hints

from feint.attacks.gradient.apgd import APGD
from feint.attacks.gradient.bim import BIM
from feint.attacks.gradient.fgsm import FGSM
from feint.attacks.gradient.pgd import PGD
from feint.attacks.minimal.deepfool import DeepFool
from feint.attacks.score.square import Square
from feint.core.attack import Attack
from feint.errors import InputError

ATTACKS: dict[str, type[Attack]] = {attack.name: attack for attack in (FGSM, BIM, PGD, APGD, DeepFool, Square)}


def get_attack(attack: str | Attack, settings: dict[str, str] | None = None) -> Attack:
    """The attack of that name, with `settings` given as text, as on a command line."""
    if isinstance(attack, Attack):
        return attack
    if not isinstance(attack, str) or attack.lower() not in ATTACKS:
        raise InputError(f"Unknown attack {attack!r}; choose from {', '.join(ATTACKS)}, or pass an Attack instance.")
    kind = ATTACKS[attack.lower()]
    types, names = get_type_hints(kind), [field.name for field in dataclasses.fields(kind)]
    values: dict[str, Any] = {}
    for option, text in (settings or {}).items():
        name = option.replace("-", "_")
        if name not in names:
            known = ", ".join("--" + name.replace("_", "-") for name in names)
            raise InputError(f"{kind.name} has no setting --{option}; it has {known}.")
        try:
            values[name] = types[name](text) if types[name] in (int, float) else text
        except ValueError:
            values[name] = text  # the attack says what it expects
    return kind(**values)
