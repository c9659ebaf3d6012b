"""Vectorized evaluation of a scenario's unnormalized joint log-probability, independently of PyMC."""

import copy
from collections.abc import Callable, Iterator, Mapping
from itertools import product

import numpy as np
from scipy.special import xlogy

from bayesppl.comparison.array_types import FloatArray, IntArray
from bayesppl.comparison.multivariate_logp import MULTIVARIATE_LOG_DENSITIES
from bayesppl.exact.hybrid.distributions.base import LOG_DENSITY_FLOOR, BatchDistribution
from bayesppl.exact.hybrid.distributions.families import build_distribution
from bayesppl.exact.hybrid.model.evaluator import ARRAY_OPERATIONS
from bayesppl.spec.ir.data import Data
from bayesppl.spec.ir.evidence import Evidence, IntervalEvidence, LikelihoodEvidence, RepeatedEvidence, SetEvidence
from bayesppl.spec.ir.expressions import (
    ArrayLeaf,
    Constant,
    Expression,
    Leaf,
    Reduction,
    Reference,
    StateLookup,
    evaluate_expression,
)
from bayesppl.spec.ir.multivariate import MULTIVARIATE_FAMILIES
from bayesppl.spec.ir.plates import ROW_PLATE, ConstantArray, compute_coordinates
from bayesppl.spec.ir.rounding import resolve_ties, round_to_decimal
from bayesppl.spec.ir.variables import (
    ConditionalDistribution,
    DeterministicCPD,
    DirichletCPD,
    ExpressionCPD,
    MultivariateCPD,
    NoisyOrCPD,
    ParametricCPD,
    TabularCPD,
    Variable,
)
from bayesppl.spec.point_masses import iter_point_mass_constraints
from bayesppl.spec.row_counts import list_latent_row_variables
from bayesppl.spec.scenario import Scenario

type Points = Mapping[str, np.ndarray]  # Values by array name, with axes (point, *array shape).


def compute_spec_logp(scenario: Scenario, points: Points) -> FloatArray:
    """Return the log-probability at each point, without the likelihood of `scenario.incomplete_cases`.

    `points` must contain every variable, including observed and deterministic ones, and every Dirichlet table.
    """
    logp = np.zeros(len(next(iter(points.values()))))
    with np.errstate(all="ignore"):
        for name, variable in scenario.variables.items():
            if isinstance(cpd := variable.cpd, DirichletCPD):
                logp += xlogy(cpd.prior + cpd.counts - 1, points[f"{name}.p"]).reshape(len(logp), -1).sum(axis=1)
            if name not in scenario.interventions:
                logp += compute_variable_logp(scenario, variable, points)
        for factor in scenario.factors:
            logp += np.log(factor.values[tuple(points[name].astype(np.intp) for name in factor.scope)])
        if scenario.data is not None and (counts := scenario.data.row_counts) is not None:
            rows = np.flatnonzero(counts > 1)
            logp += _compute_row_log_likelihoods(scenario, rows, points) @ (counts[rows] - 1)
    return np.where(logp < LOG_DENSITY_FLOOR, -np.inf, logp)


