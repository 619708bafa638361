"""Images that a Python program holds: tensors, arrays, a Dataset or a DataLoader."""

import hashlib
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils import data as torch_data

from feint.core.batch import Batch, whole_numbers
from feint.core.classifier import Classifier
from feint.core.files import digest
from feint.core.random import seeded
from feint.data import images as image_files
from feint.data.dataset import DataSet
from feint.errors import InputError

KEYS = ("pixel_values", "image", "images", "img", "x"), ("label", "labels", "target", "y")
SHUFFLERS = torch_data.RandomSampler, torch_data.SubsetRandomSampler, torch_data.WeightedRandomSampler
Blocks = Sequence[Sequence[int]]


@dataclass(frozen=True)
class MemorySource:
    """`whole` has all the images, if they are at hand anyway."""

    name: str
    count: int
    read: Callable[[Blocks, Classifier], Iterator[Batch]]
    whole: Batch | None = None


def memory_source(images: Any, labels: Any = None, indices: Any = None, starts: Any = None) -> MemorySource:
    if _is_array(images):
        whole = Batch.of(images, labels, indices, starts)
        return MemorySource("images", len(whole), partial(_take, whole), whole)
    if isinstance(images, list | tuple) and isinstance(images[0], Image.Image) and labels is not None:
        images, labels = list(zip(images, whole_numbers(labels, len(images), "labels"), strict=True)), None
    if not (labels is None and indices is None and starts is None):
        raise InputError("labels, indices and starts go with a tensor of images; a Dataset or DataLoader has its own.")
    is_dataset = isinstance(images, torch_data.Dataset) or hasattr(images, "__getitem__")
    loader: Any = torch_data.DataLoader(images, batch_size=64) if is_dataset else images
    dataset = getattr(loader, "dataset", loader)
    with seeded(0, torch.device("cpu")):
        if getattr(loader, "batch_sampler", None) is None or isinstance(dataset, torch_data.IterableDataset):
            whole = _spooled(loader)
            return MemorySource(type(dataset).__name__, len(whole), partial(_take, whole))
        order = list(loader.sampler if loader.batch_size else itertools.chain(*loader.batch_sampler))
    if not order:
        raise InputError("The data set is empty.")
    order = sorted(order) if isinstance(loader.sampler, SHUFFLERS) else order  # so that a run can be repeated
    return MemorySource(type(dataset).__name__, len(order), partial(_load, loader, order))


def _is_array(images: Any) -> bool:
    """A data set need not be one of torch's: a list of pairs or of PIL images is one, and so is Hugging Face's."""
    if isinstance(images, list | tuple) and images:
        image = _image_and_label(images[0])[0]
        return not isinstance(image, Image.Image) and (image is images[0] or getattr(image, "ndim", 0) != 3)
    is_array = hasattr(images, "__array__") or isinstance(images, list | tuple | Mapping)
    return is_array or not (isinstance(images, Iterable) or hasattr(images, "__getitem__"))


@dataclass(frozen=True)
class _Seeded(torch_data.Dataset):
    """A random transform gives an item the same pixels in any block, and leaves the caller's generators alone."""

    dataset: Any
    order: list[Any]

    def __getitem__(self, index: int) -> Any:
        with seeded(index, torch.device("cpu")):
            return self.dataset[self.order[index]]


def _take(whole: Batch, blocks: Blocks, classifier: Classifier) -> Iterator[Batch]:
    for rows in blocks:
        is_run = isinstance(rows, range) and rows.step == 1
        yield whole[rows[0] : rows[-1] + 1] if is_run else whole.take(torch.tensor(rows))


