"""Export to files and other libraries. Targets that store only numeric tables receive the tables fitted by EM."""

from typing import TYPE_CHECKING

from bayesppl.formats import adapters, registry
from bayesppl.preprocess.pipeline import fit_tables
from bayesppl.spec.argument_checks import check_scenario_argument
from bayesppl.spec.scenario import Scenario
from bayesppl.utils.file_io import PathLike

if TYPE_CHECKING:  # Annotations with these names are quoted, because `inspect.signature` evaluates them.
    from pgmpy.models import DiscreteBayesianNetwork, LinearGaussianBayesianNetwork
    from pyagrum import BayesNet


def save(scenario: Scenario, path: PathLike) -> None:
    """Write a scenario as a spec or a network file. A warning lists whatever the format omits.

    Args:
        scenario: The scenario to write.
        path: Output path. Its extension selects the format.

    Raises:
        BayespplError: If the extension is unknown, the format cannot represent `scenario`, or the write fails.
    """
    check_scenario_argument(scenario)
    is_spec_format = registry.get_format_extension(path) in registry.SPEC_EXTENSIONS
    registry.write_scenario(scenario if is_spec_format else fit_tables(scenario), path)


def to_pgmpy(scenario: Scenario) -> "DiscreteBayesianNetwork | LinearGaussianBayesianNetwork":  # noqa: UP037
    """Convert a scenario to a pgmpy network.

    Args:
        scenario: A discrete or linear Gaussian scenario.

    Returns:
        A DiscreteBayesianNetwork, or a LinearGaussianBayesianNetwork if every variable is continuous.

    Raises:
        BayespplError: If pgmpy is not installed or cannot represent `scenario`.
    """
    check_scenario_argument(scenario)
    return adapters.to_pgmpy(fit_tables(scenario))


def to_pyagrum(scenario: Scenario) -> "BayesNet":  # noqa: UP037
    """Convert a scenario to a pyAgrum network.

    Args:
        scenario: A discrete scenario.

    Returns:
        A BayesNet of LabelizedVariables.

    Raises:
        BayespplError: If pyAgrum is not installed or cannot represent `scenario`.
    """
    check_scenario_argument(scenario)
    return adapters.to_pyagrum(fit_tables(scenario))
