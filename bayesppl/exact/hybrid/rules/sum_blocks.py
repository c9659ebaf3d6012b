"""Summation over a connected set of discrete variables, as one factor graph or as a batch of independent rows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import reduce

import numpy as np

from bayesppl.errors import build_no_exact_answer_error
from bayesppl.exact.contraction.factor_graph import FactorGraph
from bayesppl.exact.contraction.sampling import draw_categorical
from bayesppl.exact.hybrid.model.evaluator import (
    Assignment,
    FactorEvaluator,
    compute_log_sum_exp,
    sum_by_index,
    sum_over_elements,
)
from bayesppl.exact.hybrid.model.nodes import (
    EMPTY_INDEX,
    ElementIndices,
    Factor,
    LoweredModel,
    convert_to_slice,
    find_indices,
)
from bayesppl.exact.hybrid.rules.base import Cost, FactorInputs
from bayesppl.spec.ir.expressions import Reference

MAX_UNROLLED_FACTORS = 50_000
_MAX_UNROLLED_CELLS = 10**8

# Posterior probabilities by variable, with axes (state, batch, element).
type Marginals = dict[str, np.ndarray]
# State indices by variable, with axes (draw, element).
type StateDraws = dict[str, np.ndarray]


def build_grid_evaluator(
    factor: Factor, inputs: Sequence[Reference], element_indices: ElementIndices, assignment: Assignment
) -> FactorEvaluator:
    """Return an evaluator with one leading state axis for each of `inputs`.

    An input element that is not in `element_indices` keeps its assigned value along its axis.
    """
    grids = {}
    for axis, reference in enumerate(inputs):
        domain, indices = assignment.model.get_domain(reference.name), factor.input_indices[reference]
        grid = np.arange(domain.start, domain.stop, dtype=float).reshape(-1, *[1] * (len(inputs) - axis + 1))
        is_summed = find_indices(element_indices[reference.name], indices) >= 0
        if not is_summed.all():
            grid = np.where(is_summed, grid, assignment.get_values(reference.name, indices))
        grids[reference] = grid
    return FactorEvaluator(factor, assignment, grids)


class SumBlock(ABC):
    """A set of discrete variables and all factors that read them.

    Attributes:
        cost: The cost of `compute_sum` per batch member.
        cardinalities: The number of states of each variable.
    """

    cost: Cost

    def __init__(self, model: LoweredModel, element_indices: ElementIndices, factors: FactorInputs) -> None:
        self.factors = factors
        self.cardinalities = {ref.name: len(model.get_domain(ref.name)) for refs in factors.values() for ref in refs}
        self.element_indices = {name: element_indices[name] for name in self.cardinalities}

    @abstractmethod
    def compute_sum(self, assignment: Assignment, compute_marginals: bool) -> tuple[np.ndarray, Marginals]:
        """Return the log of the sum with axes (batch,), and the marginals if `compute_marginals`."""

    @abstractmethod
    def draw_states(self, assignment: Assignment, members: np.ndarray, rng: np.random.Generator) -> StateDraws:
        """Return one joint posterior draw for each of the batch `members` (draw,)."""

    def _get_state_shape(self, factor: Factor) -> tuple[int, ...]:
        return tuple(self.cardinalities[reference.name] for reference in self.factors[factor])

    def _count_factor_cells(self) -> int:
        return sum(math.prod(self._get_state_shape(factor)) * len(factor.element_indices) for factor in self.factors)

    def _compute_log_table(self, factor: Factor, assignment: Assignment) -> np.ndarray:
        """Return the log factor with axes (*states, batch, element). The last two may have length 1."""
        evaluator = build_grid_evaluator(factor, self.factors[factor], self.element_indices, assignment)
        log_table = evaluator.compute_log_factor()
        return np.broadcast_to(log_table, (*self._get_state_shape(factor), *log_table.shape[-2:]))


class UnrolledSum(SumBlock):
    """Makes each element a variable of one factor graph."""

    def __init__(self, model: LoweredModel, element_indices: ElementIndices, factors: FactorInputs) -> None:
        super().__init__(model, element_indices, factors)
        if (cell_count := self._count_factor_cells()) > _MAX_UNROLLED_CELLS:  # Planning such a graph takes seconds.
            raise build_no_exact_answer_error(
                f"the tables of the discrete variables have more than {_MAX_UNROLLED_CELLS:.0e} cells"
            )
        elements = [(name, index) for name, indices in self.element_indices.items() for index in indices.tolist()]
        # By factor: the distinct tuples of input elements, and the tuple that each of its elements reads.
        self._input_tuples = {}
        for factor, inputs in factors.items():
            tuples = np.column_stack(np.broadcast_arrays(*(factor.input_indices[reference] for reference in inputs)))
            self._input_tuples[factor] = (
                np.unique(tuples, axis=0, return_inverse=True) if len(tuples) > 1 else (tuples, EMPTY_INDEX)
            )
        if sum(len(tuples) for tuples, _ in self._input_tuples.values()) > MAX_UNROLLED_FACTORS:
            raise build_no_exact_answer_error(
                f"the discrete variables are connected by more than {MAX_UNROLLED_FACTORS:,} factors"
            )
        variable_ids = {element: variable_id for variable_id, element in enumerate(elements)}
        self._scopes = {
            factor: [
                [variable_ids.get((ref.name, index)) for ref, index in zip(factors[factor], indices, strict=True)]
                for indices in tuples.tolist()
            ]
            for factor, (tuples, _) in self._input_tuples.items()
        }
        scopes = [
            [v for v in dict.fromkeys(scope) if v is not None] for group in self._scopes.values() for scope in group
        ]
        self._sizes = [self.cardinalities[name] for name, _ in elements]
        self._graph = FactorGraph([*([v] for v in range(len(elements))), *filter(None, scopes)], self._sizes)
        self.cost = Cost(cell_count + self._graph.flop_count // 4, cell_count)

    def _compute_graph_tables(self, assignment: Assignment) -> tuple[list[np.ndarray], np.ndarray]:
        """Return the log tables (batch, *scope) of the graph, and the log of the remaining factor (batch,)."""
        tables, log_constant = [np.zeros((1, size)) for size in self._sizes], np.zeros(assignment.batch_size)
        for factor, (tuples, inverse) in self._input_tuples.items():
            log_table = self._compute_log_table(factor, assignment)
            if len(tuples) > 1:
                log_table = sum_by_index(log_table, inverse.ravel(), len(tuples))
            else:
                log_table = sum_over_elements(log_table, factor)[..., None]
            for table, scope in zip(np.moveaxis(log_table, (-1, -2), (0, 1)), self._scopes[factor], strict=True):
                table = table[:, *(0 if v is None else slice(None) for v in scope)]
                variables = [v for v in scope if v is not None]
                if len(set(variables)) < len(variables):  # Several references read one element: take the diagonal.
                    axes = [variables.index(v) + 1 for v in variables]
                    table = np.einsum(table, [0, *axes], [0, *dict.fromkeys(axes)])
                if table.ndim > 1:
                    tables.append(table)
                else:
                    log_constant = log_constant + table
        return tables, log_constant

    def draw_states(self, assignment: Assignment, members: np.ndarray, rng: np.random.Generator) -> StateDraws:
        states = self._graph.draw_states(self._compute_graph_tables(assignment)[0], members, rng)
        offsets = np.cumsum(list(map(len, self.element_indices.values())))
        return dict(zip(self.element_indices, np.split(states.T, offsets[:-1], axis=1), strict=True))

    def compute_sum(self, assignment: Assignment, compute_marginals: bool) -> tuple[np.ndarray, Marginals]:
        tables, log_constant = self._compute_graph_tables(assignment)
        targets = range(len(self._sizes) * compute_marginals)
        log_sum, element_marginals = self._graph.compute_marginals(tables, targets, log_space=True)
        remaining = iter(element_marginals)
        marginals = {
            name: np.stack([next(remaining).T for _ in indices], -1)
            for name, indices in (self.element_indices.items() if compute_marginals else ())
        }
        return log_sum + log_constant, marginals


class PlateSum(SumBlock):
    """Variables of one plate, summed over a common set of rows.

    In these rows, an element that has a value is summed too, as a padding variable that no factor reads.

    Attributes:
        rows: The sorted plate indices that any factor reads.
    """

    def __init__(self, model: LoweredModel, element_indices: ElementIndices, factors: FactorInputs) -> None:
        super().__init__(model, element_indices, factors)
        node = model.nodes[next(iter(self.cardinalities))]
        self._in_plate = {factor for factor in factors if factor.node.plate == node.plate}
        factor_rows = {
            factor: factor.element_indices if factor in self._in_plate else factor.input_indices[inputs[0]]
            for factor, inputs in factors.items()
        }
        is_used = np.zeros(node.size, dtype=bool)
        for factor, inputs in factors.items():
            for indices in (factor_rows[factor], *(factor.input_indices[reference] for reference in inputs)):
                is_used[convert_to_slice(indices) if factor in self._in_plate else indices] = True
        self.rows = np.flatnonzero(is_used)
        self._row_positions = factor_rows
        if not is_used.all():
            self._row_positions = {factor: find_indices(self.rows, rows) for factor, rows in factor_rows.items()}

    def _sum_by_row(self, factor: Factor, log_table: np.ndarray) -> np.ndarray:
        """Convert the last axis of `log_table` from the factor's elements to `rows`."""
        positions = self._row_positions[factor]
        if factor not in self._in_plate:
            return sum_by_index(log_table, positions, len(self.rows))
        if len(positions) == len(self.rows):
            return log_table
        padded = np.zeros((*log_table.shape[:-1], len(self.rows)))
        padded[..., positions] = log_table
        return padded

    def _compute_log_padding(self, row_counts: np.ndarray | None = None) -> float:
        """Return the log of the constant factor that the padding variables contribute to the sum."""

        def count_rows(indices: np.ndarray) -> float:
            return len(indices) if row_counts is None else row_counts[indices].sum()

        return sum(
            (count_rows(self.rows) - count_rows(self.element_indices[name])) * math.log(cardinality)
            for name, cardinality in self.cardinalities.items()
        )

    def _remove_padding(self, name: str, values: np.ndarray) -> np.ndarray:
        """Convert the last axis of `values` from `rows` to the summed elements of `name`."""
        indices = self.element_indices[name]
        return values if len(indices) == len(self.rows) else values[..., find_indices(self.rows, indices)]


