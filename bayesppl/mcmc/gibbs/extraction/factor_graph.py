"""The factor graph of a PyMC model over those discrete variables that can be tabulated."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from math import prod

import numpy as np
import pytensor
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Variable

from bayesppl.errors import BayespplError, ImpossibleEvidenceError, format_name_list
from bayesppl.mcmc.gibbs.extraction.change_points import tabulate_change_point
from bayesppl.mcmc.gibbs.extraction.inputs import GraphInputs, Point, Site
from bayesppl.mcmc.gibbs.extraction.noisy_or import match_noisy_or
from bayesppl.mcmc.gibbs.extraction.tabulation import TermTables, tabulate_jointly, tabulate_summands
from bayesppl.mcmc.gibbs.extraction.terms import build_logp_terms, infer_support
from bayesppl.mcmc.gibbs.factors import EmptySupportError, LogFactor, NoisyOrFactor
from bayesppl.mcmc.graph.errors import UnsupportedGraphError
from bayesppl.mcmc.graph.evaluator import GraphEvaluator
from bayesppl.mcmc.libraries import pm

type Tabulator = Callable[[GraphEvaluator, GraphInputs], TermTables | NoisyOrFactor | None]

# A term with more scalar sites than this is matched as a noisy-or or split into summands, never tabulated jointly.
MAX_JOINT_SITES = 8


@dataclass
class FactorGraph:
    """The log-probability as a function of the elements of `sites`, up to a constant.

    Attributes:
        sites: The tabulated variables, ordered by offset.
        factors: Dense factors. A dynamic one holds indices into the result of `evaluate_dynamic_terms`.
        noisy_ors: Noisy-or factors, which are always static.
        dynamic_terms: The terms that also depend on other free variables, by name.
        shared_values: The values of the model's `pm.Data` at the time of extraction.
        reference_point: A point at which the dynamic terms can be evaluated; empty if there are none.
        dynamic_size: Total number of entries in the dynamic tables.
    """

    sites: list[Site]
    factors: list[LogFactor] = field(default_factory=list)
    noisy_ors: list[NoisyOrFactor] = field(default_factory=list)
    dynamic_terms: dict[str, TermTables] = field(default_factory=dict)
    shared_values: dict[SharedVariable, np.ndarray] = field(default_factory=dict)
    reference_point: Point = field(default_factory=dict)
    dynamic_size: int = 0

    @cached_property
    def supports(self) -> list[range]:
        """The support of each element."""
        return [site.support for site in self.sites for _ in site.elements]

    def evaluate_dynamic_terms(self, point: Point) -> np.ndarray:
        """Return the concatenated log values of all dynamic tables at `point`."""
        parts = []
        with np.errstate(all="ignore"):
            for name, tables in self.dynamic_terms.items():
                try:
                    parts.append(tables.compute_log_values(point))
                except UnsupportedGraphError as error:
                    raise BayespplError(
                        f"BlockGibbs cannot tabulate the log-probability of {name} at the current point: {error}. "
                        "Exclude the discrete variables on which it depends from vars=, so that PyMC samples them"
                    ) from None
        return _sanitize_log_values(np.concatenate(parts))

    @contextmanager
    def translate_support_errors(self) -> Iterator[None]:
        """Convert an EmptySupportError into a user-facing error that names the conflicting variables."""
        try:
            yield
        except EmptySupportError as error:
            names = [site.name for site in self.sites if any(element in site.elements for element in error.args)]
            variables = format_name_list(names) if names else "the discrete variables"
            if self.dynamic_terms:
                raise BayespplError(
                    f"no state of {variables} has positive probability at the current point. "
                    "Set other initial values for the remaining variables with initvals="
                ) from None
            raise ImpossibleEvidenceError(
                f"the evidence is impossible: no state of {variables} is consistent with it. "
                "Remove or change an observation"
            ) from None

    def is_current(self) -> bool:
        """Return whether the model's `pm.Data` are unchanged since extraction."""
        return all(
            np.array_equal(shared.get_value(borrow=True), value, equal_nan=True)
            for shared, value in self.shared_values.items()
        )

    def add_term(self, name: str, tables: TermTables, reference_point: Point | None) -> None:
        """Add one factor per table. `reference_point` is None for a static term."""
        entries = _sanitize_log_values(tables.compute_log_values(reference_point or {}))
        if reference_point is not None:
            self.dynamic_terms[name], self.reference_point = tables, reference_point
            entries = np.arange(self.dynamic_size, self.dynamic_size + len(entries))
            self.dynamic_size += len(entries)
        start, supports = 0, self.supports
        for scope in tables.scopes:
            shape = [len(supports[element]) for element in scope]
            end = start + prod(shape)
            self.factors.append(LogFactor(scope, entries[start:end].reshape(shape), reference_point is not None))
            start = end


def _sanitize_log_values(log_values: np.ndarray) -> np.ndarray:
    """Replace NaN, which results from invalid parameters, by -inf, and +inf by a large finite value."""
    return np.fmin(np.fmax(log_values, -np.inf), 1e300)


