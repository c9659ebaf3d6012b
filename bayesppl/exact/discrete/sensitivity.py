"""Sensitivity analysis: the gradient of one posterior probability with respect to every CPD parameter."""

import numpy as np
from numpy.typing import NDArray

from bayesppl.exact.contraction.semirings import compute_log
from bayesppl.exact.contraction.sum_product import FactorValues
from bayesppl.exact.discrete.circuit import Circuit, Conditions
from bayesppl.exact.discrete.factors import ABSENT, PRESENT, build_cpd_tables
from bayesppl.exact.discrete.planner import CircuitPlanner
from bayesppl.spec.ir.evidence import RepeatedEvidence
from bayesppl.spec.ir.variables import NoisyOrCPD, Variable


def compute_sensitivity(
    planner: CircuitPlanner, conditions: Conditions, name: str, state: int, probability: float
) -> dict[str, NDArray[np.float64]]:
    """Differentiate p = Z' / Z by the quotient rule, dp = (dZ' - p dZ) / Z, using two reverse passes.

    Z is the probability of the evidence, Z' is its joint probability with `name` = `state`, and p is
    `probability`.
    """
    circuit = planner.get_circuit(planner.build_signature(conditions, [name]))
    factor_values = circuit.build_factor_values(conditions)
    log_total = circuit.contraction.compute_marginals(factor_values, np.arange(0))[0] - factor_values.log_scale
    log_denominator_gradient = circuit.contraction.compute_log_gradients(factor_values) - log_total
    log_numerator_gradient = (
        circuit.contraction.compute_log_gradients(_restrict_to_state(circuit, factor_values, name, state)) - log_total
    )
    gradients = _ParameterGradients(circuit, conditions, log_numerator_gradient, log_denominator_gradient, probability)
    return {
        variable_name: gradients.compute_gradient(variable) for variable_name, variable in planner.variables.items()
    }


def _restrict_to_state(circuit: Circuit, factor_values: FactorValues, name: str, state: int) -> FactorValues:
    log_values = factor_values.compute_log_values()
    indicator = log_values[circuit.get_factor_slice(circuit.variable_indices[name])]
    indicator[np.arange(len(indicator)) != state] = -np.inf
    return FactorValues(factor_values.values, factor_values.fixed_states, log_overrides={0: log_values})


class _ParameterGradients:
    """Applies the chain rule from the gradients of factor entries to the CPD parameters that define them."""

    def __init__(
        self,
        circuit: Circuit,
        conditions: Conditions,
        log_numerator_gradient: NDArray[np.float64],
        log_denominator_gradient: NDArray[np.float64],
        probability: float,
    ) -> None:
        self._circuit, self._evidence = circuit, conditions.evidence
        self._log_numerator_gradient = log_numerator_gradient
        self._log_denominator_gradient = log_denominator_gradient + compute_log(probability)

    def compute_gradient(self, variable: Variable) -> NDArray[np.float64]:
        is_used = variable.name in self._circuit.cpd_factors
        if isinstance(variable.cpd, NoisyOrCPD):
            return self._compute_noisy_or_gradient(variable) if is_used else np.zeros(len(variable.parents) + 1)
        (table,) = build_cpd_tables(variable, rational=False)
        if not is_used:
            return np.zeros_like(table)
        repeated = self._evidence.get(variable.name)
        (factor,) = self._circuit.cpd_factors[variable.name]
        gradient = (
            self._compute_repeat_gradient(factor, table, repeated)
            if isinstance(repeated, RepeatedEvidence)
            else self._compute_factor_gradient(factor)
        )
        # Proportional covariation: the row is renormalized to sum to 1.
        return gradient - (gradient * table).sum(axis=-1, keepdims=True)

    def _compute_factor_gradient(
        self, factor: int, log_weights: NDArray[np.float64] | float = 0.0
    ) -> NDArray[np.float64]:
        """Return the gradient with respect to the entries of `factor`, multiplied by `exp(log_weights)`."""
        factor_slice, shape = self._circuit.get_factor_slice(factor), self._circuit.contraction.shapes[factor]
        log_numerator_gradient = self._log_numerator_gradient[factor_slice].reshape(shape)
        log_denominator_gradient = self._log_denominator_gradient[factor_slice].reshape(shape)
        with np.errstate(over="ignore", invalid="ignore"):  # The gradient at a zero entry can overflow.
            return np.exp(log_numerator_gradient + log_weights) - np.exp(log_denominator_gradient + log_weights)

    def _compute_repeat_gradient(
        self, factor: int, table: NDArray[np.float64], repeated: RepeatedEvidence
    ) -> NDArray[np.float64]:
        """Differentiate a factor that is `table` times the likelihood of `repeated` under each row."""
        log_values = compute_log(table)
        counts = dict(zip(map(int, repeated.values), repeated.counts, strict=True))

        def compute_log_likelihood(omitted_state: int | None) -> NDArray[np.float64]:
            exponents = {state: count - (state == omitted_state) for state, count in counts.items()}
            return np.asarray(
                sum(float(count) * log_values[..., state, None] for state, count in exponents.items() if count)
            )

        log_scale = compute_log_likelihood(None).max()
        gradient = self._compute_factor_gradient(factor, compute_log_likelihood(None) - log_scale)
        for state, count in counts.items():
            row_gradient = self._compute_factor_gradient(factor, log_values + compute_log_likelihood(state) - log_scale)
            gradient[..., state] += count * row_gradient.sum(axis=-1)
        return gradient

    def _compute_noisy_or_gradient(self, variable: Variable) -> NDArray[np.float64]:
        """Return the gradient with respect to each strength, followed by the leak."""
        if isinstance(self._evidence.get(variable.name), RepeatedEvidence):
            return np.full(len(variable.parents) + 1, np.nan)
        leak, *links = map(self._compute_factor_gradient, self._circuit.cpd_factors[variable.name])
        rows = np.array([*[link[ABSENT, PRESENT] for link in links], leak])
        return rows[:, PRESENT] - rows[:, ABSENT]
