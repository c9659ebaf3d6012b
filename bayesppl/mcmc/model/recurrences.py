"""Unrolling of deterministic recurrences."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bayesppl.errors import BayespplError
from bayesppl.mcmc.libraries import pt
from bayesppl.mcmc.model.cpds import build_deterministic_value
from bayesppl.mcmc.model.expressions import ExpressionCompiler
from bayesppl.spec.ir.variables import Variable

MAX_UNROLLED_ROWS = 2_000


def unroll_recurrence(component: Sequence[Variable], compiler: ExpressionCompiler) -> dict[str, pt.TensorVariable]:
    """Return the values of a recurrent component of deterministic variables, such as a cumulative sum.

    Raises:
        BayespplError: If the data have more than MAX_UNROLLED_ROWS rows.
    """
    (row_count,) = compiler.shape
    if row_count > MAX_UNROLLED_ROWS:
        raise BayespplError(
            f"{component[0].name}: sampling a derived variable that depends on its own previous row is limited to "
            f"{MAX_UNROLLED_ROWS:,} rows, but the data have {row_count:,}; "
            "define it by a `dist` with a small scale, or use fewer rows"
        )
    row_values: dict[str, list[pt.TensorVariable]] = {variable.name: [] for variable in component}
    for row in range(row_count):
        overrides = {("previous", name): values[-1] for name, values in row_values.items() if values}
        row_compiler = replace(compiler, element_indices=np.array([row]), overrides=overrides)
        for variable in component:
            value = overrides["variable", variable.name] = build_deterministic_value(variable, row_compiler)
            row_values[variable.name].append(value)
    return {name: pt.concatenate(values) for name, values in row_values.items()}
