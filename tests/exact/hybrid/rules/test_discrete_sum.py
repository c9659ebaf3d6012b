"""Summation over plated discrete variables, against enumeration and against the equivalent unrolled network."""

from itertools import product

import numpy as np
import pytest
from scipy import special, stats

import bayesppl as bp
from tests.exact.hybrid.specs import build_scenario, solve_spec

STATES = ["a", "b"]
ROW_COUNT = 5
# The plate and the parents of each variable.
STRUCTURES = {
    "rows": {"u": ("row", []), "v": ("row", ["u"]), "y": ("row", ["u", "v"])},
    "chain": {"u": ("row", ["previous u"]), "y": ("row", ["u"])},
    "coupled": {"u": ("row", ["previous u", "previous v"]), "v": ("row", ["u", "previous y"]), "y": ("row", ["v"])},
    "shared": {"s": (None, []), "u": ("row", ["s", "previous u"]), "y": ("row", ["u", "s"])},
    "groups": {"s": (None, []), "c": ("g", ["s"]), "y": ("row", ["c"])},
    "nested": {"c": ("g", []), "u": ("row", ["c"]), "y": ("row", ["u", "c"])},
}
GROUPS = ["p", "q", "p", "r", "q"]


def draw_table(rng, depth, has_zeros):
    if depth:
        return {state: draw_table(rng, depth - 1, has_zeros) for state in STATES}
    probability = 1 if has_zeros and rng.random() < 0.3 else int(rng.integers(1, 10)) / 10
    return {"a": probability}


def build_plated_and_unrolled(structure, rng, has_zeros):
    """Return a spec with plates, and the equivalent spec with one variable for each element."""
    labels, plated, unrolled = {None: [None], "g": ["p", "q", "r"], "row": range(ROW_COUNT)}, {}, {}

    def format_element_key(reference, plate, label):
        name = reference.removeprefix("previous ")
        if structure[name][0] is None:
            return name
        if structure[name][0] == "row":
            return f"{name}_{label - (name != reference)}"
        return f"{name}_{GROUPS[label] if plate == 'row' else label}"

    for name, (plate, given) in structure.items():
        table, first = draw_table(rng, len(given), has_zeros), draw_table(rng, 0, False)
        reads_previous = any("previous" in parent for parent in given)
        plated[name] = {"states": STATES, "given": given, "p": table} | ({"per": plate} if plate else {})
        if reads_previous:
            plated[name]["first"] = first if all("previous" in parent for parent in given) else {"else": first}
        for label in labels[plate]:
            is_initial = reads_previous and label == 0
            cpd = (
                {"p": first}
                if is_initial
                else {"given": [format_element_key(parent, plate, label) for parent in given], "p": table}
            )
            unrolled[format_element_key(name, plate, label)] = {"states": STATES, **cpd}
    return plated, unrolled


@pytest.mark.parametrize("name", STRUCTURES)
@pytest.mark.parametrize("seed", range(4))
def test_plated_model_matches_unrolled_network(name, seed):
    rng = np.random.default_rng(seed)
    plated, unrolled = build_plated_and_unrolled(STRUCTURES[name], rng, has_zeros=seed > 1)
    data = {"y": ["a", None, "a", "a" if seed > 1 else "b", None]} | (
        {"u": [None, None, "a", None, None]} if "u" in plated and seed % 2 else {}
    )
    observe = {f"{column}_{k}": state for column, states in data.items() for k, state in enumerate(states) if state}
    soft = {"likelihood": {"a": 0.9, "b": 0.2}}
    expected = solve_spec(unrolled, fractions=True, observe=observe | {"y_1": soft})
    data |= {"g": GROUPS} if "c" in plated else {}
    scenario = build_scenario(plated, data, observe={"y[1]": soft})
    actual, rational = bp.solve(scenario), bp.solve(scenario, fractions=True)
    assert actual.log_evidence == pytest.approx(expected.log_evidence)
    assert rational.evidence_probability == expected.evidence_probability
    keys = {key: key.replace("_", "[") + "]" * ("_" in key) for key in unrolled}
    for unrolled_key, plated_key in keys.items():
        assert rational[plated_key] == expected[unrolled_key]
        assert actual[plated_key] == pytest.approx({state: float(p) for state, p in expected[unrolled_key].items()})
    pair = ["y_4", next(iter(keys))]
    assert actual.joint(*map(keys.get, pair)) == pytest.approx({k: float(p) for k, p in expected.joint(*pair).items()})


def declare_hmm(stay_a, stay_b):
    transitions = {"a": {"a": stay_a}, "b": {"b": stay_b}}
    return {
        "z": {"per": "row", "states": STATES, "given": "previous z", "first": {"a": 0.5, "b": 0.5}, "p": transitions},
        "y": {"per": "row", "given": "z", "dist": {"a": "Normal(mu=-1)", "b": "Normal(mu=1)"}},
    }


