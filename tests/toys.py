"""Small simulators and configurations for the tests."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np

from skysieve import Recipe
from skysieve.checks.goodness_test import GoodnessOfFitTest
from skysieve.config.reading import read_config
from skysieve.inference.npe_or_nle import NPEorNLE
from skysieve.recipes.job import open_job
from skysieve.simulations.design import UserParts
from skysieve.summaries.statistics_stage import Statistics

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"
BOX = f'kind = "box"\nside_mpc_h = {2 * np.pi}'  # so that k counts fundamentals
VECTOR = 'kind = "vector"'
PRIORS = "a = { uniform = [-1, 1] }\nb = { uniform = [-1, 1] }"
QUICK = "[training]\nsteps = 10"
NO_NETWORK = "[compression]\nnetwork = false\n"
NOISE = 0.2


def wavenumbers(pixels):
    axis = np.fft.fftfreq(pixels, 1 / pixels)
    return np.hypot(axis[:, None], axis)


def filtered(x, transfer):
    return np.fft.ifft2(np.fft.fft2(x) * transfer).real


def box_fields(theta, rng, boost=1.0, pixels=24):
    """A positive channel whose amplitude follows a, and a signed one whose slope follows b."""
    q = np.maximum(wavenumbers(pixels), 1)
    a, b = theta.T[:, :, None, None]
    white = filtered(
        rng.standard_normal((2, len(theta), pixels, pixels)), np.where(q > 8, boost, 1)
    )
    gas = 1e12 * np.exp(filtered(white[0], np.exp(0.3 * a) * 2 / q))
    return np.stack([gas, 1e-9 * filtered(white[1], (q / 4) ** (0.5 * b - 0.5))], axis=1)


def vector_fields(theta, rng):
    """Eight entries, which measure a and b in turn."""
    return np.tile(theta, 4) + NOISE * rng.standard_normal((len(theta), 8))


def write_analysis(folder, fields, theta, geometry=VECTOR, priors=PRIORS, extra=QUICK, names="a b"):
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "fields.npy", fields)
    np.savetxt(folder / "theta.txt", theta, header=names)
    path = folder / "analysis.toml"
    path.write_text(
        '[simulations]\nkind = "arrays"\nfields = "fields.npy"\nparameters = "theta.txt"\n'
        f"[geometry]\n{geometry}\n[priors]\n{priors}\n{extra}\n"
    )
    return path


def small_analysis(folder, n=150, **options):
    rng = np.random.default_rng(3)
    theta = rng.uniform(-1, 1, (n, 2))
    return write_analysis(folder, vector_fields(theta, rng), theta, **options)


class OnlyNPE(NPEorNLE):
    def __init__(self, compressor):
        super().__init__(compressor)
        self.nle.is_wanted = lambda job: False

    def wanted(self, job):
        return "flow"


class PosteriorOnly(Recipe):
    """For tests of a compressor. It trains no likelihood, evidence or anomaly map."""

    estimator, tests, has_anomaly_map = OnlyNPE, (GoodnessOfFitTest,), False


def job_of(config):
    """The configuration's inputs, opened and checked. Nothing is trained."""
    return open_job(read_config(config), config.parent)[0]


def statistics_of(cuts):
    """The unfitted stage of fixed statistics, for one parameter."""
    return Statistics(SimpleNamespace(cuts=cuts, own=UserParts(), priors=["a"], seed=0))


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))
