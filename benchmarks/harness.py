"""Shared benchmark infrastructure: command-line options, timing, resource limits and Markdown tables."""

import argparse
import itertools
import math
import multiprocessing
import resource
import time
from pathlib import Path

import numpy as np

from tests.bnlearn import NETWORK_NAMES


def add_options(parser: argparse.ArgumentParser, names=NETWORK_NAMES):
    parser.add_argument("--networks", type=Path, help="directory of NAME.bif.gz files (default: those inside pgmpy)")
    parser.add_argument("--only", nargs="+", default=list(names), choices=NETWORK_NAMES, metavar="NAME")
    parser.add_argument("--seed", type=int, help="default: random")


def time_call(function, *arguments):
    """Return the elapsed seconds and the result of `function(*arguments)`."""
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def compute_geometric_mean(values):
    values = list(values)
    return math.exp(np.log(values).mean()) if values else math.nan


def print_table(header, rows):
    """Print a Markdown table, with floats rounded to three significant digits."""
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(_format_cell, row)) + " |", flush=True)
    print(flush=True)


def _format_cell(value):
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


class ResourceLimitError(Exception):
    """A run exceeded its time or memory limit. The message is short enough for a table cell."""


def run_with_limits(function, *arguments, seconds=60, gigabytes=8, start="spawn"):
    """Call a top-level function in a new process, with a timeout and an address-space limit."""
    context = multiprocessing.get_context(start)
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_run_in_child, args=(sender, gigabytes, function, arguments))
    process.start()
    sender.close()
    try:
        if not receiver.poll(seconds):
            raise ResourceLimitError(f"over {seconds:g} s")
        result = receiver.recv()
    except EOFError:
        raise ResourceLimitError("crashed") from None
    finally:
        process.kill()
        process.join()
    if isinstance(result, ResourceLimitError):
        raise result
    return result


def _run_in_child(sender, gigabytes, function, arguments):
    resource.setrlimit(resource.RLIMIT_AS, (int(gigabytes * 1e9),) * 2)
    try:
        sender.send(function(*arguments))
    except Exception as error:
        is_out_of_memory = isinstance(error, MemoryError) or "bad_alloc" in str(error)
        if not is_out_of_memory:
            raise
        sender.send(ResourceLimitError(f"over {gigabytes:g} GB"))


def get_peak_megabytes():
    """Return this process's peak resident memory. `ru_maxrss` would include memory inherited from the parent."""
    (line,) = [line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM")]
    return int(line.split()[1]) / 1000
