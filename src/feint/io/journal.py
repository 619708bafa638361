"""The finished blocks of a search that is under way, each in a file of its own under progress/."""

import dataclasses
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from feint.comparing.bout import Part
from feint.core.checkpoint import Checkpoint
from feint.core.observations import Observations
from feint.core.result import Result, Stage, Status
from feint.engine.evaluator import Evaluator
from feint.engine.runner import Passes, logit_size
from feint.errors import InputError
from feint.runs import store as output
from feint.runs.schema import Recipe

FOLDER = "progress"


@dataclass(frozen=True)
class Entry:
    """A part without its pixels, but for the `examples`, by index, that the gallery may want."""

    part: Part
    examples: dict[int, Tensor]
    seconds: float


class Journal:
    """Of the run's `number`-th search. `evaluator` is that of the model which is attacked."""

    def __init__(self, folder: Path, recipe: Recipe, number: int, evaluator: Evaluator) -> None:
        self._folder, self._recipe, self._number, self._evaluator = folder, recipe, number, evaluator
        self.images = 0
        self.has_gap = False

    def earlier(self) -> Iterator[Entry]:
        while (stored := self._next_shelf().take()) is not None:
            groups, notes = stored
            self._require_same_model(groups["model"]["logits"], notes["rounding"])
            counts = {name: Passes(**notes["observed"][name]) for name in ("passes", "setup")}
            result = Result(
                **groups["result"],  # type: ignore[arg-type]
                **notes["lists"] | {"status": list(map(Status, notes["lists"]["status"]))},
                eps=tuple(self._recipe.eps),
                access=self._evaluator.access,
                stages=[Stage(**stage) for stage in notes["stages"]],
                observed=Observations(**notes["observed"] | counts),
            )
            self.images += len(result)
            examples = {int(index): pixels for index, pixels in groups["examples"].items()}
            yield Entry(Part(result=result, **groups["part"]), examples, notes["seconds"])

    def add(self, entry: Entry) -> None:
        """From where the model stopped answering nothing is kept, so that the next run tries those images again."""
        result = entry.part.result
        self.has_gap |= result.observed.down
        if self.has_gap:
            return
        fields = result.per_image()
        groups = {
            "part": {"indices": entry.part.indices, "crossings": entry.part.crossings},
            "result": {name: value for name, value in fields.items() if isinstance(value, Tensor)},
            "examples": {str(index): pixels for index, pixels in entry.examples.items()},
            "model": {"logits": self._evaluator.reference},
        }
        notes = {
            "lists": {name: value for name, value in fields.items() if isinstance(value, list)},
            "stages": result.stages,
            "observed": dataclasses.asdict(result.observed),
            "rounding": self._evaluator.rounding,
            "seconds": entry.seconds,
        }
        self._next_shelf().put(groups, notes)
        self.images += len(result)

    def _next_shelf(self) -> Checkpoint:
        return output.checkpoint(self._folder, self._recipe, f"{FOLDER}/{self._number}-{self.images}.safetensors")

    def _require_same_model(self, logits: Tensor, rounding: float) -> None:
        """The recipe cannot see into a service, or into code that the model's file imports."""
        if not answers_alike(self._evaluator, logits, rounding):
            raise InputError(
                f"{self._folder} holds a different run: the model no longer gives the scores that it gave then; "
                "choose another --out."
            )


def answers_alike(evaluator: Evaluator, logits: Tensor, rounding: float) -> bool:
    """Whether another evaluator's `reference` and `rounding` may come from the same model."""
    ours = evaluator.reference.cpu()
    tolerance = 10 * max(rounding, evaluator.rounding) * float(logit_size(ours).max())
    is_close = ours.shape == logits.shape and torch.allclose(ours, logits.to(ours), 0, tolerance, equal_nan=True)
    return is_close or evaluator.info.noisy


def discard_progress(folder: Path) -> None:
    shutil.rmtree(folder / FOLDER, ignore_errors=True)
