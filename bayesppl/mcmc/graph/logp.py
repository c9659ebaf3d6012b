"""PyMC's log-probability graph of a distribution, shared by all variables with the same Op and types."""

from functools import lru_cache

from bayesppl.mcmc.libraries import pm, pt  # isort: split

from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import walk
from pytensor.graph.type import Type
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.op import RandomVariable


@lru_cache(maxsize=1024)
def build_logp_template(op: RandomVariable, *input_types: Type) -> tuple[list[TensorVariable], TensorVariable]:
    """Build the log-probability graph of `op` on placeholders. It is cached, since building it dominates evaluation.

    Args:
        op: The distribution.
        *input_types: The types of the value and of each parameter.

    Returns:
        The placeholders, in the order of `input_types`, and the elementwise log-probability.
    """
    value, *parameters = placeholders = [input_type() for input_type in input_types]
    return placeholders, pm.logprob.abstract._logprob(op, (value,), None, pt.type_other.NoneConst, *parameters)


def build_symbolic_logp(variable: TensorVariable, value: TensorVariable) -> TensorVariable:
    """Build the log-probability of a `variable` whose Op is no RandomVariable, as a graph of its parents."""
    node = variable.owner
    if not isinstance(node.op, pm.distributions.timeseries.RandomWalkRV):
        return pm.logprob.abstract._logprob(node.op, (value,), *node.inputs)

    def is_parent(tensor: TensorVariable) -> bool:
        is_random = tensor.owner and isinstance(tensor.owner.op, RandomVariable | pm.SymbolicRandomVariable)
        return bool(is_random and tensor.name)

    # PyMC derives this density by rewrites, which would clone the parents. Placeholders stand in for them meanwhile.
    visited = walk(node.inputs, lambda tensor: tensor.owner.inputs if tensor.owner and not is_parent(tensor) else None)
    placeholders = {parent: parent.type() for parent in visited if is_parent(parent)}
    logp = pm.logprob.abstract._logprob(node.op, (value,), *graph_replace(node.inputs, placeholders, strict=False))
    return graph_replace(logp, {new: old for old, new in placeholders.items()}, strict=False)
