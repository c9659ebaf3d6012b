"""Detection of Normal arrays that a model non-centers by hand, as in `mu + tau * z` or `cumsum(tau * z)`.

They are whitened like the centered variable that they stand for. A match affects only the efficiency, since any
location and scale give a bijection.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

import numpy as np

from bayesppl.mcmc.libraries import pm, pt  # isort: split

from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorVariable
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.shape import Shape, Shape_i

from bayesppl.mcmc.graph import dispatch
from bayesppl.mcmc.logdensity.autoregression import MIN_SEQUENCE_LENGTH, find_random_inputs, whiten_sequence
from bayesppl.mcmc.logdensity.noncentering import Whitening, whiten_elements

# The scale of the whitening stays within this factor of 1, also where the model's scale is 0 or infinite.
MAX_SCALE = 1e100


class ScaledNormal(NamedTuple):
    """The model reads `location + scale * z`, or, if `initial` is not None, `initial` plus its cumulative sum."""

    location: TensorVariable
    scale: TensorVariable
    initial: TensorVariable | None


def find_scaled_normals(
    model: pm.Model, variables: Sequence[TensorVariable], continuous: Collection[TensorVariable]
) -> tuple[dict[TensorVariable, ScaledNormal], Sequence[TensorVariable]]:
    """Return the matches among `continuous`, and `variables` in an order in which each follows what its match reads."""
    candidates = [
        variable for variable in variables if variable in continuous and _is_centered_at_zero(model, variable)
    ]
    if not candidates:
        return {}, variables
    clients: dict[Variable, list[Apply]] = defaultdict(list)
    for node in toposort([*variables, *model.observed_RVs, *model.potentials]):
        if not isinstance(node.op, Shape | Shape_i):
            for operand in node.inputs:
                clients[operand].append(node)
    parents = {variable: find_random_inputs(variable.owner.inputs, model) for variable in variables}
    matches, order = {}, variables
    for variable in candidates:
        match = _follow_clients(variable, clients)
        inputs = find_random_inputs([tensor for tensor in match if tensor is not None], model)
        if find_random_inputs([match.scale], model) and inputs.issubset(continuous):
            extended = parents | {variable: inputs}
            graph = {child: [x for x in variables if x in extended[child]] for child in variables}
            try:
                order = list(TopologicalSorter(graph).static_order())
            except CycleError:
                continue
            matches[variable], parents = match, extended
    return matches, order


def _is_centered_at_zero(model: pm.Model, variable: TensorVariable) -> bool:
    """Return whether `variable` is an untransformed Normal array with the mean 0 and no random parameter."""
    if not isinstance(variable.owner.op, pm.Normal) or np.prod(variable.type.shape) < 2:
        return False
    location = pt.get_underlying_scalar_constant_value(variable.owner.inputs[-2], raise_not_constant=False)
    is_zero = isinstance(location, np.ndarray | np.generic) and location == 0
    return is_zero and not (model.rvs_to_transforms[variable] or find_random_inputs(variable.owner.inputs, model))


def _follow_clients(variable: TensorVariable, clients: Mapping[Variable, list[Apply]]) -> ScaledNormal:
    """Collect the factors and summands that `variable` meets, for as long as each value has a single client."""
    shape, tensor, is_gathered, is_aligned = variable.type.shape, variable, False, True
    location, scale, initial, first = pt.zeros(()), pt.ones(()), None, pt.zeros(())
    has_summand = False
    while len(clients[tensor]) == 1:
        (node,) = clients[tensor]
        function, others = dispatch.build_node_function(node.op, node), [x for x in node.inputs if x is not tensor]
        name = function.op_name if isinstance(function, dispatch.ElementwiseFunction) else ""
        if name in ("Add", "Mul"):
            scalars = [other.reshape(()) for other in others if set(other.type.shape) <= {1}]
            operands = scalars + [other for other in others if is_aligned and other.type.shape == shape]
            if name == "Mul" and (has_summand or len(operands) < len(others)):
                break
            if name == "Mul":
                scale, initial = pt.mul(scale, *operands), None if initial is None else pt.mul(initial, *operands)
            elif initial is None:
                location, has_summand = pt.add(location, *operands), True
            else:
                initial, has_summand = pt.add(initial, *operands), True
        elif isinstance(node.op, CumOp) and node.op.mode == "add" and initial is None and not is_gathered:
            if len(shape) != 1 or shape[0] < MIN_SEQUENCE_LENGTH:
                break
            initial, is_aligned = first, False
        elif isinstance(function, dispatch.JoinFunction) and [x.type.shape for x in others] == [(1,)]:
            first, is_aligned = others[0][0], False
        elif isinstance(function, dispatch.IndexFunction | dispatch.LayoutFunction) and node.inputs[0] is tensor:
            is_gathered, is_aligned = True, False
        elif not (name == "Identity" or isinstance(function, dispatch.IdentityFunction)):
            break
        tensor = node.outputs[0]
    return ScaledNormal(location, scale, initial)


def whiten_scaled_normal(
    variable: TensorVariable, match: ScaledNormal, unconstrained: TensorVariable
) -> tuple[Whitening, TensorVariable, TensorVariable]:
    """Return the whitening with the Jacobian of `variable`, its value, and its change under the perturbation."""
    shape, sigma = variable.type.shape, variable.owner.inputs[-1]
    scale = pt.clip(abs(match.scale * sigma), np.float64(1 / MAX_SCALE), np.float64(MAX_SCALE))
    location, scale = (pt.specify_shape(pt.broadcast_to(tensor, shape), shape) for tensor in (match.location, scale))
    if match.initial is None:
        whitening, z_scores = whiten_elements(unconstrained, location, scale)
        change = whitening.inputs.perturbation
    else:

        def subtract_previous(sequence: TensorVariable, initial: TensorVariable) -> TensorVariable:
            return sequence - pt.concatenate([initial.reshape((1,)), sequence[:-1]])

        sequence = unconstrained.type()
        innovations = (subtract_previous(sequence, match.initial) - location) / scale
        whitening, z_scores = whiten_sequence(innovations, sequence, unconstrained)
        change = subtract_previous(whitening.inputs.perturbation, pt.zeros(()))
    log_jacobian = whitening.log_jacobian + pt.log(sigma) - pt.log(scale)
    return whitening._replace(log_jacobian=log_jacobian), sigma * z_scores, sigma * change / scale
