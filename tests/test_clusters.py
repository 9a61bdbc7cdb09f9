"""A real dask scheduler on loopback, and stand-ins for the commands of SLURM and PBS."""

import os
import shlex
import socket
import ssl
import sys
import types
from pathlib import Path

import psutil
import pytest
from distributed import LocalCluster
from test_workers import simulated

import skysieve
from skysieve import InputError
from skysieve.config.cluster import Cluster
from skysieve.config.reading import parse
from skysieve.errors import WorkerError
from skysieve.parallel import dask_workers, job_queue
from skysieve.parallel.tasks import Pass

(LO,) = (n for n, own in psutil.net_if_addrs().items() if "127.0.0.1" in (a.address for a in own))
JOB = {"workers": 1, "memory_gb": 4.0, "interface": LO, "wait_hours": 0.02}
LOOPBACK = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}


def noise(point, rng):
    return point["a"] + rng.standard_normal(30)


@pytest.fixture
def commands(tmp_path, monkeypatch):
    """Puts shell scripts on the path, by name. They find their folder in $HERE."""
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("HERE", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(Path(skysieve.__file__).parents[1]), os.pathsep)

    def install(**scripts):
        for name, text in scripts.items():
            (folder / name).write_text(f"#!/bin/sh\n{text}\n")
            (folder / name).chmod(0o700)

    return install


def test_a_running_scheduler_gives_the_same_bytes_though_a_worker_leaves(tmp_path, monkeypatch):
    result = dask_workers.DaskPool.result
    with LocalCluster(n_workers=2, threads_per_worker=2, processes=False, **LOOPBACK) as cluster:

        def interrupted(self, future):
            if self.finished == 10:
                cluster.sync(cluster.workers[0].close)
            return result(self, future)

        monkeypatch.setattr(dask_workers.DaskPool, "result", interrupted)
        found = simulated(
            tmp_path / "a", noise, kind="scheduler", address=cluster.scheduler_address
        )
        assert len(cluster.scheduler.workers) == 1
        assert not any("skysieve" in name for name in cluster.scheduler.worker_plugins)
        joined = Cluster(kind="scheduler", address=cluster.scheduler_address, wait_hours=1e-9)
        with pytest.raises(ValueError, match="invalid literal"):
            list(Pass("", int, joined, tmp_path).results(["1", "x"], 2))
        cluster.sync(cluster.workers[1].close)
        with pytest.raises(WorkerError, match="No worker came"):
            next(Pass("", abs, joined, tmp_path).results([1], 1))
    assert found == simulated(tmp_path / "b", noise)


def listening(process):
    found = (c for p in (process, *process.children(True)) for c in p.net_connections("inet"))
    return {c.laddr for c in found if c.status == psutil.CONN_LISTEN}


def test_slurm_jobs_work_behind_tls_on_the_named_interface_alone(tmp_path, commands, monkeypatch):
    commands(
        sbatch='cp "$1" "$HERE/job"; cd "$HERE"; bash job >/dev/null 2>&1 & echo $! | tee pid',
        scancel='kill "$1" && touch "$HERE/cancelled"',
    )
    result, before, seen = dask_workers.DaskPool.result, listening(psutil.Process()), {}

    def watched(self, future):
        if self.finished == 1:
            job = psutil.Process(int((tmp_path / "pid").read_text()))
            seen["ports"] = (listening(psutil.Process()) - before) | listening(job)
            seen["modes"] = [path.stat().st_mode & 0o777 for path in tmp_path.rglob("*.pem")]
            stranger = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            stranger.check_hostname, stranger.verify_mode = False, ssl.CERT_NONE
            port = int(self.client.scheduler.address.rpartition(":")[2])
            with socket.create_connection(("127.0.0.1", port), 10) as plain:
                try:
                    seen["answer"] = stranger.wrap_socket(plain).recv(1)
                except (ssl.SSLError, ConnectionError):
                    seen["answer"] = b""
        return result(self, future)

    monkeypatch.setattr(dask_workers.DaskPool, "result", watched)
    folder = tmp_path / "it's $(touch hacked) `touch hacked` %j"
    simulator = lambda point, rng: point["a"] + rng.standard_normal(30)  # noqa: E731
    assert simulated(folder, simulator, kind="slurm", **JOB) == simulated(tmp_path / "b", noise)
    assert len(seen["ports"]) >= 4 and {port.ip for port in seen["ports"]} == {"127.0.0.1"}
    assert seen["modes"] == [0o600] and seen["answer"] == b""
    assert (tmp_path / "cancelled").exists() and not (tmp_path / "hacked").exists()
    assert {path.name for path in folder.glob("stages/*/*")} == {"fields.npy", "stage.json"}


