import json
import os
import signal
import socket
import time
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count, islice

import dask
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster, SchedulerPlugin

import bayesppl as bp
from bayesppl.api import predict
from bayesppl.utils import executors
from bayesppl.utils.executors import connect_to_scheduler, run_in_order

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}


def test_results_are_ordered_with_bounded_lookahead():
    arguments = ((number, 2) for number in count())
    with ThreadPoolExecutor(3) as executor:
        assert list(islice(run_in_order(executor, pow, arguments, max_pending=4), 6)) == [0, 1, 4, 9, 16, 25]
    assert next(arguments) == (9, 2)


def test_failure_cancels_pending_calls():
    class FailingFirst:
        def submit(self, function):
            futures.append(Future())
            if len(futures) == 1:
                futures[0].set_exception(bp.BayespplError("bad row"))
            return futures[-1]

    futures = []
    with pytest.raises(bp.BayespplError, match="bad row"):
        list(run_in_order(FailingFirst(), print, [()] * 3))
    assert [future.cancelled() for future in futures] == [False, True, True]


@pytest.fixture(scope="module")
def cluster():
    # Some seconds after a worker dies, a LocalCluster retires it for good if it is away then, as after a later kill.
    with (
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        LocalCluster(n_workers=2, threads_per_worker=1, processes=True, memory_limit=0, **LOOPBACK) as cluster,
    ):
        yield cluster


def wait_for_both_workers(cluster):
    """A restarted worker tells the scheduler its address before it tells its nanny, who knows its process."""
    for _ in range(1200):
        addresses = {nanny.worker_address for nanny in cluster.workers.values()}
        if len(addresses) == 2 and addresses == set(cluster.scheduler.workers):
            return
        time.sleep(0.05)
    pytest.fail("a killed worker did not come back")


class WorkerKiller(SchedulerPlugin):
    """Kills the worker that is assigned the `nth` task, and records which workers are assigned that task."""

    name = "killer"

    def __init__(self, cluster, nth):
        self.cluster, self.nth = cluster, nth
        self.assignments = []

    def transition(self, key, start, finish, *args, **kwargs):
        if finish == "processing":
            worker = self.cluster.scheduler.tasks[key].processing_on.address
            self.assignments.append((key, worker))
            if len(self.assignments) == self.nth:
                (pid,) = (nanny.pid for nanny in self.cluster.workers.values() if nanny.worker_address == worker)
                os.kill(pid, signal.SIGKILL)

    def get_lost_task_workers(self):
        lost = self.assignments[self.nth - 1][0]
        return {worker for key, worker in self.assignments if key == lost}


@pytest.fixture
def killer(cluster):
    wait_for_both_workers(cluster)
    cluster.scheduler.add_plugin(killer := WorkerKiller(cluster, nth=2))
    yield killer
    cluster.scheduler.remove_plugin(killer.name)


@pytest.fixture
def rows(tmp_path, monkeypatch):
    monkeypatch.setattr(predict, "MAX_TASK_ROWS", 50)
    cells = np.random.default_rng(1).choice(["yes", "no", ""], (400, 4))
    pd.DataFrame(cells, columns=["smoke", "lung", "either", "dysp"]).to_csv(tmp_path / "rows.csv", index_label="id")
    return tmp_path / "rows.csv"


@pytest.mark.parametrize(
    "command",
    [
        "predict asia rows.csv --output out.csv",
        "sweep coin_beta --vary bias.dist.alpha=1:9 --steps 8",
        "sample asia --seed 1 --draws 300 --output out.csv",
        "sample sensor_fault --seed 1 --draws 50 --chains 2 --output out.csv",
        "check sprinkler --seed 1 --max-cells 4 --tolerance 0.02 --max-seconds 600",
    ],
    ids=["predict", "sweep", "sample-discrete", "sample-continuous", "check"],
)
def test_worker_loss_preserves_result(cli, cluster, killer, rows, monkeypatch, command):
    def run_and_parse(*options):
        result = cli(*command.split(), "--json", *options)
        assert result.status == 0, result.err
        printed = json.loads(result.out, object_hook=lambda d: {k: v for k, v in d.items() if k != "seconds"})
        return printed, "--output" in command and (rows.parent / "out.csv").read_text()

    monkeypatch.chdir(rows.parent)
    assert run_and_parse("--scheduler", cluster.scheduler_address) == run_and_parse()
    assert len(killer.get_lost_task_workers()) == 2


def test_dask_frame_matches_local_result(cluster, killer, rows):
    import dask.dataframe as dd

    updater, frame = bp.Updater(bp.example("asia")), pd.read_csv(rows)
    with Client(cluster, set_as_default=False) as client:
        answers = client.compute(updater.predict(dd.from_pandas(frame, npartitions=4))).result()
    pd.testing.assert_frame_equal(answers, updater.predict(frame), check_exact=True)
    assert len(killer.get_lost_task_workers()) == 2


def test_worker_version_mismatch_raises(cluster, monkeypatch):
    wait_for_both_workers(cluster)
    monkeypatch.setattr(executors, "__version__", "99")
    with pytest.raises(bp.BayespplError, match="lacks bayesppl 99"), connect_to_scheduler(cluster.scheduler_address):
        pass


def test_lost_scheduler_raises(caplog):
    empty = LocalCluster(n_workers=0, **LOOPBACK)
    with (
        pytest.raises(bp.BayespplError, match="lost the connection"),
        connect_to_scheduler(empty.scheduler_address) as executor,
    ):
        future = executor.submit(abs, 1)
        empty.close()
        future.result(60)
    assert "has no workers yet" in caplog.text


@pytest.mark.parametrize(
    "command",
    ["sample office", "check office", "predict office rows.csv", "sweep office --vary sweater.p.Alex.red=0:1"],
)
def test_unreachable_scheduler_error(cli, monkeypatch, command):
    monkeypatch.setattr(executors, "CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        result = cli(*command.split(), "--scheduler", address)
    assert (result.status, result.out) == (2, "")
    assert result.err.startswith(f"--scheduler: no Dask scheduler answers at {address}")
