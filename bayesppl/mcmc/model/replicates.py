"""The likelihood of aggregated rows beyond their first replicate, with each row's latent variables summed out."""

import math
from functools import reduce
from itertools import product

import numpy as np

from bayesppl.errors import BayespplError
from bayesppl.mcmc.libraries import pm, pt
from bayesppl.mcmc.model.compiled_model import CompiledModel
from bayesppl.mcmc.model.cpds import build_deterministic_value, get_value_dtype, is_deterministic
from bayesppl.mcmc.model.distributions import build_distribution_factory
from bayesppl.mcmc.model.expressions import ExpressionCompiler, make_float_constant
from bayesppl.mcmc.names import AUXILIARY_SEPARATOR
from bayesppl.spec.ir.evidence import IntervalEvidence
from bayesppl.spec.ir.plates import ROW_PLATE
from bayesppl.spec.ir.variables import Variable
from bayesppl.spec.row_counts import list_latent_row_variables
from bayesppl.spec.scenario import Scenario


def add_replicate_likelihood(compiled: CompiledModel, scenario: Scenario, counts: np.ndarray) -> None:
    """Add a Potential with the marginal log-likelihood of each row, times its count minus 1."""
    rows = np.flatnonzero(counts > 1)
    latents = list_latent_row_variables(scenario.variables, scenario.observations, rows)
    latents = [variable for variable in latents if variable.name not in scenario.interventions]
    domains = {variable.name: variable.support or range(len(variable.states)) for variable in latents}
    log_joints = [
        _build_log_joint(compiled, scenario, rows, dict(zip(domains, states, strict=True)))
        for states in product(*domains.values())
    ]
    # In a row where a latent variable is observed, each of its states gives the same term.
    log_padding = sum(
        math.log(len(domain)) * ~np.isnan(scenario.observations[name].values[rows]) for name, domain in domains.items()
    )
    log_likelihood = pt.logsumexp(pt.stack(log_joints), axis=0) - log_padding if latents else log_joints[0]
    pm.Potential(f"{AUXILIARY_SEPARATOR}replicates", make_float_constant(counts[rows] - 1) * log_likelihood)


def _build_log_joint(
    compiled: CompiledModel, scenario: Scenario, rows: np.ndarray, states: dict[str, int]
) -> pt.TensorVariable:
    """Return the log probability of the evidence in `rows` and of the latent `states`, with axes (row,)."""
    values, terms = dict(compiled.values), [make_float_constant(np.zeros(len(rows)))]
    for name, variable in scenario.variables.items():
        if variable.plate != ROW_PLATE or name in scenario.interventions:
            continue
        compiler = ExpressionCompiler(scenario, compiled.values, variable.plates, np.arange(variable.size), {})
        overrides = {("variable", key): value for key, value in values.items() if value is not compiled.values[key]}
        if is_deterministic(variable):
            values[name] = build_deterministic_value(variable, _select_rows(compiler, overrides, rows, slice(None)))
            continue
        observations = scenario.observations[name]
        known = np.nan_to_num(observations.values[rows], nan=states.get(name, np.nan))
        numbers = np.nan_to_num(known).astype(get_value_dtype(variable))
        values[name] = pt.constant(numbers)
        if len(positions := np.flatnonzero(~np.isnan(known))):
            factory = build_distribution_factory(variable, _select_rows(compiler, overrides, rows, positions))
            terms.append(
                _scatter_term(factory.build_log_density(pt.constant(numbers[positions])), positions, len(rows))
            )
        intervals = [observations.partial.get(row) for row in rows.tolist()] if observations.partial else []
        bounds = np.array(
            [(item.low, item.high) if isinstance(item, IntervalEvidence) else (np.nan,) * 2 for item in intervals]
        ).reshape(-1, 2)
        for has_low, has_high in ((True, False), (False, True), (True, True)):
            if len(positions := np.flatnonzero((np.isfinite(bounds) == (has_low, has_high)).all(axis=1))):
                selected = _select_rows(compiler, overrides, rows, positions)
                terms.append(
                    _scatter_term(_build_log_mass(variable, selected, *bounds[positions].T), positions, len(rows))
                )
    return reduce(pt.add, terms)


def _select_rows(
    compiler: ExpressionCompiler,
    overrides: dict[tuple[str, str], pt.TensorVariable],
    rows: np.ndarray,
    positions: np.ndarray | slice,
) -> ExpressionCompiler:
    selected = {key: value[positions] for key, value in overrides.items()}
    return ExpressionCompiler(compiler.scenario, compiler.values, compiler.plates, rows[positions], selected)


def _scatter_term(term: pt.TensorVariable, positions: np.ndarray, size: int) -> pt.TensorVariable:
    """Return a vector of `size` with `term` at `positions`, and zeros elsewhere."""
    sources = np.full(size, len(positions))
    sources[positions] = np.arange(len(positions))
    return term if len(positions) == size else pt.concatenate([term, make_float_constant([0.0])])[sources]


def _build_log_mass(
    variable: Variable, compiler: ExpressionCompiler, low: np.ndarray, high: np.ndarray
) -> pt.TensorVariable:
    """Return the log probability of each interval. Each of `low` and `high` is finite everywhere or nowhere."""
    distribution = build_distribution_factory(variable, compiler).create_unnamed_variable()
    lower, upper = (
        pt.constant(bound.astype(get_value_dtype(variable))) if np.isfinite(bound).all() else None
        for bound in (low - variable.is_integer, high)
    )
    try:
        if lower is None:
            return pm.logcdf(distribution, upper, warn_rvs=False)
        log_tail = pm.logccdf(distribution, lower, warn_rvs=False)
        return (
            log_tail if upper is None else pm.math.logdiffexp(log_tail, pm.logccdf(distribution, upper, warn_rvs=False))
        )
    except NotImplementedError:
        raise BayespplError(
            f"{variable.name}: PyMC has no CDF for its distribution, which censored cells need under `row_counts`; "
            "write the censored rows out, each with a count of 1"
        ) from None
