"""Scalar operation tape for reverse-mode differentiation, with constant folding and common subexpression elimination.

Each call records one operation for a whole array of slots.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from bayesppl.mcmc.graph.errors import UnsupportedGraphError
from bayesppl.mcmc.graph.scalar_ops import SCALAR_FUNCTIONS
from bayesppl.mcmc.logdensity.opcodes import (
    ABS,
    ADD,
    ARCTAN2,
    BETAINC,
    BETAINC_SLOPE,
    COS,
    DIV,
    EQ,
    ERF,
    ERFC,
    ERFCX,
    EXP,
    EXPM1,
    GAMMAINC,
    GAMMAINCC,
    LE,
    LGAMMA,
    LOG,
    LOG1P,
    LOG1P_SCALED_SQUARE,
    LT,
    MUL,
    POW,
    SCALED_BESSEL,
    SELECT,
    SIGMOID,
    SIN,
    SOFTPLUS,
    SQRT,
    SQUARED_Z_SCORE,
    SUB,
    TANH,
    TRUNC,
)

type Slots = NDArray[np.int32]
# A mask of the elements that a rule matches, and a function from their indices to the slots of their results.
type RewriteRule = tuple[NDArray[np.bool_], Callable[[NDArray[np.intp]], Slots | int]]

# The pseudo-opcodes of slots that no operation computes.
INPUT, CONSTANT = 254, 255
# The reserved slots of three constants.
ZERO, ONE, NEG_INF = range(3)
MAX_SLOTS = 60_000_000
TERNARY_OPCODES = (SELECT, SQUARED_Z_SCORE, BETAINC, BETAINC_SLOPE)

OPCODES = {
    **{"Add": ADD, "Sub": SUB, "Mul": MUL, "TrueDiv": DIV, "Pow": POW, "LT": LT, "LE": LE, "EQ": EQ},
    **{"Exp": EXP, "Log": LOG, "Log1p": LOG1P, "Expm1": EXPM1, "Sqrt": SQRT, "Abs": ABS},
    **{"Sigmoid": SIGMOID, "Softplus": SOFTPLUS, "GammaLn": LGAMMA, "ToInteger": TRUNC},
    **{"Sin": SIN, "Cos": COS, "Tanh": TANH, "Erf": ERF, "Erfc": ERFC, "Erfcx": ERFCX, "Ive": SCALED_BESSEL},
    **{"GammaInc": GAMMAINC, "GammaIncC": GAMMAINCC, "ArcTan2": ARCTAN2},
}
FOLDING_FUNCTIONS = {opcode: SCALAR_FUNCTIONS[op_name] for op_name, opcode in OPCODES.items()} | {TRUNC: np.trunc}

# The scalar Ops without an opcode. `emit(opcode, *operands)` records one operation.
LOWERINGS: Mapping[str, Callable[..., Slots]] = {
    "Identity": lambda emit, x: x,
    "ToFloat": lambda emit, x: x,
    "ToBool": lambda emit, x: emit(SUB, ONE, emit(EQ, x, ZERO)),
    "Neg": lambda emit, x: emit(SUB, ZERO, x),
    "Reciprocal": lambda emit, x: emit(DIV, ONE, x),
    "Sqr": lambda emit, x: emit(MUL, x, x),
    "Sign": lambda emit, x: emit(SUB, emit(LT, ZERO, x), emit(LT, x, ZERO)),
    "Floor": lambda emit, x: emit(SUB, emit(TRUNC, x), emit(LT, x, emit(TRUNC, x))),
    "Ceil": lambda emit, x: emit(ADD, emit(TRUNC, x), emit(LT, emit(TRUNC, x), x)),
    "Gamma": lambda emit, x: emit(EXP, emit(LGAMMA, x)),
    "Log1mexp": lambda emit, x: emit(LOG, emit(SUB, ZERO, emit(EXPM1, x))),
    "I0": lambda emit, x: emit(MUL, emit(EXP, emit(ABS, x)), emit(SCALED_BESSEL, ZERO, emit(ABS, x))),
    "I0e": lambda emit, x: emit(SCALED_BESSEL, ZERO, emit(ABS, x)),
    "BetaInc": lambda emit, a, b, x: emit(ADD, emit(BETAINC, a, b, x), emit(BETAINC_SLOPE, x, a, b)),
    "GT": lambda emit, x, y: emit(LT, y, x),
    "GE": lambda emit, x, y: emit(LE, y, x),
    "NEQ": lambda emit, x, y: emit(SUB, ONE, emit(EQ, x, y)),
    "AND": lambda emit, x, y: emit(MUL, x, y),
    "OR": lambda emit, x, y: emit(SUB, ONE, emit(MUL, emit(SUB, ONE, x), emit(SUB, ONE, y))),
    "Invert": lambda emit, x: emit(SUB, ONE, x),
    "IsNan": lambda emit, x: emit(SUB, ONE, emit(EQ, x, x)),
    "IsInf": lambda emit, x: emit(EQ, emit(ABS, x), emit(SUB, ZERO, NEG_INF)),
    "Switch": lambda emit, condition, x, y: emit(SELECT, x, y, condition),
    "Maximum": lambda emit, x, y: emit(SELECT, y, x, emit(LT, x, y)),
    "Minimum": lambda emit, x, y: emit(SELECT, x, y, emit(LT, x, y)),
    "Clip": lambda emit, x, lower, upper: emit(
        SELECT, lower, emit(SELECT, upper, x, emit(LT, upper, x)), emit(LT, x, lower)
    ),
}


def _find_unique(keys: NDArray) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the index and the inverse of `np.unique`, without sorting if `keys` are increasing, as most are."""
    if len(keys) < 2 or (keys[1:] > keys[:-1]).all():
        return (indices := np.arange(len(keys))), indices
    return np.unique(keys, return_index=True, return_inverse=True)[1:]


