"""An attack's only way to the model."""

import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple, Self

import torch
from torch import Tensor

from feint.core import random
from feint.core.access import Access
from feint.core.goal import LOSSES, Goal, Loss, LossName, margin
from feint.core.norms import within
from feint.core.rows import occurrence, per_row, spread_over, where_true
from feint.engine.evaluator import Evaluator
from feint.engine.retry import Again
from feint.search.starting_points import StartingPoints
from feint.search.tracker import UNLIMITED, Tracker

Explain = Callable[[Evaluator, Tensor, Tensor, Tensor, bool, Again], tuple[Tensor, Tensor]]
"""From points, their classes, their random keys and whether to be precise, to logits and maps."""


class Probe(NamedTuple):
    logits: Tensor
    loss: Tensor
    gradient: Tensor


class State:
    """Tensors with one row per row of a run. Rows leave them all together."""

    def __init__(self, **tensors: Tensor) -> None:
        vars(self).update(tensors)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Tensor: ...
        def __setattr__(self, name: str, value: Tensor) -> None: ...

    def select(self, rows: Tensor) -> dict[str, Tensor]:
        return {name: tensor[rows] for name, tensor in vars(self).items()}


class Run:
    """A set of rows, each a search on one image. Those whose image is finished leave at the next turn of `steps`.

    Every point that is shown to the model is counted and, if it is a success, remembered.
    """

    def __init__(self, tracker: Tracker, rows: State, *, precise: bool = False, trial: bool = False) -> None:
        self._tracker, self._rows, self._trial, self.precise = tracker, rows, trial, precise
        self._states = weakref.WeakSet([rows])
        self.norm, self.goal = tracker.threat.norm, tracker.goal[rows.owners]
        self.bounded = trial or tracker.threat.eps is not None

    @classmethod
    def start(cls, tracker: Tracker) -> Self:
        """A run on the rows of the tracker's current search."""
        owners = where_true(tracker.searched)
        chosen = slice(None) if len(owners) == len(tracker.keys) else owners  # a slice makes no copy
        images, keys = tracker.images[chosen], tracker.keys[chosen]
        eps = images.new_full((len(keys), 1, 1, 1), torch.inf if tracker.threat.eps is None else tracker.threat.eps)
        origin, retired = torch.arange(len(keys), device=keys.device), tracker.done[owners]
        rows = State(owners=owners, origin=origin, images=images, eps=eps, keys=keys, retired=retired)
        if tracker.threat.queries is not None:
            rows.limit = torch.full_like(owners, tracker.threat.queries)
        return cls(tracker, rows)

    def __len__(self) -> int:
        return len(self._rows.owners)

    @property
    def images(self) -> Tensor:
        return self._rows.images

    @property
    def eps(self) -> Tensor:
        """The bound, shaped (N, 1, 1, 1); inf when the aim is the smallest perturbation."""
        return self._rows.eps

    @property
    def origin(self) -> Tensor:
        """For each row of a branch, the row of the parent that it came from."""
        return self._rows.origin

    @property
    def clean_logits(self) -> Tensor:
        return self._tracker.clean_logits[self._rows.owners]

    @property
    def slack(self) -> Tensor:
        """The exact margin above which a success holds whatever the batch."""
        return self._tracker.slack[self._rows.owners]

    @property
    def error(self) -> float:
        """How far this run's margins may be from the exact ones: 0 unless it searches in bfloat16."""
        return self._tracker.evaluator.error(self.precise)

    @property
    def distance(self) -> Tensor:
        """When minimising: the size of each image's least sure success so far, or inf."""
        return self._tracker.distance[self._rows.owners].to(self.images.dtype)

    @property
    def access(self) -> Access:
        return self._tracker.evaluator.access

    @property
    def can_explain(self) -> bool:
        """Whether `explained` has maps to give. A function must return them itself."""
        evaluator = self._tracker.evaluator
        return evaluator.info.explains or not evaluator.classifier.opaque

    @property
    def surrogates(self) -> tuple[Evaluator, ...]:
        return self._tracker.surrogates

    @property
    def starting_points(self) -> StartingPoints | None:
        return self._tracker.starting_points

    @property
    def starts(self) -> Tensor | None:
        """The starting points that the user gave."""
        return None if self._tracker.starts is None else self._tracker.starts[self._rows.owners]

    @property
    def remaining(self) -> Tensor:
        """How many more points each row's image may show to the model in this run."""
        tracker, limit = self._tracker, self._limit
        spare = (UNLIMITED if limit is None else limit) - tracker.forward[self._rows.owners]
        return spare // tracker.evaluator.eot_samples

    def allowance(self, usual: int) -> int:
        """The queries that a search should plan for: the budget or, in a bisection of eps, a part of it."""
        budget = self._tracker.threat.queries
        if budget is None:
            return usual
        return max(1, budget // self._tracker.evaluator.eot_samples // (8 if self._trial else 1))

    @property
    def _limit(self) -> Tensor | None:
        return vars(self._rows).get("limit")

    def state(self, **tensors: Tensor) -> State:
        state = State(**tensors)
        self._states.add(state)
        return state

    def steps(self, count: int) -> Iterator[int]:
        """Count to `count`, dropping finished rows before each step and at the end."""
        for step in range(count):
            if not self.prune():
                return
            yield step
        self.prune()

    def prune(self) -> bool:
        """Drop the finished rows from every state. Returns whether any are left."""
        rows = self._rows
        self._tracker.report_progress()
        gone = rows.retired | self._tracker.finished(rows.owners, self._limit)
        if self._trial:
            gone |= within(self.distance, rows.eps.flatten())
        if gone.any():
            kept = where_true(~gone)
            for state in self._states:
                vars(state).update(state.select(kept))
            self.goal = self.goal[kept]
        return len(self) > 0

    def retire(self, mask: Tensor) -> None:
        """These rows have nothing more to try in this run."""
        self._rows.retired = self._rows.retired | mask

    def lack_start(self, mask: Tensor) -> None:
        """These rows found no point to start from."""
        self._tracker.has_no_start[self._rows.owners] = mask
        self.retire(mask)

    def branch(
        self,
        rows: Tensor | None = None,
        *,
        eps: Tensor | None = None,
        precise: bool | None = None,
        queries: Tensor | int | None = None,
    ) -> Self:
        """A run on some rows (a mask, or indices that may repeat), with random streams of its own.

        With `eps`, one bound per row of the branch, a row ends once its image has a success that
        small. `precise` keeps its passes in the model's own number format. `queries` limits them.
        """
        parent = self._rows
        if rows is None:
            rows = torch.arange(len(self), device=parent.owners.device)
        elif rows.dtype == torch.bool:
            rows = where_true(rows)
        child = State(**parent.select(rows))
        child.origin, child.keys = rows, random.derive(child.keys, occurrence(rows) + 2)
        parent.keys = parent.keys.index_put((rows,), random.derive(parent.keys[rows], 1))
        if eps is not None:
            child.eps = per_row(eps, child.images).to(child.images.dtype)
        if queries is not None:
            limit = self._tracker.forward[child.owners] + queries * self._tracker.evaluator.eot_samples
            child.limit = limit if self._limit is None else torch.minimum(limit, child.limit)
        precise = self.precise if precise is None else precise
        return type(self)(self._tracker, child, precise=precise, trial=self._trial or eps is not None)

    def uniform(self, *shape: int) -> Tensor:
        """Random numbers in (0, 1), of shape (N, *shape)."""
        self._rows.keys = random.derive(self._rows.keys, 0)
        return random.uniform(self._rows.keys, shape, self.images.dtype)

    def noise(self, members: int, shape: Sequence[int]) -> Tensor:
        """Normal random numbers, of shape (N, members, *shape)."""
        return random.noise(self.uniform(members), shape)

    def random_point(self) -> Tensor:
        return self.project(self.images + self.norm.sample(self.uniform(*self.images.shape[1:]), self.eps))

    def full_step(self, x: Tensor, gradient: Tensor) -> Tensor:
        """A step from x that raises the loss and is about as long as eps."""
        return self.norm.full_step(self.images, x, gradient, self.eps)

    def project(self, x: Tensor, eps: Tensor | None = None) -> Tensor:
        if eps is None and not self.bounded:
            return x.clamp(0, 1)
        return self.norm.project(self.images, x, self.eps if eps is None else per_row(eps, x))

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Attribute the passes spent and the examples found in this block to `name`."""
        tracker, evaluator = self._tracker, self._tracker.evaluator
        if name not in tracker.stages:
            tracker.stages.append(name)
        outer, tracker.stage = tracker.stage, tracker.stages.index(name)
        passes, start = evaluator.passes.total, time.perf_counter()
        tracker.add_cost(name, 0, 0.0)
        yield
        tracker.stage = outer
        passes, seconds = evaluator.passes.total - passes, time.perf_counter() - start
        tracker.add_cost(name, passes, seconds)
        if outer:
            tracker.add_cost(tracker.stages[outer], -passes, -seconds)

    def scores(self, x: Tensor, *, precise: Tensor | None = None) -> Tensor:
        """Logits at x, which is like `images` or has a population per row: (N, P, C, H, W).

        A row that is finished or out of budget gets its clean logits. The rows where `precise` holds
        are kept in the model's own number format.
        """
        return self._ask(x, None, precise, remember=True)

    def submit(self, x: Tensor) -> None:
        """`scores` for a last point that is likely to succeed, so that a search pass would only precede its check."""
        tracker = self._tracker
        if self.error or tracker.stop != "first" or tracker.evaluator.info.noisy:  # a pass in bfloat16 is cheaper
            self.scores(x)
            return
        _, owners, points = self._admit(x, 1)
        if len(owners) > 0:
            tracker.check_directly(owners, points)

    def margin(self, x: Tensor, *, precise: Tensor | None = None) -> Tensor:
        """Positive where x is a success."""
        return self._margins(x, self.scores(x, precise=precise))

    def explained(self, x: Tensor, explain: Explain) -> tuple[Tensor, Tensor]:
        """Margins, and a map (H, W) per point for the goal's class, as from a service that explains its answers.

        A point is one query. Any further passes that its explanation takes are counted as checks.
        """
        tracker, evaluator = self._tracker, self._tracker.evaluator
        live, owners, points = self._admit(x, evaluator.eot_samples)
        logits, maps = tracker.clean_logits[:0], points[:, 0]
        if len(owners) > 0:
            keys = random.derive(_per_point(self._rows.keys, x)[... if live is None else live], 1)
            forward, backward = evaluator.passes.forward, evaluator.passes.backward
            again = tracker.repeats(owners, tracker.forward)
            logits, maps = explain(evaluator, points, tracker.goal.classes[owners], keys, self.precise, again)
            if not evaluator.failures:
                extra = (evaluator.passes.forward - forward) // len(owners) - evaluator.eot_samples
                tracker.charge(tracker.checks, owners, extra)
            tracker.charge(tracker.backward, owners, (evaluator.passes.backward - backward) // len(owners))
            tracker.record(owners, points, logits, self.error)
        if live is not None:
            logits = spread_over(live, logits, _per_point(self.clean_logits, x))
            maps = spread_over(live, maps, maps.new_zeros(len(live), *maps.shape[1:]))
        return self._margins(x, logits), maps.view(*x.shape[:-3], *maps.shape[1:])

    def _margins(self, x: Tensor, logits: Tensor) -> Tensor:
        margins = margin(logits.flatten(0, -2), self._goals(x)).view(x.shape[:-3])
        return margins.nan_to_num(-torch.inf, torch.inf, -torch.inf)

    def fools(self, x: Tensor, where: Tensor | None = None) -> Tensor:
        """Whether the label at x is surely as wanted; False outside `where`. Only `propose` keeps such a point."""
        return self._margins(x, self._ask(x, where, None, remember=False)) > self.error / 2

    def propose(self, x: Tensor, where: Tensor | None = None) -> None:
        """Record points for which `fools` was true."""
        if len(rows := where_true(self._wanted(where))) > 0:
            self._tracker.propose(self._rows.owners[rows], x[rows], not self.error)

    def _wanted(self, where: Tensor | None) -> Tensor:
        return ~self._rows.retired if where is None else where & ~self._rows.retired

    def _ask(self, x: Tensor, where: Tensor | None, precise: Tensor | None, remember: bool) -> Tensor:
        tracker, evaluator = self._tracker, self._tracker.evaluator
        live, owners, points = self._admit(x, evaluator.eot_samples, where)
        if len(owners) == 0:
            logits = tracker.clean_logits[:0]
        elif precise is None or not self.error:
            logits = evaluator.scores(points, self.precise, tracker.repeats(owners, tracker.forward))
        else:
            logits = _by_precision(evaluator, points, _per_point(precise, x)[... if live is None else live])
        if remember:
            tracker.record(owners, points, logits, self.error)
        else:
            tracker.validate(owners, logits)
        if live is not None:
            logits = spread_over(live, logits, _per_point(self.clean_logits, x))
        return logits.view(*x.shape[:-3], logits.shape[1])

    def _goals(self, x: Tensor) -> Goal:
        return self.goal if x.dim() == 4 else self.goal[_per_point(torch.arange(len(x), device=x.device), x)]

    def exact_margin(self, x: Tensor) -> Tensor:
        """The margin on the user's own model, which settles a point without a later check."""
        live, owners, points = self._admit(x, self._tracker.evaluator.votes)
        logits = self._tracker.check(owners, points, self._tracker.stage) if len(owners) else self.clean_logits[:0]
        return margin(logits if live is None else spread_over(live, logits, self.clean_logits), self.goal)

    def gradient(self, x: Tensor, loss: LossName = "margin") -> Tensor:
        return self.probe(x, loss).gradient

    def probe(
        self,
        x: Tensor,
        loss: LossName | Loss = "margin",
        *,
        targets: Tensor | None = None,
        smoothing: Tensor | None = None,
    ) -> Probe:
        """Logits, loss and its gradient at x.

        With `targets` the loss is the margin of that class over the goal's. (N, R) targets, or a function
        that gives (N, R) losses, yield R gradients from one forward pass. `smoothing` is a width per
        row for the backward pass.
        """
        tracker, evaluator = self._tracker, self._tracker.evaluator
        live, owners, points = self._admit(x, evaluator.eot_samples)
        chosen = slice(None) if live is None else live
        goal, live_targets = self.goal[chosen], None if targets is None else targets[chosen]

        def losses(logits: Tensor, goal: Goal, targets: Tensor | None) -> Tensor:
            if targets is not None:
                return goal.margins(logits, targets)
            return (LOSSES[loss] if isinstance(loss, str) else loss)(logits, goal)

        def objective(logits: Tensor, rows: slice) -> Tensor:
            return losses(logits, goal[rows], None if live_targets is None else live_targets[rows])

        if len(owners) > 0:
            widths = None if smoothing is None else smoothing[chosen]
            probe = Probe(*evaluator.gradients(points, objective, widths, self.precise))
            tracker.charge(tracker.backward, owners, probe.loss[0].numel() * evaluator.eot_samples)
            tracker.note_gradients(owners, probe.gradient)
            tracker.record(owners, points, probe.logits, evaluator.error(self.precise))
            if live is None:
                return probe
        values = torch.full_like(losses(self.clean_logits, self.goal, targets), -torch.inf)
        blank = Probe(self.clean_logits, values, x.new_zeros(*values.shape, *x.shape[1:]))
        return blank if live is None or len(owners) == 0 else Probe(*map(spread_over, [live] * 3, probe, blank))

    def _admit(self, x: Tensor, samples: int, where: Tensor | None = None) -> tuple[Tensor | None, Tensor, Tensor]:
        """Charge for the points that may be evaluated: their mask (None for all), owners and pixels."""
        if x.shape[:1] + x.shape[-3:] != self.images.shape:
            raise ValueError(f"x has the shape {tuple(x.shape)}, not {tuple(self.images.shape)}: keep it in `state`")
        tracker, owners, limit = self._tracker, _per_point(self._rows.owners, x), self._limit
        wanted = self._wanted(where)
        live = tracker.admit(owners, samples, None if limit is None else _per_point(limit, x)) & _per_point(wanted, x)
        x = x.flatten(0, -4)
        mask, owners, x = (None, owners, x) if live.all() else (live, owners[live], x[live])
        tracker.charge(tracker.forward, owners, samples)
        return mask, owners, x


def _per_point(values: Tensor, x: Tensor) -> Tensor:
    return values if x.dim() == 4 else values.repeat_interleave(x.shape[1], 0)


def _by_precision(evaluator: Evaluator, points: Tensor, precise: Tensor) -> Tensor:
    count = int(precise.sum())
    if count in (0, len(points)):
        return evaluator.scores(points, count > 0)
    fine, coarse = evaluator.scores(points[precise], True), evaluator.scores(points[~precise], False)
    logits = fine.new_empty(len(points), fine.shape[1])
    logits[precise], logits[~precise] = fine, coarse
    return logits
