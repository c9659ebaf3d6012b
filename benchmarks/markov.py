"""Compare exact inference in Markov networks with pyAgrum's ShaferShenoyMRFInference and cotengra.

Each library runs in its own process on every UAI file of a directory, and computes all marginals under the file's
evidence. Times include planning and exclude reading the file. cotengra has no reverse pass, so this module
differentiates its contraction tree with cotengra's own `einsum`; the fastest of its presets is reported, each
searching in one process.
"""

import argparse
import math
import multiprocessing
import time
from pathlib import Path

import numpy as np

import bayesppl as bp
from benchmarks import harness
from benchmarks.harness import ResourceLimitError, compute_geometric_mean, print_table, run_with_limits

COTENGRA_PRESETS = ("greedy", "random-greedy", "auto")
MAX_COTENGRA_ENTRIES = 5 * 10**8
MAX_REPEATS = 7
SECONDS_PER_SERIES = 1.0
PEER_TOLERANCE = 1e-9
SOLUTION_TOLERANCE = 1e-6  # The solutions have six decimals.


def time_fastest(clock, build_input, run):
    """Return the least duration of `run` on fresh inputs, and its result."""
    durations = []
    while len(durations) < MAX_REPEATS and sum(durations) < SECONDS_PER_SERIES:
        argument = build_input()
        start = clock()
        result = run(argument)
        durations.append(clock() - start)
    return min(durations), result


def time_bayesppl(path, clock):
    def compute_marginals(scenario):
        posterior = bp.Updater(scenario).update()
        return np.concatenate([list(posterior[name].values()) for name in scenario.variables])

    compute_marginals(bp.load(path))  # Load the kernels from the cache. A reloaded scenario shares no plan.
    return *time_fastest(clock, lambda: bp.load(path), compute_marginals), harness.get_peak_megabytes()


def list_tables(scenario):
    """Return `(scope, table)` for each factor and, in a Bayesian network, each CPD."""
    if scenario.factors:
        return [(factor.scope, factor.values) for factor in scenario.factors if factor.scope]
    return [((*variable.parents, name), variable.cpd.values) for name, variable in scenario.variables.items()]


def time_pyagrum(path, clock):
    import pyagrum as gum

    scenario, network, merged_tables = bp.load(path), gum.MarkovRandomField(), {}
    for name, variable in scenario.variables.items():
        network.add(gum.RangeVariable(name, name, 0, len(variable.states) - 1))
    for scope, table in list_tables(scenario):  # pyAgrum allows one factor for each set of variables.
        key = tuple(sorted(scope))
        merged_tables[key] = merged_tables.get(key, 1) * table.transpose([scope.index(name) for name in key])
    network.beginTopologyTransformation()
    for scope, table in merged_tables.items():
        factor = network.addFactor(list(scope))
        factor.fillWith(table.transpose([scope.index(name) for name in reversed(factor.names)]).ravel().tolist())
    network.endTopologyTransformation()

    def compute_marginals(evidence):
        engine = gum.ShaferShenoyMRFInference(network)
        engine.setEvidence(evidence)
        engine.makeInference()
        return np.concatenate([engine.posterior(name).toarray() for name in scenario.variables])

    evidence = {name: int(observation.value) for name, observation in scenario.evidence.items()}
    return time_fastest(clock, lambda: evidence, compute_marginals)


def time_cotengra(path, clock, preset):
    import cotengra

    scenario = bp.load(path)
    fixed_states = {name: 0 for name, variable in scenario.variables.items() if len(variable.states) == 1}
    fixed_states |= {name: int(observation.value) for name, observation in scenario.evidence.items()}
    symbols = {name: cotengra.get_symbol(index) for index, name in enumerate(scenario.variables)}
    sizes = {symbols[name]: len(variable.states) for name, variable in scenario.variables.items()}
    inputs, arrays = [], []
    for scope, table in list_tables(scenario):
        if free_symbols := tuple(symbols[name] for name in scope if name not in fixed_states):
            inputs.append(free_symbols)
            arrays.append(table[tuple(fixed_states.get(name, slice(None)) for name in scope)])

    def build_optimizer():
        # A new optimizer has no cached path. The presets' worker processes would outlive a timeout.
        classes = {"random-greedy": cotengra.RandomGreedyOptimizer, "auto": cotengra.AutoOptimizer}
        return classes[preset](parallel=False) if preset in classes else preset

    def compute_marginals(optimizer):
        tree = cotengra.array_contract_tree(inputs, (), sizes, optimize=optimizer, canonicalize=False)
        if tree.total_write() > MAX_COTENGRA_ENTRIES:
            raise MemoryError
        marginals = differentiate_tree(tree, inputs, arrays)
        return np.concatenate([
            np.eye(sizes[symbol])[fixed_states[name]] if name in fixed_states else marginals[symbol]
            for name, symbol in symbols.items()
        ])  # fmt: skip

    return time_fastest(clock, build_optimizer, compute_marginals)


