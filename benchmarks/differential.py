"""Compare `solve` with an independent oracle on random numeric specs.

    python -m benchmarks.differential --count 2000

The exit status is 1 if an answer is outside its stated error, or if 2% or more of the specs are refused.
"""

import argparse
import sys
import time
from collections import Counter

from benchmarks.harness import print_table
from tests.exact.hybrid.random_specs import check_spec

MAX_REFUSED_FRACTION = 0.02


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=2000, help="the number of specs")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first spec; the others follow it")
    arguments = parser.parse_args()
    outcomes = Counter()
    for seed in range(arguments.seed, arguments.seed + arguments.count):
        outcome, description = check_spec(seed)
        outcomes[outcome] += 1
        if outcome != "right":
            print(f"seed {seed} is {outcome}: {description}", flush=True)
        if outcomes.total() % 100 == 0:
            print(dict(outcomes), file=sys.stderr, flush=True)
    row = [arguments.count, outcomes["right"], outcomes["refused"], outcomes["wrong"], time.process_time()]
    print_table(["Specs", "Within the stated error", "Refused", "Wrong", "CPU seconds"], [row])
    return int(outcomes["wrong"] > 0 or outcomes["refused"] >= MAX_REFUSED_FRACTION * arguments.count)


if __name__ == "__main__":
    sys.exit(main())
