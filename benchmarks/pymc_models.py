"""Solves hand-written PyMC models, and tests each answer against an independent one.

python -m benchmarks.pymc_models [--sampler block] [NAME ...]     # the gallery, against MCMC on the original model
python -m benchmarks.pymc_models --posteriordb DIRECTORY [NAME ...]

DIRECTORY holds each data set as NAME.json.gz, and reference.json with the mean, mcse and sd of each parameter.
"""

import argparse
import gzip
import json
import re
import time
from pathlib import Path

import pymc as pm

import bayesppl as bp
from benchmarks.posteriordb_models import POSTERIORS
from tests.pymc_import.gallery_models import MODELS, build_model

# A mean matches within this many standard errors of the reference, plus this fraction of its sd.
MAX_STANDARD_ERRORS, MAX_RELATIVE_ERROR = 4, 0.01


def check_gallery_model(name, sampler, tolerance):
    model = build_model(name)
    if sampler == "block":
        return bp.check(model, seed=1, tolerance=tolerance).verdict
    draws = pm.sample(5000, chains=4, cores=1, target_accept=0.95, random_seed=1, quiet=True, model=model)
    return bp.compare(model, draws, tolerance).verdict


def check_posteriordb_model(name, directory):
    with gzip.open(directory / f"{name.partition('-')[0]}.json.gz") as file, pm.Model() as model:
        POSTERIORS[name](json.load(file))
    posterior, errors, unresolved = bp.solve(model), [], []
    for key, reference in json.loads((directory / "reference.json").read_text())[name].items():
        mean = posterior[re.sub(r"\[(\d+)\]", lambda match: f"[{int(match[1]) - 1}]", key)].mean
        if mean is None:
            unresolved.append(key)
            continue
        allowance = MAX_STANDARD_ERRORS * reference["mcse"] + MAX_RELATIVE_ERROR * reference["sd"]
        errors.append((abs(mean - reference["mean"]) / allowance, abs(mean - reference["mean"]) / reference["sd"], key))
    verdict = "agree" if all(error[0] <= 1 for error in errors) else "disagree"
    remark = f"; no mean for {', '.join(unresolved)}" if unresolved else ""
    return f"{verdict}; the worst mean, of {max(errors)[2]}, differs by {max(errors)[1]:.3f} sd{remark}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--posteriordb", type=Path, metavar="DIRECTORY")
    parser.add_argument("--sampler", choices=["pm.sample", "block"], default="pm.sample")
    parser.add_argument("--tolerance", type=float, default=0.05)
    options = parser.parse_args()
    for name in options.names or (POSTERIORS if options.posteriordb else MODELS):
        start_time = time.process_time()
        try:
            if options.posteriordb:
                result = check_posteriordb_model(name, options.posteriordb)
            else:
                result = check_gallery_model(name, options.sampler, options.tolerance)
        except bp.NoExactAnswerError as error:
            result = f"refused: {error}"
        print(f"{name:44} {time.process_time() - start_time:6.1f} s  {result}", flush=True)


if __name__ == "__main__":
    main()
