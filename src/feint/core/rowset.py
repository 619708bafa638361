"""The rows of a search: what each knows, its random stream, and how they branch and leave."""

import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from feint.core import random
from feint.core.access import Access
from feint.core.aids import Aids
from feint.core.ledger import UNLIMITED, Ledger, within
from feint.core.rows import occurrence, per_row, where_true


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

    def __init__(self, ledger: Ledger, rows: State, *, precise: bool = False, trial: bool = False) -> None:
        self._ledger, self._rows, self._trial, self.precise = ledger, rows, trial, precise
        self._states = weakref.WeakSet([rows])
        self.norm, self.goal = ledger.threat.norm, ledger.goal[rows.owners]
        self.bounded = trial or ledger.threat.eps is not None

    @classmethod
    def start(cls, ledger: Ledger, keys: Tensor) -> Self:
        images, owners = ledger.images, torch.arange(len(keys), device=keys.device)
        eps = images.new_full((len(keys), 1, 1, 1), torch.inf if ledger.threat.eps is None else ledger.threat.eps)
        retired = torch.zeros_like(ledger.done)
        rows = State(owners=owners, origin=owners, images=images, eps=eps, keys=keys, retired=retired)
        if ledger.threat.queries is not None:
            rows.limit = torch.full_like(owners, ledger.threat.queries)
        return cls(ledger, rows)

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
        return self._ledger.clean_logits[self._rows.owners]

    @property
    def slack(self) -> Tensor:
        """The exact margin above which a success holds whatever the batch."""
        return self._ledger.slack[self._rows.owners]

    @property
    def error(self) -> float:
        """How far this run's margins may be from the exact ones: 0 unless it searches in bfloat16."""
        return self._ledger.evaluator.error(self.precise)

    @property
    def distance(self) -> Tensor:
        """When minimising: the size of each image's least sure success so far, or inf."""
        return self._ledger.distance[self._rows.owners].to(self.images.dtype)

    @property
    def access(self) -> Access:
        return self._ledger.evaluator.access

    @property
    def can_explain(self) -> bool:
        """Whether `explained` has maps to give. A function must return them itself."""
        evaluator = self._ledger.evaluator
        return evaluator.survey.explains or not evaluator.classifier.opaque

    @property
    def aids(self) -> Aids:
        return self._ledger.aids

    @property
    def starts(self) -> Tensor | None:
        """The starting points that the user gave."""
        return self._ledger.starts[self._rows.owners] if len(self._ledger.starts) else None

    @property
    def remaining(self) -> Tensor:
        """How many more points each row's image may show to the model in this run."""
        ledger, limit = self._ledger, self._limit
        spare = (UNLIMITED if limit is None else limit) - ledger.forward[self._rows.owners]
        return spare // ledger.evaluator.search_draws

    def allowance(self, usual: int) -> int:
        """The queries that a search should plan for: the budget or, in a bisection of eps, a part of it."""
        budget = self._ledger.threat.queries
        if budget is None:
            return usual
        return max(1, budget // self._ledger.evaluator.search_draws // (8 if self._trial else 1))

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
        gone = rows.retired | self._ledger.finished(rows.owners, self._limit)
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
        self._ledger.startless[self._rows.owners] = mask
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
            limit = self._ledger.forward[child.owners] + queries * self._ledger.evaluator.search_draws
            child.limit = limit if self._limit is None else torch.minimum(limit, child.limit)
        precise = self.precise if precise is None else precise
        return type(self)(self._ledger, child, precise=precise, trial=self._trial or eps is not None)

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
