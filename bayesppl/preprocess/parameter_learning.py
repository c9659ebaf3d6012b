"""Parameter learning from incomplete cases: selects the relevant subnetwork, validates the cases, and runs EM."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from bayesppl.errors import BayespplError, ImpossibleEvidenceError, NoExactAnswerError, format_name_list
from bayesppl.exact.contraction.cutset import DEFAULT_MAX_BYTES
from bayesppl.exact.discrete.circuit import Circuit, CircuitSignature
from bayesppl.preprocess.em import ExpectationMaximization
from bayesppl.spec.ir.data import Cases
from bayesppl.spec.ir.variables import (
    ConditionalDistribution,
    DirichletCPD,
    NoisyOrCPD,
    TabularCPD,
    UnfittedCPD,
    Variable,
)
from bayesppl.spec.parser.cpt_nesting import format_row_condition
from bayesppl.spec.scenario import Scenario

MIN_EXPECTED_COUNT = 0.01


def learn_tables(scenario: Scenario) -> dict[str, ConditionalDistribution]:
    """Return a TabularCPD for each UnfittedCPD.

    A Dirichlet table enters EM at its posterior mean and is not replaced.
    """
    problem = ParameterLearningProblem(scenario)
    problem.check_cases()
    tables = problem.em.split_tables(parameters := problem.em.fit_parameters(problem.has_latent_variable))
    problem.warn_about_low_counts(parameters)
    return {
        name: TabularCPD.from_weights(scenario.variables[name].cpd.given, tables[name])
        for name in problem.unfitted_names
    }


class ParameterLearningProblem:
    """The subnetwork on which the unfitted tables depend, given the pattern of missing values."""

    def __init__(self, scenario: Scenario) -> None:
        assert scenario.cases is not None
        self._cases: Cases = scenario.cases
        self._message_prefix = f"{scenario.origin}: " if scenario.origin else ""
        self._variables = variables = {
            name: variable for name, variable in scenario.variables.items() if not variable.plate
        }
        self._observed_masks = {
            name: codes >= 0 for name, codes in self._cases.columns.items() if codes.max(initial=-1) >= 0
        }
        self._informative_masks = self._find_informative_cases()
        self.unfitted_names = [name for name, variable in variables.items() if isinstance(variable.cpd, UnfittedCPD)]
        coupled_names = self._find_coupled_variables()
        required_names = coupled_names.union(*[variables[name].parents for name in coupled_names])
        names = tuple([name for name in variables if name in required_names])
        # Children first, so that an error names the observed variable rather than its continuous parent.
        priors = {
            name: prior
            for name in reversed(names)
            if name in coupled_names and (prior := self._get_pseudo_counts(name)) is not None
        }
        initial_variables = {
            name: _replace_with_uniform_table(variables[name], prior.shape) for name, prior in priors.items()
        }
        self.has_latent_variable = any(name not in self._observed_masks for name in coupled_names)
        self.em = ExpectationMaximization(
            self._build_circuit(
                variables | initial_variables, CircuitSignature(names, frozenset(required_names - coupled_names))
            ),
            priors,
            self._cases,
        )

    def check_cases(self) -> None:
        """Raise an error if a case is impossible, or if no case informs some row of an unfitted table."""
        for case in self.em.find_impossible_cases():
            cells = [
                f"{name}={self._variables[name].states[codes[case]]}"
                for name, codes in self._cases.columns.items()
                if codes[case] >= 0
            ]
            raise ImpossibleEvidenceError(
                f"{self._message_prefix}the specified tables make this case impossible: {format_name_list(cells)}; "
                "correct the case, or the zero that excludes it"
            )
        for name in self.unfitted_names:
            for row in np.flatnonzero(self._find_unobserved_rows(name)):
                raise self._make_unobserved_error(
                    name, format_row_condition(self._variables[name].cpd.given, int(row)) or "it"
                )

    def warn_about_low_counts(self, parameters: np.ndarray) -> None:
        """Log a warning for tables with a row whose expected count is below MIN_EXPECTED_COUNT cases."""
        counts = self.em.split_tables(self.em.compute_expectations(parameters)[1])
        min_count = MIN_EXPECTED_COUNT * self._cases.counts.min()
        low_count_names = [name for name in self.unfitted_names if counts[name].sum(axis=-1).min() < min_count]
        if low_count_names:
            logging.getLogger("bayesppl").warning(
                "%ssome rows of %s have an expected count near 0, and are arbitrary; `dirichlet: 1` gives them a prior",
                self._message_prefix,
                format_name_list(low_count_names),
            )

    def _find_informative_cases(self) -> dict[str, np.ndarray]:
        """Return, per variable, the mask of cases that observe it or a descendant. Only those inform its table."""
        masks = dict(self._observed_masks)
        for name in reversed(self._variables):
            for parent in self._variables[name].parents if name in masks else ():
                masks[parent] = masks[name] | masks.get(parent, False)
        return masks

    def _find_coupled_variables(self) -> set[str]:
        """Return the variables whose CPDs are connected to an unfitted table through variables with missing values."""
        dependents = defaultdict(list)
        for name in self._informative_masks:
            for member in (name, *self._variables[name].parents):
                if member not in self._observed_masks or not self._observed_masks[member].all():
                    dependents[member].append(name)
        coupled_names: set[str] = set()
        pending = list(self.unfitted_names)
        while pending:
            name = pending.pop()
            if name not in self._informative_masks:
                raise self._make_unobserved_error(name, "it or any of its descendants")
            if name not in coupled_names:
                coupled_names.add(name)
                for member in (name, *self._variables[name].parents):
                    pending += dependents.pop(member, ())
        return coupled_names

    def _get_pseudo_counts(self, name: str) -> np.ndarray | None:
        """Return the pseudo-counts of a table that EM updates, or None for a constant table."""
        variable = self._variables[name]
        cpd = variable.cpd
        if isinstance(cpd, TabularCPD | NoisyOrCPD):
            return None
        if isinstance(cpd, DirichletCPD):
            return cpd.prior
        if isinstance(cpd, UnfittedCPD):
            return np.zeros([*[len(parent.states) for parent in cpd.given], len(variable.states)])
        raise self._make_non_tabular_error(name)

    def _build_circuit(self, variables: Mapping[str, Variable], signature: CircuitSignature) -> Circuit:
        try:
            circuit = Circuit(variables, (), signature)
            circuit.plan_contraction(DEFAULT_MAX_BYTES)
            return circuit
        except NoExactAnswerError as error:
            raise NoExactAnswerError(
                f"{self._message_prefix}EM cannot fit the tables of {format_name_list(self.unfitted_names)}, so "
                "fill in the missing values of the cases or specify those tables. "
                f"It needs exact inference, and {error}"
            ) from None

    def _find_unobserved_rows(self, name: str) -> np.ndarray:
        """Return the mask of rows that match no informative case, or a state that a learned parent never takes."""
        variable, columns = self._variables[name], self._cases.columns
        is_unobserved = np.ones([len(parent.states) for parent in variable.cpd.given], bool)
        if all(parent in self._observed_masks for parent in variable.parents):
            is_complete = np.all(
                [self._informative_masks[name], *[self._observed_masks[parent] for parent in variable.parents]], axis=0
            )
            is_unobserved[tuple([columns[parent][is_complete] for parent in variable.parents])] = False
        if is_unobserved.any():
            case_counts = self._cases.counts * self._informative_masks[name]
            _, counts = self.em.compute_expectations(self.em.uniform_parameters, case_counts)
            is_unobserved &= self.em.split_tables(counts)[name].sum(axis=-1) == 0
            for axis, parent in enumerate(variable.parents):
                if parent in self._observed_masks and isinstance(self._variables[parent].cpd, UnfittedCPD):
                    is_absent = np.bincount(columns[parent] + 1, minlength=is_unobserved.shape[axis] + 1)[1:] == 0
                    np.moveaxis(is_unobserved, axis, 0)[is_absent] = True
        return is_unobserved

    def _make_unobserved_error(self, name: str, condition: str) -> BayespplError:
        return BayespplError(
            f"{self._message_prefix}{name}: no case observes {condition}, so its row cannot be learned; "
            "add such a case, or give the table a prior with `dirichlet: 1`"
        )

    def _make_non_tabular_error(self, name: str) -> BayespplError:
        return BayespplError(
            f"{self._message_prefix}{name}: EM works with tables only, but missing values in the cases couple "
            f"this variable to the tables of {format_name_list(self.unfitted_names)}; fill in those values, "
            "or give the tables a prior with `dirichlet: 1`"
        )


def _replace_with_uniform_table(variable: Variable, shape: tuple[int, ...]) -> Variable:
    return replace(variable, cpd=TabularCPD.from_weights(variable.cpd.given, np.ones(shape)))
