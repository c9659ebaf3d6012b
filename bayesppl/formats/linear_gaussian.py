"""Conversion between IR records and the linear Gaussian CPDs of Hugin and pgmpy."""

import math
from collections.abc import Container
from typing import NamedTuple

from bayesppl.errors import BayespplError
from bayesppl.spec.ir.expressions import Constant, Expression, NumericValue, Operation, Reference
from bayesppl.spec.ir.variables import DeterministicCPD, Distribution, ParametricCPD, Variable
from bayesppl.spec.parser.constant_folding import fold_constant
from bayesppl.spec.parser.numbers import parse_number

# The coefficient of each continuous parent by name, and the intercept under the key INTERCEPT.
type AffineForm = dict[str, float]

INTERCEPT = ""


class LinearGaussian(NamedTuple):
    """A Normal distribution with an affine mean and a constant variance. A variance of 0 makes it deterministic."""

    mean: AffineForm
    variance: float


class _NonlinearError(Exception):
    """The expression is not affine in the continuous parents."""


def build_constant(value: float) -> Constant:
    """Return the constant with the shortest decimal representation of `value`."""
    number = parse_number(value)
    if number is None:
        raise BayespplError(f"the parameter value {value} is out of range; use a finite number below 1e300")
    return Constant(number)


def build_affine_expression(form: AffineForm) -> Expression:
    """Build an expression such as `3 - 0.5 * D`, omitting unit coefficients and a redundant zero intercept."""
    expression: Expression = build_constant(form.get(INTERCEPT, 0.0))
    for name, coefficient in form.items():
        if name == INTERCEPT:
            continue
        term: Expression = NumericValue(Reference(name))
        if abs(coefficient) != 1:
            term = Operation("*", (build_constant(abs(coefficient)), term))
        if coefficient < 0:
            expression = Operation("-", (expression, term))
        else:
            is_zero = isinstance(expression, Constant) and expression.value == 0
            expression = term if is_zero else Operation("+", (expression, term))
    return expression


def build_normal(mean: AffineForm, sigma: Expression) -> Distribution:
    """Build a Normal distribution with an affine mean."""
    return Distribution("Normal", {"mu": build_affine_expression(mean), "sigma": sigma})


def extract_linear_gaussians(variable: Variable) -> list[LinearGaussian] | None:
    """Return one distribution per configuration of the discrete parents, or None if the CPD is not linear Gaussian."""
    cpd = variable.cpd
    try:
        if isinstance(cpd, DeterministicCPD) and not variable.states:
            gaussians = [LinearGaussian(_extract_affine_form(cpd.expression), 0.0)]
        elif isinstance(cpd, ParametricCPD) and all(row.family == "Normal" for row in cpd.rows):
            gaussians = [
                LinearGaussian(_extract_affine_form(row.parameters["mu"]), _compute_variance(row)) for row in cpd.rows
            ]
        else:
            return None
    except _NonlinearError, ArithmeticError, BayespplError:
        return None
    return gaussians if all(math.isfinite(sum(mean.values()) + variance) for mean, variance in gaussians) else None


def extract_utility_weights(variable: Variable, utilities: Container[str]) -> AffineForm:
    """Return the weight of each parent if `variable` is a utility and a weighted sum of `utilities`, else nothing."""
    if not (variable.parents and all(name in utilities for name in (variable.name, *variable.parents))):
        return {}
    gaussians = extract_linear_gaussians(variable)
    if gaussians is None or gaussians[0].mean.get(INTERCEPT):
        return {}
    return {parent: gaussians[0].mean[parent] for parent in variable.parents}


def _compute_variance(normal: Distribution) -> float:
    if "tau" in normal.parameters:
        return 1 / _evaluate_constant(normal.parameters["tau"])
    # Rounding to 15 significant digits recovers a variance such as 0.03 from sqrt(0.03) ** 2.
    return float(f"{_evaluate_constant(normal.parameters['sigma']) ** 2:.15g}")


def _evaluate_constant(expression: Expression) -> float:
    folded_expression = fold_constant(expression)
    if not isinstance(folded_expression, Constant):
        raise _NonlinearError
    return float(folded_expression.value)


def _extract_affine_form(expression: Expression) -> AffineForm:
    match expression:
        case NumericValue(reference):
            return {reference.name: 1.0}
        case Operation("+" | "-" as operator, (left, right)):
            form, sign = _extract_affine_form(left), 1 if operator == "+" else -1
            for name, coefficient in _extract_affine_form(right).items():
                form[name] = form.get(name, 0.0) + sign * coefficient
            return form
        case Operation("neg", (operand,)):
            return _scale_form(_extract_affine_form(operand), -1)
        case Operation("*", (left, right)):
            left_form = _extract_affine_form(left)
            if left_form.keys() == {INTERCEPT}:
                return _scale_form(_extract_affine_form(right), left_form[INTERCEPT])
            return _scale_form(left_form, _evaluate_constant(right))
        case Operation("/", (left, right)):
            return _scale_form(_extract_affine_form(left), 1 / _evaluate_constant(right))
    return {INTERCEPT: _evaluate_constant(expression)}


def _scale_form(form: AffineForm, factor: float) -> AffineForm:
    return {name: coefficient * factor for name, coefficient in form.items()}
