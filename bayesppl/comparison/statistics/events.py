"""The tested events: the cells of groups of quantities and features."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple, Self

import numpy as np

from bayesppl.comparison.array_types import FloatArray, IntArray
from bayesppl.comparison.report import EventKind
from bayesppl.comparison.statistics.features import Feature
from bayesppl.comparison.statistics.quantities import Quantity

type Group = tuple[int, ...]  # Indices of quantities, or of the features that follow them.


class PackedGroups(NamedTuple):
    """Groups of quantities in the compressed-row form that the Numba kernels take.

    Group g has the quantities `members[member_offsets[g]:member_offsets[g + 1]]` and the cells
    `cell_offsets[g]:cell_offsets[g + 1]`. `code_counts[q]` is the number of codes of quantity q.
    """

    code_counts: IntArray
    members: IntArray
    member_offsets: IntArray
    cell_offsets: IntArray

    @classmethod
    def from_groups(cls, code_counts: Sequence[int], groups: Sequence[Group], cell_counts: Sequence[int]) -> Self:
        return cls(
            np.array(code_counts, np.int64),
            np.array([member for group in groups for member in group], np.int64),
            np.cumsum([0, *map(len, groups)], dtype=np.int64),
            np.cumsum([0, *cell_counts], dtype=np.int64),
        )


class EventDefinition(NamedTuple):
    """The fields of `report.Event` that identify an event."""

    kind: EventKind
    names: tuple[str, ...]
    states: tuple[str, ...] = ()
    cut: float | None = None
    description: str = ""


class EventSet:
    """All tested events, in contiguous groups: the quantities' marginals, `exact_groups`, then `estimated_groups`.

    Attributes:
        exact: Axis (event,). The exact probability; NaN for an estimated event.
        group_indices: Axis (event,). The event's group.
        member_counts: Axis (event,). 1 for a marginal event; otherwise its number of quantities, and at least 2.
        is_marginal: Axis (event,). Whether the event is a state of a quantity, or has the form X <= cut.
        is_estimated: Axis (event,). Whether its probability comes from the reference sample.
        uses_features: Axis (event,). Whether its group includes a feature.
        rounding_errors: Axis (event,). A bound on the change of its probability by rounding of the draws.
        is_cumulative: Axis (group,). Whether the group's events have the form X <= cut.
        skipped_pair_count: The number of candidate pairs that exceeded a budget.
    """

    def __init__(
        self,
        quantities: Sequence[Quantity],
        features: Sequence[Feature],
        exact_groups: Mapping[Group, FloatArray],
        estimated_groups: Sequence[Group],
        skipped_pair_count: int,
    ) -> None:
        self.quantities, self.features, self.skipped_pair_count = quantities, features, skipped_pair_count
        self.groups = [*((index,) for index in range(len(quantities))), *exact_groups, *estimated_groups]
        self._estimated_groups = estimated_groups
        self._code_counts = [quantity.code_count for quantity in quantities]
        self._code_counts += [feature.code_count for feature in features]
        tables = [
            *(quantity.exact for quantity in quantities),
            *(table.ravel() for table in exact_groups.values()),
            *(np.full(math.prod(self.get_shape(group)), np.nan) for group in estimated_groups),
        ]
        self.packed_groups = PackedGroups.from_groups(self._code_counts, self.groups, [len(table) for table in tables])
        self.exact = np.clip(np.concatenate(tables).astype(float), 0.0, 1.0)
        self.group_indices = np.repeat(np.arange(len(self.groups)), np.diff(self.packed_groups.cell_offsets))
        self.is_marginal = self.group_indices < len(quantities)
        self.is_estimated = self.group_indices >= len(self.groups) - len(estimated_groups)
        self.uses_features = np.array([max(group) >= len(quantities) for group in self.groups])[self.group_indices]
        members = [self.list_members(group) for group in self.groups]
        self.member_counts = np.maximum(np.array(list(map(len, members)))[self.group_indices], 2) - self.is_marginal
        errors = np.array([sum(quantities[index].error for index in indices) for indices in members], float)
        self.rounding_errors = errors[self.group_indices] * ~self.is_estimated
        for index, quantity in enumerate(quantities):
            if quantity.cut_errors is not None:
                self.rounding_errors[self.get_group_slice(index)] = quantity.cut_errors
        self.is_cumulative = np.zeros(len(self.groups), bool)
        self.is_cumulative[: len(quantities)] = [not quantity.states for quantity in quantities]

    def get_group_slice(self, group_index: int) -> slice:
        """Return the range of a group's events. Group q is the marginal of quantity q."""
        offsets = self.packed_groups.cell_offsets
        return slice(offsets[group_index], offsets[group_index + 1])

    def get_shape(self, group: Group) -> tuple[int, ...]:
        return tuple(self._code_counts[index] for index in group)

    def get_labels(self, index: int) -> Sequence[str]:
        """Return the event that each code of a categorical quantity or of a feature stands for."""
        if feature := self._get_feature(index):
            return feature.labels
        return [f"{self.quantities[index].key}={state}" for state in self.quantities[index].states]

    def list_members(self, group: Group) -> list[int]:
        """Return the indices of the quantities behind `group`."""
        members: list[int] = []
        for index in group:
            members += feature.members if (feature := self._get_feature(index)) else [index]
        return members

    def pack_estimated_groups(self) -> PackedGroups:
        cell_counts = [math.prod(self.get_shape(group)) for group in self._estimated_groups]
        return PackedGroups.from_groups(self._code_counts, self._estimated_groups, cell_counts)

    def iter_definitions(self) -> Iterator[EventDefinition]:
        for group in self.groups:
            if len(group) == 1 and (feature := self._get_feature(group[0])):
                kind: EventKind = "density" if feature.is_density else "interval"
                yield from (EventDefinition(kind, feature.names, description=label) for label in feature.labels)
                continue
            members = [self.quantities[index] for index in self.list_members(group)]
            names, kind = tuple(member.key for member in members), "joint" if len(group) > 1 else "state"
            if max(group) >= len(self.quantities):
                cells = product(*map(self.get_labels, group))
                yield from (EventDefinition(kind, names, description=", ".join(labels)) for labels in cells)
            else:
                cells = product(*(member.states for member in members))
                yield from (EventDefinition(kind, names, states) for states in cells)
                yield from (EventDefinition("below", names, cut=cut) for cut in members[0].cuts.tolist())

    def _get_feature(self, index: int) -> Feature | None:
        return self.features[index - len(self.quantities)] if index >= len(self.quantities) else None
