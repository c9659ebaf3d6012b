"""Circuit selection for a query, and a circuit cache that lives as long as its network."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from bayesppl.errors import NoExactAnswerError
from bayesppl.exact.contraction.cutset import DEFAULT_MAX_BYTES
from bayesppl.exact.discrete.circuit import Circuit, CircuitSignature, Conditions
from bayesppl.exact.discrete.factors import ABSENT, count_repeat_chains
from bayesppl.spec.ir.evidence import PointEvidence, RepeatedEvidence
from bayesppl.spec.ir.factors import TableFactor
from bayesppl.spec.ir.variables import NoisyOrCPD, Variable

if TYPE_CHECKING:
    from bayesppl.spec.network import Network
    from bayesppl.spec.scenario import Scenario

# Above these multiplication counts, planning a pruned circuit is likely to cost less than evaluating the general
# one. A query for all variables permits little pruning, so its threshold is higher.
MAX_GENERAL_FLOPS_PARTIAL_QUERY = 10**8
MAX_GENERAL_FLOPS_FULL_QUERY = 2 * 10**9
MAX_CACHED_CIRCUITS = 16
# Limits on the total clique size of a min-fill order. Above the first, the general circuit is not planned further.
# Above the second, for each variable, pruning states and planning again for each query costs less than it can save.
MAX_GENERAL_SIZE = 10**10
MAX_UNPRUNED_SIZE_PER_VARIABLE = 50_000
MIN_COSTED_VARIABLES = 100

_planners: WeakKeyDictionary[Network, CircuitPlanner] = WeakKeyDictionary()
_lock = threading.Lock()


def get_planner(scenario: Scenario, max_bytes: int = DEFAULT_MAX_BYTES) -> CircuitPlanner:
    """Return the cached planner of `scenario`'s network, replacing it if `max_bytes` differs."""
    planner = _planners.get(scenario.network)
    if planner is None or planner.max_bytes != max_bytes:
        planner = _planners[scenario.network] = CircuitPlanner(scenario.variables, scenario.factors, max_bytes)
    return planner


def _store_circuit(cache: dict[CircuitSignature, Circuit], circuit: Circuit) -> Circuit:
    """Add `circuit` to a first-in, first-out cache, and return it."""
    with _lock:
        if len(cache) >= MAX_CACHED_CIRCUITS:
            del cache[next(iter(cache))]
        cache[circuit.signature] = circuit
    return circuit


