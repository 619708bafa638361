"""Asking an unmodified model for its answers."""

from torch import Tensor

from feint.core.batch import Batch
from feint.core.classifier import Classifier
from feint.core.modules import moved
from feint.engine.accuracy import AccuracyCheck
from feint.engine.evaluator import Evaluator
from feint.engine.isolation import borrowed


class Predictor:
    """Takes images that were prepared for any model."""

    def __init__(self, classifier: Classifier, seed: int = 0) -> None:
        self.classifier, self.seed = classifier, seed
        self.evaluator: Evaluator | None = None

    def __call__(self, images: Tensor) -> Tensor:
        """The classes; -1 where the model gave none."""
        with borrowed(self.classifier, self.seed):
            x = self.classifier.fitted(moved(images, self.classifier.device))
            self.evaluator = self.evaluator or Evaluator(self.classifier, x)
            return self.evaluator.answers(x).to(images.device)

    def check(self, batch: Batch, watch: AccuracyCheck) -> None:
        """Raises if the answers are no better than guesses."""
        answers = self(batch.images)
        assert self.evaluator is not None
        watch.see(self.evaluator, answers, batch.labels)
