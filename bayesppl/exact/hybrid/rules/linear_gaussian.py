"""Joint integration of Normal variables that enter means linearly: regressions, group effects and state spaces.

Each Normal factor contributes one equation per element to a least-squares system, which is solved by a banded QR
factorization (a square-root information filter).
"""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np

from bayesppl.errors import build_improper_posterior_error
from bayesppl.exact.hybrid.distributions.base import Numeric
from bayesppl.exact.hybrid.distributions.families.real import Normal
from bayesppl.exact.hybrid.distributions.families.singular import Flat
from bayesppl.exact.hybrid.distributions.log_math import LOG_SQRT_2PI
from bayesppl.exact.hybrid.model.affine import AffineForm, combine_affine, extract_affine, is_affine, scale_affine
from bayesppl.exact.hybrid.model.evaluator import Assignment, FactorEvaluator, sum_by_index
from bayesppl.exact.hybrid.model.intervals import IntervalAnalysis
from bayesppl.exact.hybrid.model.nodes import EMPTY_INDEX, Factor, LoweredModel, Node, find_indices
from bayesppl.exact.hybrid.rules.base import (
    Cost,
    EliminationProblem,
    EliminationRule,
    FactorInputs,
)
from bayesppl.exact.hybrid.rules.gaussian_equations import Equations, Solution, pack_equations, stack_equations
from bayesppl.exact.hybrid.rules.gaussian_matching import (
    MEAN,
    evaluate_noise_scale,
    get_normal_family,
    get_only_row,
    is_linear_gaussian,
)
from bayesppl.exact.hybrid.rules.gaussian_posterior import GaussianPosterior
from bayesppl.exact.hybrid.rules.gaussian_statistics import (
    ScaledSystem,
    Unknowns,
    compress_equations,
    find_equation_order,
    merge_exchangeable_groups,
    sort_equations,
)
from bayesppl.exact.hybrid.rules.kernels import (
    select_kernel,
    solve_banded_least_squares,
    solve_banded_transposed,
    solve_banded_triangular,
)
from bayesppl.spec.ir.expressions import (
    Constant,
    Expression,
    Leaf,
    NumericValue,
    Reference,
    iter_leaves,
    iter_references,
)
from bayesppl.spec.ir.variables import DeterministicCPD, Distribution, ParametricCPD

_MIN_COMPRESSED_ROWS = 20
_MIN_CENTERED_MAGNITUDE = 1e4
_PRIOR_CENTERING_WEIGHT = 1e-7
_MAX_CACHED_SYSTEMS = 4
_MIN_SHARING_VARIABLES, _MAX_CACHED_CELLS = 4, 2**23
_MAX_RANK_CHECKS = 256
_RANK_TOLERANCE = 1e-12


