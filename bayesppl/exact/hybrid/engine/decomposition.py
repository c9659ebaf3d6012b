"""Decomposition of a query into independent components, each planned and integrated on first use."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bayesppl.errors import NoExactAnswerError, build_no_exact_answer_error
from bayesppl.exact.hybrid.distributions.base import LOG_DENSITY_FLOOR, BatchDistribution
from bayesppl.exact.hybrid.engine.collapsed_density import CollapsedDensity
from bayesppl.exact.hybrid.engine.count_tails import CountTail, is_tail_impossible
from bayesppl.exact.hybrid.engine.cubature import CubaturePosterior
from bayesppl.exact.hybrid.engine.integrator import QuadratureCostError, QuadraturePosterior
from bayesppl.exact.hybrid.engine.propriety import check_tail_decay
from bayesppl.exact.hybrid.model.evaluator import Assignment, FactorEvaluator
from bayesppl.exact.hybrid.model.intervals import IntervalAnalysis
from bayesppl.exact.hybrid.model.lowering import get_spec_name
from bayesppl.exact.hybrid.model.nodes import (
    ElementIndices,
    ElementKey,
    Factor,
    FactorKind,
    LoweredModel,
    convert_to_slice,
    group_connected_factors,
    slice_factor,
)
from bayesppl.exact.hybrid.model.pruning import prune_model
from bayesppl.exact.hybrid.planner.plan import EliminationPlan
from bayesppl.exact.hybrid.planner.search import MAX_COMBINATIONS, MAX_CUBATURE_AXES, PlanCandidate, find_cheapest_plan

MAX_COMPONENTS = 5_000
_INITIAL_TAIL_MASS = 1e-15
# The number of posterior points at which the error of the elimination rules is averaged.
_ERROR_SAMPLE_SIZE = 512
# Under quadrature, a truncated support is extended only while the sum over all points costs fewer cells than this.
_MAX_EXTENSION_CELLS = 30_000_000


def group_element_indices(elements: Sequence[ElementKey]) -> dict[str, np.ndarray]:
    """Return the sorted, distinct indices of `elements` by variable name."""
    indices_by_name: dict[str, set[int]] = {}
    for name, element_index in elements:
        indices_by_name.setdefault(name, set()).add(element_index)
    return {name: np.array(sorted(indices)) for name, indices in indices_by_name.items()}


def _find_extreme_quantile(distribution: BatchDistribution, low: float) -> float:
    """Return the first count from `low` with a negligible upper tail. Bisection avoids the import of `scipy.stats`."""

    def has_negligible_tail(offset: int) -> bool:
        log_tails = distribution.compute_log_mass(np.asarray(low + offset + 1.0), np.asarray(np.inf))
        return not (log_tails > math.log(_INITIAL_TAIL_MASS)).any()

    return low + bisect_left(range(MAX_COMBINATIONS), True, key=has_negligible_tail)


def _get_quadrature_key(density: CollapsedDensity, is_cubature: bool) -> object:
    """Densities with equal keys are proportional. For quadrature, they also have the same breakpoints."""
    breakpoints = None if is_cubature else density.critical_elements
    return (*density.plan.axes, *density.plan.model.truncated_supports.items(), is_cubature, breakpoints)


@dataclass(eq=False)
class InferenceContext:
    """State shared by all queries on one model: interval bounds, and one quadrature per set of axes."""

    model: LoweredModel
    intervals: IntervalAnalysis
    max_axis_count: int = MAX_CUBATURE_AXES
    quadratures: dict[object, QuadraturePosterior | CubaturePosterior] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._elimination_errors: dict[CollapsedDensity, float] = {}

    def get_quadrature(self, density: CollapsedDensity) -> QuadraturePosterior | CubaturePosterior:
        """Return the quadrature over the axes of `density`, cached by axes and truncated supports."""
        if not density.plan.axes:
            return QuadraturePosterior(density, self.intervals)
        if (key := self._find_key(density)) not in self.quadratures:
            check_tail_decay(density, self.intervals)
            integrator = CubaturePosterior if density.plan.uses_cubature else QuadraturePosterior
            try:
                self.quadratures[key] = integrator(density, self.intervals)
            except QuadratureCostError:
                key = _get_quadrature_key(density, is_cubature=True)
                self.quadratures[key] = CubaturePosterior(density, self.intervals)
        return self.quadratures[key]

    def _find_key(self, density: CollapsedDensity) -> object:
        """Prefer a cached quadrature, then a cached cubature, then the method of the plan."""
        keys = [_get_quadrature_key(density, is_cubature) for is_cubature in (False, True)]
        return next((key for key in keys if key in self.quadratures), keys[density.plan.uses_cubature])

    def is_integrated(self, density: CollapsedDensity) -> bool:
        """Return whether `get_quadrature` has a cached result for `density`."""
        return self._find_key(density) in self.quadratures

    def uses_cubature(self, density: CollapsedDensity) -> bool:
        """Return whether the axes of `density` are, or will be, integrated by cubature."""
        if self.is_integrated(density):
            return isinstance(self.get_quadrature(density), CubaturePosterior)
        return density.plan.uses_cubature and bool(density.plan.axes)

    def compute_log_normalizer(self, density: CollapsedDensity) -> float:
        """Return the log marginal likelihood of the evidence in `density`; -inf if it is impossible."""
        log_normalizer = (
            self.get_quadrature(density).log_normalizer
            if density.plan.axes
            else float(density.compute_log_density(np.zeros((1, 0)))[0])
        )
        return log_normalizer if log_normalizer > LOG_DENSITY_FLOOR else -math.inf

    def get_elimination_error(self, density: CollapsedDensity) -> float:
        """Return the posterior mean of the errors that the steps of `density` report; zero for closed forms."""
        if not density.has_elimination_error:
            return 0.0
        if density not in self._elimination_errors:
            points = self.get_quadrature(density).grid.resample_points(_ERROR_SAMPLE_SIZE)
            with np.errstate(all="ignore"):
                self._elimination_errors[density] = float(density.compute_elimination_errors(points).mean())
        return self._elimination_errors[density]


class QueryDecomposition:
    """The model pruned for one query, as independent collapsed densities.

    Args:
        context: The model and its shared caches.
        targets: The elements whose marginals are queried.
        conditioned: Elements that each plan must enumerate or integrate by quadrature.
        retained: Elements that stay latent even if no factor depends on them.
    """

    def __init__(
        self,
        context: InferenceContext,
        targets: ElementIndices,
        conditioned: ElementIndices | None = None,
        retained: ElementIndices | None = None,
    ) -> None:
        self._context, self._conditioned = context, conditioned or {}
        pruned_model = prune_model(context.model, context.intervals, targets, {**(retained or {}), **self._conditioned})
        self._latent_masks = pruned_model.latent_masks
        names = {factor: self._list_latent_names(factor) for factor in pruned_model.factors}
        self._factor_groups = group_connected_factors(names)
        self._group_by_name = {
            name: index
            for index, factors in enumerate(self._factor_groups)
            for factor in factors
            for name in names[factor]
        }
        self._densities_by_group: dict[int, list[CollapsedDensity]] = {}
        self._density_indices: dict[str, np.ndarray] = {}

    def _list_latent_names(self, factor: Factor) -> list[str]:
        input_names = [
            reference.name
            for reference, element_indices in factor.input_indices.items()
            if self._is_latent(reference.name, element_indices).any()
        ]
        return [*input_names, factor.node.name] if factor.kind is FactorKind.PREDICTION else input_names

    def _is_latent(self, name: str, element_indices: np.ndarray) -> np.ndarray:
        if name not in self._latent_masks or self._latent_masks[name].all():
            return np.full(len(element_indices), name in self._latent_masks)
        return self._latent_masks[name][element_indices]

    def count_factor_elements(self) -> int:
        """Return the number of scalar factors, including predictions. This plans nothing."""
        return sum(len(factor.element_indices) for factors in self._factor_groups for factor in factors)

    def get_densities(self) -> list[CollapsedDensity]:
        """Return all collapsed densities. Raises NoExactAnswerError if a component has no plan."""
        return [density for index in range(len(self._factor_groups)) for density in self._get_group_densities(index)]

    def find_density(self, name: str, element_index: int) -> CollapsedDensity | None:
        """Return the density in which the element is latent or predicted, or None if there is none."""
        if name not in self._group_by_name:
            return None
        densities = self._get_group_densities(self._group_by_name[name])
        index = self._density_indices[name][0 if self._context.model.nodes[name].is_table else element_index]
        return densities[index] if index >= 0 else None

    def plan_jointly(self, names: Sequence[str]) -> CollapsedDensity:
        """Return one density for the latent or predicted variables `names`, even if they are independent."""
        groups = dict.fromkeys(self._group_by_name[name] for name in names)
        factors = [factor for index in groups for factor in self._factor_groups[index]]
        return self._extend_supports(factors, self._find_plan(factors, {}))

    def group_by_density(self, elements: Sequence[ElementKey]) -> dict[CollapsedDensity, list[ElementKey]]:
        """Group `elements`, each of which is latent or predicted, by their density."""
        groups: dict[CollapsedDensity, list[ElementKey]] = {}
        for element in elements:
            density = self.find_density(*element)
            assert density is not None
            groups.setdefault(density, []).append(element)
        return groups

    def _get_group_densities(self, index: int) -> list[CollapsedDensity]:
        if index not in self._densities_by_group:
            self._densities_by_group[index] = densities = list(self._plan_group(self._factor_groups[index]))
            for density_index, density in enumerate(densities):
                predicted = [
                    (factor.node.name, factor.element_indices)
                    for factor in density.plan.factors
                    if factor.kind is FactorKind.PREDICTION
                ]
                for name, element_indices in (*density.plan.latent.items(), *predicted):
                    if name not in self._density_indices:
                        self._density_indices[name] = np.full(self._context.model.nodes[name].size, -1, dtype=np.int32)
                    self._density_indices[name][convert_to_slice(element_indices)] = density_index
        return self._densities_by_group[index]

    def _plan_group(self, factors: list[Factor]) -> Iterator[CollapsedDensity]:
        """Plan `factors` jointly; split them by element if that fails or conditions on a plated variable."""
        try:
            joint_candidate, planning_error = self._find_plan(factors, {}), None
        except NoExactAnswerError as error:
            joint_candidate, planning_error = None, error
        nodes = self._context.model.nodes
        if joint_candidate is None or any(nodes[name].size > 1 for name in joint_candidate.plan.conditioned):
            components = self._split_by_element(factors)
            if components:
                yield from (
                    self._extend_supports(component, self._find_plan(component, {})) for component in components
                )
                return
        if joint_candidate is None:
            raise planning_error or AssertionError
        yield self._extend_supports(factors, joint_candidate)

    def _find_plan(self, factors: Sequence[Factor], supports: dict[str, range]) -> PlanCandidate:
        """Return the cheapest plan for `factors`, with unbounded counts truncated to `supports` where given."""
        context = self._context
        index_arrays: dict[str, list[np.ndarray]] = {}
        for factor in factors:
            name, indices = factor.node.name, factor.element_indices
            if factor.kind is FactorKind.DENSITY and (is_latent := self._is_latent(name, indices)).any():
                index_arrays.setdefault(name, []).append(indices if is_latent.all() else indices[is_latent])
        latent_indices = {name: np.sort(np.concatenate(arrays), kind="stable") for name, arrays in index_arrays.items()}
        nodes = context.model.nodes
        unbounded_names = [name for name in latent_indices if nodes[name].is_integer and nodes[name].support is None]
        supports = {
            name: supports.get(name) or self._estimate_initial_support(name, factors) for name in unbounded_names
        }
        conditioned = {
            name: common_indices
            for name, indices in self._conditioned.items()
            if name in latent_indices and len(common_indices := np.intersect1d(indices, latent_indices[name]))
        }
        plan = EliminationPlan(
            replace(context.model, truncated_supports=supports), factors, latent_indices, conditioned
        )
        return find_cheapest_plan(plan, context.intervals, context.max_axis_count)

    def _estimate_initial_support(self, name: str, factors: Sequence[Factor]) -> range:
        """Return a count's full support if it is enumerable, else a truncation at twice its extreme prior quantile."""
        low, high = self._context.intervals.bound_variable(name)
        if low == -math.inf:
            raise build_no_exact_answer_error(f"the count {get_spec_name(name)} has no lower bound to sum from")
        if high - low < MAX_COMBINATIONS:
            return range(math.floor(low), max(int(high), math.floor(low)) + 1)
        upper_quantiles = [32.0]
        for factor in factors:
            if factor.node.name == name and not any(
                reference.name in self._latent_masks for reference in factor.lowered_cpd.variables
            ):
                components = FactorEvaluator(factor, Assignment(self._context.model)).iterate_distributions()
                upper_quantiles += [_find_extreme_quantile(distribution, low) for _, distribution in components]
        upper_bound = min(2 * max(upper_quantiles), low + MAX_COMBINATIONS - 1)
        return range(math.floor(low), max(int(upper_bound), math.floor(low)) + 1)

    def _extend_supports(self, factors: Sequence[Factor], candidate: PlanCandidate) -> CollapsedDensity:
        """Extend each truncated support until its tail is negligible; return the density."""
        while True:
            density = CollapsedDensity(*candidate)
            supports = candidate.plan.fixed_truncations
            truncated_names = [
                name for name in supports if supports[name].stop <= self._context.intervals.bound_variable(name).high
            ]
            sizes = {name: self._find_required_size(density, name) for name in truncated_names}
            insufficient_names = [name for name in sizes if sizes[name] > len(supports[name])]
            if not insufficient_names:
                return density
            if any(len(supports[name]) >= MAX_COMBINATIONS for name in insufficient_names):
                if self._context.compute_log_normalizer(density) == -math.inf:
                    return density
                raise build_no_exact_answer_error(
                    f"the count {get_spec_name(insufficient_names[0])} has posterior mass "
                    f"beyond its first {MAX_COMBINATIONS:,} values"
                )
            extended_supports = {
                name: range(supports[name].start, supports[name].start + min(sizes[name], MAX_COMBINATIONS))
                for name in insufficient_names
            }
            candidate = self._find_plan(factors, supports | extended_supports)
            quadrature = self._context.get_quadrature(density)
            if (
                quadrature.log_normalizer > -math.inf
                and len(quadrature.grid.points) * candidate.merged_plan.time_cost > _MAX_EXTENSION_CELLS
            ):
                raise build_no_exact_answer_error(
                    f"the count {get_spec_name(insufficient_names[0])} has too long a tail to sum under quadrature "
                    f"within {_MAX_EXTENSION_CELLS:,} array cells"
                )

    def _find_required_size(self, density: CollapsedDensity, name: str) -> int:
        """Return the number of values of the count `name` to sum next: the current number if that suffices."""
        if (log_normalizer := self._context.compute_log_normalizer(density)) == -math.inf:
            size = len(density.plan.model.get_domain(name))
            return size if is_tail_impossible(density, name, self._context.intervals) else 4 * size
        grid = self._context.get_quadrature(density).grid
        return CountTail(density, name, self._context.intervals, grid).find_required_size(log_normalizer)

    def _split_by_element(self, factors: Sequence[Factor]) -> list[list[Factor]]:
        """Slice `factors` by connected component of elements. Return [] unless there are 2 to `MAX_COMPONENTS`."""
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        model = self._context.model
        factor_offsets = np.cumsum([0, *(len(factor.element_indices) for factor in factors)])
        names = list(dict.fromkeys(name for factor in factors for name in self._list_latent_names(factor)))
        variable_offsets = factor_offsets[-1] + np.cumsum([0, *(model.nodes[name].size for name in names)])
        edges = [np.zeros((2, 0), dtype=np.intp)]
        for factor, offset in zip(factors, factor_offsets, strict=False):
            for reference, input_indices in factor.input_indices.items():
                if reference.name in names:
                    input_indices = np.broadcast_to(
                        0 if model.nodes[reference.name].is_table else input_indices, len(factor.element_indices)
                    )
                    linked = np.flatnonzero(self._is_latent(reference.name, input_indices))
                    variable_offset = variable_offsets[names.index(reference.name)]
                    edges.append(np.stack([offset + linked, variable_offset + input_indices[linked]]))
        pairs = np.hstack(edges)
        graph = coo_array((np.ones(pairs.shape[1]), tuple(pairs)), shape=(variable_offsets[-1], variable_offsets[-1]))
        labels = connected_components(graph, directed=False)[1][: factor_offsets[-1]]
        labels[np.setdiff1d(np.arange(factor_offsets[-1]), pairs[0])] = -1
        if not 1 < len(np.unique(labels[labels >= 0])) <= MAX_COMPONENTS:
            return []
        components: dict[int, list[Factor]] = {}
        for factor, factor_labels in zip(factors, np.split(labels, factor_offsets[1:-1]), strict=True):
            order = np.argsort(factor_labels, kind="stable")
            for positions in np.split(order, np.flatnonzero(np.diff(factor_labels[order])) + 1):
                components.setdefault(factor_labels[positions[0]], []).append(slice_factor(model, factor, positions))
        return list(components.values())
