"""The NUTS sampler on posteriors that are known in closed form and that are difficult for standard samplers."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import special, stats

import bayesppl as bp
from bayesppl.mcmc.chains import start_chains
from bayesppl.mcmc.libraries import import_arviz, pm, pt, suppress_library_warnings
from bayesppl.mcmc.model.builder import build_model
from bayesppl.mcmc.nuts import grid, refinement
from tests.mcmc.specs import SPECS, parse_scenario

CONTINUOUS_EXAMPLES = [
    "coin_beta",
    "ab_test",
    "sensor_fault",
    "linear_regression",
    "logistic_regression",
    "change_point",
]


def sample_spec(text, draw_count=10_000, **options):
    return start_chains(parse_scenario(text), seed=1, **options).draw_samples(draw_count)


def compute_frequencies(states, state_count):
    return np.bincount(states.ravel(), minlength=state_count) / states.size


@pytest.mark.parametrize("name", [*CONTINUOUS_EXAMPLES, "umbrella", "eight_schools"])
def test_check_agrees_on_continuous_examples(name):
    assert bp.check(bp.example(name), seed=1).verdict == "agree"


def test_noncentering_samples_eight_schools_funnel():
    chains = start_chains(bp.example("eight_schools"), seed=1)
    draws = chains.draw_samples(25_000)
    assert "theta non-centred" in chains.description
    assert (draws["tau"] < 1).mean() == pytest.approx(0.19990, abs=0.007)
    assert draws["mu"].mean() == pytest.approx(4.39682, abs=0.06)
    assert chains.divergence_count < 100


def test_strongly_informed_groups_stay_centered():
    rows = [{"school": name, "y": y, "se": 0.01} for name, y in zip("ABCDEFGH", range(-8, 8, 2), strict=True)]
    chains = start_chains(bp.example("eight_schools").with_data(rows), seed=1)
    assert "non-centred" not in chains.description
    assert chains.draw_samples(1000)["theta"][..., 0].std() == pytest.approx(0.01, rel=0.1)


def test_separated_modes_with_different_scales():
    draws = sample_spec("""
variables:
  z: {p: {a: 0.5, b: 0.49, c: 0.01}}
  x: {dist: "Normal(mu=10, sigma=50)"}
  y:
    given: z
    dist: {a: "Normal(mu=x - 60, sigma=0.01)", b: "Normal(mu=x + 60, sigma=0.5)", c: "Normal(mu=x - 10, sigma=0.1)"}
observe: {y: 0}
""")
    weights = np.array([0.5, 0.49, 0.01]) * stats.norm.pdf([60, -60, 10], 10, 50)
    for chain in draws["z"]:
        assert compute_frequencies(chain, 3) == pytest.approx(weights / weights.sum(), abs=0.04)
    assert compute_frequencies(draws["z"], 3) == pytest.approx(weights / weights.sum(), abs=0.02)
    assert draws["x"][draws["z"] == 0].std() == pytest.approx(0.01, rel=0.05)


def test_mode_search_covers_low_prior_state():
    draws = sample_spec("""
variables:
  z: {p: {usual: 0.999999, rare: 0.000001}}
  x: {given: z, dist: {usual: "Gamma(alpha=100, beta=100)", rare: "Gamma(alpha=10000, beta=100)"}}
  y: {dist: "Normal(mu=x, sigma=20)"}
observe: {y: 110}
""")
    weights = np.array([0.999999, 1e-6]) * stats.norm.pdf(110, [1, 100], np.hypot(20, [0.1, 1]))
    assert compute_frequencies(draws["z"], 2) == pytest.approx(weights / weights.sum(), abs=0.02)


def test_mode_weights_without_discrete_variable():
    draws = sample_spec("""
variables: {x: {dist: "Normal(mu=1, sigma=5)"}, y: {dist: "Normal(mu=x**2, sigma=0.1)"}}
observe: {y: 25}
""")
    assert (draws["x"] > 0).mean() == pytest.approx(special.expit(0.4), abs=0.02)


def test_mode_weights_beyond_grid_dimensions():
    draws = sample_spec("""
data: [{y: 25}, {y: 4}, {y: 16}, {y: 9}]
variables: {x: {per: row, dist: "Normal(mu=1, sigma=5)"}, y: {per: row, dist: "Normal(mu=x**2, sigma=0.1)"}}
""")
    expected = special.expit(2 * np.array([5, 2, 4, 3]) / 25)
    assert (draws["x"] > 0).mean(axis=(0, 1)) == pytest.approx(expected, abs=0.025)


def compute_relative_ess(values):
    with suppress_library_warnings():
        return float(import_arviz().ess(values.astype(float))) / values.size


def test_refinement_splits_overlapping_modes():
    draws = sample_spec("""
