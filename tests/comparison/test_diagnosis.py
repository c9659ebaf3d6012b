"""The verdict and the diagnosed cause for each injected sampler fault."""

import re
import warnings

import numpy as np
import pytest

import bayesppl as bp
from tests.comparison.samplers import (
    build_independent_scenario,
    get_outcome,
    sample_categorical,
    sample_sprinkler,
    sample_sticky_chains,
)

UNIFORM = [0.5, 0.5]
INCREASING = [0.1, 0.2, 0.3, 0.4]


def test_correct_draws_agree(sprinkler, rng):
    report = bp.compare(sprinkler, sample_sprinkler(rng))
    assert get_outcome(report) == ("agree",)
    assert report.within <= 0.01
    exact = {event.label: event.exact for event in report.events}
    assert exact["sprinkler=yes"] == pytest.approx(309 / 719)
    assert exact["sprinkler=yes, rain=yes"] == pytest.approx(0.09 * 0.99 / 0.6471)
    assert exact["cloudy=no, rain=yes"] == pytest.approx(0.5 * 0.2 * (0.99 + 0.9) / 2 / 0.6471)


def test_inconclusive_reports_bound_and_required_draws(sprinkler, rng):
    report = bp.compare(sprinkler, sample_sprinkler(rng, 1000))
    assert get_outcome(report) == ("inconclusive",)
    assert re.fullmatch(r"No disagreement; within ±0\.0[3-5]\d?; about [\d,]+ draws would show ±0\.01\.", report.reason)
    assert bp.compare(sprinkler, sample_sprinkler(rng, report.draws_needed // 4)).verdict == "agree"
    assert bp.compare(sprinkler, sample_sprinkler(rng, report.draws_needed // 20)).verdict == "inconclusive"


def test_within_is_smallest_agreeing_tolerance(sprinkler, rng):
    draws = sample_sprinkler(rng, 1000)
    within = bp.compare(sprinkler, draws).within
    assert bp.compare(sprinkler, draws, tolerance=within * 1.001).verdict == "agree"
    assert bp.compare(sprinkler, draws, tolerance=within * 0.999).verdict == "inconclusive"


def test_bias_above_tolerance(rng):
    report = bp.compare(
        build_independent_scenario(x=[0.3, 0.7], y=UNIFORM),
        {"x": sample_categorical(rng, [0.315, 0.685]), "y": sample_categorical(rng, UNIFORM)},
    )
    assert get_outcome(report) == ("disagree", "bias")
    assert report.causes[0].names == report.events[0].names == ("x",)


def test_proportional_proposal_bias(rng):
    """PyMC 6.5.2's CategoricalGibbsMetropolis gave 0.366 for the last state, in 50,000 draws."""
    draws = {"x": sample_categorical(rng, [0.112, 0.214, 0.308, 0.366], 12_500)}
    assert get_outcome(bp.compare(build_independent_scenario(x=INCREASING), draws)) == ("disagree", "bias")


@pytest.mark.parametrize(
    ("p", "expected_text"), [([0.1, 0.4, 0.3, 0.2], "b and d swapped"), ([0.2, 0.3, 0.1, 0.4], "a, b, c rearranged")]
)
def test_permuted_states(rng, p, expected_text):
    report = bp.compare(build_independent_scenario(x=INCREASING), {"x": sample_categorical(rng, p, 2000)})
    assert get_outcome(report) == ("disagree", "permuted")
    assert expected_text in report.reason


def test_evidence_ignored(sprinkler, rng):
    report = bp.compare(sprinkler, sample_sprinkler(rng, 1000, wet=False))
    assert get_outcome(report) == ("disagree", "evidence")
    assert report.causes[0].names == ("wet",)


def test_evidence_partially_ignored(sprinkler, rng):
    draws = sample_sprinkler(rng, 1000)
    del draws["cloudy"]
    report = bp.compare(sprinkler.observe({"cloudy": "no"}), draws)
    assert (report.verdict, *report.causes[0][:2]) == ("disagree", "evidence", ("cloudy",))


def test_changed_observed_value(sprinkler, rng):
    draws = sample_sprinkler(rng) | {"wet": np.zeros((4, 50_000), int)}
    assert bp.compare(sprinkler, draws).verdict == "agree"
    draws["wet"][2, 17] = 1
    assert get_outcome(bp.compare(sprinkler, draws)) == ("disagree", "evidence")


def test_perfectly_correlated_pair(rng):
    flips = sample_categorical(rng, UNIFORM, 1000)
    report = bp.compare(build_independent_scenario(x=UNIFORM, y=UNIFORM), {"x": flips, "y": flips})
    assert get_outcome(report) == ("disagree", "joint")
    assert "marginals are right but a pair is wrong" in report.reason


def test_correlated_pair_in_large_model(rng):
    draws = {f"v{k}": sample_categorical(rng, UNIFORM, 1000) for k in range(60)}
    draws["v31"] = draws["v30"]
    report = bp.compare(build_independent_scenario(**dict.fromkeys(draws, UNIFORM)), draws)
    assert report.causes[0][:2] == ("joint", ("v30", "v31"))


def test_wrong_family_joint_with_correct_pairs(rng):
    noisy = {"a": {"a": {"a": 0.9}, "b": {"a": 0.1}}, "b": {"a": {"a": 0.1}, "b": {"a": 0.9}}}
    coin = {"p": {"a": 0.5, "b": 0.5}}
    parity = {"states": ["a", "b"], "given": ["x", "y"], "p": noisy}
    scenario = bp.Scenario.from_dict({"variables": {"x": coin, "y": coin, "z": parity}})
    report = bp.compare(scenario, {name: sample_categorical(rng, UNIFORM, 1000) for name in "xyz"})
    assert report.causes[0][:2] == ("joint", ("x", "y", "z"))


def test_single_impossible_state(rng):
    draws = {"x": sample_categorical(rng, [0.5, 0.5, 0])}
    draws["x"][3, 40] = 2
    report = bp.compare(build_independent_scenario(x=[0.5, 0.5, 0]), draws)
    assert get_outcome(report) == ("disagree", "impossible")
    assert "x=c occurs in 1 of" in report.reason


def test_single_zero_cell_draw_in_large_table(rng):
    names = [f"v{k}" for k in range(6)]
    rows = {"a": 0, "b": 1}
    for _ in names:
        rows = {"b": rows, "else": {"a": 0.5}}
    variables = {name: {"p": {"a": 0.5, "b": 0.5}} for name in names}
    scenario = bp.Scenario.from_dict(
        {"variables": variables | {"z": {"states": ["a", "b"], "given": names, "p": rows}}}
    )
    draws = {name: sample_categorical(rng, UNIFORM, 1000) for name in names}
    all_b = np.all(list(draws.values()), axis=0)
    draws["z"] = np.where(all_b, 1, sample_categorical(rng, UNIFORM, 1000))
    assert bp.compare(scenario, draws).verdict == "inconclusive"
    draws["z"][tuple(np.argwhere(all_b)[0])] = 0
    report = bp.compare(scenario, draws)
    assert get_outcome(report) == ("disagree", "impossible")
    assert "v5=b, z=a occurs in 1 of" in report.reason


def test_noisy_or_active_without_active_parent(rng):
    causes = {f"v{k}": {"states": ["yes", "no"], "p": {"yes": 0.2}} for k in range(4)}
    effect = {"states": ["yes", "no"], "noisy_or": {"causes": dict.fromkeys(causes, 0.5), "leak": 0}}
    scenario = bp.Scenario.from_dict({"variables": causes | {"z": effect}})
    draws = {name: sample_categorical(rng, [0.2, 0.8], 1000) for name in causes}
    active_count = 4 - sum(draws.values())
    draws["z"] = (rng.random(active_count.shape) < 0.5**active_count) * 1
    assert bp.compare(scenario, draws).verdict == "inconclusive"
    draws["z"][tuple(np.argwhere(active_count == 0)[0])] = 0
    assert get_outcome(bp.compare(scenario, draws)) == ("disagree", "impossible")


@pytest.mark.parametrize("draws", [10, 1000, 100_000])
@pytest.mark.parametrize("p", [0.5, 0.95, 0.995, 0.9999])
@pytest.mark.parametrize("states", [(0, 0, 0, 0), (0, 0, 1, 1), (0,)])
def test_constant_chains_never_agree(states, p, draws):
    report = bp.compare(
        build_independent_scenario(x=[p, 1 - p]), {"x": np.repeat(np.array(states)[:, None], draws, axis=1)}
    )
    assert report.verdict != "agree"
    assert report.causes[0].kind == "frozen"


def test_single_constant_variable(rng):
    draws = {"x": np.zeros((4, 50_000), int), "y": sample_categorical(rng, UNIFORM)}
    assert get_outcome(bp.compare(build_independent_scenario(x=[0.996, 0.004], y=UNIFORM), draws)) == (
        "inconclusive",
        "frozen",
    )


def test_unvisited_probable_state_disagrees_at_4000_draws(rng):
    scenario = build_independent_scenario(x=[0.45, 0.45, 0.1])
    assert get_outcome(bp.compare(scenario, {"x": sample_categorical(rng, UNIFORM, 999)})) == (
        "inconclusive",
        "unvisited",
    )
    report = bp.compare(scenario, {"x": sample_categorical(rng, UNIFORM, 1000)})
    assert get_outcome(report) == ("disagree", "unvisited")
    assert "stuck" in report.reason


def test_point_mass_agrees_without_nan_or_warning(rng):
    with warnings.catch_warnings(action="error"):
        single_report = bp.compare(build_independent_scenario(x=[1, 0]), {"x": np.zeros((4, 1000), int)})
        pair_report = bp.compare(
            build_independent_scenario(x=[0, 1], y=UNIFORM),
            {"x": np.ones((4, 50_000), int), "y": sample_categorical(rng, UNIFORM)},
        )
    for report in (single_report, pair_report):
        assert report.verdict == "agree"
        assert "nan" not in f"{report!r} {report.to_dict()}".lower()


def test_unvisited_rare_state_is_listed(rng):
    report = bp.compare(build_independent_scenario(x=[0.5, 0.5 - 1e-8, 1e-8]), {"x": sample_categorical(rng, UNIFORM)})
    assert report.verdict == "agree"
    assert [event.label for event in report.unvisited] == ["x=c"]


def test_single_visit_requires_more_draws():
    scenario, draws = build_independent_scenario(x=[1 - 5e-6, 5e-6]), np.zeros((4, 100_000), int)
    draws[1, 500] = 1
    short_report = bp.compare(scenario, {"x": draws[:, :1000]})
    assert short_report.verdict == "inconclusive"
    assert "x=b came up too seldom" in short_report.reason
    assert bp.compare(scenario, {"x": draws}).verdict == "agree"


def test_between_chain_difference(rng):
    draws = np.vstack([sample_categorical(rng, [0.4, 0.6], 20_000, 2), sample_categorical(rng, [0.6, 0.4], 20_000, 2)])
    assert get_outcome(bp.compare(build_independent_scenario(x=UNIFORM), {"x": draws})) == ("inconclusive", "chains")


def test_sticky_chain_diagnosed_as_slow(rng):
    report = bp.compare(build_independent_scenario(x=UNIFORM), {"x": sample_sticky_chains(rng, UNIFORM, 0.98, 50_000)})
    assert get_outcome(report) == ("inconclusive", "slow")
    assert report.events[0].ess == pytest.approx(200_000 * 0.02 / 1.98, rel=0.3)
