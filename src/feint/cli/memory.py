"""How much memory the C libraries under torch hold on to."""

import ctypes
import os
import platform
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
# Setting either threshold stops glibc from raising both by itself, so they are left where it would end up.
USUAL_MMAP, USUAL_TRIM, RAISED_TRIM = 2**25, 2**26, 2**30

KERNELS_PER_SHAPE = 24

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_is_kept = False


@contextmanager
def memory_kept() -> Iterator[None]:
    """glibc hands a pass's activations back to the system, and the next pass would pay for fresh pages."""
    global _is_kept
    if _glibc is None or _is_kept:
        yield
        return
    _is_kept = True
    _glibc.mallopt(M_MMAP_THRESHOLD, USUAL_MMAP)
    _glibc.mallopt(M_TRIM_THRESHOLD, RAISED_TRIM)
    try:
        yield
    finally:
        _is_kept = False
        _glibc.mallopt(M_TRIM_THRESHOLD, USUAL_TRIM)


def bound_kernel_caches(models: Iterable[nn.Module]) -> None:
    """For a process of feint's own, before its first pass.

    oneDNN compiles a kernel for each convolution and batch size. As images finish, every size comes up, and the
    1,024 kernels that it keeps by default take 400 MB.
    """
    shapes = {weight.shape for model in models for weight in model.parameters() if weight.dim() == 4}
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", str(KERNELS_PER_SHAPE * max(3, len(shapes))))
    os.environ.setdefault("LRU_CACHE_CAPACITY", "16")  # torch's own cache in front of that one
