"""Accuracy and refusals of quadrature, on models with a closed-form posterior that no elimination rule matches."""

import numpy as np
import pytest
from scipy import integrate, special, stats

import bayesppl as bp
from tests.exact.hybrid.specs import declare_derived, declare_per_row, solve_spec

LEVELS = np.array([1e-6, 0.001, 0.3, 0.5, 0.999])


def assert_matches_distribution(marginal, expected):
    assert (marginal.mean, marginal.sd) == pytest.approx((expected.mean(), expected.std()), abs=1e-7 * expected.std())
    assert marginal.cdf(expected.ppf(LEVELS)) == pytest.approx(LEVELS, abs=1e-8)
    assert expected.cdf(marginal.quantile(LEVELS)) == pytest.approx(LEVELS, abs=1e-8)


def test_posterior_in_far_prior_tail():
    posterior = solve_spec({"m": "Laplace(mu=0, b=1)", "y": "Normal(mu=m, sigma=1)"}, observe={"y": 5000})
    assert_matches_distribution(posterior["m"], stats.norm(4999))
    assert posterior.log_evidence == pytest.approx(-4999.5 - np.log(2), abs=1e-8)


def test_million_repeated_observations():
    variables = {"p": "Uniform(lower=0.1, upper=0.9)", "y": "Bernoulli(p=p)"}
    posterior = solve_spec(variables, observe={"y": {"repeated": {1: 600_000, 0: 400_000}}})
    assert_matches_distribution(posterior["p"], stats.beta(600_001, 400_001))
    assert posterior.method == "quadrature over p"


def test_million_rows():
    y = np.random.default_rng(0).normal(3, 2, 1_000_000)
    variables = {
        "m": "Normal(mu=0, sigma=1e6)",
        "s": "Uniform(lower=0, upper=50)",
        "y": declare_per_row("Normal(mu=m, sigma=s)"),
    }
    posterior = solve_spec(variables, {"y": y})
    variance = stats.invgamma((len(y) - 2) / 2, scale=len(y) * y.var() / 2)
    assert posterior["s"].cdf(np.sqrt(variance.ppf(LEVELS))) == pytest.approx(LEVELS, abs=1e-8)
    assert_matches_distribution(posterior["m"], stats.t(len(y) - 2, y.mean(), y.std() / np.sqrt(len(y) - 2)))


def test_two_distant_narrow_modes():
    posterior = solve_spec({"m": "Normal(mu=1, sigma=10)", "y": "Normal(mu=abs(m), sigma=1e-4)"}, observe={"y": 50})
    mode_densities = stats.norm(1, np.hypot(10, 1e-4)).pdf([-50, 50])
    assert posterior["m"].cdf(0) == pytest.approx(mode_densities[0] / mode_densities.sum(), abs=1e-8)
    assert posterior.log_evidence == pytest.approx(np.log(mode_densities.sum()), abs=1e-8)


def test_narrow_mode_masked_by_broad_mode():
    y = {"given": "z", "dist": {"a": "Normal(mu=(u - 1.3)**2 + (v - 0.7)**2, sigma=1e-7)", "b": "Normal(sigma=3)"}}
    variables = {"z": {"p": {"a": 0.5, "b": 0.5}}, "u": "Logistic()", "v": "Logistic()", "y": y}
    spike = np.pi / 2 * stats.logistic.pdf([1.3, 0.7]).prod()
    actual = solve_spec(variables, observe={"y": 0}, ask=["z"])["z"]["a"]
    assert actual == pytest.approx(spike / (spike + stats.norm.pdf(0, 0, 3)), abs=1e-7)


def test_mixture_with_narrow_mode_per_row():
    y = np.linspace(-2, 2, 60)
    reading = {"per": "row", "given": "z", "dist": {"a": "Normal(mu=m, sigma=1e-6)", "b": "Normal()"}}
    variables = {"m": "Logistic()", "z": {"per": "row", "p": {"a": 0.1, "b": 0.9}}, "y": reading}
    broad = 0.9 * stats.norm.pdf(y)
    expected = np.log(broad).sum() + np.log1p((0.1 * stats.logistic.pdf(y) / broad).sum())
    assert solve_spec(variables, {"y": y}, ask=["m"]).log_evidence == pytest.approx(expected, abs=1e-7)


def test_heavy_tails_with_moments():
    posterior = solve_spec({"m": "Cauchy(alpha=0, beta=1)", "y": "Cauchy(alpha=m, beta=1)"}, observe={"y": 6})
    assert (posterior["m"].mean, posterior["m"].sd) == pytest.approx((3, np.sqrt(10)), abs=1e-8)
    assert posterior.log_evidence == pytest.approx(stats.cauchy.logpdf(6, 0, 2), abs=1e-10)


