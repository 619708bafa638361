"""The options that the workflows share, and the models, data and recipe that follow from them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from torch import Tensor

import feint
from feint.core.access import Access
from feint.core.batch import split
from feint.core.classifier import Classifier, Precision, as_classifier
from feint.core.files import digest
from feint.core.numbers import numbers, share
from feint.core.random import seeded
from feint.core.settings import expected
from feint.data.arrays import NAMED_SETS
from feint.data.classes import UNKNOWN, read_classes
from feint.data.dataset import DataSet
from feint.data.files import FileDataSet, open_source
from feint.data.memory import MemoryDataSet, MemorySource, memory_source
from feint.data.sources import Source
from feint.engine.accuracy import AccuracyCheck, accuracy_check
from feint.engine.evaluator import Evaluator
from feint.errors import InputError
from feint.models.loading import described, height_and_width, input_channels, load_model
from feint.runs.schema import Recipe

Count = Annotated[int, Field(ge=1)]
SEARCH_ONLY = "workers", "ray_address", "access"
LACKED = {
    "compare": ("keep_images",),
    "certify": (*SEARCH_ONLY, "keep_images", "precision"),
    "universal": (*SEARCH_ONLY, "keep_images"),
    "train": (*SEARCH_ONLY, "keep_images", "batch_size", "allow_chance"),
    "train_generator": (*SEARCH_ONLY, "keep_images", "weights", "weights_key", "mean", "std"),
} | dict.fromkeys(("explain", "score_explanations", "leak", "counterfactuals"), SEARCH_ONLY)
MOST_BYTES_RETURNED = 2**28


class Config(BaseModel):
    """docs/python.md describes each field. The last two are for the command line."""

    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True, defer_build=True)

    out: Path | Literal[True] | None = None
    overwrite: bool = False
    progress: bool = True
    keep_images: bool | None = None
    seed: Annotated[int, Field(ge=0, le=2**32 - 1)] = 0
    limit: Count | None = None
    root: Path | None = None
    split: str | None = None
    pixel_range: list[float] | None = None
    weights: Path | None = None
    weights_key: str | None = None
    mean: list[float] | None = None
    std: list[float] | None = None
    size: tuple[int, int] | None = None
    class_names: list[str] | None = None
    device: str | torch.device | None = None
    precision: Precision | None = None
    batch_size: Count | None = None
    access: Access = "gradients"
    allow_chance: bool = False
    workers: Count | None = None
    ray_address: str | None = None
    command_line: str = ""
    on_load: Callable[[Iterable[Classifier]], None] | None = None

    @field_validator("mean", "std", "pixel_range", "size", "class_names", mode="before")
    @classmethod
    def _from_text(cls, value: Any, field: Any) -> Any:
        if value is None or field.field_name == "class_names":
            return read_classes(Path(value)) if isinstance(value, str | Path) else value
        return height_and_width(value) if field.field_name == "size" else numbers(value, field.field_name)

    @classmethod
    def of(cls, command: str, options: Mapping[str, Any]) -> Self:
        if unknown := [name for name in options if name in LACKED.get(command, ()) or name not in cls.model_fields]:
            raise InputError(f"{command} has no option {unknown[0]!r}.")
        try:
            config = cls(**{name: value for name, value in options.items() if name != "out" or value is not False})
        except ValidationError as error:
            problem = error.errors()[0]
            if isinstance(cause := problem.get("ctx", {}).get("error"), InputError):
                raise cause from None
            option = _spelt(problem["loc"][0])
            raise InputError(f"{option} must be {expected(error)}, not {problem['input']!r}.") from None
        refuse_unless(config.out is not None, "out", overwrite=config.overwrite)
        return config

    def models(self, models: Iterable[Any]) -> list[Classifier]:
        """With the options that describe MODEL."""
        classifiers = list(map(self._described, models))
        if self.on_load is not None:
            self.on_load(classifiers)
        return classifiers

    def model(self, model: Any) -> Classifier:
        return self.models([model])[0]

    def _described(self, model: Any) -> Classifier:
        options = {name: getattr(self, name) for name in ("mean", "std", "size", "class_names", "batch_size")}
        weights = {"weights": self.weights, "weights_key": self.weights_key}
        if isinstance(model, str | Path):
            return self.other_model(model, access=self.access, **weights, **options)
        refuse_unless(False, "a MODEL that is given by name", **weights)
        classifier = as_classifier(model, self.device, self.access)
        if self.precision is None and all(value is None for value in options.values()):
            return classifier
        return described(classifier, precision=self.precision, access=self.access, **options)

    def other_model(self, model: Any, **options: Any) -> Classifier:
        """As it comes, such as a surrogate."""
        if not isinstance(model, str | Path):
            return as_classifier(model, self.device)
        with seeded(0, torch.device("cpu")):  # a factory that draws weights must draw the same in every process
            return load_model(model, device=self.device or "auto", precision=self.precision or "auto", **options)

    def source(
        self, images: Any, labels: Any = None, train: bool = False, beside: Any = None, **more: Any
    ) -> Source | MemorySource:
        """`beside` is the run's other DATA, for which an option may be meant."""
        specs = {str(each) for each in (images, beside) if isinstance(each, str | Path)}
        refuse_unless(bool(specs & {*NAMED_SETS}), f"the data sets {', '.join(NAMED_SETS)}", root=self.root)
        refuse_unless(bool(specs), "DATA in files", split=self.split, pixel_range=self.pixel_range)
        if isinstance(images, str | Path):
            refuse_unless(False, "a tensor of images, not DATA", labels=labels, **more)
            return open_source(str(images), self.root, train, self.split, self.pixel_range)
        return images if isinstance(images, MemorySource) else memory_source(images, labels, **more)

    def data_set(
        self, source: Source | MemorySource, classifier: Classifier, target: Any = None, resize: bool = False
    ) -> DataSet:
        data = data_set(source, classifier, self.limit, self.seed, resize or self.size is not None)
        names = self.class_names
        if names is not None and (count := count_classes(classifier, data.sample(1))) not in (len(names), UNKNOWN):
            raise InputError(
                f"--classes gives {len(names)} names, but the model has {count} classes; "
                "write one name per line for each, and nothing else."
            )
        if target is not None:
            data.aim(target)
        return data

    def held_out(self, data: DataSet, test: Any, holdout: Any, most: int | None = None) -> tuple[DataSet, DataSet]:
        """The images to learn from and those to judge on. `test` is DATA, images, or a pair of images and labels."""
        if test is None:
            learning, judging = split(len(data), share(holdout, "holdout"), self.seed, most)
            return data.subset(learning), data.subset(judging)
        is_file = isinstance(test, str | Path)
        images, labels, *_ = (*test, None) if isinstance(test, tuple) else (test, None)
        source = self.source(images, labels, beside=data.spec)
        held = data_set(source, data.classifier, most if is_file else None, self.seed, self.size is not None)
        if is_file and held.spec == data.spec and source.split == data.source.split:  # type: ignore[attr-defined,union-attr]
            raise InputError("--test is DATA itself; judge on other images, or leave it out to hold some back.")
        if data.shares_images(held):
            raise InputError("--test shares files with DATA; judge on other images, or leave it out to hold some back.")
        if held.shape != data.shape:
            shapes = f"{tuple(data.shape)}, not {tuple(held.shape)}"
            raise InputError(f"The test images must have the shape of the others, {shapes}; give --size.")
        return data, held

    def accuracy_check(self, evaluator: Evaluator, data: DataSet, always: bool = False) -> AccuracyCheck | None:
        """Unless it is wanted `always`, tensors get only the warning, as experiments often use toy models."""
        is_wanted = always or not is_at_hand(data)
        return accuracy_check(evaluator, len(data), data.every) if is_wanted and not self.allow_chance else None

    def keeps_images(self, data: DataSet, are_its_purpose: bool = True) -> bool:
        """Whether the result holds a picture for every image. Those that are a call's purpose must go somewhere."""
        is_small = is_at_hand(data) or 4 * len(data) * data.shape.numel() <= MOST_BYTES_RETURNED
        return is_small or (are_its_purpose and self.out is None) if self.keep_images is None else self.keep_images

    def recipe(
        self, command: str, sets: DataSet | dict[str, DataSet], others: Sequence[Classifier] = (), /, **fields: Any
    ) -> Recipe:
        sets = sets if isinstance(sets, dict) else {sets.classifier.name: sets}
        data = next(iter(sets.values()))
        usual: dict[str, Any] = {"target": None, "queries": None, "save_images": False}
        if (target := fields.get("target")) is not None:
            fields["target"] = str(target) if isinstance(target, str | Integral) else "column"
        return Recipe(
            **usual | fields,
            command=command,  # type: ignore[arg-type]
            model=" ".join(sets),
            model_sha256=" ".join(_fingerprint(each.classifier) for each in sets.values()),
            data=data.spec,
            data_sha256=data.fingerprint(),
            limit=self.limit,
            seed=self.seed,
            precision=data.classifier.precision,
            access=data.classifier.named_access,
            feint_version=feint.__version__,
            surrogates=[other.name for other in others],
            surrogates_sha256=" ".join(map(_fingerprint, others)),
        )

    def origin(self, model: Classifier) -> dict[str, Any]:
        """The stored fields that say how and where a result was made."""
        device = torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else model.device.type
        return {"command_line": self.command_line, "device": device}


