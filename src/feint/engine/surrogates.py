"""Models that an attacker has the gradients of, to make examples or fit perturbations on."""

from dataclasses import replace

from torch import Tensor, nn

from feint.core.batch import Batch
from feint.core.classifier import Classifier
from feint.core.goal import temperature
from feint.core.modules import moved
from feint.core.result import wilson_interval
from feint.engine.accuracy import AccuracyCheck
from feint.engine.evaluator import Evaluator
from feint.errors import InputError


class _Resizing(nn.Module):
    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier, self.training = classifier, classifier.training

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.classifier.fitted(x))


def surrogate(classifier: Classifier, sample: Tensor) -> Evaluator:
    """An evaluator for images like `sample`, which may have been prepared for another model."""
    if classifier.access != "gradients":
        raise InputError(f"This needs a PyTorch model with gradients, not one that gives only {classifier.access}.")
    if classifier.fitted(sample[:1]).shape[1:] != sample.shape[1:]:
        classifier = Classifier(_Resizing(classifier), precision=classifier.precision, batch_size=classifier.batch_size)
    return Evaluator(classifier, sample, seed=None, judges=False)


def prepare_for_fitting(model: Evaluator) -> None:
    """Huge or tiny logits are brought to the usual scale.

    A fit with nothing to learn from would seem to show that the model is sturdy, so it is refused.
    """
    if model.info.constant:
        raise InputError("The model's scores do not change with the image.")
    if not model.has_gradient():
        raise InputError("The model gives no gradient, not even by BPDA.")
    model.temperature = float(temperature(model.reference).median())


def labelled_by(model: Evaluator, batch: Batch, check: AccuracyCheck | None = None) -> Batch:
    """The images that the model has an answer for, with those answers as their labels."""
    answers = model.prediction(model.scores(moved(batch.images, model.device))).cpu()
    if check is not None:
        check(answers, batch.labels)
    return replace(batch, labels=answers).take(answers >= 0)


def require_agreement(model: Evaluator, images: Tensor, answers: Tensor) -> None:
    """Examples from a model that sees images otherwise do not transfer, so the audited one would look sturdy."""
    model.require_class(int(answers.max()))
    with model.active():
        share = float((model.scores(moved(images, model.device)).argmax(1).cpu() == answers.cpu()).float().mean())
    if share < (1 + 1 / model.classes) / 2 and wilson_interval(share, len(images))[1] < 0.75:
        raise InputError(
            f"A surrogate gives the expected class for only {share:.0%} of {len(images)} images. It needs the same "
            "classes in the same order, and its own preprocessing: --mean and --std describe MODEL alone, so let "
            "the surrogate's factory return feint.Classifier(network, mean=..., std=...)."
        )