def test_heavy_tails_without_mean():
    posterior = solve_spec({"m": "Cauchy(alpha=0, beta=1)", "y": "Bernoulli(p=logistic(m))"}, observe={"y": 1})
    assert posterior.to_dict()["m"] == {"mean": None, "sd": None}
    assert posterior["m"].quantile(1 - 1e-6) == pytest.approx(stats.cauchy.isf(0.5e-6), rel=1e-6)


@pytest.mark.parametrize(
    ("variables", "mean"),
    [
        ({"x": "HalfCauchy(beta=1)"}, None),
        ({"t": "StudentT(nu=1.5, mu=1)", "x": "Normal(mu=t)"}, 1),
        ({"t": "StudentT(nu=2, mu=1)", "x": declare_derived("t")}, 1),
        ({"t": "StudentT(nu=9)", "x": declare_derived("exp(t)")}, None),
        ({"s": "HalfCauchy(beta=1)", "x": "Normal(sigma=s)"}, None),
        ({"a": "Normal(mu=20)", "x": declare_derived("1 / a")}, None),
        ({"a": "Uniform()", "x": declare_derived("1 / a")}, None),
        ({"a": "Uniform()", "x": declare_derived("1 / sqrt(1 - a)")}, 2),
        ({"r": "Gamma(alpha=1, beta=1)", "x": "Exponential(lam=r)"}, None),
    ],
)
def test_divergent_moment_is_none(variables, mean):
    marginal = solve_spec(variables, ask=["x"])["x"]
    assert (marginal.mean, marginal.sd) == (mean and pytest.approx(mean, abs=1e-6), None)


def test_mean_dominated_by_tail():
    assert solve_spec({"a": "Normal(mu=1)", "x": declare_derived("exp(3 * a)")})["x"].mean == pytest.approx(np.exp(7.5))


def test_data_dependent_support_bound():
    variables = {"t": "Pareto(alpha=2, m=1)", "x": "Uniform(lower=0, upper=t)"}
    assert_matches_distribution(
        solve_spec(variables, observe={"x": {"repeated": [3, 7, 5]}}, ask=["t"])["t"], stats.pareto(5, scale=7)
    )


def test_narrow_support():
    y = 17 + np.random.default_rng(0).random(500)
    variables = {"t": "Uniform(lower=-1000, upper=1000)", "y": declare_per_row("Uniform(lower=t - 0.5, upper=t + 0.5)")}
    assert_matches_distribution(solve_spec(variables, {"y": y})["t"], stats.uniform(y.max() - 0.5, 1 - np.ptp(y)))


def test_curved_ridge():
    variables = {"a": "LogNormal()", "b": "LogNormal()", "y": "Normal(mu=log(a * b), sigma=0.01)"}
    posterior, shrinkage = solve_spec(variables, observe={"y": 2}), 1 / 2.0001
    assert_matches_distribution(posterior["b"], stats.lognorm(np.sqrt(1 - shrinkage), scale=np.exp(2 * shrinkage)))


def test_observed_comparison():
    posterior = solve_spec(
        {"a": "Normal()", "b": "Normal()", "wins": declare_derived("b > a")}, observe={"wins": "yes"}
    )
    assert_matches_distribution(posterior["b"], stats.skewnorm(1))


def test_predictive_noise_below_grid_spacing():
    posterior = solve_spec({"a": "Logistic()", "y": "Normal(mu=a, sigma=1e-4)"})
    assert posterior["y"].cdf([-3, 1]) == pytest.approx(special.expit([-3, 1]), abs=1e-7)


def test_three_axes_within_reported_error():
    variables = dict.fromkeys("abc", "LogNormal(sigma=0.3)") | {"y": "Normal(mu=log(a * b * c), sigma=0.3)"}
    posterior, expected = (
        solve_spec(variables, observe={"y": 1}, ask=["c"]),
        stats.lognorm(0.3 * 0.75**0.5, scale=np.exp(0.25)),
    )
    assert posterior.error < 2e-4
    assert posterior["c"].cdf(expected.ppf(LEVELS)) == pytest.approx(LEVELS, abs=posterior.error)
    assert (posterior["c"].mean, posterior["c"].sd) == pytest.approx((expected.mean(), expected.std()), abs=1e-5)


def test_pushforward_nonmonotone_point_mass_and_narrow_event():
    quantities = {"square": "a * a + b * b", "hinge": "where(a > 0, a, 0)", "near": "abs(a - b) < 0.001"}
    variables = {"a": "Normal(mu=1)", "b": "Normal(mu=2)"} | {
        name: declare_derived(e) for name, e in quantities.items()
    }
    posterior = solve_spec(variables)
    assert posterior["square"].cdf([3, 9]) == pytest.approx(stats.ncx2(2, 5).cdf([3, 9]), abs=posterior.error)
    assert (posterior["hinge"].quantile(0.1), posterior["hinge"].cdf(0)) == pytest.approx((0, special.ndtr(-1)))
    assert posterior["near"]["yes"] == pytest.approx(np.diff(stats.norm(1, 2**0.5).cdf([-0.001, 0.001]))[0], abs=1e-9)


