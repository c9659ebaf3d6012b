"""Compare the exact updater with pyAgrum's LazyPropagation and pgmpy's VariableElimination.

Each library runs in its own process, receives the same random evidence on half the leaves, and reads every
marginal.
"""

import argparse
import multiprocessing
import time
from statistics import median

import numpy as np

import bayesppl as bp
from bayesppl.exact.discrete.circuit import Conditions
from bayesppl.exact.discrete.planner import get_planner
from benchmarks import harness
from benchmarks.harness import ResourceLimitError, compute_geometric_mean, print_table, run_with_limits, time_call
from tests import bnlearn

TOLERANCE = 1e-10
MAX_QUERY_COUNT = 200
SECONDS_PER_SERIES = 0.4
PREDICT_TARGETS = {"alarm": "HYPOVOLEMIA", "hepar2": "Cirrhosis"}


def time_calls(call, inputs):
    """Return the duration of `call` for each input, stopping when the time budget is spent."""
    seconds = []
    deadline = time.perf_counter() + SECONDS_PER_SERIES
    for argument in inputs:
        seconds.append(time_call(call, argument)[0])
        if time.perf_counter() > deadline and (len(seconds) >= 3 or sum(seconds) > 2):
            break
    return seconds


def time_bayesppl(path, queries):
    bp.Updater(bp.example("office")).update({})  # Load the kernel from the cache.
    scenario = bp.load(path)
    names = list(scenario.variables)

    def run_query(updater, evidence):
        posterior = updater.update(evidence)
        return [posterior[name] for name in names]

    # A reloaded scenario shares no cached plan with the previous one.
    reloaded = ((bp.load(path), evidence) for evidence in queries)
    first = time_calls(lambda pair: run_query(bp.Updater(pair[0]), pair[1]), reloaded)
    updater = bp.Updater(scenario)
    marginals = np.concatenate([list(marginal.values()) for marginal in run_query(updater, queries[0])])
    subsequent = [time_call(run_query, updater, evidence)[0] for evidence in queries[1:]]
    return first, subsequent, marginals, time_arithmetic(scenario, queries), harness.get_peak_megabytes()


def time_arithmetic(scenario, queries):
    """Time only the compiled passes, excluding evidence parsing and result construction."""
    circuit = get_planner(scenario).select_circuit(Conditions({}, {}), None)
    inputs = (
        circuit.build_factor_values(Conditions(scenario.observe(evidence).evidence, {})).values
        for evidence in queries[1:]
    )
    return median(
        time_calls(
            lambda values: circuit.contraction.compiled_plan.compute_marginals(values, circuit.indicator_factors),
            inputs,
        )
    )


def time_pyagrum(path, queries):
    import pyagrum as gum

    scenario = bp.load(path)
    network = bp.to_pyagrum(scenario)
    nodes = [network.idFromName(name) for name in scenario.variables]
    latest = {}

    def run_query(engine, evidence):
        engine.setEvidence(evidence)
        engine.makeInference()
        return [engine.posterior(node) for node in nodes]

    def run_first_query(evidence):
        latest.update(engine=gum.LazyPropagation(network))
        latest.update(marginals=run_query(latest["engine"], evidence))

    first = [time_call(run_first_query, queries[0])[0]]
    marginals = np.concatenate([marginal.toarray() for marginal in latest["marginals"]])
    first += time_calls(run_first_query, queries[1:]) if first[0] < 1 else []
    return first, time_calls(lambda evidence: run_query(latest["engine"], evidence), queries[1:]), marginals


def time_pgmpy(path, queries):
    from pgmpy.inference import VariableElimination

    scenario = bp.load(path)
    engine, evidence = VariableElimination(bp.to_pgmpy(scenario)), queries[0]

    def compute_marginal(name):
        if name in evidence:
            return [state == evidence[name] for state in scenario.variables[name].states]
        return engine.query([name], evidence, show_progress=False).values

    return time_call(lambda: np.concatenate([compute_marginal(name) for name in scenario.variables]))


def run_peer(function, *arguments, seconds):
    try:
        return run_with_limits(function, *arguments, seconds=seconds, start="forkserver")
    except ResourceLimitError as error:
        return str(error)


def check_agreement(name, ours, theirs):
    difference = float(np.abs(ours - theirs).max())
    if not difference <= TOLERANCE:
        raise SystemExit(f"{name}: the answers differ by {difference:g}")
    return difference


