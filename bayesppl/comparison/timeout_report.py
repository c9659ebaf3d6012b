"""The report of a `check` whose time ran out before its first interim analysis."""

from bayesppl.comparison.claims import evaluate_claims
from bayesppl.comparison.report import Report, SamplerRun
from bayesppl.comparison.target import ReferencePosterior
from bayesppl.spec.scenario import Scenario


def build_timeout_report(
    scenario: Scenario, solution: ReferencePosterior | None, run: SamplerRun, phase: str, tolerance: float
) -> Report:
    """Return a report without events. It is "inconclusive", unless `solution` refutes a claim."""
    report = Report(
        verdict="inconclusive",
        reason=f"The time ran out while {phase}, before any draws were compared.",
        causes=(),
        tolerance=tolerance,
        within=1.0,
        draws=0,
        chains=0,
        draws_needed=None,
        events=(),
        sampled={},
        compared=(),
        computed=(),
        not_compared=(),
        unvisited=(),
        notes=(),
        mixing={},
        divergences=None,
        weights=None,
        reference_draws=0,
        worst_pair=None,
        interim_analyses=(),
        running=(),
        thinned={},
        run=run,
        scenario=scenario,
        posterior=None if solution is None else solution.query_posterior,
    )
    return report if solution is None else evaluate_claims(report)
