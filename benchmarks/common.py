"""Models, data and timing that the benchmarks share."""

import argparse
import gzip
import importlib
import json
import math
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

import numpy as np
import robust_models
import torch
from torch import Tensor, nn

import feint
from feint.core.classifier import choose_device
from feint.data.files import open_source
from feint.runs.config import data_set

Value = TypeVar("Value")


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    arguments.add_argument("shared", type=Path, help="the folder with zoo/ and data/; see docs/benchmarks.md")
    arguments.add_argument("--fashion", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    arguments.add_argument("--device", default="auto")
    return arguments


class Materials:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.shared, self.fashion, self.device = arguments.shared, arguments.fashion, choose_device(arguments.device)
        sys.dont_write_bytecode = True
        sys.path.insert(0, str(self.shared / "zoo"))
        self.zoo = importlib.import_module("zoo")
        where = torch.cuda.get_device_name() if self.device.type == "cuda" else f"{platform.machine()} CPU"
        print(f"feint {feint.__version__}, torch {torch.__version__}, {where}, {torch.get_num_threads()} threads\n")

    def problem(self, name: str, count: int | None, start: int = 0) -> tuple[nn.Module, Tensor, Tensor]:
        """A model by its name in the zoo, in heldout/ or on a hub, with `count` images of its data set."""
        rows = slice(start, None if count is None else start + count)
        if ":" in name or name.startswith("imagenet"):
            model = self.imagenet_model(name)
            data = data_set(open_source(str(self.shared / "data/photos/labels.csv")), model)
            batches = list(data.batches(data.indices[rows]))
            x, y = torch.cat([batch.images for batch in batches]), torch.cat([batch.labels for batch in batches])
        else:
            model = robust_models.load(name) if name in robust_models.NETWORKS else self.zoo.load_model(name)
            dataset = name.split("_")[0]
            x, y = (
                self.fashion_images("t10k", rows.stop)
                if dataset == "fashion"
                else self.zoo.load_images(dataset, rows.stop)
            )
            x, y = x[rows], y[rows]
        return model.to(self.device), x.to(self.device), y.long().to(self.device)

    def imagenet_model(self, name: str) -> feint.Classifier:
        if ":" in name:
            return feint.load_model(name, device=self.device)
        return feint.Classifier(self.zoo.load_model(name), geometry=feint.Geometry(3, (227, 227), 256)).to(self.device)

    def correct(self, name: str, count: int, start: int = 0) -> tuple[nn.Module, Tensor, Tensor]:
        """The first `count` images that the model gets right."""
        model, x, y = self.problem(name, 2 * count + 20, start)
        with torch.no_grad():
            rows = (torch.cat([model(part) for part in x.split(16)]).argmax(1) == y).nonzero()[:count, 0]
        return model, x[rows], y[rows]

    def fashion_images(self, split: str, count: int | None = None) -> tuple[Tensor, Tensor]:
        images, labels = (
            np.frombuffer(
                gzip.decompress((self.fashion / f"{split}-{name}-ubyte.gz").read_bytes()), "u1", offset=offset
            )
            for name, offset in (("images-idx3", 16), ("labels-idx1", 8))
        )
        return torch.tensor(images).view(-1, 1, 28, 28)[:count] / 255, torch.tensor(labels)[:count].long()


def timed(function: Callable[..., Value], *args: object, **kwargs: object) -> tuple[Value, float]:
    start = time.perf_counter()
    value = function(*args, **kwargs)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return value, time.perf_counter() - start


def python_memory(*words: str) -> float:
    """Runs Python with these arguments, and gives its peak memory in GB."""
    # A child's peak starts at its parent's size, so a small process in between does the measuring.
    measure = "import resource, subprocess, sys\n"
    measure += "subprocess.run(sys.argv[1:], check=True)\nprint(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    return (
        int(subprocess.check_output([sys.executable, "-c", measure, sys.executable, *words]).split()[-1]) * 1024 / 1e9
    )


def peak_memory(*words: str) -> tuple[float, dict]:
    """Runs `feint` with these arguments, and gives its peak memory in GB and its result.json."""
    with tempfile.TemporaryDirectory() as folder:
        return python_memory("-m", "feint", *words, "--out", folder), json.loads(
            Path(folder, "result.json").read_text()
        )


def row(*cells: object, header: bool = False) -> None:
    """One line of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    if header:
        print("|---" * len(cells) + "|")


def geometric_mean(values: Iterable[float]) -> float:
    logarithms = [math.log(value) for value in values]
    return math.exp(sum(logarithms) / len(logarithms))
