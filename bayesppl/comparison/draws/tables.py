"""Reader for tables with one row per draw: files, DataFrames and lists of records."""

import os
from functools import partial

import numpy as np

from bayesppl.comparison.array_types import FloatArray, IntArray
from bayesppl.comparison.draws.raw import ArraySelector, NameResolver, RawDraws, RawField, check_format_version
from bayesppl.comparison.draws.stan import count_warmup_rows
from bayesppl.comparison.draws.weights import LOG_WEIGHT_NAME, read_log_weights
from bayesppl.errors import BayespplError
from bayesppl.mcmc.names import FORMAT_KEY
from bayesppl.tabular.columns import factorize_column
from bayesppl.tabular.reader import read_rows
from bayesppl.tabular.row_batch import RowBatch
from bayesppl.tabular.text import MISSING_VALUE_TOKENS, make_match_key

# The names that ArviZ, CmdStanPy and R's posterior and ggmcmc packages use.
CHAIN_COLUMNS = ("chain", ".chain", "chain__", "chain_id")
DRAW_COLUMNS = ("draw", ".iteration", "iter__", "iteration", "iter", ".draw", "draw__")
DIVERGENCE_COLUMNS = ("diverging", "divergent__")
METADATA_COLUMNS = (*CHAIN_COLUMNS, *DRAW_COLUMNS, *DIVERGENCE_COLUMNS, LOG_WEIGHT_NAME)


def read_table(source: object, resolver: NameResolver) -> RawDraws:
    """Read any table that `read_rows` accepts, and sort its rows by chain and draw."""
    rows = read_rows(source, [*resolver.iter_expected_names(), *METADATA_COLUMNS], check_unused=False)
    is_stan_file = isinstance(source, str | os.PathLike) and "lp__" in rows.column_names
    if warmup_count := count_warmup_rows(source) if is_stan_file else 0:  # type: ignore[arg-type]
        rows = rows.select_rows(slice(warmup_count, None))
    if not len(rows):
        raise BayespplError(f"{rows.origin}: has no draws, only {'warm-up rows' if warmup_count else 'a header'}")
    selectors, unmatched_names = resolver.resolve_names(rows.column_names, rows.origin)
    chain_column, draw_column, divergence_column = (
        next((name for name in names if name in rows.column_names and name not in selectors), None)
        for names in (CHAIN_COLUMNS, DRAW_COLUMNS, DIVERGENCE_COLUMNS)
    )
    row_order, chain_lengths = _sort_rows(rows, chain_column, draw_column)
    columns = dict(zip(rows.column_names, rows.columns, strict=True))
    fields = [_read_field(rows, name, columns[name], selector, row_order) for name, selector in selectors.items()]
    ignored_names = [name for name in unmatched_names if name not in (*METADATA_COLUMNS, FORMAT_KEY)]
    raw = RawDraws(rows.origin, fields, chain_lengths, ignored_names, warmup_count=warmup_count, row_order=row_order)
    if resolver.has_log_weights(columns):
        raw.log_weights = _read_log_weight_column(rows, columns[LOG_WEIGHT_NAME])[row_order]
    if FORMAT_KEY in rows.column_names and FORMAT_KEY not in selectors:
        check_format_version(rows.get_cell_text(0, FORMAT_KEY), rows.origin)
        raw.index_base = "names"
    if divergence_column:
        labels, codes = factorize_column(columns[divergence_column])
        is_divergent = np.array([make_match_key(label) in ("1", "1.0", "true") for label in labels])
        raw.divergence_count = int(is_divergent[codes].sum())
    return raw


def _read_log_weight_column(rows: RowBatch, column: object) -> FloatArray:
    """Parse the column without `decode_numbers`, which rejects -inf."""
    if getattr(column, "dtype", None) != np.float64:
        labels, codes = factorize_column(column)
        is_zero_weight = np.array([label.strip().lower() in ("-inf", "-infinity") for label in labels])[codes]
        column = np.full(len(rows), -np.inf)
        column[~is_zero_weight] = rows.select_rows(np.flatnonzero(~is_zero_weight)).decode_numbers(LOG_WEIGHT_NAME)
    return read_log_weights(np.asarray(column), (len(rows),), f"{rows.origin}: {LOG_WEIGHT_NAME}")


def _read_field(rows: RowBatch, name: str, column: object, selector: ArraySelector, row_order: IntArray) -> RawField:
    array, labels, dtype = selector.array, None, getattr(column, "dtype", None)
    if array.axes and not selector.subscripts:
        example = array.format_key((0,) * len(array.axes))
        raise BayespplError(f"{rows.origin}: {name} is an array and needs one column per element, such as {example}")
    if isinstance(dtype, np.dtype) and dtype.kind in "iuf":
        values = np.asarray(column)
    elif array.states or dtype == np.bool_:
        labels, codes = factorize_column(column)
        # The modulo maps code -1 to the last label.
        values = (codes.astype(np.intp) % len(labels)).astype(np.min_scalar_type(len(labels)))
    else:
        values = rows.decode_numbers(name)
    return RawField(selector, values[row_order], labels, partial(_format_draw_location, rows, name, row_order))


def _format_draw_location(rows: RowBatch, name: str, row_order: IntArray, draw_index: int) -> str:
    return rows.format_location(int(row_order[draw_index]), name)


def _sort_rows(rows: RowBatch, chain_column: str | None, draw_column: str | None) -> tuple[IntArray, tuple[int, ...]]:
    """Return the permutation that sorts `rows` by (chain, draw), and the chain lengths."""
    chain_labels, chain_ids = rows.decode_levels(chain_column) if chain_column else ((), np.zeros(len(rows), np.int32))
    missing_ids = [-1, *(index for index, label in enumerate(chain_labels) if label in MISSING_VALUE_TOKENS)]
    draw_ids = rows.decode_numbers(draw_column) if draw_column else np.arange(len(rows))
    for name, is_missing in ((chain_column, np.isin(chain_ids, missing_ids)), (draw_column, np.isnan(draw_ids))):
        if is_missing.any():
            location = rows.format_location(int(is_missing.argmax()), name)
            raise BayespplError(f"{location}: is empty or NA; every row must have a value for {name}")
    if chain_labels:  # Order the chains by number, as the rows of `log_weights` are.
        chain_ids = np.argsort(np.lexsort((chain_labels, list(map(len, chain_labels))))).astype(np.int32)[chain_ids]
    if not chain_column and len(np.unique(draw_ids)) < len(draw_ids):
        # A new chain starts wherever the draw number decreases.
        chain_ids = np.cumsum(np.diff(draw_ids, prepend=draw_ids[0]) < 0, dtype=np.int32)
    row_order = np.lexsort((draw_ids, chain_ids))
    is_duplicate = (np.diff(chain_ids[row_order]) == 0) & (np.diff(draw_ids[row_order]) == 0)
    if is_duplicate.any():
        row = int(row_order[is_duplicate.argmax() + 1])
        raise BayespplError(
            f"{rows.format_location(row, draw_column)}: draw {draw_ids[row]:.0f} of this chain is duplicated; use one "
            "row per draw and one column per variable, and identify the chains in a column named chain"
        )
    return row_order, tuple(np.bincount(chain_ids).tolist())
