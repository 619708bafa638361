"""Training a copy of a model, and the audits before and after."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import cast
from unittest.mock import patch

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState, PartialState
from torch import Tensor
from torch.nn.utils import parametrize

from feint.auditing.audit import Audit
from feint.core.batch import Batch, split
from feint.core.checkpoint import Checkpoint
from feint.core.classifier import Classifier, choose_device
from feint.core.findings import Finding
from feint.core.modules import copied
from feint.core.norms import L2, LINF, get_norm
from feint.core.random import seeded
from feint.core.result import Reported, Result
from feint.core.threat import Threat
from feint.errors import InputError
from feint.generators.fitting import Advance, TrainingSet
from feint.lipschitz.constraint import constrain, release
from feint.models.networks import Architecture, Network, is_lipschitz
from feint.search.block import search_all
from feint.search.job import Job
from feint.training import Objective, export
from feint.training.certifiable import HKRObjective
from feint.training.collapse import collapse
from feint.training.loop import Loop, Schedule
from feint.training.state import Metrics, TrainState, load_weights, training_mode, weights_of

NEW = "new:"
MOST_AUDITED, MOST_VALIDATED = 1000, 256
FINE_TUNING_LEARNING_RATE, NEW_LEARNING_RATE = 3e-4, 4e-3
# Without batch norm, a higher learning rate leaves dead ReLUs. Orthogonal weights can take a higher one.
LEARNING_RATES = {"new:lenet": 1e-3, "new:mlp": 5e-4, "new:lipschitz-cnn": 1.5e-2}


@dataclass(frozen=True)
class Trained(Reported):
    """`before` and `after` are audits on held-out images. Under a launcher only the first process has them."""

    model: Classifier
    history: list[Metrics]
    warnings: list[Finding]
    trained_on: int
    before: Result | None
    after: Result | None

    @property
    def conclusive(self) -> bool:
        is_settled = self.after is None or self.after.conclusive
        return is_settled and not any(finding.inconclusive for finding in self.warnings)


@dataclass(frozen=True)
class Plan:
    objective: Objective
    threat: Threat
    schedule: Schedule
    seed: int

    @classmethod
    def of(
        cls,
        objective: Objective,
        norm: str,
        eps: float,
        *,
        model: object,
        epochs: int | None,
        batch: int,
        rate: float | None,
        augment: bool,
        seed: int,
    ) -> "Plan":
        threat = Threat(get_norm(norm), eps)
        if threat.norm not in (LINF, L2) or not eps:
            raise InputError("Training needs the norm linf or l2, and an eps above 0 for its audit.")
        fresh = isinstance(model, str) and model.startswith(NEW)
        if fresh and objective.name == "deepfool":
            raise InputError("deepfool fine-tunes a model that is trained already; train one with standard first.")
        if rate is None:
            usual = LEARNING_RATES.get(str(model), NEW_LEARNING_RATE) if fresh else FINE_TUNING_LEARNING_RATE
            rate = usual * objective.learning_rate_factor
        epochs = objective.usual_epochs if epochs is None else epochs
        return cls(objective, threat, Schedule(epochs, batch, rate, augment), seed)


def new_network(spec: str, shape: torch.Size, classes: int, seed: int) -> Network:
    with seeded(seed, torch.device("cpu")):
        return Network(Architecture(spec.removeprefix(NEW), (shape[0], shape[1], shape[2]), max(2, classes)))


@contextmanager
def launched() -> Iterator[Accelerator]:
    """This process's part in the run. Under a launcher, the processes find each other here.

    Accelerate keeps its settings in globals that every later Accelerator must agree with, so those are put back.
    """
    with ExitStack() as stack:
        for kind in (AcceleratorState, PartialState, GradientState):
            stack.enter_context(patch.dict(kind._shared_state, clear=True))
        yield Accelerator(device_placement=False, cpu=choose_device().type == "cpu")


def train_copy(
    accelerator: Accelerator,
    original: Classifier,
    learning: Iterable[Batch],
    judging: Callable[[], Iterable[Batch]],
    plan: Plan,
    checkpoint: Checkpoint | None,
    advance: Advance,
) -> Trained:
    """The model is written to the checkpoint's folder."""
    if original.access != "gradients" or not list(original.parameters()):
        raise InputError("Training needs a PyTorch model with weights.")
    is_constrained = is_lipschitz(original.model) or any(map(parametrize.is_parametrized, original.modules()))
    if isinstance(plan.objective, HKRObjective) and not is_constrained:
        raise InputError(
            f"{plan.objective.name} has no minimum unless the network is constrained: use new:lipschitz-cnn, "
            "new:lipschitz-mlp, or deel-torchlip's layers."
        )
    data = TrainingSet.of(learning)
    device = accelerator.device if accelerator.num_processes > 1 else original.device
    kept, validation = map(torch.tensor, split(len(data), 0.05, plan.seed, MOST_VALIDATED))
    if len(kept) < 2 * accelerator.num_processes:
        raise InputError(f"There are too few images to train on: {len(kept)}.")
    with torch.inference_mode(False), torch.enable_grad():
        with seeded(plan.seed, device):
            classifier = _trainable(original, device)
        sample = data.batch(validation, device)
        with seeded(plan.seed, device):
            state = TrainState(classifier, plan.threat.norm, plan.threat.eps or 0, data.take(kept), sample, plan.seed)
        state.evaluator.require_class(int(data.classes.max()))
        Loop(accelerator, state, plan.objective, plan.schedule).run(checkpoint, advance)
    classifier = accelerator.unwrap_model(classifier, keep_fp32_wrapper=False)
    if state.is_constrained:
        release(classifier.model)
    classifier, differences = _as_stored(classifier, original, sample[0][:16])
    state.findings += differences
    if not accelerator.is_main_process:
        return Trained(classifier, state.history, state.findings, len(kept), None, None)
    if checkpoint is not None:
        state.findings += export.write_model(checkpoint.path.parent, classifier, data.pixels(slice(2), device))
    job = Job(Audit(), (plan.threat,), "first", plan.seed)
    before, after = (search_all(job, model, judging(), images=False) for model in (original, classifier))
    state.findings += collapse(after.clean_prediction, after.labels, classifier.class_names)
    return Trained(classifier, state.history, state.findings, len(kept), before, after)


