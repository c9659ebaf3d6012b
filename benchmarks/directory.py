"""Time `solve`, and optionally `check`, on every spec in some directories, each in a new process.

A spec whose comment has a line `# Expected: {JSON}` is compared with its `logZ`, means and standard deviations.
"""

import argparse
import json
import re
import time
from importlib import import_module
from pathlib import Path

import bayesppl as bp
from benchmarks.harness import ResourceLimitError, get_peak_megabytes, print_table, run_with_limits


def compute_reference_error(path: Path, posterior) -> float | str:
    """Return the largest difference from the spec's reference values, or "" if it has none."""
    if not (match := re.search(r"^# Expected: (\{.*\})$", path.read_text(), re.MULTILINE)):
        return ""
    expected = json.loads(match[1])
    errors = [posterior.log_evidence - expected.pop("logZ")]
    errors += [getattr(posterior[name], key) - value for name, row in expected.items() for key, value in row.items()]
    return float(max(map(abs, errors)))


def measure_solve(path: Path) -> list:
    """Return the CPU and wall-clock seconds of `solve` and its printed summary, and the quality of the result."""
    import_module("bayesppl.exact.hybrid.solver")  # The time excludes the imports.
    cpu_start, start = time.process_time(), time.perf_counter()
    try:
        posterior = bp.solve(bp.load(path))
        str(posterior)
    except bp.BayespplError as error:
        return [time.process_time() - cpu_start, time.perf_counter() - start, "", "", "", f"refused: {error}"]
    seconds = [time.process_time() - cpu_start, time.perf_counter() - start]
    return [*seconds, get_peak_megabytes(), posterior.error, compute_reference_error(path, posterior), posterior.method]


def measure_check(path: Path, max_seconds: float) -> list:
    """Return the wall-clock seconds of `check`, imports included, and its verdict."""
    start = time.perf_counter()
    try:
        verdict = bp.check(bp.load(path), seed=0, max_seconds=max_seconds).verdict
    except bp.BayespplError as error:
        verdict = f"refused: {error}"
    return [time.perf_counter() - start, verdict]


def measure_spec(path: Path, arguments: argparse.Namespace) -> list:
    runs = [(measure_solve, (path,), 6)]
    if arguments.check is not None:
        runs.append((measure_check, (path, arguments.check), 2))
    row = [path.stem]
    for function, function_arguments, column_count in runs:
        try:
            row += run_with_limits(function, *function_arguments, seconds=arguments.timeout)
        except ResourceLimitError as error:
            row += [str(error), *[""] * (column_count - 1)]
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, help="spec files, or directories of *.yaml files")
    parser.add_argument("--check", type=float, metavar="SECONDS", help="also run check with this max_seconds")
    parser.add_argument("--timeout", type=float, default=90, help="seconds after which a process is killed")
    arguments = parser.parse_args()
    paths = [spec for path in arguments.paths for spec in (sorted(path.glob("*.yaml")) if path.is_dir() else [path])]
    header = ["Spec", "CPU s", "Wall s", "Peak MB", "Stated error", "Error from reference", "Method"]
    header += ["check, s", "Verdict"] * (arguments.check is not None)
    print_table(header, (measure_spec(path, arguments) for path in paths))


if __name__ == "__main__":
    main()
