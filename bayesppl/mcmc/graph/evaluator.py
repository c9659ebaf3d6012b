"""The evaluator: a PyTensor graph as a topologically sorted list of NumPy calls."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import cached_property
from operator import attrgetter

from numpy.typing import NDArray
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import toposort, walk
from pytensor.tensor.basic import Alloc, ARange, Nonzero
from pytensor.tensor.shape import Reshape, Shape, Shape_i

from bayesppl.mcmc.graph.dispatch import (
    EVALUATION_ERRORS,
    INDEXING_OPS,
    NodeFunction,
    build_node_function,
    wrap_inputs,
)
from bayesppl.mcmc.graph.errors import UnsupportedGraphError
from bayesppl.mcmc.graph.indexing import build_index

type VariableValues = dict[Variable, NDArray]
type EvaluationStep = tuple[NodeFunction, Apply]


class GraphEvaluator:
    """Evaluates a graph on values with axes (*batch, *core), whose batch axes broadcast against each other.

    Args:
        outputs: The variables to compute.
        leaves: Variables whose values the caller provides. The traversal stops at them.
        get_required_inputs: Selects the inputs of a node to traverse. A caller that omits some must execute
            `steps` itself.

    Attributes:
        inputs: The `leaves` that `outputs` depend on.
        constants: The values of constants and shared variables, as of construction.
        shared_variables: The shared variables among `constants`.
        steps: Each node with its function, in topological order.
    """

    def __init__(
        self,
        outputs: Sequence[Variable],
        leaves: Container[Variable],
        get_required_inputs: Callable[[Apply], Sequence[Variable]] = attrgetter("inputs"),
    ) -> None:
        self.outputs = list(outputs)
        self.inputs: list[Variable] = []
        self.constants: VariableValues = {}
        self.shared_variables: list[SharedVariable] = []
        computed: set[Variable] = set()

        def visit_variable(variable: Variable) -> Sequence[Variable]:
            if variable in leaves:
                self.inputs.append(variable)
            elif variable.owner is not None:
                computed.add(variable)
                return get_required_inputs(variable.owner)
            elif isinstance(variable, Constant):
                self.constants[variable] = variable.data
            elif isinstance(variable, SharedVariable):
                self.shared_variables.append(variable)
                self.constants[variable] = variable.get_value()
            else:
                raise UnsupportedGraphError(f"the graph depends on the input {variable}, which has no value")
            return ()

        # `toposort` copies its blockers, so it gets only the boundary of this subgraph instead of all `leaves`.
        visited = set(walk(self.outputs, visit_variable, bfs=False))
        blockers = visited.union(*(variable.owner.inputs for variable in computed)) - computed
        self.steps: list[EvaluationStep] = [
            (build_node_function(node.op, node), node) for node in toposort(self.outputs, blockers)
        ]

    def evaluate_all(self, input_values: Mapping[Variable, NDArray]) -> VariableValues:
        """Return the value of every variable in the graph, given those of `inputs`.

        Raises:
            UnsupportedGraphError: If a node cannot be evaluated for some batch member.
        """
        return _run_steps(self.steps, {**self.constants, **input_values})

    def evaluate_outputs(self, input_values: Mapping[Variable, NDArray]) -> list[NDArray]:
        """Like `evaluate_all`, but return only the values of `outputs`."""
        values = self.evaluate_all(input_values)
        return [values[output] for output in self.outputs]

    def find_dependents(self, sources: Iterable[Variable]) -> set[Variable]:
        """Return `sources` and the variables that depend on their values, as opposed to their shapes."""
        dependents = set(sources)
        for _, node in self.steps:
            if not isinstance(node.op, Shape | Shape_i) and not dependents.isdisjoint(node.inputs):
                dependents.update(node.outputs)
        return dependents

    def bind_inputs(
        self, input_values: Mapping[Variable, NDArray], dynamic_inputs: Iterable[Variable]
    ) -> Callable[[VariableValues], list[NDArray]]:
        """Partially evaluate the graph: compute once every node that is independent of `dynamic_inputs`.

        Args:
            input_values: Values of all `inputs`. Those of `dynamic_inputs` only determine shapes.
            dynamic_inputs: The inputs that change between calls.

        Returns:
            A function from the values of `dynamic_inputs` to those of `outputs`.

        Raises:
            UnsupportedGraphError: If a node cannot be evaluated, or a shape depends on `dynamic_inputs`.
        """
        values, dynamic = self.evaluate_all(input_values), self.find_dependents(dynamic_inputs)
        steps = [(function, node) for function, node in self.steps if node.outputs[0] in dynamic]
        for _, node in steps:
            _require_static_shape(node, values, dynamic)
        required = [*self.outputs, *(variable for _, node in steps for variable in node.inputs)]
        static_values = {variable: values[variable] for variable in required if variable not in dynamic}
        outputs = self.outputs

        def evaluate_dynamic_steps(dynamic_values: VariableValues) -> list[NDArray]:
            values = _run_steps(steps, {**static_values, **dynamic_values})
            return [values[output] for output in outputs]

        return evaluate_dynamic_steps


def _run_steps(steps: list[EvaluationStep], values: VariableValues) -> VariableValues:
    try:
        for function, node in steps:
            result = function(*[values[variable] for variable in node.inputs])
            if len(node.outputs) == 1:
                values[node.outputs[0]] = result
            else:
                values.update(zip(node.outputs, result, strict=True))
    except EVALUATION_ERRORS as error:
        raise UnsupportedGraphError(f"evaluation of {node.op} failed: {error}") from error
    return values


def _require_static_shape(node: Apply, values: VariableValues, dynamic: set[Variable]) -> None:
    if isinstance(node.op, INDEXING_OPS):
        # `build_index` rejects batched masks and slice bounds, so each dynamic operand gets a batch axis.
        operands = [values[variable][None] if variable in dynamic else values[variable] for variable in node.inputs]
        build_index(node.op, wrap_inputs(node, operands)[1:])
    has_dynamic_lengths = isinstance(node.op, Alloc | Reshape) and not dynamic.isdisjoint(node.inputs[1:])
    if has_dynamic_lengths or isinstance(node.op, ARange | Nonzero):
        raise UnsupportedGraphError(f"the output shape of {node.op} depends on a random variable")


@build_node_function.register(OpFromGraph)
class SubgraphFunction(NodeFunction):
    """Evaluates the inner graph of an Op that has `inner_inputs` and `inner_outputs`."""

    @cached_property
    def _inner_inputs(self) -> list[Variable]:
        return list(self.op.inner_inputs)

    @cached_property
    def _evaluator(self) -> GraphEvaluator:
        return GraphEvaluator(self.op.inner_outputs, set(self._inner_inputs))

    def __call__(self, *values: NDArray) -> NDArray:
        outputs = self._evaluator.evaluate_outputs(dict(zip(self._inner_inputs, values, strict=True)))
        return outputs if len(outputs) > 1 else outputs[0]  # type: ignore[return-value]


class TemplateOp(Op):
    """An Op that wraps a graph from `inputs` to `output`, so that all its nodes share one `GraphEvaluator`.

    Unlike `OpFromGraph`, it neither clones the graph nor checks the types of its operands.
    """

    def __init__(self, inputs: Sequence[Variable], output: Variable) -> None:
        self.inner_inputs, self.inner_outputs = list(inputs), [output]
        self.function = SubgraphFunction(self, self.make_node(*inputs))

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, list(inputs), [self.inner_outputs[0].type()])

    def perform(self, node: Apply, inputs: Sequence[NDArray], output_storage: list[list[NDArray]]) -> None:
        output_storage[0][0] = self.function(*inputs)


build_node_function.register(TemplateOp, lambda op, node: op.function)
