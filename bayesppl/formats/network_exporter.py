"""Shared front end of the network writers: converts CPDs, validates names and reports what a format omits."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from bayesppl.errors import BayespplError, format_name_list
from bayesppl.formats.linear_gaussian import LinearGaussian, extract_linear_gaussians
from bayesppl.formats.network_builder import PLACEHOLDER_TITLE
from bayesppl.formats.noisy_max import compute_noisy_max_table
from bayesppl.spec import limits
from bayesppl.spec.ir.expressions import Constant
from bayesppl.spec.ir.variables import (
    DecisionCPD,
    DirichletCPD,
    NoisyOrCPD,
    TabularCPD,
    UnfittedCPD,
    UtilityCPD,
    Variable,
)
from bayesppl.spec.scenario import Scenario

logger = logging.getLogger("bayesppl")

# In formats with node ids, this attribute stores a variable name that is not a valid id.
ORIGINAL_NAME_ATTRIBUTE = "bayesppl_name"
# Control characters, line breaks, characters that XML forbids, and leading or trailing whitespace.
_UNWRITABLE_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]|\A\s|\s\Z")


def format_table_rows(table: NDArray[np.float64], separator: str = " ") -> list[str]:
    """Format each row of a table with axes (*parent states, state), using the shortest round-trip decimals."""
    return [separator.join(map(repr, row)) for row in table.reshape(-1, table.shape[-1]).tolist()]


def _is_writable(text: str, forbidden_characters: str) -> bool:
    return not _UNWRITABLE_PATTERN.search(text) and not any(character in text for character in forbidden_characters)


class NetworkExporter:
    """The state of one export. Unsupported variables and names are errors; other omissions become warnings.

    Args:
        scenario: The scenario to export.
        destination: The output path, or the name of the converting function.
        format_name: The name of the format in messages.

    Raises:
        BayespplError: If a variable is in a plate, or the format has no factors and the scenario does.
    """

    def __init__(self, scenario: Scenario, destination: str, format_name: str) -> None:
        self.scenario, self.destination, self.format_name = scenario, destination, format_name
        self.variables = list(scenario.variables.values())
        self.omitted_evidence = list(scenario.evidence)
        self._is_title_exported = False
        self._warnings: list[str] = []
        self._expanded_cell_count = 0
        if scenario.factors and format_name != "UAI":
            raise self.make_unsupported_error("the factors of a Markov network", "save it as .uai or .yaml")
        for variable in self.variables:
            if variable.plate is not None:
                raise self.make_unsupported_error(f"{variable.name}, which has `per: {variable.plate}`")

    def make_unsupported_error(self, description: str, remedy: str = "keep it as a spec (.yaml)") -> BayespplError:
        return BayespplError(f"{self.destination}: {self.format_name} cannot represent {description}; {remedy}")

    def add_warning(self, message: str) -> None:
        """Queue a message for `log_warnings`."""
        self._warnings.append(message)

    def export_title(self, forbidden_characters: str = "", default: str = PLACEHOLDER_TITLE) -> str:
        """Return the title to write: the scenario's, or `default` if that is empty or cannot be written."""
        self._is_title_exported = _is_writable(self.scenario.title, forbidden_characters)
        return self.scenario.title if self._is_title_exported and self.scenario.title else default

    def check_names(self, forbidden_characters: str = "") -> None:
        """Raise an error for the first variable name or state name that cannot be written."""
        remedy = "rename it, or keep the scenario as a spec (.yaml)"
        for variable in self.variables:
            if not _is_writable(variable.name, forbidden_characters):
                raise self.make_unsupported_error(f"the name {variable.name!r}", remedy)
            for state in variable.states:
                if not _is_writable(state, forbidden_characters):
                    raise self.make_unsupported_error(f"the state {state!r} of {variable.name}", remedy)

    def assign_node_ids(self, is_valid_id: Callable[[str], object]) -> dict[str, str]:
        """Map each variable name to itself if it is a valid id, or else to a unique ASCII identifier."""
        node_ids = {name: name for name in self.scenario.variables if is_valid_id(name)}
        used_ids, renames = set(node_ids), []
        for index, name in enumerate(self.scenario.variables):
            if name not in node_ids:
                node_id = re.sub(r"\W", "_", name, flags=re.ASCII)
                node_id = node_id if node_id[0].isalpha() and is_valid_id(node_id) else f"x{node_id}"
                while node_id in used_ids:
                    node_id += f"_{index}"
                node_ids[name] = node_id
                used_ids.add(node_id)
                renames.append(f"{name!r} as {node_id}")
        if renames:
            self.add_warning(f"other programs will see {format_name_list(renames)}; bayesppl restores the names")
        return node_ids

    def compute_layout(self) -> dict[str, tuple[int, int]]:
        """Return (x, y) coordinates for graphical editors, using longest-path layering."""
        depths: dict[str, int] = {}
        layer_sizes: Counter[int] = Counter()
        coordinates = {}
        for variable in self.variables:
            depth = depths[variable.name] = max((depths[parent] + 1 for parent in variable.parents), default=0)
            coordinates[variable.name] = (20 + 140 * layer_sizes[depth], 20 + 100 * depth)
            layer_sizes[depth] += 1
        return coordinates

    def export_table(self, variable: Variable) -> NDArray[np.float64]:
        """Return P(state | parents) with axes (*parent states, state), or raise an error if the CPD has no table."""
        cpd = variable.cpd
        if isinstance(cpd, DecisionCPD | UtilityCPD):
            description = f"{variable.name}, which is a {'decision' if variable.states else 'utility'}"
            raise self.make_unsupported_error(description, "save the diagram as .net, .xdsl, .xmlbif or .yaml")
        if isinstance(cpd, TabularCPD):
            weights = np.asarray(cpd.weights, dtype=np.float64)
            # Normalization can turn 0.3 into 0.30000000000000004, so normalized input is written unchanged.
            return weights if np.abs(weights.sum(axis=-1) - 1).max() < 1e-14 else cpd.values
        if isinstance(cpd, NoisyOrCPD):
            return self._expand_noisy_or(variable.name, cpd)
        if isinstance(cpd, DirichletCPD) and self.scenario.incomplete_cases is None:
            problem = f"{self.format_name} cannot represent the uncertain table of {variable.name}"
            self.add_warning(f"{problem}; its mean is written instead")
            concentration = np.asarray(cpd.prior + cpd.counts, dtype=np.float64)
            return concentration / concentration.sum(axis=-1, keepdims=True)
        if isinstance(cpd, DirichletCPD | UnfittedCPD):
            reason = "whose table is yet to be learned from cases with empty cells"
        else:
            reason = "whose probabilities are expressions" if variable.states else "which is a numeric variable"
        raise self.make_unsupported_error(f"{variable.name}, {reason}")

    def export_node(self, variable: Variable) -> tuple[Sequence[str], NDArray[np.float64] | None]:
        """Return the parents and the table of a node of an influence diagram, or raise an error.

        A decision has no table. That of a utility has axes (*parent states), or one cell if there are no parents.
        """
        cpd = variable.cpd
        if isinstance(cpd, DecisionCPD):
            return cpd.information, None
        if not isinstance(cpd, UtilityCPD):
            return variable.parents, self.export_table(variable)
        if not (cpd.table_cells or isinstance(cpd.expression, Constant)):
            raise self.make_unsupported_error(f"{variable.name}, which is a utility given by an expression")
        cells = (
            (cpd.expression.value,) if isinstance(cpd.expression, Constant) and not cpd.table_cells else cpd.table_cells
        )
        shape = [len(parent.states) for parent in cpd.table_parents] or [1]
        return [parent.name for parent in cpd.table_parents], np.array(cells, dtype=float).reshape(shape)

    def _expand_noisy_or(self, name: str, cpd: NoisyOrCPD) -> NDArray[np.float64]:
        self._expanded_cell_count += 2 ** (len(cpd.strengths) + 1)
        if self._expanded_cell_count > limits.MAX_CELLS:
            description = f"the noisy_or of {name}: with {len(cpd.strengths)} causes its table is too large"
            raise self.make_unsupported_error(description, "save the scenario as .yaml or .xdsl")
        effects = [np.array([[strength, 1 - strength], [0, 1]], dtype=float) for strength in cpd.strengths]
        return compute_noisy_max_table(effects, np.array([cpd.leak, 1 - cpd.leak], dtype=float))

    def export_linear_gaussians(self, variable: Variable) -> list[LinearGaussian]:
        """Return one linear Gaussian per configuration of the discrete parents, or raise an error."""
        gaussians = extract_linear_gaussians(variable)
        if gaussians is None:
            description = f"{variable.name}, which is not Normal with a linear mean and a fixed variance"
            raise self.make_unsupported_error(description)
        return gaussians

    def make_output(self, lines: Iterable[str]) -> dict[str, str]:
        """Return the result of `NetworkFormat.serialize_network` for a single file."""
        return {self.destination: "\n".join(lines) + "\n"}

    def log_warnings(self) -> None:
        """Log the queued warnings and the omitted parts of the scenario. Call this after a successful export."""
        scenario = self.scenario
        evidence = format_name_list(map(scenario.format_evidence, self.omitted_evidence))
        is_omitted_by_description = {
            f"the evidence ({evidence})": self.omitted_evidence,
            f"`do` on {format_name_list(scenario.interventions)}": scenario.interventions,
            f"`ask` ({format_name_list(scenario.ask)})": scenario.ask,
            "the cases": scenario.cases is not None,
            "the data": scenario.data is not None,
            "the title": scenario.title and not self._is_title_exported,
            "the description": scenario.description,
        }
        if omissions := [description for description, is_omitted in is_omitted_by_description.items() if is_omitted]:
            self.add_warning(
                f"omitted, as {self.format_name} cannot represent it: {', '.join(omissions)}; .yaml keeps everything"
            )
        for message in self._warnings:
            logger.warning("%s: %s", self.destination, message)
