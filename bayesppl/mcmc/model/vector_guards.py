"""Guards for multivariate variables, which are valid or undefined one whole vector at a time. See `guards`."""

from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from bayesppl.mcmc.libraries import pt
from bayesppl.mcmc.model.expressions import ExpressionCompiler
from bayesppl.mcmc.model.guards import (
    FALSE,
    GuardBuilder,
    build_disjunction,
    build_operation,
    build_violation,
    is_normalized,
)
from bayesppl.mcmc.model.multivariate import build_multivariate_factory
from bayesppl.spec.ir.constraints import NONNEGATIVE, NONZERO, POSITIVE, Constraint
from bayesppl.spec.ir.expressions import Constant, Expression, NumericValue
from bayesppl.spec.ir.multivariate import MULTIVARIATE_FAMILIES, SIMPLEX_TOLERANCE, ArrayParameter
from bayesppl.spec.ir.variables import ConditionalDistribution, MultivariateCPD, Variable, iter_expressions


@dataclass(frozen=True)
class VectorGuardBuilder(GuardBuilder):
    """A GuardBuilder for a MultivariateCPD. Its conditions and its `barren_mask` have one entry per vector."""

    @property
    def needs_definiteness_check(self) -> bool:
        """Whether a matrix that must be positive definite is neither constant nor diagonal."""
        return any(
            declaration.structure == "positive definite"
            and not all(isinstance(entry, Constant) for entry in entries)
            and sum(entry != FALSE for entry in entries) > self.variable.shape[-1]
            for declaration, entries in self._list_parameters()
        )

    def build_undefined_condition(self, cpd: ConditionalDistribution) -> Expression:
        """Return the condition that a vector is undefined, except for what `needs_definiteness_check` refers to."""
        conditions = [*map(self._build_domain_violation, iter_expressions(cpd))]
        for declaration, entries in self._list_parameters():
            if declaration.structure == "simplex" and self._is_dirichlet_vector(entries):
                continue
            conditions += [
                build_violation(self._guard_expression(entry), constraint)
                for entry, constraint in self._list_requirements(declaration, entries)
                if not self.analysis.compute_range(entry).satisfies_constraint(constraint)
            ]
            if declaration.structure == "simplex" and not self._is_simplex(entries):
                total = reduce(partial(build_operation, "+"), map(self._guard_expression, entries))
                deviation = build_operation("abs", build_operation("-", total, 1))
                conditions.append(build_operation(">", deviation, SIMPLEX_TOLERANCE))
        return self._restrict_to_barren(build_disjunction(conditions))

    def build_guarded_variable(self) -> Variable:
        """Return the variable with entries that are never NaN. The arrays may still be invalid."""
        parameters = {
            item.name: tuple(map(self._guard_expression, entries)) for item, entries in self._list_parameters()
        }
        cpd = self.variable.cpd
        assert isinstance(cpd, MultivariateCPD)
        return replace(self.variable, cpd=replace(cpd, parameters=parameters))

    def build_vector_flag(self, compiler: ExpressionCompiler) -> pt.TensorVariable:
        """Return which vectors are undefined, given the compiler of all of them."""
        flag = pt.neq(compiler.compile_expression(self.build_undefined_condition(self.variable.cpd)), 0)
        if self.needs_definiteness_check:
            assert self.barren_mask is not None
            factory = build_multivariate_factory(self.build_guarded_variable(), compiler)
            matrix = pt.as_tensor(factory.kwargs.get("cov", factory.kwargs.get("tau")))
            flag |= _is_indefinite(matrix, self.variable.shape[-1]) & self.barren_mask.reshape(compiler.shape)
        return compiler.broadcast_to_elements(flag)

    def _list_parameters(self) -> list[tuple[ArrayParameter, tuple[Expression, ...]]]:
        cpd = self.variable.cpd
        assert isinstance(cpd, MultivariateCPD)
        declarations = MULTIVARIATE_FAMILIES[cpd.family].parameters
        return [(declarations[name], entries) for name, entries in cpd.parameters.items()]

    def _list_requirements(
        self, declaration: ArrayParameter, entries: tuple[Expression, ...]
    ) -> list[tuple[Expression, Constraint]]:
        if declaration.rank < 2:
            return [(entry, NONNEGATIVE if declaration.structure else declaration.constraint) for entry in entries]
        constraint = NONZERO if declaration.structure == "cholesky" else POSITIVE
        return [(entry, constraint) for entry in entries[:: self.variable.shape[-1] + 1]]

    def _is_dirichlet_vector(self, entries: tuple[Expression, ...]) -> bool:
        """Return whether `entries` are the components of one Dirichlet vector, in order."""
        references = [entry.reference for entry in entries if isinstance(entry, NumericValue)]
        indices, size = [item.index for item in references if item.index is not None], len(entries)
        if len(indices) < size or len({item.name for item in references}) > 1:
            return False
        parent, first = self.analysis.scenario.variables.get(references[0].name), indices[0]
        if parent is None or parent.event_shape != (size,) or getattr(parent.cpd, "family", None) != "Dirichlet":
            return False
        return parent.name not in self.analysis.scenario.interventions and all(
            index.plates == first.plates and np.array_equal(index.values, first.values // size * size + component)
            for component, index in enumerate(indices)
        )

    def _is_simplex(self, entries: tuple[Expression, ...]) -> bool:
        """Return whether `entries` are constants, which the parser has checked, or cancel symbolically to 1."""
        return all(isinstance(entry, Constant) for entry in entries) or is_normalized(entries)


def _is_indefinite(matrix: pt.TensorVariable, size: int) -> pt.TensorVariable:
    """Return whether Gaussian elimination meets a pivot that is not positive. A Cholesky Op would raise an error."""
    is_indefinite = pt.le(matrix[..., 0, 0], 0)
    for _ in range(size - 1):
        pivot = pt.switch(matrix[..., :1, :1] > 0, matrix[..., :1, :1], 1.0)
        matrix = matrix[..., 1:, 1:] - matrix[..., 1:, :1] * matrix[..., :1, 1:] / pivot
        is_indefinite |= pt.le(matrix[..., 0, 0], 0)
    return is_indefinite
