"""The `feint` command. Exit status: 0 done, 1 gate failed, 2 bad input, 3 a fault, 4 inconclusive."""

import atexit
import errno
import gc
import sys
import traceback
import warnings
from typing import Annotated

import typer

import feint
from feint.cli.commands import app
from feint.errors import InputError

INTERRUPTED, RESUMABLE = 130, ("audit", "attack", "compare", "universal", "train")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"feint {feint.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def run() -> None:
    """The entry point. Importing torch makes a million objects that the collector would walk again and again."""
    gc.set_threshold(200_000, 20)
    atexit.register(gc.freeze)
    warnings.formatwarning = lambda message, *_: f"Warning: {message}\n"
    main(sys.argv[1:])


def main(arguments: list[str]) -> None:
    try:
        app(arguments, prog_name="feint", obj=arguments)
    except SystemExit as stop:
        if stop.code == INTERRUPTED and arguments[0] in RESUMABLE:
            print("Stopped. The same command goes on from here.", file=sys.stderr)
        raise
    except (InputError, OSError) as error:
        print("Error:", "".join(c if c.isprintable() else "?" for c in str(error)), file=sys.stderr)
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) and arguments[0] in RESUMABLE:
            print("Make room on the disk; the same command then goes on from here.", file=sys.stderr)
        sys.exit(2)
    except Exception:  # Python's own status for this is 1, which a CI gate would read as a weak model
        traceback.print_exc()
        sys.exit(3)
