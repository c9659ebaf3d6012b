"""The conjugate and linear Gaussian rules, alone and combined with other rules."""

import pickle
from fractions import Fraction
from itertools import product

import numpy as np
import pytest
from scipy import special, stats

import bayesppl as bp
from tests.exact.hybrid.specs import build_scenario, declare_derived, declare_per_row, solve_spec

GAMMA = "Gamma(alpha=3, beta=2)"


@pytest.mark.parametrize(
    ("prior", "likelihood", "values"),
    [
        ("Beta(mu=0.3, nu=9)", "Binomial(n=5, p=1 - v)", [1, 4]),
        ("Uniform()", "Geometric(p=v)", [1, 4, 2, 1]),
        ("Beta(alpha=5, beta=3)", "NegativeBinomial(p=v, n=3)", [0, 4]),
        (GAMMA, "Poisson(mu=2.5 * v)", [0, 4, 4]),
        ("Exponential(lam=2)", "Exponential(scale=3 / v)", [0.5, 4, 1]),
        (GAMMA, "Gamma(alpha=2.5, beta=v)", [0.5, 4]),
        (GAMMA, "InverseGamma(alpha=2.5, beta=v / 2)", [0.5, 4]),
        (GAMMA, "Normal(mu=1, tau=v)", [0.5, 4]),
        (GAMMA, "HalfNormal(sigma=v ** -0.5)", [0.5, 4]),
        (GAMMA, "LogNormal(mu=1, sigma=1 / sqrt(v))", [0.5, 4]),
        ("InverseGamma(alpha=3, beta=2)", "Normal(mu=1, sigma=2 * sqrt(v))", [0.5, 4]),
        ("InverseGamma(alpha=3, beta=2)", "Laplace(mu=1, b=v)", [0.5, 4]),
        ("Normal(mu=1, tau=4)", "LogNormal(mu=(1 - v) / 2, sigma=0.5)", [0.5, 4, 4]),
    ],
)
def test_closed_form_matches_quadrature(prior, likelihood, values):
    observe = {"y": {"repeated": values}}
    closed_form = solve_spec({"v": prior, "y": likelihood}, observe=observe, ask=["v"])
    nonconjugate_variables = {
        "v": prior,
        "w": declare_derived("where(v > 0, v, v)"),
        "y": likelihood.replace(" v", " w").replace("=v", "=w").replace("(v", "(w"),
    }
    integrated = solve_spec(nonconjugate_variables, observe=observe, ask=["v"])
    assert closed_form.method.startswith("closed form") and integrated.method == "quadrature over v"
    assert closed_form.log_evidence == pytest.approx(integrated.log_evidence, abs=1e-9)
    for name in ("v", "y"):
        quantiles = closed_form[name].quantile([0.01, 0.5, 0.99])
        assert closed_form[name].cdf(quantiles) == pytest.approx(integrated[name].cdf(quantiles), abs=1e-8)


def test_gamma_poisson_groups_with_exposure_and_prediction():
    variables = {"rate": {"per": "g", "dist": GAMMA}, "y": declare_per_row("Poisson(mu=rate * time)")}
    posterior = solve_spec(variables, {"g": list("abab"), "time": [1, 2, 3.5, 4], "y": [1, 5, 6, None]})
    assert [marginal.mean for marginal in posterior["rate"].values()] == pytest.approx([10 / 6.5, 8 / 4])
    assert posterior["y[3]"].cdf(np.arange(20)) == pytest.approx(stats.nbinom(8, 0.5).cdf(np.arange(20)))
    assert posterior["y[3]"].quantile(0.9) == stats.nbinom(8, 0.5).ppf(0.9)
    assert posterior.error == 0


def test_censored_lifetimes():
    posterior = solve_spec(
        {"rate": GAMMA, "life": declare_per_row("Exponential(lam=rate)")}, {"life": ["1", "2", ">3"]}
    )
    assert posterior["rate"].cdf(0.7) == pytest.approx(stats.gamma(5, scale=1 / 8).cdf(0.7))
    predictive = stats.lomax(5, loc=3, scale=8)
    assert (posterior["life[2]"].mean, posterior["life[2]"].cdf(4)) == pytest.approx(
        (predictive.mean(), predictive.cdf(4))
    )


def test_count_with_interval_and_set_evidence():
    counts, variables = stats.nbinom(3, 2 / 3), {"rate": GAMMA, "k": "Poisson(mu=rate)"}
    posterior = solve_spec(variables, observe={"k": {"at_least": 3}})
    assert posterior["k"].mean == pytest.approx(counts.expect(lb=3, conditional=True))
    assert posterior.log_evidence == pytest.approx(counts.logsf(2))
    posterior = solve_spec(variables, observe={"k": {"one_of": [1, 4]}})
    assert posterior["k"].cdf(3) == pytest.approx(counts.pmf(1) / counts.pmf([1, 4]).sum())


