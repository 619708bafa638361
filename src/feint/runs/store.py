"""A run's output folder. It belongs to one recipe, and files appear in it whole or not at all."""

import csv
import io
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import torch
from pydantic import ValidationError

from feint.core.checkpoint import Checkpoint
from feint.core.classifier import Classifier
from feint.core.digests import digest
from feint.core.files import write_whole
from feint.errors import InputError
from feint.runs.schema import Recipe, RunFile


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def defused(cell: object) -> object:
        return "'" + cell if isinstance(cell, str) and cell.lstrip(" ").startswith(tuple("=+-@\t\r")) else cell

    text = io.StringIO()
    csv.writer(text).writerows(map(defused, row) for row in rows)
    return text.getvalue()


def model_fingerprint(classifier: Classifier, spec: str) -> str:
    """Covers the weights, the preprocessing and, for file.py:factory and .onnx, the file itself."""
    source = Path(spec if spec.lower().endswith(".onnx") else spec.rpartition(":")[0])
    tensors = classifier.mean, classifier.std, *classifier.state_dict().values()
    return digest(
        repr((classifier.geometry, classifier.class_names)).encode(),
        source.read_bytes() if source.suffix.lower() in (".py", ".onnx") else b"",
        *(tensor for tensor in tensors if isinstance(tensor, torch.Tensor) and not tensor.is_quantized),
    )


def default_folder(recipe: Recipe) -> Path:
    return Path(f"feint-{recipe.command}-{digest(recipe.model_dump_json().encode())[:8]}")


def checkpoint(folder: Path, recipe: Recipe, name: str) -> Checkpoint:
    """For unfinished work. The folder is claimed at the first write, so input that fails at once leaves none behind."""
    identity = digest(recipe.model_dump_json(exclude={"model", "data"}).encode())
    return Checkpoint(folder / name, identity, partial(claim, folder, recipe))


def check_free(folder: Path, recipe: Recipe) -> None:
    """Refuse a folder that holds anything but this same run."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; --out names a folder.")
    if not folder.exists() or all(path.name.startswith(".") for path in folder.iterdir()):
        return
    try:
        theirs = RunFile.model_validate_json((folder / "run.json").read_bytes()).recipe
    except (FileNotFoundError, ValidationError) as error:
        raise InputError(f"{folder} holds files that this run did not write; choose another --out.") from error
    # The same files may be reached by another path.
    changed = [name for name, value in recipe if value != getattr(theirs, name) and name not in ("model", "data")]
    if changed or theirs.model.rpartition(":")[2] != recipe.model.rpartition(":")[2]:
        what = ", ".join(name.removesuffix("_sha256").replace("_", " ") for name in changed) or "model"
        raise InputError(f"{folder} holds a different run (another {what}); choose another --out.")


def claim(folder: Path, recipe: Recipe) -> None:
    check_free(folder, recipe)
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "run.json").exists():
        write_whole(folder / "run.json", RunFile(recipe=recipe).model_dump_json(indent=2))
