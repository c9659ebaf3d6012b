import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import bayesppl as bp
from bayesppl.formats.spec_yaml import format_spec, parse_yaml
from tests.reference import networks


def test_scalars_are_parsed_as_strings():
    scalars = ["yes", "no", "on", "010", "4_5", "1:30", "null", "1.50", "2027-01-04"]
    assert parse_yaml(f"[{', '.join(scalars)}]") == scalars


def test_json_null_and_tabs():
    assert parse_yaml('{\n\t"a": null,\n\t"b": ["null", 1.0]\n}', "s.json") == {"a": None, "b": ["null", "1.0"]}


def test_json_escapes():
    scalars = ["\N{CLOUD WITH RAIN}", r"\ud83c\udf27", "é/"]
    assert parse_yaml(json.dumps(scalars), "s.json") == scalars


def test_anchors_and_merges():
    assert parse_yaml("a: &t {x: 1, y: 2}\nb: {y: 3, <<: *t}\nc: {<<: *t, x: 4}") == {
        "a": {"x": "1", "y": "2"},
        "b": {"x": "1", "y": "3"},
        "c": {"x": "4", "y": "2"},
    }


BILLION_LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{k}: &a{k} [*a{k - 1}, *a{k - 1}]\n" for k in range(1, 60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: !!python/object/apply:os.system [x]", "s.yaml:2: a spec takes no YAML tags"),
        ("[" * 101 + "]" * 101, "limit of 100 levels"),
        ("[" * 100_000, "limit of 100 levels"),
        (BILLION_LAUGHS, "aliases expand to more than the limit"),
        ("a: &a [*a]", "refers to no earlier"),
        ("a: 1\n---\nb: 2", "second document"),
        ("a:\n\tb: 1", "s.yaml:2: .*indent with spaces"),
        ("a: 1\nask: [weather[0]]", "s.yaml:2: .*in quotes"),
        ("a:\xa01\nb: 2", "no-break spaces"),
        ("```yaml\na: 1", "Markdown"),
        ("a: \x00", "control characters"),
    ],
    ids=range(11),
)
def test_invalid_yaml_is_rejected(text, message):
    with pytest.raises(bp.BayespplError, match=message):
        parse_yaml(text, "s.yaml")


@given(st.text("ab:,-{}[]&*<?'\" \n#|", max_size=30))
def test_arbitrary_text_raises_only_bayesppl_error(text):
    with contextlib.suppress(bp.BayespplError):
        assert isinstance(parse_yaml(text), dict | list | str | None)


SPECIAL_NAMES = st.sampled_from(
    ["<<", "null", "~", "a: b", " a", "#", "1e3", "'", "a\nb", "é,", "[", "else", "previous x", "-"]
)


@given(networks(names=SPECIAL_NAMES, state_names=SPECIAL_NAMES))
def test_yaml_round_trip_with_special_names(network):
    scenario = bp.Scenario.from_dict(network.to_spec())
    assert bp.Scenario.from_dict(parse_yaml(format_spec(scenario))).to_dict() == scenario.to_dict()
