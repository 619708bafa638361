"""The demo's pictures: the same images, as each demo model explains them."""

from pathlib import Path

from feint import demo
from feint.data.files import DataSet, open_source
from feint.explaining.batch import explain
from feint.lipschitz.counterfactuals import counterfactuals
from feint.models.loading import load_model
from feint.runs.pictures import add_strip, overlay
from feint.runs.schema import Strip

IMAGES, REACH = 6, 3


def explained_by_each(folder: Path, device: str) -> list[Strip]:
    models = {name: load_model(f"demo:{name}", device=device) for name in demo.MODELS}
    data = DataSet(open_source("demo:fashion"), first := next(iter(models.values())))
    batch = next(data.batches(data.indices[:IMAGES]))
    targets = counterfactuals(first, batch.images).targets  # its runner-up is a class that looks alike
    maps = {name: explain(model, batch.images, "saliency") for name, model in models.items()}
    paths = {name: counterfactuals(model, batch.images, targets) for name, model in models.items()}
    ends = {name: path.at(REACH * path.flip.nan_to_num(posinf=0)) for name, path in paths.items()}
    strips: list[Strip] = []
    assert batch.labels is not None
    for row, classes in enumerate(zip(batch.labels.tolist(), targets.tolist(), strict=True)):
        pictures = {"image": batch.images[row]}
        pictures |= {f"{name}: saliency": overlay(batch.images[row], maps[name][row]) for name in models}
        for name, path in paths.items():
            pictures[f"{name}: {'counterfactual' if path.flip[row].isfinite() else 'never flips'}"] = ends[name][row]
        caption = "{}: what would make it a {}?".format(*map(data.class_name, classes))
        add_strip(folder, strips, caption, pictures)
    return strips