def differentiate_tree(tree, inputs, arrays):
    """Return the marginal of each index by a forward and a reverse pass over a cotengra tree."""
    from cotengra.contract import einsum

    steps, leaves = list(tree.traverse()), list(tree.gen_leaves())
    leaf_axes = [
        [scope.index(index) for index in tree.get_inds(leaf)] for leaf, scope in zip(leaves, inputs, strict=True)
    ]
    values = {
        leaf: np.einsum(array, range(array.ndim), axes)
        for leaf, array, axes in zip(leaves, arrays, leaf_axes, strict=True)
    }
    for parent, left, right in steps:
        values[parent] = einsum(tree.get_einsum_eq(parent), values[left], values[right])
    gradients = {tree.root: 1 / values[tree.root]}
    for parent, left, right in reversed(steps):
        left_term, right_term, parent_term = tree.get_einsum_eq(parent).replace("->", ",").split(",")
        gradient = gradients.pop(parent)
        gradients[left] = einsum(f"{parent_term},{right_term}->{left_term}", gradient, values[right])
        gradients[right] = einsum(f"{parent_term},{left_term}->{right_term}", gradient, values[left])
        del values[parent]
    marginals = {}
    for leaf, scope, array, axes in zip(leaves, inputs, arrays, leaf_axes, strict=True):
        for symbol in [symbol for symbol in scope if symbol not in marginals]:
            marginals[symbol] = np.einsum(array, range(array.ndim), gradients[leaf], axes, [scope.index(symbol)])
    return marginals


def run_peer(function, *arguments, timeout):
    """Return the peer's duration and marginals, or infinity and the reason why there are none."""
    try:
        return run_with_limits(function, *arguments, seconds=timeout, start="forkserver")
    except ResourceLimitError as error:
        return math.inf, str(error)


def read_solution(path):
    """Return the concatenated marginals in `NAME.uai.MAR`, or None if there is no such file."""
    solution_path = Path(f"{str(path).removesuffix('.gz')}.MAR")
    if not solution_path.exists():
        return None
    tokens = iter(solution_path.read_text().split()[1:])
    return np.array([float(next(tokens)) for _ in range(int(next(tokens))) for _ in range(int(next(tokens)))])


def check_agreement(label, actual, expected, tolerance):
    difference = float(np.abs(actual - expected).max())
    if not difference <= tolerance:
        raise SystemExit(f"{label}: the marginals differ by {difference:g}")
    return difference


def compare_instance(path, options):
    name, clock = path.name.partition(".")[0], time.process_time if options.cpu_time else time.perf_counter
    seconds, marginals, peak = run_with_limits(time_bayesppl, path, clock, seconds=240)
    solution = read_solution(path)
    difference = "" if solution is None else check_agreement(name, marginals, solution, SOLUTION_TOLERANCE)
    by_preset = {
        preset: run_peer(time_cotengra, path, clock, preset, timeout=options.timeout) for preset in options.presets
    }
    preset = min(by_preset, key=lambda preset: by_preset[preset][0])
    peers = {"pyAgrum": run_peer(time_pyagrum, path, clock, timeout=options.timeout), "cotengra": by_preset[preset]}
    cells = []
    for library, (peer_seconds, result) in peers.items():
        if math.isfinite(peer_seconds):
            check_agreement(f"{name}, {library}", marginals, result, PEER_TOLERANCE)
        cells.append(1e3 * peer_seconds if math.isfinite(peer_seconds) else result)
    ratio = min(peer_seconds for peer_seconds, _ in peers.values()) / seconds
    return [name, 1e3 * seconds, *cells, preset, ratio if math.isfinite(ratio) else "", peak, difference]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="of NAME.uai or NAME.uai.gz files, with optional .evid and .MAR")
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument(
        "--presets", nargs="+", default=COTENGRA_PRESETS, choices=COTENGRA_PRESETS, help="cotengra's path optimizers"
    )
    parser.add_argument("--timeout", type=float, default=30, help="seconds for each peer and instance")
    parser.add_argument("--cpu-time", action="store_true", help="measure CPU time instead of elapsed time")
    options = parser.parse_args()
    multiprocessing.set_forkserver_preload(["pyagrum", "cotengra"])
    paths = sorted([*options.directory.glob("*.uai"), *options.directory.glob("*.uai.gz")])
    rows = [
        compare_instance(path, options)
        for path in paths
        if not options.only or path.name.partition(".")[0] in options.only
    ]
    header = ["instance", "bayesppl, ms", "pyAgrum, ms", "cotengra, ms", "its preset", "times faster than the faster"]
    print_table([*header, "bayesppl's peak, MB", "difference from the solution"], rows)
    if ratios := [row[5] for row in rows if row[5]]:
        print(f"Geometric mean {compute_geometric_mean(ratios):.1f}, minimum {min(ratios):.1f}. Target: 2 at least.")


if __name__ == "__main__":
    main()
