"""Elimination of the records that no back end accepts: UnfittedCPD and TargetEvidence."""

from weakref import WeakKeyDictionary

from bayesppl.errors import NoExactAnswerError, format_name_list
from bayesppl.preprocess.jeffrey import convert_target_evidence
from bayesppl.spec.ir.variables import UnfittedCPD
from bayesppl.spec.network import Network
from bayesppl.spec.parser.evidence import serialize_value
from bayesppl.spec.scenario import Scenario

_fitted_scenarios: WeakKeyDictionary[Network, Scenario] = WeakKeyDictionary()


def preprocess_scenario(scenario: Scenario, fractions: bool = False) -> Scenario:
    """Fit unfitted tables, and convert target evidence to a likelihood.

    Args:
        scenario: Any scenario.
        fractions: Whether the result must be exact in rational arithmetic.

    Returns:
        An equivalent scenario without those records; `scenario` itself if it has none.

    Raises:
        BayespplError: The cases do not identify a table.
        ImpossibleEvidenceError: A case or a target state has probability zero.
        NoExactAnswerError: The required inference is intractable, or `fractions` is set and EM is needed.
    """
    return convert_target_evidence(fit_tables(scenario, fractions), fractions)


def fit_tables(scenario: Scenario, fractions: bool = False) -> Scenario:
    """Replace each UnfittedCPD with its EM estimate, which is cached per network. See `preprocess_scenario`."""
    if scenario.cases is None:
        return scenario
    unfitted_names = [name for name, variable in scenario.variables.items() if isinstance(variable.cpd, UnfittedCPD)]
    if not unfitted_names:
        return scenario
    if fractions:
        raise NoExactAnswerError(
            f"the cases have missing values, so EM fits the tables of {format_name_list(unfitted_names)} "
            "in floating point; omit `fractions`"
        )
    if scenario.network not in _fitted_scenarios:
        from bayesppl.preprocess.parameter_learning import learn_tables

        _fitted_scenarios[scenario.network] = (
            scenario.replace_records(cpds=learn_tables(scenario)).observe(None).do(None)
        )
    fitted = _fitted_scenarios[scenario.network]
    if not fitted.is_discrete:
        return scenario.replace_records(cpds={name: fitted.variables[name].cpd for name in unfitted_names})
    # Derive the result from the cached network, so that its inference plans are reused.
    interventions = {
        name: serialize_value(fitted.variables[name], state) for name, state in scenario.interventions.items()
    }
    return fitted.do(interventions).replace_records(evidence=scenario.evidence).asking(scenario.ask)
