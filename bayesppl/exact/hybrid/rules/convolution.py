"""Convolution of non-negative arrays along their last axis, with a bound on the rounding error."""

from enum import Enum, auto

import numpy as np

from bayesppl.exact.hybrid.model.evaluator import compute_flushed_exp, compute_log_sum_exp
from bayesppl.utils.progress import check_deadline

MAX_SHIFTED_LENGTH = 12
# Above this many products per row, an FFT replaces direct summation.
_MAX_DIRECT_PRODUCTS = 2**27
# The error of direct summation from underflow, relative to the product of the largest inputs.
_UNDERFLOW_ERROR = 1e-280
_MAX_CHUNK_CELLS = 2**20


class Rounding(Enum):
    """How `convolve_log_weights` treats outputs that are too small for scaled floating-point arithmetic."""

    DOWN = auto()  # A lower bound.
    UP = auto()  # An upper bound.
    EXACT = auto()  # Summation in log space, which is about 100 times slower.


def convolve_by_shifts(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Convolve with one vectorized step for each entry of `right`. Leading axes broadcast."""
    shape = np.broadcast_shapes(left.shape[:-1], right.shape[:-1])
    result = np.zeros((*shape, left.shape[-1] + right.shape[-1] - 1))
    for shift in range(right.shape[-1]):
        result[..., shift : shift + left.shape[-1]] += left * right[..., shift, None]
    return result


def convolve_by_fft(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Convolve by FFT. The absolute error is a small multiple of epsilon times the product of the 2-norms."""
    length = left.shape[-1] + right.shape[-1] - 1
    fft_size = 1 << (length - 1).bit_length()
    return np.fft.irfft(np.fft.rfft(left, fft_size) * np.fft.rfft(right, fft_size), fft_size)[..., :length]


def estimate_convolution_cost(left_size: int, right_size: int) -> int:
    """Return the time of `convolve_log_weights` for one row, in array cells."""
    product_count = left_size * right_size
    return (left_size + right_size) * 4 if product_count > _MAX_DIRECT_PRODUCTS else product_count // 32 + left_size


def convolve_log_weights(left: np.ndarray, right: np.ndarray, rounding: Rounding) -> np.ndarray:
    """Return the log of the convolution of `exp(left)` and `exp(right)`. All have axes (batch, value)."""
    if left.shape[1] < right.shape[1]:
        left, right = right, left
    check_deadline()
    if rounding is Rounding.EXACT:
        return _convolve_in_log_space(left, right)
    left_scale, right_scale = (item.max(axis=1, keepdims=True, initial=-1e300) for item in (left, right))
    left, right = compute_flushed_exp(left - left_scale), compute_flushed_exp(right - right_scale)
    error: np.ndarray | float = _UNDERFLOW_ERROR
    if right.shape[1] <= MAX_SHIFTED_LENGTH:
        result = convolve_by_shifts(left, right)
    elif left.shape[1] * right.shape[1] <= _MAX_DIRECT_PRODUCTS:
        row_count = max(len(left), len(right))
        result = np.array([np.convolve(left[row % len(left)], right[row % len(right)]) for row in range(row_count)])
    else:
        result = convolve_by_fft(left, right)
        norms = np.linalg.norm(left, axis=1) * np.linalg.norm(right, axis=1)
        error = 16 * np.finfo(float).eps * norms[:, None] + _UNDERFLOW_ERROR
    bounded = result + error if rounding is Rounding.UP else np.maximum(result - error, 0.0)
    return np.log(bounded) + left_scale + right_scale


def _convolve_in_log_space(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    width = right.shape[1]
    padded = np.pad(left, ((0, 0), (width - 1, width - 1)), constant_values=-np.inf)
    windows = np.lib.stride_tricks.sliding_window_view(padded, width, axis=1)
    step = max(1, _MAX_CHUNK_CELLS // (width * max(len(left), len(right))))
    chunks = (windows[:, start : start + step] + right[:, None, ::-1] for start in range(0, windows.shape[1], step))
    return np.hstack(list(map(compute_log_sum_exp, chunks)))
