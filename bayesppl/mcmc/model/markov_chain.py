"""A finite-state, time-inhomogeneous Markov chain as one PyMC random variable."""

from dataclasses import replace

import numpy as np

from bayesppl.mcmc.libraries import pm, pt
from bayesppl.mcmc.model.cpds import build_cpd_probabilities
from bayesppl.mcmc.model.expressions import ExpressionCompiler
from bayesppl.spec.ir.variables import Variable


class MarkovChainRV(pt.random.op.RandomVariable):
    """The parameter `transitions` has axes (row, previous state, state). The state before row 0 is taken as 0."""

    name = "markov_chain"
    signature = "(t,k,k)->(t)"
    dtype = "int64"
    _print_name = ("MarkovChain", "\\operatorname{MarkovChain}")

    @classmethod
    def rng_fn(cls, rng: np.random.Generator, transitions: np.ndarray, size: tuple[int, ...] | None) -> np.ndarray:
        batch_shape = transitions.shape[:-3] if size is None else tuple(size)
        row_count, state_count, _ = transitions.shape[-3:]
        cdfs = transitions.cumsum(axis=-1)[..., :-1]
        cdfs = np.broadcast_to(cdfs, (*batch_shape, row_count, state_count, state_count - 1))
        path = np.empty((*batch_shape, row_count), dtype=np.int64)
        state = np.zeros(batch_shape, dtype=np.int64)
        batch_indices = np.indices(batch_shape, sparse=True)
        for row in range(row_count):
            state = (rng.random((*batch_shape, 1)) >= cdfs[(*batch_indices, row, state)]).sum(axis=-1)
            path[..., row] = state
        return path


class MarkovChain(pm.Discrete):
    """The PyMC distribution of MarkovChainRV."""

    rv_type = MarkovChainRV

    @classmethod
    def rv_op(cls, transitions: pt.TensorVariable, **options: object) -> pt.TensorVariable:
        op = MarkovChainRV()
        op.finite_support = range(transitions.type.shape[-1])  # Read by BlockGibbs.
        return op(transitions, **options)

    @classmethod
    def dist(cls, transitions: pt.TensorVariable, **options: object) -> pt.TensorVariable:
        return super().dist([transitions], **options)

    def support_point(
        rv: pt.TensorVariable, size: pt.TensorVariable, transitions: pt.TensorVariable
    ) -> pt.TensorVariable:
        return pt.argmax(transitions.sum(axis=-2), axis=-1)

    def logp(value: pt.TensorVariable, transitions: pt.TensorVariable) -> pt.TensorVariable:
        """Return one term per row, so that each depends on only two elements of `value`."""
        row_count, state_count, _ = transitions.type.shape
        states = pt.clip(value, 0, state_count - 1)
        previous_states = pt.concatenate([np.zeros(1, dtype=np.int64), states[:-1]])
        log_probabilities = pt.log(transitions[np.arange(row_count), previous_states, states])
        terms = pt.switch(pt.eq(value, states), log_probabilities, -np.inf)
        conditions = transitions >= 0, pt.isclose(transitions.sum(axis=-1), 1)
        return pm.distributions.dist_math.check_parameters(terms, *conditions, msg="p >= 0, sum(p) = 1")


def build_transition_matrices(variable: Variable, compiler: ExpressionCompiler) -> pt.TensorVariable:
    """Return the parameter of MarkovChain for a categorical variable that depends on its own previous row."""
    rows, size = compiler.element_indices, len(variable.states)
    assert rows is not None and variable.initial_cpd is not None
    initial = build_cpd_probabilities(variable, variable.initial_cpd, compiler.select_elements(rows[:1]))
    transitions = pt.broadcast_to(initial, (1, size, size))
    if len(rows) > 1:
        later_rows = compiler.select_elements(rows[1:])
        conditionals = []
        for state in range(size):
            overrides = {("previous", variable.name): pt.constant(np.int64(state))}
            conditionals.append(
                build_cpd_probabilities(variable, variable.cpd, replace(later_rows, overrides=overrides))
            )
        matrices = later_rows.broadcast_to_elements(pt.stack(conditionals, axis=-2), size, size)
        transitions = pt.concatenate([transitions, matrices])
    return pt.specify_shape(transitions, (len(rows), size, size))
