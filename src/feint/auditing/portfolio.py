"""The audit within a bound: try each tactic briefly, then spend on whatever is close to working.

Every choice for an image rests on that image's own evidence. So the outcome cannot depend on the
batch, on the order of the images or on how many there are.
"""

import torch
from torch import Tensor

from feint.attacks.sparse_rs import SparseRS
from feint.attacks.square import Square
from feint.auditing.climb import Summit, climb
from feint.auditing.efforts import Plan, Queries, Round
from feint.core.goal import margin
from feint.core.rows import places, where_true
from feint.search.run import Run

RIVALS = 9
SURGE = 1.25  # a short run that gains this many times what its first gradient promised was still gathering speed
SQUARE, SPARSE = "square search", "sparse search"
FLAT, CURVED, RUGGED = range(3)


class Portfolio:
    """The state has a column per rival: `rivals`, their `clean` leads and the best `leads` so far."""

    def __init__(self, run: Run) -> None:
        self.run, self.state = run, run.state()

    def carry_out(self, plan: Plan) -> None:
        run = self.run
        openings = {
            "gradient opening": self._open,
            "smoothed opening": self._try_smoothing,
            "every rival": self._screen,
        }
        for name, opening in openings.items():
            if run.prune():
                with run.stage(name):
                    opening()
        rounds = 0
        for part in plan:
            if not run.prune():
                return
            if isinstance(part, Round):
                rounds += 1
                with run.stage(f"close rivals, round {rounds}"):
                    self._pursue(part)
                if rounds == 1:
                    self.state.early = self.state.leads.amax(1)
            else:
                self._query(part)

    def _open(self) -> None:
        run, state = self.run, self.state
        summit = climb(run, run.images, 4)
        logits, leader = run.clean_logits, run.goal.rivals(summit.logits, 1)
        state.rivals = run.goal.rivals(logits.scatter(1, leader, torch.inf), RIVALS)
        state.clean = run.goal.leads(logits, state.rivals)
        state.leads = run.goal.leads(summit.logits, state.rivals)
        state.leads[:, 0] = summit.lead
        state.start, state.early = margin(logits, run.goal), summit.lead
        state.gradient_margin, state.promise, state.agreement = summit.lead, summit.promise, summit.agreement
        state.surges = summit.lead - state.start > SURGE * summit.promise
        state.square_margin = torch.full_like(state.start, -torch.inf)

    def _try_smoothing(self) -> None:
        """The terrain round an image shows in how its gradient turns, and in how well a smoothed one does."""
        run, state = self.run, self.state
        width = torch.full_like(state.start, 0.4)
        lead = climb(run, run.images, 4, rivals=state.rivals[:, 0], width=width, fade=False).lead
        plain, smoothed = state.leads[:, 0] - state.start, lead - state.start
        is_rugged = (smoothed >= 1.05 * plain) | (state.agreement < 0.6)
        is_curved = (smoothed >= 0.99 * plain) | (state.agreement < 0.82)
        state.terrain = torch.where(is_rugged, RUGGED, torch.where(is_curved, CURVED, FLAT))
        state.surges &= smoothed < 1.05 * plain  # or it came from units switching on, which smoothing foresees
        state.leads[:, 0] = torch.maximum(state.leads[:, 0], lead)
        state.gradient_margin = torch.maximum(state.gradient_margin, lead)

    def _screen(self) -> None:
        state = self.state
        for terrain, steps, width in ((FLAT, 2, 0.0), (CURVED, 3, 0.0), (RUGGED, 5, 0.6)):
            chosen = state.clean.isfinite() & (state.terrain == terrain)[:, None]
            chosen[:, 0] &= width > 0  # the opening has dealt with it
            self._climb(chosen, steps, torch.full_like(state.start, width)[:, None])

    def _pursue(self, round_: Round) -> None:
        state, entries = self.state, (round_.flat, round_.curved, round_.rugged)

        def by_terrain(values: list) -> Tensor:
            return state.leads.new_tensor(values)[state.terrain]

        shortfall = -state.leads / (state.leads - state.clean).clamp_min(1e-30)
        chosen = shortfall < by_terrain([[entry.reach] for entry in entries])
        favourites = by_terrain([entry.favourites for entry in entries]).maximum(round_.surging * state.surges)
        chosen |= places(-state.leads) < favourites[:, None]
        best = state.leads.amax(1)
        gain = best - state.early
        is_slow = (gain > 0.04 * (best - state.start) + self.run.error) & (state.terrain != FLAT)
        chosen |= is_slow[:, None] & (-state.leads < round_.trend * gain[:, None]) & (round_.trend > 0)
        most = max(len(entry.widths) for entry in entries)
        widths = by_terrain([[*entry.widths, *[torch.nan] * (most - len(entry.widths))] for entry in entries])
        for first in range(0, most, 8):
            self._climb(chosen & state.clean.isfinite(), round_.steps, widths[:, first : first + 8], round_)

    def _climb(self, chosen: Tensor, steps: int, widths: Tensor, round_: Round | None = None) -> None:
        """One run for each chosen (image, rival) pair and each width that is not NaN. Rounds start at random."""
        state = self.state
        rows, columns, variants = (chosen[:, :, None] & ~widths.isnan()[:, None]).nonzero().unbind(1)
        if len(rows) == 0:
            return
        branch = self.run.branch(rows, precise=round_ is not None and round_.precise)
        start = branch.random_point() if round_ else branch.images
        summit = climb(
            branch,
            start,
            steps,
            rivals=state.rivals[rows, columns],
            width=widths[rows, variants],
            jitter=round_ is not None and round_.jitter,
        )
        smoothed = widths[rows, variants] >= 0.3
        if round_:
            self._reconsider(rows, summit.lead, smoothed)
        else:
            state.surges[rows[summit.lead - state.clean[rows, columns] > SURGE * summit.promise]] = True
        self._note(rows, summit)
        state.leads.view(-1).scatter_reduce_(0, rows * chosen.shape[1] + columns, summit.lead, "amax")
        state.gradient_margin = state.gradient_margin.scatter_reduce(0, rows, summit.lead, "amax")

    def _reconsider(self, rows: Tensor, leads: Tensor, smoothed: Tensor) -> None:
        """A widely smoothed run that clearly beats the narrower ones beside it shows rugged terrain after all."""
        state = self.state
        rest = torch.full_like(state.start, torch.inf)
        rest.scatter_reduce_(0, rows[~smoothed], leads[~smoothed], "amax", include_self=False)
        rest = torch.maximum(rest, state.leads.amax(1))
        enough = rest + 0.02 * (rest - state.start) + self.run.error
        state.terrain[rows[smoothed & (leads > enough[rows])]] = RUGGED

    def _note(self, rows: Tensor, summit: Summit) -> None:
        """A run towards one rival also shows how close the others have come."""
        state = self.state
        leads = self.run.goal[rows].leads(summit.logits, state.rivals[rows])
        state.leads.scatter_reduce_(0, rows[:, None].expand_as(leads), leads.nan_to_num(-torch.inf), "amax")

    def _query(self, queries: Queries) -> None:
        """Search without gradients, and go on from the point it ends at with them."""
        run, state = self.run, self.state
        by_gradients, by_square = state.gradient_margin - state.start, (state.square_margin - state.start).clamp_min(0)
        # Gradients that deliver a sliver of what they promise are noise, and what they gained was luck.
        is_noise = by_gradients < 0.03 * state.promise
        by_gradients = torch.where(is_noise, 0.3, 1) * by_gradients - 2 * run.error
        is_close = (-state.square_margin / by_square.clamp_min(1e-30) <= queries.reach) | (
            by_gradients <= 0.1 * by_square
        )
        rows = where_true((by_square >= queries.rivalry * by_gradients) & is_close)
        if len(rows) == 0:
            return
        is_square = run.norm.name in Square.norms
        with run.stage(f"{SQUARE if is_square else SPARSE}, {queries.steps} queries"):
            branch = run.branch(rows, precise=queries.steps >= 100)
            search = Square(steps=queries.steps, area=0.3) if is_square else SparseRS(steps=queries.steps)
            found = search.explore(branch)
            rows = branch.origin
            state.square_margin[rows] = torch.maximum(state.square_margin[rows], found.margin)
        if queries.steps >= 100 and is_square:
            with run.stage(f"gradients after {queries.steps} queries"):
                self._note(rows, climb(branch, found.best, 10, stride=0.5))
