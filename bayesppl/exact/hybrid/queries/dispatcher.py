"""Routing of each marginal query to the cheapest decomposition and method that answers it."""

import math
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import product
from typing import NamedTuple

import numpy as np

from bayesppl.errors import NoExactAnswerError, build_no_exact_answer_error, format_name_list
from bayesppl.exact.hybrid.distributions.base import PointMass
from bayesppl.exact.hybrid.distributions.mixtures import NestedMixture, UnivariateDistribution
from bayesppl.exact.hybrid.engine.batch import find_prediction
from bayesppl.exact.hybrid.engine.collapsed_density import CollapsedDensity
from bayesppl.exact.hybrid.engine.cubature import CubaturePosterior
from bayesppl.exact.hybrid.engine.decomposition import InferenceContext, QueryDecomposition, group_element_indices
from bayesppl.exact.hybrid.engine.integrator import MAX_ERROR, TARGET_ERROR, QuadraturePosterior
from bayesppl.exact.hybrid.model.inlining import get_stick_node_name
from bayesppl.exact.hybrid.model.intervals import IntervalAnalysis
from bayesppl.exact.hybrid.model.lowering import get_spec_name
from bayesppl.exact.hybrid.model.nodes import (
    ElementIndices,
    ElementKey,
    LoweredModel,
    Node,
    convert_to_slice,
    find_indices,
)
from bayesppl.exact.hybrid.model.patterns import extract_threshold
from bayesppl.exact.hybrid.quadrature.qmc import MAX_CUBATURE_ERROR
from bayesppl.exact.hybrid.queries.averaged_blocks import (
    AveragedBlock,
    average_state_probabilities,
    build_averaged_block,
    find_tabulated_input,
)
from bayesppl.exact.hybrid.queries.axis_functions import (
    build_axis_function,
    list_latent_inputs,
    list_pushforward_inputs,
)
from bayesppl.exact.hybrid.queries.element_blocks import ElementBlock, build_element_block
from bayesppl.exact.hybrid.queries.joints import JointEnumerator
from bayesppl.exact.hybrid.queries.lazy_marginal import (
    LazyMarginal,
    Moments,
    build_mixture_marginal,
    build_tabular_marginal,
)
from bayesppl.exact.hybrid.queries.pushforward import build_pushforward
from bayesppl.exact.hybrid.queries.reductions import ReductionDensity
from bayesppl.exact.hybrid.queries.state_probabilities import integrate_state_probabilities
from bayesppl.exact.hybrid.queries.tail_moments import complete_moments, find_amplified_counts
from bayesppl.spec.ir.variables import DeterministicCPD

MAX_NESTED_COMPONENTS = 200
_MAX_TABULAR_VALUES = 32
# One plan for all elements is preferred while it has at most this many times the combinations of a plan for one.
_MAX_COMBINATION_RATIO = 16
# A mixture with a smaller error is not recomputed with an additional axis.
_MIN_ERROR_FOR_EXTRA_AXIS = 1e-6
# Below this, 1 - CDF has too few significant digits.
_MIN_COMPLEMENT = 1e-9

type _Block = ElementBlock | AveragedBlock


class _PeerTable(NamedTuple):
    """Sorted elements, their state probabilities (state, element), and the errors of these under cubature."""

    element_indices: np.ndarray
    probabilities: np.ndarray
    errors: np.ndarray | None


