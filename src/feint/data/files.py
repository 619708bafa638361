"""Every DATA that is in files."""

import hashlib
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from feint import demo
from feint.core.batch import Batch
from feint.core.files import file_digest
from feint.data import arrays, folders, parquet, tables
from feint.data.dataset import DataSet
from feint.data.images import UnreadableImage, is_image
from feint.data.ranges import FEWEST_SEEN, PixelRange
from feint.data.sources import Loader, Source
from feint.data.splits import choose_split
from feint.errors import InputError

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
    source = replace(_open(spec, root, train, split), spec=spec)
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


class FileDataSet(DataSet):
    """Only a block or two of pixels is ever held. `channels` is what the model takes, if it shows that."""

    def __init__(self, source: Source, channels: int | None, *arguments: Any) -> None:
        super().__init__(source.spec, len(source.names), *arguments)
        self.source = source
        self._scale, self._channels = PixelRange(source), channels
        if self._channels is None:  # a set of colour photographs may begin with a grey one
            self._channels = max((len(image) for _, image in self._first(FEWEST_SEEN)), default=None)
        self.shape = self.sample(1).shape[1:]
        self._channels, self.labelled = self.shape[0], source.labels is not None
        self.labels = None if source.labels is None else self._numbers(source.labels)
        if self.labels is not None and source.has_file_per_image:
            self._refuse_contradictions(self.labels)

    @property
    def class_names(self) -> Sequence[str] | None:
        return self.classes.names or self.source.class_names

    def name(self, index: int) -> str:
        """A file name may hold bytes that are no text."""
        return self.source.names[index].encode(errors="backslashreplace").decode()

    def own_targets(self) -> Tensor:
        return super().own_targets() if self.source.targets is None else self._numbers(self.source.targets)

    def fingerprint(self) -> str:
        source, found = self.source, hashlib.sha256()
        files = map(file_digest, source.paths(self.indices))
        for part in itertools.chain([source.split, source.pixel_range], source.names, self.indices, files):
            found.update(ascii(part).encode() + b"\n")
        for values in (self.labels, self.targets):
            found.update(b"None" if values is None else values.numpy().tobytes())
        return found.hexdigest()

    def shares_images(self, other: DataSet) -> bool:
        if not isinstance(other, FileDataSet):
            return False
        ours, theirs = self.source, other.source
        if not ours.has_file_per_image and ours.splits == theirs.splits and ours.split != theirs.split:
            return False  # one file may hold several splits
        files = set(map(os.path.realpath, theirs.paths(range(len(theirs.names)))))
        return not files.isdisjoint(map(os.path.realpath, ours.paths(range(len(ours.names)))))

    def read(self, blocks: Sequence[Sequence[int]]) -> Iterator[Batch]:
        """The next block is decoded while the caller works on this one."""
        loaders, size = self.source.loaders(list(itertools.chain(*blocks))), len(blocks[0]) if blocks else 1
        pool = ThreadPoolExecutor(min(8, torch.get_num_threads()))
        try:
            ahead = self._start(pool, loaders, size)
            for block in blocks:
                loaded, ahead = [image for group in ahead for image in group], self._start(pool, loaders, size)
                yield self._batch(block, loaded)
        finally:
            pool.shutdown(cancel_futures=True)

    def sample(self, count: int = 2) -> Tensor:
        if not (readable := dict(self._first(count))):
            problem = self._load(next(self.source.loaders(self.indices)))
            raise InputError(f"None of the images can be used; for {self.name(self.indices[0])}, {problem}.")
        first, *others = readable.values()
        return torch.stack([first, *(image for image in others if image.shape == first.shape)])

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
        images = torch.stack([image if isinstance(image, Tensor) else torch.zeros(self.shape) for image in loaded])
        rows, errors = torch.tensor(indices), [image if isinstance(image, str) else "" for image in loaded]
        return Batch(images, rows, None if self.labels is None else self.labels[rows], errors=errors)

    def _numbers(self, texts: Sequence[str]) -> Tensor:
        place = self.source.place
        if "" in texts:
            raise InputError(f"{place(texts.index(''))} has no target.")
        numbers = self.classes.resolve(texts, lambda text: place(texts.index(text)), self.source.class_names)
        return torch.tensor([numbers[text] for text in texts])

    def _refuse_contradictions(self, labels: Tensor) -> None:
        first: dict[str, int] = {}
        numbers, place = labels.tolist(), self.source.place
        for index, name in enumerate(self.source.names):
            if numbers[earlier := first.setdefault(name, index)] != numbers[index]:
                raise InputError(f"{place(index)} gives {name} a second class. {place(earlier)} has the first.")
