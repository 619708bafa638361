"""Noticing a model that has learnt to give one class whatever the image."""

from collections.abc import Sequence

from torch import Tensor

from feint.core.findings import Finding

NEARLY_ALL = 0.9


def collapse(predictions: Tensor, labels: Tensor, class_names: Sequence[str] | None) -> list[Finding]:
    """`predictions` are on clean images, and -1 where there is none.

    On unbalanced data a good model gives the majority's class to most images too, but not to those of other classes.
    """
    predictions, labels = (values.cpu()[predictions.cpu() >= 0] for values in (predictions, labels))
    if len(predictions) == 0:
        return []
    commonest = int(predictions.bincount().argmax())
    given, own = predictions == commonest, labels == commonest
    if own.all() or min(given.float().mean(), given[~own].float().mean()) < NEARLY_ALL:
        return []
    name = f" ({class_names[commonest]})" if class_names and commonest < len(class_names) else ""
    cause = (
        f"The trained model gives the class {commonest}{name} to {int(given.sum()):,} of {len(given):,} held-out "
        f"images, and {own.float().mean():.0%} have that label."
    )
    remedy = "Try a smaller eps, another learning rate, more epochs or balanced classes."
    return [Finding("collapse", cause, remedy, inconclusive=True)]
