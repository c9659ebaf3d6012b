"""The layout of draws as an ArviZ dataset. It imports neither PyMC nor any sampler."""

import json
from collections.abc import Mapping

import numpy as np
import xarray

from bayesppl.errors import BayespplError
from bayesppl.mcmc.model.coords import Coords, get_plate_coords, get_table_coords
from bayesppl.mcmc.names import FORMAT_KEY, FORMAT_VERSION, make_table_key, pymc_name
from bayesppl.spec.ir.variables import DirichletCPD
from bayesppl.spec.scenario import Scenario

# Arrays with axes (chain, draw, ...), by name.
type Arrays = Mapping[str, np.ndarray]

SAMPLE_DIMENSIONS = ("chain", "draw")
MAX_RESULT_BYTES = 8 * 2**30
VALUE_BYTES = 8


def get_coords_by_key(scenario: Scenario) -> dict[str, Coords]:
    """Return the element dimensions of each variable and Dirichlet table."""
    coords = {}
    for name, variable in scenario.variables.items():
        coords[name] = get_plate_coords(scenario, variable)
        if isinstance(variable.cpd, DirichletCPD):
            coords[make_table_key(name)] = get_table_coords(variable)
    return coords


def check_result_size(total_draws: int, values_per_draw: int) -> None:
    """Raise BayespplError if the draws would be empty or exceed `MAX_RESULT_BYTES`."""
    byte_count = VALUE_BYTES * total_draws * values_per_draw
    if not byte_count:
        raise BayespplError(
            "every variable is fixed by `observe` or `do`, so there is nothing to sample; remove one from them"
        )
    if byte_count > MAX_RESULT_BYTES:
        raise BayespplError(
            f"draws: {total_draws:,} draws need {byte_count // 2**30:,} GB, "
            f"over the limit of {MAX_RESULT_BYTES // 2**30} GB; reduce draws or chains"
        )


def build_dataset(scenario: Scenario, values: Arrays, attributes: Mapping[str, object]) -> xarray.Dataset:
    """Return the dataset of `values`, which holds at least one array by its key in the spec. Plates may be flat."""
    coords = get_coords_by_key(scenario)
    event_coords = {dimension: np.array(labels) for key in values for dimension, labels in coords[key].items()}
    variables = {
        pymc_name(key): (
            (*SAMPLE_DIMENSIONS, *coords[key]),
            widen_integers(array).reshape(*array.shape[:2], *map(len, coords[key].values())),
            build_attributes(scenario, key),
        )
        for key, array in values.items()
    }
    return xarray.Dataset(
        variables, get_sample_coords(values) | event_coords, {FORMAT_KEY: FORMAT_VERSION, **attributes}
    )


def get_sample_coords(values: Arrays) -> dict[str, np.ndarray]:
    """Return the chain and draw indices of `values`."""
    return dict(zip(SAMPLE_DIMENSIONS, map(np.arange, next(iter(values.values())).shape), strict=False))


def widen_integers(array: np.ndarray) -> np.ndarray:
    """Convert compact integers to int64, so that arithmetic on states does not overflow."""
    return array if array.dtype.kind == "f" else array.astype(np.int64, copy=False)


def build_attributes(scenario: Scenario, key: str) -> dict[str, str]:
    """Return the metadata needed to read saved draws without the spec. JSON keeps any state name valid in netCDF."""
    variable = scenario.variables.get(key)
    if variable is None:
        return {"kind": "table"}
    return {"kind": "states", "states": json.dumps(variable.states)} if variable.states else {"kind": "number"}
