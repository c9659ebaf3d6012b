"""Lowering of a scenario to a LoweredModel.

Repeated evidence, noisy-OR gates, shared Dirichlet tables and incomplete cases become ordinary nodes, and
deterministic variables are inlined.
"""

from collections.abc import Collection
from dataclasses import replace
from fractions import Fraction
from functools import partial

import numpy as np

from bayesppl.errors import BayespplError, build_no_exact_answer_error
from bayesppl.exact.hybrid.distributions.families.bounded import Beta
from bayesppl.exact.hybrid.model.inlining import (
    NAME_SEPARATOR,
    ONE,
    ElementContext,
    ExpressionInliner,
    convert_truth_to_state,
)
from bayesppl.exact.hybrid.model.intervals import IntervalAnalysis
from bayesppl.exact.hybrid.model.multivariate import lower_multivariate
from bayesppl.exact.hybrid.model.nodes import LoweredCPD, LoweredModel, Node
from bayesppl.exact.hybrid.model.point_masses import split_point_masses
from bayesppl.exact.hybrid.model.reductions import MAX_EXPANDED_SIZE, TotalExtractor
from bayesppl.spec.ir.data import Cases
from bayesppl.spec.ir.evidence import PointEvidence, RepeatedEvidence
from bayesppl.spec.ir.expressions import Constant, Expression, NumericValue, Operation, Reference, StateLookup
from bayesppl.spec.ir.families import FAMILIES
from bayesppl.spec.ir.plates import ROW_PLATE, Plate
from bayesppl.spec.ir.rounding import round_to_decimal
from bayesppl.spec.ir.variables import (
    ConditionalDistribution,
    DeterministicCPD,
    DirichletCPD,
    Distribution,
    ExpressionCPD,
    MultivariateCPD,
    NoisyOrCPD,
    ParametricCPD,
    TabularCPD,
    UnfittedCPD,
    Variable,
)
from bayesppl.spec.ir.zero_scale import split_zero_scale
from bayesppl.spec.point_masses import iter_point_mass_constraints
from bayesppl.spec.row_counts import list_latent_row_variables
from bayesppl.spec.scenario import Scenario

MAX_RATIONAL_REPLICATES = 20_000
MAX_INCOMPLETE_CASES = 1_000_000
_LINK_NAMES = {"logistic": "logit", "Phi": "probit"}

CASE_PLATE = f"{NAME_SEPARATOR}case"
REPLICATE_PLATE = f"{NAME_SEPARATOR}replicate"


def get_spec_name(name: str) -> str:
    """Return the name under which messages and results refer to the node `name`."""
    table_suffix = get_table_node_name("")
    return name.removesuffix(table_suffix) + ".p" if name.endswith(table_suffix) else name.split(NAME_SEPARATOR)[0]


def get_table_node_name(name: str) -> str:
    """Return the name of the node that holds the shared Dirichlet table of the variable `name`."""
    return f"{name}{NAME_SEPARATOR}table"


def lower_scenario(
    scenario: Scenario, cases_only: bool = False, table_names: Collection[str] = (), is_rational: bool = False
) -> LoweredModel:
    """Lower a preprocessed scenario.

    Args:
        scenario: The scenario, with no unfitted tables.
        cases_only: Lower only the incomplete cases, on which the log evidence is conditional.
        table_names: Variables whose Dirichlet table becomes a node even if it has a single use.
        is_rational: Whether the model is for rational arithmetic, which cannot weight rows that have latent elements.

    Returns:
        The lowered model.

    Raises:
        NoExactAnswerError: If the inlined expressions or the incomplete cases exceed a limit, or if those cases
            depend on a variable without a table.
    """
    lowering = _Lowering(scenario, table_names)
    if scenario.incomplete_cases is not None:
        lowering.add_cases(scenario.incomplete_cases)
    if not cases_only:
        for variable in scenario.variables.values():
            lowering.add_variable(variable)
        if scenario.data is not None and scenario.data.row_counts is not None:
            lowering.add_replicates(scenario.data.row_counts, is_rational)
    return LoweredModel(lowering.nodes, lowering.inliner.columns, reductions=lowering.reductions)


def compute_pseudo_counts(cpd: DirichletCPD) -> np.ndarray:
    """Return the Dirichlet concentrations after the complete cases, with axes (*parents, state)."""
    return np.asarray(cpd.prior + cpd.counts, dtype=float)


