"""NumPy implementations of PyTensor's scalar Ops, keyed by class name."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce

import numpy as np
from numpy.typing import NDArray
from pytensor.scalar import ScalarOp
from scipy import special

type ScalarFunction = Callable[..., NDArray]


def convert_to_integer(values: NDArray) -> NDArray:
    """Truncate to int64, or to float64 if a finite value is beyond the range of int64."""
    if values.dtype.kind == "f" and ((np.abs(values) >= 2.0**63) & np.isfinite(values)).any():
        return np.trunc(values)
    return values.astype(np.int64, copy=False)


SCALAR_FUNCTIONS: Mapping[str, ScalarFunction] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "TrueDiv": np.true_divide,
    "Pow": np.float_power,
    "Neg": np.negative,
    "Reciprocal": lambda x: 1 / x,
    "Sqr": np.square,
    "Sqrt": np.sqrt,
    "Abs": np.abs,
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Log": np.log,
    "Log1p": np.log1p,
    "Sigmoid": special.expit,
    "Softplus": lambda x: np.logaddexp(0, x),
    "Log1mexp": lambda x: np.where(x < -np.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x))),
    "GammaLn": special.gammaln,
    "Gamma": special.gamma,
    "Erf": special.erf,
    "Erfc": special.erfc,
    "Erfcx": special.erfcx,
    "GammaInc": special.gammainc,
    "GammaIncC": special.gammaincc,
    "Ive": special.ive,
    "ArcTan2": np.arctan2,
    "Sin": np.sin,
    "Cos": np.cos,
    "Tanh": np.tanh,
    "Sign": np.sign,
    "Ceil": np.ceil,
    "Floor": np.floor,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Clip": lambda x, lower, upper: np.where(x < lower, lower, np.minimum(x, upper)),
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
    "EQ": np.equal,
    "NEQ": np.not_equal,
    "AND": np.bitwise_and,
    "OR": np.bitwise_or,
    "Invert": np.invert,
    "IsNan": np.isnan,
    "IsInf": np.isinf,
    "Switch": np.where,
    "Second": lambda template, x: np.broadcast_arrays(template, x)[1],
    "Identity": np.asarray,
    "Cast": np.asarray,  # The caller converts the result to the node's dtype.
    # Casts for callers that compute in 64 bits and ignore the node's dtype.
    "ToFloat": lambda x: x.astype(np.float64, copy=False),
    "ToInteger": convert_to_integer,
    "ToBool": lambda x: x.astype(bool, copy=False),
}
# Promoting boolean operands to integers would change the results of these Ops.
LOGICAL_OPS = ("AND", "OR", "Invert", "Switch")


def get_scalar_function(scalar_op: ScalarOp, operand_count: int) -> ScalarFunction:
    """Return the implementation from `SCALAR_FUNCTIONS`, else the Op's `nfunc_spec`, else its vectorized `impl`."""
    function = SCALAR_FUNCTIONS.get(type(scalar_op).__name__)
    if function is None:
        qualified_name = (getattr(scalar_op, "nfunc_spec", None) or ("",))[0]
        function = getattr(special if "." in qualified_name else np, qualified_name.rpartition(".")[2], None)
    if function is None:
        return np.vectorize(scalar_op.impl, otypes=[float] * scalar_op.nout)
    if getattr(function, "nin", operand_count) == operand_count:
        return function
    return lambda *operands: reduce(function, operands)  # Add and Mul are variadic.


def promote_operands(op_name: str, arrays: Sequence[NDArray]) -> Sequence[NDArray]:
    """Promote booleans and narrow integers to int64, unless `op_name` is a logical Op."""
    if op_name in LOGICAL_OPS:
        return arrays
    return [array.astype(np.int64) if array.dtype.itemsize < 8 else array for array in arrays]
