"""Detection of posteriors that an improper prior leaves with infinite mass.

A flat direction among the variables that a rule eliminates is detected by that rule.
"""

from collections.abc import Callable, Sequence
from itertools import combinations

import numpy as np

from bayesppl.errors import build_improper_posterior_error
from bayesppl.exact.hybrid.distributions.base import LOG_DENSITY_FLOOR
from bayesppl.exact.hybrid.engine.collapsed_density import CollapsedDensity
from bayesppl.exact.hybrid.engine.search_starts import collect_start_values
from bayesppl.exact.hybrid.model.intervals import IntervalAnalysis
from bayesppl.exact.hybrid.model.nodes import ElementKey, LoweredModel
from bayesppl.exact.hybrid.model.pruning import prune_model

BASE_POINT_COUNT = 4
_RANDOM_DIRECTION_COUNT = 64
_MAX_PAIRED_AXES = 8
_GENERIC_SLOPE = np.pi / 5
# The mass in a logarithmic shell must fall between these two distances, which exceed the scale of any data.
_RADII = np.array([1e40, 1e80])
_MIN_LOG_DECAY = 1e-3


def check_improper_priors_have_evidence(model: LoweredModel) -> None:
    """Raise BayespplError if an unobserved element with an improper prior has no evidence below it."""
    latent_masks = prune_model(model, IntervalAnalysis(model), {}, {}).latent_masks
    for name, node in model.nodes.items():
        if (node.improper_mask & ~latent_masks.get(name, np.False_)).any():
            description = "it" if node.size == 1 else "some of its elements"
            raise build_improper_posterior_error([name], f"no observation depends on {description}")


def check_tail_decay(density: CollapsedDensity, intervals: IntervalAnalysis) -> None:
    """Raise BayespplError if `density` is not integrable along a ray in the axes that have improper priors."""
    axes, nodes = density.plan.axes, density.plan.model.nodes
    if len(improper := np.flatnonzero([nodes[name].improper_mask[index] for name, index in axes])):
        bounds = np.array([intervals.bound_element(*element) for element in axes])
        check_rays(density.compute_log_density, axes, improper, draw_interior_points(density, intervals), bounds)


def check_rays(
    compute_log_density: Callable[[np.ndarray], np.ndarray],
    axes: Sequence[ElementKey],
    improper: np.ndarray,
    bases: np.ndarray,
    bounds: np.ndarray,
) -> None:
    """Raise BayespplError if a density is not integrable toward infinity along a ray, or toward a bound of zero.

    Args:
        compute_log_density: Maps points (point, axis) to log densities. The points cycle through the bases.
        axes: The element on each axis.
        improper: The indices of the axes that have improper priors.
        bases: The origins of the rays, with axes (base, axis).
        bounds: The support, with axes (axis, 2).
    """
    identity, (low, high) = np.eye(len(axes))[improper], bounds.T
    directions, dimensions = _build_directions(identity, [axes[column][0] for column in improper.tolist()])
    is_inside = ~((directions < 0) & np.isfinite(low) | (directions > 0) & np.isfinite(high)).any(axis=1)
    directions, inward = directions[is_inside], identity[low[improper] == 0]
    # Axes (ray, radius, base, axis).
    outward_points = bases + directions[:, None, None] * _RADII[:, None, None]
    inward_points = np.where(inward[:, None, None] > 0, 1 / _RADII[:, None, None], bases)
    points = np.concatenate([outward_points, inward_points])
    if not len(points):
        return
    log_density = compute_log_density(points.reshape(-1, len(axes))).reshape(points.shape[:-1])
    volume_exponents = np.concatenate([dimensions[is_inside], np.full(len(inward), -1)])
    log_growth = np.diff(log_density, axis=1)[:, 0] + volume_exponents[:, None] * np.diff(np.log(_RADII))
    is_divergent = ((log_density > LOG_DENSITY_FLOOR).all(axis=1) & (log_growth > -_MIN_LOG_DECAY)).any(axis=1)
    if is_divergent.any():
        ray = int(is_divergent.argmax())
        names = dict.fromkeys(
            axes[column][0] for column in np.flatnonzero(np.vstack([directions, inward])[ray]).tolist()
        )
        cause = "falls too slowly toward infinity" if volume_exponents[ray] > 0 else "grows too fast toward zero"
        raise build_improper_posterior_error(list(names), f"the likelihood {cause}")


def _build_directions(identity: np.ndarray, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return directions (ray, axis) in the span of `identity`, and the dimension of the cone that each represents.

    A single axis or a diagonal, which shows collinearity, represents only itself. A direction in general position
    within a subspace, which shows separation or a scale with too few observations, represents an open cone in it.
    """
    plates = [identity[np.equal(names, name)].sum(axis=0) for name in dict.fromkeys(names) if names.count(name) > 1]
    generators = [*plates[:_MAX_PAIRED_AXES], *identity[:_MAX_PAIRED_AXES]]
    pairs = [(a, sign * b) for a, b in combinations(generators, 2) for sign in (-1, 1)]
    coefficients = np.random.default_rng(0).standard_normal((_RANDOM_DIRECTION_COUNT, len(identity)))
    groups = [
        (1, [*identity, *plates, *(a + b for a, b in pairs)]),
        (2, [a + _GENERIC_SLOPE * b for a, b in pairs]),
        (len(identity), [*(coefficients @ identity)] if len(identity) > 1 else []),
    ]
    directions = np.array([direction for _, group in groups for direction in group])
    dimensions = np.array([dimension for dimension, group in groups for _ in group])
    return np.vstack([directions, -directions]), np.tile(dimensions, 2)


def draw_interior_points(density: CollapsedDensity, intervals: IntervalAnalysis) -> np.ndarray:
    """Return a few plausible values of the axes, with axes (point, axis)."""
    rng, points = np.random.default_rng(0), np.empty((BASE_POINT_COUNT, len(density.plan.axes)))
    for column, element in enumerate(density.plan.axes):
        (low, high), values = intervals.bound_element(*element), collect_start_values(density, element, 16)
        if len(values := values[(values > low) & (values < high)]):
            points[:, column] = np.quantile(values, rng.uniform(0.25, 0.75, BASE_POINT_COUNT))
        else:
            low = low if np.isfinite(low) else min(high, 1) - 2
            points[:, column] = rng.uniform(low, min(high, low + 2), BASE_POINT_COUNT)
    return points