def _load(loader: torch_data.DataLoader, order: list[Any], blocks: Blocks, classifier: Classifier) -> Iterator[Batch]:
    """With the loader's own collation and workers, but in the blocks that the search wants."""
    is_default = loader.collate_fn is torch_data.default_collate
    in_blocks = torch_data.DataLoader(
        _Seeded(loader.dataset, order),
        batch_sampler=list(map(list, blocks)),
        collate_fn=partial(_collate, classifier.geometry) if is_default else loader.collate_fn,
        num_workers=loader.num_workers * (len(blocks) > 1),
        worker_init_fn=loader.worker_init_fn,
        generator=torch.Generator().manual_seed(0),
    )
    batches = iter(in_blocks)
    for rows in blocks:
        with seeded(rows[0], torch.device("cpu")):  # the collation may be random too
            batch = Batch.of(*_image_and_label(next(batches)))
        if len(batch) != len(rows):
            raise InputError(f"The DataLoader made {len(batch)} images of {len(rows)} items; each item must be one.")
        yield replace(batch, indices=torch.tensor(rows))


def _collate(geometry: Any, items: list[Any]) -> Any:
    rows = []
    for image, label in map(_image_and_label, items):
        if isinstance(image, Image.Image):
            image = image_files.fit(image, geometry, getattr(geometry, "channels", None))
        rows.append((image,) if label is None else (image, label))
    try:
        return torch_data.default_collate(rows)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"The data set's items must be images of one size, with their labels: {error}.") from error


def _image_and_label(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        image, label = (next((item[key] for key in keys if key in item), None) for keys in KEYS)
        if image is None or (label is None and len(item) > 1):
            raise InputError(f"The data set's items have the keys {list(item)}; name them `image` and `label`.")
        return image, label
    image, label, *_ = (*item, None) if isinstance(item, tuple | list) else (item, None)
    return image, label


def _spooled(batches: Iterable[Any]) -> Batch:
    """A stream that can be read only from its start goes to a temporary file, so that memory stays flat."""
    count, shape, labels = 0, None, list[Tensor]()
    with tempfile.TemporaryFile() as file:
        for batch in (Batch.of(*_image_and_label(collated)) for collated in batches):
            own = tuple(batch.images.shape[1:])
            if own != (shape := shape or own):
                raise InputError(f"The images must all have one shape, not {shape} and {own}.")
            file.write(batch.images.float().cpu().contiguous().numpy().data)
            count, labels = count + len(batch), labels + ([] if batch.labels is None else [batch.labels])
        if shape is None:
            raise InputError("The data set is empty.")
        file.flush()
        images = torch.from_numpy(np.memmap(file, np.float32, "r+", shape=(count, *shape)))
    return Batch(images, torch.arange(count), torch.cat(labels) if labels else None)


class MemoryDataSet(DataSet):
    """With `resize`, the images are brought to the model's input as files would be."""

    def __init__(self, source: MemorySource, resize: bool, *arguments: Any) -> None:
        super().__init__(source.name, source.count, *arguments)
        self.source, self._resize = source, resize
        self._first = next(self.read([self.indices[:2]]))
        self.shape, self.labelled = self._first.images.shape[1:], self._first.labels is not None

    @cached_property
    def labels(self) -> Tensor | None:  # type: ignore[override]
        """For a Dataset this reads every item, which few searches need."""
        if self.source.whole is not None or not self.labelled:
            return None if self.source.whole is None else self.source.whole.labels
        return torch.cat([batch.labels for batch in self.batches(range(self.count)) if batch.labels is not None])

    def read(self, blocks: Blocks) -> Iterator[Batch]:
        for batch in self.source.read(blocks, self.classifier):
            yield replace(batch, images=self.classifier.fitted(batch.images)) if self._resize else batch

    def sample(self, count: int = 2) -> Tensor:
        return self._first.images[:count]

    def name(self, index: int) -> str:
        return str(index if self.source.whole is None else int(self.source.whole.identities[index]))

    def fingerprint(self) -> str:
        found = hashlib.sha256()
        for batch in self.batches():
            columns = [batch.images, batch.identities, batch.labels, batch.targets, batch.starts]
            for parts in zip(*(column for column in columns if column is not None), strict=True):
                found.update(digest(*parts).encode())
        return found.hexdigest()
