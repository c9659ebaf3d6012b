"""Selection of the events to test, within budgets for their number and for the exact solver's time."""

import math
from collections.abc import Sequence

import numpy as np

from bayesppl.comparison.array_types import FloatArray
from bayesppl.comparison.factors import FactorModel
from bayesppl.comparison.statistics import features
from bayesppl.comparison.statistics.events import EventSet, Group
from bayesppl.comparison.statistics.features import EncodedDraws, Feature
from bayesppl.comparison.statistics.groups import Candidate, iter_candidates, iter_tables
from bayesppl.comparison.statistics.quantities import Quantity
from bayesppl.errors import NoExactAnswerError
from bayesppl.exact.discrete.posterior import DiscretePosterior
from bayesppl.exact.posterior import Posterior

MAX_PAIR_CELLS = 500
MAX_FAMILY_CELLS = 32
MAX_HIGHER_ORDER_CELLS = 256
MAX_FULL_JOINT_CELLS = 2**16
MAX_JOINT_EVENTS = 40_000

# The quantile grid of a pair, and of a larger group. A variable with few states keeps them all.
PAIR_LEVELS, GROUP_LEVELS = (0.15, 0.5, 0.85), (0.5,)
MAX_UNMERGED_PAIR_STATES, MAX_UNMERGED_GROUP_STATES = 16, 3

# The exact solver's budget for groups that are not within a family.
MAX_FLOP_COUNT = 500_000_000
PLANNING_FLOPS_PER_VARIABLE = 50_000
MAX_HYBRID_PASSES = 400


def select_events(
    posterior: Posterior, model: FactorModel, quantities: Sequence[Quantity], pilot: EncodedDraws | None
) -> EventSet:
    """Return the marginal events, and the further events whose probabilities can be computed or estimated.

    Args:
        posterior: The exact posterior.
        model: The factors that the draws determine.
        quantities: The compared scalars.
        pilot: Exact draws that set the bins of estimated events. If None, only closed forms are used.
    """
    uncertain_indices = {
        quantity.element: index for index, quantity in enumerate(quantities) if features.is_uncertain(quantity)
    }
    candidates: dict[Group, Candidate] = {}
    for candidate in iter_candidates(model.scenario, model.layout, uncertain_indices):
        if len(group := tuple(sorted(set(candidate.members)))) > 1:
            candidates.setdefault(group, candidate)
    builder = _EventSetBuilder(quantities)
    table_keys = _plan_exact_joints(posterior, quantities, candidates)
    large_tables = [
        (title, keys, values)
        for title, keys, values in (iter_tables(model.scenario) if model.scenario.is_discrete else ())
        if values.size > MAX_FAMILY_CELLS and _needs_density_feature(model, keys, builder, table_keys)
    ]
    requested_keys = list(dict.fromkeys([*table_keys.values(), *(keys for _, keys, _ in large_tables)]))
    tables = dict(zip(requested_keys, _compute_joint_tables(posterior, requested_keys), strict=True))
    for group, keys in table_keys.items():
        if (table := tables[keys]) is not None:
            axes = [keys.index(quantities[member].key) for member in group]
            builder.exact_groups[group] = np.einsum(table, list(range(table.ndim)), axes)
    for title, keys, values in large_tables:
        if (table := tables[keys]) is not None:
            builder.add_table_density(model, title, keys, values, table)
    for feature, probabilities in features.iter_detail_features(quantities):
        builder.exact_groups[(builder.add_feature(feature),)] = probabilities
    remaining_groups = [group for group in candidates if group not in builder.exact_groups]
    has_exact_joint = tuple(range(len(quantities))) in builder.exact_groups
    if pilot is not None and not has_exact_joint:
        for feature in (
            *features.iter_shape_features(quantities, pilot),
            *features.iter_density_features(model, quantities, pilot),
        ):
            builder.estimated_groups.append((builder.add_feature(feature),))
        remaining_groups = [group for group in remaining_groups if not builder.add_estimated_joint(group)]
    skipped_pair_count = sum(len(group) == 2 for group in remaining_groups)
    return EventSet(quantities, builder.features, builder.exact_groups, builder.estimated_groups, skipped_pair_count)


