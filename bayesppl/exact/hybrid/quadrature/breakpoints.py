"""Panel boundaries at the roots of critical functions, so that no jump or narrow peak lies between two nodes."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from bayesppl.errors import build_no_exact_answer_error
from bayesppl.exact.hybrid.model.affine import is_affine
from bayesppl.exact.hybrid.model.interval_arithmetic import build_hull
from bayesppl.exact.hybrid.quadrature.clenshaw_curtis import MAX_NODE_GAP
from bayesppl.exact.hybrid.quadrature.critical_functions import MAX_FEW_TERMS, CriticalFunction
from bayesppl.exact.hybrid.quadrature.root_finding import isolate_roots, solve_by_newton
from bayesppl.exact.hybrid.quadrature.transforms import AxisTransform
from bayesppl.spec.ir.expressions import Expression

# A smooth function with more pairs of line and term is first tried on a sample of the lines.
_MAX_UNSAMPLED_PROBLEMS, _SAMPLED_LINE_COUNT = 4_000, 24
_MAX_CHUNK_PROBLEMS = 2**18
_MAX_INTERSECTED_FUNCTIONS = 16
_MAX_SEED_COUNT = 24
# An expression is unresolved if it changes by this fraction of its change over two node spacings within the first.
_SATURATION_RATIO = 0.8
# The search range for a periodic function, in scales of the reference point, beyond the axis's starting values.
_PERIODIC_SEARCH_RADIUS = 40.0
# Starting points of Newton's method, in scales of the reference point, with axes (start, unknown).
_NEWTON_STARTS = np.array([[0.13, -0.07, 0.11], [1.3, 0.9, -1.1], [-1.2, 1.4, 0.8], [0.9, -1.3, -0.7], [-1, -0.8, 1.2]])

# Maps lines and coordinates to the node spacing there; negative where the initial panels do not reach.
type SpacingFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Breakpoints(NamedTuple):
    """Enclosures of roots: their lines, lower and upper coordinates, and whether they are discontinuities."""

    line: np.ndarray
    low: np.ndarray
    high: np.ndarray
    is_jump: np.ndarray

    def select_roots(self, selection: np.ndarray) -> Breakpoints:
        return Breakpoints(*(array[selection] for array in self))


def _concatenate_roots(parts: Sequence[Breakpoints]) -> Breakpoints:
    empty = Breakpoints(np.zeros(0, dtype=np.intp), np.zeros(0), np.zeros(0), np.zeros(0, dtype=bool))
    return Breakpoints(*map(np.concatenate, zip(empty, *parts, strict=True)))


class BreakpointFinder:
    """Locates breakpoints on the lines of a nested quadrature rule.

    Args:
        functions: The critical functions, whose axes are in nesting order.
        axes: The transform of each axis.
        center: A typical point, in coordinates. It supplies the inner axes on an outer line.
        scales: The spread of each coordinate around `center`.
    """

    def __init__(
        self,
        functions: Sequence[CriticalFunction],
        axes: Sequence[AxisTransform],
        center: np.ndarray,
        scales: np.ndarray,
    ) -> None:
        self.functions, self._axes, self._center, self._scales = functions, axes, center, scales
        self._root_axes = {item: item.find_axes(item.critical.root_expression) for item in functions}
        self._constant_roots: dict[CriticalFunction, tuple[np.ndarray, ...]] = {}

    def permute_axes(self, order: Sequence[int]) -> BreakpointFinder:
        """Return the finder for the nesting `order`."""
        if list(order) == sorted(order):
            return self
        functions = [
            replace(item, axes={ref: order.index(axis) for ref, axis in item.axes.items()}) for item in self.functions
        ]
        return BreakpointFinder(
            functions, [self._axes[k] for k in order], self._center[list(order)], self._scales[list(order)]
        )

    def _build_points(self, prefixes: np.ndarray, coordinates: np.ndarray) -> list[np.ndarray]:
        """Return the value of each axis: from `prefixes`, then from `coordinates`, and then from the center."""
        columns = [*prefixes.T, coordinates, *self._center[prefixes.shape[1] + 1 :]]
        return [axis.to_value(column) for axis, column in zip(self._axes, columns, strict=True)]

    def find_breakpoints(self, prefixes: np.ndarray, compute_spacing: SpacingFunction) -> Breakpoints:
        """Return the roots that nodes could miss, on the lines with outer coordinates `prefixes` (line, level)."""
        level, parts = prefixes.shape[1], []
        for function in self.functions:
            if max(self._root_axes[function]) != level:
                continue
            lines = np.arange(len(prefixes))
            problem_count = len(lines) * function.term_count
            if not function.is_jump and function.term_count > MAX_FEW_TERMS and problem_count > _MAX_UNSAMPLED_PROBLEMS:
                sample = np.unique(np.linspace(0, len(lines) - 1, _SAMPLED_LINE_COUNT).astype(np.intp))
                if not len(self._find_unresolved_roots(function, prefixes, sample, compute_spacing).line):
                    continue
            chunks = np.array_split(lines, min(1 + problem_count // _MAX_CHUNK_PROBLEMS, len(lines)))
            parts += [self._find_unresolved_roots(function, prefixes, chunk, compute_spacing) for chunk in chunks]
        parts += [self._find_intersections(*system, prefixes, compute_spacing) for system in self._systems[level]]
        return _concatenate_roots(parts)

    def _find_unresolved_roots(
        self, function: CriticalFunction, prefixes: np.ndarray, lines: np.ndarray, compute_spacing: SpacingFunction
    ) -> Breakpoints:
        if len(self._root_axes[function]) > 1:
            positions, terms, low, high = self._find_roots(function, prefixes[lines])
        else:
            if function not in self._constant_roots:
                self._constant_roots[function] = self._find_roots(function, prefixes[:1])[1:]
            terms, low, high = (np.tile(array, len(lines)) for array in self._constant_roots[function])
            positions = np.repeat(np.arange(len(lines)), len(terms) // len(lines))
        roots = Breakpoints(lines[positions], low, high, np.full(len(low), function.is_jump))
        if function.is_jump or not len(low):
            return roots
        spacing = compute_spacing(roots.line, low)
        level, is_few = prefixes.shape[1], function.term_count <= MAX_FEW_TERMS
        # An enclosing expression may be constant at the center of the inner axes, and have a peak elsewhere.
        reads_inner = max(function.find_axes(*function.critical.enclosing), default=0) > level
        if is_few and reads_inner and len(function.critical.enclosing) > 1:
            return roots
        points = self._build_points(prefixes[roots.line], low)
        is_unresolved = self._is_saturated(function, points, terms, level, np.abs(spacing), reads_inner)
        return roots.select_roots(is_unresolved | (is_few & (spacing < 0)))

    def _is_saturated(
        self,
        function: CriticalFunction,
        points: list[np.ndarray],
        terms: np.ndarray,
        level: int,
        spacing: np.ndarray,
        includes_flat: bool,
    ) -> np.ndarray:
        """Return where an enclosing expression completes its change within one `spacing` from the root."""
        axis, points = self._axes[level], list(points)
        points[level] = axis.to_value(
            axis.to_coordinate(points[level]) + spacing * np.array([[0], [-1], [1], [-2], [2]])
        )
        is_saturated = np.zeros(len(terms), dtype=bool)
        for position, expression in enumerate(function.critical.enclosing):
            values = np.broadcast_to(function.evaluate_terms(expression, points, terms), points[level].shape)
            near, far = np.abs(values[1:3] - values[0]), np.abs(values[3:] - values[0])
            is_changed = ~(near <= 1e-12 * np.abs(values[0]))
            is_saturated |= (is_changed & ~(near < _SATURATION_RATIO * far)).any(axis=0)
            if includes_flat and position == 0 and len(function.critical.enclosing) > 1:
                is_saturated |= ~is_changed.any(axis=0)
        return is_saturated

    def _find_roots(self, function: CriticalFunction, prefixes: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the line, the term, and the lower and upper coordinate of every root on the lines of `prefixes`."""
        level, expression = prefixes.shape[1], function.critical.root_expression
        axis, center, scale = self._axes[level], self._center[level], self._scales[level]
        lines, terms = np.divmod(np.arange(len(prefixes) * function.term_count), function.term_count)
        points = self._build_points(prefixes[lines], np.asarray(center))
        if is_affine(expression, [reference for reference, index in function.axes.items() if index == level]):
            low, high = map(axis.to_coordinate, _solve_affine(function, expression, points, terms, level))
            is_inside = (low > axis.min_coordinate) & (high < axis.max_coordinate)
            return lines[is_inside], terms[is_inside], low[is_inside], high[is_inside]

        def may_cross_zero(problems: np.ndarray, *ends: np.ndarray) -> np.ndarray:
            box = [build_hull(values[problems] if values.ndim else values) for values in map(np.asarray, points)]
            box[level] = build_hull(*(axis.to_value(center + scale * np.sinh(end)) for end in ends))
            low, high = function.bound_terms(box, terms[problems])
            return np.asarray((low < 0) & (high >= 0))

        def has_sign_change(problems: np.ndarray, *ends: np.ndarray) -> np.ndarray:
            box = [values[problems] if values.ndim else values for values in map(np.asarray, points)]
            box[level] = axis.to_value(center + scale * np.sinh(ends))
            is_negative = function.evaluate_terms(expression, box, terms[problems]) < 0
            return np.asarray(is_negative[0] != is_negative[1])

        fallback = None if function.is_jump else has_sign_change
        limits = np.array([axis.min_coordinate, axis.max_coordinate])
        starts = np.append(axis.get_start_coordinates(), center)
        radius = _PERIODIC_SEARCH_RADIUS * max(scale, np.ptp(starts) / 6)
        for search_range in (limits, np.clip([starts.min() - radius, starts.max() + radius], *limits)):
            start, end = np.arcsinh((search_range - center) / scale)
            if (roots := isolate_roots(may_cross_zero, len(lines), start, end, fallback)) is not None:
                problems, *ends = roots
                return lines[problems], terms[problems], *(center + scale * np.sinh(end) for end in ends)
        if not function.is_jump and function.term_count > MAX_FEW_TERMS:  # The terms' peaks overlap everywhere.
            return lines[:0], terms[:0], np.zeros(0), np.zeros(0)
        raise build_no_exact_answer_error("an expression changes sign too often to locate each of its roots")

    @cached_property
    def _systems(self) -> list[list[tuple[Sequence[CriticalFunction], list[int]]]]:
        """By level: the tuples of functions that can have isolated common roots, and the axes that they solve for."""
        functions = sorted(
            (item for item in self.functions if item.term_count <= MAX_FEW_TERMS),
            key=lambda item: -len(self._root_axes[item]),
        )[:_MAX_INTERSECTED_FUNCTIONS]
        return [list(self._iterate_systems(functions, level)) for level in range(len(self._axes))]

    def _iterate_systems(
        self, functions: Sequence[CriticalFunction], level: int
    ) -> Iterator[tuple[Sequence[CriticalFunction], list[int]]]:
        candidates = [item for item in functions if max(self._root_axes[item]) > level]
        for size in range(2, len(self._axes) - level + 1):
            for system in combinations_with_replacement(candidates, size):
                unknowns = sorted({axis for item in system for axis in self._root_axes[item] if axis >= level})
                has_enough_terms = all(system.count(item) <= item.term_count for item in system)
                if len(unknowns) == size and unknowns[0] == level and has_enough_terms:
                    yield system, unknowns

    def _find_intersections(
        self,
        system: Sequence[CriticalFunction],
        unknowns: list[int],
        prefixes: np.ndarray,
        compute_spacing: SpacingFunction,
    ) -> Breakpoints:
        """Return the coordinates at which the zero sets of `system` meet, in any of the inner coordinates."""
        level, axis = prefixes.shape[1], self._axes[prefixes.shape[1]]
        shape = len(prefixes), len(_NEWTON_STARTS), *(function.term_count for function in system)
        lines, starts, *terms = np.unravel_index(np.arange(math.prod(shape)), shape)
        points = self._build_points(prefixes[lines], np.asarray(self._center[level]))

        def build_points(values: np.ndarray) -> list[np.ndarray]:
            return [values[:, unknowns.index(k)] if k in unknowns else item for k, item in enumerate(points)]

        def compute_residuals(values: np.ndarray) -> np.ndarray:
            pairs = zip(system, terms, strict=True)
            return np.column_stack(
                [f.evaluate_terms(f.critical.root_expression, build_points(values), t) for f, t in pairs]
            )

        start_values = np.column_stack(
            [self._axes[k].to_value(self._center[k] + self._scales[k] * _NEWTON_STARTS[:, k]) for k in unknowns]
        )
        solutions = solve_by_newton(compute_residuals, start_values[starts], np.ptp(start_values, axis=0))
        coordinates = axis.to_coordinate(solutions[:, 0])
        is_retained = (coordinates > axis.min_coordinate) & (coordinates < axis.max_coordinate)
        for k, values in zip(unknowns, solutions.T, strict=True):
            is_retained &= (values > self._axes[k].low) & (values < self._axes[k].high)
        spacing = np.abs(compute_spacing(lines, np.nan_to_num(coordinates)))
        for function, indices in zip(system, terms, strict=True):
            if not function.is_jump and level in self._root_axes[function]:
                is_retained &= self._is_saturated(function, build_points(solutions), indices, level, spacing, False)
        is_jump = np.zeros(len(lines), dtype=bool)
        return Breakpoints(lines, coordinates, coordinates, is_jump).select_roots(is_retained)

    def estimate_spacing(self, coordinates: np.ndarray, level: int | slice = slice(None)) -> np.ndarray:
        """Return the node spacing of a rule around the center, at `coordinates` of one level or of all."""
        return MAX_NODE_GAP * np.hypot(3 * self._scales[level], coordinates - self._center[level])

    def build_seed_points(self) -> np.ndarray:
        """Return coordinates (point, axis) at and between the breakpoints of each level, as starts of a mode search."""
        points = np.zeros((1, 0))
        for level, center in enumerate(self._center):
            roots = self.find_breakpoints(points, lambda _, coordinates, k=level: self.estimate_spacing(coordinates, k))  # type: ignore[misc]
            line, low = np.unique(np.stack([roots.line, roots.low]), axis=1)
            is_same_line = np.diff(line) == 0
            lines = np.concatenate([line, line[1:][is_same_line]]).astype(np.intp)
            coordinates = np.concatenate([low, (low[1:] + low[:-1])[is_same_line] / 2])
            selected = np.random.default_rng(0).permutation(len(lines))[: _MAX_SEED_COUNT * len(points)]
            prefixes = np.vstack([points, points[lines[selected]]])
            points = np.column_stack([prefixes, np.append(np.full(len(points), center), coordinates[selected])])
        return points[1:]


def _solve_affine(
    function: CriticalFunction, expression: Expression, points: list[np.ndarray], terms: np.ndarray, level: int
) -> tuple[np.ndarray, np.ndarray]:
    """Enclose the root of an expression that is affine in the axis `level`. NaN or infinite where it has none."""

    def evaluate_at(value: np.ndarray) -> np.ndarray:
        return function.evaluate_terms(expression, [*points[:level], value, *points[level + 1 :]], terms)

    intercept = evaluate_at(np.zeros(len(terms)))
    step = 1 + np.abs(intercept)
    slope = (evaluate_at(step) - intercept) / step
    root = -intercept / slope
    root -= evaluate_at(root) / slope
    # The rounding error of the expression is proportional to its largest term.
    margin = 1e-15 * (np.abs(root) + sum(np.abs(values) for values in points[:level]))
    return root - margin, root + margin
