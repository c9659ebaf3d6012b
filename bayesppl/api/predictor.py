"""Evaluation of a scenario's query for many rows of encoded evidence."""

import pickle
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from bayesppl.api.solve import solve
from bayesppl.errors import BayespplError, ImpossibleEvidenceError, NoExactAnswerError
from bayesppl.exact.discrete.evidence_batch import find_unique_rows
from bayesppl.exact.discrete.updater import DiscreteUpdater
from bayesppl.exact.posterior import Posterior
from bayesppl.preprocess.pipeline import fit_tables
from bayesppl.spec.ir.evidence import TargetEvidence
from bayesppl.spec.parser.data import BOUND_KEYS
from bayesppl.spec.quantities import format_quantity_key, list_scalar_quantities
from bayesppl.spec.scenario import Scenario
from bayesppl.tabular.row_batch import RowBatch
from bayesppl.utils.executors import get_core_count

MOMENTS = ("mean", "sd")
_MIN_ROWS_FOR_THREADS = 50_000


@dataclass(frozen=True)
class OutputColumn:
    """An output column: the probability of a state, or the mean or sd of a numeric quantity."""

    key: str
    statistic: str
    is_state: bool

    @property
    def label(self) -> str:
        return f"{self.key}{'=' if self.is_state else '.'}{self.statistic}"


@dataclass(frozen=True, eq=False)
class EvidenceRows:
    """Dictionary-encoded evidence for a batch of rows.

    Attributes:
        codes: For each variable, an index into its `categories` for each row, or -1 for an empty cell.
        categories: The distinct evidence values of each variable.
        source_rows: The input rows without their columns, kept to locate errors.
    """

    codes: Mapping[str, np.ndarray]
    categories: Mapping[str, Sequence[object]]
    source_rows: RowBatch

    def __len__(self) -> int:
        return len(self.source_rows)

    def compute_empty_mask(self) -> NDArray[np.bool_]:
        is_empty = np.ones(len(self), bool)
        for column in self.codes.values():
            if not is_empty.any():
                break
            is_empty &= column < 0
        return is_empty

    def select_rows(self, rows: slice | np.ndarray) -> EvidenceRows:
        codes = {name: column[rows] for name, column in self.codes.items()}
        return EvidenceRows(codes, self.categories, self.source_rows.select_rows(rows))

    def get_observed_values(self, row: int, names: Iterable[str]) -> dict[str, object]:
        """Return the evidence of one row in the columns `names`, without its empty cells."""
        return {name: self.categories[name][self.codes[name][row]] for name in names if self.codes[name][row] >= 0}

    @contextmanager
    def locate_errors(self, row: int) -> Iterator[None]:
        """Prefix the message of a BayespplError with the source location of `row`."""
        try:
            yield
        except BayespplError as error:
            error_type = NoExactAnswerError if isinstance(error, NoExactAnswerError) else BayespplError
            raise error_type(f"{self.source_rows.format_location(row)}: {error}") from None

    def deduplicate_rows(self) -> tuple[EvidenceRows, np.ndarray]:
        """Return the unique rows in order of first occurrence, and the inverse indices."""
        sizes = [len(self.categories[name]) for name in self.codes]
        _, inverse = find_unique_rows(list(self.codes.values()), sizes, len(self))
        first_indices = np.unique(inverse, return_index=True)[1]
        return self.select_rows(np.sort(first_indices)), first_indices.argsort().argsort()[inverse]


