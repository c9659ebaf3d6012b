"""The common part of the rules that eliminate each element of a plated variable separately and numerically."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Protocol

import numpy as np

from bayesppl.errors import build_no_exact_answer_error
from bayesppl.exact.hybrid.distributions.base import Component, PointMass
from bayesppl.exact.hybrid.model.evaluator import Assignment, FactorEvaluator, sum_over_elements
from bayesppl.exact.hybrid.model.intervals import IntervalAnalysis
from bayesppl.exact.hybrid.model.nodes import Factor, LoweredModel, Node, slice_factor
from bayesppl.exact.hybrid.rules.base import EliminationResult, EliminationRule, FactorInputs
from bayesppl.exact.hybrid.rules.plate_integrand import GroupFactors, find_group_positions
from bayesppl.spec.ir.expressions import Reference
from bayesppl.spec.ir.variables import ParametricCPD


class GroupIntegrals(Protocol):
    """The integral or sum of each group for a batch, and its relative error. Both have axes (batch, group)."""

    log_integrals: np.ndarray
    errors: np.ndarray

    def tabulate_posteriors(self, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return increasing values and their probabilities, with axes (node, batch, group)."""

    def draw_values(self, members: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return independent draws (draw, group), given the batch `members` (draw,)."""


class PlateRule(EliminationRule):
    """A rule for elements that are independent given the hyperparameters: each factor element reads one of them."""

    is_numerical = True

    @classmethod
    def match_variable(cls, node: Node) -> bool:
        is_parametric = len(node.cpds) == 1 and isinstance(node.cpds[0].cpd, ParametricCPD)
        if not is_parametric or node.improper_mask.any():
            return False
        return node.size > 1 and not (node.is_table or node.evidence) and node.counts is None

    @classmethod
    def match_factors(cls, model: LoweredModel, intervals: IntervalAnalysis, factors: FactorInputs) -> list[Factor]:
        return [
            factor
            for factor, (reference, *others) in factors.items()
            if not others and (reference.name != factor.node.name or reference == factor.self_reference)
        ]

    @abstractmethod
    def integrate_groups(self, groups: GroupFactors, assignment: Assignment) -> GroupIntegrals:
        """Integrate `groups`, a subset of one variable's."""

    def compute_log_integrals(
        self, groups: GroupFactors, assignment: Assignment, counts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the two arrays of `GroupIntegrals` alone. Each group represents `counts` identical ones."""
        integrals = self.integrate_groups(groups, assignment)
        return integrals.log_integrals, integrals.errors

    def require_hyperparameters(self) -> None:
        """Raise NoExactAnswerError without a continuous axis, where other plans are at least as accurate."""
        if all(self.problem.model.nodes[name].is_integer for name in self.problem.conditioned_names):
            raise build_no_exact_answer_error("independent elements are integrated separately")

    def get_group_tolerance(self, name: str) -> float:
        """Return the relative error allowed for one element of `name`."""
        return self.problem.tolerance / max(len(self.problem.element_indices[name]), 10)

    @cached_property
    def factors_by_name(self) -> dict[str, dict[Factor, Reference]]:
        """By variable: the factors of its integrands, each with the reference that it reads."""
        factors = self.problem.density_factors.items()
        return {name: {f: ref for f, (ref,) in factors if ref.name == name} for name in self.problem.element_indices}

    @cached_property
    def groups(self) -> dict[str, GroupFactors]:
        """The integrands of each variable."""
        return {
            name: GroupFactors(self.problem.model, name, indices, self.factors_by_name[name])
            for name, indices in self.problem.element_indices.items()
        }

    @cached_property
    def _constant_factors(self) -> list[Factor]:
        """The factor elements that read an observed or conditioned element of an eliminated variable."""
        return [
            slice_factor(self.problem.model, factor, positions)
            for name, factors in self.factors_by_name.items()
            for factor, reference in factors.items()
            for groups in [find_group_positions(factor, reference, self.problem.element_indices[name])]
            if len(positions := np.flatnonzero(groups < 0))
        ]

    def eliminate_variables(self, assignment: Assignment, compute_marginals: bool) -> EliminationResult:
        result = _PlatePosterior(self, assignment)
        for factor in self._constant_factors:
            result.log_normalizer += sum_over_elements(FactorEvaluator(factor, assignment).compute_log_factor(), factor)
        for name, groups in self.groups.items():
            distinct, counts = groups.distinct
            if compute_marginals:
                integrals = self.integrate_groups(distinct, assignment)
                log_integrals, errors = integrals.log_integrals, integrals.errors
                if distinct is groups:
                    result.integrals[name] = integrals
            else:
                log_integrals, errors = self.compute_log_integrals(distinct, assignment, counts)
            result.log_normalizer += (log_integrals * counts).sum(axis=1)
            result.error += errors @ counts
        return result

    def draw_variables(
        self, assignment: Assignment, members: np.ndarray, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        return {
            name: self.integrate_groups(groups, assignment).draw_values(members, rng)
            for name, groups in self.groups.items()
        }


class _PlatePosterior(EliminationResult):
    """Each conditional posterior is a table of point masses."""

    def __init__(self, rule: PlateRule, assignment: Assignment) -> None:
        self._rule, self._assignment = rule, assignment
        self.log_normalizer, self.error = np.zeros((2, assignment.batch_size))
        self.integrals: dict[str, GroupIntegrals] = {}

    def _tabulate_groups(self, name: str, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if name in self.integrals:
            return self.integrals[name].tabulate_posteriors(groups)
        integrals = self._rule.integrate_groups(self._rule.groups[name].select_groups(groups), self._assignment)
        return integrals.tabulate_posteriors(np.arange(len(groups)))

    def get_marginal(self, name: str, element_indices: np.ndarray) -> Component:
        groups = np.searchsorted(self._rule.problem.element_indices[name], element_indices)
        values, weights = self._tabulate_groups(name, groups)
        return weights, PointMass(loc=values)

    def compute_predictive(self, factor: Factor) -> Iterator[Component]:
        (reference,) = self._rule.problem.factors[factor]
        positions = find_group_positions(factor, reference, self._rule.problem.element_indices[reference.name])
        groups, inverse = np.unique(np.where(positions < 0, positions.max(), positions), return_inverse=True)
        values, weights = (array[..., inverse] for array in self._tabulate_groups(reference.name, groups))
        values = np.where(positions < 0, FactorEvaluator(factor, self._assignment).get_input(reference), values)
        for mask, distribution in FactorEvaluator(
            factor, self._assignment, {reference: values}
        ).iterate_distributions():
            yield weights * mask, distribution
