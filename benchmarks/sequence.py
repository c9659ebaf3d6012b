"""Exact smoothing of a long hidden Markov model, compared with hmmlearn, and its scaling with the row count.

Both libraries start from the same CSV file or DataFrame, and compute all smoothed state probabilities and the log
evidence. The speed-up is relative to the faster of hmmlearn's two implementations.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from hmmlearn.hmm import CategoricalHMM, GaussianHMM

import bayesppl as bp
from benchmarks.harness import print_table, time_call

SYMBOLS = ["u", "v", "w", "x"]


class RandomHMM:
    """A random hidden Markov model with high self-transition probabilities, and categorical or Gaussian emissions."""

    def __init__(self, state_count, is_gaussian, rng):
        self.is_gaussian = is_gaussian
        self.names = [f"s{k}" for k in range(state_count)]
        self.initial_probabilities = np.full(state_count, 1 / state_count)
        self.transitions = 0.8 * np.eye(state_count) + 0.2 * rng.dirichlet(np.ones(state_count), state_count)
        self.emissions = rng.dirichlet(np.ones(len(SYMBOLS)), state_count)
        self.means = 2.0 * np.arange(state_count)

    def sample_rows(self, count, rng):
        samples = self.build_hmmlearn_model("log").sample(count, random_state=int(rng.integers(2**31)))[0][:, 0]
        return pd.DataFrame({"reading": samples.round(4) if self.is_gaussian else np.array(SYMBOLS)[samples]})

    def build_spec(self):
        def build_table(columns, rows):
            return {s: dict(zip(columns, row, strict=True)) for s, row in zip(self.names, rows.tolist(), strict=True)}

        normals = {s: f"Normal(mu={mean}, sigma=1)" for s, mean in zip(self.names, self.means, strict=True)}
        reading = {"dist": normals} if self.is_gaussian else {"p": build_table(SYMBOLS, self.emissions)}
        first = dict(zip(self.names, self.initial_probabilities.tolist(), strict=True))
        state = {
            "per": "row",
            "given": "previous state",
            "first": first,
            "p": build_table(self.names, self.transitions),
        }
        return {"variables": {"state": state, "reading": {"per": "row", "given": "state", **reading}}}

    def build_hmmlearn_model(self, implementation):
        if self.is_gaussian:
            model = GaussianHMM(len(self.names), implementation=implementation)
            model.n_features, model.means_, model.covars_ = 1, self.means[:, None], np.ones((len(self.names), 1))
        else:
            model = CategoricalHMM(len(self.names), implementation=implementation)
            model.emissionprob_ = self.emissions
        model.startprob_, model.transmat_ = self.initial_probabilities, self.transitions
        return model


def solve_spec(spec, source):
    return bp.solve(bp.Scenario.from_dict({**spec, "data": source}))


def smooth_with_bayesppl(spec, source):
    posterior = solve_spec(spec, source)
    return posterior.log_evidence, posterior["state"].array


def smooth_with_hmmlearn(chain, implementation, source):
    column = (pd.read_csv(source) if isinstance(source, Path) else source)["reading"]
    values = column.to_numpy() if chain.is_gaussian else pd.Index(SYMBOLS).get_indexer(column)
    return chain.build_hmmlearn_model(implementation).score_samples(values[:, None])


def time_interleaved(repeats, *functions):
    """Return each function's fastest (seconds, result). Runs are interleaved, and the first round is a warm-up."""
    rounds = [[time_call(function) for function in functions] for _ in range(1 + repeats)]
    return [min(runs[1:], key=lambda run: run[0]) for runs in zip(*rounds, strict=True)]


def compare_with_hmmlearn(chain, source, repeats):
    baselines = [partial(smooth_with_hmmlearn, chain, item, source) for item in ("log", "scaling")]
    (seconds, (log_evidence, smoothed)), *peers = time_interleaved(
        repeats, partial(smooth_with_bayesppl, chain.build_spec(), source), *baselines
    )
    peer_evidence, peer_smoothed = peers[1][1]
    if not np.isclose(log_evidence, peer_evidence, rtol=1e-9):
        raise SystemExit(f"the log evidence differs: {log_evidence} here and {peer_evidence} in hmmlearn")
    times = [seconds, *(item for item, _ in peers)]
    ratio, max_difference = min(times[1:]) / seconds, np.abs(smoothed - peer_smoothed).max()
    return [*(f"{1e3 * item:.1f}" for item in times), f"{ratio:.2f}×", f"{max_difference:.0e}"]


def measure_scaling(name, spec, frame, repeats):
    counts = [len(frame) // 100, len(frame) // 10, len(frame)]
    runs = [
        seconds
        for seconds, _ in time_interleaved(repeats, *(partial(solve_spec, spec, frame[:count]) for count in counts))
    ]
    return [name, *(f"{1e9 * seconds / count:.0f}" for seconds, count in zip(runs, counts, strict=True))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    rng, table_rows = np.random.default_rng(0), []
    with tempfile.TemporaryDirectory() as directory:
        for state_count, is_gaussian in ((2, False), (2, True), (10, False), (10, True)):
            chain, path = RandomHMM(state_count, is_gaussian, rng), Path(directory, "rows.csv")
            frame = chain.sample_rows(options.rows, rng)
            frame.to_csv(path, index=False)
            for label, source in (("CSV", path), ("DataFrame", frame)):
                readings = "Gaussian" if is_gaussian else "symbols"
                table_rows.append(
                    [state_count, readings, label, *compare_with_hmmlearn(chain, source, options.repeats)]
                )
    print(f"Smoothing {options.rows:,} rows, loading included, in ms\n")
    header = [
        "states",
        "readings",
        "from",
        "bayesppl",
        "hmmlearn log",
        "hmmlearn scaling",
        "speed-up",
        "largest difference",
    ]
    print_table(header, table_rows)

    chain = RandomHMM(2, True, rng)
    long_frame = pd.concat([chain.sample_rows(options.rows, rng)] * 10, ignore_index=True)
    walk = {"per": "row", "first": "Normal(mu=0, sigma=10)", "dist": "Normal(mu=previous(state), sigma=0.3)"}
    kalman = {"variables": {"state": walk, "reading": {"per": "row", "dist": "Normal(mu=state, sigma=1)"}}}
    specs = {"hidden Markov": chain.build_spec(), "Gaussian random walk": kalman}
    print("\nTime per row in ns, which is constant if the cost is linear\n")
    header = ["model", *(f"{len(long_frame) // divisor:,} rows" for divisor in (100, 10, 1))]
    print_table(
        header, [measure_scaling(name, spec, long_frame, min(options.repeats, 3)) for name, spec in specs.items()]
    )


if __name__ == "__main__":
    main()
