"""PyMC's univariate random variable Ops as the spec's families."""

from collections.abc import Callable, Mapping

from bayesppl.pymc_import.scalar_ops import NEGATIVE_HALF, ZERO, UntranslatableError, apply_operator, invert_expression
from bayesppl.spec.ir.expressions import Expression, Operation
from bayesppl.spec.ir.variables import Distribution

type Converter = Callable[..., Distribution]


def _build_converter(family: str, *keywords: str) -> Converter:
    """Pass the Op's parameters on under `keywords`, restoring a `tau` or a `logit_p` from which PyMC computed one."""

    def convert_parameters(*arguments: Expression) -> Distribution:
        parameters = dict(zip(keywords, arguments, strict=True))
        match parameters:
            case {"sigma": Operation("**", (precision, exponent))} if exponent == NEGATIVE_HALF:
                if family in _PRECISION_KEYWORDS:
                    parameters[_PRECISION_KEYWORDS[family]] = precision
                    del parameters["sigma"]
            case {"p": Operation("logistic", (log_odds,))} if family in ("Bernoulli", "Binomial"):
                parameters["logit_p"] = log_odds
                del parameters["p"]
        return Distribution(family, parameters)

    return convert_parameters


def _convert_half_normal(location: Expression, sigma: Expression) -> Distribution:
    if location != ZERO:
        raise UntranslatableError("a shifted HalfNormal")
    return _build_converter("HalfNormal", "sigma")(sigma)


def _convert_negative_binomial(n: Expression, p: Expression) -> Distribution:
    match p:
        case Operation("logistic", (Operation("-", (Operation("log", (alpha,)), Operation("log", (mu,)))),)) if (
            alpha == n
        ):
            return Distribution("NegativeBinomial", {"mu": mu, "alpha": n})
    return Distribution("NegativeBinomial", {"p": p, "n": n})


_PRECISION_KEYWORDS = {"Normal": "tau", "HalfNormal": "tau", "LogNormal": "tau", "StudentT": "lam"}
_KEYWORDS = {
    "NormalRV": ("Normal", "mu", "sigma"),
    "LogNormalRV": ("LogNormal", "mu", "sigma"),
    "StudentTRV": ("StudentT", "nu", "mu", "sigma"),
    "HalfStudentTRV": ("HalfStudentT", "nu", "sigma"),
    "CauchyRV": ("Cauchy", "alpha", "beta"),
    "HalfCauchyRV": ("HalfCauchy", "beta"),
    "LaplaceRV": ("Laplace", "mu", "b"),
    "LogisticRV": ("Logistic", "mu", "s"),
    "InvGammaRV": ("InverseGamma", "alpha", "beta"),
    "WeibullBetaRV": ("Weibull", "alpha", "beta"),
    "ParetoRV": ("Pareto", "alpha", "m"),
    "BetaRV": ("Beta", "alpha", "beta"),
    "UniformRV": ("Uniform", "lower", "upper"),
    "SkewNormalRV": ("SkewNormal", "mu", "sigma", "alpha"),
    "ExGaussianRV": ("ExGaussian", "mu", "sigma", "nu"),
    "VonMisesRV": ("VonMises", "mu", "kappa"),
    "GumbelRV": ("Gumbel", "mu", "beta"),
    "WaldRV": ("Wald", "mu", "lam", "alpha"),
    "TriangularRV": ("Triangular", "lower", "c", "upper"),
    "KumaraswamyRV": ("Kumaraswamy", "a", "b"),
    "FlatRV": ("Flat",),
    "HalfFlatRV": ("HalfFlat",),
    "DiracDeltaRV": ("DiracDelta", "c"),
    "BernoulliRV": ("Bernoulli", "p"),
    "BinomialRV": ("Binomial", "n", "p"),
    "BetaBinomialRV": ("BetaBinomial", "n", "alpha", "beta"),
    "PoissonRV": ("Poisson", "mu"),
    "GeometricRV": ("Geometric", "p"),
    "DiscreteUniformRV": ("DiscreteUniform", "lower", "upper"),
}

# By the class name of the Op. Each converter takes the Op's distribution parameters in order.
CONVERTERS: Mapping[str, Converter] = {
    **{op_name: _build_converter(*keywords) for op_name, keywords in _KEYWORDS.items()},
    "HalfNormalRV": _convert_half_normal,
    "NegBinomialRV": _convert_negative_binomial,
    "ExponentialRV": lambda scale: Distribution("Exponential", {"lam": invert_expression(scale)}),
    "GammaRV": lambda alpha, scale: Distribution("Gamma", {"alpha": alpha, "beta": invert_expression(scale)}),
    "HyperGeometricRV": lambda good, bad, n: Distribution(
        "HyperGeometric", {"N": apply_operator("+", good, bad), "k": good, "n": n}
    ),
}
