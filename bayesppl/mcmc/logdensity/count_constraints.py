"""Detection of the constraints that couple counts, and Metropolis directions that preserve them.

If `a + b` is observed, no change of a single count is ever accepted. The directions that preserve linear constraints
are a basis of their integer null space. Counts in a nonlinear constraint are proposed jointly along the axes.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.cluster.hierarchy import DisjointSet

from bayesppl.mcmc.logdensity.opcodes import ADD, DIV, EQ, LE, LT, MUL, SELECT, SUB, TRUNC
from bayesppl.mcmc.logdensity.program import FloatArray, MetropolisMoves
from bayesppl.mcmc.logdensity.tape import CONSTANT, INPUT, Slots, Tape

# A sparse integer vector, as sorted (index in the position, coefficient) pairs.
type SparseVector = tuple[tuple[int, int], ...]

MAX_DENOMINATOR = 1_000_000
# Proposals per direction and transition. Few proposals satisfy a nonlinear constraint.
LINEAR_PROPOSAL_COUNT, NONLINEAR_PROPOSAL_COUNT = 2, 48
MAX_TOTAL_NONLINEAR_PROPOSALS = 1_000
MAX_BRANCH_AND_BOUND_NODES = 1_000


class _CountFunction(NamedTuple):
    """A slot as `coefficients @ counts + offset`. Unknown and nonlinear parts are NaN."""

    coefficients: dict[int, float]
    offset: float

    def add_multiple(self, other: _CountFunction, factor: float) -> _CountFunction:
        terms = {k: self.coefficients.get(k, 0.0) + factor * value for k, value in other.coefficients.items()}
        return _CountFunction(self.coefficients | terms, self.offset + factor * other.offset)


@dataclass
class CountConstraints:
    """The functions of several counts that a log density depends on.

    Attributes:
        bounds: For each integer linear form, the lower and upper constants that it is compared with, or infinities.
        equalities: The forms that are tested for equality.
        nonlinear_scopes: The counts in each comparison of a nonlinear function.
    """

    bounds: dict[SparseVector, list[float]] = field(default_factory=dict)
    equalities: set[SparseVector] = field(default_factory=set)
    nonlinear_scopes: set[tuple[int, ...]] = field(default_factory=set)

    @property
    def two_sided_forms(self) -> list[SparseVector]:
        return [form for form, bounds in self.bounds.items() if not np.isinf(bounds).any()]

    def add_operand(self, function: _CountFunction, opcode: int) -> None:
        """Record the operand of a nonlinear operation. For a comparison, that is the difference of its sides."""
        terms = sorted((index, value) for index, value in function.coefficients.items() if value)
        if len(terms) < 2:
            return
        if not all(math.isfinite(value) for _, value in terms):
            if opcode in (LT, LE, EQ):
                self.nonlinear_scopes.add(tuple(index for index, _ in terms))
            return
        ratios = [Fraction(value / terms[0][1]).limit_denominator(MAX_DENOMINATOR) for _, value in terms]
        if (multiple := math.lcm(*(ratio.denominator for ratio in ratios))) > MAX_DENOMINATOR:
            return
        form = tuple((index, int(ratio * multiple)) for (index, _), ratio in zip(terms, ratios, strict=True))
        bounds = self.bounds.setdefault(form, [-math.inf, math.inf])
        if opcode in (LT, LE):
            bounds[int(terms[0][1] > 0)] = -function.offset * multiple / terms[0][1]
        elif opcode == EQ:
            self.equalities.add(form)


def find_count_constraints(tape: Tape, count_slots: Slots, first_index: int) -> CountConstraints:
    """Propagate linear forms through `tape` from `count_slots`, which start at `first_index` of the position."""
    constraints = CountConstraints()
    if len(count_slots) < 2:
        return constraints
    functions = {
        slot: _CountFunction({index: 1.0}, 0.0) for index, slot in enumerate(count_slots.tolist(), first_index)
    }
    has_count = np.zeros(tape.slot_count, dtype=bool)
    has_count[count_slots] = True
    zero = _CountFunction({}, 0.0)
    for segment in tape.segments:
        is_operation = ~np.isin(tape.opcodes[segment], (INPUT, CONSTANT))
        slots = segment.start + np.flatnonzero(is_operation & has_count[tape.operands[segment]].any(axis=1))
        has_count[slots] = True
        for slot, opcode, operands in zip(
            slots.tolist(), tape.opcodes[slots].tolist(), tape.operands[slots].tolist(), strict=True
        ):
            a, b, c = (functions.get(operand) or _CountFunction({}, tape.values[operand]) for operand in operands)
            if opcode in (ADD, SUB):
                functions[slot] = a.add_multiple(b, 1.0 if opcode == ADD else -1.0)
            elif opcode == TRUNC:
                functions[slot] = a
            elif opcode in (MUL, DIV) and not b.coefficients and math.isfinite(b.offset) and b.offset:
                functions[slot] = zero.add_multiple(a, b.offset if opcode == MUL else 1 / b.offset)
            elif opcode == MUL and not a.coefficients and math.isfinite(a.offset):
                functions[slot] = zero.add_multiple(b, a.offset)
            else:
                is_comparison = opcode in (LT, LE, EQ)
                # Comparisons with infinity test a log-probability for zero, and constrain nothing.
                if not (is_comparison and (math.isinf(a.offset) or math.isinf(b.offset))):
                    for operand in [a.add_multiple(b, -1.0)] if is_comparison else [a, b]:
                        constraints.add_operand(operand, opcode)
                scope = [*a.coefficients, *b.coefficients, *(c.coefficients if opcode == SELECT else ())]
                # A comparison of several counts is recorded once, and not again for each test of its result.
                is_recorded = is_comparison and len(set(scope)) > 1
                functions[slot] = _CountFunction({} if is_recorded else dict.fromkeys(scope, math.nan), math.nan)
    return constraints


def build_metropolis_moves(
    constraints: CountConstraints, position_size: int, reflected_indices: Sequence[int]
) -> MetropolisMoves:
    """Return the groups of directions for `constraints`, in the kernels' format."""
    # Which forms are hard constraints is not known, so each of three nested sets contributes its null space.
    two_sided = constraints.two_sided_forms
    form_sets = (two_sided, sorted({*two_sided, *constraints.equalities}), list(constraints.bounds))
    groups = {
        group: LINEAR_PROPOSAL_COUNT for forms in form_sets for group in _group_by_overlap(compute_null_space(forms))
    }
    max_count = MAX_TOTAL_NONLINEAR_PROPOSALS // max(1, len(set().union(*constraints.nonlinear_scopes)))
    nonlinear_count = max(LINEAR_PROPOSAL_COUNT, min(NONLINEAR_PROPOSAL_COUNT, max_count))
    for scopes in _group_by_overlap([tuple((k, 1) for k in scope) for scope in sorted(constraints.nonlinear_scopes)]):
        groups[tuple((entry,) for entry in sorted(set().union(*scopes)))] = nonlinear_count
    directions = [direction for group in groups for direction in group]
    return MetropolisMoves(
        group_offsets=np.cumsum([0, *map(len, groups)]),
        proposal_counts=np.array(list(groups.values()), dtype=np.int64),
        direction_offsets=np.cumsum([0, *map(len, directions)]),
        entries=np.array([entry for direction in directions for entry in direction], dtype=np.int64).reshape(-1, 2),
        reflected_indices=np.array(reflected_indices, dtype=np.int64),
        initial_counts=_solve_linear_constraints(constraints, position_size),
    )


