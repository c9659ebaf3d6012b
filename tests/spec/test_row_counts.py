"""Aggregated rows give the posterior of the same rows written out."""

from fractions import Fraction

import pytest

import bayesppl as bp

UNIFORM, NORMAL = {"dist": "Uniform()"}, {"dist": "Normal()"}
MODELS = {
    "conjugate": ({"p": UNIFORM, "y": {"per": "row", "dist": "Binomial(n=3, p=p)"}}, [0, 1, 3, 2]),
    "censored": ({"p": NORMAL, "y": {"per": "row", "dist": "Normal(mu=p * x)"}}, [">1 <=2", 0.5, "<0", ">3"]),
    "latent class": (
        {
            "p": UNIFORM,
            "z": {"per": "row", "dist": "Bernoulli(p=p)"},
            "rate": {"per": "row", "is": "0.5 + z * x"},
            "y": {"per": "row", "dist": "Poisson(mu=rate)"},
        },
        [0, 3, 1, 7],
    ),
    "continuous latent": (
        {"p": NORMAL, "z": {"per": "row", "dist": "Normal(mu=p)"}, "y": {"per": "row", "dist": "Normal(mu=z)"}},
        [0.1, 2, -1, 5],
    ),
    "sum over rows": ({"p": NORMAL, "y": {"per": "row", "dist": "Normal(mu=p * (x - mean(x)))"}}, [0.1, 2, -1, 5]),
}


def build_spec(name, counts):
    variables, cells = MODELS[name]
    rows = [{"x": x, "y": y, "count": count} for x, y, count in zip((1, 2, 3, 1), cells, counts, strict=True)]
    return {"variables": variables, "data": rows, "row_counts": "count", "ask": "p"}


@pytest.mark.parametrize("name", MODELS)
def test_posterior_equals_that_of_written_out_rows(name):
    spec = build_spec(name, (7, 1, 3, 0))
    rows = [{"x": row["x"], "y": row["y"]} for row in spec["data"] for _ in range(row["count"])]
    expected = bp.solve(bp.Scenario.from_dict(spec | {"data": rows, "row_counts": None}))
    actual = bp.solve(bp.Scenario.from_dict(bp.Scenario.from_dict(spec).to_dict()))
    assert (actual["p"].mean, actual.log_evidence) == pytest.approx((expected["p"].mean, expected.log_evidence))
    if name == "latent class":
        assert actual["z[2]"].mean == pytest.approx(expected["z[8]"].mean)


def test_fractions_with_latent_variables():
    variables = {
        "p": UNIFORM,
        "z": {"per": "row", "dist": "Bernoulli(p=p)"},
        "y": {"per": "row", "dist": "Bernoulli(p=z / 2)"},
    }
    scenario = bp.Scenario.from_dict({"variables": variables, "data": [{"y": 0, "n": 3}], "row_counts": "n"})
    assert bp.solve(scenario, fractions=True).evidence_probability == Fraction(15, 32)  # The integral of (1 - p/2)^3.


def test_large_counts_are_not_written_out():
    posterior = bp.solve(bp.Scenario.from_dict(build_spec("conjugate", (10**12, 10**12, 10**12, 0))))
    assert posterior["p"].mean == pytest.approx(4 / 9)
    assert bp.Scenario.from_dict(build_spec("latent class", (10**12, 1, 1, 1))).data.row_count == 4


@pytest.mark.parametrize(
    ("name", "counts", "message"),
    [
        ("conjugate", (1, 2.5, 1, 1), r"data\[1\], column count: a row count must be an integer"),
        ("conjugate", (1, 1, None, 1), r"data\[2\], column count"),
        ("conjugate", (0, 0, 0, 0), "every count in the column count is 0"),
        ("continuous latent", (10**9, 1, 1, 1), "z is unobserved .* so the rows must be written out"),
    ],
)
def test_invalid_counts_are_reported(name, counts, message):
    with pytest.raises(bp.BayespplError, match=message):
        bp.Scenario.from_dict(build_spec(name, counts))


def test_unused_count_column_notice(caplog):
    bp.Scenario.from_dict(build_spec("conjugate", (1, 2, 3, 4)) | {"row_counts": None})
    assert "add `row_counts: count`" in caplog.text
