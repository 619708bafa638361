"""The demo's pictures: the same images, as each demo model explains them."""

from pathlib import Path

from feint import demo
from feint.explaining.lens import explain
from feint.io.datasets import DataSet, open_source
from feint.io.models import load_model
from feint.io.pictures import add_strip, overlay
from feint.io.stored import Strip
from feint.lipschitz.counterfactuals import counterfactuals

IMAGES, REACH = 6, 3


def explained_by_each(folder: Path, device: str) -> list[Strip]:
    models = {name: load_model(f"demo:{name}", device=device) for name in demo.MODELS}
    data = DataSet(open_source("demo:fashion"), last := list(models.values())[-1])
    batch = next(data.batches(data.indices[:IMAGES]))
    targets = counterfactuals(last, batch.images).targets
    columns = {"image": list(batch.images)}
    for name, model in models.items():
        columns[f"{name}: saliency"] = list(map(overlay, batch.images, explain(model, batch.images, "saliency")))
    for name, model in models.items():
        found = counterfactuals(model, batch.images, targets)
        columns[f"{name}: counterfactual"] = list(found.at(REACH * found.flip.nan_to_num(posinf=0)))
    strips: list[Strip] = []
    assert batch.labels is not None
    for row, classes in enumerate(zip(batch.labels.tolist(), targets.tolist(), strict=True)):
        caption = "{}: what would make it a {}?".format(*map(data.class_name, classes))
        add_strip(folder, strips, caption, {name: pictures[row] for name, pictures in columns.items()})
    return strips
