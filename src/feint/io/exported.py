"""Models saved by `torch.export.save`."""

import ast
import inspect
import json
import logging
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export.passes import move_to_device_pass

from feint.core.classifier import scores_in
from feint.core.geometry import Geometry
from feint.errors import InputError, first_line
from feint.io.checkpoints import tensors_only

# Members that torch would unpickle without torch.load, or load as machine code.
UNSAFE_MEMBERS = ("opaque_obj", "custom_obj", "aotinductor")


class Exported(nn.Module):
    """Takes any number of images, in padded groups of `batch` if the graph holds for that number alone."""

    def __init__(self, graph: nn.Module, batch: int | None) -> None:
        super().__init__()
        self.graph, self.batch = graph, batch

    def forward(self, x: Tensor) -> Tensor:
        # `forward` skips torch's check of the batch size, which most graphs do not in fact depend on.
        if self.batch is None:
            return scores_in(self.graph.forward(x))
        padded = torch.cat([x, x.new_zeros(-len(x) % self.batch, *x.shape[1:])])
        groups = [scores_in(self.graph.forward(group)).reshape(self.batch, -1) for group in padded.split(self.batch)]
        return torch.cat(groups)[: len(x)]


def load_exported(path: Path, device: torch.device) -> tuple[nn.Module, Geometry | None]:
    log = logging.getLogger("torch.export")
    was_disabled, log.disabled = log.disabled, True  # it logs a traceback before it raises
    try:
        _refuse_code(path)
        with tensors_only():
            program = move_to_device_pass(torch.export.load(path), device)
    except InputError:
        raise
    except Exception as error:
        reason = "it holds pickled code" if isinstance(error, pickle.UnpicklingError) else first_line(error)
        raise InputError(f"{path} cannot be read as a torch.export archive of plain tensors: {reason}.") from error
    finally:
        log.disabled = was_disabled

    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    if len(inputs) != 1 or getattr(inputs[0], "ndim", 0) != 4:
        raise InputError(f"{path} must take one input, of the shape (N, C, H, W).")
    for node in program.graph.nodes:
        names = [argument.name for argument in getattr(getattr(node.target, "_schema", None), "arguments", ())]
        given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
        if (given.get("training") or given.get("train")) and given.get("p") != 0:
            raise InputError(f"{path} was exported in training mode; call model.eval() before torch.export.export.")
    # Guards are Python source stored in the file.
    options = {"check_guards": False} if "check_guards" in inspect.signature(program.module).parameters else {}
    graph = program.module(**options)

    batch, channels, height, width = inputs[0].shape
    if not all(isinstance(length, int) for length in (channels, height, width)):
        return Exported(graph, batch if isinstance(batch, int) else None), None
    geometry = Geometry(channels, (height, width), (height, width))
    if not isinstance(batch, int):
        return Exported(graph, None), geometry
    free, fixed = Exported(graph, None), Exported(graph, batch)
    sample = torch.rand(batch + 1, channels, height, width, generator=torch.Generator().manual_seed(0))
    sample = sample.to(device, inputs[0].dtype)
    with torch.no_grad():
        expected = fixed(sample)
        try:
            is_free = torch.allclose(free(sample).view_as(expected), expected, rtol=1e-2, atol=1e-4)
        except RuntimeError:
            is_free = False
    return (free if is_free else fixed), geometry


def _refuse_code(path: Path) -> None:
    def inspect_object(content: dict[str, Any]) -> dict[str, Any]:
        if any(marker in str(content.get("path_name", "")) for marker in UNSAFE_MEMBERS):
            raise InputError(f"{path} holds pickled objects, which feint never loads.")
        if "expr_str" in content and not _is_arithmetic(content["expr_str"]):  # torch hands these to eval
            raise InputError(f"{path} holds code where a shape should be, which feint never runs.")
        return content

    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            inspect_object({"path_name": name})
            if name.endswith(".json"):
                json.loads(archive.read(name), object_hook=inspect_object)


def _is_arithmetic(expression: str) -> bool:
    for node in ast.walk(ast.parse(expression, mode="eval")):
        if isinstance(node, ast.Call) and not (isinstance(node.func, ast.Name) and node.func.id[0].isupper()):
            if getattr(node.func, "id", "") not in ("floor", "ceiling"):
                return False
        elif isinstance(node, ast.Attribute | ast.Lambda | ast.Subscript) or (
            isinstance(node, ast.Constant) and isinstance(node.value, str) and not node.value.replace(".", "").isalnum()
        ):
            return False
    return True
