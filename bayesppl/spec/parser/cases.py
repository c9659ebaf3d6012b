"""Decoding of `cases`, and the sufficient statistics of tables."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from bayesppl.errors import BayespplError
from bayesppl.spec.ir.data import Cases
from bayesppl.spec.ir.expressions import Reference
from bayesppl.spec.ir.variables import DirichletCPD, TabularCPD, UnfittedCPD, Variable
from bayesppl.spec.parser.constant_folding import get_cardinalities
from bayesppl.spec.parser.cpt_nesting import format_row_condition
from bayesppl.spec.parser.locations import SourceLocation
from bayesppl.spec.parser.symbol_table import make_reference
from bayesppl.tabular.row_batch import RowBatch
from bayesppl.tabular.text import MISSING_VALUE_TOKENS, is_total_label

COUNT_COLUMN = "count"


class CaseReader:
    """Decodes the rows that have a positive count. If `has_count_variable`, the `count` column is a variable."""

    def __init__(self, rows: RowBatch, has_count_variable: bool) -> None:
        self.rows = rows
        self._codes: dict[str, np.ndarray] = {}
        counts = (
            rows.decode_numbers(COUNT_COLUMN)
            if COUNT_COLUMN in rows.column_names and not has_count_variable
            else np.ones(len(rows))
        )
        for row in np.flatnonzero(~(counts >= 0)):
            location = SourceLocation(rows.format_location(int(row), COUNT_COLUMN))
            raise location.make_error("needs a count >= 0; give every row a count, with 1 for a single case")
        self._has_positive_count = counts > 0
        self.counts = counts[self._has_positive_count]

    def infer_states(self, name: str) -> tuple[str, ...]:
        """Return the labels of a column in order of first appearance."""
        labels, codes = (
            self.rows.decode_levels(name, warn_about_totals=False)
            if name in self.rows.column_names
            else ((), np.zeros(0))
        )
        for index in (index for index, label in enumerate(labels) if is_total_label(label)):
            rows = np.flatnonzero(codes == index)
            if len(rows) == 1 or (rows[-1] == len(codes) - 1 and COUNT_COLUMN in self.rows.column_names):
                raise SourceLocation(self.rows.format_location(int(rows[-1]), name)).make_error(
                    f"{labels[index]!r} marks a row of totals; remove that row, or list the states in `states`"
                )
        if not labels:
            raise BayespplError("is not observed in any case, so its states are unknown; list them in `states`")
        for token in MISSING_VALUE_TOKENS.intersection(labels):
            raise BayespplError(f"{token!r} in the cases may be a state or an empty cell; list the states in `states`")
        return labels

    def get_state_codes(self, reference: Reference) -> np.ndarray:
        """Return the state index of each case, with -1 for a missing value."""
        if reference.name not in self.rows.column_names:
            return np.full(len(self.counts), -1)
        if reference.name not in self._codes:
            self._codes[reference.name] = self.rows.decode_states(reference.name, reference.states)[
                self._has_positive_count
            ]
        return self._codes[reference.name]

    def find_complete_cases(self, scope: Iterable[Reference]) -> np.ndarray:
        """Return the mask of cases that observe every variable in `scope`."""
        return np.all([self.get_state_codes(reference) >= 0 for reference in scope], axis=0)

    def count_cases(self, scope: Sequence[Reference], case_mask: np.ndarray) -> np.ndarray:
        """Return the contingency table of the cases in `case_mask`, with one axis per variable in `scope`."""
        shape = get_cardinalities(scope)
        cell_indices = np.ravel_multi_index(
            tuple(self.get_state_codes(reference)[case_mask] for reference in scope), shape
        )
        return np.bincount(cell_indices, self.counts[case_mask], math.prod(shape)).astype(float).reshape(shape)

    def estimate_cpd(self, child: Reference, given: tuple[Reference, ...]) -> TabularCPD | UnfittedCPD:
        """Return the maximum likelihood table, or an UnfittedCPD if missing values make EM necessary."""
        is_complete = self.find_complete_cases((*given, child))
        if not is_complete.all():
            return UnfittedCPD(given)
        counts = self.count_cases((*given, child), is_complete)
        for row in np.flatnonzero(counts.sum(axis=-1) == 0):
            raise BayespplError(
                f"no case observes {format_row_condition(given, int(row)) or 'it'}, so its row cannot be learned; "
                "add such a case, or give the table a prior with `dirichlet: 1`"
            )
        return TabularCPD.from_weights(given, counts)

    def build_cases(self, variables: Iterable[Variable]) -> Cases:
        """Decode the column of each variable that has one."""
        columns = {}
        for variable in variables:
            if variable.name in self.rows.column_names:
                reference = make_reference(variable)
                if variable.plate or not reference.states:
                    raise SourceLocation(self.rows.origin).make_error(
                        f"`cases` can only estimate tables, but {variable.name} is numeric or has `per`; use `data`"
                    )
                columns[variable.name] = self.get_state_codes(reference)
        return Cases(columns, self.counts)

    def update_dirichlet_counts(
        self, variables: Mapping[str, Variable], cases: Cases
    ) -> tuple[dict[str, Variable], Cases | None]:
        """Return the Dirichlet variables with their counts, and the cases excluded because of missing values."""
        tables = {
            name: (variable.cpd, (*variable.cpd.given, make_reference(variable)))
            for name, variable in variables.items()
            if isinstance(variable.cpd, DirichletCPD) and variable.plate is None
        }
        if not tables:
            return {}, None
        is_complete = self.find_complete_cases(reference for _, scope in tables.values() for reference in scope)
        updated_variables = {
            name: replace(variables[name], cpd=replace(cpd, counts=self.count_cases(scope, is_complete)))
            for name, (cpd, scope) in tables.items()
        }
        columns = {name: codes[~is_complete] for name, codes in cases.columns.items()}
        return updated_variables, None if is_complete.all() else Cases(columns, cases.counts[~is_complete])
