"""The state of the search on a block of images: the passes spent and the best example found, per image."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from feint.core.batch import ROUNDING
from feint.core.goal import Goal, is_valid, margin, temperature
from feint.core.norms import L0, within
from feint.core.rows import choose, occurrence, per_row, top_of_group, where_true
from feint.core.threat import Threat
from feint.engine.evaluator import Evaluator
from feint.engine.retry import Again
from feint.search.starting_points import StartingPoints

Stop = Literal["first", "smallest", "strongest"]
UNLIMITED = 2**30
USUAL_QUERIES = 100  # for the progress bar, an image that has had so many is half done


class Best:
    """Per image, the point of highest merit offered so far, and the stage that offered it."""

    def __init__(self, images: Tensor, like: Tensor) -> None:
        self.points = torch.empty_like(images)
        self.merit = torch.full_like(like, -torch.inf)
        self.stage = torch.zeros_like(like, dtype=torch.long)

    @property
    def held(self) -> Tensor:
        return self.merit > -torch.inf

    def offer(self, owners: Tensor, x: Tensor, merit: Tensor, eligible: Tensor, stage: Tensor | int) -> Tensor:
        """Returns the rows that were taken."""
        merit = merit.to(self.merit.dtype)
        rows = where_true(eligible & (merit > self.merit[owners]))
        if len(rows) > 0:
            rows = rows[top_of_group(owners[rows], merit[rows])]
            taken = owners[rows]
            self.points[taken], self.merit[taken] = x[rows], merit[rows]
            self.stage[taken] = stage if isinstance(stage, int) else stage[rows]
        return rows


class Tracker:
    """`owners` gives the image that each row of `x` belongs to; an image may own several rows.

    Only `checked` holds successes: points that the user's own model has got wrong. Under the rules
    `smallest` and `strongest`, points wait in `likely` and `doubtful` until the search ends.
    """

    surrogates: tuple[Evaluator, ...] = ()
    starting_points: StartingPoints | None = None
    starts: Tensor | None = None
    progress: Callable[[float], None] | None = None  # is told how many images are done, in fractions too

    def __init__(self, evaluator: Evaluator, images: Tensor, clean_logits: Tensor, goal: Goal, keys: Tensor) -> None:
        self.evaluator, self.images, self.goal, self.keys = evaluator, images, goal, keys
        self.clean_logits, self.prediction = clean_logits, evaluator.prediction(clean_logits)
        self.checked = Best(images, clean_logits[:, 0])
        self.firm = torch.zeros_like(keys, dtype=torch.bool)
        # MPS cannot add into int64 by index before torch 2.9.
        self.queries, self.gradients, self.checks = (torch.zeros_like(keys, dtype=torch.int32) for _ in range(3))
        self.stages, self.stage = [""], 0
        self.stage_costs: dict[str, tuple[int, float]] = {}
        self._reported_at = time.monotonic()

    def begin(self, rows: Tensor, threat: Threat, stop: Stop) -> None:
        """A search of these rows, which `close` ends. `forward` and `backward` count its passes alone."""
        self.threat, self.stop, evaluator = threat, stop, self.evaluator
        if evaluator.searches_other_logits and len(rows) > 0:  # progress is measured against the clean logits
            logits = evaluator.scores(self.images[rows], precise=True)
            self.clean_logits = self.clean_logits.index_put((rows,), logits.to(self.clean_logits))
            self.charge(self.checks, rows, evaluator.eot_samples)
            if not evaluator.info.noisy:
                self.goal = replace(self.goal, temperature=temperature(self.clean_logits))
        self.slack = evaluator.slack(self.clean_logits)
        self.likely, self.doubtful = Best(self.images, self.slack), Best(self.images, self.slack)
        self.forward, self.backward = torch.zeros_like(self.checks), torch.zeros_like(self.checks)
        self.faulty, self.has_gradient, self.has_no_start, self.moved = (torch.zeros_like(self.firm) for _ in range(4))
        self.searched = torch.zeros_like(self.firm).index_fill(0, rows, True)
        self.done = ~self.searched
        self.highest_margin = torch.full_like(self.slack, -torch.inf)
        self.lowest_margin = torch.full_like(self.slack, torch.inf)

    def report_progress(self) -> None:
        if self.progress is not None and time.monotonic() > self._reported_at + 0.1:
            spent, self._reported_at = self.queries + self.forward, time.monotonic()
            shares = (spent / (spent + USUAL_QUERIES)).masked_fill(self.done, 1)
            self.progress(float(shares.sum()))

    @property
    def distance(self) -> Tensor:
        """Under `smallest`: the size of the least perturbation that surely succeeds; inf if there is none."""
        return -torch.maximum(self.checked.merit, self.likely.merit)

    def finished(self, owners: Tensor, limit: Tensor | None) -> Tensor:
        """`limit` is, per row, the most queries that its image may have made in all."""
        done = self.done[owners] | self.evaluator.down
        return done if limit is None else done | (self.forward[owners] > limit - self.evaluator.eot_samples)

    def admit(self, owners: Tensor, samples: int, limit: Tensor | None) -> Tensor:
        """The rows that may go through the model: their image is not done and can pay for them."""
        live = ~self.done[owners] & (not self.evaluator.down)
        if limit is None:
            return live
        spent = self.forward.index_add(0, owners, torch.ones_like(owners, dtype=torch.int32), alpha=samples)[owners]
        if (spent <= limit).all():
            return live
        return live & (self.forward[owners] + (occurrence(owners) + 1) * samples <= limit)

    def repeats(self, owners: Tensor, counter: Tensor) -> Again:
        """The model has seen the images of a call that raised, so each repeat is charged too."""

        def again(rows: Tensor) -> Tensor:
            budget = self.threat.queries if counter is self.forward else None
            paying = self.admit(owners[rows], 1, torch.full_like(rows, budget)) if budget else rows >= 0
            self.charge(counter, owners[rows[paying]], 1)
            return paying

        return again

    def charge(self, counter: Tensor, owners: Tensor, passes: int) -> None:
        counter.index_add_(0, owners, torch.ones_like(owners, dtype=torch.int32), alpha=passes)

    def add_cost(self, stage: str, passes: int, seconds: float) -> None:
        before = self.stage_costs.get(stage, (0, 0.0))
        self.stage_costs[stage] = before[0] + passes, before[1] + seconds

    def note_gradients(self, owners: Tensor, gradients: Tensor) -> None:
        if not self.has_gradient[owners].all():
            self.has_gradient[owners[gradients.flatten(1).any(1)]] = True

    def validate(self, owners: Tensor, logits: Tensor) -> Tensor | None:
        """The rows that got an answer, or None if all did."""
        if (valid := is_valid(logits)).all():
            return None
        faulty = owners[~valid]
        if self.evaluator.failures and self.threat.queries:  # there was no query left for a repeat
            faulty = faulty[self.forward[faulty] < self.threat.queries]
        self.faulty[faulty] = True
        return valid

    def propose(self, owners: Tensor, x: Tensor, exact: bool) -> None:
        """Take note of points whose label was as wanted in a search pass."""
        allowed, size = self._allowed(owners, x)
        self.moved[owners] = True
        if self.stop == "smallest":
            self.doubtful.offer(owners, x, -size, allowed, self.stage)
            if exact:
                self.likely.offer(owners, x, -size, allowed, self.stage)
        elif len(rows := where_true(allowed & ~self.done[owners] & ~self.checked.held[owners])) > 0:
            self._check_in_passing(owners[rows], x[rows])

    def record(self, owners: Tensor, x: Tensor, logits: Tensor, error: float) -> None:
        """Take note of a search pass, whose margins may be off by `error`."""
        goal = self.goal[owners]
        margins = margin(logits, goal)
        if (valid := self.validate(owners, logits)) is not None:
            owners, x, logits, margins, goal = owners[valid], x[valid], logits[valid], margins[valid], goal[valid]
        record_high = margins > self.highest_margin[owners]
        self.highest_margin.scatter_reduce_(0, owners, margins, "amax")
        self.lowest_margin.scatter_reduce_(0, owners, margins, "amin")

        if self.stop == "strongest":
            x = self._pulled_in(owners, x)
            self.likely.offer(owners, x, margins, self._allowed(owners, x)[0], self.stage)
            return
        if self.stop == "first" and self.threat.queries is None:
            promising = (margins > 0) | (record_high & (margins >= -error))
        else:
            promising = margins >= 0
        if not promising.any():
            return
        owners, x, margins = owners[promising], x[promising], margins[promising]
        x = self._pulled_in(owners, x)
        allowed, size = self._allowed(owners, x)
        if self.stop == "smallest":
            self.likely.offer(owners, x, -size, allowed & (margins > error + self.slack[owners]), self.stage)
            self.doubtful.offer(owners, x, -size, allowed & goal[promising].reached(logits[promising]), self.stage)
        elif len(rows := where_true(allowed)) > 0:
            rows = rows[top_of_group(owners[rows], margins[rows])]
            self._check_in_passing(owners[rows], x[rows])

    def _check_in_passing(self, owners: Tensor, x: Tensor) -> None:
        self.check(owners, x, self.stage)
        # A check that does not end the search has told the attacker something, so it is a query.
        samples = self.evaluator.votes
        queries = ~self.done[owners] & (self.forward[owners] + samples <= (self.threat.queries or UNLIMITED))
        self.charge(self.forward, owners[queries], samples)
        self.charge(self.checks, owners[~queries], samples)

    def check_directly(self, owners: Tensor, x: Tensor) -> None:
        """Check points that no search pass has seen."""
        logits = self.check(owners, self._pulled_in(owners, x), self.stage)
        self.moved[owners] |= (logits != self.clean_logits[owners]).any(1)

    def check(self, owners: Tensor, x: Tensor, stage: Tensor | int) -> Tensor:
        """Evaluate x on the user's own model and keep the successes. The caller charges for it."""
        logits, goal = self.evaluator.exact(x, self.repeats(owners, self.checks)), self.goal[owners]
        self.faulty[owners[~is_valid(logits)]] = True
        margins = margin(logits, goal)
        allowed, size = self._allowed(owners, x)
        success = goal.reached(logits) & allowed
        firm = success & (margins > self.slack[owners])
        # A success by less than the slack counts, but gives way to a firm one that is a little larger.
        merit = -size * torch.where(firm, 1, 1.25) if self.stop == "smallest" else margins
        rows = self.checked.offer(owners, x, merit, success, stage)
        self.prediction[owners[rows]], self.firm[owners[rows]] = self.evaluator.prediction(logits[rows]), firm[rows]
        if self.stop == "first":
            self.done[owners[firm]] = True
        return logits

    def close(self) -> None:
        """Check the points that are still waiting."""
        if self.evaluator.down:
            self.faulty |= ~self.done
        elif self.stop == "smallest":
            for waiting in (self.doubtful, self.likely):
                self._check_last(waiting, waiting.merit > self.checked.merit)
        elif self.stop == "strongest":
            self._check_last(self.likely, self.likely.held)
        if self.evaluator.info.noisy:  # a narrow success was picked from many tries, so it is checked again
            narrow = self.checked.held & ~self.firm & self.searched
            self.checked.merit[narrow] = -torch.inf
            self._check_last(self.checked, narrow)
        self.queries += self.forward
        self.gradients += self.backward

    def _check_last(self, source: Best, wanted: Tensor) -> None:
        if len(owners := where_true(wanted)) > 0:
            self.check(owners, source.points[owners], source.stage[owners])
            self.charge(self.checks, owners, self.evaluator.votes)

    def _pulled_in(self, owners: Tensor, x: Tensor) -> Tensor:
        """Rounding can leave a projected point just outside the bound. That must not cost a success."""
        if self.threat.eps is None or self.threat.norm is L0:
            return x
        images = self.images[owners]
        size = self.threat.norm.size(x - images)
        outside = ~within(size, self.threat.eps) & (size < 1.01 * self.threat.eps)
        return choose(outside, images.lerp(x, per_row((self.threat.eps / size) ** 4, x)), x) if outside.any() else x

    def _allowed(self, owners: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Whether each point is inside the threat, and the size of its perturbation."""
        size = self.threat.norm.size(x - self.images[owners])
        flat = x.flatten(1)
        allowed = (flat.amin(1) >= -ROUNDING) & (flat.amax(1) <= 1 + ROUNDING)
        return allowed if self.threat.eps is None else allowed & within(size, self.threat.eps), size
