"""Every DATA that the command line takes, as a stream of batches for one model."""

import copy
import hashlib
import itertools
import math
import os
import random
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from feint import demo
from feint.core.batch import Batch, block_size
from feint.core.classifier import Classifier
from feint.core.digests import file_digest
from feint.data import arrays, folders, parquet, tables
from feint.data.classes import UNKNOWN, ClassMap
from feint.data.images import UnreadableImage, is_image
from feint.data.ranges import FEWEST_SEEN, PixelRange
from feint.data.sources import Loader, Source
from feint.data.splits import choose_split
from feint.engine.accuracy import AccuracyCheck
from feint.engine.evaluator import Evaluator
from feint.engine.isolation import borrowed
from feint.errors import InputError
from feint.models.loading import input_channels
from feint.runs.schema import Unjudged
from feint.search.aids import Donors

MOST_AT_ONCE = 1024
UNREADABLE = "the file could not be read"
FORMS = f"a folder, an image, a labels .csv, an .npz, a .parquet, demo:fashion, {', '.join(arrays.NAMED_SETS)}"


def open_source(
    spec: str,
    root: Path | None = None,
    train: bool = False,
    split: str | None = None,
    pixel_range: Sequence[float] | None = None,
) -> Source:
    """Of data with splits, the one named `split`; without a name the held-out one or, for `train`, the training one.

    `pixel_range` has the stored values of black and white, for arrays and for image files of more than 8 bits.
    """
    if pixel_range is not None and not (len(pixel_range) == 2 and 0 < pixel_range[1] - pixel_range[0] < math.inf):
        raise InputError("--pixel-range takes the values of black and white, the lower first, as 0,4095.")
    source = _open(spec, root, train, split)
    if split is not None and source.split is None:
        raise InputError(f"{spec} has no splits; leave out --split.")
    return source if pixel_range is None else replace(source, pixel_range=(pixel_range[0], pixel_range[1]))


def _open(spec: str, root: Path | None, train: bool, split: str | None) -> Source:
    path = Path(spec)
    if spec.startswith("demo:") and spec[5:] in demo.DATA:
        return arrays.from_npz(demo.DATA[spec[5:]], train, split)
    if spec in arrays.NAMED_SETS and (root is not None or not path.exists()):
        return arrays.from_torchvision(spec, root, train, split)
    if not folders.has_images(path) and (shards := parquet.shards_of(path)):
        if list(shards) == [""]:
            return parquet.from_parquet(shards[""])
        split = choose_split(path, shards, train, split)
        return replace(parquet.from_parquet(shards[split]), split=split, splits=list(shards))
    if path.is_dir():
        return _open_folder(path, train, split)
    if not path.is_file():
        raise InputError(f"There is no data at {spec}; DATA is {FORMS}.")
    if path.suffix.lower() == ".npz":
        return arrays.from_npz(path, train, split)
    if path.suffix.lower() in (".csv", ".tsv", ".txt"):
        return tables.from_table(path)
    if is_image(path.name):
        return folders.from_files(path.parent, [path.name])
    raise InputError(f"{spec} is not a kind of data that feint reads; DATA is {FORMS}.")


def _open_folder(path: Path, train: bool, split: str | None) -> Source:
    table = path / "labels.csv"
    if table.is_file() and len(folders.subfolders(path)) < 2:
        return tables.from_table(table)
    if not (splits := folders.split_folders(path)):
        return folders.from_folder(path)
    if table.is_file():
        raise InputError(f"{path} has both splits and a labels.csv; give the table, or one split, by its path.")
    split = choose_split(path, splits, train, split)
    return replace(_open_folder(splits[split], train, None), split=split, splits=list(splits))


class DataSet:
    """`limit` takes a sample, by `seed`, from all over the source. Only a block or two of pixels is ever held."""

    def __init__(self, source: Source, classifier: Classifier, limit: int | None = None, seed: int = 0) -> None:
        if limit is not None and limit < 1:
            raise InputError(f"--limit must be at least 1, not {limit}.")
        self.source, self.classifier = source, classifier
        count = len(source.names)
        self.indices: Sequence[int] = range(count)
        if limit is not None and limit < count:
            self.indices = sorted(random.Random(seed).sample(range(count), limit))
        self._scale, self._channels = PixelRange(source), input_channels(classifier)
        if self._channels is None:  # a set of colour photographs may begin with a grey one
            self._channels = max((len(image) for _, image in self._first(FEWEST_SEEN)), default=None)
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
        source, found = self.source, hashlib.sha256()
        files = map(file_digest, source.paths(self.indices))
        for part in itertools.chain([source.split, source.pixel_range], source.names, self.indices, files):
            found.update(ascii(part).encode() + b"\n")
        for values in (self.labels, self.targets):
            found.update(b"None" if values is None else values.numpy().tobytes())
        return found.hexdigest()

    def shares_images(self, other: "DataSet") -> bool:
        ours, theirs = self.source, other.source
        if not ours.has_file_per_image and ours.splits == theirs.splits and ours.split != theirs.split:
            return False  # one file may hold several splits
        files = set(map(os.path.realpath, theirs.paths(range(len(theirs.names)))))
        return not files.isdisjoint(map(os.path.realpath, ours.paths(range(len(ours.names)))))

    def require_named_classes(self) -> None:
        """Takes a pass through the model."""
        names, count = len(self.classifier.class_names or ()), self._count_classes()
        if count not in (names, UNKNOWN):
            raise InputError(
                f"--classes gives {names} names, but the model has {count} classes; "
                "write one name per line for each, and nothing else."
            )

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
        readable = dict(self._first(2))
        return self._batch(list(readable), list(readable.values()))

    def watch(self, allow_chance: bool) -> AccuracyCheck:
        return AccuracyCheck(len(self), lambda stride: self.batches(self.indices[::stride]), allow_chance)

    def _first(self, count: int) -> Iterator[tuple[int, Tensor]]:
        loaded = zip(self.indices, map(self._load, self.source.loaders(self.indices)), strict=True)
        return itertools.islice(((index, image) for index, image in loaded if isinstance(image, Tensor)), count)

    def _start(self, pool: ThreadPoolExecutor, loaders: Iterator[Loader], size: int) -> Iterator[list[Tensor | str]]:
        block, step = list(itertools.islice(loaders, size)), -(-size // 8)
        groups = [block[start : start + step] for start in range(0, len(block), step)]
        return pool.map(lambda group: list(map(self._load, group)), groups)

    def _load(self, loader: Loader) -> Tensor | str:
        try:
            image = loader(self.classifier.geometry, self._channels, self._scale)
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
        for _, image in self._first(1):
            return image
        problem = self._load(next(self.source.loaders(self.indices)))
        raise InputError(f"None of the images can be used; for {self.source.names[self.indices[0]]}, {problem}.")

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
