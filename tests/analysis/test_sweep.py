import json
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats

import bayesppl as bp
from bayesppl.analysis.sweep import points

RED = "sweater.p.Alex.red"


def list_changes(sweep):
    return [(change.variable, change.before, change.after, change.value) for change in sweep.changes]


def test_office():
    # P(Alex | red) = 3r / (3r + 3/5), which is a half at r = 1/5.
    values = np.linspace(0, 1, 8)
    sweep = bp.sweep(bp.example("office"), RED, values)
    assert sweep["person"]["Alex"] == pytest.approx(values / (values + 0.2), rel=1e-12)
    assert sweep.log_evidence == pytest.approx(np.log(0.75 * values + 0.15))
    assert list_changes(sweep) == [("person", "Brenda", "Alex", 0.2)]
    assert sweep.current == 0.4
    assert list(sweep.to_frame().columns) == ["person=Alex", "person=Brenda", "log_evidence"]


@pytest.mark.parametrize("values", [[0, 1], [1, 0.6, 0.2, 0.2, 0], [0.1, 0.2, 0.3]])
def test_mode_change_is_independent_of_grid(values):
    assert list_changes(bp.sweep(bp.example("office"), RED, values)) == [("person", "Brenda", "Alex", 0.2)]


def test_cell_sweep_takes_three_solves(monkeypatch):
    calls = []
    monkeypatch.setattr(points, "solve", lambda scenario: calls.append(1) or bp.solve(scenario))
    bp.sweep(bp.example("office"), RED, np.linspace(0, 1, 1001))
    assert len(calls) == 3


def test_unreachable_derived_value_has_zero_probability():
    dice = {"a": {"dist": "DiscreteUniform(lower=1, upper=2)"}, "b": {"p": {"0": 0.75, "1": 0.25}}}
    scenario = bp.Scenario.from_dict({"variables": {**dice, "total": {"is": "a + b"}}, "ask": ["total"]})
    total = bp.sweep(scenario, "a.dist.upper", [1, 2])["total"]
    assert list(total) == ["1", "2", "3"]
    assert np.array(list(total.values())) == pytest.approx(np.array([[6, 3], [2, 4], [0, 1]]) / 8)


def test_quadratic_parameter_is_not_interpolated():
    scenario = bp.Scenario.from_dict({
        "variables": {
            "coin": {"counts": {"bent": 1, "fair": 1}},
            "flip": {"states": ["h", "t"], "given": "coin", "p": {"bent": {"h": 0.7}, "fair": {"h": 0.5}}},
        },
        "observe": {"flip": {"repeated": {"h": 1, "t": 1}}},
        "ask": ["coin"],
    }).set("coin.counts.bent", 2)  # fmt: skip
    p = np.linspace(0, 1, 9)
    sweep = bp.sweep(scenario, "flip.p.bent.h", p)
    assert sweep["coin"]["bent"] == pytest.approx(2 * p * (1 - p) / (2 * p * (1 - p) + 0.25))
    roots = [(1 - math.sqrt(0.5)) / 2, (1 + math.sqrt(0.5)) / 2]
    assert [change.value for change in sweep.changes] == pytest.approx(roots, rel=1e-12)


def test_count_parameter_is_not_interpolated():
    counts = np.linspace(0.1, 1, 10)
    sweep = bp.sweep(bp.example("office"), "person.counts.Alex", counts)
    assert sweep["person"]["Alex"] == pytest.approx(0.4 * counts / (0.4 * counts + 0.6), rel=1e-12)


def test_mode_between_grid_values_is_found():
    # P(y) is (0.6, 0.4, 0) at x = 0 and (0, 0.4, 0.6) at x = 1, so b leads from 1/3 to 2/3.
    scenario = bp.Scenario.from_dict({
        "variables": {
            "x": {"states": ["on", "off"], "p": {"on": 0.5}},
            "y": {"states": list("abc"), "given": "x", "p": {"off": {"a": 0.6, "b": 0.4}, "on": {"b": 0.4, "c": 0.6}}},
        },
        "ask": ["y"],
    })  # fmt: skip
    assert list_changes(bp.sweep(scenario, "x.p.on", [0, 1])) == [
        ("y", "a", "b", pytest.approx(1 / 3)),
        ("y", "b", "c", pytest.approx(2 / 3)),
    ]


def test_impossible_evidence_leaves_a_gap():
    sweep = bp.sweep(bp.example("office").set("sweater.p.Brenda.red", 0), RED, np.linspace(0, 1, 5))
    assert list(sweep.gaps) == [0]
    assert json.loads(json.dumps(sweep.to_dict(), allow_nan=False))["posterior"]["person"]["Alex"] == [None, 1, 1, 1, 1]
    with pytest.raises(bp.ImpossibleEvidenceError):
        bp.sweep(sweep.scenario, RED, [0])


def test_mode_change_for_integer_parameter():
    # 0.6 overtakes 0.5 once h ln(1.2) > 400 ln(1.25), at h = 489.6.
    sweep = bp.sweep(bp.example("coin").asking(["bias"]), "observe.flip.repeated.heads", [450, 500, 600])
    assert [(change.value, change.low, change.high) for change in sweep.changes] == [(None, 489, 490)]


def test_numeric_marginal():
    sweep = bp.sweep(bp.example("coin_beta").asking(["bias"]), "bias.dist.alpha", [1, 10, 100])
    posteriors = stats.beta([601, 610, 700], 401)
    assert sweep["bias"]["mean"] == pytest.approx(posteriors.mean())
    assert sweep["bias"]["2.5%"] == pytest.approx(posteriors.ppf(0.025))


class PicklingExecutor(ThreadPoolExecutor):
    """Sends calls and results through pickle, as a pool of processes would."""

    calls = 0

    def submit(self, function, *arguments):
        self.calls += 1
        function, arguments = pickle.loads(pickle.dumps((function, arguments)))
        return super().submit(lambda: pickle.loads(pickle.dumps(function(*arguments))))


def test_executor_matches_local_result():
    arguments = bp.example("suitors"), "trait.p.Tony.intelligence", np.linspace(0.1, 0.9, 5)
    with PicklingExecutor(2) as executor:
        assert bp.sweep(*arguments, executor=executor).to_dict() == bp.sweep(*arguments).to_dict()
    assert executor.calls == 5


@pytest.mark.parametrize("values", [[], "01", [0.1, math.nan], ["low"], 0.5, range(10**12), [0.5, 2]])
def test_bad_values_are_refused(values):
    with pytest.raises(bp.BayespplError, match="sweater"):
        bp.sweep(bp.example("office"), RED, values)


def test_unqueried_variable_raises():
    office = bp.example("office")
    with pytest.raises(bp.BayespplError, match="Followed: person"):
        bp.sweep(office, RED, [0.5])["sweater"]
    with pytest.raises(bp.BayespplError, match="nothing to follow"):
        bp.sweep(office.asking(None).observe({"person": "Alex"}), RED, [0.5])
