"""The one training loop, on Accelerate."""

import math
import time
from dataclasses import dataclass, replace
from functools import partial

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast
from torch import Tensor

from feint.core.checkpoint import Checkpoint, learning_state, restore_learning
from feint.core.findings import Finding
from feint.core.random import seeded
from feint.engine.isolation import autocast
from feint.engine.outputs import as_table
from feint.errors import InputError
from feint.generators.fitting import Advance, augmented, warmup_cosine
from feint.lipschitz.constraint import keep_orthogonal, renew_weights
from feint.training.objectives import Objective
from feint.training.state import Metrics, TrainState, training_mode

WEIGHT_DECAY = 0.05


@dataclass(frozen=True)
class Schedule:
    """`rate` is AdamW's peak learning rate, after a warm-up and before a cosine decay. `batch` is for all processes."""

    epochs: int
    batch: int
    rate: float
    augment: bool

    def __post_init__(self) -> None:
        if self.epochs < 1 or self.batch < 2 or not 0 < self.rate < math.inf:
            raise InputError("Training needs at least 1 epoch, a batch of at least 2, and a learning rate above 0.")


@dataclass(frozen=True)
class EpochProgress:
    """`loss` is the sum over the steps so far."""

    steps: int = 0
    loss: float = 0.0
    seconds: float = 0.0


class Loop:
    """Each step's randomness follows from the seed and its number, so a resumed run ends as an unbroken one would."""

    def __init__(self, accelerator: Accelerator, state: TrainState, objective: Objective, schedule: Schedule) -> None:
        self.accelerator, self.state, self.objective, self.schedule = accelerator, state, objective, schedule
        classifier = state.classifier
        weights = [weight for weight in classifier.parameters() if weight.requires_grad]
        groups = [
            {"params": [weight for weight in weights if weight.dim() > 1], "weight_decay": WEIGHT_DECAY},
            {"params": [weight for weight in weights if weight.dim() <= 1], "weight_decay": 0.0},
        ]
        self.optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
        if state.is_constrained:
            keep_orthogonal(classifier, self.optimiser)
        self._model, self._stepper = accelerator.prepare(classifier, self.optimiser)
        state.forward, state.all_reduce = self._forward, partial(accelerator.reduce, reduction="mean")

    def run(self, checkpoint: Checkpoint | None, advance: Advance) -> None:
        state, device = self.state, self.state.classifier.device
        with seeded(state.seed, device):
            for precise in (False, True):  # the fast path is chosen now, whether or not the run is resumed
                state.evaluator.scores(state.validation[0][:2], precise)
            self.objective.prepare(state)
        progress = EpochProgress()
        if checkpoint is not None and (stored := checkpoint.read()) is not None:
            groups, notes = stored
            with training_mode(self._model):
                restore_learning(groups, state.classifier, self.optimiser, state.memory)
            state.history = [Metrics(**metrics) for metrics in notes["history"]]
            state.findings = [Finding(**finding) for finding in notes["findings"]]
            progress = EpochProgress(**notes.get("progress", {}))
        checkpoint = checkpoint if self.accelerator.is_main_process else None
        first = state.history[-1].epoch + 1 if state.history else 0
        advance(max(0, first - 1) / self.schedule.epochs)
        for epoch in range(first, self.schedule.epochs + 1):
            start = time.perf_counter() - progress.seconds
            loss, progress = self._epoch(epoch, progress, checkpoint, advance) if epoch else None, EpochProgress()
            # Every process must take the same decisions, so each reviews the first one's model with the same seed.
            with seeded(state.seed + epoch, device):
                metrics = self.objective.review(state, epoch)
                state.history.append(replace(metrics, loss=loss, seconds=time.perf_counter() - start))
                if (turn := self.objective.attackers_turn(state)) is not None:
                    state.history.append(replace(turn, seconds=time.perf_counter() - start - state.history[-1].seconds))
            if checkpoint is not None:
                with training_mode(self._model):
                    self._store(checkpoint, progress)

    def _store(self, checkpoint: Checkpoint, progress: EpochProgress) -> None:
        state = self.state
        notes = {"history": state.history, "findings": state.findings, "progress": progress}
        checkpoint.write(learning_state(state.classifier, self.optimiser, state.memory), notes)

    def _epoch(self, epoch: int, earlier: EpochProgress, checkpoint: Checkpoint | None, advance: Advance) -> float:
        state, schedule, accelerator = self.state, self.schedule, self.accelerator
        device, start = state.classifier.device, time.perf_counter() - earlier.seconds
        train_set = self.objective.images(state)
        if train_set is not state.train_set:  # these were made by the model as it was when the epoch began
            checkpoint = None
        order = torch.randperm(len(train_set), generator=torch.Generator().manual_seed(hash((state.seed, epoch))))
        # Equal parts, so that none is left with a single image, on which batch norm fails.
        batches = order.tensor_split(max(1, len(order) // max(schedule.batch, 2 * accelerator.num_processes)))
        total = torch.tensor(earlier.loss, device=device)
        advance(earlier.steps / len(batches) / schedule.epochs)
        with training_mode(self._model):
            for number in range(earlier.steps, len(batches)):
                state.done = (epoch - 1 + number / len(batches)) / schedule.epochs
                rows = batches[number][accelerator.process_index :: accelerator.num_processes]
                with seeded(hash((state.seed, epoch, number, accelerator.process_index)), device):
                    total += self._step(*train_set.batch(rows, device))
                advance(1 / len(batches) / schedule.epochs)
                if checkpoint is not None and checkpoint.is_due:
                    self._store(checkpoint, EpochProgress(number + 1, float(total), time.perf_counter() - start))
            renew_weights(state.classifier)
        if not math.isfinite(mean := float(total) / len(batches)):
            raise InputError(f"The loss became {mean} in epoch {epoch}; try a lower learning rate.")
        return mean

    def _step(self, x: Tensor, y: Tensor) -> Tensor:
        """It leaves every process with the same state, so that the first one's checkpoint serves them all."""
        state, schedule = self.state, self.schedule
        loss = self.objective.loss(state, augmented(x) if schedule.augment else x, y)
        for group in self.optimiser.param_groups:
            group["lr"] = schedule.rate * warmup_cosine(state.done)
        self._stepper.zero_grad()
        self.accelerator.backward(loss)
        self._stepper.step()
        if self.accelerator.num_processes > 1:
            broadcast(list(state.classifier.buffers()))
        return state.all_reduce(loss.detach())

    def _forward(self, x: Tensor) -> Tensor:
        own_choice = self.state.evaluator.reduced and self.accelerator.mixed_precision == "no"
        with autocast(x.device, own_choice):
            scores = self._model(x)
        return self.state.evaluator.info.reading.logits(as_table(scores, len(x)))
