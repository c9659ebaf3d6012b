"""The network that samples/ stores in every format, and order-independent comparison of networks."""

from pathlib import Path

import numpy as np

from bayesppl.spec.parser.cpt_arrays import TableEntry
from bayesppl.spec.scenario import Scenario

SAMPLES = Path(__file__).parent / "samples"
NAMED_FORMAT_EXTENSIONS = ["bif", "xml", "net", "xdsl"]
# P(grass=wet | season, rain), with axes (season, rain).
WET_PROBABILITIES = np.array([[0.9, 0.3], [0.7, 0.1], [0.95, 0.4]])
ENTRIES = [
    TableEntry("rain", ("yes", "no"), (), np.array([0.2, 0.8])),
    TableEntry("season", ("spring", "summer", "winter"), (), np.array([0.5, 0.3, 0.2])),
    TableEntry(
        "grass", ("wet", "dry"), ("season", "rain"), np.stack([WET_PROBABILITIES, 1 - WET_PROBABILITIES], axis=-1)
    ),
]


def build_lawn_scenario():
    return Scenario.from_tables(ENTRIES, "Lawn")


def get_probabilities_by_name(scenario):
    """Map (variable, state, set of parent assignments) to its probability."""
    probabilities = {}
    for name, variable in scenario.variables.items():
        for index in np.ndindex(variable.cpd.values.shape):
            row = frozenset(
                (parent.name, parent.states[state_index])
                for parent, state_index in zip(variable.cpd.given, index[:-1], strict=True)
            )
            probabilities[name, variable.states[index[-1]], row] = variable.cpd.values[index]
    return probabilities


def assert_same_network(actual, expected, tolerance=1e-14):
    actual, expected = get_probabilities_by_name(actual), get_probabilities_by_name(expected)
    assert actual.keys() == expected.keys()
    np.testing.assert_allclose([actual[key] for key in expected], list(expected.values()), rtol=0, atol=tolerance)


def write_edited_sample(directory, sample, old_text, new_text):
    """Copy a sample file to `directory`, replacing the first occurrence of `old_text`."""
    text = (SAMPLES / sample).read_text()
    assert old_text in text
    path = directory / sample
    path.write_text(text.replace(old_text, new_text, 1), encoding="utf-8")
    return path
