"""Replicates of the observations, drawn given each posterior draw of their parents."""

from collections.abc import Mapping

import numpy as np

from bayesppl.mcmc.model.cpds import build_deterministic_value, is_deterministic
from bayesppl.mcmc.model.evidence import get_point_values
from bayesppl.mcmc.pointwise.context import GroupContext
from bayesppl.mcmc.pointwise.groups import ObservationGroup
from bayesppl.spec.ir.evidence import RepeatedEvidence


def sample_replicates(
    group: ObservationGroup, draws: Mapping[str, np.ndarray], rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Draw all members of `group` again, including those that its likelihood sums out.

    Returns:
        For each member with observed values, an array with axes (chain * draw, observed element or repeat).
    """
    context, scenario = GroupContext(group, draws), group.scenario
    random_variables, outputs, element_count = [], {}, 0
    for member in group.members:
        indices = context.get_flat_indices(member)
        shape, is_observed = indices.shape, ~np.isnan(get_point_values(scenario, member).ravel()[indices].ravel())
        if isinstance(evidence := scenario.evidence.get(member.name), RepeatedEvidence):
            shape, is_observed = (sum(evidence.counts),), np.ones(sum(evidence.counts), dtype=bool)
        if is_deterministic(member):
            value = build_deterministic_value(member, context.compiler)
        else:
            random_variables.append(value := context.build_factory(member).create_unnamed_variable(shape=shape))
            value.name = member.name
        context.overrides["variable", member.name] = value
        element_count += len(is_observed)
        if is_observed.any():
            outputs[member.name] = value, is_observed
    parts: dict[str, list[np.ndarray]] = {name: [] for name in outputs}
    for batch in context.iter_batches(element_count) if outputs else ():
        for variable in random_variables:
            batch.sample_variable(variable, rng)
        for name, (value, is_observed) in outputs.items():
            parts[name].append(batch[value].reshape(batch.draw_count, -1)[:, is_observed])
    return {name: np.concatenate(arrays) for name, arrays in parts.items()}
