"""Readers for a mapping of arrays and for ArviZ data (an xarray DataTree or Dataset)."""

import json
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from bayesppl.comparison.array_types import IntArray
from bayesppl.comparison.draws.raw import ArraySelector, NameResolver, RawDraws, RawField, check_format_version
from bayesppl.comparison.draws.weights import LOG_WEIGHT_NAME, read_log_weights
from bayesppl.errors import BayespplError, format_name_list
from bayesppl.mcmc.names import FORMAT_KEY
from bayesppl.tabular.text import convert_to_text

if TYPE_CHECKING:
    import xarray as xr

MAX_VALUE_COUNT = 4_000_000_000
ZERO_BASED_LIBRARIES = ("pymc", "nutpie", "numpyro", "pyro")

# An array with this many chains of this few draws is rejected as transposed.
MIN_TRANSPOSED_CHAINS = 200
MAX_TRANSPOSED_DRAWS = 16


def read_arrays[Key](arrays: Mapping[Key, ArrayLike], resolver: NameResolver, origin: str) -> RawDraws:
    """Read arrays with axes (chain, draw, ...) or (draw, ...), or lists of chains of unequal length."""
    keys = {convert_to_text(key): key for key in arrays}
    selectors, ignored_names = resolver.resolve_names(keys, origin)
    fields, lengths_by_name = [], {}
    for name, selector in selectors.items():
        location = f"{origin}: {name}"
        values, lengths_by_name[name] = _concatenate_chains(arrays[keys[name]], selector, location)
        format_location = partial(_format_draw_location, location, lengths_by_name[name])
        fields.append(RawField(selector, *_factorize_values(values), format_location))
    first_name, chain_lengths = next(iter(lengths_by_name.items()))
    for name, lengths in lengths_by_name.items():
        if lengths != chain_lengths:
            raise BayespplError(
                f"{origin}: {first_name} has {_format_chain_lengths(chain_lengths)}, but {name} has "
                f"{_format_chain_lengths(lengths)}; all variables must have the same number of chains and draws"
            )
    raw = RawDraws(origin, fields, chain_lengths, ignored_names)
    if resolver.has_log_weights(keys):
        raw.log_weights = read_log_weights(arrays[keys[LOG_WEIGHT_NAME]], chain_lengths, f"{origin}: {LOG_WEIGHT_NAME}")
    return raw


def read_xarray(data: xr.DataTree | xr.Dataset | xr.DataArray, resolver: NameResolver, origin: str) -> RawDraws:
    """Read the `posterior` group of a DataTree, or a Dataset, leaf node or named DataArray that is the posterior."""
    import xarray as xr

    if isinstance(data, xr.DataArray):
        if data.name is None:
            raise BayespplError(f"{origin}: the DataArray has no name; pass it in a dict, under its variable's name")
        data = data.to_dataset()
    groups = list(data.children) if isinstance(data, xr.DataTree) else []
    if groups and "posterior" not in groups:
        raise BayespplError(
            f"{origin}: has no group 'posterior' of draws to compare; its groups: {format_name_list(groups)}"
        )
    group = data["posterior"] if groups else data
    posterior, chain_starts = _unstack_samples(group.to_dataset() if isinstance(group, xr.DataTree) else group)
    # Dataset.__getitem__ is linear in the number of variables; a lookup in Dataset.variables is not.
    variables = dict(posterior.variables)
    keys = {str(key): key for key in posterior.data_vars}
    selectors, ignored_names = resolver.resolve_names(keys, origin)
    if (value_count := sum(variables[keys[name]].size for name in selectors)) > MAX_VALUE_COUNT:
        raise BayespplError(
            f"{origin}: has {value_count:,} values, more than the limit of {MAX_VALUE_COUNT:,}; thin the draws"
        )
    arrays: dict[str, ArrayLike] = {
        name: _align_axes(variables, keys[name], _select_axes(selector, variables[keys[name]]), f"{origin}: {name}")
        for name, selector in selectors.items()
    }
    if resolver.has_log_weights(keys):
        arrays[LOG_WEIGHT_NAME] = _align_axes(variables, keys[LOG_WEIGHT_NAME], (), f"{origin}: {LOG_WEIGHT_NAME}")
    elif "sample_stats" in groups and LOG_WEIGHT_NAME in data["sample_stats"].data_vars:
        statistics = data["sample_stats"].variables
        arrays[LOG_WEIGHT_NAME] = _align_axes(statistics, LOG_WEIGHT_NAME, (), f"{origin}: {LOG_WEIGHT_NAME}")
    raw = read_arrays(arrays, resolver, origin)
    if chain_starts is not None:
        raw.chain_lengths = tuple(np.diff(chain_starts, append=sum(raw.chain_lengths)).tolist())
    raw.ignored_names = ignored_names
    if FORMAT_KEY in posterior.attrs:
        check_format_version(posterior.attrs[FORMAT_KEY], origin)
    raw.fields = [
        _attach_saved_states(field, variables[keys[name]]) for name, field in zip(selectors, raw.fields, strict=True)
    ]
    library = str(posterior.attrs.get("inference_library")).lower()
    has_saved_states = any("states" in variables[keys[name]].attrs for name in selectors)
    if FORMAT_KEY in posterior.attrs or has_saved_states or library in ZERO_BASED_LIBRARIES:
        raw.index_base = 0
    raw.indexes_comparisons = FORMAT_KEY in posterior.attrs or has_saved_states or library == "pymc"
    if "sample_stats" in groups and "diverging" in data["sample_stats"].data_vars:
        raw.divergence_count = int(np.count_nonzero(data["sample_stats"]["diverging"].values))
    return raw


