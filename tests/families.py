"""The table of families that drives the tests of densities, tails, moments, supports and gradients on both sides."""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from scipy import integrate, stats

from bayesppl.mcmc.libraries import pm
from bayesppl.spec.ir.families import FAMILIES


class FamilyExample(NamedTuple):
    """A value for each parameter, and a SciPy distribution, or just its `cdf`, for the first parameterization."""

    parameters: dict[str, float]
    reference: object


def wrap_cdf(cdf):
    return SimpleNamespace(cdf=cdf)


def mix_zero(psi, base, is_hurdle=False):
    weight = psi / base.sf(0) if is_hurdle else psi
    return wrap_cdf(lambda x: np.where(x < 0, 0, 1 - weight * base.sf(x)))


def bin_latent(latent):
    edges = np.array([-np.inf, -0.5, 0.4, 1.5, np.inf])
    return stats.rv_discrete(values=(np.arange(4), np.diff(latent.cdf(edges))))


@np.vectorize
def integrate_von_mises(x):
    return integrate.quad(stats.vonmises(2.5, 2.0).pdf, -np.pi, np.clip(x, -np.pi, np.pi))[0]


NORMAL = {"mu": 0.6, "sigma": 0.3, "tau": 2.5}
GAMMA = {"alpha": 5.5, "beta": 1.5, "mu": 0.6, "sigma": 0.3}
NEGATIVE_BINOMIAL = {"mu": 0.6, "alpha": 5.5, "p": 0.35, "n": 7.0}
ORDERED = {"eta": 0.6, "cutpoints[0]": -0.5, "cutpoints[1]": 0.4, "cutpoints[2]": 1.5}
PSI = {"psi": 0.7}
SCIPY_GAMMA, SCIPY_LOG_NORMAL = stats.gamma(5.5, scale=1 / 1.5), stats.lognorm(0.3, scale=np.exp(0.6))
SCIPY_NEGATIVE_BINOMIAL = stats.nbinom(5.5, 5.5 / 6.1)

