"""Validation of the integer arguments that the exact side and the sampler share."""

import math
from numbers import Integral

from bayesppl.errors import BayespplError


def require_integer(name: str, value: object, minimum: int, maximum: float = math.inf) -> None:
    """Raise BayespplError unless `value`, the argument `name`, is an integer in [minimum, maximum]."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) <= maximum:
        valid_range = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum:,}"
        raise BayespplError(f"{name}: must be an integer {valid_range}, not {value!r}")


def require_seed(seed: object) -> None:
    """Raise BayespplError unless `seed` is None or a non-negative integer."""
    if seed is not None:
        require_integer("seed", seed, 0)