def _compute_row_log_likelihoods(scenario: Scenario, rows: IntArray, points: Points) -> FloatArray:
    """Return the log probability of the evidence in `rows`, with their latents summed out, with axes (point, row)."""
    latents = list_latent_row_variables(scenario.variables, scenario.observations, rows)
    domains = {
        item.name: item.support or range(len(item.states))
        for item in latents
        if item.name not in scenario.interventions
    }
    shape = (len(next(iter(points.values()))), len(rows))
    log_likelihoods = np.full(shape, -np.inf)
    for states in product(*domains.values()):
        state_by_name, row_points, log_joint = dict(zip(domains, states, strict=True)), dict(points), np.zeros(shape)
        for name, variable in scenario.variables.items():
            if variable.plate != ROW_PLATE or name in scenario.interventions:
                continue
            evaluator = CPDEvaluator(scenario, variable, variable.cpd, rows, points, row_points)
            observed, row_points[name] = scenario.observations[name].values[rows], np.zeros(points[name].shape)
            if isinstance(variable.cpd, DeterministicCPD):
                row_points[name][:, rows] = evaluator.compute_derived_values()
                continue
            values = np.full(len(rows), state_by_name[name]) if name in domains else observed
            row_points[name][:, rows] = np.nan_to_num(values)
            log_density = evaluator.compute_log_density(row_points[name][:, rows])
            log_joint += np.where(np.isnan(values), 0.0, np.where(np.abs(values - observed) > 0, -np.inf, log_density))
            for row, evidence in scenario.observations[name].partial.items():
                if isinstance(evidence, IntervalEvidence) and row in rows:
                    evaluator = CPDEvaluator(scenario, variable, variable.cpd, np.array([row]), points, row_points)
                    log_joint[:, rows == row] += evaluator.compute_log_mass(evidence)
        log_likelihoods = np.logaddexp(log_likelihoods, log_joint)
    return log_likelihoods


def iter_cpd_segments(variable: Variable, element_count: int) -> Iterator[tuple[ConditionalDistribution, IntArray]]:
    """Yield each CPD of `variable` with the indices of the elements that follow it."""
    indices = np.arange(element_count)
    if variable.initial_cpd is not None:
        yield variable.initial_cpd, indices[:1]
    yield variable.cpd, indices[variable.initial_cpd is not None :]


def compute_variable_logp(scenario: Scenario, variable: Variable, points: Points) -> FloatArray:
    """Return the conditional log density of `variable` plus the log weight of its evidence, with axis (point,)."""
    values = points[variable.name].reshape(len(points[variable.name]), -1)
    logp, evidence = np.zeros(len(values)), scenario.evidence.get(variable.name)
    for cpd, element_indices in iter_cpd_segments(variable, values.shape[1]):
        evaluator = CPDEvaluator(scenario, variable, cpd, element_indices, points)
        logp += evaluator.compute_log_density(values[:, element_indices]).sum(axis=1)
        if isinstance(evidence, RepeatedEvidence):
            for value, count in zip(evidence.values, evidence.counts, strict=True):
                logp += count * evaluator.compute_log_density(np.full(values.shape, value))[:, 0]
    for condition, element_indices, _ in iter_point_mass_constraints(scenario, variable):
        evaluator = CPDEvaluator(scenario, variable, DeterministicCPD(condition), element_indices, points)
        logp += np.log(np.atleast_2d(evaluator.compute_derived_values())).sum(axis=1)
    evidence_by_element = scenario.observations[variable.name].partial if variable.plate else {0: evidence}
    for element_index, element_evidence in evidence_by_element.items():
        logp += compute_log_weight(element_evidence, values[:, element_index])
    return logp


def compute_log_weight(evidence: Evidence | None, values: np.ndarray) -> FloatArray | float:
    """Return the log likelihood of partial `evidence` at `values`, up to a constant."""
    if isinstance(evidence, LikelihoodEvidence):
        max_weight = max(evidence.weights)
        return np.log([float(weight / max_weight) for weight in evidence.weights])[values.astype(np.intp)]
    if isinstance(evidence, SetEvidence):
        return np.where(np.isin(values, evidence.values), 0.0, -np.inf)
    if isinstance(evidence, IntervalEvidence):
        return np.where((evidence.low <= values) & (values <= evidence.high), 0.0, -np.inf)
    return 0.0


