import dataclasses
import inspect
from typing import Annotated, get_args, get_type_hints

import typer
from rich.console import Console
from rich.table import Table


def command(
    name: Annotated[
        str | None, typer.Argument(help="An attack, or a method such as universal:uan or train:pgd.")
    ] = None,
) -> None:
    """List the attacks and methods, or the settings of one."""
    from feint import training, universals
    from feint.attacks import ATTACKS
    from feint.core.settings import Settings, by_name

    methods: dict[str, type[Settings]] = {f"universal:{name}": kind for name, kind in universals.METHODS.items()}
    methods |= {f"train:{name}": kind for name, kind in training.METHODS.items()}
    console = Console(markup=False, highlight=False)
    if name is None:
        table = Table("attack", "norms", "needs", "seeks", "paper", box=None, pad_edge=False)
        for kind in ATTACKS.values():
            paper = (kind.__doc__ or "").splitlines()[0].rpartition("(")[2].rstrip(").")
            table.add_row(kind.name, " ".join(kind.norms), kind.needs, "smallest" if kind.minimises else "any", paper)
        console.print(table)
        console.print(f"\nEach takes --target. Methods: {', '.join(methods)}.")
        console.print("`feint list NAME` describes one and its settings.")
        return
    attack = methods[name]() if name in methods else by_name(name, {**ATTACKS, **methods}, "attack or method")
    console.print(inspect.getdoc(attack), end="\n\n")
    table = Table("setting", "default", "meaning", box=None)
    for field in dataclasses.fields(attack):
        choices = ", ".join(c for c in get_args(get_type_hints(type(attack))[field.name]) if isinstance(c, str))
        meaning = field.metadata["meaning"] + (f": {choices}" if choices else "")
        table.add_row("--" + field.name.replace("_", "-"), str(field.default), meaning)
    console.print(table)
