"""The result of an influence diagram with one open decision: the posterior under each of its options."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from bayesppl.errors import BayespplError
from bayesppl.exact.posterior import Posterior

if TYPE_CHECKING:
    from bayesppl.spec.scenario import Scenario


class DecisionPosterior(Posterior):
    """Maps each queried variable to its marginals by option. Joint queries need the decision to be set.

    Attributes:
        decision: The name of the open decision.
        options: The posterior after `do` sets each option. An option that makes the evidence impossible is left out.
        utility_weights: The weight of each utility in the total utility.
        expected_utilities: The posterior mean of the total utility under each of `options`.
        log_evidence: NaN, since it can depend on the option.
    """

    log_evidence = math.nan

    def __init__(
        self, scenario: Scenario, decision: str, options: Mapping[str, Posterior], utility_weights: Mapping[str, float]
    ) -> None:
        self.scenario, self.decision, self.options = scenario, decision, options
        self.utility_weights = utility_weights
        self.expected_utilities = {
            option: math.fsum(weight * _get_mean(posterior, name) for name, weight in utility_weights.items())
            for option, posterior in options.items()
        }
        self.method = "; ".join(dict.fromkeys(posterior.method for posterior in options.values()))
        self.error = max(posterior.error for posterior in options.values())

    def __getitem__(self, name: str) -> dict[str, Any]:
        return {option: posterior[name] for option, posterior in self.options.items()}

    def joint_tables(self, groups: Sequence[Sequence[str]]) -> NoReturn:
        raise self.scenario.make_open_decision_error()

    def most_probable(self, names: Sequence[str] | None = None) -> NoReturn:
        raise self.scenario.make_open_decision_error()

    def compute_covariance(self, *names: str) -> NoReturn:
        raise self.scenario.make_open_decision_error()

    def _draw_quantities(self, *_: object, **__: object) -> NoReturn:
        raise self.scenario.make_open_decision_error()


def _get_mean(posterior: Posterior, name: str) -> float:
    if (mean := posterior[name].mean) is None:
        raise BayespplError(f"{name} has no expected value, because its tails are too heavy; bound the utility")
    return mean
