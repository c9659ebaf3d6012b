"""The leaves of a log-probability graph: discrete variables to tabulate over, and the values of all others."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np
from pytensor.graph.basic import Variable

from bayesppl.mcmc.graph.evaluator import GraphEvaluator, VariableValues

# A PyMC point: the value of each value variable, by name.
type Point = Mapping[str, np.ndarray]


class Site(NamedTuple):
    """A finite discrete PyMC variable. Its scalar elements have consecutive indices from `offset`, in C order."""

    name: str
    offset: int
    shape: tuple[int, ...]
    support: range
    dtype: str

    @property
    def elements(self) -> range:
        return range(self.offset, self.offset + prod(self.shape))

    @property
    def dependencies(self) -> np.ndarray:
        """The dependency array, with axes (slot, *shape), in which each element depends only on itself."""
        return np.arange(self.offset, self.elements.stop).reshape(1, *self.shape)


@dataclass(frozen=True)
class GraphInputs:
    """The graph variables at which traversal stops.

    Attributes:
        sites: The variables to tabulate over.
        values: Data for observed variables, and reference values for free ones.
        dynamic: The free variables that are not sites, each with its key in a Point.
    """

    sites: Mapping[Variable, Site]
    values: Mapping[Variable, np.ndarray]
    dynamic: Mapping[Variable, str]

    def __contains__(self, variable: object) -> bool:
        return variable in self.sites or variable in self.dynamic or variable in self.values

    def find_sites(self, evaluator: GraphEvaluator) -> dict[Variable, Site]:
        """Return the sites that `evaluator` reads, ordered by offset."""
        sites = [(variable, self.sites[variable]) for variable in evaluator.inputs if variable in self.sites]
        return dict(sorted(sites, key=lambda item: item[1].offset))

    def find_dynamic_inputs(self, evaluator: GraphEvaluator) -> dict[Variable, str]:
        return {variable: self.dynamic[variable] for variable in evaluator.inputs if variable in self.dynamic}

    def get_non_site_values(self, evaluator: GraphEvaluator) -> VariableValues:
        return {variable: self.values[variable] for variable in evaluator.inputs if variable not in self.sites}

    def build_reference_values(self, evaluator: GraphEvaluator) -> VariableValues:
        """Return a value for each input of `evaluator`, with every site at the minimum of its support."""
        sites = self.find_sites(evaluator)
        minima = {variable: np.full(site.shape, site.support[0], site.dtype) for variable, site in sites.items()}
        return self.get_non_site_values(evaluator) | minima

    def bind_states(self, evaluator: GraphEvaluator, states: VariableValues) -> Callable[[Point], list[np.ndarray]]:
        """Return the outputs of `evaluator` at the batched site values `states`, as a function of the point."""
        values, dynamic = self.get_non_site_values(evaluator) | states, self.find_dynamic_inputs(evaluator)
        if not dynamic:
            return lambda point: evaluator.evaluate_outputs(values)
        evaluate = evaluator.bind_inputs(values, dynamic)
        return lambda point: evaluate({variable: np.asarray(point[name]) for variable, name in dynamic.items()})


def align_batch_axis(values: np.ndarray, axis: int, batch_ndim: int) -> np.ndarray:
    """Reshape `values` so that its first axis becomes number `axis` of `batch_ndim` leading batch axes."""
    return values.reshape((1,) * axis + (len(values),) + (1,) * (batch_ndim - axis - 1) + values.shape[1:])
