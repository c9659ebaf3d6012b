"""Models in the style of PyMC's example gallery, on simulated data. Each function fills the current model."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from scipy.special import expit

MODELS = {}


def register_model(function):
    MODELS[function.__name__.removeprefix("define_")] = function
    return function


def build_model(name):
    with pm.Model() as model:
        MODELS[name](model, np.random.default_rng(1))
    return model


@register_model
def define_ab_test(model, rng):
    model.add_coord("variant", ["A", "B"])
    p = pm.Beta("p", alpha=100, beta=100, dims="variant")
    pm.Binomial("y", n=[1000, 1000], p=p, observed=[210, 230], dims="variant")
    pm.Deterministic("reluplift_b", p[1] / p[0] - 1)


@register_model
def define_linear_regression(model, rng):
    x = np.linspace(0, 1, 100)
    sigma = pm.HalfCauchy("sigma", beta=10)
    intercept, slope = pm.Normal("Intercept", 0, sigma=20), pm.Normal("slope", 0, sigma=20)
    pm.Normal("y", mu=intercept + slope * x, sigma=sigma, observed=1 + 2 * x + rng.normal(scale=0.5, size=100))


@register_model
def define_robust_regression(model, rng):
    x = pm.Data("x", np.linspace(0, 1, 40), dims="obs_id")
    y = 1 + 2 * x.get_value() + 0.5 * rng.standard_t(2, size=40)
    intercept, slope = pm.Normal("intercept", mu=0, sigma=1), pm.Normal("slope", mu=0, sigma=1)
    sigma = pm.HalfCauchy("sigma", beta=10)
    pm.StudentT("y", mu=intercept + slope * x, sigma=sigma, nu=3, observed=y, dims="obs_id")


@register_model
def define_logistic_regression(model, rng):
    model.add_coord("coeffs", ["intercept", "x1", "x2", "x1:x2"])
    x1, x2 = rng.normal(size=(2, 120))
    design = np.column_stack([np.ones(120), x1, x2, x1 * x2])
    x = pm.Data("X", design)
    b = pm.Normal("b", mu=0, sigma=1, dims="coeffs")
    p = pm.Deterministic("p", pm.math.invlogit(pm.math.dot(x, b)))
    pm.Bernoulli("obs", p=p, observed=rng.random(120) < expit(design @ [-0.5, 1, -1, 1]))


@register_model
def define_binomial_regression(model, rng):
    x = np.linspace(-10, 20, 30)
    beta0, beta1 = pm.Normal("beta0", mu=0, sigma=1), pm.Normal("beta1", mu=0, sigma=1)
    p = pm.Deterministic("p", pm.math.invlogit(beta0 + beta1 * x))
    pm.Binomial("y", n=20, p=p, observed=rng.binomial(20, expit(0.7 + 0.4 * x)))


@register_model
def define_negative_binomial_regression(model, rng):
    model.add_coord("regressor", ["alcohol", "nomeds"])
    x = rng.integers(2, size=(80, 2))
    a, b = pm.Normal("intercept", mu=0, sigma=5), pm.Normal("slopes", mu=0, sigma=1, dims="regressor")
    alpha = pm.Exponential("alpha", 0.5)
    counts = rng.negative_binomial(4, 4 / (4 + np.exp(0.5 + x @ [1, 0.7])))
    pm.NegativeBinomial("nsneeze", mu=pm.math.exp(a + pm.math.dot(x, b)), alpha=alpha, observed=counts)


@register_model
def define_eight_schools(model, rng):
    mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
    theta = pm.Deterministic("theta", mu + tau * pm.Normal("eta", 0, 1, shape=8))
    pm.Normal("obs", theta, [15, 10, 16, 11, 9, 11, 10, 18], observed=[28, 8, -3, 7, -1, 1, 18, 12])


@register_model
def define_radon(model, rng):
    model.add_coord("county", [f"county {k}" for k in range(12)])
    county, floor = rng.integers(12, size=120), rng.integers(2, size=120)
    log_radon = rng.normal(1.5, 0.4, 12)[county] - 0.6 * floor + rng.normal(0, 0.7, 120)
    county_idx, floor_idx = pm.Data("county_idx", county, dims="obs_id"), pm.Data("floor_idx", floor, dims="obs_id")
    mu_a, sigma_a = pm.Normal("mu_a", mu=0.0, sigma=10.0), pm.Exponential("sigma_a", 1)
    alpha = pm.Normal("alpha", mu=mu_a, sigma=sigma_a, dims="county")
    beta, sd_y = pm.Normal("beta", mu=0.0, sigma=10.0), pm.Exponential("sd_y", 1)
    pm.Normal("y_like", mu=alpha[county_idx] + beta * floor_idx, sigma=sd_y, observed=log_radon, dims="obs_id")


@register_model
def define_baseball(model, rng):
    phi, kappa_log = pm.Uniform("phi", lower=0.0, upper=1.0), pm.Exponential("kappa_log", lam=1.5)
    kappa = pm.Deterministic("kappa", pt.exp(kappa_log))
    theta = pm.Beta("theta", alpha=phi * kappa, beta=(1.0 - phi) * kappa, shape=10)
    pm.Binomial("y", n=45, p=theta, observed=rng.binomial(45, rng.beta(8, 22, 10)))


@register_model
def define_rat_tumors(model, rng):
    ab = pm.HalfNormal("ab", sigma=10, shape=2)
    pm.Potential("p(a, b)", pt.log(pt.pow(pt.sum(ab), -5 / 2)))
    theta = pm.Beta("theta", alpha=ab[0], beta=ab[1], shape=20)
    pm.Binomial("y", p=theta, observed=rng.binomial(20, rng.beta(2.4, 14, 20)), n=20)


@register_model
def define_coal_mining(model, rng):
    years = np.arange(1851, 1911)
    disasters = rng.poisson(np.where(years < 1890, 3, 1)).astype(float)
    disasters[[20, 45]] = np.nan
    switchpoint = pm.DiscreteUniform("switchpoint", lower=years.min(), upper=years.max())
    early_rate, late_rate = pm.Exponential("early_rate", 1.0), pm.Exponential("late_rate", 1.0)
    pm.Poisson("disasters", pm.math.switch(switchpoint >= years, early_rate, late_rate), observed=disasters)


@register_model
def define_best(model, rng):
    drug, placebo = rng.normal(102, 3, 25), rng.normal(100, 2, 25)
    means = [pm.Normal(f"group{k}_mean", mu=101, sigma=10) for k in (1, 2)]
    stds = [pm.Uniform(f"group{k}_std", lower=0.1, upper=10) for k in (1, 2)]
    nu = pm.Deterministic("nu", pm.Exponential("nu_minus_one", 1 / 29.0) + 1)
    pm.StudentT("drug", nu=nu, mu=means[0], lam=stds[0] ** -2, observed=drug)
    pm.StudentT("placebo", nu=nu, mu=means[1], lam=stds[1] ** -2, observed=placebo)
    pm.Deterministic("effect size", (means[0] - means[1]) / np.sqrt((stds[0] ** 2 + stds[1] ** 2) / 2))


@register_model
def define_gaussian_mixture(model, rng):
    model.add_coord("cluster", range(2))
    ordered = pm.distributions.transforms.ordered
    mu = pm.Normal("mu", mu=0, sigma=5, transform=ordered, initval=[-4, 4], dims="cluster")
    sigma, weights = pm.HalfNormal("sigma", sigma=1, dims="cluster"), pm.Dirichlet("w", np.ones(2), dims="cluster")
    pm.NormalMixture("x", w=weights, mu=mu, sigma=sigma, observed=rng.normal(rng.choice([-3, 3], 60), 1))


@register_model
def define_latent_categories(model, rng):
    means = pm.Normal("means", mu=[-2, 2], sigma=1)
    category = pm.Categorical("category", p=[0.4, 0.6], shape=12)
    pm.Normal("obs", mu=means[category], sigma=1, observed=rng.normal(rng.choice([-2, 2], 12)))


@register_model
def define_zero_inflated_poisson(model, rng):
    psi, mu = pm.Beta("psi", 1, 1), pm.Gamma("mu", 2, 0.1)
    pm.ZeroInflatedPoisson("y", psi=psi, mu=mu, observed=rng.poisson(2.5, 80) * (rng.random(80) < 0.6))


@register_model
def define_censored_regression(model, rng):
    x = rng.uniform(-10, 10, 50)
    slope, intercept = pm.Normal("slope", mu=0, sigma=1), pm.Normal("intercept", mu=0, sigma=1)
    latent = pm.Normal.dist(mu=slope * x + intercept, sigma=pm.HalfNormal("sigma", sigma=1))
    pm.Censored("obs", latent, lower=-5, upper=5, observed=np.clip(rng.normal(x, 2), -5, 5))


@register_model
def define_truncated_regression(model, rng):
    x = rng.uniform(-10, 10, 80)
    y = rng.normal(x, 2)
    slope, intercept = pm.Normal("slope", mu=0, sigma=1), pm.Normal("intercept", mu=0, sigma=1)
    latent = pm.Normal.dist(mu=slope * x[abs(y) < 5] + intercept, sigma=pm.HalfNormal("sigma", sigma=1))
    pm.Truncated("obs", latent, lower=-5, upper=5, observed=y[abs(y) < 5])


@register_model
def define_weibull_survival(model, rng):
    times = np.minimum(3 * rng.weibull(1.5, 50), 4)
    is_censored = times == 4
    alpha = pm.Deterministic("alpha", pt.exp(10.0 * pm.Normal("a0", mu=0, sigma=0.1)))
    beta = pm.Deterministic("beta", pt.exp(pm.Normal("mu", mu=0, sigma=100) / alpha))
    pm.Weibull("y_obs", alpha=alpha, beta=beta, observed=times[~is_censored])
    pm.Potential("y_cens", -((times[is_censored] / beta) ** alpha))


@register_model
def define_ordinal_regression(model, rng):
    x = rng.normal(size=80)
    ordered = pm.distributions.transforms.ordered
    cutpoints = pm.Normal("cutpoints", mu=[-1, 0, 1], sigma=2, transform=ordered)
    rating = np.digitize(x + rng.logistic(size=80), [-1.5, 0, 1.5])
    pm.OrderedLogistic("y", cutpoints=cutpoints, eta=pm.Normal("beta", 0, 1) * x, observed=rating, compute_p=False)


@register_model
def define_softmax_regression(model, rng):
    x = rng.normal(size=60)
    alpha, beta = pm.Normal("alpha", 0, 2, shape=2), pm.Normal("beta", 0, 2, shape=2)
    scores = pt.concatenate([pt.zeros((60, 1)), alpha + x[:, None] * beta], axis=1)
    choices = np.argmax(np.outer(x, [0, 1, -1]) + rng.gumbel(size=(60, 3)), axis=1)
    pm.Categorical("y", p=pm.math.softmax(scores, axis=1), observed=choices)


@register_model
def define_dirichlet_multinomial(model, rng):
    model.add_coord("tree", ["pine", "oak", "ebony"])
    fractions = pm.Dirichlet("frac", a=np.ones(3), dims="tree")
    concentration = pm.Lognormal("conc", mu=1, sigma=1)
    counts = rng.multinomial(50, rng.dirichlet([3, 2, 1], 10))
    pm.DirichletMultinomial("counts", n=50, a=fractions * concentration, observed=counts)


@register_model
def define_multinomial(model, rng):
    pm.Multinomial("counts", n=50, p=pm.Dirichlet("frac", a=np.ones(4)), observed=rng.multinomial(50, [0.25] * 4, 5))


@register_model
def define_lkj_covariance(model, rng):
    x = rng.multivariate_normal([1, -2], [[0.5, 0.3], [0.3, 2]], 60)
    chol, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=2.0, sd_dist=pm.Exponential.dist(1.0, shape=2))
    pm.MvNormal("obs", pm.Normal("mu", 0.0, sigma=1.5, shape=2), chol=chol, observed=x)


@register_model
def define_zero_sum_anova(model, rng):
    group = rng.integers(4, size=40)
    effect = pm.ZeroSumNormal("effect", sigma=pm.HalfNormal("tau", 1), shape=4)
    mu = pm.Normal("intercept", 0, 5) + effect[group]
    pm.Normal("y", mu, pm.HalfNormal("sigma", 1), observed=rng.normal(2 + 0.5 * group))


@register_model
def define_local_level(model, rng):
    walk = pm.GaussianRandomWalk("level", sigma=pm.HalfNormal("sigma", 1), init_dist=pm.Normal.dist(0, 10), steps=39)
    pm.Normal("y", walk, 1, observed=rng.normal(np.cumsum(rng.normal(0, 0.5, 40))))


@register_model
def define_autoregression(model, rng):
    y = np.zeros(100)
    for t in range(2, 100):
        y[t] = 0.5 * y[t - 1] - 0.2 * y[t - 2] + rng.normal()
    rho, tau = pm.Normal("rho", mu=0.0, sigma=1.0, shape=3), pm.Exponential("tau", lam=0.5)
    pm.AR("y", rho=rho, tau=tau, constant=True, init_dist=pm.Normal.dist(0, 10), observed=y)


@register_model
def define_latent_autoregression(model, rng):
    rho = pm.Uniform("rho", -1, 1, shape=1)
    state = pm.AR("state", rho=rho, sigma=1, init_dist=pm.Normal.dist(0, 2), shape=25)
    pm.Normal("y", state, 0.5, observed=2 * np.sin(np.arange(25) / 3) + rng.normal(0, 0.7, 25))


@register_model
def define_marginal_gp(model, rng):
    x = np.linspace(0, 10, 15)[:, None]
    ell, eta = pm.Gamma("ell", alpha=2, beta=1), pm.HalfNormal("eta", sigma=2)
    gp = pm.gp.Marginal(cov_func=eta**2 * pm.gp.cov.Matern52(1, ell))
    gp.marginal_likelihood("y", X=x, y=rng.normal(2 * np.sin(x[:, 0]), 0.4), sigma=0.4)


@register_model
def define_custom_likelihood(model, rng):
    def compute_logp(value, event, rate):
        return event * pt.log(rate) - rate * value

    rate = pm.Gamma("rate", 2, 1)
    pm.CustomDist("survival", rng.random(30) < 0.7, rate, logp=compute_logp, observed=rng.exponential(size=30))


@register_model
def define_constrained_potential(model, rng):
    x, y = pm.Normal("x", mu=0, sigma=1), pm.Normal("y", mu=0, sigma=1)
    pm.Potential("constraint", pm.math.switch(x > y, 0, -np.inf))
    pm.Normal("z", x + y, 1, observed=rng.normal(1, 1, 3))


@register_model
def define_scan_growth(model, rng):
    rate, capacity = pm.LogNormal("rate", -1, 0.5), pm.LogNormal("capacity", 2, 0.5)
    sizes = pytensor.scan(
        lambda size, r, k: size + r * size * (1 - size / k),
        outputs_info=[pt.constant(np.float64(1))],
        non_sequences=[rate, capacity],
        n_steps=15,
        return_updates=False,
    )
    pm.Normal("y", sizes, 0.5, observed=rng.normal(10 * expit(0.4 * np.arange(15) - 1.8), 0.5))


@register_model
def define_asymmetric_laplace(model, rng):
    x = rng.normal(size=40)
    beta = pm.Normal("beta", 0, 5, shape=2)
    pm.AsymmetricLaplace("y", mu=beta[0] + beta[1] * x, b=1, q=0.8, observed=rng.normal(1 + x))


@register_model
def define_mediation(model, rng):
    x = rng.normal(size=50)
    m = rng.normal(0.5 * x, 0.5)
    a, b, direct = (pm.Normal(name, mu=0, sigma=1) for name in ("a", "b", "cprime"))
    mediator = pm.Normal("m", mu=a * x, sigma=pm.HalfCauchy("sigma_m", 1), observed=m)
    pm.Normal("y", mu=b * mediator + direct * x, sigma=0.5, observed=rng.normal(0.6 * m + 0.3 * x, 0.5))
    pm.Deterministic("indirect effect", a * b)


@register_model
def define_poisson_glmm(model, rng):
    group = np.repeat(np.arange(8), 5)
    effect = pm.Normal("effect", pm.Normal("mu", 0, 2), pm.HalfNormal("sd", 1), shape=8)
    pm.Poisson("goals", pt.exp(effect[group]), observed=rng.poisson(np.exp(rng.normal(1, 0.5, 8))[group]))


@register_model
def define_sprinkler(model, rng):
    rain = pm.Bernoulli("rain", 0.2)
    sprinkler = pm.Bernoulli("sprinkler", pm.math.switch(rain, 0.01, 0.4))
    pm.Bernoulli("wet", pt.as_tensor([[0.0, 0.8], [0.9, 0.99]])[sprinkler, rain], observed=1)
    pm.Deterministic("cause_count", 2 * rain + sprinkler + 1)


@register_model
def define_spline(model, rng):
    x = np.linspace(0, 1, 60)
    basis = np.maximum(1 - 7 * abs(x[:, None] - np.linspace(0, 1, 8)), 0)
    a, w = pm.Normal("a", 100, 5), pm.Normal("w", mu=0, sigma=3, size=8)
    mu = pm.Deterministic("mu", a + pm.math.dot(np.asarray(basis, order="F"), w.T))
    pm.Normal("D", mu=mu, sigma=pm.Exponential("sigma", 1), observed=rng.normal(100 + 3 * np.sin(6 * x)))
