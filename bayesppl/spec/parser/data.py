"""Decoding of `data` into covariates and observations of plate elements."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from bayesppl.errors import BayespplError, format_unknown_name_error
from bayesppl.spec.ir.data import Data, Levels, Observations
from bayesppl.spec.ir.evidence import Evidence
from bayesppl.spec.ir.plates import ROW_PLATE, Plate
from bayesppl.spec.ir.variables import Variable
from bayesppl.spec.parser.evidence import check_observable, read_interval
from bayesppl.spec.parser.locations import SourceLocation
from bayesppl.spec.parser.plates import require_label
from bayesppl.tabular.row_batch import RowBatch

BOUND_KEYS = {">": "above", ">=": "at_least", "<": "below", "<=": "at_most"}


class DataReader:
    """Decodes the columns of `data` on demand. `rows` is None without data; `plates` are the declared plates."""

    def __init__(self, rows: RowBatch | None, plates: Mapping[str, Plate]) -> None:
        self._rows, self.plates = rows, plates
        self._levels: dict[str, Levels] = {}
        self._numbers: dict[str, np.ndarray] = {}
        self._row_positions: dict[str, np.ndarray] = {}
        self._nestings: dict[tuple[str, str], np.ndarray | None] = {}
        self.columns: tuple[str, ...] = () if rows is None else rows.column_names

    @property
    def rows(self) -> RowBatch:
        if self._rows is None:
            raise BayespplError("there is no `data`")
        return self._rows

    def _make_cell_error(self, row: int, column: str, problem: str) -> BayespplError:
        return SourceLocation(self.rows.format_location(row, column)).make_error(problem)

    def _check_no_missing(self, column: str, is_missing: np.ndarray) -> None:
        if is_missing.any():
            raise self._make_cell_error(
                int(is_missing.argmax()), column, "a covariate cannot be missing; fill it in, or drop the row"
            )

    def read_levels(self, column: str) -> Levels:
        """Decode a categorical column, which must have no missing values."""
        if column not in self.columns:
            raise BayespplError(
                format_unknown_name_error("the data has no column", column, self.columns, "Its columns")
            )
        if column not in self._levels:
            self._levels[column] = Levels(*self.rows.decode_levels(column))
            self._check_no_missing(column, self._levels[column].codes < 0)
        return self._levels[column]

    def read_numbers(self, column: str) -> np.ndarray:
        """Decode a numeric column, which must have no missing values."""
        if column not in self._numbers:
            self._numbers[column] = self.rows.decode_numbers(column)
            self._check_no_missing(column, np.isnan(self._numbers[column]))
        return self._numbers[column]

    def get_plate(self, name: str) -> Plate:
        """Return a declared plate, the plate of the rows, or the plate of the levels of a column."""
        if name in self.plates:
            return self.plates[name]
        if self._rows is None:
            raise BayespplError(
                format_unknown_name_error("there is no data and no plate", name, self.plates, "The plates")
            )
        return Plate(name, range(len(self.rows)) if name == ROW_PLATE else self.read_levels(name).labels, True)

    def has_row_positions(self, plate: Plate) -> bool:
        """Return whether each row has a position on `plate`."""
        return plate.is_from_data or plate.name in self.columns

    def read_row_positions(self, plate: Plate) -> np.ndarray:
        """Return the position of each row on `plate`."""
        if plate.name == ROW_PLATE:
            return np.arange(len(self.rows))
        if plate.is_from_data:
            return self.read_levels(plate.name).codes
        if plate.name not in self._row_positions:
            self._row_positions[plate.name] = self.match_labels(plate.name, plate, f"the plate {plate.name}")
        return self._row_positions[plate.name]

    def match_labels(self, column: str, plate: Plate, owner: str) -> np.ndarray:
        """Return the position on `plate`, an axis of `owner`, of the label in each row of `column`."""
        levels, positions = self.read_levels(column), []
        for label, row in zip(levels.labels, np.unique(levels.codes, return_index=True)[1].tolist(), strict=True):
            with SourceLocation(self.rows.format_location(row, column)):
                positions.append(require_label(plate, label, owner))
        return np.array(positions)[levels.codes]

    def find_first_rows(self, plate: Plate) -> np.ndarray:
        """Return the first row at each position of `plate`. A position without any row is an error."""
        positions, first_rows = np.unique(self.read_row_positions(plate), return_index=True)
        for position in np.setdiff1d(np.arange(plate.size), positions):
            raise BayespplError(f"the data has no row with {plate.name}={plate.labels[position]}; add one")
        return first_rows

    def find_nesting(self, inner: Plate, outer: Plate) -> np.ndarray | None:
        """Return the position on `outer` of each position on `inner`, or None unless the rows determine it."""
        if outer.name == ROW_PLATE or not (self.has_row_positions(inner) and self.has_row_positions(outer)):
            return None
        if inner.name == ROW_PLATE:
            return self.read_row_positions(outer)
        if (key := (inner.name, outer.name)) not in self._nestings:
            inner_positions, outer_positions = self.read_row_positions(inner), self.read_row_positions(outer)
            targets = np.full(inner.size, -1)
            targets[inner_positions] = outer_positions
            is_nested = targets.min() >= 0 and np.array_equal(targets[inner_positions], outer_positions)
            self._nestings[key] = targets if is_nested else None
        return self._nestings[key]

    def describe_variation(self, column: str, values: np.ndarray, plate: Plate) -> str:
        """Name two rows at one position of `plate` that differ in `column`, whose decoded cells are `values`."""
        positions = self.read_row_positions(plate)
        first_rows = self.find_first_rows(plate)[positions]
        row = int((values != values[first_rows]).argmax())
        cells = " and ".join(
            f"{self.rows.get_cell_text(number, column)} ({self.rows.format_location(number)})"
            for number in (int(first_rows[row]), row)
        )
        return f"{plate.name} {plate.labels[positions[row]]} has {column} {cells}"

    def read_covariates(self, variables: Iterable[Variable]) -> Data:
        """Decode every column that `variables` use as an input, a subscript or a plate."""
        variables = list(variables)
        observed_elements = {variable.name: self._map_observation_column(variable) for variable in variables}
        observed_elements |= self._map_component_columns(variables)
        for variable in variables:
            for reference in variable.inputs:
                if reference.kind == "column":
                    (self.read_levels if reference.states else self.read_numbers)(reference.name)
        return Data(len(self.rows), dict(self._numbers), dict(self._levels), observed_elements)

    def _map_component_columns(self, variables: Sequence[Variable]) -> dict[str, dict[str, np.ndarray]]:
        """Map the columns that are named after the labels of a variable's last axis, if no column gives that axis."""
        variable_names = {variable.name for variable in variables}
        candidates = {
            variable.name: {
                label: position
                for position, label in enumerate(variable.axes[-1].labels)
                if isinstance(label, str) and label in self.columns and label not in variable_names
            }
            for variable in variables
            if len(variable.axes) > 1 and all(map(self.has_row_positions, variable.axes[:-1]))
            if not self.has_row_positions(variable.axes[-1])
        }
        owners: dict[str, Variable] = {}
        for variable in variables:  # Of two variables with the same labels, the column observes the descendant.
            for column in candidates.get(variable.name, ()):
                if column in owners and owners[column].name not in _find_ancestors(variable, variables):
                    raise BayespplError(
                        f"{self.rows.origin}: the column {column} could observe {owners[column].name} or "
                        f"{variable.name}; give them different labels"
                    )
                owners[column] = variable
        mappings: dict[str, dict[str, np.ndarray]] = {}
        for column, variable in owners.items():
            positions = [
                *map(self.read_row_positions, variable.axes[:-1]),
                np.asarray(candidates[variable.name][column]),
            ]
            mappings.setdefault(variable.name, {})[column] = np.ravel_multi_index(positions, variable.shape)
        return mappings

    def _map_observation_column(self, variable: Variable) -> dict[str, np.ndarray]:
        """Return the column named after `variable`, if any, with the element that each row observes."""
        if variable.name not in self.columns:
            return {}
        if not variable.axes or not all(map(self.has_row_positions, variable.axes)):
            problem = "has a plate that is not a column" if variable.axes else "is a scalar"
            remedy = "name one column after each of its `components`" if variable.event_plate else "give it `per: row`"
            raise BayespplError(
                f"{self.rows.origin}: the data has a column {variable.name}, but that variable {problem}; "
                f"{remedy}, or rename the column"
            )
        positions = tuple(map(self.read_row_positions, variable.axes))
        return {variable.name: np.ravel_multi_index(positions, variable.shape) if positions[1:] else positions[0]}

    def read_observations(self, variable: Variable, data: Data | None) -> Observations:
        """Decode the observations of a plated variable. An element that no column covers is unobserved."""
        values, partial = np.full(variable.size, np.nan), dict[int, Evidence]()
        for column, elements in data.observed_elements[variable.name].items() if data else ():
            cells = (self._read_state_column if variable.states else self._read_numeric_column)(variable, column)
            if variable.plate == ROW_PLATE:
                return cells
            observed_rows = np.flatnonzero(~np.isnan(cells.values))
            values[elements[observed_rows]] = cells.values[observed_rows]
            differing_rows = observed_rows[values[elements[observed_rows]] != cells.values[observed_rows]].tolist()
            for row, evidence in cells.partial.items():
                element = int(elements[row])
                if partial.setdefault(element, evidence) != evidence or not np.isnan(values[element]):
                    differing_rows.append(row)
            for row in differing_rows:
                label = variable.element_labels[elements[row]]
                raise self._make_cell_error(
                    row, column, f"{variable.name} has one value for {label}, but its rows differ; make them equal"
                )
        return Observations(values, partial)

    def _read_state_column(self, variable: Variable, column: str) -> Observations:
        codes = self.rows.decode_states(column, variable.states)
        return Observations(np.where(codes < 0, np.nan, codes), {})

    def _read_numeric_column(self, variable: Variable, column: str) -> Observations:
        values, bounds_by_row = self.rows.decode_censored_numbers(column)
        # Checking one cell suffices: the first non-integer of an integer variable, or else the first non-missing.
        row = int((values % 1 > 0 if variable.is_integer else values == values).argmax())
        if not np.isnan(values[row]):
            with SourceLocation(self.rows.format_location(row, column)):
                check_observable(variable, float(values[row]))
        evidence_by_bounds: dict[object, Evidence] = {}
        for row, bounds in bounds_by_row.items():
            if bounds not in evidence_by_bounds:
                with SourceLocation(self.rows.format_location(row, column)):
                    limits = {BOUND_KEYS[operator]: limit for operator, limit in bounds}
                    evidence_by_bounds[bounds] = read_interval(variable, limits)
        return Observations(values, {row: evidence_by_bounds[bounds] for row, bounds in bounds_by_row.items()})


def _find_ancestors(variable: Variable, variables: Sequence[Variable]) -> set[str]:
    """Return the names of the ancestors of `variable` among `variables`, which are in topological order."""
    names = set(variable.parents)
    for candidate in reversed(variables):
        if candidate.name in names:
            names.update(candidate.parents)
    return names
