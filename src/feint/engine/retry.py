"""Calling a function that raises now and then, as a remote service does."""

import time
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from feint.errors import ModelError, ModelExit, first_line

Output = TypeVar("Output")
Again = Callable[[Tensor], Tensor]
"""Counts one more query for each of these rows, and says which of them are still within their budget."""

TRIES_TOGETHER, TRIES_ALONE = 2, 10
PAUSES = (0, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8)


def retried(call: Callable[[], Output], pauses: tuple[float, ...] = PAUSES[:6]) -> Output:
    """The call's value, tried once after each pause."""
    for pause in pauses:
        time.sleep(pause)
        try:
            return call()
        except ModelError:
            raise
        except Exception as error:
            failure = error
    raise ModelError(f"The model raised {type(failure).__name__}: {first_line(failure)}.") from failure


class Retry:
    """Repeats a failed call, then halves it to find the image at fault. Rows with no answer get NaN.

    After several failures in a row it waits until `known_good`, a call that once worked, works again. If it
    does not, the model is taken to be down, and is not called any more.
    """

    def __init__(self, known_good: Callable[[], object]) -> None:
        self._known_good = known_good
        self.failures, self.cause, self.down = 0, "", False
        self._streak = 0

    def ask(self, call: Callable[[Tensor], Tensor], x: Tensor, rows: slice, again: Again | None, width: int) -> Tensor:
        """`call(x[rows])`, which is a table of this width."""
        answers = x.new_full((len(x[rows]), width), torch.nan)
        in_chunk = None if again is None else lambda some: again(some + rows.start)
        self._fill(answers, call, x[rows], torch.arange(len(answers)), in_chunk, repeated=False)
        return answers

    def _fill(
        self,
        answers: Tensor,
        call: Callable[[Tensor], Tensor],
        x: Tensor,
        rows: Tensor,
        again: Again | None,
        repeated: bool,
    ) -> None:
        for _ in range(TRIES_ALONE if len(rows) == 1 else TRIES_TOGETHER):
            if repeated and again is not None and not self.down:
                rows = rows[again(rows)]
            if self.down or len(rows) == 0:
                return
            try:
                answers[rows] = call(x[rows]).to(answers)
            except ModelExit:
                raise
            except Exception as error:
                self._note(error)
                repeated = True
            else:
                self._streak = 0
                return
        for half in torch.tensor_split(rows, 2) if len(rows) > 1 else ():
            self._fill(answers, call, x, half, again, repeated=True)

    def _note(self, error: Exception) -> None:
        self.failures, self._streak = self.failures + 1, self._streak + 1
        self.cause = f"{type(error).__name__}: {first_line(error)[:200]}"
        if self._streak % 4 == 0:
            try:
                retried(self._known_good, PAUSES)
            except ModelExit:
                raise
            except ModelError:
                self.down = True