class _EventSetBuilder:
    """Collects features and groups. A feature's index follows those of the quantities."""

    def __init__(self, quantities: Sequence[Quantity]) -> None:
        self._quantities = quantities
        self.quantity_indices = {quantity.key: index for index, quantity in enumerate(quantities)}
        self.features: list[Feature] = []
        self.exact_groups: dict[Group, FloatArray] = {}
        self.estimated_groups: list[Group] = []
        self._coarse_indices: dict[tuple[int, bool], int] = {}
        self._event_budget = MAX_JOINT_EVENTS

    def add_feature(self, feature: Feature) -> int:
        self.features.append(feature)
        return len(self._quantities) + len(self.features) - 1

    def add_table_density(
        self, model: FactorModel, title: str, keys: tuple[str, ...], table: FloatArray, joint: FloatArray
    ) -> None:
        """Add the log of a `table` over `keys`, whose posterior is `joint`."""
        index = tuple(
            slice(None) if key in self.quantity_indices else int(model.layout[key].fixed_values) for key in keys
        )
        members = tuple(self.quantity_indices[key] for key in keys if key in self.quantity_indices)
        feature, probabilities = features.build_table_density_feature(
            title, self._quantities, members, table[index], joint[index]
        )
        if feature.code_count > 1:
            self.exact_groups[(self.add_feature(feature),)] = probabilities

    def add_estimated_joint(self, group: Group) -> bool:
        """Add the quantile grid of `group`, and return whether it fits the budgets."""
        if 2 ** len(group) > min(MAX_HIGHER_ORDER_CELLS, self._event_budget):
            return False
        indices = tuple(self._get_coarse_index(member, len(group) == 2) for member in group)
        cell_count = math.prod(map(self._get_code_count, indices))
        if is_added := cell_count <= min(MAX_HIGHER_ORDER_CELLS, self._event_budget):
            self.estimated_groups.append(indices)
            self._event_budget -= cell_count
        return is_added

    def _get_code_count(self, index: int) -> int:
        offset = len(self._quantities)
        return (self._quantities[index] if index < offset else self.features[index - offset]).code_count

    def _get_coarse_index(self, index: int, is_pair: bool) -> int:
        if (
            0
            < len(self._quantities[index].states)
            <= (MAX_UNMERGED_PAIR_STATES if is_pair else MAX_UNMERGED_GROUP_STATES)
        ):
            return index
        if (index, is_pair) not in self._coarse_indices:
            feature = features.build_coarse_feature(self._quantities, index, PAIR_LEVELS if is_pair else GROUP_LEVELS)
            self._coarse_indices[index, is_pair] = self.add_feature(feature)
        return self._coarse_indices[index, is_pair]


def _needs_density_feature(
    model: FactorModel, keys: tuple[str, ...], builder: _EventSetBuilder, table_keys: dict[Group, tuple[str, ...]]
) -> bool:
    """Return whether the draws determine the tabular family `keys`, but its cells are not tested one by one."""
    free_keys = [key for key in keys if model.layout[key].free_positions]
    if len(free_keys) < 2 or not all(key in builder.quantity_indices for key in free_keys):
        return False
    group = tuple(sorted(builder.quantity_indices[key] for key in free_keys))
    return group not in table_keys and math.prod(len(model.layout[key].states) for key in free_keys) > MAX_FAMILY_CELLS


def _plan_exact_joints(
    posterior: Posterior, quantities: Sequence[Quantity], candidates: dict[Group, Candidate]
) -> dict[Group, tuple[str, ...]]:
    """Return the keys of the joint table from which each affordable categorical group is marginalized."""
    is_discrete, table_keys = posterior.scenario.is_discrete, dict[Group, tuple[str, ...]]()
    event_budget, pass_budget = MAX_JOINT_EVENTS, _compute_pass_budget(posterior)
    full_keys = _find_full_joint_keys(quantities, candidates) if is_discrete and pass_budget >= 1 else ()
    conditioned_indices = set[int]()
    for group, (_, family_keys, is_family) in candidates.items():
        keys = family_keys or full_keys
        is_solvable = keys or len(group) == 2 or (is_family and not is_discrete)
        if not is_solvable or not all(quantities[member].has_joint_tables for member in group):
            continue
        cell_count = math.prod(quantities[member].code_count for member in group)
        max_cells = MAX_HIGHER_ORDER_CELLS if full_keys else MAX_FAMILY_CELLS
        # A pair outside a family costs one inference pass per state of its first member. Later pairs reuse the passes.
        is_free = keys or (is_discrete and group[0] in conditioned_indices)
        pass_count = 0 if is_free else quantities[group[0]].code_count
        if (
            cell_count <= min(event_budget, MAX_PAIR_CELLS if len(group) == 2 else max_cells)
            and pass_count <= pass_budget
        ):
            table_keys[group] = keys or tuple(quantities[member].key for member in group)
            event_budget, pass_budget = event_budget - cell_count, pass_budget - pass_count
            conditioned_indices.update(group[:1] if pass_count else ())
    return table_keys


def _find_full_joint_keys(quantities: Sequence[Quantity], candidates: dict[Group, Candidate]) -> tuple[str, ...]:
    """Return the keys of all uncertain quantities, if they are one candidate and their joint table is small."""
    group = tuple(sorted({member for group in candidates for member in group}))
    is_small = (
        group in candidates and math.prod(quantities[index].code_count for index in group) <= MAX_FULL_JOINT_CELLS
    )
    return tuple(quantities[index].key for index in group) if is_small and len(group) > 2 else ()


def _compute_pass_budget(posterior: Posterior) -> float:
    if not isinstance(posterior, DiscretePosterior):
        return MAX_HYBRID_PASSES
    return MAX_FLOP_COUNT / (posterior.flop_count + PLANNING_FLOPS_PER_VARIABLE * len(posterior.scenario.variables))


def _compute_joint_tables(posterior: Posterior, key_groups: list[tuple[str, ...]]) -> Sequence[FloatArray | None]:
    """Return one joint table per group, or None where it is intractable. Bisection isolates such groups."""
    try:
        return posterior.joint_tables(key_groups) if key_groups else []
    except NoExactAnswerError:
        if not (middle := len(key_groups) // 2):
            return [None]
        return [
            *_compute_joint_tables(posterior, key_groups[:middle]),
            *_compute_joint_tables(posterior, key_groups[middle:]),
        ]
