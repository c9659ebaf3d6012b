"""State probabilities and deterministic values under each type of conditional distribution (CPD)."""

from collections.abc import Iterator

import numpy as np

from bayesppl.mcmc.libraries import pt
from bayesppl.mcmc.model.expressions import ExpressionCompiler, make_float_constant
from bayesppl.mcmc.names import make_auxiliary_name, make_table_key
from bayesppl.spec.ir.rounding import round_to_decimal
from bayesppl.spec.ir.variables import (
    ConditionalDistribution,
    DeterministicCPD,
    DirichletCPD,
    ExpressionCPD,
    NoisyOrCPD,
    TabularCPD,
    Variable,
)


def split_by_cpd(
    variable: Variable, compiler: ExpressionCompiler
) -> Iterator[tuple[ConditionalDistribution, ExpressionCompiler]]:
    """Partition the compiler's elements, in order, by their CPD. Element 0 of a sequence has `initial_cpd`."""
    indices = compiler.element_indices
    if variable.initial_cpd is None or indices is None or indices[0] > 0:
        yield variable.cpd, compiler
        return
    yield variable.initial_cpd, compiler.select_elements(indices[:1])
    if len(indices) > 1:
        yield variable.cpd, compiler.select_elements(indices[1:])


def build_state_probabilities(variable: Variable, compiler: ExpressionCompiler) -> pt.TensorVariable:
    """Return P(state | parents) for the compiler's elements, with axes ([element,] state)."""
    segments = [
        (segment, build_cpd_probabilities(variable, cpd, segment)) for cpd, segment in split_by_cpd(variable, compiler)
    ]
    if len(segments) == 1:
        return segments[0][1]
    return pt.concatenate([segment.broadcast_to_elements(rows, len(variable.states)) for segment, rows in segments])


def build_cpd_probabilities(
    variable: Variable, cpd: ConditionalDistribution, compiler: ExpressionCompiler
) -> pt.TensorVariable:
    """Return P(state | parents) under `cpd`, with axes ([element,] state)."""
    if isinstance(cpd, TabularCPD):
        return compiler.index_table(make_float_constant(cpd.values), cpd.given)
    if isinstance(cpd, DirichletCPD):
        return compiler.index_table(compiler.values[make_table_key(variable.name)], cpd.given)
    if isinstance(cpd, ExpressionCPD):
        columns = zip(*cpd.rows, strict=True)
        return compiler.stack_results([compiler.compile_selection(column, cpd.given) for column in columns])
    if isinstance(cpd, NoisyOrCPD):
        return _build_noisy_or_probabilities(cpd, compiler)
    assert isinstance(cpd, DeterministicCPD), "preprocessing must fit every table before the model is built"
    is_true = pt.neq(compiler.compile_expression(cpd.expression), 0).astype("float64")
    return compiler.stack_results([is_true, 1 - is_true])


def _build_noisy_or_probabilities(cpd: NoisyOrCPD, compiler: ExpressionCompiler) -> pt.TensorVariable:
    """Use a single sum over the causes, which BlockGibbs recognizes without building a table."""
    log_absent = make_float_constant(np.log1p(-float(cpd.leak)))
    if cpd.given:
        is_present = pt.eq(compiler.stack_results([compiler.compile_state_index(cause) for cause in cpd.given]), 0)
        log_inhibitions = make_float_constant(np.log1p(-np.array(cpd.strengths, dtype=np.float64)))
        log_absent = log_absent + pt.sum(pt.switch(is_present, log_inhibitions, 0.0), axis=-1)
    return compiler.stack_results([-pt.expm1(log_absent), pt.exp(log_absent)])


def build_deterministic_value(variable: Variable, compiler: ExpressionCompiler) -> pt.TensorVariable:
    """Return the value of a deterministic variable. For a categorical one, that is a state index (0 for true)."""
    parts = [
        segment.broadcast_to_elements(
            segment.compile_expression(round_to_decimal(cpd.expression, segment.scenario.network.precisions))
        )
        if isinstance(cpd, DeterministicCPD)
        else compiler.values[make_initial_value_key(variable)]
        for cpd, segment in split_by_cpd(variable, compiler)
    ]
    value = parts[0] if len(parts) == 1 else pt.concatenate(parts)
    if variable.states:
        return pt.eq(value, 0).astype("int64")
    return value.astype("int64") if variable.is_integer else value


def make_initial_value_key(variable: Variable) -> str:
    """Return the key in `CompiledModel.values` of the random element 0 of a deterministic sequence."""
    return make_auxiliary_name(variable.name, "first")


def is_deterministic(variable: Variable) -> bool:
    """Return whether `variable` becomes a `pm.Deterministic`. Element 0 of a numeric sequence may still be random."""
    return isinstance(variable.cpd, DeterministicCPD) and (
        not variable.states or isinstance(variable.initial_cpd, DeterministicCPD | None)
    )


def get_value_dtype(variable: Variable) -> type[np.int64 | np.float64]:
    return np.int64 if variable.states or variable.is_integer else np.float64
