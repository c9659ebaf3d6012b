"""State probabilities of a discrete variable, averaged over the quadrature grid."""

from functools import partial

import numpy as np

from bayesppl.exact.hybrid.engine.collapsed_density import CollapsedDensity
from bayesppl.exact.hybrid.engine.integrator import MAX_ERROR, SUBDIVISIONS, TARGET_ERROR, QuadraturePosterior
from bayesppl.exact.hybrid.quadrature.grid import QuadratureGrid

_CHUNK_CELL_COUNT = 2**21
_MAX_TILTED_INTEGRALS = 24


def integrate_state_probabilities(
    density: CollapsedDensity, quadrature: QuadraturePosterior, name: str, element_indices: np.ndarray
) -> tuple[np.ndarray, float]:
    """Integrate conditional state probabilities, with a refined grid and then tilted integrals where needed.

    Args:
        density: The collapsed density that contains the variable.
        quadrature: The quadrature over the axes of `density`.
        name: The discrete variable.
        element_indices: Peer elements of the variable, as from `density.get_peer_elements`.

    Returns:
        The probabilities, with axes (state, element), and their largest estimated error.

    Raises:
        NoExactAnswerError: If the error exceeds `MAX_ERROR`.
    """
    if not quadrature.axes:
        return density.compute_state_probabilities(quadrature.grid.points, name, element_indices)[:, 0], 0.0
    target_error = TARGET_ERROR[len(quadrature.axes)]
    probabilities, errors = _average_over_grid(density, quadrature.grid, name, element_indices)
    if errors.max() > target_error:
        refined_grid = quadrature.get_refined_grid(
            min(SUBDIVISIONS[len(quadrature.axes)]), is_required=errors.max() > MAX_ERROR
        )
        if refined_grid is not None:
            probabilities, errors = _average_over_grid(density, refined_grid, name, element_indices)
    inaccurate_cells = np.argwhere(errors > target_error)
    for state, index in inaccurate_cells if len(inaccurate_cells) <= _MAX_TILTED_INTEGRALS else ():
        tilt = partial(_compute_log1p_probability, density, name, element_indices[index : index + 1], state)
        tilted = quadrature.integrate_tilted(tilt, is_required=errors[state, index] > MAX_ERROR)
        if tilted is not None and 2 * tilted[1] < errors[state, index]:
            probabilities[state, index], errors[state, index] = max(tilted[0] - 1, 0), 2 * tilted[1]
    if not errors.max() <= MAX_ERROR:
        raise quadrature.build_resolution_error(name)
    return probabilities / probabilities.sum(axis=0), float(errors.max())


def _average_over_grid(
    density: CollapsedDensity, grid: QuadratureGrid, name: str, element_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the probabilities (state, element) by the full rule, and their distance from the coarse rule's."""
    grid, state_count = grid.prune_points(), len(density.plan.model.get_domain(name))
    weights, total = np.stack([grid.weights, grid.coarse_weights]), np.zeros((state_count, 2, len(element_indices)))
    chunk_size = max(1, _CHUNK_CELL_COUNT // (state_count * len(element_indices) * density.plan.combination_count))
    for chunk in (slice(start, start + chunk_size) for start in range(0, len(grid.points), chunk_size)):
        total += weights[:, chunk] @ density.compute_state_probabilities(grid.points[chunk], name, element_indices)
    return total[:, 0], np.abs(total[:, 0] - total[:, 1])


def _compute_log1p_probability(
    density: CollapsedDensity, name: str, element_indices: np.ndarray, state: int, points: np.ndarray
) -> np.ndarray:
    return np.log1p(np.nan_to_num(density.compute_state_probabilities(points, name, element_indices)[state, :, 0]))
