"""Operations on a column stored as a list, a pandas Series or an Arrow array.

pandas and Arrow are imported only for columns that already use them.
"""

from contextlib import suppress
from decimal import Decimal
from typing import TYPE_CHECKING, TypeGuard

import numpy as np
from numpy.typing import NDArray

from bayesppl.tabular.number_parser import parse_plain_numbers
from bayesppl.tabular.text import MISSING_VALUE_TOKENS, convert_to_text

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

type ArrowColumn = pa.Array | pa.ChunkedArray
type Column = list | pd.Series | ArrowColumn
# The distinct texts, and codes with axes (row,) that index them.
type Factorization = tuple[list[str], NDArray[np.integer]]

_IDENTITY_SAMPLE_SIZE = 1024
_DECIMAL_SAMPLE_SIZE = 100


def is_series(column: Column) -> TypeGuard[pd.Series]:
    """Return whether `column` is a pandas Series, without importing pandas."""
    return hasattr(column, "iloc")


def factorize_column(column: Column) -> Factorization:
    """Dictionary-encode a column, so that each distinct text is decoded once.

    Args:
        column: The cells.

    Returns:
        `(texts, codes)`, where `texts[codes[row]]` is the canonical text of a cell. A code may be -1, for the last
        text. `texts` may contain duplicates and unused entries.
    """
    if is_series(column):
        return _factorize_series(column)
    if not isinstance(column, list):
        return _factorize_arrow(column)
    texts = column if set(map(type, column)) == {str} else list(map(convert_to_text, column))
    code_by_text = {text: code for code, text in enumerate(dict.fromkeys(texts))}
    return list(code_by_text), np.fromiter(map(code_by_text.__getitem__, texts), np.intp, len(texts))


def _factorize_series(series: pd.Series) -> Factorization:
    if series.dtype.name == "category":
        return [*map(convert_to_text, series.array.categories), ""], series.array.codes
    if getattr(series.dtype, "storage", None) == "pyarrow":
        return _factorize_arrow(series.array.__arrow_array__())
    is_large_object_column = series.dtype.kind == "O" and len(series) > _IDENTITY_SAMPLE_SIZE
    if is_large_object_column and (factorization := _factorize_by_identity(np.asarray(series.array))):
        return factorization
    try:
        codes, values = series.array.factorize()
    except TypeError:  # Unhashable cells, such as lists.
        return factorize_column(series.tolist())
    return [*map(convert_to_text, values), ""], codes


def _factorize_by_identity(cells: NDArray[np.object_]) -> Factorization | None:
    """Factorize by object address, which is faster than hashing strings. pandas' readers intern repeated strings.

    Returns None if a sample of the cells has too many distinct objects.
    """
    import pandas as pd

    if cells.dtype != object or len(set(map(id, cells[:_IDENTITY_SAMPLE_SIZE]))) > _IDENTITY_SAMPLE_SIZE // 8:
        return None
    codes, addresses = pd.factorize(np.frombuffer(cells.tobytes(), np.intp), size_hint=_IDENTITY_SAMPLE_SIZE)
    representative_rows = np.empty(len(addresses), np.intp)
    representative_rows[codes] = np.arange(len(cells))
    texts, merged_codes = factorize_column(cells[representative_rows].tolist())
    return texts, codes if len(texts) == len(addresses) else merged_codes[codes]


def _factorize_arrow(array: ArrowColumn) -> Factorization:
    import pyarrow as pa

    try:
        encoded = array if pa.types.is_dictionary(array.type) else array.dictionary_encode(null_encoding="encode")
    except pa.ArrowNotImplementedError:
        return factorize_column(array.to_pylist())
    if isinstance(encoded, pa.ChunkedArray):
        encoded = encoded.chunk(0) if encoded.num_chunks == 1 else encoded.combine_chunks()
    dictionary = encoded.dictionary
    values = dictionary.to_numpy(False) if pa.types.is_floating(dictionary.type) else dictionary.to_pylist()
    codes = encoded.indices.cast(pa.int32()).fill_null(-1) if encoded.null_count else encoded.indices
    return [*map(convert_to_text, values), ""], codes.to_numpy()


