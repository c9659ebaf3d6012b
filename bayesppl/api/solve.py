"""Exact inference for a single query."""

from bayesppl.api.pymc_models import ScenarioLike, convert_to_scenario
from bayesppl.errors import ImpossibleEvidenceError
from bayesppl.exact.decisions import DecisionPosterior
from bayesppl.exact.posterior import Posterior
from bayesppl.exact.solver import compute_posterior
from bayesppl.preprocess.pipeline import preprocess_scenario
from bayesppl.spec.scenario import Scenario


def solve(scenario: ScenarioLike, fractions: bool = False) -> Posterior:
    """Compute the exact posterior of a scenario.

    Args:
        scenario: The model, with its evidence, interventions and query; or a `pm.Model`.
        fractions: Whether to compute in exact rational arithmetic and return Fractions.

    Returns:
        A mapping from each queried variable to its posterior marginal. If one decision is open, a
        DecisionPosterior, which has the `expected_utilities` of its options.

    Raises:
        BayespplError: If `scenario` is not a Scenario, its tables cannot be learned from its `cases`, or several
            decisions are open.
        ImpossibleEvidenceError: If the evidence has probability zero.
        NoExactAnswerError: If no exact method applies within the memory and time budgets.
    """
    scenario = convert_to_scenario(scenario)
    if fractions:
        scenario.check_translatable("be solved in fractions")
    if len(scenario.open_decisions) == 1 and scenario.network.utilities:
        return _compare_options(scenario, fractions)
    return compute_posterior(preprocess_scenario(scenario, fractions), fractions)


def _compare_options(scenario: Scenario, fractions: bool) -> DecisionPosterior:
    (decision,) = scenario.open_decisions
    weights = _expand_total_utility(scenario)
    scenario = scenario.asking(scenario.ask or list(weights))
    options, errors = {}, []
    for option in scenario.variables[decision].states:
        try:
            options[option] = solve(scenario.do({decision: option}), fractions)
        except ImpossibleEvidenceError as error:
            errors.append(error)
    if not options:
        raise errors[0]
    return DecisionPosterior(scenario, decision, options, weights)


def _expand_total_utility(scenario: Scenario) -> dict[str, float]:
    """Return the weight of each term of the total utility, which adds up the utilities that no other one reads.

    A weighted sum of utilities is replaced by its terms, so that its mean needs no joint distribution.
    """
    from bayesppl.formats.linear_gaussian import extract_utility_weights

    utilities = {name: scenario.variables[name] for name in scenario.network.utilities}
    inputs = {parent for utility in utilities.values() for parent in utility.parents}
    weights = {name: 1.0 for name in utilities if name not in inputs}
    for name, utility in reversed(utilities.items()):
        if (
            name in weights
            and name not in scenario.interventions
            and (terms := extract_utility_weights(utility, utilities))
        ):
            weight = weights.pop(name)
            for parent, parent_weight in terms.items():
                weights[parent] = weights.get(parent, 0.0) + weight * parent_weight
    return {name: weights[name] for name in utilities if name in weights}
