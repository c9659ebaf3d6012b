"""Closed-form integration of variables with conjugate priors. A Dirichlet table is a set of Beta variables.

Only the sufficient statistics of each likelihood are computed here (see `distributions.conjugacy`). Its constant
factor follows from evaluating the likelihood at one value of the conjugate variables.
"""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import cached_property

import numpy as np

from bayesppl.exact.hybrid.distributions.base import Component, Numeric, PointMass
from bayesppl.exact.hybrid.distributions.conjugacy import (
    ConjugateLikelihood,
    ConjugatePrior,
    PriorCandidate,
    SufficientStatistics,
)
from bayesppl.exact.hybrid.distributions.families.bounded import Beta
from bayesppl.exact.hybrid.distributions.parametric import FAMILY_CLASSES
from bayesppl.exact.hybrid.distributions.rational_math import compute_rational_rising_factorial, require_integer
from bayesppl.exact.hybrid.model.evaluator import (
    Assignment,
    FactorEvaluator,
    convert_sticks_to_table,
    sum_by_index,
    sum_over_elements,
)
from bayesppl.exact.hybrid.model.intervals import IntervalAnalysis
from bayesppl.exact.hybrid.model.nodes import Factor, FactorKind, LoweredModel, Node, find_indices, slice_factor
from bayesppl.exact.hybrid.rules.base import (
    Cost,
    ElementSelection,
    EliminationResult,
    EliminationRule,
    FactorInputs,
    ParameterUpdate,
    RationalParameterEvaluator,
)
from bayesppl.exact.hybrid.rules.conjugate_matching import (
    LikelihoodBranch,
    get_conjugate_family,
    is_prior_factor,
    match_likelihood,
    require_conjugate_family,
)
from bayesppl.spec.ir.expressions import Reference
from bayesppl.spec.ir.variables import DirichletCPD, Distribution, ExpressionCPD


