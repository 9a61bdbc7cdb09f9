"""One tiny analysis for each kind of stored run, and the answers that it must keep giving.

Each case writes its inputs into a folder, and returns new fields to ask the run about.
"""

import healpy as hp
import numpy as np

import skysieve

UNIT = "{ uniform = [-1, 1] }"
NO_NETWORK = "[compression]\nnetwork = false\n"
NO_BASELINE = "[validation]\ntwo_point = false\n"
STEPS = "[training]\nsteps = 150\n"
SCALED = 'kind = "vector"\nentry_scales = "k.txt"'


def write(folder, x, table, inferred, geometry, extra, preset=""):
    np.save(folder / "fields.npy", x.astype("f4"))
    np.savetxt(folder / "table.txt", np.column_stack([*table.values()]), header=" ".join(table))
    np.savetxt(folder / "k.txt", np.arange(1.0, x.shape[-1] + 1)[:8])
    priors = "".join(f"{name} = {UNIT}\n" for name in inferred)
    (folder / "analysis.toml").write_text(
        f'preset = "{preset}"\n' * bool(preset)
        + '[simulations]\nkind = "arrays"\nfields = "fields.npy"\nparameters = "table.txt"\n'
        + f"[geometry]\n{geometry}\n[priors]\n{priors}{extra}"
    )


def noise_maps(rng, shape, n=120):
    """White noise of amplitude exp(a / 2). The last four are at a = 0.2."""
    a = np.append(rng.uniform(-1, 1, n), np.full(4, 0.2))
    x = rng.standard_normal((n + 4, *shape)) * np.exp(a / 2).reshape(-1, *[1] * len(shape))
    return x[:n], {"a": a[:n]}, x[n:]


def lines(rng, n, names="ab"):
    """Entries that measure the parameters in turn, twice."""
    theta = np.vstack([rng.uniform(-1, 1, (n, len(names))), np.full((4, len(names)), 0.2)])
    x = np.tile(theta, 2) + 0.25 * rng.standard_normal((n + 4, 2 * len(names)))
    return x[:n], dict(zip(names, theta[:n].T, strict=True)), x[n:]


def patch(folder, rng):
    x, table, new = noise_maps(rng, (8, 10))
    np.save(folder / "mask.npy", np.add.outer(np.arange(8), np.arange(10)) > 2)
    geometry = 'kind = "patch"\npixel_arcmin = 10.0\nmask = "mask.npy"'
    write(folder, x, table, "a", geometry, f"{STEPS}{NO_BASELINE}[scales]\nladder = [800, inf]")
    return new


def sphere(folder, rng):
    x, table, new = noise_maps(rng, (2, 192))
    np.save(folder / "mask.npy", np.arange(192) >= 24)
    geometry = 'kind = "sphere"\nordering = "RING"\nmask = "mask.npy"'
    extra = "[probes]\nnear = [0]\nfar = [1]\n[scales]\nladder = [inf]"
    write(folder, x, table, "a", geometry, STEPS + NO_BASELINE + extra)
    return new


def vector(folder, rng):
    """So many simulations that the likelihood is of the entries themselves."""
    x, table, new = lines(rng, 500)
    extra = '[inference]\nroute = "likelihood"\n[scales]\nladder = [2, inf]'
    write(folder, x, table, "ab", SCALED, STEPS + extra)
    return new


def nuisance(folder, rng):
    """Three parameters, a constraint, and a nuisance that a simulation's two fields share."""
    x, table, new = lines(rng, 200, "abcm")
    x = x.repeat(2, 0) + 0.2 * rng.standard_normal((400, 8))
    extra = f'[marginalised]\nm = {UNIT}\n[constraints]\ncorner = "a + b < 1.5"\n'
    extra += '[derived]\nsum = "a + c"\n'
    write(folder, x, table, "abc", 'kind = "vector"', extra + STEPS + NO_NETWORK)
    return new


def flow(folder, rng):
    """With the user's own statistics."""
    x, table, new = lines(rng, 200)
    write(folder, x, table, "ab", SCALED, f'{STEPS}[inference]\nroute = "flow"')
    return new


def contaminations(folder, rng):
    x, table, new = lines(rng, 200)
    clean = 0.25 * rng.standard_normal((40, 4))
    np.save(folder / "clean.npy", clean)
    np.save(folder / "bump.npy", clean + np.array([0, 0, 0, 0.5]))
    extra = "[scales]\nladder = [2, inf]\n[contaminations]\n"
    extra += 'bump = { fields = "bump.npy", reference = "clean.npy", detect = true }'
    write(folder, x, table, "ab", SCALED, STEPS + NO_NETWORK + extra)
    return new


