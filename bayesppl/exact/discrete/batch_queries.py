"""Posterior marginals for each row of evidence. Duplicate rows are evaluated once."""

from collections.abc import Mapping, Sequence

import numpy as np

from bayesppl.errors import BayespplError, NoExactAnswerError
from bayesppl.exact.discrete.circuit import Conditions
from bayesppl.exact.discrete.evidence_batch import EvidenceBatch, find_unique_rows
from bayesppl.exact.discrete.marginals import compute_marginals
from bayesppl.exact.discrete.planner import MAX_GENERAL_FLOPS_FULL_QUERY, CircuitPlanner
from bayesppl.spec.ir.evidence import PointEvidence


def predict_codes(
    planner: CircuitPlanner, conditions: Conditions, columns: Mapping[str, np.ndarray], ask: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Implement `DiscreteUpdater.predict_codes`. If `columns` is empty, the result has one row."""
    row_count = len(next(iter(columns.values()))) if columns else 1
    state_count = sum(len(planner.variables[name].states) for name in ask)
    if not row_count:
        return np.empty((0, state_count)), np.empty(0)
    names = [name for name, column in columns.items() if column.max(initial=-1) >= 0]
    for name in set(names).intersection(conditions.interventions):
        raise BayespplError(f"{name} is set by `do`, so no row can observe it; drop its column or the `do`")
    sizes = [len(planner.variables[name].states) for name in names]
    codes, inverse = find_unique_rows([columns[name] for name in names], sizes, row_count)
    probabilities = np.empty((codes.shape[1], state_count))
    log_evidence = np.empty(codes.shape[1])
    # A non-empty cell replaces soft evidence and its log scale, so group rows by the soft evidence they replace.
    soft_columns = [
        column
        for column, name in enumerate(names)
        if not isinstance(conditions.evidence.get(name), PointEvidence | None)
    ]
    patterns, pattern_indices = find_unique_rows(
        list(codes[soft_columns] >= 0), [2] * len(soft_columns), codes.shape[1]
    )
    for pattern_index, pattern in enumerate(patterns.T):
        replaced = {names[column] for column, is_observed in zip(soft_columns, pattern, strict=True) if is_observed}
        evidence = {name: observation for name, observation in conditions.evidence.items() if name not in replaced}
        rows = np.flatnonzero(pattern_indices == pattern_index) if soft_columns else slice(None)
        log_evidence[rows], probabilities[rows] = _predict_batch(
            planner, conditions._replace(evidence=evidence), names, codes[:, rows], ask
        )
    probabilities[log_evidence == -np.inf] = np.nan
    if not (
        conditions.evidence or planner.factors
    ):  # Without evidence the total is exactly 1; remove the rounding error.
        log_evidence[codes.max(axis=0, initial=-1) < 0] = 0.0
    return probabilities[inverse], log_evidence[inverse]


def _predict_batch(
    planner: CircuitPlanner, conditions: Conditions, names: list[str], codes: np.ndarray, ask: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    signature = planner.build_signature(conditions, [*names, *ask])._replace(fixed=frozenset(), absent=frozenset())
    try:
        circuit = planner.get_circuit(signature)
    except NoExactAnswerError:
        circuit = None
    if circuit is None or circuit.contraction.flop_count > MAX_GENERAL_FLOPS_FULL_QUERY:
        return _predict_sequentially(planner, conditions, names, codes, ask)
    factor_indices = np.array([circuit.variable_indices[name] for name in ask], np.int64)
    return EvidenceBatch(circuit, names, codes, planner.max_bytes).compute_marginals(
        circuit.build_factor_values(conditions), factor_indices
    )


def _predict_sequentially(
    planner: CircuitPlanner, conditions: Conditions, names: list[str], codes: np.ndarray, ask: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Solve each row with a plan pruned to its evidence, for networks in which a shared plan is too costly."""
    log_evidence, probabilities = [], []
    for row in codes.T.tolist():
        row_evidence = {name: PointEvidence(code) for name, code in zip(names, row, strict=True) if code >= 0}
        marginals = compute_marginals(
            planner, conditions._replace(evidence={**conditions.evidence, **row_evidence}), ask, False
        )
        log_evidence.append(marginals.log_evidence)
        probabilities.append(
            [probability for name in ask for probability in marginals.probabilities[slice(*marginals.spans[name][1:])]]
        )
    return np.array(log_evidence), np.array(probabilities)
