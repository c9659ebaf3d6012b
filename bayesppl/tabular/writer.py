"""Streaming, atomic output of Arrow tables as CSV, TSV or Parquet."""

import gzip
import os
from collections.abc import Iterable
from itertools import chain
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bayesppl.errors import BayespplError
from bayesppl.tabular.parquet import is_parquet
from bayesppl.tabular.text import convert_to_text
from bayesppl.utils.file_io import PathLike, write_atomically

_DELIMITER_BY_EXTENSION = {".csv": ",", ".txt": ",", "": ",", ".tsv": "\t"}
_FORMULA_PREFIXES = "=+-@"
_FORMULA_PATTERN = r"^\s*[=+\-@]"
_SIGN_OR_NUMBER_PATTERN = r"^\s*([+\-]+|[+\-]?([0-9][0-9.,]*|\.[0-9]+)([eE][+\-]?[0-9]+)?%?)\s*$"
# All delimiters trigger quoting, so a spreadsheet that splits on a different one cannot expose a formula.
_QUOTED_CHARACTERS = '",;\t\r\n'
_CHUNK_CELLS = 2**20


def write_batches(batches: Iterable[pa.Table], path: PathLike) -> None:
    """Write tables to one file atomically, in the format selected by the file extension.

    Args:
        batches: One or more tables with the same schema. They are consumed one at a time.
        path: A `.csv`, `.tsv`, `.csv.gz`, `.tsv.gz` or `.parquet` path.

    Raises:
        BayespplError: If the extension is unsupported or the file cannot be written.
    """
    lowercase_path = os.fspath(path).lower()
    delimiter = _DELIMITER_BY_EXTENSION.get(os.path.splitext(lowercase_path.removesuffix(".gz"))[1])
    if delimiter is None and not is_parquet(path):
        raise BayespplError(f"{path}: a table is written as .csv, .tsv, .csv.gz, .tsv.gz or .parquet")
    with write_atomically(path) as temporary_path, open(temporary_path, "wb") as stream:
        if delimiter is None:
            _write_parquet(batches, stream)
        elif lowercase_path.endswith(".gz"):
            with gzip.GzipFile("", "wb", 1, stream, mtime=0) as gzip_stream:
                write_delimited(batches, gzip_stream, delimiter)
        else:
            write_delimited(batches, stream, delimiter)


def _write_parquet(batches: Iterable[pa.Table], stream: BinaryIO) -> None:
    import pyarrow.parquet as pq

    batches = iter(batches)
    first_batch = next(batches)
    with pq.ParquetWriter(stream, first_batch.schema) as writer:
        for batch in chain([first_batch], batches):
            writer.write_table(batch)


def write_delimited(batches: Iterable[pa.Table], stream: BinaryIO | gzip.GzipFile, delimiter: str = ",") -> None:
    """Write tables as UTF-8 delimited text with one header line.

    Numbers keep full precision. Text that a spreadsheet would evaluate as a formula is prefixed with `'`.

    Args:
        batches: Tables with the same schema.
        stream: The binary output stream.
        delimiter: The field delimiter.
    """
    for batch_index, batch in enumerate(batches):
        if batch_index == 0:
            headings = _escape_cells(pa.array(batch.column_names, pa.large_string())).to_pylist()
            stream.write(f"{delimiter.join(headings)}\n".encode())
        for chunk in batch.to_batches(max(1024, _CHUNK_CELLS // batch.num_columns)):
            if len(chunk):
                stream.write(_format_lines([_format_cells(column) for column in chunk.columns], delimiter))


def _format_lines(columns: list[pa.Array], delimiter: str) -> memoryview:
    def join_cells(*cells: pa.Array | pa.Scalar, separator: str) -> pa.Array:
        return pc.binary_join_element_wise(*cells, _make_scalar(separator), null_handling="replace")

    last_column = join_cells(columns[-1], _make_scalar(""), separator="\n")
    return _get_data_buffer(join_cells(*columns[:-1], last_column, separator=delimiter))


def _format_cells(column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        return _format_cells(column.dictionary).take(column.indices)
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return column.cast(pa.large_string())
    try:
        return _escape_cells(column.cast(pa.large_string()))
    except pa.ArrowNotImplementedError, pa.ArrowInvalid:  # List, struct and binary columns.
        return _escape_cells(pa.array(list(map(convert_to_text, column.to_pylist())), pa.large_string()))


def _escape_cells(cells: pa.Array) -> pa.Array:
    """Prevent formula injection and apply CSV quoting. A byte scan skips the regexes for most columns."""
    content = bytes(_get_data_buffer(cells))
    if any(character in content for character in _FORMULA_PREFIXES.encode()):
        has_formula_prefix = pc.match_substring_regex(cells, _FORMULA_PATTERN)
        if has_formula_prefix.true_count:
            is_formula = pc.and_not(has_formula_prefix, pc.match_substring_regex(cells, _SIGN_OR_NUMBER_PATTERN))
            cells = pc.if_else(is_formula, _wrap_cells("'", cells, ""), cells)
    if any(character in content for character in _QUOTED_CHARACTERS.encode()):
        quoted_cells = _wrap_cells('"', pc.replace_substring(cells, '"', '""'), '"')
        cells = pc.if_else(pc.match_substring_regex(cells, f"[{_QUOTED_CHARACTERS}]"), quoted_cells, cells)
    return cells


def _wrap_cells(prefix: str, cells: pa.Array, suffix: str) -> pa.Array:
    return pc.binary_join_element_wise(_make_scalar(prefix), cells, _make_scalar(suffix), _make_scalar(""))


def _make_scalar(text: str) -> pa.Scalar:
    return pa.scalar(text, pa.large_string())


def _get_data_buffer(cells: pa.Array) -> memoryview:
    """Return a zero-copy view of the concatenated UTF-8 bytes of a `large_string` array."""
    _, offset_buffer, data_buffer = cells.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(cells) + 1, 8 * cells.offset)
    return memoryview(data_buffer or b"")[offsets[0] : offsets[-1]]
