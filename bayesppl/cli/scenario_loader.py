"""Loads the scenario named by FILE and applies the shared options to it."""

import os
import re
import shlex
from collections.abc import Sequence
from typing import Any

from bayesppl.api.examples import example, list_example_paths
from bayesppl.errors import BayespplError, format_unknown_name_error
from bayesppl.formats.registry import load
from bayesppl.spec.parser.locations import SourceLocation
from bayesppl.spec.scenario import Scenario

_COMPOUND_EDIT = re.compile(r"(.*?)(=)\s*(\w+\s*\(.*\)|\{.*\})\s*", re.DOTALL)


def load_scenario(
    file: str,
    observe: Sequence[str],
    do: Sequence[str],
    ask: Sequence[str],
    edits: Sequence[str],
    data: str | None,
    cases: str | None,
) -> Scenario:
    """Load `file`, a path or an example's name, and apply the values of the options with the same names."""
    scenario = _load_file_or_example(file)
    if data is not None:
        scenario = scenario.with_data(data)
    if cases is not None:
        scenario = scenario.with_cases(cases)
    observations, interventions = (
        _parse_assignments("--observe", observe, scenario),
        _parse_assignments("--do", do, scenario),
    )
    # Clear before setting, so that one command can replace an observation by an intervention, or the reverse.
    with SourceLocation("--do"):
        scenario = scenario.do(dict.fromkeys(interventions))
    with SourceLocation("--observe"):
        scenario = scenario.observe(dict.fromkeys(observations)).observe(observations)
    with SourceLocation("--do"):
        scenario = scenario.do(interventions)
    for edit in edits:
        scenario = _apply_edit(scenario, edit)
    for text in ask:
        if text not in scenario.variables and all(item.strip() in scenario.variables for item in text.split(",")):
            raise BayespplError(f"--ask: takes one variable at a time; write {_format_repeated_option('--ask', text)}")
    with SourceLocation("--ask"):
        return scenario.asking(ask) if ask else scenario


def apply_claims(scenario: Scenario, texts: Sequence[str]) -> Scenario:
    """Add the claims of the `--expect` options: `NAME=CLAIM`, `NAME=STATE=NUMBER` or `NAME=mean=NUMBER`."""
    claims: dict[str, Any] = {}
    for text in texts:
        name, value = _split_assignment("--expect", text, scenario, "NAME=CLAIM, as in 'person={Alex: 2/3}'")
        claim = _parse_value(value.strip(), "--expect")
        if isinstance(claim, str) and "=" in claim and not claim.endswith(")"):
            label, _, number = claim.rpartition("=")
            claim = {label.strip(): number.strip()}
        if name in claims and not (isinstance(claim, dict) and isinstance(claims[name], dict)):
            raise BayespplError(f"--expect: {name} is given twice; keep one")
        claims[name] = {**claims[name], **claim} if name in claims else claim
    with SourceLocation("--expect"):
        return scenario.expecting(claims) if claims else scenario


def _load_file_or_example(file: str) -> Scenario:
    if os.path.isfile(file) or "." in file or os.sep in file:
        return load(file)
    if file not in list_example_paths():
        raise BayespplError(
            format_unknown_name_error("there is no file or example", file, list_example_paths(), "The examples")
        )
    return example(file)


def _split_assignment(option: str, text: str, scenario: Scenario, usage: str) -> tuple[str, str]:
    """Split `text` at the "=" that follows a variable's name, since names and values may contain "=" too."""
    indices = [index for index, character in enumerate(text) if character == "="]
    if not indices:
        raise BayespplError(f"{option}: {text!r} needs the form {usage}")
    separator_index = next((index for index in indices if text[:index] in scenario.variables), indices[0])
    return text[:separator_index], text[separator_index + 1 :]


def _parse_assignments(option: str, texts: Sequence[str], scenario: Scenario) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for text in texts:
        name, value = _split_assignment(option, text, scenario, "NAME=STATE, as in sweater=red")
        with SourceLocation(option):
            states = scenario.resolve_quantity(name).variable.states
        if name in values:
            raise BayespplError(f"{option}: {name} is given twice; keep one, or write {name}='{{repeated: [a, b]}}'")
        if value not in states and not value.lstrip().startswith(("{", "[")) and "," in value and "=" in value:
            raise BayespplError(
                f"{option}: takes one variable at a time; write {_format_repeated_option(option, text)}"
            )
        values[name] = value if value in states else _parse_value(value.strip(), option)
    return values


def _format_repeated_option(option: str, text: str) -> str:
    return " ".join(f"{option} {shlex.quote(item.strip())}" for item in text.split(","))


def _parse_value(text: str, option: str) -> Any:
    from bayesppl.formats.spec_yaml import parse_yaml

    if not text.startswith(("{", "[")):
        return text or None
    try:
        return parse_yaml(text)
    except BayespplError as error:
        raise BayespplError(f"{option}: {error}") from None


def _apply_edit(scenario: Scenario, edit: str) -> Scenario:
    # A path may contain "=", and so may a distribution or a mapping.
    match = _COMPOUND_EDIT.fullmatch(edit)
    path, equals, value = match.groups() if match else edit.rpartition("=")
    if not equals:
        raise BayespplError(f"--set: {edit!r} needs the form PATH=VALUE, as in sweater.p.Alex.red=0.5")
    parsed_value = _parse_value(value.strip(), "--set")
    try:
        return scenario.set(path.strip(), parsed_value)
    except BayespplError as error:
        raise BayespplError(f"--set: {error}") from None
