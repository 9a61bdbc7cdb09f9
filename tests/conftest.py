import sys

import numpy as np
import pytest
from shortcuts import STUBS, including, patched
from toys import BOX, SHARED, VECTOR, box_fields, vector_fields, write_analysis

import skysieve
from skysieve.cli import main


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A worker takes whole files, and all the tests of the shared runs, so each is trained once."""
    for item in items:
        shares = {"box_run", "vector_run"} & {*item.fixturenames}
        item.add_marker(pytest.mark.xdist_group("runs" if shares else item.path.stem))


@pytest.fixture(scope="session", autouse=True)
def _shortcuts():
    with patched(STUBS, STUBS):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def call(*words):
        monkeypatch.setattr(sys, "argv", ["skysieve", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return call


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("the folder of real data, ../shared/data, is absent")
    return SHARED


@pytest.fixture(scope="session")
@including("learning curve", "every fold")
def vector_run(tmp_path_factory):
    """A well-trained run whose exact posterior is known."""
    folder = tmp_path_factory.mktemp("vector")
    rng = np.random.default_rng(1)
    theta = rng.uniform(-1, 1, (4000, 2))
    np.savetxt(folder / "k.txt", np.arange(1.0, 9.0))
    extra = "[scales]\nladder = [2.0, 4.0, 6.0, inf]\n[training]\nsteps = 400"
    geometry = VECTOR + '\nentry_scales = "k.txt"'
    config = write_analysis(folder, vector_fields(theta, rng), theta, geometry, extra=extra)
    return skysieve.run(config, out=folder / "run")


HOSTILE = '<img src=x onerror="document.title=1"> $\\bad$ [red]/../sky'


@pytest.fixture(scope="session")
@including("page", "images", "every fold")
def box_run(tmp_path_factory):
    """Two probes, two fields for each simulation, and four observations."""
    folder = tmp_path_factory.mktemp("box")
    rng = np.random.default_rng(2)
    theta = rng.uniform(-1, 1, (400, 2))
    np.save(folder / "sky.npy", box_fields(np.zeros((1, 2)), rng)[0])
    np.save(folder / "loud.npy", box_fields(np.zeros((1, 2)), rng, boost=3.0))
    np.save(folder / "suite.npy", box_fields(theta[:3], rng))
    np.save(folder / "universe.npy", box_fields(np.full((10, 2), 0.3), rng))
    np.savetxt(folder / "suite.txt", theta[:3], header="a b")
    extra = f"""
        [probes]
        gas = [0]
        shear = [1]
        [scales]
        ladder = [4.0, 8.0, inf]
        [training]
        steps = 150
        [observations]
        sky = {{ fields = "sky.npy", together = true }}
        '{HOSTILE}' = {{ fields = "loud.npy" }}
        suite = {{ fields = "suite.npy", parameters = "suite.txt" }}
        universe = {{ fields = "universe.npy", together = true }}
    """
    config = write_analysis(folder, box_fields(theta.repeat(2, 0), rng), theta, BOX, extra=extra)
    return skysieve.run(config, out=folder / "run")
