"""`sweep`: solves a scenario over a grid of values of one parameter."""

import math
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from functools import partial

import numpy as np

from bayesppl.analysis.marginals import check_has_queries
from bayesppl.analysis.sweep.crossings import StateProbabilityFunction, find_mode_changes
from bayesppl.analysis.sweep.points import build_interpolator, merge_columns, set_parameter, solve_point
from bayesppl.analysis.sweep.records import Sweep
from bayesppl.errors import BayespplError
from bayesppl.spec.argument_checks import check_executor_argument, check_progress_argument
from bayesppl.spec.scenario import Scenario
from bayesppl.utils.executors import run_in_order

MAX_GRID_SIZE = 10_000


def sweep(
    scenario: Scenario,
    path: str,
    values: Iterable[float],
    executor: Executor | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Sweep:
    """Compute the exact posterior with the parameter at `path` set to each of `values`.

    Args:
        scenario: The scenario to vary.
        path: A parameter path, as accepted by `Scenario.set`.
        values: From 1 to 10,000 finite numbers.
        executor: Runs one solve per task. None solves in this process.
        progress: Called with the completed and the total number of solves.

    Returns:
        A Sweep with the marginals at each value, and the values at which the most probable state changes.

    Raises:
        BayespplError: If `path` or a value is invalid, or no value has an answer.
    """
    check_has_queries(scenario, "follow")
    check_executor_argument(executor)
    check_progress_argument(progress)
    current = scenario.get(path)
    grid = _parse_grid(path, values)
    interpolator = build_interpolator(scenario, path, min(grid), max(grid)) if len(grid) > 3 else None
    if interpolator is None:
        set_parameter(scenario, path, max(grid))  # Reject an invalid upper end before solving anything.
        points = []
        for point in run_in_order(executor, solve_point, [(scenario, path, value) for value in grid]):
            points.append(point)
            if progress is not None:
                progress(len(points), len(grid))
    else:
        points = [interpolator(value) for value in grid]
    solved = [point for point in points if point.error is None]
    if not solved:
        raise points[0].error  # type: ignore[misc]
    columns, numeric = merge_columns(path, solved), solved[0].numeric
    curves = iter(np.array([point.align_values(columns) for point in points]).T)
    answers = {name: {cell: next(curves) for cell in cells} for name, cells in columns.items()}
    evaluate_point = interpolator or partial(solve_point, scenario, path)
    changes = [
        change
        for name, states in columns.items()
        if name not in numeric
        for change in find_mode_changes(
            StateProbabilityFunction(name, states, evaluate_point), grid, np.column_stack(list(answers[name].values()))
        )
    ]
    return Sweep(
        scenario=scenario,
        path=path,
        current=float(current),
        values=np.array(grid),
        answers=answers,
        numeric=numeric,
        log_evidence=np.array([point.log_evidence for point in points]),
        changes=tuple(changes),
        gaps={value: str(point.error) for value, point in zip(grid, points, strict=True) if point.error},
    )


def _parse_grid(path: str, values: Iterable[float]) -> list[float]:
    try:
        grid = [float(value) for value, _ in zip(values, range(MAX_GRID_SIZE + 1), strict=False)]
    except TypeError, ValueError, OverflowError:
        grid = []
    if isinstance(values, str) or not 0 < len(grid) <= MAX_GRID_SIZE or not all(map(math.isfinite, grid)):
        raise BayespplError(f"{path}: the values of a sweep must be from 1 to {MAX_GRID_SIZE:,} finite numbers")
    return grid
