"""The posterior of a scenario with numeric variables, plates or uncertain tables."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import cached_property, partial
from typing import Any

import numpy as np

from bayesppl.errors import BayespplError, NoExactAnswerError
from bayesppl.exact.features import CrossCovariance, Feature
from bayesppl.exact.hybrid.distributions.families import build_dirichlet_marginal
from bayesppl.exact.hybrid.engine.collapsed_density import CollapsedDensity
from bayesppl.exact.hybrid.engine.decomposition import InferenceContext
from bayesppl.exact.hybrid.engine.propriety import check_improper_priors_have_evidence
from bayesppl.exact.hybrid.model.intervals import IntervalAnalysis
from bayesppl.exact.hybrid.model.lowering import compute_pseudo_counts, get_table_node_name, lower_scenario
from bayesppl.exact.hybrid.model.nodes import ElementIndices, ElementKey, LoweredModel
from bayesppl.exact.hybrid.queries.covariance import CovarianceSolver, get_quantity_element
from bayesppl.exact.hybrid.queries.definedness import DefinednessRouter
from bayesppl.exact.hybrid.queries.dispatcher import QueryDispatcher
from bayesppl.exact.hybrid.queries.joint_draws import JointSampler
from bayesppl.exact.hybrid.queries.labeled_results import LabeledResults, LabeledStateProbabilities
from bayesppl.exact.hybrid.queries.lazy_marginal import LazyMarginal, build_mixture_marginal
from bayesppl.exact.hybrid.queries.marginal_map import find_map_states
from bayesppl.exact.hybrid.queries.method_summary import ConjugateUpdate, describe_method, iterate_conjugate_updates
from bayesppl.exact.hybrid.queries.rational import RationalInference
from bayesppl.exact.posterior import MostProbable, Posterior, StateProbabilities
from bayesppl.spec.ir.variables import DirichletCPD, Variable
from bayesppl.spec.quantities import Quantity
from bayesppl.spec.scenario import Scenario

# For several groups, `joint_tables` returns None beyond this many planned factors, or array cells.
_MAX_JOINT_FACTORS = 4_000
_MAX_JOINT_TIME_COST = 5 * 10**7

type _Result = StateProbabilities | LazyMarginal | LabeledResults[LazyMarginal] | LabeledStateProbabilities


class HybridPosterior(Posterior):
    """A Posterior that plans and evaluates each query on first access. `solve_hybrid` constructs it."""

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        model = lower_scenario(scenario, is_rational=isinstance(self, RationalPosterior))
        if scenario.improper_names:
            check_improper_priors_have_evidence(model)
        self._router = DefinednessRouter(model, self._collect_queried_elements(model))
        self._dispatcher = self._router.base
        self._results: dict[str, _Result] = {}
        self._arrays: dict[str, np.ndarray] = {}

    def _collect_queried_elements(self, model: LoweredModel) -> ElementIndices:
        masks: dict[str, np.ndarray] = {}
        for variable, element_index, is_table, _ in map(self.scenario.resolve_quantity, self.scenario.query_keys):
            if not is_table:
                mask = masks.setdefault(variable.name, np.zeros(model.nodes[variable.name].size, dtype=bool))
                mask[slice(None) if element_index is None else element_index] = True
        return {name: model.nodes[name].find_masked_indices(mask) for name, mask in masks.items()}

    @property
    def log_evidence(self) -> float | None:  # type: ignore[override]
        """`log_normalizer`, or None if an improper prior makes its scale arbitrary."""
        return None if self.scenario.improper_names else self.log_normalizer

    @cached_property
    def log_normalizer(self) -> float:
        """The log marginal likelihood of the evidence, conditional on any incomplete cases."""
        log_normalizer = self._dispatcher.log_normalizer
        if self.scenario.incomplete_cases is not None and log_normalizer > -math.inf:
            log_normalizer -= QueryDispatcher(lower_scenario(self.scenario, cases_only=True), {}).log_normalizer
        return log_normalizer

    @property
    def method(self) -> str:  # type: ignore[override]
        return describe_method(self.scenario, self._collect_used_densities())

    def _collect_used_densities(self) -> dict[CollapsedDensity, bool]:
        """Return the densities that have answered a query, and whether each uses cubature."""
        return {
            density: dispatcher.context.uses_cubature(density)
            for dispatcher in self._router.dispatchers
            for density in dispatcher.used_densities
        }

    @property
    def error(self) -> float:  # type: ignore[override]
        return self._router.error

    @cached_property
    def updates(self) -> tuple[ConjugateUpdate, ...]:
        """The prior and posterior parameters of the variables whose posterior stays in the prior's family."""
        with np.errstate(all="ignore"):
            return tuple(
                iterate_conjugate_updates(self.scenario, self._dispatcher.evidence_decomposition.get_densities())
            )

    @property
    def context(self) -> InferenceContext:
        """The lowered model, with the quadratures computed so far."""
        return self._dispatcher.context

    def extend_scenario(self, scenario: Scenario) -> HybridPosterior:
        """Return the posterior of `scenario`, which must only add unobserved elements, reusing these quadratures."""
        with np.errstate(all="ignore"):
            scenario = scenario.asking(self.scenario.query_keys[:1]).exclude_atoms(self.scenario.impossible_atoms)
            extended = HybridPosterior(scenario)
        extended.context.quadratures.update(self.context.quadratures)
        return extended

    def evaluate_queries(self) -> None:
        """Evaluate the queries now, to raise errors early. A numeric plate is checked at its first and last element."""
        for key in self.scenario.query_keys:
            result, quantity = self[key], self.scenario.resolve_quantity(key)
            if isinstance(result, LabeledResults) and not isinstance(result, LabeledStateProbabilities):
                node = self._dispatcher.model.nodes[quantity.variable.name]
                positions = np.arange(len(result)) if quantity.is_table else np.flatnonzero(node.unknown_mask)
                marginals = [result.get_by_position(int(position)) for position in (*positions[:1], *positions[-1:])]
            else:
                marginals = [result] if isinstance(result, LazyMarginal) else []
            for marginal in marginals:
                marginal.force_evaluation()

    def __getitem__(self, name: str) -> Any:
        if name not in self._results:
            with np.errstate(all="ignore"):
                self._results[name] = self._compute_result(self.scenario.resolve_quantity(name))
        return self._results[name]

    def _compute_result(self, quantity: Quantity) -> _Result:
        variable, name = quantity.variable, quantity.variable.name
        if quantity.cell is not None:
            assert isinstance(variable.cpd, DirichletCPD)
            return self._get_cell_marginal(variable, int(np.ravel_multi_index(quantity.cell, variable.cpd.prior.shape)))
        if quantity.is_table:
            return LabeledResults(
                f"{name}.p", self.scenario.list_cell_names(name), partial(self._get_cell_marginal, variable)
            )
        if variable.plate is None or quantity.element_index is not None:
            element_index = quantity.element_index or 0
            if variable.states:
                row = self._get_element_probabilities(name, element_index).tolist()
                probabilities = StateProbabilities(zip(variable.states, row, strict=True))
                probabilities.undefined_probability = self._router.compute_undefined_probability(name, element_index)
                return probabilities
            return self._router.get_marginal(name, element_index)
        if variable.states:
            return LabeledStateProbabilities(
                variable,
                self.scenario.get_element_labels(name),
                self._get_probability_array(name),
                partial(self._router.compute_undefined_probability, name),
            )
        return LabeledResults(name, self.scenario.get_element_labels(name), partial(self._router.get_marginal, name))

    def is_always_defined(self, name: str) -> bool:
        return self._router.is_always_defined(name)

    def collect_undefined_probabilities(self) -> dict[str, float]:
        probabilities: dict[str, float] = {}
        for key in self.scenario.query_keys:
            variable, element_index, is_table, _ = self.scenario.resolve_quantity(key)
            if not is_table and not self._router.is_always_defined(variable.name):
                is_scalar = variable.plate is None or element_index is not None
                marginals = {key: self[key]} if is_scalar else {f"{key}[{k}]": v for k, v in self[key].items()}
                probabilities |= {name: p for name, item in marginals.items() if (p := item.undefined_probability)}
        return probabilities

    def _get_probability_array(self, name: str) -> np.ndarray:
        if name not in self._arrays:
            self._arrays[name] = self._compute_state_probabilities(name, self._dispatcher.model.nodes[name].all_indices)
        return self._arrays[name]

    def _get_element_probabilities(self, name: str, element_index: int) -> np.ndarray:
        if name in self._arrays or self._dispatcher.model.nodes[name].size == 1:
            return self._get_probability_array(name)[element_index]
        return self._compute_state_probabilities(name, np.array([element_index]))[0]

    def _compute_state_probabilities(self, name: str, element_indices: np.ndarray) -> np.ndarray:
        if self._router.is_always_defined(name):
            return self._compute_defined_probabilities(self._dispatcher, name, element_indices)
        rows = [
            np.zeros((1, len(self._dispatcher.model.get_domain(name))), dtype=int)
            if self._router.is_never_defined(name, index)
            else self._compute_defined_probabilities(
                self._router.select_dispatcher([(name, index)]), name, np.array([index])
            )
            for index in element_indices.tolist()
        ]
        return np.concatenate(rows)

    def _compute_defined_probabilities(
        self, dispatcher: QueryDispatcher, name: str, element_indices: np.ndarray
    ) -> np.ndarray:
        return dispatcher.compute_state_probabilities(name, element_indices)

    def _get_cell_marginal(self, variable: Variable, cell: int) -> LazyMarginal:
        """Return the marginal of the cell with flat index `cell` in the uncertain table of `variable`."""
        node_name = get_table_node_name(variable.name)
        if node_name in self._dispatcher.model.nodes:
            return self._dispatcher.get_marginal(node_name, cell)
        # The table has at most one use, which increments this cell, another cell of its row, or neither.
        assert isinstance(variable.cpd, DirichletCPD)
        row, state = divmod(cell, len(variable.states))
        counts = compute_pseudo_counts(variable.cpd).reshape(-1, len(variable.states))[row]
        uses = self._get_cell_use_probabilities(variable).reshape(-1, len(variable.states))[row]
        weights = np.array([uses[state], uses.sum() - uses[state], max(1 - uses.sum(), 0)], dtype=float)
        concentration = counts[state] + np.array([1, 0, 0])
        remainder = counts.sum() - counts[state] + np.array([0, 1, 0])
        return build_mixture_marginal(weights, build_dirichlet_marginal(concentration, remainder))

    def _get_cell_use_probabilities(self, variable: Variable) -> np.ndarray:
        """Return, for each cell of a table with at most one use, the posterior probability that it is the one used."""
        key = get_table_node_name(variable.name)
        if key not in self._arrays:
            assert isinstance(variable.cpd, DirichletCPD)
            self._arrays[key] = np.zeros(variable.cpd.prior.shape)
            if variable.name not in self.scenario.interventions:
                self._arrays[key] = self._compute_joint([(name, 0) for name in (*variable.parents, variable.name)])
        return self._arrays[key]

    def _resolve_discrete_element(self, key: str) -> ElementKey:
        variable, element_index, is_table, _ = self.scenario.resolve_quantity(key)
        if is_table or not (variable.states or variable.support):
            raise BayespplError(f"{key} is numeric with no finite support, so it has no joint table")
        if variable.plate and element_index is None:
            raise BayespplError(
                f"{key} has several elements; select one, as in {key}[{self.scenario.get_element_labels(key)[0]}]"
            )
        return variable.name, element_index or 0

    def _compute_joint(self, elements: Sequence[ElementKey], max_time_cost: float = math.inf) -> np.ndarray:
        with np.errstate(all="ignore"):
            if len(elements) == 1:
                return self._get_element_probabilities(*elements[0])
            return self._router.require_dispatcher(elements).compute_joint(elements, max_time_cost)[0]

    def joint_tables(self, groups: Sequence[Sequence[str]]) -> Sequence[np.ndarray | None]:
        nodes = self._dispatcher.model.nodes.values()
        remaining_joint_count = _MAX_JOINT_FACTORS // (len(nodes) + sum(node.size for node in nodes) // 500)
        max_time_cost = self._dispatcher.joints.time_cost + _MAX_JOINT_TIME_COST if len(groups) > 1 else math.inf
        tables: list[np.ndarray | None] = []
        for elements in (list(map(self._resolve_discrete_element, group)) for group in groups):
            remaining_joint_count -= len(elements) > 1
            try:
                is_within_limit = len(groups) == 1 or len(elements) == 1 or remaining_joint_count >= 0
                tables.append(self._compute_joint(elements, max_time_cost) if is_within_limit else None)
            except NoExactAnswerError:
                tables.append(None)
                # A failed plan search is expensive, and similar groups are likely to fail too.
                remaining_joint_count //= 2
        return tables

    def _compute_cross_covariance(self, features: Sequence[Feature]) -> CrossCovariance:
        elements = [get_quantity_element(feature.quantity) for feature in features]
        context = self._router.select_dispatcher(list(dict.fromkeys(elements))).context
        table_names = {feature.quantity.variable.name for feature in features if feature.quantity.is_table}
        if any(get_table_node_name(name) not in context.model.nodes for name in table_names):
            model = lower_scenario(self.scenario, table_names=table_names)
            context = InferenceContext(model, IntervalAnalysis(model))
        solver, sds = CovarianceSolver(context, features), np.array([feature.sd for feature in features])
        with np.errstate(all="ignore"):
            matrix = solver.compute_correlations() * np.outer(sds, sds)
        method = describe_method(self.scenario, self._collect_used_densities() | solver.used_densities)
        return CrossCovariance(matrix, method, max(solver.error, self.error))

    @cached_property
    def _sampler(self) -> JointSampler:
        return JointSampler(self._dispatcher.context)

    def _draw_quantities(
        self, quantities: Sequence[Quantity], count: int, rng: np.random.Generator
    ) -> list[np.ndarray]:
        with np.errstate(all="ignore"):
            return self._sampler.draw_quantities(quantities, count, rng)

    def _select_map_elements(self, names: Sequence[str] | None) -> dict[str, ElementKey]:
        """Return the elements to maximize over, by display key.

        Bounded counts are included if they are requested explicitly, or if no queried variable is categorical.
        """
        elements: dict[str, ElementKey] = {}
        has_states = any(self.scenario.resolve_quantity(key).variable.states for key in self.scenario.query_keys)
        includes_counts = names is not None or bool(self.scenario.ask) or not has_states
        for key in self.scenario.query_keys if names is None else [names] if isinstance(names, str) else names:
            variable, element_index, is_table, _ = self.scenario.resolve_quantity(key)
            if is_table or not (variable.states or (includes_counts and variable.support)):
                if names is not None:
                    raise BayespplError(
                        f"most_probable: {key} has no finite support; use its `quantile` method instead"
                    )
            elif variable.plate and element_index is None:
                elements |= {
                    f"{key}[{label}]": (key, element_index)
                    for element_index, label in enumerate(self.scenario.get_element_labels(key))
                }
            else:
                elements[key] = (variable.name, element_index or 0)
        if not elements:
            raise BayespplError("most_probable: ask for a variable with states, or for a count with an upper bound")
        return elements

    def most_probable(self, names: Sequence[str] | None = None) -> MostProbable:
        elements, variables = self._select_map_elements(names), self.scenario.variables
        with np.errstate(all="ignore"):
            distinct_elements = list(dict.fromkeys(elements.values()))
            dispatcher = self._router.require_dispatcher(distinct_elements)
            log_probability, map_values = find_map_states(dispatcher, distinct_elements)
            exact_probability = self._compute_rational_probability(dispatcher, map_values)
        states = {key: (variables[element[0]].states, map_values[element]) for key, element in elements.items()}
        labels = {
            key: state_names[value] if state_names else str(value) for key, (state_names, value) in states.items()
        }
        return MostProbable(labels, log_probability, exact_probability)

    def _compute_rational_probability(
        self, dispatcher: QueryDispatcher, values: Mapping[ElementKey, int]
    ) -> Fraction | None:
        return None


