"""Kill runs and workers, and compare what comes out with what an undisturbed run gives.

python benchmarks/resilience.py
"""

import hashlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from common import finish

import skysieve

MAPS = """
[simulations]
kind = "lognormal"
n = {n}
pixels = {pixels}
[training]
steps = {steps}
[observations]
sky = {{ fields = "sky.npy" }}
"""
SURVEY = """
[simulations]
kind = "survey"
survey = "des-y3"
nside = 32
skies = 2
[simulations.shells]
spectrum = "eisenstein_hu"
n = 16
"""
KILLS = 3


def start(*words):
    paths = [str(Path(skysieve.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    command = [sys.executable, "-m", "skysieve", *map(str, words)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    return subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)


def wait_until(process, happened):
    while not happened():
        if process.poll() is not None:
            raise RuntimeError(f"The run ended too early, with status {process.returncode}.")
        time.sleep(0.005)


def succeed(process):
    if process.wait():
        raise RuntimeError(f"The run failed with status {process.returncode}.")


def at_work(config, out):
    """A run that has passed its imports and taken its folder."""

    def saved():
        return (manifest := out / "skysieve.json").exists() and manifest.stat().st_mtime_ns

    before, process = saved(), start("run", config, "--out", out)
    wait_until(process, lambda: saved() != before)
    return process


def cpu_seconds(process):
    """Moments are counted in these, since a busy machine stretches the clock's."""
    return sum(psutil.Process(process.pid).cpu_times()[:2])


def finished_files(out):
    """With their times."""
    stages = [notes.parent for notes in out.glob("stages/*/notes.json")]
    paths = [path for stage in stages for path in stage.iterdir() if path.is_file()]
    return {path: path.stat().st_mtime_ns for path in (*paths, *out.glob("stages/*/fields.npy"))}


def contents(folder, pattern):
    paths = (path for path in folder.glob(pattern) if path.is_file())
    return {p.relative_to(folder): hashlib.sha256(p.read_bytes()).digest() for p in paths}


def samples(out):
    posterior = skysieve.load(out).posterior(out.parent / "sky.npy", scale=np.inf)
    return posterior.sample(1000, seed=0)


def killed_runs(folder, rng):
    (config := folder / "maps.toml").write_text(MAPS.format(n=400, pixels=32, steps=100))
    succeed(start("mock", config, "--out", folder / "sky.npy"))
    calm, out = folder / "calm", folder / "killed"
    process = at_work(config, calm)
    begun = work = cpu_seconds(process)
    while process.poll() is None:  # it stays readable until it is polled
        work = cpu_seconds(process)
        time.sleep(0.05)
    succeed(process)
    moments, kept, done = np.sort(rng.uniform(0, 0.9 * (work - begun), KILLS)), {}, []
    for span in np.diff(moments, prepend=0):
        process = at_work(config, out)
        end = cpu_seconds(process) + span
        wait_until(process, lambda process=process, end=end: cpu_seconds(process) > end)
        process.kill()
        process.wait()
        kept = finished_files(out) | kept
        done.append(len({path.parent for path in kept}))
    succeed(start("run", config, "--out", out))
    return {
        "run_cpu_s": round(work - begun, 1),
        "killed_after_cpu_s": moments.round(1),
        "stages": len(list(out.glob("stages/*"))),
        "stages_finished_at_each_kill": done,
        "finished_stages_untouched": kept.items() <= finished_files(out).items(),
        "samples_identical": np.array_equal(samples(calm), samples(out)),
        "files_identical": contents(calm, "**/*") == contents(out, "**/*"),
    }


def killed_worker(folder, rng):
    (config := folder / "survey.toml").write_text(SURVEY)
    found, moment = {}, rng.integers(4, 20)
    for name, workers in (("one", 1), ("two", 2), ("two_killed", 2)):
        out = folder / name
        process = start("simulate", config, "--out", out, "--workers", workers)
        if name == "two_killed":
            wait_until(process, lambda out=out: len(list(out.glob("shards/*/*.h5"))) >= moment)
            children = psutil.Process(process.pid).children()
            max(children, key=lambda child: child.memory_info().rss).send_signal(signal.SIGKILL)
        succeed(process)
        found[name] = contents(out, "shards/*/*")
    return {
        "shards": len(found["one"]),
        "worker_killed_after_shards": moment,
        "two_workers_identical": found["two"] == found["one"],
        "one_killed_identical": found["two_killed"] == found["one"],
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        rng = np.random.default_rng()  # other moments each time
        finish(**killed_runs(Path(scratch), rng), **killed_worker(Path(scratch), rng))
