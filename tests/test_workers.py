"""Passes on this machine: what is sent to workers, and what comes back."""

import os
import signal
import sys
import threading
import types
from contextlib import closing, suppress
from functools import partial

import h5py
import healpy as hp
import numpy as np
import pytest
import torch
from astropy.io import fits

from skysieve import InputError
from skysieve.config.cluster import Cluster
from skysieve.config.reading import parse_config
from skysieve.errors import WorkerError
from skysieve.geometry import Box, Cuts, Patch, Sphere
from skysieve.geometry.pixels import Pixels
from skysieve.io.arrays import open_array
from skysieve.io.fields import Fields
from skysieve.io.skies import Layout
from skysieve.parallel import payload, processes, tasks
from skysieve.parallel.payload import Payload
from skysieve.recipes.job import open_source
from skysieve.store.run_folder import RunFolder
from skysieve.summaries.measuring import cache_statistics
from skysieve.summaries.statistics_stage import builtin_statistics


class Pretended:
    """Workers that get the same payload as real ones, and need no process."""

    def __init__(self, payload, count):
        self.payload, self.count, self.tasks = payload, count, []

    def close(self):
        self.closed = True

    def submit(self, task):
        self.tasks.append(task)
        return task

    def result(self, task):
        return self.payload(task)


@pytest.fixture
def pools(monkeypatch):
    made = []
    monkeypatch.setattr(tasks, "ProcessPool", lambda *x: made.append(Pretended(*x)) or made[-1])
    return made


def simulated(folder, simulator, n=40, **cluster):
    settings = {
        "simulations": {"kind": "function", "n": n},
        "geometry": {"kind": "vector"},
        "priors": {"a": {"uniform": [0.0, 1.0]}},
        "cluster": cluster,
    }
    open_source(parse_config(settings, folder), folder, simulator).fields(RunFolder(folder))
    (path,) = folder.glob("stages/*/fields.npy")
    return path.parent.name, path.read_bytes()


def test_a_killed_worker_loses_only_its_task(tmp_path, capsys):
    run, log = os.getpid(), tmp_path / "log"

    def simulator(point, rng):
        if os.getpid() != run:
            with log.open("a") as file:
                print(point["a"], file=file)
            if point["a"] > 0.8:
                with suppress(FileExistsError), (tmp_path / "killed").open("x"):
                    os.kill(os.getpid(), signal.SIGKILL)
        return point["a"] + rng.standard_normal(30)

    assert simulated(tmp_path / "2", simulator, workers=2) == simulated(tmp_path / "1", simulator)
    assert "A worker died, with status -9" in capsys.readouterr().err
    calls = np.sort(np.unique(np.loadtxt(log), return_counts=True)[1])
    assert calls[:-1].tolist() == [1] * 38 + [2]  # the last is the proof that each worker gives


def test_a_task_that_kills_every_worker_stops_the_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "PROGRAM", "import os; os._exit(9)")
    monkeypatch.setattr(processes, "ATTEMPTS", 2)
    with (
        pytest.raises(WorkerError, match="2 workers died on one task"),
        closing(processes.ProcessPool(Payload(abs), 1)) as pool,
    ):
        pool.result(pool.submit(1))


def test_a_worker_that_dies_halfway_through_its_answer_is_replaced(tmp_path, monkeypatch):
    """A pool with one pipe for all its workers would wait for the rest for ever."""
    program = """
import os, pathlib, struct
from multiprocessing.connection import Connection
pipe, first = Connection({1}), pathlib.Path("first")
pipe.recv_bytes(), pipe.recv_bytes()
if first.exists():
    pipe.send(("answer", None))
else:
    first.touch()
    os.write({1}, struct.pack("!i", 1000) + bytes(500))
"""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(processes, "PROGRAM", program)
    with closing(processes.ProcessPool(Payload(abs), 1)) as pool:
        assert pool.submit(1).result(30) == "answer"


def test_few_tasks_are_in_flight_and_their_results_keep_their_order(tmp_path, pools):
    results = tasks.Pass("", abs, Cluster(workers=2), tmp_path).results(range(10**12), 10**12)
    assert [next(results) for _ in range(50)] == list(range(50))
    assert len(pools[0].tasks) <= 50 + 2 * tasks.IN_FLIGHT
    results.close()
    assert pools[0].closed


