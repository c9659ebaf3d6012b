"""Independent draws of the latent elements of a collapsed density: the axes, the enumerated elements, the rest."""

import numpy as np

from bayesppl.exact.contraction.sampling import draw_from_columns
from bayesppl.exact.hybrid.engine.collapsed_density import CollapsedDensity
from bayesppl.utils.threads import map_in_threads

_BATCH_CELL_COUNT = 2**20

# By variable: sorted element indices, and their values with axes (draw, element).
type ElementDraws = list[tuple[str, np.ndarray, np.ndarray]]


def draw_latent_elements(density: CollapsedDensity, points: np.ndarray, rng: np.random.Generator) -> ElementDraws:
    """Draw all latent elements of `density`, given one draw of its axes in each row of `points` (draw, axis)."""
    plan, merged_plan = density.plan, density.deduplicated.plan
    combinations = _draw_combinations(density, points, rng)
    assignment = density.build_assignment(points, combinations)
    draws = [(name, indices, assignment.get_values(name, indices)) for name, indices in plan.conditioned.items()]
    if all(len(indices) == len(merged_plan.latent[name]) for name, indices in plan.latent.items()):
        plan = merged_plan
    if not plan.steps:
        return draws
    # Draws with equal conditioned values are one batch member, so that they share an elimination.
    members = np.arange(len(points))
    if not plan.axes:
        combinations, members = np.unique(combinations, return_inverse=True)
        points = points[: len(combinations)]
    order = np.argsort(members, kind="stable")
    sorted_members = members[order]
    values = {name: np.empty((len(members), len(indices))) for name, indices in plan.eliminated.items()}
    batch_size = max(1, _BATCH_CELL_COUNT // plan.memory_cost)

    def draw_batch(task: tuple[int, np.random.Generator]) -> None:
        start, batch_rng = task
        batch = slice(start, start + batch_size)
        selected = slice(*sorted_members.searchsorted([start, start + batch_size]))
        assignment = density.build_assignment(points[batch], combinations[batch])
        for step in plan.steps:
            for name, array in step.draw_variables(assignment, sorted_members[selected] - start, batch_rng).items():
                values[name][order[selected]] = array

    starts = range(0, len(points), batch_size)
    first, *others = zip(starts, np.random.default_rng(rng.integers(2**63, size=2)).spawn(len(starts)), strict=True)
    draw_batch(first)  # It fills the steps' caches, which the threads then only read.
    map_in_threads(draw_batch, others)
    return draws + [(name, indices, values[name]) for name, indices in plan.eliminated.items()]


def _draw_combinations(density: CollapsedDensity, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    combination_count = density.plan.combination_count
    if combination_count == 1:
        return np.zeros(len(points), np.intp)
    point_indices = np.arange(len(points)) if density.plan.axes else np.zeros(len(points), np.intp)
    return draw_from_columns(
        lambda indices: density.compute_combination_probabilities(points[indices]).T,
        (combination_count, int(point_indices[-1]) + 1),
        point_indices,
        rng,
    )
