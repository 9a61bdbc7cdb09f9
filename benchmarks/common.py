"""What the benchmarks share: a timed run on arrays, and the closing line of JSON."""

import json
import sys
import time
import warnings
from pathlib import Path

import exact_field
import numpy as np

import skysieve
from skysieve.store.files import plain

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"
NBODY_PRIORS = {"Omega_m": (0.1, 0.5), "sigma_8": (0.6, 1.0)}
BOX = 'kind = "box"\nside_mpc_h = 100.0'
VECTOR = 'kind = "vector"'
NO_SYSTEMATICS = "[systematics]\nbuiltin = false\n"

warnings.simplefilter("ignore", skysieve.UntrustedScaleWarning)


def train(
    folder, fields, theta, priors, geometry=BOX, settings="", seed=0, kind="uniform", preset=None
):
    """Run in `folder` with `priors` of one `kind`. Returns the analysis and the seconds taken."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "fields.npy", fields)
    np.savetxt(folder / "theta.txt", theta, header=" ".join(priors))
    stated = "\n".join(f"{name} = {{ {kind} = {list(ends)} }}" for name, ends in priors.items())
    (folder / "analysis.toml").write_text(
        (f'preset = "{preset}"\n' if preset else "")
        + f'seed = {seed}\n[simulations]\nkind = "arrays"\nfields = "fields.npy"\n'
        f'parameters = "theta.txt"\n[geometry]\n{geometry}\n[priors]\n{stated}\n{settings}\n'
    )
    start = time.perf_counter()
    analysis = skysieve.run(folder / "analysis.toml", out=folder / "run")
    return analysis, time.perf_counter() - start


def train_on_exact_field(folder, seed=0, observe=np.asarray, settings=""):
    theta, x = exact_field.simulate(4000, np.random.default_rng([seed, 0]))
    ladder = f"[scales]\nladder = {exact_field.LADDER}\n{settings}"
    return train(
        folder, observe(x).astype("f4"), theta, exact_field.PRIORS, settings=ladder, seed=seed
    )


def nbody_folder(required=True):
    """The folder named on the command line, or the default. Without the maps, None or an exit."""
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else SHARED / "nbody"
    if (folder / "maps_LH.npy").exists():
        return folder
    if required:
        finish(skipped=f"no N-body maps in {folder}")
        sys.exit()
    return None


def finish(**figures):
    print(json.dumps(plain(figures)))
