"""Deterministic check of each draw against the joint support and the deterministic relations."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from bayesppl.comparison.array_types import FloatArray, IntArray
from bayesppl.comparison.draws.rounding import Rounding
from bayesppl.comparison.factors import FactorModel, SpecFactor
from bayesppl.comparison.report import Cause
from bayesppl.comparison.spec_logp import Points, compute_variable_logp
from bayesppl.comparison.statistics.support import RELATIVE_TOLERANCE, build_impossible_cause
from bayesppl.errors import format_name_list
from bayesppl.exact.hybrid.distributions.base import LOG_DENSITY_FLOOR
from bayesppl.spec.ir.evidence import PointEvidence, RepeatedEvidence
from bayesppl.spec.ir.variables import DeterministicCPD, Variable

MAX_VALUES_PER_DRAW = 128  # A larger likelihood is evaluated in full only at evenly spaced draws.
MAX_DESCRIBED_VALUES = 4

# A violation must persist under random perturbations of the size of rounding errors.
RELATIVE_PERTURBATION = 2 * RELATIVE_TOLERANCE
MIN_PERTURBATION = 1e-300
SCREENING_ROUNDS = 16
CONFIRMATION_ROUNDS = 200
MAX_CONFIRMED_DRAWS = 64

COMPARISON_HINT = (
    " A comparison given as 0 and 1 is read as false and true, unless index_base is 0 or the draws come from PyMC, "
    "where 0 is the first state, yes. Booleans and state names are unambiguous."
)


class Constraint(NamedTuple):
    """A condition that every draw must meet.

    Attributes:
        names: The arrays involved.
        reason: The text that explains a violation.
        compute_residuals: Maps points to an array with axes (draw, element) that is 0 where the condition holds.
        stride: The condition is checked at every `stride`-th draw.
        density_index: The index in `FactorModel.densities` of the factor whose support this is, if any.
        hint: Text appended to the remedy.
    """

    names: tuple[str, ...]
    reason: str
    compute_residuals: Callable[[Points], FloatArray]
    stride: int = 1
    density_index: int | None = None
    hint: str = ""


class ConstraintChecker:
    """Records the first violation of each constraint.

    Attributes:
        violations: The cause for each violated constraint, by its index in `constraints`.
    """

    def __init__(
        self, model: FactorModel, constraints: Sequence[Constraint], roundings: Mapping[str, Rounding]
    ) -> None:
        self._model, self._constraints, self._roundings = model, constraints, roundings
        self._rng = np.random.default_rng(0)
        self.violations: dict[int, Cause] = {}

    def check_draws(self, points: Points, log_densities: Sequence[FloatArray]) -> None:
        """Check completed draws, at which `log_densities[k]` is the value of `model.densities[k]`."""
        for index, constraint in enumerate(self._constraints):
            if index in self.violations:
                continue
            if constraint.density_index is None:
                strided = {name: values[:: constraint.stride] for name, values in points.items()}
                is_suspect = constraint.compute_residuals(strided) != 0
            else:
                is_suspect = log_densities[constraint.density_index] < LOG_DENSITY_FLOOR
            if not is_suspect.any():
                continue
            suspects: IntArray = np.flatnonzero(is_suspect.any(axis=1)) * constraint.stride
            for name in constraint.names:  # Overflow and undefined values are not violations.
                suspects = suspects[np.isfinite(points[name][suspects]).all(axis=tuple(range(1, points[name].ndim)))]
            suspects = self._discard_rounding_errors(constraint, points, suspects, SCREENING_ROUNDS)
            candidates = suspects[:MAX_CONFIRMED_DRAWS]
            if len(confirmed := self._discard_rounding_errors(constraint, points, candidates, CONFIRMATION_ROUNDS)):
                count = len(suspects) - len(candidates) + len(confirmed)
                description = self._describe_draw(constraint.names, points, int(confirmed[0]))
                cause = build_impossible_cause(constraint.names, description, count, constraint.reason)
                self.violations[index] = cause._replace(remedy=cause.remedy + constraint.hint)

    def _discard_rounding_errors(
        self, constraint: Constraint, points: Points, suspects: IntArray, round_count: int
    ) -> IntArray:
        """Return the `suspects` with a residual that keeps its sign under `round_count` perturbations."""
        if not len(suspects):
            return suspects
        selected = {name: values[suspects] for name, values in points.items()}
        signs = np.sign(constraint.compute_residuals(selected))
        is_exact = not self._roundings and not any(self._model.layout[name].is_continuous for name in points)
        for _ in range(0 if is_exact else round_count):
            perturbed = {name: self._perturb_values(name, values) for name, values in selected.items()}
            self._model.compute_derived(perturbed, len(suspects))
            signs = np.where(np.sign(constraint.compute_residuals(perturbed)) == signs, signs, 0.0)
            if not (is_violated := signs.any(axis=1)).all():
                suspects, signs = suspects[is_violated], signs[is_violated]
                selected = {name: values[is_violated] for name, values in selected.items()}
            if not len(suspects):
                break
        return suspects

    def _perturb_values(self, name: str, values: np.ndarray) -> np.ndarray:
        array = self._model.layout[name]
        if not (array.is_continuous or name in self._roundings) or not array.free_positions:
            return values
        absolute_error = self._roundings[name].absolute_error if name in self._roundings else 0.0
        values = values.astype(float)
        size = RELATIVE_PERTURBATION * np.abs(values) + 2 * absolute_error + MIN_PERTURBATION
        with np.errstate(all="ignore"):
            return values + size * self._rng.integers(-1, 2, values.shape)

    def _describe_draw(self, names: Sequence[str], points: Points, draw_index: int) -> str:
        scalars = [self._model.layout[name] for name in names if points[name].ndim == 1][:MAX_DESCRIBED_VALUES]
        values = [points[array.name][draw_index] for array in scalars]
        assignments = [
            f"{array.name}={array.states[int(value)] if array.states else format(value, 'g')}"
            for array, value in zip(scalars, values, strict=True)
        ]
        if len(scalars) == len(names):
            return f"a combination such as {', '.join(assignments)}"
        return f"a combination of {format_name_list(names)}"


def iter_constraints(model: FactorModel) -> Iterator[Constraint]:
    """Yield the constraints that completed draws can be checked against."""
    for factor in model.relations:
        variable = factor.variable
        reason = f"it contradicts the definition of {variable.name}"
        hint = COMPARISON_HINT if variable.states else ""
        yield Constraint(factor.names, reason, partial(_compute_relation_residuals, model, factor), hint=hint)
    for index, factor in enumerate(model.densities):
        variable = factor.variable
        reason = f"the distribution of {variable.name} gives it probability 0"
        yield Constraint(factor.names, reason, partial(_compute_support_residuals, model, factor), 1, index)
        evidence = model.scenario.evidence.get(variable.name)
        has_partial_evidence = variable.plate and model.scenario.observations[variable.name].partial
        has_unchecked_terms = (
            factor.is_partial or has_partial_evidence or not isinstance(evidence, PointEvidence | None)
        )
        if (
            has_unchecked_terms
            and factor.cpd is variable.cpd
            and not isinstance(variable.initial_cpd, DeterministicCPD)
        ):
            value_count = model.layout[variable.name].fixed_values.size
            value_count += len(evidence.values) if isinstance(evidence, RepeatedEvidence) else 0
            reason = f"the evidence on {variable.name} gives it probability 0"
            stride = -(-value_count // MAX_VALUES_PER_DRAW)
            yield Constraint(factor.names, reason, partial(_compute_evidence_residuals, model, variable), stride)
    for name, array in model.layout.items():
        if array.is_table and name in model.complete_names:
            yield Constraint((name,), "each row of the table must sum to 1", partial(_compute_row_residuals, name))


def _compute_relation_residuals(model: FactorModel, factor: SpecFactor, points: Points) -> FloatArray:
    residuals, values = model.evaluate_factor(factor, points), points[factor.variable.name]
    is_continuous = model.layout[factor.variable.name].is_continuous
    magnitudes = np.abs(values.reshape(len(values), -1)[:, factor.element_indices])
    return np.where(np.abs(residuals) > (RELATIVE_TOLERANCE if is_continuous else 1e-12) * magnitudes, residuals, 0.0)


def _compute_support_residuals(model: FactorModel, factor: SpecFactor, points: Points) -> FloatArray:
    return (model.evaluate_factor(factor, points) < LOG_DENSITY_FLOOR).astype(float)


def _compute_evidence_residuals(model: FactorModel, variable: Variable, points: Points) -> FloatArray:
    with np.errstate(all="ignore"):
        return (compute_variable_logp(model.scenario, variable, points)[:, None] < LOG_DENSITY_FLOOR).astype(float)


def _compute_row_residuals(name: str, points: Points) -> FloatArray:
    residuals = points[name].sum(axis=-1).reshape(len(points[name]), -1) - 1
    return np.where(np.abs(residuals) > RELATIVE_TOLERANCE, residuals, 0.0)
