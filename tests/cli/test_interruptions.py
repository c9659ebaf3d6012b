"""Each command runs as a real process, in a group of its own, forked from one that has imported the libraries."""

import ctypes
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pandas as pd
import pytest

from bayesppl.cli import output
from bayesppl.cli.main import main
from tests.optional import requires_h5py

WRITERS = [
    "predict office ../rows.csv --output out.csv",
    "predict office ../rows.csv --output out.parquet",
    pytest.param("sample office --draws 50 --output out.nc", marks=requires_h5py),
    "sample office --draws 50 --output out.csv",
    "check office --tolerance 0.1 --html out.html",
    "check office --tolerance 0.1 --plot out.png",
    "solve office --plot out.svg",
    "explain office --plot out.pdf",
    "sweep office --vary sweater.p.Alex.red=0:1 --steps 2 --plot out.png",
    "convert asia out.bif.gz",
    "convert asia out.yaml",
    "convert asia out.uai",
    "examples office --output out.yaml",
]
PRELOADED = ["pytest", "pymc", "arviz", "matplotlib.figure", "pyarrow.parquet", "hypothesis"]
FILE_SIZE_LIMIT_BYTES = 16
TIMEOUT_SECONDS = 240


def run_command(command, output_directory, audit_hook, errors, stdout):
    os.setsid()
    os.chdir(output_directory)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.dup2(os.open(stdout, os.O_WRONLY), 1)
    os.dup2(errors.fileno(), 2)  # A pipe, which no limit on the size of files touches.
    output._PROGRESS_INTERVAL_SECONDS = 0
    if audit_hook:
        sys.addaudithook(audit_hook)
    sys.argv = ["bayesppl", *command.split()]
    main()


def is_output(event, arguments, expected_event):
    return event == expected_event and "out." in os.path.basename(str(arguments[0]))


def limit_file_size(event, arguments):
    if is_output(event, arguments, "open"):
        sys.dont_write_bytecode = True  # A late import would leave a cut .pyc, which breaks every later one.
        resource.setrlimit(resource.RLIMIT_FSIZE, (FILE_SIZE_LIMIT_BYTES, FILE_SIZE_LIMIT_BYTES))


def send_sigint(event, arguments):
    """Interrupt just before the finished temporary file is renamed."""
    if is_output(event, arguments, "os.rename"):
        os.killpg(0, signal.SIGINT)
        time.sleep(60)


class InterruptingDestructor:
    def __del__(self):
        os.killpg(0, signal.SIGINT)
        time.sleep(60)


class PartiallyConstructed:
    def __del__(self):
        raise AttributeError("_ptr")


class Argument:
    @property
    def _as_parameter_(self):
        send_sigint("os.rename", ["out.yaml"])


def send_sigint_in_destructor(event, arguments):
    if is_output(event, arguments, "os.rename"):
        InterruptingDestructor()
        for _ in range(1000):
            time.sleep(0.01)


def send_sigint_in_constructor(event, arguments):
    if is_output(event, arguments, "os.rename"):
        _ = PartiallyConstructed()
        send_sigint(event, arguments)


def send_sigint_in_ctypes_call(event, arguments):
    if is_output(event, arguments, "os.rename"):
        ctypes.CDLL(None).abs(Argument())


