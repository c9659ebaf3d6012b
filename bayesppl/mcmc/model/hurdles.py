"""Latent continuous hurdle variables. NUTS cannot reach their zero, so it becomes a discrete choice."""

from dataclasses import replace

import numpy as np

from bayesppl.mcmc.libraries import pm, pt
from bayesppl.mcmc.model.compiled_model import CompiledModel, VariableSource
from bayesppl.mcmc.model.distributions import DistributionFactory, build_distribution_factory
from bayesppl.mcmc.model.expressions import ExpressionCompiler, make_float_constant
from bayesppl.mcmc.names import make_auxiliary_name
from bayesppl.spec.ir.variables import Distribution, ParametricCPD, Variable
from bayesppl.spec.point_masses import build_row_indicator


def _is_hurdle(row: Distribution) -> bool:
    return row.point_mass is not None and "psi" in row.parameters


def has_continuous_hurdle(variable: Variable) -> bool:
    """Return whether a row of `variable`, which must not be a sequence, mixes a mass at zero with a density."""
    return variable.initial_cpd is None and any(map(_is_hurdle, variable.distributions))


def _remove_hurdle(row: Distribution) -> Distribution:
    parameters = {name: argument for name, argument in row.parameters.items() if name != "psi"}
    return Distribution(row.family.replace("Hurdle", ""), parameters) if _is_hurdle(row) else row


def split_hurdle(
    compiled: CompiledModel, variable: Variable, compiler: ExpressionCompiler, indices: np.ndarray | None
) -> DistributionFactory:
    """Add the indicator that the elements `indices` are zero, and return their distribution given that indicator."""
    cpd = variable.cpd
    assert isinstance(cpd, ParametricCPD)
    has_point_mass = compiler.compile_expression(
        build_row_indicator(cpd.given, [row.point_mass == 0 for row in cpd.rows])
    )
    log_mass = build_distribution_factory(variable, compiler).build_log_density(
        make_float_constant(np.zeros(compiler.shape))
    )
    probability = pt.switch(has_point_mass > 0, pt.exp(log_mass), 0.0)
    is_zero = pm.Bernoulli(make_auxiliary_name(variable.name, "is_zero"), p=probability, shape=compiler.shape)
    compiled.sources[is_zero] = VariableSource(variable.name, indices, is_zero_indicator=True)
    compiled.supports[is_zero] = range(2)
    positive = replace(variable, cpd=replace(cpd, rows=tuple(map(_remove_hurdle, cpd.rows))))
    return build_distribution_factory(positive, compiler, is_zero)
