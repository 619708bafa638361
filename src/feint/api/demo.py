"""`feint demo`: three audits in one report, with the same images as each model explains them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from feint.api.explain import counterfactuals, explain
from feint.api.results import Report
from feint.api.search import audit
from feint.core.files import write_whole
from feint.demo import MODELS
from feint.models.loading import load_model
from feint.report.render import write_report
from feint.runs.config import Config
from feint.runs.pictures import overlay, save_strips

EPS, IMAGES, PAST_THE_FLIP = "0,2/255,4/255,6/255,8/255", 6, 3


def demo(out: Path | bool, overwrite: bool = False, device: str = "auto", **options: Any) -> Report:
    def run(name: str, out: Path | bool, overwrite: bool) -> Report:
        model = f"demo:{name}"
        options["command_line"] = f"feint audit {model} demo:fashion --norm linf --eps {EPS}"
        return audit(model, "demo:fashion", eps=EPS, out=out, overwrite=overwrite, device=device, **options).report

    first, *others = MODELS
    report = run(first, out, overwrite)
    companions = [run(name, report.folder / f"demo-{name}", True).folder.name for name in others]
    additions = {"companions": companions, "strips": save_strips(report.folder, _explained_by_each(device))}
    write_whole(report.folder / "result.json", report.stored.model_copy(update=additions).model_dump_json(indent=2))
    write_report(report.folder)
    return Report(report.folder)


def _explained_by_each(device: str) -> Iterator[tuple[str, dict[str, Tensor]]]:
    models, config = {name: load_model(f"demo:{name}", device=device) for name in MODELS}, Config()
    data = config.data_set(config.source("demo:fashion"), first := next(iter(models.values())))
    batch = next(data.batches(data.indices[:IMAGES]))
    targets = counterfactuals(first, batch.images).targets  # its runner-up is a class that looks alike
    maps = {name: explain(model, batch.images, "saliency") for name, model in models.items()}
    paths = {name: counterfactuals(model, batch.images, targets) for name, model in models.items()}
    ends = {name: path.at(PAST_THE_FLIP * path.flip.nan_to_num(posinf=0)) for name, path in paths.items()}
    assert batch.labels is not None
    for row, classes in enumerate(zip(batch.labels.tolist(), targets.tolist(), strict=True)):
        pictures = {"image": batch.images[row]}
        pictures |= {f"{name}: saliency": overlay(batch.images[row], maps[name][row]) for name in models}
        for name, path in paths.items():
            pictures[f"{name}: {'counterfactual' if path.flip[row].isfinite() else 'never flips'}"] = ends[name][row]
        caption = "{}: what would make it a {}?".format(*map(data.class_name, classes))
        yield caption, pictures