class RationalPosterior(HybridPosterior):
    """A HybridPosterior whose state probabilities are Fractions. Moments, CDFs and quantiles remain floats."""

    @cached_property
    def _rationals(self) -> dict[QueryDispatcher, RationalInference]:
        return {}

    def _get_rational(self, dispatcher: QueryDispatcher) -> RationalInference:
        if dispatcher not in self._rationals:
            self._rationals[dispatcher] = RationalInference(dispatcher.model)
        return self._rationals[dispatcher]

    @property
    def _rational(self) -> RationalInference:
        return self._get_rational(self._dispatcher)

    @cached_property
    def evidence_probability(self) -> Fraction:
        with np.errstate(all="ignore"):
            if not self.scenario.incomplete_cases:
                return self._rational.normalizer
            cases = RationalInference(lower_scenario(self.scenario, cases_only=True))
            return self._rational.normalizer / cases.normalizer

    def evaluate_queries(self) -> None:
        _ = self.evidence_probability
        super().evaluate_queries()

    def _compute_defined_probabilities(
        self, dispatcher: QueryDispatcher, name: str, element_indices: np.ndarray
    ) -> np.ndarray:
        return self._get_rational(dispatcher).compute_state_probabilities(name, element_indices)

    def _compute_joint(self, elements: Sequence[ElementKey], max_time_cost: float = math.inf) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self._get_rational(self._router.require_dispatcher(elements)).compute_joint(elements)

    def _compute_rational_probability(self, dispatcher: QueryDispatcher, values: Mapping[ElementKey, int]) -> Fraction:
        model = dispatcher.model.condition_on_values(values)
        return RationalInference(model).normalizer / self._get_rational(dispatcher).normalizer
