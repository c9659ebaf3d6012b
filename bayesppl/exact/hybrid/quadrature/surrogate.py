"""Chebyshev interpolants of an expensive, smooth log density, on nested boxes around its mode.

A log likelihood of many rows is nearly quadratic there, so a few hundred evaluations determine it to rounding error.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

from bayesppl.exact.hybrid.distributions.base import LOG_DENSITY_FLOOR
from bayesppl.exact.hybrid.quadrature.mode_search import LogDensity, Mode
from bayesppl.utils.progress import check_deadline

# The half-widths of the boxes, in standard deviations of the mode's Gaussian approximation.
_RADII = np.array([3.5, 10.0, 30.0, 90.0])
# By axis count: the nodes along each axis, and the error that is allowed in the log density at the mode.
_NODE_COUNTS, _TOLERANCES = {2: 20, 3: 16}, {2: 1e-9, 3: 1e-6}
_CHUNK_SIZE = 4096


class _Interpolant(NamedTuple):
    """Coefficients with one axis per coordinate, and their estimated error: the sum over the two highest degrees."""

    coefficients: np.ndarray
    error: float


class SurrogateDensity:
    """Approximates `log_density` where an interpolant is accurate enough, and evaluates it elsewhere.

    Attributes:
        error: A bound on the relative error of an integral, given the interpolants' estimated errors.
    """

    def __init__(self, log_density: LogDensity, mode: Mode) -> None:
        self._log_density, self._mode = log_density, mode
        self._node_count = _NODE_COUNTS[len(mode.center)]
        self._tolerance = _TOLERANCES[len(mode.center)] + 1e-14 * abs(mode.log_density)
        self._interpolants: dict[int, _Interpolant] = {}
        self.error = 3 * self._tolerance

    def compute_log_density(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the log density at `coordinates` (point, axis)."""
        z_scores, values = self._mode.standardize_prefixes(coordinates), np.full(len(coordinates), np.nan)
        levels = _RADII.searchsorted(reduce(np.maximum, np.abs(z_scores).T))
        for level in np.flatnonzero(np.bincount(levels)[: len(_RADII)]).tolist():
            if level not in self._interpolants:
                self._interpolants[level] = self._fit_interpolant(_RADII[level])
            (coefficients, error), indices = self._interpolants[level], np.flatnonzero(levels == level)
            if error < np.inf:
                gaps = -_evaluate_series(coefficients, z_scores[indices] / _RADII[level])
                # The allowed error grows where the density is low, but stays too small to alter its shape.
                is_accurate = error <= np.minimum(self._tolerance * np.exp(gaps / 2), self._tolerance + gaps / 100)
                values[indices[is_accurate]] = self._mode.log_density - gaps[is_accurate]
        if (is_missing := np.isnan(values)).any():
            values[is_missing] = self._log_density(coordinates[is_missing])
        return values

    def _fit_interpolant(self, radius: float) -> _Interpolant:
        axis_count, nodes = len(self._mode.center), chebyshev.chebpts1(self._node_count)
        z_scores = radius * np.stack(np.meshgrid(*[nodes] * axis_count, indexing="ij"), -1).reshape(-1, axis_count)
        values = self._log_density(self._mode.center + z_scores @ self._mode.cholesky.T) - self._mode.log_density
        coefficients = values.reshape([self._node_count] * axis_count)
        if not (values > LOG_DENSITY_FLOOR).all():
            return _Interpolant(coefficients, np.inf)
        inverse = np.linalg.inv(chebyshev.chebvander(nodes, self._node_count - 1))
        for _ in range(axis_count):
            coefficients = np.tensordot(coefficients, inverse, (0, 1))
        is_high_degree = np.indices(coefficients.shape).max(axis=0) >= self._node_count - 2
        return _Interpolant(coefficients, float(np.abs(coefficients[is_high_degree]).sum()))


def _evaluate_series(coefficients: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Evaluate a tensor-product Chebyshev series at `points` (point, axis)."""
    size, chunks = len(coefficients), []
    for start in range(0, len(points), _CHUNK_SIZE):
        check_deadline()
        *outer, inner = points[start : start + _CHUNK_SIZE].T
        # The nodes of a line are consecutive, and share the contraction over the outer coordinates.
        is_first = np.diff(outer, prepend=np.nan).any(axis=0)
        first, *others = (chebyshev.chebvander(column[is_first], size - 1).T for column in outer)
        values = coefficients.reshape(size, -1).T @ first
        for basis in others:
            values = np.einsum("ijp,ip->jp", values.reshape(size, -1, basis.shape[1]), basis)
        if not is_first.all():
            values = values.take(np.cumsum(is_first) - 1, axis=1)
        chunks.append(np.einsum("ip,ip->p", values, chebyshev.chebvander(inner, size - 1).T))
    return np.concatenate(chunks)
