"""Benchmark `predict` on files: the command against the Python API, peak memory by file size, and the table reader."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv as arrow_csv
import pyarrow.parquet as pq

import bayesppl as bp
from bayesppl.cli.main import run_command
from bayesppl.tabular.reader import read_rows
from benchmarks import harness
from benchmarks.harness import print_table, run_with_limits, time_call
from tests import bnlearn

FORMATS = ("csv", "parquet")
EVIDENCE_COLUMNS = 10
MISSING_FRACTION = 0.2
WRITE_CHUNK_ROWS = 500_000
WORKBOOK_ROWS = 20_000


def sample_rows(scenario, start, count, rng):
    """Return an id column and samples of the last variables, with values missing at random."""
    draws = bnlearn.sample_forward(scenario, count, rng)
    columns = {"id": pa.array(np.arange(start, start + count))}
    for name in list(scenario.variables)[-EVIDENCE_COLUMNS:]:
        codes = pa.array(draws[name], mask=rng.random(count) < MISSING_FRACTION)
        columns[name] = pa.array(scenario.variables[name].states).take(codes)
    return pa.table(columns)


def write_inputs(scenario, stem, rows, rng):
    schema = sample_rows(scenario, 0, 1, rng).schema
    unquoted = arrow_csv.WriteOptions(quoting_style="none")
    with (
        arrow_csv.CSVWriter(f"{stem}.csv", schema, write_options=unquoted) as text,
        pq.ParquetWriter(f"{stem}.parquet", schema) as columnar,
    ):
        for start in range(0, rows, WRITE_CHUNK_ROWS):
            table = sample_rows(scenario, start, min(WRITE_CHUNK_ROWS, rows - start), rng)
            text.write_table(table)
            columnar.write_table(table)


def read_with_arrow(path):
    if path.suffix == ".parquet":
        return pq.read_table(path)
    return arrow_csv.read_csv(path, convert_options=arrow_csv.ConvertOptions(true_values=[], false_values=[]))


def predict_with_command(network, ask, source, target):
    if run_command(["predict", str(network), str(source), "--ask", ask, "--output", str(target)]):
        sys.exit("the command failed")
    return harness.get_peak_megabytes()


def predict_with_python(network, ask, source, target):
    output = bp.Updater(bp.load(network)).predict(read_with_arrow(source).to_pandas(), ask=[ask])
    write = pq.write_table if target.suffix == ".parquet" else arrow_csv.write_csv
    write(pa.Table.from_pandas(output, preserve_index=False), target)
    return harness.get_peak_megabytes()


def measure_in_new_process(function, *arguments):
    """Return the seconds, including start-up, and the peak megabytes of `function` in a new process."""
    start = time.perf_counter()
    megabytes = run_with_limits(function, *arguments, seconds=600, gigabytes=64)
    return time.perf_counter() - start, megabytes


def compare_interfaces(network, ask, source, file_extension):
    targets = [source.with_name(f"{function}.{file_extension}") for function in ("command", "python")]
    command = measure_in_new_process(predict_with_command, network, ask, source, targets[0])
    python = measure_in_new_process(predict_with_python, network, ask, source, targets[1])
    for ours, theirs in zip(*(read_with_arrow(target).columns for target in targets), strict=True):
        np.testing.assert_allclose(ours.cast(theirs.type).to_numpy(), theirs.to_numpy(), rtol=1e-12)
    return [command[0], python[0], command[0] / python[0], command[1], python[1]]


def compare_readers(scenario, directory, rows):
    states = {name: scenario.variables[name].states for name in list(scenario.variables)[-EVIDENCE_COLUMNS:]}
    pd.read_parquet(directory / f"{rows}.parquet")[:WORKBOOK_ROWS].to_excel(directory / "rows.xlsx", index=False)
    peers = {
        f"{rows}.csv": lambda path: pd.read_csv(path, dtype=dict.fromkeys(states, str)),
        f"{rows}.parquet": pd.read_parquet,
        "rows.xlsx": lambda path: pd.read_excel(path, engine="calamine", dtype=str),
    }

    def read_with_bayesppl(path):
        table = read_rows(path, states)
        return [table.decode_states(name, states[name]) for name in states]

    def read_with_pandas(path):
        frame = peers[path.name](path)
        return [pd.Categorical(frame[name], states[name]).codes for name in states]

    for name in peers:
        (our_seconds, our_codes), (their_seconds, their_codes) = (
            time_call(reader, directory / name) for reader in (read_with_bayesppl, read_with_pandas)
        )
        np.testing.assert_array_equal(our_codes, their_codes)
        yield [Path(name).suffix, f"{len(our_codes[0]):,}", our_seconds, their_seconds, their_seconds / our_seconds]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    harness.add_options(parser, ["alarm"])
    parser.add_argument("--rows", type=int, default=10_000_000, help="the larger file; the other has a tenth")
    options = parser.parse_args()
    rng, sizes = np.random.default_rng(options.seed), (options.rows // 10, options.rows)
    for name in options.only:
        network = bnlearn.get_network_path(name, options.networks)
        scenario = bp.load(network)
        ask = next(iter(scenario.variables))
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory)
            for rows in sizes:
                write_inputs(scenario, directory / str(rows), rows, rng)
            predict_with_python(network, ask, directory / f"{sizes[0]}.parquet", directory / "warm.parquet")
            print(f"{name}: an id and {EVIDENCE_COLUMNS} columns of evidence. Python reads and writes with Arrow.\n")
            print_table(
                ["Rows", "From", "To", "Command, s", "Python, s", "Command / Python", "Command, MB", "Python, MB"],
                [
                    [
                        f"{rows:,}",
                        source,
                        target,
                        *compare_interfaces(network, ask, directory / f"{rows}.{source}", target),
                    ]
                    for rows in sizes
                    for source in FORMATS
                    for target in FORMATS
                ],
            )
            header = ["Reading states from", "Rows", "bayesppl, s", "pandas, s", "pandas / bayesppl"]
            print_table(header, list(compare_readers(scenario, directory, sizes[0])))


if __name__ == "__main__":
    main()
