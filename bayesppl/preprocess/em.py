"""Expectation-maximization (EM) for the tables of a discrete network.

A parameter vector has one axis: the cells of all fitted tables, each flattened in C order.
"""

import logging
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from bayesppl.exact.contraction.cutset import DEFAULT_MAX_BYTES
from bayesppl.exact.contraction.semirings import compute_log
from bayesppl.exact.discrete.circuit import Circuit, Conditions
from bayesppl.exact.discrete.evidence_batch import EvidenceBatch, find_unique_rows
from bayesppl.spec.ir.data import Cases
from bayesppl.utils.progress import check_deadline

# EM converges when no expected count changes by more than this fraction of the total case count, or when the
# relative gain in the objective over GAIN_WINDOW iterations is below it: a weakly identified row can keep drifting.
CONVERGENCE_TOLERANCE = 1e-9
GAIN_WINDOW = 5
MAX_ITERATIONS = 1000
RANDOM_START_COUNT = 8
TRIAL_ITERATIONS = 15


class EMStep(NamedTuple):
    """The parameters after a step, and the objective before it: log likelihood plus the log prior of Dirichlet rows."""

    parameters: np.ndarray
    objective: float
    is_converged: bool


class ExpectationMaximization:
    """Fits the tables in `priors`, which maps names to pseudo-counts. The circuit's other tables are constant."""

    def __init__(self, circuit: Circuit, priors: Mapping[str, np.ndarray], cases: Cases) -> None:
        self._circuit, self._names = circuit, list(priors)
        columns = {name: codes for name, codes in cases.columns.items() if name in circuit.variable_indices}
        sizes = [len(circuit.variables[name].states) for name in columns]
        codes, self._unique_row_indices = find_unique_rows(list(columns.values()), sizes, len(cases.counts))
        self._counts = np.bincount(self._unique_row_indices, cases.counts)
        self._batch = EvidenceBatch(circuit, list(columns), codes, DEFAULT_MAX_BYTES)
        self._factor_indices = np.array([circuit.cpd_factors[name][0] for name in priors])
        self._parameter_indices = np.r_[tuple(map(circuit.get_factor_slice, self._factor_indices))]
        self._prior = np.concatenate(list(priors.values()), axis=None, dtype=float)
        self._row_lengths = np.concatenate(
            [np.full(prior.size // prior.shape[-1], prior.shape[-1]) for prior in priors.values()]
        )
        self._row_starts = np.cumsum(self._row_lengths) - self._row_lengths
        self.uniform_parameters = self._normalize_rows(np.ones(len(self._prior)))

    def split_tables(self, parameters: np.ndarray) -> dict[str, np.ndarray]:
        """Split a parameter vector into tables by name, each with axes (*parent states, state)."""
        return dict(
            zip(
                self._names,
                self._circuit.contraction.split_tables(parameters, self._factor_indices.tolist()),
                strict=True,
            )
        )

    def compute_expectations(
        self, parameters: np.ndarray, case_counts: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """E-step: return the log likelihood of each unique case, and the expected count of each parameter."""
        factors = self._circuit.build_factor_values(Conditions({}, {}))
        factors.values[self._parameter_indices] = parameters
        counts = self._counts if case_counts is None else np.bincount(self._unique_row_indices, case_counts)
        return self._batch.compute_expected_counts(factors, self._factor_indices, counts)

    def find_impossible_cases(self) -> np.ndarray:
        """Return the indices of the cases that have probability zero under the constant tables."""
        return np.flatnonzero(
            self.compute_expectations(self.uniform_parameters)[0][self._unique_row_indices] == -np.inf
        )

    def run_step(self, parameters: np.ndarray) -> EMStep:
        """Run one E-step and one M-step. A row with zero expected count keeps its values."""
        log_likelihoods, counts = self.compute_expectations(parameters)
        has_prior = self._prior > 0
        objective = (log_likelihoods * self._counts).sum() + (
            self._prior[has_prior] * compute_log(parameters[has_prior])
        ).sum()
        counts += self._prior
        row_sums = self._broadcast_row_sums(counts)
        updated = np.divide(counts, row_sums, out=parameters.copy(), where=row_sums > 0)
        return EMStep(
            updated,
            objective,
            np.abs(counts - parameters * row_sums).max() <= CONVERGENCE_TOLERANCE * self._counts.sum(),
        )

    def fit_parameters(self, has_latent_variable: bool) -> np.ndarray:
        """Run EM from uniform tables or, to break a latent variable's symmetry, from the best seeded random start."""
        start = self.uniform_parameters
        if has_latent_variable:
            noise = np.random.default_rng(0).random((RANDOM_START_COUNT, len(start)))
            trials = [self._run_squarem(self._normalize_rows(0.1 + row), TRIAL_ITERATIONS) for row in noise]
            best_objective = max(trial.objective for trial in trials)
            # Objectives that differ only by rounding, as under label switching, tie; the first start is selected.
            start = next(
                trial.parameters
                for trial in trials
                if trial.objective >= best_objective - 1e-9 * (1 + abs(best_objective))
            )
        result = self._run_squarem(start, MAX_ITERATIONS)
        if not result.is_converged:
            logging.getLogger("bayesppl").warning(
                "EM did not converge in %d iterations, so some tables are weakly identified; consider `dirichlet`",
                MAX_ITERATIONS,
            )
        return result.parameters

    def _run_squarem(self, parameters: np.ndarray, max_iterations: int) -> EMStep:
        """Accelerate EM by SQUAREM (Varadhan and Roland, 2008), rejecting extrapolations that lower the objective."""
        max_step_length, objectives = 4.0, [-np.inf] * GAIN_WINDOW
        for _ in range(max_iterations):
            check_deadline()
            first = self.run_step(parameters)
            if first.is_converged or first.objective - objectives[-GAIN_WINDOW] <= CONVERGENCE_TOLERANCE * abs(
                first.objective
            ):
                return first._replace(is_converged=True)
            objectives.append(first.objective)
            second = self.run_step(first.parameters)
            first_difference, second_difference = (
                first.parameters - parameters,
                second.parameters - 2 * first.parameters + parameters,
            )
            step_length = min(
                max_step_length,
                max(1.0, np.sqrt((first_difference**2).sum() / max((second_difference**2).sum(), 1e-300))),
            )
            # Clip the extrapolation, since zero is an absorbing value of the EM update.
            extrapolated = np.maximum(
                parameters + 2 * step_length * first_difference + step_length**2 * second_difference,
                second.parameters / 100,
            )
            third = self.run_step(self._normalize_rows(extrapolated))
            if third.objective >= second.objective:
                parameters, max_step_length = (
                    third.parameters,
                    max_step_length * (4 if step_length == max_step_length else 1),
                )
            else:
                parameters, max_step_length = second.parameters, max(1.0, step_length / 4)
        return self.run_step(parameters)

    def _broadcast_row_sums(self, parameters: np.ndarray) -> np.ndarray:
        return np.repeat(np.add.reduceat(parameters, self._row_starts), self._row_lengths)

    def _normalize_rows(self, parameters: np.ndarray) -> np.ndarray:
        return parameters / self._broadcast_row_sums(parameters)