def compute_null_space(forms: Iterable[SparseVector]) -> list[SparseVector]:
    """Return a basis of the integer vectors that are orthogonal to `forms`, over the indices that occur in them.

    Unimodular column operations, as in Euclid's algorithm, leave one vector with a nonzero product for each form.
    """
    basis: dict[int, dict[int, int]] = {}
    keys_by_index: dict[int, set[int]] = {}
    for form in forms:
        products: dict[int, int] = defaultdict(int)
        for index, coefficient in form:
            if index not in keys_by_index:
                basis[index], keys_by_index[index] = {index: 1}, {index}
            for key in keys_by_index[index] & basis.keys():
                products[key] += coefficient * basis[key].get(index, 0)
        while products := {key: product for key, product in products.items() if product}:
            pivot = min(products, key=lambda key: (abs(products[key]), len(basis[key]), key))
            if len(products) == 1:
                del basis[pivot]
                break
            for key in products.keys() - {pivot}:
                quotient, products[key] = divmod(products[key], products[pivot])
                for index, value in basis[pivot].items():
                    basis[key][index] = basis[key].get(index, 0) - quotient * value
                    keys_by_index[index].add(key)
    vectors = (tuple(sorted(entry for entry in vector.items() if entry[1])) for vector in basis.values())
    return [vector for vector in vectors if all(abs(value) <= MAX_DENOMINATOR for _, value in vector)]


def _group_by_overlap(vectors: Sequence[SparseVector]) -> list[tuple[SparseVector, ...]]:
    """Partition `vectors` into the connected components of their indices."""
    components = DisjointSet(index for vector in vectors for index, _ in vector)
    for vector in vectors:
        for index, _ in vector[1:]:
            components.merge(vector[0][0], index)
    groups = defaultdict(list)
    for vector in sorted(vectors):
        groups[components[vector[0][0]]].append(vector)
    return list(map(tuple, groups.values()))


def _solve_linear_constraints(constraints: CountConstraints, position_size: int) -> FloatArray:
    """Return small counts that satisfy the two-sided bounds, by integer programming. Other entries are NaN."""
    position = np.full(position_size, np.nan)
    forms = [form for form in constraints.two_sided_forms if np.isfinite(constraints.bounds[form]).all()]
    if not forms:
        return position
    from scipy import optimize

    rows, indices, values = np.array([(row, *entry) for row, form in enumerate(forms) for entry in form]).T
    indices, columns = np.unique(indices, return_inverse=True)
    lower, upper = np.array([constraints.bounds[form] for form in forms]).T
    equations = optimize.LinearConstraint(sparse.csr_array((values, (rows, columns))), lower, upper)
    for min_count in (1, 0):
        result = optimize.milp(
            np.ones(len(indices)),
            integrality=1,
            bounds=optimize.Bounds(min_count, np.inf),
            constraints=equations,
            options={"node_limit": MAX_BRANCH_AND_BOUND_NODES},
        )
        if result.x is not None:
            position[indices] = result.x.round()
            break
    return position
