"""Every input format gives the same report, and invalid draws raise an error with their location."""

import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import bayesppl as bp
from tests.comparison.samplers import build_independent_scenario, sample_categorical, sample_sprinkler
from tests.optional import requires_h5py

STATE_NAMES = np.array(["yes", "no"])


@pytest.fixture
def draws(rng):
    return sample_sprinkler(rng, 300, 2)


def build_frame(draws):
    chain, draw = np.indices(draws["rain"].shape).reshape(2, -1)
    return pd.DataFrame({"chain": chain, "draw": draw} | {name: values.ravel() for name, values in draws.items()})


def build_dataset(draws):
    coordinates = {"chain": [0, 1], "draw": range(300)}
    return xr.Dataset({name: (("chain", "draw"), values) for name, values in draws.items()}, coordinates)


def map_values(draws, function):
    return {name: function(values) for name, values in draws.items()}


def write_file(path, write):
    write(path)
    return path


def write_stan_files(draws, directory):
    for chain in range(2):
        rows = pd.DataFrame({"lp__": -1.5, "divergent__": 0} | map_values(draws, lambda values, k=chain: values[k] + 1))
        header, body = rows.to_csv(index=False).split("\n", 1)
        text = f"# model = m\n#\n{header}\n# Adaptation terminated\n{body}# \n#  Elapsed Time: 0.1\n"
        (directory / f"out_{chain}.csv").write_text(text)
    return sorted(directory.glob("out_*.csv"))


def write_coda_files(draws, directory):
    lines = [f"{name} {300 * k + 1} {300 * (k + 1)}\n" for k, name in enumerate(draws)]
    (directory / "CODAindex.txt").write_text("".join(lines))
    for chain in range(2):
        lines = [f"{k + 1}  {value + 1}\n" for values in draws.values() for k, value in enumerate(values[chain])]
        (directory / f"CODAchain{chain + 1}.txt").write_text("".join(lines))
    return directory / "CODAindex.txt"


FORMS = {
    "names": lambda d, _: map_values(d, STATE_NAMES.take),
    "bytes": lambda d, _: map_values(d, STATE_NAMES.astype(bytes).take),
    "booleans": lambda d, _: map_values(d, lambda values: values == 0),
    "one-based floats": lambda d, _: map_values(d, lambda values: values + 1.0),
    "lists": lambda d, _: map_values(d, np.ndarray.tolist),
    "length-1 vectors": lambda d, _: map_values(d, lambda values: values[..., None]),
    "frame": lambda d, _: build_frame(d),
    "shuffled frame": lambda d, _: build_frame(d).sample(frac=1, random_state=0),
    "indexed frame": lambda d, _: (
        build_frame(map_values(d, STATE_NAMES.take)).set_index(["chain", "draw"]).astype("category")
    ),
    "frame without chain column": lambda d, _: build_frame(d).drop(columns="chain"),
    "transposed dataset": lambda d, _: build_dataset(d).transpose("draw", "chain"),
    "stacked dataset": lambda d, _: build_dataset(d).stack(sample=("chain", "draw")),
    "tree": lambda d, _: xr.DataTree.from_dict({"posterior": build_dataset(d)}),
    "netcdf": lambda d, f: write_file(
        f / "d.nc", lambda p: build_dataset(d).to_netcdf(p, group="posterior", engine="h5netcdf")
    ),
    "npz": lambda d, f: write_file(f / "d.npz", lambda path: np.savez(path, **d)),
    "csv": lambda d, f: write_file(f / "d.csv", build_frame(map_values(d, STATE_NAMES.take)).to_csv),
    "parquet": lambda d, f: write_file(f / "d.parquet", build_frame(d).to_parquet),
    "r": lambda d, f: write_file(
        f / "d.csv",
        lambda p: (build_frame(d) + 1).rename(columns={"chain": ".chain", "draw": ".iteration"}).to_csv(p, sep=";"),
    ),
    "stan": write_stan_files,
    "coda": write_coda_files,
}


