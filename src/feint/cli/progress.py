"""The progress bar."""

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
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn(), _Passes(worker)
    return Progress(*columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal)
