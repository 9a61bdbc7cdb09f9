import errno
import json
import re
import subprocess
import sys
import tomllib

import numpy as np
import pytest
import torch
from shortcuts import including
from toys import BOX, edit, small_analysis

import skysieve
from skysieve import examples
from skysieve.config.reading import parse_config
from skysieve.errors import SamplingError, WorkerError


def change(name, function):
    def apply(folder):
        path = folder / name
        if name.endswith(".npy"):
            np.save(path, function(np.load(path)))
        else:
            np.savetxt(path, function(np.loadtxt(path)), header="a b")

    return apply


def setting(old, new):
    return lambda folder: edit(folder / "analysis.toml", old, new)


def adding(text):
    return setting("[training]", f"{text}\n[training]")


def with_nan(x):
    x[17, 2] = np.nan
    return x


def small_boxes(folder):
    np.save(folder / "fields.npy", np.zeros((150, 16, 16)))
    edit(folder / "analysis.toml", 'kind = "vector"', BOX + "\n[scales]\nladder = [4.0, 40.0]")


BAD_INPUT = {
    "There is no file": setting("fields.npy", "missing.npy"),
    "149 fields and": change("fields.npy", lambda x: x[1:]),
    "needs (n, pixels, pixels)": setting('kind = "vector"', BOX),
    "NaN in field 17, channel 0, at index [2]": change("fields.npy", with_nan),
    "no column 'aa'. Did you mean 'a'": setting("a = {", "aa = {"),
    "Too few simulations: 50": change("theta.txt", lambda theta: theta[:50]),
    "Too few simulations for this prior": setting("[-1, 1]", "[-0.5, 0.5]"),
    "b is 0.3 in every simulation": change("theta.txt", lambda theta: theta * [1, 0] + [0, 0.3]),
    "prior of a lies beyond the simulations": setting("[-1, 1]", "[60, 80]"),
    "Scale 40.0 is out of range": small_boxes,
    "without entry_scales": adding("[scales]\nladder = [2.0]"),
    "training: unknown key 'step'. Did you mean 'steps'": setting("steps", "step"),
    "unknown key 'prior'. Did you mean 'priors'": setting("[priors]", "[prior]"),
    "Did you mean 'uniform'": setting("uniform", "unifrom"),
    "unknown kind 'array'. Did you mean 'arrays'": setting('"arrays"', '"array"'),
    "1 is not below -1": setting("[-1, 1]", "[1, -1]"),
    "priors.a: this must be a table": setting("a = { uniform = [-1, 1] }", "a = [-1, 1]"),
    "not valid TOML": setting("steps = 10", "steps 10"),
    "'c' is not an inferred parameter": adding('[coverage]\nparameters = ["c"]'),
    "derived.c: 'aa' is not under [priors]": adding('[derived]\nc = "aa + b"'),
    "derived.c is not a finite number": adding('[derived]\nc = "log(a)"'),
    "constraints.c must be an inequality": adding('[constraints]\nc = "a + b"'),
    "The constraints keep 0.00%": adding('[constraints]\nc = "a + b > 3"'),
    "that the others determine": adding(
        '[derived]\nc = "a * b"\n[validation]\nplane = ["a", "b", "c"]'
    ),
    "follow the stated priors": adding(
        '[constraints]\nc = "a < 0.99"\n[inference]\nroute = "flow"'
    ),
    "contaminations.agn: give `fields` and `reference`": adding(
        '[contaminations]\nagn = { fields = "a.npy" }'
    ),
    "half of the 150 simulations": adding("[coverage]\nsimulations = 100"),
    "GetDist cannot take a label": adding('[labels]\na = "\\beta"'),
    "must list each of the 1 channels": adding("[probes]\ngas = [0, 1]"),
    "sky.npy": adding('[observations]\nsky = { fields = "sky.npy" }'),
}


@pytest.mark.parametrize("message", BAD_INPUT)
def test_bad_input_exits_with_2_before_any_work(command, tmp_path, message):
    config = small_analysis(tmp_path)
    BAD_INPUT[message](tmp_path)
    status, _, errors = command("run", config, "--out", "run")
    assert status == 2
    assert message in errors
    assert len(errors.splitlines()) <= 4
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (SamplingError("The sampler failed."), 1, "The sampler failed."),
        (WorkerError("No worker came."), 1, "No worker came."),
        (FloatingPointError("no finite gradient"), 1, "Training diverged"),
        (MemoryError(), 1, "Memory ran out"),
        (torch.cuda.OutOfMemoryError(), 1, "Memory ran out"),
        (OSError(errno.ENOSPC, "No space left on device"), 1, "No space left"),
        (OSError(errno.EIO, "Input/output error"), 1, "Input/output"),
        (OSError(errno.EACCES, "Permission denied", "run"), 2, "Permission denied: 'run'"),
    ],
)
def test_only_bad_input_exits_with_2(command, monkeypatch, error, status, message):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(skysieve, "run", fail)
    found, _, errors = command("run", "analysis.toml", "--out", "run")
    assert found == status and message in errors and len(errors.splitlines()) == 1


def test_init_writes_a_valid_file_once(command, tmp_path):
    assert command("init")[0] == 0
    text = (tmp_path / "analysis.toml").read_text()
    assert list(parse_config(tomllib.loads(text), tmp_path).priors) == ["Omega_m", "sigma_8"]
    (tmp_path / "analysis.toml").write_text("mine")
    assert command("init")[0] == 2
    assert (tmp_path / "analysis.toml").read_text() == "mine"


def test_a_failed_verdict_is_still_exit_status_0(vector_run, tmp_path):
    np.save(tmp_path / "far.npy", np.full(8, 9.0))
    words = ["-m", "skysieve", "apply", vector_run.path, "far.npy", "--out", "out"]
    done = subprocess.run([sys.executable, *words], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0
    assert "do not describe “far” at any scale" in done.stdout
    assert done.stdout.splitlines()[-1] == "Report: out/report.html"


@including("page", "learning curve")
def test_a_small_demo_and_its_mocks(command, tmp_path, monkeypatch):
    small = 'kind = "lognormal"\nn = 120\npixels = 16\n[training]\nsteps = 10'
    text = examples.template("demo.toml").replace('kind = "lognormal"', small)
    text = text.replace("1.0, 2.0, ", "")
    monkeypatch.setattr(examples, "template", lambda name: text)
    status, printed, _ = command("demo", "--out", "demo")
    assert status == 0
    assert all(
        re.search(rf"  {name} ([=<>]|is unconstrained)", printed) for name in ("Omega_m", "S_8")
    )
    assert "keeps every contamination's shift" in printed
    results = json.loads((tmp_path / "demo/results.json").read_text())
    assert list(results["observations"]) == ["faithful", "baryons"]
    assert results["n_simulations"] == results["n_fields"] == 120

    mock = ["mock", "demo/inputs/analysis.toml", "--out", "mock.npy", "--set"]
    assert "Did you mean 'baryons'" in command(*mock, "baryon=1")[2]
    assert command(*mock, "baryons=2.5")[0] == 0
    np.testing.assert_array_equal(np.load("mock.npy"), np.load("demo/inputs/baryons.npy"))
    assert command(*mock, "baryons=1")[0] == 2
