import json
import tracemalloc
from itertools import count

import numpy as np
import pytest

import bayesppl as bp
from bayesppl.comparison import sampler_check
from bayesppl.mcmc import chains
from bayesppl.spec.ir.variables import TabularCPD
from bayesppl.utils import progress
from tests import bnlearn
from tests.comparison.samplers import build_independent_scenario, get_outcome, sample_categorical, sample_sprinkler
from tests.optional import requires_h5py

CORE_EXAMPLES = ("office", "suitors", "rain", "frequencies", "coin")
FILE_EXTENSIONS = (pytest.param(".nc", marks=requires_h5py), ".csv", ".parquet")
TEXTBOOK_EXAMPLES = ("medical_test", "monty_hall", "sprinkler", "burglary", "asia")


def make_sampler(p, chains=2):
    return lambda draws, seed: {"x": sample_categorical(np.random.default_rng(seed), p, draws, chains)}


@pytest.mark.parametrize("name", CORE_EXAMPLES + TEXTBOOK_EXAMPLES)
def test_bundled_models_agree(name):
    report = bp.check(bp.example(name), seed=1)
    assert get_outcome(report) == ("agree",)
    assert report.run.independent and report.run.logp_point_count > 100


@pytest.mark.parametrize("name", CORE_EXAMPLES)
def test_core_examples_agree_with_pymc_sampler(name):
    report = bp.check(bp.example(name), "pymc", seed=1, max_seconds=1000)
    assert get_outcome(report) == ("agree",)
    assert not report.run.independent


def test_asia_block_agrees_and_pymc_is_stuck(cli):
    arguments = (
        "check",
        bnlearn.get_network_path("asia"),
        "--observe",
        "xray=yes",
        "--observe",
        "dysp=yes",
        "--seed",
        1,
    )
    block_result = cli(*arguments, "--json")
    result = json.loads(block_result.out)
    assert (block_result.status, result["verdict"]) == (0, "agree")
    assert result["posterior"]["lung"]["yes"] == pytest.approx(0.621253, abs=1e-6)
    assert result["sampled"]["lung"]["yes"] == pytest.approx(0.621253, abs=0.01)
    assert result["sampled"]["tub"]["yes"] == pytest.approx(0.113933, abs=0.01)
    pymc_result = cli(*arguments, "--sampler", "pymc")
    assert pymc_result.status == 1
    assert pymc_result.out.startswith("Verdict: disagree. The chains are stuck")
    assert "NUTS" not in pymc_result.out


def test_unqueried_variables_are_compared():
    report = bp.check(
        bnlearn.load_network("alarm").observe({"BP": "LOW", "HRBP": "HIGH"}).asking(["LVFAILURE"]), seed=1
    )
    assert report.verdict == "agree"
    assert (len(report.compared), list(report.sampled), list(report.posterior)) == (35, ["LVFAILURE"], ["LVFAILURE"])
    assert len({event.names for event in report.events if len(event.names) == 2}) == 35 * 34 // 2


@pytest.mark.parametrize(
    "evidence",
    [
        {"likelihood": {"yes": 3, "no": 0.5}},
        {"target": {"yes": 0.8, "no": 0.2}},
        {"one_of": ["no"]},
        {"repeated": {"yes": 3, "no": 1}},
    ],
)
def test_evidence_kinds_agree_under_intervention(sprinkler, evidence):
    scenario = sprinkler.observe({"wet": evidence}).do({"sprinkler": "no"})
    report = bp.check(scenario, seed=1)
    assert get_outcome(report) == ("agree",)
    assert report.scenario is scenario


@pytest.mark.parametrize(("count", "evidence"), [(3, "yes"), (3, None), (200, "yes"), (200, "no")])
def test_noisy_or_agrees_under_intervention(count, evidence):
    causes = {f"c{k}": {"states": ["yes", "no"], "p": {"yes": 0.01}} for k in range(count)}
    effect = {"states": ["yes", "no"], "noisy_or": {"causes": dict.fromkeys(causes, 0.3), "leak": 0.05}}
    spec = {"variables": {**causes, "effect": effect}, "observe": {"effect": evidence}, "do": {"c0": "yes"}}
    report = bp.check(bp.Scenario.from_dict(spec), seed=1, tolerance=0.02)
    absent = 0.95 * 0.7 * 0.997 ** (count - 1)
    absent_given_c1 = absent / 0.997 * 0.7
    ratio = {"yes": (1 - absent_given_c1) / (1 - absent), "no": absent_given_c1 / absent, None: 1}[evidence]
    assert get_outcome(report) == ("agree",)
    assert report.posterior["c1"]["yes"] == pytest.approx(0.01 * ratio)


def test_small_blocks_are_not_independent(sprinkler):
    report = bp.check(sprinkler, seed=1, max_cells=2)
    assert (report.verdict, report.run.independent) == ("agree", False)


