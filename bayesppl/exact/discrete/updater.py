"""Entry point of the discrete solver."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from bayesppl.exact.contraction.cutset import DEFAULT_MAX_BYTES
from bayesppl.exact.discrete.circuit import Conditions
from bayesppl.exact.discrete.diagnosis import build_impossible_evidence_error
from bayesppl.exact.discrete.marginals import compute_marginals
from bayesppl.exact.discrete.planner import get_planner
from bayesppl.exact.discrete.posterior import DiscretePosterior
from bayesppl.spec.scenario import Scenario


class DiscreteUpdater:
    """Answers queries on a discrete scenario. Plans are built lazily and shared by all scenarios of one network.

    Args:
        scenario: A discrete scenario with fitted tables and no target evidence.
        fractions: Whether posteriors are computed in exact rational arithmetic.
        max_bytes: Memory budget for the tensors of a plan.
    """

    def __init__(self, scenario: Scenario, fractions: bool = False, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self.scenario, self.fractions = scenario, fractions
        self.planner = get_planner(scenario, max_bytes)

    def posterior(self, scenario: Scenario | None = None, use_numba: bool = False) -> DiscretePosterior:
        """Compute the posterior.

        Args:
            scenario: Defaults to the updater's scenario, from which it may differ only in `observe`, `do` and
                `ask`.
            use_numba: Whether to load the compiled kernels immediately, because many queries will follow.

        Returns:
            The exact posterior.

        Raises:
            ImpossibleEvidenceError: If the evidence has probability zero.
            NoExactAnswerError: If no plan fits the memory and time budgets.
        """
        scenario = self.scenario if scenario is None else scenario
        conditions = Conditions(scenario.evidence, scenario.interventions)
        marginals = compute_marginals(self.planner, conditions, scenario.ask or None, self.fractions, use_numba)
        if marginals.log_evidence == -math.inf:
            raise build_impossible_evidence_error(self.planner, scenario)
        return DiscretePosterior(scenario, self.planner, marginals)

    def predict_codes(
        self, columns: Mapping[str, NDArray[np.integer]], ask: Sequence[str]
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Compute posterior marginals for many rows of integer-coded evidence.

        Args:
            columns: For each variable, the observed state index in each row, which replaces the scenario's evidence
                on that variable; or -1 to keep that evidence.
            ask: Variables to report.

        Returns:
            Probabilities (row, state), with the states of `ask` concatenated, and the log evidence (row,). A row with
            impossible evidence has NaN probabilities and a log evidence of -inf.

        Raises:
            BayespplError: If a row observes an intervened variable.
            NoExactAnswerError: If no plan fits the memory and time budgets.
        """
        from bayesppl.exact.discrete.batch_queries import predict_codes  # Keeps thread pools out of a single solve.

        return predict_codes(
            self.planner, Conditions(self.scenario.evidence, self.scenario.interventions), columns, ask
        )