class _Lowering:
    def __init__(self, scenario: Scenario, table_names: Collection[str]) -> None:
        self.scenario, self._table_names = scenario, table_names
        self.nodes: dict[str, Node] = {}
        self.reductions: dict[str, Expression] = {}
        self.inliner = ExpressionInliner(scenario)

    def add_variable(self, variable: Variable) -> None:
        name, scenario = variable.name, self.scenario
        size = variable.size
        base_node = self._create_node(variable, name, variable.plate, size)
        if isinstance(variable.cpd, DirichletCPD) and (name in self._table_names or self._is_shared(variable)):
            self._add_table(variable.name, variable.cpd)
        if name in scenario.interventions:
            self.nodes[name] = replace(base_node, known_values=np.full(size, float(scenario.interventions[name])))
            return
        if variable.event_plate:
            base_node = replace(base_node, known_values=scenario.observations[name].values)
            self.nodes |= {node.name: node for node in lower_multivariate(variable, base_node, self.inliner)}
            return
        if (totals_cpd := self._add_totals(variable)) is not None:
            self.nodes[name] = replace(base_node, cpds=(totals_cpd,))
            return
        context = ElementContext.from_plates(variable.plates)
        if variable.atoms:
            variable = self._lower_point_masses(variable, context)
        node = replace(base_node, cpds=self._lower_cpds(variable, base_node, context))
        evidence = scenario.evidence.get(name)
        node = self._lower_zero_scale(variable, node)
        if variable.plate:
            observations = scenario.observations[name]
            node = replace(node, known_values=observations.values, evidence=observations.partial)
        elif isinstance(evidence, PointEvidence):
            node = replace(node, known_values=np.array([float(evidence.value)]))
        elif isinstance(evidence, RepeatedEvidence):
            self._add_repeats(variable, evidence)
        elif evidence is not None:
            node = replace(node, evidence={0: evidence})
        self.nodes[name] = node

    def _add_totals(self, variable: Variable) -> LoweredCPD | None:
        """Add the terms of an unobserved quantity with long sums. Return its CPD if they are too long to write out."""
        observations = self.scenario.observations.get(variable.name)
        has_evidence = variable.name in self.scenario.evidence or (observations and observations.partial)
        if (
            not isinstance(variable.cpd, DeterministicCPD)
            or variable.initial_cpd
            or has_evidence
            or self._has_observed_values(variable)
        ):
            return None
        extractor = TotalExtractor(variable, self.inliner)
        if (expression := extractor.extract_totals()) is None:
            return None
        self.nodes |= {node.name: node for node in extractor.nodes}
        self.reductions[variable.name] = expression
        return LoweredCPD(DeterministicCPD(expression)) if extractor.max_size > MAX_EXPANDED_SIZE else None

    def _lower_point_masses(self, variable: Variable, context: ElementContext) -> Variable:
        """Add the auxiliary nodes of a variable with atoms. If it is a latent parent, return it as a derived one."""
        for index, (condition, element_indices, _) in enumerate(iter_point_mass_constraints(self.scenario, variable)):
            name, values = f"{variable.name}{NAME_SEPARATOR}point_mass{index}", np.full(variable.size, np.nan)
            values[element_indices] = 1
            expressions = [self.inliner.inline_expression(condition, context)]
            if variable.initial_cpd is not None:  # The condition belongs to row 0, or to the other rows.
                expressions.insert(0 if element_indices[0] else 1, ONE)
            cpds = tuple(LoweredCPD(DeterministicCPD(expression)) for expression in expressions)
            self.nodes[name] = Node(name, cpds, values, variable.plate, range(2), is_integer=True)
        is_latent_parent = variable.name in self.scenario.network.child_by_parent and not self._has_observed_values(
            variable
        )
        if not is_latent_parent or (variables := split_point_masses(variable)) is None:
            return variable
        self.inliner.variables |= {member.name: member for member in variables}
        for auxiliary in variables[:-1]:
            node = self._create_node(auxiliary, auxiliary.name, variable.plate, variable.size)
            self.nodes[auxiliary.name] = replace(node, cpds=self._lower_cpds(auxiliary, node, context))
        return variables[-1]

    def _lower_zero_scale(self, variable: Variable, node: Node) -> Node:
        """Return `node` with a point mass where its scale is zero.

        The rules integrate densities only. A variable that they may have to integrate becomes a deterministic choice
        between the location and an auxiliary variable, whose scale is never zero.
        """
        lowered_cpd = node.cpds[-1]
        if not isinstance(variable.cpd, ParametricCPD) or (split := split_zero_scale(variable.cpd)) is None:
            return node
        context = ElementContext.from_plates(variable.plates)
        scale, location = (self.inliner.inline_expression(item, context) for item in (split.scale, split.location))
        if any(reference.kind == "previous" for reference in lowered_cpd.variables):
            return node
        if not IntervalAnalysis(LoweredModel(self.nodes, self.inliner.columns), is_lazy=True).may_be_zero(scale):
            return node
        inputs = (self.nodes[reference.name] for reference in lowered_cpd.variables)
        is_integrated = variable.name in self.scenario.network.child_by_parent or (
            any(not parent.is_integer and parent.is_latent for parent in inputs)
            and all(row.family == "Normal" for row in variable.cpd.rows)
        )
        if variable.initial_cpd is not None or not is_integrated or self._has_observed_values(variable):
            return replace(node, cpds=(*node.cpds[:-1], replace(lowered_cpd, zero_scale=(scale, location))))
        regular = replace(variable, name=f"{variable.name}{NAME_SEPARATOR}regular", cpd=split.regular_cpd)
        self.nodes[regular.name] = replace(node, name=regular.name, cpds=self._lower_cpds(regular, node, context))
        choice = Operation("where", (split.scale, NumericValue(Reference(regular.name)), split.location))
        derived = replace(variable, cpd=DeterministicCPD(choice))
        self.inliner.variables |= {regular.name: regular, variable.name: derived}
        return replace(node, cpds=self._lower_cpds(derived, node, context))

    def _has_observed_values(self, variable: Variable) -> bool:
        if variable.plate:
            return not np.isnan(self.scenario.observations[variable.name].values).all()
        return isinstance(self.scenario.evidence.get(variable.name), PointEvidence | RepeatedEvidence)

    def add_replicates(self, row_counts: np.ndarray, is_rational: bool) -> None:
        """Add the replicates of each aggregated row beyond the first, as one weighted row of a separate plate."""
        rows = np.flatnonzero(row_counts > 1)
        counts: np.ndarray | None = row_counts[rows] - 1
        if is_rational and list_latent_row_variables(self.scenario.variables, self.scenario.observations, rows):
            if row_counts.sum() > MAX_RATIONAL_REPLICATES:
                raise BayespplError(
                    f"fractions: rows with unobserved variables are written out, and their counts add up to more "
                    f"than {MAX_RATIONAL_REPLICATES:,}; ask without fractions"
                )
            rows, counts = np.repeat(rows, row_counts[rows].astype(np.intp) - 1), None
        context = ElementContext(
            (Plate(REPLICATE_PLATE, range(len(rows))),), rows, {ROW_PLATE: rows}, 0, REPLICATE_PLATE
        )
        for name, original in list(self.nodes.items()):
            if (variable := self.inliner.variables.get(name)) and variable.plate == ROW_PLATE and len(rows):
                node = replace(
                    self._create_node(variable, name + REPLICATE_PLATE, REPLICATE_PLATE, len(rows)),
                    counts=counts,
                )
                evidence = {
                    k: original.evidence[row] for k, row in enumerate(rows.tolist()) if row in original.evidence
                }
                cpds = self._lower_cpds(variable, node, context) if original.cpds else ()
                if (
                    cpds
                    and original.cpds[0].zero_scale
                    and isinstance(variable.cpd, ParametricCPD)
                    and (split := split_zero_scale(variable.cpd))
                ):
                    scale, location = (
                        self.inliner.inline_expression(item, context) for item in (split.scale, split.location)
                    )
                    cpds = (replace(cpds[0], zero_scale=(scale, location)),)
                self.nodes[node.name] = replace(
                    node, cpds=cpds, known_values=original.known_values[rows], evidence=evidence
                )

    def _add_repeats(self, variable: Variable, evidence: RepeatedEvidence) -> None:
        name = f"{variable.name}{NAME_SEPARATOR}repeats"
        values, counts = np.array(evidence.values, dtype=float), np.array(evidence.counts, dtype=float)
        base_node = self._create_node(variable, name, name, len(values))
        # Auxiliary chain nodes would be shared by all repeats, which must be independent.
        cpd = _expand_noisy_or(variable.cpd) if isinstance(variable.cpd, NoisyOrCPD) else variable.cpd
        node = replace(
            base_node,
            cpds=(self._lower_cpd(variable, cpd, ElementContext.from_plates(())),),
            known_values=values,
            counts=counts,
        )
        self.nodes[name] = self._lower_zero_scale(variable, node)

    def add_cases(self, cases: Cases) -> None:
        counts = np.asarray(cases.counts)
        if counts.sum() > MAX_INCOMPLETE_CASES or (counts % 1).any():
            raise build_no_exact_answer_error(
                f"the cases with empty cells must have integer counts with a total of at most {MAX_INCOMPLETE_CASES:,}"
            )
        repeats = counts.astype(np.intp)
        for variable in self._find_case_ancestors(cases):
            base_node = self._create_node(variable, variable.name + CASE_PLATE, CASE_PLATE, int(repeats.sum()))
            if isinstance(variable.cpd, DirichletCPD):
                self._add_table(variable.name, variable.cpd)
            elif not isinstance(variable.cpd, TabularCPD | NoisyOrCPD):
                raise build_no_exact_answer_error(
                    f"cases with empty cells depend on {variable.name}, which has no table"
                )
            codes = np.repeat(cases.columns.get(variable.name, np.full(len(counts), -1)), repeats)
            lowered_cpds = self._lower_cpds(variable, base_node, ElementContext.from_plates(()), CASE_PLATE)
            self.nodes[base_node.name] = replace(
                base_node, cpds=lowered_cpds, known_values=np.where(codes < 0, np.nan, codes)
            )

    def _find_case_ancestors(self, cases: Cases) -> list[Variable]:
        """Return the variables of `cases` and their ancestors, in topological order."""
        names = set(cases.columns)
        for variable in reversed(list(self.scenario.variables.values())):
            if variable.name in names:
                names.update(variable.parents)
        return [variable for variable in self.scenario.variables.values() if variable.name in names]

    @staticmethod
    def _create_node(variable: Variable, name: str, plate: str | None, size: int) -> Node:
        is_categorical = bool(variable.states)
        support = range(len(variable.states)) if is_categorical else variable.support
        return Node(
            name, (), np.full(size, np.nan), plate, support, is_categorical or variable.is_integer, is_categorical
        )

    def _is_shared(self, variable: Variable) -> bool:
        """Return whether the variable's Dirichlet table needs a node: it has several uses, or an indexed parent."""
        is_repeated = isinstance(self.scenario.evidence.get(variable.name), RepeatedEvidence)
        return is_repeated or variable.plate is not None or any(parent.index for parent in variable.cpd.given)

    def _add_table(self, name: str, cpd: DirichletCPD) -> None:
        """Add a table node. By stick breaking, a Dirichlet row is a sequence of independent Beta fractions."""
        node = get_table_node_name(name)
        cells = compute_pseudo_counts(cpd).reshape(-1, cpd.prior.shape[-1])
        suffix_sums = np.cumsum(cells[:, ::-1], axis=1)[:, ::-1]
        parameters = {
            "alpha": self.inliner.intern_column(cells[:, :-1].ravel()),
            "beta": self.inliner.intern_column(suffix_sums[:, 1:].ravel()),
        }
        lowered_cpd = LoweredCPD(ParametricCPD((), (Distribution(Beta.name, parameters),)))
        self.nodes[node] = Node(node, (lowered_cpd,), np.full(cells[:, 1:].size, np.nan), node, table_shape=cells.shape)

    def _lower_cpds(
        self, variable: Variable, node: Node, context: ElementContext, suffix: str = ""
    ) -> tuple[LoweredCPD, ...]:
        cpds = (variable.cpd,) if variable.initial_cpd is None else (variable.initial_cpd, variable.cpd)
        return tuple(
            self._lower_noisy_or(cpd, node, context, suffix)
            if isinstance(cpd, NoisyOrCPD)
            else self._lower_cpd(variable, cpd, context, suffix)
            for cpd in cpds
        )

    def _lower_noisy_or(self, cpd: NoisyOrCPD, node: Node, context: ElementContext, suffix: str) -> LoweredCPD:
        """Decompose a noisy-OR into a chain of binary nodes, each activated by its predecessor or its own cause."""
        lowered_cpd = LoweredCPD(TabularCPD.from_weights((), np.array([cpd.leak, 1 - cpd.leak], dtype=object)))
        for cause, strength in zip(cpd.given, cpd.strengths, strict=True):
            name = f"{node.name}{NAME_SEPARATOR}link{len(self.nodes)}"
            # Row 0 of a sequence has no previous row, and nothing reads its auxiliary nodes.
            lowered_cpds = (
                (lowered_cpd,)
                if node.plate != "row"
                else (LoweredCPD(TabularCPD.from_weights((), np.array([0.0, 1.0]))), lowered_cpd)
            )
            reads_previous = any(parent.kind == "previous" for parent in cpd.given)
            self.nodes[name] = replace(node, name=name, cpds=lowered_cpds if reads_previous else (lowered_cpd,))
            weights = np.array([[[1, 0], [1, 0]], [[strength, 1 - strength], [0, 1]]], dtype=object)
            selectors = (NumericValue(Reference(name)), self._build_selector(cause, context, suffix))
            lowered_cpd = LoweredCPD(TabularCPD.from_weights((), weights), selectors, (2, 2))
        return lowered_cpd

    def _lower_cpd(
        self, variable: Variable, cpd: ConditionalDistribution, context: ElementContext, suffix: str = ""
    ) -> LoweredCPD:
        assert not isinstance(cpd, UnfittedCPD | MultivariateCPD | NoisyOrCPD)
        self.inliner.operation_count = 0
        inline_expression = partial(self.inliner.inline_expression, context=context)
        selectors = tuple(self._build_selector(parent, context, suffix) for parent in cpd.given)
        sizes = tuple(len(parent.states) for parent in cpd.given)
        if isinstance(cpd, DirichletCPD):
            if get_table_node_name(variable.name) in self.nodes and cpd is variable.cpd:
                return LoweredCPD(cpd, selectors, sizes, get_table_node_name(variable.name))
            # A table that only one element reads can be replaced by its mean.
            return LoweredCPD(TabularCPD.from_weights(cpd.given, cpd.prior + cpd.counts), selectors, sizes)
        if isinstance(cpd, ExpressionCPD):
            cpd = replace(cpd, rows=tuple(tuple(map(inline_expression, row)) for row in cpd.rows))
        elif isinstance(cpd, ParametricCPD):
            cpd = replace(cpd, rows=tuple(self._lower_distribution(row, context) for row in cpd.rows))
        elif isinstance(cpd, DeterministicCPD):
            expression = round_to_decimal(inline_expression(cpd.expression), self.inliner.get_precision)
            cpd = DeterministicCPD(convert_truth_to_state(variable, expression))
        return LoweredCPD(cpd, selectors, sizes)

    def _lower_distribution(self, distribution: Distribution, context: ElementContext) -> Distribution:
        """Inline the parameters.

        `p=logistic(x)` becomes `logit_p=x` where that is declared, and `p=Phi(x)` becomes `probit_p=x`.
        This keeps tail precision.
        """
        parameters = {
            key: self.inliner.inline_expression(value, context) for key, value in distribution.parameters.items()
        }
        declared = FAMILIES[distribution.family].parameters
        for key, value in list(parameters.items()):
            if f"logit_{key}" in declared and isinstance(value, Operation) and value.name in _LINK_NAMES:
                del parameters[key]
                parameters[f"{_LINK_NAMES[value.name]}_{key}"] = value.operands[0]
        return Distribution(distribution.family, parameters)

    def _build_selector(self, reference: Reference, context: ElementContext, suffix: str) -> Expression:
        """Return the expression for the zero-based state index of a parent."""
        if reference.kind == "column":
            return self.inliner.intern_column(self.inliner.read_state_codes(reference, context))
        variable = self.scenario.variables[reference.name]
        value = (
            NumericValue(Reference(reference.name + suffix))
            if suffix
            else self.inliner.inline_reference(reference, context)
        )
        start = 0 if variable.states or not variable.support else variable.support.start
        return Operation("-", (value, Constant(Fraction(start)))) if start else value


def _expand_noisy_or(cpd: NoisyOrCPD) -> ExpressionCPD:
    """Return a noisy-OR as a single row of expressions."""
    absence_probability: Expression = Constant(1 - cpd.leak)
    for cause, strength in zip(cpd.given, cpd.strengths, strict=True):
        absence_probability = Operation("*", (absence_probability, StateLookup(cause, (1 - strength, Fraction(1)))))
    return ExpressionCPD((), ((Operation("-", (ONE, absence_probability)), absence_probability),))