class CircuitPlanner:
    """Builds and caches the circuits of one network.

    The general circuit covers every variable and accepts any evidence except repeats of a noisy-or.
    A pruned circuit is specific to the variables of one query.
    """

    def __init__(self, variables: Mapping[str, Variable], factors: Sequence[TableFactor], max_bytes: int) -> None:
        self.variables, self.factors, self.max_bytes = variables, factors, max_bytes
        self.factor_variables = {name for factor in factors for name in factor.scope}
        self._general_circuit: Circuit | None = None
        self._is_general_planned = False
        self._circuits: dict[CircuitSignature, Circuit] = {}
        self._costly_circuits: dict[CircuitSignature, Circuit] = {}
        self._has_noisy_or = any(isinstance(variable.cpd, NoisyOrCPD) for variable in variables.values())

    def __reduce__(self) -> tuple[type[CircuitPlanner], tuple[Mapping[str, Variable], Sequence[TableFactor], int]]:
        return CircuitPlanner, (self.variables, self.factors, self.max_bytes)

    def build_general_circuit(self) -> None:
        """Plan the general circuit on the first call. It stays None if it exceeds the budget."""
        if not self._is_general_planned:
            with suppress(NoExactAnswerError):
                circuit = Circuit(self.variables, self.factors, CircuitSignature(tuple(self.variables)))
                circuit.plan_contraction(self.max_bytes, MAX_GENERAL_SIZE)
                self._general_circuit = circuit
            self._is_general_planned = True

    def select_circuit(self, conditions: Conditions, names: Iterable[str] | None) -> Circuit:
        """Return a circuit that covers `names`, or all variables if None.

        A first query is pruned if it is partial or the network has factors, which usually has a large treewidth.
        """
        if not self._is_general_planned and ((names is None and not self.factors) or self._circuits):
            self.build_general_circuit()
        general = self._general_circuit
        if (
            general is not None
            and general.contraction.flop_count
            <= (MAX_GENERAL_FLOPS_FULL_QUERY if names is None else MAX_GENERAL_FLOPS_PARTIAL_QUERY)
            and not (self._has_noisy_or and self._list_noisy_or_repeats(conditions))
        ):
            return general
        signature = self.build_signature(conditions, self.variables if names is None else names)
        return self.get_pruned_circuit(signature, conditions)

    def get_pruned_circuit(self, signature: CircuitSignature, conditions: Conditions) -> Circuit:
        """Return the circuit for `signature` or, if that is costly, one without the states that are ruled out.

        The latter is valid only under `conditions`, and only in floating point. The first query on a Markov network
        is assumed to be costly, which saves one search for an order.
        """
        circuit = self._circuits.get(signature)
        if circuit is not None:
            return circuit
        circuit = self._costly_circuits.get(signature)
        if circuit is None:
            circuit = Circuit(self.variables, self.factors, signature)
            if self._circuits or not self.factors:
                with suppress(NoExactAnswerError):
                    max_size = MAX_UNPRUNED_SIZE_PER_VARIABLE * max(len(signature.names), MIN_COSTED_VARIABLES)
                    circuit.plan_contraction(self.max_bytes, max_size)
                    return _store_circuit(self._circuits, circuit)
                _store_circuit(self._costly_circuits, circuit)
        circuit = circuit.prune_states(conditions)
        if (cached_circuit := self._circuits.get(circuit.signature)) is not None:
            return cached_circuit
        circuit.plan_contraction(self.max_bytes)
        return _store_circuit(self._circuits, circuit)

    def build_signature(self, conditions: Conditions, names: Iterable[str]) -> CircuitSignature:
        """Return the signature pruned to the ancestors of `names`, the evidence and the factors."""
        evidence, interventions = conditions
        relevant = self.find_ancestors(chain(names, evidence, self.factor_variables), interventions)
        observed_states = {
            name: observation.value for name, observation in evidence.items() if isinstance(observation, PointEvidence)
        }
        intervened = frozenset(relevant.intersection(interventions))
        absent = [
            name
            for name in observed_states
            if observed_states[name] == ABSENT and isinstance(self.variables[name].cpd, NoisyOrCPD)
        ]
        ordered_names = tuple([name for name in self.variables if name in relevant])
        return CircuitSignature(
            ordered_names,
            intervened,
            intervened.union(observed_states),
            frozenset(absent),
            self._list_noisy_or_repeats(conditions),
        )

    def get_circuit(self, signature: CircuitSignature) -> Circuit:
        """Return the circuit for `signature`, which is cached."""
        circuit = self._circuits.get(signature)
        if circuit is None:
            circuit = Circuit(self.variables, self.factors, signature)
            circuit.plan_contraction(self.max_bytes)
            _store_circuit(self._circuits, circuit)
        return circuit

    def find_ancestors(self, names: Iterable[str], intervened: Mapping[str, float]) -> set[str]:
        """Return `names` and their ancestors, ignoring the incoming edges of `intervened` variables."""
        ancestors: set[str] = set()
        pending = list(names)
        if len(pending) >= len(self.variables) and len(distinct_names := set(pending)) == len(self.variables):
            return distinct_names
        while pending:
            name = pending.pop()
            if name not in ancestors:
                ancestors.add(name)
                if name not in intervened:
                    pending += self.variables[name].parents
        return ancestors

    def _list_noisy_or_repeats(self, conditions: Conditions) -> tuple[tuple[str, int], ...]:
        return tuple(
            (name, count_repeat_chains(self.variables[name], observation))
            for name, observation in conditions.evidence.items()
            if isinstance(observation, RepeatedEvidence) and isinstance(self.variables[name].cpd, NoisyOrCPD)
        )
