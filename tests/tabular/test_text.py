import numpy as np
import pandas as pd
import pytest

from bayesppl.tabular.text import convert_to_text, match_state


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("010", "010"),
        (True, "true"),
        (np.False_, "false"),
        (1.0, "1"),
        (np.float32(0.1), "0.1"),
        (10, "10"),
        (None, ""),
        (float("nan"), ""),
        (pd.NA, ""),
        (pd.Timestamp("2024-03-01"), "2024-03-01"),
    ],
)
def test_convert_to_text(value, expected):
    assert convert_to_text(value) == expected


@pytest.mark.parametrize(
    ("value", "states", "expected"),
    [
        ("Aa", ["AA", "Aa", "aa"], 1),
        (" Aa ", ["AA", "Aa", "aa"], 1),
        ("aA", ["AA", "Aa", "aa"], None),
        ("DARK\u00a0 blue\u200b", ["red", "dark blue"], 1),
        ("cafe\u0301", ["tea", "café"], 1),
        ("don\u2019t know", ["yes", "don't know"], 1),
        (1.0, ["0", "1"], 1),
        ("1.0", ["1", "1.0"], 1),
        ("2,5", ["1.5", "2.5"], 1),
        ("1,000", ["1", "2"], None),
        (10, ["010", "020"], 0),
        (10, ["010", "0010"], None),
        (True, ["false", "true"], 1),
        (True, ["0", "1"], 1),
        (False, ["yes", "no"], 1),
        (1, ["TRUE", "FALSE"], 0),
        (0.0, ["True", "False"], 1),
        (1, ["yes", "no"], None),
        (1, ["red", "other"], None),
        ("'=a+b", ["c", "=a+b"], 1),
        ("5", ["<5", ">5"], None),
    ],
)
def test_match_state_requires_unique_match(value, states, expected):
    assert match_state(value, states) == expected
