"""The graph inputs of an observation group, and their values in batches of draws."""

from collections.abc import Iterator, Mapping

import numpy as np

from bayesppl.mcmc.libraries import pm, pt
from bayesppl.mcmc.model.cpds import get_value_dtype
from bayesppl.mcmc.model.distributions import DistributionFactory, build_distribution_factory
from bayesppl.mcmc.model.evidence import get_point_values
from bayesppl.mcmc.model.expressions import ExpressionCompiler
from bayesppl.mcmc.model.multivariate import build_multivariate_factory
from bayesppl.mcmc.names import make_table_key
from bayesppl.mcmc.pointwise.groups import ObservationGroup
from bayesppl.mcmc.tracing.batch import MAX_BATCH_ELEMENTS, DrawBatch
from bayesppl.spec.ir.variables import Variable


class GroupContext:
    """Compiles the members of `group` on its elements, with every input taken from `draws`.

    Args:
        group: The observation group.
        draws: The result of `Chains.draw_samples`.

    Attributes:
        compiler: The context of the group's elements.
        overrides: The compiler's replacement tensors, to which callers add members.
        arrays: The draws of each input and member that is not fixed, with axes (draw, *shape).
    """

    def __init__(self, group: ObservationGroup, draws: Mapping[str, np.ndarray]) -> None:
        scenario, self.group = group.scenario, group
        self.draw_count = int(np.prod(next(iter(draws.values())).shape[:2]))
        references = [reference for member in group.members for reference in member.inputs]
        keys = {reference.name for reference in references if reference.kind in ("variable", "previous")}
        keys.update(key for member in group.members for key in (member.name, make_table_key(member.name)))
        self.arrays: dict[str, np.ndarray] = {}
        values = {}
        for key in keys:
            variable = scenario.variables.get(key)
            dtype = np.float64 if variable is None else get_value_dtype(variable)
            if key in draws:
                # No observation reads an undefined value.
                self.arrays[key] = np.nan_to_num(draws[key]).reshape(-1, *draws[key].shape[2:]).astype(dtype)
                values[key] = pt.tensor(dtype=np.dtype(dtype).name, shape=draws[key].shape[2:])
            elif variable is not None:
                points = get_point_values(scenario, variable)
                values[key] = pt.constant(np.full(points.shape, scenario.interventions.get(key, points)).astype(dtype))
        self.overrides: dict[tuple[str, str], pt.TensorVariable] = {}
        self.compiler = ExpressionCompiler(
            scenario, values, group.members[0].plates, group.element_indices, self.overrides
        )

    def build_factory(self, member: Variable) -> DistributionFactory:
        """Return the distribution of the group's elements of `member`."""
        return (build_multivariate_factory if member.event_plate else build_distribution_factory)(member, self.compiler)

    def get_flat_indices(self, member: Variable) -> np.ndarray:
        """Return the group's elements of `member`, with axes ([element,] [component])."""
        indices = np.arange(member.size).reshape(-1, *member.event_shape)
        return np.asarray(indices[0 if self.group.element_indices is None else self.group.element_indices])

    def iter_batches(self, element_count: int) -> Iterator[DrawBatch]:
        """Split the draws, given the number of elements that the caller computes for each."""
        model = pm.Model(model=None)
        batch_size = max(1, MAX_BATCH_ELEMENTS // (element_count + sum(x[0].size for x in self.arrays.values())))
        for start in range(0, self.draw_count, batch_size):
            values = {self.compiler.values[key]: x[start : start + batch_size] for key, x in self.arrays.items()}
            yield DrawBatch(model, values, min(batch_size, self.draw_count - start))
