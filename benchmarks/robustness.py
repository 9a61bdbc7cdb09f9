"""Is the default posterior right for skies with a fault that nobody listed? About 25 minutes.

    python benchmarks/robustness.py [GEOMETRY ...]

For each fault it gives the share of skies that get a trusted posterior, the share that get one
whose 95% ellipse misses the truth ("misled"), and the error of those that are answered. The same
follow for `systematics=False`, and for the best safe cut. That is the finest scale at which the
simulations as they are mislead no more than 10% of skies, or than the default does, for every fault
that is marked as within a built-in family. `ratio` is the default's figure of merit on faithful
N-body maps, over that cut's. To save time, the patch and the sphere have no network.
"""

import sys
import tempfile
from pathlib import Path

import exact_field
import faults
import gaussian_skies
import healpy as hp
import numpy as np
import patch
from common import NBODY_PRIORS, SHARED, finish, train
from scipy.stats import chi2

from skysieve.inference.summary import covariance
from skysieve.recipes.quote import Quote
from skysieve.simulations.observations import observe

SKIES, NSIDE = 150, 16
NO_BASELINE = "[validation]\ntwo_point = false"
NO_NETWORK = NO_BASELINE + "\n[compression]\nnetwork = false"


def box(folder, rng):
    data = SHARED / "nbody"
    x, theta = np.load(data / "maps_LH.npy").astype(float), np.loadtxt(data / "params_LH.txt")
    analysis, _ = train(
        folder, x[:2160].astype("f4"), theta[:360], NBODY_PRIORS, settings=NO_BASELINE, seed=1
    )
    x, truth = x[2160::2], theta[360:].repeat(3, 0)
    inside = {
        "none": x,
        "mild baryons": faults.scale_power(x, faults.suppression(exact_field.Q, 1)),
        "strong baryons": faults.baryons(x, rng),
        "wrong beam": faults.beam(x, rng),
        "white noise": faults.white_noise(x, rng, 0.1),
    }
    outside = {
        "band excess": np.exp(faults.band_excess(np.log(x), rng)),
        "point sources": faults.point_sources(x, rng),
        "random phases": faults.random_phases(x, rng),
        "clipped peaks": np.minimum(x, np.quantile(x, 0.995, (1, 2), keepdims=True)),
        "shot noise": faults.HELD_OUT["shot noise"](x, 1.0, rng),
        "ghost": faults.HELD_OUT["ghost"](x, 2.0, rng),
        "gain of 0.75": 0.75 * x,
    }
    cases = [{name: (maps, truth) for name, maps in kind.items()} for kind in (inside, outside)]
    for name, suite in (("2LPT", "2LPT"), ("f(R)", "fR")):
        cases[1][name] = np.load(data / f"maps_CV_{suite}.npy"), np.tile([0.3, 0.8], (120, 1))
    return analysis, *cases, np.geomspace(0.25, 2, 10)


def masked_patch(folder, rng):
    mask = patch.make_mask(rng)
    np.save(folder / "mask.npy", mask)

    def cropped(x):
        return np.where(mask, x[:, : patch.ROWS, : patch.COLUMNS], 0).astype("f4")

    theta, x = exact_field.simulate(2000, rng)
    geometry = f'kind = "patch"\npixel_arcmin = {patch.PIXEL_ARCMIN}\nmask = "mask.npy"'
    analysis, _ = train(folder, cropped(x), theta, exact_field.PRIORS, geometry, NO_NETWORK)
    truth, x = exact_field.simulate(SKIES, rng)
    inside = {
        "none": x,
        "strong baryons": faults.baryons(x, rng),
        "wrong beam": faults.beam(x, rng),
        "white noise": faults.white_noise(x, rng, 0.15),
    }
    outside = {
        "point sources": faults.point_sources(x, rng),
        "trails": faults.HELD_OUT["trails"](x, 3.0, rng),
        "gradient": faults.HELD_OUT["gradient"](x, 2.0, rng),
    }
    cases = [{name: (cropped(y), truth) for name, y in kind.items()} for kind in (inside, outside)]
    return analysis, *cases, patch.MULTIPOLE * np.geomspace(0.25, 1.99, 8)


def sphere(folder, rng):
    observed, theta = gaussian_skies.mask(NSIDE), gaussian_skies.draw(2000, rng)
    np.save(folder / "mask.npy", observed)
    fields = gaussian_skies.simulate(theta, NSIDE, rng).astype("f4")
    geometry = 'kind = "sphere"\nordering = "ring"\nmask = "mask.npy"'
    analysis, _ = train(folder, fields, theta, gaussian_skies.PRIORS, geometry, NO_NETWORK)
    x = gaussian_skies.simulate(truth := gaussian_skies.draw(SKIES, rng), NSIDE, rng)
    std, beam = x.std(1, keepdims=True), hp.gauss_beam(0.03, 3 * NSIDE - 1)
    z = hp.pix2vec(NSIDE, np.arange(x.shape[1]))[2]
    inside = {
        "none": x,
        "wrong beam": x + [hp.alm2map(hp.almxfl(hp.map2alm(f), beam - 1), NSIDE) for f in x],
        "white noise": x + 0.2 * std * rng.standard_normal(x.shape),
        "quadratic term": x + 0.04 * (x**2 / std - std),
    }
    outside = {
        "point sources": x + 6 * std * rng.poisson(0.002, x.shape),
        "dipole modulation": x * (1 + 0.25 * z),
        "foreground band": x + 1.5 * std * np.exp(-((z / 0.1) ** 2)),
    }
    cases = [{name: (y, truth) for name, y in kind.items()} for kind in (inside, outside)]
    return analysis, *cases, np.arange(12.0, 49, 6)


