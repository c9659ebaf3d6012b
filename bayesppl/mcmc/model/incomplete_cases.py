"""The likelihood of the Dirichlet tables under cases with missing values, by symbolic variable elimination."""

from collections.abc import Mapping
from functools import reduce
from typing import NamedTuple

import numpy as np

from bayesppl.mcmc.libraries import pt
from bayesppl.mcmc.model.expressions import make_float_constant
from bayesppl.mcmc.names import make_table_key
from bayesppl.ordering.elimination import find_elimination_order
from bayesppl.spec.ir.data import Cases
from bayesppl.spec.ir.variables import DirichletCPD, NoisyOrCPD, TabularCPD, Variable
from bayesppl.spec.scenario import Scenario


class _CaseFactor(NamedTuple):
    """`values` has axes (case, *scope). Its case axis has length 1 if it is the same for all cases."""

    scope: tuple[int, ...]
    values: pt.TensorVariable

    def align_axes(self, scope: tuple[int, ...]) -> pt.TensorVariable:
        return self.values.dimshuffle(0, *(1 + self.scope.index(v) if v in self.scope else "x" for v in scope))


def build_cases_log_likelihood(
    scenario: Scenario, cases: Cases, values: Mapping[str, pt.TensorVariable]
) -> pt.TensorVariable:
    """Return `count * log P(observed values | tables)` for each case, with the missing values marginalized."""
    variables = _find_relevant_variables(scenario, cases)
    indices = {variable.name: index for index, variable in enumerate(variables)}
    factors = []
    for variable in variables:
        scope = tuple(indices[name] for name in (*variable.parents, variable.name))
        factors.append(_CaseFactor(scope, _build_table(variable, values)[None]))
        if variable.name in cases.columns:
            codes = cases.columns[variable.name][:, None]
            is_consistent = (codes < 0) | (codes == np.arange(len(variable.states)))
            factors.append(_CaseFactor(scope[-1:], make_float_constant(is_consistent)))
    sizes = [len(variable.states) for variable in variables]
    for eliminated in find_elimination_order([factor.scope for factor in factors], sizes).order:
        scope, product = reduce(_multiply_factors, [factor for factor in factors if eliminated in factor.scope])
        factors = [factor for factor in factors if eliminated not in factor.scope]
        message = product.sum(axis=1 + scope.index(eliminated))
        factors.append(_CaseFactor(tuple(v for v in scope if v != eliminated), message))
    return make_float_constant(cases.counts) * sum(pt.log(factor.values) for factor in factors)


def _find_relevant_variables(scenario: Scenario, cases: Cases) -> list[Variable]:
    """Return the variables that are observed in some case, and their ancestors."""
    names = {name for name, codes in cases.columns.items() if (codes >= 0).any()}
    for variable in reversed(list(scenario.variables.values())):
        if variable.name in names:
            names.update(variable.parents)
    return [variable for variable in scenario.variables.values() if variable.name in names]


def _build_table(variable: Variable, values: Mapping[str, pt.TensorVariable]) -> pt.TensorVariable:
    """Return P(state | parents), with axes (*parents, state)."""
    cpd = variable.cpd
    if isinstance(cpd, DirichletCPD):
        return values[make_table_key(variable.name)]
    if isinstance(cpd, NoisyOrCPD):
        inhibitions = [[float(1 - strength), 1] for strength in cpd.strengths]
        absent = reduce(np.multiply.outer, inhibitions, np.array(float(1 - cpd.leak)))
        return make_float_constant(np.stack([1 - absent, absent], axis=-1))
    assert isinstance(cpd, TabularCPD), "the variables in `cases` and their ancestors must have tables"
    return make_float_constant(cpd.values)


def _multiply_factors(left: _CaseFactor, right: _CaseFactor) -> _CaseFactor:
    scope = tuple(dict.fromkeys(left.scope + right.scope))
    return _CaseFactor(scope, left.align_axes(scope) * right.align_axes(scope))
