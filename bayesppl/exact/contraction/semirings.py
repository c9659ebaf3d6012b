"""Semirings on which the NumPy back end evaluates a plan, and conversions between number representations."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

# Floating-point contraction does not rescale messages. No factor entry exceeds 1, so terms that underflow are
# negligible relative to a total above this threshold. A smaller total, including zero, is recomputed in log space.
UNDERFLOW_THRESHOLD = 1e-200
LOG_UNDERFLOW_THRESHOLD = math.log(UNDERFLOW_THRESHOLD)
MAX_CHUNK_SIZE = 2**16


class Semiring(NamedTuple):
    """A commutative semiring: its two operations, its multiplicative identity and its array dtype."""

    multiply: np.ufunc
    add: np.ufunc
    one: float
    dtype: type

    def make_ones(self, size: int) -> np.ndarray:
        return np.full((size, 1), self.one, dtype=self.dtype)

    def multiply_matrices(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Batched matrix product of `left` (batch, rows, inner, case) and `right` (batch, inner, columns, case).

        The case axis is broadcast. The inner axis is processed in chunks to bound temporary memory.
        """
        inner = left.shape[2]
        if inner == 1:
            return self.multiply(left, right)
        if self.add is np.add and left.shape[3] == right.shape[3] == 1:
            return np.matmul(left[..., 0], right[..., 0])[..., None]
        chunk_size = max(1, MAX_CHUNK_SIZE * inner // (left.size * right.shape[2] * right.shape[3]))
        total = self._multiply_chunk(left, right, slice(chunk_size))
        for start in range(chunk_size, inner, chunk_size):
            self.add(total, self._multiply_chunk(left, right, slice(start, start + chunk_size)), out=total)
        return total

    def _multiply_chunk(self, left: np.ndarray, right: np.ndarray, inner: slice) -> np.ndarray:
        terms = self.multiply(left[:, :, inner, None], right[:, None, inner])
        return terms[:, :, 0] if terms.shape[2] == 1 else self.add.reduce(terms, axis=2)


FLOAT_SEMIRING = Semiring(np.multiply, np.add, 1.0, float)
LOG_SEMIRING = Semiring(np.add, np.logaddexp, 0.0, float)
INTEGER_SEMIRING = Semiring(np.multiply, np.add, 1, object)


def compute_log(values: ArrayLike) -> NDArray[np.float64]:
    """Return the natural logarithm; zeros map to -inf without a warning."""
    with np.errstate(divide="ignore"):
        return np.log(values)


def compute_fraction_log(value: Fraction) -> float:
    """Return the natural logarithm of `value`, which may be outside the floating-point range."""
    if not value:
        return -math.inf
    binary_exponent = value.numerator.bit_length() - value.denominator.bit_length()
    return (
        math.log(value)
        if abs(binary_exponent) < 1000
        else math.log(value / Fraction(2) ** binary_exponent) + binary_exponent * math.log(2)
    )


def scale_to_integers(tables: Sequence[NDArray[np.object_]]) -> tuple[list[NDArray[np.object_]], list[int]]:
    """Multiply each Fraction table by its common denominator; return the integer tables and the denominators.

    Integer contraction avoids the gcd that Fraction computes in every operation.
    """
    integers, denominators = [], []
    for table in tables:
        entries = table.ravel().tolist()
        denominator = math.lcm(*[entry.denominator for entry in entries])
        scaled = [entry.numerator * (denominator // entry.denominator) for entry in entries]
        integers.append(np.array(scaled, dtype=object).reshape(table.shape))
        denominators.append(denominator)
    return integers, denominators


def normalize_to_fractions(weights: NDArray[np.object_]) -> NDArray[np.object_]:
    """Normalize integer `weights` to a flat array of Fractions. All-zero weights stay zero."""
    total = weights.sum() or 1
    return np.array([Fraction(weight, total) for weight in weights.ravel().tolist()], dtype=object)


def normalize_weights(weights: NDArray[np.float64], semiring: Semiring) -> NDArray[np.float64]:
    """Normalize linear or log `weights` (entry, case) to probabilities. A case with a zero total stays zero."""
    if semiring is LOG_SEMIRING:
        weights = np.exp(weights - weights.max(axis=0, initial=np.finfo(float).min))
    totals = weights.sum(axis=0)
    return weights / np.where(totals > 0, totals, 1)
