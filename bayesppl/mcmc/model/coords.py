"""Dimension names and coordinate labels, shared by the PyMC model and its draws."""

from collections.abc import Sequence

from bayesppl.mcmc.names import make_auxiliary_name, make_table_key, pymc_name
from bayesppl.spec.ir.variables import Variable
from bayesppl.spec.scenario import Scenario

# The labels of each dimension, in axis order.
type Coords = dict[str, Sequence[object]]


def get_dimension_name(scenario: Scenario, plate: str) -> str:
    """Return the dimension of `plate`. PyMC does not allow a dimension and a variable with the same name."""
    return make_auxiliary_name(plate, "copy") if plate in scenario.variables else pymc_name(plate)


def get_plate_coords(scenario: Scenario, variable: Variable) -> Coords:
    """Return one dimension for each of the axes of `variable`, named after its plate. A scalar variable has none."""
    return {get_dimension_name(scenario, plate.name): plate.labels for plate in variable.axes}


def get_state_coords(variable: Variable) -> Coords:
    return {make_auxiliary_name(variable.name, "state"): variable.states}


def get_table_coords(variable: Variable) -> Coords:
    """Return the dimensions of a Dirichlet table: one per parent, then the variable's states."""
    key, parents = make_table_key(variable.name), variable.cpd.given
    coords: Coords = {make_auxiliary_name(key, f"given{axis}"): parent.states for axis, parent in enumerate(parents)}
    return coords | get_state_coords(variable)
