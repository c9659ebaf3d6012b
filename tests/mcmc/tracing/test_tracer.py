"""The evaluator and the tracer against PyTensor's own Python back end, and their handling of unsupported Ops."""

import numpy as np
import pytest

from bayesppl.mcmc.libraries import pt, pytensor, suppress_library_warnings  # isort: split

from bayesppl.mcmc.graph.errors import UnsupportedGraphError
from bayesppl.mcmc.graph.evaluator import GraphEvaluator
from bayesppl.mcmc.logdensity.tape import Tape
from bayesppl.mcmc.tracing.arrays import BatchAxis, TracedArray
from bayesppl.mcmc.tracing.tracer import Tracer

DRAW_AXES = (BatchAxis("draws", 5, np.zeros((), dtype=np.int64)),)
# Functions of a matrix `x` with shape (3, 4), and of an index `k` in range(3).
GRAPHS = {
    "elementwise": lambda x, k: pt.switch(x > 0, pt.exp(x), k * x**2),
    "reductions": lambda x, k: x.sum(axis=0) + x.prod() + x.max(axis=1)[k] + x.min(axis=(0, 1)),
    "index after slice": lambda x, k: x[1:, k],
    "separated indices": lambda x, k: x.reshape((3, 2, 2))[k, :, [1, 0, 1]],
    "mask": lambda x, k: x[np.array([True, False, True])].T,
    "join": lambda x, k: pt.concatenate([x[k], pt.stack([k, x[0, 0]]), pt.ones(2)]),
    "broadcast": lambda x, k: pt.broadcast_to(x[k], (2, x.shape[1])),
    "inner graph": lambda x, k: pt.logsumexp(pt.switch(np.arange(4) > k, x, -np.inf), axis=0),
    "unlisted scalar op": lambda x, k: pt.erf(x) + pt.cos(k * x),
    "unregistered op": lambda x, k: pt.cumsum(x, axis=1) @ x[k],
}


class UnimplementedOp(pytensor.graph.Op):
    itypes = otypes = [pt.dvector]

    def perform(self, node, inputs, output_storage):
        raise NotImplementedError


@pytest.fixture(autouse=True)
def use_python_backend():
    with suppress_library_warnings(), pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        yield


@pytest.mark.parametrize("name", GRAPHS)
def test_batched_evaluation_matches_pytensor(name):
    x, k = pt.tensor(shape=(3, 4)), pt.lscalar()
    output = GRAPHS[name](x, k)
    values = {x: np.random.default_rng(0).normal(size=(5, 3, 4)), k: np.array([0, 2, 1, 1, 2])}
    reference = pytensor.function([x, k], output, mode=pytensor.compile.mode.Mode("py", None), on_unused_input="ignore")
    expected = np.array([reference(*point) for point in zip(values[x], values[k], strict=True)])

    (evaluated,) = GraphEvaluator([output], values).evaluate_outputs(values)
    tracer = Tracer({variable: TracedArray(value, DRAW_AXES) for variable, value in values.items()})
    np.testing.assert_allclose(evaluated, expected, rtol=1e-12, strict=True)
    np.testing.assert_allclose(tracer.evaluate_variable(output).data, expected, rtol=1e-12, strict=True)


def test_evaluation_exceeds_python_recursion_limit():
    x = total = pt.dscalar()
    for _ in range(1_500):
        total = -total
    assert GraphEvaluator([total], {x}).evaluate_outputs({x: np.array(2.0)}) == [2]
    assert Tracer({x: TracedArray(np.array(2.0))}).evaluate_variable(total).data == 2


@pytest.mark.parametrize(
    ("build_graph", "message"),
    [
        (pt.j0, "scalar Op J0"),
        (pt.sort, "Sort"),
        (lambda x: x[x > 0], "a shape depends"),
        (lambda x: x[: x[0].astype("int64")], "a shape depends"),
        (lambda x: x + pt.dscalar("missing"), "input missing"),
        (lambda x: x + pt.random.normal(name="noise"), "random variable noise"),
    ],
)
def test_tape_rejects_unsupported_graph(build_graph, message):
    x, tape = pt.dvector(), Tape()
    tracer = Tracer({x: TracedArray(tape.record_inputs(3), is_taped=True)}, tape)
    with pytest.raises(UnsupportedGraphError, match=message):
        tracer.evaluate_variable(build_graph(x))


def test_unimplemented_op_raises_unsupported_graph_error():
    x = pt.dvector()
    output = UnimplementedOp()(x)
    with pytest.raises(UnsupportedGraphError, match="UnimplementedOp"):
        GraphEvaluator([output], {x}).evaluate_outputs({x: np.ones(2)})
    with pytest.raises(UnsupportedGraphError, match="UnimplementedOp"):
        Tracer({x: TracedArray(np.ones(2))}).evaluate_variable(output)