class Command:
    def __init__(self, command, output_directory, audit_hook=None, stdout=os.devnull):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        self._errors, errors = context.Pipe(duplex=False)
        self.process = context.Process(target=run_command, args=(command, output_directory, audit_hook, errors, stdout))
        self.process.start()

    def wait_for(self, text):
        received = b""
        while text.encode() not in received:
            assert self._errors.poll(TIMEOUT_SECONDS), received
            assert (chunk := os.read(self._errors.fileno(), 2**16)), received
            received += chunk

    def wait_for_exit(self):
        """The exit status and standard error, once it is certain that no process of the group is left."""
        self.process.join(TIMEOUT_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
            pytest.fail("a process was still running")
        return self.process.exitcode, os.read(self._errors.fileno(), 2**16).decode()


@pytest.fixture
def output_directory(tmp_path):
    (tmp_path / "rows.csv").write_text("sweater\n" + "red\n" * 100)
    (tmp_path / "output").mkdir()
    return tmp_path / "output"


@pytest.mark.parametrize("command", WRITERS)
def test_full_disk_leaves_no_file(output_directory, command):
    status, errors = Command(command, output_directory, limit_file_size).wait_for_exit()
    assert (status, list(output_directory.iterdir())) == (2, []), errors
    assert "cannot be written" in errors.splitlines()[-1]
    assert "Traceback" not in errors


@pytest.mark.parametrize("command", WRITERS)
def test_ctrl_c_while_writing_leaves_nothing(output_directory, command):
    status, errors = Command(command, output_directory, send_sigint).wait_for_exit()
    assert (status, list(output_directory.iterdir())) == (130, []), errors
    assert "Traceback" not in errors


@pytest.mark.parametrize(
    "audit_hook", [send_sigint_in_destructor, send_sigint_in_constructor, send_sigint_in_ctypes_call]
)
def test_sigint_in_destructor_or_callback_exits_cleanly(output_directory, audit_hook):
    status, errors = Command("convert asia out.yaml", output_directory, audit_hook).wait_for_exit()
    assert (status, list(output_directory.iterdir())) == (130, []), errors
    assert "Traceback" not in errors


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_while_streaming_preserves_existing_output(output_directory, number):
    os.mkfifo(output_directory.parent / "endless.csv")
    (output_directory / "out.csv").write_text("older")
    command = Command("predict office ../endless.csv --output out.csv", output_directory)
    with open(output_directory.parent / "endless.csv", "wb", buffering=0) as rows:
        rows.write(b"sweater,note\n" + (b"red," + b"x" * 1000 + b"\n") * 9000)
        command.wait_for("Predicting")
        assert any(path.stat().st_size > 1000 for path in output_directory.iterdir())
        os.killpg(command.process.pid, number)
        status, errors = command.wait_for_exit()
    assert status == 128 + number, errors
    assert [(path.name, path.read_text()) for path in output_directory.iterdir()] == [("out.csv", "older")]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs the device that is always full")
@pytest.mark.parametrize("command", ["predict office ../rows.csv", "solve office --json"])
def test_full_stdout_is_reported(output_directory, command):
    status, errors = Command(command, output_directory, stdout="/dev/full").wait_for_exit()
    assert (status, errors.splitlines()[-1]) == (2, "standard output: No space left on device")


def interrupt_sampling(command, output_directory):
    running = Command(command, output_directory)
    running.wait_for("Sampling")
    os.killpg(running.process.pid, signal.SIGINT)
    status, errors = running.wait_for_exit()
    assert "Traceback" not in errors
    return status


def test_ctrl_c_while_checking_writes_no_report(output_directory):
    status = interrupt_sampling("check office --tolerance 0.00001 --html out.html", output_directory)
    assert (status, list(output_directory.iterdir())) == (130, [])


def test_sigint_while_sampling_saves_partial_draws(output_directory):
    (output_directory / "out.csv").write_text("older")
    status = interrupt_sampling("sample office --sampler pymc --draws 1000000 --output out.csv", output_directory)
    assert (status, (output_directory / "out.csv").read_text()) == (130, "older")
    assert sorted(path.name for path in output_directory.iterdir()) == ["out.csv", "out.partial.csv"]
    draws = pd.read_csv(output_directory / "out.partial.csv")
    assert draws["person"].isin(["Alex", "Brenda"]).all()
    assert draws["chain"].value_counts().tolist() == [len(draws) / 4] * 4


def test_broken_pipe_still_writes_report(output_directory):
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [sys.executable, "-u", "-m", "bayesppl", "check", "office", "--tolerance", "0.1", "--html", "out.html"]
    process = subprocess.run(command, cwd=output_directory, stdout=write_end, stderr=subprocess.PIPE, text=True)
    os.close(write_end)
    assert process.returncode == 141, process.stderr
    assert "agree" in (output_directory / "out.html").read_text()
