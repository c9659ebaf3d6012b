"""The least-squares equations of Normal factors, for a batch."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bayesppl.exact.hybrid.distributions.base import Numeric
from bayesppl.exact.hybrid.model.affine import AffineForm, scale_affine
from bayesppl.exact.hybrid.model.evaluator import sum_over_elements
from bayesppl.exact.hybrid.model.nodes import Factor
from bayesppl.exact.hybrid.rules.gaussian_statistics import Unknowns
from bayesppl.spec.ir.expressions import Reference


class Equations(NamedTuple):
    """The standardized residuals of one factor.

    Attributes:
        columns: The unknowns of each equation, with axes (equation, term); -1 for none.
        entries: Their coefficients and then the constant, with axes (batch, equation, term + 1).
        log_constant: The part of the log density that does not depend on the unknowns, with axes (batch,).
    """

    columns: np.ndarray
    entries: np.ndarray
    log_constant: np.ndarray


class Solution(NamedTuple):
    """The log normalizer, and the outputs of `solve_banded_least_squares` for the centered `unknowns`."""

    log_normalizer: np.ndarray
    moments: np.ndarray
    triangular: np.ndarray
    unknowns: Unknowns


def stack_equations(blocks: Sequence[Equations], batch_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns and entries of all `blocks`, padded to one number of terms."""
    equation_count, term_count = sum(len(block.columns) for block in blocks), max(b.columns.shape[1] for b in blocks)
    columns = np.full((equation_count, term_count), -1)
    entries, start = np.zeros((batch_size, equation_count, term_count + 1)), 0
    for block in blocks:
        rows, used_count = slice(start, start + len(block.columns)), block.columns.shape[1]
        columns[rows, :used_count], start = block.columns, rows.stop
        entries[:, rows, :used_count], entries[:, rows, -1] = block.entries[..., :-1], block.entries[..., -1]
    return columns, entries


def pack_equations(
    factor: Factor,
    columns: Mapping[Reference, np.ndarray],
    residual: AffineForm,
    log_constant: Numeric,
    batch_size: int,
) -> Equations:
    """Return the equations of `factor`, given the unknown that each input is, and its standardized `residual`."""
    if factor.counts is not None:
        residual, log_constant = scale_affine(residual, np.sqrt(factor.counts)), log_constant * factor.counts
    element_count = len(factor.element_indices)
    entries = np.empty((batch_size, element_count, len(columns) + 1))
    for position, key in enumerate((*columns, None)):
        entries[..., position] = residual.get(key, 0.0)
    column_table = np.column_stack([np.broadcast_to(column, element_count) for column in columns.values()])
    return Equations(column_table, entries, sum_over_elements(np.atleast_2d(log_constant), factor))
