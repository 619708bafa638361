"""One block of images, from the clean pass through each search to the final check."""

from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor

from feint.core import random
from feint.core.batch import Batch
from feint.core.goal import Goal, is_valid, temperature
from feint.core.result import Result, Stage, Status
from feint.core.rows import choose, where_true
from feint.core.threat import Threat
from feint.engine.evaluator import Evaluator
from feint.engine.rewrite import Path
from feint.search.diagnosis import NO_START
from feint.search.job import Job
from feint.search.refinement import finish_on_grid, snapped, tighten
from feint.search.run import Run
from feint.search.tracker import Stop, Tracker

PROOF_TEST_STRIDE = 8  # of the images that are proven safe, one in so many is attacked all the same
NOT_A_NUMBER = "the model returned NaN or infinity"
NO_ANSWER = "the model raised an exception or gave no valid answer"
UNMOVED = "the model's scores do not change with the image"
NO_GRADIENT = "the gradient is zero or missing, so use the audit or an attack that needs only scores"


class Block:
    """The per-image outcome of one block, as it fills in."""

    def __init__(self, job: Job, evaluator: Evaluator, batch: Batch, images: Tensor) -> None:
        self.job, self.evaluator, self.images = job, evaluator, images
        self.starts = images[:0] if batch.starts is None else batch.starts.to(images)
        named = {"label": batch.labels, "target": batch.targets}
        highest = {name: int(classes.max()) for name, classes in named.items() if classes is not None}
        for name, number in highest.items():
            evaluator.require_class(number, name)
        self.keys = random.image_keys(job.seed, batch.indices.to(images.device))
        self.checks = torch.full_like(self.keys, evaluator.votes)
        self.logits = evaluator.clean(images, max(highest.values(), default=0), self._check_again)
        self.errors = list(batch.errors or [""] * len(images))
        self.failed = torch.tensor(list(map(bool, self.errors)), device=images.device)
        valid = is_valid(self.logits) & ~self.failed
        self.clean_prediction = evaluator.prediction(self.logits).masked_fill(self.failed, -1)
        self.labels = self.clean_prediction.clamp_min(0) if batch.labels is None else batch.labels.to(images.device)
        self.goal = Goal.of(
            self.logits, self.labels, None if batch.targets is None else batch.targets.to(images.device)
        )

        self._fail(where_true(~valid & ~self.failed), self._silence)
        self._fail(where_true(valid & evaluator.info.constant), UNMOVED)
        self.skipped = (self.goal.classes == self.labels) & self.goal.targeted
        self.at_goal = self.goal.reached(self.logits) & ~self.skipped & ~self.failed
        self.open = ~(self.at_goal | self.skipped | self.failed)
        self.broken, self.blind, self.startless, self.cut_short = (torch.zeros_like(valid) for _ in range(4))
        self.tests_proof = (batch.indices % PROOF_TEST_STRIDE == 0).to(images.device)

        least = next((threat for threat in job.threats if threat.eps != 0), None)
        proven = None if least is None else job.attack.proven(evaluator, images, self.labels, least)
        self.checks += proven is not None
        self.radius = images.new_zeros(len(images)) if proven is None else proven.where(self.open, 0).to(images.dtype)

        self.adversarial, self.prediction = images.clone(), self.clean_prediction.clone()
        self.distance = torch.where(self.at_goal, 0, torch.inf).to(images.dtype)
        self.queries, self.gradients = torch.zeros_like(self.labels), torch.zeros_like(self.labels)
        self.found_by = [""] * len(images)
        self.pixels = (images * 255).round().byte() if job.grid else images.new_empty(len(images), 0)
        self.grid_distance = torch.full_like(self.distance, torch.inf)

    @property
    def _silence(self) -> str:
        return NO_ANSWER if self.evaluator.patience.failures else NOT_A_NUMBER

    def _check_again(self, rows: Tensor) -> Tensor:
        self.checks[rows] += 1
        return torch.ones_like(rows, dtype=torch.bool)

    def _fail(self, rows: Tensor, cause: str) -> None:
        self.failed[rows] = True
        for row in rows.tolist():
            self.errors[row] = cause

    def _tracker(self, rows: Tensor, threat: Threat, stop: Stop) -> Tracker:
        images, logits = self.images[rows], self.logits[rows]
        goal = self.goal[rows]
        # Progress is measured in the search's logits, and the clean pass gave votes or probabilities.
        if self.evaluator.info.noisy or self.evaluator.plain != Path():
            logits = self.evaluator.scores(images, precise=True)
            goal = goal if self.evaluator.info.noisy else replace(goal, temperature=temperature(logits))
            self.checks[rows] += self.evaluator.eot_samples
        tracker = Tracker(self.evaluator, images, logits, goal, threat, stop)
        tracker.aids, tracker.starts = self.job.aids, self.starts[rows] if len(self.starts) else self.starts
        return tracker

    def search(self, threat: Threat) -> list[Stage]:
        """Attack the images that are still standing."""
        spent = self.queries.clone()
        stages = self._search(threat)
        if (false := self.distance < self.radius).any():
            raise RuntimeError(
                f"A fault in feint: an image with the radius {float(self.radius[false][0]):.4g} has an example at "
                f"{float(self.distance[false][0]):.4g}. Trust no certificate of this model, and please report it."
            )
        # An example with no 8-bit neighbour within its own eps may have one within a larger.
        if self.job.grid and len(rows := where_true(self.broken & self.grid_distance.isinf())) > 0:
            self._round(rows, threat, (self.queries - spent)[rows])
        return stages

    def _search(self, threat: Threat) -> list[Stage]:
        is_safe = self.radius > (torch.inf if threat.eps is None else threat.eps)
        is_skipped = is_safe & ~(self.tests_proof & (threat is self.job.threats[-1]))
        rows, attack = where_true(self.open & ~self.broken & ~is_skipped), self.job.attack
        if len(rows) == 0:
            return []
        searching = threat
        if self.job.grid and threat.queries and self.job.stop == "smallest":  # it would leave none for rounding
            searching = replace(threat, queries=threat.queries - min(60, threat.queries // 4))
        tracker = self._tracker(rows, searching, self.job.stop)
        run = Run.start(tracker, self.keys[rows])
        with run.stage(attack.name):
            (attack.search if run.bounded else attack.search_smallest)(run.branch())
            if tracker.stop == "smallest":
                _settle(run, tracker)
            tracker.close()

        found = tracker.checked.held
        kept = found | tracker.likely.held if tracker.stop == "strongest" else found
        self.adversarial[rows[kept]] = choose(found, tracker.checked.points, tracker.likely.points)[kept]
        self.broken[rows], self.prediction[rows[found]] = found, tracker.prediction[found]
        self.distance[rows[found]] = threat.norm.size(tracker.checked.points[found] - tracker.images[found])
        self.queries[rows] += tracker.forward
        self.gradients[rows] += tracker.backward
        self.checks[rows] += tracker.checks
        finders = [tracker.stages[stage] for stage in tracker.checked.stage[found].tolist()]
        for row, name in zip(rows[found].tolist(), finders, strict=True):
            self.found_by[row] = name

        # A larger eps may yet move what a smaller one could not, so only the last word counts.
        if threat is self.job.threats[-1]:
            blind = (tracker.backward > 0) & ~tracker.sighted
            self.blind[rows] = blind & attack.adapts
            if searching.queries is not None:
                is_spent = tracker.forward > searching.queries - self.evaluator.eot_samples
                self.cut_short[rows] = is_spent & (~found | (threat.eps is None)) & ~is_safe[rows]
            blind &= attack.needs == "gradients"
            unmoved = (tracker.highest_margin == tracker.lowest_margin) & (tracker.forward > 1) & ~tracker.moved
            causes = (unmoved, UNMOVED), (tracker.startless, NO_START), (blind, NO_GRADIENT)
            for mask, cause in (*causes, (tracker.faulty, self._silence)):
                self._fail(rows[mask & ~found], cause)
            self.startless[rows] = tracker.startless & ~found & ~tracker.faulty
        counts = Counter(finders)
        return [Stage(name, counts[name], *cost) for name, cost in tracker.stage_costs.items()]

    def _round(self, rows: Tensor, threat: Threat, spent: Tensor) -> None:
        tracker = self._tracker(rows, threat, "first")
        tracker.images = snapped(tracker.images)
        tracker.forward += spent
        run = Run.start(tracker, random.derive(self.keys[rows], 1)).branch(precise=threat.eps is None)
        gradients = self.evaluator.routes.chosen_detour is not None and self.job.attack.needs != "scores"
        finish_on_grid(run, tracker.images + (self.adversarial - self.images)[rows], gradients=gradients)
        tracker.close()
        found, points = tracker.checked.held & tracker.firm, tracker.checked.points
        self.pixels[rows[found]] = (points[found] * 255).round().byte()
        self.grid_distance[rows[found]] = threat.norm.size(points[found] - tracker.images[found])
        self.checks[rows] += tracker.forward - spent + tracker.checks

    def result(self, device: torch.device) -> Result:
        order = (Status.NO_START, Status.ERROR, Status.SKIPPED, Status.MISCLASSIFIED, Status.BROKEN, Status.SURVIVED)
        masks = self.startless, self.failed, self.skipped, self.at_goal, self.broken
        flags = torch.stack([*masks, torch.ones_like(self.broken)])
        tensors = (
            "adversarial distance labels clean_prediction prediction queries gradients checks pixels grid_distance"
        )
        return Result(
            **{name: getattr(self, name).to(device) for name in tensors.split()},
            radius=self.radius.to(device),
            image_size=self.job.threats[0].norm.size(self.images).to(device),
            status=[order[first] for first in flags.byte().argmax(0).tolist()],
            found_by=self.found_by,
            errors=self.errors,
        )


def _settle(run: Run, tracker: Tracker) -> None:
    """Move each image's closest candidate onto the boundary of the user's own model."""
    hopeful = tracker.doubtful.merit > tracker.checked.merit
    finders = tracker.doubtful.stage.clone()
    tighten(run.branch(hopeful), tracker.doubtful.points[hopeful])
    settled = hopeful & tracker.checked.held & (tracker.checked.stage == tracker.stage)
    tracker.checked.stage[settled] = finders[settled]
    tracker.doubtful.merit[settled] = -torch.inf