class Predictor:
    """Computes the output columns of a scenario for rows of evidence.

    A discrete scenario is evaluated by one plan with a batch axis. Any other is solved separately for each row.
    """

    # Whether each row continues the one before, so that equal rows have different outputs.
    is_sequence = False

    def __init__(self, scenario: Scenario) -> None:
        scenario.check_decisions()
        self.fitted_scenario = fit_tables(scenario)
        self.target_evidence = {
            name: item for name, item in scenario.evidence.items() if isinstance(item, TargetEvidence)
        }
        self.query_names = scenario.query_keys
        self.is_batched = self.fitted_scenario.is_discrete

    @cached_property
    def output_columns(self) -> tuple[OutputColumn, ...]:
        """The output columns, which precede the log evidence."""
        return tuple(column for key in self.query_names for column in list_output_columns(self.fitted_scenario, key))

    def __getstate__(self) -> dict[str, object]:
        return {
            name: value for name, value in vars(self).items() if name not in ("_updater", "_posterior", "serialized")
        }

    @cached_property
    def serialized(self) -> bytes:
        """This predictor as a pickle. Workers cache their plans by this value."""
        return pickle.dumps(self)

    @cached_property
    def _updater(self) -> DiscreteUpdater:
        return DiscreteUpdater(self.fitted_scenario.observe(dict.fromkeys(self.target_evidence)))

    def check_columns(self, names: Collection[str], evidence_names: Collection[str], origin: str) -> None:
        """Reject a table with the columns `names` that this predictor cannot answer. The base class accepts any."""

    def encode_evidence(self, rows: RowBatch, names: Sequence[str]) -> EvidenceRows:
        """Dictionary-encode the columns `names` of `rows`."""

        def encode_column(name: str) -> tuple[np.ndarray, Sequence[object]]:
            states = self.fitted_scenario.variables[name].states
            return (
                (rows.decode_compact_states(name, states), states) if states else _encode_numeric_evidence(rows, name)
            )

        with ThreadPoolExecutor(get_core_count()) as pool:  # Arrow and pandas hash without the GIL.
            encoded = list((pool.map if len(rows) >= _MIN_ROWS_FOR_THREADS else map)(encode_column, names))
        codes = {name: column for name, (column, _) in zip(names, encoded, strict=True)}
        categories = {name: values for name, (_, values) in zip(names, encoded, strict=True)}
        return EvidenceRows(codes, categories, replace(rows, columns=()))

    def predict_matrix(self, evidence: EvidenceRows) -> NDArray[np.float64]:
        """Return an array (column, row) of the outputs followed by the log evidence.

        A row with impossible evidence has NaN outputs and a log evidence of -inf.
        """
        if not len(evidence):
            return np.empty((len(self.output_columns) + 1, 0))
        if not self.is_batched:
            return np.array([self._solve_row(evidence, row) for row in range(len(evidence))], dtype=float).T
        matrix = self._predict_batch(evidence.codes, len(evidence))
        for name, target in self.target_evidence.items():
            self._apply_target(name, target, evidence, matrix)
        return matrix

    def _predict_batch(self, codes: Mapping[str, np.ndarray], row_count: int) -> np.ndarray:
        probabilities, log_evidence = self._updater.predict_codes(codes, self.query_names)
        matrix = np.empty((len(self.output_columns) + 1, row_count))
        matrix[:-1], matrix[-1] = probabilities.T, log_evidence  # Without evidence columns, one row is broadcast.
        return matrix

    def _apply_target(self, name: str, target: TargetEvidence, evidence: EvidenceRows, matrix: np.ndarray) -> None:
        """Apply Jeffrey's rule to `matrix` in place, by mixing the posteriors conditional on each state of `name`.

        The equivalent likelihood depends on the rest of a row's evidence, so it cannot be computed once for all
        rows.
        """
        rows = np.flatnonzero(evidence.codes[name] < 0) if name in evidence.codes else np.arange(len(evidence))
        if not len(rows):
            return
        codes = {column_name: column[rows] for column_name, column in evidence.codes.items()}
        mixture = np.zeros((len(matrix), len(rows)))
        for state, probability in enumerate(target.probabilities):
            if probability:
                mixture += float(probability) * self._predict_batch(
                    codes | {name: np.full(len(rows), state)}, len(rows)
                )
        mixture[-1] = np.where(np.isneginf(mixture[-1]), -np.inf, matrix[-1, rows])
        matrix[:, rows] = mixture

    def _solve_row(self, evidence: EvidenceRows, row: int) -> list[float]:
        with evidence.locate_errors(row), suppress(ImpossibleEvidenceError):
            posterior = solve(self.fitted_scenario.observe(evidence.get_observed_values(row, evidence.codes)))
            return [*(get_output_value(posterior, column) for column in self.output_columns), posterior.log_evidence]
        return [np.nan] * len(self.output_columns) + [-np.inf]


@lru_cache(maxsize=4)
def deserialize_predictor(serialized: bytes) -> Predictor:
    return pickle.loads(serialized)


def predict_serialized(serialized: bytes, evidence: EvidenceRows) -> NDArray[np.float64]:
    return deserialize_predictor(serialized).predict_matrix(evidence)


def list_output_columns(scenario: Scenario, key: str) -> list[OutputColumn]:
    """Return the output columns of one query key."""
    quantity = scenario.resolve_quantity(key)
    keys = [format_quantity_key(item) for item in list_scalar_quantities(quantity)]
    states = () if quantity.is_table else quantity.variable.states
    return [
        OutputColumn(element_key, statistic, bool(states)) for element_key in keys for statistic in states or MOMENTS
    ]


def get_output_value(posterior: Posterior, output_column: OutputColumn) -> float:
    """Return the value of one output column; NaN for a moment that does not exist."""
    marginal = posterior[output_column.key]
    value = marginal[output_column.statistic] if output_column.is_state else getattr(marginal, output_column.statistic)
    return np.nan if value is None else value


def _encode_numeric_evidence(rows: RowBatch, name: str) -> tuple[np.ndarray, list[object]]:
    import pandas as pd

    numbers, bounds = rows.decode_censored_numbers(name)
    codes, values = pd.factorize(numbers)
    interval_codes: dict[tuple[tuple[str, float], ...], int] = {}
    for row, bound in bounds.items():
        codes[row] = len(values) + interval_codes.setdefault(bound, len(interval_codes))
    return codes, [
        *values.tolist(),
        *({BOUND_KEYS[operator]: limit for operator, limit in interval} for interval in interval_codes),
    ]
