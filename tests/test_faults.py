"""Kills, a full disk, files that are cut short or changed, and input past the limits."""

import json
import os
import resource
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from resilience import at_work, contents, finished_files, wait_until
from surveys import DES, configure, write_cosmogrid, write_gower_street
from test_cosmogrid import COSMOGRID, GOWER
from toys import BOX, VECTOR, box_fields, edit, write_analysis

import skysieve
from skysieve import InputError
from skysieve.config.reading import read_config
from skysieve.recipes.job import open_source
from skysieve.store import files as storage
from skysieve.store.files import RowWriter, read_json, write_tensors
from skysieve.store.run_folder import RunFolder
from skysieve.survey.forward_model import ForwardModel


@contextmanager
def full_disk(size):
    """The system refuses to let a file grow past `size` bytes."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def run_folder(parent):
    with RunFolder(parent / "run").locked() as folder:
        return folder


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


def test_a_run_survives_a_kill_a_rival_a_full_disk_and_files_cut_short(tmp_path, rng, capsys):
    theta = rng.uniform(-1, 1, (110, 2))
    extra = """
        [scales]
        ladder = [inf]
        [training]
        steps = 6
        [validation]
        two_point = false
        [inference]
        route = "flow"
    """
    config = write_analysis(tmp_path, box_fields(theta, rng, pixels=8), theta, BOX, extra=extra)
    calm, out = skysieve.run(config, tmp_path / "calm").path, tmp_path / "run"
    with at_work(config, out) as process:
        try:
            with pytest.raises(InputError, match="Another skysieve is at work"):
                skysieve.run(config, out)
            wait_until(process, lambda: any(out.glob("stages/*/checkpoints/*.safetensors")))
        finally:
            process.kill()
    kept = finished_files(out)
    cut_short(checkpoint := next(out.glob("stages/*/checkpoints/*.safetensors")))
    with pytest.raises(skysieve.RunError, match=r"no room left for .*run"), full_disk(100000):
        skysieve.run(config, out)
    assert f"{checkpoint} is missing or damaged" in capsys.readouterr().err
    edit(config, "[scales]", "[cluster]\nworkers = 1\n[scales]")
    skysieve.run(config, out)
    assert len(kept) > 5 and kept.items() <= finished_files(out).items()
    assert contents(out, "**/*") == contents(calm, "**/*")

    before, cached = finished_files(out), next(out.glob("stages/*/statistics.npy"))
    cut_short(cached)
    next(out.glob("stages/*/projected.npy")).unlink()
    with pytest.raises(InputError, match=r"statistics\.npy is missing or damaged"):
        skysieve.load(out)
    skysieve.run(config, out)
    assert f"{cached} was cut short" in capsys.readouterr().err
    redone = {path.parent.name[:-17] for path, _ in finished_files(out).items() - before.items()}
    assert redone == {"statistics", "projection"}
    assert contents(out, "stages/*/*") == contents(calm, "stages/*/*")
    assert read_json(out / "results.json") == read_json(calm / "results.json")


def test_a_stage_that_comes_out_differently_outdates_all_that_followed_it(tmp_path):
    def run(weight):
        done, parents = [], []
        with RunFolder(tmp_path).locked() as folder:
            for name in ("first", "second", "third"):
                if folder.needs_work(path := folder.stage(name, parents), parents):
                    assert "stages" not in read_json(tmp_path / "skysieve.json")
                    write_tensors(
                        path / "w.safetensors", {"w": np.full(9, 0 if parents else weight)}
                    )
                    folder.finish(path, 1)
                    done.append(name)
                parents = [path.name]
            folder.commit()
        return done

    assert len(run(1)) == 3 and run(1) == []
    cut_short(next(tmp_path.glob("stages/first-*/w.safetensors")))
    assert run(1) == ["first"]
    shutil.rmtree(next(tmp_path.glob("stages/first-*")))
    assert run(2) == ["first", "second", "third"]


def test_rows_that_never_reached_the_disk_are_made_again(tmp_path, rng, monkeypatch):
    x, path = rng.random((40, 3)), tmp_path / "x.npy"
    writer = RowWriter(path, x.shape, "<f8", 4).__enter__()
    monkeypatch.setattr(storage, "SYNC_S", 0)
    writer.append(x[:10])
    with writer.file:
        writer.file.write(bytes(x[10:20].nbytes))  # as a crash of the machine leaves it
    assert RowWriter(path, x.shape, "<f8", 4).done == 8
    os.truncate(writer.growing, 20)
    with RowWriter(path, x.shape, "<f8", 4) as writer:
        writer.append(x[writer.done :])
    assert (np.load(path) == x).all() and list(tmp_path.iterdir()) == [path]


def test_simulations_that_were_cut_short_resume_where_they_end(tmp_path):
    (config := tmp_path / "a.toml").write_text(
        f'[simulations]\nkind = "function"\nn = 100\n[geometry]\n{VECTOR}\n'
        "[priors]\na.uniform = [0, 1]"
    )
    calls = []
    source = open_source(
        read_config(config), tmp_path, lambda _, rng: calls.append(1) or rng.random(50)
    )
    source.fields(run_folder(tmp_path))
    whole = (path := next(tmp_path.rglob("fields.npy"))).read_bytes()
    cut_short(path)
    calls.clear()
    source.fields(run_folder(tmp_path))
    assert path.read_bytes() == whole and len(calls) == 51
    path.write_bytes(whole[:-8] + bytes(8))
    source.fields(run_folder(tmp_path))
    assert path.read_bytes() == whole


@pytest.mark.parametrize("kind", ["cosmogrid", "gower-street"])
def test_changed_shell_files_redo_their_own_shards_and_the_run(tmp_path, kind, capsys):
    if kind == "cosmogrid":
        write_cosmogrid(tmp_path / "cg", nside=16, runs=1)
        config, changed = configure(tmp_path, COSMOGRID, 16), 7
        path = tmp_path / "cg/raw/grid/cosmo_000007/run_0/baryonified_shells.npz"
    else:
        write_gower_street(tmp_path / "gs", 16)
        config, changed = configure(tmp_path, GOWER, 16), 2
        path = tmp_path / "gs/sim00002/run.00012.lightcone.npy"

    def state():
        source = open_source(read_config(config), tmp_path)
        source.fields(folder := run_folder(tmp_path))
        shards = tmp_path.glob("run/shards-*/shards/*/*")
        return folder.stages, {(int(p.parent.name), p.stat().st_mtime_ns) for p in shards}

    os.utime(path, (0, 0))
    stages, shards = state()
    assert state() == (stages, shards)
    path.touch()
    later, remade = state()
    assert later != stages and [number for number, _ in remade - shards] == [changed]
    assert "from files that have changed" in capsys.readouterr().err


def test_a_surveys_listed_mocks_are_drawn_once(tmp_path, monkeypatch):
    config = configure(
        tmp_path, DES + '[simulations.shells]\nspectrum = "eisenstein_hu"\nn = 2', 16
    )
    project, skies, rows = ForwardModel._project, [], np.arange(2)
    monkeypatch.setattr(ForwardModel, "_project", lambda *x: skies.append(1) or project(*x))

    def opened(changes):
        source = open_source(read_config(config), tmp_path)
        listed = [source.mocks("clean", 2, changes)[0], *source.twins("additive_shear", 2)]
        skies.clear()
        source.keep_mocks(run_folder(tmp_path))
        return np.array([fields.read(rows) for fields in listed]), len(skies), source

    first, count, source = opened({})
    pairs = source.model.twins("additive_shear", n=2, seed=source._seed("twins"))
    assert count == 3 and (first[1:, 1] == [mock.maps for mock in list(pairs)[1]]).all()
    again, count, _ = opened({})
    assert count == 0 and (again == first).all()
    (path := next(tmp_path.glob("run/mocks/*/maps.npy"))).write_bytes(
        path.read_bytes()[:-8] + b"12345678"
    )
    assert (opened({})[0] == first).all()
    moved, count, _ = opened({"b_g1": 2.5})
    assert count == 1 and (moved[0] != first[0]).any() and (moved[1:] == first[1:]).all()
    edit(config, "n = 2", "n = 2\n[simulations.lenses]\nper_arcmin2 = [1, 1, 1, 1]")
    assert opened({"b_g1": 2.5})[1] == 3 and len(list(tmp_path.glob("run/mocks/*/maps.npy"))) == 2


def test_parameters_that_constraints_add_come_in_the_papers_order(tmp_path):
    config = configure(tmp_path, DES + "[priors]\nb_g1.uniform = [1, 2]", 16)
    edit(config, "[priors]", "[simulations.shells]\nn = 2\n[priors]")
    source = open_source(read_config(config), tmp_path)
    assert list(source.inferred) == ["b_g1", "Omega_m", "sigma_8", "w"]
    assert list(source.constraints) == ["polygon", "w_cut"]


CAPPED = """
import json, resource, sys, time
import skysieve.analysis
from skysieve.cli import app

resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for words in json.loads(sys.argv[1]):
    start = time.process_time()
    try:
        app(words, standalone_mode=False)
    except skysieve.InputError as error:
        print(json.dumps([str(error), time.process_time() - start]))
"""


def sparse(path, shape):
    path.write_bytes(header := storage.npy_header(shape, "<f4"))
    os.truncate(path, len(header) + 4 * int(np.prod(shape)))


def test_input_past_the_limits_is_refused_at_once_in_little_memory(tmp_path, rng):
    theta = rng.uniform(-1, 1, (100, 2))

    def arrays(name, shape, geometry):
        config = write_analysis(tmp_path / name, np.ones(1), theta, geometry)
        sparse(config.with_name("fields.npy"), shape)
        return ["run", str(config)]

    def text(name, settings, command="run"):
        (tmp_path / name).write_text(f"[simulations]\n{settings}")
        return [command, name]

    sparse(tmp_path / "mask.npy", (10**5, 10**5))
    patch = 'kind = "patch"\npixel_arcmin = 1.0'
    boxes, survey = 'kind = "lognormal"\n', f'kind = "survey"\n{DES}nside = '
    cases = {
        "10,000,000,000 fields": arrays("n", (10**10, 8), VECTOR),
        "8192": arrays("entries", (100, 10**9), VECTOR),
        "to 512 pixels": arrays("box", (100, 1500, 1500, 1500), BOX + "\ndimensions = 3"),
        "4096² pixels in a map": arrays("patch", (100, 50000, 50000), patch),
        "4096² pixels": arrays("mask", (100, 9, 9), patch + '\nmask = "../mask.npy"'),
        "10,000,000 channels": arrays("channels", (100, 10**7, 8, 8), BOX),
        "nside 2048": arrays("sphere", (100, 12 * 8192**2), 'kind = "sphere"\nordering = "ring"'),
        "less than or equal to 1000000": text("a", boxes + "n = 1000000000000"),
        "not 1000000": text("b", boxes + "pixels = 1000000"),
        "needs 671 GB": [*text("c", boxes + "pixels = 4096", "mock"), "--n", "10000"],
        "16 to 1024": text("d", survey + "65536"),
        "2,500,000 skies": text("e", survey + "16\nskies = 1000", "simulate"),
        "100,000,000 mocks": text("f", survey + "16\nskies = 100\ndraws = 100"),
    }
    if shutil.disk_usage(tmp_path).free > 6e11:
        del cases["needs 671 GB"]
    commands = json.dumps([[*words, "--out", "out.npy"] for words in cases.values()])
    path = {"PYTHONPATH": str(Path(skysieve.__file__).parents[1]), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, commands],
        cwd=tmp_path,
        env=os.environ | path,
        capture_output=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr.decode()
    for expected, line in zip(cases, done.stdout.splitlines(), strict=True):
        message, seconds = json.loads(line)
        assert expected in message and seconds < 5
    assert not (tmp_path / "out.npy").exists()
