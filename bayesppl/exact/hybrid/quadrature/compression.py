"""Compression of a large quadrature grid, for expectations of functions that are smooth in the axes.

A grid resolves the density, which varies much faster than a typical conditional probability. So its points are binned
in standardized coordinates, and each bin is replaced by sigma points with the same mass, mean and covariance.
"""

from collections.abc import Sequence

import numpy as np

from bayesppl.exact.hybrid.quadrature.grid import QuadratureGrid
from bayesppl.exact.hybrid.quadrature.mode_search import Mode
from bayesppl.exact.hybrid.quadrature.transforms import AxisTransform

# The coarse rule's bins are wider by this factor. The error is of fourth order in the width.
_COARSE_WIDTH_RATIO = 1.55
# The bins widen beyond this many standard deviations.
_LINEAR_RANGE = 6.0
# Below these fractions of the target error, a bin's importance makes it one point, and a boundary point.
_MIN_SPLIT_FRACTION, _MAX_BOUNDARY_FRACTION = 1e-3, 1e-6
# A bin with more mass shows that the mode overstates the posterior's width, so that both rules could share a bin.
_MAX_BIN_MASS = 0.1


def compress_grid(
    grid: QuadratureGrid, axes: Sequence[AxisTransform], mode: Mode, bin_width: float, target_error: float
) -> QuadratureGrid | None:
    """Return a grid whose full and coarse rules have separate points, or None if the bins are too wide.

    Args:
        grid: The grid of a density with one mode and no breakpoint.
        axes: The transform of each axis.
        mode: The source of the standardized coordinates.
        bin_width: The width of the full rule's bins, in standard deviations.
        target_error: The accuracy that an expectation should have.
    """
    coordinates = np.column_stack(
        [axis.to_coordinate(values) for axis, values in zip(axes, grid.points.T, strict=True)]
    )
    z_scores = mode.standardize_prefixes(coordinates).T.copy()
    if not np.isfinite(z_scores).all():
        return None
    positions = _LINEAR_RANGE * np.arcsinh(z_scores / _LINEAR_RANGE) / bin_width
    full_bins, coarse_bins = _assign_bins(positions), _assign_bins(positions / _COARSE_WIDTH_RATIO + 0.3)
    if np.bincount(full_bins, grid.weights).max() > _MAX_BIN_MASS:
        return None
    is_coarse, importance = grid.coarse_weights > 0, grid.importance / (grid.importance.sum() * target_error)
    full_points, weights, is_boundary = _build_sigma_points(z_scores, grid.weights, importance, full_bins)
    coarse_points, coarse_weights, _ = _build_sigma_points(
        z_scores[:, is_coarse], grid.coarse_weights[is_coarse], importance[is_coarse], coarse_bins[is_coarse]
    )
    coordinates = mode.center + np.vstack([full_points, coarse_points]) @ mode.cholesky.T
    padding = 0, len(coarse_weights)
    return QuadratureGrid(
        np.column_stack([axis.to_value(column) for axis, column in zip(axes, coordinates.T, strict=True)]),
        np.pad(weights, padding),
        np.pad(coarse_weights, (len(weights), 0)),
        np.pad(is_boundary, padding),
        np.full(len(coordinates), np.inf),
    )


def _assign_bins(positions: np.ndarray) -> np.ndarray:
    """Return a flat bin index for each of `positions` (axis, point), whose unit is the bin width."""
    indices = np.floor(positions).astype(np.intp)
    indices -= indices.min(axis=1, keepdims=True)
    keys = np.ravel_multi_index(tuple(indices), indices.max(axis=1) + 1)
    return keys if keys.max() < 4 * len(keys) else np.unique(keys, return_inverse=True)[1]


def _build_sigma_points(
    z_scores: np.ndarray, weights: np.ndarray, importance: np.ndarray, bins: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return points (point, axis), their weights, and the mask of the lightest, for `z_scores` (axis, point)."""
    is_occupied = np.bincount(bins, weights) > 0
    bins, axis_count = (np.cumsum(is_occupied) - 1)[bins], len(z_scores)
    masses, bin_importance = np.bincount(bins, weights), np.bincount(bins, importance)
    fractions = weights / masses[bins]
    means = np.array([np.bincount(bins, fractions * row) for row in z_scores])
    offsets, covariances = z_scores - means[:, bins], np.zeros((len(masses), axis_count, axis_count))
    for row, column in zip(*np.tril_indices(axis_count), strict=True):
        covariances[:, row, column] = np.bincount(bins, fractions * offsets[row] * offsets[column])
    is_split = bin_importance > _MIN_SPLIT_FRACTION
    variances, directions = np.linalg.eigh(covariances[is_split])
    steps = (directions * np.sqrt(axis_count * variances.clip(min=0))[:, None]).swapaxes(1, 2)
    sigma_points = means.T[is_split, None] + np.concatenate([steps, -steps], axis=1)
    point_weights = np.append(np.repeat(masses[is_split] / (2 * axis_count), 2 * axis_count), masses[~is_split])
    is_boundary = np.pad(bin_importance[~is_split] < _MAX_BOUNDARY_FRACTION, (sigma_points[..., 0].size, 0))
    return np.vstack([sigma_points.reshape(-1, axis_count), means.T[~is_split]]), point_weights, is_boundary
