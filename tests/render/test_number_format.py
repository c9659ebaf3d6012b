import math
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bayesppl.analysis.probability_value import ProbabilityValue
from bayesppl.render.number_format import (
    format_column,
    format_decimal_distribution,
    format_from_log,
    format_number,
    format_number_at_scale,
    format_probabilities,
    format_probability,
)


@pytest.mark.parametrize(
    ("p", "text"),
    [
        (0, "0"),
        (1, "1"),
        (2 / 3, "0.6667"),
        (3.2e-7, "3.2e-07"),
        (9.99e-8, "1.0e-07"),
        (1 - 3.2e-7, "1 - 3.2e-07"),
        (Fraction(3, 10**5000), "3.0e-5000"),
        (1 - Fraction(3, 10**5000), "1 - 3.0e-5000"),
        (math.nan, "-"),
    ],
    ids=range(9),
)
def test_probability(p, text):
    assert format_probability(p) == text


@given(st.floats(0, 1, exclude_min=True, exclude_max=True))
def test_only_exact_bounds_print_as_0_or_1(p):
    text = format_probability(p)
    assert 0 < float(text.removeprefix("1 - ")) < 1


def test_complement_is_summed_from_other_states():
    assert format_probabilities([1.0, 1e-20, 2e-20]) == ["1 - 3.0e-20", "1.0e-20", "2.0e-20"]
    assert format_probabilities([1 - 1e-16, 0.0]) == ["1", "0"]
    assert format_decimal_distribution([ProbabilityValue(0.0), ProbabilityValue(-1000 * math.log(10))]) == [
        "1 - 1.0e-1000",
        "1.0e-1000",
    ]
    assert format_decimal_distribution([ProbabilityValue(0.0)]) == ["1"]


def test_column_uses_fractions_only_if_all_short():
    assert format_column([ProbabilityValue.from_number(Fraction(1, 3)), ProbabilityValue.from_number(Fraction(2))]) == [
        "1/3",
        "2",
    ]
    assert format_column(
        [ProbabilityValue.from_number(Fraction(1, 3)), ProbabilityValue.from_number(Fraction(12345, 54321))]
    ) == ["0.3333", "0.2273"]


def test_numbers():
    assert [format_number(value) for value in (None, -0.0, 123456.7, 0.000012345678)] == [
        "none",
        "0",
        "123457",
        "1.235e-05",
    ]
    assert format_number_at_scale(1000.02134, 0.003) == "1000.0213"
    assert format_from_log(2000 * math.log(0.5)) == "8.710e-603"
    assert format_from_log(math.log(0.999999)) == "1 - 1.0e-06"