variables:
  sensor: {p: {sound: 0.95, faulty: 0.05}}
  t: {dist: "Normal(mu=20, sigma=2)"}
  reading: {given: sensor, dist: {sound: "Normal(mu=t, sigma=0.3)", faulty: "Normal(mu=t, sigma=5)"}}
observe: {reading: 25}
""")
    weights = np.array([0.95, 0.05]) * stats.norm(20, np.hypot(2, [0.3, 5])).pdf(25)
    assert compute_frequencies(draws["sensor"], 2) == pytest.approx(weights / weights.sum(), abs=0.01)
    assert compute_relative_ess(draws["t"]) > 0.2


def test_nuts_samples_narrow_constrained_support():
    draws = sample_spec("""
variables: {a: {dist: "Normal()"}, b: {dist: "Normal()"}, total: {is: a + b}}
observe: {total: {above: 2.9, below: 3.1}}
""")
    difference = draws["a"] - draws["b"]
    assert stats.kstest(difference.ravel(), stats.norm(0, 2**0.5).cdf).statistic < 0.025
    assert compute_relative_ess(difference) > 0.08


def test_slowly_mixing_chain_is_thinned(monkeypatch):
    monkeypatch.setattr(refinement, "MAX_ROUNDS", 0)
    monkeypatch.setattr(grid, "MAX_GRID_DIMENSIONS", 0)
    text = """
variables:
  x: {dist: "Normal(mu=0, sigma=20)"}
  a: {dist: "Cauchy(alpha=x, beta=1)"}
  b: {dist: "Cauchy(alpha=x, beta=1)"}
observe: {a: -4, b: 4}
"""
    chains = start_chains(parse_scenario(text), seed=1)
    x = chains.draw_samples(10_000)["x"]
    assert "one draw kept in" in chains.description
    assert (x > 0).mean() == pytest.approx(0.5, abs=0.02)
    assert compute_relative_ess(x) > 0.12


def test_concentrated_posterior_in_prior_tail():
    draws = sample_spec("""
variables: {x: {dist: "Beta(alpha=1, beta=1000)"}, y: {states: [h, t], p: {h: x}}}
observe: {y: {repeated: {h: 900000000, t: 100000000}}}
""")
    assert stats.kstest(draws["x"].ravel(), stats.beta(900_000_001, 100_001_000).cdf).statistic < 0.02


def test_metropolis_samples_unbounded_count():
    draws = sample_spec("""
variables: {n: {dist: "Poisson(mu=500)"}, k: {dist: "Binomial(n=n, p=0.4)"}}
observe: {k: 230}
""")
    assert (draws["n"].mean(), draws["n"].var()) == pytest.approx((530, 300), rel=0.06)
    assert draws["n"].mean() == pytest.approx(530, abs=0.6)


def test_censored_rows_respect_bounds_and_update_rate():
    rows = [{"t": 1.5}, {"t": ">2"}, {"t": ">4"}, {"t": ""}]
    draws = start_chains(parse_scenario(SPECS["censored"]).observe(None).with_data(rows), seed=1).draw_samples(10_000)
    assert (draws["t"][..., :3].min(axis=(0, 1)) >= [1.5, 2, 4]).all()
    assert stats.kstest(draws["rate"].ravel(), stats.gamma(3, scale=1 / 8.5).cdf).statistic < 0.02


def test_support_boundary_is_not_divergence():
    chains = start_chains(
        parse_scenario("""
variables: {a: {dist: "Normal(mu=0, sigma=1)"}, b: {dist: "Normal(mu=0, sigma=1)"}, wins: {is: b > a + 1}}
observe: {wins: yes}
"""),
        seed=1,
    )
    draws, expected = chains.draw_samples(20_000), stats.truncnorm(0.5**0.5, np.inf, scale=2**0.5)
    assert stats.kstest((draws["b"] - draws["a"]).ravel(), expected.cdf).statistic < 0.03
    assert chains.divergence_count == 0


@pytest.mark.parametrize(
    ("sequence", "covariance"),
    [
        ('{first: 0, dist: "Normal(mu=previous(x), sigma=1)"}', np.minimum.outer([0, 1, 2], [0, 1, 2])),
        ('{first: "Normal(mu=0, sigma=4)", is: previous(x) / 2}', np.outer([4, 2, 1], [4, 2, 1])),
    ],
)
def test_sequence_with_different_initial_cpd_type(sequence, covariance):
    draws = sample_spec(f"""
data: [{{y: 3}}, {{y: 1}}, {{y: 2}}]
variables:
  x: {sequence.replace("{", "{per: row, ")}
  y: {{per: row, dist: "Normal(mu=x, sigma=1)"}}
""")
    expected = covariance @ np.linalg.solve(covariance + np.eye(3), [3, 1, 2])
    assert draws["x"].mean(axis=(0, 1)) == pytest.approx(expected, abs=0.03)


def test_gamma_funnel_reports_divergences():
    draws = bp.sample(
        parse_scenario("""
