"""The audit of a model that gives only scores or labels."""

from torch import Tensor

from feint.attacks import CGBA, RayS, SparseRS, Square
from feint.auditing.efforts import QUERIES, TRANSFERS, EffortName
from feint.auditing.transfer import transfer
from feint.core.norms import L2, LINF
from feint.search.run import Run

# Scores that are rounded or saturated stop moving. The labels may yet show a way.
PATIENCE = 40


def by_queries(parent: Run, effort: EffortName) -> None:
    steps = parent.allowance(QUERIES[effort])
    run = parent.branch(queries=steps)
    state, is_dense = run.state(), run.norm in (LINF, L2)
    if run.surrogates and (run.bounded or is_dense):
        with run.stage("transfer"):
            state.start = transfer(run, TRANSFERS[effort]) if run.bounded else _far_transfer(run)
    if not run.prune():
        return
    if not is_dense:
        with run.stage(SparseRS.name):
            sparse = SparseRS(steps=steps if run.bounded else max(1, steps // 8))
            (sparse.search if run.bounded else sparse.search_smallest)(run)
        return
    if run.bounded and run.access == "scores":
        with run.stage(Square.name):
            Square(steps=steps).explore(run.branch(), vars(state).get("start"), PATIENCE)
    if run.prune():
        walk = (RayS if run.norm is LINF else CGBA)(steps=steps)
        scales = (2, 4, 8) if run.surrogates else ()
        with run.stage(walk.name):
            walk.approach(run, [run.images.lerp(state.start, scale).clamp_(0, 1) for scale in scales])


def _far_transfer(run: Run) -> Tensor:
    """Without a bound: an example at 8/255 per pixel, or the same length in l2."""
    return transfer(run.branch(eps=run.norm.size(run.images * 0 + 8 / 255)), 1)
