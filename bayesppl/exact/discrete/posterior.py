"""Posterior of a discrete scenario."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from bayesppl.errors import BayespplError, NoExactAnswerError, format_name_list
from bayesppl.exact.contraction.semirings import compute_fraction_log
from bayesppl.exact.discrete.circuit import Conditions
from bayesppl.exact.discrete.draws import draw_network_states
from bayesppl.exact.discrete.joints import JointSolver
from bayesppl.exact.discrete.marginal_map import compute_marginal_map
from bayesppl.exact.discrete.marginals import Marginals, compute_marginals
from bayesppl.exact.discrete.planner import CircuitPlanner
from bayesppl.exact.discrete.sensitivity import compute_sensitivity
from bayesppl.exact.features import CrossCovariance, Feature, center_state_values, group_features
from bayesppl.exact.posterior import MostProbable, Posterior
from bayesppl.spec.parser.values import find_state
from bayesppl.spec.quantities import Quantity

if TYPE_CHECKING:
    from bayesppl.spec.ir.variables import Variable
    from bayesppl.spec.scenario import Scenario


class DiscretePosterior(Posterior):
    """Immutable posterior. It stores the computed marginals, and evaluates a plan again for any other query."""

    method = "variable elimination"

    def __init__(self, scenario: Scenario, planner: CircuitPlanner, marginals: Marginals) -> None:
        self.scenario, self._planner = scenario, planner
        self._spans, self._probabilities, self.log_evidence, self._rational_evidence, self.flop_count = marginals

    def __getitem__(self, name: str) -> dict[str, Any]:
        try:
            states, start, end = self._spans[name]
        except KeyError, TypeError:
            name = self._get_variable(name).name
            marginals = compute_marginals(self._planner, self._conditions, [name], self._fractions)
            states, start, end = marginals.spans[name]
            return dict(zip(states, marginals.probabilities[start:end], strict=True))
        return dict(zip(states, self._probabilities[start:end]))  # noqa: B905 (`strict=` is slow on this hot path)

    @property
    def evidence_probability(self) -> float | Fraction:
        return super().evidence_probability if self._rational_evidence is None else self._rational_evidence

    def joint_tables(self, groups: Sequence[Sequence[str]]) -> list[np.ndarray | None]:
        canonical_groups = [tuple([self._get_variable(name).name for name in group]) for group in groups]
        for group in canonical_groups:
            if not group or len(set(group)) < len(group):
                raise BayespplError(
                    f"joint_tables: each group must name different variables, got: {format_name_list(group) or 'none'}"
                )
        solver = JointSolver(self._planner, self._conditions, self._fractions, self._get_marginal_array)
        return solver.compute_tables(canonical_groups)

    def most_probable(self, names: Sequence[str] | None = None) -> MostProbable:
        names = self.scenario.query_keys if names is None else self.scenario.asking(names).ask
        variables = {name: self._get_variable(name) for name in names}
        state_indices, total = compute_marginal_map(self._planner, self._conditions, list(variables), self._fractions)
        states = {
            name: variable.states[state]
            for (name, variable), state in zip(variables.items(), state_indices, strict=True)
        }
        if self._rational_evidence is None:
            return MostProbable(states, total - self.log_evidence)
        probability = Fraction(total) / self._rational_evidence
        return MostProbable(states, compute_fraction_log(probability), probability)

    def _compute_cross_covariance(self, features: Sequence[Feature]) -> CrossCovariance:
        matrix, groups = np.zeros((len(features), len(features))), group_features(features)
        values = {name: center_state_values(features, positions) for name, positions in groups.items()}
        pairs = list(combinations(groups, 2))
        for (first, second), table in zip(pairs, self.joint_tables(pairs), strict=True):
            if table is None:
                raise NoExactAnswerError(
                    f"compute_covariance: the joint distribution of {first} and {second} is intractable; "
                    "estimate their covariance from `draw_samples`"
                )
            matrix[np.ix_(groups[first], groups[second])] = values[first] @ table.astype(float) @ values[second].T
        return CrossCovariance(matrix + matrix.T, self.method, 0.0)

    def _draw_quantities(
        self, quantities: Sequence[Quantity], count: int, rng: np.random.Generator
    ) -> list[np.ndarray]:
        states = draw_network_states(self._planner, self._conditions, count, rng)
        return [states[quantity.variable.name] for quantity in quantities]

    def sensitivity(self, name: str, state: object) -> dict[str, NDArray[np.float64]]:
        """Compute the gradient of P(`name` = `state`) with respect to every CPD parameter.

        Each table row covaries proportionally, so that it still sums to 1.

        Args:
            name: The query variable.
            state: One of its states.

        Returns:
            For each variable, an array with the shape of its table. A noisy-or has one entry for each strength and
            then one for the leak; these are NaN if it has `repeated` evidence.

        Raises:
            BayespplError: If `name` or `state` is unknown.
            NoExactAnswerError: If no plan fits the memory and time budgets.
        """
        variable = self._get_variable(name)
        name, index = variable.name, find_state(variable, state)
        return compute_sensitivity(
            self._planner, self._conditions, name, index, float(self._get_marginal_array(name)[index])
        )

    @property
    def _conditions(self) -> Conditions:
        return Conditions(self.scenario.evidence, self.scenario.interventions)

    @property
    def _fractions(self) -> bool:
        return self._rational_evidence is not None

    def _get_variable(self, name: str) -> Variable:
        return self.scenario.resolve_quantity(name).variable

    def _get_marginal_array(self, name: str) -> np.ndarray:
        return np.array(list(self[name].values()))
