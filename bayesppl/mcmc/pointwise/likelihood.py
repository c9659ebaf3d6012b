"""The log likelihood of each observation in each draw, with the observation's own discrete variables summed out."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import product

import numpy as np

from bayesppl.errors import BayespplError
from bayesppl.mcmc.libraries import pt
from bayesppl.mcmc.model.cpds import build_deterministic_value, get_value_dtype, is_deterministic
from bayesppl.mcmc.model.distributions import build_distribution_factory
from bayesppl.mcmc.model.evidence import (
    compute_state_weights,
    convert_to_intervals,
    get_partial_evidence,
    get_point_values,
)
from bayesppl.mcmc.model.expressions import ExpressionCompiler, make_float_constant
from bayesppl.mcmc.pointwise.context import GroupContext
from bayesppl.mcmc.pointwise.groups import ObservationGroup
from bayesppl.mcmc.tracing.batch import DrawBatch
from bayesppl.spec.ir.evidence import RepeatedEvidence
from bayesppl.spec.ir.plates import ROW_PLATE
from bayesppl.spec.ir.variables import Variable

# Maps a batch of draws to one summand of the log likelihood, with axes (draw, element).
type Term = Callable[[DrawBatch], np.ndarray]

MAX_SUMMED_STATES = 20_000
MAX_SUMMED_VALUES = 20_000_000_000
# An unbounded count is summed over the range of its draws, extended on both sides by its width and this margin.
COUNT_MARGIN = 10


def compute_log_likelihood(group: ObservationGroup, draws: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the log likelihood of `group`, with axes (chain * draw, element or repeat).

    Raises:
        BayespplError: If the latent variables have too many joint states.
    """
    context, scenario, first = GroupContext(group, draws), group.scenario, group.members[0]
    if isinstance(evidence := scenario.evidence.get(first.name), RepeatedEvidence):
        factory, values = context.build_factory(first), np.array(evidence.values, dtype=get_value_dtype(first))
        logp = factory.build_log_density(pt.constant(values))
        logps = np.concatenate([batch.evaluate_log_density(logp) for batch in context.iter_batches(len(values))])
        return np.repeat(logps, evidence.counts, axis=1)
    terms = [term for member in group.members for term in _build_terms(context, member)]
    supports = [_get_summed_support(context, scenario.variables[name]) for name in group.summed_names]
    state_count, element_count = math.prod(map(len, supports)), math.prod(context.compiler.shape)
    if state_count > MAX_SUMMED_STATES or state_count * element_count * context.draw_count > MAX_SUMMED_VALUES:
        raise BayespplError(
            f"{group.name}: its log likelihood is a sum over {state_count:,} states of {', '.join(group.summed_names)} "
            "for each row and draw, which is too many; use fewer draws, or omit log_likelihood"
        )
    parts = []
    for batch in context.iter_batches(element_count):
        total = np.full((batch.draw_count, element_count), -np.inf)
        for states in product(*supports):
            shape = (batch.draw_count, *context.compiler.shape)
            conditioned = batch.replace_values(
                {
                    context.overrides["variable", name]: np.broadcast_to(state, shape)
                    for name, state in zip(group.summed_names, states, strict=True)
                }
            )
            log_joint = sum(term(conditioned) for term in terms)
            total = np.logaddexp(total, np.where(np.isnan(log_joint), -np.inf, log_joint))
        parts.append(total)
    counts = scenario.data.row_counts if scenario.data and first.plate == ROW_PLATE else None
    return np.concatenate(parts) * (1 if counts is None else counts[group.element_indices])


def _get_summed_support(context: GroupContext, variable: Variable) -> range:
    if variable.states or variable.support:
        return variable.support or range(len(variable.states))
    values = context.arrays[variable.name][:, context.get_flat_indices(variable)]
    low, high = int(values.min()), int(values.max())
    margin = high - low + COUNT_MARGIN
    return range(max(low - margin, 0) if low >= 0 else low - margin, high + margin + 1)


