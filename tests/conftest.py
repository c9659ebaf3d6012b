from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, settings

from bayesppl.cli.main import run_command

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@dataclass
class CommandResult:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Run a command in this process: `cli("solve", "office").out`."""

    def invoke_cli(*arguments):
        capsys.readouterr()
        status = run_command([str(argument) for argument in arguments])
        return CommandResult(status, *capsys.readouterr())

    return invoke_cli
