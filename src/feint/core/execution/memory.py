"""Keeping freed memory for the next pass.

glibc hands a pass's activations back to the system, so the next pass pays for fresh pages. On a
CPU that can take a third of its time.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
# Setting either threshold stops glibc from raising both by itself, so they are left where it would end up.
USUAL_MMAP, USUAL_TRIM, RAISED_TRIM = 2**25, 2**26, 2**30

_mallopt = ctypes.CDLL(None).mallopt if platform.libc_ver()[0] == "glibc" else lambda *_: 0
_depth = 0


@contextmanager
def memory_kept() -> Iterator[None]:
    global _depth
    _depth += 1
    _mallopt(M_MMAP_THRESHOLD, USUAL_MMAP)
    _mallopt(M_TRIM_THRESHOLD, RAISED_TRIM)
    try:
        yield
    finally:
        _depth -= 1
        if _depth == 0:
            _mallopt(M_TRIM_THRESHOLD, USUAL_TRIM)
