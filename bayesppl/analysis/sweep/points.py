"""The marginals at one value of the swept parameter, solved directly or interpolated."""

import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from bayesppl.analysis.marginals import has_states, list_scalar_keys
from bayesppl.api.solve import solve
from bayesppl.errors import BayespplError, ImpossibleEvidenceError, NoExactAnswerError, format_name_list
from bayesppl.spec.ir.evidence import RepeatedEvidence, TargetEvidence
from bayesppl.spec.scenario import Scenario

TIE_TOLERANCE = 1e-12
# The golden section is far from every simple fraction, where a curve could meet its chord by symmetry.
PROBE_FRACTION = (3 - math.sqrt(5)) / 2
INTERVAL_QUANTILES = {"2.5%": 0.025, "97.5%": 0.975}

Columns = Mapping[str, tuple[str, ...]]


class SweepPoint(NamedTuple):
    """`values` concatenates the entries of all marginals in `columns`; `error` is set if there is no answer."""

    columns: Columns
    numeric: frozenset[str]
    values: np.ndarray
    log_evidence: float
    error: BayespplError | None = None

    def align_values(self, columns: Columns) -> np.ndarray:
        """Return `values` in the order of `columns`. A state that does not exist at this point has probability 0."""
        if self.error:
            return np.full(sum(map(len, columns.values())), np.nan)
        if self.columns == columns:
            return self.values
        starts = dict(zip(self.columns, accumulate(map(len, self.columns.values()), initial=0), strict=False))
        values_by_state = {
            name: dict(zip(self.columns[name], self.values[starts[name] :], strict=False)) for name in columns
        }
        return np.array([values_by_state[name].get(cell, 0.0) for name, cells in columns.items() for cell in cells])


def merge_columns(path: str, solved: Sequence[SweepPoint]) -> Columns:
    """Return the union of the points' states; those of a derived quantity can depend on the parameter."""
    columns = dict(solved[0].columns)
    for point in solved:
        if changed := point.numeric ^ solved[0].numeric:
            raise BayespplError(
                f"{path}: {format_name_list(sorted(changed))} has states at some values, and too many to list at "
                "others; sweep a narrower range, or ask for something else"
            )
        if point.columns != solved[0].columns:
            for name, states in point.columns.items():
                if not set(states) <= set(columns[name]):
                    columns[name] = tuple(sorted({*columns[name], *states}, key=Fraction))
    return columns


def set_parameter(scenario: Scenario, path: str, value: float) -> Scenario:
    try:
        return scenario.set(path, int(value) if value.is_integer() else value)
    except BayespplError as error:
        raise BayespplError(f"at {path}={value:.15g}: {error}") from None


def solve_point(scenario: Scenario, path: str, value: float) -> SweepPoint:
    changed = set_parameter(scenario, path, value)
    try:
        posterior = solve(changed)
        marginals = {key: posterior[key] for name in posterior for key in list_scalar_keys(changed, name)}
        cells = {
            key: marginal if has_states(marginal) else _summarize_marginal(marginal)
            for key, marginal in marginals.items()
        }
    except (ImpossibleEvidenceError, NoExactAnswerError) as error:
        log_evidence = -math.inf if isinstance(error, ImpossibleEvidenceError) else math.nan
        return SweepPoint({}, frozenset(), np.empty(0), log_evidence, error)
    return SweepPoint(
        {key: tuple(marginal) for key, marginal in cells.items()},
        frozenset(key for key, marginal in marginals.items() if not has_states(marginal)),
        np.array([number for marginal in cells.values() for number in marginal.values()], float),
        math.nan if changed.improper_names else posterior.log_evidence,
    )


def _summarize_marginal(marginal: Any) -> dict[str, float | None]:
    return {"mean": marginal.mean, "sd": marginal.sd} | {
        key: marginal.quantile(q) for key, q in INTERVAL_QUANTILES.items()
    }


def build_interpolator(scenario: Scenario, path: str, low: float, high: float) -> Callable[[float], SweepPoint] | None:
    """Return an exact interpolator if P(state, evidence) is linear in the parameter, as it is in a table cell.

    A third solve verifies linearity, since the parameter may be a count or feed an expression. Returns None
    otherwise.
    """
    is_nonlinear = any(
        isinstance(evidence, RepeatedEvidence | TargetEvidence) for evidence in scenario.evidence.values()
    )
    if not scenario.is_discrete or is_nonlinear or not 0 <= low < high <= 1:
        return None
    first, last = solve_point(scenario, path, low), solve_point(scenario, path, high)
    if math.isnan(first.log_evidence + last.log_evidence) or (first.error and last.error):
        return None

    def interpolate_point(value: float) -> SweepPoint:
        if value in (low, high):
            return first if value == low else last
        fraction = (value - low) / (high - low)
        log_weights = np.array([math.log1p(-fraction) + first.log_evidence, math.log(fraction) + last.log_evidence])
        total = float(np.logaddexp(*log_weights))
        parts = [
            (end, weight)
            for end, weight in zip((first, last), np.exp(log_weights - total), strict=True)
            if not end.error
        ]
        return parts[0][0]._replace(
            values=np.sum([weight * end.values for end, weight in parts], axis=0), log_evidence=total
        )

    probe_value = low + PROBE_FRACTION * (high - low)
    try:
        solved, interpolated = solve_point(scenario, path, probe_value), interpolate_point(probe_value)
    except BayespplError:  # The parameter accepts only integers.
        return None
    agrees = not solved.error and math.isclose(
        solved.log_evidence, interpolated.log_evidence, rel_tol=TIE_TOLERANCE, abs_tol=TIE_TOLERANCE
    )
    return interpolate_point if agrees and np.allclose(solved.values, interpolated.values, rtol=1e-10, atol=0) else None
