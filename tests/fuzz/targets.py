"""Fuzz targets: each parser as a function of bytes, with its seed corpus."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from bayesppl.errors import BayespplError
from bayesppl.formats import bif, dne, dsc, net, uai, xdsl, xmlbif
from bayesppl.formats.registry import load
from bayesppl.spec.scenario import Scenario

PROJECT_ROOT = Path(__file__).parents[2]
SAMPLES = PROJECT_ROOT / "tests" / "formats" / "samples"
LAWN_SCENARIO = uai.read_network(SAMPLES / "lawn.uai")
EXPRESSIONS = [
    b"Normal(mu=2 * x - n / 3, sigma=exp(-x ** 2) + 10%)",
    b'where(colour == "red" and not n > 2 or 0 < x <= 1e-3, log(abs(x)), sqrt(logistic(`x`)))',
    b"Binomial(n=4, p=(n + 1) / 5)",
    b"colour != 'blue'",
    b"2 ** n / (n - 1)",
    b"previous(x) + row",
]
PLAIN_BIF = b"""network unknown { }
variable a { type discrete [ 2 ] { x, y }; }
variable b { type discrete [ 2 ] { u, v }; }
probability ( a ) { table 0.1, 0.9; }
probability ( b | a ) { (x) 0.2, 0.8; (y) 0.3, 0.7; }
"""
FACTOR_SPEC = b"""variables: {a: {states: [x, y]}, b: {states: [u, v]}}
factors: [{scope: [a, b], weights: {x: {u: 2, v: 0}, else: 1}}, {scope: [], weights: 3}]
"""
DECISION_SPEC = b"""variables:
  a: {p: {x: 0.5, y: 0.5}}
  d: {decision: [go, stay], given: a}
  u: {given: [d, a], utility: {go: {x: -1, y: 2}, stay: 0}}
  total: {utility: 2 * u}
"""


class FuzzTarget(NamedTuple):
    parse_input: Callable[[bytes, Path], object]
    load_seeds: Callable[[], list[bytes]]


def decode_text(content: bytes) -> str:
    return content.decode(errors="replace")


def read_files(directory: Path, pattern: str) -> list[bytes]:
    return [path.read_bytes() for path in sorted(directory.glob(pattern))]


def parse_bif(content: bytes, _: Path) -> None:
    """Differential check: the bulk parser and the statement parser must return the same tables."""
    bulk_scenario = bif.parse_network(decode_text(content), "f")
    with mock.patch.object(bif, "_parse_table_in_bulk", return_value=None):
        statement_scenario = bif.parse_network(decode_text(content), "f")
    for name, variable in bulk_scenario.variables.items():
        assert (variable.cpd.values == statement_scenario.variables[name].cpd.values).all()


def parse_spec(content: bytes, directory: Path) -> object:
    # A spec can reference a data file. Skip inputs that could name a path outside the temporary directory.
    if b"\\" in content or any(
        path_prefix in content for path_prefix in (b" /", b'"/', b"'/", b"\t/", b"\n/", b"../", b"~")
    ):
        return None
    (directory / "input.yaml").write_bytes(content)
    return load(directory / "input.yaml").to_dict()


def parse_expression(content: bytes, _: Path) -> None:
    inputs = {
        "x": {"dist": "Normal(mu=0, sigma=1)"},
        "n": {"dist": "Binomial(n=3, p=0.5)"},
        "colour": {"counts": {"red": 1, "blue": 2}},
    }
    expression_text = decode_text(content)
    for definition in (
        {"is": expression_text},
        {"dist": expression_text},
        {"states": ["a", "b"], "p": {"a": expression_text}},
    ):
        with contextlib.suppress(BayespplError):
            Scenario.from_dict({"variables": {**inputs, "y": definition}})


TARGETS = {
    "bif": FuzzTarget(parse_bif, lambda: [PLAIN_BIF, *read_files(SAMPLES, "*.bif")]),
    "xmlbif": FuzzTarget(lambda content, _: xmlbif.parse_network(content, "f"), lambda: read_files(SAMPLES, "*.xml")),
    "net": FuzzTarget(
        lambda content, _: net.parse_network(decode_text(content), "f"), lambda: read_files(SAMPLES, "*.net")
    ),
    "xdsl": FuzzTarget(lambda content, _: xdsl.parse_network(content, "f"), lambda: read_files(SAMPLES, "*.xdsl")),
    "uai": FuzzTarget(
        lambda content, _: uai.parse_network(decode_text(content), "f"), lambda: read_files(SAMPLES, "*.uai")
    ),
    "dsc": FuzzTarget(
        lambda content, _: dsc.parse_network(decode_text(content), "f"), lambda: read_files(SAMPLES, "*.dsc")
    ),
    "dne": FuzzTarget(
        lambda content, _: dne.parse_network(decode_text(content), "f"), lambda: read_files(SAMPLES, "*.dne")
    ),
    "evid": FuzzTarget(
        lambda content, _: LAWN_SCENARIO.observe(uai.parse_evidence(decode_text(content), "f", LAWN_SCENARIO)),
        lambda: [b"2 0 1 2 2\n", b"1\n1 2 0 # one sample\n"],
    ),
    "spec": FuzzTarget(
        parse_spec, lambda: [FACTOR_SPEC, DECISION_SPEC, *read_files(PROJECT_ROOT / "models", "*.yaml")]
    ),
    "expression": FuzzTarget(parse_expression, lambda: EXPRESSIONS),
}


def run_target(target: FuzzTarget, content: bytes, directory: Path) -> None:
    with contextlib.suppress(BayespplError):
        target.parse_input(content, directory)
