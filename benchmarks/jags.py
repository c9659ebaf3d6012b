"""Run JAGS on a discrete scenario, with its chains divided among several processes."""

import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from bayesppl.spec.ir.variables import NoisyOrCPD
from benchmarks.harness import ResourceLimitError

BURN_IN_SWEEPS = 100


def build_bugs_model(scenario):
    """Return the BUGS source and its data. Variable k is `x[k + 1]`, with 1-based states."""
    node_names = {name: f"x[{k + 1}]" for k, name in enumerate(scenario.variables)}
    lines, data = [], {}
    for k, (name, variable) in enumerate(scenario.variables.items()):
        cpd, parents = variable.cpd, [node_names[parent] for parent in variable.parents]
        if isinstance(cpd, NoisyOrCPD):
            data[f"t{k}"] = np.array(cpd.strengths, float)
            lines.append(f"q{k} <- {1 - float(cpd.leak)} * prod(1 - t{k} * (2 - c({', '.join(parents)})))")
            lines.append(f"{node_names[name]} ~ dcat(c(1 - q{k}, q{k}))")
        else:
            data[f"t{k}"] = cpd.values
            lines.append(f"{node_names[name]} ~ dcat(t{k}[{''.join(f'{parent}, ' for parent in parents)}])")
    data["x"] = np.array([scenario.evidence[n].value + 1 if n in scenario.evidence else np.nan for n in node_names])
    return "model {\n" + "\n".join(lines) + "\n}\n", data


def format_r_dump(arrays):
    """Format arrays as R's `dump` does, in column-major order."""
    lines = []
    for name, array in arrays.items():
        entries = ", ".join(map(repr, array.ravel(order="F").tolist())).replace("nan", "NA")
        lines.append(f"`{name}` <- structure(c({entries}), .Dim = c({', '.join(map(str, array.shape))}))\n")
    return "".join(lines)


def build_script(process, chains, draw_count):
    lines = ["model in model.bug", "data in data.R", f"compile, nchains({len(chains)})"]
    lines += [f"parameters in start{chain}.R, chain({index + 1})" for index, chain in enumerate(chains)]
    lines += ["initialize", f"update {BURN_IN_SWEEPS}", "monitor x", f"system date +%s.%N > start_time{process}"]
    lines += [
        f"update {draw_count}",
        f"system date +%s.%N > end_time{process}",
        f"coda x, stem(p{process})",
        "exit",
        "",
    ]
    return "\n".join(lines)


def run_jags(scenario, initial_states, draw_count, core_count, seed, timeout_seconds):
    """Return the setup seconds, the sampling seconds (excluding output), and draws by name with axes (chain, draw).

    `initial_states[name][chain]` must be a feasible state, because JAGS cannot find one if tables contain zeros.
    """
    names, chain_count = list(scenario.variables), len(next(iter(initial_states.values())))
    groups = np.array_split(np.arange(chain_count), min(core_count, chain_count))
    with tempfile.TemporaryDirectory() as temporary:
        directory, (model, data) = Path(temporary), build_bugs_model(scenario)
        (directory / "model.bug").write_text(model)
        (directory / "data.R").write_text(format_r_dump(data))
        for chain in range(chain_count):
            initial_state = np.array(
                [float(initial_states[name][chain]) + 1 if name in initial_states else np.nan for name in names]
            )
            generator = f'.RNG.name <- "base::Mersenne-Twister"\n.RNG.seed <- {seed % 10**6 + chain}\n'
            (directory / f"start{chain}.R").write_text(format_r_dump({"x": initial_state}) + generator)
        for process, group in enumerate(groups):
            (directory / f"run{process}.cmd").write_text(build_script(process, group, draw_count))
        launch_time = time.time()
        _run_processes(directory, len(groups), timeout_seconds)
        start_times, end_times = (
            np.array([float((directory / f"{stamp}{process}").read_text()) for process in range(len(groups))])
            for stamp in ("start_time", "end_time")
        )
        files = [
            directory / f"p{k}chain{index + 1}.txt" for k, group in enumerate(groups) for index in range(len(group))
        ]
        values = np.array(
            [pd.read_csv(file, sep=r"\s+", header=None, usecols=[1], dtype=np.int16) - 1 for file in files]
        )
    values = values.reshape(chain_count, len(names), draw_count)
    draws_by_name = {name: values[:, k] for k, name in enumerate(names) if name in initial_states}
    return start_times.max() - launch_time, (end_times - start_times).max(), draws_by_name


def _run_processes(directory, process_count, timeout_seconds):
    redirection = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    processes = [subprocess.Popen(["jags", f"run{k}.cmd"], cwd=directory, **redirection) for k in range(process_count)]
    deadline = time.monotonic() + timeout_seconds
    try:
        if any(process.wait(max(0, deadline - time.monotonic())) for process in processes):
            raise ResourceLimitError("fails")
    except subprocess.TimeoutExpired:
        raise ResourceLimitError(f"over {timeout_seconds:g} s") from None
    finally:
        for process in processes:
            process.kill()
            process.wait()