@pytest.mark.parametrize(
    ("kind", "command", "lines"),
    [
        ("slurm", "sbatch", ["-p long", "--cpus-per-task=8", "--mem=16G", "-t 12:00:00"]),
        ("pbs", "qsub", ["-q long", "-l select=1:ncpus=8:mem=16GB", "-l walltime=12:00:00", "-V"]),
    ],
)
def test_the_job_script_and_a_queue_that_refuses_it(tmp_path, commands, kind, command, lines):
    commands(**{command: 'cp "$1" "$HERE/job"; echo "invalid account" >&2; exit 1'})
    settings = JOB | {"workers": 8, "memory_gb": 16, "queue": "long", "account": "des"}
    settings |= {"host": "127.0.0.1"}
    cluster = Cluster(kind=kind, walltime="12:00:00", options=["-x $(reboot)"], **settings)
    with pytest.raises(InputError, match="The queue refused a job: invalid account"):
        next(Pass("", abs, cluster, tmp_path).results([1], 1))
    script = (tmp_path / "job").read_text().splitlines()
    prefix = "#SBATCH" if kind == "slurm" else "#PBS"
    assert {f"{prefix} {line}" for line in (*lines, "-A des", "-x $(reboot)")} <= {*script}
    words = shlex.split(script[-1])
    assert words[0] == sys.executable and words[3].startswith("tls://127.0.0.1:")
    assert "--nthreads 1" in script[-1] and "--nworkers 8" in script[-1]
    assert not list(tmp_path.rglob("*.pem"))


def test_a_queue_that_is_down_is_not_bad_input(tmp_path, commands):
    commands(sbatch='echo "Unable to contact slurm controller (connect failure)" >&2; exit 1')
    with pytest.raises(WorkerError, match="Unable to contact"):
        next(Pass("", abs, Cluster(kind="slurm", **JOB), tmp_path).results([1], 1))


def test_a_job_that_fails_as_it_starts_is_not_waited_for(tmp_path, commands, monkeypatch):
    commands(qsub='bash "$1"; echo 7.server', qdel="true")
    monkeypatch.setattr(sys, "executable", "/no such/python")
    with pytest.raises(WorkerError, match=r"ends with: .*/no such/python: No such file"):
        next(Pass("", abs, Cluster(kind="pbs", **JOB), tmp_path).results([1], 1))


def test_jobs_that_end_are_replaced_until_that_brings_nothing(tmp_path, commands, monkeypatch):
    commands(qsub='echo >> "$HERE/submitted"; echo 7.server', qdel="true")
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(job_queue, "time", clock)

    def end_a_job(finished):
        (name,) = jobs.submitted
        with monkeypatch.context() as patch:
            patch.setattr(type(jobs.cluster), "observed", {f"{name}-1"})
            jobs.replace_ended(finished)
        clock.now += 2 * job_queue.LOST_S
        jobs.replace_ended(finished)

    settings = Cluster(kind="pbs", jobs=50, **JOB | {"workers": 2})
    with job_queue.open_jobs(settings, 2, tmp_path / "logs") as jobs:
        for finished in (0, 0, 5, 5):
            end_a_job(finished)
        with pytest.raises(WorkerError, match="Raise `walltime`"):
            end_a_job(5)
    assert (tmp_path / "submitted").read_text() == "\n" * 5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kind": "slurm", "workers": 2, "memory_gb": 4}, "network `interface`"),
        ({"kind": "pbs", "interface": "ib0"}, "`memory_gb` of each job"),
        ({"kind": "scheduler"}, "`address`"),
        ({"jobs": 4}, 'kind = "local" has no use for `jobs`'),
        ({"workers": 10**6}, "less than or equal to 1024"),
        (JOB | {"kind": "slurm", "queue": "long\nreboot"}, "queue: this must be one word"),
        (JOB | {"kind": "slurm", "interface": "ib0;reboot"}, "interface: this must be one word"),
        (JOB | {"kind": "slurm", "walltime": "1:00:00\n"}, "a time like"),
        (JOB | {"kind": "pbs", "options": ["-V\nreboot"]}, "one line"),
    ],
)
def test_faulty_settings_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        parse(Cluster, settings, "analysis.toml")


def test_a_missing_queue_or_interface_is_named(tmp_path, commands, monkeypatch):
    commands(sbatch="exit 1")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    for kind, message in (
        ("pbs", "there is no qsub here"),
        ("slurm", "Check `interface`.*nowhere"),
    ):
        cluster = Cluster(kind=kind, workers=1, memory_gb=1, interface="nowhere")
        with pytest.raises(InputError, match=message):
            next(Pass("", abs, cluster, tmp_path).results([1], 1))
