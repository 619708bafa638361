"""Small models and 500 Fashion-MNIST test images, shipped so that `feint demo` needs no network."""

from pathlib import Path

FILES = Path(__file__).parent / "files"
MODELS = {name: FILES / name for name in ("standard", "adversarial", "lipschitz")}
DATA = {"fashion": FILES / "fashion.npz"}