@pytest.mark.parametrize(
    ("seconds", "count", "proof", "workers"),
    [
        (0.01, 500, None, []),
        (1, 500, None, [8]),
        (60, 4, None, [2]),  # a second task tells the pace
        (120, 4, None, [3]),
        (1, 500, np.ones, []),
    ],
)
def test_processes_start_unasked_only_for_a_long_pass_of_our_own_code(
    tmp_path, pools, monkeypatch, seconds, count, proof, workers
):
    clock = types.SimpleNamespace(monotonic=partial(next, iter(seconds * np.arange(10**4))))
    monkeypatch.setattr(tasks, "time", clock)
    monkeypatch.setattr(tasks.joblib, "cpu_count", lambda: 8)
    results = tasks.Pass("", abs, Cluster(), tmp_path, proof).results(range(count), count)
    assert list(results) == list(range(count)) and [pool.count for pool in pools] == workers


def test_a_task_has_one_thread_and_the_run_gets_its_own_back():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    found = payload.on_one_thread(lambda _: torch.get_num_threads())(0), torch.get_num_threads()
    torch.set_num_threads(before)
    assert found == (1, 3)


def store(path, x):
    if path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file["x"] = x
    elif path.suffix == ".fits":
        fits.writeto(path, x)
    else:
        {"x.npy": np.save, "x.npz": np.savez, "packed.npz": np.savez_compressed}[path.name](path, x)
    return open_array(path)


@pytest.mark.parametrize(
    ("kind", "name", "by_name"),
    [
        ("box", "x.npy", True),
        ("box", "packed.npz", False),
        ("box", "x.fits", False),
        ("patch", "x.npz", True),
        ("sphere", "x.h5", True),
    ],
)
def test_workers_read_the_fields_and_give_the_same_statistics(
    tmp_path, rng, pools, monkeypatch, kind, name, by_name
):
    monkeypatch.setattr(Fields, "batch_size", 8)
    if kind == "sphere":
        geometry = Sphere(Pixels(8, np.sort(hp.query_disc(8, [0, 0, 1], 1.5, nest=True))))
        array = store(tmp_path / name, x := rng.random((20, 768)))
        fields = Layout(1, "ring", "ring", [], "", [0, 0]).fields(array, name, geometry.pixels)
    else:
        geometry = Box(16, 1.0) if kind == "box" else Patch(rng.random((16, 16)) > 0.05, 1.0)
        array = store(tmp_path / name, x := rng.random((20, 16, 16)))
        fields = Fields(array, 20, (1, 16, 16), name, geometry.mask)
    statistics, fields.noise = builtin_statistics(Cuts(geometry, 1, {})), 0.1
    statistics.fit(fields, np.arange(20), rng)
    for workers in (1, 2):
        cache_statistics(tmp_path / f"{workers}.npy", statistics, fields, Cluster(workers=workers))
    assert (tmp_path / "1.npy").read_bytes() == (tmp_path / "2.npy").read_bytes()
    assert x[3].tobytes()[:64] not in pools[0].payload.content
    assert [task.ndim == 1 for task in pools[0].tasks] == [by_name] * 3


def test_part_of_a_mapped_array_travels_by_name_until_its_file_changes(tmp_path, rng):
    np.save(tmp_path / "x.npy", x := rng.random((500, 100)))
    part = np.asarray(np.load(tmp_path / "x.npy", mmap_mode="r"))[400:3:-2, 7:].T
    first, second = (Payload(lambda i: part[i]) for _ in range(2))
    assert len(first.content) < 2000 and (first(5) == x[400:3:-2, 12]).all()
    np.save(tmp_path / "x.npy", x[1:])
    with pytest.raises(InputError, match="changed while it was being read"):
        second(5)


def test_a_worker_that_would_give_other_results_is_refused(tmp_path, pools, monkeypatch):
    module, lock = types.ModuleType("mine"), threading.Lock()
    monkeypatch.setitem(sys.modules, "mine", module)

    def simulator(point, rng):
        return module.amplitude * rng.standard_normal(30)

    def imported_afresh(self, task):
        module.amplitude = 1.0
        return task

    module.amplitude = 1.1
    monkeypatch.setattr(Pretended, "submit", imported_afresh)
    with pytest.raises(InputError, match="other values in a worker"):
        simulated(tmp_path / "a", simulator, workers=2)
    with pytest.raises(InputError, match="cannot be sent to workers"):
        simulated(tmp_path / "b", lambda *x: simulator(*x) + lock.locked(), workers=2)
    sent = Payload(abs)
    sent.versions = sent.versions | {"numpy": "1.0"}
    with pytest.raises(InputError, match=r"A worker has numpy .*, and the run has 1\.0"):
        sent(1)


def test_a_slow_first_task_alone_starts_no_workers():
    """It may be filling a cache, which each worker would have to fill again."""
    assert tasks.worth_starting(40.0, 0.0, 1, 399, 8) == 0
    assert tasks.worth_starting(40.0, 0.5, 51, 349, 8) == 0
    assert tasks.worth_starting(40.0, 40.0, 2, 398, 8) == 8