def test_pushforward_with_discrete_and_continuous_inputs():
    posterior = solve_spec({"z": "Bernoulli(p=0.3)", "s": "HalfNormal()", "x": declare_derived("z * s")})
    assert posterior["x"].cdf([0, 1]) == pytest.approx(0.7 + 0.3 * stats.halfnorm.cdf([0, 1]))


def test_table_conditional_on_comparison():
    choice = {"given": "high", "p": {"yes": {"go": 0.9, "stop": 0.1}, "no": {"go": 0.2, "stop": 0.8}}}
    posterior = solve_spec({"a": "Logistic()", "high": declare_derived("a > 0.37"), "choice": choice})
    assert posterior["choice"]["go"] == pytest.approx(0.2 + 0.7 * special.expit(-0.37), abs=1e-9)


def test_independent_groups_integrated_separately():
    variables = {"rate": {"per": "g", "dist": "LogNormal()"}, "y": declare_per_row("Poisson(mu=rate)")}
    posterior = solve_spec(variables, {"g": list("abcde"), "y": range(5)})
    x = np.exp(np.linspace(-12, 6, 500))
    joint = [stats.norm.pdf(np.log(x)) * stats.poisson.pmf(y, x) for y in range(5)]
    assert [marginal.mean for marginal in posterior["rate"].values()] == pytest.approx(
        [np.average(x, weights=w) for w in joint]
    )
    assert posterior.log_evidence == pytest.approx(np.log(integrate.trapezoid(joint, np.log(x))).sum())


def test_invalid_parameters_of_unobserved_child_are_not_evidence():
    assert_matches_distribution(solve_spec({"s": "Normal()", "y": "Normal(sigma=s)"}, ask=["s"])["s"], stats.norm())


def test_too_many_axes_refused_with_names():
    names = [f"x{index}" for index in range(61)]
    variables = dict.fromkeys(names, "Normal()") | {"y": f"Poisson(mu=exp({' + '.join(names)}))"}
    with pytest.raises(bp.NoExactAnswerError, match=r"x0, x1, x2.*at most 60.*`sample`"):
        solve_spec(variables, observe={"y": 3})


def test_mass_outside_float_range_refused():
    variables = {"r": "Gamma(alpha=0.001, beta=0.001)", "y": "Normal(mu=r)"}
    with pytest.raises(bp.NoExactAnswerError, match="too near a bound"):
        solve_spec(variables, observe={"y": 0})


@pytest.mark.parametrize(
    ("dist", "reference"),
    [
        ("NegativeBinomial(p=p, n=3)", lambda p: stats.nbinom(3, p)),
        ("Geometric(p=p)", stats.geom),
        ("Poisson(mu=1 / p)", lambda p: stats.poisson(1 / p)),
    ],
)
def test_censored_unbounded_count(dist, reference):
    y = solve_spec({"p": "Beta(alpha=3, beta=7)", "y": dist}, observe={"y": {"above": 2}})["y"]
    excluded_values = np.arange(3)

    def average_over_prior(function):
        return integrate.quad(lambda p: stats.beta.pdf(p, 3, 7) * function(reference(p)), 0, 1)[0]

    total = average_over_prior(lambda distribution: distribution.sf(2))
    assert y.mean == pytest.approx(
        average_over_prior(
            lambda distribution: distribution.mean() - excluded_values @ distribution.pmf(excluded_values)
        )
        / total,
        rel=1e-7,
    )
    second_moment = (
        average_over_prior(
            lambda distribution: (
                distribution.var() + distribution.mean() ** 2 - excluded_values**2 @ distribution.pmf(excluded_values)
            )
        )
        / total
    )
    assert y.sd**2 + y.mean**2 == pytest.approx(second_moment, rel=1e-6)
    assert y.quantile(1 - average_over_prior(lambda distribution: distribution.sf(9)) / total - 1e-6) == 9


def test_predictive_mixture_with_many_components():
    variables = {"m": "Logistic(mu=0, s=1)", "s": "LogNormal(mu=0, sigma=0.3)", "y": "Logistic(mu=m, s=s)"}
    posterior = solve_spec(variables, ask=["y"])
    y, levels = posterior["y"], np.array([0.001, 0.3, 0.9])
    m, (z, weights) = np.linspace(-40, 40, 801), special.roots_hermitenorm(40)
    conditional_cdf = (
        special.expit((y.quantile(levels)[:, None, None] - m[:, None]) / np.exp(0.3 * z)) @ weights / weights.sum()
    )
    assert y.distribution.component_count > 10_000
    assert conditional_cdf @ stats.logistic.pdf(m) * 0.1 == pytest.approx(levels, abs=2e-7)


