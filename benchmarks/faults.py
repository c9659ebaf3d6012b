"""Plant sampler faults, and show that none gets "agree" while each correct twin does.

    python -m benchmarks.faults                  # `compare` on 4 x 85,000 draws
    python -m benchmarks.faults --sequential     # `check`, which stops at the first verdict

The exit status is 1 if any verdict is wrong.
"""

import argparse
import sys
from functools import partial

from benchmarks.harness import print_table
from tests.comparison.faults import FAULTS, run_sampler


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--sequential", action="store_true")
    options = parser.parse_args()
    run = partial(run_sampler, seed=options.seed, is_sequential=options.sequential)
    twin_verdicts, rows = {}, []
    for fault in FAULTS:
        if fault.model.sample not in twin_verdicts:
            twin_verdicts[fault.model.sample] = run(fault.model, fault.model.sample)[0]
        rows.append([fault.name, fault.model.kind, *run(fault.model, fault.sample), twin_verdicts[fault.model.sample]])
    print_table(["fault", "model", "verdict", "cause", "correct twin"], rows)
    missed_count = sum(row[2] == "agree" for row in rows)
    agreed_count = list(twin_verdicts.values()).count("agree")
    print(f"{missed_count} of {len(rows)} faults agree; {agreed_count} of {len(twin_verdicts)} correct twins agree.")
    return int(missed_count > 0 or agreed_count < len(twin_verdicts))


if __name__ == "__main__":
    sys.exit(main())