def test_chain_with_unknown_parameter_and_forecast():
    y, paths = np.random.default_rng(0).normal(size=13), np.array(list(product([-1, 1], repeat=14)))
    stays = (np.diff(paths) == 0).sum(axis=1)
    weights = special.beta(1 + stays, 14 - stays) / 2 * stats.norm.pdf(y, paths[:, :-1]).prod(axis=1)
    posterior = solve_spec({"stay": "Uniform()", **declare_hmm("stay", "stay")}, {"y": [*y, None]})
    assert posterior["stay"].mean == pytest.approx(np.average((1 + stays) / 15, weights=weights))
    assert posterior["z"].array[:, 1] == pytest.approx(np.average(paths > 0, weights=weights, axis=0))
    assert posterior["y[13]"].cdf(0.4) == pytest.approx(np.average(special.ndtr(0.4 - paths[:, -1]), weights=weights))
    assert posterior.log_evidence == pytest.approx(np.log(weights.sum()))


def test_long_chain_matches_forward_backward():
    y, transitions = np.random.default_rng(0).normal(size=30_000), np.array([[0.9, 0.1], [0.3, 0.7]])
    emissions = stats.norm.pdf(y[:, None], [-1, 1])
    forward, backward, log_evidence, predicted = (
        np.empty_like(emissions),
        np.ones_like(emissions),
        0,
        np.array([0.5, 0.5]),
    )
    for t, emission in enumerate(emissions):
        log_evidence, forward[t] = (
            log_evidence + np.log(predicted @ emission),
            predicted * emission / (predicted @ emission),
        )
        predicted = forward[t] @ transitions
    for t in range(len(y) - 1, 0, -1):
        backward[t - 1] = transitions @ (emissions[t] * backward[t]) / backward[t].sum() / emissions[t].sum()
    posterior = solve_spec(declare_hmm(0.9, 0.7), {"y": y})
    assert posterior.log_evidence == pytest.approx(log_evidence, rel=1e-12)
    assert np.abs(posterior["z"].array[:, 0] - (forward * backward)[:, 0] / (forward * backward).sum(1)).max() < 1e-12


def test_chain_marginal_after_intermediate_underflow():
    posterior = solve_spec(declare_hmm(0.99, 1), {"y": [5] * 200 + [-5] * 400})
    assert posterior["z[100]"]["a"] == pytest.approx(1)


def test_viterbi_path_matches_enumeration():
    y, paths = np.random.default_rng(1).normal(size=17), np.array(list(product([0, 1], repeat=17)))
    log_joint = (
        np.log([[0.8, 0.2], [0.3, 0.7]])[paths[:, :-1], paths[:, 1:]].sum(1) - ((y - 2 * paths + 1) ** 2).sum(1) / 2
    )
    best = solve_spec(declare_hmm(0.8, 0.7), {"y": y}).most_probable()
    assert list(best.values()) == [STATES[k] for k in paths[log_joint.argmax()]]
    assert best.log_probability == pytest.approx(log_joint.max() - special.logsumexp(log_joint))


def test_mixture_with_unknown_weight_and_means():
    y = np.array([-2, -1.5, 2, 2.2, 3, 1])
    observation = {"per": "row", "given": "z", "dist": {"a": "Normal(mu=low)", "b": "Normal(mu=high)"}}
    variables = {"w": "Uniform()", "low": "Normal(mu=-1, sigma=3)", "high": "Normal(mu=1, sigma=3)"}
    posterior = solve_spec(
        variables | {"z": {"per": "row", "states": STATES, "p": {"a": "w"}}, "y": observation}, {"y": y}
    )
    labels = np.array(list(product([True, False], repeat=6)))
    weights = [
        special.beta(1 + a.sum(), 7 - a.sum())
        * stats.multivariate_normal.pdf(y, 1 - 2 * a, np.eye(6) + 9 * (a == a[:, None]))
        for a in labels
    ]
    assert posterior["z"].array[:, 0] == pytest.approx(np.average(labels, weights=weights, axis=0))
    assert posterior["low"].mean == pytest.approx(
        np.average((labels @ y - 1 / 9) / (labels.sum(1) + 1 / 9), weights=weights)
    )
    assert posterior.error == 0


def test_merged_rows_match_closed_form():
    test = {"per": "row", "states": ["pos", "neg"], "given": "ill", "p": {"a": {"pos": 0.9}, "b": {"pos": 0.05}}}
    variables = {
        "prevalence": "Uniform()",
        "ill": {"per": "row", "states": STATES, "p": {"a": "prevalence"}},
        "test": test,
    }
    posterior = solve_spec(variables, {"test": ["pos"] * 1200 + ["neg"] * 8800}, ask=["prevalence"])
    positive = stats.beta(1201, 8801)
    assert posterior["prevalence"].cdf(0.08) == pytest.approx(positive.cdf(0.05 + 0.85 * 0.08))
    assert posterior.log_evidence == pytest.approx(special.betaln(1201, 8801) - np.log(0.85), abs=1e-8)


@pytest.mark.parametrize("fractions", [False, True])
def test_map_value_of_bounded_count(fractions):
    # The serial number 6 has probability 1 / n in a population of size n >= 6.
    variables = {"n": "DiscreteUniform(lower=3, upper=8)", "seen": "DiscreteUniform(lower=1, upper=n)"}
    best = solve_spec(variables, fractions=fractions, observe={"seen": 6}).most_probable()
    assert best == {"n": "6"}
    assert best.probability == pytest.approx((1 / 6) / (1 / 6 + 1 / 7 + 1 / 8))
