"""Recognition of the factors that are linear Gaussian in some of their inputs."""

from collections.abc import Sequence

import numpy as np

from bayesppl.exact.hybrid.distributions.families import get_family
from bayesppl.exact.hybrid.distributions.families.real import TransformedNormal
from bayesppl.exact.hybrid.model import patterns
from bayesppl.exact.hybrid.model.affine import is_affine
from bayesppl.exact.hybrid.model.evaluator import FactorEvaluator
from bayesppl.exact.hybrid.model.nodes import Factor, FactorKind
from bayesppl.spec.ir.expressions import (
    Expression,
    Reference,
)
from bayesppl.spec.ir.variables import DeterministicCPD, Distribution, ParametricCPD

MEAN = TransformedNormal.mean_parameter


def get_normal_family(row: Distribution) -> type[TransformedNormal] | None:
    family = get_family(row.family)
    return family if issubclass(family, TransformedNormal) else None


def get_affine_candidate(factor: Factor, cpd: DeterministicCPD) -> Expression | None:
    """Return the expression that must be affine: the value itself, or for a comparison the difference of its sides."""
    return patterns.extract_comparison(cpd.expression) if factor.node.is_categorical else cpd.expression


def is_linear_gaussian(factor: Factor, inputs: Sequence[Reference]) -> bool:
    cpd = factor.lowered_cpd.cpd
    if factor.kind not in (FactorKind.DENSITY, FactorKind.PREDICTION) or factor.bounds is not None:
        return False
    if isinstance(cpd, DeterministicCPD):
        expression = get_affine_candidate(factor, cpd)
        return factor.kind is FactorKind.PREDICTION and expression is not None and is_affine(expression, inputs)
    if not isinstance(cpd, ParametricCPD):
        return False
    return not any(patterns.depends_on(selector, inputs) for selector in factor.lowered_cpd.selectors) and all(
        not patterns.depends_on(parameter, inputs)
        or (key == MEAN and get_normal_family(row) is not None and is_affine(parameter, inputs))
        for row in cpd.rows
        for key, parameter in row.parameters.items()
    )


def evaluate_noise_scale(evaluator: FactorEvaluator, row: Distribution) -> np.ndarray:
    parameters = {key: evaluator.evaluate_expression(value) for key, value in row.parameters.items() if key != MEAN}
    return TransformedNormal.compute_normal_scale(parameters)


def get_only_row(factor: Factor) -> Distribution:
    assert isinstance(factor.lowered_cpd.cpd, ParametricCPD)
    return factor.lowered_cpd.cpd.rows[0]
