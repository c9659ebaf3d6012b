"""The terms of a model's log-probability, and the supports of its finite discrete variables."""

from math import prod

import numpy as np
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.type import TensorType
from pytensor.tensor.variable import TensorVariable

from bayesppl.mcmc.gibbs.extraction.dependencies import propagate_dependencies
from bayesppl.mcmc.gibbs.extraction.inputs import GraphInputs, align_batch_axis
from bayesppl.mcmc.graph.errors import UnsupportedGraphError
from bayesppl.mcmc.graph.evaluator import GraphEvaluator, TemplateOp
from bayesppl.mcmc.graph.logp import build_logp_template
from bayesppl.mcmc.libraries import pm

MAX_SUPPORT_SIZE = 2**24
# For each RandomVariable name, the indices of the parameters that are its lower bound (None for 0) and upper bound.
BOUND_PARAMETERS = {
    "beta_binomial": (None, 0),
    "binomial": (None, 0),
    "discrete_uniform": (0, 1),
    "hypergeometric": (None, 2),
}


def build_logp_terms(model: pm.Model, inputs: GraphInputs) -> dict[str, GraphEvaluator]:
    """Return an evaluator for each term of `model.logp(sum=False)`, by variable name.

    `model.logp` builds a graph per variable, which takes seconds for a thousand variables. Scalar variables with
    the same distribution therefore share one template graph, and `model.logp` handles only the remaining ones.
    """
    transformed = {rv for rv, transform in model.rvs_to_transforms.items() if transform is not None}
    templates: dict[tuple[object, ...], TemplateOp] = {}
    candidates = [(rv, _apply_logp_template(rv, templates)) for rv in model.basic_RVs]
    candidates += [(potential, potential) for potential in model.potentials]
    terms, remaining = {}, []
    for variable, term in candidates:
        evaluator = None if term is None else GraphEvaluator([term], inputs)
        if evaluator is None or not transformed.isdisjoint(evaluator.inputs):
            remaining.append(variable)
        else:
            terms[variable.name] = evaluator
    if remaining:
        for variable, term in zip(remaining, model.logp(vars=remaining, sum=False), strict=True):
            terms[variable.name] = GraphEvaluator([term], inputs)
    return terms


def _apply_logp_template(rv: TensorVariable, templates: dict[tuple[object, ...], TemplateOp]) -> TensorVariable | None:
    """Return the log-probability of a scalar RandomVariable through a cached template, or None for any other `rv`."""
    op = rv.owner.op
    if not isinstance(op, RandomVariable) or not isinstance(rv.type, TensorType) or rv.ndim:
        return None
    operands = [rv, *rv.owner.inputs[2:]]
    signatures = [(operand.dtype, operand.type.broadcastable) for operand in operands]
    key = (op, *signatures)
    if key not in templates:
        types = [TensorType(dtype, [1 if is_unit else None for is_unit in pattern]) for dtype, pattern in signatures]
        templates[key] = TemplateOp(*build_logp_template(op, *types))
    return templates[key].make_node(*operands).outputs[0]


def infer_support(rv: TensorVariable, inputs: GraphInputs) -> range | None:
    """Return a range that contains every possible value of `rv`, or None if no finite one is known.

    A custom distribution declares it as `finite_support` on its Op: a range, or a function of the Apply node.
    """
    op = rv.owner.op
    declared = getattr(op, "finite_support", None)
    if declared is not None:
        return declared if isinstance(declared, range) else declared(rv.owner)
    if not type(op).__module__.startswith(("pymc.", "pytensor.")) or not isinstance(op, RandomVariable):
        return None
    if op.name == "bernoulli":
        return range(2)
    parameters = op.dist_params(rv.owner)
    try:
        if op.name == "categorical":
            return range(parameters[0].type.shape[-1] or _evaluate_last_axis_length(parameters[0], inputs))
        if op.name in BOUND_PARAMETERS:
            lower_index, upper_index = BOUND_PARAMETERS[op.name]
            lower = 0 if lower_index is None else int(_enumerate_bound_values(parameters[lower_index], inputs).min())
            support = range(lower, int(_enumerate_bound_values(parameters[upper_index], inputs).max()) + 1)
            return support if 0 < len(support) <= MAX_SUPPORT_SIZE else None
    except UnsupportedGraphError:
        return None
    return None


def _evaluate_last_axis_length(parameter: TensorVariable, inputs: GraphInputs) -> int:
    evaluator = GraphEvaluator([parameter], inputs)
    return np.shape(evaluator.evaluate_outputs(inputs.build_reference_values(evaluator))[0])[-1]


def _enumerate_bound_values(bound: TensorVariable, inputs: GraphInputs) -> np.ndarray:
    """Evaluate `bound` in every state of its sites.

    The elements of a vector site are enumerated in lockstep, so each element of `bound` may depend on only one of them.
    """
    evaluator = GraphEvaluator([bound], inputs)
    sites = inputs.find_sites(evaluator)
    if inputs.find_dynamic_inputs(evaluator) or prod(len(site.support) for site in sites.values()) > MAX_SUPPORT_SIZE:
        raise UnsupportedGraphError("the values of a support bound cannot be enumerated")
    values = evaluator.evaluate_all(inputs.build_reference_values(evaluator))
    batched_values = inputs.get_non_site_values(evaluator)
    for axis, (variable, site) in enumerate(sites.items()):
        dynamic = evaluator.find_dependents(sites.keys() - {variable})
        if len(propagate_dependencies(evaluator, values, {variable: site.dependencies}, dynamic).get(bound, ())) > 1:
            raise UnsupportedGraphError(f"a support bound depends on several elements of {site.name}")
        states = np.add.outer(site.support, np.zeros(site.shape, int))
        batched_values[variable] = align_batch_axis(states, axis, len(sites))
    return np.asarray(evaluator.evaluate_outputs(batched_values)[0])
