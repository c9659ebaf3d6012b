"""Dispatch of a preprocessed scenario to the discrete or the hybrid solver."""

from typing import TYPE_CHECKING

from bayesppl.exact.discrete.updater import DiscreteUpdater
from bayesppl.exact.posterior import Posterior

if TYPE_CHECKING:
    from bayesppl.spec.scenario import Scenario


def compute_posterior(scenario: Scenario, fractions: bool = False) -> Posterior:
    """Compute the exact posterior of a scenario whose tables are fitted and whose targets are converted.

    Args:
        scenario: The preprocessed scenario.
        fractions: Whether to compute in exact rational arithmetic.

    Returns:
        The posterior.

    Raises:
        ImpossibleEvidenceError: If the evidence has probability zero.
        NoExactAnswerError: If no exact method applies within the memory and time budgets.
    """
    if scenario.is_discrete:
        return DiscreteUpdater(scenario, fractions).posterior()
    scenario.check_decisions()
    from bayesppl.exact.hybrid.solver import solve_hybrid

    return solve_hybrid(scenario, fractions)
