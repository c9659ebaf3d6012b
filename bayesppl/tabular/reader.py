"""Entry points for reading tabular data from files, lists of mappings and DataFrames."""

import gzip
import io
import os
import zlib
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from bayesppl.errors import BayespplError
from bayesppl.tabular import limits
from bayesppl.tabular.columns import concatenate_columns
from bayesppl.tabular.delimited import DelimitedReader
from bayesppl.tabular.header import HeaderMatcher
from bayesppl.tabular.parquet import is_parquet, iter_parquet_batches
from bayesppl.tabular.row_batch import RowBatch
from bayesppl.tabular.text import convert_to_text, is_total_label
from bayesppl.tabular.xlsx import read_workbook
from bayesppl.utils.file_io import PathLike

if TYPE_CHECKING:
    import pandas as pd

type TableSource = PathLike | Sequence[Mapping] | pd.DataFrame

WORKBOOK_EXTENSIONS = (".xlsx", ".xlsm")


def read_rows(
    source: TableSource,
    expected_names: Collection[str],
    keep_empty: bool = False,
    *,
    origin: str = "",
    check_unused: bool = True,
) -> RowBatch:
    """Read a complete table into memory.

    Args:
        source: A file path, a list of mappings or a DataFrame.
        expected_names: The column names that the caller can use.
        keep_empty: Whether to keep the all-blank rows of a delimited file or workbook. Other sources always keep them.
        origin: The name of an in-memory `source` in error messages.
        check_unused: Whether to report unused columns when an expected name has no column.

    Returns:
        All rows as one batch.

    Raises:
        BayespplError: If `source` is unreadable, malformed or too large, or its header does not match.
    """
    header_matcher = HeaderMatcher(expected_names)
    if isinstance(source, str | os.PathLike):
        batch = _read_file(source, header_matcher, keep_empty)
        _check_no_totals_row(batch)
    elif isinstance(source, list | tuple):
        batch = _read_records(source, header_matcher, origin or "rows")
    elif hasattr(source, "iloc") and hasattr(source, "columns") and hasattr(source, "copy"):
        batch = read_dataframe(source.copy(), header_matcher, origin)
    else:
        source_types = "a file's name, a list of rows or a pandas DataFrame"
        raise BayespplError(f"{origin or 'rows'}: a table is {source_types}, not a {type(source).__name__}")
    if check_unused:
        header_matcher.check_unused_columns(batch.header, batch.origin)
    return batch


def read_dataframe(frame: pd.DataFrame, header_matcher: HeaderMatcher, origin: str = "") -> RowBatch:
    """Wrap a DataFrame as a batch, without copying its columns.

    Args:
        frame: The data. Index levels with an expected name are treated as columns.
        header_matcher: The expected column names.
        origin: The name of `frame` in error messages.

    Returns:
        All rows as one batch, with the index labels as positions.

    Raises:
        BayespplError: If the column names do not match.
    """
    origin = origin or "DataFrame"
    level_names = [name for name in frame.index.names if name in header_matcher.names and name not in frame.columns]
    header = header_matcher.match_header([*frame.columns, *level_names], origin)
    columns = [column for _, column in frame.items()]
    columns += [frame.index.get_level_values(name).to_series() for name in level_names]
    return RowBatch(origin, header, tuple(columns), frame.index, "{origin}, index {position}")


def _read_records(records: Sequence[Mapping], header_matcher: HeaderMatcher, origin: str) -> RowBatch:
    headings: dict[Hashable, object] = {}
    for index, record in enumerate(records):
        if not isinstance(record, dict | Mapping):
            problem = "a row gives a value for each column, as in {name: value}"
            raise BayespplError(f"{origin}[{index}]: {problem}, not {convert_to_text(record)[:80]!r}")
        headings.update(record)
    limits.check_cell_count(len(records), len(headings), origin)
    columns = tuple([record.get(heading) for record in records] for heading in headings)
    header = header_matcher.match_header(list(headings), origin)
    return RowBatch(origin, header, columns, range(len(records)), "{origin}[{position}]")


