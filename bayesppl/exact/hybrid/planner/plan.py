"""An assignment of each latent element to an elimination rule or to conditioning.

A conditioned integer element is enumerated. A conditioned continuous element is a quadrature axis.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from bayesppl.exact.hybrid.model.nodes import (
    EMPTY_INDEX,
    ElementIndices,
    ElementKey,
    Factor,
    FactorKind,
    LoweredModel,
    find_indices,
)
from bayesppl.exact.hybrid.rules.base import Cost, EliminationProblem, EliminationRule
from bayesppl.exact.hybrid.rules.registry import discover_rules
from bayesppl.spec.ir.expressions import Reference

# The error allowed in a numerical rule's log normalizer. Adaptive quadrature would refine on any larger noise.
_QUADRATURE_TOLERANCE = 1e-10
_CUBATURE_TOLERANCE = 1e-4


@dataclass(frozen=True, eq=False)
class EliminationPlan:
    """A plan for one connected set of factors. Its steps and costs are computed on first use.

    Attributes:
        model: The lowered model.
        factors: The factors of the joint density, and the predictions.
        latent: The sorted elements to sum or integrate over, by variable.
        conditioned: The latent elements that no rule eliminates.
        row_counts: By plate, the number of identical rows that each row represents, where rows have been merged.
        rule_candidates: By variable, its remaining rules in order of priority. By default, all that match it.
        uses_cubature: Whether the axes are integrated by quasi-Monte Carlo cubature, not by adaptive quadrature.
    """

    model: LoweredModel
    factors: Sequence[Factor]
    latent: ElementIndices
    conditioned: ElementIndices
    row_counts: Mapping[str, np.ndarray] = field(default_factory=dict)
    rule_candidates: dict[str, list[type[EliminationRule]]] = field(default_factory=dict)
    uses_cubature: bool = False

    def __post_init__(self) -> None:
        if not self.rule_candidates:
            self.rule_candidates.update({name: [] for name in self.latent})
            for rule in discover_rules():
                names = {name for name in self.latent if rule.match_variable(self.model.nodes[name])}
                for name in names and rule.select_variables(self.model, self.factors, names):
                    self.rule_candidates[name].append(rule)

    @cached_property
    def rules(self) -> dict[str, type[EliminationRule]]:
        """The rule of each latent variable that has one: its first candidate."""
        return {name: candidates[0] for name, candidates in self.rule_candidates.items() if candidates}

    def select_next_rules(self, names: Iterable[str]) -> EliminationPlan | None:
        """Return the plan in which `names` use their next candidate rule where they have one; None if none has."""
        advanced = {name: remaining for name in names if (remaining := self.rule_candidates[name][1:])}
        return replace(self, rule_candidates=self.rule_candidates | advanced) if advanced else None

    def condition_on(self, elements: Iterable[tuple[str, np.ndarray]]) -> EliminationPlan:
        """Return the plan that also conditions on `elements`, given as pairs of (variable, indices)."""
        conditioned = dict(self.conditioned)
        for name, indices in elements:
            node = self.model.nodes[name]
            conditioned[name] = (
                node.all_indices if node.is_table else np.union1d(conditioned.get(name, EMPTY_INDEX), indices)
            )
        return replace(self, conditioned=conditioned)

    @cached_property
    def eliminated(self) -> dict[str, np.ndarray]:
        """The latent elements that are not conditioned."""
        remaining = {
            name: indices[find_indices(self.conditioned[name], indices) < 0] if name in self.conditioned else indices
            for name, indices in self.latent.items()
        }
        return {name: indices for name, indices in remaining.items() if len(indices)}

    def get_eliminated_indices(self, factor: Factor, reference: Reference) -> np.ndarray:
        """Return the eliminated elements that `factor` reads through `reference`."""
        if reference.name not in self.eliminated:
            return EMPTY_INDEX
        indices, eliminated = factor.input_indices[reference], self.eliminated[reference.name]
        if len(eliminated) == self.model.nodes[reference.name].size:
            return indices
        return indices[find_indices(eliminated, indices) >= 0]

    @cached_property
    def eliminated_inputs(self) -> dict[Factor, list[Reference]]:
        """For each factor, the references through which it reads eliminated elements."""
        return {
            factor: [ref for ref in factor.input_indices if len(self.get_eliminated_indices(factor, ref))]
            for factor in self.factors
        }

    def get_eliminated_inputs(self, factor: Factor, *, is_integer: bool) -> list[Reference]:
        """Return the factor's eliminated inputs that are integer-valued, or those that are continuous."""
        return [ref for ref in self.eliminated_inputs[factor] if self.model.nodes[ref.name].is_integer == is_integer]

    def _get_conditioned(self, *, is_integer: bool) -> dict[str, np.ndarray]:
        return {
            name: self.conditioned[name]
            for name in self.latent
            if name in self.conditioned and self.model.nodes[name].is_integer == is_integer
        }

    def _list_conditioned(self, *, is_integer: bool) -> list[ElementKey]:
        conditioned = self._get_conditioned(is_integer=is_integer)
        return [(name, index) for name, indices in conditioned.items() for index in indices.tolist()]

    @cached_property
    def axis_count(self) -> int:
        """The number of quadrature axes."""
        return sum(map(len, self._get_conditioned(is_integer=False).values()))

    @cached_property
    def axes(self) -> list[ElementKey]:
        """The conditioned continuous elements."""
        return self._list_conditioned(is_integer=False)

    @cached_property
    def enumerated(self) -> list[ElementKey]:
        """The conditioned integer elements."""
        return self._list_conditioned(is_integer=True)

    @cached_property
    def combination_count(self) -> int:
        """The number of joint values of the enumerated elements, capped at 2**64."""
        counts = (
            len(self.model.get_domain(name)) ** min(len(indices), 64)
            for name, indices in self._get_conditioned(is_integer=True).items()
        )
        return min(math.prod(counts), 2**64)

    @cached_property
    def steps(self) -> list[EliminationRule]:
        """One instance of each rule in use. Requires that the eliminated inputs of each factor share one rule."""
        element_indices: dict[type[EliminationRule], dict[str, np.ndarray]] = {}
        for name, indices in self.eliminated.items():
            element_indices.setdefault(self.rules[name], {})[name] = indices
        factors: dict[type[EliminationRule], dict[Factor, list[Reference]]] = {rule: {} for rule in element_indices}
        for factor, inputs in self.eliminated_inputs.items():
            if inputs:
                factors[self.rules[inputs[0].name]][factor] = inputs
        names, tolerance = set(self.conditioned), _CUBATURE_TOLERANCE if self.uses_cubature else _QUADRATURE_TOLERANCE
        return [
            rule(EliminationProblem(self.model, indices, factors[rule], names, self.row_counts, tolerance))
            for rule, indices in element_indices.items()
        ]

    @cached_property
    def step_by_variable(self) -> dict[str, EliminationRule]:
        """The step that eliminates each variable."""
        return {name: step for step in self.steps for name in step.problem.element_indices}

    @property
    def fixed_truncations(self) -> dict[str, range]:
        """The truncated supports, without those of counts that a rule sums adaptively."""
        adaptive_names = {name for name in self.eliminated if self.rules[name].is_numerical}
        return {name: domain for name, domain in self.model.truncated_supports.items() if name not in adaptive_names}

    def get_factor_step(self, factor: Factor) -> EliminationRule | None:
        """Return the step that eliminates the inputs of `factor`, or None if it has no eliminated input."""
        inputs = self.eliminated_inputs[factor]
        return self.step_by_variable[inputs[0].name] if inputs else None

    def find_step[T: EliminationRule](self, rule: type[T]) -> T | None:
        """Return the plan's instance of `rule`, or None if the plan does not use it."""
        return next((step for step in self.steps if isinstance(step, rule)), None)

    @cached_property
    def plain_factors(self) -> list[Factor]:
        """The factors of the joint density that read no eliminated element."""
        return [
            factor
            for factor, inputs in self.eliminated_inputs.items()
            if not inputs and factor.kind is not FactorKind.PREDICTION
        ]

    @cached_property
    def _cost(self) -> Cost:
        overhead = 1 + sum(len(factor.element_indices) for factor in self.plain_factors)
        overhead += sum(map(len, self.eliminated.values()))
        costs = [step.estimate_cost() for step in self.steps]
        time = overhead + self.external_cost + sum(cost.time for cost in costs)
        return Cost(time, overhead + sum(cost.memory for cost in costs))

    @property
    def external_cost(self) -> int:
        """The time cost of evaluating each external function once; zero if there is none."""
        return sum(function.cost for function in {item for f in self.factors for item in f.lowered_cpd.functions})

    @property
    def memory_cost(self) -> int:
        """The array cells allocated for one batch member."""
        return self._cost.memory

    @property
    def time_cost(self) -> int:
        """The array cells processed for one quadrature point, over all enumerated combinations."""
        return self.combination_count * self._cost.time
