"""Binary contraction trees, built by bucket elimination from factor scopes and variable cardinalities.

Tensors are numbered in this order: the input factors, all-ones leaves that give every variable at least two
occurrences, and the result of each step. The last tensor is the scalar total. Every other tensor is an operand of
exactly one step.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, combinations
from math import prod
from typing import NamedTuple

MAX_PAIRWISE_CANDIDATES = 8

type Axes = tuple[int, ...]


class ContractionStep(NamedTuple):
    """result[batch, row, column] = sum over inner of left[batch, row, inner] * right[batch, inner, column]."""

    left: int
    right: int
    batch: int
    rows: int
    inner: int
    columns: int


@dataclass(frozen=True, eq=False)
class ContractionPlan:
    """A sequence of pairwise contractions that eliminates every variable.

    Attributes:
        order: Variable index of each axis, in elimination order.
        sizes: Cardinality of each axis. Axes of cardinality 1 appear in no tensor.
        axes: Axis order in which each tensor is produced.
        layouts: Axis order in which each tensor is consumed by its step.
        tensor_sizes: Number of entries in each tensor.
        steps: The contractions, in execution order.
        sum_step_count: Index of the first step that involves only the variables eliminated last.
    """

    order: Sequence[int]
    sizes: list[int]
    axes: list[Axes]
    layouts: list[Axes]
    tensor_sizes: list[int]
    steps: list[ContractionStep]
    sum_step_count: int

    @property
    def leaf_count(self) -> int:
        return len(self.axes) - len(self.steps)

    @cached_property
    def flop_count(self) -> int:
        """Number of multiplications in a forward pass."""
        return sum([batch * rows * inner * columns for _, _, batch, rows, inner, columns in self.steps])

    @cached_property
    def peak_bytes(self) -> int:
        """Upper bound on the tensor memory of a forward and a reverse pass, in either back end."""
        total_size = sum(self.tensor_sizes)
        offset_count = sum(self.tensor_sizes[: self.leaf_count])
        offset_count += sum([step.batch * step.rows + step.columns for step in self.steps])
        return max(16 * total_size + 4 * offset_count, 8 * total_size + 32 * max(self.tensor_sizes))


def build_plan(
    scopes: Sequence[Sequence[int]], sizes: Sequence[int], order: Sequence[int], last: Collection[int] = ()
) -> ContractionPlan:
    """Build a plan by bucket elimination along `order`, whose final variables must be those in `last`."""
    axis_indices = {variable: axis for axis, variable in enumerate(order) if sizes[variable] > 1}
    leaves = [tuple([axis_indices[variable] for variable in scope if variable in axis_indices]) for scope in scopes]
    first_deferred_axis = len(order) - len(last)
    tree = _ContractionTreeBuilder(leaves, [sizes[variable] for variable in order], first_deferred_axis)
    buckets: list[list[int]] = [[] for _ in range(len(order) + 1)]
    for tensor in tree.absorb_vectors():
        buckets[min(tree.axes[tensor], default=-1)].append(tensor)
    sum_step_count = 0
    for axis, bucket in enumerate(buckets):
        if axis == first_deferred_axis:
            sum_step_count = len(tree.steps)
        if bucket:
            result = tree.contract_bucket(bucket)
            buckets[min(tree.axes[result], default=-1)].append(result)
    return ContractionPlan(order, tree.sizes, tree.axes, tree.layouts, tree.tensor_sizes, tree.steps, sum_step_count)


def rebuild_plan(plan: ContractionPlan, children: Sequence[Sequence[int]], sizes: Sequence[int]) -> ContractionPlan:
    """Build a plan that contracts the leaves of `plan` along another tree.

    Args:
        plan: A plan in which no variable is eliminated last.
        children: The operands of each tensor after the leaves. The root is last; the others are in any order.
        sizes: Cardinality of each variable, which may be 1 where that of `plan` is not.
    """
    leaf_count = plan.leaf_count
    results, pending = [], [leaf_count + len(children) - 1]
    while pending:
        if (tensor := pending.pop()) >= leaf_count:
            results.append(tensor)
            pending += children[tensor - leaf_count]
    results.reverse()
    # Axes are numbered in the order in which they are summed out, which keeps the trailing axes of a tensor in place.
    scopes = [[plan.order[axis] for axis in axes if sizes[plan.order[axis]] > 1] for axes in plan.axes[:leaf_count]]
    occurrence_counts = Counter(chain.from_iterable(scopes))
    variable_sets, order = dict(enumerate(map(set, scopes))), []
    for result in results:
        left, right = map(variable_sets.pop, children[result - leaf_count])
        variable_sets[result] = left | right
        for variable in sorted(left & right):
            occurrence_counts[variable] -= 1
            if occurrence_counts[variable] == 1:
                variable_sets[result].remove(variable)
                order.append(variable)
    order += [variable for variable in plan.order if sizes[variable] == 1]
    axis_indices = {variable: axis for axis, variable in enumerate(order)}
    leaves = [tuple([axis_indices[variable] for variable in scope]) for scope in scopes]
    tree = _ContractionTreeBuilder(leaves, [sizes[variable] for variable in order], len(order))
    new_indices = {leaf: leaf for leaf in range(leaf_count)}
    for result in results:
        new_indices[result] = tree.contract_pair(*map(new_indices.pop, children[result - leaf_count]))
    return ContractionPlan(order, tree.sizes, tree.axes, tree.layouts, tree.tensor_sizes, tree.steps, len(tree.steps))


class _ContractionTreeBuilder:
    """Accumulates contraction steps. Each step sums out the axes that no remaining tensor has."""

    def __init__(self, leaves: list[Axes], sizes: list[int], first_deferred_axis: int) -> None:
        self.sizes = sizes
        self._get_size = sizes.__getitem__
        self._first_deferred_axis = first_deferred_axis
        self._occurrence_counts = [0] * len(sizes)
        for scope in leaves:
            for axis in scope:
                self._occurrence_counts[axis] += 1
        self.axes = leaves or [()]
        for axis, occurrence_count in enumerate(self._occurrence_counts):
            if sizes[axis] > 1:
                # An axis eliminated last gets an extra all-ones leaf, so that no earlier step sums it out.
                padding_count = max(2 - occurrence_count, int(axis >= first_deferred_axis))
                self.axes += [(axis,)] * padding_count
                self._occurrence_counts[axis] += padding_count
        self.layouts: list[Axes] = [()] * len(self.axes)
        self.tensor_sizes = [prod(map(self._get_size, scope)) for scope in self.axes]
        self.steps: list[ContractionStep] = []

    def absorb_vectors(self) -> list[int]:
        """Multiply each rank-1 leaf into the smallest other leaf with that axis, and return the remaining tensors.

        This is cheaper than multiplying it into a large intermediate result later.
        """
        vectors: dict[int, list[int]] = {}
        smallest_leaves: dict[int, int] = {}
        remaining: dict[int, int] = {}
        for leaf, scope in enumerate(self.axes):
            if len(scope) == 1 and scope[0] < self._first_deferred_axis:
                vectors.setdefault(scope[0], []).append(leaf)
                continue
            remaining[leaf] = leaf
            for axis in scope:
                if axis not in smallest_leaves or self.tensor_sizes[leaf] < self.tensor_sizes[smallest_leaves[axis]]:
                    smallest_leaves[axis] = leaf
        for axis in sorted(vectors):
            vector, *others = vectors[axis]
            for other in others:
                vector = self.contract_pair(vector, other)
            if axis in smallest_leaves:
                remaining[smallest_leaves[axis]] = self.contract_pair(vector, remaining[smallest_leaves[axis]])
            else:
                remaining[vector] = vector
        return list(remaining.values())

    def contract_bucket(self, tensors: list[int]) -> int:
        """Contract `tensors` greedily, cheapest pair first. Above `MAX_PAIRWISE_CANDIDATES`, merge by size."""
        if len(tensors) > MAX_PAIRWISE_CANDIDATES:
            tensors.sort(key=lambda tensor: (self.tensor_sizes[tensor], sorted(self.axes[tensor])), reverse=True)
            while len(tensors) > MAX_PAIRWISE_CANDIDATES:
                tensors.append(self.contract_pair(tensors.pop(), tensors.pop()))
        while len(tensors) > 2:
            first, second = min(combinations(tensors, 2), key=self._compute_pair_cost)
            tensors.remove(first)
            tensors.remove(second)
            tensors.append(self.contract_pair(first, second))
        return self.contract_pair(*tensors) if len(tensors) == 2 else tensors[0]

    def _compute_pair_cost(self, pair: tuple[int, int]) -> int:
        return prod(map(self._get_size, {*self.axes[pair[0]], *self.axes[pair[1]]}))

    def contract_pair(self, left: int, right: int) -> int:
        axes, tensor_sizes, occurrence_counts, sizes = self.axes, self.tensor_sizes, self._occurrence_counts, self.sizes
        # The kernel's inner loop runs over the columns, so the larger tensor is the right operand.
        if tensor_sizes[left] > tensor_sizes[right]:
            left, right = right, left
        column_axes = sorted(axes[right])
        batch_axes, row_axes, inner_axes = [], [], []
        batch = rows = inner = 1
        for axis in sorted(axes[left]):
            if axis not in column_axes:
                row_axes.append(axis)
                rows *= sizes[axis]
                continue
            column_axes.remove(axis)
            occurrence_counts[axis] -= 1
            if occurrence_counts[axis] > 1:
                batch_axes.append(axis)
                batch *= sizes[axis]
            else:
                inner_axes.append(axis)
                inner *= sizes[axis]
        columns = tensor_sizes[right] // (batch * inner)
        self.layouts[left] = (*batch_axes, *row_axes, *inner_axes)
        self.layouts[right] = (*batch_axes, *inner_axes, *column_axes)
        self.steps.append(ContractionStep(left, right, batch, rows, inner, columns))
        axes.append((*batch_axes, *row_axes, *column_axes))
        self.layouts.append(())
        tensor_sizes.append(batch * rows * columns)
        return len(axes) - 1
