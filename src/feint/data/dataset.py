"""Images for one model, from wherever they come, as a stream of batches."""

import copy
import random
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from feint.core.batch import Batch, block_size, whole_numbers
from feint.core.classifier import Classifier
from feint.core.findings import Unjudged
from feint.data.classes import ClassMap
from feint.errors import InputError

MOST_AT_ONCE = 1024
ClassCounter = Callable[[Tensor], int]


class DataSet(ABC):
    """`indices` are the images in use: all `count`, or a seeded sample. `labels` and `targets` cover all of them."""

    shape: torch.Size
    labels: Tensor | None
    labelled: bool

    def __init__(
        self, spec: str, count: int, classifier: Classifier, count_classes: ClassCounter, limit: int | None, seed: int
    ) -> None:
        self.spec, self.count, self.classifier = spec, count, classifier
        self.indices: Sequence[int] = range(count)
        if limit is not None and limit < count:
            self.indices = sorted(random.Random(seed).sample(range(count), limit))
        self.targets: Tensor | None = None
        self.classes = ClassMap(classifier.class_names, lambda: count_classes(self.sample(1)))

    @abstractmethod
    def read(self, blocks: Sequence[Sequence[int]]) -> Iterator[Batch]:
        """A batch for each block of rising indices, without targets."""

    @abstractmethod
    def sample(self, count: int = 2) -> Tensor:
        """The first images that can be read."""

    @abstractmethod
    def fingerprint(self) -> str: ...

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def class_names(self) -> Sequence[str] | None:
        return self.classes.names

    def name(self, index: int) -> str:
        return str(index)

    def batches(self, indices: Sequence[int] | None = None, size: int | None = None) -> Iterator[Batch]:
        indices = self.indices if indices is None else indices
        size = size or min(MOST_AT_ONCE, block_size(self.shape.numel(), self.classifier.device))
        for batch in self.read([indices[start : start + size] for start in range(0, len(indices), size)]):
            yield batch if self.targets is None else replace(batch, targets=self.targets[batch.indices])

    def every(self, stride: int) -> Iterator[Batch]:
        return self.batches(self.indices[::stride])

    def spread(self, count: int) -> Batch:
        """At most so many readable images from all over the data."""
        return next(self.batches(self.indices[:: -(-len(self) // count)], count)).readable()

    def pixels(self, indices: Sequence[int]) -> Tensor:
        return torch.cat([batch.images for batch in self.batches(indices)])

    def aim(self, target: Any) -> None:
        """Give every image a target: one class by number or name, a class for each, or `column` for the data's own."""
        if isinstance(target, str) and target == "column":
            self.targets = self.own_targets()
            return
        if isinstance(target, str):
            named = ClassMap(self.class_names, lambda: self.classes.count)
            target = named.resolve([target], lambda _: "--target")[target]
        targets = [target] * self.count if isinstance(target, Integral) else target
        self.targets = whole_numbers(targets, self.count, "targets")

    def own_targets(self) -> Tensor:
        raise InputError("--target column needs a labels table with a target column, or `targets` in an .npz.")

    def shares_images(self, other: "DataSet") -> bool:
        return False

    def subset(self, places: Sequence[int]) -> Self:
        part = copy.copy(self)
        part.indices = [self.indices[place] for place in places]
        return part

    def readable(self, unjudged: list[Unjudged], most: int | None = None) -> Iterator[Batch]:
        """The images that can be read. The others are added to `unjudged`."""
        for batch in (part for whole in self.batches() for part in whole.blocks(most or len(whole))):
            pairs = zip(batch.indices.tolist(), batch.errors or (), strict=False)
            unjudged += [Unjudged(name=self.name(index), cause=error) for index, error in pairs if error]
            if len(real := batch.readable()):
                yield real

    def unjudged(self, errors: Sequence[str]) -> list[Unjudged]:
        """From one entry per image."""
        pairs = zip(self.indices, errors, strict=True)
        return [Unjudged(name=self.name(index), cause=error) for index, error in pairs if error]

    def class_name(self, number: int) -> str:
        names = self.class_names or ()
        return names[number] if number < len(names) else str(number)

    def file_stem(self, index: int) -> str:
        """A safe and unique name for a file made from this image."""
        stem = re.sub(r"[^\w-]", "_", Path(self.name(index)).stem, flags=re.ASCII)[:80]
        return stem if stem == str(index) else f"{index}-{stem}"

    def one_target(self) -> int | None:
        if self.targets is not None and len(self.targets.unique()) > 1:
            raise InputError("--target must be one class for all the images here.")
        return None if self.targets is None else int(self.targets[0])