@pytest.mark.parametrize("corrupt_table", [np.transpose, lambda table: table * [[1, 1], [1, 1.0001]]])
def test_miscompiled_table_is_located(sprinkler, monkeypatch, corrupt_table):
    cpd, build = sprinkler.variables["sprinkler"].cpd, chains.build_model
    corrupted_cpds = {"sprinkler": TabularCPD.from_weights(cpd.given, corrupt_table(cpd.values))}
    monkeypatch.setattr(
        chains, "build_model", lambda scenario, prior: build(scenario.replace_records(cpds=corrupted_cpds), prior)
    )
    report = bp.check(sprinkler, seed=1)
    assert (report.verdict, *report.causes[0][:2]) == ("disagree", "model", ("sprinkler",))
    assert report.draws == 4000


def test_recorded_seed_reproduces_run(sprinkler):
    first = bp.check(sprinkler, tolerance=0.05)
    assert bp.check(sprinkler, tolerance=0.05, seed=first.seed).events == first.events
    assert bp.check(sprinkler, tolerance=0.05, seed=first.seed + 1).events != first.events


def test_function_gets_distinct_seeds_and_new_chains(sprinkler):
    seeds, progress_calls = [], []

    def run_sampler(draws, seed):
        seeds.append(seed)
        return sample_sprinkler(np.random.default_rng(seed), draws, 3)

    report = bp.check(sprinkler, run_sampler, seed=1, progress=lambda *arguments: progress_calls.append(arguments))
    assert (report.verdict, report.run.sampler) == ("agree", "run_sampler")
    assert report.chains == 3 * len(seeds) == 3 * len(set(seeds))
    assert progress_calls[-1] == report.interim_analyses[-1] == (report.draws, report.within)


def test_biased_function_disagrees():
    assert get_outcome(bp.check(build_independent_scenario(x=[0.3, 0.7]), make_sampler([0.315, 0.685]), seed=1)) == (
        "disagree",
        "bias",
    )


