"""Mass matrix adaptation: a normal approximation of one mode, fitted to draws and their gradients.

The metric minimizes the Fisher divergence between the whitened posterior and a standard normal distribution: first
with a diagonal matrix, then with a low-rank correction.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from bayesppl.mcmc.logdensity.program import FloatArray
from bayesppl.mcmc.nuts.state import ChainTrace, ModeParameters

# All correlations are estimated up to this many continuous values, and beyond that only those in a subspace.
MAX_DENSE_SIZE = 300
MAX_LEADING_DIRECTIONS = 16
DRAWS_PER_LEADING_DIRECTION = 5
# An eigenvector is dropped if its scale is within this factor of 1: the first if it is among the leading directions.
MIN_LEADING_SCALE, MIN_OTHER_SCALE = 1.1, 1.3
# Up to this many continuous values, a full rank costs little beside a gradient, so no eigenvector is dropped.
MAX_FULL_RANK_SIZE = 24
# Two modes are distinct if their centers differ by this many standard deviations, or their scales by this factor.
MIN_MODE_SEPARATION = 3.0
MIN_MODE_SCALE_RATIO = 8.0
# The metric accounts for the support's boundary if the trajectories that hit it exceed this count and this fraction.
MIN_BOUNDARY_HITS, MIN_BOUNDARY_FRACTION = 10, 0.2


@dataclass(frozen=True, eq=False)
class ModeApproximation:
    """One mode's entry of `ModeParameters`, with the draws that it was fitted to.

    Attributes:
        positions: Shape (draw, position).
        inverse_mass_sqrt: Shape (position,): the square root of the diagonal inverse mass matrix.
        low_rank_scales: Shape (rank,).
        eigenvectors: Shape (rank, continuous).
        integration_time: The mean duration of an HMC trajectory, or 0 if all transitions are NUTS.
    """

    positions: FloatArray
    inverse_mass_sqrt: FloatArray
    step_size: float
    mean_logdensity: float = 0.0
    evaluations_per_draw: float = 0.0
    low_rank_scales: FloatArray = field(default_factory=lambda: np.zeros(0))
    eigenvectors: FloatArray = field(default_factory=lambda: np.zeros((0, 0)))
    integration_time: float = 0.0

    @property
    def log_mass(self) -> float:
        """The log posterior mass, up to a constant that is common to modes of the same shape."""
        return self.mean_logdensity + float(np.log(self.inverse_mass_sqrt).sum() + np.log(self.low_rank_scales).sum())

    @cached_property
    def _moments(self) -> tuple[FloatArray, FloatArray]:
        return self.positions.mean(axis=0), np.maximum(self.positions.std(axis=0), self.inverse_mass_sqrt)

    def contains_point(self, position: FloatArray, logdensity: float) -> bool:
        """Return whether each coordinate is typical of this mode, and `logdensity` is between typical and its peak."""
        (mean, std), size = self._moments, len(self.inverse_mass_sqrt)
        if not abs(logdensity - self.mean_logdensity - size / 4) < size / 4 + 1 + 2 * math.sqrt(size):
            return False
        return bool((np.abs(position - mean) < (1 + math.sqrt(2 * math.log(size))) * std).all())

    def overlaps_mode(self, other: ModeApproximation) -> bool:
        """Return whether `other` is close enough in location and scale for NUTS to mix between the two."""
        mean, std = self._moments
        difference = other.positions.mean(axis=0) - mean
        if (np.abs(difference) > MIN_MODE_SEPARATION * std).any():
            return False
        if (np.abs(np.log(other.inverse_mass_sqrt / self.inverse_mass_sqrt)) > np.log(MIN_MODE_SCALE_RATIO)).any():
            return False
        if not len(self.low_rank_scales) or len(self.positions) < 3 * len(difference):
            return True
        covariance = np.atleast_2d(np.cov(self.positions / std, rowvar=False))
        squared_distance = (difference / std) @ np.linalg.pinv(covariance, hermitian=True) @ (difference / std)
        return bool(squared_distance < MIN_MODE_SEPARATION**2 + len(difference))


def fit_mode(trace: ChainTrace, previous: ModeApproximation) -> ModeApproximation:
    """Fit a mode to a warmup `trace`. If some value never changed, the diagonal of `previous` is kept.

    For a normal posterior a few draws give the exact metric, even before the chain reaches the typical set.
    """
    draw_count, continuous_size = trace.gradients.shape
    std = trace.positions.std(axis=0)
    has_moved = (std[:continuous_size] > 1e-15 * np.abs(trace.positions[0, :continuous_size])).all()
    is_bounded = trace.hit_boundary.sum() > max(MIN_BOUNDARY_HITS, MIN_BOUNDARY_FRACTION * draw_count)
    gradients = _add_boundary_gradients(trace) if has_moved and is_bounded else trace.gradients
    scales = np.concatenate([np.sqrt(std[:continuous_size] / gradients.std(axis=0)), std[continuous_size:] + 0.5])
    scales = np.where(np.isfinite(scales), scales, std)
    mean_logdensity = float(trace.logdensities.mean())
    mode = ModeApproximation(
        trace.positions, scales, trace.final_step_size, mean_logdensity, trace.evaluations_per_draw
    )
    if not has_moved or not (scales > 0).all():
        return replace(mode, inverse_mass_sqrt=previous.inverse_mass_sqrt, step_size=float(trace.step_sizes[-1]))
    low_rank_scales, eigenvectors = _fit_low_rank_correction(
        trace.positions[:, :continuous_size] / scales[:continuous_size],
        gradients * scales[:continuous_size],
        distinct_count=len(np.unique(trace.logdensities)),
    )
    return replace(mode, low_rank_scales=low_rank_scales, eigenvectors=eigenvectors)


def _add_boundary_gradients(trace: ChainTrace) -> FloatArray:
    """Add the gradients of a normal distribution with the draws' covariance, since no gradient reflects a boundary."""
    draw_count, continuous_size = trace.gradients.shape
    positions = trace.positions[:, :continuous_size]
    std = positions.std(axis=0)
    scores = (positions - positions.mean(axis=0)) / std
    if continuous_size <= MAX_DENSE_SIZE and draw_count > 3 * continuous_size:
        scores = scores @ _compute_matrix_power(scores.T @ scores / draw_count, -1)
    return trace.gradients - scores / std


