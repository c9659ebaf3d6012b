"""Array instructions, fused affine maps and sufficient statistics, against PyMC's density and gradient."""

import numba
import numpy as np
import pytest

from bayesppl.mcmc.libraries import pm, pt, pytensor
from bayesppl.mcmc.logdensity import vector_math
from bayesppl.mcmc.logdensity.density import MarginalDensity
from bayesppl.mcmc.logdensity.kernels import evaluate_logdensity
from bayesppl.mcmc.logdensity.program import allocate_density_workspace
from tests.mcmc.logdensity.test_density import suppress_warnings  # noqa: F401

RNG = np.random.default_rng(1)
ROW_COUNT = 203
DESIGN, GROUPS = RNG.normal(size=(ROW_COUNT, 6)), RNG.integers(30, size=ROW_COUNT)
DESIGN[:, 0] = DESIGN[:, 0] > 0
REALS, COUNTS = RNG.normal(size=ROW_COUNT), RNG.integers(4, size=ROW_COUNT)
POSITIVES = np.exp(REALS)
# Functions of a linear predictor, a positive scalar and 30 effects.
LIKELIHOODS = {
    "normal": lambda eta, s, u: pm.Normal("y", eta, s, observed=REALS),
    "known scales": lambda eta, s, u: pm.Normal("y", eta, POSITIVES, observed=REALS),
    "unit scale": lambda eta, s, u: pm.Normal("y", eta, 1, observed=REALS),
    "collinear": lambda eta, s, u: pm.Normal("y", s + u[0] + u[GROUPS % 3 + 1], s, observed=REALS + 1e3),
    "volatility": lambda eta, s, u: pm.Normal("y", s, pt.exp(eta), observed=REALS),
    "student": lambda eta, s, u: pm.StudentT("y", nu=1 + s, mu=eta, sigma=s, observed=REALS),
    "cauchy": lambda eta, s, u: pm.Cauchy("y", eta, s, observed=REALS),
    "laplace": lambda eta, s, u: pm.Laplace("y", eta, s, observed=REALS),
    "bernoulli": lambda eta, s, u: pm.Bernoulli("y", logit_p=eta, observed=COUNTS % 2),
    "guessing": lambda eta, s, u: pm.Bernoulli("y", 0.2 + 0.7 * pt.sigmoid(eta), observed=COUNTS % 2),
    "binomial": lambda eta, s, u: pm.Binomial("y", 3, logit_p=eta, observed=COUNTS),
    "poisson": lambda eta, s, u: pm.Poisson("y", pt.exp(eta), observed=COUNTS),
    "negative binomial": lambda eta, s, u: pm.NegativeBinomial("y", mu=pt.exp(eta), alpha=s, observed=COUNTS),
    "gamma": lambda eta, s, u: pm.Gamma("y", s, pt.sqrt(pt.exp(eta)), observed=POSITIVES),
    "branches": lambda eta, s, u: pm.Potential("y", pt.switch(eta > 0, -(eta**2), s * pt.minimum(eta, -1)).sum()),
    "differences": lambda eta, s, u: pm.Potential("y", -((u[1:] - s * u[:-1]) ** 2).sum() - (eta.sum() / 50) ** 2),
    "dot": lambda eta, s, u: pm.Normal("y", pt.dot(DESIGN, u[:6]) + u @ u + u[:6] @ DESIGN.T, s, observed=REALS),
    "cumulative": lambda eta, s, u: pm.Normal(
        "y", eta.cumsum() + u.reshape((5, 6)).cumprod(1).sum(), s, observed=REALS
    ),
    "softmax": lambda eta, s, u: pm.Categorical("y", logit_p=DESIGN @ u[:24].reshape((6, 4)), observed=COUNTS),
    "mixture": lambda eta, s, u: pm.NormalMixture("y", pt.special.softmax(u[:3]), u[3:6], s, observed=REALS),
    "assignment": lambda eta, s, u: pm.Normal("y", eta[2:9].set(s)[GROUPS].inc(eta), s, observed=REALS),
    "ordered": lambda eta, s, u: pm.Normal("y", s, shape=5, transform=pm.distributions.transforms.ordered),
}


def build_regression(add_likelihood):
    with pm.Model() as model:
        slopes, effects, scale = pm.Normal("b", shape=6), pm.Normal("u", shape=30), pm.HalfNormal("s")
        add_likelihood((DESIGN * slopes).sum(axis=1) + effects[GROUPS], scale, effects)
    return model


def trace_model(model):
    return MarginalDensity(model, model.free_RVs, {}, {}, False, None)


def assert_gradient_matches_pymc(model):
    density = trace_model(model)
    position, gradient = np.random.default_rng(2).normal(0, 0.3, (2, density.position_size))
    logdensity = evaluate_logdensity(density.program, allocate_density_workspace(density.program), position, gradient)
    outputs, mode = [model.logp(), model.dlogp()], pytensor.compile.mode.Mode("py", None)
    function = pytensor.function(model.value_vars, outputs, mode=mode, accept_inplace=True)
    expected = function(*(position[density.indices[variable]] for variable in model.free_RVs))
    assert logdensity == pytest.approx(expected[0], rel=1e-7)  # PyMC's graphs have float32 constants.
    assert gradient == pytest.approx(expected[1], rel=1e-6, abs=1e-8)


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_density_and_gradient_match_pymc(name):
    assert_gradient_matches_pymc(build_regression(LIKELIHOODS[name]))


def test_normal_regression_cost_is_independent_of_rows():
    def compute_cost(row_count):
        x, y = np.random.default_rng(3).normal(size=(2, row_count))
        with pm.Model() as model:
            pm.Normal("y", pm.Normal("a") + pm.Normal("b") * x, pm.HalfNormal("s"), observed=y)
        return trace_model(model).program.cost

    assert compute_cost(5_000) == compute_cost(50)


def test_infinite_column_affects_only_its_rows():
    with pm.Model() as model:
        x = pm.Flat("x", shape=4)
        pm.Potential("y", pt.exp(pt.log(x)[GROUPS % 4] + REALS))
    program, position = trace_model(model).program, np.arange(4.0)
    logdensity = evaluate_logdensity(program, allocate_density_workspace(program), position)
    assert logdensity == pytest.approx(position[GROUPS % 4] @ POSITIVES)


def test_exp_and_log_match_numpy():
    @numba.njit(error_model="numpy")
    def apply_functions(x):
        log1p, unit_log1p = vector_math.compute_log1p(x)[0], vector_math.compute_unit_log1p(x)[0]
        return vector_math.compute_exp(x), vector_math.compute_log(x), log1p, unit_log1p

    magnitudes = np.concatenate([np.logspace(-323, 308, 2_000), np.linspace(0, 750, 2_001), np.linspace(0, 2, 501)])
    x = np.concatenate([magnitudes, -magnitudes, [np.inf, -np.inf, np.nan]])
    results, is_unit = np.array([apply_functions(value) for value in x]).T, (x >= 0) & (x <= 1)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(results[:3], [np.exp(x), np.log(x), np.log1p(x)], rtol=1e-15, atol=1e-322)
    np.testing.assert_allclose(results[3, is_unit], np.log1p(x[is_unit]), rtol=1e-15, atol=1e-322)
