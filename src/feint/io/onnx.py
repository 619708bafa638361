"""An .onnx file as a function on NumPy arrays."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from feint.core.geometry import Geometry
from feint.errors import InputError
from feint.io.extras import require_extra

TYPES = {"float": np.float32, "float16": np.float16, "double": np.float64, "uint8": np.uint8}


class OnnxFunction:
    """Takes (N, C, H, W), whatever the layout and batch size that the file was saved with."""

    def __init__(self, path: Path, device: torch.device) -> None:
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
        self._channels_last = self._rank == 4 and sizes[3] in (1, 3) and sizes[1] not in (1, 3)
        self.geometry = _geometry([sizes[3], *sizes[1:3]] if self._channels_last else sizes[1:])
        self._output = _scores_among(outputs, path)

    def __call__(self, images: np.ndarray) -> np.ndarray:
        if self._type is np.uint8:
            images = (images * 255).round().clip(0, 255)
        if self._channels_last:
            images = images.transpose(0, 2, 3, 1)
        if self._rank < 4:
            images = images.reshape(len(images), -1) if self._rank == 2 else images[:, 0]
        size, answers = self._batch_size or len(images), []
        for start in range(0, len(images), size):
            part = images[start : start + size]
            padded = part if len(part) == size else np.resize(part, (size, *part.shape[1:]))
            (answer,) = self._session.run([self._output], {self._input: np.ascontiguousarray(padded, self._type)})
            answers.append(answer.reshape(size, -1)[: len(part)])
        return np.concatenate(answers)


def _geometry(sizes: list[int | None]) -> Geometry | None:
    """From (C, H, W) or (H, W), where all are fixed."""
    if len(sizes) == 1 or None in sizes:
        return None
    channels, height, width = [size or 1 for size in (1, *sizes)][-3:]
    return Geometry(channels, (height, width), (height, width))


def _scores_among(outputs: list[Any], path: Path) -> str:
    """Scores tell more than a label, so they are taken where a file has both."""
    tensors = [output for output in outputs if output.type.startswith("tensor(")]
    floats = [output for output in tensors if "float" in output.type or "double" in output.type]
    tables = [output for output in floats if all(size == 1 for size in output.shape[2:])]
    named = [output for output in tables if any(word in output.name.lower() for word in ("logit", "prob", "score"))]
    if not tensors or (len(tables) > 1 and not named):
        names = ", ".join(output.name for output in outputs)
        raise InputError(f"{path} has the outputs {names}; name the one with the class scores 'logits'.")
    return (named or tables or tensors)[0].name
