"""The shapes of a PyTensor graph, and the values of its parts that read no random variable."""

from collections.abc import Collection

import numpy as np
from pymc.exceptions import NotConstantValueError
from pymc.pytensorf import constant_fold
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.shape import Shape, Shape_i

from bayesppl.pymc_import.scalar_ops import UntranslatableError


def get_op_name(node: Apply) -> str:
    """Return the class name of the Op, or of the scalar or core Op that it broadcasts."""
    op = node.op.scalar_op if isinstance(node.op, Elemwise) else getattr(node.op, "core_op", node.op)
    return type(op).__name__


def get_value_inputs(node: Apply) -> list[Variable]:
    """Return the inputs whose values, not only whose shapes, affect the outputs."""
    if isinstance(node.op, Shape | Shape_i):
        return []
    return node.inputs[1:] if get_op_name(node) == "Second" else node.inputs


class StaticEvaluator:
    """Memoized constant folding in a graph without shared variables.

    Args:
        random_variables: The tensors that are not constant.
    """

    def __init__(self, random_variables: Collection[Variable]) -> None:
        self._is_random = dict.fromkeys(random_variables, True)
        self._values: dict[Variable, np.ndarray] = {}
        self._shapes: dict[Variable, tuple[int, ...]] = {}

    def declare_random(self, tensor: Variable) -> None:
        """Treat the graph input `tensor` as a random variable."""
        self._is_random[tensor] = True

    def is_random(self, tensor: Variable) -> bool:
        """Return whether the value of `tensor` depends on a random variable."""
        stack = [tensor]
        while stack:
            inputs = get_value_inputs(stack[-1].owner) if stack[-1].owner and stack[-1] not in self._is_random else []
            if pending := [item for item in inputs if item not in self._is_random]:
                stack += pending
            else:
                self._is_random.setdefault(stack.pop(), any(self._is_random[item] for item in inputs))
        return self._is_random[tensor]

    def compute_value(self, tensor: Variable) -> np.ndarray:
        """Return the value of a tensor that is not random."""
        if isinstance(tensor, Constant):
            return tensor.data
        if tensor not in self._values:
            node = tensor.owner
            if isinstance(node.op, Shape):
                self._values[tensor] = np.array(self.compute_shape(node.inputs[0]), np.int64)
            elif get_op_name(node) == "Second":
                self._values[tensor] = np.broadcast_to(self.compute_value(node.inputs[1]), self.compute_shape(tensor))
            else:
                self._values[tensor] = _fold_constants([tensor])[0]
        return self._values[tensor]

    def compute_shape(self, tensor: Variable) -> tuple[int, ...]:
        """Return the shape of `tensor`, which must not depend on a random value."""
        if tensor not in self._shapes:
            shape = getattr(tensor.type, "shape", ())
            self._shapes[tensor] = tuple(map(int, _fold_constants(list(tensor.shape)) if None in shape else shape))
        return self._shapes[tensor]


def _fold_constants(tensors: list[Variable]) -> tuple[np.ndarray, ...]:
    try:
        return constant_fold(tensors)
    except NotConstantValueError:
        raise UntranslatableError("a shape or a constant that depends on a random value") from None
