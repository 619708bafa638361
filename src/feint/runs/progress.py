"""The progress bar: live in a terminal or a notebook, and plain lines in a log."""

import sys
import time
from contextlib import ExitStack
from typing import Any

SECONDS_BEFORE_SHOWING, SECONDS_BETWEEN_FRAMES, SECONDS_BETWEEN_LINES = 1.0, 0.2, 10.0


class Progress(ExitStack):
    """It stays hidden, and imports nothing, for work that ends at once."""

    def __init__(self, name: str, total: float, shown: bool) -> None:
        super().__init__()
        self._name, self._total, self._done, self._position = name, total, 0.0, 0.0
        self._start = time.monotonic()
        self._due = self._start + SECONDS_BEFORE_SHOWING if shown else float("inf")
        self._bar: Any = None
        self._display: Any = None

    def advance(self, amount: float) -> None:
        self._done += amount
        self.ahead(0)

    def ahead(self, amount: float) -> None:
        """So much is done beyond the last `advance`."""
        self._position = max(self._position, self._done + amount)
        if (now := time.monotonic()) >= self._due:
            self._due = now + self._draw(now - self._start)

    def _draw(self, seconds: float) -> float:
        """Returns the time until the next drawing."""
        from rich import progress
        from rich.console import Console

        if self._bar is None:
            columns = (
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.TaskProgressColumn(),
            )
            self._bar = progress.Progress(*columns, console=Console(stderr=True), auto_refresh=False, transient=True)
            self._bar.add_task(self._name, total=self._total)
        bar, console = self._bar, self._bar.console
        bar.update(bar.task_ids[0], completed=self._position, description=f"{self._name}, {seconds:,.0f} s")
        if console.is_jupyter:  # Rich's live display would need ipywidgets
            from IPython import display

            table = bar.make_tasks_table(bar.tasks)
            if self._display is None:
                self._display = display.display(table, display_id=True)
                self.callback(self._display.update, display.HTML(""))
            self._display.update(table)
        elif console.is_terminal:
            bar.refresh() if bar.live.is_started else self.enter_context(bar)
        else:
            print(
                f"{self._name}: {self._position / self._total:.0%} after {seconds:,.0f} s", file=sys.stderr, flush=True
            )
            return min(SECONDS_BETWEEN_LINES, seconds)
        return SECONDS_BETWEEN_FRAMES