variables:
  v: {dist: "Normal(mu=0, sigma=4)"}
  x: {dist: "Gamma(mu=1, sigma=logistic(v))"}
  y: {dist: "Normal(mu=x, sigma=5)"}
observe: {y: 1}
"""),
        draws=3_000,
        seed=1,
    )
    assert draws.posterior.attrs["divergences"] == int(draws.sample_stats["diverging"].sum()) > 0


def test_impossible_evidence_raises_error():
    with pytest.raises(bp.BayespplError, match="no values under which the evidence is possible"):
        sample_spec("""
variables: {top: {dist: "Uniform(lower=0, upper=1)"}, y: {dist: "Uniform(lower=0, upper=top)"}}
observe: {y: 2}
""")


def test_draws_are_independent_of_executor():
    threaded_draws = sample_spec(SPECS["mixture"], 200)
    with ThreadPoolExecutor(1) as executor:
        executor_draws = sample_spec(SPECS["mixture"], 200, executor=executor)
    assert all(np.array_equal(threaded_draws[name], executor_draws[name]) for name in threaded_draws)
    assert not np.array_equal(threaded_draws["m"][0], threaded_draws["m"][1])


def test_successive_calls_continue_chains():
    chains = start_chains(parse_scenario(SPECS["hidden chain"]), seed=1)
    chunks = [chains.draw_samples(draws)["rate"] for draws in (30, 70)]
    assert np.array_equal(np.concatenate(chunks, axis=1), sample_spec(SPECS["hidden chain"], 100)["rate"])


@pytest.mark.parametrize("censored", [1, 2])
def test_censored_rows_with_state_dependent_family(censored):
    draws = sample_spec(f"""
data: {[{"y": 1}, *[{"y": ">2"}] * censored]}
variables:
  z: {{p: {{a: 0.5, b: 0.5}}}}
  y: {{per: row, given: z, dist: {{a: "Exponential(lam=0.5)", b: "Gamma(alpha=2, beta=1)"}}}}
""")
    weights = np.array(
        [
            distribution.pdf(1) * distribution.sf(2) ** censored
            for distribution in (stats.expon(scale=2), stats.gamma(2))
        ]
    )
    assert compute_frequencies(draws["z"], 2) == pytest.approx(weights / weights.sum(), abs=0.02)


@pytest.mark.parametrize(("cells", "signs"), [([">0", ""], [1, 0]), (["", "<0"], [0, -1]), (["<0", ">0"], [-1, 1])])
def test_censored_rows_with_different_bound_types(cells, signs):
    draws = sample_spec(f"""
data: {[{"x": 0, "y": cell} for cell in cells]}
variables:
  y: {{per: row, dist: "Normal(mu=x, sigma=2000)"}}
""")
    assert draws["y"].mean(axis=(0, 1)) / 2000 == pytest.approx(stats.halfnorm.mean() * np.array(signs), abs=0.04)


@pytest.mark.parametrize(
    ("evidence", "weights"),
    [
        ("y: {above: 0.9}", stats.beta.sf(0.9, 2, [0.02, 1])),
        ("y: {above: 0.3, below: 0.9}", np.diff(stats.beta.cdf([[0.3], [0.9]], 2, [0.02, 1]), axis=0)[0]),
        ("hit: 1", 2 / np.array([2.02, 3])),
    ],
)
def test_beta_mass_within_rounding_error_of_one(evidence, weights):
    draws = sample_spec(f"""
variables:
  z: {{p: {{a: 0.5, b: 0.5}}}}
  y: {{given: z, dist: {{a: "Beta(alpha=2, beta=0.02)", b: "Beta(alpha=2, beta=1)"}}}}
  hit: {{dist: "Bernoulli(p=y)"}}
observe: {{{evidence}}}
""")
    assert compute_frequencies(draws["z"], 2) == pytest.approx(weights / weights.sum(), abs=0.03)


def test_unknown_op_falls_back_to_pymc_steps(monkeypatch):
    scenario = parse_scenario('variables: {x: {dist: "Normal(mu=0, sigma=1)"}}')
    compiled_model = build_model(scenario)
    with compiled_model.model as model:
        # The tape has no Bessel function. Exponential tilting shifts the mean to 1.
        pm.Potential("tilt", model["x"] + 0 * pt.j0(model["x"]))
    monkeypatch.setattr("bayesppl.mcmc.chains.build_model", lambda *arguments, **options: compiled_model)
    chains = start_chains(scenario, chains=1, seed=1)
    assert chains.description == "PyMC's NUTS"
    assert chains.draw_samples(2_000)["x"].mean() == pytest.approx(1, abs=0.1)
