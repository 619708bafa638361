"""A model as feint sees it: pixels in [0, 1] go in, one row of scores per image comes out."""

import copy
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from feint.core.access import Access, ArrayModel, checked_access, least
from feint.core.findings import Finding
from feint.core.geometry import Geometry
from feint.core.modules import copied
from feint.errors import InputError, ModelExit, first_line

Precision = Literal["auto", "full"]
Model = nn.Module | Callable[..., Any]


class Classifier(nn.Module):
    """A network with its normalisation inside, and what is known about its inputs and classes.

    `precision="full"` keeps the search in the model's own number format. `batch_size` fixes how many
    images go through the model at once; by default that is measured. `access` holds attacks to the
    model's scores or labels. A plain function is called with NumPy arrays, and has no gradients.
    """

    mean: Tensor | None
    std: Tensor | None

    def __init__(
        self,
        model: Model,
        *,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        class_names: Sequence[str] | None = None,
        geometry: Geometry | None = None,
        precision: Precision = "auto",
        batch_size: int | None = None,
        access: Access = "gradients",
    ) -> None:
        super().__init__()
        if not callable(model) or isinstance(model, type):
            raise InputError(f"The model must be a torch.nn.Module or a function, not {type(model).__name__}.")
        if not isinstance(model, nn.Module) or isinstance(model, ArrayModel):
            model = ArrayModel(model.function if isinstance(model, ArrayModel) else model, class_names)
        if (mean is None) != (std is None):
            raise InputError("Give both mean and std, or neither.")
        if std is not None and not all(value > 0 for value in std):
            raise InputError(f"Every std must be above 0, not {list(std)}.")
        if mean is not None and not all(abs(value) <= 1 for value in mean):
            raise InputError(f"mean and std apply to pixels in [0, 1]; divide both by 255 (mean is {list(mean)}).")
        if precision not in get_args(Precision):
            raise InputError(f"precision must be 'auto' or 'full', not {precision!r}.")
        if batch_size is not None and batch_size < 1:
            raise InputError(f"The batch size must be at least 1, not {batch_size}.")
        self.model = model
        self.training = getattr(model, "training", False)  # a frozen TorchScript module has no mode
        self.opaque: bool = isinstance(model, ArrayModel) or (isinstance(model, Classifier) and model.opaque)
        self.most_access: Access = (
            model.most_access if isinstance(model, Classifier) else "scores" if self.opaque else "gradients"
        )
        inner = model.named_access if isinstance(model, Classifier) else "gradients"
        self.named_access: Access = least(checked_access(access), inner)  # the attacker that the user asked for
        self.spec = ""  # the MODEL that it was loaded from
        self.hub: str | None = None  # the MODEL that can build this architecture again without a download
        self.findings: list[Finding] = []  # what the loader had to decide; every result repeats it
        self.class_names = None if class_names is None else list(class_names)
        self.geometry, self.precision, self.batch_size = geometry, precision, batch_size
        for name, values in (("mean", mean), ("std", std)):
            statistic = None if values is None else torch.as_tensor(values, dtype=torch.float32).view(1, -1, 1, 1)
            self.register_buffer(name, statistic, persistent=False)

    @property
    def name(self) -> str:
        inner = getattr(self.model, "function", self.model) if self.opaque else self.model
        return self.spec or getattr(inner, "__name__", type(inner).__name__)

    @property
    def access(self) -> Access:
        return least(self.named_access, self.most_access)

    @property
    def device(self) -> torch.device:
        weight = self._first_weight()
        return torch.device("cpu") if weight is None else weight.device

    @property
    def dtype(self) -> torch.dtype | None:
        weight = self._first_weight()
        return None if weight is None else weight.dtype

    def _first_weight(self) -> Tensor | None:
        tensors = itertools.chain(self.model.parameters(), self.model.buffers())
        return next((tensor for tensor in tensors if tensor.is_floating_point()), None)

    def fitted(self, x: Tensor) -> Tensor:
        """Images of another size or colour, brought to this model's input the way a file would be."""
        if (geometry := self.geometry) is None:
            return x
        if x.shape[1] == 3 and geometry.channels == 1:
            x = (x * x.new_tensor([0.299, 0.587, 0.114]).view(3, 1, 1)).sum(1, keepdim=True)
        if x.shape[2:] != geometry.size:
            scaled, (top, left) = geometry.plan(x.shape[2], x.shape[3])
            mode = "bilinear" if geometry.interpolation == "bilinear" else "bicubic"
            x = nn.functional.interpolate(x, scaled, mode=mode, antialias=True)
            x = nn.functional.pad(
                x, (-left, geometry.size[1] + left - scaled[1], -top, geometry.size[0] + top - scaled[0])
            ).clamp(0, 1)
        return x.expand(-1, geometry.channels or 1, -1, -1) if x.shape[1] == 1 else x

    def forward(self, x: Tensor) -> Tensor:
        return scores_in(self.answer(x))

    def normalised(self, x: Tensor) -> Tensor:
        return x if self.mean is None or self.std is None else (x - self.mean.to(x.device)) / self.std.to(x.device)

    def answer(self, x: Tensor) -> object:
        """All that the model returns."""
        weight = self._first_weight()
        x = self.normalised(x)
        try:
            return self.model(x if weight is None else x.to(weight.device, weight.dtype))
        except SystemExit as stop:
            raise ModelExit(f"The model called sys.exit({stop.code!r}) while it answered.") from stop


def as_classifier(model: Model, device: str | torch.device | None = None, access: Access = "gradients") -> Classifier:
    """The model where it is or, if that is not `device`, a copy there; with no more than `access`."""
    classifier = model if isinstance(model, Classifier) else Classifier(model)
    if least(checked_access(access), classifier.named_access) != classifier.named_access:
        classifier = copy.copy(classifier)
        classifier.named_access = access
    if device is None or choose_device(device) == classifier.device or classifier.opaque:
        return classifier
    return copied(classifier).to(choose_device(device))


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """`auto` is CUDA if there is one, then MPS, then the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"The device {name!r} cannot be used here: {first_line(error)}.") from error


def scores_in(output: object) -> Tensor:
    if isinstance(output, Tensor):
        return output
    if hasattr(output, "logits"):
        return scores_in(output.logits)
    if isinstance(output, Mapping):
        keys = [key for key in ("logits", "scores", "out", "output") if key in output]
        keys = keys or [key for key in output if key != "explanation"]
        if keys and (len(keys) == 1 or keys[0] == "logits"):
            return scores_in(output[keys[0]])
        raise InputError(f"The model returns the keys {list(output)}; put its class scores under 'logits'.")
    if isinstance(output, tuple | list) and output:
        return scores_in(output[0])
    raise InputError(f"The model must return class scores as a tensor, not {type(output).__name__}.")


def explanation_in(output: object) -> Tensor | None:
    """The maps, (N, H, W) or (N, C, H, W), that a function returned second or under `explanation`."""
    maps = output.get("explanation") if isinstance(output, Mapping) else None
    if isinstance(output, tuple) and len(output) > 1:
        maps = output[1]
    return maps if isinstance(maps, Tensor) and maps.dim() in (3, 4) else None