class Tape:
    """A straight-line program in single assignment form.

    Attributes:
        opcodes: Shape (capacity,): the operation that computes each slot, or `INPUT` or `CONSTANT`.
        operands: Shape (capacity, 3): the slots that it reads.
        values: Shape (capacity,): the value of each constant, and NaN elsewhere.
        segments: The slots appended by each call. A segment reads only earlier segments.
    """

    def __init__(self) -> None:
        self.opcodes = np.zeros(1024, dtype=np.uint8)
        self.operands = np.zeros((1024, 3), dtype=np.int32)
        self.values = np.zeros(1024)
        self.segments: list[slice] = [slice(0, 0)]
        self._segment_cache: dict[tuple[int, bytes], Slots] = {}
        self._append_segment(CONSTANT, 0, np.array([0, 1, -np.inf]))

    @property
    def slot_count(self) -> int:
        return self.segments[-1].stop

    def record_inputs(self, count: int) -> Slots:
        return self._append_segment(INPUT, 0, np.full(count, np.nan))

    def record_constants(self, values: NDArray) -> Slots:
        """Return slots, shaped like `values`, that hold them."""
        flat_values = np.asarray(values, dtype=np.float64).ravel()
        first_indices, inverse = _find_unique(flat_values)
        unique_values = flat_values[first_indices]
        key = (CONSTANT, unique_values.tobytes())
        if key not in self._segment_cache:
            slots = self._append_segment(CONSTANT, 0, unique_values)
            for reserved_slot in (ZERO, ONE, NEG_INF):
                slots[unique_values == self.values[reserved_slot]] = reserved_slot
            self._segment_cache[key] = slots
        return self._segment_cache[key][inverse].reshape(np.shape(values))

    def record_scalar_op(self, op_name: str, operands: Sequence[Slots]) -> Slots:
        """Record the PyTensor scalar Op with class name `op_name` on broadcast `operands`.

        Raises:
            UnsupportedGraphError: If the Op has no opcode and no lowering, or the tape exceeds `MAX_SLOTS`.
        """
        if op_name in OPCODES:
            return self.record_operation(OPCODES[op_name], *operands)
        if op_name in LOWERINGS:
            return LOWERINGS[op_name](self.record_operation, *operands)
        raise UnsupportedGraphError(f"the scalar Op {op_name} cannot be recorded on the tape")

    def record_operation(self, opcode: int, a: Slots | int, b: Slots | int = ZERO, c: Slots | int = ZERO) -> Slots:
        """Record `opcode` on broadcast operands, after simplification. `c` is the condition of `SELECT`."""
        shape = np.broadcast(a, b, c).shape
        operands = np.empty((3, *shape), dtype=np.int32)
        operands[0], operands[1], operands[2] = a, b, c
        operands = operands.reshape(3, -1)
        results = np.full(operands.shape[1], -1, dtype=np.int32)
        for matches, rewrite in self._match_rewrite_rules(opcode, *operands):
            if matches.any() and len(indices := np.flatnonzero(matches & (results < 0))):
                results[indices] = rewrite(indices)
        if len(indices := np.flatnonzero(results < 0)):
            results[indices] = self._append_unique(opcode, operands[:, indices])
        return results.reshape(shape)

    def record_sum(self, slots: Slots) -> Slots:
        """Record the sum over the last axis of `slots`, pairwise."""
        while (length := slots.shape[-1]) > 1:
            sums = self.record_operation(ADD, slots[..., : length // 2], slots[..., length - length // 2 :])
            slots = np.concatenate([sums, slots[..., length // 2 : length - length // 2]], axis=-1)
        return slots[..., 0] if length else np.full(slots.shape[:-1], ZERO, dtype=np.int32)

    def find_ancestors(self, slots: Slots) -> NDArray[np.bool_]:
        """Return a mask of `slots` and the slots that they depend on."""
        is_ancestor = np.zeros(self.slot_count, dtype=bool)
        is_ancestor[slots] = True
        for segment in reversed(self.segments):
            is_ancestor[self.operands[segment][is_ancestor[segment]]] = True
        return is_ancestor

    def _match_rewrite_rules(self, opcode: int, a: Slots, b: Slots, c: Slots) -> Iterator[RewriteRule]:
        """Yield constant folding, algebraic identities and stabilizations, such as log(sigmoid(x)) = -softplus(-x)."""
        emit, a_op, b_op = self.record_operation, self.opcodes[a], self.opcodes[b]
        if opcode == SELECT:
            yield self.opcodes[c] == CONSTANT, lambda k: np.where(self.values[c[k]] != 0, a[k], b[k])
            yield a == b, lambda k: a[k]
        if opcode in (*TERNARY_OPCODES, LOG1P_SCALED_SQUARE):
            return
        (a1, a2), (b1, b2) = self.operands[a, :2].T, self.operands[b, :2].T
        is_constant, function = (a_op == CONSTANT) & (b_op == CONSTANT), FOLDING_FUNCTIONS[opcode]
        arguments = (a, b) if getattr(function, "nin", 1) == 2 else (a,)
        yield is_constant, lambda k: self.record_constants(function(*(self.values[slots[k]] for slots in arguments)))
        if opcode == ADD:
            yield (a == ZERO) | (b == ZERO), lambda k: a[k] + b[k]
            yield (b_op == SUB) & (b2 == a), lambda k: b1[k]
            are_opposite = self._is_negation(a1, b1) | self._is_negation(b1, a1)
            yield (a_op == SIGMOID) & (b_op == SIGMOID) & are_opposite, lambda k: ONE
        elif opcode == SUB:
            yield b == ZERO, lambda k: a[k]
            yield (a_op == ADD) & (a1 == b), lambda k: a2[k]
            yield (b_op == SUB) & (b1 == a), lambda k: b2[k]
            yield (a == ONE) & (b_op == SIGMOID), lambda k: emit(SIGMOID, emit(SUB, ZERO, b1[k]))
        elif opcode == MUL:
            yield (a == ZERO) | (b == ZERO), lambda k: ZERO
            yield (a == ONE) | (b == ONE), lambda k: a[k] + b[k] - ONE
            observed, mean = self.operands[a1, :2].T
            is_z_score = (a_op == DIV) & (self.opcodes[a1] == SUB) & (self.opcodes[observed] == CONSTANT)
            yield (a == b) & is_z_score, lambda k: emit(SQUARED_Z_SCORE, mean[k], a2[k], observed[k])
        elif opcode == DIV:
            yield b == ONE, lambda k: a[k]
            yield (a_op == MUL) & (a1 == b), lambda k: a2[k]
        elif opcode == POW:
            yield self.values[b] == 2, lambda k: emit(MUL, a[k], a[k])
        elif opcode == LOG:
            yield a_op == EXP, lambda k: a1[k]
            yield a_op == SIGMOID, lambda k: emit(SUB, ZERO, emit(SOFTPLUS, emit(SUB, ZERO, a1[k])))
        elif opcode == LOG1P:
            yield a_op == EXP, lambda k: emit(SOFTPLUS, a1[k])
            is_negated_sigmoid = (a_op == SUB) & (a1 == ZERO) & (self.opcodes[a2] == SIGMOID)
            yield is_negated_sigmoid, lambda k: emit(LOG, emit(SUB, ONE, a2[k]))
            mean, scale, observed = self.operands[a1].T
            yield (
                (a_op == DIV) & (self.opcodes[a1] == SQUARED_Z_SCORE),
                lambda k: emit(
                    LOG1P_SCALED_SQUARE,
                    emit(SUB, mean[k], observed[k]),
                    emit(DIV, ONE, emit(MUL, emit(MUL, scale[k], scale[k]), a2[k])),
                ),
            )
        elif opcode in (LT, LE, EQ):
            yield (a == ZERO) & ((b_op == EXP) | (b_op == SIGMOID)), lambda k: ZERO if opcode == EQ else ONE
            yield (b == ZERO) & ((a_op == EXP) | (a_op == SIGMOID)), lambda k: ZERO
            yield (b == ONE) & (a_op == SIGMOID), lambda k: ZERO if opcode == EQ else ONE
            yield (a == ONE) & (b_op == SIGMOID), lambda k: ZERO

    def _is_negation(self, slots: Slots, of_slots: Slots) -> NDArray[np.bool_]:
        return (self.opcodes[slots] == SUB) & (self.operands[slots, 0] == ZERO) & (self.operands[slots, 1] == of_slots)

    def _append_unique(self, opcode: int, operands: Slots) -> Slots:
        """Append each distinct column of `operands`, shape (3, operation), unless an identical segment exists."""
        keys = operands[0].astype(np.int64) * MAX_SLOTS + operands[1]
        if opcode in TERNARY_OPCODES:
            keys = _find_unique(keys)[1] * MAX_SLOTS + operands[2]
        first_indices, inverse = _find_unique(keys)
        unique_operands = operands[:, first_indices].T
        key = (opcode, unique_operands.tobytes())
        if key not in self._segment_cache:
            # The slots keep the order of the rows, so that the operands of later segments are contiguous.
            order, slots = np.argsort(first_indices), np.empty(len(first_indices), dtype=np.int32)
            slots[order] = self._append_segment(opcode, unique_operands[order], np.full(len(order), np.nan))
            self._segment_cache[key] = slots
        return self._segment_cache[key][inverse]

    def _append_segment(self, opcode: int, operands: Slots | int, values: NDArray[np.float64]) -> Slots:
        segment = slice(self.slot_count, self.slot_count + len(values))
        if segment.stop > MAX_SLOTS:
            raise UnsupportedGraphError(f"the tape needs more than {MAX_SLOTS:,} slots")
        if segment.stop > len(self.opcodes):
            capacity = 2 * segment.stop
            self.opcodes, self.values = np.resize(self.opcodes, capacity), np.resize(self.values, capacity)
            self.operands = np.resize(self.operands, (capacity, 3))
        self.opcodes[segment], self.operands[segment], self.values[segment] = opcode, operands, values
        self.segments.append(segment)
        return np.arange(segment.start, segment.stop, dtype=np.int32)
