"""Prediction for input rows that are new rows of the scenario's `data`."""

import logging
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from bayesppl.api.predictor import (
    MOMENTS,
    EvidenceRows,
    OutputColumn,
    Predictor,
    get_output_value,
    list_output_columns,
)
from bayesppl.errors import BayespplError, ImpossibleEvidenceError, format_name_list, format_unknown_name_error
from bayesppl.exact.discrete.evidence_batch import find_unique_rows
from bayesppl.exact.hybrid.posterior import HybridPosterior
from bayesppl.exact.hybrid.prediction import RowTarget, compute_row_statistics, iterate_row_marginals
from bayesppl.exact.hybrid.solver import solve_hybrid
from bayesppl.preprocess.pipeline import preprocess_scenario
from bayesppl.spec.ir.plates import ROW_PLATE
from bayesppl.spec.new_rows import NewRows, append_rows, depends_on_row_order, is_row_variable, list_covariates
from bayesppl.spec.parser.data import DataReader
from bayesppl.spec.scenario import Scenario
from bayesppl.tabular.row_batch import RowBatch
from bayesppl.tabular.text import match_state

# A value with a lower predictive density, in units of its sd, is too far in the tail for the quadrature of the fit.
_MIN_RELIABLE_DENSITY = 1e-4


def select_row_query(scenario: Scenario, has_explicit_ask: bool) -> tuple[str, ...]:
    """Return what to report for a new row: by default, the asked row variables and those that no other one reads."""
    if has_explicit_ask:
        return scenario.ask
    variables = [variable for variable in scenario.variables.values() if is_row_variable(variable)]
    inputs = {name for variable in variables for name in variable.parents}
    return tuple(
        variable.name for variable in variables if variable.name in scenario.ask or variable.name not in inputs
    )


