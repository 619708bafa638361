"""Carrying out `feint explain`."""

import dataclasses
from collections import Counter

from feint.cli import loading, options
from feint.cli.ending import conclude
from feint.cli.request import Request
from feint.core.norms import LINF
from feint.core.threat import Threat
from feint.errors import InputError
from feint.explaining.batch import Lens, blank_findings
from feint.explaining.leak import measure_leak
from feint.explaining.methods import Explainer
from feint.explaining.scoring import Scorecard, explainers_for
from feint.lipschitz.counterfactuals import transport
from feint.runs.maps import Atlas
from feint.runs.progress import counting
from feint.runs.schema import Finding, StoredExplanation


def run_explain(
    request: Request, names: list[str], settings: Explainer, card: Scorecard | None, leaks: bool, counterfactual: bool
) -> None:
    if leaks and settings.layer is not None:
        raise InputError("--leak measures the layer that feint chooses; leave out --layer.")
    eps = options.number(request.eps or "", "--eps")
    Threat(LINF, eps, request.queries)
    sets = loading.data_sets(request, [request.model])
    data, described = sets[request.model], {name: str(value) for name, value in vars(settings).items()}
    described |= {"score": repr(card), "leak": str(leaks), "counterfactual": str(counterfactual)}
    recipe = loading.recipe(request, sets, norm=LINF.name, eps=(eps,), attack=",".join(names), settings=described)
    folder = loading.free_folder(request, recipe)

    lens, watch, blank = Lens(data.classifier, request.seed), data.watch(request.allow_chance), Counter[str]()
    with Atlas(folder, recipe, data) as atlas, counting("explain", len(data)) as advance:
        for batch in data.readable(atlas.unjudged):
            with lens.on(dataclasses.replace(batch, labels=batch.targets)) as question:
                explainers = explainers_for(question, None if names == ["all"] else names, settings, card is not None)
                maps = {name: question.maps(explainer) for name, explainer in explainers.items()}
                watch.see(question.evaluator, answers := question.answers.cpu(), batch.labels)
                blank += question.blank(maps)
                if card is not None:
                    card.add(question, maps, explainers)
                atlas.add(batch, question.classes.cpu().masked_fill(answers < 0, -1), maps)
            if counterfactual:
                with lens.on(dataclasses.replace(batch, labels=None)) as question:
                    atlas.add_counterfactuals(batch, transport(question, batch.targets))
            advance(len(batch))
        atlas.finish()

    leak = None
    if leaks:
        with counting("leak", len(data)) as advance:
            method = "auto" if names == ["all"] else next(iter(explainers.values())).method
            leak = measure_leak(
                data.classifier, data.batches(), method, eps, request.queries or 0, request.seed, advance
            )
    stored = StoredExplanation(
        recipe=recipe,
        images=len(data),
        methods=list(maps),
        gallery=atlas.gallery,
        unjudged=atlas.unjudged,
        warnings=[Finding(**vars(finding)) for finding in blank_findings(blank)],
        ranking=card.ranking if card else [],
        leak=leak,
        counterfactuals=atlas.counterfactuals,
        **loading.origin(request, data.classifier),
    )
    conclude(folder, stored)
