"""Conversion of any supported source of draws to validated `Draws`."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TypeIs

import numpy as np
from numpy.typing import ArrayLike

from bayesppl.comparison.array_types import BoolArray, FloatArray
from bayesppl.comparison.draws.arrays import read_arrays, read_xarray
from bayesppl.comparison.draws.duplicates import drop_duplicate_chains
from bayesppl.comparison.draws.files import read_file
from bayesppl.comparison.draws.layout import Draws, Layout
from bayesppl.comparison.draws.raw import IndexBase, NameResolver, RawDraws, RawField
from bayesppl.comparison.draws.state_decoder import INDEX_BASES, factorize_field, infer_index_bases
from bayesppl.comparison.draws.subscripts import resolve_subscripts
from bayesppl.comparison.draws.tables import read_table
from bayesppl.comparison.draws.weights import (
    LOG_WEIGHT_NAME,
    WeightDiagnostics,
    merge_weight_diagnostics,
    read_log_weights,
    resample_draws,
)
from bayesppl.errors import BayespplError, format_name_list
from bayesppl.tabular.text import MISSING_VALUE_TOKENS
from bayesppl.utils.file_io import PathLike


class DrawsReader:
    """Reads successive sources for one scenario. An index base inferred from one source applies to later ones.

    Args:
        layout: The arrays that a draw may contain.
        index_base: The encoding of states, or None to infer it.
        is_partly_undefined: Whether an array's draws may be empty or NaN.
    """

    def __init__(
        self, layout: Layout, index_base: IndexBase | None, is_partly_undefined: Callable[[str], bool]
    ) -> None:
        if index_base is not None and index_base not in INDEX_BASES:
            raise BayespplError(f"index_base: must be 0, 1 or 'names', not {index_base!r}")
        self.divergence_count: int | None = None
        self.weights: WeightDiagnostics | None = None
        self._indexes_comparisons = index_base == 0
        self._warmup_count = self._duplicate_count = 0
        self._resolver = NameResolver(layout)
        self._index_base, self._is_partly_undefined = index_base, is_partly_undefined
        self._ignored_names: dict[str, None] = {}
        self._has_one_based_states = False

    @property
    def ignored_names(self) -> list[str]:
        """The names so far that match nothing in the scenario."""
        return list(self._ignored_names)

    @property
    def notes(self) -> list[str]:
        """Report notes on the sources read so far."""
        notes = []
        if self._ignored_names:
            notes.append(f"Not in the scenario, so ignored: {format_name_list(self._ignored_names)}.")
        if self._has_one_based_states:
            notes.append("States were read as indices that count from 1.")
        if self._warmup_count:
            notes.append(f"{self._warmup_count:,} saved warm-up rows were dropped.")
        if self._duplicate_count:
            notes.append(f"Chains that repeat another were dropped: {self._duplicate_count:,}. Give each its own seed.")
        return notes

    def read_draws(self, source: object, origin: str = "draws", log_weights: ArrayLike | None = None) -> Draws:
        """Read and validate `source`, and resample it if it is weighted. Errors call an in-memory source `origin`."""
        row_order = None
        if isinstance(source, list | tuple) and source and all(map(_is_path, source)):
            raw_files = [self._read_raw(path, origin) for path in source]
            draws = _concatenate_files([self._decode_draws(raw) for raw in raw_files], source)
            source_weights = _concatenate_log_weights(raw_files)
            row_order = raw_files[0].row_order if len(raw_files) == 1 else None
        else:
            raw = self._read_raw(source, origin)
            draws, source_weights, row_order = self._decode_draws(raw), raw.log_weights, raw.row_order
        if log_weights is not None:
            if source_weights is not None:
                raise BayespplError(f"log_weights: the draws already have {LOG_WEIGHT_NAME}; give the weights once")
            source_weights = read_log_weights(log_weights, draws.chain_lengths, "log_weights")
            if row_order is not None and np.ndim(next(iter(log_weights))) == 0:  # type: ignore[arg-type]
                source_weights = source_weights[row_order]  # A flat array follows the rows of the table.
        if source_weights is not None:
            draws, diagnostics = resample_draws(draws, source_weights, origin)
            self.weights = merge_weight_diagnostics(self.weights, diagnostics)
            return draws
        distinct_draws = drop_duplicate_chains(draws)
        self._duplicate_count += draws.chain_count - distinct_draws.chain_count
        return distinct_draws

    def _decode_draws(self, raw: RawDraws) -> Draws:
        self._warmup_count += raw.warmup_count
        self._ignored_names |= dict.fromkeys(raw.ignored_names)
        if raw.divergence_count is not None:
            self.divergence_count = (self.divergence_count or 0) + raw.divergence_count
        if self._index_base is None:
            self._index_base = raw.index_base
        masks = {field.selector: self._find_undefined_draws(field) for field in raw.fields}
        raw_fields = [_fill_undefined_draws(field, masks[field.selector]) for field in raw.fields]
        fields = self._decode_categorical_fields(raw, raw_fields)
        fields += [
            field._replace(values=_decode_numbers(field)) for field in raw_fields if not field.selector.array.states
        ]
        fields = [
            field
            if (mask := masks[field.selector]) is None
            else field._replace(values=np.where(mask, np.nan, field.values))
            for field in fields
        ]
        arrays = {field.selector.array.name: field.values for field in fields if not field.selector.subscripts}
        element_fields = [field for field in fields if field.selector.subscripts]
        element_ids = resolve_subscripts([field.selector for field in element_fields], self._index_base, raw.origin)
        elements = {element: field.values for element, field in zip(element_ids, element_fields, strict=True)}
        return Draws(arrays, elements, raw.chain_lengths)

    def _read_raw(self, source: object, origin: str) -> RawDraws:
        # Duck typing avoids importing pandas and xarray.
        if _is_path(source):
            return read_file(source, self._resolver)
        if hasattr(source, "iloc") and hasattr(source, "columns"):
            return read_table(source, self._resolver)
        if hasattr(source, "data_vars") or hasattr(source, "to_dataset"):
            return read_xarray(source, self._resolver, origin)
        if isinstance(source, Mapping):
            return read_arrays(source, self._resolver, origin)
        if isinstance(source, list | tuple) and source and isinstance(source[0], Mapping):
            return read_table(source, self._resolver)
        raise BayespplError(
            f"{origin}: expected ArviZ data, a dict of arrays by variable name, a DataFrame or a file path, "
            f"got {'None' if source is None else type(source).__name__}"
        )

    def _find_undefined_draws(self, field: RawField) -> BoolArray | None:
        """Return the mask of empty values, or None if there are none or they are errors."""
        array = field.selector.array
        if field.labels is not None:
            mask = np.array([label in MISSING_VALUE_TOKENS and label not in array.states for label in field.labels])
            mask = mask[field.values] if mask.any() else mask
        else:
            mask = np.isnan(field.values) if field.values.dtype.kind == "f" else np.zeros(0, bool)
        return mask if mask.any() and self._is_partly_undefined(array.name) else None

    def _decode_categorical_fields(self, raw: RawDraws, raw_fields: Sequence[RawField]) -> list[RawField]:
        indexes_comparisons = self._indexes_comparisons or raw.indexes_comparisons
        fields = [factorize_field(field, indexes_comparisons) for field in raw_fields if field.selector.array.states]
        bases, self._index_base = infer_index_bases(fields, self._index_base, raw.origin)
        self._has_one_based_states |= 1 in bases
        return [
            factorized.field._replace(values=factorized.decode_states(base))
            for factorized, base in zip(fields, bases, strict=True)
        ]


def _is_path(source: object) -> TypeIs[PathLike]:
    return isinstance(source, str | os.PathLike)


def _fill_undefined_draws(field: RawField, mask: BoolArray | None) -> RawField:
    """Replace the masked values by a defined one, so that the decoders see valid values only."""
    if mask is None:
        return field
    if mask.all():
        return field._replace(values=np.ones(mask.shape, np.uint8), labels=None)
    return field._replace(values=np.where(mask, field.values[~mask][0], field.values))


def _decode_numbers(field: RawField) -> np.ndarray:
    """Return the values of a numeric field, which must be finite, and integral for an integer variable."""
    values, array = field.values, field.selector.array
    if field.labels is not None:
        values = np.array([_parse_number(label) for label in field.labels])[values]
    if values.dtype.kind == "f":
        is_invalid, expected = ~np.isfinite(values), "a finite number"
        if not is_invalid.any() and array.variable.is_integer and not array.is_table:
            is_invalid, expected = values != np.round(values), "an integer"
        if is_invalid.any():
            index = tuple(np.argwhere(is_invalid)[0])
            if field.labels is not None:
                actual = repr(field.labels[field.values[index]][:200])
            else:
                actual = "empty or NaN" if np.isnan(values[index]) else f"{values[index]}"
            location = field.format_location(int(index[0]))
            raise BayespplError(f"{location}: is {actual}, but a draw of {array.name} must be {expected}")
    return values


def _parse_number(label: str) -> float:
    try:
        return float({"false": "0", "true": "1"}.get(label, label))
    except ValueError:
        return np.nan


def _concatenate_log_weights(raw_files: Sequence[RawDraws]) -> FloatArray | None:
    log_weights = [raw.log_weights for raw in raw_files if raw.log_weights is not None]
    if 0 < len(log_weights) < len(raw_files):
        origin = next(raw.origin for raw in raw_files if raw.log_weights is None)
        raise BayespplError(f"{origin}: has no {LOG_WEIGHT_NAME}, but another file has; pass files from the same run")
    return np.concatenate(log_weights) if log_weights else None


def _concatenate_files(draws_by_file: list[Draws], paths: Sequence[PathLike]) -> Draws:
    """Combine the chains of several files, which must be distinct and contain the same variables."""
    first = draws_by_file[0]
    if len({os.path.realpath(path) for path in paths}) < len(paths):
        raise BayespplError(f"{format_name_list(paths)}: a file is listed twice, so its draws would count twice")
    for draws, path in zip(draws_by_file, paths, strict=True):
        if not draws.has_same_variables(first):
            raise BayespplError(
                f"{path}: has the variables {format_name_list(draws.format_variable_names())}, but {paths[0]} has "
                f"{format_name_list(first.format_variable_names())}; pass files from the same run"
            )
    return Draws(
        {name: np.concatenate([draws.arrays[name] for draws in draws_by_file]) for name in first.arrays},
        {element: np.concatenate([draws.elements[element] for draws in draws_by_file]) for element in first.elements},
        tuple(length for draws in draws_by_file for length in draws.chain_lengths),
    )
