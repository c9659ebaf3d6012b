"""The importance proposal of cubature: a Gaussian mixture fitted by weighted EM, with heavy-tailed components."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import gammaln, ndtri

from bayesppl.exact.hybrid.quadrature.mode_search import Mode

_CHUNK_CELL_COUNT = 2**17
# The fraction of the points that is divided equally among the components, so that light ones are resolved.
_EQUAL_FRACTION = 0.12
# Student t components with 2 degrees of freedom have half of that, and this fraction of each component's weight.
_DEFENSIVE_FRACTION = 0.04
# The fraction of the points from Student t components at the modes, which EM cannot move or remove.
_ANCHOR_FRACTION = 0.02
# From this many axes, a covariance update is shrunk by its whole expected noise.
_NOISY_AXIS_COUNT = 20
_MIN_COMPONENT_WEIGHT = 1e-9
_MIN_LOG_TERM = -600.0


@dataclass(frozen=True, eq=False)
class GaussianMixture:
    """A mixture of multivariate normal distributions.

    Attributes:
        weights: Normalized weights, with axes (component,).
        means: Axes (component, axis).
        factors: Lower Cholesky factors of the covariances, with axes (component, axis, axis).
    """

    weights: np.ndarray
    means: np.ndarray
    factors: np.ndarray

    @classmethod
    def from_modes(cls, modes: Sequence[Mode]) -> GaussianMixture:
        """Return the mixture of the Laplace approximations at `modes`."""
        return cls(
            normalize_log_weights(np.array([mode.log_mass for mode in modes])),
            np.array([mode.center for mode in modes]),
            np.array([mode.cholesky for mode in modes]),
        )

    @cached_property
    def inverse_factors(self) -> np.ndarray:
        return np.linalg.inv(self.factors)

    @cached_property
    def log_determinants(self) -> np.ndarray:
        return np.log(np.diagonal(self.factors, axis1=1, axis2=2)).sum(axis=1)

    def standardize_points(self, points: np.ndarray) -> np.ndarray:
        """Return z-scores with axes (component, axis, point), for `points` with axes (point, axis)."""
        return self.inverse_factors @ (np.ascontiguousarray(points.T) - self.means[..., None])

    def compute_responsibilities(self, z_scores: np.ndarray) -> np.ndarray:
        """Return the probability of each component, with axes (component, point)."""
        log_values = (np.log(self.weights) - self.log_determinants)[:, None] - 0.5 * _sum_squares(z_scores)
        return normalize_log_weights(log_values)

    def run_em_step(self, points: np.ndarray, weights: np.ndarray) -> GaussianMixture:
        """Return the mixture after one EM step on `points` with normalized importance `weights`.

        Each component is shrunk toward its previous parameters, by its effective sample size. The update is computed
        in the component's standardized coordinates, so it is stable for any condition number.
        """
        z_scores, axis_count = self.standardize_points(points), points.shape[1]
        masses = self.compute_responsibilities(z_scores) * weights
        totals = masses.sum(axis=1)
        masses /= np.maximum(totals, 1e-300)[:, None]
        sample_sizes = 1 / np.maximum((masses**2).sum(axis=1), 1e-300)
        shifts = (z_scores @ masses[..., None]) * (sample_sizes / (sample_sizes + 1))[:, None, None]
        z_scores -= shifts
        scatter = (z_scores * masses[:, None]) @ z_scores.swapaxes(1, 2)
        # With many axes, sampling noise is most of the change. The James-Stein factor removes it.
        noise = min(axis_count / _NOISY_AXIS_COUNT, 1) ** 2 * axis_count * (axis_count + 1) / sample_sizes
        noise_fractions = np.fmin(noise / ((scatter - np.eye(axis_count)) ** 2).sum(axis=(1, 2)), 1)
        shrinkage = np.maximum((axis_count + 2) / (sample_sizes + axis_count + 2), noise_fractions)[:, None, None]
        eigenvalues, eigenvectors = np.linalg.eigh((1 - shrinkage) * scatter + shrinkage * np.eye(axis_count))
        covariances = (eigenvectors * eigenvalues.clip(1e-3, 1e3)[:, None]) @ eigenvectors.swapaxes(1, 2)
        is_retained = totals > _MIN_COMPONENT_WEIGHT
        return GaussianMixture(
            totals[is_retained] / totals[is_retained].sum(),
            (self.means + (self.factors @ shifts)[..., 0])[is_retained],
            (self.factors @ np.linalg.cholesky(covariances))[is_retained],
        )

    def add_components(self, centers: np.ndarray) -> GaussianMixture:
        """Add a component at each of `centers`: a copy of the nearest one, stretched in the direction of the center."""
        z_scores = self.standardize_points(centers)
        parents = self.compute_responsibilities(z_scores).argmax(axis=0)
        offsets = z_scores[parents, :, np.arange(len(centers))].clip(-1e3, 1e3)
        axis_count = centers.shape[1]
        stretches = np.eye(axis_count) + offsets[:, :, None] * offsets[:, None] / (2 * axis_count)
        weights = np.append(self.weights, 0.1 * self.weights[parents])
        return GaussianMixture(
            weights / weights.sum(),
            np.vstack([self.means, centers]),
            np.vstack([self.factors, self.factors[parents] @ np.linalg.cholesky(stretches)]),
        )


class Proposal:
    """A defensive mixture: each component of `fitted` as a normal and as a Student t, and a Student t at each mode."""

    def __init__(self, fitted: GaussianMixture, anchors: GaussianMixture) -> None:
        self._fitted = fitted
        fitted_count, anchor_count = len(fitted.weights), len(anchors.weights)
        fractions = (1 - _EQUAL_FRACTION) * fitted.weights + _EQUAL_FRACTION / fitted_count
        # The equal fraction dominates in a light component, whose fit is the least reliable.
        student_fractions = _DEFENSIVE_FRACTION * fitted.weights + _EQUAL_FRACTION / fitted_count / 2
        self._components = GaussianMixture(
            np.append((1 - _ANCHOR_FRACTION) * fractions, np.full(anchor_count, _ANCHOR_FRACTION / anchor_count)),
            np.vstack([fitted.means, anchors.means]),
            np.vstack([fitted.factors, anchors.factors]),
        )
        self._normal_weights = (1 - _ANCHOR_FRACTION) * (fractions - student_fractions)
        self._student_weights = self._components.weights - np.pad(self._normal_weights, (0, anchor_count))

    def transform_points(self, uniforms: np.ndarray) -> np.ndarray:
        """Map `uniforms` (point, axis count + 2) to draws. Column 0 selects the component; the last, a t's scale."""
        normal_count = len(self._normal_weights)
        boundaries = np.cumsum(np.append(self._normal_weights, self._student_weights))[:-1]
        selected = np.searchsorted(boundaries, uniforms[:, 0])
        points, is_student = ndtri(uniforms[:, 1:-1]), selected >= normal_count
        points[is_student] /= np.sqrt(-np.log(uniforms[is_student, -1:]))
        selected[is_student] -= normal_count
        for index, (mean, factor) in enumerate(zip(self._components.means, self._components.factors, strict=True)):
            members = np.flatnonzero(selected == index)
            points[members] = mean + points[members] @ factor.T
        return points

    def compute_log_density(self, points: np.ndarray) -> np.ndarray:
        """Return the normalized log density at `points`, which have axes (point, axis)."""
        chunk_count = math.ceil(len(points) * self._components.means.size / _CHUNK_CELL_COUNT)
        return np.concatenate([self._compute_chunk(chunk) for chunk in np.array_split(points, chunk_count)])

    def compute_log_control(self, points: np.ndarray) -> np.ndarray:
        """Return the log density of the fitted mixture alone, up to a constant: the best estimate of the target."""
        offsets = (np.log(self._fitted.weights) - self._fitted.log_determinants)[:, None]
        chunks = np.array_split(points, math.ceil(len(points) * self._fitted.means.size / _CHUNK_CELL_COUNT))
        return np.concatenate(
            [_compute_log_sum(offsets - 0.5 * _sum_squares(self._fitted.standardize_points(c))) for c in chunks]
        )

    def _compute_chunk(self, points: np.ndarray) -> np.ndarray:
        half_dimension, normal_count = points.shape[1] / 2, len(self._normal_weights)
        half_distances = 0.5 * _sum_squares(self._components.standardize_points(points))
        log_scales = -self._components.log_determinants - half_dimension * math.log(2 * math.pi)
        normal_offsets = np.log(self._normal_weights) + log_scales[:normal_count]
        student_offsets = np.log(self._student_weights) + log_scales + gammaln(1 + half_dimension)
        log_values = np.vstack(
            [
                normal_offsets[:, None] - half_distances[:normal_count],
                student_offsets[:, None] - (1 + half_dimension) * np.log(1 + half_distances),
            ]
        )
        return _compute_log_sum(log_values)


def _compute_log_sum(log_values: np.ndarray) -> np.ndarray:
    maxima = log_values.max(axis=0)
    return maxima + np.log(np.exp(np.maximum(log_values - maxima, _MIN_LOG_TERM)).sum(axis=0))


def _sum_squares(z_scores: np.ndarray) -> np.ndarray:
    return np.einsum("kap,kap->kp", z_scores, z_scores)


def normalize_log_weights(log_weights: np.ndarray) -> np.ndarray:
    """Return the softmax along the first axis. No result is subnormal or zero."""
    weights = np.exp(np.maximum(log_weights - log_weights.max(axis=0), _MIN_LOG_TERM / 2))
    return weights / weights.sum(axis=0)