def test_count_in_far_prior_tail():
    posterior = solve_spec({"n": "Poisson(mu=20)", "k": "Binomial(n=n, p=0.3)"}, observe={"k": 200})
    assert (posterior["n"].mean, posterior["n"].sd) == pytest.approx((214, 14**0.5), abs=1e-9)


def test_german_tank_problem():
    variables = {"n": "DiscreteUniform(lower=1, upper=1000)", "serial": "DiscreteUniform(lower=1, upper=n)"}
    posterior, n = solve_spec(variables, observe={"serial": {"repeated": [30, 60, 90]}}), np.arange(90.0, 1001)
    assert posterior["n"].mean == pytest.approx(np.average(n, weights=n**-3))


def test_hierarchical_binomial():
    variables = {
        "m": "Beta(alpha=2, beta=2)",
        "p": declare_per_row("Beta(mu=m, nu=10)"),
        "y": declare_per_row("Binomial(n=20, p=p)"),
    }
    posterior, (nodes, weights) = solve_spec(variables, {"y": [1, 3, 8]}), special.roots_sh_legendre(60)
    weights = (
        weights
        * 6
        * nodes
        * (1 - nodes)
        * stats.betabinom.pmf([[1], [3], [8]], 20, 10 * nodes, 10 - 10 * nodes).prod(0)
    )
    assert posterior["p[2]"].mean == pytest.approx(np.average((10 * nodes + 8) / 30, weights=weights))
    assert posterior.log_evidence == pytest.approx(np.log(weights.sum()))


def condition_gaussian(loadings, observed, values):
    """Means, covariances and log evidence of `loadings @ standard normals`, given the `observed` entries."""
    covariance = loadings @ loadings.T
    observed_covariance = covariance[np.ix_(observed, observed)]
    gain = np.linalg.solve(observed_covariance, covariance[observed]).T
    return (
        gain @ values,
        covariance - gain @ covariance[observed],
        stats.multivariate_normal.logpdf(values, cov=observed_covariance),
    )


def test_state_space_model_with_offset_and_missing_rows():
    y = np.array([1, 2, np.nan, 4, 5.5, np.nan, np.nan])
    variables = {
        "offset": "Normal(sigma=3)",
        "speed": {"per": "row", "first": "Normal()", "dist": "Normal(mu=0.9 * previous(speed), sigma=0.2)"},
        "position": {
            "per": "row",
            "first": "Normal()",
            "dist": "Normal(mu=previous(position) + previous(speed), sigma=0.1)",
        },
        "y": declare_per_row("Normal(mu=position + offset, sigma=0.5)"),
        "ahead": {"per": "row", "is": "position + 2 * speed"},
    }
    posterior, noise = solve_spec(variables, {"y": y}), iter(np.eye(22))
    offset, speed, position = 3 * next(noise), [next(noise)], [next(noise)]
    for _ in y[1:]:
        position.append(position[-1] + speed[-1] + 0.1 * next(noise))
        speed.append(0.9 * speed[-1] + 0.2 * next(noise))
    readings, observed_indices = [item + offset + 0.5 * next(noise) for item in position], np.flatnonzero(~np.isnan(y))
    loadings = np.array([*readings, *position, *(np.array(position) + 2 * np.array(speed))])
    means, covariance, log_evidence = condition_gaussian(loadings, observed_indices, y[observed_indices])
    marginals = [item for name in ("y", "position", "ahead") for item in posterior[name].values()]
    assert [item.mean for item in marginals] == pytest.approx(means)
    assert [item.sd**2 for item in marginals] == pytest.approx(np.diag(covariance), abs=1e-9)
    assert (posterior.log_evidence, posterior.error) == (pytest.approx(log_evidence), 0)


def test_crossed_groups_with_comparison():
    variables = {
        "a": {"per": "g", "dist": "Normal()"},
        "b": {"per": "h", "dist": "Normal(sigma=2)"},
        "y": declare_per_row("Normal(mu=a - b)"),
        "higher": {"per": "row", "is": "a > b"},
    }
    y, noise = np.array([1, 0, -1, 2, 0.5, 3]), np.eye(11)
    posterior = solve_spec(variables, {"g": list("pqr") * 2, "h": list("uv") * 3, "y": y})
    differences = noise[[0, 1, 2] * 2] - 2 * noise[[3, 4] * 3]
    means, covariance, _ = condition_gaussian(np.vstack([differences + noise[5:], differences]), np.arange(6), y)
    assert posterior["higher"].array[:, 0] == pytest.approx(special.ndtr(means[6:] / np.diag(covariance)[6:] ** 0.5))


