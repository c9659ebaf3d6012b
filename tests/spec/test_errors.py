"""A spec error reports the file, the line, the cause and the remedy."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bayesppl as bp
from bayesppl.api.examples import list_example_paths
from bayesppl.formats.spec_yaml import parse_yaml
from bayesppl.spec.parser.declarations import VARIABLE_KEYS
from bayesppl.utils.file_io import read_text

OFFICE = """\
variables:
  person:
    counts: {Alex: 3, Brenda: 1}
  sweater:
    states: [red, other]
    given: person
    p:
      Alex: {red: 2/5}
      Brenda: {red: 3/5}
observe: {sweater: red}
"""
BRENDA_ROW = "Brenda: {red: 3/5}"


def get_error_message(text):
    with pytest.raises(bp.BayespplError) as caught:
        bp.Scenario.from_dict(parse_yaml(text, "s.yaml"), "s.yaml").variables  # noqa: B018
    return str(caught.value)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            BRENDA_ROW,
            "Brenda: {red: 0.6, other: 0.5}",
            "s.yaml:9: sweater, given person=Brenda: probabilities add up to 1.1, not 1 (red 0.6, other 0.5)",
        ),
        (BRENDA_ROW, "Brenda: {red: -0.1}", "s.yaml:9: sweater, given person=Brenda: red: -0.1 is not a probability"),
        (BRENDA_ROW, "Brenda: {red: .nan}", "s.yaml:9: sweater, given person=Brenda: red: needs a number"),
        (BRENDA_ROW, "Brenda: {red: 1/0}", "s.yaml:9: sweater, given person=Brenda: red: the expression has no finite"),
        (BRENDA_ROW, "Brenda: {red: 0,6}", "s.yaml:9: '6' stands alone after a comma; write decimals with a point"),
        (BRENDA_ROW, "Brenda: {rde: 1}", "s.yaml:9: sweater, given person=Brenda: sweater has no state 'rde'; did you"),
        (
            BRENDA_ROW,
            "Brenda: [0.6, 0.4]",
            "s.yaml:9: sweater, given person=Brenda: needs a mapping such as {red: 0.4}",
        ),
        (BRENDA_ROW, "Alex: {red: 3/5}", "s.yaml:9: 'Alex' is given twice, here and on line 8"),
        (BRENDA_ROW, "Brend: {red: 3/5}", "s.yaml:9: sweater: person has no state 'Brend'; did you mean 'Brenda'?"),
        (BRENDA_ROW, "", "s.yaml:7: sweater: there is no row for person=Brenda; add it, or an `else`"),
        ("given: person", "given: persn", "s.yaml:6: sweater: there is no variable or column 'persn'; did you mean"),
        ("given: person", "givn: person", "s.yaml:6: sweater: there is no key 'givn'; did you mean 'given'?"),
        ("[red, other]", "[red, red]", "s.yaml:5: sweater: 'red' is listed twice"),
        ("sweater: red}", "sweater: rde}", "s.yaml:10: observe: sweater has no state 'rde'; did you mean 'red'?"),
        ("sweater: red}", "sweater: [red, other]}", "{one_of: [red, other]} if it is one of them, or {repeated:"),
        ("sweater: red}", "person: {repeated: [Alex]}}", "person cannot be `repeated`, since sweater depends on it"),
        ("sweater: red}", "sweater: {likelihood: {red: 1}}}", "s.yaml:10: sweater: there is no number for other"),
        ("observe: {", "do: {sweater: other}\nobserve: {", "sweater is set by `do` but observed otherwise"),
        ("    counts", "    given: sweater\n    counts", "cycle person -> sweater -> person; remove one"),
        ("counts: {Alex: 3, Brenda: 1}", "counts: {Alex: 0, Brenda: 0}", "s.yaml:3: person: every count is 0"),
        ("counts: {Alex: 3, Brenda: 1}", "states: [Alex, Brenda]", "s.yaml:2: person: has no table; give it `p`"),
        (
            f"  {BRENDA_ROW}",
            "marginal: {red: 0.9}",
            "s.yaml:9: sweater, marginal: no row for person=Brenda gives red the marginal 0.9; given the other rows, "
            "it must lie between 0.3 and 0.55",
        ),
        (BRENDA_ROW, f"{BRENDA_ROW}\n    marginal: {{red: 0.45}}", "determines one row, but 0 are omitted"),
        ("observe:", "cases: [{person: Alex}]\nobserve:", "the cases would have no effect"),
        ("observe:", "data: [{person: Alex}]\nobserve:", "no variable has `per`"),
    ],
)
def test_error_in_office_spec(old, new, message):
    assert old in OFFICE
    assert message in get_error_message(OFFICE.replace(old, new))


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ("{dist: Beta(alpha=1, beta=1)}", "splits an expression at its commas: put it in quotes"),
        ("{dist: 'Beta(1, 1)'}", "write Beta(alpha=..., beta=...) or Beta(mu=..., sigma=...)"),
        ("{dist: 'Norml(mu=0)'}", "did you mean 'Normal'?"),
        ("{dist: 'Normal(sigma=-1)'}", "sigma must be positive, not -1"),
        ("{dist: 'Binomial(n=2.5, p=0.5)'}", "n must be a non-negative integer, not 2.5"),
        ("{dist: 'Uniform(lower=2)'}", "upper - lower must be positive, not -1"),
        ("{dist: 'Normal(mu=colour)'}", 'compare it instead, as in colour == "red"'),
        ("{given: colour, dist: {red: Normal(), blue: Poisson(mu=1)}}", "mix discrete and continuous"),
        ("{given: size, p: {else: {a: 1}}}", "size has no small finite support"),
        ("{given: colour, is: size + 1}", "for an expression, omit `given`"),
        ("{is: 'colour == \"green\"'}", "colour has no state 'green'"),
        ("{is: \"__import__('os').system('x')\"}", "cannot contain '.'"),
        ("{is: open(size)}", "there is no function 'open'"),
        ("{is: 'size[row]'}", "has no elements; omit [row]"),
        ("{is: size ^ 2}", "cannot contain '^'"),
        ("{is: size +}", "is not a complete expression"),
        (f"{{is: {'-' * 200}size}}", "over the limit of 100 operations"),
        (f"{{is: {'size+' * 3000}1}}", "over the limit of 10,000 characters"),
        (f"{{is: {'0<(' * 40}size{')<1' * 40}}}", "nests too many comparisons"),
        ("{is: 9**9**9**9}", "no finite value"),
        ("{p: {heads: size}}", "names one state only"),
        ("{states: [y, n], noisy_or: {causes: {colour: 0.5}}}", "a cause needs two `states`, the first meaning"),
        ("{is: size + row}", "row has a value for each row, so a variable that depends on it needs `per: row`"),
        ("{per: row, is: previous(x)}", "a sequence needs all of"),
    ],
)
def test_error_in_definition(definition, message):
    text = f"variables:\n  colour: {{counts: {{red: 1, blue: 1}}}}\n  size: {{dist: Normal()}}\n  x: {definition}\n"
    error = get_error_message(text)
    assert error.startswith("s.yaml:4: ")
    assert message in error


def test_size_limit_is_checked_before_allocation():
    roots = {f"r{k}": {"states": ["y", "n"], "counts": 1} for k in range(29)}
    wide = {"states": ["y", "n"], "given": list(roots), "counts": 1}
    with pytest.raises(bp.BayespplError, match="1,073,741,824 cells, over the limit"):
        bp.Scenario.from_dict({"variables": roots | {"wide": wide}})
    wide_variables = {f"c{k}": wide | {"given": list(roots)[:20]} for k in range(200)}
    with pytest.raises(bp.BayespplError, match="c9: the tables up to this one are over the limit"):
        bp.Scenario.from_dict({"variables": roots | wide_variables})


KEYWORDS = st.sampled_from(
    [*VARIABLE_KEYS, "else", "row", "yes", "0.5", "1", "-1", "previous x", "Normal()", "a > 1", "", "x[0]"]
)
RAW_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 2) | st.floats() | KEYWORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYWORDS, inner, max_size=2),
    max_leaves=4,
)


def iter_entries(raw):
    for key in raw if isinstance(raw, dict) else range(min(len(raw), 2)) if isinstance(raw, list) else ():
        yield raw, key
        yield from iter_entries(raw[key])


@settings(max_examples=400)
@given(st.sampled_from(sorted(list_example_paths().values())), RAW_VALUES, st.none() | KEYWORDS, st.data())
def test_mutated_spec_is_rejected_or_round_trips(path, raw_value, new_key, data):
    spec = parse_yaml(read_text(path))
    container, key = data.draw(st.sampled_from(list(iter_entries(spec))))
    container[new_key if new_key and isinstance(container, dict) else key] = raw_value
    serialized = None
    with contextlib.suppress(bp.BayespplError):
        serialized = bp.Scenario.from_dict(spec).to_dict()
    if serialized is not None:
        assert bp.Scenario.from_dict(serialized).to_dict() == serialized


def test_undefined_derived_value_names_the_parent_state():
    with pytest.raises(bp.BayespplError, match=r"x: the expression has no finite value given k=0; .* `where`"):
        bp.Scenario.from_dict({"variables": {"k": {"dist": "Binomial(n=2, p=0.5)"}, "x": {"is": "1 / k"}}})
