"""Models saved by `torch.export.save`."""

import ast
import inspect
import json
import logging
import pickle
import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from feint.core.classifier import scores_in
from feint.core.geometry import declared_layout
from feint.errors import InputError, first_line
from feint.models.weights import tensors_only

# Members that torch would unpickle without torch.load, or load as machine code.
UNSAFE_MEMBERS = ("opaque_obj", "custom_obj", "aotinductor")
MOVES = re.compile(
    "alias|cat|clone|contiguous|expand|flatten|flip|index|permute|repeat|reshape|select|slice|squeeze|stack|to|"
    "transpose|unsqueeze|view|_to_copy"
)


class Exported(nn.Module):
    """Takes any number of images, in padded groups of `batch` if the graph holds for that number alone.

    `example` stands for the input that the graph was exported with, and `input_type` is what it is given.
    """

    def __init__(self, graph: nn.Module, example: Tensor, input_type: torch.dtype, batch: int | None) -> None:
        super().__init__()
        self.graph, self.batch = graph, batch
        self.input_type, self.takes_levels = input_type, example.dtype == torch.uint8
        sizes = [size if isinstance(size, int) else None for size in example.shape]
        self.channels_last, self.channels, self.geometry = declared_layout(sizes[1:])

    def forward(self, x: Tensor) -> Tensor:
        if self.takes_levels:  # with a straight-through gradient
            x = (x.detach().float() * 255).round().clamp(0, 255) + 255 * (x - x.detach())
        x = (x.permute(0, 2, 3, 1).contiguous() if self.channels_last else x).to(self.input_type)
        # `forward` skips torch's check of the batch size, which most graphs do not in fact depend on.
        if self.batch is None:
            return scores_in(self.graph.forward(x))
        padded = torch.cat([x, x.new_zeros(-len(x) % self.batch, *x.shape[1:])])
        groups = [scores_in(self.graph.forward(group)).reshape(self.batch, -1) for group in padded.split(self.batch)]
        return torch.cat(groups)[: len(x)]


def load_exported(path: Path, device: torch.device) -> Exported:
    from torch.export.passes import move_to_device_pass  # takes a second to import

    try:
        _refuse_code(path)
        # It logs a traceback before it raises.
        with tensors_only(), patch.object(logging.getLogger("torch.export"), "disabled", True):
            program = move_to_device_pass(torch.export.load(path), device)
    except InputError:
        raise
    except Exception as error:
        reason = "it holds pickled code" if isinstance(error, pickle.UnpicklingError) else first_line(error)
        raise InputError(f"{path} cannot be read as a torch.export archive of plain tensors: {reason}.") from error

    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    if len(inputs) != 1 or getattr(inputs[0], "ndim", 0) != 4:
        raise InputError(f"{path} must take one input, of the shape (N, C, H, W).")
    if not inputs[0].is_floating_point() and inputs[0].dtype != torch.uint8:
        raise InputError(f"{path} takes {inputs[0].dtype}; export it with an input of floats or of uint8.")
    for node in program.graph.nodes:
        names = [argument.name for argument in getattr(getattr(node.target, "_schema", None), "arguments", ())]
        given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
        if (given.get("training") or given.get("train")) and given.get("p") != 0:
            raise InputError(f"{path} was exported in training mode; call model.eval() before torch.export.export.")
    # Guards are Python source stored in the file.
    options = {"check_guards": False} if "check_guards" in inspect.signature(program.module).parameters else {}
    graph = program.module(**options)
    input_type = torch.float32 if inputs[0].dtype == torch.uint8 and _admit_floats(graph) else inputs[0].dtype

    batch = inputs[0].shape[0] if isinstance(inputs[0].shape[0], int) else None
    free, fixed = (Exported(graph, inputs[0], input_type, size) for size in (None, batch))
    if batch is None or fixed.geometry is None or fixed.channels is None:
        return fixed
    sample = torch.rand(batch + 1, fixed.channels, *fixed.geometry.size, generator=torch.Generator().manual_seed(0))
    sample = sample.to(device)
    with torch.no_grad():
        expected = fixed(sample)
        with suppress(RuntimeError):
            if torch.allclose(free(sample).view_as(expected), expected, rtol=1e-2, atol=1e-4):
                return free
    return fixed


def _admit_floats(module: Any) -> bool:
    """Let a graph take its levels as floats, which carry gradients, if it only moves them while they are uint8."""
    calls = {node: str(node.target).removeprefix("aten.").split(".")[0] for node in module.graph.nodes}
    levels = {node for node in calls if getattr(node.meta.get("val"), "dtype", None) == torch.uint8}
    if any(node.op != "placeholder" and not MOVES.fullmatch(calls[node]) for node in levels):
        return False
    for node, name in calls.items():
        if name == "_assert_tensor_metadata" and node.args[0] in levels:
            module.graph.erase_node(node)
    module.recompile()
    return True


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