def _copy(original: Classifier, device: torch.device) -> Classifier:
    """In eval mode. Weights that the user froze stay frozen, unless all are."""
    with torch.inference_mode(False), training_mode(classifier := copied(original)):
        if classifier.dtype != torch.float64:
            classifier.float()
        if not any(weight.requires_grad for weight in classifier.parameters()):
            classifier.requires_grad_()
        return classifier.to(device)


def _trainable(original: Classifier, device: torch.device) -> Classifier:
    with training_mode(classifier := _copy(original, device)):
        if is_lipschitz(classifier.model):
            if export.is_altered(classifier.model):
                raise InputError(
                    "The 1-Lipschitz constraint would undo pruning and hooks; remove them before training."
                )
            constrain(cast(Network, classifier.model))
        elif (isinstance(classifier.model, Network) or classifier.hub) and not export.is_altered(classifier.model):
            classifier.to(memory_format=torch.channels_last)  # a user's own code may view its features flat
    return classifier


def _as_stored(trained: Classifier, original: Classifier, images: Tensor) -> tuple[Classifier, list[Finding]]:
    """The original with the trained weights. So the model that is audited and returned is the one that is stored."""
    with seeded(0, trained.device):
        load_weights(stored := _copy(original, trained.device), weights_of(trained))
    if export.answer_alike(trained, stored, images):
        return stored, []
    cause = "Training changed something in the model that its state_dict lacks, such as a cache or a running mean."
    remedy = "That is lost, and the audit is of the stored weights. Keep it in a buffer, or clear a cache in train()."
    return stored, [Finding("unsaved-state", cause, remedy)]
