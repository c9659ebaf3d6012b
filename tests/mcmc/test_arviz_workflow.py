"""The groups of `bp.sample`, and the ArviZ and PyMC functions that read them."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray
from scipy import special, stats

import bayesppl as bp
from bayesppl.mcmc.libraries import import_arviz, pm, pytensor, suppress_library_warnings
from tests.mcmc.specs import SPECS, parse_scenario
from tests.optional import requires_h5py

az = import_arviz()
PYMC_OPTIONS = {"progressbar": False, "compile_kwargs": {"mode": pytensor.compile.mode.Mode("py", None)}}
CENSORED = """
data: [{x: 0, y: 1.2}, {x: 1, y: ">2"}, {x: 2}, {x: 3, y: 4.1}, {x: 1, y: "<0.5"}, {x: 2, y: 2.6}, {x: 0, y: 0.1}]
variables:
  b: {dist: "Normal(mu=0, sigma=2)"}
  s: {dist: "HalfNormal(sigma=2)"}
  y: {per: row, dist: "Normal(mu=b * x, sigma=s)"}
"""
EXAMPLES_WITH_DATA = ["change_point", "eight_schools", "linear_regression", "logistic_regression", "umbrella"]


def sample_with_groups(scenario, draw_count=100):
    return bp.sample(scenario, draw_count, chains=2, seed=1, log_likelihood=True, posterior_predictive=True)


@pytest.mark.parametrize("name", [*EXAMPLES_WITH_DATA, "censored"])
def test_arviz_and_pymc_functions_accept_draws(name):
    scenario = parse_scenario(CENSORED) if name == "censored" else bp.example(name)
    draws, model = sample_with_groups(scenario), bp.to_pymc(scenario)
    (variable,) = draws.observed_data.data_vars
    with suppress_library_warnings():
        assert np.isfinite(az.loo(draws).elpd)
        assert len(az.compare({"first": draws, "second": draws.copy()})) == 2
        az.plot_ppc_dist(draws, num_samples=3, backend="matplotlib")
        if name != "umbrella":  # Gibbs sampling has no energy.
            az.plot_energy(draws, backend="matplotlib")
        plt.close("all")
        expected = pm.compute_log_likelihood(draws, model=model, extend_inferencedata=False, **PYMC_OPTIONS)
        replicates = pm.sample_posterior_predictive(draws, model, random_seed=1, **PYMC_OPTIONS).posterior_predictive
    pymc_name = variable if variable in expected else f"{variable}~observed"
    (dimension,) = draws.observed_data[variable].dims
    actual = draws.log_likelihood[variable].sel({dimension: draws.observed_data[dimension]})
    assert actual.values == pytest.approx(expected[pymc_name].values)
    assert (
        stats.ks_2samp(replicates[pymc_name].values.ravel(), draws.posterior_predictive[variable].values.ravel())[0]
        < 0.1
    )


def test_log_likelihood_of_censored_and_empty_rows():
    draws = sample_with_groups(parse_scenario(CENSORED))
    log_likelihood, b, s = draws.log_likelihood["y"], draws.posterior["b"].values, draws.posterior["s"].values
    assert list(log_likelihood["row"]) == [0, 1, 3, 4, 5, 6]
    assert log_likelihood.sel(row=1).values == pytest.approx(stats.norm.logsf(2, b, s))
    assert log_likelihood.sel(row=4).values == pytest.approx(stats.norm.logcdf(0.5, b, s))
    assert list(draws.observed_data["y"]) == [1.2, 4.1, 2.6, 0.1]
    assert list(draws.constant_data["x"]) == [0, 1, 2, 3, 1, 2, 0]


def test_log_likelihood_of_censored_truncated_counts():
    scenario = parse_scenario("""
data: [{y: ">300"}, {y: 2}, {y: ">1 <=3"}]
variables: {rate: {dist: "Uniform(lower=1, upper=3)"}, y: {per: row, dist: "Truncated(Poisson(mu=rate), lower=1)"}}
""")
    draws = sample_with_groups(scenario)
    rate = draws.posterior["rate"].values[..., None]
    log_masses = stats.poisson.logpmf(np.arange(400), rate) - np.log(-np.expm1(-rate))
    expected = [special.logsumexp(log_masses[..., counts], axis=-1) for counts in (range(301, 400), [2], [2, 3])]
    assert draws.log_likelihood["y"].values == pytest.approx(np.stack(expected, axis=-1))


def test_loo_matches_exact_leave_one_out():
    counts = np.array([3, 5, 2, 4, 7, 3, 4, 6, 1, 4])
    scenario = parse_scenario(f"""
