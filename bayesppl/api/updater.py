"""Repeated exact queries on one scenario, with parameter learning and planning done once."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from bayesppl.api.solve import solve
from bayesppl.exact.discrete import DiscreteUpdater
from bayesppl.exact.posterior import Posterior
from bayesppl.preprocess.jeffrey import convert_target_evidence
from bayesppl.preprocess.pipeline import fit_tables
from bayesppl.spec.argument_checks import check_scenario_argument
from bayesppl.spec.scenario import Scenario

if TYPE_CHECKING:  # Annotations with these names are quoted, because `inspect.signature` evaluates them.
    from concurrent.futures import Executor

    import pandas as pd

    from bayesppl.tabular.reader import TableSource


class Updater:
    """Answers many queries on one scenario. It is immutable and thread-safe.

    Args:
        scenario: The model, with the evidence and interventions that apply to every query.
        fractions: Whether `update` computes in exact rational arithmetic.

    Raises:
        BayespplError: If `scenario` is not a Scenario, or its tables cannot be learned from its `cases`.
    """

    def __init__(self, scenario: Scenario, fractions: bool = False) -> None:
        check_scenario_argument(scenario)
        self.scenario, self._fractions = scenario, fractions
        self._fitted_scenario = fitted_scenario = fit_tables(scenario, fractions)
        self._discrete_updater = DiscreteUpdater(fitted_scenario, fractions) if fitted_scenario.is_discrete else None

    def __repr__(self) -> str:
        return f"Updater for:\n{self.scenario!r}"

    def update(self, evidence: Mapping[str, object] | None = None) -> Posterior:
        """Compute the posterior under additional evidence. Earlier calls have no effect on the result.

        Args:
            evidence: Evidence by variable name, as in `Scenario.observe`. An entry replaces the scenario's
                evidence on that variable, and an entry of None removes it.

        Returns:
            The exact posterior.

        Raises:
            BayespplError: If `evidence` is invalid.
            ImpossibleEvidenceError: If the evidence has probability zero.
            NoExactAnswerError: If no exact method applies within the memory and time budgets.
        """
        scenario = self._fitted_scenario if evidence is None else self._fitted_scenario.observe(evidence)
        if self._discrete_updater is None:
            return solve(scenario, self._fractions)
        return self._discrete_updater.posterior(convert_target_evidence(scenario, self._fractions), use_numba=True)

    def predict(
        self,
        rows: "TableSource",  # noqa: UP037
        ask: Sequence[str] | str | None = None,
        executor: "Executor | None" = None,  # noqa: UP037
    ) -> "pd.DataFrame":  # noqa: UP037
        """Compute posterior marginals for each row of a table of evidence.

        Args:
            rows: A pandas or Dask DataFrame, a list of dicts, or a file path. A column that is named after a
                variable is evidence; an empty cell adds none. With covariate columns, each row is a new row of the
                data, whose `per: row` variables are reported.
            ask: Variables to report. Defaults to those that the scenario asks for.
            executor: Executor that runs chunks of rows. By default they run in this process.

        Returns:
            A DataFrame with the non-evidence columns of `rows`, the outputs (such as "person=Alex" or
            "level.mean") and "log_evidence". A row with impossible evidence has NaN outputs and a log evidence
            of -inf. A Dask input gives a lazy Dask output.

        Raises:
            BayespplError: If a column or a cell of `rows` is invalid.
            NoExactAnswerError: If a row has no exact answer.
        """
        from bayesppl.api.predict import predict_rows

        return predict_rows(self._fitted_scenario, rows, ask, executor)
