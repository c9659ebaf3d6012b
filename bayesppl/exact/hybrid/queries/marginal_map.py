"""Marginal MAP: the jointly most probable values of discrete elements."""

import math
from collections.abc import Sequence

import numpy as np

from bayesppl.errors import build_no_exact_answer_error, format_name_list
from bayesppl.exact.hybrid.engine.decomposition import QueryDecomposition, group_element_indices
from bayesppl.exact.hybrid.model.evaluator import Assignment
from bayesppl.exact.hybrid.model.nodes import ElementKey
from bayesppl.exact.hybrid.planner.plan import EliminationPlan
from bayesppl.exact.hybrid.queries.dispatcher import QueryDispatcher

MAX_MAP_COMBINATIONS = 2**16

type _Maximum = tuple[float, dict[ElementKey, int]]


def find_map_states(dispatcher: QueryDispatcher, elements: Sequence[ElementKey]) -> _Maximum:
    """Maximize the joint posterior of discrete elements, one independent component at a time.

    Args:
        dispatcher: The model and its cached plans.
        elements: Distinct discrete elements, observed or not.

    Returns:
        The log posterior probability of the maximum, and each element's value; for a categorical, its state index.

    Raises:
        NoExactAnswerError: If a component has over `MAX_MAP_COMBINATIONS` values and no rule can maximize it.
    """
    model = dispatcher.model
    values = {
        (name, index): int(model.nodes[name].known_values[index])
        for name, index in elements
        if not model.nodes[name].unknown_mask[index]
    }
    latent = [element for element in elements if element not in values]
    decomposition = QueryDecomposition(dispatcher.context, {}, retained=group_element_indices(latent))
    total_log_probability = 0.0
    for density, members in decomposition.group_by_density(latent).items():
        if sum(math.log(len(model.get_domain(name))) for name, _ in members) <= math.log(MAX_MAP_COMBINATIONS):
            log_probability, states = _maximize_joint_table(dispatcher, members)
        else:
            log_probability, states = _maximize_with_rules(density.plan, members)
        total_log_probability += log_probability
        values |= {element: density.plan.model.get_domain(element[0])[state] for element, state in states.items()}
    return total_log_probability, values


def _maximize_joint_table(dispatcher: QueryDispatcher, elements: Sequence[ElementKey]) -> _Maximum:
    table, _ = dispatcher.compute_joint(elements)
    states = map(int, np.unravel_index(table.argmax(), table.shape))
    return math.log(table.max()), dict(zip(elements, states, strict=True))


def _maximize_with_rules(plan: EliminationPlan, elements: Sequence[ElementKey]) -> _Maximum:
    """Let each step maximize over its variables. This requires that `elements` are all of the latent elements."""
    names = format_name_list(dict.fromkeys(name for name, _ in elements))
    error = build_no_exact_answer_error(f"{names} have more than {MAX_MAP_COMBINATIONS:,} combinations to search")
    if plan.conditioned or len(elements) != sum(map(len, plan.latent.values())):
        raise error
    total_log_probability = 0.0
    states: dict[ElementKey, int] = {}
    for step in plan.steps:
        if (maximum := step.find_map_states(Assignment(plan.model))) is None:
            raise error
        total_log_probability += maximum[0]
        for name, state_indices in maximum[1].items():
            pairs = zip(plan.eliminated[name].tolist(), state_indices.tolist(), strict=True)
            states |= {(name, index): state for index, state in pairs}
    return total_log_probability, states
