import subprocess
import sys

import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import bayesppl as bp
from bayesppl.pymc_import import families
from bayesppl.pymc_import.batched_function import BatchedFunction

Y = np.array([0.3, 1.2, 2.0, 2.0, -0.4])
GRID = np.linspace(-12, 12, 48_001)


def compute_grid_mean(log_density):
    return GRID @ special.softmax(log_density)


def build_coin_model():
    with pm.Model(coords={"coin": ["old", "new"]}) as model:
        p = pm.Beta("p", 2, 3, dims="coin")
        pm.Binomial("heads", 10, p, observed=pm.Data("counts", [7, 2]), dims="coin")
    return model


def test_conjugate_model_has_closed_form_by_coordinate_label():
    posterior = bp.solve(build_coin_model())
    assert posterior["p[old]"].mean == pytest.approx(9 / 15)
    assert posterior.method.startswith("closed form")


def test_import_freezes_data():
    model = build_coin_model()
    scenario = bp.from_pymc(model)
    pm.set_data({"counts": [0, 0]}, model)
    assert bp.solve(model)["p[old]"].mean == pytest.approx(2 / 15)
    assert float(bp.sample(scenario, 300, seed=1).posterior["p"].sel(coin="old").mean()) == pytest.approx(0.6, abs=0.03)


def test_edits_drop_the_source_model():
    scenario = bp.from_pymc(build_coin_model())
    assert scenario.asking("p").expecting({"p[old]": {"mean": 0.6}}).source_model is not None
    assert scenario.observe(None).source_model is None
    assert scenario.do({"p": 0.5}).source_model is None


def test_solving_a_scenario_does_not_import_pymc():
    code = "import sys, bayesppl as bp; bp.solve(bp.example('office')); assert 'pymc' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_check_samples_the_original_model():
    with pm.Model() as model:
        mu = pm.Normal("mu", shape=(2, 2))
        pm.NormalMixture("y", [0.5, 0.5], [mu[0, 1], 3], 1, observed=Y)
        pm.Deterministic("doubled", 2 * pm.Bernoulli("z", 0.3) + 1)
    report = bp.check(model, seed=1, tolerance=0.05)
    assert report.verdict == "agree"
    assert "y~component" not in str(report).replace("sum over y~component", "")
    assert set(bp.solve(model)) == {"mu", "z", "doubled"}
    draws = bp.sample(model, 3000, seed=1)
    assert draws.posterior["mu"].shape == (4, 3000, 2, 2)
    assert bp.compare(model, draws, tolerance=0.1).verdict == "agree"
    draws.posterior["mu"] = draws.posterior["mu"] + 0.3
    assert bp.compare(model, draws).verdict == "disagree"


def test_compare_reads_draws_of_pm_sample():
    with pm.Model() as model:
        z = pm.Categorical("z", [0.2, 0.3, 0.5])
        pm.Deterministic("is_last", pt.eq(z, 2))
        pm.Deterministic("shifted", z + 1)
        pm.Normal("y", z, 1, observed=0.5)
        with pytensor.config.change_flags(mode="FAST_COMPILE"):
            draws = pm.sample(
                1000, tune=10, chains=2, cores=1, random_seed=1, quiet=True, compute_convergence_checks=False
            )
    assert bp.testing.assert_agrees(model, draws, tolerance=0.2).verdict == "agree"


def test_wrong_translation_is_replaced_by_the_graph(monkeypatch):
    monkeypatch.setitem(families.CONVERTERS, "LaplaceRV", families.CONVERTERS["LogisticRV"])
    with pm.Model() as model:
        pm.Laplace("y", pm.Normal("mu"), 1, observed=Y)
    expected = compute_grid_mean(stats.norm.logpdf(GRID) - abs(Y[:, None] - GRID).sum(axis=0))
    assert bp.solve(model)["mu"].mean == pytest.approx(expected, abs=1e-4)


def test_invalid_parameters_of_a_barren_variable_cut_the_prior(caplog):
    with pm.Model() as model:
        pm.Normal("x", 0, pm.Normal("scale", 1, 1, shape=2), shape=(3, 2))
    assert bp.solve(bp.from_pymc(model).asking("scale"))["scale[1]"].mean == pytest.approx(
        stats.truncnorm.mean(-1, np.inf, 1)
    )
    assert "the parameters of x are invalid" in caplog.text


def test_censored_observations_are_intervals():
    with pm.Model() as model:
        pm.Censored("y", pm.Normal.dist(pm.Normal("mu"), 1), lower=None, upper=2, observed=Y)
    log_likelihood = stats.norm.logpdf(Y[Y < 2, None], GRID).sum(axis=0) + 2 * stats.norm.logsf(2, GRID)
    posterior = bp.solve(model)
    assert list(posterior) == ["mu"]
    assert posterior["mu"].mean == pytest.approx(compute_grid_mean(stats.norm.logpdf(GRID) + log_likelihood))


