"""An .onnx file as a function on NumPy arrays."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from feint.core.extras import require_extra
from feint.core.geometry import declared_layout
from feint.errors import InputError, ModelError

TYPES = {"float": np.float32, "float16": np.float16, "double": np.float64, "uint8": np.uint8}


class OnnxFunction:
    """Takes (N, C, H, W), whatever the layout and batch size that the file was saved with.

    Where the file names a class, that is its answer. Scores tell an attack more, so they are returned in its
    place if there is one for every class, unless `labels_only`.
    """

    def __init__(self, path: Path, device: torch.device, labels_only: bool = False) -> None:
        self._arguments = path, device, labels_only
        require_extra("onnx", "An .onnx model")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        # Its idle threads would otherwise spin on the cores that the attack works on between two calls.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        providers: list[Any] = ["CPUExecutionProvider"]
        if device.type == "cuda" and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
            providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index}))
        self._session = onnxruntime.InferenceSession(path, options, providers)
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        if len(inputs) != 1:
            raise InputError(f"{path} takes {len(inputs)} inputs; a classifier takes one batch of images.")
        self._input, kind = inputs[0].name, inputs[0].type.removeprefix("tensor(").removesuffix(")")
        sizes = [size if isinstance(size, int) and size > 0 else None for size in inputs[0].shape]
        if kind not in TYPES or len(sizes) not in (2, 3, 4):
            raise InputError(f"{path} takes {kind} of the shape {inputs[0].shape}, which is not a batch of images.")
        self._type, self._batch_size, self._rank = TYPES[kind], sizes[0], len(sizes)
        self.takes_levels = kind == "uint8"
        image = [None, None, None] if self._rank == 2 else [1, *sizes[1:]][-3:]
        self._channels_last, self.channels, self.geometry = declared_layout(image)
        self._outputs, self._labels_only = _roles(outputs, path), labels_only

    def __reduce__(self) -> tuple[type, tuple[Path, torch.device, bool]]:
        return OnnxFunction, self._arguments  # a session cannot be sent to a worker

    def __call__(self, images: np.ndarray) -> np.ndarray:
        if self.takes_levels:
            images = (images * 255).round().clip(0, 255)
        if self._channels_last:
            images = images.transpose(0, 2, 3, 1)
        if self._rank < 4:
            images = images.reshape(len(images), -1) if self._rank == 2 else images[:, 0]
        size, answers = self._batch_size or len(images), []
        for start in range(0, len(images), size):
            part = images[start : start + size]
            padded = part if len(part) == size else np.resize(part, (size, *part.shape[1:]))
            inputs = {self._input: np.ascontiguousarray(padded, self._type)}
            values = self._session.run([*self._outputs.values()], inputs)
            tables = [value.reshape(size, -1)[: len(part)] for value in values]
            answers.append(self._answer(**dict(zip(self._outputs, tables, strict=True))))
        return np.concatenate(answers)

    def _answer(self, scores: np.ndarray | None = None, labels: np.ndarray | None = None) -> np.ndarray:
        if labels is None:
            assert scores is not None
            return scores
        labels = labels.astype(np.int64) if labels.dtype.kind in "fb" else labels
        if scores is not None and scores.shape[1] > labels.shape[1] and not self._labels_only:
            if labels.dtype.kind == "O" or _is_top(labels[:, :1], scores):
                return scores
            raise ModelError(
                f"The model's output {self._outputs['labels']!r} does not name the class that is highest in "
                f"{self._outputs['scores']!r}; give --access labels to judge it by the former."
            )
        # The k best classes, best first. Their scores do not say which class each belongs to.
        ordered = np.sort(labels)
        is_rising = scores is not None and scores.shape == labels.shape and (np.diff(scores) > 0).any()
        if is_rising or (ordered[:, 1:] == ordered[:, :-1]).any():
            raise ModelError(
                f"The model's output {self._outputs['labels']!r} is not a list of classes with the best first; "
                "export the model with its class scores alone."
            )
        return labels[:, :1]


def _is_top(labels: np.ndarray, scores: np.ndarray) -> bool:
    in_range = labels.min() >= 0 and labels.max() < scores.shape[1]
    return bool(in_range and not (scores > np.take_along_axis(scores, labels, 1)).any())


def _roles(outputs: list[Any], path: Path) -> dict[str, str]:
    """The names of the outputs that hold the `scores` and the `labels`, as far as the file has them."""

    def named(candidates: list[Any], *words: str) -> list[Any]:
        return [output for word in words for output in candidates if word in output.name.lower()]

    tensors = [output for output in outputs if output.type.startswith("tensor(")]
    tables = [output for output in tensors if all(size == 1 for size in output.shape[2:])] or tensors
    # Quantised scores have 8 bits. Some exporters turn class numbers into floats.
    scores = [output for output in tables if "float" in output.type or "double" in output.type]
    scores = scores or [output for output in tables if "int8" in output.type]
    best = named(scores, "logit", "prob", "score", "conf")
    labels = [output for output in tables if output not in scores]
    labels += [output for output in named(scores, "label", "indices", "index") if best and output not in best]
    labels = named(labels, "label", "class", "ind") or labels
    if not tables or (len(scores) > 1 and not best):
        names = ", ".join(output.name for output in outputs)
        raise InputError(f"{path} has the outputs {names}; name the one with the class scores 'logits'.")
    return {role: found[0].name for role, found in (("scores", best or scores), ("labels", labels)) if found}
