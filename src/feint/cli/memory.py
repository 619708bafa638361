"""How much memory the C libraries under torch hold on to. Only a process of feint's own may change that."""

import ctypes
import os
import platform
from collections.abc import Iterable
from typing import Any

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
KERNELS_PER_SHAPE = 24


def tune_memory(models: Iterable[Any]) -> None:
    """Before the first pass.

    glibc hands a pass's activations back to the system, and the next pass would pay for fresh pages. oneDNN compiles a
    kernel per convolution and batch size; every size comes up as images finish, and the usual 1,024 take 400 MB.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**25)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**30)
    shapes = {weight.shape for model in models for weight in model.parameters() if weight.dim() == 4}
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", str(KERNELS_PER_SHAPE * max(3, len(shapes))))
    os.environ.setdefault("LRU_CACHE_CAPACITY", "16")  # torch's own cache in front of that one
