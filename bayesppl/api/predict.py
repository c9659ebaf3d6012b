"""Row-wise prediction over DataFrames, Dask DataFrames and files: column matching, batching and task scheduling."""

import logging
import os
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from bayesppl.api.predictor import EvidenceRows, Predictor, deserialize_predictor, predict_serialized
from bayesppl.errors import BayespplError, format_name_list
from bayesppl.spec.argument_checks import check_executor_argument
from bayesppl.spec.new_rows import depends_on_row_order, is_row_variable
from bayesppl.spec.scenario import Scenario
from bayesppl.tabular.columns import convert_to_arrow
from bayesppl.tabular.header import Header, HeaderMatcher
from bayesppl.tabular.parquet import is_parquet
from bayesppl.tabular.reader import TableSource, iter_file_batches, read_dataframe, read_rows
from bayesppl.tabular.row_batch import RowBatch
from bayesppl.utils.executors import run_in_order
from bayesppl.utils.file_io import PathLike

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

LOG_EVIDENCE = "log_evidence"

MAX_BATCH_ROWS = 2**17
MAX_BATCH_OUTPUT_CELLS = 2**22
MAX_TASK_ROWS = 2**15
MAX_TASK_SOLVES = 32

type ProgressCallback = Callable[[float, float], None]

logger = logging.getLogger("bayesppl")


def predict_rows(
    scenario: Scenario, rows: TableSource, ask: Sequence[str] | str | None = None, executor: Executor | None = None
) -> pd.DataFrame:
    """Return the posterior marginals for each of `rows`. `Updater.predict` documents the arguments and result."""
    check_executor_argument(executor)
    if ask is not None:
        scenario = scenario.asking(ask)
    return PredictionJob(Predictor(scenario), executor, has_explicit_ask=bool(ask)).predict_table(rows)


@dataclass
class RowCounter:
    """Counts the rows that meet a condition, and records the source location of the first."""

    count: int = 0
    first_location: str = ""

    def add_rows(self, rows: RowBatch, mask: NDArray[np.bool_]) -> None:
        if not self.count and mask.any():
            self.first_location = rows.format_location(int(mask.argmax()))
        self.count += int(np.count_nonzero(mask))

    def format_warning(self, description: str, row_count: int) -> str:
        verb = "has" if self.count == 1 else "have"
        return f"{self.count:,} of {row_count:,} rows {verb} {description} (first: {self.first_location})"