class _LeafValues(Mapping[Variable, np.ndarray]):
    """The data of the observed variables, and lazily computed reference values of the free ones."""

    def __init__(self, model: pm.Model) -> None:
        self.model = model
        self.shared_values: dict[SharedVariable, np.ndarray] = {}
        self.observed = {rv: self._evaluate_data(model.rvs_to_values[rv]) for rv in model.observed_RVs}
        self.value_names = {
            alias: model.rvs_to_values[rv].name for rv in model.free_RVs for alias in _get_aliases(model, rv)
        }

    def _evaluate_data(self, data: Variable) -> np.ndarray:
        evaluator = GraphEvaluator([data], ())
        self.record_shared_values(evaluator)
        return evaluator.evaluate_outputs({})[0]

    def record_shared_values(self, evaluator: GraphEvaluator) -> None:
        for shared in evaluator.shared_variables:
            if isinstance(value := evaluator.constants[shared], np.ndarray):
                self.shared_values[shared] = value

    @cached_property
    def reference_point(self) -> Point:
        with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
            return self.model.initial_point(random_seed=0)

    def __getitem__(self, variable: Variable) -> np.ndarray:
        if variable in self.observed:
            return self.observed[variable]
        return self.reference_point[self.value_names[variable]]

    def __contains__(self, variable: object) -> bool:
        return variable in self.observed or variable in self.value_names

    def __iter__(self) -> Iterator[Variable]:
        return iter([*self.observed, *self.value_names])

    def __len__(self) -> int:
        return len(self.observed) + len(self.value_names)


def _get_aliases(model: pm.Model, rv: Variable) -> tuple[Variable, Variable]:
    """Return the random variable and its value variable. A graph may refer to either."""
    return rv, model.rvs_to_values[rv]


def extract_factor_graph(model: pm.Model, names: Collection[str] | None = None) -> FactorGraph:
    """Tabulate the log-probability of `model` over the supported variables among `names` (by default, all).

    A variable that occurs in an unsupported term is excluded, and the extraction is repeated with it as a dynamic
    input. The reason is logged at level DEBUG.
    """
    with np.errstate(all="ignore"):
        try:
            leaves = _LeafValues(model)
        except UnsupportedGraphError:  # For example, the data are a random minibatch.
            return FactorGraph([])
        candidate_names = set(leaves.value_names.values() if names is None else names)
        terms: dict[str, GraphEvaluator] = {}
        while True:
            inputs = _build_graph_inputs(model, candidate_names, leaves)
            if not inputs.sites:
                return FactorGraph([])
            terms = terms or build_logp_terms(model, inputs)
            graph, unsupported_names = _tabulate_terms(terms, inputs, leaves)
            if not unsupported_names:
                return graph
            candidate_names -= unsupported_names


def find_finite_supports(model: pm.Model) -> dict[Variable, range]:
    """Return the values of each free variable of `model` that has a known finite support."""
    try:
        leaves = _LeafValues(model)
    except UnsupportedGraphError:
        return {}
    sites = _build_graph_inputs(model, set(leaves.value_names.values()), leaves).sites
    return {rv: sites[rv].support for rv in model.free_RVs if rv in sites}


def _build_graph_inputs(model: pm.Model, candidate_names: set[str], leaves: _LeafValues) -> GraphInputs:
    """Create a site for each candidate with finite support. Its bounds may depend on earlier sites."""
    sites: dict[Variable, Site] = {}
    dynamic = dict(leaves.value_names)
    inputs, offset = GraphInputs(sites, leaves, dynamic), 0
    for rv in model.free_RVs:
        value = model.rvs_to_values[rv]
        if value.name not in candidate_names or model.rvs_to_transforms[rv] is not None:
            continue
        support = infer_support(rv, inputs) if np.dtype(value.dtype).kind in "iub" else None
        if support is not None:
            shape = np.shape(leaves[rv]) if None in value.type.shape else value.type.shape
            site = Site(value.name, offset, shape, support, value.dtype)
            offset = site.elements.stop
            for alias in _get_aliases(model, rv):
                sites[alias] = site
                del dynamic[alias]
    return inputs


def _tabulate_terms(
    terms: Mapping[str, GraphEvaluator], inputs: GraphInputs, leaves: _LeafValues
) -> tuple[FactorGraph, set[str]]:
    """Return the factor graph of the supported terms, and the names of the sites in the unsupported ones."""
    graph = FactorGraph(list(dict.fromkeys(inputs.sites.values())), shared_values=leaves.shared_values)
    unsupported_names: set[str] = set()
    for name, evaluator in terms.items():
        site_names = {site.name for site in inputs.find_sites(evaluator).values()}
        is_dynamic = bool(inputs.find_dynamic_inputs(evaluator))
        if is_dynamic and not site_names:
            continue
        leaves.record_shared_values(evaluator)
        try:
            result = _tabulate_term(evaluator, inputs)
            if isinstance(result, NoisyOrFactor):
                graph.noisy_ors.append(result)
            else:
                graph.add_term(name, result, leaves.reference_point if is_dynamic else None)
        except UnsupportedGraphError as error:
            unsupported_names |= site_names
            message = "BlockGibbs excludes %s, because the log-probability of %s cannot be tabulated: %s"
            logging.getLogger("bayesppl").debug(message, format_name_list(sorted(site_names)), name, error)
    return graph, unsupported_names


def _tabulate_term(evaluator: GraphEvaluator, inputs: GraphInputs) -> TermTables | NoisyOrFactor:
    sites = inputs.find_sites(evaluator)
    tabulators: list[Tabulator] = [match_noisy_or]
    if len(sites) <= MAX_JOINT_SITES and not any(site.shape for site in sites.values()):
        tabulators = [tabulate_change_point, tabulate_jointly, match_noisy_or]
    for tabulate in tabulators:
        try:
            result = tabulate(evaluator, inputs)
        except UnsupportedGraphError:
            continue
        if result is not None:
            return result
    return tabulate_summands(evaluator, inputs)