def test_transforms_restrict_the_support():
    transforms = pm.distributions.transforms
    with pm.Model() as model:
        pm.Normal("pair", shape=2, transform=transforms.ordered, initval=[-1, 1])
        pm.Normal("bounded", transform=transforms.Interval(1, 3))
    posterior = bp.solve(model)
    assert posterior["pair[1]"].mean == pytest.approx(1 / np.sqrt(np.pi), abs=1e-4)
    assert posterior["bounded"].mean == pytest.approx(stats.truncnorm.mean(1, 3))


@pytest.mark.parametrize("slope", [1.0, 0.6])
def test_latent_time_series_is_linear_gaussian(slope):
    with pm.Model() as model:
        options = {"init_dist": pm.Normal.dist(0, 1), "shape": 5}
        x = pm.GaussianRandomWalk("x", **options) if slope == 1 else pm.AR("x", [slope], **options)
        pm.Normal("y", x, 1, observed=Y)
    differences = np.eye(5) - slope * np.eye(5, k=-1)
    posterior = bp.solve(model)
    assert posterior["x[3]"].mean == pytest.approx(np.linalg.solve(differences.T @ differences + np.eye(5), Y)[3])
    assert posterior.method.startswith("closed form")


def test_zero_sum_normal_is_linear_gaussian():
    with pm.Model() as model:
        pm.Normal("y", pm.ZeroSumNormal("x", shape=5), 1, observed=Y)
    assert bp.solve(model)["x[4]"].mean == pytest.approx((Y[4] - Y.mean()) / 2)


def test_large_table_lookup_stays_discrete():
    table = np.random.default_rng(0).dirichlet(np.ones(3), (8, 8, 8))
    with pm.Model() as model:
        parents = tuple(pm.Categorical(name, np.ones(8) / 8) for name in "abc")
        pm.Categorical("d", pt.as_tensor(table)[parents], observed=2)
    assert bp.from_pymc(model).is_discrete
    assert bp.solve(model)["b"]["5"] == pytest.approx(table[:, 5, :, 2].sum() / table[..., 2].sum())


def build_custom_model():
    with pm.Model() as model:
        x = pm.CustomDist("x", logp=lambda value: -(value**4))
        pm.Potential("tilt", pt.gammaln(1 + x**2) + x)
        pm.Deterministic("hyperbolic", pt.sinh(x))
    return model


def test_untranslatable_parts_become_factors():
    log_density = special.gammaln(1 + GRID**2) + GRID - GRID**4
    posterior = bp.solve(cloudpickle.loads(cloudpickle.dumps(bp.from_pymc(build_custom_model()))))
    assert list(posterior) == ["x", "hyperbolic"]
    assert posterior["x"].mean == pytest.approx(compute_grid_mean(log_density))
    assert posterior["hyperbolic"].mean == pytest.approx(np.sinh(GRID) @ special.softmax(log_density), abs=1e-4)
    assert posterior.log_evidence == pytest.approx(special.logsumexp(log_density) + np.log(GRID[1] - GRID[0]))


def test_scenario_with_a_factor_cannot_be_saved(tmp_path):
    with pytest.raises(bp.BayespplError, match="cannot be saved: no spec can express x, "):
        bp.save(bp.from_pymc(build_custom_model()), tmp_path / "model.yaml")


def test_factor_does_not_truncate_a_count_early():
    with pm.Model() as model:
        pm.Potential("spike", 2000 / pt.cosh(pm.Poisson("n", 2) - 300))
    with pytest.raises(bp.NoExactAnswerError):
        bp.solve(model)


def test_refusal_names_the_variable_and_the_operation():
    with pm.Model() as model:
        pm.Potential("total", pt.gammaln(2 + pm.HalfNormal("x", shape=100)).sum() / -10)
    with pytest.raises(bp.NoExactAnswerError, match=r"total uses GammaLn.*100 values of x"):
        bp.solve(model)
    assert bp.sample(model, 10, seed=1).posterior["x"].shape == (4, 10, 100)


def test_batched_scan_and_cholesky_match_numpy():
    x = pt.tensor(shape=(2,))
    path, squares = pytensor.scan(
        lambda u, older, old, weight: (weight * old - older + u, old**2),
        sequences=[pt.as_tensor(Y)],
        outputs_info=[{"initial": x, "taps": [-2, -1]}, None],
        non_sequences=[x[0]],
        return_updates=False,
    )
    logp = pm.logp(pm.MvNormal.dist(x, pt.eye(2) * x[0] + 0.5), Y[:2])
    points = np.array([[0.5, 1], [2, -1], [-3, 0]])
    actual = BatchedFunction([x], pt.stack([path[-1], squares.sum(), logp]))(points)
    for point, row in zip(points, actual, strict=True):
        values, covariance = list(point), np.eye(2) * point[0] + 0.5
        for u in Y:
            values.append(point[0] * values[-1] - values[-2] + u)
        expected_logp = stats.multivariate_normal.logpdf(Y[:2], point, covariance) if point[0] > 0 else -np.inf
        assert row == pytest.approx([values[-1], np.square(values[1:-1]).sum(), expected_logp])
