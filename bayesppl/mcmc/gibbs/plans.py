"""Compilation of blocks and their elimination orders into the flat arrays of a BlockPlan."""

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from bayesppl.mcmc.gibbs.kernels import IS_EFFECT, BlockPlan
from bayesppl.mcmc.gibbs.layout import FactorLayout, compute_strides


def plan_blocks(layout: FactorLayout, blocks: Iterable[Sequence[int]]) -> BlockPlan:
    """Plan a Gibbs sweep. Each block lists its variables in elimination order, and is conditioned on all others."""
    builder = _PlanBuilder(layout)
    for block in blocks:
        builder.add_block(block, sorted({index for variable in block for index in layout.incidence[variable]}))
    return builder.build_plan()


def plan_independence_proposal(layout: FactorLayout) -> BlockPlan:
    """Plan a sequential proposal, as in likelihood weighting: each variable is conditioned on lower indices only."""
    builder, sizes = _PlanBuilder(layout), layout.sizes
    last_variables = [max((v for v in scope if sizes[v] > 1), default=-1) for scope in layout.scopes]
    for variable in layout.variables:
        builder.add_block([variable], [k for k in layout.incidence[variable] if last_variables[k] == variable])
    return builder.build_plan()


class _TableReference(NamedTuple):
    table_index: int
    offset: int
    scope: Sequence[int]


class _PlanBuilder:
    """Accumulates the rows of a BlockPlan. `ranks` maps a block's variables to their elimination positions."""

    def __init__(self, layout: FactorLayout) -> None:
        self.layout, self.sizes, self.offsets = layout, layout.sizes, layout.offsets.tolist()
        self.blocks: list[tuple[int, ...]] = []
        self.steps: list[tuple[int, ...]] = []
        self.inputs: list[tuple[int, ...]] = []
        self.axes: list[tuple[int, int]] = []
        self.digits: list[tuple[int, int]] = []
        self.carries: list[int] = []
        self.noisy_ors: list[tuple[int, ...]] = []
        self.members: list[tuple[int, int, int]] = []
        self.next_cdf_offset = self.next_table = self.next_offset = 0

    def build_plan(self) -> BlockPlan:
        return BlockPlan(
            blocks=stack_rows(self.blocks, 4),
            steps=stack_rows(self.steps, 11),
            inputs=stack_rows(self.inputs, 6),
            axes=stack_rows(self.axes, 2),
            digits=stack_rows(self.digits, 2),
            carries=np.array(self.carries, np.int64),
            noisy_ors=stack_rows(self.noisy_ors, 9),
            members=stack_rows(self.members, 3),
        )

    def add_block(self, order: Sequence[int], table_indices: Iterable[int]) -> None:
        first_step, first_noisy_or = len(self.steps), len(self.noisy_ors)
        # All blocks reuse the workspace region that follows the model's tables.
        self.next_table, self.next_offset = len(self.offsets) - 1, self.offsets[-1]
        ranks = {variable: rank for rank, variable in enumerate(order)}
        buckets: list[list[_TableReference]] = [[] for _ in order]
        for table_index in table_indices:
            if table_index < len(self.layout.factors):
                table = _TableReference(table_index, self.offsets[table_index], self.layout.scopes[table_index])
            else:
                table = self._add_noisy_or(table_index, ranks)
            buckets[min([ranks[v] for v in table.scope if v in ranks])].append(table)
        for variable, bucket in zip(order, buckets, strict=True):
            message = self._add_step(variable, bucket, ranks)
            if message.scope:
                buckets[ranks[message.scope[-1]]].append(message)
        self.blocks.append((first_step, len(self.steps), first_noisy_or, len(self.noisy_ors)))

    def _allocate_table(self, scope: Sequence[int]) -> _TableReference:
        table = _TableReference(self.next_table, self.next_offset, scope)
        self.next_table += 1
        self.next_offset += prod([self.sizes[variable] for variable in scope])
        return table

    def _add_noisy_or(self, table_index: int, ranks: Mapping[int, int]) -> _TableReference:
        position = table_index - len(self.layout.factors)
        noisy_or, first_table = self.layout.noisy_ors[position], self.layout.first_inhibition_tables[position]
        inhibition_offsets = [*self.offsets[first_table : first_table + len(noisy_or.causes)], IS_EFFECT]
        members = [(v, self.sizes[v], offset) for v, offset in zip(noisy_or.scope, inhibition_offsets, strict=False)]
        inner_members = [member for member in members if member[0] in ranks]
        first_member = len(self.members)
        self.members += [member for member in members if member[0] not in ranks] + inner_members
        table = self._allocate_table([member[0] for member in inner_members])
        dense_columns = (table.table_index, table.offset, self.next_offset - table.offset)
        effect_columns = (table_index, self.offsets[table_index], noisy_or.log_values.shape[1])
        member_columns = (first_member, len(self.members) - len(inner_members), len(self.members))
        self.noisy_ors.append(dense_columns + effect_columns + member_columns)
        return table

    def _add_step(self, variable: int, bucket: list[_TableReference], ranks: Mapping[int, int]) -> _TableReference:
        sizes = self.sizes
        # The variable that is eliminated next becomes the message's last, contiguous axis.
        neighbors = {v for table in bucket for v in table.scope if v in ranks and v != variable}
        separator = sorted(neighbors, key=ranks.__getitem__)
        first_input, first_digit, first_carry = len(self.inputs), len(self.digits), len(self.carries)
        input_strides = [self._add_input(table, variable, ranks) for table in bucket]
        wraparound_offsets = [0] * len(bucket)
        for neighbor in separator:
            self.digits.append((sizes[neighbor], neighbor))
            for index, strides in enumerate(input_strides):
                stride = strides.get(neighbor, 0)
                self.carries.append(stride - wraparound_offsets[index])
                wraparound_offsets[index] += stride * (sizes[neighbor] - 1)
        message = self._allocate_table(separator[::-1])
        message_size = self.next_offset - message.offset
        input_columns = (first_input, len(self.inputs), first_digit, len(separator), first_carry)
        message_columns = (message_size, message.table_index, message.offset, self.next_cdf_offset)
        self.steps.append((variable, sizes[variable], *input_columns, *message_columns))
        self.next_cdf_offset += message_size * (sizes[variable] - 1)
        return message

    def _add_input(self, table: _TableReference, variable: int, ranks: Mapping[int, int]) -> dict[int, int]:
        """Append `table` as an input, and return the strides of its variables other than `variable`."""
        strides = compute_strides(table.scope, self.sizes)
        stride, first_outer_axis = strides.pop(variable), len(self.axes)
        self.axes += [axis for axis in strides.items() if axis[0] not in ranks]
        first_inner_axis = len(self.axes)
        self.axes += [axis for axis in strides.items() if axis[0] in ranks]
        axis_columns = (first_outer_axis, first_inner_axis, len(self.axes))
        self.inputs.append((table.table_index, table.offset, stride, *axis_columns))
        return strides


def stack_rows(rows: Sequence[Sequence[int]], column_count: int) -> np.ndarray:
    """Return `rows` as an int64 matrix, which has `column_count` columns even if `rows` is empty."""
    return np.array(rows, np.int64).reshape(len(rows), column_count)
