"""Joint posterior distributions of groups of discrete variables."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from bayesppl.errors import NoExactAnswerError
from bayesppl.exact.discrete.circuit import Conditions
from bayesppl.exact.discrete.marginals import compute_marginals, evaluate_circuit
from bayesppl.exact.discrete.planner import CircuitPlanner
from bayesppl.spec.ir.evidence import PointEvidence, RepeatedEvidence
from bayesppl.spec.ir.variables import TabularCPD

type Group = tuple[str, ...]


class JointSolver:
    """Computes joint posteriors. `get_marginal(name)` returns the posterior marginal of one variable."""

    def __init__(
        self,
        planner: CircuitPlanner,
        conditions: Conditions,
        fractions: bool,
        get_marginal: Callable[[str], np.ndarray],
    ) -> None:
        self._planner, self._conditions, self._fractions = planner, conditions, fractions
        self._get_marginal = get_marginal
        self._variables = planner.variables

    def compute_tables(self, groups: Sequence[Group]) -> list[np.ndarray | None]:
        """Return the joint table of each group, or None if every method exceeds the budget.

        The methods, cheapest first: marginalize the posterior of a family (a variable and its parents) or of a
        factor's scope, condition on each state of the first variable of a pair, or plan a circuit with a factor over
        the group.
        """
        tables: dict[Group, np.ndarray] = {group: self._get_marginal(group[0]) for group in groups if len(group) == 1}
        with suppress(NoExactAnswerError):
            tables |= self._compute_from_families([group for group in groups if group not in tables])
        with suppress(NoExactAnswerError):
            tables |= self._compute_from_factors([group for group in groups if group not in tables])
        pairs = defaultdict(list)
        for group in groups:
            if group not in tables and len(group) == 2 and self._can_observe(group[0]):
                pairs[group[0]].append(group[1])
        for first, second_names in pairs.items():
            with suppress(NoExactAnswerError):
                tables |= self._compute_by_conditioning(first, second_names)
        for group in groups:
            if group not in tables:
                with suppress(NoExactAnswerError):
                    tables[group] = self._compute_with_joint_factor(group)
        return [tables.get(group) for group in groups]

    def _compute_from_families(self, groups: list[Group]) -> dict[Group, np.ndarray]:
        children = {group: child for group in groups if (child := self._find_family_child(group)) is not None}
        if not children:
            return {}
        names = list(dict.fromkeys(children.values()))
        circuit = self._planner.select_circuit(
            self._conditions, None if 2 * len(names) > len(self._variables) else names
        )
        factor_indices = [circuit.cpd_factors[name][0] for name in names]
        _, _, probabilities = evaluate_circuit(circuit, self._conditions, np.array(factor_indices), self._fractions)
        families = dict(zip(names, circuit.contraction.split_tables(probabilities, factor_indices), strict=True))
        return {
            group: _marginalize_table(families[child], (*self._variables[child].parents, child), group)
            for group, child in children.items()
        }

    def _compute_from_factors(self, groups: list[Group]) -> dict[Group, np.ndarray]:
        factors, indices_by_name = self._planner.factors, defaultdict(set)
        for index, factor in enumerate(factors):
            for name in factor.scope:
                indices_by_name[name].add(index)
        covering = {
            group: min(common)
            for group in groups
            if (common := set.intersection(*[indices_by_name[name] for name in group]))
        }
        if not covering:
            return {}
        circuit, indices = self._planner.select_circuit(self._conditions, ()), sorted(set(covering.values()))
        factor_indices = [circuit.table_factors[index] for index in indices]
        _, _, probabilities = evaluate_circuit(circuit, self._conditions, np.array(factor_indices), self._fractions)
        tables = dict(zip(indices, circuit.contraction.split_tables(probabilities, factor_indices), strict=True))
        return {
            group: _marginalize_table(tables[index], factors[index].scope, group) for group, index in covering.items()
        }

    def _find_family_child(self, group: Group) -> str | None:
        """Return a member of `group` that has a tabular CPD and all other members as parents, if there is one."""
        for name in group:
            variable = self._variables[name]
            is_table = isinstance(variable.cpd, TabularCPD) and name not in self._conditions.interventions
            if is_table and all(other == name or other in variable.parents for other in group):
                return name
        return None

    def _can_observe(self, name: str) -> bool:
        return not isinstance(self._conditions.evidence.get(name), RepeatedEvidence)

    def _compute_by_conditioning(self, first: str, second_names: list[str]) -> dict[Group, np.ndarray]:
        evidence, interventions = self._conditions
        first_marginal = self._get_marginal(first)
        tables = {
            second: np.full((len(first_marginal), len(self._variables[second].states)), 0 * first_marginal[0])
            for second in second_names
        }
        for state in np.flatnonzero(first_marginal).tolist():
            conditions = Conditions(
                evidence if first in interventions else {**evidence, first: PointEvidence(state)}, interventions
            )
            marginals = compute_marginals(self._planner, conditions, second_names, self._fractions)
            for second, table in tables.items():
                _, start, end = marginals.spans[second]
                table[state] = marginals.probabilities[start:end]
        return {(first, second): table * first_marginal[:, None] for second, table in tables.items()}

    def _compute_with_joint_factor(self, group: Group) -> np.ndarray:
        planner, conditions = self._planner, self._conditions
        signature = planner.build_signature(conditions, group)._replace(joint_names=group)
        circuit = (
            planner.get_circuit(signature) if self._fractions else planner.get_pruned_circuit(signature, conditions)
        )
        joint_factor = len(circuit.contraction.scopes) - 1
        _, _, probabilities = evaluate_circuit(circuit, self._conditions, np.array([joint_factor]), self._fractions)
        return probabilities.reshape(circuit.contraction.shapes[joint_factor])


def _marginalize_table(table: np.ndarray, names: Group, group: Group) -> np.ndarray:
    """Sum `table`, whose axes are `names`, down to the axes `group`."""
    summed_axes = [axis for axis, name in enumerate(names) if name not in group]
    return table.transpose(*map(names.index, group), *summed_axes).sum(axis=tuple(range(len(group), len(names))))
