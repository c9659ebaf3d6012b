"""What a Scenario retains of the PyMC model that it was imported from."""

from collections.abc import Mapping
from typing import NamedTuple


class ImportRecord(NamedTuple):
    """The link from a scenario to a `pm.Model`.

    Attributes:
        model: The model with its data frozen, or None once the scenario has been edited.
        pymc_names: The PyMC name of each variable that is sampled.
        auxiliary_names: The variables that results omit unless they are asked for.
        opaque_names: The PyMC variables that have a log-density factor or an external function.
        checked_point_count: The number of points at which the translation matched the model's log-probability.
    """

    model: object | None
    pymc_names: Mapping[str, str]
    auxiliary_names: frozenset[str]
    opaque_names: tuple[str, ...]
    checked_point_count: int = 0
