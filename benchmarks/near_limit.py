"""How near default settings come to both exact fields' posteriors, and whether a cut leaks.

`ratio` is the lower of the two fields' exact errors over ours, on 2000 new fields; 1 is the limit.
Systematics are off, since no posterior here uses them. It takes about 10 minutes.
"""

import tempfile

import exact_field
import numpy as np
from common import NO_SYSTEMATICS, finish, train_on_exact_field


def leak(analysis, x, k):
    """The largest shifts, of a posterior's mean in sigmas and of a p-value up to k."""
    loud = np.fft.ifft2(np.fft.fft2(x) * np.where(k < exact_field.Q, -100, 1)).real
    a, b = (analysis.posterior(f.astype("f4"), scale=k).sample(200, seed=0) for f in (x, loud))
    p, q = (analysis.check(f.astype("f4")).p_values[:, analysis.scales <= k] for f in (x, loud))
    return (np.abs((a - b).mean(1)) / a.std(1)).max(), np.abs(p - q).max()


def measure(observe, truth, x, exact):
    with tempfile.TemporaryDirectory() as folder:
        analysis, seconds = train_on_exact_field(folder, 0, observe, NO_SYSTEMATICS)
        x = observe(x)
        samples = analysis.posterior(x, scale=np.inf).sample(500, seed=0)
        leaks = np.array([leak(analysis, x[:50], k) for k in (0.4, 0.8, 0.95, 1.2, 1.6)])
        figures = {
            "ratio": exact / exact_field.error(samples.mean(1), truth),
            "mean_z2": (((samples.mean(1) - truth) / samples.std(1)) ** 2).mean(0),
            "coverage_p": analysis.results["coverage"]["p_value"],
            "network": analysis.results["network"],
            "false_alarms": 1 - analysis.check(x).passes.mean(),
            "leak_sigmas": leaks[:, 0].max(),
            "leak_p_value": leaks[:, 1].max(),
            "seconds": seconds,
        }
    print(figures, flush=True)
    return figures


def main():
    truth, x = exact_field.simulate(2000, np.random.default_rng([0, 1]))
    exact = exact_field.error(np.array([exact_field.posterior_mean(field) for field in x]), truth)
    fields = {"filtered": exact_field.filtered, "plain": np.asarray}
    figures = {name: measure(observe, truth, x, exact) for name, observe in fields.items()}
    finish(ratio=min(row["ratio"] for row in figures.values()), **figures)


if __name__ == "__main__":
    main()
