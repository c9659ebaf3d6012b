"""Functions that an importer supplies as Python code. No spec text can name one."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import count
from typing import Self

import numpy as np

from bayesppl.spec.ir.constraints import REAL
from bayesppl.spec.ir.operators import Monotonicity, Operator

# In a table of operator implementations: an entry that replaces every external function.
EXTERNAL_KEY = "external"

_serial_numbers = count()


class ExternalFunction(str):
    """The name of an Operation, which carries its own declaration and implementation.

    Args:
        function: Maps `arity` float arrays, which broadcast together, to the elementwise result.
        arity: The number of operands.
        cost: The time of one evaluation, in the array cells that the exact planner counts.
    """

    __slots__ = ("cost", "function", "operator")
    cost: int
    function: Callable[..., np.ndarray]
    operator: Operator

    def __new__(cls, function: Callable[..., np.ndarray], arity: int, cost: int) -> Self:
        name = super().__new__(cls, f"pytensor_graph_{next(_serial_numbers)}")
        name.function, name.cost = function, cost
        name.operator = Operator(str(name), arity, (REAL,) * arity, (Monotonicity.NONE,) * arity)
        return name

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), (self.function, self.operator.arity, self.cost)


def get_implementation(operations: Mapping[str, Callable[..., object]], name: str) -> Callable:
    """Return the implementation of the operator `name`, which may be an ExternalFunction."""
    if not isinstance(name, ExternalFunction):
        return operations[name]
    return operations.get(EXTERNAL_KEY) or partial(_call_with_floats, name.function)


def _call_with_floats(function: Callable[..., np.ndarray], *operands: object) -> np.ndarray:
    return function(*(np.asarray(operand, float) for operand in operands))[()]
