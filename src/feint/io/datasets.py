"""Every DATA that the command line takes, as a stream of batches for one model."""

import copy
import itertools
import random
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from feint import demo
from feint.core.aids import Donors
from feint.core.batch import Batch, block_size
from feint.core.chance import Watch
from feint.core.classifier import Classifier
from feint.core.digests import digest, file_digest
from feint.core.execution.evaluator import Evaluator
from feint.core.execution.isolation import borrowed
from feint.errors import InputError
from feint.io import arrays, folders, parquet, tables
from feint.io.classes import UNKNOWN, ClassMap
from feint.io.images import UnreadableImage, is_image
from feint.io.models import input_channels
from feint.io.sources import Loader, Source
from feint.io.stored import Unjudged

MOST_AT_ONCE = 1024
UNREADABLE = "the file could not be read"
FORMS = f"a folder, an image, a labels .csv, an .npz, a .parquet, demo:fashion, {', '.join(arrays.NAMED_SETS)}"


def is_named(spec: str, root: Path | None) -> bool:
    return spec in arrays.NAMED_SETS and (root is not None or not Path(spec).exists())


def open_source(spec: str, root: Path | None = None, train: bool = False) -> Source:
    """`train` takes the training split of a data set that is given by name."""
    path = Path(spec)
    if spec.startswith("demo:") and spec[5:] in demo.DATA:
        return arrays.from_npz(demo.DATA[spec[5:]])
    if is_named(spec, root):
        return arrays.from_torchvision(spec, root, train)
    if (path / "labels.csv").is_file() and not folders.has_class_folders(path):
        return tables.from_table(path / "labels.csv")
    if not folders.has_images(path) and (shards := parquet.shards_of(path)):
        return parquet.from_parquet(shards)
    if path.is_dir():
        return folders.from_folder(path)
    if not path.is_file():
        raise InputError(f"There is no data at {spec}; DATA is {FORMS}.")
    if path.suffix.lower() == ".npz":
        return arrays.from_npz(path)
    if path.suffix.lower() in (".csv", ".tsv", ".txt"):
        return tables.from_table(path)
    if is_image(path.name):
        return folders.from_image(path)
    raise InputError(f"{spec} is not a kind of data that feint reads; DATA is {FORMS}.")