@pytest.fixture
def clock(monkeypatch):
    """A fake clock that advances only when a test adds to `clock[0]`."""
    now = [0.0]
    for module in (sampler_check, progress):
        monkeypatch.setattr(module, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    return now


def test_constant_chains_with_exact_initialization_never_agree(clock):
    def sample_constant_chains(draws, seed):
        clock[0] += draws / 1000
        return {"x": np.repeat(sample_categorical(np.random.default_rng(seed), [0.5, 0.5], 1, 100), draws, axis=1)}

    report = bp.check(
        build_independent_scenario(x=[0.5, 0.5]), sample_constant_chains, seed=1, tolerance=0.4, max_seconds=10
    )
    assert get_outcome(report) == ("inconclusive", "frozen")


@pytest.mark.parametrize("seconds", [2, 7, 60])
def test_slow_function_respects_timeout(clock, seconds):
    def sample_slowly(draws, seed):
        clock[0] += 0.01 * draws
        return make_sampler([0.5, 0.5])(draws, seed)

    report = bp.check(build_independent_scenario(x=[0.5, 0.5]), sample_slowly, seed=1, max_seconds=seconds)
    assert (report.verdict, report.run.timed_out) == ("inconclusive", True)
    assert seconds - 1.01 <= clock[0] <= seconds + 1e-9


def test_slow_chains_respect_timeout(sprinkler, clock, monkeypatch):
    draw_samples = chains.Chains.draw_samples

    def sample_slowly(self, draws):
        clock[0] += 0.25 * draws
        return draw_samples(self, draws)

    monkeypatch.setattr(chains.Chains, "draw_samples", sample_slowly)
    report = bp.check(sprinkler, seed=1, max_seconds=30)
    assert (report.verdict, report.draws) == ("inconclusive", 16 * clock[0])
    assert 29.5 <= clock[0] <= 30


@pytest.mark.parametrize("phase", ["solving", "warming up", "computing exact probabilities"])
def test_timeout_before_sampling_names_the_phase(clock, phase, tmp_path):
    def advance_clock(current_phase, evaluation_count):
        clock[0] += 100 * (current_phase == phase)

    with progress.time_phases(listener=advance_clock):
        report = bp.check(bp.example("logistic_regression"), seed=1, max_seconds=50)
    assert (report.verdict, report.draws, report.run.timed_out) == ("inconclusive", 0, True)
    assert (report.posterior is None) == (phase == "solving")
    assert f"The time ran out while {phase}" in str(report)
    assert report.to_dict()["phase_seconds"][phase] >= 100
    bp.save_report(report, tmp_path / "report.html")


def test_interrupted_chunk_leaves_earlier_draws(sprinkler, clock, monkeypatch):
    draw_samples = chains.Chains.draw_samples

    def stall_on_long_chunks(self, draws):
        clock[0] += 100 * (draws > 100)
        progress.check_deadline()
        return draw_samples(self, draws)

    monkeypatch.setattr(chains.Chains, "draw_samples", stall_on_long_chunks)
    report = bp.check(sprinkler, seed=1, max_seconds=30)
    assert (report.verdict, report.draws) == ("inconclusive", 4 * (8 + 8 + 64))
    assert "100.0 s sampling" in " ".join(str(report).split())


def test_memory_is_constant_in_draw_count(monkeypatch):
    monkeypatch.setattr(sampler_check, "MAX_CHUNK_BYTES", 2**20)
    scenario, peaks, draws = build_independent_scenario(x=[0.5, 0.5]), [], []
    for tolerance in (0.05, 0.003, 0.0005):
        tracemalloc.start()
        draws.append(bp.check(scenario, make_sampler([0.5, 0.5]), seed=1, tolerance=tolerance).draws)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert draws[2] > 10 * draws[1]
    assert peaks[2] < 1.2 * peaks[1]


def test_function_ignoring_seed_raises():
    with pytest.raises(bp.BayespplError, match="would count twice; use the seed"):
        bp.check(build_independent_scenario(x=[0.5, 0.5]), lambda draws, seed: make_sampler([0.5, 0.5])(draws, 0))


def test_function_changing_variables_raises():
    calls = count()
    with pytest.raises(bp.BayespplError, match="returned the variables y, but its first call returned x"):
        bp.check(
            build_independent_scenario(x=[0.5, 0.5], y=[0.5, 0.5]), lambda draws, seed: {"xy"[next(calls)]: [0, 1]}
        )


@pytest.mark.parametrize(
    "option",
    [{"tolerance": 0}, {"tolerance": np.nan}, {"max_seconds": -1}, {"seed": -1}, {"chains": 0}, {"sampler": "gibbs"}],
)
def test_invalid_options_raise(sprinkler, option):
    with pytest.raises(bp.BayespplError, match=f"^{next(iter(option))}: "):
        bp.check(sprinkler, **option)


def test_assert_agrees_raises_on_other_verdicts(rng):
    scenario = build_independent_scenario(x=[0.3, 0.7])
    assert bp.testing.assert_agrees(scenario, make_sampler([0.3, 0.7]), seed=1).verdict == "agree"
    assert (
        bp.testing.assert_agrees(scenario, {"x": sample_categorical(rng, [0.3, 0.7], 1000)}, tolerance=0.06).verdict
        == "agree"
    )
    with pytest.raises(AssertionError, match="Verdict: inconclusive"):
        bp.testing.assert_agrees(scenario, {"x": sample_categorical(rng, [0.3, 0.7], 1000)})
    with pytest.raises(AssertionError, match="Verdict: disagree"):
        bp.testing.assert_agrees(scenario, make_sampler([0.4, 0.6]), seed=1)


@pytest.mark.parametrize("extension", FILE_EXTENSIONS)
def test_saved_draws_decode_after_state_reordering(tmp_path, cli, extension):
    def write_spec(order):
        marginals = {"chain": {"1": 0.2, "0": 0.8}, "a/b": {"NA": 0, "<5": 1}, "draw": {"2": 0.3, "1": 0.7}}
        variables = {name: {"states": list(p)[::order], "p": p} for name, p in marginals.items()}
        (tmp_path / "spec.json").write_text(json.dumps({"variables": variables}))
        return tmp_path / "spec.json"

    draws = tmp_path / f"draws{extension}"
    assert cli("sample", write_spec(1), "--seed", 1, "--output", draws).status == 0
    for order in (1, -1):
        result = json.loads(cli("check", write_spec(order), "--draws-from", draws, "--tolerance", 0.06, "--json").out)
        assert (result["verdict"], result["compared"], result["chains"]) == ("agree", ["chain", "a/b", "draw"], 4)


@pytest.mark.parametrize("extension", FILE_EXTENSIONS)
def test_special_names_round_trip_through_commands(tmp_path, cli, extension):
    counts = {"a, b": 1, "x/y": 2, "é ü": 3, "None": 4, "NA": 5, "<5": 6}
    variables = {name: {"counts": counts} for name in ("chain", "draw", "é, x")}
    variables["a/b"] = {"given": "draw", "states": ["None", "NA"], "p": {"<5": {"None": 0.8}, "else": {"None": 0.2}}}
    (tmp_path / "spec.json").write_text(json.dumps({"variables": variables}))
    draws = tmp_path / f"draws{extension}"

    def run_command(command, *options):
        return json.loads(cli(command, tmp_path / "spec.json", "--observe", "a/b=None", "--json", *options).out)

    expected = {state: count / 39 for state, count in (counts | {"<5": 24}).items()}
    assert run_command("solve")["posterior"]["draw"] == pytest.approx(expected)
    assert run_command("sample", "--seed", 1, "--output", draws)["posterior"]["draw"] == pytest.approx(
        expected, abs=0.03
    )
    for source in (("--seed", 1), ("--draws-from", draws)):
        result = run_command("check", "--tolerance", 0.06, *source)
        assert (result["verdict"], result["compared"]) == ("agree", ["chain", "draw", "é, x"])
        assert result["sampled"]["draw"] == pytest.approx(expected, abs=0.03)


def test_command_rejects_inapplicable_options(cli, tmp_path):
    assert (
        "--sampler has no use with --draws-from"
        in cli("check", "office", "--draws-from", "d.csv", "--sampler", "pymc").err
    )
    assert "--index-base is for --draws-from" in cli("check", "office", "--index-base", 1).err
    assert "there is no directory" in cli("check", "office", "--html", tmp_path / "no/page.html").err
