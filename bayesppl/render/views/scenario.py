"""Builds the blocks of a Scenario: its evidence, interventions and variables."""

from typing import TYPE_CHECKING

from bayesppl.analysis.marginals import format_evidence_label
from bayesppl.errors import format_name_list
from bayesppl.render.blocks import Block, Heading, TextTable, format_count
from bayesppl.spec.ir.evidence import RepeatedEvidence
from bayesppl.spec.ir.variables import (
    DecisionCPD,
    DeterministicCPD,
    DirichletCPD,
    ExpressionCPD,
    MultivariateCPD,
    NoisyOrCPD,
    ParametricCPD,
    UndirectedCPD,
    UnfittedCPD,
    UtilityCPD,
    Variable,
)

if TYPE_CHECKING:
    from bayesppl.spec.scenario import Scenario

MAX_VARIABLES = 30
MAX_EVIDENCE_LABELS = 10


def build_header_blocks(scenario: Scenario) -> list[Block]:
    return [*([Heading(scenario.title)] if scenario.title else []), format_conditions(scenario)]


def format_conditions(scenario: Scenario) -> str:
    """Describe the evidence, data and interventions that the posterior is conditional on."""
    names = list(scenario.evidence)
    listed_names = names if len(names) <= MAX_EVIDENCE_LABELS else names[:3]
    evidence_labels = [format_evidence_label(scenario, name) for name in listed_names]
    if len(listed_names) < len(names):
        evidence_labels.append(f"and {format_count(len(names) - len(listed_names), 'more finding')}")
    if scenario.data is not None:
        evidence_labels.append(f"{format_count(scenario.data.row_count, 'row')} of data")
    intervention_labels = [scenario.format_evidence(name) for name in scenario.interventions]
    conditions = [
        f"{label} {format_name_list(labels)}."
        for label, labels in (("Given", evidence_labels), ("After setting", intervention_labels))
        if labels
    ]
    return " ".join(conditions)


def format_repeats_note(scenario: Scenario) -> str:
    """Explain why a variable with repeated evidence still has a marginal."""
    names = [name for name in scenario.query_keys if isinstance(scenario.evidence.get(name), RepeatedEvidence)]
    return f"The answer for {format_name_list(names)} is for the next repeat." if names else ""


def build_scenario_blocks(scenario: Scenario) -> list[Block]:
    if scenario.requires_rows:
        return [Heading(scenario.title or "A scenario"), "It needs its rows: call with_data or with_cases."]
    variables = list(scenario.variables.values())
    rows = [
        [
            variable.name + (f" per {variable.plate}" if variable.plate else ""),
            format_name_list(variable.states) or ("a count" if variable.is_integer else "a number"),
            format_name_list(variable.inputs),
            _describe_cpd(variable),
        ]
        for variable in variables[:MAX_VARIABLES]
    ]
    hidden = len(variables) - len(rows)
    return [
        *build_header_blocks(scenario),
        " ".join(scenario.description.split()),
        TextTable(["variable", "states", "depends on", "distribution"], rows, "llll"),
        f"{format_count(hidden, 'more variable')} not shown." if hidden else "",
        f"The joint distribution is weighted by {format_count(len(scenario.factors), 'factor')}."
        if scenario.factors
        else "",
        f"Asked: {format_name_list(scenario.ask)}." if scenario.ask else "",
    ]


def _describe_cpd(variable: Variable) -> str:
    if isinstance(variable.cpd, MultivariateCPD):
        return variable.cpd.family
    if isinstance(variable.cpd, ParametricCPD):
        return format_name_list(dict.fromkeys(row.family for row in variable.cpd.rows))
    names: dict[type, str] = {
        NoisyOrCPD: "noisy-or",
        DirichletCPD: "uncertain table",
        UnfittedCPD: "table fitted to cases",
        ExpressionCPD: "table of formulas",
        DeterministicCPD: "derived",
        UndirectedCPD: "factors",
        DecisionCPD: "decision",
        UtilityCPD: "utility",
    }
    return names.get(type(variable.cpd), "table")
