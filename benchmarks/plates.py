"""CPU time of sums over a plate, by element count, and of aggregated rows, by total count."""

import time

import numpy as np

import bayesppl as bp

OCCUPANCY = {
    "psi": {"dist": "Beta(alpha=1, beta=1)"},
    "z": {"per": "row", "dist": "Bernoulli(p=psi)"},
    "y": {"per": "row", "dist": "Binomial(n=4, p=0.3 * z)"},
}
GROUP_MEANS = {
    "mu": {"dist": "Normal()"},
    "tau": {"dist": "HalfNormal()"},
    "z": {"per": "row", "dist": "Normal(mu=mu, sigma=tau)"},
    "y": {"per": "row", "dist": "Normal(mu=z, sigma=0.5)"},
}


def measure_solve(spec: dict[str, object]) -> float:
    """Return the CPU seconds of the faster of two runs that parse and solve `spec`."""
    durations = []
    for _ in range(2):
        start = time.process_time()
        bp.solve(bp.Scenario.from_dict(spec))
        durations.append(time.process_time() - start)
    return min(durations)


def main() -> None:
    """Print one line for each case."""
    rng = np.random.default_rng(0)
    for size in (100, 1_000):
        detections = rng.binomial(4, 0.3 * (rng.random(size) < 0.6))
        for name, variables, values in (
            ("counts", OCCUPANCY, detections),
            ("Normals", GROUP_MEANS, rng.normal(size=size)),
        ):
            rows = [{"y": value} for value in values.tolist()]
            spec = {"variables": variables | {"total": {"is": "sum(z)"}}, "data": rows, "ask": "total"}
            print(f"sum of {size:,} {name}: {measure_solve(spec):.3f} s")
    for count in (10**2, 10**4, 10**6):
        rows = [{"y": y, "count": weight * count} for y, weight in enumerate((55, 25, 15, 4, 1))]
        spec = {"variables": OCCUPANCY, "data": rows, "row_counts": "count", "ask": "psi"}
        print(f"5 distinct rows for {100 * count:,} rows: {measure_solve(spec):.3f} s")


if __name__ == "__main__":
    main()
