"""The packages that feint installs only on request."""

from importlib.util import find_spec

from feint.errors import InputError

PACKAGES = {"hf": "transformers", "onnx": "onnxruntime", "parquet": "pyarrow", "ray": "ray"}


def require_extra(extra: str, purpose: str) -> None:
    if find_spec(PACKAGES[extra]) is None:
        raise InputError(f"{purpose} needs the package {PACKAGES[extra]}; install it, or feint's extra [{extra}].")
