"""Consistency of the JSON Schema with the spec loader."""

import copy
import json
import re
from importlib.resources import files
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft7Validator

from bayesppl.errors import BayespplError
from bayesppl.formats.registry import load
from bayesppl.spec.scenario import Scenario
from tests.reference import networks, queries

SCHEMA_TEXT = files("bayesppl.formats").joinpath("spec.schema.json").read_text()
SCHEMA = json.loads(SCHEMA_TEXT)
VALIDATOR = Draft7Validator(SCHEMA)
MODELS = sorted((Path(__file__).parents[2] / "models").glob("*.yaml"))
COMPLETE_SPEC = {
    "title": "Every key",
    "description": "except those of sequences and cases",
    "variables": {
        "flu": {"states": ["yes", "no"], "p": {"yes": "1/10"}},
        "season": {"counts": {"warm": 3, "cold": 1}, "description": "of the year"},
        "fever": {"states": ["yes", "no"], "noisy_or": {"causes": {"flu": 0.8}, "leak": "1%"}},
        "coat": {"given": "season", "is": {"warm": "off", "else": "on"}},
        "cough": {"states": ["a", "b"], "given": ["flu"], "p": {"yes": {"a": 0.5}}, "marginal": {"a": 0.2}},
        "mood": {"states": ["up", "down"], "dirichlet": 1},
        "heat": {"given": "flu", "dist": {"yes": "Normal(mu=39, sigma=1)", "no": "Normal(mu=37, sigma=1)"}},
        "reading": {"per": "row", "dist": "Normal(mu=heat, sigma=1)"},
    },
    "data": [{"reading": 38}],
    "observe": {
        "flu": {"likelihood": {"yes": 2, "no": 1}},
        "fever": {"target": {"yes": 0.5}},
        "cough": {"one_of": ["a"]},
        "mood": {"repeated": {"up": 3}},
        "heat": {"above": 36, "at_most": 42},
    },
    "do": {"coat": "on"},
    "ask": ["flu", "mood.p"],
}


def iter_key_paths(value, path=()):
    yield path
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        yield from iter_key_paths(child, (*path, key))


def replace_value(path, value):
    spec = container = copy.deepcopy(COMPLETE_SPEC)
    for key in path[:-1]:
        container = container[key]
    container[path[-1]] = value
    return spec


def is_loadable(spec):
    try:
        Scenario.from_dict(spec)
    except BayespplError:
        return False
    return True


def test_schema_is_valid_and_accepts_complete_spec():
    Draft7Validator.check_schema(SCHEMA)
    VALIDATOR.validate(COMPLETE_SPEC)
    Scenario.from_dict(COMPLETE_SPEC)


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_bundled_models_are_valid(path):
    VALIDATOR.validate(json.loads(json.dumps(yaml.safe_load(path.read_text(encoding="utf-8")))))
    VALIDATOR.validate(load(path).to_dict())


@settings(max_examples=30)
@given(st.data())
def test_generated_specs_are_valid(data):
    network = data.draw(networks())
    observe, do = data.draw(queries(network))
    spec = network.to_spec(observe=observe, do=do)
    VALIDATOR.validate(spec)
    VALIDATOR.validate(Scenario.from_dict(spec).to_dict())


@pytest.mark.parametrize("value", [None, True, -1, 0.5, 7, "", "x", "1/2", [], ["a"], [{}], {}, {"x": 1}], ids=repr)
def test_schema_accepts_edits_that_loader_accepts(value):
    edits = {path: replace_value(path, value) for path in iter_key_paths(COMPLETE_SPEC) if path}
    assert [path for path, spec in edits.items() if is_loadable(spec) and not VALIDATOR.is_valid(spec)] == []


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (("variables",), {}),
        (("variables", "flu", "p"), [0.1, 0.9]),
        (("variables", "flu", "p", "yes"), 1.5),
        (("variables", "flu", "states"), "yes"),
        (("variables", "season", "counts", "warm"), "many"),
        (("variables", "fever", "noisy_or", "causes", "flu"), 2),
        (("observe", "cough"), [{"a": "b"}]),
        (("observe", "heat", "above"), "warm"),
        (("do", "coat"), {"one_of": ["on"]}),
    ],
)
def test_schema_and_loader_reject_invalid_values(path, value):
    assert not VALIDATOR.is_valid(replace_value(path, value))
    assert not is_loadable(replace_value(path, value))


@pytest.mark.parametrize(
    ("path", "subschema"),
    [
        ((), SCHEMA),
        (("variables", "flu"), SCHEMA["definitions"]["variable"]),
        (("variables", "fever", "noisy_or"), SCHEMA["definitions"]["variable"]["properties"]["noisy_or"]),
        (("observe", "flu"), SCHEMA["definitions"]["evidence"]),
    ],
)
def test_schema_and_loader_have_same_keys(path, subschema):
    spec = replace_value((*path, "zzz"), 1)
    assert not VALIDATOR.is_valid(spec)
    with pytest.raises(BayespplError) as error_info:
        Scenario.from_dict(spec)
    assert set(re.search("The keys here: (.*)", str(error_info.value))[1].split(", ")) == set(subschema["properties"])


def test_distribution_examples_are_valid():
    examples = SCHEMA["definitions"]["variable"]["properties"]["dist"]["examples"]
    spec = {"variables": {f"x{index}": {"dist": text} for index, text in enumerate(examples)}}
    VALIDATOR.validate(spec)
    assert len(Scenario.from_dict(spec).variables) == len(examples) > 0
