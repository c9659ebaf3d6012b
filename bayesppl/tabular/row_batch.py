"""A batch of table rows, with decoding of columns as states, numbers or group labels."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from bayesppl.errors import BayespplError, format_name_list, format_unknown_name_error
from bayesppl.tabular import number_parser
from bayesppl.tabular.columns import Column, factorize_column, find_blank_cells, is_series, split_numbers, take_cells
from bayesppl.tabular.header import Header
from bayesppl.tabular.text import (
    MISSING_VALUE_TOKENS,
    find_state_candidates,
    is_total_label,
    make_match_key,
    normalize_text,
)

_MISSING_INDEX = -1
_INVALID_INDEX = -2
_DECIMAL_MARK_SAMPLE_ROWS = 1000

logger = logging.getLogger("bayesppl")

# Row index -> one or two pairs of (comparison operator, threshold).
type CensoringBounds = dict[int, tuple[tuple[str, float], ...]]
type RowPositions = Sequence[int] | NDArray[np.intp]


@dataclass(frozen=True, eq=False)
class RowBatch:
    """A table, or a subset of its rows, stored as undecoded columns.

    Attributes:
        origin: The name of the source in error messages.
        header: The column names, matched to the expected names.
        columns: The cells of each column, in header order.
        positions: For each row, its line number in a file or its index in a Python object.
        location_template: Format string for a row's location, with the fields `origin` and `position`.
        decimal_mark: The decimal mark assumed for `1.234` if no other cell determines it. If empty, such a cell is
            an error.
    """

    origin: str
    header: Header
    columns: tuple[Column, ...]
    positions: RowPositions
    location_template: str = "{origin}:{position}"
    decimal_mark: str = "."

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def column_names(self) -> tuple[str, ...]:
        return self.header.names

    def format_location(self, row: int, column: str | None = None) -> str:
        """Return the source location of a row or cell, such as `data.csv:8, column y`."""
        location = self.location_template.format(origin=self.origin, position=self.positions[row])
        return location if column is None else f"{location}, column {column}"

    def get_cell_text(self, row: int, column: str) -> str:
        """Return the canonical text of one cell."""
        texts, codes = factorize_column(take_cells(self._get_column(column), np.array([row])))
        return texts[codes[0]]

    def decode_states(self, column: str, states: Sequence[str]) -> NDArray[np.intp]:
        """Decode a column as states of a discrete variable.

        Args:
            column: The column name.
            states: The state names of the variable.

        Returns:
            Indices into `states` with axes (row,), and -1 for missing cells.

        Raises:
            BayespplError: If a cell matches no state or several states.
        """
        return self.decode_compact_states(column, states).astype(np.intp)

    def decode_compact_states(self, column: str, states: Sequence[str]) -> NDArray[np.signedinteger]:
        """Like `decode_states`, but with the narrowest integer dtype. Arithmetic on the result may overflow."""
        texts, codes = factorize_column(self._get_column(column))
        index_by_code = [_decode_state(text, states) for text in texts]
        indices = np.array(index_by_code, np.min_scalar_type(-len(states) - 2)).take(codes)
        if _INVALID_INDEX in index_by_code and indices.min(initial=0) == _INVALID_INDEX:
            row = int(indices.argmin())
            problem = _format_state_error(column, texts[codes[row]], states)
            raise BayespplError(f"{self.format_location(row, column)}: {problem}")
        if is_series(self._get_column(column)):
            self._warn_about_na_states(column, states, indices)
        return indices

    def decode_numbers(self, column: str) -> NDArray[np.float64]:
        """Decode a column as numbers.

        Args:
            column: The column name.

        Returns:
            Values with axes (row,), and NaN for missing cells.

        Raises:
            BayespplError: If a cell is censored, ambiguous, infinite or not a number.
        """
        numbers, bounds = self.decode_censored_numbers(column)
        if bounds:
            raise self._make_cell_error(next(iter(bounds)), column, "is a bound, but this column takes plain numbers")
        return numbers

    def decode_censored_numbers(self, column: str) -> tuple[NDArray[np.float64], CensoringBounds]:
        """Decode a column as numbers, allowing censored cells such as `>3` and `>1 <=2`.

        Args:
            column: The column name.

        Returns:
            Values with axes (row,), NaN for missing and censored cells; and the bounds, such as `{5: ((">", 3.0),)}`
            for `>3` in row 5.

        Raises:
            BayespplError: If a cell is ambiguous, infinite or not a number.
        """
        numbers, unparsed_cells = split_numbers(self._get_column(column))
        bounds: CensoringBounds = {}
        if unparsed_cells is not None:
            texts, codes = factorize_column(unparsed_cells)
            if (plain_numbers := number_parser.parse_plain_numbers(texts)) is not None:
                parsed_numbers = plain_numbers[codes]
            else:
                parsed_numbers, bounds = self._parse_localized_numbers(column, texts, codes)
            numbers = np.fmax(numbers, parsed_numbers)
        if np.isinf(numbers).any():
            raise self._make_cell_error(int(np.isinf(numbers).argmax()), column, "is not a finite number")
        return numbers, bounds

    def decode_levels(self, column: str, warn_about_totals: bool = True) -> tuple[tuple[str, ...], NDArray[np.int32]]:
        """Decode a column as the levels of a grouping factor.

        Args:
            column: The column name.
            warn_about_totals: Whether to log a warning if the last row has a new label such as `Total`.

        Returns:
            The labels in order of first occurrence; and indices into them with axes (row,), -1 for empty cells.

        Raises:
            BayespplError: If two labels differ only in letter case or punctuation.
        """
        texts, codes = factorize_column(self._get_column(column))
        index_by_label: dict[str, int] = {}
        label_by_key: dict[str, str] = {}
        index_by_code = np.full(len(texts), _MISSING_INDEX, np.int32)
        for code, row in _find_first_occurrences(codes):
            if label := normalize_text(texts[code]):
                if (earlier_label := label_by_key.setdefault(make_match_key(label).rstrip("."), label)) != label:
                    problem = f"differs from {earlier_label!r} only in case or punctuation"
                    remedy = "use one spelling for one group, or clearly different labels for different groups"
                    raise self._make_cell_error(row, column, f"{problem}; {remedy}")
                index_by_code[code] = index_by_label.setdefault(label, len(index_by_label))
                if warn_about_totals and row == len(self) - 1 and is_total_label(label):
                    location = self.format_location(row, column)
                    logger.warning("%s: %r is read as a label, not as a row of totals", location, label)
        return tuple(index_by_label), index_by_code.take(codes)

    def drop_empty_rows(self) -> RowBatch:
        """Return the batch without the rows in which every cell is blank."""
        empty_rows = np.arange(len(self))
        for column in self.columns:
            cells = column if len(empty_rows) == len(self) else take_cells(column, empty_rows)
            empty_rows = empty_rows[find_blank_cells(cells)]
            if not len(empty_rows):
                return self
        return self.select_rows(np.delete(np.arange(len(self)), empty_rows))

    def select_rows(self, rows: slice | NDArray[np.intp]) -> RowBatch:
        """Return the rows selected by a slice or an index array, with their source positions."""
        positions = self.positions[rows] if isinstance(rows, slice) else np.asarray(self.positions)[rows]
        return replace(self, columns=tuple(take_cells(column, rows) for column in self.columns), positions=positions)

    @cached_property
    def _columns_by_name(self) -> dict[str, Column]:
        return dict(zip(self.column_names, self.columns, strict=True))

    def _get_column(self, name: str) -> Column:
        if name not in self._columns_by_name:
            problem = format_unknown_name_error("has no column", name, self.column_names, "Its columns")
            raise BayespplError(f"{self.origin}: {problem}")
        return self._columns_by_name[name]

    def _make_cell_error(self, row: int, column: str, problem: str) -> BayespplError:
        text = self.get_cell_text(row, column)
        return BayespplError(f"{self.format_location(row, column)}: {text[:200]!r} {problem}")

    def _warn_about_na_states(self, column: str, states: Sequence[str], indices: NDArray[np.signedinteger]) -> None:
        """Warn if pandas may have parsed a state such as `NA` or `None` as a missing value."""
        for index, state in enumerate(states):
            if state in MISSING_VALUE_TOKENS and (indices < 0).any() and not (indices == index).any():
                remedy = "if pandas parsed that state as a missing value, read with keep_default_na=False"
                logger.warning("%s, column %s: has empty cells and no %r; %s", self.origin, column, state, remedy)

    def _parse_localized_numbers(
        self, column: str, texts: list[str], codes: NDArray[np.integer]
    ) -> tuple[NDArray[np.float64], CensoringBounds]:
        """Parse each distinct text once, allowing locale separators, percentages, fractions and bounds."""
        value_by_code = np.full(len(texts), np.nan)
        bounds_by_code: CensoringBounds = {}
        decimal_marks = number_parser.infer_decimal_marks(texts)
        for code, row in _find_first_occurrences(codes):
            if normalize_text(texts[code]) not in MISSING_VALUE_TOKENS:
                bounds = tuple(
                    (
                        operator,
                        self._disambiguate_number(
                            number_parser.parse_number_candidates(text), decimal_marks, row, column
                        ),
                    )
                    for operator, text in number_parser.split_bounds(texts[code])
                )
                if bounds[0][0]:
                    bounds_by_code[code] = bounds
                else:
                    value_by_code[code] = bounds[0][1]
        censored_rows = np.flatnonzero(np.isin(codes, list(bounds_by_code)))
        pairs = zip(censored_rows.tolist(), codes[censored_rows].tolist(), strict=True)
        return value_by_code[codes], {row: bounds_by_code[code] for row, code in pairs}

    def _disambiguate_number(
        self, value_by_mark: dict[str, float], column_marks: set[str], row: int, column: str
    ) -> float:
        """Select a cell's value by the decimal mark of its column, else of the table, else `decimal_mark`."""
        values = set(value_by_mark.values())
        if not values:
            raise self._make_cell_error(row, column, "is not a number; write it as in 1234.5, or leave the cell empty")
        if len(values) == 1:
            return values.pop()
        decimal_marks = column_marks or self._table_decimal_marks
        if len(decimal_marks) == 1:
            return value_by_mark[next(iter(decimal_marks))]
        decimal_value, grouped_value = sorted(values, key=abs)
        if not decimal_marks and value_by_mark.get(self.decimal_mark) == decimal_value:
            return decimal_value
        remedy = f"write {grouped_value:.0f} without a separator, or add a 0 to the decimals"
        raise self._make_cell_error(row, column, f"may mean {decimal_value:g} or {grouped_value:.0f}; {remedy}")

    @cached_property
    def _table_decimal_marks(self) -> set[str]:
        """The decimal marks that the leading rows of the matched columns use unambiguously."""
        sample_rows = np.arange(min(len(self), _DECIMAL_MARK_SAMPLE_ROWS))
        text_columns = (
            split_numbers(take_cells(self._columns_by_name[name], sample_rows))[1] for name in self.header.matched_names
        )
        return number_parser.infer_decimal_marks(
            text for cells in text_columns if cells is not None for text in factorize_column(cells)[0]
        )


def _find_first_occurrences(codes: NDArray[np.integer]) -> list[tuple[int, int]]:
    """Return (code, first row) for each distinct code, in row order."""
    unique_codes, first_rows = np.unique(codes, return_index=True)
    order = np.argsort(first_rows)
    return list(zip(unique_codes[order].tolist(), first_rows[order].tolist(), strict=True))


def _decode_state(text: str, states: Sequence[str]) -> int:
    candidates = find_state_candidates(text, states) if text else []
    if len(candidates) == 1:
        return candidates[0]
    return _MISSING_INDEX if not candidates and normalize_text(text) in MISSING_VALUE_TOKENS else _INVALID_INDEX


def _format_state_error(column: str, text: str, states: Sequence[str]) -> str:
    if candidates := find_state_candidates(text, states):
        matching_states = format_name_list(states[index] for index in candidates)
        return f"{text!r} may mean any of the states {matching_states}; write it exactly"
    return format_unknown_name_error(f"{column} has no state", text, states, "Its states")
