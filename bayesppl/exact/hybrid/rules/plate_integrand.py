"""The integrand of each element of a plated variable: the product of the factors that read that element."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from bayesppl.exact.hybrid.distributions.base import LOG_DENSITY_FLOOR, BatchDistribution, Numeric
from bayesppl.exact.hybrid.model.affine import is_affine
from bayesppl.exact.hybrid.model.critical_expressions import SIGMOIDS, can_saturate
from bayesppl.exact.hybrid.model.evaluator import Assignment, FactorEvaluator
from bayesppl.exact.hybrid.model.nodes import Factor, LoweredModel, find_indices, slice_factor
from bayesppl.exact.hybrid.model.patterns import iterate_dependent_operations
from bayesppl.spec.ir.expressions import Expression, Reference

# Up to this many segments, a matrix product sums them faster than `reduceat` does.
_MAX_MATRIX_SEGMENTS = 64
_SIGMOID_LEVELS = np.array([-24.0, -14.0, -8.0, -3.0, 0.0, 3.0, 8.0, 14.0, 24.0])[:, None, None]


def select_members(assignment: Assignment, members: np.ndarray) -> Assignment:
    """Return the assignment of the batch members with indices `members`."""
    layers = {
        name: tuple((indices, values[members] if len(values) > 1 else values) for indices, values in pairs)
        for name, pairs in assignment.layers.items()
    }
    return replace(assignment, batch_size=len(members), layers=layers)


def find_group_positions(factor: Factor, reference: Reference, element_indices: np.ndarray) -> np.ndarray:
    """Return, for each element of `factor`, the position of its input among `element_indices`, or -1."""
    return np.broadcast_to(find_indices(element_indices, factor.input_indices[reference]), factor.element_indices.shape)


def _sum_segments(log_values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Sum the segments of the last axis that start at `offsets`. A log of zero may become any value below the floor."""
    element_count = log_values.shape[-1]
    if len(offsets) > _MAX_MATRIX_SEGMENTS:
        return np.add.reduceat(log_values, offsets, axis=-1)
    membership = np.repeat(np.eye(len(offsets)), np.diff(offsets, append=element_count), axis=0)
    sums = np.fmax(log_values, 2 * LOG_DENSITY_FLOOR).reshape(-1, element_count) @ membership
    return sums.reshape(*log_values.shape[:-1], -1)


