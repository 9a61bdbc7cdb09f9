"""What a GPU does differently, and training by two processes."""

import json
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import launchers
import numpy as np
import pytest
import torch
from toys import small_analysis

import skysieve
from skysieve import InputError
from skysieve.devices import HOST, choose, move
from skysieve.errors import WorkerError
from skysieve.geometry.graph import laplacian
from skysieve.geometry.pixels import Pixels
from skysieve.geometry.transforms import DenseTransforms, Transforms
from skysieve.io.fields import Fields, ReadAhead
from skysieve.parallel.payload import pickled
from skysieve.recipes.camels_paper import ResNetWithMAF
from skysieve.store.files import read_tensors
from skysieve.streams import seeded_torch
from skysieve.summaries import deepsphere
from skysieve.summaries.networks import Renormalisation
from skysieve.training import team as team_module
from skysieve.training.team import Team, joined


@pytest.mark.parametrize(("nside", "lmax"), [(4, 15), (16, 47), (32, 20)])
@pytest.mark.parametrize("share", [1.0, 0.2])
def test_the_gpus_transforms_are_duccs(nside, lmax, share, rng):
    rings = Pixels(nside, np.arange(int(12 * nside**2 * share))).rings
    x, tables = (
        rng.standard_normal((3, len(rings.places)), "f4"),
        DenseTransforms(rings, lmax, HOST),
    )
    alm = rings.analyse_each(x, lmax)
    np.testing.assert_allclose(tables.analyse(torch.tensor(x), lmax), alm, atol=1e-5 * alm.std())
    maps = tables.synthesise(torch.tensor(alm), lmax)
    np.testing.assert_allclose(maps, rings.synthesise_each(alm, lmax), atol=1e-5)


def test_the_gpus_graph_convolution_has_the_hosts_values_and_gradients(rng):
    graph = deepsphere.Graph(laplacian(Pixels(4, np.arange(100)), 8))
    x, w = (torch.tensor(rng.normal(size=s), dtype=torch.float32) for s in ((2, 100, 3), (5, 3, 4)))
    found = []
    for convolve in (deepsphere._Convolution.apply, deepsphere._convolve_batch):
        y = convolve(x.requires_grad_(), w.requires_grad_(), graph)
        found.append([y, *torch.autograd.grad(y.sin().sum(), [x, w])])
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-3)


def test_a_run_keeps_to_its_device_and_opens_on_the_host():
    """In a new process, since the stand-in for a GPU cannot be unregistered."""
    script = Path(__file__).parents[1] / "benchmarks" / "devices.py"
    output = subprocess.check_output([sys.executable, script, "patch"], text=True)
    found = json.loads(output.splitlines()[-1])["patch"]
    assert found["summaries"] < 1e-3 and found["mean_sigmas"] < 0.01


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_missing_gpu_is_named():
    assert choose() == HOST
    with pytest.raises(InputError, match="finds no GPU"):
        choose("cuda")


def test_tensors_are_moved_within_a_users_subclass():
    class Mine(Team):
        def __init__(self):
            self.parts = {"a": [torch.ones(2)], "b": torch.nn.Linear(1, 1)}

    move([mine := Mine()], torch.device("meta"))
    assert mine.parts["a"][0].is_meta and mine.parts["b"].weight.is_meta


def test_bfloat16_moves_the_summaries_little(rng):
    with seeded_torch(0, "test"):
        model = ResNetWithMAF(1, 2, True)
    inputs = None, torch.tensor(rng.normal(size=(4, 1, 32, 32))).float(), torch.full((4, 1), 0.5)
    full = model(*inputs)
    model.trains_in_bfloat16 = True
    half = model(*inputs)
    assert half.dtype == torch.float32 and 0 < (half - full).abs().max() < 0.2 * full.std()


def test_reading_ahead_gives_the_rows_asked_for_whatever_was_expected(rng):
    x = rng.standard_normal((20, 1, 3), "f4")
    read = ReadAhead(Fields(x, 20, (1, 3), "x"), HOST)
    for rows, following in (([3, 1], [7, 7]), ([7, 7], [2]), ([5], [0])):
        np.testing.assert_array_equal(read(np.array(rows), np.array(following)), x[rows])


def test_an_allocation_of_many_tasks_is_no_team(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "16")
    assert joined("cpu").size == 1


@pytest.fixture
def step(monkeypatch):
    """The variables of the first task of `srun -n 2`, on this machine's loopback."""
    variables = launchers.srun_variables("0", launchers.free_port())
    monkeypatch.setattr(os, "environ", os.environ | variables)
    monkeypatch.setattr(team_module, "JOIN_TIMEOUT", timedelta(seconds=0.5))
    return os.environ


def test_a_command_typed_in_an_interactive_step_runs_alone(step):
    controller, terminal = os.openpty()
    with subprocess.Popen(["cat"], stdin=terminal) as shell:
        step.update(SLURM_PTY_PORT="1", SLURM_TASK_PID=str(shell.pid))
        try:
            assert joined("cpu").size == 1
        finally:
            shell.terminate()
            os.close(controller)
            os.close(terminal)


@pytest.mark.parametrize("launch", ["batch", "from a shell", "from a shell, by a wrapper"])
def test_a_task_whose_peer_never_starts_stops_and_says_so(step, launch):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as wrapper:
        step["SLURM_TASK_PID"] = str(wrapper.pid if "wrapper" in launch else os.getpid())
        if "shell" in launch:
            step["SLURM_PTY_PORT"] = "1"
        with pytest.raises(WorkerError, match="process 0 of 2, but they did not all meet"):
            joined("cpu")