def _build_terms(context: GroupContext, member: Variable) -> list[Term]:
    """Return the summands of `member`, and register its value if it varies with the summed states."""
    compiler, scenario = context.compiler, context.group.scenario
    indices = context.get_flat_indices(member)
    points = get_point_values(scenario, member).ravel()[indices]
    if member.event_plate:
        return [_build_density_term(context.build_factory(member).build_log_density(points))]
    if is_deterministic(member):
        value = context.overrides["variable", member.name] = build_deterministic_value(member, compiler)
        return [_build_weight_term(context, member, value, np.atleast_1d(points))]
    if member.name in context.group.summed_names:
        value = context.overrides["variable", member.name] = pt.tensor(dtype="int64", shape=compiler.shape)
        logp = context.build_factory(member).build_log_density(value)
        return [_build_density_term(logp), _build_weight_term(context, member, value, np.atleast_1d(points))]
    terms = []
    if len(positions := np.flatnonzero(~np.isnan(points))):
        values = pt.constant(np.asarray(points[positions] if points.ndim else points, get_value_dtype(member)))
        factory = build_distribution_factory(member, _select_positions(compiler, positions))
        terms.append(_scatter_term(_build_density_term(factory.build_log_density(values)), positions, points.size))
    partial = get_partial_evidence(scenario, member)
    if partial and member.states:
        value = compiler.values[member.name]
        no_points = np.full(points.size, np.nan)
        terms.append(_build_weight_term(context, member, value[indices] if value.ndim else value, no_points))
    elif partial:
        unions = [convert_to_intervals(evidence) for _, evidence in sorted(partial.items())]
        positions = np.searchsorted(np.atleast_1d(indices), sorted(partial))
        term = _build_interval_term(member, _select_positions(compiler, positions), unions)
        terms.append(_scatter_term(term, positions, points.size))
    return terms


def _select_positions(compiler: ExpressionCompiler, positions: np.ndarray) -> ExpressionCompiler:
    if compiler.element_indices is None:
        return compiler
    overrides = {key: value[positions] for key, value in compiler.overrides.items()}
    return replace(compiler, element_indices=compiler.element_indices[positions], overrides=overrides)


def _scatter_term(term: Term, positions: np.ndarray, element_count: int) -> Term:
    def evaluate_term(batch: DrawBatch) -> np.ndarray:
        values = np.zeros((batch.draw_count, element_count))
        values[:, positions] = term(batch)
        return values

    return evaluate_term


def _build_density_term(logp: pt.TensorVariable) -> Term:
    return lambda batch: batch.evaluate_log_density(logp)


def _build_weight_term(context: GroupContext, member: Variable, value: pt.TensorVariable, points: np.ndarray) -> Term:
    """Return the log weight that the evidence on `member` gives to `value`."""
    partial = get_partial_evidence(context.group.scenario, member)
    positions = np.searchsorted(np.atleast_1d(context.get_flat_indices(member)), list(partial))

    def evaluate_term(batch: DrawBatch) -> np.ndarray:
        values = batch[value].reshape(batch.draw_count, -1)
        weights = (np.isnan(points) | np.isclose(values, points, rtol=1e-12, atol=0)).astype(np.float64)
        for position, evidence in zip(positions, partial.values(), strict=True):
            column = values[:, position]
            if member.states:
                weights[:, position] = compute_state_weights(evidence, len(member.states))[column]
            else:
                is_inside = [(low <= column) & (column <= high) for low, high in convert_to_intervals(evidence)]
                weights[:, position] = np.any(is_inside, axis=0)
        return np.log(weights)

    return evaluate_term


def _build_interval_term(
    member: Variable, compiler: ExpressionCompiler, unions: list[list[tuple[float, float]]]
) -> Term:
    """Return the log probability that each element lies in its union of disjoint closed intervals."""
    factory = build_distribution_factory(member, compiler, allows_native=False)
    assert factory.switch is not None
    terms = []
    for rank in range(max(map(len, unions))):
        is_present = np.array([rank < len(intervals) for intervals in unions])
        bounds = np.array([intervals[min(rank, len(intervals) - 1)] for intervals in unions]).T
        is_finite = np.isfinite(bounds)
        low, high = map(make_float_constant, np.where(is_finite, bounds, 1).reshape(2, *compiler.shape))
        for has_low, has_high in np.unique(is_finite, axis=1).T:
            graph = factory.switch.build_log_mass((low if has_low else None, high if has_high else None), *factory.args)
            terms.append((is_present & (is_finite[0] == has_low) & (is_finite[1] == has_high), graph))

    def evaluate_term(batch: DrawBatch) -> np.ndarray:
        log_masses = [np.where(mask, batch[graph].reshape(batch.draw_count, -1), -np.inf) for mask, graph in terms]
        return np.logaddexp.reduce(log_masses)

    return evaluate_term
