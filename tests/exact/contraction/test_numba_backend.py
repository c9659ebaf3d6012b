"""Back-end selection in a new process."""

import subprocess
import sys
from pathlib import Path


def test_single_solve_avoids_heavy_imports():
    script = (
        "import sys, bayesppl as bp; from tests.bnlearn import load_network\n"
        "bp.solve(bp.example('office')); bp.solve(load_network('andes')).most_probable()\n"
        "print(sorted({'numba', 'scipy', 'pandas'} & set(sys.modules)))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[3], text=True)
    assert output == "[]\n"
