"""Elimination of a plated, unbounded count by one adaptive sum for each element, as in an N-mixture model."""

import math
from functools import partial

import numpy as np

from bayesppl.errors import build_no_exact_answer_error
from bayesppl.exact.contraction.sampling import draw_from_columns
from bayesppl.exact.hybrid.model.evaluator import Assignment, compute_log_sum_exp
from bayesppl.exact.hybrid.model.intervals import IntervalAnalysis
from bayesppl.exact.hybrid.model.lowering import get_spec_name
from bayesppl.exact.hybrid.model.nodes import Factor, FactorKind, LoweredModel, Node
from bayesppl.exact.hybrid.model.patterns import depends_on
from bayesppl.exact.hybrid.rules.base import Cost, FactorInputs
from bayesppl.exact.hybrid.rules.plate_integrand import GroupFactors, select_members
from bayesppl.exact.hybrid.rules.plate_rule import PlateRule
from bayesppl.spec.ir.expressions import NumericValue, Reference
from bayesppl.spec.ir.variables import ParametricCPD

_MAX_TERM_COUNT = 2**14
_MIN_BLOCK_SIZE = 16
_MAX_BLOCK_CELLS = 2**20
# A table ends where no batch member has a larger probability.
_MIN_TABLE_PROBABILITY = 1e-16


class PlateSumRule(PlateRule):
    """Sums each count until its prior's tail mass, or another bound on the remaining terms, is negligible."""

    priority = -10

    @classmethod
    def match_variable(cls, node: Node) -> bool:
        return super().match_variable(node) and node.is_integer and node.support is None

    @classmethod
    def match_factors(cls, model: LoweredModel, intervals: IntervalAnalysis, factors: FactorInputs) -> list[Factor]:
        """Match the factors that are probabilities, so that 1 bounds them."""
        return [
            factor
            for factor in super().match_factors(model, intervals, factors)
            if (factor.node.is_integer or factor.kind is not FactorKind.DENSITY) and factor.weights is None
        ]

    @classmethod
    def describe_method(cls, node: Node) -> str:
        return "sum over"

    def estimate_cost(self) -> Cost:
        self.require_hyperparameters()
        cell_count = 0
        for name, groups in self.groups.items():
            # The initial truncation of a support is twice its extreme quantile.
            term_count = len(self.problem.model.truncated_supports.get(name, range(4 * _MIN_BLOCK_SIZE))) // 2
            if term_count > _MAX_TERM_COUNT or name in self.problem.conditioned_names:
                raise build_no_exact_answer_error(f"the count {get_spec_name(name)} has too many values to sum")
            cell_count += term_count * groups.distinct[0].factor_element_count // 2
        return Cost(cell_count, cell_count)

    def integrate_groups(self, groups: GroupFactors, assignment: Assignment) -> _GroupSums:
        is_log_concave = all(_is_log_concave(*item) for item in self.factors_by_name[groups.name].items())
        return _GroupSums(groups, assignment, self.get_group_tolerance(groups.name), is_log_concave)


def _is_log_concave(factor: Factor, reference: Reference) -> bool:
    """Return True for a Poisson prior of the count `reference`, and for a Binomial observation with it as `n`."""
    cpd = factor.lowered_cpd.cpd
    if not isinstance(cpd, ParametricCPD) or len(cpd.rows) > 1 or factor.kind is not FactorKind.DENSITY:
        return False
    (row,) = cpd.rows
    dependent = {key: value for key, value in row.parameters.items() if depends_on(value, [reference])}
    if factor.node.name == reference.name:
        return row.family == "Poisson"
    return row.family == "Binomial" and dependent == {"n": NumericValue(reference)}


class _GroupSums:
    """The sums of all groups for a batch. The terms are evaluated in blocks, for the members that need more."""

    def __init__(self, factors: GroupFactors, assignment: Assignment, tolerance: float, is_log_concave: bool) -> None:
        self._factors, self._assignment = factors, assignment
        lower_bounds = factors.evaluate_prior(assignment, lambda prior: prior.get_support()[0])
        self._start = self._stop = int(np.min(lower_bounds, where=np.isfinite(lower_bounds), initial=0))
        self.log_integrals, log_tails = np.full(lower_bounds.shape, -np.inf), np.zeros(lower_bounds.shape)
        # Searches visit extreme priors. Those beyond the limit get one block, and their error is reported.
        is_within_limit = (self._compute_log_tails(assignment, _MAX_TERM_COUNT) < math.log(tolerance)).all(axis=1)
        members = np.arange(assignment.batch_size)
        while len(members) and self._stop < _MAX_TERM_COUNT:
            max_size = _MAX_BLOCK_CELLS // (len(members) * factors.factor_element_count)
            size, selected = max(_MIN_BLOCK_SIZE, min(self._stop // 3, max_size)), select_members(assignment, members)
            log_values = factors.compute_log_density(
                selected, np.arange(self._stop, self._stop + size, 1.0)[:, None, None]
            )
            self._stop += size
            self.log_integrals[members] = np.logaddexp(
                self.log_integrals[members], compute_log_sum_exp(log_values, axis=0)
            )
            log_tails[members] = self._compute_log_tails(selected, self._stop)
            if is_log_concave:  # The ratio of successive terms only falls, so a geometric series bounds the rest.
                log_ratios = log_values[-1] - log_values[-2]
                geometric_bounds = np.where(log_ratios < 0, log_values[-1] - np.log(np.expm1(-log_ratios)), 0)
                log_tails[members] = np.fmin(log_tails[members], geometric_bounds)
            is_incomplete = log_tails[members] > np.maximum(self.log_integrals[members], -1e4) + math.log(tolerance)
            members = members[is_incomplete.any(axis=1) & is_within_limit[members]]
        self.errors = np.nan_to_num(np.exp(np.minimum(log_tails - self.log_integrals, 0)))

    def _compute_log_tails(self, assignment: Assignment, stop: int) -> np.ndarray:
        bounds = np.asarray(float(stop)), np.asarray(np.inf)
        return self._factors.evaluate_prior(assignment, lambda prior: prior.compute_log_mass(*bounds))

    def tabulate_posteriors(self, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values = np.arange(self._start, self._stop, 1.0)[:, None, None]
        log_values = self._factors.select_groups(groups).compute_log_density(self._assignment, values)
        probabilities = np.nan_to_num(np.exp(log_values - compute_log_sum_exp(log_values, axis=0)))
        is_significant = probabilities.max(axis=(1, 2)) > _MIN_TABLE_PROBABILITY
        rows = slice(is_significant.argmax(), len(values) - is_significant[::-1].argmax())
        return values[rows], probabilities[rows]

    def draw_values(self, members: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        draws = np.empty((len(members), self.errors.shape[1]))
        for group in range(draws.shape[1]):
            values, probabilities = (array[..., 0] for array in self.tabulate_posteriors(np.array([group])))
            rows = draw_from_columns(partial(np.take, probabilities, axis=1), probabilities.shape, members, rng)
            draws[:, group] = values[rows, 0]
        return draws
