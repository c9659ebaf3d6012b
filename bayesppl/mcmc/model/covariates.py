"""The data columns that the model reads, which become `pm.Data`."""

from typing import NamedTuple

import numpy as np

from bayesppl.mcmc.names import make_auxiliary_name, pymc_name
from bayesppl.spec.scenario import Scenario

# A column's name, and whether it is read as levels instead of numbers.
type CovariateKey = tuple[str, bool]


class Covariate(NamedTuple):
    """A column's name in the PyMC model, and its numbers or level indices with axes (row,)."""

    pymc_name: str
    values: np.ndarray


def get_covariates(scenario: Scenario) -> dict[CovariateKey, Covariate]:
    """Return the columns that the CPDs read. One that shares its name with a dimension or variable gets a suffix."""
    if (data := scenario.data) is None:
        return {}
    variables = scenario.variables.values()
    used_names = {*scenario.variables, *(plate.name for variable in variables for plate in variable.axes)}
    references = [reference for variable in variables for reference in variable.inputs if reference.kind == "column"]
    covariates = {}
    for name, is_categorical in sorted({(reference.name, bool(reference.states)) for reference in references}):
        values = data.levels[name].codes.astype(np.int64) if is_categorical else data.numbers[name].astype(np.float64)
        suffix = "level" if is_categorical else "data"
        covariates[name, is_categorical] = Covariate(
            make_auxiliary_name(name, suffix) if name in used_names else pymc_name(name), values
        )
        used_names.add(name)
    return covariates
