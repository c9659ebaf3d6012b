"""Detection of an improper posterior from the joint density, which needs no elimination plan.

If the joint density has infinite mass in a tube around a ray, so has the posterior. In the centered parameterization
the other latent elements keep their values along the ray, and in the non-centered one they keep their quantile levels.
"""

from functools import partial

import numpy as np

from bayesppl.errors import build_improper_posterior_error
from bayesppl.exact.hybrid.engine.propriety import BASE_POINT_COUNT, check_rays
from bayesppl.exact.hybrid.engine.recession import find_recession_direction
from bayesppl.exact.hybrid.model.evaluator import Assignment, FactorEvaluator
from bayesppl.exact.hybrid.model.intervals import IntervalAnalysis
from bayesppl.exact.hybrid.model.nodes import Factor, FactorKind, LoweredModel
from bayesppl.exact.hybrid.model.pruning import prune_model
from bayesppl.exact.hybrid.queries.ancestral import draw_factor_elements, schedule_factors
from bayesppl.spec.ir.variables import ParametricCPD

_MAX_AXES = 128
_MAX_CHUNK_CELLS = 2**20
# Below this value, rounding hides a polynomial decay of the density.
_MIN_LOG_DENSITY = -1e11


def check_joint_tail_decay(model: LoweredModel) -> None:
    """Raise BayespplError if the joint density is not integrable along a ray in the elements with improper priors."""
    density = _JointDensity(model)
    if not density.axes:
        return
    bounds = np.array([density.intervals.bound_element(*axis) for axis in density.axes])
    for is_centered in (True, False) if density.noncentered_factors else (True,):
        compute_log_density = partial(density.compute_log_density, is_centered=is_centered)
        check_rays(compute_log_density, density.axes, np.arange(len(density.axes)), density.base_points, bounds)
    for base in np.flatnonzero(density.compute_log_density(density.base_points, is_centered=True) > -np.inf)[:1]:
        mask = find_recession_direction(density.factors, density.build_base_assignment(base), density.axes, bounds)
        if mask is not None:
            names = dict.fromkeys(density.axes[column][0] for column in np.flatnonzero(mask))
            raise build_improper_posterior_error(names, "the predictors are collinear, or they separate the outcomes")


class _JointDensity:
    """The joint density as a function of `axes`, at BASE_POINT_COUNT settings of the other latent elements.

    Attributes:
        intervals: Bounds on the model's elements.
        factors: The factors of the joint density.
        axes: Elements with improper priors.
        base_points: Their values, with axes (base, axis).
        noncentered_factors: The factors of the latent elements that the non-centered parameterization moves.
    """

    def __init__(self, model: LoweredModel) -> None:
        self._model, self.intervals, rng = model, IntervalAnalysis(model), np.random.default_rng(0)
        pruned = prune_model(model, self.intervals, {}, {})
        masks = {name: pruned.latent_masks.get(name, np.zeros(node.size, bool)) for name, node in model.nodes.items()}
        self.factors = pruned.factors
        self._values = {name: np.tile(node.known_values, (BASE_POINT_COUNT, 1)) for name, node in model.nodes.items()}
        self._levels = {name: rng.uniform(0.25, 0.75, values.shape) for name, values in self._values.items()}
        self.noncentered_factors: list[Factor] = []
        for factor in schedule_factors(model, masks):
            node, indices, assignment = factor.node, factor.element_indices, self._build_assignment(self._values)
            if node.improper_mask[indices].any():
                values = self._levels[node.name][:, indices]
            elif _has_quantiles(factor):
                self.noncentered_factors.append(factor)
                values = _compute_quantiles(factor, assignment, self._levels[node.name])
            else:
                values = draw_factor_elements(factor, assignment, rng).copy()
                if node.support is not None:  # Counts and indicators at their maximum rule out the fewest observations.
                    values[0] = node.support[-1]
            self._values[node.name][:, indices] = values
        self.axes = [
            (name, index) for name, node in model.nodes.items() for index in np.flatnonzero(node.improper_mask).tolist()
        ][:_MAX_AXES]
        self.base_points = np.array([self._values[name][:, index] for name, index in self.axes]).T

    def _build_assignment(self, values: dict[str, np.ndarray]) -> Assignment:
        nodes = self._model.nodes
        layers = {
            name: ((nodes[name].all_indices, array),)
            for name, array in values.items()
            if nodes[name].unknown_mask.any()
        }
        return Assignment(self._model, len(next(iter(values.values()))), layers)

    def build_base_assignment(self, base: int) -> Assignment:
        """Return the values of all latent elements at the base with index `base`."""
        return self._build_assignment({name: array[base, None] for name, array in self._values.items()})

    def compute_log_density(self, points: np.ndarray, is_centered: bool) -> np.ndarray:
        """Return the log density at `points`, with axes (point, axis). The base of a point is its index, cyclically."""
        size = BASE_POINT_COUNT * max(1, _MAX_CHUNK_CELLS // sum(array.size for array in self._values.values()))
        chunks = np.split(points, range(size, len(points), size))
        log_density = np.concatenate([self._evaluate_chunk(chunk, is_centered) for chunk in chunks])
        return np.where(log_density > _MIN_LOG_DENSITY, log_density, -np.inf)

    def _evaluate_chunk(self, points: np.ndarray, is_centered: bool) -> np.ndarray:
        bases = np.arange(len(points)) % BASE_POINT_COUNT
        values = {name: array[bases] for name, array in self._values.items()}
        for (name, index), column in zip(self.axes, points.T, strict=True):
            values[name][:, index] = column
        assignment = self._build_assignment(values)
        is_moved: dict[str, np.ndarray] = {}
        for factor in () if is_centered else self.noncentered_factors:
            name, indices = factor.node.name, factor.element_indices
            values[name][:, indices] = _compute_quantiles(factor, assignment, self._levels[name][bases])
            is_moved.setdefault(name, np.zeros(factor.node.size, dtype=bool))[indices] = True
        log_density = np.zeros(len(points))
        for factor in self.factors:
            terms = FactorEvaluator(factor, assignment).compute_log_factor()
            if factor.kind is FactorKind.DENSITY and factor.node.name in is_moved:  # A quantile level is uniform.
                terms = np.where(is_moved[factor.node.name][factor.element_indices], 0.0, terms)
            log_density += np.broadcast_to(terms, (len(points), len(factor.element_indices))).sum(axis=1)
        return log_density


def _has_quantiles(factor: Factor) -> bool:
    """Return whether the elements of `factor` are continuous, with one distribution and no evidence."""
    cpd, node = factor.lowered_cpd.cpd, factor.node
    has_density = isinstance(cpd, ParametricCPD) and len(cpd.rows) == 1 and factor.lowered_cpd.zero_scale is None
    return has_density and not node.is_integer and factor.kind is FactorKind.PREDICTION


def _compute_quantiles(factor: Factor, assignment: Assignment, levels: np.ndarray) -> np.ndarray:
    """Return the conditional quantiles of the elements of `factor`; `levels` has axes (batch, element of the node)."""
    ((_, distribution),) = FactorEvaluator(factor, assignment).iterate_distributions()
    return distribution.compute_quantile(levels[:, factor.element_indices])