class QueryDispatcher:
    """Answers marginal and joint queries on one model, and caches plans and integrals across them.

    Args:
        model: The lowered model, with its evidence.
        queried: The elements that are expected to be queried. Others are planned on demand.
        intervals: The bounds of `model`, if the caller has them.

    Attributes:
        evidence_decomposition: The decomposition that gives the marginal likelihood.
        used_densities: The collapsed densities used so far, as an ordered set.
        joints: The enumerator of joint tables.
    """

    def __init__(self, model: LoweredModel, queried: ElementIndices, intervals: IntervalAnalysis | None = None) -> None:
        self.model, self.context = model, InferenceContext(model, intervals or IntervalAnalysis(model))
        stochastic = {name: indices for name, indices in queried.items() if not model.nodes[name].is_deterministic}
        self.evidence_decomposition = self._decompose_evidence(stochastic)
        self.used_densities = dict.fromkeys(self.evidence_decomposition.get_densities())
        self._query_error = 0.0
        self._reduction_densities: dict[str, CollapsedDensity | None] = {}
        self._variable_decompositions: dict[tuple[str, bool], QueryDecomposition | None] = {}
        self._blocks: dict[str, tuple[list[_Block], np.ndarray]] = {}
        self._marginals: dict[ElementKey, LazyMarginal] = {}
        self._peer_tables: dict[str, _PeerTable] = {}
        self._last_block: _Block | None = None
        self.joints = JointEnumerator(self.context)

    def _decompose_evidence(self, queried: ElementIndices) -> QueryDecomposition:
        """Decompose the evidence, including `queried` if that conditions on no additional element."""
        try:
            combined = QueryDecomposition(self.context, queried)
            if not any(density.plan.conditioned for density in combined.get_densities()):
                return combined
        except NoExactAnswerError:
            return QueryDecomposition(self.context, {})
        evidence_only = QueryDecomposition(self.context, {})
        if combined.count_factor_elements() == evidence_only.count_factor_elements():  # The queries add nothing.
            return combined
        return combined if _collect_conditioned(combined) == _collect_conditioned(evidence_only) else evidence_only

    @cached_property
    def log_normalizer(self) -> float:
        """The log marginal likelihood of the evidence."""
        densities = self.evidence_decomposition.get_densities()
        log_normalizer = sum(map(self.context.compute_log_normalizer, densities))
        for density in densities if log_normalizer > -math.inf else ():
            if not (error := self.context.get_elimination_error(density)) <= MAX_CUBATURE_ERROR:
                names = format_name_list(map(get_spec_name, density.plan.eliminated))
                raise build_no_exact_answer_error(f"the integrals or sums over {names} have an error of {error:.1e}")
        return log_normalizer

    @property
    def error(self) -> float:
        """The estimated error of any probability computed so far."""
        errors = {density: self.context.get_elimination_error(density) for density in self.used_densities}
        # The evidence's densities are independent, so their errors add. Every other density answers its own query.
        evidence_error = sum(errors.pop(density) for density in self.evidence_decomposition.get_densities())
        quadrature_error = sum(quadrature.error for quadrature in self.context.quadratures.values())
        return self._query_error + quadrature_error + evidence_error + max(errors.values(), default=0.0)

    def find_density(self, name: str, element_index: int) -> CollapsedDensity:
        """Return a density that contains the element: the evidence's, one for its variable, or one for it alone."""
        density = (
            self._find_reduction_density(name)
            or self.evidence_decomposition.find_density(name, element_index)
            or self._find_shared_density(name, element_index)
            or self._plan_element(name, element_index)
        )
        self.used_densities[density] = None
        return density

    def _find_reduction_density(self, name: str) -> CollapsedDensity | None:
        """Return the density for a quantity with long sums; None if it has none, or if they must be written out."""
        if name in self.model.reductions and name not in self._reduction_densities:
            try:
                self._reduction_densities[name] = ReductionDensity(self.context, name)
            except NoExactAnswerError:
                if any(reference.kind == "total" for reference in self.model.nodes[name].cpds[0].variables):
                    raise
                self._reduction_densities[name] = None
        return self._reduction_densities.get(name)

    def _plan_element(self, name: str, element_index: int, conditioned: Sequence[ElementKey] = ()) -> CollapsedDensity:
        target = group_element_indices([(name, 0 if self.model.nodes[name].is_table else element_index)])
        retained = {name: np.arange(self.model.nodes[name].size)} if self.model.nodes[name].is_table else None
        decomposition = QueryDecomposition(self.context, target, group_element_indices(conditioned), retained)
        density = decomposition.find_density(name, element_index)
        assert density is not None
        return density

    def _find_shared_density(self, name: str, element_index: int) -> CollapsedDensity | None:
        """Return a density from one query for all similar elements, or None if a single-element plan is cheaper."""
        node = self.model.nodes[name]
        if node.size == 1 or node.is_table:
            return None
        has_evidence = element_index in node.evidence
        if (name, has_evidence) not in self._variable_decompositions:
            peer_mask = node.unknown_mask & (np.isin(np.arange(node.size), list(node.evidence)) == has_evidence)
            decomposition = QueryDecomposition(self.context, {name: np.flatnonzero(peer_mask)})
            element_plan = self._plan_element(name, element_index).plan
            try:
                plan = (decomposition.find_density(name, element_index) or self._plan_element(name, element_index)).plan
                is_cheap = (
                    plan.axis_count <= element_plan.axis_count
                    and plan.combination_count <= _MAX_COMBINATION_RATIO * element_plan.combination_count
                )
            except NoExactAnswerError:
                is_cheap = False
            self._variable_decompositions[name, has_evidence] = decomposition if is_cheap else None
        shared_decomposition = self._variable_decompositions[name, has_evidence]
        return shared_decomposition.find_density(name, element_index) if shared_decomposition else None

    def _get_block(self, name: str, element_index: int) -> tuple[_Block, int]:
        """Return the element's block and its position in it. Only the most recent block keeps its mixtures."""
        if name not in self._blocks:
            node = self.model.nodes[name]
            self._blocks[name] = [], np.full(math.prod(node.table_shape) if node.is_table else node.size, -1)
        blocks, block_indices = self._blocks[name]
        if block_indices[element_index] < 0:
            with np.errstate(all="ignore"):
                density = self.find_density(name, element_index)
                quadrature = self.context.get_quadrature(density)
                if isinstance(quadrature, CubaturePosterior) or find_tabulated_input(density, name, element_index):
                    blocks.append(build_averaged_block(density, quadrature, name, element_index))
                else:
                    blocks.append(build_element_block(density, quadrature, name, element_index))
            block_indices[blocks[-1].element_indices] = len(blocks) - 1
        block = blocks[block_indices[element_index]]
        if self._last_block is not None and self._last_block is not block:
            self._last_block.clear_cache()
        self._last_block = block
        return block, int(block.element_indices.searchsorted(element_index))

    def compute_state_probabilities(self, name: str, element_indices: np.ndarray) -> np.ndarray:
        """Return the probabilities of a variable with finite support, with axes (element, state)."""
        node = self.model.nodes[name]
        domain = self.model.get_domain(name)
        table, is_pending = np.zeros((node.size, len(domain))), np.zeros(node.size, dtype=bool)
        is_pending[convert_to_slice(element_indices)] = True
        observed_indices = np.flatnonzero(is_pending > node.unknown_mask)
        is_pending &= node.unknown_mask
        table[observed_indices, node.known_values[observed_indices].astype(np.intp) - domain.start] = 1.0
        while is_pending[element_index := int(is_pending.argmax())]:
            if (true_probability := self._compute_comparison_probability(name, element_index)) is not None:
                table[element_index], is_pending[element_index] = (true_probability, 1 - true_probability), False
                continue
            peer_indices, probabilities, _ = self._get_peer_table(name, element_index)
            if len(peer_indices) == len(element_indices) == node.size:
                return probabilities.T
            table[peer_indices], is_pending[peer_indices] = probabilities.T, False
        return table if len(element_indices) == node.size else table[element_indices]

    def _get_peer_table(self, name: str, element_index: int) -> _PeerTable:
        """Return the state probabilities of the element's peers. Each variable caches its most recent table."""
        table = self._peer_tables.get(name)
        if table is None or find_indices(table.element_indices, np.array([element_index]))[0] < 0:
            density = self.find_density(name, element_index)
            peer_indices, errors = density.get_peer_elements(name, element_index), None
            if isinstance(quadrature := self.context.get_quadrature(density), CubaturePosterior):
                probabilities, errors = average_state_probabilities(density, quadrature, name, peer_indices)
                error = float(errors.max()) - quadrature.error
            else:
                probabilities, error = integrate_state_probabilities(density, quadrature, name, peer_indices)
            self._query_error = max(self._query_error, error)
            self._peer_tables[name] = table = _PeerTable(peer_indices, probabilities, errors)
        return table

    def _compute_comparison_probability(self, name: str, element_index: int) -> float | None:
        """Return the probability that a comparison is true if a CDF gives it, and otherwise None."""
        if (true_probability := self._compute_threshold_probability(self.model.nodes[name])) is not None:
            return true_probability
        if list_pushforward_inputs(self.find_density(name, element_index).plan, name, element_index):
            return float(self._build_distribution(name, element_index).compute_cdf(np.array([0.5]))[0].clip(0, 1))
        return None

    def _compute_threshold_probability(self, node: Node) -> float | None:
        """Return the probability of a comparison of one variable with a constant, from that variable's CDF."""
        cpd = node.cpds[0].cpd
        if not isinstance(cpd, DeterministicCPD) or node.plate is not None or node.evidence:
            return None
        if (threshold := extract_threshold(cpd.expression)) is None:
            return None
        input_node = self.model.nodes[threshold.reference.name]
        if input_node.support is not None or not input_node.unknown_mask[0] or input_node.is_deterministic:
            return None
        try:
            cdf_value = self.get_marginal(input_node.name, 0).cdf(
                threshold.get_lower_region_bound(input_node.is_integer)
            )
        except NoExactAnswerError:
            return None
        if not threshold.is_true_above:
            return cdf_value
        return 1 - cdf_value if 1 - cdf_value > _MIN_COMPLEMENT else None

    def get_marginal(self, name: str, element_index: int) -> LazyMarginal:
        """Return the marginal of a numeric element. For a shared table, `element_index` is a flat cell index."""
        if (sticks := self.model.nodes.get(get_stick_node_name(name))) and sticks.is_table:
            name = sticks.name
        node = self.model.nodes[name]
        if not node.is_table and not node.unknown_mask[element_index]:
            return build_mixture_marginal(
                np.ones(1), PointMass(loc=float(node.known_values[element_index])), node.is_integer
            )
        if (name, element_index) not in self._marginals:
            callbacks = (
                partial(self._compute_moments, name, element_index),
                partial(self._build_distribution, name, element_index),
            )
            self._marginals[name, element_index] = LazyMarginal(
                *callbacks, node.is_integer, get_moment_errors=partial(self._get_moment_errors, name, element_index)
            )
        return self._marginals[name, element_index]

    def _find_tabular_marginal(self, name: str, element_index: int) -> LazyMarginal | None:
        """Return the marginal of a summed count with few values under cubature, where one pass serves all peers."""
        node = self.model.nodes[name]
        if node.size == 1 or node.support is None or len(node.support) > _MAX_TABULAR_VALUES:
            return None
        with np.errstate(all="ignore"):
            density = self.find_density(name, element_index)
            if element_index not in density.plan.eliminated.get(name, ()) or not self.context.uses_cubature(density):
                return None
            indices, probabilities, errors = self._get_peer_table(name, element_index)
        assert errors is not None
        position = indices.searchsorted(element_index)
        return build_tabular_marginal(node.support, probabilities[:, position], errors[:, position])

    def _compute_moments(self, name: str, element_index: int) -> Moments:
        if marginal := self._find_tabular_marginal(name, element_index):
            return marginal.mean, marginal.sd
        block, index = self._get_block(name, element_index)
        if self.model.nodes[name].is_deterministic:
            factor = find_prediction(block.density.plan, name, element_index)
            if factor and isinstance(cpd := factor.lowered_cpd.cpd, DeterministicCPD):
                with np.errstate(all="ignore"):
                    if self.context.intervals.has_pole(cpd.expression):
                        return None, None
        moments, target = block.compute_moments(index), (name, element_index)
        with np.errstate(all="ignore"):
            for count in find_amplified_counts(block.density.plan, self.context.intervals, target):
                moments = complete_moments(block.density, block.quadrature.grid, count, target, moments)
        return moments

    def _get_moment_errors(self, name: str, element_index: int) -> tuple[float, float] | None:
        if marginal := self._find_tabular_marginal(name, element_index):
            return marginal.moment_errors
        block, index = self._get_block(name, element_index)
        return block.moment_errors.get(index) if isinstance(block, AveragedBlock) else None

    def _build_distribution(self, name: str, element_index: int) -> UnivariateDistribution:
        if marginal := self._find_tabular_marginal(name, element_index):
            return marginal.distribution
        block, index = self._get_block(name, element_index)
        if isinstance(block, AveragedBlock):
            distribution = block.build_mixture(index)
            if not distribution.error <= block.max_error:
                raise block.quadrature.build_resolution_error(name)
            # Unlike the error of quadrature, this estimate includes the error of the normalizer.
            self._query_error = max(self._query_error, distribution.error - block.quadrature.error)
            return distribution
        distribution = self._build_pushforward(block.density, name, element_index) or block.build_mixture(index)
        if distribution.error > TARGET_ERROR[len(block.quadrature.axes)]:
            distribution = self._recompute_with_extra_axes(block.density, name, element_index, distribution)
        if not distribution.error <= MAX_ERROR:
            raise block.quadrature.build_resolution_error(name)
        self._query_error = max(self._query_error, distribution.error)
        return distribution

    def _recompute_with_extra_axes(
        self, density: CollapsedDensity, name: str, element_index: int, baseline: UnivariateDistribution
    ) -> UnivariateDistribution:
        """Improve a mixture of components narrower than the grid spacing, by making the element or its inputs axes."""
        node, factor = self.model.nodes[name], find_prediction(density.plan, name, element_index)
        conditioned = [(name, element_index)]
        if node.is_deterministic and factor:
            inputs = list_latent_inputs(density.plan, factor, element_index)
            conditioned = [element for element in inputs if not self.model.nodes[element[0]].is_integer]
        elif node.is_integer or node.is_table or node.is_deterministic:
            return baseline
        target_error = TARGET_ERROR[min(len(density.plan.axes) + 1, len(TARGET_ERROR) - 1)]
        if set(conditioned) <= set(density.plan.axes) or baseline.error < max(target_error, _MIN_ERROR_FOR_EXTRA_AXIS):
            return baseline
        try:
            density = self._plan_element(name, element_index, conditioned)
            if self.context.uses_cubature(density):
                return baseline
            distribution = self._build_pushforward(density, name, element_index)
        except NoExactAnswerError:
            return baseline
        return distribution if distribution is not None and distribution.error < baseline.error else baseline

    def _build_pushforward(
        self, density: CollapsedDensity, name: str, element_index: int
    ) -> UnivariateDistribution | None:
        """Return the distribution of an element that is an axis or a function of the axes, and otherwise None."""
        if function := build_axis_function(density, name, element_index):
            quadrature = self.context.get_quadrature(density)
            return build_pushforward(quadrature, function) if isinstance(quadrature, QuadraturePosterior) else None
        inputs = list_pushforward_inputs(density.plan, name, element_index)
        discrete_inputs = [element for element in inputs if element not in density.plan.axes]
        return self._build_nested_mixture(name, element_index, discrete_inputs) if discrete_inputs else None

    def _build_nested_mixture(
        self, name: str, element_index: int, discrete_inputs: Sequence[ElementKey]
    ) -> UnivariateDistribution:
        """Mix the distributions of a deterministic element over the combinations of its `discrete_inputs`."""
        probabilities, domains = self.compute_joint(discrete_inputs)
        combinations = [
            (probability, values)
            for probability, values in zip(probabilities.ravel(), product(*domains), strict=True)
            if probability > 1e-13
        ]
        if len(combinations) > MAX_NESTED_COMPONENTS:
            raise build_no_exact_answer_error(
                f"{get_spec_name(name)} depends on continuous values and on {len(combinations):,} "
                f"discrete combinations, and the limit is {MAX_NESTED_COMPONENTS}"
            )
        components = []
        for probability, values in combinations:
            model = self.model.condition_on_values(dict(zip(discrete_inputs, values, strict=True)))
            components.append((probability, QueryDispatcher(model, {})._build_distribution(name, element_index)))
        return NestedMixture(components)

    def compute_joint(
        self, elements: Sequence[ElementKey], max_time_cost: float = math.inf
    ) -> tuple[np.ndarray, list[range]]:
        """Return the joint table of discrete `elements`, and the values along each of its axes."""
        for element in elements if max_time_cost < math.inf else ():
            if density := self.evidence_decomposition.find_density(*element):
                self.joints.add_planning_cost(density, elements, max_time_cost)
        return self.joints.compute_joint(elements, lambda: self.error, max_time_cost)


def _collect_conditioned(decomposition: QueryDecomposition) -> set[ElementKey]:
    plans = (density.plan for density in decomposition.get_densities())
    return {element for plan in plans for element in (*plan.axes, *plan.enumerated)}
