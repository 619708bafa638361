"""What a search showed about the model as a whole, in a form that adds up over blocks and processes."""

from dataclasses import dataclass, field, replace


@dataclass
class Passes:
    """Images through the model."""

    forward: int = 0
    backward: int = 0

    @property
    def total(self) -> int:
        return self.forward + self.backward

    def __add__(self, other: "Passes") -> "Passes":
        return Passes(self.forward + other.forward, self.backward + other.backward)

    def __sub__(self, other: "Passes") -> "Passes":
        return Passes(self.forward - other.forward, self.backward - other.backward)


@dataclass(frozen=True, kw_only=True)
class Observations:
    classes: int = 0
    labelled: bool = True
    squash: str | None = None  # the call that the model ends in
    probabilities: bool = False
    noisy: bool = False
    constant: bool = False
    per_image: bool = False  # its answers depend on the batch
    stateful: bool = False
    unnamed_access: bool = False  # it shows less than the attacker whom the user named would see
    reduced: bool = False  # the search used bfloat16
    blockers: str = ""  # the calls without a gradient, for which BPDA was used
    linear_bpda: bool = False
    spread: float = 0.0  # the ranges of the clean logits, summed over the `answered` images
    answered: int = 0
    blind: int = 0  # images that gave no gradient at all
    cut_short: int = 0  # survivors whose search ran out of queries
    failures: int = 0  # calls that raised, the last with `cause`
    cause: str = ""
    down: bool = False
    passes: Passes = field(default_factory=Passes)
    setup: Passes = field(default_factory=Passes)

    def __add__(self, later: "Observations") -> "Observations":
        """The set-up counts once, so that a run's figures do not depend on how many processes it took."""
        sums = "spread", "answered", "blind", "cut_short", "failures", "passes"
        once = "reduced", "blockers", "linear_bpda", "cause", "down"
        return replace(
            self,
            classes=max(self.classes, later.classes),
            setup=max(self.setup, later.setup, key=lambda passes: passes.total),
            **{name: getattr(self, name) + getattr(later, name) for name in sums},
            **{name: getattr(later, name) or getattr(self, name) for name in once},
        )