def _unstack_samples(dataset: xr.Dataset) -> tuple[xr.Dataset, IntArray | None]:
    """Replace a `sample` dimension, as from `arviz.extract`, by one `draw` dimension sorted by chain and draw.

    The samples may be a shuffled subset. Also return the index at which each chain starts, if there is a `chain` level.
    """
    if "sample" not in dataset.dims or "draw" in dataset.dims:
        return dataset, None
    chain_starts = None
    if {"chain", "draw"} <= set(dataset.coords):
        chains = dataset["chain"].values
        order = np.lexsort((dataset["draw"].values, chains))
        dataset, chain_starts = dataset.isel(sample=order), np.unique(chains[order], return_index=True)[1]
    return dataset.drop_vars(["sample", "chain", "draw"], errors="ignore").rename_dims(sample="draw"), chain_starts


def _attach_saved_states(field: RawField, variable: xr.Variable) -> RawField:
    """Label the indices with the state order that `sample` saved, if the spec's order now differs."""
    try:
        saved_states, values = list(map(str, json.loads(variable.attrs["states"]))), field.values
    except KeyError, TypeError, ValueError:
        return field
    if tuple(saved_states) == field.selector.array.states or values.dtype.kind not in "iu":
        return field
    is_in_range = 0 <= values.min() <= values.max() < len(saved_states)
    return field._replace(labels=saved_states, has_state_names=True) if is_in_range else field


def _select_axes(selector: ArraySelector, variable: xr.Variable) -> Sequence[Sequence[object]]:
    """Return the labels of one axis per plate if `variable` has several element dimensions, else the flat labels."""
    return selector.array.plate_axes if len(set(variable.dims) - {"chain", "draw"}) > 1 else selector.array.axes


def _align_axes(
    variables: Mapping[Hashable, xr.Variable], key: Hashable, axes: Sequence[Sequence[object]], location: str
) -> np.ndarray:
    """Return `variables[key]` with axes (chain, draw, ...) and labeled elements in the scenario's order."""
    variable = variables[key]
    if "draw" not in variable.dims:
        raise BayespplError(
            f"{location} has the dimensions ({format_name_list(variable.dims)}); name one of them 'draw'"
        )
    element_dimensions = [dimension for dimension in variable.dims if dimension not in ("chain", "draw")]
    values = variable.set_dims(("chain", "draw", *element_dimensions)).values
    for axis, (dimension, labels) in enumerate(zip(element_dimensions, axes, strict=False), 2):
        coordinates = variables[dimension].values.tolist() if dimension in variables else []
        index_by_label = {convert_to_text(coordinate): index for index, coordinate in enumerate(coordinates)}
        expected_labels = list(map(str, labels))
        is_range_index = coordinates == list(range(len(coordinates)))
        is_unique = len(index_by_label) == len(coordinates)
        if not is_range_index and is_unique and index_by_label.keys() == set(expected_labels):
            values = values.take([index_by_label[label] for label in expected_labels], axis)
    return values


