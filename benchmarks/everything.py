"""Time and peak memory of every public function and command, on random networks of three sizes, with baselines."""

import argparse
import io
import logging
import subprocess
import sys
import tempfile
import time
from functools import cached_property
from pathlib import Path

import numpy as np

import bayesppl as bp
from bayesppl.spec.parser.cpt_arrays import TableEntry
from benchmarks.harness import ResourceLimitError, get_peak_megabytes, print_table, run_with_limits, time_call
from tests.bnlearn import sample_forward, sample_leaf_evidence, sample_with_missing_values

STATES = ("a", "b", "c")
ROW_COUNT, DRAW_COUNT, SWEEP_POINT_COUNT = 10_000, 1000, 21
WARMUP_SIZE = 60


class BenchmarkCase:
    """A random network, with up to two parents among each variable's six predecessors, and inputs derived from it."""

    def __init__(self, size, seed, directory):
        self.size, self.rng, self.directory = size, np.random.default_rng([seed, size]), Path(directory)
        entries = []
        for k in range(size):
            parents = [f"v{p}" for p in self.rng.permutation(np.arange(max(0, k - 6), k))[:2]]
            entries.append(TableEntry(f"v{k}", STATES, parents, self.rng.dirichlet([1] * 3, [3] * len(parents))))
        self.entries, self.network = entries, bp.Scenario.from_tables(entries)
        self.evidence, self.other_evidence = sample_leaf_evidence(self.network, self.rng, 2)
        self.query_name = entries[size // 2].parents[0]

    def build_scenario(self):
        """Build a new scenario, so that no plan is cached from an earlier call."""
        return bp.Scenario.from_tables(self.entries).observe(self.evidence)

    def build_query_scenario(self):
        return self.build_scenario().asking(self.query_name)

    def get_input_path(self, extension):
        path = self.directory / f"{self.size}{extension}"
        if not path.exists():
            bp.save(self.build_scenario() if extension == ".yaml" else self.network, path)
        return str(path)

    def get_output_path(self, extension):
        return str(self.directory / f"out{extension}")

    def sample_rows(self):
        return sample_with_missing_values(self.network, list(self.evidence), ROW_COUNT, 0.3, self.rng)

    def write_rows(self):
        self.sample_rows().to_csv(self.get_output_path(".rows.csv"), index=False)
        return self.get_output_path(".rows.csv")

    def sample_cases(self):
        return sample_with_missing_values(self.network, list(self.network.variables), ROW_COUNT, 0, self.rng)

    def build_untrained_scenario(self):
        variables = {e.name: {"states": STATES, "given": e.parents, "dirichlet": 1} for e in self.entries}
        return bp.Scenario.from_dict({"variables": variables})

    def sample_prior(self):
        return {
            name: codes.reshape(4, -1) for name, codes in sample_forward(self.network, 4 * DRAW_COUNT, self.rng).items()
        }

    @cached_property
    def pyagrum_network(self):
        return bp.to_pyagrum(self.network)

    def build_pyagrum_engine(self):
        return import_pyagrum().LazyPropagation(self.pyagrum_network)

    def sample_posterior(self):
        return bp.sample(self.build_scenario(), DRAW_COUNT, seed=1)

    def build_report(self):
        return bp.compare(self.network, self.sample_prior(), index_base=0)


def import_pyagrum():
    import pyagrum

    return pyagrum


def bind_call(function, *arguments, **options):
    """Bind the arguments now, so that their construction is not timed."""
    return lambda: function(*arguments, **options)


def query_pyagrum(case, engine=None, evidence=None):
    engine = engine or case.build_pyagrum_engine()
    engine.setEvidence(evidence or case.evidence)
    return [engine.posterior(name).toarray() for name in case.network.variables]


def prepare_first_pyagrum_query(case):
    return case.pyagrum_network and bind_call(query_pyagrum, case)


def prepare_repeated_pyagrum_query(case):
    engine = case.build_pyagrum_engine()
    query_pyagrum(case, engine)
    return bind_call(query_pyagrum, case, engine, case.other_evidence)


def prepare_pyagrum_method(name, *arguments):
    def run_query(case):
        engine = case.build_pyagrum_engine()
        engine.setEvidence(case.evidence)
        if arguments:
            engine.addJointTarget(*arguments)
        return getattr(engine, name)(*arguments)

    return lambda case: case.pyagrum_network and bind_call(run_query, case)


def prepare_repeated_query(case):
    updater = bp.Updater(case.network)
    updater.update(case.evidence)
    return lambda: dict(updater.update(case.other_evidence).items())


def prepare_pipeline(function, postprocess):
    return lambda case: bind_call(lambda scenario: postprocess(function(scenario), case), case.build_scenario())


def prepare_arviz_summary(case):
    from bayesppl.mcmc.libraries import import_arviz

    return bind_call(import_arviz().summary, case.sample_posterior())


def prepare_arviz_ess(case):
    from bayesppl.mcmc.libraries import import_arviz

    draws = case.sample_prior()
    return lambda: [import_arviz().ess(1.0 * (codes == state)) for codes in draws.values() for state in range(3)]


def prepare_manual_pymc_model(case):
    from bayesppl.mcmc.libraries import pm, pt

    def build_model():
        with pm.Model() as model:
            for name, _, parents, table, _ in case.entries:
                p = pt.as_tensor(table)[tuple(model[parent] for parent in parents)]
                pm.Categorical(name, p, observed=STATES.index(case.evidence[name]) if name in case.evidence else None)

    return build_model


def prepare_pymc_step(case):
    from bayesppl.mcmc.libraries import pm, suppress_library_warnings

    def run_sampler(model):
        with model, suppress_library_warnings():
            pm.sample(
                DRAW_COUNT, tune=0, chains=1, step=bp.BlockGibbs(), progressbar=False, compute_convergence_checks=False
            )

    # pm.sample builds model.logp() for any step method, in time quadratic in the variable count.
    return bind_call(
        run_sampler, bp.to_pymc(BenchmarkCase(max(10, case.size // 10), 0, case.directory).build_scenario())
    )


def prepare_yaml_load(case):
    import yaml

    return bind_call(yaml.load, Path(case.get_input_path(".yaml")).read_text(), yaml.CBaseLoader)


def render_figure(figure):
    figure.savefig(io.BytesIO(), format="png")


def prepare_empty_figure(case):
    from matplotlib.figure import Figure

    return lambda: render_figure(Figure().add_subplot().figure)


def build_format_entries(extension):
    name = extension[1:].upper()
    return {
        f"load {name}": (
            lambda case: bind_call(bp.load, case.get_input_path(extension)),
            ("pyAgrum", lambda case: bind_call(import_pyagrum().loadBN, case.get_input_path(extension))),
        ),
        f"save {name}": (
            lambda case: bind_call(bp.save, case.network, case.get_output_path(extension)),
            (
                "pyAgrum",
                lambda case: bind_call(import_pyagrum().saveBN, case.pyagrum_network, case.get_output_path(extension)),
            ),
        ),
    }


ONE_QUERY = ("one pyAgrum query", prepare_first_pyagrum_query)
MANUAL_MODEL = ("building the model by hand", prepare_manual_pymc_model)
EMPTY_FIGURE = ("an empty figure", prepare_empty_figure)
LOAD_BIF = ("load BIF", lambda case: bind_call(bp.load, case.get_input_path(".bif")))

# By row name: the setup function of the bayesppl call, and the name and setup function of a baseline.
FUNCTIONS = {
    **build_format_entries(".bif"),
    **build_format_entries(".bifxml"),
    **build_format_entries(".net"),
    **build_format_entries(".xdsl"),
    **build_format_entries(".uai"),
    "load a spec": (
        lambda case: bind_call(bp.load, case.get_input_path(".yaml")),
        ("PyYAML's C loader alone", prepare_yaml_load),
    ),
    "save a spec": (lambda case: bind_call(bp.save, case.network, case.get_output_path(".yaml")), LOAD_BIF),
    "from_dict": (lambda case: bind_call(bp.Scenario.from_dict, case.network.to_dict()), LOAD_BIF),
    "set": (lambda case: bind_call(case.build_scenario().set, "v0.p.a", 0.5), LOAD_BIF),
    f"with_cases, {ROW_COUNT:,} rows": (
        lambda case: bind_call(case.build_untrained_scenario().with_cases, case.sample_cases()),
        LOAD_BIF,
    ),
    "to_pyagrum, from_pyagrum": (lambda case: lambda: bp.from_pyagrum(bp.to_pyagrum(case.network)), LOAD_BIF),
    "to_pgmpy, from_pgmpy": (lambda case: lambda: bp.from_pgmpy(bp.to_pgmpy(case.network)), LOAD_BIF),
    "solve": (
        prepare_pipeline(bp.solve, lambda posterior, _: dict(posterior.items())),
        ("pyAgrum", prepare_first_pyagrum_query),
    ),
    "Updater.update": (prepare_repeated_query, ("pyAgrum", prepare_repeated_pyagrum_query)),
    "joint": (
        prepare_pipeline(bp.solve, lambda posterior, _: posterior.joint("v0", "v5")),
        ("pyAgrum", prepare_pyagrum_method("jointPosterior", {"v0", "v5"})),
    ),
    "most_probable": (
        prepare_pipeline(bp.solve, lambda posterior, _: posterior.most_probable()),
        ("pyAgrum", prepare_pyagrum_method("mpe")),
    ),
    "sensitivity": (
        prepare_pipeline(bp.solve, lambda posterior, case: posterior.sensitivity(case.query_name, "a")),
        ONE_QUERY,
    ),
    f"predict, {ROW_COUNT:,} rows": (
        lambda case: bind_call(bp.Updater(case.network).predict, case.sample_rows(), "v0"),
        ONE_QUERY,
    ),
    "explain": (lambda case: bind_call(bp.explain, case.build_query_scenario()), ONE_QUERY),
    f"sweep, {SWEEP_POINT_COUNT} values": (
        lambda case: bind_call(bp.sweep, case.build_query_scenario(), "v0.p.a", np.linspace(0, 1, SWEEP_POINT_COUNT)),
        ONE_QUERY,
    ),
    "to_pymc": (lambda case: bind_call(bp.to_pymc, case.build_scenario()), MANUAL_MODEL),
    f"sample, 4 × {DRAW_COUNT:,}": (lambda case: bind_call(bp.sample, case.build_scenario(), DRAW_COUNT), MANUAL_MODEL),
    f"pm.sample, {DRAW_COUNT:,} draws, a tenth of the variables": (prepare_pymc_step, MANUAL_MODEL),
    "check": (lambda case: bind_call(bp.check, case.build_scenario()), MANUAL_MODEL),
    "summarize": (
        lambda case: bind_call(bp.summarize, case.build_scenario(), case.sample_posterior()),
        ("az.summary", prepare_arviz_summary),
    ),
    "save_draws": (
        lambda case: bind_call(bp.save_draws, case.sample_posterior(), case.get_output_path(".nc")),
        MANUAL_MODEL,
    ),
    "compare": (
        lambda case: bind_call(bp.compare, case.network, case.sample_prior(), index_base=0),
        ("az.ess on each state", prepare_arviz_ess),
    ),
    "plot": (prepare_pipeline(bp.solve, lambda posterior, _: render_figure(posterior.plot("network"))), EMPTY_FIGURE),
    "save_report": (
        lambda case: bind_call(bp.save_report, case.build_report(), case.get_output_path(".html")),
        EMPTY_FIGURE,
    ),
}

# By command: a function that builds its arguments, and the library whose import time is the baseline.
COMMANDS = {
    "solve": (lambda case: [case.get_input_path(".yaml")], "numpy"),
    "explain": (lambda case: [case.get_input_path(".yaml"), "--ask", case.query_name], "numpy"),
    "sweep": (lambda case: [case.get_input_path(".yaml"), "--ask", case.query_name, "--vary", "v0.p.a=0:1"], "numpy"),
    "convert": (lambda case: [case.get_input_path(".bif"), case.get_output_path(".net")], "numpy"),
    "predict": (lambda case: [case.get_input_path(".bif"), case.write_rows(), "--ask", "v0"], "pandas"),
    "sample": (lambda case: [case.get_input_path(".yaml")], "pymc"),
    "check": (lambda case: [case.get_input_path(".yaml")], "pymc"),
}
STARTUP_BASELINES = {"--help": "numpy", "examples": "numpy", "solve office": "numpy", "check office": "pymc"}
PEAK_MEMORY_LAUNCHER = (
    "import atexit, sys; from bayesppl.cli.main import main;"
    "atexit.register(lambda: print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0], file=sys.stderr));"
    "main()"
)


def measure_best_time(prepare, case):
    """Return the minimum of up to three runs, stopping after 0.3 s including setup."""
    start, times = time.perf_counter(), []
    while len(times) < 3 and (not times or time.perf_counter() - start < 0.3):
        times.append(time_call(prepare(case))[0])
    return min(times)


def time_function(name, is_baseline, sizes, seed, directory):
    logging.getLogger("bayesppl").setLevel(logging.ERROR)
    prepare_bayesppl, (_, baseline) = FUNCTIONS[name]
    prepare = baseline if is_baseline else prepare_bayesppl
    prepare(BenchmarkCase(WARMUP_SIZE, seed, directory))()
    return [measure_best_time(prepare, BenchmarkCase(size, seed, directory)) for size in sizes], get_peak_megabytes()


def measure_function_row(name, sizes, seed, directory):
    times, peak = run_with_limits(time_function, name, False, sizes, seed, directory, seconds=300, gigabytes=16)
    try:
        baseline_times, _ = run_with_limits(
            time_function, name, True, sizes[:-1], seed, directory, seconds=30, gigabytes=16
        )
    except ResourceLimitError as error:
        baseline_times = [str(error)] * (len(sizes) - 1)
    milliseconds = [value if isinstance(value, str) else 1e3 * value for value in (*times, *baseline_times)]
    return [name, *milliseconds[:3], times[2] / times[1], peak, FUNCTIONS[name][1][0], *milliseconds[3:]]


def run_python(*arguments):
    seconds, process = time_call(
        bind_call(subprocess.run, [sys.executable, "-c", *arguments], capture_output=True, text=True)
    )
    if process.returncode:
        raise SystemExit(f"{arguments[1:]} exited with {process.returncode}\n{process.stdout[:2000]}{process.stderr}")
    return seconds, process.stderr


def measure_startup_rows(repeats):
    for command, library in STARTUP_BASELINES.items():
        pairs = [
            (run_python(PEAK_MEMORY_LAUNCHER, *command.split()), run_python(f"import {library}"))
            for _ in range(repeats)
        ]
        bayesppl_seconds, baseline = np.median([(one[0], other[0]) for one, other in pairs], axis=0).tolist()
        yield [
            f"`bayesppl {command}`",
            1e3 * bayesppl_seconds,
            f"`import {library}`",
            1e3 * baseline,
            bayesppl_seconds / baseline,
        ]


def measure_command_row(name, inputs):
    arguments, library = COMMANDS[name]
    runs = [run_python(PEAK_MEMORY_LAUNCHER, name, *arguments(case)) for case in inputs]
    peak = int(runs[-1][1].split()[-1]) / 1000
    return [name, *[seconds for seconds, _ in runs], peak, f"`import {library}`", run_python(f"import {library}")[0]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", type=int, default=200, help="variables in the large network")
    parser.add_argument("--seed", type=int, default=np.random.default_rng().integers(2**31))
    parser.add_argument("--only", nargs="+", default=[""], help="the rows whose name starts with one of these")
    options = parser.parse_args()
    sizes, only = [10, options.large, 10 * options.large], tuple(options.only)
    titles = [f"{size:,}" for size in sizes]
    if "start-up".startswith(only):
        print("## Start-up, median of 7\n")
        print_table(["command", "ms", "baseline", "ms", "ratio"], list(measure_startup_rows(7)))
    with tempfile.TemporaryDirectory() as directory:
        print("## Functions, in ms, by the number of variables\n")
        rows = (
            measure_function_row(name, sizes, options.seed, directory) for name in FUNCTIONS if name.startswith(only)
        )
        print_table(["call", *titles, "growth for 10×", "peak MB", "baseline", *titles[:-1]], rows)
        print("## Commands, in s, by the number of variables\n")
        inputs = [BenchmarkCase(size, options.seed, directory) for size in sizes]
        rows = (measure_command_row(name, inputs) for name in COMMANDS if name.startswith(only))
        print_table(["command", *titles, "peak MB", "baseline", "s"], rows)


if __name__ == "__main__":
    main()
