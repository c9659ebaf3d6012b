"""Deterministic check that the PyMC model's log-probability equals the spec's up to an additive constant."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bayesppl.comparison.array_types import FloatArray
from bayesppl.comparison.draws.layout import Draws, Layout
from bayesppl.comparison.report import Cause
from bayesppl.comparison.spec_logp import Points, compute_spec_logp
from bayesppl.spec.scenario import Scenario

MIN_POINTS = 8
MAX_POINTS = 2048
MAX_VALUE_COUNT = 1_000_000
ABSOLUTE_TOLERANCE = 1e-6
RELATIVE_TOLERANCE = 1e-9

MISMATCH_REMEDY = "The spec was compiled wrongly, which is a fault in bayesppl: please report it, with the spec."


class LogpCheckResult(NamedTuple):
    """The number of points compared, which is 0 if the check was skipped, and the mismatch if there is one."""

    point_count: int = 0
    mismatch: Cause | None = None


def check_model_logp(
    scenario: Scenario, layout: Layout, draws: Draws, compute_model_logp: Callable[[Points], FloatArray], seed: int
) -> LogpCheckResult:
    """Compare both log-probabilities at a random subset of `draws`, perturbed if the scenario is discrete.

    The check is skipped for a scenario with incomplete cases, whose likelihood term itself requires inference.
    """
    if scenario.incomplete_cases is not None:
        return LogpCheckResult()
    rng = np.random.default_rng(seed)
    values_per_point = sum(array.fixed_values.size for array in layout.values())
    point_count = int(np.clip(MAX_VALUE_COUNT // values_per_point, MIN_POINTS, MAX_POINTS))
    if not scenario.is_discrete:
        point_count = min(point_count, len(draws))
    draw_indices = rng.choice(len(draws), point_count, replace=scenario.is_discrete)
    sampled_points = {name: values[draw_indices] for name, values in draws.arrays.items()}
    # An undefined value, which is NaN, has no density.
    is_defined = np.ones(point_count, dtype=bool)
    for values in sampled_points.values():
        is_defined &= ~np.isnan(values.reshape(point_count, -1)).any(axis=1)
    if not (point_count := int(is_defined.sum())):
        return LogpCheckResult()
    sampled_points = {name: values[is_defined] for name, values in sampled_points.items()}
    if scenario.is_discrete:
        _perturb_states(scenario, sampled_points, rng)
    points = {
        name: np.broadcast_to(array.fixed_values, (point_count, *array.fixed_values.shape))
        for name, array in layout.items()
    } | sampled_points
    spec_logp, model_logp = compute_spec_logp(scenario, points), compute_model_logp(sampled_points)
    # A point is uninformative if both densities are zero there, or if either is unbounded.
    is_informative = np.isfinite(np.maximum(spec_logp, model_logp))
    spec_logp, model_logp = spec_logp[is_informative], model_logp[is_informative]
    differences = model_logp - spec_logp
    is_finite = np.isfinite(differences)
    residuals = differences - (np.median(differences[is_finite]) if is_finite.any() else 0.0)
    tolerance = ABSOLUTE_TOLERANCE + RELATIVE_TOLERANCE * np.abs(spec_logp[is_finite]).max(initial=0.0)
    if not (mismatch_count := np.count_nonzero(np.abs(residuals) > tolerance)):
        return LogpCheckResult(len(residuals))
    informative_points = {name: values[is_informative] for name, values in points.items()}
    name = _locate_mismatched_variable(scenario, informative_points, residuals, tolerance)
    location = f"in the table or the evidence of {name}" if name else "somewhere"
    text = (
        f"The PyMC model is not the spec's: their log-probabilities differ {location}, "
        f"at {mismatch_count:,} of {len(residuals):,} points."
    )
    return LogpCheckResult(len(residuals), Cause("model", (name,) if name else (), text, MISMATCH_REMEDY))


def _perturb_states(scenario: Scenario, points: dict[str, np.ndarray], rng: np.random.Generator) -> None:
    """Randomize states in place, to cover table cells of low posterior probability.

    A quarter of the points are fully randomized, and a quarter are unchanged. The other half randomize one family
    each, because a fully random point almost always has probability zero if the tables contain many zeros.
    """
    point_count, variables = len(next(iter(points.values()))), scenario.variables
    indices_by_name = {name: [np.arange(point_count // 4)] for name in points}
    family_indices = np.resize(rng.permutation(len(variables)), point_count // 2)
    for index, (name, variable) in enumerate(variables.items()):
        for member in (*variable.parents, name):
            if member in indices_by_name:
                indices_by_name[member].append(point_count // 4 + np.flatnonzero(family_indices == index))
    for name, values in points.items():
        point_indices = np.concatenate(indices_by_name[name])
        values[point_indices] = rng.integers(len(variables[name].states), size=len(point_indices))


def _locate_mismatched_variable(
    scenario: Scenario, points: Points, residuals: FloatArray, tolerance: float
) -> str | None:
    """Return the variable with the smallest family whose joint state determines `residuals`, or None."""
    if not scenario.is_discrete:
        return None
    residuals, cell_counts = np.clip(residuals, -1e300, 1e300), {}
    for name, variable in scenario.variables.items():
        family_states = np.stack([points[member] for member in (*variable.parents, name)], axis=1)
        _, first_indices, cells = np.unique(family_states, axis=0, return_index=True, return_inverse=True)
        deviations = np.abs(residuals - residuals[first_indices][cells.ravel()])
        if 2 * len(first_indices) <= len(residuals) and (deviations <= 2 * tolerance).all():
            cell_counts[name] = len(first_indices)
    return min(cell_counts, key=cell_counts.__getitem__, default=None)
