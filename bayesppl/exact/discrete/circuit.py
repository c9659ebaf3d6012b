"""Arithmetic circuit of a discrete network, in the differential approach to inference (Darwiche, 2003).

The structure is planned once. Evidence and interventions change only the factor values.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from fractions import Fraction
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from bayesppl.exact.contraction.semirings import compute_fraction_log, compute_log
from bayesppl.exact.contraction.state_pruning import find_domains
from bayesppl.exact.contraction.sum_product import MIN_LOG_VALUE, Contraction, FactorValues
from bayesppl.exact.discrete import factors
from bayesppl.spec.ir.evidence import Evidence, LikelihoodEvidence, PointEvidence, RepeatedEvidence, SetEvidence
from bayesppl.spec.ir.factors import TableFactor
from bayesppl.spec.ir.variables import NoisyOrCPD, UndirectedCPD, Variable


class Conditions(NamedTuple):
    """The evidence and interventions of a query."""

    evidence: Mapping[str, Evidence]
    interventions: Mapping[str, float]


class CircuitSignature(NamedTuple):
    """Cache key that determines a circuit's structure.

    A signature with only `names` supports any evidence on them, except repeated evidence on a noisy-or.

    Attributes:
        names: Variables in the circuit, in topological order.
        intervened: Variables without a CPD factor; their parents need not be in `names`.
        fixed: Variables with a known state, which are sliced out of every scope.
        absent: Noisy-or variables observed absent, whose CPDs factorize over their causes.
        repeats: Noisy-or variables with repeated evidence, each with its number of additional chains.
        joint_names: Scope of a final all-ones factor, whose marginal is their joint posterior.
        maximized: Variables eliminated last, for marginal MAP.
        domains: The remaining states of each circuit variable that the zeros and the evidence of one query restrict.
    """

    names: tuple[str, ...]
    intervened: frozenset[str] = frozenset()
    fixed: frozenset[str] = frozenset()
    absent: frozenset[str] = frozenset()
    repeats: tuple[tuple[str, int], ...] = ()
    joint_names: tuple[str, ...] = ()
    maximized: frozenset[str] = frozenset()
    domains: tuple[tuple[int, tuple[int, ...]], ...] = ()


class Circuit:
    """The factors of a network or subnetwork. `plan_contraction` must be called before it is evaluated.

    Each variable has an indicator factor, which receives its evidence and whose marginal is its posterior.

    Attributes:
        variable_indices: Index of each variable, which is also the index of its indicator factor.
        cpd_factors: Indices of the factors that represent each variable's CPD.
        table_factors: Indices of the undirected factors, whose scopes must all be in the signature.
        spans: Each variable's states, and the start and end offsets of its indicator in the flat values.
        contraction: The planned product of all factors.
    """

    def __init__(
        self, variables: Mapping[str, Variable], table_factors: Sequence[TableFactor], signature: CircuitSignature
    ) -> None:
        self.variables, self.signature, self._table_factors = variables, signature, table_factors
        self.variable_indices = indices = {name: position for position, name in enumerate(signature.names)}
        self._sizes = [len(variables[name].states) for name in signature.names]
        self._scopes: list[tuple[int, ...]] = [(position,) for position in range(len(indices))]
        self._fixed_auxiliaries: dict[int, int] = {}
        self.cpd_factors = {
            name: self._add_cpd_factors(variables[name])
            for name in signature.names
            if name not in signature.intervened and type(variables[name].cpd) is not UndirectedCPD
        }
        self.table_factors = self._add_factors(
            [tuple([indices[name] for name in factor.scope]) for factor in table_factors]
        )
        self._repeat_factors = {
            name: self._add_repeat_factors(variables[name], chain_count) for name, chain_count in signature.repeats
        }
        if signature.joint_names:
            self._scopes.append(tuple([indices[name] for name in signature.joint_names]))
        self.indicator_factors = np.arange(len(indices))
        get_size = self._sizes.__getitem__
        self._offsets = offsets = [0, *accumulate([math.prod(map(get_size, scope)) for scope in self._scopes])]
        self.spans = {
            name: (variables[name].states, offsets[index], offsets[index + 1]) for name, index in indices.items()
        }

    def plan_contraction(self, max_bytes: int, max_size: float = math.inf) -> None:
        """Set `contraction`, or raise NoExactAnswerError. The arguments are those of `Contraction`."""
        signature, fixed = self.signature, self._get_fixed_variables()
        last = {self.variable_indices[name] for name in signature.maximized}
        self.contraction = Contraction(
            self._scopes, self._sizes, max_bytes, fixed, last, dict(signature.domains), max_size
        )

    def prune_states(self, conditions: Conditions) -> Circuit:
        """Return an unplanned copy without the states that the zeros and `conditions` rule out."""
        is_positive = self.build_factor_values(conditions).compute_log_values() > -np.inf
        has_zeros = ~np.logical_and.reduceat(is_positive, self._offsets[:-1])
        supports = {
            factor: is_positive[self.get_factor_slice(factor)].tobytes()
            for factor in np.flatnonzero(has_zeros).tolist()
        }
        domains = find_domains(self._scopes, self._sizes, supports)
        fixed = self._get_fixed_variables()
        circuit = copy(self)
        circuit.signature = self.signature._replace(
            domains=tuple(sorted([item for item in domains.items() if item[0] not in fixed]))
        )
        return circuit

    def _get_fixed_variables(self) -> set[int]:
        return {*[self.variable_indices[name] for name in self.signature.fixed], *self._fixed_auxiliaries}

    def build_factor_values(self, conditions: Conditions) -> FactorValues:
        """Return the floating-point factor values under `conditions`."""
        evidence, interventions = conditions
        template = self._template
        factor_values = FactorValues(
            template.values.copy(),
            self.get_fixed_states(conditions) if self.signature.fixed else {},
            template.log_scale,
            template.log_overrides.copy(),
        )
        values, spans = factor_values.values, self.spans
        for name, observation in evidence.items():
            if type(observation) is PointEvidence:
                _, start, end = spans[name]
                values[start:end] = 0.0
                values[start + int(observation.value)] = 1.0
            else:
                self._apply_soft_evidence(factor_values, name, observation)
        for name, state in interventions.items():
            if name in spans:
                values[self.get_factor_slice(self.variable_indices[name])] = self._build_indicator(name, [state])
            if name in self.cpd_factors:
                values[self.get_factor_slice(self.cpd_factors[name][-1])] = 1.0
        return factor_values

    def build_rational_tables(self, conditions: Conditions) -> list[np.ndarray]:
        """Return the factors of `build_factor_values` as unscaled tables of Fractions."""
        # Cost grows with bit length, so checking with 1-bit entries rejects large circuits before any conversion.
        self.contraction.check_rational_cost([1] * len(self._scopes), 0)
        tables = [np.ones(shape, dtype=object) for shape in self.contraction.shapes]
        for name, factor_range in self.cpd_factors.items():
            tables[factor_range.start : factor_range.stop] = factors.build_cpd_tables(
                self.variables[name], rational=True
            )
        for factor, table_factor in zip(self.table_factors, self._table_factors, strict=True):
            tables[factor] = table_factor.fractions
        for name, observation in conditions.evidence.items():
            if isinstance(observation, RepeatedEvidence):
                for factor, powers in self._iterate_repeat_powers(name, observation, rational=True):
                    tables[factor] = self._multiply_rational_powers(factor, tables[factor], powers)
            else:
                weights = self._get_evidence_weights(name, observation)
                tables[self.variable_indices[name]] = np.array(weights, dtype=object)
        for name, state in conditions.interventions.items():
            if name in self.variable_indices:
                tables[self.variable_indices[name]] = np.array(self._build_indicator(name, [state]), dtype=object)
            if name in self.cpd_factors:
                tables[self.cpd_factors[name][-1]] = np.ones_like(tables[self.cpd_factors[name][-1]])
        return tables

    def get_fixed_states(self, conditions: Conditions) -> dict[int, int]:
        """Return the state of each fixed variable, keyed by variable index."""
        fixed_states = dict(self._fixed_auxiliaries)
        for name in self.signature.fixed:
            observation = conditions.evidence.get(name)
            state = observation.value if isinstance(observation, PointEvidence) else conditions.interventions[name]
            fixed_states[self.variable_indices[name]] = int(state)
        return fixed_states

    def get_factor_slice(self, factor: int) -> slice:
        return slice(self._offsets[factor], self._offsets[factor + 1])

    def _iterate_repeat_powers(
        self, name: str, repeated: RepeatedEvidence, rational: bool
    ) -> Iterator[tuple[int, factors.TablePowers]]:
        variable = self.variables[name]
        if name in self._repeat_factors:
            yield from zip(
                self._repeat_factors[name], factors.build_repeat_powers(variable, repeated, rational), strict=True
            )
        else:
            yield self.cpd_factors[name][0], factors.build_table_powers(variable, repeated, rational)

    @cached_property
    def _template(self) -> FactorValues:
        """The flat factor values without evidence or interventions."""
        variables, offsets = self.variables, self._offsets
        tables = [
            table for name in self.cpd_factors for table in factors.build_cpd_tables(variables[name], rational=False)
        ]
        indicator_count = len(self.variable_indices)
        trailing_ones = np.ones(offsets[-1] - offsets[indicator_count + len(tables)])
        values = np.concatenate([np.ones(offsets[indicator_count]), *tables, trailing_ones], axis=None)
        template = FactorValues(values, {})
        if self._table_factors:
            self._fill_table_factors(template)
        return template

    def _fill_table_factors(self, template: FactorValues) -> None:
        """Write the undirected factors, scaled so that no gradient of the total exceeds 1, as in a Bayesian network.

        Each is divided by its maximum. The first one of each undirected variable is also divided by its state count.
        """
        unseen = {name for name in self.signature.names if type(self.variables[name].cpd) is UndirectedCPD}
        state_counts = []
        for factor in self._table_factors:
            state_counts.append(
                math.prod([len(self.variables[name].states) for name in factor.scope if name in unseen])
            )
            unseen.difference_update(factor.scope)
        offsets = np.array(self._offsets[self.table_factors.start : self.table_factors.stop + 1])
        weights = np.concatenate([factor.values for factor in self._table_factors], axis=None)
        maxima, sizes = np.maximum.reduceat(weights, offsets[:-1] - offsets[0]), np.diff(offsets)
        template.values[offsets[0] : offsets[-1]] = weights / maxima.repeat(sizes) / np.repeat(state_counts, sizes)
        log_scales = np.log(maxima) + np.log(state_counts)
        template.log_scale = math.fsum(log_scales)
        log_values = compute_log(weights) - log_scales.repeat(sizes)
        if log_values[weights > 0].min() < MIN_LOG_VALUE:
            template.log_overrides[int(offsets[0])] = log_values

    def _apply_soft_evidence(self, factor_values: FactorValues, name: str, observation: Evidence) -> None:
        if isinstance(observation, RepeatedEvidence):
            for factor, powers in self._iterate_repeat_powers(name, observation, rational=False):
                shape = [self._sizes[variable] for variable in self._scopes[factor]]
                log_values = compute_log(factor_values.values[self.get_factor_slice(factor)]).reshape(shape)
                # Rescale the weights first; their magnitude would otherwise absorb the precision of `log_values`.
                weights = np.asarray(sum(float(count) * compute_log(table) for table, count in powers if count))
                self._set_log_values(factor_values, factor, log_values + _extract_log_scale(factor_values, weights))
        else:
            log_values = np.array(
                [compute_fraction_log(Fraction(weight)) for weight in self._get_evidence_weights(name, observation)]
            )
            self._set_log_values(
                factor_values, self.variable_indices[name], _extract_log_scale(factor_values, log_values)
            )

    def _set_log_values(self, factor_values: FactorValues, factor: int, log_values: np.ndarray) -> None:
        factor_values.log_overrides[self._offsets[factor]] = log_values = np.ravel(log_values)
        factor_values.values[self.get_factor_slice(factor)] = np.exp(log_values)

    def _get_evidence_weights(self, name: str, observation: Evidence) -> Sequence[Fraction | int]:
        if isinstance(observation, LikelihoodEvidence):
            return observation.weights
        assert isinstance(observation, PointEvidence | SetEvidence), "target evidence must be converted first"
        return self._build_indicator(
            name, observation.values if isinstance(observation, SetEvidence) else [observation.value]
        )

    def _build_indicator(self, name: str, states: Sequence[float]) -> list[int]:
        allowed_states = set(states)
        return [int(state in allowed_states) for state in range(len(self.variables[name].states))]

    def _multiply_rational_powers(self, factor: int, table: np.ndarray, powers: factors.TablePowers) -> np.ndarray:
        bit_lengths = [0] * len(self._scopes)
        for base, count in powers:
            bit_lengths[factor] += count * (math.lcm(*[entry.denominator for entry in base.flat]) - 1).bit_length()
        self.contraction.check_rational_cost(bit_lengths, table.size)
        return np.asarray(math.prod([base**count for base, count in powers], start=table), dtype=object)

    def _add_cpd_factors(self, variable: Variable) -> range:
        indices = self.variable_indices
        parents = [indices[reference.name] for reference in variable.cpd.given]
        if not isinstance(variable.cpd, NoisyOrCPD):
            return self._add_factors([(*parents, indices[variable.name])])
        auxiliaries = self._add_auxiliary_variables(len(parents))
        if variable.name in self.signature.absent:
            self._fixed_auxiliaries.update(dict.fromkeys(auxiliaries, factors.ABSENT))
        return self._add_factors(factors.build_chain_scopes(parents, [*auxiliaries, indices[variable.name]]))

    def _add_repeat_factors(self, variable: Variable, chain_count: int) -> range:
        causes = [self.variable_indices[parent] for parent in variable.parents]
        chains = [self._add_auxiliary_variables(len(causes) + 1) for _ in range(chain_count)]
        return self._add_factors(factors.build_repeat_scopes(causes, chains))

    def _add_auxiliary_variables(self, count: int) -> range:
        self._sizes += [2] * count
        return range(len(self._sizes) - count, len(self._sizes))

    def _add_factors(self, scopes: list[tuple[int, ...]]) -> range:
        self._scopes += scopes
        return range(len(self._scopes) - len(scopes), len(self._scopes))


def _extract_log_scale(factor_values: FactorValues, log_values: np.ndarray) -> np.ndarray:
    """Add the maximum of `log_values` to `factor_values.log_scale`, and return them shifted to a maximum of 0."""
    max_log_value = float(log_values.max())
    if max_log_value == -math.inf:
        return log_values
    factor_values.log_scale += max_log_value
    return log_values - max_log_value
