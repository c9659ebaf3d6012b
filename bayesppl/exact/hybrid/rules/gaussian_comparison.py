"""Normal variables that are each read by one linear comparison only, such as the performances in TrueSkill.

The compared quantity is then Normal, so the comparison contributes a difference of Normal CDFs.
"""

from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bayesppl.exact.hybrid.distributions.base import Component
from bayesppl.exact.hybrid.distributions.families.real import Normal
from bayesppl.exact.hybrid.distributions.selection_normal import SelectionNormal
from bayesppl.exact.hybrid.distributions.truncated import truncate_distribution
from bayesppl.exact.hybrid.model.affine import AffineForm, extract_affine, is_affine
from bayesppl.exact.hybrid.model.evaluator import Assignment, FactorEvaluator
from bayesppl.exact.hybrid.model.intervals import IntervalAnalysis
from bayesppl.exact.hybrid.model.nodes import ElementKey, Factor, FactorKind, LoweredModel, Node, find_indices
from bayesppl.exact.hybrid.model.patterns import extract_comparison
from bayesppl.exact.hybrid.rules.base import Cost, EliminationResult, EliminationRule, FactorInputs
from bayesppl.spec.ir.expressions import Constant, Expression, Leaf, NumericValue, Operation, Reference
from bayesppl.spec.ir.variables import DeterministicCPD, ParametricCPD


def _match_tolerance(factor: Factor) -> tuple[Expression, float] | None:
    """Return x and c if `factor` observes that `abs(x) < c` holds for a positive constant c, as for a drawn game."""
    assert isinstance(cpd := factor.lowered_cpd.cpd, DeterministicCPD)
    match extract_comparison(cpd.expression):
        case Operation("-", (Constant(bound), Operation("abs", (quantity,)))) if bound > 0:
            return (quantity, float(bound)) if (factor.node.known_values[factor.element_indices] == 0).all() else None
    return None


def _get_compared_quantity(factor: Factor) -> Expression | None:
    """Return the expression that `factor` confines to an interval, if that is all that it does."""
    if not isinstance(cpd := factor.lowered_cpd.cpd, DeterministicCPD):
        return None
    if factor.kind is FactorKind.DENSITY and factor.node.is_categorical:
        return match[0] if (match := _match_tolerance(factor)) else extract_comparison(cpd.expression)
    return cpd.expression if factor.kind is FactorKind.MASS and factor.bounds else None


class _Selection(NamedTuple):
    """The interval of the standardized compared quantity, and its correlation with each input: all (batch, element)."""

    low: np.ndarray
    high: np.ndarray
    correlations: dict[Reference, np.ndarray]


