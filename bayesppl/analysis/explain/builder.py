"""`explain`: selects the variables to derive and assembles the Explanation."""

from numbers import Integral

from bayesppl.analysis.explain.derivation import build_derivation
from bayesppl.analysis.explain.evidence_subsets import SubsetSolver
from bayesppl.analysis.explain.records import Explanation
from bayesppl.analysis.marginals import (
    check_has_queries,
    find_evidence_ancestors,
    list_scalar_keys,
    rank_by_prior_shift,
)
from bayesppl.errors import BayespplError
from bayesppl.spec.ir.variables import TabularCPD
from bayesppl.spec.scenario import Scenario

DEFAULT_DERIVATION_COUNT = 4


def explain(scenario: Scenario, most: int = DEFAULT_DERIVATION_COUNT) -> Explanation:
    """Derive the exact posterior step by step.

    Args:
        scenario: The scenario to explain.
        most: Maximum number of derivations. They cover the scalar variables in `ask` or, without any, the
            ancestor of the evidence whose marginal changes most.

    Returns:
        An Explanation, which maps each derived variable's name to its derivation.

    Raises:
        BayespplError: If `most` is not a nonnegative integer, or every variable is observed or set.
        NoExactAnswerError: If the scenario has no exact posterior.
    """
    check_has_queries(scenario, "explain")
    if not isinstance(most, Integral) or most < 0:
        raise BayespplError(f"most: must be an integer of at least 0, not {most!r}")
    if names := scenario.improper_names:
        raise BayespplError(
            f"explain compares the posterior with the prior, and the prior of {names[0]} is improper; "
            "give it a proper prior, such as a wide Normal"
        )
    solver = SubsetSolver(scenario)
    prior, posterior = solver.solve_subset(()), solver.posterior
    ranked_keys = rank_by_prior_shift(prior, posterior)
    asked_keys = [name for name in scenario.ask if list_scalar_keys(scenario, name) == [name]]
    derived_keys = (asked_keys or _select_default_keys(scenario, ranked_keys))[:most]
    solver.restrict_queries(derived_keys)
    return Explanation(
        scenario=scenario,
        prior=prior,
        posterior=posterior,
        evidence=solver.get_evidence_probability(posterior),
        findings=tuple(item.label for item in solver.items),
        workings={name: build_derivation(name, scenario, solver) for name in derived_keys},
        ranked_keys=tuple(ranked_keys),
        updates=tuple(getattr(posterior, "updates", ())),
    )


def _select_default_keys(scenario: Scenario, ranked_keys: list[str]) -> list[str]:
    """Select both of two keys, otherwise the first stochastic ancestor of the evidence.

    For a descendant of the evidence, Bayes' rule would run against the causal direction.
    """
    if len(ranked_keys) <= 2:
        return ranked_keys
    ancestors = find_evidence_ancestors(scenario)
    return [
        min(
            ranked_keys,
            key=lambda key: (
                scenario.resolve_quantity(key).variable.name not in ancestors,
                _is_deterministic(scenario, key),
            ),
        )
    ]


def _is_deterministic(scenario: Scenario, key: str) -> bool:
    cpd = scenario.resolve_quantity(key).variable.cpd
    return isinstance(cpd, TabularCPD) and bool(cpd.values.max(axis=-1).min() == 1)
