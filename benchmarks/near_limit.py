"""How near the exact posterior default settings come, and whether a cut leaks. About 5 minutes.

`ratio` is the exact posterior mean's error over ours, on 1000 new fields; 1 is the limit.
"""

import tempfile

import exact_field
import numpy as np
from common import finish, train_on_exact_field


def leak(analysis, x, k):
    """The largest shifts, of a posterior sample in sigmas and of a p-value up to k."""
    loud = np.fft.ifft2(np.fft.fft2(x) * np.where(k < exact_field.Q, -100, 1)).real
    a, b = (analysis.posterior(f.astype("f4"), scale=k).sample(200, seed=0) for f in (x, loud))
    p, q = (analysis.check(f.astype("f4")).p_values[:, analysis.scales <= k] for f in (x, loud))
    return (np.abs(a - b) / a.std(1, keepdims=True)).max(), np.abs(p - q).max()


def main():
    with tempfile.TemporaryDirectory() as folder:
        analysis, seconds = train_on_exact_field(folder)
        truth, x = exact_field.simulate(1000, np.random.default_rng([0, 1]))
        samples = analysis.posterior(x, scale=np.inf).sample(1000, seed=0)
        exact = np.array([exact_field.posterior_mean(field) for field in x])
        leaks = np.array([leak(analysis, x[:50], k) for k in (0.4, 0.8, 0.95, 1.2, 1.6)])
        finish(
            ratio=exact_field.error(exact, truth) / exact_field.error(samples.mean(1), truth),
            mean_z2=(((samples.mean(1) - truth) / samples.std(1)) ** 2).mean(0),
            coverage_passes=analysis.results["coverage"]["passes"],
            false_alarms=1 - analysis.check(x).passes.mean(),
            leak_sigmas=leaks[:, 0].max(),
            leak_p_value=leaks[:, 1].max(),
            seconds=seconds,
        )


if __name__ == "__main__":
    main()
