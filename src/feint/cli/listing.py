import dataclasses
import inspect
from typing import Annotated, get_args, get_type_hints

import typer
from rich.console import Console
from rich.table import Table


def command(name: Annotated[str | None, typer.Argument(help="An attack, to see its settings.")] = None) -> None:
    """List the attacks, or the settings of one."""
    from feint.attacks import ATTACKS, get_attack

    console = Console(markup=False, highlight=False)
    if name is None:
        table = Table("attack", "norms", "needs", "seeks", "targets", "method", box=None)
        for kind in ATTACKS.values():
            aim, summary = "smallest" if kind.minimises else "within eps", (kind.__doc__ or "").splitlines()[0]
            table.add_row(kind.name, " ".join(kind.norms), kind.needs, aim, "yes" if kind.can_target else "no", summary)
        console.print(table)
        return
    attack = get_attack(name)
    console.print(inspect.getdoc(attack), end="\n\n")
    table = Table("setting", "default", "meaning", box=None)
    for field in dataclasses.fields(attack):
        choices = ", ".join(get_args(get_type_hints(type(attack))[field.name]))
        meaning = field.metadata["meaning"] + (f": {choices}" if choices else "")
        table.add_row("--" + field.name.replace("_", "-"), str(field.default), meaning)
    console.print(table)
