"""A PyMC model, with the mapping between its variables and those of the scenario."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bayesppl.mcmc.libraries import pm, pt
from bayesppl.mcmc.model.coords import Coords, get_plate_coords
from bayesppl.mcmc.names import pymc_name
from bayesppl.spec.ir.variables import Variable
from bayesppl.spec.scenario import Scenario


class VariableSource(NamedTuple):
    """The variable or table `key` that a free PyMC variable represents. `element_indices` is None for all of it.

    With `is_zero_indicator`, the PyMC variable is 1 where those elements are zero.
    """

    key: str
    element_indices: np.ndarray | None = None
    is_zero_indicator: bool = False


@dataclass(eq=False)
class CompiledModel:
    """The result of `build_model`.

    Attributes:
        is_exported: Whether the model is for users. Its variables then have one axis per plate, and `pm.set_data` may
            change the number of rows. The samplers need static shapes, and index the elements of flat variables.
        model: The PyMC model.
        values: The tensor of each variable and Dirichlet table, by its key in the spec. A plated variable's is flat.
        sampled_keys: The keys in `values` that have an element that is neither observed nor set by `do`.
        sources: The source of each free PyMC variable.
        supports: The values of each free PyMC variable with finite support.
        log_constant: The spec's log-probability minus the model's.
        outputs: For each variable that may be undefined, its float tensor with NaN there. `values` has placeholders.
        guard_flags: Boolean tensors that are true where a placeholder distribution replaces that of the spec.
        barren_variables: Free variables that no evidence depends on, even if its graph contains them.
        is_hand_written: Whether the model is the user's. Transforms and invalid parameters may then cut any prior, so
            no variable may be drawn ancestrally.
    """

    is_exported: bool = False
    model: pm.Model = field(default_factory=lambda: pm.Model(model=None))
    values: dict[str, pt.TensorVariable] = field(default_factory=dict)
    sampled_keys: list[str] = field(default_factory=list)
    sources: dict[pt.TensorVariable, VariableSource] = field(default_factory=dict)
    supports: dict[pt.TensorVariable, range] = field(default_factory=dict)
    log_constant: float = 0.0
    outputs: dict[str, pt.TensorVariable] = field(default_factory=dict)
    guard_flags: list[pt.TensorVariable] = field(default_factory=list)
    barren_variables: set[pt.TensorVariable] = field(default_factory=set)
    is_hand_written: bool = False

    def register_coords(self, coords: Coords) -> tuple[str, ...] | None:
        """Add `coords` to the model, and return the matching `dims` argument."""
        for dimension, labels in coords.items():
            if dimension not in self.model.coords:
                self.model.add_coord(dimension, labels)
        return tuple(coords) or None

    def is_unflattened(self, variable: Variable) -> bool:
        """Return whether the PyMC variable of `variable` has several axes, unlike its entry in `values`."""
        return self.is_exported and len(variable.axes) > 1

    def register_plates(self, scenario: Scenario, variable: Variable) -> tuple[str, ...] | None:
        """Return the `dims` of the PyMC variable of `variable`. One that flattens several plates has none."""
        has_dims = self.is_exported or len(variable.axes) < 2
        return self.register_coords(get_plate_coords(scenario, variable)) if has_dims else None

    def add_deterministic(self, scenario: Scenario, variable: Variable, value: pt.TensorVariable) -> pt.TensorVariable:
        """Register the flat `value` under the name of `variable`, and return the flat view of the result."""
        name, dims = pymc_name(variable.name), self.register_plates(scenario, variable)
        if self.is_unflattened(variable):
            return pm.Deterministic(name, value.reshape(variable.shape), dims=dims).reshape((variable.size,))
        return pm.Deterministic(name, value, dims=dims)