class GroupFactors:
    """The factors that read the sorted `element_indices` of the variable `name`, sorted by group.

    A group is one of these elements, with the factor elements that read it. Its position in `element_indices` is its
    index on the `group` axis of an array. `factors` maps each factor to the reference through which it reads them.
    """

    def __init__(
        self, model: LoweredModel, name: str, element_indices: np.ndarray, factors: Mapping[Factor, Reference]
    ) -> None:
        self.model, self.name, self.element_indices = model, name, element_indices
        self._references: dict[Factor, Reference] = {}
        # Each entry: a factor, the group of each of its elements, and the offset of each distinct group.
        self._entries: list[tuple[Factor, np.ndarray, np.ndarray]] = []
        for factor, reference in factors.items():
            groups = find_group_positions(factor, reference, element_indices)
            if len(order := np.argsort(groups, kind="stable")[np.count_nonzero(groups < 0) :]):
                offsets = np.flatnonzero(np.diff(groups[order], prepend=-1))
                self._entries.append((slice_factor(model, factor, order), groups[order], offsets))
                self._references[self._entries[-1][0]] = reference

    @property
    def factor_element_count(self) -> int:
        return sum(len(groups) for _, groups, _ in self._entries)

    def select_groups(self, groups: np.ndarray) -> GroupFactors:
        """Return the factors of the sorted, distinct `groups`."""
        if len(groups) == len(self.element_indices):
            return self
        return GroupFactors(self.model, self.name, self.element_indices[groups], self._references)

    @cached_property
    def distinct(self) -> tuple[GroupFactors, np.ndarray]:
        """One group of each set with identical integrands, and the size of each set."""
        signatures: list[list[bytes]] = [[] for _ in self.element_indices]
        for index, (factor, groups, offsets) in enumerate(self._entries):
            features = [np.full(len(groups), index), *factor.columns.values(), *(factor.bounds or ())]
            features += [
                *(factor.weights[1] if factor.weights else ()),
                *([] if factor.counts is None else [factor.counts]),
            ]
            for reference, indices in factor.input_indices.items():
                node = self.model.nodes[reference.name]
                if reference != self._references[factor] and node.plate is not None and not node.is_table:
                    features += [
                        np.where(node.unknown_mask[indices], indices, -1),
                        np.nan_to_num(node.known_values[indices]),
                    ]
            table = np.column_stack(np.broadcast_arrays(*features))
            classes = np.unique(table, axis=0, return_inverse=True)[1]
            for group, members in zip(groups[offsets], np.split(classes, offsets[1:]), strict=True):
                signatures[group].append(np.append(index, np.sort(members)).tobytes())
        first_groups: dict[tuple[bytes, ...], int] = {}
        representatives = [first_groups.setdefault(tuple(parts), group) for group, parts in enumerate(signatures)]
        groups, counts = np.unique(representatives, return_counts=True)
        return self.select_groups(groups), counts

    def compute_log_density(
        self, assignment: Assignment, values: np.ndarray, is_prior_only: bool = False
    ) -> np.ndarray:
        """Return the log integrand at `values`. Both broadcast to (node, batch, group)."""
        total = np.zeros((len(values), assignment.batch_size, len(self.element_indices)))
        for factor, groups, offsets in self._entries:
            if is_prior_only and factor.node.name != self.name:
                continue
            is_complete, is_one_to_one = len(offsets) == total.shape[-1], len(offsets) == len(groups)
            inputs = (
                values if values.shape[-1] == 1 or (is_complete and is_one_to_one) else values.take(groups, axis=-1)
            )
            log_values = FactorEvaluator(factor, assignment, {self._references[factor]: inputs}).compute_log_factor()
            if not is_one_to_one:
                log_values = _sum_segments(np.broadcast_to(log_values, (*total.shape[:2], len(groups))), offsets)
            total[..., slice(None) if is_complete else groups[offsets]] += log_values
        return np.where((total > LOG_DENSITY_FLOOR) & (total < np.inf), total, -np.inf)

    @cached_property
    def _sigmoid_operands(self) -> list[tuple[int, Expression]]:
        """Each entry's index, with each affine operand of a sigmoid in an expression that can saturate."""
        return [
            (index, operation.operands[0])
            for index, (factor, _, _) in enumerate(self._entries)
            for expression in factor.lowered_cpd.expressions
            if can_saturate(expression, references := [self._references[factor]])
            for operation in iterate_dependent_operations(expression, references)
            if operation.name in SIGMOIDS and is_affine(operation.operands[0], references)
        ]

    def locate_transitions(self, assignment: Assignment) -> np.ndarray:
        """Return values (node, batch, group) that span the transition of each sigmoid; NaN for a group without it.

        Among the rows of a group, these are the lowest and the highest transition.
        """
        shape = len(self._sigmoid_operands), 2, len(_SIGMOID_LEVELS), assignment.batch_size, len(self.element_indices)
        transitions = np.full(shape, np.nan)
        for (index, operand), (lowest, highest) in zip(self._sigmoid_operands, transitions, strict=True):
            factor, groups, offsets = self._entries[index]
            at_zero, at_one = (
                FactorEvaluator(factor, assignment, {self._references[factor]: x}).evaluate_expression(operand)
                for x in (np.zeros((1, len(groups))), np.ones((1, len(groups))))
            )
            values = (_SIGMOID_LEVELS - at_zero) / (at_one - at_zero)
            lowest[..., groups[offsets]] = np.fmin.reduceat(values, offsets, axis=-1)
            highest[..., groups[offsets]] = np.fmax.reduceat(values, offsets, axis=-1)
        return transitions.reshape(-1, *shape[-2:])

    def evaluate_prior(self, assignment: Assignment, function: Callable[[BatchDistribution], Numeric]) -> np.ndarray:
        """Return `function` of each group's prior, with axes (batch, group)."""
        result = np.full((assignment.batch_size, len(self.element_indices)), np.nan)
        for factor, groups, _ in self._entries:
            if factor.node.name == self.name:
                for mask, distribution in FactorEvaluator(factor, assignment).iterate_distributions():
                    result[:, groups] = np.where(mask, function(distribution), result[:, groups])
        return result
