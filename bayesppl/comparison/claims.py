"""Adds a three-way comparison of claim, exact answer and draws to a Report."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from bayesppl.api.pymc_models import ScenarioLike, convert_to_scenario
from bayesppl.comparison.claim_mistakes import find_mistake
from bayesppl.comparison.claim_statistics import FiniteMarginal, compute_statistic, evaluate_claim
from bayesppl.comparison.report import ClaimResult, OddOneOut, Report
from bayesppl.spec.claims import Claim, NumberClaim
from bayesppl.spec.scenario import Scenario

# The draws support a wrong claim if they are this many times closer to it than the exact answer is.
_SUPPORT_RATIO = 4
_CONCLUSIONS: Mapping[OddOneOut, str] = {
    "claim": "The claim is the odd one out",
    "draws": "The claim matches the exact answer, so the draws are the odd one out",
    "exact": "The claim and the draws match each other, so the exact answer of this spec is the odd one out",
    "all": "The claim, the exact answer and the draws all differ",
}


def add_claims(scenario: ScenarioLike, expected: Mapping[str, object] | None) -> Scenario:
    """Return `scenario` with the claims in `expected`, and with every claimed quantity among its queries."""
    scenario = convert_to_scenario(scenario)
    scenario = scenario if expected is None else scenario.expecting(expected)
    keys = [claim.key for claim in scenario.claims]
    missing_keys = [
        key for key in keys if {key, scenario.resolve_quantity(key).variable.name}.isdisjoint(scenario.query_keys)
    ]
    return scenario.asking([*(scenario.ask or scenario.query_keys), *missing_keys]) if missing_keys else scenario


def evaluate_claims(report: Report) -> Report:
    """Return `report` with the results of its scenario's claims. A wrong claim makes the verdict "disagree"."""
    claims_by_key: dict[str, list[Claim]] = {}
    for claim in report.scenario.claims:
        claims_by_key.setdefault(claim.key, []).append(claim)
    results = tuple(result for claims in claims_by_key.values() for result in _iter_results(report, claims))
    wrong_results = [result for result in results if not result.is_correct]
    if not wrong_results:
        if not results or report.verdict != "disagree":
            return replace(report, claims=results)
        return replace(report, claims=results, odd_one_out="draws", reason=f"{_CONCLUSIONS['draws']}. {report.reason}")
    odd_one_out: OddOneOut = "claim"
    if report.verdict == "disagree":
        odd_one_out = "exact" if all(map(_is_supported_by_draws, wrong_results)) else "all"
    first = wrong_results[0]
    exact = "does not exist" if first.exact is None else f"is {first.exact:.7g}"
    reason = f"{_CONCLUSIONS[odd_one_out]}: {first.statistic} {exact}, not {first.format_claimed()}."
    if report.verdict == "disagree":
        reason += f" {report.reason}"
    causes = report.causes if report.verdict == "disagree" else ()
    return replace(
        report,
        verdict="disagree",
        reason=reason,
        causes=causes,
        draws_needed=None,
        claims=results,
        odd_one_out=odd_one_out,
    )


def _iter_results(report: Report, claims: Sequence[Claim]) -> Iterator[ClaimResult]:
    posterior, key = report.get_posterior(), claims[0].key
    marginal = posterior[key]
    evaluations = [evaluate_claim(claim, marginal, posterior.error) for claim in claims]
    wrong_claims = [claim for claim, evaluation in zip(claims, evaluations, strict=True) if not evaluation.is_correct]
    mistake = find_mistake(wrong_claims, posterior) if wrong_claims else None
    for claim, (reduced_claim, exact, is_correct) in zip(claims, evaluations, strict=True):
        yield ClaimResult(
            key=key,
            claim=claim.text if isinstance(claim, NumberClaim) else _describe_distribution(claim.distribution),
            statistic=_format_statistic(reduced_claim),
            claimed=reduced_claim.value,
            exact=exact,
            sampled=_estimate_statistic(report, reduced_claim),
            is_distribution=not isinstance(claim, NumberClaim),
            is_correct=bool(is_correct),
            mistake=None if is_correct else mistake,
        )


def _describe_distribution(distribution: object) -> str:
    if isinstance(distribution, str) or not hasattr(distribution, "dist"):
        return str(distribution)
    keywords = (f"{name}={value}" for name, value in getattr(distribution, "kwds", {}).items())
    return f"{distribution.dist.name}({', '.join([*map(str, getattr(distribution, 'args', ())), *keywords])})"


def _format_statistic(claim: NumberClaim) -> str:
    if claim.argument is None:
        return f"the {claim.statistic} of {claim.key}"
    if claim.statistic == "state":
        return f"P({claim.key}={claim.argument})"
    return f"P({claim.key} {claim.statistic} {claim.argument:.6g})"


def _estimate_statistic(report: Report, claim: NumberClaim) -> float | None:
    """Return the statistic in the draws, or None if they lack the quantity."""
    estimates = _find_estimates(report, claim.key)
    quantity = report.scenario.resolve_quantity(claim.key)
    if quantity.variable.states and not quantity.is_table:
        return compute_statistic(claim, estimates) if estimates else None
    if claim.statistic in estimates:
        return estimates[claim.statistic]
    draws = np.ravel(report.thinned.get(claim.key, ()))
    draws = draws[~np.isnan(draws)]
    return compute_statistic(claim, FiniteMarginal(draws, np.full(len(draws), 1 / len(draws)))) if len(draws) else None


def _find_estimates(report: Report, key: str) -> Mapping[str, float]:
    variable, element_index, is_table, _ = report.scenario.resolve_quantity(key)
    if key in report.sampled:
        return report.sampled[key]
    if is_table:
        return report.sampled.get(f"{variable.name}.p", {}).get(key, {})
    label = None if element_index is None else str(variable.element_labels[element_index])
    return report.sampled.get(variable.name, {}).get(label, {})


def _is_supported_by_draws(result: ClaimResult) -> bool:
    if result.sampled is None or result.exact is None:
        return False
    return _SUPPORT_RATIO * abs(result.sampled - result.claimed) < abs(result.exact - result.claimed)
