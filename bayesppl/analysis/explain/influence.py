"""Leave-one-out evidence influence and parameter sensitivity for discrete networks, in a constant number of queries."""

import heapq
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from bayesppl.analysis.explain.evidence_subsets import EvidenceItem, SubsetSolver
from bayesppl.analysis.explain.records import Sensitivity
from bayesppl.errors import NoExactAnswerError
from bayesppl.spec.ir.evidence import Evidence, LikelihoodEvidence, PointEvidence, RepeatedEvidence, SetEvidence
from bayesppl.spec.ir.variables import NoisyOrCPD, TabularCPD, Variable
from bayesppl.spec.quantities import get_table_axes
from bayesppl.spec.scenario import Scenario

MAX_CELLS = 5
RELATIVE_TOLERANCE = 1e-9
MIN_WEIGHT = Fraction(1, 10**40)


def rank_by_influence(solver: SubsetSolver, name: str, state: str) -> Sequence[EvidenceItem]:
    """Sort the evidence items by how much their removal changes P(`name`=`state`), using two queries.

    An item multiplies the joint by a weight w(v) on its variable, so the posterior mean of 1/w(v) is P(other
    items) / P(all items). That ratio, with and without conditioning on `name`=`state`, gives the leave-one-out
    posterior. Zero weights are raised to MIN_WEIGHT so that they can be divided out.
    """
    scenario = solver.scenario
    soft_evidence = {
        key: _convert_to_likelihood(scenario.variables[key], evidence) for key, evidence in scenario.evidence.items()
    }
    fixed = PointEvidence(scenario.variables[name].states.index(state))
    others = [key for key in soft_evidence if key != name]
    try:
        ratios = _compute_leave_one_out_ratios(solver, soft_evidence, others)
        conditional_ratios = _compute_leave_one_out_ratios(solver, {**soft_evidence, name: fixed}, others)
    except NoExactAnswerError:
        return ()
    probability = float(solver.posterior[name][state])
    change = dict(zip(others, probability * np.abs(conditional_ratios / ratios - 1), strict=True))
    return sorted(solver.items, key=lambda item: -change.get(item.names[0], np.inf))


def find_sensitive_cells(posterior: Any, name: str, state: str) -> tuple[Sensitivity, ...]:
    """Return the cells, at most one per row, whose log odds have the largest effect on P(`name`=`state`).

    Ranking by slope would always favor cells near 0, whose absolute uncertainty is small.
    """
    variables = posterior.scenario.variables
    probability = float(posterior[name][state])
    repeats = sum(
        sum(evidence.counts)
        for evidence in posterior.scenario.evidence.values()
        if isinstance(evidence, RepeatedEvidence)
    )
    # A slope is a difference of two terms, whose rounding errors grow with the repeats.
    min_effect = probability * max(RELATIVE_TOLERANCE * (1 - probability), 1e-13, 1e-16 * repeats**2)
    slopes = posterior.sensitivity(name, state) if 0 < probability < 1 else {}
    tied = _find_constrained_tables(posterior.scenario)
    candidates = (
        cell
        for key in slopes
        if key not in tied
        for cell in _iter_sensitivities(variables[key], np.asarray(slopes[key], float), min_effect)
    )
    return tuple(heapq.nlargest(MAX_CELLS, candidates, key=lambda cell: float(f"{abs(cell.effect):.9g}")))


def _find_constrained_tables(scenario: Scenario) -> set[str]:
    """Return the tables tied by a `marginal` constraint, whose effect the slopes omit."""
    solved = [
        name for name, declaration in scenario.network.source.declarations.items() if "marginal" in declaration.fields
    ]
    return {tied_name for name in solved for tied_name in (name, *scenario.variables[name].parents)}


def _convert_to_likelihood(variable: Variable, evidence: Evidence) -> Evidence:
    states = range(len(variable.states))
    if isinstance(evidence, LikelihoodEvidence):
        largest = max(evidence.weights)
        return LikelihoodEvidence(tuple(max(weight / largest, MIN_WEIGHT) for weight in evidence.weights))
    if isinstance(evidence, PointEvidence | SetEvidence):
        allowed = evidence.values if isinstance(evidence, SetEvidence) else (evidence.value,)
        return LikelihoodEvidence(tuple(Fraction(1) if k in allowed else MIN_WEIGHT for k in states))
    return evidence


def _compute_leave_one_out_ratios(solver: SubsetSolver, evidence: dict[str, Evidence], names: list[str]) -> np.ndarray:
    """Return P(all items but one) / P(all items) for the item on each of `names`."""
    variables = solver.scenario.variables
    posterior = solver.solve_scenario(solver.scenario.replace_records(evidence=evidence).asking(names))
    groups = [
        (key, *variables[key].parents) if _depends_on_parents(variables[key], evidence[key]) else (key,)
        for key in names
    ]
    return np.array([
        (np.asarray(table, float) / _compute_weights(variables[key], evidence[key])).sum()
        for key, table in zip(names, posterior.joint_tables(groups), strict=True)
    ])  # fmt: skip


def _depends_on_parents(variable: Variable, evidence: Evidence) -> bool:
    return isinstance(evidence, RepeatedEvidence) and isinstance(variable.cpd, TabularCPD)


def _compute_weights(variable: Variable, evidence: Evidence) -> np.ndarray:
    """Return the likelihood weights of `evidence`.

    Repeats weight the parents' states; zero rows only affect the ranking.
    """
    if isinstance(evidence, LikelihoodEvidence):
        return np.array(evidence.weights, float)
    if not (isinstance(evidence, RepeatedEvidence) and isinstance(variable.cpd, TabularCPD)):
        return np.ones(1)
    cells = variable.cpd.values[..., np.array(evidence.values, int)]
    log_weights = np.log(np.maximum(cells, float(MIN_WEIGHT))) @ np.array(evidence.counts, float)
    return np.exp(np.maximum(log_weights - log_weights.max(), -600))


def _iter_sensitivities(variable: Variable, slopes: np.ndarray, min_effect: float) -> Iterator[Sensitivity]:
    cpd = variable.cpd
    if isinstance(cpd, NoisyOrCPD):
        keys = [*(f"causes.{cause.name}" for cause in cpd.given), "leak"]
        for key, value, slope in zip(keys, map(float, (*cpd.strengths, cpd.leak)), slopes.tolist(), strict=True):
            if abs(slope * value * (1 - value)) > min_effect:
                yield Sensitivity(f"{variable.name}.noisy_or.{key}", value, slope)
    elif isinstance(cpd, TabularCPD):
        # Derivative by each cell's log odds, with the other cells of its row scaled proportionally.
        effects = cpd.values * (slopes - (cpd.values * slopes).sum(axis=-1, keepdims=True))
        sizes = np.where(cpd.values < 1, np.abs(effects), 0).reshape(-1, len(variable.states))
        largest = sizes.max(axis=1)
        for row in np.argsort(-largest, kind="stable")[:MAX_CELLS]:
            if largest[row] > min_effect:
                # In a row of two, both effects are equal up to rounding: take the first.
                column = (sizes[row] >= largest[row] * (1 - RELATIVE_TOLERANCE)).argmax()
                cell = (*np.unravel_index(row, cpd.values.shape[:-1]), column)
                states = [axis[index] for axis, index in zip(get_table_axes(variable), cell, strict=True)]
                value = float(cpd.values[cell])
                slope = float(effects[cell]) / (value * (1 - value))
                yield Sensitivity(".".join([variable.name, "p", *states]), value, slope)