class PredictionJob:
    """One pass over an input table. It records the column roles and the row counts for reporting.

    Args:
        predictor: Computes the outputs for encoded evidence.
        executor: Executor that runs chunks of rows. By default they run in this process.
        has_explicit_ask: Whether the caller chose the scenario's `ask`, which then also applies to new rows of `data`.
        ignored_names: Variables whose columns are carried through, and are not evidence.
    """

    def __init__(
        self,
        predictor: Predictor,
        executor: Executor | None = None,
        has_explicit_ask: bool = False,
        ignored_names: Collection[str] = (),
    ) -> None:
        self.predictor = predictor
        self.executor = executor
        self._has_explicit_ask, self._ignored_names = has_explicit_ask, tuple(ignored_names)
        data = predictor.fitted_scenario.data
        self.expected_columns = HeaderMatcher(
            [*predictor.fitted_scenario.variables, *((*data.numbers, *data.levels) if data else ())]
        )
        self.output_labels: list[str] = []
        self.covariate_columns: list[str] = []
        self.evidence_columns: list[str] = []
        self.passthrough_columns: dict[int, str] = {}
        self.column_warnings: list[str] = []
        self.row_count = 0
        self.impossible_rows = RowCounter()
        self.empty_rows = RowCounter()

    def predict_table(self, table: TableSource) -> pd.DataFrame:
        """Return the output DataFrame for `table`, and log any warnings."""
        import pandas as pd

        if isinstance(table, str | os.PathLike):
            import pyarrow as pa

            frame = pa.concat_tables(self.stream_file(table)).to_pandas()
        elif hasattr(table, "map_partitions") and hasattr(table, "columns") and hasattr(table, "_meta"):
            meta = self._predict_frame(table._meta)
            frame = table.map_partitions(_predict_partition, self.predictor.serialized, self._ignored_names, meta=meta)
        elif isinstance(table, pd.DataFrame):
            frame = self._predict_frame(table)
        else:
            rows = read_rows(table, self.expected_columns.names, check_unused=False)
            frame = self._predict_frame(pd.DataFrame(list(table)), rows)
        logger.info("evidence from the columns %s", format_name_list(self.evidence_columns))
        for warning in self.collect_warnings():
            logger.warning("%s", warning)
        return frame

    def stream_file(self, path: PathLike, progress: ProgressCallback | None = None) -> Iterator[pa.Table]:
        """Predict the rows of a file in bounded memory.

        Args:
            path: Input table.
            progress: Called after each input batch with the fraction of the file read and the total, 1.

        Yields:
            At least one Arrow table of output rows, in input order.
        """
        import pyarrow as pa

        for rows, matrix in self._predict_batches(self._read_batches(path, progress)):
            columns = [convert_to_arrow(rows.columns[index]) for index in self.passthrough_columns]
            columns += [pa.array(values, from_pandas=True) for values in matrix]
            yield pa.Table.from_arrays(columns, names=[*self.passthrough_columns.values(), *self.output_labels])

    def collect_warnings(self) -> list[str]:
        """Return the warnings about ignored columns and impossible rows seen so far."""
        warnings = list(self.column_warnings)
        if self.impossible_rows.count:
            warnings.append(
                self.impossible_rows.format_warning("impossible evidence, and so no probabilities", self.row_count)
            )
        return warnings

    def _predict_frame(self, frame: pd.DataFrame, rows: RowBatch | None = None) -> pd.DataFrame:
        import pandas as pd

        rows = read_dataframe(frame, self.expected_columns) if rows is None else rows
        self._classify_columns(rows.header, rows.origin)
        ((_, matrix),) = self._predict_batches([rows])
        output = pd.DataFrame(matrix.T, frame.index, self.output_labels, copy=False)
        if passthrough_indices := [index for index in self.passthrough_columns if index < frame.shape[1]]:
            output = pd.concat([frame.iloc[:, passthrough_indices], output], axis=1)
        output.attrs["evidence_columns"] = self.evidence_columns
        return output

    def _classify_columns(self, header: Header, origin: str) -> None:
        scenario = self.predictor.fitted_scenario
        self.covariate_columns = [name for name in header.matched_names if name not in scenario.variables]
        names = [
            name for name in header.matched_names if name in scenario.variables and name not in self._ignored_names
        ]
        self.evidence_columns = [name for name in names if name not in scenario.interventions]
        has_data_columns = self.covariate_columns or any(scenario.variables[name].plate for name in names)
        if has_data_columns and type(self.predictor) is Predictor:
            self.predictor = self._build_row_predictor(origin)
        exempt_names = (*scenario.ask, *scenario.interventions, *self._ignored_names)
        self.expected_columns.check_misspelled_columns(header, origin, exempt=exempt_names)
        self.predictor.check_columns(header.matched_names, self.evidence_columns, origin)
        self.output_labels = [*(column.label for column in self.predictor.output_columns), LOG_EVIDENCE]
        evidence_names = set(self.evidence_columns)
        self.passthrough_columns = {
            index: name for index, name in enumerate(header.names) if name not in evidence_names
        }
        if collisions := sorted(set(self.passthrough_columns.values()) & set(self.output_labels)):
            raise BayespplError(
                f"{origin}: the input columns {format_name_list(collisions)} collide with output columns; "
                "rename or drop them"
            )
        self.column_warnings = [
            f"{origin}: column {hint} is not evidence" for hint in self.expected_columns.find_near_matches(header)
        ]
        self.column_warnings += [
            f"{origin}: column {name!r} is not evidence, since `do` sets {name} in every row"
            for name in names
            if name not in evidence_names
        ]

    def _build_row_predictor(self, origin: str) -> Predictor:
        from bayesppl.api.row_predictor import RowPredictor, select_row_query  # Only this imports the hybrid solver.

        scenario = self.predictor.fitted_scenario
        if not any(map(is_row_variable, scenario.variables.values())):
            raise BayespplError(
                f"{origin}: has columns of a plate, but no variable has `per: row`; put such evidence under `observe`"
            )
        if depends_on_row_order(scenario):
            raise BayespplError(
                f"{origin}: the rows of `data` form a sequence, so new ones cannot be answered one by one; add them to "
                "`data` with the cells to predict left empty, or use `Posterior.predict_rows`"
            )
        return RowPredictor(scenario, select_row_query(scenario, self._has_explicit_ask))

    def _read_batches(self, path: PathLike, progress: ProgressCallback | None) -> Iterator[RowBatch]:
        for batch_index, (rows, fraction_read) in enumerate(iter_file_batches(path, self.expected_columns)):
            if batch_index == 0:
                self._classify_columns(rows.header, rows.origin)
            max_rows = max(1, min(MAX_BATCH_ROWS, MAX_BATCH_OUTPUT_CELLS // len(self.output_labels)))
            # Without a passthrough column, outputs match inputs only by position, so empty rows must be kept.
            if any(self.passthrough_columns.values()) and not is_parquet(path):
                rows = rows.drop_empty_rows()
            yield from (rows.select_rows(chunk) for chunk in _split_evenly(len(rows), max_rows))
            if progress:
                progress(fraction_read, 1)

    def _predict_batches(self, batches: Iterable[RowBatch]) -> Iterator[tuple[RowBatch, np.ndarray]]:
        """Yield each batch with its output matrix (column, row). Tasks are pipelined across batches."""
        pending_batches: deque[tuple[RowBatch, int, np.ndarray | None]] = deque()

        def generate_tasks() -> Iterator[tuple[bytes | Predictor, EvidenceRows]]:
            for rows in batches:
                chunks, inverse = self._build_tasks(rows)
                pending_batches.append((rows, len(chunks), inverse))
                yield from ((self.predictor.serialized if self.executor else self.predictor, chunk) for chunk in chunks)

        results = run_in_order(
            self.executor, predict_serialized if self.executor else _predict_matrix, generate_tasks()
        )
        for first_result in results:
            rows, task_count, inverse = pending_batches.popleft()
            matrix = np.hstack([first_result, *islice(results, task_count - 1)]) if task_count > 1 else first_result
            matrix = matrix if inverse is None else matrix.take(inverse, axis=1)
            self.row_count += len(rows)
            self.impossible_rows.add_rows(rows, np.isneginf(matrix[-1]))
            yield rows, matrix

    def _build_tasks(self, rows: RowBatch) -> tuple[list[EvidenceRows], np.ndarray | None]:
        """Split `rows` into at least one task. If rows were deduplicated, also return the inverse indices."""
        evidence = self.predictor.encode_evidence(rows, self.evidence_columns)
        self.empty_rows.add_rows(rows, evidence.compute_empty_mask())
        inverse = None
        if not (self.predictor.is_batched or self.predictor.is_sequence):
            evidence, inverse = evidence.deduplicate_rows()
        if not self.executor:
            return [evidence], inverse
        max_rows = MAX_TASK_ROWS if self.predictor.is_batched or not self.evidence_columns else MAX_TASK_SOLVES
        return [evidence.select_rows(chunk) for chunk in _split_evenly(len(evidence), max_rows)], inverse


def _predict_matrix(predictor: Predictor, evidence: EvidenceRows) -> np.ndarray:
    return predictor.predict_matrix(evidence)


def _split_evenly(row_count: int, max_rows: int) -> list[slice]:
    """Partition `range(row_count)` into at least one slice, of near-equal lengths of at most `max_rows`."""
    slice_count = max(1, -(-row_count // max_rows))
    return [
        slice(row_count * index // slice_count, row_count * (index + 1) // slice_count) for index in range(slice_count)
    ]


def _predict_partition(frame: pd.DataFrame, serialized: bytes, ignored_names: Collection[str]) -> pd.DataFrame:
    return PredictionJob(deserialize_predictor(serialized), ignored_names=ignored_names)._predict_frame(frame)
