"""Evidence records. A value is a state index for a categorical variable, and a number otherwise."""

import math
from dataclasses import dataclass, field
from fractions import Fraction


@dataclass(frozen=True)
class PointEvidence:
    """The variable equals `value`."""

    value: float


@dataclass(frozen=True)
class SetEvidence:
    """The variable is in `values`. An interval on a variable with numeric states is also stored in this form."""

    values: tuple[float, ...]


@dataclass(frozen=True)
class LikelihoodEvidence:
    """Pearl's virtual evidence: one multiplicative weight per state, which may exceed 1.

    `source_target` is the TargetEvidence from which preprocessing computed the weights, if any.
    """

    weights: tuple[Fraction, ...]
    source_target: TargetEvidence | None = field(default=None, compare=False)


@dataclass(frozen=True)
class TargetEvidence:
    """Jeffrey's rule: the posterior of each state. Preprocessing converts it to a LikelihoodEvidence."""

    probabilities: tuple[Fraction, ...]


@dataclass(frozen=True)
class RepeatedEvidence:
    """A sequence of conditionally independent draws in which `values[k]` occurs `counts[k]` >= 1 times.

    The variable itself is the next draw, and remains unobserved.
    """

    values: tuple[float, ...]
    counts: tuple[int, ...]


@dataclass(frozen=True)
class IntervalEvidence:
    """A numeric variable is in `[low, high]`. For an integer variable, each bound is an integer or infinite."""

    low: float = -math.inf
    high: float = math.inf


Evidence = PointEvidence | SetEvidence | LikelihoodEvidence | TargetEvidence | RepeatedEvidence | IntervalEvidence
