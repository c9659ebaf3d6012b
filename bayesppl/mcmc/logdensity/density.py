"""The log density of a PyMC model in unconstrained space, with finite discrete variables marginalized out."""

import copy
import math
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from bayesppl.mcmc.logdensity.assembly import assemble_program
from bayesppl.mcmc.logdensity.count_constraints import build_metropolis_moves, find_count_constraints
from bayesppl.mcmc.logdensity.factors import FactorTables
from bayesppl.mcmc.logdensity.opcodes import SELECT
from bayesppl.mcmc.logdensity.program import FloatArray
from bayesppl.mcmc.logdensity.reparameterization import (
    Reparameterization,
    build_reparameterization,
    reparameterize_scaled_normal,
)
from bayesppl.mcmc.logdensity.scaled_normals import find_scaled_normals
from bayesppl.mcmc.logdensity.tape import NEG_INF, ZERO, Slots, Tape
from bayesppl.mcmc.tracing.arrays import BatchAxis, TracedArray
from bayesppl.mcmc.tracing.batch import DrawBatch
from bayesppl.mcmc.tracing.random_draws import clip_to_float_range
from bayesppl.mcmc.tracing.tracer import Tracer

if TYPE_CHECKING:
    from pymc import Model
    from pytensor.tensor import TensorVariable

# The limit on the cells of marginalization. Beyond it, alternating with Gibbs sampling is cheaper.
MAX_BASE_CELLS = 100_000
MAX_CELLS_PER_VARIABLE = 1_000