class CPDEvaluator:
    """Evaluates one CPD on a subset of a variable's elements. Arrays broadcast to the axes (point, element).

    `row_points` replaces `points` for the inputs that are read at the same element.
    """

    operations = ARRAY_OPERATIONS

    def __init__(
        self,
        scenario: Scenario,
        variable: Variable,
        cpd: ConditionalDistribution,
        element_indices: IntArray,
        points: Points,
        row_points: Points | None = None,
    ) -> None:
        self._scenario, self._variable, self._cpd = scenario, variable, cpd
        self._element_indices, self._points = element_indices, points
        self._row_points = row_points or points
        if variable.event_plate:  # Its parameters range over its vectors.
            self._element_indices, self._vector_positions = np.unique(
                element_indices // variable.event_plate.size, return_inverse=True
            )
        self._coordinates = compute_coordinates(variable.plates, self._element_indices)

    def compute_derived_values(self) -> FloatArray:
        """Return the values of a DeterministicCPD, with a state as its index."""
        assert isinstance(self._cpd, DeterministicCPD)
        result = self._evaluate_expression(round_to_decimal(self._cpd.expression, self._scenario.network.precisions))
        return np.asarray(result == 0 if self._variable.states else result, float)  # State 0 means true.

    def compute_log_density(self, values: np.ndarray) -> FloatArray:
        cpd = self._cpd
        if isinstance(cpd, DeterministicCPD):
            return np.log(np.isclose(values, self.compute_derived_values(), 1e-6), dtype=float)
        if isinstance(cpd, MultivariateCPD):
            return self._compute_vector_log_density(cpd)[:, self._vector_positions] / self._variable.shape[-1]
        if isinstance(cpd, ParametricCPD):
            return np.zeros(values.shape) + self._evaluate_rows(
                cpd, lambda distribution: distribution.compute_log_density(values.astype(float))
            )
        return np.log(self._compute_state_probabilities(values.astype(np.intp)))

    def compute_log_mass(self, interval: IntervalEvidence) -> FloatArray:
        """Return the log probability of `interval` under a ParametricCPD."""
        assert isinstance(self._cpd, ParametricCPD)
        bounds = np.asarray(interval.low), np.asarray(interval.high)
        return self._evaluate_rows(self._cpd, lambda distribution: distribution.compute_log_mass(*bounds))

    def compute_quantiles(self, levels: FloatArray) -> FloatArray:
        """Return the quantiles of a proper ParametricCPD at `levels`."""
        assert isinstance(self._cpd, ParametricCPD)
        return self._evaluate_rows(self._cpd, lambda distribution: distribution.compute_quantile(levels))

    def _evaluate_rows(self, cpd: ParametricCPD, function: Callable[[BatchDistribution], np.ndarray]) -> FloatArray:
        """Apply `function` to the distribution that the parents select."""
        row_indices, results = self._compute_row_indices(), np.zeros(())
        for row_index in np.unique(row_indices).tolist():
            row = cpd.rows[row_index]
            parameters = {name: self._evaluate_expression(expression) for name, expression in row.parameters.items()}
            results = np.where(row_indices == row_index, function(build_distribution(row.family, parameters)), results)
        return results

    def _compute_vector_log_density(self, cpd: MultivariateCPD) -> FloatArray:
        """Return the log density of the variable's values in `points`, with axes (point, vector)."""
        values, size = self._points[self._variable.name], self._variable.shape[-1]
        vectors = values.reshape(len(values), -1, size)[:, self._element_indices].astype(float)
        return MULTIVARIATE_LOG_DENSITIES[cpd.family](vectors, **self._evaluate_vector_parameters(cpd))

    def _evaluate_vector_parameters(self, cpd: MultivariateCPD) -> dict[str, FloatArray]:
        """Return arrays that broadcast to the axes (point, vector, *parameter shape)."""
        parameters, size = {}, self._variable.shape[-1]
        for name, entries in cpd.parameters.items():
            stacked = np.stack(np.broadcast_arrays(*map(self._evaluate_expression, entries)), axis=-1)
            entry_shape = (size,) * MULTIVARIATE_FAMILIES[cpd.family].parameters[name].rank
            parameters[name] = stacked.reshape((*stacked.shape[:-1], *entry_shape))
        return parameters

    def _compute_state_probabilities(self, states: IntArray) -> FloatArray:
        cpd, state_count = self._cpd, len(self._variable.states)
        if isinstance(cpd, NoisyOrCPD):
            log_inactive = np.log1p(-float(cpd.leak))
            for parent, strength in zip(cpd.given, cpd.strengths, strict=True):
                is_active = self._get_state_indices(parent) == 0
                log_inactive = log_inactive + np.where(is_active, np.log1p(-float(strength)), 0.0)
            return np.where(states == 0, -np.expm1(log_inactive), np.exp(log_inactive))
        cells = self._compute_row_indices() * state_count + states
        if isinstance(cpd, TabularCPD):
            return cpd.values.take(cells)
        if isinstance(cpd, DirichletCPD):
            return np.take_along_axis(self._points[f"{self._variable.name}.p"].reshape(len(cells), -1), cells, axis=1)
        assert isinstance(cpd, ExpressionCPD)
        probabilities = np.zeros(cells.shape)
        for cell in np.unique(cells).tolist():
            row, state = divmod(cell, state_count)
            probabilities = np.where(cells == cell, self._evaluate_expression(cpd.rows[row][state]), probabilities)
        return np.maximum(probabilities, 0.0)

    def _compute_row_indices(self) -> IntArray:
        """Return the C-order index of the parents' joint state."""
        row_indices: IntArray = np.zeros((1, 1), np.intp)
        for reference in self._cpd.given:
            row_indices = row_indices * len(reference.states) + self._get_state_indices(reference)
        return row_indices

    def _evaluate_expression(self, expression: Expression) -> FloatArray:
        return evaluate_expression(
            resolve_ties(expression, self._scenario.network.precisions), self._evaluate_leaf, self.operations
        )

    def _evaluate_leaf(self, leaf: Leaf | ArrayLeaf) -> FloatArray:
        if isinstance(leaf, Constant):
            return np.asarray(float(leaf.value))
        if isinstance(leaf, ConstantArray):
            return leaf.get_values(self._coordinates)
        if isinstance(leaf, Reduction):
            inner, total = copy.copy(self), np.zeros(())
            for position in range(leaf.plate.size):
                inner._coordinates = self._coordinates | {leaf.plate.name: np.asarray(position)}
                total = total + inner._evaluate_expression(leaf.operand)
            return total
        if isinstance(leaf, StateLookup):
            return np.array(leaf.numbers, float)[self._get_state_indices(leaf.reference)]
        if leaf.reference.kind == "column":
            return self._data.numbers[leaf.reference.name][self._get_input_indices(leaf.reference)]
        return self._get_values(leaf.reference).astype(float)

    def _get_state_indices(self, reference: Reference) -> IntArray:
        """Return indices into `reference.states`. An integer variable is offset by the start of its support."""
        if reference.kind == "column":
            return self._data.levels[reference.name].codes[self._get_input_indices(reference)]
        support = None if reference.kind == "row" else self._scenario.variables[reference.name].support
        is_integer = support is not None and not self._scenario.variables[reference.name].states
        return self._get_values(reference).astype(np.intp) - (support.start if support and is_integer else 0)

    def _get_input_indices(self, reference: Reference) -> IntArray:
        if reference.index is not None:
            return np.atleast_1d(reference.index.get_values(self._coordinates))
        return self._element_indices - (reference.kind == "previous")

    def _get_values(self, reference: Reference) -> np.ndarray:
        if reference.kind == "row":
            return self._get_input_indices(reference)
        values = (self._row_points if reference.index is None else self._points)[reference.name]
        return (
            values[:, self._get_input_indices(reference)]
            if self._scenario.variables[reference.name].plate
            else values[:, None]
        )

    @property
    def _data(self) -> Data:
        assert self._scenario.data is not None
        return self._scenario.data
