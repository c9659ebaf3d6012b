"""The groups of the ArviZ DataTree that `sample` returns."""

from collections.abc import Sequence

import numpy as np
import xarray

from bayesppl.mcmc.chains import Chains
from bayesppl.mcmc.dataset import (
    SAMPLE_DIMENSIONS,
    Arrays,
    build_attributes,
    build_dataset,
    get_sample_coords,
    widen_integers,
)
from bayesppl.mcmc.libraries import suppress_library_warnings
from bayesppl.mcmc.model.coords import get_dimension_name, get_plate_coords
from bayesppl.mcmc.model.covariates import get_covariates
from bayesppl.mcmc.model.cpds import get_value_dtype
from bayesppl.mcmc.model.evidence import get_point_values
from bayesppl.mcmc.names import AUXILIARY_SEPARATOR, make_auxiliary_name, pymc_name, spec_name
from bayesppl.mcmc.pointwise.groups import ObservationGroup, get_observed_values
from bayesppl.mcmc.pointwise.likelihood import compute_log_likelihood
from bayesppl.mcmc.pointwise.predictive import sample_replicates
from bayesppl.spec.ir.evidence import RepeatedEvidence
from bayesppl.spec.ir.plates import ROW_PLATE, Plate, count_elements, list_element_labels
from bayesppl.spec.scenario import Scenario


def build_draw_groups(
    scenario: Scenario, runner: Chains, values: Arrays, auxiliary_values: Arrays, statistics: Arrays, prior: bool
) -> dict[str, xarray.Dataset]:
    """Return the draws and the sampler's statistics. PyMC's functions need the auxiliary variables among the draws."""
    sample_coords, variables = get_sample_coords(values), {}
    for name, array in auxiliary_values.items():
        dimensions = runner.model.named_vars_to_dims.get(name) or [f"{name}_dim_{k}" for k in range(array.ndim - 2)]
        owner = scenario.variables.get(spec_name(name.removesuffix(f"{AUXILIARY_SEPARATOR}guarded")))
        if owner and array.shape[2:] == (owner.size,):  # The exported model has one axis for each plate.
            dimensions, array = [*get_plate_coords(scenario, owner)], array.reshape(*array.shape[:2], *owner.shape)
        variables[name] = ((*SAMPLE_DIMENSIONS, *dimensions), widen_integers(array), {"kind": "auxiliary"})
    statistics = {"diverging": np.zeros(next(iter(values.values())).shape[:2], dtype=bool), **statistics}
    attributes = {
        "inference_library": "pymc",
        "sampler": runner.description,
        "divergences": int(statistics["diverging"].sum()),
    }
    return {
        "prior" if prior else "posterior": build_dataset(scenario, values, attributes).assign(variables),
        "sample_stats_prior" if prior else "sample_stats": xarray.Dataset(
            {name: (SAMPLE_DIMENSIONS, array) for name, array in statistics.items()}, sample_coords
        ),
    }


def build_data_groups(scenario: Scenario, prior: bool) -> dict[str, xarray.Dataset]:
    """Return `observed_data` and `constant_data`, unless they are empty."""
    groups = {}
    if not prior and (observed := get_observed_values(scenario)):
        arrays = {name: array.astype(get_value_dtype(scenario.variables[name])) for name, array in observed.items()}
        groups["observed_data"] = _build_observed_dataset(scenario, arrays, {})
    if scenario.data is not None and (covariates := get_covariates(scenario)):
        dimension = get_dimension_name(scenario, ROW_PLATE)
        groups["constant_data"] = xarray.Dataset(
            {covariate.pymc_name: (dimension, covariate.values.copy()) for covariate in covariates.values()},
            {dimension: np.arange(scenario.data.row_count)},
        )
    return groups


def build_log_likelihood(scenario: Scenario, groups: Sequence[ObservationGroup], values: Arrays) -> xarray.Dataset:
    """Return the group `log_likelihood`, with one variable for each of `groups`."""
    sample_coords, variables = get_sample_coords(values), {}
    coords = dict(sample_coords)
    for group in groups:
        with suppress_library_warnings():
            array = compute_log_likelihood(group, values)
        dimensions = _register_dimensions(scenario, coords, group.name, group.members[0].plates, group.element_indices)
        variables[pymc_name(group.name)] = _build_variable((*sample_coords, *dimensions), coords, array)
    return xarray.Dataset(variables, coords)


def build_posterior_predictive(
    scenario: Scenario, groups: Sequence[ObservationGroup], values: Arrays, seed: int | None
) -> xarray.Dataset:
    """Return the group `posterior_predictive`, which has the dimensions of `observed_data`."""
    rng = np.random.default_rng(seed)  # The chains use its spawned children.
    with suppress_library_warnings():
        arrays = {name: array for group in groups for name, array in sample_replicates(group, values, rng).items()}
    return _build_observed_dataset(scenario, arrays, get_sample_coords(values))


def _build_observed_dataset(scenario: Scenario, arrays: Arrays, sample_coords: Arrays) -> xarray.Dataset:
    coords, variables = dict(sample_coords), {}
    for name in get_observed_values(scenario):
        variable = scenario.variables[name]
        indices = np.flatnonzero(~np.isnan(get_point_values(scenario, variable)))
        dimensions = (*sample_coords, *_register_dimensions(scenario, coords, name, variable.axes, indices))
        if name in arrays:
            variables[pymc_name(name)] = _build_variable(dimensions, coords, widen_integers(arrays[name]))
            variables[pymc_name(name)].attrs = build_attributes(scenario, name)
    return xarray.Dataset(variables, coords)


def _register_dimensions(
    scenario: Scenario, coords: dict[str, np.ndarray], name: str, plates: Sequence[Plate], indices: np.ndarray | None
) -> tuple[str, ...]:
    """Add the dimensions of the elements `indices`: one for each plate, or a single one for a subset of the elements.

    A dimension has the name of its plates, unless that has other labels.
    """
    if isinstance(evidence := scenario.evidence.get(name), RepeatedEvidence):
        dimension = make_auxiliary_name(name, "repeat")
        coords[dimension] = np.arange(sum(evidence.counts))
        return (dimension,)
    if indices is None or np.array_equal(indices, np.arange(count_elements(plates))) or not plates:
        labels_by_plate = {plate.name: np.array(plate.labels) for plate in plates}
    else:
        labels_by_plate = {",".join(plate.name for plate in plates): np.array(list_element_labels(plates))[indices]}
    dimensions = []
    for plate_name, labels in labels_by_plate.items():
        dimension = get_dimension_name(scenario, plate_name)
        if not np.array_equal(coords.get(dimension, labels), labels):
            dimension = make_auxiliary_name(name, dimension)
        coords[dimension] = labels
        dimensions.append(dimension)
    return tuple(dimensions)


def _build_variable(dimensions: tuple[str, ...], coords: Arrays, array: np.ndarray) -> xarray.Variable:
    return xarray.Variable(dimensions, array.reshape([len(coords[dimension]) for dimension in dimensions]))
