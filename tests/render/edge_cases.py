"""Scenarios with special characters in their names, or with sizes that exceed the display limits."""

from importlib.util import find_spec

import numpy as np
import pytest

import bayesppl as bp
from tests import bnlearn

MATH, SCRIPT, RICH, ESCAPE, WIDE = "$a^$", "<script>document.title='run'</script>", "[bold]x", "\x1b[31mred", "雨の日"
LONG = "a variable with a very long name that goes on and on " * 3 + "to the end"
TITLE = f"</title></h1>{SCRIPT} <img src=x onerror=alert(1)> {MATH} {ESCAPE}"


def load_edge_case(name):
    return bnlearn.load_network(name) if find_spec("pgmpy") else pytest.skip("the networks come with pgmpy")


def build_special_character_scenario():
    return bp.Scenario.from_dict({
        "title": TITLE,
        "description": f"</p>{SCRIPT}",
        "variables": {
            MATH: {"counts": {SCRIPT: 3, RICH: 2, "_hidden": 1, WIDE: 1}},
            LONG: {"states": [ESCAPE, LONG], "given": MATH, "p": {SCRIPT: {ESCAPE: 0.9}, "else": {ESCAPE: 0.2}}},
            SCRIPT: {"states": [MATH, WIDE], "given": MATH, "p": {RICH: {MATH: 0.7}, "else": {MATH: 0.4}}},
            WIDE: {"states": [LONG, "\\$"], "given": LONG, "p": {ESCAPE: {LONG: 1e-30}, "else": {LONG: 1e-20}}},
        },
        "observe": {LONG: ESCAPE, SCRIPT: MATH},
        "ask": [MATH, WIDE],
    })  # fmt: skip


def build_large_scenario():
    """A cause with 60 states, and 300 effects of which 100 are observed."""
    rng = np.random.default_rng(0)
    causes = [f"cause {k}" for k in range(60)]
    effects = {
        f"effect {k}": {
            "states": ["yes", "no"],
            "given": "cause",
            "p": {c: {"yes": rng.uniform(0.4, 0.6)} for c in causes},
        }
        for k in range(300)
    }
    observe = dict.fromkeys(list(effects)[:100], "yes")
    return bp.Scenario.from_dict(
        {"variables": {"cause": {"states": causes, "counts": 1}} | effects, "observe": observe}
    )


def sample_marginals(scenario, count=4000, seed=0):
    """Return two chains of the asked variables, each drawn from its own marginal."""
    rng, posterior = np.random.default_rng(seed), bp.solve(scenario)
    return {
        name: rng.choice(len(answer), (2, count), p=list(answer.values()))
        if isinstance(answer, dict)
        else answer.quantile(rng.random(2 * count)).reshape(2, count)
        for name, answer in posterior.items()
    }
