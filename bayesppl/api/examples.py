"""Example scenarios bundled with the package."""

from pathlib import Path
from typing import TYPE_CHECKING

from bayesppl.errors import BayespplError, format_unknown_name_error

if TYPE_CHECKING:
    from bayesppl.spec.scenario import Scenario


def list_example_paths() -> dict[str, Path]:
    """Return the spec path of each bundled example, keyed by name in alphabetical order."""
    package_directory = Path(__file__).parents[1]
    # `models` is inside the package in a wheel, and next to it in a source checkout.
    models_directory = (
        package_directory if (package_directory / "models").is_dir() else package_directory.parent
    ) / "models"
    return {path.stem: path for path in sorted(models_directory.glob("*.yaml"))}


def get_example_path(name: str) -> Path:
    """Return the spec path of the example `name`, or raise BayespplError if there is none."""
    paths = list_example_paths()
    if not isinstance(name, str) or name not in paths:
        raise BayespplError(format_unknown_name_error("there is no example", name, paths, "The examples"))
    return paths[name]


def example(name: str) -> "Scenario":  # noqa: UP037 (`inspect.signature` evaluates annotations)
    """Load a bundled example scenario.

    Args:
        name: Name of the example, such as "office".

    Returns:
        The scenario, including its evidence and query.

    Raises:
        BayespplError: If there is no example called `name`. The message lists the valid names.
    """
    from bayesppl.formats.spec_yaml import parse_yaml
    from bayesppl.spec.scenario import Scenario
    from bayesppl.utils.file_io import read_text

    return Scenario.from_dict(parse_yaml(read_text(get_example_path(name)), name), name)
