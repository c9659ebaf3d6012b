"""Extension of a scenario's data by unobserved rows, which leaves the model of the existing rows unchanged."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from bayesppl.errors import BayespplError
from bayesppl.spec.ir.data import Data, Observations
from bayesppl.spec.ir.expressions import Expression, NumericValue, Operation, Reduction, StateLookup, iter_leaves
from bayesppl.spec.ir.plates import ROW_PLATE, ConstantArray
from bayesppl.spec.ir.variables import (
    ConditionalDistribution,
    DeterministicCPD,
    DirichletCPD,
    ExpressionCPD,
    ParametricCPD,
    Variable,
    iter_expressions,
)
from bayesppl.spec.scenario import Scenario


@dataclass(frozen=True, eq=False)
class NewRows:
    """The covariates of `count` rows. Each column has axes (row,), and holds labels if the data's column does."""

    count: int
    columns: Mapping[str, np.ndarray]

    def select_rows(self, rows: np.ndarray) -> NewRows:
        """Return the rows at the indices `rows`."""
        return NewRows(len(rows), {name: column[rows] for name, column in self.columns.items()})


def is_row_variable(variable: Variable) -> bool:
    """Return whether the first axis of `variable` is the data's rows."""
    return bool(variable.axes) and variable.axes[0].name == ROW_PLATE and variable.axes[0].is_from_data


def list_covariates(data: Data) -> list[str]:
    """Return the columns that a new row must fill."""
    return list(dict.fromkeys([*data.numbers, *data.levels]))


def depends_on_row_order(scenario: Scenario) -> bool:
    """Return whether a variable reads the previous row or the row index."""
    variables = scenario.variables.values()
    return any(reference.kind in ("previous", "row") for variable in variables for reference in variable.inputs)


def append_rows(scenario: Scenario, rows: NewRows) -> Scenario:
    """Return `scenario` with `rows` after its data. Every existing element keeps its index and its distribution.

    A sum or mean over the rows or groups still covers the existing ones only. An unknown label of a grouping column
    adds a group.

    Raises:
        BayespplError: If a label has no row in a table, or the new rows would change an existing element.
    """
    import pandas as pd

    data = scenario.data
    assert data is not None
    columns = {
        **data.numbers,
        **{name: np.array(item.labels, object)[item.codes] for name, item in data.levels.items()},
    }
    frame = pd.DataFrame({name: np.concatenate([cells, rows.columns[name]]) for name, cells in columns.items()})
    if count_column := scenario.network.source.row_count_column:
        if count_column in columns:
            raise BayespplError(f"{count_column} is both `row_counts` and a covariate; give each its own column")
        counts = np.ones(data.row_count) if data.row_counts is None else data.row_counts
        frame[count_column] = np.append(counts, np.ones(rows.count))
    if frame.empty:  # A table needs a column.
        name = next(name for name, variable in scenario.variables.items() if variable.plate == ROW_PLATE)
        frame[name] = np.full(data.row_count + rows.count, np.nan)
    extended = scenario.observe(None).with_data(frame)
    cpds, observations = {}, {}
    for name, old in scenario.variables.items():
        new = extended.variables[name]
        _check_element_indices(old, new)
        if _has_reduction(old.cpd) or (old.initial_cpd and _has_reduction(old.initial_cpd)):
            cpds[name] = _freeze_reductions(old, new)
        if old.plate:
            values = np.append(scenario.observations[name].values, np.full(new.size - old.size, np.nan))
            observations[name] = Observations(values, scenario.observations[name].partial)
    return extended.replace_records(scenario.evidence, cpds, observations)


def _check_element_indices(old: Variable, new: Variable) -> None:
    is_table_resized = (
        isinstance(old.cpd, DirichletCPD) and old.cpd.prior.shape != getattr(new.cpd, "prior", old.cpd.prior).shape
    )
    if old.shape[1:] != new.shape[1:] or is_table_resized:
        raise BayespplError(
            f"the new rows add an entry to an inner axis of {old.name}; add them to `data` instead, and solve again"
        )


def _contains_reduction(expression: Expression) -> bool:
    return any(isinstance(leaf, Reduction) for leaf in iter_leaves(expression))


def _has_reduction(cpd: ConditionalDistribution) -> bool:
    return any(map(_contains_reduction, iter_expressions(cpd)))


def _freeze_reductions(old: Variable, new: Variable) -> ConditionalDistribution:
    """Return the CPD of `new`, with each reduction over a plate that has grown taken from `old`."""
    error = BayespplError(
        f"a sum or mean in {old.name} would change with the new rows; define it as a variable of its own"
    )
    if old.initial_cpd and _has_reduction(old.initial_cpd):
        raise error
    if old.shape == new.shape:
        return old.cpd

    def merge_expressions(old_part: Expression, new_part: Expression) -> Expression:
        if not _contains_reduction(old_part):
            return new_part
        if not _varies_along(old_part, old.axes[0].name):
            return old_part
        if isinstance(old_part, Operation) and isinstance(new_part, Operation) and old_part.name == new_part.name:
            return Operation(
                old_part.name, tuple(map(merge_expressions, old_part.operands, new_part.operands, strict=True))
            )
        if isinstance(old_part, Reduction) and not _covers_data_plate(old_part, new_part):
            return new_part
        raise error

    match old.cpd, new.cpd:
        case DeterministicCPD() as old_cpd, DeterministicCPD() as cpd:
            return replace(cpd, expression=merge_expressions(old_cpd.expression, cpd.expression))
        case ExpressionCPD() as old_table, ExpressionCPD() as table:
            pairs = zip(old_table.rows, table.rows, strict=False)
            return replace(table, rows=tuple(tuple(map(merge_expressions, *pair, strict=True)) for pair in pairs))
        case ParametricCPD(rows=old_rows), ParametricCPD() as parametric if len(old_rows) == len(parametric.rows):
            rows = [
                replace(
                    row,
                    parameters={
                        key: merge_expressions(old_row.parameters[key], value) for key, value in row.parameters.items()
                    },
                )
                for old_row, row in zip(old_rows, parametric.rows, strict=True)
            ]
            return replace(parametric, rows=tuple(rows))
    raise error


def _varies_along(expression: Expression, plate_name: str) -> bool:
    """Return whether a leaf of `expression` can differ between the positions of the reader's plate `plate_name`."""
    for leaf in iter_leaves(expression):
        if isinstance(leaf, ConstantArray) and plate_name in leaf.plates:
            return True
        if isinstance(leaf, NumericValue | StateLookup):
            index = leaf.reference.index
            if index is None or plate_name in index.plates:
                return True
    return False


def _covers_data_plate(old: Expression, new: Expression) -> bool:
    """Return whether a reduction within `old` is over the rows, or over a plate whose size differs in `new`."""
    old_plates, new_plates = (
        [leaf.plate for leaf in iter_leaves(item) if isinstance(leaf, Reduction)] for item in (old, new)
    )
    return old_plates != new_plates or any(plate.name.rstrip("'") == ROW_PLATE for plate in old_plates)
