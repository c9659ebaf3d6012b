"""`bp.sample` and the `sample` command."""

import itertools
import json

import numpy as np
import pytest

import bayesppl as bp
from bayesppl.mcmc.chains import Chains
from bayesppl.mcmc.nuts.sampler import NutsSampler
from tests.mcmc.specs import SPECS, parse_scenario


def test_prior_ignores_observations_and_applies_interventions():
    draws = bp.sample(bp.example("office"), draws=5000, seed=1, prior=True)
    assert not hasattr(draws, "posterior")
    means = bp.summarize(bp.example("office").asking(["person", "sweater"]), draws)["mean"]
    assert (means["person=Alex"], means["sweater=red"]) == pytest.approx((0.75, 0.45), abs=0.015)
    schools = bp.sample(bp.example("eight_schools").do({"tau": 3}), draws=5000, seed=1, prior=True).prior
    assert float(schools["y"][..., 0].std()) == pytest.approx((5**2 + 3**2 + 15**2) ** 0.5, rel=0.03)


def test_draws_include_observed_elements_and_coords():
    posterior = bp.sample(parse_scenario(SPECS["mixture"]), draws=20, chains=3, seed=1).posterior
    assert posterior["y"].shape == (3, 20, 4)
    assert (posterior["y"].values[..., [0, 1, 3]] == [-1.2, 2.5, 0.3]).all()
    assert np.allclose(posterior["z.p"].sel({"z~state": "a"}) + posterior["z.p"].sel({"z~state": "b"}), 1)


def test_interrupt_returns_completed_draws():
    def raise_interrupt(completed, total):
        if completed > total / 3:
            raise KeyboardInterrupt

    partial = bp.sample(bp.example("office"), draws=3000, seed=1, progress=raise_interrupt).posterior["person"].values
    complete = bp.sample(bp.example("office"), draws=3000, seed=1).posterior["person"].values
    assert 1000 < partial.shape[1] < 3000
    assert np.array_equal(partial, complete[:, : partial.shape[1]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draws": 0}, "draws: must be an integer"),
        ({"draws": 10**12}, "over the limit"),
        ({"chains": 2.5}, "chains: must be an integer"),
        ({"seed": -1}, "seed: must be an integer"),
        ({"max_cells": 0}, "max_cells: must be an integer"),
        ({"sampler": "pymk"}, "did you mean 'pymc'"),
    ],
)
def test_invalid_option_raises(options, message):
    with pytest.raises(bp.BayespplError, match=message):
        bp.sample(bp.example("office"), **options)


def test_fully_observed_scenario_raises():
    with pytest.raises(bp.BayespplError, match="nothing to sample"):
        bp.sample(bp.example("office").observe({"person": "Alex"}))


def test_cli_json_layout_matches_solve(cli):
    exact = json.loads(cli("solve", "eight_schools", "--json").out)["posterior"]
    actual = json.loads(cli("sample", "eight_schools", "--seed", 1, "--json").out)
    assert (actual["seed"], actual["chains"], actual["draws"], actual["prior"]) == (1, 4, 1000, False)
    assert actual["posterior"].keys() == exact.keys()
    assert actual["posterior"]["theta"]["A"] == pytest.approx(exact["theta"]["A"], abs=0.5)


def test_cli_prints_reproducible_seed(cli):
    first = cli("sample", "office", "--prior", "--draws", 100)
    assert "from the prior" in first.out
    seed = first.out.split("seed ")[1].split(":")[0]
    assert cli("sample", "office", "--prior", "--draws", 100, "--seed", seed).out == first.out


def test_states_are_safe_for_arithmetic():
    draws = bp.sample(bp.example("office"), draws=50, seed=1)
    assert int((draws.posterior["person"] * 100 + 100).max()) == 200
    assert not draws.sample_stats["diverging"].any()


def test_stuck_chains_log_warning(caplog):
    scenario = parse_scenario("""
variables:
  v0: {p: {a: 0.5, b: 0.5}}
  v1: {given: v0, p: {a: {a: 1, b: 0}, b: {a: 0, b: 1}}}
""")
    bp.sample(scenario, draws=20, chains=2, seed=1, sampler="pymc")
    assert "never changed a value of v0" in caplog.text


def test_high_r_hat_logs_warning(caplog, monkeypatch):
    scenario = parse_scenario('variables: {x: {dist: "Normal()"}, y: {dist: "Normal(mu=x)"}}\nobserve: {y: 1}')
    bp.sample(scenario, draws=500, seed=1)
    assert not caplog.text
    draw_samples = NutsSampler.draw_samples

    def draw_shifted_samples(sampler, draw_count):
        draws = draw_samples(sampler, draw_count)
        return draws | {"x": draws["x"] + np.arange(4)[:, None]}

    monkeypatch.setattr(NutsSampler, "draw_samples", draw_shifted_samples)
    bp.sample(scenario, draws=500, seed=1)
    assert "the chains differ on x (R-hat above 1.05)" in caplog.text


def test_cli_interrupt_keeps_older_output(cli, tmp_path, monkeypatch):
    path, draw_samples, call_counter = tmp_path / "draws.csv", Chains.draw_samples, itertools.count()
    path.write_text("older")

    def draw_until_interrupt(chains, draw_count):
        if next(call_counter):
            raise KeyboardInterrupt
        return draw_samples(chains, draw_count)

    monkeypatch.setattr(Chains, "draw_samples", draw_until_interrupt)
    assert cli("sample", "office", "--output", path).status == 130
    assert path.read_text() == "older"
    assert len((tmp_path / "draws.partial.csv").read_text().splitlines()) == 1 + 4 * 50
