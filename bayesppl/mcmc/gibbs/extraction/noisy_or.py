"""Recognition of noisy-or terms: the probability is affine in one product of single-variable factors."""

from dataclasses import replace

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.tensor.elemwise import CAReduce
from pytensor.tensor.variable import TensorVariable

from bayesppl.mcmc.gibbs.extraction.inputs import GraphInputs
from bayesppl.mcmc.gibbs.extraction.tabulation import tabulate_elementwise
from bayesppl.mcmc.gibbs.factors import NoisyOrFactor
from bayesppl.mcmc.graph.dispatch import get_scalar_op_name
from bayesppl.mcmc.graph.evaluator import GraphEvaluator

# Values of the normalized product at which affinity is tested. The first two define the line.
PROBES = np.concatenate([[0, 1], np.linspace(0, 1, 258)[1:-1], np.logspace(-12, -2, 11), 1 - np.logspace(-12, -2, 11)])


def match_noisy_or(evaluator: GraphEvaluator, inputs: GraphInputs) -> NoisyOrFactor | None:
    """Return the term as a NoisyOrFactor, or None if it is dynamic or does not have that form."""
    if inputs.find_dynamic_inputs(evaluator):
        return None
    for _, node in evaluator.steps:
        if isinstance(node.op, CAReduce) and get_scalar_op_name(node.op) in ("Add", "Mul") and not node.outputs[0].ndim:
            noisy_or = _match_reduction(node, evaluator.outputs[0], inputs)
            if noisy_or is not None:
                return noisy_or
    return None


def _match_reduction(node: Apply, term: TensorVariable, inputs: GraphInputs) -> NoisyOrFactor | None:
    """Match with the output of `node` as the product or, if `node` is a sum, as its logarithm."""
    (reduction,), (operand,) = node.outputs, node.inputs
    outer = GraphEvaluator([term], replace(inputs, dynamic={reduction: ""}))
    effect_sites = inputs.find_sites(outer)
    if term.ndim or len(effect_sites) > 1 or any(site.shape for site in effect_sites.values()):
        return None
    is_sum = get_scalar_op_name(node.op) == "Add"
    tables = tabulate_elementwise([operand if is_sum else pt.log(operand.astype("float64"))], inputs)
    causes = [scope[0] for scope in tables.scopes if scope]
    effect = next((site.offset for site in effect_sites.values()), None)
    if not causes or effect in causes or any(len(scope) > 1 for scope in tables.scopes):
        return None
    cause_sites = inputs.find_sites(GraphEvaluator([operand], inputs)).values()
    sizes = {element: len(site.support) for site in cause_sites for element in site.elements}
    table_ends = np.cumsum([sizes[scope[0]] if scope else 1 for scope in tables.scopes])
    log_tables = np.split(tables.compute_log_values({}), table_ends[:-1])
    max_log_product = sum(table.max() for table in log_tables)
    if not np.isfinite(max_log_product):
        return None
    log_probes = np.log(PROBES) + max_log_product
    values = {variable: inputs.values[variable] for variable in outer.inputs if variable in inputs.values}
    values |= {variable: np.array([site.support], site.dtype) for variable, site in effect_sites.items()}
    (log_values,) = outer.evaluate_outputs(
        values | {reduction: (log_probes if is_sum else np.exp(log_probes))[:, None]}
    )
    weights = np.exp(log_values - log_values.max())
    if not np.allclose(weights, np.outer(1 - PROBES, weights[0]) + np.outer(PROBES, weights[1]), 1e-9, 1e-14):
        return None
    log_inhibitions = [table - table.max() for table, scope in zip(log_tables, tables.scopes, strict=True) if scope]
    return NoisyOrFactor(tuple(causes), tuple(log_inhibitions), effect, log_values[:2])
