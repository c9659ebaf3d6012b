"""Scenarios that are intractable for exact inference, with evidence simulated from the scenario itself."""

import numpy as np

import bayesppl as bp
from bayesppl.spec.parser.cpt_arrays import TableEntry
from tests.bnlearn import sample_forward

STATES = ("yes", "no")
WEAK_AGREEMENT, STRONG_AGREEMENT = 0.6, 0.95


def build_grid(side, agreement, rng, observed_fraction=0.1):
    """Build a binary grid in which each node has its upper and left neighbors as parents.

    If the parents agree, the node matches them with probability `agreement`. A fraction `observed_fraction` of
    the nodes is observed, as is the last node, so that no node is barren.
    """
    transition, tables = np.array([[agreement, 1 - agreement], [1 - agreement, agreement]]), []
    weights = (np.full(2, 0.5), transition, (transition[:, None] + transition[None, :]) / 2)
    for row, column in np.ndindex(side, side):
        parents = [f"x{r}_{c}" for r, c in ((row - 1, column), (row, column - 1)) if min(r, c) >= 0]
        tables.append(TableEntry(f"x{row}_{column}", STATES, tuple(parents), weights[len(parents)]))
    scenario = bp.Scenario.from_tables(tables)
    assignment = sample_forward(scenario, 1, rng)
    observed = [table.name for table in tables if rng.random() < observed_fraction or table is tables[-1]]
    return scenario.observe({name: STATES[assignment[name][0]] for name in observed})


def build_diagnosis_network(disease_count, symptom_count, rng, cause_count=20):
    """Build a two-layer noisy-or network of rare diseases and fully observed symptoms."""
    priors = rng.uniform(0.01, 0.1, disease_count).round(3)
    is_present = rng.random(disease_count) < priors
    variables = {f"d{k}": {"states": list(STATES), "p": {"yes": float(p)}} for k, p in enumerate(priors)}
    observe = {}
    for k in range(symptom_count):
        causes, strengths = (
            rng.choice(disease_count, cause_count, replace=False),
            rng.uniform(0.05, 0.6, cause_count).round(3),
        )
        noisy_or = {"causes": {f"d{d}": float(s) for d, s in zip(causes, strengths, strict=True)}, "leak": 0.02}
        variables[f"f{k}"] = {"states": list(STATES), "noisy_or": noisy_or}
        observe[f"f{k}"] = STATES[int(rng.random() < 0.98 * np.prod(1 - strengths[is_present[causes]]))]
    return bp.Scenario.from_dict({"variables": variables, "observe": observe})
