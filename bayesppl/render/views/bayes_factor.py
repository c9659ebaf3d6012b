"""Blocks for a Bayes factor."""

import math

from bayesppl.analysis.bayes_factor import BayesFactor
from bayesppl.render.blocks import Block, Emphasis, TextTable
from bayesppl.render.number_format import format_from_log, format_number

_MAX_FLOAT_LOG = math.log(1e6)


def build_bayes_factor_blocks(factor: BayesFactor) -> list[Block]:
    """Return the log evidence of each scenario, the factor, and the scenario that it favors."""
    rows = [
        (name, f"{log_evidence:.4f}", method)
        for name, log_evidence, method in zip(factor.names, factor.log_evidences, factor.methods, strict=True)
    ]
    favored, other = factor.names[:: 1 if factor.log > 0 else -1]
    if math.isinf(factor.log):
        conclusion = f"The observations are impossible under {other}."
    elif abs(factor.log) <= factor.error + 1e-12:
        conclusion = "The observations are equally probable under both."
    else:
        conclusion = (
            f"The observations are {_format_ratio(abs(factor.log))} times as probable under {favored} as under {other}."
        )
    error = f", error {factor.error:.0e}" if factor.error else ""
    return [
        TextTable(("scenario", "log evidence", "method"), rows, "lrl"),
        Emphasis(f"Bayes factor {_format_ratio(factor.log)} (log {factor.log:.4f}{error})"),
        conclusion,
    ]


def _format_ratio(logarithm: float) -> str:
    if math.isinf(logarithm):
        return "infinite" if logarithm > 0 else "0"
    return format_number(math.exp(logarithm)) if abs(logarithm) < _MAX_FLOAT_LOG else format_from_log(logarithm)
