"""The progress bar."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, ProgressColumn, Task, TimeElapsedColumn
from rich.text import Text

from feint.core.worker import Worker


class _Passes(ProgressColumn):
    """Images finish a block at a time, so this is what moves in between."""

    def __init__(self, worker: Worker | None) -> None:
        super().__init__()
        self.worker = worker

    def render(self, task: Task) -> Text:
        evaluator = self.worker.evaluator if self.worker else None
        return Text(f"{evaluator.forward_passes + evaluator.backward_passes:,} passes" if evaluator else "")


def progress_bar(worker: Worker | None = None) -> Progress:
    return _bar(MofNCompleteColumn(), TimeElapsedColumn(), _Passes(worker))


@contextmanager
def advancing(name: str) -> Iterator[Callable[[float], None]]:
    """A bar, and the function that moves it on by a share of the whole."""
    with _bar(TimeElapsedColumn()) as progress:
        yield partial(progress.advance, progress.add_task(name, total=1))


def _bar(*extra: ProgressColumn) -> Progress:
    console, columns = Console(stderr=True), (*Progress.get_default_columns(), *extra)
    return Progress(*columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal)
