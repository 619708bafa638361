"""The audit as an attack."""

from dataclasses import dataclass

from torch import Tensor

from feint.attacks import APGD, SigmaZero, SparseRS
from feint.auditing.black_box import black_box_audit, transfer
from feint.auditing.bounded import SQUARE, bounded_audit
from feint.auditing.efforts import EFFORTS, TRANSFERS, EffortName
from feint.auditing.minimal import minimise
from feint.auditing.proofs import proven_radius
from feint.core.access import Access
from feint.core.findings import Finding
from feint.core.result import Stage
from feint.core.settings import setting
from feint.core.threat import Threat
from feint.engine.evaluator import Evaluator
from feint.errors import InputError
from feint.search.attack import Attack
from feint.search.run import Run


@dataclass(frozen=True, kw_only=True)
class Audit(Attack):
    """An ensemble of attacks, each on the images that survived the ones before it."""

    name = "audit"
    norms = ("linf", "l2", "l1", "l0")
    minimises = True
    needs = "labels"
    adapts = True
    can_target = False

    effort: EffortName = setting("standard", "how hard to try")

    def require(self, threat: Threat, targeted: bool, access: Access) -> None:
        super().require(threat, targeted, access)
        if access == "labels" and threat.norm.name in ("l1", "l0") and threat.eps != 0:
            raise InputError(f"From labels alone the audit works in linf and l2, not in {threat.norm.name}.")

    def search(self, run: Run) -> None:
        if run.access != "gradients":
            return black_box_audit(run, self.effort)
        bounded_audit(run, EFFORTS[self.effort])
        sparse_attack = {"l1": APGD(loss="margin"), "l0": SigmaZero(steps=200)}.get(run.norm.name)
        if sparse_attack is not None and self.effort != "quick" and run.prune():
            with run.stage(sparse_attack.name):
                sparse_attack.search(run.branch())
        if run.surrogates and run.prune():
            with run.stage("transfer"):
                transfer(run, TRANSFERS[self.effort])

    def search_smallest(self, run: Run) -> None:
        if run.access != "gradients":
            return black_box_audit(run, self.effort)
        minimise(run, self.effort, self._at_one_eps)

    def _at_one_eps(self, run: Run) -> None:
        Audit(effort="quick").search(run)
        if run.norm.name == "l0" and self.effort != "quick" and run.prune():  # gradients say little about a few pixels
            SparseRS(steps=600).search(run)

    def proven(self, evaluator: Evaluator, images: Tensor, labels: Tensor, threat: Threat) -> Tensor | None:
        return proven_radius(evaluator, images, labels, threat)

    def findings(self, stages: list[Stage]) -> list[Finding]:
        by_square = sum(stage.broken for stage in stages if stage.name.startswith(SQUARE))
        if by_square <= 0.01 * sum(stage.broken for stage in stages):
            return []
        cause = (
            f"Search without gradients broke {by_square} of the images that had survived the gradient attacks, "
            "which is a sign of gradient masking."
        )
        remedy = "Images on which it did better got more queries; an attack made for this model may find more."
        return [Finding("queries-beat-gradients", cause, remedy, inconclusive=True)]