@pytest.mark.parametrize("form", [pytest.param(form, marks=[requires_h5py] * (form == "netcdf")) for form in FORMS])
def test_all_formats_give_same_report(sprinkler, draws, tmp_path, form):
    report, expected = bp.compare(sprinkler, FORMS[form](draws, tmp_path)), bp.compare(sprinkler, draws)
    assert report.sampled["rain"]["no"] == draws["rain"].mean()
    assert (report.chains, report.draws) == (2, 600)
    assert {event.label: event.ess for event in report.events} == pytest.approx(
        {event.label: event.ess for event in expected.events}
    )


def test_partial_draws_with_unknown_names(sprinkler, draws):
    report = bp.compare(sprinkler, {"rain": draws["rain"][0], "Cloudiness": draws["cloudy"][0], "lp__": 0})
    assert (report.compared, report.not_compared, report.chains) == (("rain",), ("cloudy", "sprinkler"), 1)
    assert report.notes == ("Not in the scenario, so ignored: Cloudiness.",)


@pytest.mark.parametrize("lengths", [(30_000, 70_001, 49_999), (150,) * 1000])
def test_ragged_and_many_chains(rng, lengths):
    chains = [sample_categorical(rng, [0.5, 0.5], length, 1)[0] for length in lengths]
    report = bp.compare(build_independent_scenario(x=[0.5, 0.5]), {"x": chains})
    assert (report.verdict, report.chains, report.draws) == ("agree", len(lengths), 150_000)
    assert report.sampled["x"]["b"] == np.concatenate(chains).mean()


@pytest.mark.parametrize("draws", [[0], [0, 1], [[0, 1, 0], [1, 1, 0]], [0, 1] * 5])
def test_very_few_draws_are_inconclusive(draws):
    report = bp.compare(build_independent_scenario(x=[0.5, 0.5]), {"x": draws})
    assert report.verdict == "inconclusive"
    assert "nan" not in repr(report)


def test_ambiguous_index_base_must_be_specified():
    scenario, draws = build_independent_scenario(x=[0.2, 0.3, 0.5]), {"x": [1, 2, 2, 2]}
    with pytest.raises(bp.BayespplError, match="x=1 may mean 'b' if zero-based.*'a' if one-based.*--index-base"):
        bp.compare(scenario, draws)
    assert bp.compare(scenario, draws, index_base=0).sampled["x"] == {"a": 0, "b": 0.25, "c": 0.75}
    assert bp.compare(scenario, draws, index_base=1).sampled["x"] == {"a": 0.25, "b": 0.75, "c": 0}


def test_index_base_is_inferred_across_variables():
    scenario = build_independent_scenario(x=[0.2, 0.3, 0.5], y=[0.5, 0.5])
    assert bp.compare(scenario, {"x": [1, 1], "y": [1, 2]}).sampled["x"]["a"] == 1
    assert bp.compare(scenario, {"x": [1, 1], "y": [1, 0]}).sampled["x"]["b"] == 1
    with pytest.raises(bp.BayespplError, match="y has the index 0, but x has the index 3"):
        bp.compare(scenario, {"x": [1, 3], "y": [1, 0]})


def test_numeral_and_boolean_state_names():
    def get_first_state_frequency(states, values, **options):
        scenario = bp.Scenario.from_dict({"variables": {"x": {"states": states, "counts": 1}}})
        return bp.compare(scenario, {"x": values}, **options).sampled["x"][states[0]]

    assert (
        get_first_state_frequency(["10", "20"], [10, 20, 20, 20])
        == get_first_state_frequency(["10", "20"], [0, 1, 1, 1])
        == 0.25
    )
    assert (
        get_first_state_frequency(["0.4", "0.5"], [0.4, 0.5, 0.5, 0.5])
        == get_first_state_frequency(["0", "1"], [0, 1, 1, 1])
        == 0.25
    )
    assert get_first_state_frequency(["true", "false"], [0, 1, 1, 1]) == get_first_state_frequency(
        ["true", "false"], [True, False, False, False]
    )
    assert get_first_state_frequency(["1", "0"], [0, 1, 1, 1], index_base="names") == 0.75
    with pytest.raises(bp.BayespplError, match="--index-base names"):
        get_first_state_frequency(["1", "0"], [0, 1, 1, 1])


