"""How the commands' time, memory and report grow with the number of images.

python benchmarks/growth.py SHARED [--parts commands report workers]
"""

import tempfile
from pathlib import Path

import numpy as np
from common import Materials, parser, peak_memory, python_memory, row, timed
from PIL import Image

HERE = Path(__file__).resolve().parent
MODEL = f"{HERE}/robust_models.py:fashion_strided", "--weights", f"{HERE}/heldout/fashion_strided_linf.safetensors"
COMMANDS = [
    "audit --eps 0.1",
    "attack --eps 0.1 --save-images",
    "compare --eps 0.1 -a fgsm,pgd",
    "explain",
    "certify --sigma 0.25 --samples 100",
    "universal --eps 0.1 --steps 200",
    "train --eps 0.1 --epochs 1",
]


def folder_of(count: int) -> str:
    """Fashion-MNIST training images as PNG files in class folders."""
    if not (folder := scratch / str(count)).exists():
        for number, (image, label) in enumerate(zip(*materials.fashion_images("train", count), strict=True)):
            (folder / str(int(label))).mkdir(parents=True, exist_ok=True)
            pixels = (image[0].numpy() * 255).round().astype(np.uint8)
            Image.fromarray(pixels).save(folder / str(int(label)) / f"{number}.png")
    return str(folder)


def run(words: str, count: int) -> tuple[float, float]:
    """Seconds and peak GB."""
    command, *options = words.split()
    (memory, _), seconds = timed(peak_memory, command, MODEL[0], folder_of(count), *MODEL[1:], *options)
    return seconds, memory


def commands() -> None:
    row("Command", "1,000 images", "10,000 images", "Time grows", "Memory grows", header=True)
    for words in COMMANDS:
        (few, low), (many, high) = (run(words, count) for count in (1000, 10_000))
        row(
            f"`{words}`",
            f"{few:.1f} s, {low:.2f} GB",
            f"{many:.1f} s, {high:.2f} GB",
            f"{many / few:.1f}x",
            f"{high / low - 1:.0%}",
        )


def report() -> None:
    words = "audit", MODEL[0], folder_of(50_000), *MODEL[1:], "--eps", "0.1", "--out", str(scratch / "out")
    memory, seconds = timed(python_memory, "-m", "feint", *words)
    size = (scratch / "out/report.html").stat().st_size / 1e6
    print(f"The audit of 50,000 images takes {seconds:.0f} s and {memory:.2f} GB, and its report {size:.2f} MB.")


def workers() -> None:
    one, two = (run(f"audit --eps 0.1 --workers {count}", 10_000)[0] for count in (1, 2))
    print(f"The audit of 10,000 images takes {one:.0f} s in one process, and {two:.0f} s with two workers.")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (commands, report, workers)}
    options = parser(__doc__)
    options.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = options.parse_args()
    materials, temporary = Materials(arguments), tempfile.TemporaryDirectory()
    scratch = Path(temporary.name)
    for name in arguments.parts:
        parts[name]()
        print()
