"""The marginal density of a plan's conditioned elements, and conditional posteriors given its quadrature axes."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Literal

import numpy as np

from bayesppl.errors import build_no_exact_answer_error
from bayesppl.exact.hybrid.distributions.base import BatchDistribution, Component, Numeric, PointMass
from bayesppl.exact.hybrid.engine.batch import EliminatedBatch, broadcast_component, find_prediction
from bayesppl.exact.hybrid.model.evaluator import Assignment, FactorEvaluator, compute_log_sum_exp
from bayesppl.exact.hybrid.model.lowering import get_spec_name
from bayesppl.exact.hybrid.model.nodes import EMPTY_INDEX, find_indices, slice_factor
from bayesppl.exact.hybrid.planner.plan import EliminationPlan
from bayesppl.exact.hybrid.planner.search import MAX_MEMORY_COST
from bayesppl.exact.hybrid.quadrature.critical_functions import has_critical_operators
from bayesppl.exact.hybrid.rules.plate_quadrature import PlateQuadratureRule
from bayesppl.exact.hybrid.rules.recursion import RecursionRule
from bayesppl.spec.ir.variables import DeterministicCPD
from bayesppl.utils.allocator import raise_allocator_thresholds

# Array cells per batch: small enough for the CPU cache, and large enough to amortize the interpreter overhead.
_BATCH_CELL_COUNT = 2**18
# A batch of group integrals is split between threads, whose array operations must be long to share the GIL well.
_THREADED_BATCH_FACTOR = 4
_MAX_CACHED_CELLS = 2**22
# Above this cost, state probabilities omit the combinations below the minimum probability.
_MAX_UNPRUNED_TIME_COST, _MIN_COMBINATION_PROBABILITY = 20_000_000, 1e-24
_MAX_MIXTURE_COMPONENTS = MAX_MEMORY_COST // 4

# Weights and a distribution whose arrays all have the axes (component, point, element).
type MixtureComponent = tuple[np.ndarray, BatchDistribution]


class CollapsedDensity:
    """The joint density with the eliminated elements summed or integrated out.

    In all methods, `points` holds values of `plan.axes`, with axes (point, axis). A combination is a flat index into
    the joint values of `plan.enumerated`.

    Args:
        plan: The elimination plan.
        merged_plan: An equivalent plan with identical rows merged, used where no marginal is needed.

    Attributes:
        deduplicated: The density of `merged_plan`.
        enumerated_shape: The domain size of each enumerated element.
    """

    def __init__(self, plan: EliminationPlan, merged_plan: EliminationPlan | None = None) -> None:
        self.plan = plan
        self.deduplicated: CollapsedDensity = (
            self if merged_plan is None or merged_plan is plan else CollapsedDensity(merged_plan)
        )
        self.enumerated_shape = [len(plan.model.get_domain(name)) for name, _ in plan.enumerated]
        self._has_reported_error = False
        # For the latest sets of points: the points, a variable, some of its elements, and their values.
        self._recursive_values: deque[tuple[np.ndarray, str, np.ndarray, np.ndarray]] = deque(maxlen=3)

    @cached_property
    def critical_elements(self) -> frozenset[tuple[str, bytes]]:
        """The unobserved elements whose expressions can add breakpoints to a quadrature rule, by variable."""
        return frozenset(
            (factor.node.name, factor.element_indices.tobytes())
            for factor in self.plan.factors
            if factor.node.unknown_mask[factor.element_indices].any() and has_critical_operators(factor)
        )

    def build_assignment(self, points: np.ndarray, combinations: np.ndarray | None = None) -> Assignment:
        """Assign `points` to the axes and, if given, `combinations` (point,) to the enumerated elements."""
        plan, assignment = self.plan, Assignment(self.plan.model, len(points))
        columns = dict(zip(plan.axes, points.T, strict=True))
        if self.enumerated_shape and combinations is not None:
            states = np.unravel_index(combinations, self.enumerated_shape)
            for element, element_states in zip(plan.enumerated, states, strict=True):
                columns[element] = element_states + float(plan.model.get_domain(element[0]).start)
        for name in dict.fromkeys(name for name, _ in columns):
            indices = plan.conditioned[name]
            first, *others = (columns[name, index] for index in indices.tolist())
            values = np.column_stack([first, *others]) if others else np.ascontiguousarray(first)[:, None]
            assignment = assignment.assign_values(name, indices, values)
        return assignment

    def _run_plan(self, points: np.ndarray, combinations: np.ndarray, compute_marginals: bool) -> EliminatedBatch:
        batch = EliminatedBatch(self.plan, self.build_assignment(points, combinations), compute_marginals)
        self._has_reported_error |= bool(np.count_nonzero(batch.error))
        return batch

    @cached_property
    def conditional(self) -> CollapsedDensity:
        """A density with the same posteriors given the axes. Plain factors matter only to weight combinations."""
        plain_factors = set(self.plan.plain_factors)
        if not (plain_factors and self.plan.axes and self.plan.combination_count == 1):
            return self
        factors = [factor for factor in self.plan.factors if factor not in plain_factors]
        return CollapsedDensity(replace(self.plan, factors=factors))

    def iterate_batches(
        self, points: np.ndarray, compute_marginals: bool, extra_cells: int = 0
    ) -> Iterator[EliminatedBatch]:
        """Cover all pairs of (point, combination) in C order. The caller allocates `extra_cells` per pair."""
        plan = self.plan
        pair_count = len(points) * plan.combination_count
        cell_count = _BATCH_CELL_COUNT * (1 + len(plan.factors) // 4)
        if not compute_marginals and plan.find_step(PlateQuadratureRule):
            cell_count *= _THREADED_BATCH_FACTOR
        batch_size = max(1, cell_count // (plan.memory_cost + extra_cells))
        if compute_marginals and not plan.axes and pair_count <= batch_size:
            yield self.full_batch
            return
        raise_allocator_thresholds()
        for start in range(0, pair_count, batch_size):
            pairs = np.arange(start, min(start + batch_size, pair_count))
            point_indices, combinations = np.divmod(pairs, plan.combination_count)
            yield self._run_plan(points[point_indices], combinations, compute_marginals)

    @cached_property
    def full_batch(self) -> EliminatedBatch:
        """The batch of all combinations, with marginals. Requires a plan without axes."""
        combination_count = self.plan.combination_count
        return self._run_plan(np.zeros((combination_count, 0)), np.arange(combination_count), True)

    def compute_log_joint(self, points: np.ndarray) -> np.ndarray:
        """Return the log density of the conditioned values and the evidence, with axes (point, combination)."""
        if not self.plan.conditioned:  # One cached pass gives the normalizer and, at little extra cost, all marginals.
            return self.full_batch.log_density[None]
        return self._compute_log_joint(points) if self.plan.axes else self._log_combination_weights

    def _compute_log_joint(self, points: np.ndarray) -> np.ndarray:
        log_densities = [batch.log_density for batch in self.deduplicated.iterate_batches(points, False)]
        return np.concatenate(log_densities).reshape(len(points), -1)

    @cached_property
    def _log_combination_weights(self) -> np.ndarray:
        """The result of `compute_log_joint` for a plan without axes."""
        return self._compute_log_joint(np.zeros((1, 0)))

    def _compute_enumerated_marginals(
        self, points: np.ndarray, name: str, element_indices: np.ndarray
    ) -> np.ndarray | None:
        """Return the probabilities (state, point, element) of enumerated elements, and None for any others."""
        enumerated = self.plan.enumerated
        if (name, int(element_indices[0])) not in enumerated:
            return None
        table = self.conditional.compute_combination_probabilities(points)
        marginals = []
        for index in element_indices.tolist():
            axis = enumerated.index((name, index))
            shape = len(points), math.prod(self.enumerated_shape[:axis]), self.enumerated_shape[axis], -1
            marginals.append(table.reshape(shape).sum(axis=(1, 3)).T)
        return np.stack(marginals, -1)

    def compute_combination_log_density(self, combination: int, points: np.ndarray) -> np.ndarray:
        """Return one column of `compute_log_joint`, with axes (point,)."""
        chunks = np.array_split(points, min(1 + len(points) * self.plan.memory_cost // _BATCH_CELL_COUNT, len(points)))
        batches = (self._run_plan(chunk, np.full(len(chunk), combination), False) for chunk in chunks)
        return np.concatenate([batch.log_density for batch in batches])

    def compute_log_density(self, points: np.ndarray) -> np.ndarray:
        """Return the log density of the axes and the evidence, summed over combinations, with axes (point,)."""
        chunk_size = max(1, 4 * _BATCH_CELL_COUNT // self.plan.combination_count)
        chunks = (points[start : start + chunk_size] for start in range(0, len(points), chunk_size))
        return np.concatenate([compute_log_sum_exp(self.compute_log_joint(chunk)) for chunk in chunks])

    def compute_combination_probabilities(self, points: np.ndarray) -> np.ndarray:
        """Return the probabilities of the combinations given each point, with axes (point, combination)."""
        if self.plan.combination_count == 1:
            return np.ones((len(points), 1))
        return _compute_softmax([self.compute_log_joint(points)], len(points))

    @property
    def has_elimination_error(self) -> bool:
        """Whether a step has reported a nonzero error in any evaluation so far."""
        return self._has_reported_error or self.deduplicated._has_reported_error

    def compute_elimination_errors(self, points: np.ndarray) -> np.ndarray:
        """Return the steps' estimated error of `compute_log_density`, with axes (point,)."""
        log_densities, errors = [], []
        for batch in self.deduplicated.iterate_batches(points, False):
            log_densities.append(batch.log_density)
            errors.append(np.broadcast_to(batch.error, batch.log_density.shape))
        probabilities = _compute_softmax(log_densities, len(points))
        weighted_errors = probabilities * np.concatenate(errors).reshape(probabilities.shape)
        return weighted_errors.sum(axis=1, where=probabilities > 0)

    def get_peer_elements(self, name: str, element_index: int) -> np.ndarray:
        """Return the element's peers: the elements of `name` that are predicted, conditioned or eliminated with it."""
        if table_shape := self.plan.model.nodes[name].table_shape:
            return np.arange(math.prod(table_shape))
        if factor := find_prediction(self.plan, name, element_index):
            return factor.element_indices
        conditioned = self.plan.conditioned.get(name, EMPTY_INDEX)
        return conditioned if element_index in conditioned else self.plan.eliminated[name]

    def compute_conditional_mixture(
        self, points: np.ndarray, name: str, element_indices: np.ndarray
    ) -> list[MixtureComponent]:
        """Return the posterior of peer elements given each point, as a mixture over combinations and components."""
        point_count, element_count = len(points), len(element_indices)
        if (values := self.evaluate_from_axes(points, name, element_indices)) is not None:
            weight, point_mass = broadcast_component((1.0, PointMass(loc=values)), point_count, element_count)
            return [(np.asarray(weight), point_mass)]
        if (marginals := self._compute_enumerated_marginals(points, name, element_indices)) is not None:
            states = np.arange(len(marginals), dtype=float)[:, None, None] + self.plan.model.get_domain(name).start
            return [(marginals, broadcast_component((marginals, PointMass(loc=states)), point_count, element_count)[1])]
        log_densities, components_by_batch = [], []
        for batch in self.conditional.iterate_batches(points, True, 4 * element_count):
            log_densities.append(batch.log_density)
            components, batch_size = batch.compute_components(name, element_indices), batch.assignment.batch_size
            components_by_batch.append([broadcast_component(item, batch_size, element_count) for item in components])
            component_count = sum(len(np.asarray(weights)) for weights, _ in components_by_batch[-1])
            check_mixture_size(name, component_count * point_count * self.plan.combination_count)
        probabilities = _compute_softmax(log_densities, point_count).T[..., None]

        def concatenate_batches(*arrays: np.ndarray) -> np.ndarray:
            """Return the axes (component, combination, point, element)."""
            array = np.concatenate(arrays, axis=1) if len(arrays) > 1 else arrays[0]
            return array.reshape(len(array), point_count, -1, element_count).swapaxes(1, 2)

        def flatten_components(array: np.ndarray) -> np.ndarray:
            return array.reshape(-1, point_count, element_count)

        mixture = []
        for batch_components in zip(*components_by_batch, strict=True):
            weights, (first, *others) = zip(*_pad_components(batch_components), strict=True)
            weight = np.where(probabilities > 0, concatenate_batches(*weights) * probabilities, 0.0)
            distribution = first.map_parameters(
                lambda *arrays: flatten_components(concatenate_batches(*arrays)), *others
            )
            mixture.append((flatten_components(weight), distribution))
        return mixture

    def evaluate_from_axes(self, points: np.ndarray, name: str, element_indices: np.ndarray) -> np.ndarray | None:
        """Return the elements' values (point, element) if the axes determine them, and otherwise None."""
        plan = self.plan
        if not plan.axes or plan.model.nodes[name].is_table:
            return None
        if (name, int(element_indices[0])) in plan.axes:
            return self.build_assignment(points).get_values(name, element_indices)
        if self.is_recursive(name, int(element_indices[0])):
            return self._evaluate_recursive(points, name, element_indices)
        factor = find_prediction(plan, name, int(element_indices[0]))
        if factor is None or plan.eliminated_inputs[factor]:
            return None
        cpd, enumerated_names = factor.lowered_cpd.cpd, {element[0] for element in plan.enumerated}
        if not isinstance(cpd, DeterministicCPD) or any(ref.name in enumerated_names for ref in factor.input_indices):
            return None
        factor = slice_factor(plan.model, factor, find_indices(factor.element_indices, element_indices))
        return FactorEvaluator(factor, self.build_assignment(points)).evaluate_expression(cpd.expression)

    def is_recursive(self, name: str, element_index: int) -> bool:
        """Return whether the element is a function of the axes through a recursion over rows."""
        plan = self.plan
        factor = find_prediction(plan, name, element_index)
        step = plan.get_factor_step(factor) if factor else plan.step_by_variable.get(name)
        return isinstance(step, RecursionRule) and plan.model.nodes[name].is_deterministic and not plan.enumerated

    def _evaluate_recursive(self, points: np.ndarray, name: str, element_indices: np.ndarray) -> np.ndarray:
        """Return values with axes (point, element). One scan gives all rows, so some later rows are cached."""
        for cached_points, cached_name, indices, values in self._recursive_values:
            if cached_points is points and cached_name == name and np.isin(element_indices, indices).all():
                return values[:, find_indices(indices, element_indices)]
        peers = self.get_peer_elements(name, int(element_indices[0]))
        following = peers[peers.searchsorted(element_indices[0]) :][: _MAX_CACHED_CELLS // len(points)]
        indices, rule = np.union1d(element_indices, following), self.plan.find_step(RecursionRule)
        assert rule is not None
        factor, chunks = find_prediction(self.plan, name, int(indices[0])), []
        for chunk in np.array_split(points, 1 + (len(points) - 1) // (1 + 2**20 // self.plan.memory_cost)):
            assignment = rule.eliminate_variables(self.build_assignment(chunk), True).assignment
            if factor is None:
                chunks.append(assignment.get_values(name, indices))
            else:
                sliced = slice_factor(self.plan.model, factor, find_indices(factor.element_indices, indices))
                ((_, point_mass),) = FactorEvaluator(sliced, assignment).iterate_distributions()
                chunks.append(np.broadcast_to(point_mass.loc, (len(chunk), len(indices))))
        values = np.concatenate(chunks)
        if len(points) > 1:
            self._recursive_values.append((points, name, indices, values))
        return values[:, find_indices(indices, element_indices)]

    def compute_state_probabilities(self, points: np.ndarray, name: str, element_indices: np.ndarray) -> np.ndarray:
        """Return the probabilities of discrete peer elements given each point, with axes (state, point, element)."""
        state_count, element_count = len(self.plan.model.get_domain(name)), len(element_indices)
        if (marginals := self._compute_enumerated_marginals(points, name, element_indices)) is not None:
            return marginals
        if not self.plan.axes and self.plan.enumerated and self.plan.time_cost > _MAX_UNPRUNED_TIME_COST:
            return self._sum_likely_combinations(name, element_indices)
        log_densities, tables = [], []
        for batch in self.conditional.iterate_batches(points, True, state_count * element_count):
            log_densities.append(batch.log_density)
            shape = state_count, batch.assignment.batch_size, element_count
            tables.append(np.broadcast_to(batch.compute_state_probabilities(name, element_indices), shape))
        table = np.concatenate(tables, axis=1) if len(tables) > 1 else tables[0]
        if len(points) * self.plan.combination_count == 1:
            return table
        probabilities = _compute_softmax(log_densities, len(points))[..., None]
        table = table.reshape(state_count, len(points), -1, element_count)
        return np.where(probabilities > 0, table * probabilities, 0.0).sum(axis=2)

    def _sum_likely_combinations(self, name: str, element_indices: np.ndarray) -> np.ndarray:
        """Like `compute_state_probabilities` for a plan without axes, but skip the negligible combinations."""
        (probabilities,) = self.compute_combination_probabilities(np.zeros((1, 0)))
        combinations = np.flatnonzero(probabilities > _MIN_COMBINATION_PROBABILITY)
        total = np.zeros((len(self.plan.model.get_domain(name)), len(element_indices)))
        chunk_count = 1 + len(combinations) * (self.plan.memory_cost + total.size) // _BATCH_CELL_COUNT
        for chunk in np.array_split(combinations, min(chunk_count, len(combinations))):
            batch = self._run_plan(np.zeros((len(chunk), 0)), chunk, True)
            table = batch.compute_state_probabilities(name, element_indices)
            total += probabilities[chunk] @ np.broadcast_to(table, (len(total), len(chunk), len(element_indices)))
        return total[:, None]


def check_mixture_size(name: str, component_count: int) -> None:
    """Raise NoExactAnswerError if the arrays of a mixture for one element of `name` exceed the memory limit."""
    if component_count > _MAX_MIXTURE_COMPONENTS:
        raise build_no_exact_answer_error(
            f"the posterior of {get_spec_name(name)} is a mixture of {component_count:,} components, "
            f"and the limit is {_MAX_MIXTURE_COMPONENTS:,}"
        )


def compute_conditional_moments(components: Sequence[MixtureComponent]) -> tuple[np.ndarray, np.ndarray]:
    """Return the conditional means and variances, each with axes (point, element)."""
    component_moments = [(weight, *distribution.compute_moments()) for weight, distribution in components]
    if len(component_moments) == 1 and len(component_moments[0][0]) == 1:
        return component_moments[0][1][0], component_moments[0][2][0]
    means = np.sum([np.where(w > 0, w * mean, 0.0).sum(axis=0) for w, mean, _ in component_moments], axis=0)
    variance_terms = [
        np.where(w > 0, w * (variance + (mean - means) ** 2), 0.0).sum(axis=0)
        for w, mean, variance in component_moments
    ]
    return means, np.sum(variance_terms, axis=0)


def _pad_components(components: Sequence[Component]) -> list[Component]:
    """Extend each batch's component axis to the longest, with weight zero."""
    count = max(np.shape(weights)[0] for weights, _ in components)

    def pad_array(array: Numeric, mode: Literal["constant", "edge"] = "edge") -> np.ndarray:
        missing_count = count - np.shape(array)[0]
        return np.pad(array, ((0, missing_count), (0, 0), (0, 0)), mode) if missing_count else np.asarray(array)

    return [(pad_array(weights, "constant"), item.map_parameters(pad_array)) for weights, item in components]


def _compute_softmax(log_densities: list[np.ndarray], point_count: int) -> np.ndarray:
    """Normalize batches of log densities to probabilities (point, combination); zero at a point of zero density."""
    log_joint = np.concatenate(log_densities).reshape(point_count, -1)
    return np.nan_to_num(np.exp(log_joint - compute_log_sum_exp(log_joint)[:, None]))
