"""Tuning of the C library's allocator for many temporary arrays."""

from functools import cache

import numpy as np


@cache
def raise_allocator_thresholds() -> None:
    """Allocate and free one large, untouched block.

    glibc then retains freed blocks up to that size. Otherwise it returns large temporary arrays to the kernel,
    and page faults take half of the time.
    """
    np.empty(31 * 2**20, dtype=np.uint8)
