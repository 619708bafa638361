"""Train the demo models with `feint train`, and cut `demo:fashion`, from the Fashion-MNIST files.

python scripts/make_demo.py /usr/share/datasets/fashion-mnist [MODEL ...]      # Debian's dataset-fashion-mnist
"""

import argparse
import gzip
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from feint import demo

CLASSES = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
RECIPES = {
    "standard": "new:cnn --method standard --epochs 6",
    "adversarial": "new:cnn --method pgd --steps 2 --reach 2.2 --eps 0.05 --epochs 6",
    "lipschitz": "new:lipschitz-cnn --method hkr --margin 0.4 --norm l2 --eps 36/255 --epochs 22 --batch 400",
}


def write_split(folder: Path, split: str, file: Path, count: int | None = None) -> None:
    images = np.frombuffer(gzip.decompress((folder / f"{split}-images-idx3-ubyte.gz").read_bytes()), "u1", offset=16)
    labels = np.frombuffer(gzip.decompress((folder / f"{split}-labels-idx1-ubyte.gz").read_bytes()), "u1", offset=8)
    np.savez_compressed(
        file, x=images.reshape(-1, 28, 28, 1)[:count], y=labels.astype("int64")[:count], class_names=CLASSES
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=list(RECIPES))
    arguments = parser.parse_args()
    write_split(arguments.folder, "t10k", demo.DATA["fashion"], 500)
    with tempfile.TemporaryDirectory() as work:
        write_split(arguments.folder, "train", Path(work, "train.npz"))
        for name in arguments.models:
            network, *options = RECIPES[name].split()
            command = ["feint", "train", network, "train.npz", *options, "--test", "demo:fashion", "--out", name]
            subprocess.run([sys.executable, "-m", *command], cwd=work, check=True)
            demo.MODELS[name].mkdir(exist_ok=True)
            for file in Path(work, name).glob("model.*"):
                shutil.copy(file, demo.MODELS[name])
