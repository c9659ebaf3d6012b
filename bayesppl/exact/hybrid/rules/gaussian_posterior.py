"""Marginals, covariances and predictions of a linear Gaussian subsystem."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from bayesppl.exact.hybrid.distributions.base import Component, Numeric, PointMass
from bayesppl.exact.hybrid.distributions.families.real import Normal
from bayesppl.exact.hybrid.model.evaluator import Assignment, FactorEvaluator
from bayesppl.exact.hybrid.model.nodes import Factor, find_indices
from bayesppl.exact.hybrid.rules.base import (
    ElementSelection,
    EliminationResult,
)
from bayesppl.exact.hybrid.rules.gaussian_equations import Solution
from bayesppl.exact.hybrid.rules.gaussian_matching import (
    MEAN,
    evaluate_noise_scale,
    get_affine_candidate,
    get_normal_family,
)
from bayesppl.exact.hybrid.rules.kernels import (
    select_kernel,
    solve_banded_transposed,
)
from bayesppl.spec.ir.expressions import (
    Expression,
)
from bayesppl.spec.ir.variables import DeterministicCPD, ParametricCPD

if TYPE_CHECKING:
    from bayesppl.exact.hybrid.rules.linear_gaussian import LinearGaussianRule

_MAX_LOADING_CELLS = 2**22


class GaussianPosterior(EliminationResult):
    """The posterior of a linear Gaussian subsystem. If `solution` has no moments, each query computes its own."""

    def __init__(self, rule: LinearGaussianRule, assignment: Assignment, solution: Solution) -> None:
        self._rule, self._assignment, self._solution = rule, assignment, solution
        self.log_normalizer = solution.log_normalizer
        self._marginals: tuple[np.ndarray, np.ndarray] | None = None

    def drop_covariances(self) -> GaussianPosterior:
        """Return an equivalent posterior that stores only the means and standard deviations of the unknowns."""
        compact = GaussianPosterior(self._rule, self._assignment, self._solution._replace(moments=np.zeros(0)))
        compact._marginals = self._compute_marginals(np.arange(self._rule.size))
        return compact

    def _compute_marginals(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the means and the standard deviations of unknowns, with axes (batch, element)."""
        if self._marginals is not None:
            return self._marginals[0][:, columns], self._marginals[1][:, columns]
        solution = self._solve_for(columns)
        return self._get_mean(solution, columns), np.sqrt(self._get_covariance(solution, columns, columns))

    def _solve_for(self, columns: np.ndarray) -> Solution:
        if self._solution.moments.size:
            return self._solution
        return self._rule.solve_equations(self._assignment, True, False, columns)

    def _get_mean(self, solution: Solution, columns: np.ndarray) -> np.ndarray:
        """Return the means (batch, element) of unknowns; 0 for a column of -1."""
        means, center = solution.moments[:, solution.unknowns.indices[columns], -1], self._rule.center
        return np.where(columns >= 0, means if center is None else means + center[columns], 0.0)

    def _get_covariance(self, solution: Solution, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return the covariances (batch, element) of pairs of unknowns within the band; 0 for a column of -1."""
        banded_count, _, indices = solution.unknowns
        is_unknown = np.minimum(first, second) >= 0
        low, high = indices[np.minimum(first, second)], indices[np.maximum(first, second)]
        offsets = np.where(high < banded_count, high - low, self._rule.bandwidth + 1 + high - banded_count)
        return np.where(is_unknown, solution.moments[:, low, np.where(is_unknown, offsets, 0)], 0.0)

    def get_marginal(self, name: str, element_indices: np.ndarray) -> Component:
        return 1.0, Normal((), *self._compute_marginals(self._rule.find_columns(name, element_indices)))

    def sum_covariances(self, selections: Sequence[ElementSelection], weights: np.ndarray) -> np.ndarray:
        rule, terms, size = self._rule, [], 0
        for selection in selections:
            rows, size = size + np.arange(len(selection.element_indices)), size + len(selection.element_indices)
            terms += [(rows, *term) for term in self._list_mean_terms(selection)]
        triangular, covariances = rule.compute_triangular(self._assignment), np.zeros((len(weights), size, size))
        members = np.flatnonzero(weights[0] > 0)
        for chunk in np.array_split(members, 1 + len(members) * size * rule.size // _MAX_LOADING_CELLS):
            loadings = np.zeros((len(chunk), size, rule.size))
            for rows, columns, coefficients in terms:
                coefficients = np.broadcast_to(coefficients, (len(triangular), len(rows)))[chunk]
                loadings[:, rows, columns] += np.where(columns >= 0, coefficients, 0.0)
            kernel = select_kernel(solve_banded_transposed, loadings.size * triangular.shape[-1])
            kernel(triangular[chunk], rule.banded_count, rule.bandwidth, loadings)
            for total, chunk_weights in zip(covariances, weights[:, chunk], strict=True):
                total += np.tensordot(loadings * chunk_weights[:, None, None], loadings, ((0, 2), (0, 2)))
        return covariances

    def _list_mean_terms(self, selection: ElementSelection) -> list[tuple[np.ndarray, Numeric]]:
        """Return the unknowns (element,) and coefficients (batch, element) of the elements' means; NaN if nonlinear."""
        name, indices, factor = selection
        if factor is None:
            return [(self._rule.find_columns(name, indices), 1.0)]
        evaluator, cpd = FactorEvaluator(factor, self._assignment), factor.lowered_cpd.cpd
        if isinstance(cpd, DeterministicCPD) and not factor.node.is_categorical:
            means = [(np.True_, cpd.expression)]
        elif isinstance(cpd, ParametricCPD) and all(row.family == Normal.name for row in cpd.rows):
            means = [(evaluator.row_index == index, row.parameters[MEAN]) for index, row in enumerate(cpd.rows)]
        else:
            return [(np.zeros(len(indices), np.intp), np.nan)]
        positions = find_indices(factor.element_indices, indices)
        terms: list[tuple[np.ndarray, np.ndarray | float]] = []
        shape = self._assignment.batch_size, len(factor.element_indices)
        for mask, expression in means:
            form = self._rule.evaluate_affine(evaluator, expression)
            for reference, columns in self._rule.factor_columns[factor].items():
                coefficients = np.broadcast_to(np.where(mask, form.get(reference, 0.0), 0.0), shape)
                terms.append((np.broadcast_to(columns, shape[1])[positions], coefficients[:, positions]))
        return terms

    def _compute_moments(self, evaluator: FactorEvaluator, expression: Expression) -> tuple[np.ndarray, np.ndarray]:
        """Return the posterior mean and variance of an affine `expression`."""
        form, columns = self._rule.evaluate_affine(evaluator, expression), self._rule.factor_columns[evaluator.factor]
        terms = [(form[reference], column) for reference, column in columns.items() if reference in form]
        solution = self._solve_for(np.unique(np.concatenate(list(columns.values()))))
        mean = form[None] + sum(a * self._get_mean(solution, i) for a, i in terms)
        variance = sum(a * b * self._get_covariance(solution, i, j) for a, i in terms for b, j in terms)
        return np.asarray(mean), np.asarray(np.maximum(variance, 0.0))

    def compute_predictive(self, factor: Factor) -> Iterator[Component]:
        evaluator, cpd = FactorEvaluator(factor, self._assignment), factor.lowered_cpd.cpd
        if isinstance(cpd, DeterministicCPD):
            yield from self._predict_deterministic(evaluator, cpd)
            return
        assert isinstance(cpd, ParametricCPD)
        for index, row in enumerate(cpd.rows):
            if family := get_normal_family(row):
                mean, variance = self._compute_moments(evaluator, row.parameters[MEAN])
                noise_scale, mask = evaluate_noise_scale(evaluator, row), evaluator.row_index == index
                if (zero_scale := factor.lowered_cpd.zero_scale) is not None:
                    noise_scale = np.where(evaluator.evaluate_expression(zero_scale[0]) == 0, 0.0, noise_scale)
                    is_certain = (noise_scale == 0) & (variance == 0)
                    yield mask & is_certain, PointMass(loc=mean)
                    mask = mask & ~is_certain
                yield mask, family.from_normal_parameters(mean, np.sqrt(variance + noise_scale**2))
            else:
                yield evaluator.row_index == index, evaluator.evaluate_distribution(row)

    def _predict_deterministic(self, evaluator: FactorEvaluator, cpd: DeterministicCPD) -> Iterator[Component]:
        factor = evaluator.factor
        expression = get_affine_candidate(factor, cpd)
        assert expression is not None
        mean, variance = self._compute_moments(evaluator, expression)
        normal, zero = Normal((), mean, np.sqrt(variance)), np.zeros(())
        if not factor.node.is_categorical:
            yield from ((variance > 0, normal), (variance == 0, PointMass(loc=mean)))
            return
        # Where the difference is identically zero, the strictness of the comparison decides the state.
        at_origin = FactorEvaluator(factor, self._assignment, dict.fromkeys(self._rule.factor_columns[factor], zero))
        certain_state = np.where(mean == 0, at_origin.evaluate_expression(cpd.expression), mean < 0)
        for state, log_tail in enumerate((normal.compute_log_sf(zero), normal.compute_log_cdf(zero))):
            yield np.where(variance > 0, np.exp(log_tail), certain_state == state), PointMass(loc=state)
