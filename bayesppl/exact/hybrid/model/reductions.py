"""Lowering of a derived quantity with long sums to a function of totals, each over a node of terms."""

import numpy as np

from bayesppl.exact.hybrid.model.inlining import (
    NAME_SEPARATOR,
    ZERO,
    ElementContext,
    ExpressionInliner,
    convert_truth_to_state,
)
from bayesppl.exact.hybrid.model.nodes import LoweredCPD, Node
from bayesppl.spec.ir.expressions import (
    Expression,
    NumericValue,
    Operation,
    Reduction,
    Reference,
    iter_leaves,
    iter_references,
)
from bayesppl.spec.ir.plates import ConstantArray, Index, Plate
from bayesppl.spec.ir.rounding import Precision, infer_precision, resolve_outer_tie, round_to_decimal
from bayesppl.spec.ir.variables import DeterministicCPD, Variable
from bayesppl.spec.parser.deterministic import is_integer_valued

# A shorter sum is only written out. A longer one than the maximum is never written out for a query.
MIN_TOTAL_SIZE = 5
MAX_EXPANDED_SIZE = 256


class TotalExtractor:
    """Rewrites the expression of `variable` so that its only non-constant leaves are references of the kind "total".

    Attributes:
        nodes: The nodes of terms that the result reads.
        max_size: The largest number of terms of one sum, per element of `variable`.
    """

    def __init__(self, variable: Variable, inliner: ExpressionInliner) -> None:
        self._variable, self._inliner = variable, inliner
        self.nodes: list[Node] = []
        self.max_size = 0

    def extract_totals(self) -> Expression | None:
        """Return the lowered expression, or None if the variable has no long sum over unknown values."""
        variable = self._variable
        assert isinstance(variable.cpd, DeterministicCPD)
        if not self._has_long_sum(variable.cpd.expression, set()):
            return None
        self._inliner.operation_count = 0
        context = ElementContext.from_plates(variable.plates)
        expression = self._rewrite_expression(variable.cpd.expression, context)
        return convert_truth_to_state(variable, round_to_decimal(expression, self._inliner.get_precision))

    def _get_inlined_expression(self, reference: Reference) -> Expression | None:
        """Return the expression of a numeric derived quantity that `reference` reads."""
        variable = self._inliner.variables.get(reference.name) if reference.kind == "variable" else None
        if (
            variable is None
            or variable.states
            or variable.initial_cpd
            or variable.name in self._inliner.scenario.interventions
        ):
            return None
        return variable.cpd.expression if isinstance(variable.cpd, DeterministicCPD) else None

    def _has_long_sum(self, expression: Expression, visited: set[str]) -> bool:
        for leaf in iter_leaves(expression):
            if isinstance(leaf, Reduction) and leaf.plate.size >= MIN_TOTAL_SIZE and not self._inliner.is_known(leaf):
                return True
            if isinstance(leaf, NumericValue) and leaf.reference.name not in visited:
                visited.add(leaf.reference.name)
                if (inner := self._get_inlined_expression(leaf.reference)) and self._has_long_sum(inner, visited):
                    return True
        return False

    def _rewrite_expression(self, expression: Expression, context: ElementContext) -> Expression:
        inliner = self._inliner
        if all(reference.kind in ("column", "row") for reference in iter_references(expression)):
            return inliner.inline_expression(expression, context)
        if self._has_long_sum(expression, set()):
            inliner.inline_expression(ZERO, context)  # Counts toward the size limit.
            if isinstance(expression, Operation):
                operands = tuple(self._rewrite_expression(item, context) for item in expression.operands)
                return resolve_outer_tie(Operation(expression.name, operands), inliner.get_precision)
            if isinstance(expression, NumericValue) and (inner := self._get_inlined_expression(expression.reference)):
                parent = inliner.variables[expression.reference.name]
                return self._rewrite_expression(inner, context.follow_reference(expression.reference, parent))
        return self._add_terms(expression, context)

    def _add_terms(self, expression: Expression, context: ElementContext) -> Expression:
        """Add a node with one element per term of `expression`; anything but a sum is its own only term."""
        owners = np.arange(self._variable.size)
        coordinates = {name: np.broadcast_to(values, owners.shape) for name, values in context.coordinates.items()}
        while isinstance(expression, Reduction):
            plate, expression = expression.plate, expression.operand
            sources, positions = np.divmod(np.arange(len(owners) * plate.size), plate.size)
            coordinates = {name: values[sources] for name, values in coordinates.items()} | {plate.name: positions}
            owners = owners[sources]
            match expression:
                case Operation("where", (ConstantArray() as mask, operand, otherwise)) if otherwise == ZERO:
                    is_member = mask.get_values(coordinates) != 0
                    coordinates = {name: values[is_member] for name, values in coordinates.items()}
                    owners, expression = owners[is_member], operand
        name = f"{self._variable.name}{NAME_SEPARATOR}terms{len(self.nodes)}"
        element_indices = np.broadcast_to(context.element_indices, self._variable.size)[owners]
        term_context = ElementContext((Plate(name, range(len(owners))),), element_indices, coordinates, None)
        term = self._inliner.inline_expression(expression, term_context)
        variables = self._inliner.variables
        is_integer = is_integer_valued(expression, lambda key: key in variables and variables[key].is_integer)
        precision = infer_precision(term, self._inliner.get_precision)
        self._inliner.total_precisions[name] = Precision.ROUNDED if precision is Precision.NEAREST else precision
        cpds = (LoweredCPD(DeterministicCPD(term)),)
        self.nodes.append(Node(name, cpds, np.full(len(owners), np.nan), name, is_integer=is_integer))
        self.max_size = max(self.max_size, int(np.bincount(owners, minlength=1).max()))
        return NumericValue(Reference(name, (), "total", Index((name,), owners)))