def test_intervention_removes_parent_edges():
    variables = {"a": "Normal()", "b": "Normal(mu=a)", "c": "Normal(mu=a + b)"}
    assert solve_spec(variables, do={"b": 2}, observe={"c": 1})["a"].mean == pytest.approx(-1 / 2)
    assert solve_spec(variables, observe={"b": 2, "c": 1})["a"].mean == pytest.approx(1 / 3)


def test_soft_evidence_and_noisy_or_in_fractions():
    effect = {"states": ["yes", "no"], "noisy_or": {"causes": {"cause": 0.8}, "leak": 0.1}}
    variables = {"p": "Beta(alpha=1, beta=2)", "cause": {"states": ["yes", "no"], "p": {"yes": "p"}}, "effect": effect}
    posterior = solve_spec(variables, fractions=True, observe={"effect": {"likelihood": {"yes": 1, "no": 0.5}}})
    assert posterior["cause"]["yes"] == Fraction(91, 91 + 2 * 55)
    assert posterior["p"].mean == pytest.approx((91 * 2 / 4 + 110 / 4) / 201)


def test_fractions_refuse_irrational_result():
    for name in ("sensor_fault", "ab_test", "change_point"):
        with pytest.raises(bp.BayespplError, match="ask without fractions"):
            bp.solve(bp.example(name), fractions=True)


TABLES = {
    "person": {"states": ["A", "B"], "dirichlet": 1},
    "sweater": {"states": ["red", "blue", "grey"], "given": "person", "dirichlet": "1/3"},
}


def compute_polya_probability(cases):
    """Return the probability of a sequence of complete `cases` under the Polya urn scheme."""
    probability = Fraction(1)
    for k, case in enumerate(cases):
        parent_count = sum(person == case[0] for person, _ in cases[:k])
        probability *= Fraction(1 + parent_count, 2 + k) * (Fraction(1, 3) + cases[:k].count(case)) / (1 + parent_count)
    return probability


@pytest.mark.parametrize("incomplete_cases", [[], [(None, "red"), (None, "grey"), ("B", None)]])
def test_dirichlet_tables_match_polya_urn(incomplete_cases):
    cases = [("A", "red"), ("B", "blue"), ("A", "red"), *incomplete_cases]

    def compute_marginal_probability(*extra_cases):
        completions = [
            list(product([p] if p else "AB", [s] if s else ["red", "blue", "grey"])) for p, s in (*cases, *extra_cases)
        ]
        return sum(compute_polya_probability(list(completed_cases)) for completed_cases in product(*completions))

    rows = [{"person": person, "sweater": sweater} for person, sweater in cases]
    posterior = solve_spec(TABLES, fractions=True, cases=rows, observe={"sweater": "red"})
    assert posterior["person"]["A"] == compute_marginal_probability(("A", "red")) / compute_marginal_probability(
        (None, "red")
    )
    assert (
        posterior.evidence_probability == compute_marginal_probability((None, "red")) / compute_marginal_probability()
    )
    assert posterior.log_evidence == pytest.approx(np.log(float(posterior.evidence_probability)))
    assert posterior["person.p.A"].mean == pytest.approx(
        float(compute_marginal_probability((None, "red"), ("A", None)) / compute_marginal_probability((None, "red")))
    )


def test_shared_table_under_quadrature():
    reading = {"per": "row", "given": "z", "dist": {"a": "Normal(mu=0)", "b": "Normal(mu=2)"}}
    y, (nodes, weights) = np.linspace(-1, 4, 40)[:, None], special.roots_sh_legendre(30)
    posterior = solve_spec({"z": {"per": "row", "states": ["a", "b"], "dirichlet": 1}, "y": reading}, {"y": y[:, 0]})
    weights = weights * (nodes * stats.norm.pdf(y) + (1 - nodes) * stats.norm.pdf(y, 2)).prod(axis=0)
    cell = posterior["z.p"]["z.p.b"]
    assert cell.mean == pytest.approx(np.average(1 - nodes, weights=weights))
    assert cell.cdf(0.7) == pytest.approx(1 - posterior["z.p.a"].cdf(0.3))


def test_impossible_evidence_error_names_row():
    variables = {"p": "Uniform()", "m": "Normal()", "k": declare_per_row("Binomial(n=n, p=p)")}
    with pytest.raises(bp.ImpossibleEvidenceError) as raised:
        bp.solve(build_scenario(variables, {"n": [5, 5, 2, 5], "k": [1, 2, 3, 4]}, observe={"m": 1}))
    assert raised.value.conflict == ("k[2]",)


def test_posterior_pickle_round_trip():
    posterior = bp.solve(bp.example("eight_schools"))
    assert pickle.loads(pickle.dumps(posterior))["theta"]["C"].cdf(3) == posterior["theta"]["C"].cdf(3)