def vector(folder, rng):
    data = SHARED / "camels" / "camels_matter_pk"
    k, hydro, x = (np.load(data / f"combined_data_{n}.npy") for n in ("k", "pk", "pk_low_fid"))
    theta = np.load(data / "pk_params_omega_m_sigma_8.npy")
    np.savetxt(folder / "k.txt", k)
    geometry = 'kind = "vector"\nentry_scales = "k.txt"'
    analysis, _ = train(folder, x[SKIES:], theta[SKIES:], NBODY_PRIORS, geometry)
    x, truth = x[:SKIES], theta[:SKIES]
    inside = {"none": x, "real hydro": hydro[:SKIES], "wrong beam": x * np.exp(-((k / 20) ** 2))}
    outside = {
        "shot noise": x + 0.5 * np.median(x[:, -1]),
        "band excess": x * (1 + 0.15 * np.exp(-(((k - 5) / 0.7) ** 2) / 2)),
        "scatter": x * np.exp(0.02 * rng.standard_normal(x.shape)),
    }
    cases = [{name: (y, truth) for name, y in kind.items()} for kind in (inside, outside)]
    return analysis, *cases, k[2::3]


def score(posterior, truth, total):
    """Of `total` skies, the shares answered and misled. Then the error, and the figure of merit."""
    samples = posterior.sample(300, seed=0)
    miss, c = samples.mean(1) - truth, covariance(samples)
    outside = np.einsum("ni,nij,nj->n", miss, np.linalg.inv(c), miss) > chi2.ppf(0.95, c.shape[1])
    return {
        "answered": len(truth) / total,
        "misled": outside.sum() / total,
        "error": exact_field.error(samples.mean(1), truth) if len(truth) > 9 else np.nan,
        "merit": np.median(np.linalg.det(c) ** -0.5),
    }


def by_default(analysis, sky, truth, systematics):
    """As `analysis.posterior`, which would refuse all the skies if one had no posterior."""
    quote = Quote.of(analysis._model, sky, systematics)
    rows = np.flatnonzero(quote.cut.any(1) & np.equal(quote.doubts(quote.cut, True), ""))
    if not len(rows):
        return {"answered": 0.0, "misled": 0.0, "error": np.nan, "merit": np.nan}
    posterior = quote.marginal(quote.model.estimator(sky, quote.cut[rows], rows))
    return score(posterior, truth[rows], len(sky))


def at_cut(analysis, sky, truth, scale):
    return score(analysis._model.estimator(sky, np.full((len(sky), 1), scale)), truth, len(sky))


def measure(analysis, inside, outside, scales):
    design = analysis._model.design
    cases = {name: (observe(design, x), truth) for name, (x, truth) in (inside | outside).items()}
    table = {
        name: {key: by_default(analysis, *case, key == "default") for key in ("default", "plain")}
        for name, case in cases.items()
    }
    for scale in scales[::-1]:
        limits = ((cases[n], max(0.1, table[n]["default"]["misled"])) for n in inside)
        if all(
            at_cut(analysis, *case, scale)["misled"] <= most for case, most in reversed([*limits])
        ):
            break
    for name, case in cases.items():
        table[name] |= {"cut": at_cut(analysis, *case, scale), "built_in": name in inside}
    gain = table["none"]["default"]["merit"] / table["none"]["cut"]["merit"]
    coverage = analysis.results["systematics"]["procedure"]["coverage"]["p_value"]
    return {"safe_cut": scale, "gain": gain, "coverage_p": coverage, "faults": table}


def show(title, found):
    print(f"\n| {title} | default | `systematics=False` | cut at {found['safe_cut']:.3g} |")
    print("|---|---|---|---|")
    for name, row in found["faults"].items():
        each = (row[key] for key in ("default", "plain", "cut"))
        cells = [f"{c['answered']:.0%}, {c['misled']:.0%}, {c['error']:.3f}" for c in each]
        print(f"| {name}{'' if row['built_in'] else ' †'} | {' | '.join(cells)} |", flush=True)


def main():
    setups, figures = {"box": box, "patch": masked_patch, "sphere": sphere, "vector": vector}, {}
    for name in sys.argv[1:] or setups:
        if name in ("box", "vector") and not SHARED.is_dir():
            figures[name] = {"skipped": f"no data in {SHARED}"}
            continue
        with tempfile.TemporaryDirectory() as folder:
            figures[name] = measure(*setups[name](Path(folder), np.random.default_rng([0, 5])))
        show(name, figures[name])
    finish(ratio=figures.get("box", {}).get("gain"), **figures)


if __name__ == "__main__":
    main()
