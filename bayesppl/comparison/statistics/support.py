"""Deterministic checks for draws outside the posterior's support. A single violation gives "disagree"."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from bayesppl.comparison.array_types import BoolArray, FloatArray, IntArray
from bayesppl.comparison.draws.layout import ArraySpec, Draws, ElementId, Layout
from bayesppl.comparison.report import Cause, format_event_label
from bayesppl.comparison.statistics import kernels
from bayesppl.comparison.statistics.events import Group, PackedGroups
from bayesppl.comparison.statistics.groups import iter_tables
from bayesppl.comparison.statistics.quantities import Quantity
from bayesppl.spec.ir.evidence import IntervalEvidence
from bayesppl.spec.ir.multivariate import MULTIVARIATE_FAMILIES
from bayesppl.spec.ir.variables import MultivariateCPD, ParametricCPD
from bayesppl.spec.scenario import Scenario
from bayesppl.utils.jit import compile_kernel

RELATIVE_TOLERANCE = 1e-5  # Stan and JAGS write six significant digits.

IMPOSSIBLE_DRAW_REMEDY = (
    "Look for a mix-up of states or of indices, for warm-up draws that were kept, or for a step that accepts "
    "a move of probability zero."
)


def build_impossible_cause(
    names: Sequence[str], description: str, draw_count: int, reason: str = "its exact probability is 0"
) -> Cause:
    text = f"An impossible state was drawn: {description} occurs in {draw_count:,} of the draws, but {reason}."
    return Cause("impossible", tuple(names), text, IMPOSSIBLE_DRAW_REMEDY)


class SupportChecker:
    """Detects changed observed values, out-of-bounds values, and zero-probability cells of tables."""

    def __init__(self, scenario: Scenario, layout: Layout, quantities: Sequence[Quantity]) -> None:
        self._scenario, self._layout, self._quantities = scenario, layout, quantities
        self._quantity_indices = {quantity.element: index for index, quantity in enumerate(quantities)}
        self._fixed_arrays = [array for array in layout.values() if len(array.free_positions) < array.fixed_values.size]
        self._numeric_quantities = [quantity for quantity in quantities if not quantity.states]
        # A value that is computed from rounded inputs may cross a bound by any relative amount.
        bounds = [
            (-math.inf, math.inf) if quantity.error else self._compute_bounds(quantity.element)
            for quantity in self._numeric_quantities
        ]
        self._bounds = np.array(bounds).reshape(-1, 2)
        self._zero_masks = list(self._iter_zero_masks())
        groups, masks = [group for group, _ in self._zero_masks], [mask.ravel() for _, mask in self._zero_masks]
        self._packed_groups = PackedGroups.from_groups(
            [quantity.code_count for quantity in quantities], groups, [len(mask) for mask in masks]
        )
        self._is_zero_cell = np.concatenate([np.zeros(0, bool), *masks])
        self._violation_counts, self._example_cells = np.zeros((2, len(groups)), np.int64)
        self._violations: dict[str, Cause] = {}

    def collect_violations(self) -> list[Cause]:
        """Return the first violation of each variable, and the first violated table."""
        violations = list(self._violations.values())
        for index in np.flatnonzero(self._violation_counts)[:1]:
            group, mask = self._zero_masks[index]
            members = [self._quantities[member] for member in group]
            cell = np.unravel_index(self._example_cells[index], mask.shape)
            names = tuple(member.key for member in members)
            states = tuple(member.states[state] for member, state in zip(members, cell, strict=True))
            label = format_event_label(names, states)
            description = label if mask.sum() == 1 else f"{label} or another zero of the same table"
            violations.append(build_impossible_cause(names, description, int(self._violation_counts[index])))
        return violations

    def check_fixed_values(self, draws: Draws) -> None:
        """Record any value in `draws` that differs from what `observe`, `do` or the data set."""
        for array in self._fixed_arrays:
            if array.name in draws.arrays:
                self._check_fixed_array(array, draws.arrays[array.name], ())
        for element, values in draws.elements.items():
            self._check_fixed_array(self._layout[element.name], values, element.position)

    def check_draws(self, codes: IntArray, values: FloatArray) -> None:
        """Record the violations in `codes[quantity, draw]` and `values[numeric quantity, draw]`."""
        if self._zero_masks:
            compile_kernel(kernels.count_zero_cell_draws)(
                codes, *self._packed_groups, self._is_zero_cell, self._violation_counts, self._example_cells
            )
        if len(values):
            self._check_bounds(values)

    def _check_bounds(self, values: FloatArray) -> None:
        lower, upper = self._bounds[:, :1], self._bounds[:, 1:]
        is_below = values < lower - RELATIVE_TOLERANCE * np.abs(lower)
        is_outside = is_below | (values > upper + RELATIVE_TOLERANCE * np.abs(upper))
        for row in np.flatnonzero(is_outside.any(axis=1))[:1]:
            key, example = self._numeric_quantities[row].key, values[row, is_outside[row].argmax()]
            description = f"a value such as {key}={example:g}"
            reason = f"{key} lies between {lower[row, 0]:g} and {upper[row, 0]:g}"
            cause = build_impossible_cause([key], description, int(is_outside[row].sum()), reason)
            self._violations.setdefault(key, cause)

    def _check_fixed_array(self, array: ArraySpec, values: np.ndarray, position: tuple[int, ...]) -> None:
        """Compare `values[draw, ...]` with `array.fixed_values[position]`, where NaN matches any value."""
        fixed_values = array.fixed_values[position]
        tolerance = 0.0 if array.states or array.variable.is_integer else RELATIVE_TOLERANCE * np.abs(fixed_values)
        minima, maxima = values.min(axis=0), values.max(axis=0)
        is_changed = (minima < fixed_values - tolerance) | (maxima > fixed_values + tolerance)
        for changed_index in np.argwhere(np.atleast_1d(is_changed))[:1].tolist():
            index = tuple(changed_index) if values.ndim > 1 else ()
            key, expected = array.format_key(position + index), float(fixed_values[index])
            actual = float(minima[index] if minima[index] < expected else maxima[index])
            labels = [array.states[int(value)] if array.states else f"{value:g}" for value in (expected, actual)]
            status = "set by do" if array.name in self._scenario.interventions else "observed"
            text = f"The evidence is ignored: {key}={labels[0]} is {status}, but some draws have {key}={labels[1]}."
            remedy = "Give the sampler the same evidence as the scenario."
            self._violations.setdefault(array.name, Cause("evidence", (key,), text, remedy))

    def _compute_bounds(self, element: ElementId) -> tuple[float, float]:
        """Return the prior support of a numeric element, intersected with any interval evidence."""
        array = self._layout[element.name]
        variable, lower, upper = array.variable, -math.inf, math.inf
        if array.is_table:
            return 0.0, 1.0
        cpd = variable.initial_cpd if variable.initial_cpd is not None and element.position == (0,) else variable.cpd
        if variable.support is not None:
            lower, upper = variable.support[0], variable.support[-1]
        elif isinstance(cpd, MultivariateCPD):
            lower, upper = MULTIVARIATE_FAMILIES[cpd.family].support_bounds
        elif isinstance(cpd, ParametricCPD):
            lower_bounds, upper_bounds = zip(*(row.support_bounds for row in cpd.rows), strict=True)
            lower, upper = min(lower_bounds), max(upper_bounds)
        if element.position:
            evidence = self._scenario.observations[element.name].partial.get(element.position[0])
        else:
            evidence = self._scenario.evidence.get(element.name)
        if isinstance(evidence, IntervalEvidence):
            return max(lower, evidence.low), min(upper, evidence.high)
        return lower, upper

    def _iter_zero_masks(self) -> Iterator[tuple[Group, BoolArray]]:
        """Yield the sampled members of each tabular family, and a mask of their impossible joint states."""
        for _, keys, table in iter_tables(self._scenario):
            if table.all():
                continue
            is_possible, group = table > 0, []
            for axis, member in reversed(list(enumerate(keys))):
                array = self._layout[member]
                if array.states and not array.free_positions:
                    is_possible = np.asarray(is_possible.take(int(array.fixed_values), axis))
                elif array.states and ElementId(member) in self._quantity_indices:
                    group.append(self._quantity_indices[ElementId(member)])
                else:
                    is_possible = np.asarray(is_possible.any(axis))
            if len(group) > 1 and not is_possible.all():
                yield tuple(reversed(group)), ~is_possible