def _concatenate_chains(
    source: ArrayLike, selector: ArraySelector, location: str
) -> tuple[np.ndarray, tuple[int, ...]]:
    """Validate the shape of `source`, and return values with axes (draw, ...) and the chain lengths."""
    shape = () if selector.subscripts else selector.array.fixed_values.shape
    try:
        if isinstance(source, list | tuple) and _is_ragged(source):
            values, chain_lengths = np.concatenate(source), tuple(map(len, source))
            if values.shape[1:] == shape and min(chain_lengths):
                return values, chain_lengths
            raise ValueError
        values = np.asarray(source)
    except ValueError, TypeError:
        raise BayespplError(f"{location} is not an array of draws; {_format_expected_shape(shape)}") from None
    if np.ma.is_masked(source):
        raise BayespplError(f"{location} has masked values; every draw must have a value")
    plate_shape = tuple(map(len, selector.array.plate_axes))
    if len(plate_shape) > len(shape) > 0 and values.shape[1:][-len(plate_shape) :] == plate_shape:
        values = values.reshape(*values.shape[: -len(plate_shape)], *shape)
    if values.ndim == len(shape) + 3 and values.shape[-1] == 1:  # A scalar stored as a vector of length 1.
        values = values[..., 0]
    sample_ndim = values.ndim - len(shape)
    if sample_ndim not in (1, 2) or values.shape[sample_ndim:] != shape:
        raise BayespplError(f"{location} has the shape {values.shape}; {_format_expected_shape(shape)}")
    chain_count, draw_count = (1, *values.shape[:sample_ndim])[-2:]
    if not chain_count * draw_count:
        raise BayespplError(f"{location} has no draws")
    chain_lengths = (draw_count,) * chain_count
    if chain_count >= MIN_TRANSPOSED_CHAINS and draw_count <= MAX_TRANSPOSED_DRAWS:
        raise BayespplError(
            f"{location} has the shape {values.shape}, which is {_format_chain_lengths(chain_lengths)}; "
            "if axis 0 is the draw, transpose it, and if the chain length is correct, flatten it"
        )
    return values.reshape(chain_count * draw_count, *shape), chain_lengths


def _is_ragged(chains: list | tuple) -> bool:
    is_nested = all(isinstance(chain, list | tuple | np.ndarray) for chain in chains)
    return is_nested and len({len(chain) for chain in chains}) > 1


def _factorize_values(values: np.ndarray) -> tuple[np.ndarray, list[str] | None]:
    """Return numeric `values` unchanged, and others as integer codes with their labels."""
    if values.dtype.kind in "iuf":
        return values, None
    if values.dtype.kind == "b":
        return values.view(np.uint8), ["false", "true"]
    import pandas as pd

    cells = values.ravel().astype(object)
    try:
        codes, labels = pd.factorize(cells, use_na_sentinel=False)
    except TypeError:  # Unhashable cells (lists, dicts). The decoder rejects their string form.
        codes, labels = pd.factorize(cells.astype(str))
    return codes.reshape(values.shape), [convert_to_text(label) for label in labels]


def _format_expected_shape(shape: tuple[int, ...]) -> str:
    element_axes = "".join(f", {size}" for size in shape)
    return f"expected (chain, draw{element_axes}), or (draw{element_axes or ','}) for one chain"


def _format_chain_lengths(lengths: tuple[int, ...]) -> str:
    draw_counts = f"{lengths[0]:,}" if len(set(lengths)) == 1 else format_name_list(lengths)
    return f"{len(lengths):,} chain{'s' * (len(lengths) > 1)} of {draw_counts} draws"


def _format_draw_location(location: str, chain_lengths: tuple[int, ...], draw_index: int) -> str:
    chain = int(np.searchsorted(np.cumsum(chain_lengths), draw_index, side="right"))
    return f"{location}, chain {chain}, draw {draw_index - sum(chain_lengths[:chain])}"