@pytest.mark.parametrize(
    ("draws", "message"),
    [
        ({"rain": np.zeros((2, 5, 3))}, r"rain has the shape \(2, 5, 3\); expected \(chain, draw\)"),
        ({"rain": np.zeros((1000, 4))}, "transpose it"),
        ({"rain": np.zeros((2, 5)), "cloudy": np.zeros((2, 6))}, "2 chains of 5 draws, but cloudy has 2 chains of 6"),
        ({"rain": []}, "rain has no draws"),
        ({"rain": 1}, "has the shape"),
        ({"rain": [[0, 1], [0, np.nan]]}, "chain 1, draw 1: is empty or NaN"),
        ({"rain": ["yes", None]}, "draw 1: is empty or NaN"),
        ({"rain": [0, 1, 0, 7]}, "draw 3: 7 is not a state of rain"),
        ({"rain": [0, 1, 0, 0, 2]}, "draw 4: 2 is not a state of rain"),
        ({"rain": [0, 1, -1]}, "draw 2: -1 is not a state"),
        ({"rain": [0, 0.5]}, "0.5 is not a state"),
        ({"rain": [0, np.inf]}, "inf"),
        ({"rain": ["yes", "noo"]}, "rain has no state 'noo'; did you mean 'no'"),
        ({"rain": np.ma.masked_equal([0, 1], 1)}, "masked"),
        ({"rian": [0, 1]}, "no variable 'rian'; did you mean 'rain'"),
        ({"wet": [0, 0]}, "nothing to compare"),
        ({}, "has no variables"),
        (np.zeros((4, 10)), "got ndarray"),
        (pd.DataFrame({"chain": 0, "draw": [0, 1, 1], "rain": 0}), "draw 1 of this chain is duplicated"),
        (pd.DataFrame({"rain": []}), "has no draws"),
        (xr.DataTree.from_dict({"prior": xr.Dataset()}), "has no group 'posterior'"),
        (xr.Dataset({"rain": ("draw", [0, 1])}, attrs={"bayesppl_format": 99}), "format '99'"),
    ],
)
def test_invalid_draws_raise(sprinkler, draws, message):
    with pytest.raises(bp.BayespplError, match=message):
        bp.compare(sprinkler, draws)


@pytest.mark.parametrize("name", [pytest.param("d.nc", marks=requires_h5py), "d.npz", "d.csv", "CODAindex.txt"])
def test_missing_and_corrupt_files(sprinkler, tmp_path, name):
    with pytest.raises(bp.BayespplError, match="No such file"):
        bp.compare(sprinkler, tmp_path / name)
    (tmp_path / name).write_text("rain\nyes\nmaybe\n")
    with pytest.raises(bp.BayespplError, match=f"{name}(:3|: cannot be read|: no file)"):
        bp.compare(sprinkler, tmp_path / name)


def test_dataset_with_variable_named_children():
    dataset = xr.Dataset({"children": ("draw", [0, 1, 1, 1])})
    report = bp.compare(build_independent_scenario(children=[0.5, 0.5]), dataset)
    assert report.sampled["children"] == {"a": 0.25, "b": 0.75}


def test_files_with_different_variables(sprinkler, tmp_path):
    paths = [tmp_path / "rain.npz", tmp_path / "cloudy.npz"]
    for path in paths:
        np.savez(path, **{path.stem: [0, 1]})
    with pytest.raises(bp.BayespplError, match="cloudy.npz: has the variables cloudy, but .*rain.npz has rain;"):
        bp.compare(sprinkler, paths)


def test_compare_does_not_import_pymc():
    code = "import sys, bayesppl as bp; bp.compare(bp.example('office'), {'person': [0, 1] * 50}); "
    subprocess.run([sys.executable, "-c", code + "assert 'pymc' not in sys.modules"], check=True)


@pytest.mark.skipif(not shutil.which("jags"), reason="needs JAGS")
def test_documented_jags_example(cli, tmp_path, pytestconfig):
    page = (pytestconfig.rootpath / "docs/other-samplers.md").read_text()
    for block in page.split("```")[1::2]:
        info, _, content = block.partition("\n")
        if 'title="' in info:
            (tmp_path / info.split('"')[1]).write_text(content)
    subprocess.run(["jags", "sprinkler.cmd"], cwd=tmp_path, check=True, capture_output=True)
    arguments = ("check", "sprinkler", "--draws-from", tmp_path / "CODAindex.txt")
    assert cli(*arguments).status == 0
    assert cli(*arguments, "--set", "rain.p.yes.yes=0.7").status == 1