@pytest.mark.parametrize(("bound", "end"), [("above", "lb"), ("below", "ub")])
def test_student_t_with_one_bound(bound, end):
    y, reference = solve_spec({"y": "StudentT(nu=5, mu=1, sigma=2)"}, observe={"y": {bound: 3}})["y"], stats.t(5, 1, 2)
    mean, square = (reference.expect(lambda x, k=k: x**k, conditional=True, **{end: 3}) for k in (1, 2))
    assert (y.mean, y.sd**2) == pytest.approx((mean, square - mean**2), rel=1e-7)


def test_heavy_tailed_count_refused(monkeypatch):
    monkeypatch.setattr("bayesppl.exact.hybrid.engine.decomposition._MAX_EXTENSION_CELLS", 100_000)
    with pytest.raises(bp.NoExactAnswerError, match="too long a tail"):
        solve_spec(
            {"m": "InverseGamma(alpha=3, beta=9)", "y": "Poisson(mu=m)", "many": declare_derived("2 * y > 4")},
            ask=["many"],
        )


def test_group_mixtures_over_two_hyperparameters():
    pumps = {"pump": range(1, 9), "hours": [94, 16, 63, 126, 5, 31, 1, 2], "failures": [5, 1, 5, 14, 3, 19, 1, 4]}
    variables = {
        "a": "LogNormal(mu=0, sigma=1)",
        "b": "LogNormal(mu=0, sigma=1)",
        "rate": {"per": "pump", "dist": "Gamma(alpha=a, beta=b)"},
        "failures": declare_per_row("Poisson(mu=rate * hours)"),
    }
    posterior = solve_spec(variables, pumps, ask=["rate"])
    log_values = np.linspace(-7, 7, 351)
    a, b, hours, failures = (
        np.exp(log_values)[:, None, None],
        np.exp(log_values)[:, None],
        pumps["hours"],
        pumps["failures"],
    )
    weights = stats.nbinom.pmf(failures, a, b / (b + hours)).prod(axis=-1) * np.exp(
        -(log_values**2 + log_values[:, None] ** 2) / 2
    )
    for index in (0, 5, 6):
        rate = posterior["rate"][index + 1]
        conditional_cdf = stats.gamma.cdf(rate.quantile(LEVELS), a + failures[index], scale=1 / (b + hours[index]))
        assert np.tensordot(weights, conditional_cdf, 2) / weights.sum() == pytest.approx(LEVELS, abs=2e-7)


@pytest.mark.parametrize(
    ("test", "lower_region_bound", "is_above"),
    [
        ("y > 2", 2, True),
        ("y >= 2", 1, True),
        ("2 <= y", 1, True),
        ("y < 2", 1, False),
        ("y <= 2", 2, False),
        ("2.5 > y", 2, False),
        ("y >= 2.5", 2, True),
    ],
)
def test_count_compared_with_constant(test, lower_region_bound, is_above):
    variables = {"m": "InverseGamma(alpha=3, beta=9)", "y": "Poisson(mu=m)", "holds": declare_derived(test)}
    cdf_value = stats.invgamma(3, scale=9).expect(lambda m: stats.poisson.cdf(lower_region_bound, m))
    assert solve_spec(variables, ask=["holds"])["holds"]["yes"] == pytest.approx(
        1 - cdf_value if is_above else cdf_value, abs=1e-8
    )


@pytest.mark.parametrize(
    ("dist", "bound", "reference"),
    [("Normal(mu=0, sigma=1)", 10, stats.norm()), ("Beta(alpha=2, beta=60)", 0.5, stats.beta(2, 60))],
)
def test_rare_exceedance_relative_accuracy(dist, bound, reference):
    posterior = solve_spec({"x": dist, "over": declare_derived(f"x > {bound}")}, ask=["over"])
    assert posterior["over"]["yes"] == pytest.approx(reference.sf(bound), rel=1e-3, abs=0)


@pytest.mark.parametrize(
    ("dist", "values"), [("Uniform(lower=0, upper=9)", None), ("DiscreteUniform(lower=0, upper=900000)", range(3, 8))]
)
def test_truncated_uniform_moments(dist, values):
    y = solve_spec({"y": dist}, observe={"y": {"above": 2.5, "below": 7.5}})["y"]
    assert (y.mean, y.sd) == pytest.approx((5, np.std(values) if values else 5 / 12**0.5))
