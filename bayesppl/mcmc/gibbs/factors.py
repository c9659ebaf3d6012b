"""Factors over integer-indexed discrete variables, and simplifications that preserve their normalized product."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

# Rows of NoisyOrFactor.log_values: at least one cause is active, or all causes are inhibited.
ACTIVE, INHIBITED = 0, 1

# The feasible state indices of each variable that has an infeasible state.
type FeasibleStates = Mapping[int, np.ndarray]


class LogFactor(NamedTuple):
    """A dense factor in log space.

    Attributes:
        scope: Variable indices.
        log_values: One axis per variable in `scope`.
        is_dynamic: Whether the factor depends on variables outside the sampler. If so, `log_values` holds indices
            into a vector of log values that is evaluated at every step.
    """

    scope: tuple[int, ...]
    log_values: np.ndarray
    is_dynamic: bool = False


class NoisyOrFactor(NamedTuple):
    """The factor `(1 - q) * exp(log_values[ACTIVE, effect]) + q * exp(log_values[INHIBITED, effect])`.

    `q`, the probability that all causes are inhibited, is the product of `exp(log_inhibitions[i][state of cause i])`.

    Attributes:
        causes: Variable indices.
        log_inhibitions: For each cause, non-positive values with axes (cause state,).
        effect: Variable index, or None if the effect is observed.
        log_values: Axes (ACTIVE or INHIBITED, effect state). The last axis has length 1 if `effect` is None.
    """

    causes: tuple[int, ...]
    log_inhibitions: tuple[np.ndarray, ...]
    effect: int | None
    log_values: np.ndarray

    @property
    def scope(self) -> tuple[int, ...]:
        return self.causes if self.effect is None else (*self.causes, self.effect)


class EmptySupportError(Exception):
    """Every joint state has probability zero. `args` holds the indices of the conflicting variables, if known."""


def decompose_noisy_or(noisy_or: NoisyOrFactor, first_auxiliary: int) -> list[LogFactor]:
    """Decompose a noisy-or sequentially into factors over at most three variables.

    The binary auxiliary variable `first_auxiliary + i` indicates whether any of the causes 0 to `i` is active.
    """
    factors = []
    for position, (cause, log_inhibition) in enumerate(zip(noisy_or.causes, noisy_or.log_inhibitions, strict=True)):
        log_values = np.zeros((len(log_inhibition), 2, 2))
        log_values[:, ACTIVE, INHIBITED] = -np.inf
        log_values[:, INHIBITED, INHIBITED] = log_inhibition
        with np.errstate(divide="ignore"):
            log_values[:, INHIBITED, ACTIVE] = np.log(-np.expm1(log_inhibition))
        auxiliary = first_auxiliary + position
        if position:
            factors.append(LogFactor((cause, auxiliary - 1, auxiliary), log_values))
        else:
            factors.append(LogFactor((cause, auxiliary), log_values[:, INHIBITED]))
    if noisy_or.effect is None:
        return [*factors, LogFactor((auxiliary,), noisy_or.log_values[:, 0])]
    return [*factors, LogFactor((noisy_or.effect, auxiliary), noisy_or.log_values.T)]


def factorize_inhibited_noisy_or(noisy_or: NoisyOrFactor) -> list[LogFactor] | None:
    """Return one unary factor per variable if the noisy-or requires all causes to be inhibited, else None."""
    if np.any(noisy_or.log_values[ACTIVE] > -np.inf):
        return None
    factors = [] if noisy_or.effect is None else [LogFactor((noisy_or.effect,), noisy_or.log_values[INHIBITED])]
    pairs = zip(noisy_or.causes, noisy_or.log_inhibitions, strict=True)
    return factors + [LogFactor((cause,), log_inhibition) for cause, log_inhibition in pairs]


def build_incidence_lists(scopes: Iterable[Sequence[int]], variable_count: int) -> list[list[int]]:
    """Return, for each variable, the indices of the scopes that contain it."""
    incidence: list[list[int]] = [[] for _ in range(variable_count)]
    for scope_index, scope in enumerate(scopes):
        for variable in scope:
            incidence[variable].append(scope_index)
    return incidence


def find_feasible_states(factors: Sequence[LogFactor], sizes: Sequence[int]) -> FeasibleStates:
    """Prune states by enforcing generalized arc consistency on the zeros of the static factors.

    Raises:
        EmptySupportError: If all states of a variable are pruned.
    """
    constraints = [
        (factor.scope, is_allowed)
        for factor in factors
        if not factor.is_dynamic and not (is_allowed := factor.log_values > -np.inf).all()
    ]
    incidence = build_incidence_lists((scope for scope, _ in constraints), len(sizes))
    feasible: dict[int, np.ndarray] = {}
    pending = set(range(len(constraints)))
    while pending:
        constraint_index = pending.pop()
        scope, is_allowed = constraints[constraint_index]
        is_allowed = _restrict_table(is_allowed, scope, feasible)
        if not is_allowed.any():
            raise EmptySupportError(*scope)
        for axis, variable in enumerate(scope):
            is_supported = is_allowed.any(axis=tuple(other for other in range(len(scope)) if other != axis))
            if not is_supported.all():
                feasible[variable] = feasible.get(variable, np.arange(sizes[variable]))[is_supported]
                pending.update(other for other in incidence[variable] if other != constraint_index)
    return feasible


def _restrict_table(table: np.ndarray, scope: tuple[int, ...], feasible: FeasibleStates) -> np.ndarray:
    for axis, variable in enumerate(scope):
        if variable in feasible:
            table = table.take(feasible[variable], axis=axis)
    return table


def restrict_factor(factor: LogFactor, feasible: FeasibleStates) -> LogFactor:
    """Restrict `factor` to the feasible states, and drop single-state variables from its scope."""
    log_values = _restrict_table(factor.log_values, factor.scope, feasible)
    if log_values is factor.log_values and 1 not in log_values.shape:
        return factor
    scope = tuple(variable for variable, size in zip(factor.scope, log_values.shape, strict=True) if size > 1)
    return LogFactor(scope, log_values.squeeze(), factor.is_dynamic)


def restrict_noisy_or(noisy_or: NoisyOrFactor, feasible: FeasibleStates) -> NoisyOrFactor:
    """Restrict `noisy_or` to the feasible states. Its scope is unchanged."""
    causes, log_inhibitions, effect, log_values = noisy_or
    pairs = zip(causes, log_inhibitions, strict=True)
    return noisy_or._replace(
        log_inhibitions=tuple(_restrict_table(table, (cause,), feasible) for cause, table in pairs),
        log_values=log_values[:, feasible[effect]] if effect is not None and effect in feasible else log_values,
    )


def find_barren_variables(factors: Sequence[LogFactor], variable_count: int) -> dict[int, int]:
    """Find the variables without evidence at or below them, which can be sampled ancestrally after all others.

    A variable is barren if it occurs in one remaining factor, and summing that factor over it gives a constant.

    Returns:
        The factor index of each barren variable, in reverse sampling order.
    """
    scopes = (factor.scope for factor in factors)
    incidence = [set(indices) for indices in build_incidence_lists(scopes, variable_count)]
    pending = [variable for variable in range(variable_count) if len(incidence[variable]) == 1]
    barren = {}
    while pending:
        variable = pending.pop()
        if len(incidence[variable]) != 1:
            continue
        (factor_index,) = incidence[variable]
        scope, log_values, is_dynamic = factors[factor_index]
        if is_dynamic:
            continue
        totals = np.exp(log_values - log_values.max()).sum(axis=scope.index(variable))
        if totals.min() >= totals.max() * (1 - 1e-12):
            barren[variable] = factor_index
            for other in scope:
                incidence[other].remove(factor_index)
            pending += scope
    return barren


def merge_factors(factors: Iterable[LogFactor]) -> list[LogFactor]:
    """Multiply static factors with identical scopes, and drop factors with an empty scope."""
    static: dict[tuple[int, ...], np.ndarray] = {}
    dynamic = []
    for factor in factors:
        scope, log_values, is_dynamic = factor
        if scope and is_dynamic:
            dynamic.append(factor)
        elif scope:
            static[scope] = static[scope] + log_values if scope in static else log_values
    return [LogFactor(scope, log_values) for scope, log_values in static.items()] + dynamic
