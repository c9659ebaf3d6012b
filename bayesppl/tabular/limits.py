"""Size limits for tables loaded into memory. `predict` streams CSV and Parquet files of any size."""

from bayesppl.errors import BayespplError

MAX_CELLS = 200_000_000
MAX_BYTES = 2**30


def check_cell_count(row_count: int, column_count: int, origin: str) -> None:
    """Raise BayespplError if the table has more than `MAX_CELLS` cells."""
    if row_count * column_count > MAX_CELLS:
        raise BayespplError(f"{origin}: has more than the limit of {MAX_CELLS:,} cells; remove unused rows or columns")


def check_byte_count(uncompressed_size: int, origin: str) -> None:
    """Raise BayespplError if `uncompressed_size` exceeds `MAX_BYTES`."""
    if uncompressed_size > MAX_BYTES:
        raise BayespplError(f"{origin}: is larger than the limit of {MAX_BYTES >> 20:,} MB; is it the right file?")
