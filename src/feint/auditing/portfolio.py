"""The audit within a bound: try each tactic briefly, then spend on whatever is close to working.

Every choice for an image rests on that image's own evidence. So the outcome cannot depend on the
batch, on the order of the images or on how many there are.
"""

import torch
from torch import Tensor

from feint.attacks.score.square import Square
from feint.auditing.climb import Summit, climb
from feint.auditing.efforts import Queries, Round
from feint.core.losses import margin
from feint.core.rows import where_true
from feint.core.run import Run

RIVALS = 9
SQUARE = "square search"


class Portfolio:
    """The state has a column per rival: `rivals`, their `clean` leads and the best `leads` so far."""

    def __init__(self, run: Run) -> None:
        self.run, self.state = run, run.state()

    def carry_out(self, plan: tuple[Round | Queries, ...]) -> None:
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
            else:
                self._query(part)

    def _open(self) -> None:
        run, state = self.run, self.state
        summit = climb(run, run.images, 4)
        logits, leader = run.clean_logits, run.goal.rivals(summit.logits, 1)
        state.rivals = run.goal.rivals(logits.scatter(1, leader, torch.inf), RIVALS)
        state.clean = run.goal.lead(logits, logits.gather(1, state.rivals))
        state.leads = run.goal.lead(summit.logits, summit.logits.gather(1, state.rivals))
        state.leads[:, 0] = summit.lead
        state.start = margin(logits, run.goal)
        state.gradient_margin = summit.lead
        state.square_margin = torch.full_like(state.start, -torch.inf)

    def _try_smoothing(self) -> None:
        """An image is rugged if the smoothed gradient does about as well as the true one, or better."""
        run, state = self.run, self.state
        width = torch.full_like(state.start, 0.4)
        lead = climb(run, run.images, 4, rivals=state.rivals[:, 0], width=width, fading=False).lead
        state.rugged = lead - state.start >= 0.97 * (state.leads[:, 0] - state.start)
        state.leads[:, 0] = torch.maximum(state.leads[:, 0], lead)
        state.gradient_margin = torch.maximum(state.gradient_margin, lead)

    def _screen(self) -> None:
        state = self.state
        others = torch.ones_like(state.leads, dtype=torch.bool) & state.clean.isfinite()
        self._climb(others & state.rugged[:, None], 5, state.rugged[:, None] * 0.6, random_start=False)
        others[:, 0] = False
        self._climb(others & ~state.rugged[:, None], 2, 0 * state.start[:, None], random_start=False)

    def _pursue(self, round_: Round) -> None:
        state = self.state
        kind, table = state.rugged.long(), state.leads.new_tensor
        shortfall = -state.leads / (state.leads - state.clean).clamp_min(1e-30)
        place = state.leads.argsort(dim=1, descending=True, stable=True).argsort(1)
        chosen = (shortfall < table(round_.reach)[kind, None]) | (place < table(round_.favourites)[kind, None])
        most = max(map(len, round_.widths))
        widths = table([[*widths, *[torch.nan] * (most - len(widths))] for widths in round_.widths])[kind]
        for some in widths.split(4, 1):
            self._climb(chosen & state.clean.isfinite(), round_.steps, some, precise=round_.precise)

    def _climb(
        self, chosen: Tensor, steps: int, widths: Tensor, *, random_start: bool = True, precise: bool = False
    ) -> None:
        """One run for each chosen (image, rival) pair and each of the image's widths that is not NaN."""
        state = self.state
        rows, columns, variants = (chosen[:, :, None] & ~widths.isnan()[:, None]).nonzero().unbind(1)
        if len(rows) == 0:
            return
        branch = self.run.branch(rows, precise=precise)
        start = branch.random_point() if random_start else branch.images
        summit = climb(branch, start, steps, rivals=state.rivals[rows, columns], width=widths[rows, variants])
        smoothed = widths[rows, variants] > 0
        if random_start:
            self._reconsider(rows, summit.lead, smoothed)
        self._note(rows, summit)
        state.leads.view(-1).scatter_reduce_(0, rows * chosen.shape[1] + columns, summit.lead, "amax")
        state.gradient_margin = state.gradient_margin.scatter_reduce(0, rows, summit.lead, "amax")

    def _reconsider(self, rows: Tensor, leads: Tensor, smoothed: Tensor) -> None:
        """A smoothed run that clearly beats every other shows that the image is rugged after all."""
        state = self.state
        rest = state.leads.amax(1).scatter_reduce(0, rows[~smoothed], leads[~smoothed], "amax")
        enough = rest + 0.01 * (rest - state.start) + self.run.error
        state.rugged[rows[smoothed & (leads > enough[rows])]] = True

    def _note(self, rows: Tensor, summit: Summit) -> None:
        """A run towards one rival also shows how close the others have come."""
        state = self.state
        leads = self.run.goal[rows].lead(summit.logits, summit.logits.gather(1, state.rivals[rows]))
        state.leads.scatter_reduce_(0, rows[:, None].expand_as(leads), leads.nan_to_num(-torch.inf), "amax")

    def _query(self, queries: Queries) -> None:
        """Search without gradients, and go on from the point it ends at with them."""
        run, state = self.run, self.state
        by_gradients, by_square = state.gradient_margin - state.start, (state.square_margin - state.start).clamp_min(0)
        rows = where_true(by_square >= queries.rivalry * (by_gradients - 2 * run.error).clamp_min(0))
        if len(rows) == 0:
            return
        with run.stage(f"{SQUARE}, {queries.steps} queries"):
            branch = run.branch(rows)
            found = Square(steps=queries.steps, area=0.3).explore(branch)
            rows = branch.origin
            state.square_margin[rows] = torch.maximum(state.square_margin[rows], found.margin)
        if queries.steps >= 100:
            with run.stage(f"gradients after {queries.steps} queries"):
                self._note(rows, climb(branch, found.x, 10, stride=0.5))