class MarginalDensity:
    """The log density of `variables` and the model's evidence, traced from PyMC's log-probability graph.

    Args:
        model: The PyMC model.
        variables: The free variables to include, in topological order.
        marginalized: The support of each of `variables` that is summed out.
        noncentered: The location-scale variables to non-center.
        use_thresholds: Whether to trace change points in linear time.
        max_cells: The limit on the size of one table, or None.
        has_data_inputs: Whether the observed values are inputs of the program, for `reload_data`, and not constants.

    Attributes:
        program: The log density in the kernels' format.
        position_size: The number of unconstrained values and counts.
        count_variables: The integer variables that are part of the position.
        reparameterizations: The map from unconstrained values to each continuous variable.
        whitenings: The maps of the partially non-centered variables.
        input_slices: The slots of the program's inputs other than the position: observed values, if they are inputs,
            and pseudo-observations.
        indices: The indices of each variable's elements in a position or, if marginalized, in a vector of states.
        scalar_factor_cells: The cells of the unary factor of each marginalized scalar. Setting all but one of their
            constants to -inf conditions on that state.

    Raises:
        UnsupportedGraphError: If the graph has an Op that the tape lacks, or marginalization exceeds a size limit.
    """

    def __init__(
        self,
        model: Model,
        variables: Sequence[TensorVariable],
        marginalized: Mapping[TensorVariable, range],
        noncentered: Collection[TensorVariable],
        use_thresholds: bool,
        max_cells: int | None,
        has_data_inputs: bool = False,
    ) -> None:
        continuous = {variable for variable in variables if not variable.dtype.startswith("int")} - set(marginalized)
        scaled_normals, variables = find_scaled_normals(model, variables, continuous)
        self.model, self.variables = model, variables
        self.marginalized = marginalized
        self._noncentered, self._use_thresholds, self._max_cells = noncentered, use_thresholds, max_cells
        self._data_variables = list(model.observed_RVs) if has_data_inputs else []
        # A concatenation in the graph may contain the other free variables, but no term reads their elements.
        self._omitted_variables = set(model.free_RVs).difference(variables)
        sampled = [variable for variable in variables if variable not in marginalized]
        self.count_variables = [variable for variable in sampled if variable.dtype.startswith("int")]
        self.reparameterizations: dict[TensorVariable, Reparameterization] = {}
        for variable in sampled:
            if variable in scaled_normals:
                self.reparameterizations[variable] = reparameterize_scaled_normal(variable, scaled_normals[variable])
            elif variable in continuous:
                self.reparameterizations[variable] = build_reparameterization(
                    model, variable, variable in noncentered, self.reparameterizations
                )
        self.whitenings = {
            variable: mapping.whitening for variable, mapping in self.reparameterizations.items() if mapping.whitening
        }
        shapes = {variable: mapping.shape for variable, mapping in self.reparameterizations.items()}
        self.indices = _assign_indices(shapes | {variable: variable.type.shape for variable in self.count_variables})
        self.position_size = sum(indices.size for indices in self.indices.values())
        self.indices |= _assign_indices({variable: variable.type.shape for variable in marginalized})
        self._trace_model(continuous_size=sum(map(math.prod, shapes.values())))

    def get_input(self, tensor: TensorVariable) -> FloatArray:
        """Return the flat values of a key of `input_slices`."""
        return self.program.initial_slots[self.input_slices[tensor]]

    def replace_inputs(self, values: Mapping[TensorVariable, NDArray]) -> MarginalDensity:
        """Return a copy in which some keys of `input_slices` have other values."""
        density, slots = copy.copy(self), self.program.initial_slots.copy()
        for tensor, array in values.items():
            slots[self.input_slices[tensor]] = array.ravel()
        density.program = self.program._replace(initial_slots=slots)
        return density

    def reload_data(self) -> MarginalDensity:
        """Return a copy whose data inputs hold the model's observed values."""
        return self.replace_inputs({rv: self.model.rvs_to_values[rv].data for rv in self._data_variables})

    def reset_pseudo_observations(self) -> MarginalDensity:
        """Return a copy in which independent elements are non-centered, and sequences are nearly centered."""
        values = {}
        for whitening in self.whitenings.values():
            values[whitening.inputs.root_precision] = np.array(whitening.data_weight is None)
            values[whitening.inputs.mean] = values[whitening.inputs.perturbation] = np.array(0)
        return self.replace_inputs(values)

    def convert_positions(
        self, source: MarginalDensity, positions: FloatArray, states: NDArray[np.integer]
    ) -> FloatArray:
        """Return the positions with the values that `positions` have under the pseudo-observations of `source`."""
        draws, batch = source.constrain_draws(positions, states), self._create_batch(len(positions))
        for variable in self.variables:
            batch.set_value(variable, draws[variable])
        converted = positions.copy()
        for variable, whitening in self.whitenings.items():
            batch.set_value(whitening.latent, draws[whitening.latent])
            converted[:, self.indices[variable]] = batch[whitening.inverse]
        return np.where(np.isfinite(converted), converted, positions)

    def _create_batch(self, draw_count: int) -> DrawBatch:
        batch = DrawBatch(self.model, {}, draw_count)
        for variable in self._omitted_variables:
            batch.set_value(variable, np.zeros((draw_count, *variable.type.shape), dtype=variable.dtype))
        for whitening in self.whitenings.values():
            for tensor in whitening.inputs:
                batch.set_constant(tensor, self.get_input(tensor).reshape(tensor.type.shape))
        return batch

    def constrain_draws(
        self, positions: FloatArray, states: NDArray[np.integer], outputs: FloatArray | None = None
    ) -> DrawBatch:
        """Convert `positions`, shape (draw, position), and `states`, shape (draw, state), to the model's variables.

        `outputs`, shape (draw, output), holds the values of `program.output_slots`, if they are known.
        """
        batch = self._create_batch(len(positions))
        for variable in self.variables:
            indices = self.indices[variable]
            if variable in self.marginalized:
                values, start = _select_columns(states, indices), self.marginalized[variable].start
                batch.set_value(variable, values + start if start else values)
            elif outputs is not None and variable in self._output_indices:
                values = _select_columns(outputs, self._output_indices[variable])
                batch.set_value(variable, clip_to_float_range(variable, values))
            elif variable in self.reparameterizations:
                batch.set_value(self.reparameterizations[variable].unconstrained, positions[:, indices])
                batch.set_value(
                    variable, clip_to_float_range(variable, batch[self.reparameterizations[variable].value])
                )
            else:
                batch.set_value(variable, positions[:, indices].astype(np.int64))
        return batch

    def _trace_model(self, continuous_size: int) -> None:
        state_counts = [
            len(support) for variable, support in self.marginalized.items() for _ in range(self.indices[variable].size)
        ]
        # A few unary tables over the largest variable are always allowed.
        max_cells = MAX_BASE_CELLS + MAX_CELLS_PER_VARIABLE * len(state_counts) + 3 * max(state_counts, default=0)
        tape, factors = Tape(), FactorTables(state_counts, max_cells)
        # These tables come first, so that assembly keeps their offsets.
        self.scalar_factor_cells = [
            slice(offset := factors.allocate_table((int(self.indices[variable]),)), offset + len(support))
            for variable, support in self.marginalized.items()
            if not variable.ndim
        ]
        input_slots = tape.record_inputs(self.position_size)
        tracer = Tracer({}, tape, self._use_thresholds)
        shapes = {variable: self.model.rvs_to_values[variable].data.shape for variable in self._data_variables}
        shapes |= {tensor: tensor.type.shape for whitening in self.whitenings.values() for tensor in whitening.inputs}
        self.input_slices, start = {}, self.position_size
        for tensor, shape in shapes.items():
            tracer.values[tensor] = TracedArray(tape.record_inputs(math.prod(shape)).reshape(shape), is_taped=True)
            self.input_slices[tensor] = slice(start, start := start + math.prod(shape))
        for term in self._trace_terms(tracer, input_slots):
            factors.add_term(tracer.move_to_tape(term))
        for condition in tracer.conditions:
            if condition.is_taped or not condition.data.all():
                penalty = tape.record_operation(SELECT, ZERO, NEG_INF, tracer.move_to_tape(condition).data)
                factors.add_term(TracedArray(penalty, condition.batch_axes, is_taped=True))
        constraints = find_count_constraints(tape, input_slots[continuous_size:], continuous_size)
        reflected_indices = [
            index
            for variable, mapping in self.reparameterizations.items()
            for index in self.indices[variable][np.broadcast_to(mapping.is_bimodal, mapping.shape)].tolist()
        ]
        moves = build_metropolis_moves(constraints, self.position_size, reflected_indices)
        # The chain records these values, which saves recomputing them. They have no bounds that rounding could cross.
        outputs = {x: tracer.values[x] for x in self.variables if x in self.whitenings or x in self._noncentered}
        outputs = {variable: value for variable, value in outputs.items() if value.is_taped and not value.batch_axes}
        self._output_indices = _assign_indices({variable: value.core_shape for variable, value in outputs.items()})
        slots = np.concatenate([input_slots[:0], *(value.data.ravel() for value in outputs.values())])
        self.program = assemble_program(
            tape, factors, slots, input_slots, continuous_size, self._max_cells or math.inf, moves
        )
        self.program = self.reload_data().reset_pseudo_observations().program

    def _trace_terms(self, tracer: Tracer, input_slots: Slots) -> list[TracedArray]:
        """Return the log Jacobians, log-probabilities and potentials."""
        values, terms, reference_values, log_priors = tracer.values, [], {}, {}
        for observed in self.model.observed_RVs:
            if observed not in values:
                values[observed] = tracer.evaluate_variable(self.model.rvs_to_values[observed])
        for variable in self._omitted_variables:
            values[variable] = TracedArray(np.zeros(variable.type.shape, dtype=variable.dtype))
        for variable in self.variables:
            indices = self.indices[variable]
            if variable in self.marginalized:
                states = np.array(self.marginalized[variable]).reshape(-1, *[1] * indices.ndim)
                data = np.broadcast_to(states, (len(states), *indices.shape))
                values[variable] = TracedArray(data, (BatchAxis(variable, len(states), indices),))
            elif variable in self.reparameterizations:
                mapping = self.reparameterizations[variable]
                values[mapping.unconstrained] = TracedArray(np.asarray(input_slots[indices]), is_taped=True)
                values[variable] = tracer.evaluate_variable(mapping.value)
                terms.append(tracer.evaluate_variable(mapping.log_jacobian))
                if mapping.reference is not None:
                    reference_values[variable], log_ratio = map(tracer.evaluate_variable, mapping.reference)
                    terms.append(log_ratio)
                if mapping.whitening and (prior := mapping.whitening.prior):
                    substitutions = {old: tracer.evaluate_variable(new) for old, new in prior.substitutions.items()}
                    log_priors[prior.source] = tracer.evaluate_with_values(prior.log_density, substitutions)
            else:
                values[variable] = TracedArray(np.asarray(input_slots[indices]), is_taped=True)
        terms += [
            log_priors.get(variable) or tracer.compute_logp(variable, reference_values.get(variable, values[variable]))
            for variable in (*self.variables, *self.model.observed_RVs)
        ]
        return terms + [
            log_priors.get(potential) or tracer.evaluate_variable(potential) for potential in self.model.potentials
        ]


def _select_columns(array: NDArray, indices: NDArray[np.int64]) -> NDArray:
    """Return `array[:, indices]` as a view, for the consecutive `indices` of one variable."""
    start = indices.flat[0] if indices.size else 0
    return array[:, start : start + indices.size].reshape(len(array), *indices.shape)


def _assign_indices(shapes: Mapping[TensorVariable, tuple[int, ...]]) -> dict[TensorVariable, NDArray[np.int64]]:
    """Number the elements of all variables consecutively."""
    indices, offset = {}, 0
    for variable, shape in shapes.items():
        indices[variable] = np.arange(offset, offset + math.prod(shape)).reshape(shape)
        offset += math.prod(shape)
    return indices
