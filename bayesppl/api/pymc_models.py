"""Import of a hand-written `pm.Model`. PyMC is loaded only when a model is passed."""

from dataclasses import replace
from typing import TYPE_CHECKING, cast

from bayesppl.spec.argument_checks import check_argument, check_scenario_argument, is_pymc_model
from bayesppl.spec.scenario import Scenario
from bayesppl.utils.late_binding import load_module

if TYPE_CHECKING:
    from pymc import Model

type ScenarioLike = Scenario | Model


def from_pymc(model: "Model") -> Scenario:  # noqa: UP037 (`inspect.signature` evaluates an unquoted annotation)
    """Translate a PyMC model into a Scenario with the same joint density.

    Each translated variable is compared with the model's own log-probability. One that has no translation, or that
    fails the comparison, is evaluated through its PyTensor graph. A warning of the logger `bayesppl` names each
    variable whose invalid parameters cut the prior.

    Args:
        model: The model. Each `pm.Data` is read at its current value.

    Returns:
        The scenario, with the observed values as evidence. `sample` and `check` draw from `model` itself.

    Raises:
        BayespplError: If `model` is not a `pm.Model`, or has no variables.
        NoExactAnswerError: If a variable can be neither translated nor integrated as a log-density factor.
    """
    check_argument("model", model, is_pymc_model(model), "give a pm.Model")
    from bayesppl.mcmc.hand_written import freeze_model
    from bayesppl.mcmc.libraries import suppress_library_warnings
    from bayesppl.mcmc.names import pymc_name, spec_name
    from bayesppl.pymc_import.importer import ModelImporter

    def unescape_name(name: str) -> str:
        return spec_name(name) if pymc_name(spec_name(name)) == name else name

    with suppress_library_warnings():
        importer = ModelImporter(freeze_model(model), unescape_name)
        scenario, point_count = load_module("import check").build_checked_scenario(importer)
    return replace(scenario, imported=importer.build_record()._replace(checked_point_count=point_count))


def convert_to_scenario(scenario: ScenarioLike) -> Scenario:
    """Return a Scenario as it is, and import a `pm.Model`. Anything else is an error."""
    if is_pymc_model(scenario):
        return from_pymc(scenario)
    check_scenario_argument(scenario)
    return cast("Scenario", scenario)