def refuse_unless(condition: bool, needed: str, **options: Any) -> None:
    """An option that would have no effect is an error."""
    for name, value in options.items():
        if not condition and value is not None and value is not False:
            raise InputError(f"{_spelt(name)} has no effect here: it goes with {needed}.")


def _spelt(option: Any) -> str:
    """As in Python, and as on the command line if it is there too."""
    is_in_python_only = option in ("labels", "indices", "starts", "progress", "keep_images", "class_names")
    return option if is_in_python_only else f"{option} (--{option.replace('_', '-')})"


def data_set(
    source: Source | MemorySource, classifier: Classifier, limit: int | None = None, seed: int = 0, resize: bool = False
) -> DataSet:
    arguments = classifier, lambda sample: count_classes(classifier, sample), limit, seed
    if isinstance(source, MemorySource):
        return MemoryDataSet(source, resize, *arguments)
    return FileDataSet(source, input_channels(classifier), *arguments)


def is_at_hand(data: DataSet) -> bool:
    return isinstance(data, MemoryDataSet) and data.source.whole is not None


def count_classes(classifier: Classifier, sample: Tensor) -> int:
    evaluator = Evaluator(classifier, sample, judges=False)
    return UNKNOWN if evaluator.open_ended else evaluator.classes


def _fingerprint(classifier: Classifier) -> str:
    """Covers the weights, the preprocessing and, for file.py:factory and .onnx, the file itself."""
    file, _, factory = (classifier.spec + ":" * classifier.spec.lower().endswith(".onnx")).rpartition(":")
    has_code = file.lower().endswith((".py", ".onnx")) and Path(file).is_file()
    code = Path(file).read_bytes() + factory.encode() if has_code else b""
    values = classifier.mean, classifier.std, *classifier.state_dict().values()
    tensors = (value.dequantize() if value.is_quantized else value for value in values if isinstance(value, Tensor))
    return digest(repr((classifier.geometry, classifier.class_names)).encode(), code, *tensors)
