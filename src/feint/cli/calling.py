"""From a command's arguments to a call of the library, and from its result to the exit status."""

import shlex
from collections.abc import Callable, Mapping
from typing import Any

import typer

from feint.cli.memory import tune_memory
from feint.errors import InputError, ModelExit

FAILED, INCONCLUSIVE = 1, 4


def call(workflow: Callable[..., Any], arguments: Mapping[str, Any], **changes: Any) -> Any:
    """With the arguments that were given. Without --out, the library names the folder."""
    given = {**arguments, **arguments["context"].meta["shared"], **changes}
    given = {name: value for name, value in given.items() if value is not None and name != "inputs"}
    command_line = shlex.join(["feint", *given.pop("context").obj])
    try:
        return workflow(**{"out": True} | given, command_line=command_line, on_load=tune_memory)
    except SystemExit as stop:  # its status may be that of a gate which has passed
        raise ModelExit(f"The model's code called sys.exit({stop.code!r}).") from stop


def conclude(report: Any) -> None:
    """Under a launcher only the first process has a report."""
    from rich.console import Console

    from feint.report.render import print_summary

    if report is None:
        return
    print_summary(report.folder, Console(highlight=False))
    if report.outcome == "FAILED":
        raise typer.Exit(FAILED)
    if report.is_unjudged or (report.outcome == "INCONCLUSIVE" and report.fail_under is not None):
        raise typer.Exit(INCONCLUSIVE)


def with_settings(method: str | None, context: typer.Context, usual: str = "") -> str | None:
    """The options that the command does not know belong to the method: pgd and --steps 40 give pgd:steps=40."""
    if any(context.params[name].startswith("--") for name in ("model", "images")):
        raise InputError("Give MODEL and DATA before the method's own settings.")
    words = [part for word in context.args for part in (word.split("=", 1) if word.startswith("--") else [word])]
    names, values = words[::2], words[1::2]
    if len(names) != len(values) or not all(name.startswith("--") for name in names):
        raise InputError(f"{' '.join(words)!r} is not understood; a method's settings are written as --steps 40.")
    latest = dict(zip(names, values, strict=True))  # as with any other option that is repeated
    settings = [f"{name[2:]}={value}" for name, value in latest.items()]
    return ":".join([method or usual, *settings]) if settings else method


def models_and_data(inputs: list[str], name: str) -> dict[str, Any]:
    if len(inputs) < 2:
        raise InputError("Give at least one MODEL, and then DATA.")
    return {name: inputs[:-1], "images": inputs[-1]}