def _fit_low_rank_correction(
    positions: FloatArray, gradients: FloatArray, distinct_count: int
) -> tuple[FloatArray, FloatArray]:
    """Return scales and eigenvectors, from diagonally whitened arrays with axes (draw, continuous)."""
    size = positions.shape[1]
    direction_count = min(MAX_LEADING_DIRECTIONS, distinct_count // DRAWS_PER_LEADING_DIRECTION)
    is_estimable = size > 1 and (np.abs(positions) + np.abs(gradients) < 1e50).all()
    if is_estimable and size <= MAX_DENSE_SIZE and distinct_count >= 2 * size + 2:
        scales, eigenvectors = _decompose_geometric_mean(positions, gradients)
        return (scales, eigenvectors) if size <= MAX_FULL_RANK_SIZE else _select_significant(scales, eigenvectors)
    if not (is_estimable and direction_count):
        return np.zeros(0), np.zeros((0, 0))
    # A draw and its gradient cancel in each direction that is already standard normal, without sampling error.
    residuals = positions + gradients
    residuals -= residuals.mean(axis=0)
    components = np.linalg.svd(residuals, full_matrices=False)[2][:direction_count]
    # A coordinate is strongly correlated with others if both its draws and its gradients have large variance.
    correlated_indices = np.argsort(-positions.std(axis=0) * gradients.std(axis=0))[: 1 + direction_count // 2]
    basis = np.linalg.qr(np.concatenate([components, np.arange(size) == correlated_indices[:, None]]).T)[0]
    scales, eigenvectors = _decompose_geometric_mean(positions @ basis, gradients @ basis)
    return _select_significant(scales, eigenvectors @ basis.T)


def _select_significant(scales: FloatArray, eigenvectors: FloatArray) -> tuple[FloatArray, FloatArray]:
    factors = np.maximum(scales, 1 / scales)
    is_leading = np.argsort(np.argsort(-factors)) < MAX_LEADING_DIRECTIONS
    is_significant = factors > np.where(is_leading, MIN_LEADING_SCALE, MIN_OTHER_SCALE)
    return scales[is_significant], eigenvectors[is_significant]


def _decompose_geometric_mean(positions: FloatArray, gradients: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the square roots of the eigenvalues, and the eigenvectors, of the geometric mean of two matrices.

    These are the covariance of `positions` and the inverse covariance of `gradients`.
    """
    position_covariance, gradient_covariance = np.cov(positions, rowvar=False), np.cov(gradients, rowvar=False)
    root, inverse_root = (_compute_matrix_power(gradient_covariance, exponent) for exponent in (0.5, -0.5))
    geometric_mean = inverse_root @ _compute_matrix_power(root @ position_covariance @ root, 0.5) @ inverse_root
    eigenvalues, eigenvectors = np.linalg.eigh(geometric_mean)
    return np.sqrt(np.maximum(eigenvalues, 1e-16)), eigenvectors.T


def _compute_matrix_power(matrix: FloatArray, exponent: float) -> FloatArray:
    """Raise a symmetric positive semidefinite `matrix` to a power, with its eigenvalues bounded away from 0."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return eigenvectors * np.maximum(eigenvalues, 1e-14 * eigenvalues[-1] + 1e-300) ** exponent @ eigenvectors.T


def stack_modes(modes: Sequence[ModeApproximation], continuous_size: int) -> ModeParameters:
    """Convert `modes` to the padded arrays that the kernels read."""
    ranks = np.array([len(mode.low_rank_scales) for mode in modes])
    eigenvectors = np.zeros((len(modes), ranks.max(), continuous_size))
    low_rank_scales = np.ones((len(modes), ranks.max()))
    for index, (mode, rank) in enumerate(zip(modes, ranks, strict=True)):
        if rank:
            eigenvectors[index, :rank], low_rank_scales[index, :rank] = mode.eigenvectors, mode.low_rank_scales
    centers = np.array([mode.positions.mean(axis=0) for mode in modes])
    centers[:, continuous_size:] = centers[:, continuous_size:].round()
    scales = np.array([mode.inverse_mass_sqrt for mode in modes])
    return ModeParameters(
        centers=centers,
        inverse_mass_sqrt=scales,
        ranks=ranks,
        eigenvectors=eigenvectors,
        low_rank_scales=low_rank_scales,
        step_sizes=np.array([mode.step_size for mode in modes]),
        integration_times=np.array([mode.integration_time for mode in modes]),
        log_determinants=np.log(scales[:, :continuous_size]).sum(axis=1) + np.log(low_rank_scales).sum(axis=1),
        mean_logdensities=np.array([mode.mean_logdensity for mode in modes]),
        max_count_steps=2 + 5 * scales.max(axis=0),
    )
