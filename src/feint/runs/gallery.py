"""The examples that the report of an audit or an attack shows."""

from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from feint.comparing.bout import Part
from feint.core.batch import Batch
from feint.core.result import Result, Status
from feint.core.rows import where_true
from feint.data.files import DataSet
from feint.errors import InputError
from feint.explaining.batch import Lens
from feint.explaining.methods import Explainer
from feint.runs.pictures import magnified, overlay, save_picture
from feint.runs.schema import Exhibit

EXHIBITS = 12


class Gallery:
    """The first example of each class, as sorted data would fill it with one; then the first others."""

    def __init__(self) -> None:
        self._examples: dict[int, Tensor] = {}
        self._first_of_class: dict[int, int] = {}

    def wanted(self, part: Part) -> dict[int, Tensor]:
        """The examples of the next part that may be shown, by index."""
        result, classes, found = part.result, set(self._first_of_class), dict[int, Tensor]()
        for row in where_true(result.has(Status.BROKEN)).tolist():
            is_first = len(classes) < EXHIBITS and int(result.labels[row]) not in classes
            if is_first or len(self._examples) + len(found) < EXHIBITS:
                classes.add(int(result.labels[row]))
                found[int(part.indices[row])] = result.adversarial[row].clone()
        return found

    def keep(self, part: Part, examples: dict[int, Tensor]) -> None:
        labels = dict(zip(part.indices.tolist(), part.result.labels.tolist(), strict=True))
        for index in sorted(examples):
            self._examples[index] = examples[index]
            self._first_of_class.setdefault(labels[index], index)

    def draw(self, folder: Path, data: DataSet, result: Result, lens: Lens | None) -> list[Exhibit]:
        indices = sorted([*dict.fromkeys([*self._first_of_class.values(), *self._examples])][:EXHIBITS])
        if not indices:
            return []
        images, examples = data.pixels(indices), torch.stack([self._examples[index] for index in indices])
        both = Batch(torch.cat([images, examples]), torch.tensor(2 * indices))
        method, overlays = _explained(lens, both) if lens is not None else ("", [])
        exhibits = []
        for place, index in enumerate(indices):
            perturbation, magnification = magnified(examples[place] - images[place])
            pictures = {"original": images[place], "perturbation": perturbation, "adversarial": examples[place]}
            pictures |= dict(zip(("map-before", "map-after"), overlays[place :: len(indices)], strict=False))
            for kind, pixels in pictures.items():
                save_picture(pixels, folder / "gallery" / f"{index}-{kind}.png")
            row = data.indices.index(index)
            exhibits.append(
                Exhibit(
                    index=index,
                    name=data.name(index),
                    label=data.class_name(int(result.labels[row])),
                    prediction=data.class_name(int(result.prediction[row])),
                    distance=float(result.distance[row]),
                    magnification=magnification,
                    found_by=result.found_by[row],
                    explanation=method,
                )
            )
        return exhibits


def _explained(lens: Lens, batch: Batch) -> tuple[str, list[Tensor]]:
    """Maps for the predicted classes; none if the model cannot be explained, which must not cost the audit."""
    with suppress(InputError, RuntimeError), lens.on(batch) as question:
        method = Explainer().resolved(question.evaluator)
        return method, list(map(overlay, batch.images, question.maps(Explainer(method))))
    return "", []
