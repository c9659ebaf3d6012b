"""The rows of a covariance matrix: numeric functions of one scalar quantity each."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from bayesppl.spec.parser.numbers import parse_state_values
from bayesppl.spec.quantities import Quantity

if TYPE_CHECKING:
    from bayesppl.exact.posterior import NumericMarginal


class Feature(NamedTuple):
    """A numeric quantity, the numeric value of a categorical one, or the indicator of one of its states.

    Attributes:
        label: The row label in the matrix.
        key: The query key of `quantity`.
        quantity: A scalar variable, an element or a table cell.
        mean: The posterior mean; NaN if it is undefined.
        sd: The posterior standard deviation; NaN if it is undefined.
        state_values: For a categorical quantity, the value of the feature in each state.
    """

    label: str
    key: str
    quantity: Quantity
    mean: float
    sd: float
    state_values: np.ndarray | None = None


class CrossCovariance(NamedTuple):
    """Covariances (feature, feature), valid for features of different quantities, and how they were computed.

    `error` is the estimated absolute error of any correlation.
    """

    matrix: np.ndarray
    method: str
    error: float


def iterate_features(
    key: str, quantity: Quantity, marginal: NumericMarginal | Mapping[str, float]
) -> Iterator[Feature]:
    """Yield the features of a scalar quantity: one if its values are numbers or yes and no, else one for each state."""
    is_defined = not getattr(marginal, "undefined_probability", 0.0)
    if not isinstance(marginal, Mapping):
        mean, sd = (
            moment if is_defined and moment is not None else math.nan for moment in (marginal.mean, marginal.sd)
        )
        yield Feature(key, key, quantity, mean, sd)
        return
    states, probabilities = quantity.variable.states, np.array(list(marginal.values()), dtype=float)
    numbers = parse_state_values(states)
    labels = [key] if numbers else [f"{key}={state}" for state in states]
    for label, values in zip(labels, np.array([numbers], dtype=float) if numbers else np.eye(len(states)), strict=True):
        mean = float(probabilities @ values) if is_defined else math.nan
        yield Feature(label, key, quantity, mean, math.sqrt(probabilities @ (values - mean) ** 2), values)


def group_features(features: Sequence[Feature]) -> dict[str, list[int]]:
    """Return the positions of the features of each query key."""
    positions: dict[str, list[int]] = {}
    for position, feature in enumerate(features):
        positions.setdefault(feature.key, []).append(position)
    return positions


def center_state_values(features: Sequence[Feature], positions: Sequence[int]) -> np.ndarray:
    """Return `state_values` minus the mean for the features at `positions`, with axes (feature, state)."""
    return np.array([np.asarray(features[position].state_values) - features[position].mean for position in positions])
