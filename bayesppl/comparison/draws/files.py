"""Readers for draws in files: netCDF, NumPy's .npz, JAGS's CODA output, and tables."""

import glob
import io
import os
import warnings
import zipfile
import zlib
from pathlib import Path

import numpy as np

from bayesppl.comparison.array_types import FloatArray
from bayesppl.comparison.draws.arrays import read_arrays, read_xarray
from bayesppl.comparison.draws.raw import NameResolver, RawDraws
from bayesppl.comparison.draws.tables import read_table
from bayesppl.errors import BayespplError
from bayesppl.mcmc.storage import require_h5py
from bayesppl.utils.file_io import PathLike, read_bytes, read_text

NETCDF_EXTENSIONS = (".nc", ".nc4", ".netcdf", ".h5")
CODA_INDEX_SUFFIX = "index.txt"


def read_file(path: PathLike, resolver: NameResolver) -> RawDraws:
    """Read `path` with the reader that its suffix selects. Any other suffix is read as a table."""
    origin = os.fspath(path)
    if origin.lower().endswith(NETCDF_EXTENSIONS):
        return _read_netcdf(origin, resolver)
    if origin.lower().endswith(".npz"):
        return _read_npz(origin, resolver)
    if origin.endswith(CODA_INDEX_SUFFIX):
        return read_arrays(_read_coda(origin), resolver, origin)
    return read_table(path, resolver)


def _read_netcdf(path: str, resolver: NameResolver) -> RawDraws:
    import xarray

    require_h5py(path)
    try:
        with (
            open(path, "rb") as stream,
            warnings.catch_warnings(action="ignore"),
            xarray.open_datatree(stream, engine="h5netcdf") as tree,
        ):
            return read_xarray(tree, resolver, path)
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or "it is truncated or is not an ArviZ netCDF-4 file"
        raise BayespplError(f"{path}: cannot be read: {reason}") from None


def _read_npz(path: str, resolver: NameResolver) -> RawDraws:
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(read_bytes(path))) as arrays:
            return read_arrays(arrays, resolver, path)
    except ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error:
        raise BayespplError(f"{path}: cannot be read; write it with numpy.savez, without object arrays") from None


def _read_coda(index_path: str) -> dict[str, list[FloatArray]]:
    """Read CODA output. Each index line has a name and its first and last line number in every chain file."""
    lines = read_text(index_path).splitlines()
    pattern = glob.escape(index_path.removesuffix(CODA_INDEX_SUFFIX)) + "chain[0-9]*.txt"
    chains = [_read_coda_chain(path) for path in sorted(glob.glob(pattern), key=lambda path: (len(path), path))]
    if not chains:
        prefix = Path(index_path).name.removesuffix(CODA_INDEX_SUFFIX)
        raise BayespplError(f"{index_path}: no file {prefix}chain1.txt exists in the same directory")
    arrays = {}
    for line_number, line in enumerate(lines, 1):
        match line.rsplit(maxsplit=2):
            case []:
                continue
            case [name, first, last] if first.isdecimal() and last.isdecimal() and 0 < float(first) <= float(last):
                if float(last) > min(map(len, chains)):
                    raise BayespplError(
                        f"{index_path}:{line_number}: a chain file ends before line {last}; run JAGS again"
                    )
                arrays[name.strip()] = [chain[int(first) - 1 : int(last)] for chain in chains]
            case _:
                raise BayespplError(f"{index_path}:{line_number}: expected a name and two line numbers in a CODA index")
    return arrays


def _read_coda_chain(path: str) -> FloatArray:
    try:
        with warnings.catch_warnings(action="ignore"):
            return np.loadtxt(io.StringIO(read_text(path)), usecols=1, ndmin=1)
    except ValueError as error:
        raise BayespplError(f"{path}: expected an iteration number and a value on each line: {error}") from None