data: {[*({"y": int(count)} for count in counts), {"y": ""}]}
variables: {{rate: {{dist: "Gamma(alpha=2, beta=0.5)"}}, y: {{per: row, dist: "Poisson(mu=rate)"}}}}
""")
    expected = stats.nbinom.logpmf(counts, 2 + counts.sum() - counts, 9.5 / 10.5)
    with suppress_library_warnings():
        assert az.loo(sample_with_groups(scenario, 4000), pointwise=True).elpd_i.values == pytest.approx(
            expected, abs=0.03
        )


def test_mixture_assignments_are_summed_out():
    draws = sample_with_groups(parse_scenario(SPECS["mixture"]))
    m, s, weights = (draws.posterior[name].values for name in ("m", "s", "z.p"))
    densities = [weights * np.stack([stats.norm.pdf(y, -1, s), stats.norm.pdf(y, m, s)], -1) for y in (-1.2, 2.5, 0.3)]
    expected = np.stack([densities[0].sum(axis=-1), densities[1].sum(axis=-1), densities[2][..., 1]], axis=-1)
    assert draws.log_likelihood["y"].values == pytest.approx(np.log(expected))


def test_unbounded_counts_are_summed_out():
    scenario = parse_scenario("""
data: [{y: 2}, {y: ">=4"}, {y: 0}]
variables:
  rate: {dist: "Gamma(alpha=8, beta=2)"}
  n: {per: row, dist: "Poisson(mu=rate)"}
  y: {per: row, dist: "Binomial(n=n, p=0.5)"}
""")
    draws = sample_with_groups(scenario)
    thinned = stats.poisson(draws.posterior["rate"].values / 2)
    expected = np.stack([thinned.logpmf(2), thinned.logsf(3), thinned.logpmf(0)], axis=-1)
    assert draws.log_likelihood["y"].values == pytest.approx(expected, abs=1e-6)


def test_repeats_are_single_observations():
    scenario = parse_scenario("""
variables: {m: {dist: "Normal()"}, flip: {states: [h, t], p: {h: logistic(m)}}}
observe: {flip: {repeated: {h: 2, t: 1}}}
""")
    draws = sample_with_groups(scenario)
    expected = special.log_expit(draws.posterior["m"].values[..., None] * [1, 1, -1])
    assert draws.log_likelihood["flip"].values == pytest.approx(expected)
    assert draws.posterior_predictive["flip"].shape == (2, 100, 3)


def test_derived_observation_of_continuous_variable_raises():
    scenario = parse_scenario("""
data: [{wins: yes}, {wins: no}]
variables: {m: {dist: "Normal()"}, u: {per: row, dist: "Normal(mu=m)"}, wins: {per: row, is: u > 0}}
""")
    with pytest.raises(bp.BayespplError, match="wins: has no pointwise likelihood"):
        sample_with_groups(scenario)


def test_set_data_predicts_at_new_covariates():
    scenario = parse_scenario(CENSORED).with_data([{"x": 1, "y": 2}, {"x": 2, "y": 4.1}, {"x": 3, "y": 5.9}])
    draws, model = bp.sample(scenario, 100, seed=1), bp.to_pymc(scenario)
    with model, suppress_library_warnings():
        pm.set_data({"x": [100.0, -100.0]}, coords={"row": [0, 1]})
        predictions = pm.sample_posterior_predictive(draws, predictions=True, random_seed=1, **PYMC_OPTIONS).predictions
    expected = float(draws.posterior["b"].mean()) * np.array([100, -100])
    assert predictions["y"].mean(["chain", "draw"]).values == pytest.approx(expected, abs=1)


def test_energy_is_potential_plus_kinetic():
    statistics = bp.sample(bp.example("linear_regression"), 1000, seed=1).sample_stats
    # Each of the three momenta contributes half a chi-squared variable.
    assert float((statistics["energy"] + statistics["lp"]).mean()) == pytest.approx(1.5, abs=0.1)
    assert (statistics["n_steps"] < 2 ** statistics["tree_depth"]).all()


@requires_h5py
def test_saved_draws_keep_groups(tmp_path):
    scenario = parse_scenario(CENSORED)
    draws = sample_with_groups(scenario)
    for extension in ("nc", "csv"):
        bp.save_draws(draws, tmp_path / f"draws.{extension}")
        assert bp.compare(scenario, tmp_path / f"draws.{extension}").verdict != "disagree"
    with xarray.open_datatree(tmp_path / "draws.nc") as saved:
        xarray.testing.assert_equal(saved, draws)
    column = pd.read_csv(tmp_path / "draws.csv")["log_likelihood~y[3]"]
    assert column.values == pytest.approx(draws.log_likelihood["y"].sel(row=3).values.ravel())
