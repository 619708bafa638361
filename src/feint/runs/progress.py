"""The progress bar."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, ProgressColumn, Task, TimeElapsedColumn
from rich.text import Text

from feint.engine.evaluator import Evaluator


class _Passes(ProgressColumn):
    """Images finish a block at a time, so this is what moves in between."""

    def __init__(self, evaluator: Evaluator | None) -> None:
        super().__init__()
        self.evaluator = evaluator

    def render(self, task: Task) -> Text:
        return Text(f"{self.evaluator.passes.total:,} passes" if self.evaluator else "")


@contextmanager
def advancing(name: str, total: int = 1, *extra: ProgressColumn) -> Iterator[Callable[[float], None]]:
    """A bar, and the function that moves it on."""
    console, columns = Console(stderr=True), (*Progress.get_default_columns(), TimeElapsedColumn(), *extra)
    with Progress(
        *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
    ) as bar:
        yield partial(bar.advance, bar.add_task(name, total=total))


def counting(
    name: str, images: int, evaluator: Evaluator | None = None
) -> AbstractContextManager[Callable[[float], None]]:
    return advancing(name, images, MofNCompleteColumn(), _Passes(evaluator))
