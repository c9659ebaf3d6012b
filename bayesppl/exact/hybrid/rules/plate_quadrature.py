"""Elimination of a plated variable by one numerical integral for each element, given the hyperparameters."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from bayesppl.exact.hybrid.model.affine import is_affine
from bayesppl.exact.hybrid.model.critical_expressions import can_saturate
from bayesppl.exact.hybrid.model.derivatives import can_turn
from bayesppl.exact.hybrid.model.evaluator import Assignment
from bayesppl.exact.hybrid.model.intervals import IntervalAnalysis
from bayesppl.exact.hybrid.model.nodes import Factor, FactorKind, LoweredModel, Node
from bayesppl.exact.hybrid.model.patterns import (
    depends_on,
    find_breakpoint_expressions,
    is_piecewise_monotone,
    iterate_dependent_operations,
)
from bayesppl.exact.hybrid.rules.base import Cost, EliminationProblem, FactorInputs
from bayesppl.exact.hybrid.rules.plate_integrand import GroupFactors, select_members
from bayesppl.exact.hybrid.rules.plate_rule import PlateRule
from bayesppl.exact.hybrid.rules.plate_trapezoid import RelevanceTest, TrapezoidIntegrals
from bayesppl.spec.ir.expressions import Expression, Operation, Reference
from bayesppl.spec.ir.variables import DeterministicCPD, ParametricCPD, iter_expressions
from bayesppl.utils.threads import map_in_threads

# The typical number of evaluations of one integrand, with one mode and with possibly several.
_UNIMODAL_EVALUATION_COUNT = 30
_MULTIMODAL_EVALUATION_COUNT = 90
# From this many pairs of batch member and factor element, array operations outweigh the interpreter.
_MIN_THREADED_SIZE = 10_000
_MAX_REFINED_LOG_GAP = 40.0
_MAX_UNCONVERGED_LOG_GAP = 3_000.0
# Below this, rounding error exceeds any tolerance.
_MIN_REFINED_LOG_NORMALIZER = -1e9
# By family and parameter: the inverse links under which the log density is concave in the linear predictor.
_CONCAVE_LINKS = {
    ("Normal", "mu"): ("identity",),
    ("LogNormal", "mu"): ("identity",),
    ("Logistic", "mu"): ("identity",),
    ("Bernoulli", "logit_p"): ("identity",),
    ("Binomial", "logit_p"): ("identity",),
    ("Bernoulli", "p"): ("logistic", "Phi"),
    ("Binomial", "p"): ("logistic", "Phi"),
    ("Poisson", "mu"): ("exp",),
    ("NegativeBinomial", "mu"): ("exp",),
    ("Exponential", "lam"): ("exp",),
    ("Gamma", "beta"): ("exp",),
    ("Weibull", "beta"): ("exp",),
}
_KINKED_FAMILIES = frozenset({"Laplace", "AsymmetricLaplace", "Triangular"})


def _select_all_members(log_integrals: np.ndarray) -> np.ndarray:
    return np.ones(len(log_integrals), dtype=bool)


class PlateQuadratureRule(PlateRule):
    """Integrates out group effects numerically. Each factor element may read one eliminated element."""

    priority = -10
    is_fallback = True

    def __init__(self, problem: EliminationProblem) -> None:
        super().__init__(problem)
        self._max_log_normalizers: dict[str, float] = {}

    @classmethod
    def match_variable(cls, node: Node) -> bool:
        return super().match_variable(node) and not node.is_integer

    @classmethod
    def match_factors(cls, model: LoweredModel, intervals: IntervalAnalysis, factors: FactorInputs) -> list[Factor]:
        return [f for f in super().match_factors(model, intervals, factors) if _is_smooth(f, factors[f], intervals)]

    @classmethod
    def describe_method(cls, node: Node) -> str:
        return "one integral for each element of"

    @cached_property
    def _is_unimodal(self) -> dict[str, bool]:
        return {
            name: all(_is_log_concave(factor, reference) for factor, reference in factors.items())
            for name, factors in self.factors_by_name.items()
        }

    def estimate_cost(self) -> Cost:
        self.require_hyperparameters()
        time = memory = 0
        for name, groups in self.groups.items():
            count = _UNIMODAL_EVALUATION_COUNT if self._is_unimodal[name] else _MULTIMODAL_EVALUATION_COUNT
            time += count * groups.distinct[0].factor_element_count
            memory += count * groups.distinct[0].factor_element_count // 2
        return Cost(time, memory)

    def integrate_groups(
        self, groups: GroupFactors, assignment: Assignment, find_relevant: RelevanceTest = _select_all_members
    ) -> TrapezoidIntegrals:
        tolerance = self.get_group_tolerance(groups.name)
        return TrapezoidIntegrals(groups, assignment, tolerance, self._is_unimodal[groups.name], find_relevant)

    def compute_log_integrals(
        self, groups: GroupFactors, assignment: Assignment, counts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Refine only the members whose likelihood is not negligible beside the largest so far.

        Extreme hyperparameters, which every search visits, give the hardest integrals. Their errors are reported as
        they are. The parts of a large batch run in threads, and do not depend on the core count or on each other.
        """
        previous_max = self._max_log_normalizers.get(groups.name, -np.inf)

        def integrate_part(members: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
            part_max = previous_max

            def find_relevant(log_integrals: np.ndarray) -> np.ndarray:
                nonlocal part_max
                totals = np.fmax((log_integrals * counts).sum(axis=1), -np.inf)
                part_max = max(part_max, totals.max())
                return totals > max(part_max - _MAX_REFINED_LOG_GAP, _MIN_REFINED_LOG_NORMALIZER)

            integrals = self.integrate_groups(groups, select_members(assignment, members), find_relevant)
            return integrals.log_integrals, integrals.errors, part_max

        is_large = assignment.batch_size * groups.factor_element_count >= _MIN_THREADED_SIZE
        parts = np.array_split(np.arange(assignment.batch_size), min(1 + is_large, assignment.batch_size))
        log_integral_parts, error_parts, maxima = zip(*map_in_threads(integrate_part, parts), strict=True)
        log_integrals, errors = np.concatenate(log_integral_parts), np.concatenate(error_parts)
        self._max_log_normalizers[groups.name] = max(maxima)
        # Far below the maximum, unconverged estimates are noise, which quadrature would try to resolve as peaks.
        gaps = max(maxima) - (log_integrals * counts).sum(axis=1)
        log_integrals[(gaps > _MAX_UNCONVERGED_LOG_GAP) & (errors.max(axis=1) > 0.5)] = -np.inf
        return log_integrals, errors


def _is_smooth(factor: Factor, inputs: Sequence[Reference], intervals: IntervalAnalysis) -> bool:
    """Return whether the factor has no jump or kink in `inputs`, and is monotone in them if it is deterministic."""
    cpd = factor.lowered_cpd.cpd
    if any(depends_on(selector, inputs) for selector in factor.lowered_cpd.selectors):
        return False
    if isinstance(cpd, DeterministicCPD):
        if factor.kind in (FactorKind.DENSITY, FactorKind.MASS) or factor.node.is_integer:
            return False
        if not is_piecewise_monotone(cpd.expression, inputs):
            return False
    for row in cpd.rows if isinstance(cpd, ParametricCPD) else ():
        if any(name in row.family for name in _KINKED_FAMILIES) and factor.kind is not FactorKind.PREDICTION:
            return False
        bounds = [bound for side in row.bound_expressions for bound in side]
        if factor.kind is not FactorKind.PREDICTION and any(depends_on(bound, inputs) for bound in bounds):
            return False
    for expression in iter_expressions(cpd):
        if _has_jump(expression, inputs) or _can_hide_peak(expression, inputs):
            return False
        for candidate in find_breakpoint_expressions(expression):
            if depends_on(candidate, inputs) and (bound := intervals.bound_expression(candidate)).low < 0 < bound.high:
                return False
    return True


def _has_jump(expression: Expression, inputs: Sequence[Reference]) -> bool:
    return any(
        operation.operator.is_boolean or operation.name in ("floor", "min", "max")
        for operation in iterate_dependent_operations(expression, inputs)
    )


def _can_hide_peak(expression: Expression, inputs: Sequence[Reference]) -> bool:
    """Return whether `expression` can have both a plateau and a turning point, which a scan could then miss."""
    return can_saturate(expression, inputs) and any(
        operation.name in ("sin", "cos") or any(can_turn(operation, reference) for reference in inputs)
        for operation in iterate_dependent_operations(expression, inputs)
    )


def _is_log_concave(factor: Factor, reference: Reference) -> bool:
    """Return True if the factor is provably log-concave in `reference`."""
    if not isinstance(cpd := factor.lowered_cpd.cpd, ParametricCPD):
        return False
    if factor.node.name == reference.name:
        return all(row.family in ("Normal", "Logistic") for row in cpd.rows)
    for row in cpd.rows:
        links = [
            _find_inverse_link(expression, reference) in _CONCAVE_LINKS.get((row.family, key), ())
            for key, expression in row.parameters.items()
            if depends_on(expression, [reference])
        ]
        if len(links) > 1 or not all(links):
            return False
    return True


def _find_inverse_link(expression: Expression, reference: Reference) -> str | None:
    """Return the function that maps an affine function of `reference` to `expression`; "exp" allows a multiplier."""
    if is_affine(expression, [reference]):
        return "identity"
    if not isinstance(expression, Operation):
        return None
    links = {
        _find_inverse_link(operand, reference) for operand in expression.operands if depends_on(operand, [reference])
    }
    if expression.name in ("*", "/"):
        return "exp" if links == {"exp"} else None
    return expression.name if links == {"identity"} and len(expression.operands) == 1 else None