class GaussianComparisonRule(EliminationRule):
    """Integrates out conditionally independent Normal variables, each of which enters at most one comparison."""

    priority = 25

    @classmethod
    def match_variable(cls, node: Node) -> bool:
        cpds = [lowered_cpd.cpd for lowered_cpd in node.cpds]
        return all(isinstance(cpd, ParametricCPD) and {row.family for row in cpd.rows} == {Normal.name} for cpd in cpds)

    @classmethod
    def select_variables(
        cls, model: LoweredModel, factors: Sequence[Factor], names: Collection[str]
    ) -> Collection[str]:
        comparisons = (item for item in factors if item.node.is_deterministic and _get_compared_quantity(item))
        return {ref.name for factor in comparisons for ref in factor.input_indices if ref.name in names}

    @classmethod
    def match_factors(cls, model: LoweredModel, intervals: IntervalAnalysis, factors: FactorInputs) -> list[Factor]:
        return [
            factor
            for factor, inputs in factors.items()
            if (
                is_affine(quantity, inputs)
                if (quantity := _get_compared_quantity(factor))
                else factor.kind is FactorKind.DENSITY and list(inputs) == [factor.self_reference]
            )
        ]

    @classmethod
    def describe_method(cls, node: Node) -> str:
        return "Gaussian comparison for"

    @cached_property
    def positions(self) -> dict[Factor, dict[Reference, np.ndarray]]:
        """For each factor and input, the position of each element's input among the eliminated elements, or -1."""
        return {
            factor: {
                reference: np.broadcast_to(
                    find_indices(self.problem.element_indices[reference.name], factor.input_indices[reference]),
                    len(factor.element_indices),
                )
                for reference in inputs
            }
            for factor, inputs in self.problem.factors.items()
        }

    @cached_property
    def comparisons(self) -> dict[Factor, Expression]:
        """The compared quantity of each factor that is not a prior."""
        return {factor: quantity for factor in self.problem.factors if (quantity := _get_compared_quantity(factor))}

    def select_conditioned_elements(self) -> Sequence[ElementKey]:
        """Return the elements that several comparisons read."""
        element_indices = self.problem.element_indices
        read_counts = {name: np.zeros(len(indices)) for name, indices in element_indices.items()}
        for factor in self.comparisons:
            for reference, positions in self.positions[factor].items():
                np.add.at(read_counts[reference.name], positions[positions >= 0], 1)
        return [(name, k) for name, counts in read_counts.items() for k in element_indices[name][counts > 1].tolist()]

    def estimate_cost(self) -> Cost:
        cell_count = sum(len(factor.element_indices) for factor in self.problem.factors)
        return Cost(cell_count, 4 * cell_count)

    def eliminate_variables(self, assignment: Assignment, compute_marginals: bool) -> ComparisonPosterior:
        return ComparisonPosterior(self, assignment)

    def draw_variables(
        self, assignment: Assignment, members: np.ndarray, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """Draw each compared quantity within its interval, and correct a prior draw of its inputs to match it."""
        posterior = ComparisonPosterior(self, assignment)
        noise = {name: rng.standard_normal((len(members), loc.shape[1])) for name, loc in posterior.means.items()}
        for factor, (low, high, correlations) in posterior.selections.items():
            inputs = [(noise[ref.name], k, correlations[ref][members]) for ref, k in self.positions[factor].items()]
            truncated = truncate_distribution(Normal((), 0.0, 1.0), low[members], high[members])
            residual = truncated.draw_variates(low[members].shape, rng)
            residual = residual - sum(correlation * values[:, k] for values, k, correlation in inputs)
            for values, k, correlation in inputs:
                values[:, k[k >= 0]] += (correlation * residual)[:, k >= 0]
        return {name: posterior.means[name][members] + posterior.sds[name][members] * noise[name] for name in noise}


class ComparisonPosterior(EliminationResult):
    """The posterior of the variables of a GaussianComparisonRule.

    Attributes:
        means: The prior means of the eliminated elements by variable, with axes (batch, element).
        sds: Their prior standard deviations.
        selections: The constraint that each comparison imposes.
    """

    def __init__(self, rule: GaussianComparisonRule, assignment: Assignment) -> None:
        self._rule, self.log_normalizer = rule, np.zeros(assignment.batch_size)
        element_indices = rule.problem.element_indices
        self.means, self.sds = (
            {name: np.ones((assignment.batch_size, len(indices))) for name, indices in element_indices.items()}
            for _ in range(2)
        )
        for factor in rule.problem.factors:
            if factor not in rule.comparisons:
                self._add_prior(FactorEvaluator(factor, assignment))
        for name, indices in element_indices.items():
            assignment = assignment.assign_values(name, indices, self.means[name])
        self.selections = {
            factor: self._add_comparison(FactorEvaluator(factor, assignment), quantity)
            for factor, quantity in rule.comparisons.items()
        }

    def _add_prior(self, evaluator: FactorEvaluator) -> None:
        factor, name = evaluator.factor, evaluator.factor.node.name
        positions = self._rule.positions[factor][factor.self_reference]
        is_eliminated = positions >= 0
        parameters = np.zeros((3, evaluator.assignment.batch_size, len(positions)))
        for mask, normal in evaluator.iterate_distributions():
            for output, values in zip(parameters, (normal.loc, normal.scale, normal.is_valid), strict=True):
                np.copyto(output, values, where=np.asarray(mask, dtype=bool))
        self.means[name][:, positions[is_eliminated]] = parameters[0][:, is_eliminated]
        self.sds[name][:, positions[is_eliminated]] = parameters[1][:, is_eliminated]
        log_values = np.log(parameters[2])
        if not is_eliminated.all():
            log_values = np.where(is_eliminated, log_values, evaluator.compute_log_factor())
        self.log_normalizer += log_values.sum(axis=1)

    def _add_comparison(self, evaluator: FactorEvaluator, quantity: Expression) -> _Selection:
        """Multiply the normalizer by the comparison's probability. In `evaluator`, its inputs are at their means."""
        factor, positions = evaluator.factor, self._rule.positions[evaluator.factor]

        def convert_leaf(leaf: Leaf) -> AffineForm:
            form: AffineForm = {None: evaluator.evaluate_leaf(leaf)}
            if isinstance(leaf, NumericValue) and (k := positions.get(leaf.reference)) is not None:
                form[leaf.reference] = np.where(k >= 0, self.sds[leaf.reference.name][:, k], 0.0)
            return form

        form = extract_affine(quantity, convert_leaf)
        assert form is not None
        mean, sd = form[None], np.sqrt(sum(np.square(form[reference]) for reference in positions))
        bounds = factor.bounds
        if bounds is None and (match := _match_tolerance(factor)):
            bounds = np.asarray(-match[1]), np.asarray(match[1])
        elif bounds is None:
            is_true = evaluator.get_input(factor.self_reference) == 0
            bounds = np.where(is_true, 0.0, -np.inf), np.where(is_true, np.inf, 0.0)
        low, high = (
            np.where(sd > 0, (bounds[0] - mean) / sd, -np.inf),
            np.where(sd > 0, (bounds[1] - mean) / sd, np.inf),
        )
        log_values = Normal((), 0.0, 1.0).compute_log_mass(low, high)
        if not (sd > 0).all():
            log_values = np.where(sd > 0, log_values, evaluator.compute_log_factor())
        self.log_normalizer += log_values.sum(axis=1)
        return _Selection(low, high, {ref: np.where(sd > 0, form[ref] / sd, 0.0) for ref in positions})

    def get_marginal(self, name: str, element_indices: np.ndarray) -> Component:
        shapes = np.multiply.outer([0.0, -np.inf, np.inf], np.ones_like(self.means[name]))
        for factor, (low, high, correlations) in self.selections.items():
            for reference, k in self._rule.positions[factor].items():
                if reference.name == name:
                    shapes[..., k[k >= 0]] = np.stack([correlations[reference], low, high])[..., k >= 0]
        positions = find_indices(self._rule.problem.element_indices[name], element_indices)
        arrays = self.means[name], self.sds[name], *shapes
        return 1.0, SelectionNormal.from_interval(*(array[:, positions] for array in arrays))

    def compute_predictive(self, factor: Factor) -> Iterable[Component]:
        raise NotImplementedError("GaussianComparisonRule matches no prediction")
