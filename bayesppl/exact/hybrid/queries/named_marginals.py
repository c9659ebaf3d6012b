"""The spec syntax of a marginal that is a single member of a family."""

from collections.abc import Callable, Mapping

from bayesppl.exact.hybrid.distributions.base import BatchDistribution

# PyMC's parameters from (loc, scale, *shapes), for each family that a closed-form rule can produce.
_PARAMETER_CONVERTERS: Mapping[str, Callable[..., dict[str, float] | None]] = {
    "Normal": lambda loc, scale: {"mu": loc, "sigma": scale},
    "StudentT": lambda loc, scale, nu: {"nu": nu, "mu": loc, "sigma": scale},
    "Beta": lambda loc, scale, alpha, beta: {"alpha": alpha, "beta": beta} if (loc, scale) == (0, 1) else None,
    "Gamma": lambda loc, scale, alpha: None if loc else {"alpha": alpha, "beta": 1 / scale},
    "InverseGamma": lambda loc, scale, alpha: None if loc else {"alpha": alpha, "beta": scale},
    "BetaBinomial": lambda loc, scale, n, alpha, beta: {"n": n, "alpha": alpha, "beta": beta},
    "NegativeBinomial": lambda loc, scale, n, p, *logarithms: {"p": p, "n": n},
}


def format_distribution_call(family: str, parameters: Mapping[str, float]) -> str:
    """Return a call such as `Beta(alpha=601, beta=401)`, with enough digits to be a correct claim."""
    return f"{family}({', '.join(f'{name}={value + 0.0:.12g}' for name, value in parameters.items())})"


def format_named_distribution(distribution: BatchDistribution) -> str | None:
    """Return the call that defines a batch of one distribution, or None if its family has no converter."""
    family = type(distribution).__name__
    if family not in _PARAMETER_CONVERTERS:
        return None
    loc, scale, _, *shapes = (parameter.item() for parameter in distribution.parameters)
    parameters = _PARAMETER_CONVERTERS[family](loc, scale, *shapes)
    return format_distribution_call(family, parameters) if parameters else None
