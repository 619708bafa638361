"""The rows of a search: what each knows, its random stream, and how they branch and leave."""

import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from feint.core import random
from feint.core.access import Access
from feint.core.rows import occurrence, per_row, where_true
from feint.search.aids import Aids
from feint.search.tracker import UNLIMITED, Tracker, within


class State:
    """Tensors with one row per row of a run. Rows leave them all together."""

    def __init__(self, **tensors: Tensor) -> None:
        vars(self).update(tensors)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Tensor: ...
        def __setattr__(self, name: str, value: Tensor) -> None: ...

    def select(self, rows: Tensor) -> dict[str, Tensor]:
        return {name: tensor[rows] for name, tensor in vars(self).items()}


class RowSet:
    """A set of rows, each a search on one image. Those whose image is finished leave at the next turn of `steps`."""

    def __init__(self, tracker: Tracker, rows: State, *, precise: bool = False, trial: bool = False) -> None:
        self._tracker, self._rows, self._trial, self.precise = tracker, rows, trial, precise
        self._states = weakref.WeakSet([rows])
        self.norm, self.goal = tracker.threat.norm, tracker.goal[rows.owners]
        self.bounded = trial or tracker.threat.eps is not None

    @classmethod
    def start(cls, tracker: Tracker, keys: Tensor) -> Self:
        images, owners = tracker.images, torch.arange(len(keys), device=keys.device)
        eps = images.new_full((len(keys), 1, 1, 1), torch.inf if tracker.threat.eps is None else tracker.threat.eps)
        retired = torch.zeros_like(tracker.done)
        rows = State(owners=owners, origin=owners, images=images, eps=eps, keys=keys, retired=retired)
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
    def aids(self) -> Aids:
        return self._tracker.aids

    @property
    def starts(self) -> Tensor | None:
        """The starting points that the user gave."""
        return self._tracker.starts[self._rows.owners] if len(self._tracker.starts) else None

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
        self._tracker.startless[self._rows.owners] = mask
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
        """Draws in (0, 1), of shape (N, *shape)."""
        self._rows.keys = random.derive(self._rows.keys, 0)
        return random.uniform(self._rows.keys, shape, self.images.dtype)

    def noise(self, members: int, shape: Sequence[int]) -> Tensor:
        """Normal draws, of shape (N, members, *shape)."""
        return random.noise(self.uniform(members), shape)

    def random_point(self) -> Tensor:
        return self.project(self.images + self.norm.sample(self.uniform(*self.images.shape[1:]), self.eps))

    def stride(self, x: Tensor, gradient: Tensor) -> Tensor:
        """A step from x, uphill and about as long as eps."""
        return self.norm.stride(self.images, x, gradient, self.eps)

    def project(self, x: Tensor, eps: Tensor | None = None) -> Tensor:
        if eps is None and not self.bounded:
            return x.clamp(0, 1)
        return self.norm.project(self.images, x, self.eps if eps is None else per_row(eps, x))
