"""One block of images, from the clean pass through each search to the final check."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from feint.core import random
from feint.core.batch import Batch, block_size, to_levels
from feint.core.classifier import Classifier
from feint.core.goal import Goal, is_valid, logit_range
from feint.core.modules import moved
from feint.core.result import Result, Stage, Status
from feint.core.rows import choose, where_true
from feint.core.threat import Threat
from feint.engine.accuracy import AccuracyCheck
from feint.engine.evaluator import Evaluator
from feint.search.diagnosis import NO_ANSWER, NO_GRADIENT, NO_START, NOT_A_NUMBER, UNMOVED, diagnosed
from feint.search.job import Job
from feint.search.refinement import finish_on_grid, snapped, tighten
from feint.search.run import Run
from feint.search.tracker import Tracker

PROOF_TEST_STRIDE = 8  # of the images that are proven safe, one in so many is attacked all the same
STATUSES = Status.NO_START, Status.ERROR, Status.SKIPPED, Status.MISCLASSIFIED, Status.BROKEN, Status.SURVIVED


def search_block(
    job: Job,
    evaluator: Evaluator,
    batch: Batch,
    check: AccuracyCheck | None = None,
    progress: Callable[[float], None] | None = None,
) -> Result:
    """This block's result alone, without warnings. It depends on no other block."""
    passes, failures = replace(evaluator.passes), evaluator.failures
    threats, norm = [threat for threat in job.threats if threat.eps != 0], job.threats[0].norm
    with evaluator.active(batch.noise_seed(job.seed)):
        tracker, labels, errors = _clean_pass(job, evaluator, batch)
        tracker.progress, images, logits, goal = progress, tracker.images, tracker.clean_logits, tracker.goal
        clean_prediction = tracker.prediction.clone()
        if check is not None:
            check(clean_prediction, batch.labels)
        failed = _mask(errors, labels)
        skipped = (goal.classes == labels) & goal.targeted
        at_goal = goal.reached(logits) & ~skipped & ~failed
        is_pending = ~(at_goal | skipped | failed)

        proven = job.attack.proven(evaluator, images, labels, threats[0]) if threats else None
        tracker.checks += proven is not None
        radius = images.new_zeros(len(images)) if proven is None else proven.where(is_pending, 0).to(images.dtype)
        tests_proof = (batch.identities % PROOF_TEST_STRIDE == 0).to(images.device)
        pixels = to_levels(images) if job.grid else images.new_empty(len(images), 0)
        grid_distance, is_safe = torch.full_like(radius, torch.inf), ~is_pending

        for threat in threats:  # each attacks the survivors of the last
            is_safe = radius > (torch.inf if threat.eps is None else threat.eps)
            is_spared = is_safe & ~(tests_proof & (threat is threats[-1]))
            _search(job, tracker, where_true(is_pending & ~tracker.checked.held & ~is_spared), threat)
            # An example with no 8-bit neighbour within its own eps may have one within a larger.
            if job.grid and len(rows := where_true(tracker.checked.held & grid_distance.isinf())) > 0:
                pixels[rows], grid_distance[rows] = _on_grid(job, tracker, rows, threat)

        broken, adversarial = tracker.checked.held, images
        has_no_start = no_gradient = cut_short = torch.zeros_like(broken)
        if threats:  # a larger eps may move what a smaller one could not, so only the last search counts
            has_no_start, no_gradient, cut_short = _failures(job, tracker, errors)
            if job.stop == "strongest":
                adversarial = choose(tracker.likely.held, tracker.likely.points, images)
        adversarial = choose(broken, tracker.checked.points, adversarial)
        distance = norm.size(adversarial - images).where(broken, torch.inf).masked_fill(at_goal, 0)
        if (false := distance < radius).any():
            raise RuntimeError(
                f"A fault in feint: an image with the radius {float(radius[false][0]):.4g} has an example at "
                f"{float(distance[false][0]):.4g}. Trust no certificate of this model, and please report it."
            )

    flags = torch.stack([has_no_start, _mask(errors, labels), skipped, at_goal, broken, torch.ones_like(broken)])
    found_by = [tracker.stages[stage] for stage in (tracker.checked.stage * broken).tolist()]
    finds, valid = Counter(found_by), is_valid(logits)
    tensors = {
        "adversarial": adversarial,
        "distance": distance,
        "radius": radius,
        "image_size": norm.size(images),
        "labels": labels,
        "clean_prediction": clean_prediction,
        "prediction": tracker.prediction.where(broken, clean_prediction),
        "queries": tracker.queries.long(),
        "gradients": tracker.gradients.long(),
        "checks": tracker.checks.long(),
        "pixels": pixels,
        "grid_distance": grid_distance,
        "transferred": labels.new_empty(len(labels), 0),
    }
    return Result(
        **{name: values.to(batch.images.device) for name, values in tensors.items()},  # type: ignore[arg-type]
        status=[STATUSES[first] for first in flags.byte().argmax(0).tolist()],
        found_by=found_by,
        errors=errors,
        eps=job.eps,
        access=evaluator.access,
        stages=[Stage(name, finds[name], *cost) for name, cost in tracker.stage_costs.items()],
        observed=replace(
            evaluator.observations(),
            labelled=batch.labels is not None,
            spread=float(logit_range(logits)[valid].sum()),
            answered=int(valid.sum()),
            blind=int(no_gradient.sum()),
            cut_short=int((cut_short & ~is_safe).sum()),
            failures=evaluator.failures - failures,
            passes=evaluator.passes - passes,
        ),
    )


