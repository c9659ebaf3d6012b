"""The search for observations at a point mass that the other evidence rules out, so that a density applies."""

import math
from collections.abc import Sequence

import numpy as np

from bayesppl.errors import BayespplError, format_name_list
from bayesppl.exact.hybrid.model.lowering import lower_scenario
from bayesppl.exact.hybrid.queries.dispatcher import QueryDispatcher
from bayesppl.spec.point_masses import list_point_mass_observations
from bayesppl.spec.query import PointMassObservation
from bayesppl.spec.scenario import Scenario


@np.errstate(all="ignore")
def exclude_impossible_atoms(scenario: Scenario) -> Scenario:
    """Return `scenario` with its `impossible_atoms` set.

    Raises:
        BayespplError: If the remaining point masses are possible separately, but not together.
        NoExactAnswerError: If the probability of the evidence is intractable.
    """
    observations = list_point_mass_observations(scenario)

    def is_possible(required: Sequence[PointMassObservation]) -> bool:
        relaxed = scenario.exclude_atoms(set(observations).difference(required))
        return QueryDispatcher(lower_scenario(relaxed), {}).log_normalizer != -math.inf

    def find_impossible(candidates: Sequence[PointMassObservation]) -> list[PointMassObservation]:
        if is_possible(candidates):
            return []
        if len(candidates) == 1:
            return list(candidates)
        middle = len(candidates) // 2
        return find_impossible(candidates[:middle]) + find_impossible(candidates[middle:])

    if not observations or is_possible(observations):
        return scenario
    if not is_possible([]):
        return scenario.exclude_atoms(observations)
    impossible = set(find_impossible(observations))
    if not is_possible(remaining := [item for item in observations if item not in impossible]):
        values = format_name_list(dict.fromkeys(f"{item.name}={item.value:g}" for item in remaining))
        raise BayespplError(
            f"the observations {values} are each at a point mass, but these point masses exclude each other, so the "
            "posterior depends on the precision of each measurement; observe intervals, with `at_least` and `at_most`"
        )
    return scenario.exclude_atoms(impossible)