class IndependentSum(PlateSum):
    """Sums conditionally independent rows as one batch. `row_counts` gives the multiplicity of each row."""

    def __init__(
        self,
        model: LoweredModel,
        element_indices: ElementIndices,
        factors: FactorInputs,
        row_counts: np.ndarray | None,
    ) -> None:
        super().__init__(model, element_indices, factors)
        self._row_counts = row_counts
        variable_ids = {name: variable_id for variable_id, name in enumerate(self.cardinalities)}
        scopes = [[v] for v in variable_ids.values()]
        scopes += [[variable_ids[reference.name] for reference in inputs] for inputs in factors.values()]
        self._graph = FactorGraph(scopes, list(self.cardinalities.values())) if len(variable_ids) > 1 else None
        cell_count = self._count_factor_cells()
        self.cost = Cost(cell_count + (self._graph.flop_count * len(self.rows) // 4 if self._graph else 0), cell_count)

    def _compute_row_tables(self, assignment: Assignment) -> list[np.ndarray]:
        """Return the log table of each factor, with axes that broadcast to (*states, batch, row)."""
        return [self._sum_by_row(factor, self._compute_log_table(factor, assignment)) for factor in self.factors]

    def _flatten_tables(self, tables: Sequence[np.ndarray], shape: tuple[int, int]) -> list[np.ndarray]:
        """Return the log tables of the graph, whose cases are the flattened `shape` (batch, row)."""
        flat_tables = [np.zeros((1, cardinality)) for cardinality in self.cardinalities.values()]
        for table in tables:
            flat_table = np.broadcast_to(table, (*table.shape[:-2], *shape)).reshape(*table.shape[:-2], -1)
            flat_tables.append(np.moveaxis(flat_table, -1, 0))
        return flat_tables

    def draw_states(self, assignment: Assignment, members: np.ndarray, rng: np.random.Generator) -> StateDraws:
        tables, shape = self._compute_row_tables(assignment), (assignment.batch_size, len(self.rows))
        cases = members[:, None] * len(self.rows) + np.arange(len(self.rows))
        if self._graph is None:
            log_joint = reduce(np.add, tables)
            weights = np.broadcast_to(np.exp(log_joint - log_joint.max(axis=0)), (len(log_joint), *shape))
            states = draw_categorical(weights.reshape(len(weights), -1), cases, rng)[None]
        else:
            states = self._graph.draw_states(self._flatten_tables(tables, shape), cases.ravel(), rng)
        return {
            name: self._remove_padding(name, drawn.reshape(cases.shape))
            for name, drawn in zip(self.cardinalities, states, strict=True)
        }

    def compute_sum(self, assignment: Assignment, compute_marginals: bool) -> tuple[np.ndarray, Marginals]:
        tables, shape = self._compute_row_tables(assignment), (assignment.batch_size, len(self.rows))
        probabilities: list[np.ndarray] = []
        if self._graph is None:
            log_joint = reduce(np.add, tables)
            log_sums = compute_log_sum_exp(log_joint, 0)
            if compute_marginals:
                probabilities = [np.broadcast_to(np.exp(log_joint - log_sums), (len(log_joint), *shape))]
        else:
            flat_tables = self._flatten_tables(tables, shape)
            targets = range(len(self.cardinalities) * compute_marginals)
            log_sums, flat_marginals = self._graph.compute_marginals(flat_tables, targets, log_space=True)
            log_sums = log_sums.reshape(shape)
            probabilities = [marginal.T.reshape(-1, *shape) for marginal in flat_marginals]
        weights = np.ones(len(self.rows)) if self._row_counts is None else self._row_counts[self.rows]
        marginals = {
            name: self._remove_padding(name, marginal)
            for name, marginal in zip(self.cardinalities, probabilities, strict=False)
        }
        return (log_sums * weights).sum(axis=-1) - self._compute_log_padding(self._row_counts), marginals
