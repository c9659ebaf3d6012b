"""Type checks for the arguments that public functions share. Each raises BayespplError with a remedy."""

import os
import sys

from bayesppl.errors import BayespplError
from bayesppl.spec.scenario import Scenario


def check_argument(name: str, value: object, is_valid: bool, remedy: str) -> None:
    """Reject an argument of the wrong type.

    Args:
        name: The parameter name.
        value: The argument, whose type the message reports.
        is_valid: Whether the argument is acceptable.
        remedy: What to pass instead.

    Raises:
        BayespplError: `is_valid` is false.
    """
    if not is_valid:
        actual = "None" if value is None else f"of type {type(value).__name__}"
        raise BayespplError(f"{name}: is {actual}; {remedy}")


def is_pymc_model(value: object) -> bool:
    """Return whether `value` is a `pm.Model`, without importing PyMC."""
    return "pymc" in sys.modules and isinstance(value, sys.modules["pymc"].Model)


def check_scenario_argument(scenario: object) -> None:
    """Require a Scenario."""
    remedy = "make a Scenario with bp.load(path), bp.example(name) or bp.Scenario.from_dict(spec)"
    if is_pymc_model(scenario):
        remedy = "convert it with bp.from_pymc(model)"
    check_argument("scenario", scenario, isinstance(scenario, Scenario), remedy)


def check_path_argument(path: object) -> None:
    """Require a string or a path-like object."""
    check_argument("path", path, isinstance(path, str | os.PathLike), "give a file path")


def check_executor_argument(executor: object) -> None:
    """Require None or an object with a `submit` method."""
    remedy = "give a concurrent.futures.Executor, such as a Dask client's get_executor(), or None"
    check_argument("executor", executor, executor is None or hasattr(executor, "submit"), remedy)


def check_progress_argument(progress: object) -> None:
    """Require None or a callable."""
    check_argument(
        "progress", progress, progress is None or callable(progress), "give a function of two numbers, or None"
    )
