import numpy as np
import pytest
import torch
from shortcuts import including
from toys import BOX, write_analysis

import skysieve
from skysieve.geometry import Box
from skysieve.summaries.networks import FlatNetwork

pytestmark = pytest.mark.filterwarnings("ignore::skysieve.UntrustedScaleWarning")

Q = np.linalg.norm(np.meshgrid(*[np.fft.fftfreq(12, 1 / 12)] * 3), axis=0)


def filtered(x, transfer):
    return np.fft.ifftn(np.fft.fftn(x, axes=(1, 2, 3)) * transfer, axes=(1, 2, 3)).real


def cubes(theta, rng):
    a, b = theta.T[:, :, None, None, None]
    transfer = np.exp(0.2 * a) * (Q.clip(1) / 5) ** (0.3 * b - 0.5)
    return filtered(rng.standard_normal((len(theta), *Q.shape)), transfer)


@including("page")
def test_a_run_on_cubes(tmp_path, rng):
    theta = rng.uniform(-1, 1, (600, 2))
    x = cubes(theta[:60], rng)
    loud = filtered(x, np.where(Q > 4, -100, 1))
    np.save(tmp_path / "loud.npy", loud[0])
    extra = '[training]\nsteps = 80\n[observations]\nloud = { fields = "loud.npy" }'
    extra += "\n[scales]\nladder = [4.0, inf]\n[validation]\ntwo_point = false"
    config = write_analysis(
        tmp_path, cubes(theta, rng), theta, f"{BOX}\ndimensions = 3", extra=extra
    )
    analysis = skysieve.run(config, tmp_path / "run")

    slopes = np.stack([np.full(Q.size, 0.4), 0.6 * np.log(Q.clip(1) / 5).ravel()])
    limit = np.sqrt(np.diag(np.linalg.inv(slopes @ slopes.T / 2)))
    mean = analysis.posterior(x, scale=np.inf).sample(200, seed=0).mean(1)
    assert (limit / (mean - theta[:60]).std(0) > 0.7).all()
    a, b = (analysis.posterior(f, scale=4.0).sample(10, seed=0) for f in (x, loud))
    np.testing.assert_allclose(b, a, atol=1e-4)
    assert np.mean(analysis.check(loud).trusted_scale == 4) > 0.85
    assert analysis.explain(loud[0]).anomaly.shape == Q.shape


def test_augmentation_reaches_the_cubes_48_symmetries(rng):
    x = torch.zeros(600, 1, 8, 8, 8)
    x[..., 0, 0, 0], x[..., 1, 2, 3] = 2, 1
    moved = Box(8, 1.0, 3).augment(x, rng)[:, 0].numpy()
    steps = [(np.argwhere(f == 1)[0] - np.argwhere(f == 2)[0]) % 8 for f in moved]
    assert len(np.unique(steps, axis=0)) == 48


def test_the_network_wraps_round_a_cube():
    network = FlatNetwork(Box(16, 1.0, 3), 1, 3).eval()
    g, code = torch.randn(2, 1, 16, 16, 16), torch.zeros(2, 3)
    torch.testing.assert_close(network(g.roll((4, 8, 12), (2, 3, 4)), code), network(g, code))
