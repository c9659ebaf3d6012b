"""Factor tables for CPDs and repeated evidence, in floats or Fractions.

A noisy-or uses the temporal decomposition (Heckerman, 1993), whose size is linear in the number of causes.
It is a chain of binary auxiliary variables: the leak activates the first, each later one is the OR of its
predecessor and one cause's effect, and the last is the variable itself.
"""

from collections.abc import Sequence

import numpy as np

from bayesppl.errors import NoExactAnswerError
from bayesppl.spec.ir.evidence import RepeatedEvidence
from bayesppl.spec.ir.variables import NoisyOrCPD, TabularCPD, Variable

PRESENT, ABSENT = 0, 1
MAX_TABULATED_CAUSES = 14
MAX_REPEAT_CHAINS = 30

# (table, exponent) pairs whose product multiplies a factor.
type TablePowers = list[tuple[np.ndarray, int]]


def build_chain_scopes(causes: Sequence[int], auxiliaries: Sequence[int]) -> list[tuple[int, ...]]:
    """Return the factor scopes of a noisy-or chain, which has `len(causes) + 1` `auxiliaries`."""
    return [(auxiliaries[0],), *zip(auxiliaries, causes, auxiliaries[1:], strict=False)]


def build_cpd_tables(variable: Variable, rational: bool) -> list[np.ndarray]:
    """Return the tables of `variable`'s CPD: one with axes (*parents, state), or those of a noisy-or chain."""
    cpd = variable.cpd
    if isinstance(cpd, TabularCPD):
        return [cpd.fractions if rational else cpd.values]
    assert isinstance(cpd, NoisyOrCPD)
    links = [[[[1, 0], [1, 0]], [[strength, 1 - strength], [0, 1]]] for strength in cpd.strengths]
    return [_make_array(table, rational) for table in ([cpd.leak, 1 - cpd.leak], *links)]


def build_table_powers(variable: Variable, repeated: RepeatedEvidence, rational: bool) -> TablePowers:
    """Return the likelihood of `repeated` for each row of a tabular CPD, as powers of the table's columns."""
    (table,) = build_cpd_tables(variable, rational)
    return [
        (table[..., int(state), None], count) for state, count in zip(repeated.values, repeated.counts, strict=True)
    ]


def count_repeat_chains(variable: Variable, repeated: RepeatedEvidence) -> int:
    """Return the number of additional chains: one for each present repeat, if the CPD is too large to tabulate."""
    chain_count = _count_repeats(repeated, PRESENT) if len(variable.parents) > MAX_TABULATED_CAUSES else 0
    if chain_count > MAX_REPEAT_CHAINS:
        raise NoExactAnswerError(
            f"{variable.name}: exact inference for a noisy_or with more than {MAX_TABULATED_CAUSES} causes allows at "
            f"most {MAX_REPEAT_CHAINS} repeats of {variable.states[PRESENT]}, got {chain_count}; use `sample`"
        )
    return chain_count


def build_repeat_scopes(causes: Sequence[int], chains: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
    """Return the scopes of the factors for repeated noisy-or evidence, in the order of `build_repeat_powers`."""
    scopes: list[tuple[int, ...]] = [(), *[(cause,) for cause in causes]]
    if len(causes) <= MAX_TABULATED_CAUSES:
        scopes.append(tuple(causes))
    for auxiliaries in chains:
        scopes += [*build_chain_scopes(causes, auxiliaries), (auxiliaries[-1],)]
    return scopes


def build_repeat_powers(variable: Variable, repeated: RepeatedEvidence, rational: bool) -> list[TablePowers]:
    """Return the powers of each repeat factor. Absent repeats factorize over the leak and the causes."""
    cpd = variable.cpd
    assert isinstance(cpd, NoisyOrCPD)
    failures = [1 - cpd.leak, *[[1 - strength, 1] for strength in cpd.strengths]]
    powers = [[(_make_array(failure, rational), _count_repeats(repeated, ABSENT))] for failure in failures]
    if len(cpd.strengths) <= MAX_TABULATED_CAUSES:
        present = _make_array(cpd.leak, rational)
        for strength in cpd.strengths:
            present = np.stack([present + (1 - present) * _make_array(strength, rational), present], axis=-1)
        powers.append([(present, _count_repeats(repeated, PRESENT))])
    chain = [[(table, 1)] for table in (*build_cpd_tables(variable, rational), _make_array([1, 0], rational))]
    return powers + chain * count_repeat_chains(variable, repeated)


def _count_repeats(repeated: RepeatedEvidence, state: int) -> int:
    return sum(count for value, count in zip(repeated.values, repeated.counts, strict=True) if value == state)


def _make_array(entries: object, rational: bool) -> np.ndarray:
    """Convert a number or nested lists of numbers to an array of Fractions or of floats."""
    return np.array(entries, dtype=object if rational else float)
