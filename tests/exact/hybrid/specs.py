"""Shorthand constructors for the scenarios of the hybrid solver's tests."""

import pandas as pd

import bayesppl as bp


def declare_per_row(dist):
    return {"per": "row", "dist": dist}


def declare_derived(expression):
    return {"is": expression}


def build_scenario(variables, data=None, **spec_keys):
    """Build a scenario. A string in `variables` is a `dist`, and `data` maps column names to values."""
    spec = {
        "variables": {
            name: {"dist": declaration} if isinstance(declaration, str) else declaration
            for name, declaration in variables.items()
        },
        **spec_keys,
    }
    return bp.Scenario.from_dict(spec if data is None else {**spec, "data": pd.DataFrame(data)})


def solve_spec(variables, data=None, fractions=False, **spec_keys):
    return bp.solve(build_scenario(variables, data, **spec_keys), fractions=fractions)