class ConjugateRule(EliminationRule):
    """Integrates out variables whose likelihood factors all match a registered conjugate pair."""

    priority = 20

    @classmethod
    def match_variable(cls, node: Node) -> bool:
        return get_conjugate_family(node) is not None

    @classmethod
    def match_factors(cls, model: LoweredModel, intervals: IntervalAnalysis, factors: FactorInputs) -> list[Factor]:
        return [
            factor
            for factor, inputs in factors.items()
            if not isinstance(factor.lowered_cpd.cpd, ExpressionCPD) or intervals.is_always_valid(factor.lowered_cpd)
            if match_likelihood(model, factor, inputs) is not None
        ]

    @classmethod
    def describe_method(cls, node: Node) -> str:
        return f"conjugate {_get_family_label(node)} for"

    def estimate_cost(self) -> Cost:
        element_count = sum(len(factor.element_indices) for factor in self.problem.density_factors)
        return Cost(element_count, element_count)

    def eliminate_variables(self, assignment: Assignment, compute_marginals: bool) -> ConjugatePosterior:
        return ConjugatePosterior(self, assignment)

    def draw_variables(
        self, assignment: Assignment, members: np.ndarray, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        draws = {}
        for name, hyperparameters in ConjugatePosterior(self, assignment).posterior.items():
            alpha, beta = hyperparameters[:, members]
            draws[name] = self.families[name].from_hyperparameters(alpha, beta).draw_variates(alpha.shape, rng)
        return draws

    def supports_fractions(self, name: str) -> bool:
        return self.families[name].is_probability

    def compute_rational_normalizer(
        self, assignment: Assignment, evaluate_parameters: RationalParameterEvaluator
    ) -> Fraction:
        statistics, normalizer = ConjugatePosterior(self, assignment).statistics, Fraction(1)
        for factor in self.prior_factors:
            name = factor.node.name
            counts = statistics[name][:, 0, find_indices(self.problem.element_indices[name], factor.element_indices)]
            for position, (successes, failures) in enumerate(counts.T.tolist()):
                family_name, parameters = evaluate_parameters(factor, position)
                alpha, beta = FAMILY_CLASSES[family_name].compute_rational_hyperparameters(**parameters)
                if min(alpha, beta) <= 0 or min(successes, failures) < 0:
                    return Fraction(0)
                normalizer *= (
                    compute_rational_rising_factorial(alpha, successes)
                    * compute_rational_rising_factorial(beta, failures)
                    / compute_rational_rising_factorial(alpha + beta, successes + failures)
                    * 2 ** require_integer(successes + failures)
                )
        return normalizer

    @cached_property
    def independent_groups(self) -> dict[str, np.ndarray]:
        """The conjugate posterior factorizes over the elements. The fractions of one table row form a group."""
        groups, start = {}, 0
        for name, indices in self.problem.element_indices.items():
            table_shape = self.problem.model.nodes[name].table_shape
            groups[name] = start + np.arange(len(indices)) // (table_shape[-1] - 1 if table_shape else 1)
            start += len(indices)
        return groups

    @cached_property
    def families(self) -> dict[str, type[ConjugatePrior]]:
        """The prior family of each variable."""
        return {name: require_conjugate_family(self.problem.model.nodes[name]) for name in self.problem.element_indices}

    @cached_property
    def branches(self) -> dict[Factor, list[LikelihoodBranch]]:
        """The branches of each likelihood or prediction factor."""
        return {
            factor: match_likelihood(self.problem.model, factor, inputs) or []
            for factor, inputs in self.problem.factors.items()
            if not is_prior_factor(factor, inputs)
        }

    @cached_property
    def prior_factors(self) -> list[Factor]:
        """The prior densities of the eliminated elements."""
        return self._slice_priors(is_eliminated=True)

    @cached_property
    def likelihood_factors(self) -> list[Factor]:
        """The rest of the integrand, including the prior densities of observed and conditioned elements."""
        likelihoods = [factor for factor in self.problem.density_factors if factor in self.branches]
        return likelihoods + self._slice_priors(is_eliminated=False)

    def _slice_priors(self, is_eliminated: bool) -> list[Factor]:
        problem, slices = self.problem, []
        for factor in problem.density_factors:
            if factor not in self.branches:
                positions = find_indices(problem.element_indices[factor.node.name], factor.element_indices)
                if len(selected := np.flatnonzero((positions >= 0) == is_eliminated)):
                    slices.append(slice_factor(problem.model, factor, selected))
        return slices


class ConjugatePosterior(EliminationResult):
    """The conjugate update of a rule's variables for each member of a batch.

    Attributes:
        prior: The prior hyperparameters by variable, with axes (2, batch, element). NaN where they are invalid.
        statistics: The summed sufficient statistics, with the same axes.
        posterior: `prior + statistics`.
    """

    def __init__(self, rule: ConjugateRule, assignment: Assignment) -> None:
        self._rule, self._element_indices = rule, rule.problem.element_indices
        self.prior = {
            name: np.zeros((2, assignment.batch_size, len(indices))) for name, indices in self._element_indices.items()
        }
        self.statistics = {name: np.zeros_like(prior) for name, prior in self.prior.items()}
        self._reference_assignment = assignment
        for name, indices in self._element_indices.items():
            values = np.full((1, len(indices)), rule.families[name].reference_value)
            self._reference_assignment = self._reference_assignment.assign_values(name, indices, values)
        for factor in rule.prior_factors:
            self._store_hyperparameters(FactorEvaluator(factor, assignment))
        for factor, branches in rule.branches.items():
            if factor.kind is not FactorKind.PREDICTION:
                self._accumulate_statistics(FactorEvaluator(factor, self._reference_assignment), branches)
        self.posterior = {name: prior + self.statistics[name] for name, prior in self.prior.items()}
        self.log_normalizer = self._compute_log_normalizer(assignment)

    def _find_positions(self, factor: Factor, reference: Reference) -> np.ndarray:
        """Return the positions among the eliminated elements of those that `factor` reads; -1 if not eliminated."""
        return find_indices(self._element_indices[reference.name], factor.input_indices[reference])

    def _store_hyperparameters(self, evaluator: FactorEvaluator) -> None:
        factor = evaluator.factor
        positions = self._find_positions(factor, factor.self_reference)
        for mask, distribution in evaluator.iterate_distributions():
            assert isinstance(distribution, PriorCandidate)
            for stored, value in zip(self.prior[factor.node.name], distribution.get_hyperparameters(), strict=True):
                valid_value = np.where(distribution.is_valid, value, np.nan)
                stored[:, positions] = np.where(mask, valid_value, stored[:, positions])

    def _accumulate_statistics(self, evaluator: FactorEvaluator, branches: Sequence[LikelihoodBranch]) -> None:
        factor = evaluator.factor
        if isinstance(factor.lowered_cpd.cpd, DirichletCPD):
            self._accumulate_table_counts(evaluator, factor.lowered_cpd.cpd.prior.shape[-1])
        for branch in branches:
            for reference, (power, complement_power) in branch.powers.items():
                mask, positions = branch.compute_mask(evaluator), self._find_positions(factor, reference)
                statistics: SufficientStatistics
                if branch.distribution is None:
                    mask = mask & (evaluator.get_input(factor.self_reference) == branch.state)
                    statistics = float(power), float(complement_power)
                else:
                    first, second = _compute_statistics(evaluator, branch.distribution)
                    statistics = (second, first) if complement_power else (first, second)
                for total, statistic in zip(self.statistics[reference.name], statistics, strict=True):
                    total += _sum_by_position(np.where(mask, statistic, 0.0), factor, positions, total.shape[1])

    def _accumulate_table_counts(self, evaluator: FactorEvaluator, state_count: int) -> None:
        """Count each state as a success of its own stick-breaking fraction and a failure of all earlier ones."""
        factor = evaluator.factor
        statistics = self.statistics[factor.lowered_cpd.table_name]
        cells = evaluator.row_index * state_count + evaluator.get_input(factor.self_reference).astype(np.intp)
        row_count = statistics.shape[2] // (state_count - 1)
        counts = _sum_by_position(np.ones((1, 1)), factor, cells, row_count * state_count)
        counts = counts.reshape(-1, row_count, state_count)
        suffix_sums = np.cumsum(counts[..., ::-1], axis=-1)[..., ::-1]
        statistics += np.stack([counts[..., :-1], suffix_sums[..., 1:]]).reshape(2, len(counts), -1)

    def _compute_log_normalizer(self, assignment: Assignment) -> np.ndarray:
        log_normalizer = np.zeros(assignment.batch_size)
        for name, prior in self.prior.items():
            log_ratio, values = self._rule.families[name].integrate_kernel(prior, self.statistics[name])
            log_normalizer += np.where((prior[0] > 0) & (prior[1] >= 0), log_ratio, -np.inf).sum(axis=1)
            assignment = assignment.assign_values(name, self._element_indices[name], values)
        for factor in self._rule.likelihood_factors:
            log_normalizer += sum_over_elements(FactorEvaluator(factor, assignment).compute_log_factor(), factor)
        return log_normalizer

    def get_marginal(self, name: str, element_indices: np.ndarray) -> Component:
        if table_shape := self._rule.problem.model.nodes[name].table_shape:
            concentration = _convert_sticks_to_dirichlet(self.posterior[name], table_shape[-1])
            remainder = concentration.sum(axis=-1, keepdims=True) - concentration
            alpha, beta = (array.reshape(len(array), -1)[:, element_indices] for array in (concentration, remainder))
        else:
            alpha, beta = self.posterior[name][:, :, find_indices(self._element_indices[name], element_indices)]
        return 1.0, self._rule.families[name].from_hyperparameters(alpha, beta)

    def sum_covariances(self, selections: Sequence[ElementSelection], weights: np.ndarray) -> np.ndarray:
        covariances, start, is_used = super().sum_covariances(selections, weights), 0, weights[0] > 0
        for name, cells, _ in selections:
            block, start = slice(start, start + len(cells)), start + len(cells)
            if table_shape := self._rule.problem.model.nodes[name].table_shape:
                concentration = _convert_sticks_to_dirichlet(self.posterior[name][:, is_used], table_shape[-1])
                total = concentration.sum(axis=-1, keepdims=True)
                scaled_means = (concentration / total / np.sqrt(total + 1)).reshape(-1, math.prod(table_shape))[
                    :, cells
                ]
                covariances[:, block, block] = -(weights[:, None, is_used] * scaled_means.T) @ scaled_means
        return covariances

    def iterate_updates(self) -> Iterator[ParameterUpdate]:
        for name in self._element_indices:
            node, hyperparameters = self._rule.problem.model.nodes[name], (self.prior[name], self.posterior[name])
            if node.is_table:
                prior, posterior = (_convert_sticks_to_dirichlet(h, node.table_shape[-1])[0] for h in hyperparameters)
                yield ParameterUpdate(name, _get_family_label(node), (), prior, posterior)
            else:
                prior, posterior = (array[:, 0].T for array in hyperparameters)
                yield ParameterUpdate(name, _get_family_label(node), ("alpha", "beta"), prior, posterior)

    def compute_predictive(self, factor: Factor) -> Iterator[Component]:
        evaluator, cpd = FactorEvaluator(factor, self._reference_assignment), factor.lowered_cpd.cpd
        if isinstance(cpd, DirichletCPD):
            alpha, beta = self.posterior[factor.lowered_cpd.table_name]
            state_count = cpd.prior.shape[-1]
            mean_table = convert_sticks_to_table(alpha / (alpha + beta), state_count)
            batch_indices = np.arange(len(mean_table))[:, None]
            for state in range(state_count):
                yield mean_table[batch_indices, evaluator.row_index * state_count + state], PointMass(loc=state)
        for branch in self._rule.branches[factor]:
            if branch.distribution is None:
                mean = evaluator.evaluate_expression(branch.probability) * self._compute_mean_ratio(factor, branch)
                yield np.where(branch.compute_mask(evaluator), mean, 0.0), PointMass(loc=branch.state)
            else:
                yield from self._predict_branch(evaluator, branch, branch.distribution)

    def _compute_mean_ratio(self, factor: Factor, branch: LikelihoodBranch) -> np.ndarray:
        """Return the posterior mean of a table cell, divided by its value with all conjugate variables at 1/2."""
        log_ratio: Numeric = 0.0
        for reference, exponents in branch.powers.items():
            power, complement_power = map(float, exponents)
            positions = self._find_positions(factor, reference)
            alpha, beta = self.posterior[reference.name][:, :, positions]
            log_mean = Beta.compute_log_kernel_mean(alpha, beta, power, complement_power)
            log_ratio = log_ratio + np.where(positions >= 0, log_mean + (power + complement_power) * np.log(2), 0.0)
        return np.exp(log_ratio)

    def _predict_branch(
        self, evaluator: FactorEvaluator, branch: LikelihoodBranch, distribution: Distribution
    ) -> Iterator[Component]:
        mask, likelihood = branch.compute_mask(evaluator), evaluator.evaluate_distribution(distribution)
        for reference, (_, complement_power) in branch.powers.items():
            assert isinstance(likelihood, ConjugateLikelihood)
            positions = self._find_positions(evaluator.factor, reference)
            alpha, beta = self.posterior[reference.name][:: -1 if complement_power else 1, :, positions]
            # The first shape of a count is its exposure or number of trials. If that is zero, the count is zero.
            is_compound = mask & (positions >= 0) & (likelihood.shapes[0] > 0 if likelihood.is_integer else True)
            yield is_compound, likelihood.build_predictive(alpha, beta)
            mask = mask & ~is_compound
        yield mask, likelihood


def _get_family_label(node: Node) -> str:
    return "Dirichlet" if node.is_table else require_conjugate_family(node).name


def _convert_sticks_to_dirichlet(hyperparameters: np.ndarray, state_count: int) -> np.ndarray:
    """Convert Beta hyperparameters (2, batch, fraction) to Dirichlet concentrations (batch, row, state)."""
    row_count = hyperparameters.shape[2] // (state_count - 1)
    alpha, beta = hyperparameters.reshape(*hyperparameters.shape[:2], row_count, state_count - 1)
    return np.concatenate([alpha, beta[..., -1:]], axis=-1)


def _compute_statistics(evaluator: FactorEvaluator, distribution: Distribution) -> SufficientStatistics:
    factor, likelihood = evaluator.factor, evaluator.evaluate_distribution(distribution)
    assert isinstance(likelihood, ConjugateLikelihood)
    if factor.bounds is not None:
        return likelihood.compute_survival_statistics(factor.bounds[0])
    return likelihood.compute_statistics(evaluator.get_input(factor.self_reference))


def _sum_by_position(values: np.ndarray, factor: Factor, positions: np.ndarray, size: int) -> np.ndarray:
    """Sum `values` (batch, element), weighted by the factor's repeat counts, into an array (batch, size)."""
    values = values * (np.ones(len(factor.element_indices)) if factor.counts is None else factor.counts)
    if positions.shape[-1] == 1:
        values = values.sum(axis=-1, keepdims=True)
    return sum_by_index(np.atleast_2d(values), positions, size)