def _clean_pass(job: Job, evaluator: Evaluator, batch: Batch) -> tuple[Tracker, Tensor, list[str]]:
    """The tracker, the labels, and for each image why it cannot be judged, if so."""
    images, highest = moved(batch.images, evaluator.device), 0
    for noun, classes in (("label", batch.labels), ("target", batch.targets)):
        if classes is not None:
            evaluator.require_class(int(classes.max()), noun)
            highest = max(highest, int(classes.max()))
    keys = batch.keys(job.seed, images.device)
    checks = torch.full_like(keys, evaluator.votes)

    def again(rows: Tensor) -> Tensor:
        checks[rows] += 1
        return torch.ones_like(rows, dtype=torch.bool)

    logits, errors = evaluator.clean(images, highest, again), list(batch.errors or [""] * len(images))
    prediction = evaluator.prediction(logits).masked_fill(_mask(errors, keys), -1)
    _fail(errors, ~is_valid(logits), _no_answer(evaluator))
    _fail(errors, is_valid(logits) & evaluator.info.constant, UNMOVED)
    labels = prediction.clamp_min(0) if batch.labels is None else batch.labels.to(images.device)
    goal = Goal.of(logits, labels, None if batch.targets is None else batch.targets.to(images.device))
    tracker = Tracker(evaluator, images, logits, goal, keys)
    tracker.prediction, tracker.checks = prediction, checks.int()
    tracker.surrogates, tracker.starting_points = job.surrogates, job.starting_points
    tracker.starts = None if batch.starts is None else batch.starts.to(images)
    return tracker, labels, errors


def _search(job: Job, tracker: Tracker, rows: Tensor, threat: Threat) -> None:
    if job.grid and threat.queries and job.stop == "smallest":  # it would leave none for rounding
        threat = replace(threat, queries=threat.queries - min(60, threat.queries // 4))
    tracker.begin(rows, threat, job.stop)
    if len(rows) == 0:
        return
    run = Run.start(tracker)
    with run.stage(job.attack.name):
        (job.attack.search if run.bounded else job.attack.search_smallest)(run.branch())
        if job.stop == "smallest":  # each image's closest candidate moves onto the boundary of the user's own model
            is_closer, finders = tracker.doubtful.merit > tracker.checked.merit, tracker.doubtful.stage.clone()
            tighten(run.branch(is_closer[rows]), tracker.doubtful.points[is_closer])
            settled = is_closer & tracker.checked.held & (tracker.checked.stage == tracker.stage)
            tracker.checked.stage[settled] = finders[settled]
            tracker.doubtful.merit[settled] = -torch.inf
        tracker.close()


def _on_grid(job: Job, found: Tracker, rows: Tensor, threat: Threat) -> tuple[Tensor, Tensor]:
    """8-bit versions of these rows' examples, and their distances, which are inf where there is none."""
    evaluator, images, spent = found.evaluator, snapped(found.images[rows]), found.forward[rows]
    tracker = Tracker(evaluator, images, found.clean_logits[rows], found.goal[rows], random.derive(found.keys[rows], 1))
    tracker.begin(torch.arange(len(rows), device=rows.device), threat, "first")
    tracker.forward += spent
    examples = images + (found.checked.points[rows] - found.images[rows])
    gradients = evaluator.has_differentiated and job.attack.needs != "scores"
    finish_on_grid(Run.start(tracker).branch(precise=threat.eps is None), examples, gradients=gradients)
    tracker.close()
    found.checks[rows] += tracker.queries - spent + tracker.checks
    points = choose(holds := tracker.checked.held & tracker.firm, tracker.checked.points, images)
    return to_levels(points), threat.norm.size(points - images).where(holds, torch.inf)


def _failures(job: Job, tracker: Tracker, errors: list[str]) -> tuple[Tensor, Tensor, Tensor]:
    """Adds to `errors`. Returns where the search had no start, had no gradient, and ran out of queries."""
    evaluator, threat, survived = tracker.evaluator, tracker.threat, tracker.searched & ~tracker.checked.held
    no_gradient = (tracker.backward > 0) & ~tracker.has_gradient
    _fail(errors, survived & tracker.faulty, _no_answer(evaluator))
    _fail(errors, survived & no_gradient & (job.attack.needs == "gradients"), NO_GRADIENT)
    _fail(errors, survived & tracker.has_no_start, NO_START)
    is_flat = (tracker.highest_margin == tracker.lowest_margin) & (tracker.forward > 1) & ~tracker.moved
    _fail(errors, survived & is_flat, UNMOVED)
    is_spent = tracker.forward > (threat.queries or torch.inf) - evaluator.eot_samples
    cut_short = is_spent & (tracker.searched if threat.eps is None else survived)
    return survived & tracker.has_no_start & ~tracker.faulty, no_gradient & job.attack.adapts, cut_short


def _no_answer(evaluator: Evaluator) -> str:
    return NO_ANSWER if evaluator.failures else NOT_A_NUMBER


def _fail(errors: list[str], mask: Tensor, cause: str) -> None:
    """An image keeps its first cause."""
    for row in where_true(mask).tolist():
        errors[row] = errors[row] or cause


def _mask(errors: list[str], like: Tensor) -> Tensor:
    return torch.tensor(list(map(bool, errors)), device=like.device)


def search_all(job: Job, classifier: Classifier, batches: Iterable[Batch], images: bool = True) -> Result:
    """Search all the batches in this process and store nothing, as training does."""
    first = next(batches := iter(batches))
    evaluator = job.evaluator(classifier, (first.readable() or first).images)
    size = block_size(first.images[0].numel() * job.attack.breadth, classifier.device)
    blocks = (block for batch in itertools.chain([first], batches) for block in batch.blocks(size))
    parts = (search_block(job, evaluator, block) for block in blocks)
    return diagnosed(job, classifier, [part if images else part.without_images() for part in parts])
