"""Independent joint draws from the posterior of a discrete network."""

import numpy as np

from bayesppl.exact.contraction.sampling import draw_categorical, get_state_dtype
from bayesppl.exact.discrete.circuit import Conditions
from bayesppl.exact.discrete.factors import ABSENT, PRESENT
from bayesppl.exact.discrete.planner import CircuitPlanner
from bayesppl.spec.ir.variables import NoisyOrCPD, TabularCPD, Variable


def draw_network_states(
    planner: CircuitPlanner, conditions: Conditions, count: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Return `count` joint draws of the state indices of all variables, each with axes (draw,).

    The ancestors of the evidence are drawn by backward sampling, and the barren variables by ancestral sampling. The
    cost therefore depends on the treewidth of the former only.
    """
    circuit = planner.get_pruned_circuit(planner.build_signature(conditions, ()), conditions)
    drawn = circuit.contraction.draw_states(circuit.build_factor_values(conditions), count, rng)
    states = {name: drawn[index] for name, index in circuit.variable_indices.items()}
    for name, variable in planner.variables.items():
        dtype = get_state_dtype(len(variable.states))
        if name in conditions.interventions:
            states[name] = np.full(count, conditions.interventions[name], dtype)
        elif name not in states:
            states[name] = _draw_given_parents(variable, states, count, rng).astype(dtype)
    return states


def _draw_given_parents(
    variable: Variable, states: dict[str, np.ndarray], count: int, rng: np.random.Generator
) -> np.ndarray:
    cpd = variable.cpd
    if isinstance(cpd, NoisyOrCPD):
        absence_probability = np.full(count, float(1 - cpd.leak))
        for cause, strength in zip(cpd.given, cpd.strengths, strict=True):
            absence_probability *= np.where(states[cause.name] == PRESENT, float(1 - strength), 1.0)
        return np.where(rng.random(count) < absence_probability, ABSENT, PRESENT)
    assert isinstance(cpd, TabularCPD)
    rows = np.zeros(count, np.intp)
    for parent in cpd.given:
        rows *= len(parent.states)
        rows += states[parent.name]
    return draw_categorical(cpd.values.reshape(-1, len(variable.states)).T, rows, rng)
