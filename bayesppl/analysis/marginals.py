"""Enumerates, labels and ranks the scalar marginals of a posterior.

A plated variable has one for each element, and a Dirichlet table one for each cell.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from bayesppl.errors import BayespplError
from bayesppl.spec.argument_checks import check_scenario_argument
from bayesppl.spec.ir.evidence import RepeatedEvidence, SetEvidence

if TYPE_CHECKING:
    from bayesppl.exact.posterior import Posterior
    from bayesppl.spec.ir.data import Observations
    from bayesppl.spec.ir.variables import Variable
    from bayesppl.spec.scenario import Scenario

MAX_LISTED_ELEMENTS = 24
MAX_LISTED_VALUES = 12


def check_has_queries(scenario: Scenario, verb: str) -> None:
    """Raise BayespplError if `scenario` has no query; `verb` names the requested action in the message."""
    check_scenario_argument(scenario)
    scenario.check_decisions()
    if not scenario.query_keys:
        raise BayespplError(
            f"{scenario.origin or 'the scenario'}: every variable is observed or set, so there is nothing to {verb}; "
            "clear one, as in --observe NAME="
        )


def list_scalar_keys(scenario: Scenario, name: str) -> list[str]:
    """Return the keys of the scalar marginals under `name`; of more than MAX_LISTED_ELEMENTS, the first and last."""
    labels = get_element_labels(scenario, name)
    if not labels:
        return [name]
    if len(labels) > MAX_LISTED_ELEMENTS:
        labels = [*labels[: MAX_LISTED_ELEMENTS // 2], *labels[-MAX_LISTED_ELEMENTS // 2 :]]
    return [f"{name}[{label}]" if name in scenario.variables else label for label in labels]


def get_element_labels(scenario: Scenario, name: str) -> Sequence[Any]:
    """Return the element labels of a plated variable or the cell keys of a table; empty for a scalar."""
    if name in scenario.variables:
        return scenario.get_element_labels(name) if scenario.variables[name].plate else ()
    quantity = scenario.resolve_quantity(name)
    return scenario.list_cell_names(quantity.variable.name) if quantity.is_table and quantity.cell is None else ()


def format_evidence_label(scenario: Scenario, name: str) -> str:
    """Format the evidence on `name` as in the spec, except `flip=heads ×600 and tails ×400` and `X=a or b`."""
    evidence, variable = scenario.evidence[name], scenario.variables[name]
    if isinstance(evidence, SetEvidence):
        return f"{name}={' or '.join(format_value(variable, value) for value in evidence.values)}"
    if not isinstance(evidence, RepeatedEvidence):
        return scenario.format_evidence(name)
    if not 0 < len(evidence.values) <= MAX_LISTED_VALUES:
        return f"{sum(evidence.counts):,} repeats of {name}"
    values = [format_value(variable, value) for value in evidence.values]
    if not len(values) == sum(evidence.counts) > 1:
        values = [f"{value} ×{count:,}" for value, count in zip(values, evidence.counts, strict=True)]
    return f"{name}={join_with_and(values)}"


def join_with_and(parts: Sequence[str]) -> str:
    return parts[0] if len(parts) == 1 else f"{', '.join(parts[:-1])} and {parts[-1]}"


def format_value(variable: Variable, value: float) -> str:
    return variable.states[int(value)] if variable.states else f"{value:.12g}"


def is_small_support(support: range | None) -> TypeGuard[range]:
    """Return whether `support` has at most MAX_LISTED_VALUES values, so that each can be listed like a state."""
    return support is not None and support.stop - support.start <= MAX_LISTED_VALUES


def has_states(marginal: object) -> bool:
    return isinstance(marginal, Mapping)


def find_evidence_ancestors(scenario: Scenario) -> set[str]:
    """Return the variables that have evidence or a descendant with evidence.

    Repeated evidence counts for the variable's parents only: the variable itself stands for the next repeat.
    """
    repeated = {name for name, evidence in scenario.evidence.items() if isinstance(evidence, RepeatedEvidence)}
    ancestors = scenario.evidence.keys() - repeated
    ancestors |= {name for name, observations in scenario.observations.items() if get_observed_mask(observations).any()}
    for name, variable in reversed(list(scenario.variables.items())):
        if (name in ancestors or name in repeated) and name not in scenario.interventions:
            ancestors.update(variable.parents)
    return ancestors


def get_observed_mask(observations: Observations) -> np.ndarray:
    observed = ~np.isnan(observations.values)
    observed[list(observations.partial)] = True
    return observed


def rank_by_prior_shift(prior: Posterior | None, posterior: Posterior) -> list[str]:
    """Return all scalar keys by decreasing distance between `prior` and `posterior`."""
    keys = [key for name in posterior for key in list_scalar_keys(posterior.scenario, name)]
    if prior is None:
        return keys
    return sorted(keys, key=lambda key: -round(_compute_distance(prior[key], posterior[key]), 6))


def _compute_distance(prior_marginal: Any, posterior_marginal: Any) -> float:
    """Return the total variation distance for states, or the largest CDF difference at three posterior quantiles."""
    if has_states(posterior_marginal):
        return sum(abs(float(p - prior_marginal[state])) for state, p in posterior_marginal.items()) / 2
    points = [posterior_marginal.quantile(q) for q in (0.1, 0.5, 0.9)]
    return max(abs(float(posterior_marginal.cdf(point) - prior_marginal.cdf(point))) for point in points)