def blinded(folder, rng):
    x, table, new = noise_maps(rng, (9, 9))
    np.save(folder / "sky.npy", rng.standard_normal((9, 9)))
    np.save(folder / "mask.npy", np.add.outer(np.arange(9), np.arange(9)) > 1)
    geometry = 'kind = "patch"\npixel_arcmin = 10.0\nmask = "mask.npy"'
    extra = '[scales]\nladder = [inf]\n[observations]\nsky = { fields = "sky.npy", blind = true }'
    write(folder, x, table, "a", geometry, STEPS + NO_NETWORK + NO_BASELINE + extra)
    return new


def camels_paper(folder, rng):
    x, table, new = noise_maps(rng, (32, 32), 100)
    extra = "[scales]\nladder = [4.0, 20.0]\n[training]\nsteps = 80\nbatch = 16"
    write(folder, np.exp(x), table, "a", 'kind = "box"\nside_mpc_h = 25.0', extra, "camels-paper")
    return np.exp(new)


def des_paper(folder, rng):
    observed = np.isin(np.arange(12 * 32**2), hp.query_disc(32, [0.7, 0.7, 0], 0.25))
    np.save(folder / "mask.npy", observed)
    x, table, new = noise_maps(rng, (observed.sum(),), 110)
    geometry = 'kind = "sphere"\nordering = "RING"\nmask = "mask.npy"'
    extra = "[scales]\ncut = 60\n[training]\nsteps = 60\nbatch = 16"
    write(folder, x, table, "a", geometry, extra, "des-paper")
    return new


CASES = {
    case.__name__: case
    for case in (
        patch,
        sphere,
        vector,
        nuisance,
        flow,
        contaminations,
        blinded,
        camels_paper,
        des_paper,
    )
}
PARTS = {"flow": {"statistics": lambda x: np.abs(x).max(keepdims=True).ravel()}}


def write_inputs(name, folder):
    folder.mkdir(parents=True, exist_ok=True)
    return CASES[name](folder, np.random.default_rng(list(name.encode()))).astype("f4")


def moments(posterior, size=4000):
    samples = posterior.sample(size, seed=0, derived=True)
    return np.stack([samples.mean(1), samples.std(1)])


def answers(name, run, x):
    """By public names alone. A key starts with its kind: "p", "moments" or "value"."""
    analysis = skysieve.load(run, device="cpu", **PARTS.get(name, {}))
    verdict, (coarse, fine) = analysis.check(x), analysis.scales[[0, -1]]
    found = {
        "p": verdict.p_value,
        "p by scale": verdict.p_values,
        "p by test": verdict.test_p_values,
        "value of the trusted scale": verdict.trusted_scale,
        "value of coverage": analysis.validation.coverage.sigmas,
    }
    if name == "des_paper":  # its sampler takes minutes, so the density is integrated
        grid = np.linspace(-1, 1, 201)[:, None]
        for key, two_point in (("moments", False), ("moments of spectra", True)):
            likelihood = analysis.posterior(x, fine, two_point=two_point).log_likelihood
            log_l = likelihood(np.arange(4).repeat(201), np.tile(3**0.5 * grid, (4, 1)))
            w = np.exp(log_l.reshape(4, -1) - log_l.reshape(4, -1).max(1, keepdims=True))
            mean, square = (w @ grid**k / w.sum(1, keepdims=True) for k in (1, 2))
            found[key] = np.stack([mean, np.sqrt(square - mean**2)])
        return found
    found["moments"] = moments(analysis.posterior(x[:2], fine), 2000)
    found["moments when cut"] = moments(analysis.posterior(x[:1], coarse), 2000)
    if name == "camels_paper":
        return found
    found["p predicted"] = np.array(analysis.predictive(x[0], fine).p_value)
    if name in ("patch", "sphere", "nuisance"):
        found["p together"] = analysis.check(x, together=True).p_values
        found["moments together"] = moments(analysis.posterior(x, fine, together=True))
    if name in ("vector", "flow"):
        priors = {"a": {"normal": [0.0, 0.3]}}
        found["moments under a prior"] = moments(analysis.posterior(x[0], fine, priors=priors))
    if name == "sphere":
        found["p of a probe"] = verdict.probes["far"].p_value
        found["moments of a probe"] = moments(analysis.posterior(x[0], {"near": "off", "far": 8}))
    if name == "contaminations":
        found["value of the robust cut"] = analysis.robustness.cut
        found["moments by default"] = moments(analysis.posterior(x[0]))
    if name == "blinded":
        a = skysieve.unblind(run)["observations"]["sky"]["constraints"]["a"]
        found["moments revealed"] = np.array([a["mean"], a["std"]])
    return found
