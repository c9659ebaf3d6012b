"""Serialization of draws: ArviZ's netCDF layout, or a table with one row per draw."""

import io
import json
import math
import os
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from bayesppl.errors import BayespplError
from bayesppl.mcmc.libraries import suppress_library_warnings
from bayesppl.mcmc.names import AUXILIARY_SEPARATOR, FORMAT_KEY, FORMAT_VERSION, spec_name
from bayesppl.spec.argument_checks import check_path_argument
from bayesppl.utils.file_io import PathLike, write_atomically

if TYPE_CHECKING:
    import xarray

FILE_EXTENSIONS = (".nc", ".csv", ".csv.gz", ".tsv", ".tsv.gz", ".parquet")
POINTWISE_GROUPS = ("log_likelihood", "posterior_predictive")
RESERVED_COLUMNS = ("chain", "draw", FORMAT_KEY)


def check_output_path(path: PathLike) -> None:
    """Validate the destination of `save_draws`, so that an error is reported before sampling.

    Raises:
        BayespplError: If the directory does not exist, the extension is unsupported, or netCDF output lacks h5py.
    """
    check_path_argument(path)
    if not Path(path).parent.is_dir():
        raise BayespplError(f"{path}: cannot be written: the directory {Path(path).parent} does not exist")
    if not os.fspath(path).lower().endswith(FILE_EXTENSIONS):
        raise BayespplError(f"{path}: unsupported file extension for draws; use one of {', '.join(FILE_EXTENSIONS)}")
    if os.fspath(path).lower().endswith(".nc"):
        require_h5py(path)


def make_partial_path(path: PathLike) -> str:
    """Insert `.partial` before the extension of a `path` that `check_output_path` accepts."""
    text = os.fspath(path)
    stem_length = len(text) - next(len(extension) for extension in FILE_EXTENSIONS if text.lower().endswith(extension))
    return f"{text[:stem_length]}.partial{text[stem_length:]}"


def require_h5py(path: PathLike) -> None:
    """Raise BayespplError if h5py, which reads and writes the netCDF file at `path`, is not installed."""
    if find_spec("h5py") is None:
        raise BayespplError(
            f"{path}: netCDF files need h5py, which is not installed; use a .parquet or .csv file, "
            "or run `pip install h5py` (on Python 3.14, if it has no build for your version)"
        )


def get_draws_group(draws: xarray.DataTree) -> xarray.DataTree:
    """Return the `posterior` group of `draws` or, if it has none, the `prior` group."""
    for name in ("posterior", "prior"):
        if hasattr(draws, name):
            return getattr(draws, name)
    raise BayespplError(f"draws: expected ArviZ data with a posterior, as from `sample`, not {type(draws).__name__}")


def save_draws(draws: "xarray.DataTree", path: PathLike) -> None:  # noqa: UP037
    """Write draws to a file atomically.

    Args:
        draws: The result of `sample`.
        path: The destination. Its extension selects the format: .nc, .csv, .csv.gz, .tsv, .tsv.gz or .parquet.

    Raises:
        BayespplError: If `draws` has no posterior or prior group, or `path` is invalid or cannot be written.
    """
    check_output_path(path)
    group = get_draws_group(draws)
    if os.fspath(path).lower().endswith(".nc"):
        content = _serialize_netcdf(draws)
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)
        return
    import pyarrow

    from bayesppl.tabular.writer import write_batches

    names, columns = zip(*_iter_columns(draws, group), strict=True)
    write_batches([pyarrow.Table.from_arrays(list(columns), names=list(names))], path)


def _serialize_netcdf(draws: xarray.DataTree) -> bytes:
    """Serialize in memory, because HDF5 does not recover from a full disk and can then crash the process on exit."""
    content = io.BytesIO()
    with suppress_library_warnings():
        for node in draws.subtree:
            write_options = {"mode": "w"} if node.is_root else {"mode": "a", "group": node.path}
            dataset = _reorder_variables(node.to_dataset())
            # Compression keeps states compact, where a narrow dtype would overflow in the reader's arithmetic.
            encoding = {
                name: {"zlib": True, "complevel": 1, "shuffle": True}
                for name, variable in dataset.variables.items()
                if variable.attrs.get("kind") == "states"
            }
            dataset.to_netcdf(content, engine="h5netcdf", encoding=encoding, **write_options)
    return content.getvalue()


def _reorder_variables(dataset: xarray.Dataset) -> xarray.Dataset:
    """Put the coordinates first. Writing them after their variables takes time quadratic in the variable count."""
    import xarray

    variables = {name: dataset.variables[name] for name in (*dataset.coords, *dataset.data_vars)}
    return xarray.Dataset(variables, attrs=dataset.attrs).set_coords(list(dataset.coords))


def _iter_columns(draws: xarray.DataTree, group: xarray.DataTree) -> Iterator[tuple[str, ArrayLike]]:
    """Yield the name and values of each table column. Those of POINTWISE_GROUPS have the group as a prefix."""
    chain, draw = np.indices((group.sizes["chain"], group.sizes["draw"])).reshape(2, -1)
    yield from (("chain", chain), ("draw", draw))
    yield from _iter_group_columns(group)
    for group_name in POINTWISE_GROUPS:
        if hasattr(draws, group_name):
            columns = _iter_group_columns(getattr(draws, group_name))
            yield from ((f"{group_name}{AUXILIARY_SEPARATOR}{name}", column) for name, column in columns)
    yield FORMAT_KEY, np.full(len(chain), FORMAT_VERSION, dtype=np.int8)


def _iter_group_columns(group: xarray.DataTree) -> Iterator[tuple[str, ArrayLike]]:
    """Yield the columns of the spec's variables. States are dictionary-encoded names, and NaN is an empty cell."""
    import pyarrow

    for escaped_name, variable in group.variables.items():
        if variable.dims[:2] != ("chain", "draw") or variable.attrs.get("kind") == "auxiliary":
            continue
        name = escaped_name if spec_name(escaped_name) in RESERVED_COLUMNS else spec_name(escaped_name)
        states = json.loads(variable.attrs.get("states", "[]"))
        labels = product(*(map(str, group[dim].values) for dim in variable.dims[2:]))
        for label, values in zip(labels, variable.values.reshape(math.prod(variable.shape[:2]), -1).T, strict=True):
            column = pyarrow.array(values, from_pandas=True)
            if states:
                column = pyarrow.DictionaryArray.from_arrays(column.cast(pyarrow.int32()), states)
            if variable.attrs.get("kind") == "table":
                yield ".".join((name, *label)), column
            else:
                yield f"{name}[{','.join(label)}]" if label else name, column
