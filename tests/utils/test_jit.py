"""The on-disk kernel cache, tested in new processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

KERNEL_SCRIPT = """
import logging
from bayesppl.utils.jit import compile_kernel

def double(x):
    return 2 * x

def quadruple(x):
    return double(double(x))

logging.basicConfig(level=logging.INFO)
print(compile_kernel(quadruple, [double])(3))
"""


def run_python(*arguments, **environment):
    variables = {key: value for key, value in os.environ.items() if key != "NUMBA_CACHE_DIR"}
    variables |= {"PYTHONPATH": str(Path(__file__).parents[2]), **environment}
    return subprocess.run([sys.executable, *arguments], env=variables, capture_output=True, text=True, check=True)


def test_kernel_cache_with_unwritable_source_directory(tmp_path):
    (tmp_path / "kernel.py").write_text(KERNEL_SCRIPT)
    (tmp_path / "__pycache__").write_text("")  # Unlike a read-only directory, this also blocks root.
    home = {"HOME": str(tmp_path / "home"), "XDG_CACHE_HOME": str(tmp_path / "home")}
    first, second = (run_python(tmp_path / "kernel.py", **home) for _ in range(2))
    assert first.stdout == second.stdout == "12\n"
    assert "compiling" in first.stderr and not second.stderr
    unwritable_home = dict.fromkeys(home, str(tmp_path / "__pycache__"))
    assert run_python(tmp_path / "kernel.py", **unwritable_home).stdout == "12\n"


def test_kernel_recompiles_after_helper_module_changes(tmp_path):
    (tmp_path / "kernel.py").write_text(
        KERNEL_SCRIPT.replace("def double(x):\n    return 2 * x", "from helper import double")
    )
    results = []
    for factor in (2, 2, 10):
        (tmp_path / "helper.py").write_text(f"def double(x):\n    return {factor} * x")
        results.append(run_python(tmp_path / "kernel.py"))
    assert [result.stdout for result in results] == ["12\n", "12\n", "300\n"]
    assert ["compiling" in result.stderr for result in results] == [True, False, True]


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize("kept_bytes", [0, 40])
def test_truncated_cache_file_is_rebuilt(tmp_path, pattern, kept_bytes):
    (tmp_path / "kernel.py").write_text(KERNEL_SCRIPT)
    run_python(tmp_path / "kernel.py")
    (cache_file,) = (tmp_path / "__pycache__").glob(pattern)
    cache_file.write_bytes(cache_file.read_bytes()[:kept_bytes])
    recompiled, cached = (run_python(tmp_path / "kernel.py") for _ in range(2))
    assert recompiled.stdout == cached.stdout == "12\n"
    assert "compiling" in recompiled.stderr and not cached.stderr


def test_failed_cache_write_is_ignored(tmp_path):
    size_limit = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (16, 16))\n"
    (tmp_path / "kernel.py").write_text(size_limit + KERNEL_SCRIPT)
    assert run_python("-B", tmp_path / "kernel.py").stdout == "12\n"