class RowPredictor(Predictor):
    """Treats each input row as one more row of `data`, independently of the other input rows.

    Rows that have covariates only share one fit. A row with evidence of its own needs another.

    Args:
        scenario: A scenario with data.
        query_keys: What to report. The name of a row variable stands for its element in the new row.
        quantile_levels: Quantiles to report for each numeric row variable.
        posterior: The posterior of `scenario`, if it is already known.
    """

    def __init__(
        self,
        scenario: Scenario,
        query_keys: Sequence[str],
        quantile_levels: Sequence[float] = (),
        posterior: HybridPosterior | None = None,
    ) -> None:
        variables = scenario.variables
        row_names = [key for key in query_keys if key in variables and is_row_variable(variables[key])]
        super().__init__(scenario)
        assert scenario.data is not None
        self.covariate_names, self._quantile_levels = list_covariates(scenario.data), quantile_levels
        self.is_sequence = depends_on_row_order(scenario)
        self._other_keys = [key for key in query_keys if key not in row_names]
        self._targets = [
            RowTarget(variables[name], offset)
            for name in row_names
            for offset in range(RowTarget(variables[name]).width)
        ]
        numeric_statistics = (*MOMENTS, *(f"q{level:g}" for level in quantile_levels))
        self._other_columns = [column for key in self._other_keys for column in list_output_columns(scenario, key)]
        self.output_columns = (
            *(
                OutputColumn(target.key, statistic, bool(target.variable.states))
                for target in self._targets
                for statistic in target.variable.states or numeric_statistics
            ),
            *self._other_columns,
        )
        self._columns_with_new_groups: set[str] = set()
        if posterior is not None:
            self._posterior = posterior

    @cached_property
    def _posterior(self) -> HybridPosterior:
        return _fit_scenario(self.fitted_scenario)

    def check_columns(self, names: Collection[str], evidence_names: Collection[str], origin: str) -> None:
        """Reject a table with the columns `names` if it lacks a covariate, or has evidence that no new row can hold."""
        if missing_names := [name for name in self.covariate_names if name not in names]:
            raise BayespplError(f"{origin}: a new row of the data needs the columns {format_name_list(missing_names)}")
        for name in evidence_names:
            if self.is_sequence or self.fitted_scenario.variables[name].plate not in (None, ROW_PLATE):
                raise BayespplError(
                    f"{origin}, column {name}: evidence on {name} would affect other rows; drop the column, or add "
                    "these rows to `data` and solve the scenario"
                )

    def encode_evidence(self, rows: RowBatch, names: Sequence[str]) -> EvidenceRows:
        """Dictionary-encode the evidence columns `names` and the covariates."""
        import pandas as pd

        evidence, data, reader = super().encode_evidence(rows, names), self.fitted_scenario.data, DataReader(rows, {})
        assert data is not None
        codes, categories = dict(evidence.codes), dict(evidence.categories)
        for name in self.covariate_names:
            if name in data.levels:
                levels = reader.read_levels(name)
                first_rows = np.unique(levels.codes, return_index=True)[1].tolist()
                codes[name] = levels.codes
                categories[name] = [
                    self._match_label(name, label, rows.format_location(row, name))
                    for label, row in zip(levels.labels, first_rows, strict=True)
                ]
            else:
                codes[name], categories[name] = pd.factorize(reader.read_numbers(name))
        return replace(evidence, codes=codes, categories=categories)

    def _match_label(self, column: str, label: str, location: str) -> str:
        """Return the data's spelling of `label`. A label that the data lacks is valid only on a plate."""
        data, variables = self.fitted_scenario.data, self.fitted_scenario.variables.values()
        assert data is not None
        labels = data.levels[column].labels
        if label in labels:
            return label
        if (index := match_state(label, labels)) is not None:
            return labels[index]
        if any(plate.name == column and plate.is_from_data for variable in variables for plate in variable.axes):
            if column not in self._columns_with_new_groups:
                self._columns_with_new_groups.add(column)
                logging.getLogger("bayesppl").warning(
                    f"{location}: the data has no {column} {label!r}; each such label is predicted as a new group"
                )
            return label
        if any(plate.name == column for variable in variables for plate in variable.axes):
            return label
        raise BayespplError(
            f"{location}: {format_unknown_name_error(f'the data has no {column}', label, labels, 'It has')}"
        )

    def predict_matrix(self, evidence: EvidenceRows) -> NDArray[np.float64]:
        matrix = np.empty((len(self.output_columns) + 1, len(evidence)))
        columns = {
            name: np.asarray(
                evidence.categories[name], object if isinstance(evidence.categories[name], list) else float
            )[evidence.codes[name]]
            for name in self.covariate_names
        }
        new_rows, variables = NewRows(len(evidence), columns), self.fitted_scenario.variables
        names = [name for name in evidence.codes if name not in columns]
        scalar_names = [name for name in names if not variables[name].plate]
        cell_counts = sum(
            (evidence.codes[name] >= 0 for name in names if name not in scalar_names), np.zeros(len(evidence))
        )
        sizes = [len(evidence.categories[name]) for name in scalar_names]
        groups = find_unique_rows([evidence.codes[name] for name in scalar_names], sizes, len(evidence))[1]
        order = np.argsort(groups, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1) if len(order) else ():
            observed = evidence.get_observed_values(int(rows[0]), scalar_names)
            with evidence.locate_errors(int(rows[0])):
                try:
                    posterior = _fit_scenario(self.fitted_scenario.observe(observed)) if observed else self._posterior
                except ImpossibleEvidenceError:
                    matrix[:-1, rows], matrix[-1, rows] = np.nan, -np.inf
                    continue
            if len(plain := rows[cell_counts[rows] == 0]):
                matrix[:, plain] = self._predict_unobserved(posterior, new_rows.select_rows(plain))
            scored = self._score_responses(posterior, new_rows, evidence, rows[cell_counts[rows] == 1], matrix)
            for row in np.setdiff1d(rows[cell_counts[rows] > 0], scored).tolist():
                with evidence.locate_errors(row):
                    matrix[:, row] = self._solve_new_row(
                        new_rows.select_rows(np.array([row])), evidence.get_observed_values(row, names)
                    )
        return matrix

    def _predict_unobserved(self, posterior: HybridPosterior, rows: NewRows) -> np.ndarray:
        blocks = []
        for target in self._targets:
            blocks.append(compute_row_statistics(posterior, rows, target))
            if self._quantile_levels and not target.variable.states:
                marginals = iterate_row_marginals(posterior, rows, target)
                blocks.append(np.array([marginal.quantile(self._quantile_levels) for marginal in marginals]).T)
        constants = [*(get_output_value(posterior, column) for column in self._other_columns), posterior.log_evidence]
        return np.vstack([*blocks, np.repeat(np.array(constants, dtype=float)[:, None], rows.count, axis=1)])

    def _score_responses(
        self,
        posterior: HybridPosterior,
        new_rows: NewRows,
        evidence: EvidenceRows,
        rows: np.ndarray,
        matrix: np.ndarray,
    ) -> list[int]:
        """Fill and return those of `rows` that give the value of the only output, whose predictive density suffices."""
        if self._other_keys or len(self._targets) != 1 or (target := self._targets[0]).key not in evidence.codes:
            return []
        codes, values, states = evidence.codes[target.key], evidence.categories[target.key], target.variable.states
        rows = np.array([row for row in rows if codes[row] >= 0 and not isinstance(values[codes[row]], dict)], np.intp)
        scored = []
        for row, marginal in zip(
            rows.tolist(), iterate_row_marginals(posterior, new_rows.select_rows(rows), target), strict=True
        ):
            value = values[codes[row]]
            density = (
                (marginal[value] if states else marginal.density(value)) if not marginal.undefined_probability else 0
            )
            if density > _MIN_RELIABLE_DENSITY / (1 if states else marginal.sd or 1):
                outputs = [state == value for state in states] or [value, 0, *[value] * len(self._quantile_levels)]
                matrix[:, row] = [*outputs, np.float64(posterior.log_evidence) + math.log(density)]
                scored.append(row)
        return scored

    def _solve_new_row(self, row: NewRows, observed: Mapping[str, object]) -> list[float]:
        variables = self.fitted_scenario.variables
        evidence = {
            RowTarget(variables[name]).format_element_key(0) if variables[name].plate else name: value
            for name, value in observed.items()
        }
        try:
            posterior = _fit_scenario(append_rows(self.fitted_scenario, row).observe(evidence))
        except ImpossibleEvidenceError:
            return [np.nan] * len(self.output_columns) + [-np.inf]
        outputs = []
        for target in self._targets:
            marginal = posterior[target.format_element_key(0)]
            if target.variable.states:
                outputs += marginal.values()
            else:
                outputs += [marginal.mean, marginal.sd, *marginal.quantile(self._quantile_levels)]
        outputs += [get_output_value(posterior, column) for column in self._other_columns]
        return [np.nan if value is None else value for value in (*outputs, posterior.log_evidence)]


def _fit_scenario(scenario: Scenario) -> HybridPosterior:
    return solve_hybrid(preprocess_scenario(scenario), evaluates_queries=False)
