"""Assertions for users' test suites."""

from typing import Any

from bayesppl.api.pymc_models import ScenarioLike
from bayesppl.comparison.draws_check import compare
from bayesppl.comparison.report import Report
from bayesppl.comparison.sampler_check import check
from bayesppl.render.views.report import format_report

__all__ = ["assert_agrees"]


def assert_agrees(scenario: ScenarioLike, draws: object, **options: Any) -> Report:
    """Assert that draws, or a sampler function, agree with the exact posterior.

    Args:
        scenario: The scenario, or the `pm.Model`, whose posterior the draws should follow.
        draws: Draws in any form that `compare` accepts, or a function `sampler(draws, seed)` as for `check`.
        **options: Keyword arguments for `check` if `draws` is callable, and for `compare` otherwise.

    Returns:
        The report, whose verdict is "agree".

    Raises:
        AssertionError: The verdict is "disagree" or "inconclusive". The message is the full report.
        BayespplError: An argument is invalid, or the scenario cannot be solved exactly.
    """
    __tracebackhide__ = True  # Hides this frame from pytest's traceback.
    report = check(scenario, draws, **options) if callable(draws) else compare(scenario, draws, **options)
    if report.verdict != "agree":
        raise AssertionError(format_report(report))
    return report
