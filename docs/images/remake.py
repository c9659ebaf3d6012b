"""Remake the pictures in this directory: python docs/images/remake.py"""

from pathlib import Path

import numpy as np

import bayesppl as bp
from bayesppl.render.plots.canvas import encode_png

office, asia = bp.example("office"), bp.example("asia")
coin = bp.Scenario.from_dict(
    {
        "variables": {
            "bias": {"dist": "Beta(alpha=1, beta=1)"},
            "flip": {"states": ["heads", "tails"], "p": {"heads": "bias"}},
        },
        "observe": {"flip": {"repeated": {"heads": 7, "tails": 3}}},
        "ask": ["bias"],
    }
)
# The tutorial's sampler, without its Jacobian, draws from this distribution in place of Beta(8, 4).
wrong = {"bias": np.random.default_rng(1).beta(7, 3, (4, 2000))}

figures = {
    "readme": bp.explain(office).plot("tree"),
    "sweep": bp.sweep(office, "sweater.p.Alex.red", np.linspace(0, 1, 41)).plot(),
    "network": asia.plot("network"),
    "running": bp.check(asia, seed=1).plot("running"),
    "coin": bp.explain(coin).plot("bars"),
    "wrong": bp.compare(coin, wrong).plot("densities"),
}
for name, figure in figures.items():
    Path(__file__).with_name(f"{name}.png").write_bytes(encode_png(figure))