class LinearGaussianRule(EliminationRule):
    """Integrates out a linear Gaussian subsystem.

    The unknowns of the largest plate come first and form a band. The others follow as dense columns.

    Attributes:
        size: The number of unknowns.
        banded_count: The number of unknowns in the band.
        bandwidth: The largest distance between two banded unknowns of one equation.
        factor_columns: For each factor and input, the unknown that each element reads; -1 if it has a value.
    """

    priority = 30

    @classmethod
    def match_variable(cls, node: Node) -> bool:
        cpds = [lowered_cpd.cpd for lowered_cpd in node.cpds]
        return all(
            isinstance(cpd, ParametricCPD) and {row.family for row in cpd.rows} <= {Normal.name, Flat.name}
            for cpd in cpds
        )

    @classmethod
    def match_factors(cls, model: LoweredModel, intervals: IntervalAnalysis, factors: FactorInputs) -> list[Factor]:
        return [factor for factor, inputs in factors.items() if is_linear_gaussian(factor, inputs)]

    @classmethod
    def describe_method(cls, node: Node) -> str:
        return "linear Gaussian for"

    def __init__(self, problem: EliminationProblem) -> None:
        super().__init__(problem)
        self._order_unknowns()
        self._flat_names = [name for name in problem.element_indices if problem.model.nodes[name].improper_mask.any()]
        self.factor_columns = {
            factor: {ref: self.find_columns(ref.name, factor.input_indices[ref]) for ref in inputs}
            for factor, inputs in problem.factors.items()
        }
        self.bandwidth = max(map(self._compute_bandwidth, self.factor_columns.values()))
        self._offset_inputs = {factor: self._find_offset_inputs(factor) for factor in problem.density_factors}
        self._compressed: dict[Factor, Equations | None] = dict.fromkeys(
            filter(self._is_compressible, problem.density_factors)
        )
        self._width = self.bandwidth + 2 + self.size - self.banded_count
        self._unknowns = Unknowns(self.banded_count, np.ones(self.size), np.arange(self.size))
        self._reduced_systems: dict[bytes, ScaledSystem] = {}
        self._posteriors: dict[bytes, GaussianPosterior] = {}

    @np.errstate(all="ignore")
    def estimate_cost(self) -> Cost:
        if self._has_only_scales:
            columns, _, _, unknowns = self._get_reduced_system(EMPTY_INDEX)
            row_count = len(columns) + len(unknowns.multiplicities)
        else:
            row_count = self.size + sum(
                len(self._get_compressed(factor).columns if factor in self._compressed else factor.element_indices)
                for factor in self.problem.density_factors
            )
        return Cost(row_count * self._width * (1 + self._width // 8), row_count * self._width)

    def _order_unknowns(self) -> None:
        nodes, element_indices = self.problem.model.nodes, self.problem.element_indices
        plate_sizes: Counter[str | None] = Counter()
        for name, indices in element_indices.items():
            plate_sizes[nodes[name].plate] += len(indices) * (nodes[name].plate is not None)
        plate, self.banded_count = plate_sizes.most_common(1)[0]
        sort_keys = [
            indices
            if self.banded_count and nodes[name].plate == plate
            else np.full(len(indices), np.iinfo(np.intp).max)
            for name, indices in element_indices.items()
        ]
        columns = np.argsort(np.argsort(np.concatenate(sort_keys), kind="stable"))
        self.size = len(columns)
        offsets = np.cumsum(list(map(len, sort_keys)))
        self._variable_columns = dict(zip(element_indices, np.split(columns, offsets), strict=False))

    def find_columns(self, name: str, element_indices: np.ndarray) -> np.ndarray:
        """Return the index of the unknown for each element of `name`, or -1 if it is not eliminated."""
        positions = find_indices(self.problem.element_indices[name], element_indices)
        return np.where(positions >= 0, self._variable_columns[name][positions], -1)

    def _compute_bandwidth(self, columns: Mapping[Reference, np.ndarray]) -> int:
        banded = [np.where(column < self.banded_count, column, -1) for column in columns.values()]
        first = reduce(np.minimum, [np.where(column < 0, self.banded_count, column) for column in banded])
        return max(int((reduce(np.maximum, banded) - first).max()), 0)

    def _find_offset_inputs(self, factor: Factor) -> list[Reference] | None:
        """Return the conditioned inputs of the residual, or None unless all are scalars that shift it linearly."""
        assert isinstance(factor.lowered_cpd.cpd, ParametricCPD)
        row, *other_rows = factor.lowered_cpd.cpd.rows
        if other_rows or get_normal_family(row) is None:
            return None
        names, mean, unknowns = self.problem.conditioned_names, row.parameters[MEAN], self.problem.factors[factor]
        inputs = [reference for reference in dict.fromkeys(iter_references(mean)) if reference.name in names]
        is_scalar = all(
            not ref.states and len(factor.input_indices[ref]) == 1 and ref not in unknowns for ref in inputs
        )
        is_linear = is_scalar and all(isinstance(leaf, Constant | NumericValue) for leaf in iter_leaves(mean) if inputs)
        return inputs if factor.node.name not in names and is_linear and is_affine(mean, [*inputs, *unknowns]) else None

    def _has_constant_residual(self, factor: Factor) -> bool:
        """Return whether nothing but the noise scale of `factor` varies across a batch."""
        return self._offset_inputs[factor] == []

    def _is_compressible(self, factor: Factor) -> bool:
        """Return whether only offsets and a common noise scale vary across a batch, so that QR reduces the rows."""
        is_dense = all(len(columns) == 1 for columns in self.factor_columns[factor].values())
        is_worthwhile = self.problem.conditioned_names or (
            is_dense and len(factor.element_indices) >= _MIN_COMPRESSED_ROWS
        )
        if not is_worthwhile or self._offset_inputs[factor] is None:
            return False
        parameters = get_only_row(factor).parameters
        inputs = [ref for key, value in parameters.items() if key != MEAN for ref in iter_references(value)]
        return all(ref.kind != "column" and len(factor.input_indices[ref]) == 1 for ref in inputs)

    @cached_property
    def _has_only_scales(self) -> bool:
        """Whether the batch members differ, and only in one noise scale for each factor."""
        factors = self.problem.density_factors
        is_constant = not self._flat_names and all(
            factor in self._compressed and self._has_constant_residual(factor) for factor in factors
        )
        return is_constant and bool(self.problem.conditioned_names)

    def _build_unscaled_equations(self, factor: Factor, center: np.ndarray | None) -> Equations:
        """Return equations with unit noise, in which the k-th offset input is the additional unknown `size + k`."""
        offsets = {ref: np.array([self.size + k]) for k, ref in enumerate(self._offset_inputs[factor] or ())}
        evaluator = FactorEvaluator(factor, Assignment(self.problem.model))
        residual, log_constant = self._build_residual(evaluator, get_only_row(factor), center, offsets)
        return pack_equations(factor, self.factor_columns[factor] | offsets, residual, log_constant, 1)

    @cached_property
    def center(self) -> np.ndarray | None:
        """The offset of each unknown from the one that the equations solve for, or None for zero.

        Without it, data far from the origin would add rounding noise to the density, on which quadrature refines.
        """
        factors = [item for item in self.problem.density_factors if not self._is_flat(item)]
        if not self.problem.conditioned_names or not factors or not all(map(self._has_constant_residual, factors)):
            return None
        blocks = [self._build_unscaled_equations(factor, None) for factor in factors]
        if not max(np.abs(block.entries[..., -1]).max() for block in blocks) > _MIN_CENTERED_MAGNITUDE:
            return None
        for factor, block in zip(factors, blocks, strict=True):  # A fixed prior mean may be far from the data.
            if list(self.problem.factors[factor]) == [factor.self_reference]:
                block.entries[:] *= _PRIOR_CENTERING_WEIGHT
        columns, entries = stack_equations(blocks, 1)
        order = find_equation_order(columns)
        center = self._run_kernel(columns[order], entries[:, order], self._unknowns, True, False)[1][0, :, -1]
        return center if np.isfinite(center).all() else None

    @staticmethod
    def _is_flat(factor: Factor) -> bool:
        assert isinstance(factor.lowered_cpd.cpd, ParametricCPD)
        return all(row.family == Flat.name for row in factor.lowered_cpd.cpd.rows)

    def _get_compressed(self, factor: Factor) -> Equations:
        if (compressed := self._compressed[factor]) is None:
            columns, entries, log_constant = self._build_unscaled_equations(factor, self.center)
            is_finite = np.isfinite(entries).all()
            columns, rows = compress_equations(columns, entries[0] if is_finite else np.ones_like(entries[0]))
            compressed = Equations(columns, rows[None], log_constant if is_finite else np.full(1, -np.inf))
            self._compressed[factor] = compressed
        return compressed

    @cached_property
    def _scaled_system(self) -> ScaledSystem:
        blocks = list(map(self._get_compressed, self.problem.density_factors))
        columns, entries = stack_equations(blocks, 1)
        classes = np.repeat(np.arange(len(blocks)), [len(block.columns) for block in blocks])
        return sort_equations(ScaledSystem(columns, entries[0], classes, self._unknowns))

    def _get_reduced_system(self, retained: np.ndarray) -> ScaledSystem:
        """Return the smallest system that gives the posterior of the dense unknowns and of the `retained` ones."""
        retained = retained[(retained >= 0) & (retained < self.banded_count)]
        if (key := retained.tobytes()) not in self._reduced_systems:
            if len(self._reduced_systems) > _MAX_CACHED_SYSTEMS:
                self._reduced_systems.popitem()
            self._reduced_systems[key] = merge_exchangeable_groups(self._scaled_system, retained)
        return self._reduced_systems[key]

    def evaluate_affine(
        self, evaluator: FactorEvaluator, expression: Expression, offsets: dict[Reference, np.ndarray] | None = None
    ) -> AffineForm:
        """Return `expression` as an affine function of the unknowns and `offsets`, by (batch, element)."""
        columns = self.factor_columns[evaluator.factor] | (offsets or {})

        def convert_leaf(leaf: Leaf) -> AffineForm:
            if not isinstance(leaf, NumericValue) or leaf.reference not in columns:
                return {None: evaluator.evaluate_leaf(leaf)}
            is_unknown = columns[leaf.reference] >= 0
            if is_unknown.all():
                return {leaf.reference: 1.0, None: 0.0}
            return {leaf.reference: is_unknown * 1.0, None: np.where(is_unknown, 0.0, evaluator.evaluate_leaf(leaf))}

        form = extract_affine(expression, convert_leaf)
        assert form is not None
        return form

    def _build_residual(
        self,
        evaluator: FactorEvaluator,
        row: Distribution,
        center: np.ndarray | None,
        offsets: dict[Reference, np.ndarray] | None = None,
    ) -> tuple[AffineForm, Numeric]:
        """Return mean - value, and the part of the log density that depends on neither it nor the noise scale."""
        family = get_normal_family(row)
        assert family is not None
        value = self.evaluate_affine(evaluator, NumericValue(evaluator.factor.self_reference))
        # Only the identity transform occurs with an unknown value, so transforming the constant term suffices.
        value[None], log_jacobian = family.transform_to_normal(value[None])
        mean = self.evaluate_affine(evaluator, row.parameters[MEAN], offsets)
        residual = combine_affine(np.subtract, mean, value)
        if center is not None:
            for reference, columns in self.factor_columns[evaluator.factor].items():
                residual[None] = residual[None] + residual[reference] * np.where(columns >= 0, center[columns], 0.0)
        return residual, log_jacobian - LOG_SQRT_2PI

    def _build_equations(self, evaluator: FactorEvaluator) -> Equations:
        factor, cpd = evaluator.factor, evaluator.factor.lowered_cpd.cpd
        assert isinstance(cpd, ParametricCPD)
        log_constant: Numeric
        if factor in self._compressed:
            (columns, entries, _), (noise_scale, log_constant) = (
                self._get_compressed(factor),
                self._scale_factor(evaluator),
            )
            scaled = entries / noise_scale[:, None, None]
            for index, reference in enumerate(self._offset_inputs[factor] or (), self.size):
                loadings = (entries[0, :, :-1] * (columns == index)).sum(axis=1)
                scaled[..., -1] += loadings * evaluator.get_input(reference) / noise_scale[:, None]
            return Equations(np.where(columns < self.size, columns, -1), scaled, log_constant)
        merged_residual: AffineForm = {}
        merged_constant: Numeric = 0.0
        for index, row in enumerate(cpd.rows):
            if get_normal_family(row):
                residual, log_constant = self._build_residual(evaluator, row, self.center)
                noise_scale = evaluate_noise_scale(evaluator, row)
                residual, log_constant = scale_affine(residual, 1 / noise_scale), log_constant - np.log(noise_scale)
            else:
                value = evaluator.get_input(factor.self_reference)
                residual, log_constant = {}, evaluator.evaluate_distribution(row).compute_log_density(value)
            select_row: Callable[..., Any] = partial(np.where, evaluator.row_index == index)
            merged_residual = combine_affine(select_row, residual, merged_residual) if index else residual
            merged_constant = select_row(log_constant, merged_constant)
        return pack_equations(
            factor, self.factor_columns[factor], merged_residual, merged_constant, evaluator.assignment.batch_size
        )

    def _scale_factor(self, evaluator: FactorEvaluator) -> tuple[np.ndarray, np.ndarray]:
        """Return the noise scale and the log constant of a compressed factor, each with axes (batch,)."""
        factor, batch_size = evaluator.factor, evaluator.assignment.batch_size
        noise_scale = np.broadcast_to(evaluate_noise_scale(evaluator, get_only_row(factor)), (batch_size, 1))[:, 0]
        row_count = len(factor.element_indices) if factor.counts is None else factor.counts.sum()
        return noise_scale, self._get_compressed(factor).log_constant - row_count * np.log(noise_scale)

    def eliminate_variables(self, assignment: Assignment, compute_marginals: bool) -> GaussianPosterior:
        # A reduced system is cheap, and each marginal then solves another that retains its own groups.
        is_reduced = (
            self._has_only_scales and len(self._get_reduced_system(EMPTY_INDEX).unknowns.multiplicities) < self.size
        )
        compute_moments = compute_marginals and not is_reduced
        if not compute_moments or len(self.problem.element_indices) < _MIN_SHARING_VARIABLES:
            return GaussianPosterior(
                self, assignment, self.solve_equations(assignment, compute_moments, False, EMPTY_INDEX)
            )
        # The marginal of each variable is computed from the same batches.
        key = b"".join(values.tobytes() for layers in assignment.layers.values() for _, values in layers)
        if key in self._posteriors:
            return self._posteriors[key]
        posterior = GaussianPosterior(self, assignment, self.solve_equations(assignment, True, False, EMPTY_INDEX))
        if 2 * self.size * sum(len(item.log_normalizer) for item in self._posteriors.values()) < _MAX_CACHED_CELLS:
            self._posteriors[key] = posterior.drop_covariances()
        return posterior

    def draw_variables(
        self, assignment: Assignment, members: np.ndarray, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        triangular, unknowns = self.compute_triangular(assignment), rng.standard_normal((len(members), self.size))
        kernel = select_kernel(solve_banded_triangular, unknowns.size * self._width)
        kernel(triangular, self.banded_count, self.bandwidth, members, unknowns)
        if self.center is not None:
            unknowns += self.center
        return {name: unknowns[:, columns] for name, columns in self._variable_columns.items()}

    def compute_sum_moments(
        self, assignment: Assignment, weights: Mapping[Factor, np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the posterior mean and variance, with axes (batch,), of a weighted sum of affine predictions.

        `weights` has one entry per element of each deterministic prediction factor.
        """
        vectors, mean = np.zeros((assignment.batch_size, self.size)), np.zeros(assignment.batch_size)
        for factor, weight in weights.items():
            assert isinstance(factor.lowered_cpd.cpd, DeterministicCPD)
            evaluator, expression = FactorEvaluator(factor, assignment), factor.lowered_cpd.cpd.expression
            columns = self.factor_columns.get(factor, {})
            form: AffineForm = (
                self.evaluate_affine(evaluator, expression)
                if columns
                else {None: evaluator.evaluate_expression(expression)}
            )
            mean += np.where(weight != 0, form[None] * weight, 0.0).sum(axis=-1)
            for reference, column in columns.items():
                vectors += sum_by_index(np.atleast_2d(form[reference] * weight), column, self.size)
        if self.center is not None:
            mean += vectors @ self.center
        triangular = self.compute_triangular(assignment)
        kernel = select_kernel(solve_banded_transposed, vectors.size * self._width)
        kernel(triangular, self.banded_count, self.bandwidth, vectors[:, None])
        return mean - np.vecdot(vectors, triangular[..., -1]), np.vecdot(vectors, vectors)

    def compute_triangular(self, assignment: Assignment) -> np.ndarray:
        """Return the square root of the posterior precision, in the layout of `solve_banded_least_squares`."""
        return self.solve_equations(assignment, False, True, None).triangular

    def solve_equations(
        self, assignment: Assignment, compute_moments: bool, keep_triangular: bool, retained: np.ndarray | None
    ) -> Solution:
        """Factor the system. Of the banded unknowns, only those in `retained` are needed; None stands for all."""
        evaluators = [FactorEvaluator(factor, assignment) for factor in self.problem.density_factors]
        if self._has_only_scales:
            system = self._scaled_system if retained is None else self._get_reduced_system(retained)
            scales, log_constants = zip(*map(self._scale_factor, evaluators), strict=True)
            columns, unknowns = system.columns, system.unknowns
            entries = system.entries * (1 / np.column_stack(scales)).take(system.classes, axis=1)[..., None]
        else:
            blocks, unknowns = list(map(self._build_equations, evaluators)), self._unknowns
            columns, entries = stack_equations(blocks, assignment.batch_size)
            order, log_constants = find_equation_order(columns), tuple(block.log_constant for block in blocks)
            columns, entries = columns[order], entries.take(order, axis=1)
        log_constant = sum(log_constants) + np.full(assignment.batch_size, self.size * LOG_SQRT_2PI)
        if self._flat_names:
            self._check_full_rank(columns, entries[np.isfinite(log_constant)])
        log_integral, moments, triangular = self._run_kernel(
            columns, entries, unknowns, compute_moments, keep_triangular
        )
        return Solution(log_integral + log_constant, moments, triangular, unknowns)

    def _run_kernel(
        self, columns: np.ndarray, entries: np.ndarray, unknowns: Unknowns, compute_moments: bool, keep_triangular: bool
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the outputs of `solve_banded_least_squares`."""
        banded_count, multiplicities, _ = unknowns
        log_integral = np.empty(len(entries))
        moments, triangular = (
            np.zeros((len(entries) * is_requested, len(multiplicities), self._width))
            for is_requested in (compute_moments, keep_triangular)
        )
        step_count = len(entries) * (len(columns) + len(multiplicities)) * self._width**2
        kernel = select_kernel(solve_banded_least_squares, step_count)
        entries = np.ascontiguousarray(entries)
        kernel(columns, entries, banded_count, self.bandwidth, log_integral, moments, triangular, multiplicities)
        return log_integral, moments, triangular

    def _check_full_rank(self, columns: np.ndarray, entries: np.ndarray) -> None:
        """Raise BayespplError if the equations leave a direction of the flat unknowns undetermined.

        The rank does not depend on the noise scales, so each equation is normalized, and few batch members suffice.
        """
        entries = entries[:: 1 + len(entries) // _MAX_RANK_CHECKS] * np.append(
            columns >= 0, np.zeros((len(columns), 1)), axis=1
        )
        entries /= np.maximum(np.abs(entries).max(axis=-1, keepdims=True), np.finfo(float).tiny)
        count, unknowns = len(entries), np.arange(self.size)
        if not count:
            return
        triangular = self._run_kernel(columns, entries, self._unknowns, False, True)[2]
        offsets = np.where(unknowns < self.banded_count, 0, self.bandwidth + 1 + unknowns - self.banded_count)
        squared_norms = sum_by_index(entries[..., :-1].reshape(count, -1) ** 2, columns.ravel(), self.size)
        if (triangular[:, unknowns, offsets] ** 2 <= _RANK_TOLERANCE**2 * squared_norms).any():
            raise build_improper_posterior_error(
                self._flat_names, "the observations leave a linear combination undetermined"
            )