def split_numbers(column: Column) -> tuple[NDArray[np.float64], Column | None]:
    """Return the numeric cells (NaN elsewhere), and a column of the cells left to parse, or None if there are none."""
    if is_series(column):
        if column.dtype.kind in "iufb":
            return column.to_numpy(float, na_value=np.nan, copy=True), None
        if column.dtype.name in ("object", "category"):
            column = column.tolist()
    elif not isinstance(column, list):
        import pyarrow as pa

        if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
            return np.array(column.to_numpy(zero_copy_only=False), float), None
        if pa.types.is_decimal(column.type):
            column = column.to_pylist()
        elif pa.types.is_string(column.type) and (decimals := _parse_decimals_with_arrow(column)) is not None:
            return decimals, None
    if not isinstance(column, list) or not (cell_types := set(map(type, column))) - {str}:
        return np.full(len(column), np.nan), column
    if cell_types <= {float, type(None)}:
        return np.array(column, float), None
    # Integers are parsed as text: their text is unambiguous, and converting them directly can overflow a float.
    float_types = {cell_type for cell_type in cell_types if issubclass(cell_type, float | np.floating | Decimal)}
    numbers = np.array([cell if type(cell) in float_types else None for cell in column], float)
    return numbers, [None if type(cell) in float_types else cell for cell in column]


def _parse_decimals_with_arrow(cells: ArrowColumn) -> NDArray[np.float64] | None:
    """Cast strings to floats without factorizing, which gains nothing for continuous data.

    Returns None unless the leading cells use a decimal point unambiguously and all cells are finite or missing.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    sample = [text or "" for text in cells[:_DECIMAL_SAMPLE_SIZE].to_pylist()]
    if "." not in "".join(sample) or parse_plain_numbers(sample) is None:
        return None
    for mask_missing_values in (False, True):
        if mask_missing_values:
            cells = pc.if_else(pc.is_in(cells, pa.array(MISSING_VALUE_TOKENS, pa.string())), None, cells)
        with suppress(pa.ArrowInvalid):
            numbers = np.array(cells.cast(pa.float64()).to_numpy(zero_copy_only=False))
            if np.isfinite(numbers).sum() == len(cells) - cells.null_count:
                return numbers
    return None


def find_blank_cells(column: Column) -> NDArray[np.bool_]:
    """Return a mask of the empty or whitespace-only cells in a CSV or workbook column."""
    if isinstance(column, list):
        return np.array([isinstance(cell, str) and not cell.strip() for cell in column], bool)
    import pyarrow.compute as pc

    return pc.binary_length(pc.utf8_trim_whitespace(column)).to_numpy() == 0


def take_cells(column: Column, rows: slice | NDArray[np.intp]) -> Column:
    """Select cells by position."""
    if isinstance(rows, slice):
        return column.iloc[rows] if is_series(column) else column[rows]
    return [column[row] for row in rows.tolist()] if isinstance(column, list) else column.take(rows)


def concatenate_columns(chunks: list[Column]) -> Column:
    """Concatenate the chunks of one column that were read from a file."""
    if all(isinstance(chunk, list) for chunk in chunks):
        return [cell for chunk in chunks for cell in chunk]
    import pyarrow as pa

    return pa.chunked_array([convert_to_arrow(chunk) for chunk in chunks])


def convert_to_arrow(column: Column) -> ArrowColumn:
    """Convert a column that was read from a file to Arrow.

    Args:
        column: A list of CSV or workbook cells, or an Arrow array.

    Returns:
        A string array for a list; otherwise `column` itself.
    """
    import pyarrow as pa

    return pa.array(list(map(convert_to_text, column)), pa.string()) if isinstance(column, list) else column