class DataSet:
    """`limit` takes a sample, by `seed`, from all over the source. Only a block or two of pixels is ever held."""

    def __init__(self, source: Source, classifier: Classifier, limit: int | None = None, seed: int = 0) -> None:
        if limit is not None and limit < 1:
            raise InputError(f"--limit must be at least 1, not {limit}.")
        self.source, self.classifier = source, classifier
        count = len(source.names)
        self.indices = sorted(random.Random(seed).sample(range(count), min(count, limit or count)))
        self._channels = input_channels(classifier)
        self.shape = self._first_image.shape
        self._channels = self.shape[0]
        self._classes = ClassMap(classifier.class_names, self._count_classes)
        self.labels = None if source.labels is None else self._numbers(source.labels)
        self.targets: Tensor | None = None
        if self.labels is not None and source.has_file_per_image:
            self._refuse_contradictions(self.labels)

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def class_names(self) -> Sequence[str] | None:
        return self._classes.names or self.source.class_names

    def subset(self, places: Sequence[int]) -> "DataSet":
        part = copy.copy(self)
        part.indices = [self.indices[place] for place in places]
        return part

    def readable(self, unjudged: list[Unjudged]) -> Iterator[Batch]:
        """The images that can be read. The others are added to `unjudged`."""
        for batch in self.batches():
            pairs = zip(batch.indices.tolist(), batch.errors or (), strict=True)
            unjudged += [Unjudged(name=self.name(index), cause=error) for index, error in pairs if error]
            if len(real := batch.readable()):
                yield real

    def unjudged(self, errors: Sequence[str]) -> list[Unjudged]:
        """From one entry per image."""
        pairs = zip(self.indices, errors, strict=True)
        return [Unjudged(name=self.name(index), cause=error) for index, error in pairs if error]

    def name(self, index: int) -> str:
        """A file name may hold bytes that are no text."""
        return self.source.names[index].encode(errors="backslashreplace").decode()

    def class_name(self, number: int) -> str:
        names = self.class_names or ()
        return names[number] if number < len(names) else str(number)

    def file_stem(self, index: int) -> str:
        """A safe and unique name for a file made from this image."""
        stem = re.sub(r"[^\w-]", "_", Path(self.source.names[index]).stem, flags=re.ASCII)[:80]
        return stem if stem == str(index) else f"{index}-{stem}"

    def aim(self, target: str) -> None:
        """Give every image a target: a class by number or name, or `column` for the data's own."""
        if target != "column":
            number = ClassMap(self.class_names, self._count_classes).resolve([target], lambda _: "--target")[target]
            self.targets = torch.full((len(self.source.names),), number)
        elif self.source.targets is None:
            raise InputError("--target column needs a labels table with a target column, or `targets` in an .npz.")
        else:
            self.targets = self._numbers(self.source.targets)

    def one_target(self) -> int | None:
        if self.targets is not None and len(self.targets.unique()) > 1:
            raise InputError("--target must be one class for all the images here.")
        return None if self.targets is None else int(self.targets[0])

    def fingerprint(self) -> str:
        files = self.source.files
        files = [files[index] for index in self.indices] if self.source.has_file_per_image else files
        columns = [None if values is None else values.tolist() for values in (self.labels, self.targets)]
        return digest(repr((self.source.names, self.indices, list(map(file_digest, files)), columns)).encode())

    def batches(self, indices: Sequence[int] | None = None, size: int | None = None) -> Iterator[Batch]:
        """The next block is decoded while the caller works on this one."""
        indices = self.indices if indices is None else indices
        size = size or min(MOST_AT_ONCE, block_size(self.shape.numel(), self.classifier.device))
        loaders = self.source.loaders(indices)
        pool = ThreadPoolExecutor(min(8, torch.get_num_threads()))
        try:
            ahead = self._start(pool, loaders, size)
            for start in range(0, len(indices), size):
                loaded, ahead = [image for group in ahead for image in group], self._start(pool, loaders, size)
                yield self._batch(indices[start : start + size], loaded)
        finally:
            pool.shutdown(cancel_futures=True)

    @property
    def donors(self) -> Donors:
        """All of the source, also outside the sample."""
        return Donors.of(len(self.source.names), self.labels, lambda indices: self.pixels(indices.tolist()))

    def pixels(self, indices: Sequence[int]) -> Tensor:
        return torch.cat([batch.images for batch in self.batches(indices)])

    def sample(self) -> Batch:
        """The first two images that can be read."""
        loaded = zip(self.indices, map(self._load, self.source.loaders(self.indices)), strict=True)
        readable = dict(itertools.islice(((index, image) for index, image in loaded if isinstance(image, Tensor)), 2))
        return self._batch(list(readable), list(readable.values()))

    def watch(self, allow_chance: bool) -> Watch:
        return Watch(len(self), lambda stride: self.batches(self.indices[::stride]), allow_chance)

    def _start(self, pool: ThreadPoolExecutor, loaders: Iterator[Loader], size: int) -> Iterator[list[Tensor | str]]:
        block, step = list(itertools.islice(loaders, size)), -(-size // 8)
        groups = [block[start : start + step] for start in range(0, len(block), step)]
        return pool.map(lambda group: list(map(self._load, group)), groups)

    def _load(self, loader: Loader) -> Tensor | str:
        try:
            image = loader(self.classifier.geometry, self._channels)
        except UnreadableImage as error:
            return f"{UNREADABLE} ({error})"
        return image / 255 if image.dtype == torch.uint8 else image

    def _batch(self, indices: Sequence[int], loaded: list[Tensor | str]) -> Batch:
        for index, image in zip(indices, loaded, strict=True):
            if isinstance(image, Tensor) and image.shape != self.shape:
                sizes = [f"{shape[1]}x{shape[2]}" for shape in (image.shape, self.shape)]
                raise InputError(
                    f"{self.source.names[index]} is {sizes[0]} but the first image is {sizes[1]}; "
                    "give the model's input size with --size."
                )
        rows = torch.tensor(indices)
        return Batch(
            torch.stack([image if isinstance(image, Tensor) else torch.zeros(self.shape) for image in loaded]),
            rows,
            None if self.labels is None else self.labels[rows],
            None if self.targets is None else self.targets[rows],
            [image if isinstance(image, str) else "" for image in loaded],
        )

    @cached_property
    def _first_image(self) -> Tensor:
        problems = []
        for image in map(self._load, self.source.loaders(self.indices)):
            if isinstance(image, Tensor):
                return image
            problems.append(image)
        raise InputError(f"None of the images can be used; for {self.source.names[self.indices[0]]}, {problems[0]}.")

    def _count_classes(self) -> int:
        with borrowed(self.classifier, 0):
            evaluator = Evaluator(self.classifier, self._first_image[None])
        return UNKNOWN if evaluator.open_ended else evaluator.classes

    def _numbers(self, texts: Sequence[str]) -> Tensor:
        place = self.source.place
        if "" in texts:
            raise InputError(f"{place(texts.index(''))} has no target.")
        numbers = self._classes.resolve(texts, lambda text: place(texts.index(text)), self.source.class_names)
        return torch.tensor([numbers[text] for text in texts])

    def _refuse_contradictions(self, labels: Tensor) -> None:
        first: dict[str, int] = {}
        numbers, place = labels.tolist(), self.source.place
        for index, name in enumerate(self.source.names):
            if numbers[earlier := first.setdefault(name, index)] != numbers[index]:
                raise InputError(f"{place(index)} gives {name} a second class. {place(earlier)} has the first.")
