"""The starts of a mode search, in quadrature and in cubature: values for each axis, and discrete combinations."""

from dataclasses import replace

import numpy as np

from bayesppl.exact.hybrid.engine.collapsed_density import CollapsedDensity
from bayesppl.exact.hybrid.model.evaluator import Assignment, FactorEvaluator
from bayesppl.exact.hybrid.model.nodes import SCALAR_INDEX, ElementKey, FactorKind, find_indices, slice_factor
from bayesppl.exact.hybrid.model.patterns import depends_on
from bayesppl.exact.hybrid.planner.plan import EliminationPlan
from bayesppl.spec.ir.families import FAMILIES
from bayesppl.spec.ir.variables import ParametricCPD

MAX_SEARCHED_COMBINATIONS = 32


def enumerate_scalar_variables(plan: EliminationPlan) -> EliminationPlan:
    """Return `plan` with scalar discrete variables enumerated, up to `MAX_SEARCHED_COMBINATIONS` combinations."""
    scalar_names = [
        name for name in plan.eliminated if plan.model.nodes[name].is_integer and plan.model.nodes[name].plate is None
    ]
    for name in sorted(scalar_names, key=lambda name: len(plan.model.get_domain(name))):
        if plan.combination_count * len(plan.model.get_domain(name)) <= MAX_SEARCHED_COMBINATIONS:
            plan = replace(plan, conditioned={**plan.conditioned, name: SCALAR_INDEX})
    return plan


def collect_start_values(density: CollapsedDensity, element: ElementKey, max_count: int) -> np.ndarray:
    """Return starting values for an axis: prior quantiles where no parameter is latent, and observed values."""
    plan, (name, element_index) = density.plan, element
    start_values = [np.zeros(0)]
    for factor in plan.factors:
        if factor.kind is not FactorKind.DENSITY or factor.node.is_categorical:
            continue
        positions = find_indices(factor.element_indices, np.array([element_index]))
        latent_inputs = [reference for reference in factor.input_indices if reference.name in plan.latent]
        if factor.node.name == name and positions[0] >= 0:
            assert isinstance(factor.lowered_cpd.cpd, ParametricCPD)
            evaluator = FactorEvaluator(slice_factor(plan.model, factor, positions), Assignment(plan.model))
            rows = [
                row
                for row in factor.lowered_cpd.cpd.rows[:max_count]
                if FAMILIES[row.family].is_proper
                and not any(depends_on(parameter, latent_inputs) for parameter in row.parameters.values())
            ]
            quantile_levels = np.linspace(0.002, 0.998, min(max_count, 41))
            start_values += [
                np.ravel(evaluator.evaluate_distribution(row).compute_quantile(quantile_levels)) for row in rows
            ]
        elif not factor.node.is_integer:
            start_values.append(
                factor.node.known_values[factor.element_indices[:: 1 + len(factor.element_indices) // max_count]]
            )
    return np.concatenate(start_values)