def _read_file(path: PathLike, header_matcher: HeaderMatcher, keep_empty: bool) -> RowBatch:
    batches, row_count = [], 0
    for batch, _ in iter_file_batches(path, header_matcher, enforce_limits=True, keep_trailing_blank_lines=keep_empty):
        row_count += len(batch)
        limits.check_cell_count(row_count, len(batch.columns), batch.origin)
        batches.append(batch if keep_empty or is_parquet(path) else batch.drop_empty_rows())
    if len(batches) == 1:
        return batches[0]
    chunks_by_column = zip(*(batch.columns for batch in batches), strict=True)
    return replace(
        batches[0],
        columns=tuple(concatenate_columns(list(chunks)) for chunks in chunks_by_column),
        positions=np.concatenate([np.asarray(batch.positions, int) for batch in batches]),
    )


def _check_no_totals_row(batch: RowBatch) -> None:
    """Reject a final totals row, which would double-count the data. Matched columns are validated when decoded."""
    last_row = len(batch) - 1
    if last_row < 1:
        return
    for column_index in batch.header.unmatched_indices:
        name = batch.column_names[column_index]
        label = batch.get_cell_text(last_row, name)
        if is_total_label(label) and label != batch.get_cell_text(last_row - 1, name):
            raise BayespplError(f"{batch.format_location(last_row)}: {label!r} marks a row of totals; remove that row")


def iter_file_batches(
    path: PathLike, header_matcher: HeaderMatcher, enforce_limits: bool = False, keep_trailing_blank_lines: bool = False
) -> Iterator[tuple[RowBatch, float]]:
    """Stream the rows of a file, in the format selected by its extension.

    Args:
        path: A Parquet file, a workbook, or delimited text that may be gzipped.
        header_matcher: The expected column names.
        enforce_limits: Whether to apply the in-memory size limits before parsing. Set it if all batches are retained.
        keep_trailing_blank_lines: Whether blank lines at the end of a single-column text file are rows.

    Yields:
        At least one batch, each with the fraction of the file read so far.

    Raises:
        BayespplError: If the file is unreadable, malformed or too large, or its header does not match.
    """
    origin = os.fspath(path)
    try:
        with open(path, "rb") as stream:
            if is_parquet(path):
                yield from iter_parquet_batches(stream, origin, header_matcher, enforce_limits)
            elif origin.lower().endswith(WORKBOOK_EXTENSIONS):
                yield read_workbook(stream, origin, header_matcher), 1.0
            else:
                yield from _iter_text_batches(stream, origin, header_matcher, enforce_limits, keep_trailing_blank_lines)
    except (OSError, EOFError, zlib.error) as error:
        raise BayespplError(f"{origin}: cannot be read: {getattr(error, 'strerror', None) or error}") from None
    except UnicodeDecodeError:
        remedy = "save the table as CSV UTF-8, or as .xlsx or .parquet with that extension"
        raise BayespplError(f"{origin}: is not UTF-8 text; {remedy}") from None


def _iter_text_batches(
    stream: BinaryIO, origin: str, header_matcher: HeaderMatcher, enforce_limits: bool, keep_trailing_blank_lines: bool
) -> Iterator[tuple[RowBatch, float]]:
    file_size = os.fstat(stream.fileno()).st_size if stream.seekable() else 0
    is_gzipped = origin.lower().endswith(".gz")
    byte_stream = gzip.GzipFile(fileobj=stream) if is_gzipped else stream
    if enforce_limits and file_size:
        limits.check_byte_count(byte_stream.seek(limits.MAX_BYTES + 1) if is_gzipped else file_size, origin)
        byte_stream.seek(0)
    with io.TextIOWrapper(byte_stream, encoding="utf-8-sig", newline="") as text_stream:
        for batch in DelimitedReader(text_stream, origin, header_matcher).iter_batches(keep_trailing_blank_lines):
            yield batch, stream.tell() / file_size if file_size else 0.0