_ROWS = {
    "Normal": (NORMAL, stats.norm(0.6, 0.3)),
    "HalfNormal": ({"sigma": 0.3, "tau": 2.5}, stats.halfnorm(scale=0.3)),
    "LogNormal": (NORMAL, SCIPY_LOG_NORMAL),
    "StudentT": ({"nu": 6.5, "mu": 0.6, "sigma": 0.3, "lam": 1.7}, stats.t(6.5, 0.6, 0.3)),
    "HalfStudentT": ({"nu": 6.5, "sigma": 0.3}, wrap_cdf(lambda x: np.maximum(2 * stats.t.cdf(x / 0.3, 6.5) - 1, 0))),
    "Cauchy": ({"alpha": 5.5, "beta": 1.5}, stats.cauchy(5.5, 1.5)),
    "HalfCauchy": ({"beta": 1.5}, stats.halfcauchy(scale=1.5)),
    "Laplace": ({"mu": 0.6, "b": 0.7}, stats.laplace(0.6, 0.7)),
    "Logistic": ({"mu": 0.6, "s": 0.4}, stats.logistic(0.6, 0.4)),
    "Gumbel": ({"mu": 0.6, "beta": 1.5}, stats.gumbel_r(0.6, 1.5)),
    "SkewNormal": (NORMAL | {"alpha": -1.5}, stats.skewnorm(-1.5, 0.6, 0.3)),
    "ExGaussian": ({"mu": 0.6, "sigma": 0.5, "nu": 0.8}, stats.exponnorm(1.6, 0.6, 0.5)),
    "Exponential": ({"lam": 1.7, "scale": 0.8}, stats.expon(scale=1 / 1.7)),
    "Gamma": (GAMMA, SCIPY_GAMMA),
    "ChiSquared": ({"nu": 6.5}, stats.chi2(6.5)),
    "InverseGamma": (GAMMA, stats.invgamma(5.5, scale=1.5)),
    "Weibull": ({"alpha": 5.5, "beta": 1.5}, stats.weibull_min(5.5, scale=1.5)),
    "Pareto": ({"alpha": 5.5, "m": 0.25}, stats.pareto(5.5, scale=0.25)),
    "Wald": ({"mu": 0.6, "lam": 1.5, "phi": 1.2, "alpha": 0.2}, stats.invgauss(0.4, 0.2, 1.5)),
    "Beta": (GAMMA | {"nu": 6.5}, stats.beta(5.5, 1.5)),
    "Kumaraswamy": ({"a": 2.5, "b": 1.5}, wrap_cdf(lambda x: 1 - (1 - np.clip(x, 0, 1) ** 2.5) ** 1.5)),
    "Uniform": ({"lower": -2.0, "upper": 4.0}, stats.uniform(-2, 6)),
    "Triangular": ({"lower": -2.0, "upper": 4.0, "c": 1.3}, stats.triang(0.55, -2, 6)),
    "VonMises": ({"mu": 2.0, "kappa": 2.5}, wrap_cdf(integrate_von_mises)),
    "Bernoulli": ({"p": 0.35, "logit_p": -0.4}, stats.bernoulli(0.35)),
    "Binomial": ({"n": 7.0, "p": 0.35, "logit_p": -0.4}, stats.binom(7, 0.35)),
    "BetaBinomial": ({"n": 7.0, "alpha": 5.5, "beta": 1.5}, stats.betabinom(7, 5.5, 1.5)),
    "HyperGeometric": ({"N": 20.0, "k": 6.0, "n": 7.0}, stats.hypergeom(20, 6, 7)),
    "Poisson": ({"mu": 0.6}, stats.poisson(0.6)),
    "NegativeBinomial": (NEGATIVE_BINOMIAL, SCIPY_NEGATIVE_BINOMIAL),
    "Geometric": ({"p": 0.35}, stats.geom(0.35)),
    "DiscreteUniform": ({"lower": -2.0, "upper": 4.0}, stats.randint(-2, 5)),
    "OrderedLogistic[3]": (ORDERED, bin_latent(stats.logistic(0.6))),
    "OrderedProbit[3]": (ORDERED | {"sigma": 0.8}, bin_latent(stats.norm(0.6, 0.8))),
    "ZeroInflatedPoisson": (PSI | {"mu": 1.6}, mix_zero(0.7, stats.poisson(1.6))),
    "ZeroInflatedBinomial": (PSI | {"n": 7.0, "p": 0.35}, mix_zero(0.7, stats.binom(7, 0.35))),
    "ZeroInflatedNegativeBinomial": (PSI | NEGATIVE_BINOMIAL, mix_zero(0.7, SCIPY_NEGATIVE_BINOMIAL)),
    "HurdlePoisson": (PSI | {"mu": 1.6}, mix_zero(0.7, stats.poisson(1.6), True)),
    "HurdleNegativeBinomial": (PSI | NEGATIVE_BINOMIAL, mix_zero(0.7, SCIPY_NEGATIVE_BINOMIAL, True)),
    "HurdleGamma": (PSI | GAMMA, mix_zero(0.7, SCIPY_GAMMA)),
    "HurdleLogNormal": (PSI | NORMAL, mix_zero(0.7, SCIPY_LOG_NORMAL)),
}
FAMILY_TABLE = {name: FamilyExample(*row) for name, row in _ROWS.items()}
PARAMETERIZATIONS = [(name, keys) for name in FAMILY_TABLE for keys in FAMILIES[name].parameterizations]
# By whether the family is discrete.
TEST_VALUES = {True: np.array([-3, 0, 1, 2, 7, 9]), False: np.array([-3, 0.1, 0.3, 0.9, 2.5, 9.0])}


def group_list_elements(arguments):
    """Return `arguments` with keys such as "cutpoints[0]" collected into lists."""
    grouped = {}
    for key, value in arguments.items():
        name, bracket, _ = key.partition("[")
        grouped[name] = [*grouped.get(name, ()), value] if bracket else value
    return grouped


def build_pymc_variable(name, keys):
    arguments = group_list_elements({key: np.float64(FAMILY_TABLE[name].parameters[key]) for key in keys})
    return getattr(pm, FAMILIES[name].template_name).dist(**arguments)


def format_call(name, arguments):
    texts = (f"{key}={value}".replace("'", "") for key, value in group_list_elements(arguments).items())
    return f"{FAMILIES[name].template_name}({', '.join(texts)})"
