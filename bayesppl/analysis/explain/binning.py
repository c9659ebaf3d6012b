"""Bins a numeric quantity, so that Bayes' rule can be tabulated for it as for named states."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

from bayesppl.analysis.marginals import is_small_support
from bayesppl.analysis.probability_value import ProbabilityValue

if TYPE_CHECKING:
    from bayesppl.exact.posterior import NumericMarginal

MAX_INNER_BINS = 8
# A smaller difference of two CDF values is dominated by rounding error.
CDF_RESOLUTION = 1e-11


@dataclass(frozen=True)
class Binning:
    """Bins that are closed on the right. There is one more label than there are `edges`."""

    edges: tuple[float, ...]
    labels: tuple[str, ...]

    @classmethod
    def from_marginal(cls, marginal: NumericMarginal, prior: NumericMarginal | None, support: range | None) -> Binning:
        """Put edges at round numbers within the central 95% interval; a small support gets one bin per value."""
        if is_small_support(support):
            return cls(tuple(support[:-1]), tuple(map(str, support)))
        low, high = float(marginal.quantile(0.025)), float(marginal.quantile(0.975))
        step = _round_step((high - low) / MAX_INNER_BINS)
        step = max(1, math.floor(step)) if marginal.integer else step
        multiples = range(math.ceil(low / step), math.ceil(high / step))
        edges = tuple(float(f"{k * step:.15g}") for k in multiples) or (low,)
        inner = [_format_bin_label(start + marginal.integer, end) for start, end in pairwise(edges)]
        is_lowest = marginal.integer and prior is not None and prior.cdf(edges[0] - 1) == 0
        return cls(edges, (f"{'' if is_lowest else 'up to '}{edges[0]:.15g}", *inner, f"above {edges[-1]:.15g}"))

    def compute_masses(self, marginal: NumericMarginal) -> dict[str, ProbabilityValue]:
        """Return each bin's probability by label; NaN where it is too small to resolve."""
        cdf_values = [0.0, *(float(marginal.cdf(edge)) for edge in self.edges), 1.0]
        bounds = pairwise([-math.inf, *self.edges, math.inf])
        masses = {}
        for label, (low, high), (start, end) in zip(self.labels, bounds, pairwise(cdf_values), strict=True):
            if is_single_value(label):
                masses[label] = ProbabilityValue.from_number(float(marginal.density(int(label))))
            else:
                masses[label] = (
                    ProbabilityValue.from_number(end - start)
                    if end - start > CDF_RESOLUTION
                    else _compute_tail_mass(marginal, low, high)
                )
        return masses


def _compute_tail_mass(marginal: NumericMarginal, low: float, high: float) -> ProbabilityValue:
    """Integrate the density over a bin, which keeps relative precision far in a tail."""
    from scipy.integrate import fixed_quad

    is_interval = math.isfinite(high - low) and not marginal.integer
    mass = float(fixed_quad(marginal.density, low, high, n=20)[0]) if is_interval else 0
    return ProbabilityValue.from_number(mass) if 0 < mass <= 2 * CDF_RESOLUTION else ProbabilityValue(math.nan)


def is_single_value(label: str) -> bool:
    """Return whether a bin's label denotes a single integer."""
    return " " not in label


def _round_step(min_step: float) -> float:
    if min_step <= 0:
        return 1.0
    power = 10.0 ** math.floor(math.log10(min_step))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= min_step)


def _format_bin_label(start: float, end: float) -> str:
    return f"{end:.0f}" if start == end else f"{start:.15g} to {end:.15g}"
