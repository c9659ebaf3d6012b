"""The support that a variable's transform imposes, and the surrogate prior of an untranslatable variable."""

import math

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.transforms import _default_transform
from pymc.logprob.transforms import CircularTransform, IntervalTransform, Transform
from pytensor.tensor import TensorVariable

from bayesppl.pymc_import.scalar_ops import build_constant
from bayesppl.pymc_import.static_values import StaticEvaluator
from bayesppl.spec.ir.families import TRUNCATION_KEYS
from bayesppl.spec.ir.variables import Distribution

# An unconstrained value that every transform maps to a bound of its range.
_EXTREME_VALUE = 1e300


def has_custom_transform(rv: TensorVariable, transform: Transform | None) -> bool:
    """Return whether `transform` may restrict `rv` to less than the support of its distribution."""
    default = _default_transform(rv.owner.op, rv)
    if transform is None or type(transform) is not type(default):
        return transform is not None
    if isinstance(transform, IntervalTransform):
        return transform.args_fn.__code__ is not default.args_fn.__code__
    return vars(transform).get("transform_list") != vars(default).get("transform_list")


def compute_bounds(rv: TensorVariable, transform: Transform | None, evaluator: StaticEvaluator) -> np.ndarray | None:
    """Return the range of `transform` with axes (lower or upper, *shape), or None if it is no constant box."""
    shape = evaluator.compute_shape(rv)
    if transform is None or isinstance(transform, CircularTransform):
        return np.multiply.outer([-1, 1], np.full(shape, math.pi if transform else np.inf))
    if getattr(transform, "ndim_supp", None) != 0:
        return None
    ends = [transform.backward(pt.constant(np.full(shape, s * _EXTREME_VALUE)), *rv.owner.inputs) for s in (-1, 1)]
    if any(map(evaluator.is_random, ends)):
        return None
    bounds = np.sort([np.broadcast_to(evaluator.compute_value(end), shape) for end in ends], axis=0)
    return None if np.isnan(bounds).any() else np.where(np.abs(bounds) < _EXTREME_VALUE / 10, bounds, bounds * np.inf)


def build_surrogate_prior(value: TensorVariable, low: float, high: float) -> tuple[Distribution, TensorVariable]:
    """Return a Cauchy distribution on [low, high], and its total log density at `value`.

    The factor divides by it again, so it determines only where the mode search starts.
    """
    bounds = {key: bound for key, bound in zip(TRUNCATION_KEYS, (low, high), strict=True) if math.isfinite(bound)}
    location, scale = next(iter(bounds.values()), 0.0), high - low if len(bounds) == 2 else 1.0
    normalizer = scale * (math.atan((high - location) / scale) - math.atan((low - location) / scale))
    parameters = {key: build_constant(x) for key, x in {"alpha": location, "beta": scale, **bounds}.items()}
    log_density = -pt.log1p(((value - np.float64(location)) / np.float64(scale)) ** 2) - np.log(normalizer)
    return Distribution("Truncated[Cauchy]" if bounds else "Cauchy", parameters), log_density.sum()
