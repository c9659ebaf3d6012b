"""Rewrites of long sums of log-probability terms: sufficient statistics of Normal rows, and common factors."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from bayesppl.mcmc.logdensity.affine import AffineExpander, AffineMap, get_row_indices
from bayesppl.mcmc.logdensity.opcodes import DIV, MUL, SQUARED_Z_SCORE, SUB
from bayesppl.mcmc.logdensity.program import FloatArray
from bayesppl.mcmc.logdensity.tape import CONSTANT, MAX_SLOTS, ONE, ZERO, Slots, Tape

MIN_GROUP_SIZE, MIN_HOISTED_SQUARES = 24, 100
MAX_GROUPS = 32
# Limits on the QR decomposition of a design matrix.
MAX_DESIGN_ELEMENTS, MAX_DESIGN_OPERATIONS = 20_000_000, 2_000_000_000
# Entries of R below this fraction of their column's norm are the rounding errors of structural zeros.
ROUNDING_TOLERANCE = 2e-15


class _Replacement(NamedTuple):
    """The weighted sum of the matrix entries at `indices` equals `weight` times the sum of `slots`."""

    indices: NDArray[np.intp]
    slots: Slots
    weight: float


def compress_terms(tape: Tape, matrix: sparse.csr_array, is_excluded: NDArray[np.bool_]) -> sparse.csr_array:
    """Return a matrix, shape (cell, slot), that gives the same cells from fewer operations, recorded on `tape`.

    The stored entries of `matrix` for which `is_excluded` is true stay as they are.
    """
    columns: tuple[NDArray, ...] = get_row_indices(matrix), matrix.indices, matrix.data
    cells, slots, weights = (column[~is_excluded] for column in columns)
    is_kept, entries = np.ones(len(slots), dtype=bool), [tuple(column[is_excluded] for column in columns)]
    for rewrite in (_compress_squares, _extract_common_factors):
        for indices, new_slots, weight in rewrite(tape, cells, slots, weights):
            is_kept[indices] = False
            entries.append((np.full(len(new_slots), cells[indices[0]]), new_slots, np.full(len(new_slots), weight)))
    entries.append((cells[is_kept], slots[is_kept], weights[is_kept]))
    cells, slots, weights = map(np.concatenate, zip(*entries, strict=True))
    return sparse.csr_array((weights, (cells, slots)), shape=(matrix.shape[0], tape.slot_count))


def _find_groups(is_candidate: NDArray[np.bool_], cells: NDArray, keys: Slots) -> list[NDArray[np.intp]]:
    """Return the indices of the largest groups of candidates with equal cell and key."""
    indices = np.flatnonzero(is_candidate)
    _, labels, sizes = np.unique(cells[indices] * MAX_SLOTS + keys[indices], return_inverse=True, return_counts=True)
    largest = np.argsort(-sizes, kind="stable")[:MAX_GROUPS]
    return [indices[labels == label] for label in largest if sizes[label] >= MIN_GROUP_SIZE]


def _compress_squares(tape: Tape, cells: NDArray, slots: Slots, weights: FloatArray) -> Iterator[_Replacement]:
    """Replace |y - X u|^2 / s^2 by |R (u, -1)|^2 / s^2, where R is the triangular factor of (X, y).

    If that saves nothing, only the division by s^2 is moved out of the sum.
    """
    opcodes, (means, b, observed) = tape.opcodes[slots], tape.operands[slots].T
    is_z_score = opcodes == SQUARED_Z_SCORE
    is_candidate = (is_z_score | ((opcodes == MUL) & (means == b))) & (weights < 0)
    scales = np.where(is_z_score, b, ONE)
    is_known = tape.opcodes[scales] == CONSTANT
    if not (groups := _find_groups(is_candidate, cells, unknown_scales := np.where(is_known, ONE, scales))):
        return
    expander = AffineExpander(tape, slots)
    for indices in groups:
        known_scales = np.where(is_known[indices], tape.values[scales[indices]], 1.0)
        row_weights, scale = np.sqrt(-weights[indices]) / np.abs(known_scales), unknown_scales[indices[:1]]
        design = expander.expand_slots(means[indices])
        if (factorization := _factorize_design(design, tape.values[observed[indices]], row_weights)) is not None:
            columns, factor = factorization
            predictions = tape.record_sum(tape.record_operation(MUL, tape.record_constants(factor[:, :-1]), columns))
            targets = tape.record_constants(factor[:, -1])
            yield _Replacement(indices, tape.record_operation(SQUARED_Z_SCORE, predictions, scale, targets), -1.0)
        elif len(indices) >= MIN_HOISTED_SQUARES and is_z_score[indices].all() and np.isfinite(row_weights**2).all():
            residuals = tape.record_operation(SUB, means[indices], observed[indices])
            squares = tape.record_operation(MUL, residuals, residuals)
            total = tape.record_sum(tape.record_operation(MUL, squares, tape.record_constants(row_weights**2)))
            quotient = tape.record_operation(DIV, tape.record_operation(DIV, total, scale), scale)
            yield _Replacement(indices, quotient, -1.0)


def _factorize_design(
    design: AffineMap, observed: FloatArray, row_weights: FloatArray
) -> tuple[Slots, FloatArray] | None:
    """Return the slots u and the factor R, or None if R is too costly to compute or no sparser than X."""
    columns, column_counts = np.unique(design.matrix.indices, return_counts=True)
    size, width = len(observed), len(columns) + 1
    if 2 * width > size or size * width > min(MAX_DESIGN_ELEMENTS, MAX_DESIGN_OPERATIONS / width):
        return None
    columns = columns[np.argsort(column_counts, kind="stable")]  # Sparse columns first, to limit the fill-in.
    augmented = np.column_stack([design.matrix[:, columns].toarray(), observed - design.offsets]) * row_weights[:, None]
    if not (np.abs(augmented) < 1e150).all():
        return None
    factor = np.linalg.qr(augmented, mode="r")
    coefficients = factor[:, :-1]
    coefficients[np.abs(coefficients) < ROUNDING_TOLERANCE * np.linalg.norm(coefficients, axis=0)] = 0
    return (columns, factor) if np.count_nonzero(coefficients) < design.matrix.nnz else None


def _extract_common_factors(tape: Tape, cells: NDArray, slots: Slots, weights: FloatArray) -> Iterator[_Replacement]:
    """Replace a sum of products with one common factor by the product of that factor and a sum."""
    a, b = tape.operands[slots, :2].T
    is_product = (tape.opcodes[slots] == MUL) & (a != b)
    use_counts = np.bincount(np.concatenate([a[is_product], b[is_product], [ZERO]]), minlength=tape.slot_count)
    factors, cofactors = np.where(use_counts[a] >= use_counts[b], [a, b], [b, a])
    for indices in _find_groups(is_product, cells, factors):
        total = tape.record_sum(tape.record_operation(MUL, cofactors[indices], tape.record_constants(weights[indices])))
        yield _Replacement(indices, tape.record_operation(MUL, factors[indices[:1]], total), 1.0)