def compare_queries(options, rng):
    subsequent_rows, first_rows = [], []
    for name in options.only:
        path = bnlearn.get_network_path(name, options.networks)
        scenario = bp.load(path)
        queries = bnlearn.sample_leaf_evidence(scenario, rng, MAX_QUERY_COUNT if path.stat().st_size < 15_000 else 12)
        first, subsequent, marginals, kernel_seconds, peak = run_with_limits(time_bayesppl, path, queries, seconds=120)
        pyagrum = run_peer(time_pyagrum, path, queries, seconds=options.pyagrum_seconds)
        pgmpy = run_peer(time_pgmpy, path, queries, seconds=options.pgmpy_seconds)
        differences = [
            check_agreement(name, marginals, peer[-1]) for peer in (pyagrum, pgmpy) if not isinstance(peer, str)
        ]
        peer_first, peer_subsequent = (pyagrum, pyagrum) if isinstance(pyagrum, str) else pyagrum[:2]
        subsequent_rows.append(
            [
                name,
                *compare_medians(subsequent, peer_subsequent),
                1e3 * kernel_seconds,
                median(subsequent) / kernel_seconds,
            ]
        )
        pgmpy_time = pgmpy if isinstance(pgmpy, str) else 1e3 * pgmpy[0]
        first_rows.append([name, *compare_medians(first, peer_first), pgmpy_time, peak, max(differences, default="")])
    print("## A further query on a network in use\n")
    header = ["network", "bayesppl, ms", "pyAgrum, ms", "times faster"]
    print_table([*header, "bare arithmetic, ms", "bayesppl over bare"], subsequent_rows)
    print_ratios(subsequent_rows, "20 in geometric mean, 4 at least")
    print("## The first query, planning included\n")
    print_table([*header, "pgmpy, ms", "bayesppl's peak, MB", "largest difference"], first_rows)
    print_ratios(first_rows, "2 in geometric mean")


def compare_medians(ours, theirs):
    """Return both median times in milliseconds and their ratio, over the queries that both libraries completed."""
    if isinstance(theirs, str):
        return 1e3 * median(ours), theirs, ""
    shared = min(len(ours), len(theirs))
    our_time, their_time = median(ours[:shared]), median(theirs[:shared])
    return 1e3 * our_time, 1e3 * their_time, their_time / our_time


def print_ratios(rows, target):
    if ratios := {row[0]: row[3] for row in rows if row[3]}:
        slowest = min(ratios, key=ratios.get)
        print(
            f"Over the {len(ratios)} networks that pyAgrum finished: geometric mean "
            f"{compute_geometric_mean(ratios.values()):.1f}, minimum {ratios[slowest]:.1f} ({slowest}). "
            f"Target: {target}.\n"
        )


def compare_predict(name, target, options, rng):
    import pyagrum as gum

    scenario = bnlearn.load_network(name, options.networks)
    others = [other for other in scenario.variables if other != target]
    frame = bnlearn.sample_with_missing_values(scenario, others, 2 * options.rows, 0.2, rng).drop_duplicates()[
        : options.rows
    ]
    bp.Updater(bnlearn.load_network(name, options.networks)).predict(frame, ask=[target])  # Warm-up.
    updater = bp.Updater(scenario)
    seconds, output = min((time_call(updater.predict, frame, [target]) for _ in range(3)), key=lambda run: run[0])
    text_seconds = min(time_call(updater.predict, text, [target])[0] for text in [frame.astype("string")] * 3)
    network = bp.to_pyagrum(scenario)
    engine = gum.LazyPropagation(network)
    engine.setTargets({target})
    rows = [
        {key: cell for key, cell in row.items() if isinstance(cell, str)} for row in frame[:2000].to_dict("records")
    ]

    def run_query(row):
        engine.setEvidence(row)
        engine.makeInference()
        return engine.posterior(target).toarray()

    peer_seconds, expected = time_call(lambda: np.array([run_query(row) for row in rows]))
    columns = [f"{target}={state}" for state in scenario.variables[target].states]
    difference = check_agreement(name, output[columns].to_numpy()[: len(rows)], expected)
    ours, text, theirs = 1e6 * seconds / len(frame), 1e6 * text_seconds / len(frame), 1e6 * peer_seconds / len(rows)
    return [name, f"{len(frame):,}", theirs, ours, theirs / ours, text, theirs / text, difference]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    harness.add_options(parser)
    parser.add_argument("--rows", type=int, default=100_000, help="for predict")
    parser.add_argument("--pyagrum-seconds", type=float, default=20, help="for each network")
    parser.add_argument("--pgmpy-seconds", type=float, default=3, help="for each network")
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)
    multiprocessing.set_forkserver_preload(["pyagrum", "pgmpy.inference", "bayesppl.formats.adapters"])
    compare_queries(options, rng)
    rows = [
        compare_predict(name, target, options, rng) for name, target in PREDICT_TARGETS.items() if name in options.only
    ]
    print("## `predict` of one variable: distinct rows, a fifth of the cells empty\n")
    header = ["network", "rows", "pyAgrum, µs a row", "categorical columns, µs a row", "times faster"]
    print_table([*header, "text columns, µs a row", "times faster", "largest difference"], rows)
    print("pyAgrum has that one target, and is timed on the first 2,000 rows. Target: 100.")


if __name__ == "__main__":
    main()
