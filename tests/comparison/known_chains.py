"""Discrete Markov chains with a known stationary distribution and controlled autocorrelation."""

from dataclasses import dataclass, replace

import numpy as np

import bayesppl as bp
from bayesppl.utils.jit import compile_kernel

DISCRETE_FAMILIES = ("independent", "sticky", "antithetic", "rare", "rare and sticky", "slow drives fast")
MAX_STATES = 3
INITIAL_STATE = MAX_STATES  # A sentinel state from which the first draw follows the stationary distribution.


@dataclass(frozen=True)
class VariableSpec:
    """One variable's distribution and transition kernel.

    Attributes:
        table: The conditional distribution, with axes (parent state, state).
        parent: The parent's index, or -1.
        stay_probability: The probability that a step keeps the current state.
        antithetic_probability: The probability that any other step is Liu's Metropolized Gibbs step, which avoids the
            current state. The remaining steps are independent draws.
    """

    table: np.ndarray
    parent: int = -1
    stay_probability: float = 0.0
    antithetic_probability: float = 0.0

    def build_transition_matrix(self, row):
        """Return the matrix with axes (state, next state) whose stationary distribution is `row`."""
        identity = np.eye(len(row))
        antithetic = row[None, :] / np.maximum(1 - row[:, None], 1 - row[None, :]) * (1 - identity)
        antithetic += np.diag(1 - antithetic.sum(axis=1))
        move = self.antithetic_probability * antithetic + (1 - self.antithetic_probability) * row
        return self.stay_probability * identity + (1 - self.stay_probability) * move


def generate_variables(family, state_counts, rng):
    """Return one random variable per state count. Their transition rates are within a factor of 2 of a common rate."""
    rate = 10 ** rng.uniform(-4, -1)
    variables = []
    for index, state_count in enumerate(state_counts):
        row, stay_probability = 0.04 + (1 - 0.04 * state_count) * rng.dirichlet(np.ones(state_count)), 0.0
        if "rare" in family and (index == 0 or rng.random() < 0.5):
            row[0] = 10 ** rng.uniform(-6, -2)
            row[1:] *= (1 - row[0]) / row[1:].sum()
        if "sticky" in family or family == "slow drives fast":
            stay_probability = 1 - float(np.clip(rate * 2 ** rng.uniform(-1, 1), 1e-4, 0.1))
        if family == "slow drives fast" and index % 2:
            coupling = 10 ** rng.uniform(-1.5, 0)
            table = (1 - coupling) * row + coupling * rng.dirichlet(np.ones(state_count), state_counts[index - 1])
            variables.append(VariableSpec(table, parent=index - 1))
        else:
            antithetic_probability = rng.choice([0.5, 0.9, 1.0]) * (family == "antithetic")
            variables.append(VariableSpec(row[None], -1, stay_probability, antithetic_probability))
    return variables


def apply_bias(variables, bias, rng):
    """Shift the probability of the first variable's state 0 by `bias`, with a random sign where both are feasible."""
    row = variables[0].table[0]
    probability = row[0] + (-bias if row[0] > bias and rng.random() < 0.5 else bias)
    biased_row = np.append(probability, row[1:] * (1 - probability) / (1 - row[0]))
    return [replace(variables[0], table=biased_row[None]), *variables[1:]]


def build_scenario(variables):
    """Return the scenario with the variables v0, v1, ... and the states s0, s1, ..."""
    entries = {}
    for index, variable in enumerate(variables):
        rows = {
            f"s{parent_state}": {f"s{state}": probability for state, probability in enumerate(row)}
            for parent_state, row in enumerate(variable.table.tolist())
        }
        entries[f"v{index}"] = {"p": rows["s0"]} if variable.parent < 0 else {"given": f"v{variable.parent}", "p": rows}
    return bp.Scenario.from_dict({"variables": entries})


class ChainSimulator:
    """Simulates the chains by inverse transform sampling on 32-bit random integers."""

    def __init__(self, variables):
        self.parents = np.array([variable.parent for variable in variables])
        # Axes (variable, parent state, state, next state).
        self.thresholds = np.full((len(variables), MAX_STATES, MAX_STATES + 1, MAX_STATES - 1), 2**32, np.int64)
        for index, variable in enumerate(variables):
            for parent_state, row in enumerate(variable.table):
                cdf = np.vstack([variable.build_transition_matrix(row), row]).cumsum(axis=1)[:, :-1]
                states = [*range(len(row)), INITIAL_STATE]
                self.thresholds[index, parent_state, states, : len(row) - 1] = np.round(cdf * 2**32)

    def initialize_states(self, chain_count):
        return np.full((len(self.parents), chain_count), INITIAL_STATE, np.uint8)

    def draw_samples(self, states, draw_count, rng):
        """Return arrays with axes (chain, draw) by name, and update `states[variable, chain]` in place."""
        draws = np.empty((*states.shape, draw_count), np.uint8)
        seed = rng.integers(2**63, dtype=np.uint64)
        compile_kernel(_simulate_chains)(self.thresholds, self.parents, states, draws, seed)
        return {f"v{index}": values for index, values in enumerate(draws)}


def _simulate_chains(thresholds, parents, states, draws, seed):
    for variable in range(len(parents)):
        for chain in range(states.shape[1]):
            state, table, output = states[variable, chain], thresholds[variable], draws[variable, chain]
            has_parent, parent_draws = parents[variable] >= 0, draws[parents[variable], chain]
            for draw in range(len(output)):
                seed += np.uint64(0x9E3779B97F4A7C15)  # SplitMix64.
                bits = (seed ^ (seed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
                bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
                uniform = np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(32))
                row = parent_draws[draw] * has_parent
                state = np.uint8((uniform >= table[row, state, 0]) + (uniform >= table[row, state, 1]))
                output[draw] = state
            states[variable, chain] = state
