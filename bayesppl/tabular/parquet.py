"""Streaming reader for Parquet files."""

import os
from collections.abc import Iterator
from typing import BinaryIO

from bayesppl.errors import BayespplError
from bayesppl.tabular.header import HeaderMatcher
from bayesppl.tabular.limits import check_byte_count, check_cell_count
from bayesppl.tabular.row_batch import RowBatch
from bayesppl.utils.file_io import PathLike

BATCH_CELLS = 2**21
MAX_BATCH_ROWS = 2**17


def is_parquet(path: PathLike) -> bool:
    """Return whether `path` has a Parquet file extension."""
    return os.fspath(path).lower().endswith((".parquet", ".pq"))


def iter_parquet_batches(
    stream: BinaryIO, origin: str, header_matcher: HeaderMatcher, enforce_limits: bool
) -> Iterator[tuple[RowBatch, float]]:
    """Yield at least one batch, each with the fraction of rows read so far."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        schema = pq.read_schema(stream)
        header = header_matcher.match_header(schema.names, origin)
        # Matched string columns stay dictionary-encoded, which avoids materializing one string per cell.
        string_columns = [field.name for field in schema if field.type in (pa.string(), pa.large_string())]
        unmatched_columns = {schema.names[index] for index in header.unmatched_indices}
        parquet_file = pq.ParquetFile(
            stream,
            read_dictionary=[name for name in string_columns if name not in unmatched_columns],
            pre_buffer=False,
            buffer_size=2**16,
        )
        row_count, rows_read = parquet_file.metadata.num_rows, 0
        if enforce_limits:
            check_cell_count(row_count, len(schema), origin)
            row_groups = map(parquet_file.metadata.row_group, range(parquet_file.num_row_groups))
            check_byte_count(sum(row_group.total_byte_size for row_group in row_groups), origin)
        batch_size = max(1, min(MAX_BATCH_ROWS, BATCH_CELLS // max(1, len(schema))))
        record_batches = (
            parquet_file.iter_batches(batch_size) if row_count else [pa.RecordBatch.from_pylist([], schema)]
        )
        for record_batch in record_batches:
            record_batch.validate(full=True)  # Arrow does not check UTF-8 or dictionary indices while reading.
            positions = range(rows_read + 1, rows_read + len(record_batch) + 1)
            rows_read += len(record_batch)
            batch = RowBatch(origin, header, tuple(record_batch.columns), positions, "{origin}, row {position}")
            yield batch, rows_read / max(row_count, 1)
        if rows_read != row_count:
            raise BayespplError(f"{origin}: is corrupt: it has {rows_read:,} rows, but its metadata says {row_count:,}")
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise BayespplError(f"{origin}: cannot be read as Parquet: {error}") from None
