"""Hypothesis strategies for random networks, and an enumeration oracle that is independent of the package."""

from dataclasses import dataclass
from fractions import Fraction
from itertools import product
from math import prod

from hypothesis import strategies as st


@dataclass
class ReferenceNetwork:
    """A discrete network in which `rows[name][parent_states][state]` is an exact conditional probability."""

    states: dict
    parents: dict
    rows: dict

    def to_spec(self, **spec_fields):
        variables = {
            name: {"states": list(states), "given": list(self.parents[name]), "p": self._build_nested_cpt(name, ())}
            for name, states in self.states.items()
        }
        return {"variables": variables, **spec_fields}

    def _build_nested_cpt(self, name, parent_states):
        if len(parent_states) == len(self.parents[name]):
            return {state: str(p) for state, p in self.rows[name][parent_states].items()}
        return {
            state: self._build_nested_cpt(name, (*parent_states, state))
            for state in self.states[self.parents[name][len(parent_states)]]
        }

    def get_cpt_row(self, name, assignment):
        return self.rows[name][tuple(assignment[parent] for parent in self.parents[name])]

    def enumerate_assignments(self, observe=None, do=None):
        """Yield each assignment with P(assignment, evidence). `observe` uses the spec syntax, except for `target`."""
        do = do or {}
        for states in product(*self.states.values()):
            assignment = dict(zip(self.states, states, strict=True))
            prior = prod(
                state == do[name] if name in do else self.get_cpt_row(name, assignment)[state]
                for name, state in assignment.items()
            )
            weights = [
                self._compute_evidence_weight(name, evidence, assignment) for name, evidence in (observe or {}).items()
            ]
            yield assignment, prior * prod(weights)

    def _compute_evidence_weight(self, name, evidence, assignment):
        if not isinstance(evidence, dict):
            return assignment[name] == evidence
        if "one_of" in evidence:
            return assignment[name] in evidence["one_of"]
        if "likelihood" in evidence:
            return Fraction(str(evidence["likelihood"][assignment[name]]))
        return prod(self.get_cpt_row(name, assignment)[state] ** count for state, count in evidence["repeated"].items())

    def compute_evidence_probability(self, observe=None, do=None):
        return sum((weight for _, weight in self.enumerate_assignments(observe, do)), Fraction(0))

    def compute_joint(self, names, observe=None, do=None):
        """Return the posterior probability of each tuple of states of `names`."""
        table = dict.fromkeys(product(*(self.states[name] for name in names)), Fraction(0))
        for assignment, weight in self.enumerate_assignments(observe, do):
            table[tuple(assignment[name] for name in names)] += weight
        total = sum(table.values())
        return {states: weight / total for states, weight in table.items()}

    def compute_marginal(self, name, observe=None, do=None):
        return {state: p for (state,), p in self.compute_joint([name], observe, do).items()}


@st.composite
def networks(draw, max_variables=5, max_states=3, min_states=1, names=None, state_names=None):
    """Generate networks whose tables may contain zeros, with variables and parents in arbitrary order."""
    size = draw(st.integers(1, max_variables))
    order = _draw_labels(draw, names, size, "v")
    states = {name: _draw_labels(draw, state_names, draw(st.integers(min_states, max_states)), "s") for name in order}
    parents, rows = {}, {}
    for k, name in enumerate(order):
        parents[name] = draw(st.lists(st.sampled_from(order[:k]), unique=True, max_size=3)) if k else []
        state_count = len(states[name])
        counts = st.lists(st.sampled_from([1, 0, 2, 3, 7]), min_size=state_count, max_size=state_count).filter(any)
        rows[name] = {}
        for parent_states in product(*(states[parent] for parent in parents[name])):
            row = draw(counts)
            rows[name][parent_states] = {
                state: Fraction(count, sum(row)) for state, count in zip(states[name], row, strict=True)
            }
    return ReferenceNetwork({name: states[name] for name in draw(st.permutations(order))}, parents, rows)


def _draw_labels(draw, label_strategy, size, prefix):
    if label_strategy is None:
        return [f"{prefix}{k}" for k in range(size)]
    return draw(st.lists(label_strategy, min_size=size, max_size=size, unique=True))


@st.composite
def queries(draw, network, forms=("state", "one_of", "likelihood", "repeated", "do")):
    """Generate `(observe, do)` for `network`. The evidence may have probability zero."""
    observe, do = {}, {}
    for name in draw(st.lists(st.sampled_from(list(network.states)), unique=True, max_size=3)):
        form, state = draw(st.sampled_from(forms)), st.sampled_from(network.states[name])
        if form == "do":
            do[name] = draw(state)
        elif form == "one_of":
            observe[name] = {"one_of": draw(st.lists(state, min_size=1, unique=True))}
        elif form == "likelihood":
            weights = {
                state_name: draw(st.sampled_from(["0.5", "0", "0.1", "3"])) for state_name in network.states[name]
            }
            observe[name] = {"likelihood": weights | {draw(state): "0.8"}}
        elif form == "repeated" and not any(name in parents for parents in network.parents.values()):
            observe[name] = {"repeated": draw(st.dictionaries(state, st.integers(1, 4), min_size=1))}
        else:
            observe[name] = draw(state)
    return observe, do
