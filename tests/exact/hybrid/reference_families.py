"""Families that SciPy lacks or inverts slowly, from their textbook densities, with the interface of a frozen one.

Their quantiles are approximate, since they only select data and panel edges, and need scalar parameters.
"""

import numpy as np
from scipy import special, stats

MAX_COUNT = 4000


class ReferenceFamily:
    """A log density on [low, high]. `grid` spans nearly all of its mass."""

    def __init__(self, log_density, low, high, grid):
        self.log_density, self.low, self.high, self.grid = log_density, low, high, grid

    def compute_log_density(self, x):
        return np.where((x >= self.low) & (x <= self.high), self.log_density(x), -np.inf)

    def search_grid(self, grid, level):
        masses = np.cumsum(np.exp(self.compute_log_density(grid)))
        return grid[np.searchsorted(masses, level * masses[-1])]

    def ppf(self, level):
        return self.search_grid(self.grid, level)

    def isf(self, level):
        return self.search_grid(self.grid[::-1], level)

    def support(self):
        return self.low, self.high


class ContinuousReference(ReferenceFamily):
    logpdf = ReferenceFamily.compute_log_density

    def __init__(self, log_density, low, high, radius=80):
        super().__init__(log_density, low, high, np.linspace(max(low, -radius), min(high, radius), 4001)[1:-1])


class CountReference(ReferenceFamily):
    logpmf = ReferenceFamily.compute_log_density

    def __init__(self, log_density, low, high):
        super().__init__(log_density, low, high, np.arange(low, min(high, MAX_COUNT) + 1.0))


def build_kumaraswamy(a, b):
    return ContinuousReference(lambda x: np.log(a * b) + special.xlogy(a - 1, x) + (b - 1) * np.log1p(-(x**a)), 0, 1)


def build_von_mises(mu, kappa):
    return ContinuousReference(lambda x: kappa * np.cos(x - mu) - np.log(2 * np.pi * special.i0(kappa)), -np.pi, np.pi)


def build_ex_gaussian(mu, sigma, nu):
    return ContinuousReference(stats.exponnorm(nu / sigma, mu, sigma).logpdf, -np.inf, np.inf)


def build_wald(mu, lam):
    return ContinuousReference(stats.invgauss(mu / lam, scale=lam).logpdf, 0, np.inf, radius=400)


def inflate_zero(psi, base):
    def compute_log_pmf(k):
        return np.logaddexp(np.log(psi) + base.logpmf(k), np.where(k == 0, np.log1p(-psi), -np.inf))

    return CountReference(compute_log_pmf, 0, np.max(base.support()[1]))


def add_hurdle(psi, base):
    if hasattr(base, "logpdf"):
        return ContinuousReference(lambda x: np.where(x == 0, np.log1p(-psi), np.log(psi) + base.logpdf(x)), 0, np.inf)
    return CountReference(
        lambda k: np.where(k == 0, np.log1p(-psi), np.log(psi) + base.logpmf(k) - base.logsf(0)), 0, np.inf
    )


def build_ordered(cdf, eta, first, second):
    def compute_log_pmf(k):
        below, above = cdf(first - eta), cdf(eta - second)
        return np.log(np.where(k == 0, below, np.where(k == 1, 1 - below - above, above)))

    return CountReference(compute_log_pmf, 0, 2)


def truncate_family(base, lower, upper=np.inf):
    if hasattr(base, "logpmf"):
        return CountReference(lambda k: base.logpmf(k) - np.log(base.sf(lower - 1) - base.sf(upper)), lower, upper)
    return ContinuousReference(lambda x: base.logpdf(x) - np.log(base.sf(lower) - base.sf(upper)), lower, upper)