def test_a_task_whose_leader_never_starts_stops_too(step):
    step.update(SLURM_PROCID="1", SLURM_LOCALID="1")
    with pytest.raises(WorkerError, match="process 1 of 2"):
        joined("cpu")


def test_tf32_follows_us_and_then_the_callers_setting_in_any_of_torchs_styles():
    """In a new process, since these settings are global and cannot all be undone."""
    script = """
import torch
from skysieve import devices
backends, matmul = torch.backends, torch.backends.cuda.matmul

def check(read):
    before = read()
    for wanted, name in ((True, "tf32"), (False, "ieee")):
        with devices.tensor_cores(wanted):
            assert matmul.fp32_precision == name
        assert read() == before

backends.fp32_precision = "tf32"
check(lambda: matmul.fp32_precision)
backends.fp32_precision = "ieee"
assert matmul.fp32_precision == "ieee"
matmul.fp32_precision = "tf32"
check(lambda: matmul.fp32_precision)
for matmul.allow_tf32 in (False, True):
    check(lambda: matmul.allow_tf32)
torch.set_float32_matmul_precision("medium")
check(torch.get_float32_matmul_precision)

backends.fp32_precision = "tf32"
torch.cuda.is_available, torch.cuda.current_device = lambda: True, lambda: 0
devices.choose()
assert matmul.fp32_precision == backends.cudnn.conv.fp32_precision == "ieee"
assert not matmul.allow_tf32 and not backends.cudnn.allow_tf32
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


TWO_RUNS = """
import os, sys
from contextlib import redirect_stderr
from unittest.mock import patch
from torch import distributed
import skysieve
from skysieve.cli import main
config, folder, port, benchmarks = sys.argv[1:]
sys.path.append(benchmarks)
from launchers import srun_variables

rank = os.environ["RANK"]
plain = {name: value for name, value in os.environ.items() if "TORCHELASTIC" not in name}
del plain["RANK"], plain["LOCAL_RANK"], plain["WORLD_SIZE"]
sys.argv[1:] = "run", config, "--out", f"{folder}/rank{rank}"
with patch.dict(os.environ, plain | srun_variables(rank, port), clear=True):
    with open(f"{folder}/refusal{rank}", "w") as file, redirect_stderr(file):
        try:
            main()
        except SystemExit as stop:
            print("Status", stop.code, file=file)
distributed.destroy_process_group()

skysieve.run(f"{folder}/preset.toml", f"{folder}/two_preset")
sys.argv[-1] = f"{folder}/two"
main()
"""
"""First as srun's tasks with different folders, and then as torchrun's with the same ones."""


@pytest.fixture(scope="module")
def two_processes(tmp_path_factory):
    """One launch serves both tests, since the imports take most of its time."""
    folder = tmp_path_factory.mktemp("team")
    config = small_analysis(folder)
    (folder / "task.py").write_text(TWO_RUNS)
    (folder / "preset.toml").write_text('preset = "des-paper"\n' + config.read_text())
    arguments = config, folder, launchers.free_port(), Path(launchers.__file__).parent
    done = launchers.torchrun(folder / "task.py", *arguments)
    assert done.returncode == 0 and done.stdout.count("Report:") == 1, done.stderr
    return config


def test_two_processes_train_the_weights_that_one_does(two_processes):
    folder = two_processes.parent

    def weights(config, ending, stage):
        skysieve.run(config, folder / f"one{ending}")
        pattern = f"{ending}/stages/{stage}-*/weights.safetensors"
        return (read_tensors(next(folder.glob(run + pattern))) for run in ("one", "two"))

    one, two = weights(folder / "preset.toml", "_preset", "compressor")
    torch.testing.assert_close(one, two, atol=2e-3, rtol=0)
    assert one["compressor.head.3.bias"].abs().max() > 5e-3  # it started at zero
    # The default's networks normalise each process's share of a batch, so they agree less well.
    one, two = (x["0.direct.weights.0"] for x in weights(two_processes, "", "networks"))
    assert (one - two).norm() < 0.2 * one.norm()


def test_processes_with_different_analyses_do_not_train_together(two_processes):
    for rank in "01":
        output = two_processes.with_name(f"refusal{rank}").read_text()
        assert "the same analysis and folder" in output and output.endswith("Status 2\n")
        assert not two_processes.with_name(f"rank{rank}").exists()


def test_many_processes_get_shares_that_are_large_and_distinct():
    teams = [Team(HOST, SimpleNamespace(global_rank=i, world_size=16)) for i in range(16)]
    shares = [team.share(np.arange(team.batch(4))) for team in teams]
    assert sorted(np.concatenate(shares)) == list(range(256)) and {*map(len, shares)} == {16}


def test_a_batch_of_two_passes_a_gradient(rng):
    x = torch.tensor(rng.standard_normal((2, 5)), dtype=torch.float32, requires_grad=True)
    assert torch.autograd.grad(Renormalisation(5)(x)[0].sum(), x)[0][0].abs().min() > 0.1


def test_workers_are_not_sent_a_gpus_tables():
    transforms = Transforms(Pixels(16, np.arange(1000)).rings, 47)
    size = len(pickled(transforms))
    assert transforms._tables and len(pickled(transforms)) == size
