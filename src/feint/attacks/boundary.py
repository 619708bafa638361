import math
from dataclasses import dataclass

from feint.attacks.decision_based import DecisionBased, towards_image
from feint.core.rows import where_true
from feint.core.settings import setting
from feint.search.run import Run, State

TRIALS = 4


@dataclass(frozen=True, kw_only=True)
class Boundary(DecisionBased):
    """Boundary attack: a random step along the sphere, and a small one towards the image (Brendel et al., 2018).

    Four steps are tried at once. The step towards the image is tied to the square of the other, and
    both adapt after every round.
    """

    name = "boundary"
    norms = ("l2",)

    step_size: float = setting(0.1, "the first step along the sphere, as a share of the distance")
    pull: float = setting(0.5, "the step towards the image, as a multiple of that share's square")
    acceptance: float = setting(0.3, "the share of steps that should keep the label")

    def minimise(self, run: Run, state: State, steps: int) -> None:
        state.x = towards_image(run, state.x, 8)
        state.step = run.images.new_full((len(run), 1, 1), self.step_size)
        run.propose(state.x)
        shape = run.images.shape[1:]
        for number in run.steps(steps // TRIALS + 1):
            delta = (state.x - run.images).flatten(1)[:, None]
            squared = delta @ delta.mT
            noise = run.noise(TRIALS, shape).flatten(2)
            # The next point is keep * delta + spread * noise: the noise's own part along delta is taken back.
            shrink = (1 - self.pull * state.step.square()) * (1 + state.step.square()).rsqrt()
            spread = shrink * state.step * (squared / math.prod(shape)).sqrt()
            keep = shrink - spread * (noise @ delta.mT) / squared.clamp_min(1e-30)
            trials = noise.mul_(spread).addcmul_(keep, delta).unflatten(2, shape).add_(run.images[:, None]).clamp_(0, 1)
            fooled = run.fools(trials).to(state.step.dtype)
            any_fooled, first = fooled.max(1)
            rows = where_true(any_fooled > 0)
            state.x[rows] = trials[rows, first[rows]]
            state.step = (state.step * (0.5 * (fooled.mean(1) - self.acceptance)).exp().view(-1, 1, 1)).clamp(1e-4, 0.5)
            run.propose(state.x, (run.remaining <= 0) | (number % 4 == 0))
